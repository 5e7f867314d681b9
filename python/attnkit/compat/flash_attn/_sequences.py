"""How FlashAttention's offsets, counts and padding divide tokens into sequences.

Everything is arithmetic on index tensors, so nothing waits for the device.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat.flash_attn._arguments import (
    Indices,
    check_axes,
    check_longest,
    indices,
    is_readable,
)

# A partly used sequence becomes three: its used tokens, its spare queries and its spare keys.
_PARTS = 3


class Tokens:
    """The leading axes of an array: `[batch, seq]`, or `[tokens]` under offsets."""

    def __init__(
        self,
        name: str,
        array: Tensor,
        offsets_name: str,
        offsets: Indices | None,
        batch: int | None = None,
    ) -> None:
        self.array = array
        self.offsets: Tensor | None = None
        if offsets is None:
            check_axes(name, array, "batch" if batch is None else batch, "seq", "heads", "dim")
            self.batch = array.shape[0]
        else:
            check_axes(name, array, "tokens", "heads", "dim")
            count = "sequences + 1" if batch is None else batch + 1
            self.offsets = indices(offsets_name, offsets, array, count)
            self.batch = self.offsets.shape[0] - 1
        self._owners: Tensor | None = None

    def counts(self) -> Any:
        """How many each sequence has: `[batch]`, or one number."""
        return self.array.shape[1] if self.offsets is None else self.offsets.diff()

    def of_each(self, by_sequence: Tensor) -> Tensor:
        """Each token's entry of `[batch, ...]`. It broadcasts to the leading axes."""
        if self.offsets is None:
            return by_sequence[:, None]
        if self._owners is None:
            inner = self.offsets[1:-1].contiguous()
            self._owners = torch.searchsorted(inner, self._count_up(0), right=True)
        return by_sequence[self._owners]

    def places(self) -> Tensor:
        """Each token's index within its sequence. It broadcasts to the leading axes."""
        if self.offsets is None:
            return self._count_up(1)
        return self._count_up(0) - self.of_each(self.offsets[:-1])

    def packed_offsets(self) -> Tensor:
        if self.offsets is not None:
            return self.offsets
        return torch.arange(self.batch + 1, device=self.array.device) * self.array.shape[1]

    def _count_up(self, axis: int) -> Tensor:
        return torch.arange(self.array.shape[axis], device=self.array.device)


class Sequences:
    """Queries and keys in a layout that `attention` takes: both in a batch, or both packed."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        cu_seqlens_q: Indices | None = None,
        cu_seqlens_k: Indices | None = None,
        seqused_q: Indices | None = None,
        seqused_k: Indices | None = None,
        leftpad_k: Indices | None = None,
    ) -> None:
        """Only the first `seqused_q` queries count, and keys from `leftpad_k` to `seqused_k`."""
        self.queries = queries = Tokens("q", q, "cu_seqlens_q", cu_seqlens_q)
        self.keys = keys = Tokens("k", k, "cu_seqlens_k", cu_seqlens_k, queries.batch)
        self._is_cut = seqused_q is not None or seqused_k is not None or leftpad_k is not None
        self.is_packed = self._is_cut or queries.offsets is not None or keys.offsets is not None
        # The keywords of `attention`.
        self.offsets: dict[str, Any] = {}
        if not self.is_packed:
            return
        of_q, of_k = queries.packed_offsets(), keys.packed_offsets()
        if self._is_cut:
            q_ends = _inside("seqused_q", seqused_q, of_q, of_q[1:])
            k_ends = _inside("seqused_k", seqused_k, of_k, of_k[1:])
            k_starts = _inside("leftpad_k", leftpad_k, of_k, of_k[:-1]).minimum(k_ends)
            of_q = _interleaved((of_q[:-1], q_ends, of_q[1:]), of_q[-1:])
            of_k = _interleaved((k_starts, k_ends, k_ends), of_k[-1:])
        self.offsets = {"cu_seqlens_q": of_q, "cu_seqlens_k": of_k}

    def check_longest(self, max_seqlen_q: Any, max_seqlen_k: Any) -> None:
        """A bound is read only for an array with offsets."""
        for side, bound, tokens in (
            ("q", max_seqlen_q, self.queries),
            ("k", max_seqlen_k, self.keys),
        ):
            if tokens.offsets is not None:
                offsets = self.offsets[f"cu_seqlens_{side}"]
                check_longest(f"max_seqlen_{side}", bound, offsets, self._step)

    def positions(self) -> Tensor:
        """Each query's position among its keys, as a mask of ranges takes it."""
        queries = self.queries
        if not self.is_packed:
            return queries.places() + (self.keys.array.shape[1] - queries.array.shape[1])
        shifts = (self.offsets["cu_seqlens_k"] - self.offsets["cu_seqlens_q"]).diff()
        return (queries.places() + queries.of_each(shifts[:: self._step])).flatten()

    def by_sequence(self, slopes: Tensor | None) -> Tensor | None:
        if not self._is_cut or slopes is None or slopes.ndim != 2:
            return slopes
        return slopes.repeat_interleave(_PARTS, 0)

    def pack(self, tokens: Tokens, array: Tensor) -> Tensor:
        """For an array with the leading axes of `tokens`."""
        return array.flatten(0, 1) if self.is_packed and tokens.offsets is None else array

    def unpack(self, tokens: Tokens, array: Tensor) -> Tensor:
        if self.is_packed and tokens.offsets is None:
            return array.view(*tokens.array.shape[:2], *array.shape[1:])
        return array

    def pack_qkv(self, q: Tensor, k: Tensor, v: Any) -> tuple[Tensor, Tensor, Any]:
        if v is not None and self.is_packed:
            check_axes("v", v, *k.shape[:-1], "v_dim")
            v = self.pack(self.keys, v)
        return self.pack(self.queries, q), self.pack(self.keys, k), v

    @property
    def _step(self) -> int:
        return _PARTS if self._is_cut else 1


def _inside(name: str, given: Indices | None, offsets: Tensor, default: Tensor) -> Tensor:
    """The token that is so far into each sequence."""
    if given is None:
        return default
    given = indices(name, given, offsets, offsets.shape[0] - 1)
    if is_readable(given) and ((given < 0) | (given > offsets.diff())).any():
        raise ValueError(
            f"{name}: expected counts that fit sequences of {offsets.diff().tolist()} tokens, "
            f"got {given.tolist()}"
        )
    return offsets[:-1] + given


def _interleaved(parts: tuple[Tensor, ...], end: Tensor) -> Tensor:
    return torch.cat([torch.stack(parts, 1).flatten(), end])

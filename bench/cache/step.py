"""One step of attention over a KV cache: its sizes, its arrays and its exact result."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import masks
from bench.attention.reference import masked_attention

# Keeps normal data inside e4m3's range up to nine standard deviations.
FP8_SCALE = 0.02


@dataclass(frozen=True)
class Step:
    lengths: tuple[int, ...]  # each sequence's keys, with any that the step appends
    queries: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    page_size: int | None = None
    fp8: bool = False
    append: bool = False
    batch_invariant: bool = False
    packed: bool = False  # with cu_seqlens_q, even if all sequences have as many queries
    rank: int | None = None  # of a latent cache, whose values are the keys' first columns
    window: int | None = None  # the keys that a query sees, its own included
    first: int = 0  # keys at the start that stay visible behind the window

    @classmethod
    def decoding(cls, batch: int, length: int, heads: int, kv_heads: int, dim: int) -> "Step":
        return cls((length,) * batch, (1,) * batch, heads, kv_heads, dim)

    def __str__(self) -> str:
        return f"b{self.batch} s{max(self.lengths)} h{self.heads}/{self.kv_heads} d{self.dim}"

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def offsets(self) -> list[int]:
        """Where each sequence's queries start among all tokens, and then their total."""
        return [0, *accumulate(self.queries)]

    def visible(self, position: Tensor, key: Tensor) -> Tensor:
        causal = key <= position
        if self.window is None:
            return causal
        return causal & ((key > position - self.window) | (key < self.first))

    def keys_seen(self, length: int, queries: int) -> int:
        """How many of `length` keys any of the last `queries` sees."""
        if self.window is None:
            return length
        return min(length, self.first + self.window + queries - 1)

    def cache_bytes(self, dtype: torch.dtype) -> int:
        """Every key and value in use, once."""
        element = 1 if self.fp8 else dtype.itemsize
        arrays = 1 if self.rank else 2
        keys = sum(map(self.keys_seen, self.lengths, self.queries))
        return arrays * keys * self.kv_heads * self.dim * element

    def operations(self) -> int:
        """Two products over the visible pairs, at two operations a multiply-add."""
        pairs = sum(
            self.keys_seen(length - later, 1)
            for length, queries in zip(self.lengths, self.queries, strict=True)
            for later in range(queries)
        )
        return 4 * pairs * self.heads * self.dim


class StepInputs:
    """Random normal arrays for a step. Pages are shuffled over the whole pool."""

    def __init__(self, step: Step, dtype: torch.dtype, device: torch.device) -> None:
        def normal(*sizes: int) -> Tensor:
            return torch.randn(*sizes, step.dim, dtype=dtype, device=device)

        def indices(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self.step = step
        self._options: dict[str, Any] = {"batch_invariant": step.batch_invariant}

        rows: tuple[int, ...] = (step.batch, step.queries[0])
        self.cu_seqlens_q: Tensor | None = None
        if step.packed or len(set(step.queries)) > 1:
            rows = (sum(step.queries),)
            self.cu_seqlens_q = self._options["cu_seqlens_q"] = indices(step.offsets)
        self.q = normal(*rows, step.heads)

        slots = (step.batch, max(step.lengths))
        self.block_table: Tensor | None = None
        if step.page_size:
            pages_each = -(-max(step.lengths) // step.page_size)
            slots = (step.batch * pages_each, step.page_size)
            shuffled = torch.randperm(slots[0], device=device)
            self.block_table = shuffled.int().view(step.batch, pages_each)
            self._options["block_table"] = self.block_table
        self.k_cache = normal(*slots, step.kv_heads)
        self.v_cache = (
            self.k_cache[..., : step.rank] if step.rank else normal(*slots, step.kv_heads)
        )
        if step.fp8:
            self.k_cache = (self.k_cache / FP8_SCALE).to(torch.float8_e4m3fn)
            self.v_cache = (self.v_cache / FP8_SCALE).to(torch.float8_e4m3fn)
            self._options |= {"k_scale": FP8_SCALE, "v_scale": FP8_SCALE}

        self.cache_lens = indices(list(step.lengths))
        if step.append:
            self.cache_lens -= indices(list(step.queries))
            self._options |= {name: normal(*rows, step.kv_heads) for name in ("k", "v")}

        if step.window:
            self._options["mask"] = masks.window(step.window - 1)
            if step.first:
                self._options["mask"] |= masks.row_ends(indices([step.first] * max(step.queries)))

    def attend(self) -> Tensor:
        out: Tensor = attnkit.attention_with_cache(
            self.q, self.k_cache, self.v_cache, self.cache_lens, **self._options
        )
        return out

    def exact(self, scale: float | None = None, rows: Sequence[list[int]] | None = None) -> Tensor:
        """The output in fp64, as [tokens, heads, dim]: all of it, or each sequence's `rows`."""
        step, outs = self.step, []
        for index, (length, queries) in enumerate(zip(step.lengths, step.queries, strict=True)):
            chosen = torch.tensor(rows[index] if rows else range(queries), device=self.q.device)
            keys = self._keys_in_use(length, queries)
            k = self._history(self.k_cache, "k", index, keys)
            v = self._history(self.v_cache, "v", index, keys)
            visible = step.visible(chosen[:, None] + (length - queries), keys)
            q = self._own_rows(self.q, index)[chosen]
            outs.append(masked_attention(q, k, v, visible, scale))
        return torch.cat(outs)

    def _keys_in_use(self, length: int, queries: int) -> Tensor:
        """Skips the keys behind a window, as a long cache in fp64 takes many gigabytes."""
        keys = torch.arange(self.step.keys_seen(length, queries), device=self.q.device)
        keys[self.step.first :] += length - len(keys)
        return keys

    def _own_rows(self, array: Tensor, index: int) -> Tensor:
        first = sum(self.step.queries[:index])
        return array.flatten(0, -3)[first : first + self.step.queries[index]].double()

    def _history(self, cache: Tensor, name: str, index: int, keys: Tensor) -> Tensor:
        """Some of one sequence's keys or values in fp64, as [keys, kv_heads, dim]."""
        table = self.block_table
        slots = cache[index] if table is None else cache[table[index].long()].flatten(0, 1)
        history = slots[keys].double()
        if self.step.fp8:
            history *= FP8_SCALE
        if self.step.append:
            history[-self.step.queries[index] :] = self._own_rows(self._options[name], index)
        return history

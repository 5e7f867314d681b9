"""One layer's attention on the tensors that vLLM keeps. It does not import vLLM."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import masks


@dataclass
class Step:
    """The requests of one forward pass. A padding request has no queries.

    The tensors are views of vLLM's own buffers, so a captured graph sees each later step.
    """

    tokens: int  # Under a full CUDA graph this includes padding, which belongs to no request.
    query_starts: Tensor  # [requests + 1]
    seq_lens: Tensor  # [requests], with this step's tokens
    block_table: Tensor  # [requests, pages]
    causal: bool = True


@dataclass(frozen=True)
class Layer:
    """A layer's settings. Its cache is `[pages, kv_heads, page_size, dim + v_dim]`, any strides."""

    dim: int
    scale: float
    window: int | None = None  # counts the query's own key
    softcap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    sinks: Tensor | None = None  # a parameter, whose values are loaded later
    fp8: bool = False

    def write(
        self, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, scales: tuple[Tensor, Tensor]
    ) -> None:
        """Stores `[tokens, kv_heads, dim]`. Padding has a negative slot, or none at all."""
        if not len(k) == len(v) == len(slots):
            count = min(len(k), len(slots))
            k, v, slots = k[:count], v[:count], slots[:count]
        attnkit.write_cache(*self._halves(cache), k, v, slots, **self._scales(cache, scales))

    def attend(
        self, q: Tensor, cache: Tensor, step: Step, scales: tuple[Tensor, Tensor], out: Tensor
    ) -> None:
        """Attends to a cache that already holds this step's keys. Later rows of `out` stay."""
        if len(q) != step.tokens:
            q, out = q[: step.tokens], out[: step.tokens]
        k_cache, v_cache = self._halves(cache)
        attnkit.attention_with_cache(
            q,
            k_cache,
            v_cache,
            step.seq_lens,
            block_table=step.block_table,
            cu_seqlens_q=step.query_starts,
            out=out,
            **self._options(step.causal, q.device),
            **self._scales(cache, scales),
        )

    def encode(self, q: Tensor, k: Tensor, v: Tensor, step: Step, out: Tensor) -> None:
        """Each request attends to its own tokens in both directions, with no cache."""
        q, k, v, out = (x[: step.tokens] for x in (q, k, v, out))
        options = self._options(False, q.device)
        out.copy_(attnkit.attention(q, k, v, cu_seqlens_q=step.query_starts, **options))

    def _halves(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        if self.fp8:  # vLLM allocates it as bytes.
            cache = cache.view(torch.float8_e4m3fn)
        by_token = cache.transpose(1, 2)
        return by_token[..., : self.dim], by_token[..., self.dim :]

    def _scales(self, cache: Tensor, scales: tuple[Tensor, Tensor]) -> dict[str, Any]:
        """A checkpoint may bring scales to a cache that is not fp8, where they mean nothing."""
        if not self.fp8:
            return {}
        heads = cache.shape[1]
        return {"k_scale": scales[0].expand(heads), "v_scale": scales[1].expand(heads)}

    def _options(self, causal: bool, device: torch.device) -> dict[str, Any]:
        return {
            "causal": causal,
            "mask": None if self.window is None else _window(self.window, causal),
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes and _uploaded(self.alibi_slopes, device),
            "sinks": self.sinks,
        }


@functools.cache
def _window(keys: int, causal: bool) -> masks.Mask:
    return masks.window(keys - 1, 0 if causal else keys - 1)


@functools.cache
def _uploaded(slopes: tuple[float, ...], device: torch.device) -> Tensor:
    """Made in the warm-up, not with the weights: vLLM's sleep mode may discard their memory."""
    return torch.tensor(slopes, dtype=torch.float32, device=device)

"""Translates what FlashAttention-3 adds to both training and decoding: fp8, `qv` and chunks."""

import numbers
from typing import Any

import torch
from torch import Tensor

from attnkit.compat.flash_attn._arguments import check_axes, check_device, check_like
from attnkit.compat.flash_attn._sequences import Tokens


def widened(array: Any, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Both 16-bit dtypes hold every e4m3 value. Anything else passes as it is."""
    is_fp8 = isinstance(array, Tensor) and array.dtype == torch.float8_e4m3fn
    return array.to(dtype) if is_fp8 else array


class Descales:
    """Factors for each sequence and KV head. They go to the queries and to the result, so that no
    key or value is rounded or moved.
    """

    def __init__(self, queries: Tokens, kv_heads: int, q: Any, k: Any, v: Any) -> None:
        for name, factor in (("q_descale", q), ("k_descale", k), ("v_descale", v)):
            if factor is not None:
                check_axes(name, factor, queries.batch, kv_heads)
                check_device(name, factor, queries.array)
                if not factor.is_floating_point():
                    raise TypeError(f"{name}: expected a float dtype, got {factor.dtype}")
        self._queries, self._q, self._k, self._v = queries, q, k, v

    def of_queries(self, q: Tensor, qv: Tensor | None, v_dim: int) -> Tensor:
        """`qv . v + q . k` is one product of wider rows, whose keys start with their values."""
        q = self._times(q, self._q, self._k)
        if qv is None:
            return q
        check_axes("qv", qv, *q.shape[:-1], v_dim)
        wide = widened(qv, q.dtype)
        check_like("qv", wide, q)
        return torch.cat([self._times(wide, self._q, self._v), q], -1)

    def of_out(self, out: Tensor) -> Tensor:
        return self._times(out, self._v, None)

    def _times(self, array: Tensor, first: Tensor | None, second: Tensor | None) -> Tensor:
        factor = first if second is None else second if first is None else first * second
        if factor is None:
            return array
        heads, kv_heads = array.shape[-2], factor.shape[1]
        if heads % kv_heads != 0:
            raise ValueError(f"q: expected a multiple of the {kv_heads} KV heads, got {heads}")
        factor = factor.repeat_interleave(heads // kv_heads, 1)
        return (array * self._queries.of_each(factor)[..., None]).to(array.dtype)


def has_chunks(attention_chunk: int) -> bool:
    if not isinstance(attention_chunk, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(
            f"attention_chunk: expected an integer, got {type(attention_chunk).__name__}"
        )
    return attention_chunk > 0


def chunk_starts(positions: Tensor, attention_chunk: int) -> Tensor:
    """A query before the first key gets a chunk that ends before it too."""
    return positions - positions % attention_chunk


def with_no_splits(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last two are the parts of a split call, and empty where FlashAttention makes none."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)

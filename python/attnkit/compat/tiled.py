"""Tiled attention on `[batch, heads, seq, dim]` NumPy arrays, with an explicit backward pass.

The arithmetic is fp64 on fp32 and fp64 arrays alike, with no fp64 copy of any of them.
"""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from attnkit import masks
from attnkit._frameworks import NUMPY, Arrays
from attnkit._operation import Operation
from attnkit._ops.attention import Attention

__all__ = ["flash_attention_bwd", "flash_attention_fwd"]

_Array = NDArray[Any]


def _seq_first(name: str, value: object) -> _Array:
    array: _Array = NUMPY.adopt(name, value)
    if array.ndim != 4:
        raise ValueError(
            f"{name}: expected 4 axes [batch, heads, seq, dim], got shape {list(array.shape)}"
        )
    return array.swapaxes(1, 2)


def _describe(
    arrays: Mapping[str, _Array], tile_size: int, causal: bool
) -> tuple[Operation, Arrays]:
    if tile_size < 1:
        raise ValueError(f"tile_size: expected a positive size, got {tile_size}")
    q, k, v = (_seq_first(name, arrays[name]) for name in "QKV")
    mask = masks.causal("top_left") if causal else None
    return Attention.describe(q, k, v, mask=mask, fp64_arithmetic=q.itemsize >= 4, return_lse=True)


def flash_attention_fwd(
    Q: _Array, K: _Array, V: _Array, tile_size: int, causal: bool = True
) -> tuple[_Array, dict[str, _Array]]:
    """Returns the output and a cache with the keys O, L (the log-sum-exp), Q, K and V.

    The result does not depend on `tile_size`, so the kernels keep to the tiles that suit the CPU.
    """
    cache = {"Q": Q, "K": K, "V": V}
    call, inputs = _describe(cache, tile_size, causal)
    out, lse = NUMPY.run(call, inputs)
    cache.update(O=out.swapaxes(1, 2), L=lse.swapaxes(1, 2))
    return cache["O"], cache


def flash_attention_bwd(
    dO: _Array, cache: Mapping[str, _Array], tile_size: int, causal: bool = True
) -> tuple[_Array, _Array, _Array]:
    """Returns dQ, dK and dV."""
    call, inputs = _describe(cache, tile_size, causal)
    out, lse = _seq_first("O", cache["O"]), NUMPY.adopt("L", cache["L"]).swapaxes(1, 2)
    d_out = _seq_first("dO", dO).astype(out.dtype, copy=False)
    dq, dk, dv = call.gradients(inputs, {"out": out, "lse": lse}, {"out": d_out}, ("q", "k", "v"))
    return dq.swapaxes(1, 2), dk.swapaxes(1, 2), dv.swapaxes(1, 2)

"""New tensors in a third of the time that PyTorch's factories take."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from attnkit._frameworks.base import RowForm, Shape, memory_order, sum_dtype
from attnkit._torch import internals

# The extents, the strides and the dtype.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

_ON_CPU: Allocator | None = internals.empty_on_cpu
_ON_CURRENT_GPU: Allocator | None = internals.empty_on_current_gpu


def allocator_beside(like: Tensor) -> Allocator:
    """Makes tensors of the class of `like`, on its device."""
    if type(like) is Tensor:
        if like.is_cuda:
            if _ON_CURRENT_GPU is not None and like.get_device() == internals.current_gpu():
                return _ON_CURRENT_GPU
        elif _ON_CPU is not None and like.is_cpu:
            return _ON_CPU
    return partial(_through_dispatcher, like)


def _through_dispatcher(like: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=dtype)


@lru_cache(maxsize=1024)
def contiguous(shape: Shape, dtype: torch.dtype | str) -> Layout:
    extents, strides, step = tuple(map(int, shape)), [], 1
    for extent in reversed(extents):
        strides.append(step)
        step *= max(extent, 1)
    return extents, tuple(strides[::-1]), getattr(torch, dtype) if isinstance(dtype, str) else dtype


@lru_cache(maxsize=1024)
def out_and_lse(
    q: Shape, q_strides: Shape | None, values: Shape, dtype: torch.dtype, form: RowForm
) -> tuple[Layout, ...]:
    """The layouts for `Framework.empty_out_and_lse`. It has q's strides if out follows them."""
    lse_dtype, heads_first, with_terms, _ = form
    shape = (*q[:-1], *values[-1:])
    order = range(len(shape)) if q_strides is None else memory_order(q_strides)
    _, steps, _ = contiguous(tuple(shape[at] for at in order), dtype)
    strides = tuple(steps[order.index(at)] for at in range(len(shape)))
    rows = (q[0], q[2], q[1]) if heads_first else q[:-1]
    lse = contiguous(rows, lse_dtype or sum_dtype(dtype))
    if with_terms:
        lse = (*lse[0], 3), (*lse[1], max(math.prod(rows), 1)), lse[2]
    return (tuple(map(int, shape)), strides, dtype), lse

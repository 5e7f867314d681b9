"""PyTorch's matrix products, as accurate as their dtype whatever the global settings are.

Every product here is given its output, which also keeps autocast away from it.
"""

from typing import Any

import torch
from torch import Tensor

_BACKENDS: Any = torch.backends


def working_dtype(like: Tensor) -> torch.dtype:
    if like.itemsize == 2:
        # Most CPUs multiply 16-bit matrices many times slower than fp32 ones.
        return like.dtype if like.is_cuda else torch.float32
    # Switching TF32 off would reach other threads. Hopper multiplies fp64 as fast as fp32.
    precision = (_BACKENDS.cuda if like.is_cuda else _BACKENDS.mkldnn).matmul.fp32_precision
    return like.dtype if precision in ("none", "ieee") else torch.float64


def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    dtype = working_dtype(a)
    if dtype != a.dtype:
        a, b = a.to(dtype), b.to(dtype)
    if out.dtype == dtype:
        _product(a, b, out, add)
    elif out.itemsize > dtype.itemsize:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        wide = out.to(dtype) if add else a.new_empty(out.shape)
        _product(a, b, wide, add)
        out.copy_(wide)


def _product(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    if add:
        torch.addmm(out, a, b, out=out)
    elif out.ndim == 2:
        torch.mm(a, b, out=out)
    else:
        torch.bmm(a, b, out=out)

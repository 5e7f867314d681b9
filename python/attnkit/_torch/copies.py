"""Copies between strided tensors, which PyTorch moves one element at a time however narrow."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = torch.int64
# A smaller copy takes less time than making its views would.
LEAST_BYTES = 1 << 20


def _has_whole_words(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    run = math.gcd(tensor.shape[-1], int(tensor.storage_offset()), *outer) * tensor.itemsize
    return inner == 1 and math.gcd(run, tensor.data_ptr()) % _WORD.itemsize == 0


def _in_words(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The same memory in fewer elements, where all allow it. The first is the target."""
    target = tensors[0]
    if target.nbytes > LEAST_BYTES and all(
        x.dtype == target.dtype and _has_whole_words(x) for x in tensors
    ):
        return [x.view(_WORD) for x in tensors]
    return tensors


def copy(source: Tensor, out: Tensor) -> None:
    out, source = _in_words((out, source))
    out.copy_(source)


def join_columns(parts: list[Tensor], out: Tensor) -> None:
    # PyTorch joins contiguous tensors by wide loads itself.
    if not all(map(Tensor.is_contiguous, parts)):
        out, *parts = _in_words((out, *parts))
    # Autocast leaves alone a call that is given its output.
    torch.cat(parts, -1, out=out)

"""The GPU memory that a pass needs while it runs."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

MEBIBYTE = 1 << 20


def working_mebibytes(
    make_pass: Callable[[], Callable[[], dict[str, Tensor]]], out: Tensor
) -> float:
    """The peak beyond an output like `out` and gradients. It includes what a forward saved."""
    gc.collect()  # older arrays that were freed during the pass would hide part of its peak
    torch.cuda.synchronize(out.device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = sum(x.nbytes for name, x in make_pass()().items() if name != "out")
    return (torch.cuda.max_memory_allocated() - before - out.nbytes - gradients) / MEBIBYTE

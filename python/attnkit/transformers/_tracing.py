"""Tells a call that runs now from one that is recorded to run later."""

import torch
from torch import Tensor


def is_recorded(tensor: Tensor) -> bool:
    """A compiled or captured call will meet other values, so nothing may be read or kept."""
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()

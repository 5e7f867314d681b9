"""Tells a call that runs now from one that is recorded to run later."""

import torch
from torch import Tensor

_COMPILER_IS_OLD = torch.__version__ < "2.16"


def is_in_old_compiler() -> bool:
    """It cannot read closures, and it overlooks the assignment of a number to a tensor's items."""
    return _COMPILER_IS_OLD and torch.compiler.is_dynamo_compiling()


def is_recorded(tensor: Tensor) -> bool:
    """A compiled or captured call will meet other values, so nothing may be read or kept."""
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()

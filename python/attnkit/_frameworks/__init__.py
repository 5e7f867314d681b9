"""One adapter for each kind of array. A framework is imported only after its arrays appear."""

import sys

import numpy as np

from attnkit._frameworks.base import Array, Framework, Operation, sum_dtype
from attnkit._frameworks.host_arrays import copy_without_repeats, host_array
from attnkit._frameworks.numpy_arrays import NUMPY

__all__ = ["NUMPY", "Array", "Framework", "Operation", "framework_of", "own", "sum_dtype"]

_by_type: dict[type, Framework] = {}


def _identify(value: object) -> Framework | None:
    if isinstance(value, np.ndarray):
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        from attnkit._frameworks.torch_tensors import TORCH

        return TORCH
    return None


def framework_of(name: str, array: object) -> Framework:
    framework = _by_type.get(type(array))
    if framework is None:
        framework = _identify(array)
        if framework is None:
            raise TypeError(
                f"{name}: expected a PyTorch tensor or a NumPy array, got {type(array).__name__}"
            )
        _by_type[type(array)] = framework
    return framework


def own(name: str, value: object) -> Array:
    """Keeps a tensor as it is. Lists and NumPy arrays do not record changes, so they are copied."""
    if _identify(value) not in (None, NUMPY):
        return value
    array = host_array(name, value)
    return np.broadcast_to(copy_without_repeats(array), array.shape)

"""What an adapter provides, the one for NumPy, and the choice of an adapter for an array."""

import sys

import numpy as np

from attnkit._frameworks.base import Array, Arrays, Backward, Framework, MutableFramework, sum_dtype
from attnkit._frameworks.host_arrays import copy_without_repeats, host_array
from attnkit._frameworks.numpy_arrays import NUMPY

__all__ = ["NUMPY", "Array", "Arrays", "Backward", "Framework", "MutableFramework", "sum_dtype"]

_eager_by_type: dict[type, Framework] = {np.ndarray: NUMPY}


def torch_is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def _load_adapter(value: object) -> Framework | None:
    """The only place that imports an adapter, once its framework's arrays have appeared."""
    if isinstance(value, np.ndarray):
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if not torch_is_compiling():
            from attnkit._torch.eager import TORCH

            if not (TORCH.is_wrapper(value) or TORCH.hands_over(value)):
                _eager_by_type[type(value)] = TORCH
                return TORCH
        from attnkit._torch.traced import TRACED_TORCH

        return TRACED_TORCH
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array | jax.core.Tracer):
        from attnkit._jax.arrays import JAX

        return JAX
    return None


def framework_of(name: str, array: object) -> Framework:
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_dynamo_compiling():
        framework = _eager_by_type.get(type(array))
        if framework is not None and not framework.hands_over(array):
            return framework
    framework = _load_adapter(array)
    if framework is None:
        raise TypeError(
            f"{name}: expected a PyTorch tensor, a NumPy array or a JAX array, "
            f"got {type(array).__name__}"
        )
    return framework


def mutable_framework_of(name: str, array: object) -> MutableFramework:
    framework = framework_of(name, array)
    if not isinstance(framework, MutableFramework):
        raise TypeError(f"{name}: expected a PyTorch tensor or a NumPy array, got a JAX array")
    return framework


def own(name: str, value: object) -> Array:
    """Keeps a tensor as it is. Lists and NumPy arrays do not record changes, so they are copied."""
    if _load_adapter(value) not in (None, NUMPY):
        return value
    if torch_is_compiling():
        return np.array(value)
    array = host_array(name, value)
    return np.broadcast_to(copy_without_repeats(array), array.shape)

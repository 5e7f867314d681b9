"""One adapter for each kind of array. A framework is imported only after its arrays appear."""

import sys
from typing import Any

import numpy as np

from attnkit._frameworks.base import Array, Framework, MutableFramework, sum_dtype
from attnkit._frameworks.host_arrays import copy_without_repeats, host_array
from attnkit._frameworks.numpy_arrays import NUMPY

__all__ = [
    "NUMPY",
    "Array",
    "Framework",
    "MutableFramework",
    "framework_of",
    "mutable_framework_of",
    "own",
    "sum_dtype",
    "torch_is_compiling",
]

_eager_by_type: dict[type, Framework] = {}


def torch_is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def _is_watched(torch: Any) -> bool:
    """Whether something records PyTorch's operators. It would miss a direct native call."""
    if torch.compiler.is_dynamo_compiling():
        return True
    core = torch._C
    return bool(core._len_torch_dispatch_stack() or core._is_tracing())


def _identify(value: object) -> Framework | None:
    if isinstance(value, np.ndarray):
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if _is_watched(torch) or type(value).__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
            from attnkit.torch_ops import TORCH_OPS

            return TORCH_OPS
        from attnkit._frameworks.torch_eager import TORCH

        _eager_by_type[type(value)] = TORCH
        return TORCH
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array | jax.core.Tracer):
        from attnkit._jax import JAX

        return JAX
    return None


def framework_of(name: str, array: object) -> Framework:
    torch = sys.modules.get("torch")
    known = torch is not None and not _is_watched(torch) and _eager_by_type.get(type(array))
    framework = known or _identify(array)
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
    if _identify(value) not in (None, NUMPY):
        return value
    if torch_is_compiling():
        return np.array(value)
    array = host_array(name, value)
    return np.broadcast_to(copy_without_repeats(array), array.shape)

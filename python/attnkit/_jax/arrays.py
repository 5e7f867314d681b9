"""The adapter for JAX arrays, concrete or traced."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks.base import Array, Arrays, Backward, Framework, Shape, as_int64
from attnkit._frameworks.host_arrays import host_array, narrowed_for_jax
from attnkit._jax import linen, native_call, transforms
from attnkit._operation import Operation

if jax.__version_info__ < (0, 10):
    raise ImportError(f"attnkit needs JAX 0.10 or later, got {jax.__version__}")


def _halves(seed: Any) -> Array:
    """The low and the high 32 bits."""
    if not isinstance(seed, jax.Array):
        return jnp.asarray(np.array([as_int64(seed)], "<i8").view("<u4"))
    is_raw_key = seed.dtype == np.uint32 and seed.shape == (2,)
    if is_raw_key or (seed.shape == () and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)):
        return jax.random.bits(seed, (2,), np.uint32)
    if seed.shape != () or not jnp.issubdtype(seed.dtype, np.integer):
        raise TypeError(f"seed: expected one integer or one key, got {jax.typeof(seed)}")
    return jnp.stack([seed, seed >> 16 >> 16]).astype(np.uint32)


class JaxFramework(Framework):
    def adopt(self, name: str, value: object) -> Array:
        if isinstance(value, np.ndarray):
            value = jnp.broadcast_to(narrowed_for_jax(name, host_array(name, value)), value.shape)
        if not isinstance(value, jax.Array):
            raise TypeError(
                f"{name}: expected a JAX array like the others, got {type(value).__name__}"
            )
        # The native side would take it for a seed.
        if value.dtype == np.uint32 or jnp.issubdtype(value.dtype, jax.dtypes.extended):
            raise TypeError(
                f"{name}: expected a float, signed integer or bool dtype, got {value.dtype}"
            )
        return value

    def place(self, name: str, value: object, like: Array) -> Array:
        return self.adopt(name, value if isinstance(value, jax.Array) else host_array(name, value))

    def uploads_for(self, like: Array) -> bool:
        return True

    def constant(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def seed(self, seed: Any, like: Array) -> tuple[int, Array]:
        if seed is None:
            raise ValueError("seed: expected a key or an integer for dropout in JAX, got None")
        return 0, _halves(seed)

    def run(self, operation: Operation, inputs: Arrays) -> Any:
        if operation.name == "attention":
            linen.refuse_lost_dropout(operation, sys._getframe(1).f_back)
        operation.prepare(inputs)
        results = transforms.forward(*transforms.split(operation, inputs))
        operation.requested += tuple(x for x in operation.written if x not in operation.requested)
        return operation.returned(results)

    def run_backward(self, operation: Operation, call: Backward) -> Arrays:
        recipe, operands = transforms.split(operation, call.inputs)
        recipe = replace(recipe, wanted=tuple(call.wanted))
        return dict(transforms.backward(recipe, operands, call.results, call.upstream))

    def explain(self, operation: Operation, inputs: Arrays) -> str:
        recipe, operands = transforms.split(operation, inputs)
        if any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(operands)):
            raise TypeError("q: expected a concrete array, whose device is known, got a traced one")
        return recipe.operation(operands.of_mask).explain(inputs)

    def call(self, function: str, arguments: Mapping[str, Any], unnamed: Sequence[Any] = ()) -> Any:
        return native_call.call(function, arguments, unnamed)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return native_call.Output(shape, dtype or like.dtype)

    def empty_like(self, like: Array) -> Array:
        return self.empty(like, like.shape)

    def zeros_like(self, like: Array) -> Array:
        return jnp.zeros_like(like)

    def product_itemsize(self, like: Array) -> int:
        return int(like.dtype.itemsize)

    def gpu_index(self, like: Array) -> int | None:
        """A traced array is taken to be on the default device."""
        device = next(iter(jax.devices() if isinstance(like, jax.core.Tracer) else like.devices()))
        return None if device.platform == "cpu" else int(device.local_hardware_id)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def queue(self, like: Array) -> None:
        return None


JAX = JaxFramework()

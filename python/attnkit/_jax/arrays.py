"""The adapter for JAX arrays, concrete or traced."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks.base import Array, Framework, Shape, as_int64
from attnkit._frameworks.host_arrays import copy_without_repeats, host_array
from attnkit._jax import native_call, transforms
from attnkit._operation import Operation

if jax.__version_info__ < (0, 10):
    raise ImportError(f"attnkit needs JAX 0.10 or later, got {jax.__version__}")


def narrowed(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """In the dtype that JAX would give it, with one slice of each broadcast axis."""
    distinct = copy_without_repeats(array)
    narrow = distinct.astype(jax.dtypes.canonicalize_dtype(distinct.dtype), copy=False)
    if distinct.dtype.kind in "iu" and (narrow != distinct).any():
        raise ValueError(
            f"{name}: expected values that fit {narrow.dtype}, as jax_enable_x64 is off, "
            f"got {distinct[narrow != distinct][0]}"
        )
    return narrow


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
            value = jnp.broadcast_to(narrowed(name, host_array(name, value)), value.shape)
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

    def seed(self, seed: Any, like: Array) -> tuple[int, Array]:
        if seed is None:
            raise ValueError("seed: expected a key or an integer for dropout in JAX, got None")
        return 0, _halves(seed)

    def run(
        self, operation: Operation, inputs: Sequence[Array], with_lse: bool = True
    ) -> tuple[Array, ...]:
        return tuple(transforms.forward(*transforms.split(operation, inputs)))

    def run_backward(
        self,
        operation: Operation,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        recipe, arrays = transforms.split(operation, inputs)
        return transforms.backward(recipe, tuple(wanted), arrays, tuple(results), tuple(upstream))

    def explain(self, operation: Operation, inputs: Sequence[Array]) -> str:
        recipe, arrays = transforms.split(operation, inputs)
        if any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(arrays)):
            raise TypeError("q: expected a concrete array, whose device is known, got a traced one")
        return recipe.operation(arrays).explain(inputs)

    def call(self, function: str, *arguments: object) -> Any:
        return native_call.call(function, arguments)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return native_call.Output(shape, dtype or like.dtype)

    def empty_like(self, like: Array) -> Array:
        return self.empty(like, like.shape)

    def zeros_like(self, like: Array) -> Array:
        return jnp.zeros_like(like)

    def product_itemsize(self, like: Array) -> int:
        return int(like.dtype.itemsize)

    def compute_capability(self, like: Array) -> tuple[int, int] | None:
        """A traced array is taken to be on the default device."""
        device = next(iter(jax.devices() if isinstance(like, jax.core.Tracer) else like.devices()))
        if device.platform == "cpu":
            return None
        major, minor = device.compute_capability.split(".")[:2]
        return int(major), int(minor)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def queue(self, like: Array) -> None:
        return None


JAX = JaxFramework()

"""JAX arrays, through XLA's foreign function interface."""

from attnkit._jax.arrays import JAX

__all__ = ["JAX"]

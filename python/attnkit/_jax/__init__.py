"""The adapter for JAX arrays, through XLA's foreign function interface."""

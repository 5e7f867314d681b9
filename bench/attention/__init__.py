"""Rows of `attention`, in PyTorch and in JAX."""

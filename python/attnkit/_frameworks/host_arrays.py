"""Lists and NumPy arrays, which may go with any framework's arrays."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

ML_DTYPES = ("bfloat16", "float8_e4m3fn")


def host_array(name: str, value: object) -> NDArray[Any]:
    """A NumPy array, list or number as an array of numbers in native byte order."""
    if isinstance(value, np.ndarray):
        array = value
    elif isinstance(value, list | tuple | range | int | float | np.generic):
        try:
            array = np.array(value)
        except ValueError as error:
            raise ValueError(f"{name}: expected rows of one length, got a ragged list") from error
        if array.size == 0:
            array = array.astype(np.int64)
    else:
        raise TypeError(f"{name}: expected a list or an array like q, got {type(value).__name__}")
    dtype = array.dtype
    if dtype.char not in "?bBhHiIlLqQefd" and dtype.name not in ML_DTYPES:
        raise TypeError(f"{name}: expected a float, integer or bool dtype, got {dtype}")
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def copy_without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """Keeps one slice of each broadcast axis."""
    kept = [slice(None) if stride else slice(1) for stride in array.strides]
    return array[(*kept, ...)].copy()


def narrowed_for_jax(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """In the dtype that JAX would give it, with one slice of each broadcast axis."""
    distinct, jax = copy_without_repeats(array), sys.modules["jax"]
    narrow: NDArray[Any] = distinct.astype(
        jax.dtypes.canonicalize_dtype(distinct.dtype), copy=False
    )
    if distinct.dtype.kind in "iu" and (narrow != distinct).any():
        raise ValueError(
            f"{name}: expected values that fit {narrow.dtype}, as jax_enable_x64 is off, "
            f"got {distinct[narrow != distinct][0]}"
        )
    return narrow

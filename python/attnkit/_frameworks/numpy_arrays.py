"""NumPy arrays, with bfloat16 and fp8 from ml_dtypes."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks.base import Array, MutableFramework, Shape, as_int64, memory_order
from attnkit._frameworks.host_arrays import host_array
from attnkit._library import address_of, native


class Outline(NamedTuple):
    """An array of which the native library learns only this much. A call on one is only checked."""

    shape: Shape
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return int(_words_of(self)[0].itemsize)


@lru_cache(maxsize=256)
def _words_of(outline: Outline) -> tuple[Any, object]:
    import tvm_ffi

    return tvm_ffi.dtype(str(outline.dtype).removeprefix("torch.")), tvm_ffi.Shape(outline.shape)


class NumPyFramework(MutableFramework):
    def adopt(self, name: str, value: object) -> Array:
        if not isinstance(value, np.ndarray):
            raise TypeError(
                f"{name}: expected a NumPy array like the others, got {type(value).__name__}"
            )
        return self.place(name, value, value)

    def adopt_writable(self, name: str, value: object) -> Array:
        array = self.adopt(name, value)
        copied = array is not value
        if copied:
            raise ValueError(
                f"{name}: expected an array that can be written in place, "
                "got one that is unaligned or not in native byte order"
            )
        if not array.flags.writeable:
            raise ValueError(f"{name}: expected a writable array, got a read-only one")
        return array

    def place(self, name: str, value: object, like: Array) -> Array:
        array = host_array(name, value)
        return array if array.flags.aligned else array.copy()

    def call(self, function: str, arguments: Mapping[str, Any], unnamed: Sequence[Any] = ()) -> Any:
        import tvm_ffi

        words: list[object] = []
        for value in (*arguments.values(), *unnamed):
            if isinstance(value, np.ndarray):
                if value.dtype.kind not in "biu" and value.dtype.char not in "efd":
                    words.append(tvm_ffi.dtype(value.dtype.name))
                    value = value.view(f"u{value.itemsize}")
                # Only the versioned protocol exports read-only arrays.
                words.append(tvm_ffi.from_dlpack(value.__dlpack__(max_version=(1, 0))))
            else:
                words += _words_of(value) if type(value) is Outline else (value,)
        return native(function)(False, address_of(*arguments), *words)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return np.empty(shape, dtype or like.dtype)

    def empty_in_order_of(self, like: Array, shape: Shape) -> Array:
        order = memory_order(like.strides)
        return self.empty(like, tuple(shape[at] for at in order)).transpose(np.argsort(order))

    def empty_like(self, like: Array) -> Array:
        rows_are_packed = like.strides[-1:] == (like.itemsize,) and 0 not in like.strides
        return np.empty_like(like, order="K" if rows_are_packed else "C", subok=False)

    def zeros_like(self, like: Array) -> Array:
        return np.zeros_like(like)

    def empty_bytes(self, like: Array, count: int) -> Array:
        memory = np.empty(count + 64, np.bool_)
        return memory[-memory.ctypes.data % 64 :]

    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> None:
        dtype = f"f{self.product_itemsize(a)}"
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
        if add:
            out[...] = out + a @ b
        elif out.dtype == dtype:
            np.matmul(a, b, out=out)
        else:
            out[...] = a @ b

    def product_itemsize(self, like: Array) -> int:
        # BLAS has no 16-bit products.
        return max(int(like.itemsize), 4)

    def side_by_side(self, arrays: Sequence[Array], may_share: bool) -> Array:
        shape = (*arrays[0].shape[:-1], sum(array.shape[-1] for array in arrays))
        return np.concatenate(arrays, axis=-1, out=self.empty(arrays[0], shape))

    def split(self, array: Array, sizes: Sequence[int], axis: int) -> Iterable[Array]:
        later_axes = (slice(None),) * (-axis - 1)
        for ends in pairwise(accumulate(sizes, initial=0)):
            yield array[(..., slice(*ends), *later_axes)]

    def view(self, array: Array, shape: Shape, strides: Shape, offset: int) -> Array:
        size = array.itemsize
        return np.ndarray(shape, array.dtype, array, offset * size, [x * size for x in strides])

    def wide_sum(self, array: Array, axis: int) -> Array:
        return array.sum(axis, dtype=f"f{max(array.itemsize, 4)}")

    def gpu_index(self, like: Array) -> None:
        return None

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def seed(self, seed: Any, like: Array) -> tuple[int, Array]:
        return as_int64(np.random.randint(2**63 - 1) if seed is None else seed), None

    def queue(self, like: Array) -> Hashable:
        return "numpy"

    def without_gradients(self) -> AbstractContextManager[object]:
        return nullcontext()


NUMPY = NumPyFramework()

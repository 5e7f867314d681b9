"""Checks the values in lists and host arrays before they go to a device, where none can raise.

The call is rehearsed on those arrays and on outlines of all others, so the native checks are the
same ones as on the CPU.
"""

from attnkit._frameworks.base import Array, Arrays, Shape
from attnkit._frameworks.numpy_arrays import NUMPY, NumPyFramework, Outline


class _Rehearsal(NumPyFramework):
    def place(self, name: str, value: Array, like: Array) -> Array:
        return Outline(value.shape, value.dtype)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return Outline(shape, dtype or like.dtype)

    def empty_like(self, like: Array) -> Array:
        return like

    def empty_in_order_of(self, like: Array, shape: Shape) -> Array:
        return self.empty(like, shape)

    def queue(self, like: Array) -> None:
        return None


REHEARSAL = _Rehearsal()


def stand_ins(inputs: Arrays, given: Arrays) -> Arrays:
    """`given` has some of the inputs as they were before `Framework.place`."""
    arrays: Arrays = {name: Outline(x.shape, x.dtype) for name, x in inputs.items()}
    for name, x in given.items():
        if not getattr(x, "is_cuda", False):
            arrays[name] = NUMPY.place(name, x.numpy() if hasattr(x, "numpy") else x, None)
    return arrays

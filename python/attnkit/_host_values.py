"""Checks the values in lists and host arrays before they go to a device, where none can raise.

The call is rehearsed on those arrays and on outlines of all others, so the native checks are the
same ones as on the CPU.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from attnkit._frameworks.base import Array, Shape
from attnkit._frameworks.numpy_arrays import NUMPY, NumPyFramework
from attnkit._operation import Operation


class _Outline(NamedTuple):
    """An array of which the native library learns only this much."""

    shape: Shape
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)


@lru_cache(maxsize=256)
def _words_of(outline: _Outline) -> tuple[object, object]:
    import tvm_ffi

    return tvm_ffi.dtype(str(outline.dtype).removeprefix("torch.")), tvm_ffi.Shape(outline.shape)


class _Rehearsal(NumPyFramework):
    def place(self, name: str, value: Array, like: Array) -> Array:
        return _Outline(value.shape, value.dtype)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return _Outline(shape, dtype or like.dtype)

    def queue(self, like: Array) -> None:
        return None

    def call(self, function: str, *arguments: object) -> Any:
        words: list[object] = []
        for argument in arguments:
            words += _words_of(argument) if isinstance(argument, _Outline) else (argument,)
        return super().call(function, *words)


_REHEARSAL = _Rehearsal()


def check_host_values(call: Operation, inputs: Sequence[Array], given: Mapping[int, Any]) -> None:
    """`given` has some of the inputs, by position, as they were before `Framework.place`."""
    uploaded = [at for at, x in given.items() if x is not inputs[at] and not _is_on_gpu(x)]
    if not uploaded:
        return
    rehearsed = [None if x is None else _Outline(x.shape, x.dtype) for x in inputs]
    for at in uploaded:
        value = given[at].numpy() if hasattr(given[at], "numpy") else given[at]
        rehearsed[at] = NUMPY.place("array", value, None)
    type(call)(_REHEARSAL, call.settings, call.mask).forward(rehearsed, with_lse=False)


def _is_on_gpu(value: object) -> bool:
    return getattr(value, "is_cuda", False)

"""Turns a native call that writes into its arguments into an XLA call that returns them."""

import ctypes
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import jax
import numpy as np

from attnkit._frameworks import Array
from attnkit._frameworks.numpy_arrays import NUMPY, Outline
from attnkit._jax.manual_axes import varying_like
from attnkit._library import call_native

_TARGET = "attnkit"


class _Word(IntEnum):
    """tvm-ffi's type indices, and the two of src/binding/xla/handlers.cpp."""

    NONE = 0
    INTEGER = 1
    BOOL = 2
    FLOAT = 3
    OPERAND = -1
    RESULT = -2


class Output:
    """Stands for an array until a call has written it. It may begin with the values of another."""

    def __init__(self, shape: Sequence[int], dtype: Any, value: Array = None) -> None:
        self.shape, self.dtype, self.value = tuple(shape), np.dtype(dtype), value


def value_of(array: Array | Output | None) -> Array:
    return array.value if isinstance(array, Output) else array


def call(function: str, arguments: Mapping[str, Any], unnamed: Sequence[Any]) -> Any:
    """A function with no outputs, such as a check, runs at once. Others are only checked now."""
    values = [*arguments.values(), *unnamed]
    outputs = [x for x in values if isinstance(x, Output)]
    if not outputs and not any(isinstance(x, jax.core.Tracer) for x in values):
        readable = {name: x for name, x in arguments.items() if not _is_seed(x)}
        return call_native(function, *unnamed, **readable)
    outlines = {name: _outline(x) for name, x in arguments.items()}
    NUMPY.call(function, outlines, [_outline(x) for x in unnamed])
    if outputs:
        _emit(function, " ".join(arguments), values, outputs)
    return None


def _is_seed(argument: object) -> bool:
    """It comes as its two halves, which XLA's handler reads as one int64."""
    return isinstance(argument, jax.Array) and argument.dtype == np.uint32


def _outline(argument: object) -> object:
    if not isinstance(argument, Output | jax.Array):
        return argument
    return Outline((), "int64") if _is_seed(argument) else Outline(argument.shape, argument.dtype)


def _emit(function: str, names: str, arguments: Sequence[Any], outputs: Sequence[Output]) -> None:
    operands: list[Array] = []
    words, origins = [], np.full(len(outputs), -1, np.int64)
    for argument in arguments:
        if isinstance(argument, Output):
            words += [_Word.RESULT, outputs.index(argument)]
            if argument.value is not None:
                origins[words[-1]] = len(operands)
                operands.append(argument.value)
        elif isinstance(argument, jax.Array):
            words += [_Word.OPERAND, len(operands)]
            operands.append(argument)
        else:
            words += _scalar_word(argument)
    _register_handlers()
    types = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs]
    aliases = {int(operand): result for result, operand in enumerate(origins) if operand >= 0}
    xla_call = jax.ffi.ffi_call(_TARGET, types, input_output_aliases=aliases)
    values = xla_call(
        *operands, function=function, names=names, words=np.array(words, np.int64), origins=origins
    )
    for output, value in zip(outputs, varying_like(values, operands), strict=True):
        output.value = value


def _scalar_word(value: Any) -> list[int]:
    if value is None:
        return [_Word.NONE, 0]
    if isinstance(value, bool):
        return [_Word.BOOL, value]
    if isinstance(value, int | np.integer):
        return [_Word.INTEGER, int(value)]
    return [_Word.FLOAT, int(np.float64(value).view(np.int64))]


@cache
def _register_handlers() -> None:
    for platform in ("cpu", "CUDA"):
        try:
            address = call_native("xla_handler", gpu=platform == "CUDA")
        except AttributeError:
            raise NotImplementedError(
                "this attnkit was built without XLA's headers; build it again with jaxlib installed"
            ) from None
        handler = ctypes.CFUNCTYPE(None)(address)
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform)

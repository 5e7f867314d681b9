"""Loads the native library on first use, because importing tvm-ffi imports PyTorch."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

NativeFunction = Callable[..., Any]

_name_lists: list[object] = []


def _find_library() -> Path:
    if named := os.environ.get("ATTNKIT_LIBRARY"):
        candidates = [Path(named)]
    else:
        # An editable install keeps the library in a second folder of the package.
        candidates = [Path(folder, "_native.so") for folder in sys.modules["attnkit"].__path__]
    for path in candidates:
        if path.is_file():
            return path.resolve()
    raise ImportError(
        f"attnkit's native library is not at {candidates[0]}: install the package with pip, "
        "or set ATTNKIT_LIBRARY to the _native.so of a CMake build"
    )


@cache
def _module() -> Any:
    import tvm_ffi

    tvm_ffi.register_error("NotImplementedError", NotImplementedError)
    if torch := sys.modules.get("torch"):
        tvm_ffi.register_error("OutOfDeviceMemory", torch.OutOfMemoryError)
    return tvm_ffi.load_module(str(_find_library()))


@cache
def native(name: str) -> NativeFunction:
    """One of the functions that src/binding exports.

    It takes whether to use PyTorch's threads, an `address_of` names, their values, and any others.
    """
    function: NativeFunction = _module()[name]
    return function


@cache
def address_of(*names: str) -> int:
    """Of a C string that lists them, for good. A string itself would be copied at every call."""
    _name_lists.append(text := ctypes.create_string_buffer(" ".join(names).encode()))
    return ctypes.addressof(text)


def call_native(function: str, *unnamed: object, **arguments: object) -> Any:
    """For the functions that need neither threads nor converted arrays."""
    return native(function)(False, address_of(*arguments), *arguments.values(), *unnamed)

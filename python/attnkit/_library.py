"""Loads the native library on first use, because importing tvm-ffi imports PyTorch."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

NativeFunction = Callable[..., Any]


@cache
def _module() -> Any:
    import tvm_ffi

    path = Path(os.environ.get("ATTNKIT_LIBRARY") or Path(__file__).with_name("_native.so"))
    if not path.is_file():
        raise ImportError(
            f"attnkit's native library is not at {path}: install the package with pip, "
            "or set ATTNKIT_LIBRARY to the _native.so of a CMake build"
        )
    tvm_ffi.register_error("NotImplementedError", NotImplementedError)
    return tvm_ffi.load_module(str(path.resolve()))


@cache
def native(name: str) -> NativeFunction:
    """One of the functions in src/binding/exports.cpp."""
    function: NativeFunction = _module()[name]
    return function

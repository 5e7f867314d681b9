"""Loads the native library on first use, because importing tvm-ffi imports PyTorch."""

import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

NativeFunction = Callable[..., Any]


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
    """One of the functions that src/binding exports."""
    function: NativeFunction = _module()[name]
    return function

"""What is installed, how it was built and which devices it sees."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata

from attnkit._library import _find_library, call_native

_PACKAGES = "apache-tvm-ffi", "numpy", "torch", "jax", "transformers"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def facts() -> Iterator[tuple[str, str]]:
    """Labels and values, with those that need the native library last."""
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        yield package, _version(package)
    for name, value in sorted(os.environ.items()):
        if name.startswith("ATTNKIT_"):
            yield name, value
    yield "library", str(_find_library())
    for line in str(call_native("inventory")).splitlines():
        label, _, value = line.partition("\t")
        yield label, value

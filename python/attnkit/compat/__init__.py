"""Drop-in replacements for other libraries' attention functions."""

import importlib
from types import ModuleType

from attnkit.compat import fastdeploy, tiled, vllm

__all__ = ["fastdeploy", "tiled", "vllm"]


def __getattr__(name: str) -> ModuleType:
    """These import PyTorch, so they load on first use."""
    if name in ("fla", "flash_attn", "flash_attn_3", "flash_mla"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

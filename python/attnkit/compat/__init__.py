"""Drop-in replacements for other libraries' attention functions."""

from attnkit.compat import fastdeploy, tiled, vllm

__all__ = ["fastdeploy", "tiled", "vllm"]

"""Drop-in replacements for other libraries' attention functions."""

from attnkit.compat import fastdeploy, tiled

__all__ = ["fastdeploy", "tiled"]

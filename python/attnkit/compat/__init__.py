"""Drop-in replacements for other libraries' attention functions."""

from attnkit.compat import tiled

__all__ = ["tiled"]

"""Sends PyTorch's own `scaled_dot_product_attention` to the drop-in. It imports PyTorch late."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_lock = threading.Lock()
_routes: set["Route"] = set()
_changes = ExitStack()


class Route:
    """Active from its making until `remove`, or until the end of its `with` block."""

    def __init__(self, divert: Callable[[], ExitStack]) -> None:
        with _lock:
            if not _routes:
                _changes.push(divert())
            _routes.add(self)

    def remove(self) -> None:
        """PyTorch's kernels return once no route is left."""
        with _lock:
            _routes.discard(self)
            if not _routes:
                _changes.close()

    def __enter__(self) -> "Route":
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()


def route_sdpa() -> Route:
    """Makes `torch.nn.functional.scaled_dot_product_attention` run on attnkit, in all threads.

    That lasts until `.remove()` is called on the result or, as a context manager, until it exits.
    """
    from attnkit.compat._diversion import divert

    return Route(divert)


def offer_to_pytorch() -> None:
    """Lets `torch.nn.attention.activate_flash_attention_impl("attnkit")` start a route."""
    from torch.nn.attention import register_flash_attention_impl

    register_flash_attention_impl("attnkit", register_fn=route_sdpa)

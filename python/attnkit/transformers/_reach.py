"""Reads transformers' mask functions as how far each query sees, without evaluating them.

They are closures made by a few factories in `transformers.masking_utils`. Any other function is
reported as unknown and gets evaluated, so a factory that is renamed costs speed, not correctness.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import masking_utils

from attnkit.transformers._tracing import is_in_old_compiler

MaskFunction = Callable[..., Any]
# A number of keys: the same for all queries, one for each as [batch, queries], or no limit.
Limit = int | Tensor | None

_CLOSURES = {
    "and_masks": ("mask_functions",),
    "chunked_overlay": ("chunk_size", "left_padding"),
    "packed_sequence_mask_function": ("packed_sequence_mask",),
    "remap_positions_for_packed_sequence": ("mask_function", "position_ids"),
    "sliding_window_bidirectional_overlay": ("sliding_window",),
    "sliding_window_overlay": ("sliding_window",),
}


class Reach(NamedTuple):
    """The query at position `p` sees keys `p - left` to `p + right`."""

    left: Limit = None
    right: Limit = None
    packed: bool = False  # It ends at the edges of packed sequences.
    remapped: bool = False  # It holds only inside them.


def reach_of(function: MaskFunction, positions: Callable[[], Tensor]) -> Reach | None:
    """None for an unknown function. `positions` gives the queries', if they are needed."""
    reach = _read(function, positions)
    return None if reach is None or (reach.remapped and not reach.packed) else reach


def reach_inside(ids: Tensor, function: MaskFunction, positions: Tensor) -> Reach | None:
    """The reach of a function in each of the sequences that `ids` number, as if it were alone."""
    edges = _to_edges(ids, positions)
    return _intersection([reach_of(function, lambda: cast(Tensor, edges.left)), edges])


def _to_edges(ids: Tensor, positions: Tensor) -> Reach:
    ids = ids.contiguous()  # They never decrease.
    first, end = torch.searchsorted(ids, ids), torch.searchsorted(ids, ids, right=True)
    return Reach(positions - first, end - 1 - positions, packed=True)


def _read(function: MaskFunction, positions: Callable[[], Tensor]) -> Reach | None:
    if function is masking_utils.causal_mask_function:
        return Reach(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Reach()

    factory, held = _opened(function)
    if factory == "sliding_window_overlay":
        return Reach(left=held[0] - 1)
    if factory == "sliding_window_bidirectional_overlay":
        return Reach(held[0], held[0])
    if factory == "chunked_overlay":
        size, left_padding = held
        earlier = (positions() - left_padding[:, None]) % size
        return Reach(earlier, size - 1 - earlier)
    if factory == "packed_sequence_mask_function" and held[0].ndim == 2:
        return _to_edges(held[0], positions())
    if factory == "remap_positions_for_packed_sequence":
        inner = _read(held[0], lambda: held[1])
        return None if inner is None else Reach(inner.left, inner.right, remapped=True)
    if factory == "and_masks":
        return _intersection([_read(part, positions) for part in held[0]])
    return None


def _opened(function: Any) -> tuple[str | None, list[Any]]:
    """The known factory that made a function, and the values it holds."""
    if is_in_old_compiler():
        return None, []
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename != masking_utils.__file__:
        return None, []
    factory = function.__qualname__.split(".")[0]
    if _CLOSURES.get(factory) != code.co_freevars:
        return None, []
    return factory, [cell.cell_contents for cell in function.__closure__]


def _intersection(parts: list[Reach | None]) -> Reach | None:
    both = Reach()
    for part in parts:
        if part is None:
            return None
        both = Reach(
            _least(both.left, part.left),
            _least(both.right, part.right),
            both.packed or part.packed,
            both.remapped or part.remapped,
        )
    return both


def _least(a: Limit, b: Limit) -> Limit:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, Tensor):
        return torch.minimum(a, b) if isinstance(b, Tensor) else a.clamp(max=b)
    return b.clamp(max=a) if isinstance(b, Tensor) else min(a, b)

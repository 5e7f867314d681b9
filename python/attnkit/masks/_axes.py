"""Where a mask's arrays have their batch and their heads."""

from collections.abc import Sequence

from attnkit._frameworks.axes import SCORES, Axes
from attnkit.masks._flat import unflatten
from attnkit.masks._nodes import Kind, MaskArray


def axes_of(kind: int, rank: int) -> Axes:
    if kind == Kind.RANGES:
        return Axes(-3, -2) if rank > 2 else Axes(-2)
    return {Kind.PREFIX: Axes(-1), Kind.DOCUMENTS: Axes(-2)}.get(kind, SCORES)


def axes_of_flat(codes: Sequence[int], ranks: Sequence[int]) -> list[Axes]:
    """For the arrays of `Mask.flat`, which have these ranks."""
    nodes = unflatten(codes, ranks)
    return [axes_of(node[0], x.value) for node in nodes for x in node if isinstance(x, MaskArray)]

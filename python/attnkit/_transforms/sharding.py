"""Which arrays of a call are cut when devices share out its batch or its heads."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from attnkit._frameworks.axes import Axes
from attnkit._frameworks.base import Shape
from attnkit._transforms.recipe import Operands, Recipe

Along = Literal["batch", "heads"]
# kScatter of src/core/attention/dropout.h.
DROPOUT_SCATTER = 0xD1342543DE82EF95


def cuts(recipe: Recipe, shapes: Operands, along: Along) -> list[int | None] | None:
    """The axis on which each array of `flat()` is cut, or None if the call cannot be split so.

    An array with no such axis goes whole to every part, and its gradient is the sum of theirs.
    """
    flat = shapes.flat()
    axes = recipe.axes(shapes.holding(map(len, flat)))
    found = [_cut(of, along, shape) for of, shape in zip(axes, flat, strict=True)]
    inputs = shapes.holding(found).inputs
    if None in axes or getattr(axes[0], along) is None or set(found) == {None}:
        return None
    return None if any(inputs[x] is None for x in recipe.kind.written) else found


def cuts_of_made(
    recipe: Recipe, shapes: Operands, made: Mapping[str, Shape], along: Along
) -> dict[str, int | None]:
    """The same for what the pass makes. Those with no axis are sums over the parts."""
    ranks = {name: len(shape) for name, shape in shapes.inputs.items()}
    return {name: _cut(recipe.axes_of_made(name, ranks), along, x) for name, x in made.items()}


def divides(parts: int, shapes: Iterable[Shape], axes: Iterable[int | None]) -> bool:
    """Parts of unequal size would pair heads with the wrong KV heads."""
    return all(at is None or x[at] % parts == 0 for x, at in zip(shapes, axes, strict=True))


def seed_of_part(seed: Any, first_sequence: Any, first_head: Any) -> Any:
    """With this, modulo 2**64, a part drops what the whole call would."""
    return seed + (first_sequence << 32 | first_head) * DROPOUT_SCATTER


def _cut(axes: Axes | None, along: Along, shape: Shape) -> int | None:
    axis: int | None = None if axes is None else getattr(axes, along)
    if axis is None or not -len(shape) <= axis < len(shape) or shape[axis] == 1:
        return None
    return axis % len(shape)

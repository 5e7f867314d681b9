"""vmap in one call, whose batch the mapped axis joins."""

from collections.abc import Callable, Sequence
from typing import Any

from attnkit._frameworks import Array, Arrays
from attnkit._frameworks.base import Shape
from attnkit._transforms.recipe import Operands, Recipe


def as_one_batch(
    run: Callable[[Operands], Arrays],
    recipe: Recipe,
    operands: Operands,
    is_mapped: Sequence[bool],
    size: int,
    library: Any,
) -> Arrays | None:
    """The mapped arrays of `operands.flat()`, and all results, start with an axis of `size`.

    `library` is torch or jax.numpy. None says that the slices must run in turn.
    """
    arrays = operands.flat()
    shapes = [tuple(x.shape)[mapped:] for x, mapped in zip(arrays, is_mapped, strict=True)]
    axes = [x.batch for x in recipe.axes(operands.holding(map(len, shapes))) if x is not None]
    # A sequence's place in the batch decides what it drops.
    if size == 0 or recipe.has_dropout or len(axes) < len(arrays) or axes[0] != 0 or not shapes[0]:
        return None

    like_inputs, joined = recipe.made_like_inputs, []
    needs_slices = operands.holding(is_mapped)
    needs_slices.inputs.update(dict.fromkeys(like_inputs.values() & operands.inputs.keys(), True))
    sliced = needs_slices.flat()
    for at, (array, shape, axis) in enumerate(zip(arrays, shapes, axes, strict=True)):
        if sliced[at] or not _serves_any_batch(shape, axis):
            if (whole := _with_batch(shape, axis, shapes[0][0], is_mapped[at])) is None:
                return None
            slices = array.reshape(size if is_mapped[at] else 1, *whole)
            array = library.broadcast_to(slices, (size, *whole))
            array = array.reshape(size * whole[0], *whole[1:])
        joined.append(array)

    def unjoined(name: str, array: Array) -> Array:
        if name in like_inputs:
            return array.reshape(size, *operands.holding(shapes).inputs[like_inputs[name]])
        return array.reshape(size, array.shape[0] // size, *array.shape[1:])

    return {name: unjoined(name, x) for name, x in run(operands.holding(joined)).items()}


def _serves_any_batch(shape: Shape, axis: int | None) -> bool:
    return axis is None or (axis < 0 and (len(shape) < -axis or shape[axis] == 1))


def _with_batch(shape: Shape, axis: int | None, batch: int, is_mapped: bool) -> Shape | None:
    """The shape with the batch as its first axis, if the array can join."""
    if axis is None or (axis == 0 and not shape):
        return None
    if axis == 0:
        return shape
    whole = (1,) * (-axis - len(shape)) + shape
    # Repeating a bias or a mask could take more memory than the whole call.
    fits = len(whole) == -axis and whole[0] == batch and (is_mapped or batch == 1)
    return whole if fits else None

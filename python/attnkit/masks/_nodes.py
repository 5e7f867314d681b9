"""The nodes of a mask expression and the arrays they hold."""

from collections.abc import Hashable
from typing import Any, Final, TypeAlias

import numpy as np

from attnkit._frameworks import Array, Framework, framework_of, own
from attnkit._frameworks.host_arrays import narrowed_for_jax

_MAX_COPIES = 16

# A kind, then its arguments in the order that src/binding/arguments.cpp reads them.
Node: TypeAlias = tuple[Any, ...]


class Kind:
    """The values of MaskCode in src/binding/arguments.h."""

    WINDOW: Final = 0
    RANGES: Final = 1
    PREFIX: Final = 2
    DOCUMENTS: Final = 3
    BLOCKS: Final = 4
    BOTH: Final = 5
    EITHER: Final = 6
    TREE: Final = 7
    SELECTED: Final = 8
    RECTANGLES: Final = 9
    # Follows its one operand, and names the lengths that a call must have.
    ONLY_FOR: Final = 10


class MaskArray:
    """An array of a mask, with the copies of it that were sent to devices."""

    def __init__(self, name: str, value: Array) -> None:
        self.name, self.value = name, value
        self._copies: dict[Hashable, Array] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return MaskArray, (self.name, self.value)

    @property
    def framework(self) -> Framework:
        return framework_of(self.name, self.value)

    def on(self, framework: Framework, like: Array) -> Array:
        """What the array holds now, on the device of `like`."""
        # Only a NumPy array is the mask's own copy, which nothing can change.
        if not isinstance(self.value, np.ndarray) or (queue := framework.queue(like)) is None:
            return framework.place(self.name, self.value, like)
        if (copy := self._copies.get(queue)) is None:
            if len(self._copies) >= _MAX_COPIES:
                self._copies.clear()
            copy = self._copies[queue] = framework.place(self.name, self.value, like)
        return copy

    def as_jax_leaf(self) -> Array:
        """Refuses values that `jax.jit` would truncate without a word."""
        if isinstance(self.value, np.ndarray):
            narrowed_for_jax(self.name, self.value)
        return self.value


def given_array(name: str, value: object) -> MaskArray:
    return MaskArray(name, own(name, value))

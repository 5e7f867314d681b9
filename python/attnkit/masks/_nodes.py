"""The nodes of a mask expression and the arrays they hold."""

from collections.abc import Hashable
from typing import Any, Final, TypeAlias

from attnkit._frameworks import NUMPY, Array, Framework, framework_of, own

_MAX_COPIES = 16

# A kind, then its arguments in the order that src/binding/arguments.cpp reads them.
Node: TypeAlias = tuple[Any, ...]


class Kind:
    """The values of Mask::Node::Kind in include/attnkit/mask.h."""

    WINDOW: Final = 0
    RANGES: Final = 1
    PREFIX: Final = 2
    DOCUMENTS: Final = 3
    BLOCKS: Final = 4
    BOTH: Final = 5
    EITHER: Final = 6
    TREE: Final = 7


class MaskArray:
    """An array of a mask, with the copies of it that were sent to devices."""

    def __init__(self, name: str, value: Array) -> None:
        self.name, self.value = name, value
        self._copies: dict[Hashable, tuple[Hashable, Array]] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return MaskArray, (self.name, self.value)

    @property
    def framework(self) -> Framework:
        return framework_of(self.name, self.value)

    def version(self) -> Hashable | None:
        framework = self.framework
        return "a private copy" if framework is NUMPY else framework.version(self.value)

    def on(self, framework: Framework, like: Array, queue: Hashable | None) -> Array:
        version = self.version()
        if queue is None or version is None:
            return framework.place(self.name, self.value, like)
        kept = self._copies.get(queue)
        if kept is None or kept[0] != version:
            if len(self._copies) >= _MAX_COPIES:
                self._copies.clear()
            kept = self._copies[queue] = version, framework.place(self.name, self.value, like)
        return kept[1]


def given_array(name: str, value: object) -> MaskArray:
    return MaskArray(name, own(name, value))

"""A pass of an operation, as a static part and the arrays that a transform may replace."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from attnkit._frameworks import Array, Arrays, Framework
from attnkit._frameworks.axes import Axes
from attnkit._operation import Operation
from attnkit.masks import Mask
from attnkit.masks._axes import axes_of_flat

_NONE: OrderedDict[str, Array] = OrderedDict()


class Operands(NamedTuple):
    """JAX would sort the names in plain dictionaries. Only a backward has the last two."""

    inputs: OrderedDict[str, Array]
    of_mask: tuple[Array, ...] = ()
    results: OrderedDict[str, Array] = _NONE
    upstream: OrderedDict[str, Array] = _NONE

    def flat(self) -> list[Array]:
        inputs, of_mask, results, upstream = self
        return [*inputs.values(), *of_mask, *results.values(), *upstream.values()]

    def holding(self, flat: Iterable[Any]) -> "Operands":
        """These names, with other values in the order of `flat()`."""
        values = iter(flat)

        def named(names: Iterable[str]) -> OrderedDict[str, Any]:
            return OrderedDict((name, next(values)) for name in names)

        inputs, of_mask = named(self.inputs), tuple([next(values) for _ in self.of_mask])
        return Operands(inputs, of_mask, named(self.results), named(self.upstream))


@dataclass(frozen=True)
class Recipe:
    kind: type[Operation]
    framework: Framework
    settings: tuple[tuple[str, Any], ...]
    requested: tuple[str, ...]
    mask_codes: tuple[Any, ...]
    # The inputs whose gradients a backward gives. A forward has none.
    wanted: tuple[str, ...] = ()

    def operation(self, of_mask: Sequence[Array]) -> Operation:
        mask = Mask.from_flat(self.mask_codes, of_mask) if self.mask_codes else None
        return self.kind(self.framework, dict(self.settings), self.requested, mask)

    @property
    def has_dropout(self) -> bool:
        return bool(dict(self.settings).get("dropout_p"))

    @property
    def made_like_inputs(self) -> dict[str, str]:
        """For each array that the pass makes in the shape of an input, that input."""
        made = {name: name for name in self.wanted or self.kind.written}
        results = self.kind.RESULTS.items()
        return made | {name: x.like for name, x in results if x.like and name in self.requested}

    def axes(self, ranks: Operands) -> list[Axes | None]:
        """In the order of `flat()`. None is an array that serves only the whole call."""
        named = [*ranks.inputs, *ranks.results, *ranks.upstream]
        axes = [self.kind.axes_of(name, ranks.inputs) for name in named]
        of_mask = axes_of_flat(self.mask_codes, ranks.of_mask)
        at = len(ranks.inputs)
        return [*axes[:at], *of_mask, *axes[at:]]

    def axes_of_made(self, name: str, ranks: Mapping[str, int]) -> Axes | None:
        return self.kind.axes_of(self.made_like_inputs.get(name, name), ranks)


def split(operation: Operation, inputs: Arrays) -> tuple[Recipe, Operands]:
    codes, of_mask = operation.flat_mask(inputs)
    kind, framework, settings = type(operation), operation.framework, operation.settings
    recipe = Recipe(kind, framework, (*settings.items(),), operation.requested, (*codes,))
    return recipe, Operands(OrderedDict(inputs), (*of_mask,))

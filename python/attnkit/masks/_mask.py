"""A mask expression."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks import NUMPY, Array, Framework, torch_is_compiling
from attnkit.masks._axes import axes_of
from attnkit.masks._dense import evaluate
from attnkit.masks._flat import flatten, unflatten
from attnkit.masks._nodes import Kind, MaskArray, Node, given_array
from attnkit.masks._rows import can_cut_rows, cut_rows, keys_per_row

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Mask:
    """Made by the functions of `attnkit.masks`."""

    # Makes NumPy leave `array & mask` to this class.
    __array_ufunc__ = None

    def __init__(self, nodes: Sequence[Node]) -> None:
        """`nodes` are in postfix order."""
        self._nodes = tuple(nodes)
        self.words = [word for node in nodes for word in node]
        self._arrays = [word for word in self.words if isinstance(word, MaskArray)]
        self.is_band = all(node[0] in (Kind.WINDOW, Kind.BOTH) for node in nodes)
        if not torch_is_compiling() and sys.modules.get("jax") is not None:
            _register_as_pytree()

    def __and__(self, other: Mask | Array) -> Mask:
        return self._join(other, Kind.BOTH)

    def __or__(self, other: Mask | Array) -> Mask:
        return self._join(other, Kind.EITHER)

    __rand__ = __and__
    __ror__ = __or__

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a mask is neither true nor false: join masks with & and |, not with `and` and `or`, "
            "and pass one as mask=, not as causal="
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Mask, (self._nodes,)

    def __repr__(self) -> str:
        stack: list[str] = []
        for kind, *arguments in self._nodes:
            if kind in (Kind.BOTH, Kind.EITHER):
                second, first = stack.pop(), stack.pop()
                stack.append(f"({first} {'&' if kind == Kind.BOTH else '|'} {second})")
            elif kind == Kind.ONLY_FOR:
                stack.append(f"from_function({stack.pop()}, {arguments[0]}, {arguments[1]})")
            else:
                stack.append(_describe_leaf(kind, arguments))
        return stack[0]

    def to_dense(self, q_len: int, k_len: int) -> Array:
        """The booleans, as `[q_len, k_len]`, or `[B, H, q_len, k_len]` if its arrays have a batch
        or head axis. A mask that holds tensors gives a tensor on their device; others give NumPy.
        """
        visible = self._booleans(q_len, k_len)
        for array in self._arrays:
            if array.framework is not NUMPY:
                return array.framework.place("mask", visible, array.value)
        return visible

    def plot(
        self,
        q_len: int,
        k_len: int,
        *,
        batch: int = 0,
        head: int = 0,
        tile: tuple[int, int] = (128, 128),
        ax: Axes | None = None,
    ) -> Axes:
        """Draws one head's mask over its skipped, partial and full tiles. Needs matplotlib."""
        from attnkit.masks._plot import plot_tiles

        visible = self._booleans(q_len, k_len)
        if visible.ndim == 4:
            visible = visible[batch if len(visible) > 1 else 0]
            visible = visible[head if len(visible) > 1 else 0]
        return plot_tiles(visible, tile, ax)

    def words_on(self, framework: Framework, like: Array) -> Sequence[object]:
        """The expression for the native library, with its arrays on the device of `like`."""
        if not self._arrays:
            return self.words
        return [x.on(framework, like) if type(x) is MaskArray else x for x in self.words]

    def nodes_with(self, value_of: Callable[[MaskArray], Array]) -> list[Node]:
        return [
            tuple(value_of(x) if isinstance(x, MaskArray) else x for x in node)
            for node in self._nodes
        ]

    def flat(self) -> tuple[list[int], list[MaskArray]]:
        """`from_flat` makes the same mask from these codes and the arrays' values."""
        return flatten(self._nodes)

    @staticmethod
    def from_flat(codes: Sequence[int], arrays: Sequence[Array]) -> Mask:
        return Mask(unflatten(codes, arrays))

    @property
    def has_prefix(self) -> bool:
        return any(node[0] == Kind.PREFIX for node in self._nodes)

    @property
    def selects(self) -> bool:
        return any(node[0] == Kind.SELECTED for node in self._nodes)

    @property
    def keys_per_row(self) -> float:
        """An estimate, in which only selections and bounded windows count."""
        return keys_per_row(self._nodes)

    def can_cut_rows(self, keeps_positions: bool, packed: bool) -> bool:
        """`keeps_positions` says whether the keys are cut too, so that each row keeps its `p`."""
        return can_cut_rows(self._nodes, keeps_positions, packed)

    def for_rows(self, rows: slice, keys: slice) -> Mask:
        """The mask of these rows and first keys alone, if it `can_cut_rows`."""
        return Mask(cut_rows(self._nodes, rows, keys))

    @property
    def has_heads(self) -> bool:
        """Whether any of its arrays has a slice for each head."""
        return any(_head_axis(node[0], word) for node in self._nodes for word in node)

    def for_heads(self, first: int, end: int) -> Mask:
        """The mask of these heads alone. A selection has one list for all heads, or for each."""
        if not self.has_heads:
            return self

        def part_of(array: Array, axis: int) -> Array:
            return array[(..., slice(first, end), *(slice(None),) * (-axis - 1))]

        return self.map_heads(part_of)

    def map_heads(self, function: Callable[[Array, int], Array]) -> Mask:
        """Replaces each array that has a slice for each head, or for each KV head, with
        `function(array, head_axis)`.
        """

        def mapped(kind: int, word: Any) -> Any:
            axis = _head_axis(kind, word)
            return MaskArray(word.name, function(word.value, axis)) if axis else word

        return Mask([tuple(mapped(node[0], word) for word in node) for node in self._nodes])

    def _join(self, other: Mask | Array, kind: int) -> Mask:
        if not isinstance(other, Mask):
            other = _of_booleans(other)
        return Mask([*self._nodes, *other._nodes, (kind,)])

    def _booleans(self, q_len: int, k_len: int) -> NDArray[np.bool_]:
        return evaluate(self.nodes_with(lambda x: x.framework.to_numpy(x.value)), q_len, k_len)


def as_mask(mask: Mask | Array | None) -> Mask | None:
    return mask if mask is None or isinstance(mask, Mask) else _of_booleans(mask)


def causal_by_default(mask: Mask | None) -> bool:
    """The setting of a function that is causal unless it is told otherwise."""
    if mask is not None and mask.has_prefix:
        raise ValueError(
            "causal: expected an explicit causal= with masks.prefix_lm, as the default of True "
            "cancels the prefix; pass causal=False to keep it"
        )
    return True


def _of_booleans(visible: Array) -> Mask:
    return Mask([(Kind.BLOCKS, given_array("mask", visible), 1)])


@cache
def _register_as_pytree() -> None:
    """Lets a mask be an argument of a transformed function."""

    def leaves_and_codes(mask: Mask) -> tuple[list[Array], tuple[int, ...]]:
        codes, arrays = mask.flat()
        return [array.as_jax_leaf() for array in arrays], tuple(codes)

    sys.modules["jax"].tree_util.register_pytree_node(Mask, leaves_and_codes, Mask.from_flat)


def _head_axis(kind: int, word: object) -> int | None:
    """Counted from the last axis; None for a word that all heads share."""
    if not isinstance(word, MaskArray) or word.value.ndim < 3:
        return None
    axis = axes_of(kind, word.value.ndim).heads
    return axis if axis is not None and word.value.shape[axis] > 1 else None


def _describe_leaf(kind: int, arguments: Sequence[Any]) -> str:
    if kind == Kind.WINDOW:
        left, right, top_left = arguments
        return f"window({left}, {right}" + (", align='top_left')" if top_left else ")")
    if kind == Kind.RECTANGLES:
        return _describe_leaf(Kind.BLOCKS, (arguments[0], tuple(arguments[1:])))
    names = {
        Kind.PREFIX: "prefix_lm",
        Kind.DOCUMENTS: "documents",
        Kind.BLOCKS: "blocks",
        Kind.TREE: "tree",
        Kind.SELECTED: "selected",
    }
    name = names.get(kind, "row_ends" if arguments[0] is None else "ranges")
    shown = (
        f"<{list(word.value.shape)}>" if isinstance(word, MaskArray) else str(word)
        for word in arguments
        if word is not None
    )
    return f"{name}({', '.join(shown)})"

"""What a mask says about its rows: how many keys each sees, and the mask of some of them."""

import math
from collections.abc import Sequence
from typing import Any

from attnkit.masks._nodes import Kind, MaskArray, Node


def keys_per_row(nodes: Sequence[Node]) -> float:
    stack: list[float] = []
    for kind, *words in nodes:
        if kind == Kind.BOTH:
            stack.append(min(stack.pop(), stack.pop()))
        elif kind == Kind.EITHER:
            known = [keys for keys in (stack.pop(), stack.pop()) if keys < math.inf]
            stack.append(sum(known) if known else math.inf)
        elif kind == Kind.SELECTED:
            stack.append(words[0].value.shape[-1] * words[1])
        elif kind == Kind.WINDOW and None not in words[:2]:
            stack.append(words[0] + words[1] + 1)
        elif kind != Kind.ONLY_FOR:
            stack.append(math.inf)
    return stack[0]


def can_cut_rows(nodes: Sequence[Node], keeps_positions: bool, packed: bool) -> bool:
    def can_cut(kind: int, *words: Any) -> bool:
        if kind in (Kind.BLOCKS, Kind.RECTANGLES):
            return words[1] == 1 and not packed
        if kind == Kind.TREE or (kind == Kind.WINDOW and words[2]):
            return False
        return keeps_positions or kind not in (Kind.WINDOW, Kind.PREFIX, Kind.DOCUMENTS)

    return all(can_cut(*node) for node in nodes)


def cut_rows(nodes: Sequence[Node], rows: slice, keys: slice) -> list[Node]:
    """The whole call has had its lengths checked, and a part has others."""

    def last_axes(node: Node) -> tuple[slice, ...]:
        if node[0] in (Kind.BLOCKS, Kind.RECTANGLES):
            return rows, slice(None if keys.stop is None else -(-keys.stop // node[-1]))
        axes = {Kind.RANGES: (rows,), Kind.DOCUMENTS: (keys,), Kind.SELECTED: (rows, slice(None))}
        return axes.get(node[0], ())

    def part_of(node: Node, word: Any) -> Any:
        if not isinstance(word, MaskArray):
            return word
        axes = zip(last_axes(node)[::-1], tuple(word.value.shape)[::-1], strict=False)
        index = [part if size > 1 else slice(None) for part, size in axes][::-1]
        return MaskArray(word.name, word.value[(..., *index)])

    kept = (node for node in nodes if node[0] != Kind.ONLY_FOR)
    return [tuple(part_of(node, word) for word in node) for node in kept]

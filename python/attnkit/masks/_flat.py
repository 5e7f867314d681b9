"""A mask as integers and arrays, the form in which it crosses a traced operation."""

from collections.abc import Sequence

from attnkit._frameworks import Array
from attnkit.masks._nodes import MaskArray, Node

# Each word of a node becomes one of these, and a value.
_KIND, _NONE, _FLAG, _NUMBER, _ARRAY = range(5)


def flatten(nodes: Sequence[Node]) -> tuple[list[int], list[MaskArray]]:
    codes: list[int] = []
    arrays: list[MaskArray] = []
    for kind, *words in nodes:
        codes += [_KIND, kind]
        for word in words:
            if isinstance(word, MaskArray):
                codes += [_ARRAY, len(arrays)]
                arrays.append(word)
            elif isinstance(word, bool):
                codes += [_FLAG, int(word)]
            else:
                codes += [_NONE, 0] if word is None else [_NUMBER, word]
    return codes, arrays


def unflatten(codes: Sequence[int], arrays: Sequence[Array]) -> list[Node]:
    nodes: list[Node] = []
    for tag, value in zip(codes[::2], codes[1::2], strict=True):
        if tag == _KIND:
            nodes.append((value,))
        elif tag == _ARRAY:
            nodes[-1] += (MaskArray("mask", arrays[value]),)
        else:
            nodes[-1] += ({_NONE: None, _FLAG: bool(value), _NUMBER: value}[tag],)
    return nodes

"""Evaluates a mask into booleans, for people to look at and for ONNX. Kernels never need them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks import NUMPY, Array
from attnkit.masks._nodes import Kind, Node

Booleans = NDArray[np.bool_]


def evaluate(nodes: Sequence[Node], q_len: int, k_len: int) -> Booleans:
    """`nodes` hold NumPy arrays."""
    for name, length in (("q_len", q_len), ("k_len", k_len)):
        if length < 0:
            raise ValueError(f"{name}: expected a length of at least 0, got {length}")
    extents = [
        _batch_and_heads(node[0], word.shape)
        for node in nodes
        for word in node
        if isinstance(word, np.ndarray)
    ]
    batch = max((extent[0] for extent in extents), default=1)
    heads = max((extent[1] for extent in extents), default=1)
    # Only a selection can have a slice for each KV head.
    kv_heads = min((n for _, n in extents if n > 1 and heads % n == 0), default=heads)
    q = np.broadcast_to(0.0, (batch, q_len, heads, 1))
    k = np.broadcast_to(0.0, (batch, k_len, kv_heads, 1))
    # Explaining a call runs all of its checks.
    words = [word for node in nodes for word in node]
    NUMPY.call("explain_attention", {"q": q, "k": k, "v": k}, words)

    visible = visible_under(nodes, np.arange(q_len)[:, None], np.arange(k_len), heads, _chosen)
    leading = (batch, heads) if visible.ndim > 2 else ()
    return np.broadcast_to(visible, (*leading, q_len, k_len)).copy()


def visible_under(
    nodes: Sequence[Node], row: Array, key: Array, heads: int, chosen: Callable[[Array, int], Array]
) -> Array:
    """Booleans that broadcast to the scores, from a column of all rows and a row of all keys.

    It takes NumPy arrays or tensors. `chosen(places, count)` flags those places of a last axis.
    """
    stack: list[Array] = []
    for kind, *arguments in nodes:
        if kind == Kind.BOTH:
            stack.append(stack.pop() & stack.pop())
        elif kind == Kind.EITHER:
            stack.append(stack.pop() | stack.pop())
        elif kind == Kind.SELECTED:
            indices, size = arguments
            # One more block takes the indices that select nothing.
            blocks, lists = (key.shape[0] + size - 1) // size, indices.shape[1]
            places = indices.clip(-1, blocks) % (blocks + 1)
            visible = chosen(places, blocks + 1)[..., key // size]
            own = [head * lists // heads for head in range(heads if lists > 1 else 1)]
            stack.append(visible[:, own])
        elif kind != Kind.ONLY_FOR:
            stack.append(_leaf(kind, arguments, row, key))
    return stack[0]


def _batch_and_heads(kind: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    if kind in (Kind.BLOCKS, Kind.RECTANGLES, Kind.TREE, Kind.SELECTED):
        return (1, 1, *shape[:-2])[-2:]
    return (*(shape if kind == Kind.PREFIX else shape[:-1]), 1, 1)[:2]


def _per_row(array: Array) -> Array:
    return array[:, None, :, None] if array.ndim == 2 else array[..., None]


def _chosen(places: NDArray[Any], count: int) -> Booleans:
    flags = np.zeros((*places.shape[:-1], count), np.bool_)
    np.put_along_axis(flags, places, True, -1)
    return flags


def _looked_up(grid: Array, row: Array, column: Array) -> Array:
    grid = grid.reshape((1,) * (2 - grid.ndim) + tuple(grid.shape))
    rows, columns = grid.shape[-2:]
    return grid[..., row.clip(0, rows - 1), column.clip(0, columns - 1)]


def _leaf(kind: int, arguments: Sequence[Any], row: Array, key: Array) -> Array:
    q_len, k_len = row.shape[0], key.shape[0]
    position, visible = row + (k_len - q_len), row + key >= 0
    if kind == Kind.WINDOW:
        left, right, top_left = arguments
        distance = key - (row if top_left else position)
        if left is not None:
            visible &= -distance <= left
        if right is not None:
            visible &= distance <= right
    elif kind == Kind.RANGES:
        start, end = arguments
        visible = key < _per_row(end)
        if start is not None:
            visible = visible & (key >= _per_row(start))
    elif kind == Kind.PREFIX:
        (lengths,) = arguments
        prefix = lengths.reshape(-1, 1, 1, 1) if lengths.ndim else lengths
        visible = (key <= position) | (key < prefix)
    elif kind == Kind.DOCUMENTS and k_len > 0:
        (ids,) = arguments
        own_ids = _per_row(ids[..., position[:, 0].clip(min=0)])
        visible = (own_ids == _per_row(ids).swapaxes(-1, -2)) & (position >= 0)
    elif kind in (Kind.BLOCKS, Kind.RECTANGLES):
        visible = _looked_up(arguments[0], row // arguments[1], key // arguments[-1])
    elif kind == Kind.TREE and q_len > 0:
        draft = key - (k_len - q_len)
        visible = (draft < 0) | _looked_up(arguments[0], row, draft)
    return visible

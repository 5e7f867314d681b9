"""Evaluates a mask into booleans on the host, for people to look at. Kernels never need them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks import NUMPY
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

    stack: list[Booleans] = []
    for kind, *arguments in nodes:
        if kind == Kind.BOTH:
            stack.append(stack.pop() & stack.pop())
        elif kind == Kind.EITHER:
            stack.append(stack.pop() | stack.pop())
        elif kind == Kind.SELECTED:
            visible = _selected(arguments[0], arguments[1], k_len)
            lists = visible.shape[1]
            stack.append(visible.repeat(heads // lists, 1) if lists > 1 else visible)
        elif kind != Kind.ONLY_FOR:
            stack.append(_leaf(kind, arguments, q_len, k_len))
    leading = (batch, heads) if stack[0].ndim > 2 else ()
    return np.broadcast_to(stack[0], (*leading, q_len, k_len)).copy()


def _batch_and_heads(kind: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    if kind in (Kind.BLOCKS, Kind.RECTANGLES, Kind.TREE, Kind.SELECTED):
        return (1, 1, *shape[:-2])[-2:]
    return (*(shape if kind == Kind.PREFIX else shape[:-1]), 1, 1)[:2]


def _per_row(array: NDArray[Any]) -> NDArray[Any]:
    return array[:, None, :, None] if array.ndim == 2 else array[..., None]


def _selected(indices: NDArray[Any], block_size: int, k_len: int) -> Booleans:
    blocks = -(-k_len // block_size)
    # One more block takes the indices that select nothing.
    chosen = np.zeros((*indices.shape[:-1], blocks + 1), np.bool_)
    places = np.where((indices >= 0) & (indices < blocks), indices, blocks)
    np.put_along_axis(chosen, places, True, -1)
    return chosen[..., np.arange(k_len) // block_size]


def _leaf(kind: int, arguments: Sequence[Any], q_len: int, k_len: int) -> Booleans:
    row, key = np.arange(q_len)[:, None], np.arange(k_len)
    position = row + k_len - q_len
    visible = np.ones((q_len, k_len), np.bool_)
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
        own_ids = _per_row(ids[..., np.maximum(position[:, 0], 0)])
        visible = (own_ids == _per_row(ids).swapaxes(-1, -2)) & (position >= 0)
    elif kind in (Kind.BLOCKS, Kind.RECTANGLES):
        grid, row, key = np.atleast_2d(arguments[0]), row // arguments[1], key // arguments[-1]
        rows, columns = grid.shape[-2:]
        visible = grid[..., np.minimum(row, rows - 1), np.minimum(key, columns - 1)]
    elif kind == Kind.TREE and q_len > 0:
        grid, draft = np.atleast_2d(arguments[0]), key - (k_len - q_len)
        rows, columns = grid.shape[-2:]
        visible = (draft < 0) | grid[..., np.minimum(row, rows - 1), draft.clip(0, columns - 1)]
    return visible

"""Masks say which keys each query row sees. They are data: nothing compiles at run time.

Row `i` has position `p = i + Sk - Sq`. Combine masks with `&` and `|`. Arrays may be tensors, which
a mask follows when they change in place, or lists and NumPy arrays, which it copies.
"""

import sys
from collections.abc import Sequence
from typing import Literal

from attnkit._frameworks import Array
from attnkit._library import call_native
from attnkit.masks._function import from_function
from attnkit.masks._mask import Mask
from attnkit.masks._nodes import Kind, given_array

__all__ = [
    "Mask",
    "blocks",
    "causal",
    "dense",
    "documents",
    "from_function",
    "prefix_lm",
    "ranges",
    "row_ends",
    "selected",
    "tree",
    "window",
]

Alignment = Literal["bottom_right", "top_left"]


def ranges(start: Array, end: Array) -> Mask:
    """`start[i] <= j < end[i]`, with arrays `[Sq]`, `[B, Sq]` or `[B, H, Sq]` of any values."""
    return Mask([(Kind.RANGES, given_array("mask start", start), given_array("mask end", end))])


def row_ends(end: Array) -> Mask:
    """`j < end[i]`: for example, causal text around images whose tokens all see each other."""
    return Mask([(Kind.RANGES, None, given_array("mask end", end))])


def causal(align: Alignment = "bottom_right") -> Mask:
    """`j <= p`, or `j <= i` when aligned "top_left"."""
    return window(None, 0, align=align)


def window(left: int | None, right: int | None = 0, *, align: Alignment = "bottom_right") -> Mask:
    """`p - left <= j <= p + right`, where None is no bound; with `i` for `p` when "top_left"."""
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align: expected 'bottom_right' or 'top_left', got {align!r}")
    mask = Mask([(Kind.WINDOW, left, right, align == "top_left")])
    # A traced bound may be symbolic. The call checks it.
    if (torch := sys.modules.get("torch")) is None or not torch.compiler.is_compiling():
        call_native("check_mask", *mask.words)
    return mask


def documents(ids: Array) -> Mask:
    """`ids[p] == ids[j]`, with ids `[Sk]` or `[B, Sk]` of any values, in any order."""
    return Mask([(Kind.DOCUMENTS, given_array("mask ids", ids))])


def prefix_lm(lengths: Array) -> Mask:
    """`j < lengths[b]` or `j <= p`. One number serves the whole batch."""
    return Mask([(Kind.PREFIX, given_array("mask lengths", lengths))])


def blocks(visible: Array, block_size: int | Sequence[int]) -> Mask:
    """`visible[b, h, i // rows, j // keys]`, broadcasting.

    `block_size` is `(rows, keys)`, or one number for both.
    """
    if not isinstance(block_size, Sequence):
        return Mask([(Kind.BLOCKS, given_array("mask", visible), block_size)])
    if len(block_size) != 2:
        raise ValueError(f"mask block_size: expected one size or (rows, keys), got {block_size!r}")
    return Mask([(Kind.RECTANGLES, given_array("mask", visible), *block_size)])


def dense(visible: Array) -> Mask:
    """`visible[b, h, i, j]`, broadcasting."""
    return blocks(visible, 1)


def tree(visible: Array) -> Mask:
    """Every key before the last `Sq` and, of those, number `n` if `visible[b, h, i, n]`.

    `visible` broadcasts to `[B, H, T, T]` for any `T >= Sq`. It suits a tree of draft tokens at the
    end of sequences of different lengths.
    """
    return Mask([(Kind.TREE, given_array("mask tree", visible))])


def selected(indices: Array, block_size: int = 1) -> Mask:
    """`j // block_size` is among `indices[b, h, i, :]`.

    `indices` is `[B or 1, 1 or Hkv or H, Sq, n]`, or `[heads, tokens, n]` when packed. They may
    come in any order, and a repeat counts once. Those that are negative or past the keys select
    nothing.
    """
    return Mask([(Kind.SELECTED, given_array("mask indices", indices), block_size)])

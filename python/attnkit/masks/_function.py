"""Makes a mask from a function of the indices."""

import operator
import sys
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks import framework_of
from attnkit.masks._caller import MaskFunction, Put
from attnkit.masks._choice import caller_of
from attnkit.masks._forms import find_blocks, find_ranges
from attnkit.masks._mask import Mask
from attnkit.masks._nodes import Kind, MaskArray, Node
from attnkit.masks._sampling import Sampler


def from_function(
    fn: MaskFunction,
    q_len: int,
    k_len: int,
    *,
    batch: int | None = None,
    heads: int | None = None,
    device: object = None,
) -> Mask:
    """`fn(b, h, i, j)` is true, as for FlexAttention's `mask_mod`.

    `fn` runs now, on a strip of rows at a time, and later changes to what it reads are not seen.
    The mask holds ranges if no row needs more than 8, and otherwise the coarsest exact blocks.

    Args:
        fn: Gives booleans, element by element, for integer arrays that broadcast together. `i`
            counts from the first query, whatever the lengths.
        q_len: The queries of every call that takes the mask.
        k_len: Their keys, or the most that a sequence in a cache has.
        batch: None gives every sequence the mask of `b = 0`.
        heads: The query heads. None gives every head the mask of `h = 0`.
        device: Of PyTorch or JAX: the indices and the mask are its arrays. With None, the indices
            are those that `fn` turns out to be written for, be it NumPy, PyTorch or JAX.
    """
    make = _make
    # After a break in the graph, the compiler says that it is not compiling but still enters calls.
    if "torch._dynamo" in sys.modules:
        make = sys.modules["torch"].compiler.disable(make, reason="make the mask outside")
    return make(fn, q_len, k_len, batch, heads, device)


def _make(
    fn: MaskFunction, q_len: int, k_len: int, batch: int | None, heads: int | None, device: object
) -> Mask:
    if not callable(fn):
        raise TypeError(f"fn: expected a function of (b, h, i, j), got {type(fn).__name__}")
    q_len, k_len = _count("q_len", q_len, 0), _count("k_len", k_len, 0)
    batch = 1 if batch is None else _count("batch", batch, 1)
    heads = 1 if heads is None else _count("heads", heads, 1)
    jax = sys.modules.get("jax")
    with nullcontext() if jax is None else jax.ensure_compile_time_eval():
        caller = caller_of(fn, device, q_len, k_len)
        # NumPy's arrays serve every framework and device, so they stay unless there is a reason.
        put = caller.put if device is not None or _is_on_gpu(caller.put) else np.asarray
        sampler = Sampler(caller, batch, heads, q_len, k_len)
        return Mask([*_nodes_of(sampler, put), (Kind.ONLY_FOR, q_len, k_len)])


def _count(name: str, value: int, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}") from None
    if count < least:
        raise ValueError(f"{name}: expected at least {least}, got {count}")
    return count


def _is_on_gpu(put: Put) -> bool:
    array = put(np.zeros(0, np.int32))
    return framework_of("fn", array).gpu_index(array) is not None


def _nodes_of(sampler: Sampler, put: Put) -> list[Node]:
    if (ranges := find_ranges(sampler)) is None:
        visible, rows, keys = find_blocks(sampler)
        return [(Kind.RECTANGLES, _stored("mask", visible, put), rows, keys)]
    nodes: list[Node] = []
    for start, end in ranges:
        starts = _stored("mask start", start, put) if start.any() else None
        leaf = Kind.RANGES, starts, _stored("mask end", end, put)
        nodes += [leaf, (Kind.EITHER,)] if nodes else [leaf]
    return nodes


def _stored(name: str, array: NDArray[Any], put: Put) -> MaskArray:
    """Keeps one slice of the batch, or of the heads, if they all agree."""
    for axis in (0, 1):
        first, *others = np.split(array, array.shape[axis], axis)
        if others and all(np.array_equal(first, other) for other in others):
            array = first.copy()
    value = put(array[0, 0] if array.shape[:2] == (1, 1) else array)
    if isinstance(value, np.ndarray):
        # That marks it as the mask's own, which a CUDA graph may take for a constant.
        value.flags.writeable = False
    return MaskArray(name, value)

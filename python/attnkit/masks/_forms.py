"""Finds the ranges, or the blocks, that say exactly what a mask function does."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnkit.masks._dense import Booleans
from attnkit.masks._sampling import Sampler

# Half of the masks that one expression may combine.
MOST_RANGES = 8


def find_ranges(sampler: Sampler) -> list[NDArray[np.int32]] | None:
    """The nth run of visible keys in each row, as `[start and end, batch, heads, rows]`.

    None if some row has too many.
    """
    shape = (2, *sampler.slices, sampler.q_len)
    ranges = [np.zeros(shape, np.int32)]
    for b, h in np.ndindex(sampler.slices):
        for rows, visible in sampler.strips(b, h):
            if (runs := _runs_of(visible)) is None:
                return None
            ranges += [np.zeros(shape, np.int32) for _ in runs[len(ranges) :]]
            for bounds, run in zip(ranges, runs, strict=False):
                bounds[:, b, h, rows] = run
    return ranges


def _runs_of(visible: Booleans) -> NDArray[np.int32] | None:
    """`[runs, start and end, rows]`. A row that has fewer runs ends with empty ones."""
    edges = np.flatnonzero(np.diff(visible, prepend=False, append=False))
    row, key = np.divmod(edges, visible.shape[1] + 1)
    place = np.arange(len(row)) - np.searchsorted(row, row)
    count = place.max(initial=-1) // 2 + 1
    if count > MOST_RANGES:
        return None
    runs = np.zeros((count, 2, len(visible)), np.int32)
    runs[place // 2, place % 2, row] = key
    return runs


def find_blocks(sampler: Sampler) -> tuple[Booleans, int, int]:
    """`[batch, heads, row blocks, key blocks]`, and the rows and keys of a block."""
    rows, keys = _coarsest_block(sampler)
    row_step, key_step = rows or sampler.q_len, keys or sampler.k_len
    counts = -(-sampler.q_len // row_step), -(-sampler.k_len // key_step)
    visible = np.empty((*sampler.slices, *counts), np.bool_)
    for b, h in np.ndindex(sampler.slices):
        for own_rows, corners in sampler.strips(b, h, row_step, key_step):
            visible[b, h, own_rows] = corners
    return visible, rows or 1, keys or 1


def _coarsest_block(sampler: Sampler) -> tuple[int, int]:
    """On each axis, the greatest divisor of all places where the mask changes; 0 if none does."""

    def divisor(size: int, changes: ArrayLike, first: int) -> int:
        return int(np.gcd.reduce(first + np.flatnonzero(changes), initial=size))

    rows = keys = 0
    for b, h in np.ndindex(sampler.slices):
        above = None
        for own_rows, visible in sampler.strips(b, h):
            above = visible[:1] if above is None else above
            rows = divisor(rows, np.diff(visible, axis=0, prepend=above).any(1), own_rows.start)
            keys = divisor(keys, np.diff(visible).any(0), 1)
            if rows == keys == 1:
                return 1, 1
            above = visible[-1:].copy()
    return rows, keys

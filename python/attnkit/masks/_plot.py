"""Draws a mask over the tiles that a kernel would skip, mask or run whole."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch
except ImportError as error:
    raise ImportError("Mask.plot needs matplotlib: pip install 'attnkit[plot]'") from error

_SKIPPED, _HIDDEN, _PARTIAL, _FULL = range(4)
_COLOURS = ["#f4f4f4", "#fde3c2", "#e8861a", "#2a6fb0"]
_LABELS = {_SKIPPED: "skipped", _PARTIAL: "partial", _FULL: "full"}
_MAX_GRID_LINES = 64


def plot_tiles(visible: NDArray[np.bool_], tile: tuple[int, int], ax: Axes | None) -> Axes:
    if min(tile) < 1:
        raise ValueError(f"tile: expected two positive sizes, got {tile}")
    q_len, k_len = visible.shape
    rows, keys = range(0, q_len, tile[0]), range(0, k_len, tile[1])
    image = np.empty(visible.shape, np.uint8)
    counts: Counter[int] = Counter()
    for row in rows:
        for key in keys:
            area = np.s_[row : row + tile[0], key : key + tile[1]]
            state = _FULL if visible[area].all() else _PARTIAL if visible[area].any() else _SKIPPED
            image[area] = np.where(visible[area], state, _HIDDEN) if state == _PARTIAL else state
            counts[state] += 1

    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    colours = ListedColormap(_COLOURS)
    extent = (0, k_len, q_len, 0)
    ax.imshow(image, colours, vmin=_SKIPPED, vmax=_FULL, interpolation="nearest", extent=extent)
    if max(len(rows), len(keys)) <= _MAX_GRID_LINES:
        ax.hlines(rows[1:], 0, k_len, colors="white", linewidth=0.6)
        ax.vlines(keys[1:], 0, q_len, colors="white", linewidth=0.6)
    ax.set(xlabel="key", ylabel="query")
    ax.legend(
        handles=[
            Patch(facecolor=_COLOURS[state], edgecolor="grey", label=f"{counts[state]} {label}")
            for state, label in _LABELS.items()
        ],
        title=f"tiles of {tile[0]} x {tile[1]}",
        loc="upper left",
        bbox_to_anchor=(1.02, 1),
    )
    return ax

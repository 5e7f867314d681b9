"""Lengths, heads and strides that no tile size or tuning was chosen for."""

from dataclasses import replace

from bench.case import Settings, Suite
from bench.problem import Shape
from bench.suites.dense import dense_case

_LLAMA = Shape(2, 3000, 3000, 28, 4, 128)
GPU_GRID = [
    (Shape(20, 777, 777, 16, 16, 128), False),
    (Shape(20, 777, 777, 32, 32, 64), True),
    (Shape(5, 3000, 3000, 32, 32, 64), False),
    (Shape(5, 3000, 3000, 8, 8, 256), True),
    (Shape(1, 11111, 11111, 16, 16, 128), True),
    (_LLAMA, True),
    (replace(_LLAMA, heads_first=True), True),
    (Shape(4, 4096, 4096, 16, 16, 128, heads_first=True), False),
]
CPU_GRID = [(Shape(1, 777, 777, 7, 1, 72, heads_first=True), True)]


def _grid(settings: Settings) -> list[tuple[Shape, bool]]:
    return GPU_GRID if settings.on_gpu else CPU_GRID


SUITE = Suite(
    "offgrid",
    "Like `dense`, at odd sizes. `[B,H,S,D]` is the order in memory.",
    lambda settings: [dense_case(*point) for point in _grid(settings)],
)

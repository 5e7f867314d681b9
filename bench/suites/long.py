"""How the rate and the memory of causal attention follow its length."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import attnkit
from bench.case import DTYPES, Case, Settings, Suite
from bench.memory import working_mebibytes
from bench.problem import Inputs, Shape
from bench.results import OURS, Measurement, Row
from bench.suites.dense import dense_case

GPU_SHAPES = [Shape(1, length, length, 4, 4, 128) for length in (16384, 49152, 163840)]
CPU_SHAPES = [Shape(1, length, length, 1, 1, 64) for length in (4096, 16384)]


@dataclass(frozen=True)
class MemoryCase:
    shape: Shape

    @property
    def name(self) -> str:
        return f"memory {self.shape}"

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        for dtype in settings.dtypes if "bwd" in settings.passes else ():
            inputs = Inputs.random(self.shape, DTYPES[dtype], settings.device)
            backward = partial(inputs.pass_of, partial(attnkit.attention, causal=True), "bwd")
            ours = Measurement(mebibytes=working_mebibytes(backward, inputs.d_out))
            yield Row(suite, self.name, dtype, "peak", "MiB", measurements={OURS: ours})


def _cases(settings: Settings) -> list[Case]:
    if not settings.on_gpu:
        return [dense_case(shape, is_causal=True) for shape in CPU_SHAPES]
    rates = [dense_case(shape, is_causal=True) for shape in GPU_SHAPES]
    return [*rates, *map(MemoryCase, GPU_SHAPES)]


SUITE = Suite(
    "long",
    "One long causal sequence. `peak` is the GPU memory of both passes beyond inputs, the output "
    "and their gradients.",
    _cases,
)

"""How the CPU kernels scale with the number of threads."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from bench.case import Case, Settings, Suite
from bench.problem import Shape
from bench.results import Row
from bench.suites.dense import dense_case


@dataclass(frozen=True)
class OnThreads:
    case: Case
    threads: int

    @property
    def name(self) -> str:
        return f"{self.case.name}, threads: {self.threads}"

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            for row in self.case.measure(suite, settings):
                row.case = self.name
                yield row
        finally:
            torch.set_num_threads(before)


def cases(settings: Settings) -> list[Case]:
    if settings.on_gpu:
        return []
    most = torch.get_num_threads()
    counts = [2**power for power in range((most - 1).bit_length())] + [most]
    case = dense_case(Shape(1, 2048, 2048, 8, 8, 64), is_causal=True)
    return [OnThreads(case, count) for count in counts]


SUITE = Suite(
    "threads",
    "One dense shape on 1, 2, 4 and so on up to all of PyTorch's threads, which attnkit also uses.",
    cases,
)

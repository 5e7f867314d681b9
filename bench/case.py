"""What a suite is made of, and what a run asks of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from bench.results import Row, Unit

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtypes: Sequence[str]
    passes: Sequence[str]
    peers: Sequence[str]
    rounds: int

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def flops_unit(self) -> Unit:
        return "TFLOP/s" if self.on_gpu else "GFLOP/s"


class Case(Protocol):
    @property
    def name(self) -> str: ...

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        """Checks, then times, and yields each row as soon as it is done."""


@dataclass(frozen=True)
class Suite:
    name: str
    note: str
    cases: Callable[[Settings], Sequence[Case]]
    # Runs once, with the names of the chosen cases, before any of them is timed.
    prepare: Callable[[Sequence[str], Settings], None] | None = None

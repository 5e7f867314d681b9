"""What a suite is made of, and what a run asks of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from bench.results import Measurement, Row, Unit

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FORWARD, BACKWARD, BOTH = ("fwd",), ("bwd",), ("fwd", "bwd")
BACKWARD_PER_FORWARD = 2.5
COMPILE_LIMIT_S = 600.0

# By case and peer: why that peer must not run in this process.
Unsafe = Mapping[tuple[str, str], str]


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtypes: Sequence[str]
    passes: Sequence[str]
    peers: Sequence[str] | None  # None: all of them
    rounds: int
    compile_limit_s: float = COMPILE_LIMIT_S
    unsafe: Unsafe = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def wants(self, peer: str) -> bool:
        return self.peers is None or peer in self.peers


@dataclass(frozen=True)
class Work:
    """The FLOPs or bytes of each pass. Units that are not rates need neither."""

    unit: Unit
    forward: float = 0.0
    backward: float = 0.0

    @classmethod
    def flops(cls, forward: float, settings: Settings) -> "Work":
        unit: Unit = "TFLOP/s" if settings.on_gpu else "GFLOP/s"
        return cls(unit, forward, forward * BACKWARD_PER_FORWARD)


@dataclass(frozen=True)
class Trial:
    """One case in one dtype."""

    settings: Settings
    suite: str
    case: str
    dtype_name: str
    passes: Sequence[str]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    @property
    def device(self) -> torch.device:
        return self.settings.device

    def row(self, stage: str, work: Work, measurements: dict[str, Measurement]) -> Row:
        amount = work.backward if stage == "bwd" else work.forward
        return Row(self.suite, self.case, self.dtype_name, stage, work.unit, amount, measurements)


@dataclass(frozen=True)
class Case:
    """A line of a suite. It allocates nothing until `rows` runs."""

    name: str
    rows: Callable[[Trial], Iterable[Row]]
    passes: Sequence[str] = BOTH
    dtype: str | None = None  # in place of the run's dtypes

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        """Yields each row as soon as it is done."""
        if passes := [stage for stage in self.passes if stage in settings.passes]:
            for dtype in [self.dtype] if self.dtype else settings.dtypes:
                yield from self.rows(Trial(settings, suite, self.name, dtype, passes))

    def in_table(self, table: str) -> "Case":
        """Its rows get tables, and so means, apart from those of the suite's other cases."""

        def rows(trial: Trial) -> Iterator[Row]:
            return (replace(row, stage=f"{table} {row.stage}") for row in self.rows(trial))

        return replace(self, rows=rows)


Cases = Callable[[Settings], Sequence[Case]]


def by_device(gpu: Iterable[Case], cpu: Iterable[Case]) -> Cases:
    on_gpu, on_cpu = list(gpu), list(cpu)
    return lambda settings: on_gpu if settings.on_gpu else on_cpu


@dataclass(frozen=True)
class Suite:
    name: str
    note: str
    cases: Cases
    # Runs once, with the names of the chosen cases, before any of them is timed.
    prepare: Callable[[Sequence[str], Settings], Unsafe | None] | None = None

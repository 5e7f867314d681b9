"""Checks, then times, several implementations of one attention problem."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bench.case import DTYPES, Settings
from bench.problem import Attend, Inputs, Problem
from bench.reference import TOLERANCE, SampledReference, faults_beyond, worst_block_error
from bench.results import OURS, Measurement, Row, Status
from bench.timing import Call, interleaved_rounds, synchronize

BACKWARD_PER_FORWARD = 2.5

_SDPA_REFUSAL = re.compile("No available kernel|No viable backend")

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Contest:
    """A problem and its implementations, each built only if it is going to run."""

    problem: Problem
    ours: Callable[[], Attend]
    peers: dict[str, Callable[[], Attend]] = field(default_factory=dict)
    # attnkit under other options: always timed, and left to the dense suite to check.
    baselines: dict[str, Callable[[], Attend]] = field(default_factory=dict)
    bitwise_repeatable: bool = False


@dataclass(frozen=True)
class AttentionCase:
    name: str
    contest: Callable[[torch.dtype, torch.device], Contest]
    passes: tuple[str, ...] = ("fwd", "bwd")

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        passes = [stage for stage in self.passes if stage in settings.passes]
        for dtype in settings.dtypes if passes else ():
            contest = self.contest(DTYPES[dtype], settings.device)
            trial = _Trial(contest, DTYPES[dtype], settings, gradients="bwd" in passes)
            forward = contest.problem.forward_operations(settings.device)
            for stage in passes:
                yield Row(
                    suite,
                    self.name,
                    dtype,
                    stage,
                    unit=settings.flops_unit,
                    operations=forward * (BACKWARD_PER_FORWARD if stage == "bwd" else 1),
                    measurements=trial.measure(stage),
                )


def failure(error: Exception, device: torch.device) -> Measurement:
    # Raises again after a GPU fault, when nothing that follows could be trusted.
    synchronize(device)
    status: Status = "failed"
    if isinstance(error, ModuleNotFoundError):
        status = "not installed"
    elif isinstance(error, NotImplementedError) or _SDPA_REFUSAL.search(str(error)):
        status = "unsupported"
    first_line = str(error).strip().partition("\n")[0]
    return Measurement(status, f"{type(error).__name__}: {first_line[:300]}")


class _Trial:
    def __init__(
        self, contest: Contest, dtype: torch.dtype, settings: Settings, gradients: bool
    ) -> None:
        self._contest = contest
        self._settings = settings
        self._gradients = gradients
        self._tolerance = TOLERANCE[dtype]
        self._inputs = Inputs.random(contest.problem.shape, dtype, settings.device)
        self._peers = {n: build for n, build in contest.peers.items() if n in settings.peers}

    @functools.cached_property
    def _reference(self) -> SampledReference:
        return SampledReference(self._contest.problem, self._inputs, self._gradients)

    def measure(self, stage: str) -> dict[str, Measurement]:
        builders = {OURS: self._contest.ours} | self._peers | self._contest.baselines
        measurements: dict[str, Measurement] = {}
        calls: dict[str, Call] = {}
        witness: tuple[str, Results] | None = None
        # Ours goes last, to be compared on every head with a peer that passed.
        for name in reversed(builders):
            try:
                call = self._inputs.pass_of(builders[name](), stage)
                results = call()
                synchronize(self._settings.device)
                if name == OURS:
                    repeat = call() if self._contest.bitwise_repeatable else None
                    measurements[name] = self._check(results, witness, repeat)
                else:
                    measurements[name] = (
                        self._check(results) if name in self._peers else Measurement()
                    )
            except Exception as error:
                measurements[name] = failure(error, self._settings.device)
            if measurements[name].status == "ok":
                calls[name] = call
                witness = (name, results) if name in self._peers else witness
        for name, rounds_ms in interleaved_rounds(calls, self._settings).items():
            measurements[name].rounds_ms = rounds_ms
        return {name: measurements[name] for name in builders}

    def _check(
        self,
        results: Results,
        witness: tuple[str, Results] | None = None,
        repeat: Results | None = None,
    ) -> Measurement:
        errors = {f"{n} against fp64": self._reference.error(n, x) for n, x in results.items()}
        if witness is not None:
            peer, theirs = witness
            errors |= {
                f"{n} against {peer}": worst_block_error(x, theirs[n]) for n, x in results.items()
            }
        faults = faults_beyond(self._tolerance, errors)
        faults += [f"{n} is not finite" for n, x in results.items() if not x.isfinite().all()]
        if repeat is not None:
            faults += [
                f"{n} differs between calls" for n, x in results.items() if not x.equal(repeat[n])
            ]
        return Measurement.judged(errors, faults)

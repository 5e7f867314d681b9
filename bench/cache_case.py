"""Checks, then times, steps over a KV cache: against other libraries, or against each other."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from bench.attention_case import failure
from bench.cache_step import Step, StepInputs
from bench.case import DTYPES, Settings
from bench.reference import TOLERANCE, faults_beyond, worst_block_error
from bench.results import OURS, Measurement, Row
from bench.timing import captured, fastest, interleaved_rounds

BASELINE = "baseline"

# Returns the output in any shape that reshapes to [tokens, heads, dim].
Decode = Callable[[], Tensor]
# The ways to call one library, by name.
Forms = Mapping[str, Decode]


class Checkable(Protocol):
    q: Tensor

    @property
    def exact(self) -> Tensor:
        """The right output, as [tokens, heads, dim]."""


Inputs = TypeVar("Inputs", bound=Checkable)


@dataclass(frozen=True)
class DecodeCase:
    """attnkit beside each peer's fastest form."""

    step: Step
    peers: Mapping[str, Callable[[StepInputs], Forms]]

    @property
    def name(self) -> str:
        return str(self.step)

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        for dtype in settings.dtypes if "fwd" in settings.passes else ():
            inputs = StepInputs(self.step, DTYPES[dtype], settings.device)
            entries = {OURS: checked(inputs.attend, inputs, settings)}
            for name, forms in self.peers.items():
                if name in settings.peers:
                    entries[name] = best_form(forms, inputs, settings)
            moved = self.step.cache_bytes(DTYPES[dtype])
            yield Row(suite, self.name, dtype, "fwd", "GB/s", moved, timed(entries, settings))


@dataclass(frozen=True)
class VariantsCase:
    """A row for each variant. They take turns with one baseline, which is timed once for all."""

    baseline: Step
    variants: Mapping[str, Step]

    @property
    def name(self) -> str:
        return f"{self.baseline}, {', '.join(self.variants)}"

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        for dtype in settings.dtypes if "fwd" in settings.passes else ():
            entries = {}
            for name, step in {BASELINE: self.baseline, **self.variants}.items():
                if step.fp8 and DTYPES[dtype].itemsize != 2:
                    continue
                inputs = StepInputs(step, DTYPES[dtype], settings.device)
                entries[name] = checked(inputs.attend, inputs, settings)
            measurements = timed(entries, settings)
            baseline = replace(
                measurements.pop(BASELINE), operations=self.baseline.cache_bytes(DTYPES[dtype])
            )
            for name, ours in measurements.items():
                moved = self.variants[name].cache_bytes(DTYPES[dtype])
                pair = {OURS: ours, BASELINE: baseline}
                yield Row(suite, f"{self.baseline}, {name}", dtype, "fwd", "GB/s", moved, pair)


@dataclass(frozen=True)
class Entry:
    measurement: Measurement
    call: Decode | None = None  # only if it passed its check


def checked(call: Decode, inputs: Checkable, settings: Settings) -> Entry:
    """Checks the very call that will be timed, which on a GPU is the replay of a graph."""
    exact = inputs.exact
    try:
        out = call()
        if settings.on_gpu:
            call = captured(call)
            # The graph's buffer may hold an earlier right answer.
            call().fill_(torch.nan)
            out = call()
        # With tokens as the batch, each row of each head is judged alone.
        error = worst_block_error(out.reshape(exact.shape)[:, None], exact[:, None])
    except Exception as raised:
        return Entry(failure(raised, settings.device))
    errors = {"out against fp64": error}
    faults = faults_beyond(TOLERANCE[inputs.q.dtype], errors)
    return Entry(Measurement.judged(errors, faults), None if faults else call)


def best_form(build: Callable[[Inputs], Forms], inputs: Inputs, settings: Settings) -> Entry:
    try:
        forms = build(inputs)
    except Exception as raised:
        return Entry(failure(raised, settings.device))
    entries = {form: checked(call, inputs, settings) for form, call in forms.items()}
    passed = {form: entry.call for form, entry in entries.items() if entry.call}
    if not passed:
        return next(iter(entries.values()))
    form = fastest(passed, settings)
    entries[form].measurement.form = f"{form} ({len(passed)} of {len(forms)} forms ran)"
    return entries[form]


def timed(entries: Mapping[str, Entry], settings: Settings) -> dict[str, Measurement]:
    calls = {name: entry.call for name, entry in entries.items() if entry.call}
    for name, rounds_ms in interleaved_rounds(calls, settings).items():
        entries[name].measurement.rounds_ms = rounds_ms
    return {name: entry.measurement for name, entry in entries.items()}

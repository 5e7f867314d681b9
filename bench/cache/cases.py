"""Steps over a KV cache: against other libraries, or against each other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from bench.cache.peers import PEERS
from bench.cache.step import Step, StepInputs
from bench.case import FORWARD, Case, Trial, Work
from bench.contest import Contest, timed
from bench.results import OURS, Row
from bench.steps import decode_contest

BASELINE = "baseline"


def _contest(step: Step, peers: Sequence[str], trial: Trial) -> Contest:
    inputs = StepInputs(step, trial.dtype, trial.device)
    work = Work("GB/s", step.cache_bytes(trial.dtype))
    others = {name: partial(PEERS[name], inputs) for name in peers}
    return decode_contest(trial, work, inputs.exact(), inputs.attend, others)


def step_case(step: Step, peers: Sequence[str]) -> Case:
    return Case(str(step), partial(_contest, step, peers), FORWARD)


def variants_case(baseline: Step, variants: Mapping[str, Step]) -> Case:
    """A row for each variant. They take turns with one baseline, which is timed once for all."""

    def rows(trial: Trial) -> Iterator[Row]:
        entries, work = {}, {}
        for name, step in {BASELINE: baseline, **variants}.items():
            if not step.fp8 or trial.dtype.itemsize == 2:
                contest = _contest(step, [], trial)
                entries[name], work[name] = contest.entries("fwd")[OURS], contest.work
        measurements = timed(entries, trial.settings)
        plain = replace(measurements.pop(BASELINE), operations=work[BASELINE].forward)
        for name, ours in measurements.items():
            row = trial.row("fwd", work[name], {OURS: ours, BASELINE: plain})
            yield replace(row, case=f"{baseline}, {name}")

    return Case(f"{baseline}, {', '.join(variants)}", rows, FORWARD)

"""Another suite's case, timed alone and while some SMs are held."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from bench.case import Case, Trial, Work
from bench.contention.holder import Holder
from bench.contest import Contest, Entry, failure
from bench.results import OURS, Measurement, Row
from bench.timing import flushed_ms

_holder_of = functools.cache(Holder)

_Columns = dict[str, Measurement]


def _timed(entries: Mapping[str, Entry], trial: Trial) -> tuple[_Columns, _Columns]:
    names = sorted(entries, key=lambda name: name != OURS)
    alone = {name: entries[name].measurement for name in names}
    held = {name: replace(verdict, rounds_ms=[]) for name, verdict in alone.items()}
    for _ in range(trial.settings.rounds):
        for name, entry in entries.items():
            if not entry.run or held[name].status != "ok":
                continue
            try:
                alone[name].rounds_ms.append(flushed_ms(entry.run, trial.device, nullcontext))
                holding = _holder_of(trial.device).holding
                held[name].rounds_ms.append(flushed_ms(entry.run, trial.device, holding))
                held[name].alone_ms = alone[name].ms
            except Exception as error:
                held[name] = failure(error, trial)
    return alone, held


def contended(label: str, case: Case, passes: Sequence[str] | None = None) -> Case:
    """`case` must be a plain `Contest`, which checks each implementation first."""

    def rows(trial: Trial) -> Iterator[Row]:
        contest = case.rows(trial)
        assert isinstance(contest, Contest)
        for stage in trial.passes:
            alone, held = _timed(contest.entries(stage), trial)
            named = replace(trial, case=f"{trial.case} {stage}")
            yield named.row("alone", Work("us"), alone)
            yield named.row("held", Work("us"), held)
            yield named.row("slowdown", Work("times as long"), held)

    return Case(f"{label} {case.name}".strip(), rows, passes or case.passes, case.dtype)

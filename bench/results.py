"""What a run measured, and its JSON form."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

OURS = "attnkit"

Status = Literal["ok", "mismatch", "failed", "unsupported", "not installed"]
Unit = Literal["TFLOP/s", "GFLOP/s", "GB/s", "us", "ns a query", "MiB", "times as long"]

_OPERATIONS_PER_MS = {"TFLOP/s": 1e9, "GFLOP/s": 1e6, "GB/s": 1e6}


@dataclass
class Measurement:
    """One implementation on one row. Only those whose status is "ok" are timed."""

    status: Status = "ok"
    detail: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    rounds_ms: list[float] = field(default_factory=list)
    form: str = ""  # how it was called, if several ways were tried
    operations: float | None = None  # if its work is not the row's
    mebibytes: float | None = None  # on a row that measures memory
    alone_ms: float | None = None  # on a row that measures a slowdown

    @property
    def ms(self) -> float | None:
        return statistics.median(self.rounds_ms) if self.rounds_ms else None


@dataclass
class Row:
    suite: str
    case: str
    dtype: str
    stage: str  # "fwd" or "bwd", or what else sets the row's table apart
    unit: Unit
    operations: float = 0.0  # bytes, for a rate in GB/s, and queries, for the time of each
    measurements: dict[str, Measurement] = field(default_factory=dict)

    def figure(self, name: str) -> float | None:
        """The result of `name` in this row's unit, if it was measured."""
        if name not in self.measurements:
            return None
        if self.unit == "MiB":
            return self.measurements[name].mebibytes
        ms = self.measurements[name].ms
        if ms is None:
            return None
        if self.unit == "us":
            return ms * 1e3
        if self.unit == "times as long":
            alone_ms = self.measurements[name].alone_ms
            return ms / alone_ms if alone_ms else None
        if self.unit == "ns a query":
            return ms * 1e6 / self.operations
        operations = self.measurements[name].operations or self.operations
        return operations / ms / _OPERATIONS_PER_MS[self.unit]

    def speedup(self) -> float | None:
        """Our speed over that of the fastest other implementation in the same run."""
        if self.unit == "times as long":
            return None
        times = {name: m.ms for name, m in self.measurements.items() if m.ms is not None}
        ours = times.pop(OURS, None)
        return min(times.values()) / ours if ours and times else None


@dataclass
class Report:
    environment: dict[str, str]
    method: str
    suite_notes: dict[str, str]
    complete: bool = False
    rows: list[Row] = field(default_factory=list)

    def failures(self) -> list[Row]:
        """The rows on which attnkit raised or was wrong."""
        return [row for row in self.rows if row.measurements[OURS].status != "ok"]

    def sections(self) -> dict[tuple[str, str, str], list[Row]]:
        """Rows that are comparable with each other, by suite, dtype and stage."""
        sections: dict[tuple[str, str, str], list[Row]] = {}
        for row in self.rows:
            sections.setdefault((row.suite, row.dtype, row.stage), []).append(row)
        return sections

    def save(self, path: Path) -> None:
        # Renamed into place, so that a run killed by a time limit leaves a whole file.
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> Report:
        saved = json.loads(path.read_text())
        for row in saved["rows"]:
            row["measurements"] = {n: Measurement(**m) for n, m in row["measurements"].items()}
        saved["rows"] = [Row(**_fields_of(Row, row)) for row in saved["rows"]]
        return cls(**_fields_of(cls, saved))


def _fields_of(kind: type[Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what only another version of the benchmark writes."""
    return {known.name: saved[known.name] for known in fields(kind) if known.name in saved}


def installed_names(rows: list[Row]) -> list[str]:
    """attnkit, then the other implementations that `rows` tried, in order of appearance."""
    tried = (n for row in rows for n, m in row.measurements.items() if m.status != "not installed")
    return list(dict.fromkeys([OURS, *tried]))

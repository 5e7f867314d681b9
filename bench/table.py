"""A report as text."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

from bench.results import OURS, Report, Row, installed_names


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(value: float) -> str:
    return f"{value:.2f}x"


@dataclass(frozen=True)
class _Column:
    title: str
    value: Callable[[Row], float | None]
    style: Callable[[float], str]
    remark: Callable[[Row], str] = lambda row: ""

    def cell(self, row: Row) -> str:
        value = self.value(row)
        return f"{'' if value is None else self.style(value)} {self.remark(row)}".strip() or "-"

    def mean(self, rows: Sequence[Row]) -> str:
        values = [value for value in map(self.value, rows) if value is not None]
        if not values:
            return "-"
        coverage = "" if len(values) == len(rows) else f" ({len(values)} of {len(rows)})"
        return self.style(geometric_mean(values)) + coverage


def _status(row: Row, name: str) -> str:
    measurement = row.measurements.get(name)
    return measurement.status if measurement and measurement.status != "ok" else ""


def _columns(rows: list[Row]) -> list[_Column]:
    columns = [
        _Column(name, partial(Row.figure, name=name), _figure, partial(_status, name=name))
        for name in installed_names(rows)
    ]
    if len(columns) > 1 and rows[0].unit not in ("MiB", "times as long"):
        columns.append(_Column("vs fastest", Row.speedup, _ratio))
    return columns


def _title(row: Row) -> str:
    return f"{row.suite} {row.dtype} {row.stage}"


def progress_line(row: Row) -> str:
    cells = ", ".join(f"{column.title} {column.cell(row)}" for column in _columns([row]))
    detail = row.measurements[OURS].detail
    return f"{_title(row)} {row.case} ({row.unit}): {cells}" + (f"\n    {detail}" if detail else "")


def summary(report: Report) -> str:
    """One line of geometric means for each section."""
    return "\n".join(
        f"{_title(rows[0])}, geometric mean of {len(rows)} ({rows[0].unit}): "
        + ", ".join(f"{column.title} {column.mean(rows)}" for column in _columns(rows))
        for rows in report.sections().values()
    )


def markdown(report: Report) -> str:
    parts = [f"# attnkit on {report.environment['hardware']}"]
    if not report.complete:
        parts.append("**This run did not finish.**")
    if report.failures():
        parts.append(f"**attnkit raised or was wrong on {len(report.failures())} row(s).**")
    parts += [
        "\n".join(f"- {name}: {value}" for name, value in report.environment.items()),
        report.method,
        "`vs fastest` is attnkit's speed over the fastest other column measured in this run.",
    ]
    for suite, note in report.suite_notes.items():
        parts += [f"## {suite}", note]
        for rows in report.sections().values():
            if rows[0].suite == suite:
                parts += [f"### {_title(rows[0])}, {rows[0].unit}", _table(rows), _remarks(rows)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table(rows: list[Row]) -> str:
    columns = _columns(rows)
    lines = [["case", *(column.title for column in columns)]]
    lines += [[row.case, *(column.cell(row) for column in columns)] for row in rows]
    if len(rows) > 1:
        lines.append(["**geometric mean**", *(column.mean(rows) for column in columns)])
    first, *others = (max(map(len, cells)) for cells in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    return "\n".join(
        "| " + " | ".join([case.ljust(first), *map(str.rjust, cells, others)]) + " |"
        for case, *cells in lines
    )


def _remarks(rows: list[Row]) -> str:
    counts = Counter(
        (name, measurement.status, measurement.detail)
        for row in rows
        for name, measurement in row.measurements.items()
        if measurement.status != "ok"
    )
    faults = [
        f"- {name}, {status} on {count} row(s): {detail}"
        for (name, status, detail), count in counts.items()
    ]
    forms = [
        f"- {name} on {row.case}: {measurement.form}"
        for row in rows
        for name, measurement in row.measurements.items()
        if measurement.form
    ]
    return "\n".join(faults + forms)

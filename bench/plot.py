"""A report as a picture: one panel for each table, the passes of the same cases side by side."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.results import OURS, Report, Row, installed_names

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
_COLOURS = {
    OURS: "#0072b2",
    "cudnn": "#009e73",
    "flash": "#cc79a7",
    "efficient": "#cc79a7",
    "fa3": "#e69f00",
    "fa4": "#e69f00",
    "ffpa": "#d55e00",
    "flashmla": "#e69f00",
    "flex": "#d55e00",
    "sdpa": "#e69f00",
    "fla": "#e69f00",
    "flashinfer": "#cc79a7",
    "flashqla": "#d55e00",
    "transformers": "#e69f00",
    "torch": "#e69f00",
}
_BASELINE_COLOUR = "#999999"
_GROUP_HEIGHT = 0.8


def draw(report: Report, path: Path) -> None:
    alike: dict[tuple[str, ...], list[list[Row]]] = {}
    for (suite, dtype, _), rows in report.sections().items():
        alike.setdefault((suite, dtype, *(row.case for row in rows)), []).append(rows)
    bands = [tables[i : i + 2] for tables in alike.values() for i in range(0, len(tables), 2)]
    heights = [
        1.2 + len(panels[0]) * (0.16 + 0.07 * len(installed_names(panels[0]))) for panels in bands
    ]
    figure = Figure(figsize=(13, sum(heights) + 0.6), layout="constrained")
    figure.suptitle(
        f"attnkit on {report.environment['hardware']}, PyTorch {report.environment['PyTorch']}\n"
        "Right of each row: attnkit's speed over the fastest other bar, measured in the same run"
    )
    grid = figure.add_gridspec(len(bands), 2, height_ratios=heights)
    for band, panels in enumerate(bands):
        for column, rows in enumerate(panels):
            _draw_panel(figure.add_subplot(grid[band, column]), rows, label_cases=column == 0)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Axes, rows: list[Row], label_cases: bool) -> None:
    names = installed_names(rows)
    thickness = _GROUP_HEIGHT / len(names)
    for index, name in enumerate(names):
        offset = (index + 0.5) * thickness - _GROUP_HEIGHT / 2
        axes.barh(
            [y + offset for y in range(len(rows))],
            [row.figure(name) or 0 for row in rows],
            thickness,
            color=_COLOURS.get(name, _BASELINE_COLOUR),
            label=name,
        )
    for y, row in enumerate(rows):
        _annotate(axes, row, y)

    first = rows[0]
    axes.set_title(f"{first.suite}, {first.dtype}, {first.stage}", loc="left", pad=20, size=11)
    axes.set_xlabel("microseconds (less is better)" if first.unit == "us" else first.unit)
    axes.set_yticks(range(len(rows)), [row.case if label_cases else "" for row in rows], size=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlim(left=0)
    axes.set_axisbelow(True)
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=5,
        frameon=False,
        fontsize=8,
        borderpad=0,
        borderaxespad=0.3,
    )


def _annotate(axes: Axes, row: Row, y: int) -> None:
    if speedup := row.speedup():
        axes.text(1.01, y, f"{speedup:.2f}x", transform=axes.get_yaxis_transform(), va="center")
    absent = [
        f"{name}: {measurement.status}"
        for name, measurement in row.measurements.items()
        if measurement.status not in ("ok", "not installed")
    ]
    if absent:
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(0, y, "  " + ", ".join(absent), va="center", size=8, color="darkred", bbox=box)

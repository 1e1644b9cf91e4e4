"""The charts, from a run's record alone."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks import report
from benchmarks.report import Record, Result, over_limit, speedup

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#555555"
_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, which keeps the files small
    "svg.hashsalt": "lorentzflow",
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_SPEEDUP = "speed-up over the fastest baseline"


def _ratio_ticks(axis: Axis) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axis.grid(color="#e6e6e6")


def _speedup_axes(height: float, title: str) -> Axes:
    axes = Figure(figsize=(7.5, height), layout="constrained").subplots()
    axes.set(xscale="log", xlabel=_SPEEDUP, title=title, axisbelow=True)
    _ratio_ticks(axes.xaxis)
    axes.axvline(1, color=GREY, linewidth=1)
    return axes


def _strips(groups: Mapping[str, list[Result]], title: str) -> Axes:
    """A line for each group, and on it a dot for each cell."""
    axes = _speedup_axes(1.3 + 0.22 * len(groups), title)
    dots = [(speedup(r), line) for line, group in enumerate(groups.values()) for r in group]
    for color, faster in ((BLUE, True), (ORANGE, False)):
        if chosen := [dot for dot in dots if (dot[0] >= 1) == faster]:
            axes.plot(*zip(*chosen, strict=True), "o", color=color, markersize=4, alpha=0.55)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.4, -0.6)
    return axes


def _mark(axes: Axes, values: list[float], label: str) -> None:
    axes.plot(values, range(len(values)), "k|", markersize=11, markeredgewidth=1.6, label=label)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)


def _targets(groups: Mapping[str, list[Result]]) -> Axes:
    axes = _strips(groups, "The cases with a target")
    _mark(axes, [group[0]["target"]["speedup"] for group in groups.values()], "target")
    return axes


def _by_axis(groups: Mapping[tuple[str, str], list[Result]]) -> Axes:
    named = {f"{axis}: {value}": group for (axis, value), group in groups.items()}
    axes = _strips(named, "The sweep, by axis")
    _mark(axes, [median(map(speedup, group)) for group in groups.values()], "median")
    names = [axis for axis, _ in groups]
    for line in range(1, len(names)):
        if names[line] != names[line - 1]:
            axes.axhline(line - 0.5, color="#cccccc", linewidth=0.6)
    return axes


def _against_limit(groups: Mapping[tuple[str, str], list[Result]]) -> Axes:
    axes = _speedup_axes(4.2, "The sweep, against its baselines and its limits")
    sizes = {value: group for (axis, value), group in groups.items() if axis == "size"}
    for (size, group), color, marker in zip(
        sizes.items(), (GREEN, BLUE, ORANGE), "^os", strict=False
    ):
        ratios = [*map(speedup, group)], [*map(over_limit, group)]
        axes.plot(*ratios, marker, color=color, markersize=4, alpha=0.7, label=size)
    axes.set(yscale="log", ylabel="our time ÷ the limit's")
    _ratio_ticks(axes.yaxis)
    axes.axhline(1, color=GREY, linewidth=1)
    axes.legend(title="size", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes


def draw(record: Record, folder: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        charts = {}
        if targets := report.by_target(record):
            charts["targets"] = _targets(targets)
        if record.get("axes") and (groups := report.by_axis_value(record)):
            charts |= {"sweep-axes": _by_axis(groups), "sweep-limits": _against_limit(groups)}
        for name, axes in charts.items():
            figure = axes.get_figure(root=True)
            assert figure is not None
            figure.supxlabel(f"{record['hardware']}, torch {record['torch']}", size=8, color=GREY)
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None})

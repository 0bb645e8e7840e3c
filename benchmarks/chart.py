"""Draws how far each saved result is from its target. Needs matplotlib."""

import argparse
from pathlib import Path
from typing import Any, Dict, List, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from . import report
from .results import EMULATOR, HOST, Result, Target

TITLES = {HOST: "Host costs, which carry over to an IPU", EMULATOR: "Figures that describe only the emulator"}
STYLES = ({"color": "#0072b2", "marker": "o"}, {"color": "#d55e00", "marker": "D"})
WIDEST_MARGIN = 4
ROW_INCHES = 0.25
#: For each label, its result in each run that has one.
Rows = Dict[str, Dict[int, Result]]


def margin(value: float, target: Target) -> float:
    """How many times better than the target the value is, within the chart's range."""
    above, below = (target.bound, value) if target.is_upper else (value, target.bound)
    if above == below:
        return 1
    return WIDEST_MARGIN if below <= 0 else min(max(above / below, 1 / WIDEST_MARGIN), WIDEST_MARGIN)


def rows_of(runs: Sequence[report.Run], scope: str) -> Rows:
    rows: Rows = {}
    for index, run in enumerate(runs):
        for result in run.results:
            if result.scope == scope and result.target is not None and result.values:
                rows.setdefault(result.label, {})[index] = result
    return rows


def draw_panel(axes: Axes, title: str, rows: Rows, run_count: int) -> None:
    def write(column: int, row: float, text: str, **style: Any) -> None:
        axes.text(
            1.2 + 0.19 * column,
            row,
            text,
            transform=axes.get_yaxis_transform(),
            ha="right",
            va="center",
            in_layout=False,
            **style,
        )

    write(0, -1.1, "target")
    for row, results in enumerate(rows.values()):
        write(0, row, report.describe_target(next(iter(results.values())).target))
        for index, result in results.items():
            height, color = row + 0.3 * (index - (run_count - 1) / 2), STYLES[index]["color"]
            margins = [margin(value, result.target) for value in result.values]
            axes.plot([min(margins), max(margins)], [height, height], color=color, linewidth=1)
            axes.plot(margin(result.median, result.target), height, markersize=3.5, **STYLES[index])
            weight = "normal" if result.target.is_met_by(result.median) else "bold"
            write(1 + index, row, report.describe_value(result), color=color, weight=weight)
    edge = WIDEST_MARGIN * 1.1
    axes.axvspan(1 / edge, 1, color="#f6e8e6", linewidth=0)
    axes.axvline(1, color="#444444", linewidth=0.8, zorder=1)
    axes.set(xscale="log", xlim=(1 / edge, edge), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xticks([1 / 4, 1 / 2, 1, 2, 4], ["4x worse", "2x", "target", "2x", "4x better"])
    axes.set_yticks(range(len(rows)), list(rows))
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", color="#dddddd", linewidth=0.4)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.text(-0.02, -1.1, title, transform=axes.get_yaxis_transform(), ha="right", va="center", weight="bold")


def draw(runs: Sequence[report.Run], panels: Dict[str, Rows]) -> Figure:
    heights: List[int] = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(9.5, ROW_INCHES * sum(heights) + 0.6 * len(panels) + 0.6), layout="constrained")
    figure.get_layout_engine().set(rect=(0, 0, 0.88 - 0.06 * len(runs), 0.99))  # room for the columns of figures
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (title, rows) in zip(grid, panels.items()):
        draw_panel(axes, title, rows, len(runs))
    names = [run.setup["stack"] + (" (quick run)" if run.quick else "") for run in runs]
    handles = [Line2D([], [], markersize=4, linewidth=1, **style) for style in STYLES[: len(runs)]]
    key = "Median and range of the rounds. Bold figures miss their target; margins beyond 4x are drawn at 4x."
    figure.legend(handles, names, loc="outside lower center", ncols=2, frameon=False, title=key)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="one or two files from `python -m benchmarks --json`")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="an .svg or .png file")
    arguments = parser.parse_args()
    if len(arguments.results) > len(STYLES):
        parser.error(f"a chart holds at most {len(STYLES)} runs")
    runs = [report.load(path) for path in arguments.results]
    panels = {title: rows_of(runs, scope) for scope, title in TITLES.items() if rows_of(runs, scope)}
    if not panels:
        parser.error("these runs have no result with a target")
    # Text stays text, and the same results give the same file.
    matplotlib.rcParams.update({"font.size": 8.5, "svg.fonttype": "none", "svg.hashsalt": "benchmarks"})
    draw(runs, panels).savefig(arguments.out, dpi=130, metadata={"Date": None})


if __name__ == "__main__":
    main()

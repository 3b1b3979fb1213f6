"""Accuracy against compute, and entropy against step, from the rows of results.json."""

import itertools
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

MethodResult = Mapping[str, Any]

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
}
_COSTS = {"nfe": "Forwards per problem", "computed_tokens": "Computed tokens per problem"}
_MARKERS = "osD^vPX"
_LINE, _WINDOW, _PRUNE = "#1f5fa8", "#fdebc8", "#b45309"
_PANELS_ACROSS = 4
# A mean over the last few searches to finish is mostly noise.
_MIN_SHARE_RUNNING = 0.05


def save_plots(title: str, rows: Sequence[MethodResult], directory: Path) -> None:
    traced = [row for row in rows if row["steps"]]
    searches = [row for row in traced if row["settings"]["initial_width"] > 1]
    with mpl.rc_context(_STYLE):
        accuracy_figure(title, rows).savefig(directory / "accuracy.png")
        if traced:
            entropy_figure(title, searches or traced).savefig(directory / "entropy.png")
        else:
            (directory / "entropy.png").unlink(missing_ok=True)


def accuracy_figure(title: str, rows: Sequence[MethodResult]) -> Figure:
    figure = Figure(figsize=(11, max(4.2, 0.8 + 0.25 * len(rows))))
    panels = figure.subplots(1, len(_COSTS), sharey=True)
    for axes, (cost, label) in zip(panels, _COSTS.items(), strict=True):
        for curve in _curves(rows):
            points = sorted((row[cost], 100 * row["accuracy"]) for row in curve)
            axes.plot(*zip(*points, strict=True), color="#aaaaaa", linewidth=1)
        handles = [_point(axes, row, cost, index) for index, row in enumerate(rows)]
        axes.set(xscale="log", xlabel=label)
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(5))
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.minorticks_off()
    panels[0].set_ylabel("Right, % (with 95% interval)")
    figure.legend(handles, [textwrap.fill(row["name"], 36) for row in rows], loc="outside right center")
    figure.suptitle(f"Accuracy against compute: {title}")
    return figure


def entropy_figure(title: str, rows: Sequence[MethodResult]) -> Figure:
    down = math.ceil(len(rows) / _PANELS_ACROSS)
    across = math.ceil(len(rows) / down)
    figure = Figure(figsize=(11, 1.1 + 2.5 * down))
    panels = figure.subplots(down, across, sharey=True, squeeze=False).flat
    for axes, row in itertools.zip_longest(panels, rows):
        if row:
            _entropy_panel(axes, row)
        else:
            axes.remove()
    figure.axes[0].set_ylim(bottom=0)
    figure.supylabel("Entropy of the block's masks, nats", fontsize="medium")
    legend = {
        "mean": Line2D([], [], color=_LINE),
        "middle half of problems": Patch(color=_LINE, alpha=0.2, linewidth=0),
        "thinning window": Patch(color=_WINDOW),
        "prune": Line2D([], [], color=_PRUNE, linestyle=":"),
    }
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend))
    figure.suptitle(f"Entropy against step: {title}")
    return figure


def _curves(rows: Sequence[MethodResult]) -> list[list[MethodResult]]:
    """Methods that differ only in their built-in width, such as prism-k2 and prism-k4."""
    curves: dict[str, list[MethodResult]] = {}
    for row in rows:
        curves.setdefault(re.sub(r"^(prism-k|best-of-)\d+", r"\1", row["name"]), []).append(row)
    return [curve for curve in curves.values() if len(curve) > 1]


def _point(axes: Axes, row: MethodResult, cost: str, index: int) -> Any:
    accuracy, low, high = (100 * share for share in (row["accuracy"], *row["interval"]))
    marker, errors = _MARKERS[index % len(_MARKERS)], [[accuracy - low], [high - accuracy]]
    return axes.errorbar(row[cost], accuracy, errors, fmt=marker, color=f"C{index}", capsize=3)[0]


def _entropy_panel(axes: Axes, row: MethodResult) -> None:
    steps = [step for step in row["steps"] if step["searches"] >= _MIN_SHARE_RUNNING * row["problems"]]
    numbers = [step["step"] for step in steps]
    if window := [step["step"] for step in steps if step["stage"] == "thin"]:
        axes.axvspan(window[0] - 0.5, window[-1] + 0.5, color=_WINDOW, zorder=0)
    for step in steps:
        if step["prunes"] >= _MIN_SHARE_RUNNING * row["problems"]:
            axes.axvline(step["step"], color=_PRUNE, linestyle=":")
    lower, upper = zip(*(step["entropy_quartiles"] for step in steps), strict=True)
    axes.fill_between(numbers, lower, upper, color=_LINE, alpha=0.2, linewidth=0)
    axes.plot(numbers, [step["entropy"] for step in steps], color=_LINE, marker="." * (len(steps) < 40))
    axes.set_title(textwrap.fill(row["name"], 30), fontsize="medium")
    axes.set_xlabel("Step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(False, axis="x")

"""The pictures of a report."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter
from matplotlib.transforms import offset_copy

from onefile_rl.reports.groups import Curve, Group, Run
from onefile_rl.reports.stats import Estimate, mean_curve

UNITS = ("steps", "minutes")
CURVES = {"eval": "Evaluation return", "success": "Success rate", "curves": "Training return"}  # By the file's name.
STYLE: Any = {
    "text.parse_math": False,  # A $ in a user's name is no formula.
    "pdf.fonttype": 42,  # Journals refuse matplotlib's default, Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path.with_suffix(".png"), dpi=120)
    figure.savefig(path.with_suffix(".pdf"))


def describe_seeds(group: Group) -> str:
    count = len(group.finished)
    text = "1 seed" if count == 1 else f"{count} seeds"
    if unscored := count - len(group.finals("eval_return")):
        text += f", {unscored} with no final return"
    return f"{text}, {len(group.unfinished)} unfinished" if group.unfinished else text


def legend_text(group: Group) -> str:
    return textwrap.fill(f"{group.label} ({describe_seeds(group)})", 55)


def curves_of(runs: list[Run], kind: str, unit: str) -> list[Curve]:
    drawn = [(run, *run.curves[kind]) for run in runs if len(run.curves[kind][0])]
    return [(steps if unit == "steps" else run.seconds_at(steps) / 60, values) for run, steps, values in drawn]


def plot_curves(groups: list[Group], kind: str, unit: str, path: Path) -> None:
    """A panel for each task. Unfinished runs are dotted, and in no mean."""
    tasks, labels = (sorted({getattr(group, key) for group in groups}) for key in ("task", "label"))
    palette = (
        matplotlib.colormaps["tab10"] if len(labels) <= 10 else matplotlib.colormaps["turbo"].resampled(len(labels))
    )
    lines = max(len(legend_text(group).splitlines()) for group in groups)
    columns, legend_height = min(len(tasks), 3), (0.05 + 0.15 * lines) * min(len(labels), 30)  # In inches.
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(5 * columns, rows * (3.2 + legend_height)), layout="constrained")
    for index, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(rows, columns, index, title=textwrap.fill(task, 45), ylabel=CURVES[kind])
        axes.set_xlabel("Environment steps" if unit == "steps" else "Minutes")
        legend = {}
        for group in (group for group in groups if group.task == task):
            colour = palette(labels.index(group.label))
            finished, unfinished = curves_of(group.finished, kind, unit), curves_of(group.unfinished, kind, unit)
            for curves, style in [(finished, "-"), *(([curve], ":") for curve in unfinished)]:
                if curves:
                    x, mean = mean_curve(curves)
                    axes.plot(x, mean.value, style, color=colour, marker="o" if x[0] == x[-1] else "")
                    if mean.low is not None and x[0] == x[-1]:
                        axes.vlines(x, mean.low, mean.high, color=colour)
                    elif mean.low is not None:
                        axes.fill_between(x, mean.low, mean.high, color=colour, alpha=0.2, linewidth=0)
            legend[legend_text(group)] = Line2D([], [], color=colour, linestyle="-" if finished else ":")
        title = f"30 of {len(legend)} settings" if len(legend) > 30 else None
        handles, texts = [*legend.values()][:30], [*legend][:30]
        below = offset_copy(axes.transAxes, figure, y=-0.5)  # Inches; a share of the height would move with the layout.
        box = axes.legend(handles, texts, title=title, fontsize=9, frameon=False, loc="upper left")
        box.set_bbox_to_anchor((0, 0), below)
        axes.grid(alpha=0.3)
        axes.update_datalim([(0, 0)])  # An axis that began near the data would make any difference look large.
        axes.autoscale_view()
        axes.set_xlim(left=0)
        if kind == "success":
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if unit == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    save(figure, path)


def plot_aggregate(scores: dict[str, Estimate], path: Path) -> None:
    figure = Figure(figsize=(9, min(1.2 + 0.4 * len(scores), 100)), layout="constrained")
    axes = figure.add_subplot(xlabel="Interquartile mean of normalised returns, with its 95% interval")
    for row, score in enumerate(scores.values()):
        if score.low is not None:
            axes.plot([score.low, score.high], [row, row], color="C0", linewidth=8, alpha=0.3, solid_capstyle="butt")
        axes.plot(score.value, row, "o", color="C0")
    axes.set_yticks(range(len(scores)), [textwrap.fill(label, 50) for label in scores], fontsize=8)
    axes.set_xlim(-0.02, 1.02)
    axes.set_ylim(len(scores) - 0.5, -0.5)
    axes.grid(alpha=0.3, axis="x")
    save(figure, path)

"""Adds a long study's finished runs to its summary, and draws the curves from that.

python benchmarks/tally.py runs/sac-1m benchmarks/results/sac-1m.csv docs/images/sac-1m-steps.png

Rows that are already in the summary stay, so the study can be run in parts, on several machines.
"""

import csv
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from onefile_rl.reports.groups import find_runs
from onefile_rl.reports.stats import smooth

POINTS = 41  # Of a curve: the mean training return, at even intervals from the first step to the last.


def read_finished(study: Path) -> list[dict[str, Any]]:
    rows = []
    for run in find_runs([study])[0]:
        if run.summary:
            finals = {key: run.summary[key] for key in ("eval_return", "train_return", "global_step", "seconds")}
            curve = smooth(run.episodes[:, 0], run.episodes[:, 1], np.linspace(0, finals["global_step"], POINTS))
            as_text = " ".join(f"{value:.1f}" for value in curve)
            rows.append({"run": run.folder.name, "task": run.task, "seed": run.seed} | finals | {"curve": as_text})
    return rows


def draw(rows: list[dict[str, Any]], image: Path) -> None:
    tasks = sorted({row["task"] for row in rows})
    columns = math.ceil(len(tasks) / 2)
    figure = Figure(figsize=(4.5 * columns, 6), layout="constrained")
    for index, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(2, columns, index, title=task, xlabel="steps", ylabel="training return")
        for row in (row for row in rows if row["task"] == task):
            curve = [float(value) for value in row["curve"].split()]
            axes.plot(np.linspace(0, int(row["global_step"]), len(curve)), curve, label=f"seed {row['seed']}")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(image, dpi=100)


def main(study: Path, summary: Path, image: Path, /) -> None:
    """Update the summary and the image."""
    earlier = list(csv.DictReader(summary.read_text().splitlines())) if summary.exists() else []
    by_name = {row["run"]: row for row in earlier + read_finished(study)}
    rows = [by_name[name] for name in sorted(by_name)]
    with summary.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    draw(rows, image)


if __name__ == "__main__":
    tyro.cli(main)

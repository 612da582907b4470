"""The tables and the page of a report."""

import csv
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np

from onefile_rl.reports.groups import Group, find_runs, group_runs
from onefile_rl.reports.plots import CURVES, STYLE, UNITS, describe_seeds, plot_aggregate, plot_curves
from onefile_rl.reports.stats import RESAMPLES, Estimate, estimate, interquartile_mean, probability_of_improvement


def escape(text: object) -> str:
    """Text as Markdown that shows just that text. An underscore inside a word needs no escape."""
    plain = " ".join(str(text).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)


def markdown_table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(escape, row))} |" for row in [header, ["---"] * len(header), *rows])


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    def inert(cell: Any) -> Any:  # A spreadsheet would run text that looks like a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([rows[0], *(map(inert, row.values()) for row in rows)])


def show_return(value: float) -> str:
    """One decimal, or more where that gives fewer than three digits."""
    return f"{value + 0.0:.1f}" if abs(value) >= 10 or round(value, 1) == value else f"{value:.3g}"


def show(score: Estimate, as_text: Callable[[float], str]) -> list[str]:
    interval = "none" if score.low is None else f"{as_text(score.low)} to {as_text(score.high)}"
    return ["none" if score.value is None else as_text(score.value), interval]


def final_returns(groups: list[Group], out: Path) -> list[str]:
    """Writes the CSV files, and returns the page's section."""
    shown, by_group, by_run = [], [], []
    has_successes = any(len(group.finals("success_rate")) for group in groups)
    for group in groups:
        names = {"task": group.task, "setting": group.label}
        returns = group.finals("eval_return")
        score = estimate(np.mean, returns) if len(returns) else Estimate(None)
        train_return, seconds, steps, success_rate = (
            float(values.mean()) if len(values := group.finals(key)) else None
            for key in ("train_return", "seconds", "global_step", "success_rate")
        )
        each = ", ".join(map(show_return, returns))
        cost = [f"{steps:.0f}", f"{seconds / 60:.1f}"] if steps and seconds else ["", ""]
        shown.append([*names.values(), describe_seeds(group), *show(score, show_return), each, *cost])
        if has_successes:
            shown[-1].append("" if success_rate is None else f"{success_rate:.0%}")
        by_group.append(names | {
            "seeds": len(returns), "unfinished": len(group.unfinished), "eval_return": score.value,
            "low": score.low, "high": score.high, "train_return": train_return,
            "global_step": steps, "seconds": seconds, "success_rate": success_rate,
        })  # fmt: skip
        for run in group.finished + group.unfinished:
            finals = {
                key: (run.summary or {}).get(key) for key in ("eval_return", "train_return", "global_step", "seconds")
            }
            last = {"run": run.folder.name, "success_rate": (run.summary or {}).get("success_rate")}
            by_run.append(names | {"seed": run.seed, "finished": bool(run.summary)} | finals | last)
    write_csv(out / "results.csv", by_group)
    write_csv(out / "runs.csv", by_run)
    header = ["Task", "Setting", "Seeds", "Mean", "95% interval", "Each seed", "Steps", "Minutes"]
    if has_successes:
        header.append("Success rate")
    return [
        "## Final returns",
        f"The final policy's deterministic return. Intervals are percentile bootstraps over seeds ({RESAMPLES} "
        "resamples); with fewer than about ten seeds they are too narrow. Unfinished runs are in no figure.",
        markdown_table(header, shown),
    ]


def aggregate(groups: list[Group], out: Path) -> list[str]:
    """Writes the plot of the interquartile means, and returns the page's section."""
    by_task: dict[str, list[float]] = defaultdict(list)
    by_label: dict[str, list[np.ndarray]] = defaultdict(list)
    for group in groups:
        by_task[group.task].extend(group.finals("eval_return"))
    ranges = {task: (min(0, *scores), max(0, *scores)) for task, scores in by_task.items() if any(scores)}
    if not ranges:
        return ["## Across tasks", "No interquartile mean: normalising needs a final return that is not 0."]
    for group in groups:
        if len(group.finals("eval_return")) and group.task in ranges:
            low, high = ranges[group.task]
            by_label[group.label].append((group.finals("eval_return") - low) / (high - low))

    rows, scores = [], {}
    for label, strata in by_label.items():
        seeds = " + ".join(str(len(stratum)) for stratum in strata)
        if len(strata) == len(ranges):
            score = scores[f"{label} ({seeds} seeds)"] = estimate(interquartile_mean, *strata)
            rows.append([label, seeds, *show(score, "{:.3f}".format)])
        else:
            rows.append([label, seeds, f"none: it has {len(strata)} of {len(ranges)} tasks", "none"])
    if scores:
        plot_aggregate(scores, out / "iqm")
    scales = [f"{task} {show_return(low)} to {show_return(high)}" for task, (low, high) in ranges.items()]
    scales += [f"{task} is left out, having no return but 0" for task in by_task if task not in ranges]
    return [
        "## Across tasks",
        "The interquartile mean (IQM) of normalised final returns, with a stratified bootstrap: seeds are resampled "
        "within each task. Each task is normalised by the range that holds its final returns in this report and 0, "
        f"so scores cannot be compared between reports: {escape('; '.join(scales))}.",
        markdown_table(["Setting", "Seeds by task", "IQM", "95% interval"], rows),
        *["![Interquartile means](iqm.png)"] * bool(scores),
    ]


def comparisons(groups: list[Group]) -> list[str]:
    """Each pair of settings, on the tasks that both have. Of more than six, the first meets each of the others."""
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for group in (group for group in groups if len(group.finals("eval_return"))):
        scores[group.label][group.task] = group.finals("eval_return")
    pairs, rows = list(itertools.combinations(scores, 2)), []
    for first, second in pairs if len(scores) <= 6 else pairs[: len(scores) - 1]:
        if tasks := [task for task in scores[first] if task in scores[second]]:
            samples = [scores[label][task] for label in (second, first) for task in tasks]
            rows.append(
                [second, first, len(tasks), *show(estimate(probability_of_improvement, *samples), "{:.2f}".format)]
            )
    return [
        "## Probability of improvement",
        "The chance that a run of the first setting ends above a run of the second, averaged over their tasks. It does "
        "not say by how much, and an interval that holds 0.5 shows no difference.",
        markdown_table(["Setting", "Against", "Tasks", "Probability", "95% interval"], rows),
    ] * bool(rows)


def learning_curves(groups: list[Group], out: Path) -> list[str]:
    """Writes the plots, and returns the page's section."""
    section = ["## Learning curves", "The mean over seeds and its 95% interval. Unfinished runs are dotted."]
    for (kind, title), unit in itertools.product(CURVES.items(), UNITS):
        having = [
            group for group in groups if any(len(run.curves[kind][0]) for run in group.finished + group.unfinished)
        ]
        if having or kind == "curves":
            tasks = {group.task for group in having or groups}
            plot_curves([group for group in groups if group.task in tasks], kind, unit, out / f"{kind}_{unit}")
            section.append(f"![{title} against {unit}]({kind}_{unit}.png)")
    return section


def settings_table(groups: list[Group]) -> list[str]:
    """One label can stand for other flags on another task, and then it gets a row for each."""
    tasks = defaultdict(list)
    for group in groups:
        if group.differing:
            flags = " ".join(f"{name}={value}" for name, value in group.differing.items())
            tasks[group.label, flags].append(group.task)
    rows = [[label, ", ".join(names), flags] for (label, flags), names in tasks.items()]
    return ["## Settings", markdown_table(["Setting", "Tasks", "Every flag that differs"], rows)] if rows else []


def report(folders: list[Path], out: Path, task_flags: tuple[str, ...] = ()) -> None:
    runs, unreadable = find_runs(folders, tuple(name.lstrip("-").replace("-", "_") for name in task_flags))
    groups, repeats = group_runs(runs)
    out.mkdir(parents=True, exist_ok=True)
    for stem in "iqm", *map("_".join, itertools.product(CURVES, UNITS)):  # An earlier report may have had others.
        for suffix in ".png", ".pdf":
            (out / stem).with_suffix(suffix).unlink(missing_ok=True)
    with matplotlib.rc_context(STYLE):
        page = ["# Report", *final_returns(groups, out), *aggregate(groups, out), *comparisons(groups)]
        print(*(part for part in page[1:] if not part.startswith("![")), sep="\n\n")
        page += learning_curves(groups, out)
    page += settings_table(groups)
    unfinished = [f"Unfinished: {run.folder}" for group in groups for run in group.unfinished]
    if notes := unfinished + unreadable + repeats:
        page += ["## Notes", "\n".join(f"- {escape(note)}" for note in notes)]
        print("", *notes, sep="\n", file=sys.stderr)
    (out / "report.md").write_text("\n\n".join(page) + "\n", encoding="utf-8", errors="backslashreplace")
    print(f"\nreport: {out / 'report.md'}")

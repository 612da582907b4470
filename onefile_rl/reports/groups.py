"""Finding runs, and sorting them into groups that differ only by seed."""

import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.errors import UserError
from onefile_rl.runs.curves import read_evaluations
from onefile_rl.runs.folders import NOT_SETTINGS, read_config, read_episodes, read_json, script_copies
from onefile_rl.runs.identity import fingerprint

Curve = tuple[np.ndarray, np.ndarray]  # Steps, and values.


@dataclass
class Run:
    folder: Path
    task: str
    seed: int
    script: str
    settings: dict[str, str]
    episodes: np.ndarray  # Rows of global_step, return, seconds, length.
    summary: dict[str, Any] | None  # None until the run is finished.
    curves: dict[str, Curve]  # By the name of the figure.

    def seconds_at(self, steps: np.ndarray) -> np.ndarray:
        last = [[self.summary["global_step"], self.summary["seconds"]]] if self.summary else []
        known = np.vstack([[0, 0], self.episodes[:, [0, 2]], *last])
        return np.interp(steps, known[:, 0], known[:, 1])


@dataclass
class Group:
    task: str
    label: str
    differing: dict[str, str]  # Every flag that differs among the script's runs; the label may name fewer.
    finished: list[Run] = field(default_factory=list)
    unfinished: list[Run] = field(default_factory=list)

    def finals(self, key: str) -> np.ndarray:
        return np.array([run.summary[key] for run in self.finished if run.summary and run.summary.get(key) is not None])


def read_summary(path: Path) -> dict[str, Any]:
    summary = read_json(path, global_step=int | float, seconds=int | float)
    for key in "eval_return", "train_return", "success_rate":
        value = summary.get(key)
        if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise UserError(f"{path} has no finite {key}")
    return summary


def training_curve(episodes: np.ndarray, num_envs: int) -> Curve:
    """At first only short episodes can have ended, and they are not typical. So it begins when any could have."""
    steps, returns, _, lengths = episodes.T
    is_fair = steps >= min(num_envs * lengths.max(initial=0), steps.max(initial=0))
    return steps[is_fair], returns[is_fair]


def evaluation_curves(folder: Path, summary: dict[str, Any] | None) -> dict[str, Curve]:
    logged, curves = read_evaluations(folder), {}
    for name, tag, key in (
        ("eval", "eval/episodic_return", "eval_return"),
        ("success", "eval/success_rate", "success_rate"),
    ):
        points = logged.get(tag, {})
        if summary and summary.get(key) is not None:
            points = {step: value for step, value in points.items() if step < summary["global_step"]}
            points[summary["global_step"]] = summary[key]
        curves[name] = np.array(list(points), float), np.array(list(points.values()), float)
    return curves


def read_run(folder: Path, task_flags: tuple[str, ...]) -> Run:
    config = read_config(folder)
    summary = read_summary(folder / "summary.json") if (folder / "summary.json").exists() else None
    flags, episodes = config["args"], read_episodes(folder, ("global_step", "return", "seconds", "length"))
    if not isinstance(flags.get("env_id"), str) or not isinstance(flags.get("seed"), int):
        raise UserError(f"{folder / 'config.json'} is damaged: its args need an env_id and a whole seed")
    if not np.isfinite(episodes).all():
        raise UserError(f"{folder / 'episodes.csv'} holds a number that is not finite")
    settings = {
        name: value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
        for name, value in flags.items()
        if name not in NOT_SETTINGS
    }
    versions = dict.fromkeys(fingerprint(path.read_bytes()) for path in script_copies(folder, config))
    settings["code"] = "+".join(versions) or "unknown"
    script = Path(config["script"]).stem.removesuffix("_continuous_action")
    if task_codes := config.get("task_codes"):
        settings["env_code"] = "+".join(map(str, task_codes))
    task = " ".join([flags["env_id"], *(settings.pop(name) for name in task_flags if name in settings)])
    num_envs = flags["num_envs"] if isinstance(flags.get("num_envs"), int) else 1
    curves = {"curves": training_curve(episodes, num_envs)} | evaluation_curves(folder, summary)
    return Run(folder, task, flags["seed"], script, settings, episodes, summary, curves)


def run_folders(roots: list[Path]) -> list[Path]:
    """Links are followed, and each folder counts once."""
    found, seen = [], set()
    for root in roots:
        for name, subfolders, files in os.walk(root, followlinks=True):
            if os.path.realpath(name) in seen:
                subfolders.clear()
                continue
            seen.add(os.path.realpath(name))
            subfolders.sort()
            if "config.json" in files:
                found.append(Path(name))
            if "summary.json" in files:  # An extension that is finished stands for the results before it.
                subfolders[:] = [subfolder for subfolder in subfolders if not subfolder.startswith("finished-at-")]
    return sorted(found)


def find_runs(folders: list[Path], task_flags: tuple[str, ...] = ()) -> tuple[list[Run], list[str]]:
    """The runs at any depth, and a note on each one that was left out."""
    runs, notes = [], []
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder: give one that holds runs")
    for folder in run_folders(folders):
        try:
            runs.append(read_run(folder, task_flags))
        except UserError as error:
            notes.append(f"Left out: {error}")
    for run in runs:
        if run.summary and run.summary.get("eval_return") is None:
            notes.append(f"No final return: {run.folder} was not evaluated, or not on whole episodes")
    if not runs:
        raise UserError("\n".join([f"no runs under {', '.join(map(str, folders))}: give a folder of runs", *notes]))
    for name in task_flags:
        if not any(name in read_config(run.folder)["args"] for run in runs):
            raise UserError(f"--task-flags: no run has the flag {name}; give its name, as in --task-flags env-kwargs")
    return runs, notes


def distinguishing_flags(runs: list[Run]) -> tuple[list[str], list[str]]:
    """The flags that differ among the runs, and enough of them to tell each task's settings apart."""

    def variety(names: list[str]) -> int:
        return len({(run.task, *map(run.settings.get, names)) for run in runs})

    names = sorted(
        {name for run in runs for name in run.settings},
        key=lambda name: (name not in ("code", "env_code"), name != "preset", name),
    )
    differing = [name for name in names if len({run.settings.get(name) for run in runs}) > 1]
    enough: list[str] = []
    for name in differing:
        if variety([*enough, name]) > variety(enough):
            enough.append(name)
    return differing, enough


def group_runs(runs: list[Run]) -> tuple[list[Group], list[str]]:
    """A seed counts once in a group: a repeat of it is the same sample again."""
    by_script = defaultdict(list)
    for run in runs:
        by_script[run.script].append(run)
    groups: dict[tuple[str, str], Group] = {}
    notes = []
    for script, its_runs in by_script.items():
        differing, enough = distinguishing_flags(its_runs)
        for run in sorted(its_runs, key=lambda run: (run.summary is None, run.seed)):
            label = " ".join([script, *(f"{name}={run.settings.get(name, 'absent')}" for name in enough)])
            values = {name: run.settings.get(name, "absent") for name in differing}
            group = groups.setdefault((run.task, label), Group(run.task, label, values))
            if any(other.seed == run.seed for other in group.finished + group.unfinished):
                notes.append(f"Left out: {run.folder} repeats seed {run.seed} of its group")
            else:
                (group.finished if run.summary else group.unfinished).append(run)
    return [groups[key] for key in sorted(groups)], notes

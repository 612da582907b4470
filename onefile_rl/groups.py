"""Finding runs, and sorting them into groups that differ only by seed."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.errors import UserError
from onefile_rl.folders import read_config, read_episodes, read_json

# These say where and how a run was carried out, and not what it learned.
NOT_SETTINGS = {
    "env_id", "seed", "run_dir", "resume", "evaluate", "checkpoint_every", "eval_every", "capture_video", "save_model",
    "track", "wandb_project_name", "wandb_entity", "torch_deterministic",
}  # fmt: skip


@dataclass
class Run:
    folder: Path
    task: str
    seed: int
    script: str
    settings: dict[str, str]
    episodes: np.ndarray  # Rows of global_step, return, seconds.
    summary: dict[str, Any] | None  # None until the run is finished.


@dataclass
class Group:
    task: str
    label: str
    differing: dict[str, str]  # Every flag that differs within a task; the label may name fewer.
    finished: list[Run] = field(default_factory=list)
    unfinished: list[Run] = field(default_factory=list)

    def finals(self, key: str) -> np.ndarray:
        return np.array([run.summary[key] for run in self.finished if run.summary and run.summary[key] is not None])


def read_run(folder: Path) -> Run:
    config, summary = read_config(folder), None
    if (folder / "summary.json").exists():
        summary = read_json(folder / "summary.json", "global_step", "seconds", "train_return", "eval_return")
        if not isinstance(summary["eval_return"], int | float) or not math.isfinite(summary["eval_return"]):
            raise UserError(f"{folder / 'summary.json'} has no finite eval_return")
    flags = config["args"]
    settings = {
        name: value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
        for name, value in flags.items()
        if name not in NOT_SETTINGS
    }
    script = Path(config["script"]).stem.removesuffix("_continuous_action")
    return Run(folder, flags["env_id"], flags["seed"], script, settings, read_episodes(folder), summary)


def find_runs(folders: list[Path]) -> tuple[list[Run], list[str]]:
    """The runs at any depth, and a note on each one that was left out."""
    runs, notes = [], []
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder: give one that holds runs")
    for path in sorted({path.resolve(): path for folder in folders for path in folder.rglob("config.json")}.values()):
        try:
            runs.append(read_run(path.parent))
        except UserError as error:
            notes.append(f"Left out: {error}")
    if not runs:
        raise UserError("\n".join([f"no runs under {', '.join(map(str, folders))}: give a folder of runs", *notes]))
    return runs, notes


def distinguishing_flags(runs: list[Run]) -> tuple[list[str], list[str]]:
    """The flags that differ within some task, and enough of them to tell the settings apart."""

    def variety(names: list[str]) -> int:
        return len({(run.task, *map(run.settings.get, names)) for run in runs})

    names = sorted({name for run in runs for name in run.settings}, key=lambda name: (name != "preset", name))
    differing, enough = [name for name in names if variety([name]) > variety([])], list[str]()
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

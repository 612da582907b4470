"""The default beside --preset reference, on the same seeds and budgets. Every change of a default is judged by it.

python benchmarks/scorecard.py                 # the quick tier
python benchmarks/scorecard.py --tier full     # days of one core; the same command continues it

Each finished run adds a line to the summary, and a run that has its line is not made again. So to judge a change, give
it a new --summary. Tune on seeds from 101 up, and never on a row that is held out.
"""

import csv
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tyro

ROOT = Path(__file__).resolve().parents[1]
COLUMNS = ("agent", "task", "steps", "setting", "seed", "eval_return", "minutes")
FIRST_SEED = {"ppo": 71, "sac": 21}  # Once a result has led to a change of a default, move on to unseen seeds.
Setting = Literal["default", "reference", "release"]


class Row(NamedTuple):
    agent: str
    env_id: str
    steps: int
    seeds: int
    flags: str = ""  # For every setting.
    held_out: bool = False

    @property
    def task(self) -> str:
        return f"{re.sub(r'.*[:/]', '', self.env_id)} {self.flags}".strip()

    @property
    def own_seeds(self) -> range:
        return range(FIRST_SEED[self.agent], FIRST_SEED[self.agent] + self.seeds)


def small(name: str) -> str:
    return f"benchmarks.small_tasks:small/{name}-v0"


ROBOTS = "HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid"
CONTROL_SUITE = (
    "cartpole-swingup_sparse", "acrobot-swingup", "finger-turn_hard", "reacher-hard",
    "cheetah-run", "walker-run", "hopper-stand", "quadruped-run",
)  # fmt: skip
TUNED = "cartpole-swingup_sparse", "finger-turn_hard", "walker-run", "hopper-stand"
QUICK = [
    Row("ppo", small("Progress"), 100_000, 2),
    Row("ppo", small("Ledge"), 100_000, 2),
    Row("ppo", small("Year"), 50_000, 2, "--eval-episodes 2"),
    Row("ppo", small("OwnLimit"), 60_000, 2),
    Row("ppo", "Pendulum-v1", 100_000, 2),
    Row("ppo", "MountainCarContinuous-v0", 100_000, 2),
    Row("sac", small("Prize"), 10_000, 2),
]
LONG = [
    *(Row("ppo", f"{name}-v5", 10**6, 5) for name in ROBOTS),
    Row("ppo", "Swimmer-v5", 10**6, 5, "--gamma 0.999"),
    Row("ppo", "BipedalWalker-v3", 10**6, 5),
    Row("ppo", "Reacher-v5", 10**6, 5, "--eval-episodes 100"),
    Row("ppo", "InvertedDoublePendulum-v5", 10**6, 5),
    Row("ppo", "LunarLanderContinuous-v3", 10**6, 3, held_out=True),
    *(Row("ppo", f"shimmy:dm_control/{name}-v0", 10**6, 2, held_out=name not in TUNED) for name in CONTROL_SUITE),
    Row("sac", "Pendulum-v1", 20_000, 3),
    Row("sac", "MountainCarContinuous-v0", 100_000, 3),
    *(Row("sac", f"{name}-v5", 10**6, 3) for name in ROBOTS),
    Row("sac", "Swimmer-v5", 10**6, 3, "--gamma 0.999"),
    Row("sac", "BipedalWalker-v3", 10**6, 3, held_out=True),
    *(Row("sac", f"shimmy:dm_control/{name}-v0", 200_000, 2, held_out=name not in TUNED) for name in CONTROL_SUITE),
]


def read_summary(summary: Path) -> dict[tuple[str, ...], dict[int, float]]:
    """From agent, task, steps and setting, to each seed's return."""
    returns: dict[tuple[str, ...], dict[int, float]] = {}
    for line in csv.DictReader(summary.read_text().splitlines()):
        key = tuple(line[name] for name in COLUMNS[:4])
        returns.setdefault(key, {})[int(line["seed"])] = float(line["eval_return"])
    return returns


def train(row: Row, setting: Setting, seed: int, scripts: Path, summary: Path) -> bool:
    """-> whether the run finished"""
    folder = ROOT / "runs" / summary.stem / re.sub(r"[^\w.-]", "", f"{row.agent}-{row.task}-{setting}-{seed}")
    flags = f"--env-id {row.env_id} --total-timesteps {row.steps} --seed {seed} --eval-every 0 {row.flags}".split()
    flags += ["--preset", "reference" if setting == "reference" else "fast"]
    script = scripts.resolve() / f"{row.agent}_continuous_action.py"
    command = [sys.executable, str(script), *flags, "--run-dir", str(folder), "--resume", str(folder)]
    environ = {"MUJOCO_GL": "disable"} | os.environ
    if subprocess.run(command, cwd=ROOT, env=environ, stdout=subprocess.DEVNULL).returncode:
        print(f"failed: {folder}", file=sys.stderr)
        return False
    result = json.loads((folder / "summary.json").read_text())
    with summary.open("a", newline="") as file:
        figures = [f"{result['eval_return']:.6g}", f"{result['seconds'] / 60:.2f}"]
        csv.writer(file, lineterminator="\n").writerow([row.agent, row.task, row.steps, setting, seed, *figures])
    return True


def cell(by_seed: dict[int, float]) -> str:
    def short(value: float) -> str:
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"

    values = [by_seed[seed] for seed in sorted(by_seed)]
    each = f" ({', '.join(map(short, values))})" if len(values) > 1 else ""
    return short(float(np.mean(values))) + each if values else ""


def verdict(default: list[float], reference: list[float]) -> str:
    """The seeds' noise is two standard errors of the difference."""
    if min(len(default), len(reference)) < 2:
        return ""
    noise = 2 * np.sqrt(sum(np.var(values, ddof=1) / len(values) for values in (default, reference)))
    lead = np.mean(default) - np.mean(reference)
    return "ahead" if lead > noise else "BEHIND" if lead < -noise else "level"


def print_table(rows: list[Row], summary: Path) -> None:
    returns = read_summary(summary)
    print("| Agent | Task | Steps | Default | Reference | Verdict | Earlier release |\n" + "|---" * 7 + "|")
    for row in rows:
        default, reference, release = (
            returns.get((row.agent, row.task, str(row.steps), name), {}) for name in ("default", "reference", "release")
        )
        judged = verdict(list(default.values()), list(reference.values()))
        names = [row.agent.upper(), row.task + ", held out" * row.held_out, f"{row.steps // 1000}k"]
        print("|", " | ".join([*names, cell(default), cell(reference), judged, cell(release)]), "|")


def main(
    tier: Literal["quick", "full"] = "quick",
    rows: str = "",
    settings: tuple[Setting, ...] = ("default", "reference"),
    seeds: tuple[int, ...] = (),
    release: Path | None = None,
    jobs: int = 2,
    summary: Path = ROOT / "benchmarks/results/scorecard.csv",
) -> None:
    """Train what the summary lacks, and print a Markdown table: the mean final return, and each seed's.

    Args:
        tier: The full one includes the quick one, and needs Box2D and DeepMind Control.
        rows: A regular expression; only the rows whose "agent task" matches it are taken.
        settings: Those to train; with none, it only prints.
        seeds: In place of each row's own.
        release: A checkout of an earlier release, whose default is the setting "release".
        jobs: Runs at a time.
        summary: The CSV file that holds the results.
    """
    if "release" in settings and not release:
        sys.exit("error: the setting release needs --release, the folder of its checkout")
    if not summary.exists():
        summary.write_text(",".join(COLUMNS) + "\n")
    chosen = [row for row in QUICK + LONG * (tier == "full") if re.search(rows, f"{row.agent} {row.task}")]
    done = read_summary(summary)
    runs = [(seed, row, name) for row in chosen for name in settings for seed in seeds or row.own_seeds]
    with ThreadPoolExecutor(jobs) as pool:
        futures = [
            pool.submit(train, row, name, seed, release if release and name == "release" else ROOT, summary)
            for seed, row, name in sorted(runs, key=lambda run: run[0])  # So that a part of it covers every row.
            if seed not in done.get((row.agent, row.task, str(row.steps), name), {})
        ]
        try:
            finished = [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)
    print_table(chosen, summary)
    if not all(finished):
        sys.exit(f"error: {finished.count(False)} of {len(finished)} runs failed; the same command tries them again")


if __name__ == "__main__":
    tyro.cli(main)

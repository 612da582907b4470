"""How long users wait for each feature, on a small input and a large one. For a quiet Linux machine.

python benchmarks/features.py

Each time is that of a whole command, start-up included, except the checkpoint's, which runs from SIGTERM to the exit.
The large input takes 3 GB of memory, and twice that on disk.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PPO, SAC = "ppo_continuous_action.py", "sac_continuous_action.py"


class Input(NamedTuple):
    env_id: str
    transitions: int  # In SAC's replay.
    episodes: int  # Of an evaluation.
    runs: int  # Of a sweep.


INPUTS = Input("Pendulum-v1", 10_000, 10, 2), Input("Humanoid-v5", 1_000_000, 1000, 40)


def start(*words: object) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, *map(str, words)], cwd=ROOT, stdout=subprocess.DEVNULL)


def seconds(*words: object) -> float:
    began = time.perf_counter()
    if start(*words).wait():
        sys.exit(f"failed: {words}")
    return time.perf_counter() - began


def wait_until_saved_again(process: subprocess.Popen[bytes], checkpoint: Path) -> None:
    """A run saves as it starts, and then when a checkpoint is due."""
    times: set[int] = set()
    while len(times) < 2:
        if process.poll() is not None:
            sys.exit(f"failed: {process.args!r}")
        if checkpoint.exists():
            times.add(checkpoint.stat().st_mtime_ns)
        time.sleep(0.01)


def measure(given: Input, folder: Path) -> Iterator[tuple[str, float]]:
    run, study, size = folder / "run", folder / "study", given.transitions
    yield "`--help`", seconds(SAC, "--help")

    # Random actions fill the replay soonest.
    flags = f"--buffer-size {size} --checkpoint-every {size} --total-timesteps 1e9 --learning-starts 9e8".split()
    process = start(SAC, "--env-id", given.env_id, "--run-dir", run, "--eval-every", 0, *flags)
    wait_until_saved_again(process, run / "checkpoint.pt")
    time.sleep(2)
    began = time.perf_counter()
    process.terminate()
    process.wait()
    yield "A checkpoint of SAC with a full replay", time.perf_counter() - began

    last_step = int((run / "episodes.csv").read_text().splitlines()[-1].split(",")[0]) + 2000
    yield "`--resume` for 2000 steps, and save", seconds(SAC, "--resume", run, "--total-timesteps", last_step)
    yield "`--evaluate`", seconds(SAC, "--evaluate", run, "--eval-episodes", given.episodes)
    yield "`onefile-rl export`", seconds("-m", "onefile_rl", "export", run)

    sweep = "sweep", "--script", PPO, "--env-ids", given.env_id, "--out", study, "--seeds", *range(given.runs)
    yield "`onefile-rl sweep`", seconds("-m", "onefile_rl", *sweep, "--jobs", 2, "--", "--total-timesteps", 4096)
    yield "`onefile-rl report`", seconds("-m", "onefile_rl", "report", study)


def main() -> None:
    """Print a Markdown table."""
    columns = []
    for given in INPUTS:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(dict(measure(given, Path(folder))))
    print("| Seconds | Small | Large |\n|---|---|---|")
    for name in columns[0]:
        print("|", " | ".join([name, *(f"{column[name]:.1f}" for column in columns)]), "|")


if __name__ == "__main__":
    main()

"""The wall-clock time of whole commands, start-up and evaluation included, beside another checkout's. Linux, two cores.

python benchmarks/side_by_side.py ../release-0.2

The two run at the same time, each held to one core, and change cores at every repeat.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = (
    "ppo --total-timesteps 1e5",
    "ppo --total-timesteps 2e4 --preset reference",
    "sac --total-timesteps 2e4",
    "sac --total-timesteps 2e4 --no-bfloat16",
    "sac --total-timesteps 6e3 --preset reference",
)


def seconds(checkout: Path, command: str, core: int) -> float:
    agent, *flags = command.split()
    flags = [flag for flag in flags if checkout == ROOT or flag != "--no-bfloat16"]  # An earlier release has none.
    script = checkout.resolve() / f"{agent}_continuous_action.py"
    with tempfile.TemporaryDirectory() as folder:
        words, start = ["taskset", "-c", str(core), sys.executable, str(script), *flags], time.perf_counter()
        subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main(other: Path, /, repeats: int = 4, env_id: str = "HalfCheetah-v5") -> None:
    """Print a Markdown table."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    print("| Command | Seconds | The other's | Median ratio |\n|---|---|---|---|")
    for command in COMMANDS:
        pairs = []
        for _ in range(repeats):
            cores.reverse()
            with ThreadPoolExecutor(2) as pool:
                pairs.append(list(pool.map(seconds, [ROOT, other], [f"{command} --env-id {env_id}"] * 2, cores)))
        ours, theirs = (", ".join(f"{value:.1f}" for value in column) for column in zip(*pairs, strict=True))
        print(f"| `{command}` | {ours} | {theirs} | {statistics.median(a / b for a, b in pairs):.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)

"""Four equal runs: in turn, two bare processes at a time, and as a sweep. Use a quiet machine with two cores.

python benchmarks/sweep_speed.py
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPT, FLAGS, SEEDS = "ppo_continuous_action.py", ["--total-timesteps", "5e4", "--no-cuda"], ["1", "2", "3", "4"]


def python(arguments: list[str]) -> None:
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


def seconds_for(commands: list[list[str]], at_a_time: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(at_a_time) as pool:
        list(pool.map(python, commands))
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        times = {
            name: seconds_for(
                [[SCRIPT, *FLAGS, "--seed", s, "--run-dir", f"{out}/{name}{s}"] for s in SEEDS], at_a_time
            )
            for name, at_a_time in [("in turn", 1), ("two bare at a time", 2)]
        }
        sweep = ["-m", "onefile_rl", "sweep", "--script", SCRIPT, "--jobs", "2", "--out", f"{out}/sweep"]
        times["sweep"] = seconds_for([[*sweep, "--seeds", *SEEDS, "--", *FLAGS]], 1)
    print("| Four runs | Seconds | Speed-up |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds:.1f} | {times['in turn'] / seconds:.2f} |")


if __name__ == "__main__":
    main()

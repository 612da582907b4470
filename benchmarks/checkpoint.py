"""The time and memory that checkpoints take on Humanoid-v5, whose replay buffer is the largest. Needs 6 GB of disk.

python benchmarks/checkpoint.py

A default run is rebuilt without its hours of training: at each of its checkpoints the buffer is filled to what it
would hold, and the run's length is estimated from a short stretch of real training.
"""

import contextlib
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import ppo_continuous_action as ppo
import sac_continuous_action as sac


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(script: Any, folder: Path, trial: dict[str, int]) -> str:
    trained = script.train(script.Args(env_id="Humanoid-v5", run_dir=folder / "trial", cuda=False, **trial))
    summary = json.loads((trained / "summary.json").read_text())
    args = script.Args(env_id="Humanoid-v5", run_dir=folder / "run", cuda=False)
    run_seconds, saving, growth = summary["seconds"] / summary["global_step"] * args.total_timesteps, 0.0, 0.0
    with script.Run(args) as run:
        state = script.TrainState.create(args, run.envs, *([args.buffer_size] if script is sac else []))
        run.start(state, args.total_timesteps, "")
        for step in range(args.checkpoint_every, args.total_timesteps + 1, args.checkpoint_every):
            if script is sac:
                np.random.default_rng(step).random(out=state.buffer.rows[state.buffer.added : step], dtype=np.float32)
                state.buffer.added = state.buffer.size = step
            before, start = peak_megabytes(), time.perf_counter()
            run.checkpoint(state)
            saving, growth = saving + time.perf_counter() - start, max(growth, peak_megabytes() - before)
    size = (run.dir / "checkpoint.pt").stat().st_size / 2**20
    times = f"{saving:.1f} | {run_seconds:.0f} | {saving / run_seconds:.2%}"
    return f"| {script.ALGORITHM.upper()} | {size:.0f} | {peak_megabytes():.0f} | {growth:.0f} | {times} |"


def main() -> None:
    print(
        "| | Last file, MB | Peak memory, MB | Added by saving, MB | Saving, s | Run, s | Share |\n" + "|---" * 7 + "|"
    )
    for script, trial in (ppo, {"total_timesteps": 20_000}), (sac, {"total_timesteps": 5000, "learning_starts": 0}):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
            row = measure(script, Path(folder), trial)
        print(row)


if __name__ == "__main__":
    main()

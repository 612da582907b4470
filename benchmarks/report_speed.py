"""The time of a report on 500 made-up runs: 5 tasks, 10 settings, 10 seeds, and 5000 episodes in each.

python benchmarks/report_speed.py [FOLDER_TO_KEEP]
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def make_up_runs(study: Path) -> None:
    rng, steps = np.random.default_rng(0), np.arange(1, 5001) * 200
    for task, setting, seed in itertools.product(range(5), range(10), range(10)):
        (folder := study / f"{task}-{setting}-{seed}").mkdir(parents=True)
        returns = (task + 1) * rng.normal(500 + 50 * setting, 100) * np.tanh(steps / 4e5) + rng.normal(0, 100, 5000)
        rows = np.column_stack([steps, returns, np.full(5000, 200), steps / (4000 + 100 * setting)])
        np.savetxt(folder / "episodes.csv", rows, "%g", ",", header="global_step,return,length,seconds", comments="")
        flags = {"env_id": f"MadeUp{task}-v0", "seed": seed, "learning_rate": (setting + 1) / 1e4}
        config = {"format_version": 1, "algorithm": "ppo", "script": "ppo_continuous_action.py", "args": flags}
        (folder / "config.json").write_text(json.dumps(config))
        summary = {"global_step": 10**6, "seconds": rows[-1, 3], "train_return": returns[-100:].mean()}
        (folder / "summary.json").write_text(json.dumps(summary | {"eval_return": returns[-10:].mean()}))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        make_up_runs(study := Path(sys.argv[1] if sys.argv[1:] else scratch).resolve())
        start, command = time.perf_counter(), [sys.executable, "-m", "onefile_rl", "report", str(study)]
        subprocess.run(command, cwd=Path(__file__).resolve().parents[1], check=True, stdout=subprocess.DEVNULL)
        print(f"A report on 500 runs took {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()

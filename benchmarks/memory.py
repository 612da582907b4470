"""PPO's peak memory at one budget and at ten times that budget. Linux.

python benchmarks/memory.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "ppo_continuous_action.py"


def main() -> None:
    print("| Budget | Peak MB |\n|---|---|")
    for budget in 40_000, 400_000:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, str(SCRIPT), f"--total-timesteps={budget}", f"--run-dir={folder}", "--no-cuda"]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        print(f"| {budget:,} | {'failed' if status else round(usage.ru_maxrss / 1024)} |", flush=True)


if __name__ == "__main__":
    main()

"""Where PPO's time goes with a large batch of cheap envs, that of examples/swarm.py. For a quiet machine.

python benchmarks/batched.py [--num-envs 1024] [--num-steps 16]
"""

import contextlib
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import ppo_continuous_action as ppo  # noqa: E402
from examples.swarm import Swarm  # noqa: E402

seconds: dict[str, float] = defaultdict(float)
running: list[str] = []


def timed(owner: Any, name: str) -> None:
    """Count a function's time, under the names of the timed calls that it is within."""
    function = getattr(owner, name)

    def call(*arguments: Any) -> Any:
        running.append(name)
        start = time.perf_counter()
        result = function(*arguments)
        seconds["/".join(running)] += time.perf_counter() - start
        running.pop()
        return result

    setattr(owner, name, call)


def main(num_envs: int = 1024, num_steps: int = 16, total_timesteps: int = 1_000_000) -> None:
    """Print a Markdown table, in microseconds for each transition."""
    for owner, name in (ppo, "collect"), (ppo, "update"), (ppo.Agent, "mean"), (Swarm, "step"):
        timed(owner, name)
    sizes = {"num_envs": num_envs, "num_steps": num_steps, "total_timesteps": total_timesteps}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        run = ppo.train(ppo.Args(vectorized=True, env_id="examples.swarm:Swarm", run_dir=folder, **sizes))
        summary = json.loads((run / "summary.json").read_text())
    parts = {"The simulator": seconds["collect/step"], "The actor, collecting": seconds["collect/mean"]}
    parts["The rest of collecting"] = seconds["collect"] - sum(parts.values())
    parts["Updating"] = seconds["update"]
    print("|", " | ".join(parts), "| Return |\n" + "|---" * 5 + "|")
    cells = [f"{1e6 * value / summary['global_step']:.2f}" for value in parts.values()]
    print("|", " | ".join(cells), f"| {summary['eval_return']:.1f} |")


if __name__ == "__main__":
    tyro.cli(main)

"""What a step of PPO's default preset costs, as a multiple of the time inside env.step.

python benchmarks/step_cost.py [--env-ids Hopper-v5 Ant-v5] [--steps 40960]

Both times come from the same run, so they see the same states and the same load on the machine.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ppo_continuous_action as ppo


class Stopwatch(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up the time inside `step`, and notes the clock and that sum as each step begins."""

    inside = 0.0
    marks: list[tuple[float, float]] = []

    def step(self, action: Any) -> Any:
        Stopwatch.marks.append((start := time.perf_counter(), Stopwatch.inside))
        result = self.env.step(action)
        Stopwatch.inside += time.perf_counter() - start
        return result


def measure(env_id: str, steps: int) -> tuple[float, float]:
    """Microseconds per step, in all and inside env.step, after one rollout of warm-up."""
    Stopwatch.marks.clear()
    gym.register(f"Timed{env_id}", lambda **kwargs: Stopwatch(gym.make(env_id, disable_env_checker=True, **kwargs)))
    warm_up = ppo.Args().batch_size
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        flags: dict[str, Any] = {
            "total_timesteps": warm_up + steps + 1,
            "eval_every": 0,
            "eval_episodes": 1,
            "cuda": False,
        }
        ppo.train(ppo.Args(env_id=f"Timed{env_id}", run_dir=Path(folder), **flags))
    first, last = Stopwatch.marks[warm_up], Stopwatch.marks[warm_up + steps]
    return (last[0] - first[0]) / steps * 1e6, (last[1] - first[1]) / steps * 1e6


def main(
    env_ids: tuple[str, ...] = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"),
    steps: int = 20 * 2048,
) -> None:
    """Print a Markdown table. `steps` should be a whole number of rollouts."""
    print("| Task | µs per step | Inside `env.step` | Ratio |\n|---|---|---|---|")
    for env_id in env_ids:
        total, inside = measure(env_id, steps)
        print(f"| {env_id} | {total:.0f} | {inside:.0f} | {total / inside:.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)

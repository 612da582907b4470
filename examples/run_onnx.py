"""Play an exported policy with onnxruntime and no torch, from the same starts as --evaluate.

onefile-rl export runs/<folder>
python examples/run_onnx.py runs/<folder>
"""

import json
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read as onnxruntime is imported.
import onnxruntime  # noqa: E402


def play(session: onnxruntime.InferenceSession, env: gym.Env[Any, Any], seed: int, history: int) -> float:
    first, no_action = env.reset(seed=seed)[0], np.zeros(gym.spaces.flatdim(env.action_space))
    parts, total = [first, no_action] * (history - 1) + [first], 0.0  # obs, action, ..., obs
    obs_input, *state_inputs = session.get_inputs()  # Only a recurrent policy has a state.
    dtype = np.float64 if obs_input.type == "tensor(double)" else np.float32
    state = {each.name: np.zeros((1, each.shape[1]), np.float32) for each in state_inputs}
    for _ in range(env.spec and env.spec.max_episode_steps or 10_000):
        (action,), *next_state = session.run(None, {"obs": np.concatenate(parts, dtype=dtype)[None]} | state)
        state = dict(zip(state, next_state, strict=True))
        obs, reward, terminated, truncated, _ = env.step(action)
        parts, total = [*parts, action.ravel(), obs][2:], total + float(reward)
        if terminated or truncated:
            break
    return total


def main(folder: Path) -> None:
    flags = json.loads((folder / "config.json").read_text())["args"]
    if flags.get("vectorized"):
        sys.exit("error: this example makes a single env, and the run's is batched: score it with --evaluate")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    sys.path.append(os.getcwd())  # For a task or a wrapper in a module of your own.
    env = gym.make(flags["env_id"], **flags["env_kwargs"] | flags.get("eval_env_kwargs", {}))
    for name in flags.get("wrappers", []):
        env = pkgutil.resolve_name(name)(env)
    shown = env.observation_space
    if isinstance(shown, gym.spaces.Dict):
        shown = gym.spaces.Dict([entry for entry in shown.items() if entry[0] not in flags.get("critic_only", [])])
    env = gym.wrappers.TransformObservation(env, lambda obs: gym.spaces.flatten(shown, obs), None)
    episodes = range(flags["eval_episodes"] or 10)
    seeds = [np.random.SeedSequence([flags["seed"], 0, episode]).generate_state(1)[0] for episode in episodes]
    returns = [play(session, env, int(seed) % flags.get("env_seeds", 2**32), flags["obs_history"]) for seed in seeds]
    print(f"return {np.mean(returns):.2f} +/- {np.std(returns):.2f} over {len(returns)} episodes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

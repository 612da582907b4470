"""The time until our default has the return that a peer has at its end. For a quiet Linux machine.

python benchmarks/time_to_return.py --races ppo-Hopper

The peer runs first, with RL Zoo's settings for the task, and then ours on the same core. Both times include start-up,
and ours includes its 20 evaluations. It ends at the first of those that reaches the peer's return, and that no later
one falls below. Each race adds a line to the summary, and one that has its line is not run again.
"""

import csv
import importlib
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tyro

ROOT = Path(__file__).resolve().parents[1]
COLUMNS = (
    "race",
    "seed",
    "peer_return",
    "peer_seconds",
    "our_seconds",
    "ratio",
    "our_final_return",
    "our_total_seconds",
)


class Race(NamedTuple):
    script: str  # ppo or sac, or a patch of PPO's.
    env_id: str
    peer: str  # module:class
    steps: int
    settings: dict[str, Any]
    peer_envs: int = 1
    our_steps: int = 0  # If not the same.
    episodes: int = 10


def ppo_race(robot: str, *values: float) -> Race:
    names = "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate", "ent_coef", "clip_range", "max_grad_norm"
    network = {"log_std_init": -2, "ortho_init": False, "net_arch": [256, 256]}
    settings = dict(zip((*names, "vf_coef"), values, strict=True)) | {"n_steps": 512, "policy_kwargs": network}
    return Race("ppo", f"{robot}-v5", "stable_baselines3:PPO", 10**6, settings)


LSTM = {"ortho_init": False, "lstm_hidden_size": 64, "net_arch": [64]}
RACES = {  # The settings are from hyperparams/ in github.com/DLR-RM/rl-baselines3-zoo, and its ppo_lstm model's card.
    "ppo-HalfCheetah": ppo_race("HalfCheetah", 64, 20, 0.98, 0.92, 2.0633e-5, 0.000401762, 0.1, 0.8, 0.58096),
    "ppo-Hopper": ppo_race("Hopper", 32, 5, 0.999, 0.99, 9.80828e-5, 0.00229519, 0.2, 0.7, 0.835671),
    "ppo-Walker2d": ppo_race("Walker2d", 32, 20, 0.99, 0.95, 5.05041e-5, 0.000585045, 0.1, 1, 0.871923),
    **{  # SBX is the faster SAC.
        f"sac-{robot}": Race("sac", f"{robot}-v5", "sbx:SAC", 300_000, {"learning_starts": 10_000})
        for robot in ("HalfCheetah", "Hopper", "Walker2d")
    },
    "recurrent": Race(
        "recurrent", "benchmarks.small_tasks:small/BlindPendulum-v0", "sb3_contrib:RecurrentPPO", 100_000,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4,
         "policy_kwargs": LSTM},
        peer_envs=4, our_steps=300_000, episodes=30,
    ),
}  # fmt: skip


def run_peer(race: Race, seed: int) -> tuple[float, float]:
    """-> its return from the starts of our own evaluation, and the time at which its training ended"""
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    sys.path.insert(0, str(ROOT))
    torch.set_num_threads(1)
    module, name = race.peer.split(":")
    envs: Any = DummyVecEnv([lambda: gym.make(race.env_id, disable_env_checker=True)] * race.peer_envs)
    settings = race.settings
    if "policy_kwargs" in settings:  # The Zoo's PPO.
        envs = VecNormalize(envs, gamma=settings["gamma"])
        settings["policy_kwargs"]["activation_fn"] = torch.nn.ReLU
    policy = "MlpLstmPolicy" if race.script == "recurrent" else "MlpPolicy"
    model = getattr(importlib.import_module(module), name)(policy, envs, seed=seed, device="cpu", **settings)
    model.learn(race.steps)
    ended_at, env, total = time.time(), gym.make(race.env_id), 0.0
    for episode in range(race.episodes):
        obs, _ = env.reset(seed=np.random.SeedSequence([seed, 0, episode]).generate_state(1).item() % 2**31)
        state, is_over = None, False
        while not is_over:
            seen = envs.normalize_obs(obs) if isinstance(envs, VecNormalize) else obs
            action, state = model.predict(seen, state, deterministic=True)
            obs, reward, terminated, truncated, _ = env.step(action)
            total, is_over = total + float(reward), terminated or truncated
    return total / race.episodes, ended_at


def run_ours(race: Race, seed: int) -> list[tuple[float, float]]:
    """-> the seconds and the return of each evaluation"""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as folder:
        script, steps = ROOT / f"{race.script}_continuous_action.py", race.our_steps or race.steps
        if not script.exists():
            script, patch = Path(folder, "fork.py"), ROOT / f"examples/forks/{race.script}.patch"
            subprocess.run(["patch", "-so", script, ROOT / "ppo_continuous_action.py", patch], check=True)
        flags = f"--env-id {race.env_id} --seed {seed} --total-timesteps {steps} --eval-every {steps // 20}".split()
        command = [sys.executable, str(script), *flags, f"--eval-episodes={race.episodes}", f"--run-dir={folder}/run"]
        start = time.time()
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        points = EventAccumulator(f"{folder}/run").Reload().Scalars("eval/episodic_return")
    return [(point.wall_time - start, point.value) for point in points]


def seconds_to_hold(curve: list[tuple[float, float]], goal: float) -> float:
    held = [seconds for index, (seconds, _) in enumerate(curve) if all(value >= goal for _, value in curve[index:])]
    return min(held, default=np.inf)


def main(
    races: str = "", seeds: tuple[int, ...] = (21,), summary: Path = ROOT / "benchmarks/results/time-to-return.csv"
) -> None:
    """Run the races that the summary lacks, and print it. The peers need pip install ".[benchmark]".

    Args:
        races: A regular expression; only the races whose names match it are run.
        seeds: Each race is run with each.
        summary: The CSV file that holds the results.
    """
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    if not summary.exists():
        summary.write_text(",".join(COLUMNS) + "\n")
    done = {(line["race"], int(line["seed"])) for line in csv.DictReader(summary.read_text().splitlines())}
    for seed, name in [(seed, name) for seed in seeds for name in RACES if re.search(races, name)]:
        if (name, seed) in done:
            continue
        start = time.time()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            goal, ended_at = pool.submit(run_peer, RACES[name], seed).result()
        curve, theirs = run_ours(RACES[name], seed), ended_at - start
        ours, (total, final) = seconds_to_hold(curve, goal), curve[-1]
        with summary.open("a") as file:
            file.write(
                f"{name},{seed},{goal:.1f},{theirs:.0f},{ours:.0f},{ours / theirs:.3f},{final:.1f},{total:.0f}\n"
            )
    print(summary.read_text())


if __name__ == "__main__":
    tyro.cli(main)

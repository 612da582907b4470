# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "filelock>=3.20", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3", "numpy>=2.2",
#   "tensorboard>=2.22", "torch>=2.13", "tqdm>=4.67", "tyro>=1.0.17,<2",
# ]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018) for continuous actions, in one file.

    python sac_continuous_action.py --env-id Hopper-v5
    python sac_continuous_action.py --preset reference --prioritized-replay
    python sac_continuous_action.py --resume runs/<folder>

Sections: 1 flags, 2 the task and its scaling, 3 networks, 4 maths, replay and updating, 5 training. All that decides
what is learned is in those. Section 6, the runtime, can stay unread.

Beyond the paper: the actor is updated less often than the critics, and entropy is measured on actions in [-1, 1],
whatever the task's units. The default preset makes fewer, curvature-aware updates that favour recent data, sums several
rewards in each target, normalises observations, rewards and the critics' layers, and anneals the learning rates and the
entropy. It holds its warm-up actions, and lengthens the horizon where the policy proves short-sighted.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import csv
import difflib
import errno
import functools
import importlib.util
import inspect
import itertools
import json
import math
import os
import pkgutil
import random
import re
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args, get_origin, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "sac"

# ======== 1. Flags ========
# Count, Fraction and the like are ints and floats with a range. Section 6 defines them.
# In Args, the comment after a flag is its --help, and one on a line of its own begins a group.


@dataclass(kw_only=True)
class Args:
    """Train a SAC agent."""

    # Task and budget
    env_id: str = "HalfCheetah-v5"  # A task with Box actions; module:Name-v0 imports the module first.
    env_kwargs: JsonObject = field(default_factory=dict)  # Arguments for the task's constructor.
    wrappers: tuple[str, ...] = ()  # Callables from env to env, each as module:name, applied in order.
    total_timesteps: Count = 1_000_000  # The budget, in transitions over all envs.
    preset: Literal["fast", "reference"] = "fast"  # Our tuned settings, or the textbook's. A flag beats the preset.
    seed: Seed = 1  # On a CPU, the same seed repeats a run exactly.

    # Target and temperature
    gamma: Fraction = 0.99  # Discount per step.
    extend_horizon: bool = True  # Raise gamma if the policy proves short-sighted. Giving --gamma turns it off.
    n_step: Annotated[int, 1, 100] = 2  # Rewards summed in a critic's target before it bootstraps.
    tau: Annotated[float, 1e-30, 1] = 0.04  # How far the target critics move towards the critics at a time.
    target_network_frequency: Count = 1  # Critic updates between moves of the targets.
    autotune: bool = True  # Learn the temperature alpha, steering the policy's entropy to its target.
    alpha: NonNegative = 0.2  # The temperature under --no-autotune.
    raw_alpha: bool = True  # --alpha and its curve are in the task's own units of reward, not the scaled ones.
    alpha_init: Positive = 0.01  # The temperature's first value under --autotune, in scaled rewards.
    target_entropy: Real | None = None  # The entropy to steer to; left out, entropy-per-dim x the action dimension.
    entropy_per_dim: Real = -0.5  # The target entropy for each dimension of the action.
    entropy_drop: NonNegative = 1.0  # With --anneal-lr, entropy-per-dim falls by this over the budget.

    # Update
    num_envs: Size = 8  # Copies of the task, stepped together.
    updates_per_step: Annotated[float, 1e-6, 1000] = 0.25  # Critic updates per transition.
    policy_frequency: Size = 2  # Critic updates between the actor's turns.
    actor_catch_up: bool = False  # In its turn the actor makes policy-frequency updates, not one.
    learning_starts: Whole = 5000  # Transitions before the first update, of random actions if the policy is new.
    warm_up_hold: Size = 20  # Each env holds one dimension of those actions for this many steps, on average.
    batch_size: Annotated[int, 1, 10**6] = 256  # Transitions per update.
    policy_lr: NonNegative = 1e-3  # Adam's step size for the actor.
    q_lr: NonNegative = 1e-3  # Adam's step size for the critics and the temperature.
    anneal_lr: bool = True  # Lower the actor's and the critics' learning rates linearly to 0 over the budget.
    soap: bool = True  # Take Adam's steps in a basis where each layer's inputs are uncorrelated.
    max_grad_norm: NonNegative = 0.0  # Scale the actor's and the critics' gradients down to this norm; 0 turns it off.

    # Replay
    buffer_size: Count = 1_000_000  # Transitions that the replay buffer holds, at most the budget.
    recency: Annotated[float, 0, 10] = 1.0  # Sample new transitions more often than old ones; 0 samples uniformly.
    clear_buffer_every: Whole = 0  # Transitions between clearings, which keep the newest batch-size; 0 never clears.
    prioritized_replay: bool = False  # Sample transitions by the size of their TD errors, not by their age.
    priority_exponent: Fraction = 0.6  # 0 samples uniformly, 1 in proportion to the error.
    importance_exponent: Fraction = 0.4  # How much of that bias the weights undo at first; it rises to 1.

    # Network
    hidden_sizes: tuple[Size, ...] = (128, 128)  # Widths of the hidden layers.
    critic_layer_norm: bool = True  # Normalise the critics' hidden layers before their activation.
    action_emphasis: Positive = 2.5  # The critics multiply actions by this, and divide observations by it.
    log_std_init: Annotated[float, -4.99, 1.99] = -1.5  # The policy's log standard deviation at the start, roughly.

    # Scaling
    obs_history: Size = 1  # Observe this many last observations, and the actions between them.
    norm_obs: bool = True  # Standardise observations with running statistics.
    obs_clip: Positive | None = None  # Clip standardised observations at this, in place of compressing them.
    norm_reward: bool = True  # Divide rewards by the running spread of the discounted return.
    reward_clip: Positive | None = None  # Clip scaled rewards at this, in place of compressing outliers.

    # Folder and curves
    exp_name: str = Path(__file__).stem  # Goes into the name of the run's folder.
    run_dir: Path | None = None  # The run's folder, in place of a generated name under runs/.
    resume: Path | None = None  # Continue the run in this folder. If it is also --run-dir, it may be new.
    allow_other_code: bool = False  # With --resume: go on although another script made the run.
    init_from: Path | None = None  # Start a new run from the networks, normalisers and flags of this one.
    checkpoint_every: Whole = 100_000  # Transitions between checkpoints; 0 saves only at the start and the end.
    log_info: tuple[str, ...] = ()  # Keys of the env's info to sum over each episode, besides those named reward*.
    capture_video: bool = False  # Film evaluation episodes into the run's folder.
    track: bool = False  # Mirror the curves to Weights & Biases.
    wandb_project_name: str = "onefile-rl"  # The Weights & Biases project.
    wandb_entity: str | None = None  # The Weights & Biases team.
    save_model: bool = True  # Accepted for CleanRL's command lines; the model is always saved.

    # Evaluation
    eval_every: Whole = 100_000  # Transitions between evaluations; 0 evaluates only at the end.
    eval_episodes: Annotated[int, 0, 10**6] = 10  # Episodes per evaluation; 0 never evaluates.
    eval_env_kwargs: JsonObject = field(default_factory=dict)  # Overrides --env-kwargs in evaluation.
    eval_max_steps: Count | None = None  # Cut an evaluation episode here, in a task that has no time limit.
    evaluate: Path | None = None  # Score the policy in this folder; no training.
    best: bool = False  # With --evaluate: the best policy, not the latest.
    sampled: bool = False  # With --evaluate: sample actions, as in training.

    # Speed
    threads: Size = 1  # Torch threads.
    num_workers: Size = 1  # Processes that step the envs; changes the speed, never the result.
    compile: bool = False  # Pass the whole gradient step through torch.compile.
    cuda: bool = False  # Use a GPU if there is one.
    torch_deterministic: bool = True  # Ask cuDNN for repeatable kernels.

    def __new__(cls, **flags: Any) -> Args:
        """Notes which flags were passed. `settle_flags` takes the others from the preset."""
        args = super().__new__(cls)
        vars(args)["given"] = set(flags)
        return args

    def __post_init__(self) -> None:
        settle_flags(self)
        if "gamma" in given_flags(self) and "extend_horizon" not in given_flags(self):
            self.extend_horizon = False
        if self.buffer_size < self.num_envs:
            raise UserError(f"--buffer-size must hold one step of every env: raise it to {self.num_envs} or more")

    @property
    def budget(self) -> int:
        """--total-timesteps, rounded up to whole steps of all envs."""
        return math.ceil(self.total_timesteps / self.num_envs) * self.num_envs


REFERENCE = {  # --preset reference
    "extend_horizon": False,
    "n_step": 1,
    "tau": 0.005,
    "alpha_init": 1.0,
    "entropy_per_dim": -1.0,
    "entropy_drop": 0.0,
    "num_envs": 1,
    "updates_per_step": 1.0,
    "actor_catch_up": True,
    "warm_up_hold": 1,
    "policy_lr": 3e-4,
    "anneal_lr": False,
    "soap": False,
    "recency": 0.0,
    "hidden_sizes": (256, 256),
    "critic_layer_norm": False,
    "action_emphasis": 1.0,
    "norm_obs": False,
    "obs_clip": 10.0,  # The clips are for --norm-obs and --norm-reward, if you add them.
    "norm_reward": False,
    "reward_clip": 10.0,
}

# ======== 2. The task and its scaling ========
# Shapes: T steps, N envs, B samples, A action dimensions.


def make_env(args: Args, **kwargs: Any) -> gym.Env[Any, Any]:
    """One copy of the task, for training, evaluation or video."""
    env = open_task(args.env_id, args.env_kwargs | kwargs)
    # Add wrappers of your own here. They see the task's own observations and rewards, before `Features` and any
    # scaling. They apply to evaluation too, and their state is not saved.
    for name in args.wrappers:
        with explained(f"--wrappers {name} must be the module:name of a callable from env to env"):
            env = pkgutil.resolve_name(name)(env)
            assert isinstance(env, gym.Env), f"it returned {env!r}"
    return env


def flat(space: gym.Space[Any], value: Any) -> np.ndarray:
    if not isinstance(space, gym.spaces.Box):
        value = gym.spaces.flatten(space, value)
    return np.array(value, np.float64).ravel()  # In float32, a small change in a large reading would be lost.


class Features(gym.Wrapper[Any, Any, Any, Any]):
    """What the agent sees: one flat vector. With a history it is [oldest observation, action, ..., newest]."""

    went_unstable = False  # Set by on_mujoco_warning, when MuJoCo gives up on a step and resets its state.

    def __init__(self, env: gym.Env[Any, Any], history: int) -> None:
        super().__init__(env)
        self.history = history
        self.task_space = env.observation_space
        self.action_dtype = env.action_space.dtype

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        Features.went_unstable = False
        obs = flat(self.task_space, obs)
        no_action = np.zeros(gym.spaces.flatdim(self.action_space))
        self.seen = np.concatenate([obs, no_action] * (self.history - 1) + [obs])  # The past is padded.
        return self.seen, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action.astype(self.action_dtype))
        if Features.went_unstable:  # MuJoCo has reset itself, so truncate at the last good observation.
            Features.went_unstable = False
            return self.seen, 0.0, False, True, {"went_unstable": True}
        newest = flat(self.task_space, obs)
        if self.history == 1:
            self.seen = newest
        else:
            newest = np.append(flat(self.action_space, action), newest)
            self.seen = np.append(self.seen[len(newest) :], newest)  # The oldest observation and action drop out.
        return self.seen, np.asarray(reward, float).item(), bool(terminated), bool(truncated), info


class Spaces(NamedTuple):
    """What the networks need to know about the task."""

    obs_dim: int
    action_shape: tuple[int, ...]
    low: list[float]
    high: list[float]

    @property
    def action_dim(self) -> int:
        return len(self.low)


def read_spaces(env: gym.Env[Any, Any], args: Args) -> Spaces:
    if holds_image(env.observation_space) or not env.observation_space.is_np_flattenable:
        raise UserError(f"{args.env_id} observes images or no fixed size: wrap it to give a vector of features")
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Box) or actions.dtype.kind != "f":
        raise UserError(
            f"{args.env_id} has the actions {actions}, and this script needs a continuous Box: try Pendulum-v1, "
            "or for discrete actions the fork of PPO in examples/forks/discrete.patch"
        )
    if (actions.low == actions.high).all():
        raise UserError(f"no action of {args.env_id} can move, as low equals high: give each actuator a ctrlrange")
    # The bounds are rounded inwards, so that an action that is clipped in float32 is never outside them.
    low = [-round_bound_down(-bound) for bound in actions.low.ravel().tolist()]  # Negating twice rounds up.
    high = [round_bound_down(bound) for bound in actions.high.ravel().tolist()]
    obs_dim = gym.spaces.flatdim(env.observation_space) * args.obs_history + len(low) * (args.obs_history - 1)
    return Spaces(obs_dim, actions.shape, low, high)


def holds_image(space: gym.Space[Any]) -> bool:
    if isinstance(space, gym.spaces.Dict):
        return any(map(holds_image, space.values()))
    if isinstance(space, gym.spaces.Tuple):
        return any(map(holds_image, space))
    shape = space.shape or ()
    return (len(shape) > 1 and space.dtype == np.uint8) or (len(shape) > 2 and math.prod(shape) >= 1024)


def round_bound_down(bound: float) -> float:
    """The largest float32 that is not above an upper bound. A bound of 1e30 or more means that there is none."""
    if bound >= 1e30:
        return math.inf
    rounded = np.float32(bound)
    return float(rounded if float(rounded) <= bound else np.nextafter(rounded, -np.inf))


def soft_clip(x: Tensor, limit: float) -> Tensor:
    """x within ±limit, and growing by a logarithm beyond. Unlike a clip, it never makes unequal values equal."""
    inside = x.clamp(-limit, limit)
    excess = x - inside
    return inside + excess.sign() * excess.abs().log1p()


class RunningMoments(nn.Module):
    """Mean and variance of every row seen so far (Welford's method, a batch at a time)."""

    ROUNDING = 1e-13  # A change smaller than this share of a value is rounding noise.

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.var = nn.Buffer(torch.ones(size, dtype=torch.float64))
        self.scale = nn.Buffer(torch.ones(size, dtype=torch.float64))  # 1 / spread, ready to use.

    def add(self, rows: Tensor) -> None:
        self.count.add_(len(rows))
        from_old_mean = rows - self.mean
        self.mean.add_(from_old_mean.sum(0) / self.count)
        from_new_mean = rows - self.mean
        # The same as var = (old count × var + Σ from_old_mean × from_new_mean) / count.
        self.var.add_((from_old_mean * from_new_mean - self.var).sum(0) / self.count)

    def forget(self, guess_of_mean: Tensor) -> None:
        self.count.zero_()
        self.mean.copy_(guess_of_mean)
        self.var.zero_()

    def spread(self) -> Tensor:
        """The standard deviation, however small. For a constant, which has none, it is max(|mean|, 1)."""
        std = self.var.clamp(min=0).sqrt()
        return torch.where(std > self.ROUNDING * self.mean.abs(), std, self.mean.abs().clamp(min=1))


def usual_distance(distances: Tensor, counts: Tensor) -> Tensor:
    """In each column, the 99th percentile of the `counts` largest distances.  [B, features], [features] -> [features]

    The rest are 0. Leaving them out lets a rare cue set its own scale.
    """
    last_rank = (counts - 1).clamp(min=0)
    to_skip = last_rank - (0.99 * last_rank.double()).long()  # The top 1%.
    largest_first = distances.topk(int(to_skip.max()) + 1, dim=0).values  # Far cheaper than sorting them all.
    return largest_first.gather(0, to_skip[None])[0]


class ObsNormalizer(RunningMoments):
    """Standardises observations. They enter the statistics a window at a time, where an outlier can be recognised."""

    WINDOW = 1024

    def __init__(self, size: int, args: Args) -> None:
        super().__init__(size)
        self.enabled = args.norm_obs
        self.clip = args.obs_clip
        self.window: list[Tensor] = []
        self.last_usual = nn.Buffer(torch.full((size,), 1e100, dtype=torch.float64))  # Huge until it is known.

    def forward(self, obs: Tensor) -> Tensor:
        if not self.enabled:
            return obs.float()
        if self.clip:  # The textbook's way.
            return ((obs.float() - self.mean.float()) * self.scale.float()).clamp(-self.clip, self.clip)
        standardised = (obs.double() - self.mean) * self.scale
        return soft_clip(standardised.clamp(-1e30, 1e30).float(), 3)

    def update(self, obs: Tensor, step: int) -> None:
        if not self.enabled:
            return
        if self.clip:
            self.add(obs.float())
            self.scale.copy_((self.var + 1e-8).rsqrt())
            return
        self.window.append(obs)
        is_full = sum(map(len, self.window)) >= self.WINDOW
        is_first = self.count.item() < self.WINDOW  # Until the first window is full, refit on every call.
        if is_full or is_first:
            self.add_window(is_first, is_full, step)

    def add_window(self, is_first: bool, is_full: bool, step: int) -> None:
        """Clamp the window to its median ± 10 usual distances, or 10 std if that is wider, and add it."""
        rows = torch.cat(self.window)
        median = rows.median(0).values
        if is_first:
            self.forget(median)
        distances = (rows - median).abs()
        moves = (distances > self.ROUNDING * median.abs()).sum(0)  # For each feature, the rows off its median.
        usual = torch.where(moves > 0, usual_distance(distances, moves), self.last_usual)
        # A burst of glitches would widen its own window's limit, so the last window's counts if it is narrower.
        narrower = torch.minimum(usual, self.last_usual)
        limit = 10 * torch.maximum(narrower, self.var.abs().sqrt())
        self.add(rows.clamp(median - limit, median + limit))
        self.scale.copy_(1 / self.spread())
        if is_full:
            self.window = []
            self.last_usual.copy_(usual)
            always_moves = moves > 0.9 * len(rows)
            outliers = (always_moves & (distances > 10 * limit)).nonzero().tolist()
            if outliers:
                row, feature = outliers[0]
                warn_of_outlier(f"observation[{feature}]", rows[row, feature].item(), step - len(rows) + row)

    def get_extra_state(self) -> list[Tensor]:
        return list(self.window)

    def set_extra_state(self, window: list[Tensor]) -> None:
        self.window = [rows.to(self.mean.device) for rows in window]


class RewardScaler(RunningMoments):
    """reward / max(the spread of the discounted return, peak). Subtracting a mean would change the best policy.

    The `peak` is the fifth largest |reward| so far. What lies beyond 3 peaks a step is compressed, so that a glitch
    counts for little, while a rare reward that keeps coming counts in full.
    """

    def __init__(self, args: Args) -> None:
        super().__init__(1)
        self.enabled = args.norm_reward
        self.clip = args.reward_clip
        self.gamma = args.gamma  # Even under a longer Horizon, so that the scale stays the same.
        self.n_step = args.n_step  # What is scaled is a sum of up to this many rewards.
        self.running = nn.Buffer(torch.zeros(args.num_envs, dtype=torch.float64))
        self.largest = nn.Buffer(torch.zeros(5, dtype=torch.float64))
        self.peak = nn.Buffer(torch.tensor(1e-100, dtype=torch.float64))
        if not self.clip:
            self.var.zero_()

    def forward(self, rewards: Tensor) -> Tensor:
        if not self.enabled:
            return rewards
        if self.clip:  # The textbook's way.
            return (rewards * self.scale.float()).clamp(-self.clip, self.clip)
        unit = self.peak / 10  # A small unit flattens the logarithm, as replay shows a glitch many times.
        limit = 30 * self.n_step  # 3 peaks for each reward in the sum.
        compressed = unit * soft_clip(rewards.double() / unit, limit)
        return (compressed * self.scale).float()

    def update(self, rewards: Tensor, ended: Tensor, step: int) -> None:
        """Both [T, N]."""
        if not self.enabled:
            return
        if self.clip:
            self.add_discounted_sums(rewards, ended)
            self.scale.copy_((self.var + 1e-8).rsqrt())
            return
        if rewards.abs().max() > self.largest[-1]:
            self.update_peak(rewards, step)
        self.add_discounted_sums(rewards.double().clamp(-3 * self.peak, 3 * self.peak), ended)
        self.scale.copy_(1 / self.spread().maximum(self.peak))  # So that a sparse reward scales to about 1.

    def update_peak(self, rewards: Tensor, step: int) -> None:
        sizes = rewards.abs().amax(dim=1)  # One for each step: a glitch in all envs at once is still one glitch.
        self.largest.copy_(torch.cat([self.largest, sizes]).topk(5).values)
        peak = self.largest[self.largest > 0].min()  # The fifth largest, once there are five.
        if peak < self.peak / 10:  # The first rewards were outliers, so restart the statistics.
            self.forget(torch.zeros(1))
            self.running.zero_()
        self.peak.copy_(peak)
        if self.largest[-1] > 0 and sizes.max() > 100 * peak:
            index = int(rewards.abs().argmax())
            warn_of_outlier("the reward", rewards.flatten()[index].item(), step - rewards.numel() + index)

    def add_discounted_sums(self, rewards: Tensor, ended: Tensor) -> None:
        running = self.running
        sums = []
        decays = self.gamma * ended.logical_not()  # 0 where an episode has ended.
        for reward, decay in zip(rewards, decays, strict=True):
            sums.append(running + reward)
            running = sums[-1] * decay
        self.running.copy_(running)
        self.add(torch.cat(sums)[:, None])


def warn_of_outlier(what: str, value: float, step: int) -> None:
    warn(f"{what} was {value:g} near step {step}: so far out that it counts for little, unless it recurs", kind=what)


class Horizon:
    """Raises γ, which sees about 1 / (1 - γ) steps ahead, once 16 episodes in a row show a sign of short sight.

    Fading rewards: the policy takes a quick gain and then stalls. γ becomes 1 - 1 / time limit. One termination undoes
    that for good, since `centre_targets` shifts the rewards, which would change what a termination is worth.

    Late terminations: the policy runs into a fall that is too far off to matter. The horizon doubles, with no shift.
    """

    def __init__(self, args: Args, time_limit: int | None) -> None:
        self.enabled = args.extend_horizon
        self.gamma = self.first_gamma = args.gamma
        self.limit = time_limit or 0
        outlasts_gamma = self.limit >= 10 and 1 - 1 / self.limit > args.gamma
        self.watching = self.enabled and outlasts_gamma  # For fading rewards.
        self.sums = np.zeros((args.num_envs, 2))  # Of each env's rewards: in the first tenth, and in the rest.
        self.streak = self.late_streak = 0

    def update(self, lengths: np.ndarray, rewards: Tensor, terminated: Tensor, truncated: Tensor) -> None:
        """One step of every env. `lengths` are those of the episodes before the step. All [N]."""
        if self.watching and terminated.any():
            self.gamma, self.watching = self.first_gamma, False
        if self.watching:
            self.watch_rewards(lengths, rewards.numpy(force=True))
        if self.enabled and self.gamma == self.first_gamma:
            self.watch_endings(lengths + 1, terminated.numpy(force=True), truncated.numpy(force=True))

    def watch_rewards(self, lengths: np.ndarray, rewards: np.ndarray) -> None:
        """An episode fades if its first tenth pays more per step than its rest."""
        tenth = self.limit // 10
        self.sums[lengths == 0] = 0
        column = np.where(lengths < tenth, 0, 1)
        self.sums[np.arange(len(lengths)), column] += rewards
        for early, late in self.sums[lengths == self.limit - 1]:
            faded = early / tenth > late / (self.limit - tenth)
            self.streak = self.streak + 1 if faded else 0
            if self.streak == 16 and self.gamma == self.first_gamma:
                self.raise_gamma(1 - 1 / self.limit, "rewards fade within each episode")

    def watch_endings(self, lengths: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> None:
        """A termination is late after three horizons: seen from the episode's start, it counts for 5% or less."""
        is_late = terminated & (lengths * (1 - self.first_gamma) >= 3)
        for late in is_late[terminated | truncated]:
            self.late_streak = self.late_streak + 1 if late else 0
            if self.late_streak == 16:
                self.raise_gamma((1 + self.first_gamma) / 2, "episodes terminate further off than gamma sees")

    def raise_gamma(self, gamma: float, reason: str) -> None:
        self.gamma = gamma
        say(f"{reason}, so gamma is now {gamma:g} (--no-extend-horizon keeps it)")

    def centred_gamma(self) -> float:
        """The γ whose rise `centre_targets` makes up for: that after fading rewards, and no other."""
        return self.gamma if self.watching else self.first_gamma

    def inherit(self, state: dict[str, Any]) -> None:
        """For --init-from: a trained policy no longer shows the sign, so a horizon that its own run extended stays."""
        if not self.enabled or state["gamma"] == state["first_gamma"]:
            return
        if not state["watching"]:
            self.gamma, self.watching = (1 + self.first_gamma) / 2, False
        elif self.watching:
            self.gamma = 1 - 1 / self.limit

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class ActionScaler(nn.Module):
    """Flat actions [B, A] in [-1, 1] -> the task's shape and bounds."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        if not np.isfinite([spaces.low, spaces.high]).all():
            raise UserError("SAC needs finite action bounds: give the task a bounded Box, or use PPO")
        self.shape = spaces.action_shape
        self.low = nn.Buffer(torch.tensor(spaces.low))
        self.high = nn.Buffer(torch.tensor(spaces.high))
        self.center = nn.Buffer((self.high + self.low) / 2)
        self.radius = nn.Buffer((self.high - self.low) / 2)

    def forward(self, actions: Tensor) -> Tensor:
        actions = torch.addcmul(self.center, self.radius, actions)  # center + radius × actions
        actions = actions.clamp(self.low, self.high)
        return actions.reshape(actions.shape[:-1] + self.shape)


# ======== 3. Networks ========

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0


def mlp(*sizes: int, layer_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class Agent(nn.Module):
    """The policy: a = tanh(u), u ~ N(mean, exp(log_std)). Actions are rescaled only on their way to the env."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.actor = mlp(spaces.obs_dim, *args.hidden_sizes, 2 * spaces.action_dim)
        share_of_range = (args.log_std_init - LOG_STD_MIN) / (LOG_STD_MAX - LOG_STD_MIN)
        self.offset = math.atanh(2 * share_of_range - 1)  # With it, an output of 0 means log_std_init.
        self.normalize = ObsNormalizer(spaces.obs_dim, args)
        self.scale_reward = RewardScaler(args)
        self.to_task_units = ActionScaler(spaces)

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log_std of u. A tanh bounds log_std, since a clamp would stop its gradient."""
        mean, raw = self.actor(obs).chunk(2, dim=-1)
        half_range = (LOG_STD_MAX - LOG_STD_MIN) / 2
        return mean, LOG_STD_MIN + half_range * (torch.tanh(raw + self.offset) + 1)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities."""
        mean, log_std = self.gaussian(obs)
        return squashed_gaussian(mean, log_std, torch.randn_like(mean))

    def act(self, obs: Tensor, sampled: bool) -> Tensor:
        mean, log_std = self.gaussian(obs)
        if sampled:
            return torch.tanh(mean + log_std.exp() * torch.randn_like(mean))
        return torch.tanh(mean)

    def forward(self, raw_obs: Tensor, sampled: bool = False) -> Tensor:
        """The policy as it is deployed: raw observations in, actions in the task's units out."""
        return self.to_task_units(self.act(self.normalize(raw_obs), sampled))


class Critics(nn.Module):
    """Two estimates of Q(s, a). Taking the smaller keeps the actor from exploiting either one's errors."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.q1 = mlp(spaces.obs_dim + spaces.action_dim, *args.hidden_sizes, 1, layer_norm=args.critic_layer_norm)
        self.q2 = mlp(spaces.obs_dim + spaces.action_dim, *args.hidden_sizes, 1, layer_norm=args.critic_layer_norm)
        self.emphasis = args.action_emphasis  # Keeps a few action inputs from drowning among many observations.

    def list_tensors(self) -> None:
        """Once, on the final device: walking the layers for every move of the targets would cost more than the move."""
        self.weights = list(self.parameters())
        self.statistics = list(self.buffers())

    def forward(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([obs / self.emphasis, actions * self.emphasis], dim=-1)
        return self.q1(inputs).squeeze(-1), self.q2(inputs).squeeze(-1)


# ======== 4. Maths, replay and updating ========


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(u), u = μ + σ ξ, and log π(a) = Σ [log N(u) - log(1 - a²)].  All [B, A] -> [B, A], [B]

    log(1 - tanh² u) is written as 2 (log 2 - u - softplus(-2u)), which stays finite where tanh rounds to ±1.
    """
    u = mean + log_std.exp() * noise
    log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
    return u.tanh(), (log_gaussian - log_slope).sum(-1)


def compute_q_target(
    rewards: Tensor, terminated: Tensor, next_q: Tensor, next_log_pi: Tensor, alpha: Tensor, discounts: Tensor
) -> Tensor:
    """y = r + γⁿ (1 - terminated) (min Q′ - α log π′), where r is the discounted sum of n rewards.  All [B] -> [B]

    A time limit is no termination.
    """
    return rewards + discounts * terminated.logical_not() * (next_q - alpha * next_log_pi)


def centre_targets(y: Tensor, next_q: Tensor, discounts: Tensor, gamma: Tensor, first_gamma: float) -> Tensor:
    """Raising the discount from γ₀ to γ adds (γ - γ₀) Q′ to each step. Take its mean off again, so Q keeps its size.

    This changes nothing until `Horizon` finds that rewards fade.
    """
    steps = (1 - discounts) / (1 - gamma).clamp(min=1e-9)  # 1 + γ + ... + γⁿ⁻¹
    return y - steps * (gamma - first_gamma) * next_q.mean()


def critic_loss(
    agent: Agent, critics: Critics, targets: Critics, batch: Transitions, weights: Tensor, alpha: Tensor,
    discounts: Tensor, gamma: Tensor, args: Args,
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:  # fmt: skip
    """L = Σᵢ mean w (Qᵢ(s, a) - y)².  -> the loss, the size of each sample's TD error [B], the parts worth logging"""
    with torch.no_grad():
        next_actions, next_log_pi = agent.sample(batch.next_obs)
        next_q = torch.minimum(*targets(batch.next_obs, next_actions))
        y = compute_q_target(batch.rewards, batch.terminated, next_q, next_log_pi, alpha, discounts)
        if args.extend_horizon:
            y = centre_targets(y, next_q, discounts, gamma, args.gamma)
    q = torch.stack(critics(batch.obs, batch.actions))
    losses = (weights * (q - y).square()).mean(dim=1)
    q = q.detach()
    loss1, loss2 = losses.detach()
    parts = {"qf1_values": q[0].mean(), "qf2_values": q[1].mean(), "qf1_loss": loss1, "qf2_loss": loss2}
    td_errors = (q - y).abs().mean(dim=0)
    return losses.sum(), td_errors, parts | {"qf_loss": (loss1 + loss2) / 2}


def actor_loss(agent: Agent, critics: Critics, obs: Tensor, weights: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """L = mean w (α log π(a) - min Q(s, a)), with the gradient flowing through a ~ π.  -> the loss, mean log π"""
    actions, log_pi = agent.sample(obs)
    loss = (weights * (alpha * log_pi - torch.minimum(*critics(obs, actions)))).mean()
    mean_log_pi = (weights * log_pi.detach()).sum() / weights.sum()
    return loss, mean_log_pi


def entropy_target(args: Args, action_dim: int, progress: float) -> float:
    """It falls as the run goes on: wide exploration early, and at the end a policy that is tuned for little noise."""
    if args.target_entropy is not None:
        return args.target_entropy
    drop = args.entropy_drop * progress if args.anneal_lr else 0
    return (args.entropy_per_dim - drop) * action_dim


def alpha_loss(log_alpha: Tensor, log_pi: Tensor, target_entropy: Tensor) -> Tensor:
    """L = log α (entropy - target): α falls while the policy is more random than the target, and rises otherwise."""
    return log_alpha * (-log_pi - target_entropy)


class Transitions(NamedTuple):
    """Each field [B, ...]. Actions are in [-1, 1], and next_obs is from before any reset."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor
    terminated: Tensor


def draw_ages(size: int, count: int, recency: float) -> np.ndarray:
    """age = size × u^(1 + recency), with u uniform in [0, 1).

    Sampled evenly, a large buffer hardly ever shows the critics what the present policy does.
    """
    if recency == 0:
        return np.random.randint(size, size=count)
    shares = np.random.random(count) ** (1 + recency)
    return (size * shares).astype(int)


class ReplayBuffer:
    """A ring of float32 rows, one per transition. They are stored raw, since the normalisers keep moving.

    Observations are stored minus a fixed `origin`, so that float32 keeps small changes in large readings.
    """

    def __init__(self, capacity: int, spaces: Spaces, args: Args) -> None:
        widths = [spaces.obs_dim, spaces.action_dim, spaces.obs_dim, 1, 1]
        require_memory(capacity * sum(widths), f"a buffer of {capacity} transitions", "lower --buffer-size")
        self.rows = np.empty((capacity, sum(widths)), np.float32)
        self.columns = np.split(self.rows, np.cumsum(widths[:-1]), axis=1)  # Views, one for each field.
        self.ended = np.ones(capacity, bool)  # Whether sums of rewards stop at a row, as at an episode's end.
        self.origin = np.zeros(spaces.obs_dim)
        self.uses_origin = args.norm_obs and not args.obs_clip  # The other ways of scaling work in float32.
        self.recency = args.recency
        self.added = self.size = 0

    def slots(self, ages: np.ndarray) -> np.ndarray:
        """Where the transitions of these ages are. The newest has age 0."""
        return (self.added - 1 - ages) % len(self.rows)

    def newest_slots(self, count: int) -> np.ndarray:
        """In the order in which they were added."""
        return np.arange(self.added - count, self.added) % len(self.rows)

    def add(self, transitions: Transitions, truncated: Tensor) -> None:
        """One step of every env, so that an env's next step is always num_envs slots further on."""
        obs, actions, next_obs, rewards, terminated = (column.numpy(force=True) for column in transitions)
        if self.added == 0 and self.uses_origin:
            self.origin = np.median(obs, axis=0)
        self.added += len(obs)
        self.size = min(self.size + len(obs), len(self.rows))
        slots = self.newest_slots(len(obs))
        self.rows[slots] = np.column_stack([obs - self.origin, actions, next_obs - self.origin, rewards, terminated])
        self.ended[slots] = terminated | truncated.numpy(force=True)

    def stop_sums(self, which: list[bool]) -> None:
        """No sum of rewards will reach past the newest steps of these envs."""
        self.ended[self.newest_slots(len(which))] |= which

    def keep_newest(self, count: int) -> None:
        self.size = min(self.size, count)

    def sample(self, count: int, progress: float) -> tuple[np.ndarray, Tensor]:
        """Slots, and the weights of their losses. `progress`, from 0 to 1 over the budget, is for the subclass."""
        return self.slots(draw_ages(self.size, count, self.recency)), torch.ones(count)

    def read(self, slots: np.ndarray, args: Args, gamma: float, device: torch.device) -> tuple[Transitions, Tensor]:
        """Transitions n steps long, or shorter where the episode or the data ends. -> those, and each one's γⁿ [B]"""
        obs, actions, next_obs, rewards, terminated = self.columns
        last = slots  # The latest step that each sum has reached.
        sums = rewards[slots, 0]
        discounts = np.full(len(slots), gamma, np.float32)
        for _ in range(args.n_step - 1):
            ages = (self.added - 1 - last) % len(self.rows)
            next_is_stored = ages >= args.num_envs  # An env's next step is num_envs slots further on.
            goes_on = ~self.ended[last] & next_is_stored
            last = np.where(goes_on, (last + args.num_envs) % len(self.rows), last)
            sums = sums + goes_on * discounts * rewards[last, 0]
            discounts[goes_on] *= gamma
        first_obs = self.origin + obs[slots]
        last_obs = self.origin + next_obs[last]
        columns = first_obs, actions[slots], last_obs, sums, terminated[last, 0] > 0
        batch = Transitions(*(torch.from_numpy(column).to(device) for column in columns))
        return batch, torch.from_numpy(discounts).to(device)

    def record_errors(self, slots: np.ndarray, td_errors: Tensor) -> None:
        """Sampling by age has no use for them."""

    def state_dict(self) -> dict[str, Any]:
        used = {"rows": self.rows[: self.added], "ended": self.ended[: self.added]}
        return used | {"origin": self.origin, "added": self.added, "size": self.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.origin, self.added, self.size = state["origin"], state["added"], state["size"]
        self.rows[: self.added] = state["rows"]
        self.ended[: self.added] = state["ended"]


class PrioritizedBuffer(ReplayBuffer):
    """Samples slot i with P(i) ∝ |δᵢ|^a and weighs it by P(i)^-b over the batch's largest weight (Schaul et al., 2016).

    The priorities are the leaves of a tree in which a node is the sum of its 16 children.
    """

    def __init__(self, capacity: int, spaces: Spaces, args: Args) -> None:
        super().__init__(capacity, spaces, args)
        self.priority_exponent = args.priority_exponent
        self.importance_exponent = args.importance_exponent
        self.highest = 1.0  # The priority of a new transition.
        self.levels = [np.zeros((math.ceil(capacity / 16), 16))]  # Leaves first; a row holds one node's children.
        while len(self.levels[-1]) > 1:
            self.levels.append(np.zeros((math.ceil(len(self.levels[-1]) / 16), 16)))

    def set_priorities(self, nodes: np.ndarray, values: np.ndarray | float) -> None:
        for level in self.levels:  # Sums are taken afresh, so repeated slots and rounding errors cannot build up.
            level.ravel()[nodes] = values
            nodes = nodes // 16
            values = level[nodes].sum(axis=1)

    def add(self, transitions: Transitions, truncated: Tensor) -> None:
        super().add(transitions, truncated)
        self.set_priorities(self.newest_slots(len(transitions.obs)), self.highest)

    def keep_newest(self, count: int) -> None:
        self.set_priorities(self.slots(np.arange(count, self.size)), 0.0)
        super().keep_newest(count)

    def sample(self, count: int, progress: float) -> tuple[np.ndarray, Tensor]:
        nodes = np.zeros(count, dtype=np.int64)
        for level in reversed(self.levels):  # From the root down, pick each child in proportion to its sum.
            sums = level[nodes].cumsum(axis=1)
            draws = np.random.random((count, 1)) * sums[:, -1:]
            children = (sums > draws).argmax(axis=1)
            nodes = 16 * nodes + children
        priorities = self.levels[0].ravel()[nodes]
        exponent = self.importance_exponent + (1 - self.importance_exponent) * progress
        weights = (priorities.min() / priorities) ** exponent  # The same as P^-b over its largest.
        return nodes, torch.from_numpy(weights).float()

    def record_errors(self, slots: np.ndarray, td_errors: Tensor) -> None:
        priorities = (td_errors.cpu().numpy() + 1e-6) ** self.priority_exponent
        self.set_priorities(slots, priorities)
        self.highest = max(self.highest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        priorities = self.levels[0].ravel()[: min(self.added, len(self.rows))]
        return super().state_dict() | {"priorities": priorities, "highest": self.highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.set_priorities(np.arange(len(state["priorities"])), state["priorities"])
        self.highest = state["highest"]


class Soap:
    """Adam in a basis where the inputs of a layer are uncorrelated: one-sided SOAP (Vyas et al., 2024).

    For a matrix with the gradient G, the basis R is the eigenvectors of the running mean of Gᵀ G. Adam is shown G R,
    and its step Δ is turned back as Δ Rᵀ. A layer with one output, or over 512 inputs, gets Adam's own step.
    """

    def __init__(self, adam: torch.optim.Optimizer, enabled: bool) -> None:
        self.adam = adam
        matrices = [weight for weight in adam.param_groups[0]["params"] if enabled and weight.dim() == 2]
        self.weights = [weight for weight in matrices if weight.shape[0] > 1 and weight.shape[1] <= 512]
        self.bases = [torch.eye(weight.shape[1]).to(weight) for weight in self.weights]
        self.moments = [torch.zeros_like(basis) for basis in self.bases]

    @torch.no_grad()
    def step(self) -> None:
        rotated = []
        for weight, moment, basis in zip(self.weights, self.moments, self.bases, strict=True):
            if weight.grad is not None:
                moment.addmm_(weight.grad.T, weight.grad, beta=0.99, alpha=0.01)  # 0.99 moment + 0.01 Gᵀ G
                weight.grad = weight.grad @ basis
                rotated.append((weight, weight.clone(), basis))
        self.adam.step()
        for weight, before, basis in rotated:
            weight.copy_(before.addmm_(weight - before, basis.T))  # before + Δ Rᵀ

    def renew_bases(self) -> None:
        """Find new bases, and turn Adam's averages into them. Those of squares take the squares of the turn."""
        for weight, moment, basis in zip(self.weights, self.moments, self.bases, strict=True):
            if moment.any() and moment.isfinite().all():  # Not if the layer is frozen, or the run has diverged.
                new_basis = torch.linalg.eigh(moment.double()).eigenvectors.float()
                turn = basis.T @ new_basis
                averages = self.adam.state[weight]
                averages["exp_avg"].copy_(averages["exp_avg"] @ turn)
                averages["exp_avg_sq"].copy_(averages["exp_avg_sq"] @ turn.square())
                basis.copy_(new_basis)

    def state_dict(self) -> dict[int, Tensor]:
        return dict(enumerate(self.moments + self.bases))

    def load_state_dict(self, state: dict[int, Tensor]) -> None:
        for index, tensor in self.state_dict().items():
            tensor.copy_(state[index])


def warm_up_actions(last: Tensor, starts: Tensor, hold: int) -> Tensor:
    """Uniform, but env i redraws dimension i mod A only with probability 1 / hold.  [N, A], [N] -> [N, A]

    A held push explores further than independent ones, which cancel. Holding every dimension would tip a robot over.
    """
    fresh = torch.empty_like(last).uniform_(-1, 1)
    if hold == 1:
        return fresh
    num_envs, action_dim = last.shape
    changes = starts | (torch.rand(num_envs, device=last.device) < 1 / hold)
    holding = changes.logical_not().nonzero().flatten()  # The indices of the envs that keep their push.
    held = holding % action_dim
    fresh[holding, held] = last[holding, held]
    return fresh


@torch.inference_mode()
def collect(state: TrainState, args: Args) -> None:
    """One step of every env, into the buffer."""
    agent, envs, obs = state.agent, state.envs, state.envs.obs
    lengths = np.array(envs.lengths)
    agent.normalize.update(obs, envs.global_step)
    warming_up = envs.global_step < args.learning_starts and not args.init_from
    if warming_up:
        actions = warm_up_actions(state.actions, torch.from_numpy(lengths == 0).to(envs.device), args.warm_up_hold)
    else:
        actions = agent.act(agent.normalize(obs), sampled=True)
    next_obs, rewards, terminated, truncated = envs.step(agent.to_task_units(actions))
    state.actions = actions
    state.horizon.update(lengths, rewards, terminated, truncated)
    # Only the statistics change here. Rewards are stored raw, and scaled in gradient_step.
    agent.scale_reward.update(rewards[None], (terminated | truncated)[None], envs.global_step)
    state.buffer.add(Transitions(obs, actions, next_obs, rewards, terminated), truncated)
    if warming_up and args.warm_up_hold > 1:  # A sum of rewards would credit a held action with its own repeats.
        state.buffer.stop_sums([True] * args.num_envs)


def temperature(state: TrainState, args: Args) -> Tensor:
    """α, in the units of the scaled rewards that it is weighed against."""
    alpha = state.log_alpha.detach().exp()
    if args.raw_alpha and not args.autotune:  # A fixed α is given in raw rewards.
        return alpha * state.agent.scale_reward.scale.float().squeeze()
    return alpha


def clip_and_step(soap: Soap, args: Args) -> None:
    if args.max_grad_norm:  # The network is the optimiser's first group.
        nn.utils.clip_grad_norm_(soap.adam.param_groups[0]["params"], args.max_grad_norm, foreach=not args.compile)
    soap.step()  # With --no-soap, this is the optimiser's own step.


def update_critics(
    state: TrainState, batch: Transitions, weights: Tensor, discounts: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """-> the size of each sample's TD error [B], the values worth logging"""
    alpha = temperature(state, args)
    loss, td_errors, parts = critic_loss(
        state.agent, state.critics, state.targets, batch, weights, alpha, discounts, state.gamma, args
    )
    state.critic_optimizer.zero_grad()
    loss.backward()
    clip_and_step(state.critic_soap, args)
    return td_errors, parts


def update_actor(state: TrainState, obs: Tensor, weights: Tensor, args: Args) -> dict[str, Tensor]:
    """One step of the actor and the temperature.  -> the values worth logging"""
    loss, log_pi = actor_loss(state.agent, state.critics, obs, weights, temperature(state, args))
    parts = {"actor_loss": loss.detach(), "log_pi": log_pi}
    if args.autotune:  # The two losses share no weight, so one step on their sum is a step on each.
        temperature_loss = alpha_loss(state.log_alpha, log_pi, state.target_entropy)
        parts["alpha_loss"] = temperature_loss.detach()
        loss = loss + temperature_loss
    # Only this optimiser's parameters get gradients, which saves computing the critics'. Add a new network to it.
    parameters = [parameter for group in state.actor_optimizer.param_groups for parameter in group["params"]]
    state.actor_optimizer.zero_grad()
    loss.backward(inputs=[parameter for parameter in parameters if parameter.requires_grad])
    clip_and_step(state.actor_soap, args)
    return parts


@torch.no_grad()
def move_targets(targets: Critics, critics: Critics, tau: float) -> None:
    """target += τ (critic - target). Buffers, such as batch norm's statistics, are averages already and are copied."""
    for target, weight in zip(targets.weights, critics.weights, strict=True):
        target.lerp_(weight, tau)
    for target_buffer, buffer in zip(targets.statistics, critics.statistics, strict=True):
        target_buffer.copy_(buffer)


def gradient_step(
    state: TrainState, raw: Transitions, weights: Tensor, discounts: Tensor, actors_turn: bool, targets_turn: bool,
    args: Args,
) -> tuple[Tensor, dict[str, Tensor]]:  # fmt: skip
    """One step of the critics and, in their turns, of the actor and the targets.  -> as `update_critics`

    For dropout or batch norm, the actor is in training mode only in its own step, and the critics at all other times.
    """
    agent, critics = state.agent, state.critics
    obs, next_obs = agent.normalize(raw.obs), agent.normalize(raw.next_obs)
    batch = Transitions(obs, raw.actions, next_obs, agent.scale_reward(raw.rewards), raw.terminated)
    td_errors, parts = update_critics(state, batch, weights, discounts, args)
    if actors_turn:
        agent.train()
        critics.eval()
        actor_steps = args.policy_frequency if args.actor_catch_up else 1
        for _ in range(actor_steps):
            parts |= update_actor(state, obs, weights, args)
        agent.eval()
        critics.train()
    if targets_turn:
        move_targets(state.targets, critics, args.tau)
    return td_errors, parts


def update(state: TrainState, args: Args, progress: float, take_step: Callable[..., Any]) -> None:
    """Draw a batch from the buffer, and learn from it. `take_step` is gradient_step, perhaps compiled."""
    slots, weights = state.buffer.sample(args.batch_size, progress)
    raw, discounts = state.buffer.read(slots, args, state.horizon.gamma, state.envs.device)
    state.gamma.fill_(state.horizon.centred_gamma())
    state.target_entropy.fill_(entropy_target(args, state.envs.spaces.action_dim, progress))
    state.updates += 1
    actors_turn = state.updates % args.policy_frequency == 0
    targets_turn = state.updates % args.target_network_frequency == 0
    weights = weights.to(state.envs.device)
    td_errors, parts = take_step(state, raw, weights, discounts, actors_turn, targets_turn, args)
    state.buffer.record_errors(slots, td_errors)
    state.losses |= parts
    if state.updates % 100 == 0:
        state.actor_soap.renew_bases()
        state.critic_soap.renew_bases()


def loss_curves(state: TrainState, args: Args) -> dict[str, Tensor]:
    require_not_diverged(state.envs.global_step, {"the critics' loss": state.losses["qf_loss"]})
    alpha = temperature(state, args)
    if args.raw_alpha:
        alpha = alpha / state.agent.scale_reward.scale
    return {"losses/alpha": alpha} | {f"losses/{name}": value for name, value in state.losses.items()}


# ======== 5. Training ========


@dataclass
class TrainState:
    """Everything that changes during a run. A field added here is checkpointed and resumed.

    A field is either plain data (numbers, text, tensors, arrays, and lists, tuples or dicts of them) or an object with
    `state_dict` and `load_state_dict`, such as a network or an optimiser, built in `create`.
    """

    envs: Envs  # Has the present `obs` [N, ...], `step(actions)`, and `global_step`, the transitions so far.
    buffer: ReplayBuffer
    agent: Agent
    critics: Critics
    targets: Critics
    log_alpha: Tensor
    actor_optimizer: torch.optim.Optimizer  # Its second group of parameters is log_alpha.
    critic_optimizer: torch.optim.Optimizer
    actor_soap: Soap
    critic_soap: Soap
    horizon: Horizon
    actions: Tensor  # The latest of each env.
    gamma: Tensor  # For centre_targets. These two are tensors, since a new float would make torch.compile start again.
    target_entropy: Tensor
    updates: int = 0
    losses: dict[str, Tensor] = field(default_factory=dict)  # The latest values, for the curves under losses/.

    @classmethod
    def create(cls, args: Args, envs: Envs) -> TrainState:
        sizes = (envs.spaces.obs_dim, *args.hidden_sizes)
        weights = 3 * sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))
        require_memory(5 * weights, "the networks", "lower --hidden-sizes")  # With gradients, moments and targets.
        require_memory(4 * args.batch_size * sum(sizes), "a batch", "lower --batch-size or --hidden-sizes")
        capacity = min(args.buffer_size, args.budget)
        if args.prioritized_replay:
            buffer: ReplayBuffer = PrioritizedBuffer(capacity, envs.spaces, args)
        else:
            buffer = ReplayBuffer(capacity, envs.spaces, args)
        agent = Agent(args, envs.spaces).to(envs.device).eval()
        critics = Critics(args, envs.spaces).to(envs.device)
        critics.list_tensors()
        targets = copy.deepcopy(critics).eval().requires_grad_(False)
        alpha = torch.tensor(args.alpha_init if args.autotune else args.alpha, device=envs.device)
        log_alpha = alpha.log().requires_grad_()
        betas = (0.9, 0.99 if args.soap else 0.999)  # Under SOAP, Adam must forget as fast as the bases change.
        actor_optimizer = torch.optim.Adam(agent.parameters(), lr=args.policy_lr, betas=betas, fused=True)
        actor_optimizer.add_param_group({"params": [log_alpha], "lr": args.q_lr})
        critic_optimizer = torch.optim.Adam(critics.parameters(), lr=args.q_lr, betas=betas, fused=True)
        return cls(
            envs, buffer, agent, critics, targets, log_alpha, actor_optimizer, critic_optimizer,
            actor_soap=Soap(actor_optimizer, enabled=args.soap),
            critic_soap=Soap(critic_optimizer, enabled=args.soap),
            horizon=Horizon(args, envs.time_limit),
            actions=alpha.new_zeros(args.num_envs, envs.spaces.action_dim),
            gamma=alpha.new_tensor(args.gamma),
            target_entropy=alpha.new_tensor(entropy_target(args, envs.spaces.action_dim, progress=0)),
        )  # fmt: skip


def train(args: Args) -> Path:
    """Train until the budget is spent, and return the run's folder."""
    if args.autotune and "alpha" in given_flags(args) and not args.resume:
        warn("--alpha is unused while alpha is learned: add --no-autotune to hold it")
    args = resolve_args(args)  # With --resume, these are the saved flags.
    if args.resume and is_finished(args.resume, args):
        return args.resume
    if (args.budget - args.learning_starts) * args.updates_per_step < args.policy_frequency:
        warn("the budget ends before the policy is updated: lower --learning-starts")
    with open_envs(args) as envs:
        state = TrainState.create(args, envs)
        take_step = compile_if_asked(gradient_step, args)
        plan = (
            f"{args.num_envs} envs, {args.updates_per_step:g} updates of {args.batch_size} per step, "
            f"a buffer of {len(state.buffer.rows)} ({state.buffer.rows.nbytes / 1e6:.0f} MB)"
        )
        with open_run(args, state, plan) as run:
            # Resuming may have restarted some envs, and a sum of n rewards must not reach across that.
            state.buffer.stop_sums([length == 0 for length in envs.lengths])
            while envs.global_step < args.budget:
                progress = envs.global_step / args.budget
                if args.anneal_lr:  # Alpha keeps its rate, so that it holds the entropy to the end.
                    state.actor_optimizer.param_groups[0]["lr"] = args.policy_lr * (1 - progress)
                    state.critic_optimizer.param_groups[0]["lr"] = args.q_lr * (1 - progress)
                collect(state, args)
                steps_since_warm_up = envs.global_step - args.learning_starts
                updates_due = int(steps_since_warm_up * args.updates_per_step + 1e-6)  # So that 2.9999999 is 3.
                while state.updates < updates_due:
                    update(state, args, progress, take_step)
                if run.crossed(args.clear_buffer_every):
                    state.buffer.keep_newest(args.batch_size)
                if state.losses and run.due(200):
                    run.log(loss_curves(state, args))
                run.tick()  # Saves and evaluates when they are due, and stops here after Ctrl-C.
    return run.folder


# ======== 6. The runtime: it knows no algorithm, and is the same text in the PPO and SAC scripts ========

FORMAT_VERSION = 4  # Of a run's folder.
REPLAY_STEP_CAP = 100_000  # A longer episode is not recorded for resuming, so that memory stays bounded.
CSV_HEADER = "global_step,return,length,seconds\n"
SCRIPT = Path(__file__).resolve()
SOURCE = SCRIPT.read_bytes()  # Read now, since the file may be edited while it runs.
EVAL_TAGS = {
    "eval_return": "eval/episodic_return",
    "eval_partial_return": "eval/partial_return",
    "success_rate": "eval/success_rate",
}
NUMBERS = (float, int, np.number, np.bool_)
WARNINGS_GIVEN: Counter[str] = Counter()


class UserError(ValueError):
    """Something for the user to put right. The command line prints it without a traceback."""


def say(text: str, stream: Any = None) -> None:
    """Print, even if the terminal is gone. Losing the reader of a pipe asks the run to stop, as SIGTERM does."""
    stream = stream or sys.stdout
    try:
        with tqdm.external_write_mode(stream):  # Keeps clear of the progress bar.
            print(text, file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error, BrokenPipeError):
            signal.raise_signal(signal.SIGTERM)


def warn(text: str, kind: str = "") -> None:
    WARNINGS_GIVEN[kind or text] += 1
    if WARNINGS_GIVEN[kind or text] <= 3:
        say(f"warning: {text}", sys.stderr)


def require_finite(step: int, values: dict[str, Any], advice: str = "check the env") -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise UserError(f"{name} went non-finite at step {step}: {advice}")


def require_not_diverged(step: int, tensors: dict[str, Tensor]) -> None:
    arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    require_finite(step, arrays, "training diverged; try a lower learning rate, or --max-grad-norm")


def require_memory(floats: int, what: str, advice: str, root: Path = Path("/")) -> None:
    """Memory is handed out as it is first touched, so without this check the kill would come hours later."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    if (root / "proc/self/cgroup").exists():  # A container or a Slurm job may limit any cgroup above this process.
        limits += map(int, re.findall(r"Max address space +(\d+)", (root / "proc/self/limits").read_text()))
        for name in re.findall(r"(?m)^\d+:(?:memory)?:/(.*)$", (root / "proc/self/cgroup").read_text()):
            for group in Path(name), *Path(name).parents:
                for file in group / "memory.max", "memory" / group / "memory.limit_in_bytes":
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    if 4 * floats > min(limits):
        raise UserError(f"{what} would take {4 * floats / 1e9:.1f} GB of memory, of {min(limits) / 1e9:.1f}: {advice}")


def extra(function: str, needed_by: str, *arguments: Any) -> Any:
    """Call a function of the onefile_rl package, which holds what only some runs need. It is handed this script."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if not importlib.util.find_spec("onefile_rl"):
        raise UserError(f"{needed_by} needs the onefile-rl package: run `pip install .` in a clone of it")
    return pkgutil.resolve_name(f"onefile_rl.{function}")(sys.modules[__name__], *arguments)


def compile_if_asked(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    return extra("compiling:compile_step", "--compile", function, args.cuda) if args.compile else function


# -------- Flags --------

Count = Annotated[int, 1, 10**12]  # The two numbers are the lowest and highest values allowed.
Whole = Annotated[int, 0, 10**12]
Size = Annotated[int, 1, 4096]
Seed = Annotated[int, 0, 2**32 - 1]
Fraction = Annotated[float, 0, 1]
NonNegative = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-30, 1e30]
Real = Annotated[float, -1e30, 1e30]
JsonObject = dict[str, Any]

# These leave what is learned as it is, so a resumed run may change them.
OPERATING_FLAGS = {
    "run_dir", "resume", "allow_other_code", "checkpoint_every", "log_info", "capture_video", "track",
    "wandb_project_name", "wandb_entity", "save_model", "eval_every", "eval_episodes", "eval_max_steps", "evaluate",
    "threads", "num_workers", "compile", "cuda", "torch_deterministic",
}  # fmt: skip


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given_flags(args: Args) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in vars(args)["given"]}


def settle_flags(args: Args) -> None:
    """Fill in the preset wherever no flag was given, and check every flag against its annotation."""
    if args.preset == "reference":
        vars(args).update(REFERENCE | given_flags(args))
    for name, hint in get_type_hints(Args, include_extras=True).items():
        try:
            setattr(args, name, checked(getattr(args, name), hint))
        except ValueError as error:
            raise UserError(f"{flag(name)} must be {error}") from error
    if args.resume and args.evaluate:
        raise UserError("give --resume or --evaluate, not both")
    if args.resume and args.run_dir and args.run_dir.resolve() != args.resume.resolve():
        raise UserError("--run-dir contradicts --resume, which continues in its own folder: leave it out")
    if (args.best or args.sampled) and not args.evaluate:
        raise UserError("--best and --sampled go with --evaluate DIR")


def checked(value: Any, hint: Any) -> Any:
    """The value in the plain form that config.json keeps. A ValueError says what it should have been."""
    origin, details = get_origin(hint), get_args(hint)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if type(None) in details:
        return None if value is None else checked(value, details[0])
    if origin is Literal and value not in details:
        raise ValueError(f"one of {', '.join(map(str, details))}, not {value!r}")
    if origin is Annotated and isinstance(details[1], int | float):
        kind, low, high = details[:3]
        if not isinstance(value, int | float) or not low <= value <= high or kind(value) != value:
            noun = "whole number" if kind is int else "number"
            raise ValueError(f"a {noun} from {low} to {high}, not {value!r}")
        return kind(value)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(checked(item, details[0] if ... in details else Any) for item in value)
    if hint is Path and isinstance(value, str | Path):
        return Path(value).expanduser()
    if hint == JsonObject and isinstance(value, dict):
        return as_json(value)
    is_plain = hint in (bool, int, str, Path, JsonObject) or origin is tuple
    if is_plain and not isinstance(value, origin or hint):
        raise ValueError(f"a {hint.__name__}, not {value!r}")
    return value


def as_json(value: Any, depth: int = 0) -> Any:
    if depth > 32 or not isinstance(
        value, dict | list | tuple | np.ndarray | np.generic | str | Path | int | float | None
    ):
        raise ValueError("what JSON can hold, at most 32 levels deep: register a task for other objects")
    if isinstance(value, dict):
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, depth + 1) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def parse_int(words: list[str]) -> Any:
    """Takes 1e6. It lets 1.5 through, for `checked` to refuse by name."""
    number = float(words[0])
    return int(number) if number.is_integer() else number


def parse_json(words: list[str]) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(words[0])
    raise ValueError("""expected a JSON object such as '{"xml_file": "./robot.xml"}'""")


def parse_args(argv: list[str]) -> Args:
    """Each group of flags goes to tyro as a TypedDict with optional keys, so only the typed flags come back."""
    spec: Any = tyro.constructors.PrimitiveConstructorSpec
    int_spec = spec(1, "INT", parse_int, is_instance=bool, str_from_instance=str)
    json_spec = spec(1, "JSON", parse_json, is_instance=bool, str_from_instance=str)
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: int_spec if info.type is int else None)

    hints, defaults = get_type_hints(Args, include_extras=True), asdict(Args())
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    title = "Other"
    for line in inspect.getsource(Args).splitlines():
        code, _, comment = line.partition("  # ")
        name = code.split(":")[0].removeprefix("    ")
        if line.startswith("    # "):
            title = comment
        elif name in defaults:
            hint = Annotated[str, json_spec] if hints[name] == JsonObject else hints[name]
            reference = f"; reference: {REFERENCE[name]}" if name in REFERENCE else ""
            usage = tyro.conf.arg(help=comment or None, help_behavior_hint=f"(default: {defaults[name]}{reference})")
            groups[title][name] = Annotated[hint, usage]
    tables = {title: TypedDict(title, flags, total=False) for title, flags in groups.items()}  # type: ignore[operator]
    layout = TypedDict("Flags", tables)  # type: ignore[misc]
    typed: Any = tyro.cli(tyro.conf.OmitArgPrefixes[layout], args=argv, description=Args.__doc__, registry=registry)
    return Args(**{name: value for group in typed.values() for name, value in group.items()})


def command_line(flags: dict[str, Any]) -> str:
    words = ["python", SCRIPT.name]
    for name, value in flags.items():
        words.append(flag(f"no_{name}" if value is False else name))
        if isinstance(value, tuple):
            words += map(str, value)
        elif not isinstance(value, bool):
            words.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return shlex.join(words)


def saved_flags(folder: Path) -> dict[str, Any]:
    return read_run_file(folder / "config.json")["args"]


def find_file(path: str, first_cwd: str) -> str | None:
    """A relative path means what it meant in the working folder where the run began, if that file is still there."""
    if first_cwd != os.getcwd() and os.path.isfile(os.path.join(first_cwd, path)):
        return os.path.join(first_cwd, path)
    return path if os.path.isfile(path) else None


def saved_args(folder: Path, args: Args, changeable: set[str]) -> Args:
    """The flags of the run in `folder`, with the changes that `args` asks for."""
    config = read_run_file(folder / "config.json")
    if unknown := config["args"].keys() - asdict(args).keys():
        raise UserError(f"{folder} has flags unknown here ({', '.join(map(flag, unknown))}): use the fork that made it")
    saved, given = asdict(Args(**config["args"])), given_flags(args)
    for name in "env_kwargs", "eval_env_kwargs":
        given[name] = saved[name] | given.get(name, {})
        for key, value in given[name].items():
            path = find_file(str(value), config["cwd"])
            if (
                path and Path(path).name == Path(str(saved[name].get(key))).name
            ):  # A file of the same name may have moved.
                given[name][key] = saved[name][key] = path
    for name, value in given.items():
        if value != saved[name] and name not in OPERATING_FLAGS | changeable:
            raise UserError(f"{flag(name)} {value} contradicts the saved run's {saved[name]}: leave it out")
    return Args(**saved | given)


def resolve_args(args: Args) -> Args:
    """The flags to train with: those given, and for the rest those of the run that is resumed or fine-tuned."""
    if args.evaluate:
        raise UserError("train() does not evaluate: use --evaluate on the command line, or load_policy()")
    if args.resume and args.run_dir and not (args.resume / "config.json").exists():
        args = Args(**{name: value for name, value in given_flags(args).items() if name != "resume"})
    if args.resume:
        return saved_args(args.resume, args, {"total_timesteps"})
    return extra("finetune:inherit_flags", "--init-from", args) if args.init_from else args


# -------- Environments --------


@contextlib.contextmanager
def explained(message: str) -> Iterator[None]:
    """Turn an error into a short message, unless it came from the user's own code, whose traceback is needed."""
    packages = [module.__path__[0] + os.sep for module in (gym, np, importlib)]
    libraries = (*packages, pkgutil.__file__, functools.__file__, "<frozen")
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # The first two are this function and its caller.
        frames = [frame for frame in frames if frame.name != "flat"]
        if error.__context__:
            frames += traceback.extract_tb(error.__context__.__traceback__)
        if isinstance(error, SyntaxError) or any(not frame.filename.startswith(libraries) for frame in frames):
            raise
        raise UserError(f"{message} ({type(error).__name__}: {error})") from error


def on_mujoco_warning(text: str) -> None:
    """Left alone, MuJoCo writes MUJOCO_LOG.TXT, and warns of deprecations in gymnasium's own models."""
    if "simulation is unstable" in text:
        Features.went_unstable = True
    elif "deprecated" not in text:
        print(f"MuJoCo: {text}", file=sys.stderr)


def open_task(env_id: str, kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    """gym.make, with a short message for a wrong id or argument."""
    import mujoco  # Late, because the import fixes the rendering backend.

    mujoco.set_mju_user_warning(on_mujoco_warning)
    if os.getcwd() not in sys.path:  # For the user's own modules.
        sys.path.append(os.getcwd())
    known = {name.lower(): name for name in gym.registry}
    close = [] if env_id in gym.registry or ":" in env_id else difflib.get_close_matches(env_id.lower(), known, n=1)
    advice = f"did you mean {known[close[0]]}?" if close else "check --env-id (module:Name-v0) and --env-kwargs"
    with explained(f"cannot make {env_id}: {advice}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is out of date")
        return gym.make(env_id, **{"disable_env_checker": True} | kwargs)


def wrapper_names(env: gym.Env[Any, Any]) -> list[str]:
    """From the innermost out, without those that gym.make adds."""
    names = [*wrapper_names(env.env), type(env).__name__] if isinstance(env, gym.Wrapper) else []
    return [name for name in names if name not in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")]


def try_task(env: gym.Env[Any, Any], args: Args) -> None:
    """Reset and step once, to name the usual mistakes in an env before anything is written."""
    read_spaces(env, args)
    env.action_space.seed(0)
    with explained(f"in {args.env_id}, reset(self, *, seed=None, options=None) must return (observation, info)"):
        first_obs, info = env.reset(seed=0)
        dict(info)
    with explained(f"in {args.env_id}, step(action) must return (observation, reward, terminated, truncated, info)"):
        next_obs, reward, _, _, _ = env.step(env.action_space.sample())
        np.asarray(reward, float).item()
    declared = gym.spaces.flatdim(env.observation_space)
    for obs in first_obs, next_obs:
        with explained(f"an observation of {args.env_id} does not fit its observation_space"):
            size = flat(env.observation_space, obs).size
        if size != declared:
            raise UserError(f"{args.env_id} observes {size} numbers but declares {declared}: mend observation_space")


def why_only_one_copy(env: gym.Env[Any, Any], args: Args) -> str | None:
    """What keeps a second copy from running beside `env`, if anything does."""
    action = env.action_space.sample()

    def first_step(disturbed: bool) -> bytes:
        with seeded(0):
            env.reset(seed=0)
        if disturbed:
            other.reset(seed=1)
            other.step(copy.copy(action))
        with seeded(0):
            obs, reward, *_ = env.step(copy.copy(action))
        return np.append(flat(env.observation_space, obs), np.asarray(reward)).tobytes()

    try:
        other = make_env(args)
    except Exception as error:
        return f"a second copy of {args.env_id} cannot be opened ({error})"
    with other:
        alone = first_step(disturbed=False)
        for _ in range(5):  # Several times, since an env that no seed controls could differ by chance.
            if first_step(disturbed=True) == alone:
                return None  # The copies are independent.
            if first_step(disturbed=False) != alone:
                return None  # It does not repeat itself even alone, so there is no telling.
    return f"the copies of {args.env_id} share state, so one disturbs the others (keep it in `self`, not in a global)"


class Env:
    """One copy of the task. Each episode has a seed of its own, so its number and actions can play it again."""

    def __init__(self, args: Args, stream: int, **kwargs: Any) -> None:
        task = make_env(args, **kwargs)
        self.env, self.spaces = Features(task, args.obs_history), read_spaces(task, args)
        self.time_limit = task.spec.max_episode_steps if task.spec else None
        self.key, self.log_info, self.wrappers = (args.seed, stream), args.log_info, wrapper_names(task)

    def reset(self, episode: int) -> None:
        seed = int(np.random.SeedSequence([*self.key, episode]).generate_state(1)[0])
        self.obs, self.info = self.env.reset(seed=seed)
        self.episode, self.length, self.total_reward, self.ended = episode, 0, 0.0, False
        self.info_sums: dict[str, float] = defaultdict(float)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        self.obs, reward, terminated, truncated, self.info = self.env.step(action)
        self.ended = terminated or truncated
        self.length += 1
        self.total_reward += reward
        for key, value in self.info.items():
            if (key in self.log_info or str(key).startswith("reward")) and isinstance(value, NUMBERS):
                self.info_sums[key] += float(value)
        return self.obs, reward, terminated, truncated

    def result(self) -> dict[str, Any]:
        success = self.info.get("is_success", self.info.get("success"))
        ending = {"success": success, "unstable": "went_unstable" in self.info, "cut": not self.ended}
        return {"return": self.total_reward, "length": self.length, "info": self.info_sums} | ending

    def step_and_reset(self, action: np.ndarray) -> tuple[Any, ...]:
        """-> the four results of `step`, the observation to act on next, and the episode's result if it ended"""
        transition, result = self.step(action), None
        if self.ended:
            result = self.result()
            self.reset(self.episode + 1)
        return *transition, self.obs, result

    def replay(self, record: tuple[int, list[np.ndarray]] | None) -> np.ndarray:
        """Given an episode's number and actions, play it from its start. -> the observation; NaN if it ends early"""
        if record:
            self.reset(record[0])
            for action in record[1]:
                if not self.ended:
                    self.step(action)
        return self.obs * math.nan if self.ended else self.obs  # NaN equals no saved observation.


class EnvGroup:
    """The training envs that one process steps."""

    def __init__(self, args: Args, indices: range) -> None:
        self.envs = [Env(args, stream=1 + index) for index in indices]  # Stream 0 is for evaluation.

    def call(self, method: str, arguments: Any) -> list[Any]:
        return [getattr(env, method)(argument) for env, argument in zip(self.envs, arguments, strict=True)]

    def close(self) -> None:
        for env in self.envs:
            env.env.close()


class Envs:
    """The training envs, stepped together. One whose episode ends is reset within the same step."""

    def __init__(self, args: Args) -> None:
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        if args.num_workers > 1:
            self.group = extra("workers:start", "--num-workers", args)
        else:
            self.group = EnvGroup(args, range(args.num_envs))
        first = self.group.envs[0]
        self.spaces, self.time_limit, self.wrappers = first.spaces, first.time_limit, first.wrappers
        self.global_step = 0
        self.episodes = [-1] * args.num_envs  # The number of each env's present episode,
        self.lengths = [0] * args.num_envs  # and its length so far.
        self.actions: list[np.ndarray] = []  # Those of all envs, as far back as the oldest episode goes.
        self.finished: list[dict[str, Any]] = []  # The episodes that are not yet logged.
        self.failed = False
        self.restart([True] * args.num_envs)

    def observe(self, rows: Any) -> None:
        require_finite(self.global_step, {"an observation": (obs := np.array(rows))})
        self.obs = torch.from_numpy(obs).to(self.device)

    def restart(self, which: list[bool]) -> None:
        """Begin the next episode in these envs. What is left of the present one is not logged."""
        records: list[Any] = [None] * len(which)
        for index in np.flatnonzero(which):
            self.episodes[index] += 1
            self.lengths[index] = 0
            records[index] = (self.episodes[index], [])
        self.observe(self.group.call("replay", records))

    def step(self, actions: Tensor) -> tuple[Tensor, ...]:
        """Returns next_obs, rewards, terminated, truncated, all from before any reset. Act on `self.obs` next."""
        self.global_step += len(self.lengths)
        require_not_diverged(self.global_step, {"the policy's action": actions})
        self.actions.append(actions.numpy(force=True).copy())
        self.failed = True  # Until the step has gone well.
        by_env = self.group.call("step_and_reset", self.actions[-1])
        *columns, obs, results = zip(*by_env, strict=True)
        next_obs, rewards, terminated, truncated = map(np.array, columns)
        rewards = rewards.astype(np.float32)
        require_finite(self.global_step, {"an observation": next_obs, "a reward": rewards})
        self.observe(obs)
        self.failed = False
        for index, result in enumerate(results):
            self.lengths[index] += 1
            if result:
                self.finished.append(result | {"step": self.global_step, "env": index})
                self.episodes[index] += 1
                self.lengths[index] = 0
        needed = min(max(self.lengths), REPLAY_STEP_CAP)
        self.actions = self.actions[len(self.actions) - needed :]
        return tuple(torch.from_numpy(array).to(self.device) for array in (next_obs, rewards, terminated, truncated))

    def snapshot(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("episodes", "lengths", "actions")}
        return lists | {"global_step": self.global_step, "obs": self.obs}

    def state_dict(self) -> dict[str, Any]:
        return self.snapshot() | {"actions": np.array(self.actions)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A MuJoCo env cannot be pickled, and qpos and qvel are not its whole state. So play each episode again."""
        self.global_step, self.episodes, self.lengths = state["global_step"], state["episodes"], state["lengths"]
        self.actions = list(state["actions"].copy())
        records = []
        for index, (episode, length) in enumerate(zip(self.episodes, self.lengths, strict=True)):
            records.append((episode, [rows[index] for rows in self.actions[len(self.actions) - length :]]))
        obs = torch.from_numpy(np.array(self.group.call("replay", records))).to(state["obs"].dtype)
        differs = (obs != state["obs"]).any(dim=1) | (torch.tensor(self.lengths) > REPLAY_STEP_CAP)
        if differs.any():
            warn("the env did not replay exactly, so it resumes with fresh episodes")
        self.restart(differs.tolist())


def random_state() -> tuple[Any, ...]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    if state[3]:
        torch.cuda.set_rng_state_all(state[3][: torch.cuda.device_count()])


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and afterwards put them back as they were."""
    before = random_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    try:
        yield
    finally:
        set_random_state(before)


@contextlib.contextmanager
def open_envs(args: Args) -> Iterator[Envs]:
    """Try the task, set the process up, and build the envs. Nothing is written, so a refusal leaves no folder."""
    WARNINGS_GIVEN.clear()
    if args.track:
        extra("tracking:require_wandb", "--track")
    if args.capture_video:
        extra("video:require_camera", "--capture-video", args)
    with seeded(args.seed), make_env(args) as env:
        try_task(env, args)
        if (args.num_envs > 1 or args.eval_episodes > 0) and (reason := why_only_one_copy(env, args)):
            raise UserError(f"{reason}. To train on one copy, give --num-envs 1 --eval-episodes 0")
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    # For speed: once glibc has freed a large block, it reuses memory where it would hand it back to the system.
    torch.empty(30_000_000, dtype=torch.uint8)
    with contextlib.ExitStack() as cleanup, seeded(args.seed):
        torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which a CPU handles very slowly.
        cleanup.callback(torch.set_flush_denormal, False)
        envs = Envs(args)
        cleanup.callback(envs.group.close)
        if args.eval_env_kwargs and args.eval_episodes > 0:
            with evaluation_envs(args, envs.spaces, copies=1):
                pass
        yield envs


# -------- Saving and loading --------


def pack(value: Any) -> Any:
    """Plain data in a form that torch loads without running code: NumPy's values become tensors, without a copy."""
    if isinstance(value, Tensor):
        return value.cpu()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    if type(value) in (dict, OrderedDict) and all(type(key) in (str, int) for key in value):
        return type(value)((key, pack(item)) for key, item in value.items())
    if type(value) is np.ndarray:
        return {"__array__": torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, np.generic):
        return {"__scalar__": torch.from_numpy(np.array([value]))}
    raise TypeError(f"it holds a {type(value).__name__} that is not plain data")


def unpack(saved: Any) -> Any:
    match saved:
        case {"__array__": tensor}:
            return tensor.numpy()
        case {"__scalar__": tensor}:
            return tensor.numpy()[0]
        case dict():
            return type(saved)((key, unpack(item)) for key, item in saved.items())
        case list() | tuple():
            return type(saved)(map(unpack, saved))
    return saved


def pack_fields(state: Any) -> dict[str, Any]:
    packed = {}
    for name, value in vars(state).items():
        try:
            packed[name] = pack(value.state_dict() if hasattr(value, "state_dict") else value)
        except TypeError as error:
            raise UserError(f"TrainState.{name} cannot be saved, as {error}: see TrainState for what can") from error
    return packed


def restore_fields(state: Any, packed: dict[str, Any]) -> None:
    """Networks, optimisers and learned tensors are restored in place, since other fields refer to them."""
    for name, saved in unpack(packed).items():
        live: Any = getattr(state, name, None)
        if hasattr(live, "load_state_dict"):
            live.load_state_dict(saved)
        elif isinstance(live, Tensor) and isinstance(saved, Tensor) and live.requires_grad:
            live.detach().copy_(saved.detach())
        else:
            setattr(state, name, saved.to(live.device) if isinstance(live, Tensor) and saved is not None else saved)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Any]:
    """Write beside the file and then swap, so that a kill or a full disk leaves the old one good."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as an obscure RuntimeError.
        partial.unlink(missing_ok=True)
        cause = getattr(error, "strerror", "the disk seems full")
        raise UserError(f"cannot write {path} ({cause}): free some space, then --resume") from error


def write_run_file(path: Path, content: dict[str, Any]) -> None:
    content = content | {"format_version": FORMAT_VERSION, "algorithm": ALGORITHM}
    with replacing(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=2, default=str).encode() + b"\n")
        else:
            torch.save(content, file)


def read_run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        too_early = path.name == "best_policy.pt" and path.with_name("config.json").exists()
        advice = "the run has had no evaluation" if too_early else "give the folder of one run, such as runs/<name>"
        raise UserError(f"{path} does not exist: {advice}")
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load would not notice.
                    raise ValueError("wrong checksum")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        format_version = int(content["format_version"])
        if path.name == "config.json" and format_version <= FORMAT_VERSION:
            content["args"] = dict(content["args"])
    except Exception as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}): restore it from a copy, or start anew") from error
    if format_version > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format {format_version}: upgrade onefile-rl to open it")
    if (algorithm := str(content.get("algorithm"))) != ALGORITHM:
        raise UserError(f"{path.parent} is a {algorithm.upper()} run: use {algorithm}_continuous_action.py")
    if format_version < FORMAT_VERSION:
        return extra("migrations:upgrade", f"a run of format {format_version}", path, content)
    return content


def rebuild_policy(record: dict[str, Any], args: Args, folder: str | Path) -> Agent:
    with torch.random.fork_rng(devices=[]):
        agent = Agent(args, Spaces(*record["spaces"])).requires_grad_(False).eval()
    with contextlib.suppress(RuntimeError):
        agent.load_state_dict(unpack(record["agent"]))
        obs, actions = record["probe"]
        if (agent(obs) - actions).abs().max() <= 1e-3 * actions.abs().max() + 1e-6:
            return agent
    raise UserError(f"the policy in {folder} does not fit this script's network: use the fork that made it")


def load_policy(run_dir: str | Path, best: bool = False) -> Agent:
    """A module from raw, flattened observations [B, obs_dim] to deterministic actions in the task's units."""
    args = Args(**{name: value for name, value in saved_flags(Path(run_dir)).items() if name in Args.__annotations__})
    return rebuild_policy(read_run_file(Path(run_dir, "best_policy.pt" if best else "policy.pt")), args, run_dir)


def made_by_other_code(folder: Path, config: dict[str, Any]) -> bool:
    """Judged by the folder's latest copy of its script, which is parsed and never run. Comments are not code."""
    if not config["copies"] or not (folder / config["copies"][-1]).is_file():
        return config["script"] != SCRIPT.name
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.dump(ast.parse((folder / config["copies"][-1]).read_bytes())) != ast.dump(ast.parse(SOURCE))
    return True


# -------- Evaluation --------


@contextlib.contextmanager
def evaluation_envs(args: Args, spaces: Spaces, copies: int) -> Iterator[list[Env]]:
    """Envs and random streams of their own: every evaluation has the same starts, and training is unchanged."""
    with seeded(args.seed ^ 0x5EED5EED), contextlib.ExitStack() as cleanup:
        envs = [Env(args, stream=0, **args.eval_env_kwargs) for _ in range(copies)]
        for env in envs:
            cleanup.callback(env.env.close)
        theirs, ours = (envs[0].spaces.obs_dim, envs[0].spaces.action_shape), (spaces.obs_dim, spaces.action_shape)
        if theirs != ours:
            raise UserError(f"the spaces of {args.env_id}, {theirs}, do not fit the policy's {ours}: check its flags")
        yield envs


@torch.no_grad()
def evaluate(
    policy: Agent, record: dict[str, Any], args: Args, copies: int, each_step: Callable[[], Any]
) -> JsonObject:
    step, results = record["global_step"], []
    with evaluation_envs(args, Spaces(*record["spaces"]), min(args.eval_episodes, copies)) as envs:
        max_steps = envs[0].time_limit or args.eval_max_steps or max(10_000, 2 * record["longest_episode"])
        for first in range(0, args.eval_episodes, len(envs)):
            group = envs[: args.eval_episodes - first]
            for episode, env in enumerate(group, start=first):
                env.reset(episode)
            while playing := [env for env in group if not env.ended and env.length < max_steps]:
                each_step()
                actions = policy(torch.from_numpy(np.array([env.obs for env in playing])), args.sampled)
                require_not_diverged(step, {"the policy's action": actions})
                obs, rewards, _, _ = zip(*map(Env.step, playing, actions.numpy()), strict=True)
                require_finite(step, {"an evaluation observation": obs, "an evaluation reward": rewards})
            results += [env.result() for env in group]
    name, returns = "eval_return", [result["return"] for result in results]
    if cut := sum(result["cut"] for result in results):
        warn(f"evaluation cut {cut} episodes at {max_steps} steps: raise --eval-max-steps, or set a time limit")
        name = "eval_partial_return"
    if unstable := sum(result["unstable"] for result in results):
        warn(f"the simulation went unstable in {unstable} evaluation episodes, which ended there")
    scores = {name: float(np.mean(returns)), f"{name}_std": float(np.std(returns))}
    if any(result["success"] is not None for result in results):
        scores["success_rate"] = float(np.mean([bool(result["success"]) for result in results]))
    return scores


def describe(scores: dict[str, Any], args: Args) -> str:
    name = "eval_return" if "eval_return" in scores else "eval_partial_return"
    text = f"{name} {scores[name]:.2f} +/- {scores[name + '_std']:.2f} over {args.eval_episodes} episodes"
    return f"{text}, success rate {scores['success_rate']:.0%}" if "success_rate" in scores else text


def evaluate_saved(folder: Path, typed: Args) -> None:
    args = saved_args(folder, typed, {"best", "sampled", "seed", "env_id", "env_kwargs", "eval_env_kwargs", "wrappers"})
    args.eval_env_kwargs |= typed.env_kwargs | typed.eval_env_kwargs  # What is typed now beats what was saved.
    args.eval_episodes = args.eval_episodes or Args.eval_episodes
    if typed.capture_video:
        extra("video:require_camera", "--capture-video", args)
    torch.set_num_threads(args.threads)
    record = read_run_file(folder / ("best_policy.pt" if args.best else "policy.pt"))
    policy = rebuild_policy(record, args, folder)
    if made_by_other_code(folder, config := read_run_file(folder / "config.json")):
        warn(f"other code made this run, so the task may differ here: evaluate it with its own {config['script']}")
    with make_env(args) as env:
        try_task(env, args)
        copies = 1 if why_only_one_copy(env, args) else 32
    which, how = "best" if args.best else "latest", "sampled" if args.sampled else "deterministic"
    print(f"{args.env_id}, {which} policy (step {record['global_step']}), {how}")
    print(describe(evaluate(policy, record, args, copies, each_step=lambda: None), args))
    if typed.capture_video:
        extra("video:film_into_run", "--capture-video", policy, args, folder, record["global_step"])


# -------- The run: its folder, curves and signals --------


def new_folder(args: Args) -> Path:
    name = "__".join(re.sub(r"[^A-Za-z0-9_.-]", "-", part)[:80] for part in (args.env_id, args.exp_name))
    second = int(time.time())
    Path("runs").mkdir(exist_ok=True)
    while True:
        folder = Path("runs", f"{name}__{args.seed}__{second}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
        second += 1


def claim_folder(args: Args, cleanup: contextlib.ExitStack) -> Path:
    """The run's folder, locked against other writers."""
    try:
        folder = args.resume or args.run_dir or new_folder(args)
        folder.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    except filelock.Timeout as error:
        raise UserError(
            f"another process is writing this run: stop it, or if none is, delete {error.lock_file}"
        ) from None
    except OSError as error:
        place = args.resume or args.run_dir or "runs"
        raise UserError(f"cannot write and lock {place} ({error.strerror}): choose another --run-dir") from error
    if not args.resume:
        if (folder / "config.json").exists() or (folder / "summary.json").exists():
            raise UserError(f"{folder} already holds a run: continue it with --resume, or choose another --run-dir")
        # A start that was cut short may have left part of these; anything else under their names is the user's.
        for path, ours in (folder / SCRIPT.name, SOURCE), (folder / "episodes.csv", CSV_HEADER.encode()):
            if path.exists() and not ours.startswith(path.read_bytes()):
                raise UserError(f"the run would overwrite {path}: choose another --run-dir")
        for path in folder / "policy.pt", folder / "best_policy.pt", folder / "checkpoint.pt":
            if path.exists() and not (folder / "episodes.csv").exists():
                raise UserError(f"the run would overwrite {path}: choose another --run-dir")
    return folder


def is_finished(folder: Path, args: Args) -> bool:
    if not (folder / "summary.json").exists() or read_run_file(folder / "summary.json")["global_step"] != args.budget:
        return False
    print(f"{folder} is already finished, at {args.budget} steps. A larger --total-timesteps extends it.")
    return True


@dataclass
class Progress:
    """The run's own part of a checkpoint."""

    seconds: float = 0.0
    last_returns: list[float] = field(default_factory=list)  # Of 100 episodes, as are the successes.
    last_successes: list[bool] = field(default_factory=list)
    longest_episode: int = 0
    unstable_episodes: int = 0
    evaluation_due: bool = False
    evaluation: JsonObject = field(default_factory=lambda: {"global_step": -1, "best_return": -math.inf})  # The last.
    wandb_id: str = field(default_factory=lambda: os.urandom(8).hex())


def cut_episodes(path: Path, step: int) -> None:
    """Keep the rows up to `step`. A spreadsheet may have saved them, with other separators and decimal commas."""
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\t", ";") if path.exists() else ""
    rows = csv.DictReader(text.lower().splitlines(), delimiter=";" if ";" in text else ",", skipinitialspace=True)
    lines = [CSV_HEADER]
    with explained(f"cannot read {path}: give it back its numbers, under {CSV_HEADER.strip()}"):
        for row in rows:
            cells = [(row[name] or "").replace(",", ".") for name in CSV_HEADER.strip().split(",")]
            if cells[-1] and float(cells[0]) <= step:  # A kill may have left half a row.
                lines.append(",".join(cells) + "\n")
    with replacing(path) as file:
        file.write("".join(lines).encode())


class Logger:
    """episodes.csv and the curves. Whatever they hold from after `step` is dropped, being about to happen again."""

    def __init__(self, folder: Path, args: Args, progress: Progress, step: int, cleanup: contextlib.ExitStack) -> None:
        self.args, self.progress = args, progress
        path = folder / "episodes.csv"
        cut_episodes(path, step)
        self.csv = cleanup.enter_context(path.open("a", newline="\n"))
        while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.1)  # TensorBoard reads its files in the order of their names, which count whole seconds.
        self.writer = cleanup.enter_context(SummaryWriter(folder.resolve(), purge_step=step + 1, flush_secs=10))
        self.tracker: Any = None

    def log(self, values: dict[str, Any], step: int) -> None:
        numbers = {tag: value.item() if isinstance(value, Tensor) else float(value) for tag, value in values.items()}
        for tag, number in numbers.items():
            self.writer.add_scalar(tag, number, step)
        if self.tracker:
            self.tracker.log(numbers, step)

    def log_episode(self, episode: dict[str, Any]) -> None:
        args, progress, step = self.args, self.progress, episode["step"]
        self.csv.write(f"{step},{episode['return']},{episode['length']},{progress.seconds:.3f}\n")
        if not progress.last_returns and (missing := set(args.log_info) - episode["info"].keys()):
            warn(f"--log-info: the first episode's info had no number called {', '.join(sorted(missing))}")
        progress.last_returns = [*progress.last_returns[-99:], episode["return"]]
        progress.longest_episode = max(progress.longest_episode, episode["length"])
        if episode["unstable"]:
            progress.unstable_episodes += 1
            warn(f"the simulation went unstable at step {step}: check the model's gears and timestep", kind="unstable")
        values = {"charts/episodic_return": episode["return"], "charts/episodic_length": episode["length"]}
        values |= {f"info/{key}": total for key, total in episode["info"].items()}
        if episode["success"] is not None or progress.last_successes:
            progress.last_successes = [*progress.last_successes[-99:], bool(episode["success"])]
            values["charts/success_rate"] = sum(progress.last_successes) / len(progress.last_successes)
        # In a long run, episodes of a few steps would swell the file. So only every stride-th step counts,
        # and an episode is logged if it had such a step.
        stride = min(10, math.ceil(args.budget / 100_000))
        if (step // args.num_envs) % stride < episode["length"]:
            self.log(values, step - args.num_envs + 1 + episode["env"])  # TensorBoard keeps one point for each step.


class Run:
    """What happens between updates: logging, saving, evaluating and stopping."""

    def __init__(self, args: Args, state: TrainState, folder: Path, logger: Logger) -> None:
        self.args, self.state, self.envs, self.folder = args, state, state.envs, folder
        self.logger, self.progress = logger, logger.progress
        self.last_tick = self.envs.global_step
        self.last_saved = self.last_tick if args.resume else -1
        self.last_line = time.monotonic()
        self.began = time.monotonic() - self.progress.seconds
        self.stop_signal = 0
        self.bar: Any = None
        self.filmer: Any = None

    def catch_signals(self, cleanup: contextlib.ExitStack) -> None:
        """Of the rarer ones, any that is ignored (SIGHUP under nohup) or handled by the user's code is left alone."""
        for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK":
            number = getattr(signal, name, None)
            if number and (name in ("SIGINT", "SIGTERM") or signal.getsignal(number) == signal.SIG_DFL):
                previous = signal.signal(number, self.on_signal)
                cleanup.callback(signal.signal, number, previous)

    def on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and self.stop_signal == number:
            os._exit(128 + number)
        if number == signal.SIGINT and os.isatty(2):
            os.write(2, b"\nSaving after this update. Another Ctrl-C quits at once, without saving.\n")
        self.stop_signal = number

    def stop_if_asked(self) -> None:
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)

    def log(self, values: dict[str, Any]) -> None:
        """Add a point to each curve. The keys are TensorBoard's tags."""
        self.logger.log(values, self.envs.global_step)

    def crossed(self, interval: int) -> bool:
        """Whether a multiple of `interval` transitions has been passed since the last tick. Never, for 0."""
        return interval > 0 and self.envs.global_step // interval > self.last_tick // interval

    def due(self, interval: int) -> bool:
        return self.crossed(interval) or self.envs.global_step >= self.args.budget

    def tick(self) -> None:
        """Call this only where the state is whole: it is all that a resumed run will have."""
        self.progress.seconds = time.monotonic() - self.began
        for episode in self.envs.finished:
            self.logger.log_episode(episode)
        self.envs.finished.clear()
        self.logger.csv.flush()
        self.progress.evaluation_due = self.due(self.args.eval_every)
        self.remember()
        if self.due(1000):
            self.show_progress()
        if self.due(self.args.checkpoint_every):
            self.save()
        self.evaluate_if_due()
        self.last_tick = self.envs.global_step
        if self.last_tick < self.args.budget:
            self.stop_if_asked()

    def remember(self) -> None:
        """Note what collecting changes, so that the run can come back here and save if an env fails."""
        statistics = self.state.agent.normalize.state_dict()
        statistics = {name: value.clone() if isinstance(value, Tensor) else value for name, value in statistics.items()}
        self.memory = self.envs.snapshot(), statistics, torch.get_rng_state()

    def save_if_whole(self) -> None:
        snapshot, statistics, rng = self.memory
        if self.envs.failed:  # In the middle of collecting, so go back to the last tick.
            vars(self.envs).update(snapshot)
            self.state.agent.normalize.load_state_dict(statistics)
            torch.set_rng_state(rng)
        if self.envs.global_step == snapshot["global_step"]:
            self.save()
            self.bar.close()
            command = shlex.join([sys.executable, __file__, "--resume", str(self.folder)])
            say(f"Saved at step {self.envs.global_step}. Resume with:\n{command}")

    def show_progress(self) -> None:
        step, budget, returns = self.envs.global_step, self.args.budget, self.progress.last_returns
        rate = step / max(self.progress.seconds, 1e-3)
        self.log({"charts/SPS": rate})
        recent = f"return {np.mean(returns):.1f}" if returns else "no episode yet"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(step - self.bar.n)
        if self.bar.disable and (time.monotonic() - self.last_line > 10 or step >= budget):  # There is no terminal.
            self.last_line = time.monotonic()
            left = tqdm.format_interval((budget - step) / rate)
            say(f"step {step}/{budget}, {recent}, {rate:.0f} steps/s, {left} left")

    def freeze_policy(self) -> tuple[Agent, dict[str, Any]]:
        """A copy on the CPU, and its record. The probe lets `rebuild_policy` notice a script with another network."""
        policy = copy.deepcopy(self.state.agent).cpu().requires_grad_(False).eval()
        wobble = torch.arange(4.0 * self.envs.spaces.obs_dim).sin().view(4, -1)
        obs = policy.normalize.mean + policy.normalize.var.abs().sqrt() * wobble
        record = {"global_step": self.envs.global_step, "longest_episode": self.progress.longest_episode}
        network = {"spaces": tuple(self.envs.spaces), "agent": policy.state_dict(), "probe": (obs, policy(obs))}
        return policy, pack(record | network)

    def save(self) -> None:
        if self.envs.global_step == self.last_saved:
            return
        for name, value in vars(self.state).items():
            if isinstance(value, nn.Module):
                require_not_diverged(self.envs.global_step, dict(value.named_parameters(prefix=name)))
        self.logger.writer.flush()
        _, record = self.freeze_policy()
        write_run_file(self.folder / "policy.pt", record)
        content = {"state": pack_fields(self.state), "progress": pack_fields(self.progress), "policy": record}
        write_run_file(self.folder / "checkpoint.pt", content | {"rng": pack(random_state())})
        self.last_saved = self.envs.global_step

    def evaluate_if_due(self) -> None:
        step, best = self.envs.global_step, self.progress.evaluation["best_return"]
        if not self.progress.evaluation_due or self.args.eval_episodes == 0:
            return
        policy, record = self.freeze_policy()
        scores = evaluate(policy, record, self.args, copies=32, each_step=self.stop_if_asked)
        self.log({tag: scores[name] for name, tag in EVAL_TAGS.items() if name in scores})
        self.logger.writer.flush()
        score = scores["eval_return" if "eval_return" in scores else "eval_partial_return"]
        if score > best:
            write_run_file(self.folder / "best_policy.pt", record)
        self.progress.evaluation = {"global_step": step, "best_return": max(score, best), "scores": scores}
        write_run_file(self.folder / "evaluation.json", self.progress.evaluation)
        if self.filmer and step < self.args.budget:
            self.filmer.film_in_background(record)

    def finish(self) -> None:
        step, progress = self.envs.global_step, self.progress
        summary: dict[str, Any] = {"global_step": step, "seconds": progress.seconds, "eval_return": None}
        summary["train_return"] = np.mean(progress.last_returns) if progress.last_returns else None
        if progress.unstable_episodes:
            summary["unstable_episodes"] = progress.unstable_episodes
            warn(f"the simulation went unstable in {progress.unstable_episodes} training episodes")
        scores = self.progress.evaluation["scores"] if self.progress.evaluation["global_step"] == step else {}
        write_run_file(self.folder / "summary.json", summary | scores)
        self.bar.close()
        if scores:
            say(describe(scores, self.args))
        if self.filmer and not self.stop_signal:
            self.filmer.film_now(self.freeze_policy()[0], step)


def restore(folder: Path, args: Args, state: TrainState, progress: Progress) -> dict[str, Any]:
    """Load the checkpoint into `state` and `progress`, and return the run's config, brought up to date."""
    config, saved = read_run_file(folder / "config.json"), read_run_file(folder / "checkpoint.pt")
    step = saved["policy"]["global_step"]
    if args.budget < step:
        kept = "".join(f"; an earlier result is kept in {path}" for path in sorted(folder.glob("finished-at-*")))
        raise UserError(f"--total-timesteps {args.total_timesteps} contradicts the run, which is at step {step}{kept}")
    rebuild_policy(saved["policy"], args, folder)  # Refuses a script with another network than the run's.
    if unpack(saved["policy"]["spaces"]) != state.envs.spaces:
        raise UserError(f"the spaces of {args.env_id} have changed since this run: put them back to resume")
    other_code = made_by_other_code(folder, config)
    same_file = config["script_path"] == str(SCRIPT) and config["wrappers"] == state.envs.wrappers
    if other_code and not same_file and not args.allow_other_code:
        raise UserError(f"other code made {folder}: resume it with its own {config['script']}, or --allow-other-code")
    try:
        restore_fields(state, saved["state"])
    except RuntimeError as error:
        if "loading state_dict" not in str(error):
            raise
        raise UserError(f"the networks in {folder} do not fit this script: use the fork that made it") from error
    restore_fields(progress, saved["progress"])
    if (folder / "evaluation.json").exists():  # It may be later than the checkpoint.
        progress.evaluation = read_run_file(folder / "evaluation.json")
    set_random_state(unpack(saved["rng"]))

    if (folder / "summary.json").exists():  # The extension may be a mistake, so keep the finished run whole.
        others = shutil.ignore_patterns("finished-at-*", "events.*", "videos", "wandb", "report", ".*")
        say(f"the result so far is kept in {folder / f'finished-at-{step}'}")
        shutil.copytree(folder, folder / f"finished-at-{step}", ignore=others, dirs_exist_ok=True)
        (folder / "summary.json").unlink()
    if other_code or not config["copies"]:
        config["copies"].append(f"{SCRIPT.stem}.from-step-{step}.py")
        (folder / config["copies"][-1]).write_bytes(SOURCE)
        say(f"the script has changed, and its new copy is {folder / config['copies'][-1]}")
    if args.total_timesteps != config["args"]["total_timesteps"] and config["command"]:
        config["command"] += f" --total-timesteps {args.total_timesteps}"
    return config


@contextlib.contextmanager
def open_run(args: Args, state: TrainState, plan: str) -> Iterator[Run]:
    """Open the folder and, with --resume, restore `state` from it. However the run ends, save what can be saved."""
    pack_fields(state)  # Refuses a field that cannot be saved, before there is a folder.
    if args.init_from and not args.resume:
        extra("finetune:load_networks", "--init-from", args, state)
    with contextlib.ExitStack() as cleanup:
        folder, progress = claim_folder(args, cleanup), Progress()
        flags = asdict(args) | {"run_dir": None, "resume": None, "allow_other_code": False}
        if args.resume:
            config = restore(folder, args, state, progress)
        else:
            given = {name: flags[name] for name in given_flags(args) if name not in ("run_dir", "resume")}
            config = {"command": command_line(given), "cwd": os.getcwd(), "copies": [SCRIPT.name]}
            (folder / SCRIPT.name).write_bytes(SOURCE)
        step = state.envs.global_step
        run = Run(args, state, folder, Logger(folder, args, progress, step, cleanup))
        if threading.current_thread() is threading.main_thread():
            run.catch_signals(cleanup)
        if not args.resume:
            run.logger.writer.add_text("hyperparameters", "\n".join(f"    {name}: {flags[name]}" for name in flags))
            run.save()
        config |= {"script": SCRIPT.name, "script_path": SCRIPT, "wrappers": state.envs.wrappers}
        versions = {name: version(name) for name in ("torch", "gymnasium", "mujoco", "numpy")}
        write_run_file(folder / "config.json", config | {"args": flags, "versions": versions})  # Now it is a run.
        if args.track:
            run.logger.tracker = cleanup.enter_context(extra("tracking:Tracker", "--track", run))
        if args.capture_video:
            run.filmer = cleanup.enter_context(extra("video:Filmer", "--capture-video", run))

        say(f"{ALGORITHM.upper()} on {args.env_id} ({state.envs.device}), {args.budget} steps: {plan}")
        say(f"folder: {folder}, resumed at step {step}" if args.resume else f"folder: {folder}")
        say(f"curves: tensorboard --logdir {shlex.quote(str(folder))}")
        run.bar = tqdm(total=args.budget, initial=step, unit="step", unit_scale=True, disable=None)
        cleanup.callback(run.bar.close)
        run.remember()
        try:
            # A checkpoint is written before its evaluation, so that one, or the final one, may still be owed.
            last = progress.evaluation["global_step"]
            was_cut_short = progress.evaluation_due and last < step
            progress.evaluation_due = was_cut_short or (step == args.budget and last != step)
            run.evaluate_if_due()
            yield run
        except BaseException:
            run.save_if_whole()
            raise
        run.finish()


def disk_is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def on_thread_error(failure: threading.ExceptHookArgs) -> None:
    if not disk_is_full(failure.exc_value):  # TensorBoard's thread hands that on to the main one, which reports it.
        threading.__excepthook__(failure)


def main() -> None:
    threading.excepthook = on_thread_error
    try:
        args = parse_args(sys.argv[1:])
        with tempfile.TemporaryDirectory(prefix="onefile-rl-") as cache:
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)  # Or torch leaves a folder behind, even unused.
            if args.evaluate:
                evaluate_saved(args.evaluate, args)
            else:
                train(args)
    except UserError as error:
        sys.unraisablehook = lambda _: None  # A half-built renderer would add a traceback as it is collected.
        sys.exit(f"error: {error}")
    except OSError as error:
        if not disk_is_full(error):
            raise
        sys.exit(f"error: {error.strerror}. The last checkpoint is good: free some space, then --resume")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()

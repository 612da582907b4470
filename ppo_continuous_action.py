# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "filelock>=3.20", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3", "numpy>=2.2",
#   "tensorboard>=2.22", "torch>=2.13", "tqdm>=4.67", "tyro>=1.0.17,<2",
# ]
# ///
"""Proximal Policy Optimization (Schulman et al., 2017) for continuous actions, in one file.

    python ppo_continuous_action.py --env-id Hopper-v5
    python ppo_continuous_action.py --preset reference --objective adaptive-kl
    python ppo_continuous_action.py --resume runs/<folder>

Sections: 1 flags, 2 the task and its scaling, 3 networks, 4 maths and updating, 5 training. All that decides what is
learned is in those. Section 6, the runtime, can stay unread.

Beyond the paper: observations, rewards and advantages are normalised, gradients are clipped, and a time limit
bootstraps from the last observation. The default preset also steps many envs at once, compresses outliers where the
textbook clips, recomputes the advantages as the critic improves, and uses wider networks with weight decay. It takes
curvature-aware steps at a rate that the KL steers, begins with correlated noise, and fits γ and λ to the task.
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

ALGORITHM = "ppo"

# ======== 1. Flags ========
# Count, Fraction and the like are ints and floats with a range. Section 6 defines them.
# In Args, the comment after a flag is its --help, and one on a line of its own begins a group.


@dataclass(kw_only=True)
class Args:
    """Train a PPO agent."""

    # Task and budget
    env_id: str = "HalfCheetah-v5"  # A task with Box actions; module:Name-v0 imports the module first.
    env_kwargs: JsonObject = field(default_factory=dict)  # Arguments for the task's constructor.
    wrappers: tuple[str, ...] = ()  # Callables from env to env, each as module:name, applied in order.
    total_timesteps: Count = 1_000_000  # The budget, in transitions over all envs.
    preset: Literal["fast", "reference"] = "fast"  # Our tuned settings, or the textbook's. A flag beats the preset.
    seed: Seed = 1  # On a CPU, the same seed repeats a run exactly.

    # Loss
    objective: Literal["clip", "adaptive-kl", "fixed-kl", "none"] = "clip"  # What keeps the new policy near the old.
    clip_coef: NonNegative = 0.2  # Epsilon: how far the ratio may move from 1. Also the limit of --clip-vloss.
    kl_coef: NonNegative = 1.0  # Weight of the KL penalty; its first value under adaptive-kl.
    kl_target: Positive = 0.01  # The KL per update that adaptive-kl steers towards.
    gamma: Fraction = 0.993  # Discount per step.
    extend_horizon: bool = True  # Use a gamma near 1 where early gains are paid back. Giving --gamma turns it off.
    gae_lambda: Fraction | None = None  # 0 trusts the critic, 1 the sampled returns; left out, 0.95 or 0.8 by task.
    vf_coef: NonNegative = 0.5  # Weight of the value loss.
    ent_coef: NonNegative = 0.0  # Weight of the entropy bonus.
    norm_adv: bool = True  # Standardise the advantages in each minibatch.
    clip_vloss: bool = False  # Clip the value's change as the ratio is clipped.
    recompute_adv: bool = True  # Recompute the advantages with the latest critic before each epoch.

    # Rollout and update
    num_envs: Size = 32  # Copies of the task, stepped together. If you set only --num-steps, 2048 / that.
    num_steps: Count | None = None  # Steps per env in a rollout; left out, 2048 / num-envs.
    stagger_envs: bool = True  # Cut early episodes short, so that the envs do not all reset together.
    correlated_steps: Whole = 65_536  # For up to this many transitions, the noise of half the envs changes slowly.
    wait_for_reward: bool = True  # Make no update before the first reward that is not 0.
    num_minibatches: Count = 4  # Gradient steps per epoch.
    update_epochs: Size = 4  # Passes over each rollout.
    target_kl: Positive | None = None  # Skip the remaining epochs once one ends with an approximate KL above this.
    learning_rate: NonNegative = 1e-3  # Adam's step size.
    anneal_lr: bool = True  # Lower the learning rate and --steer-kl linearly to 0 over the budget.
    steer_kl: NonNegative = 0.1  # Steer the actor's rate to this KL per update, less for under 6 actions; 0 is off.
    soap: bool = True  # Take Adam's steps in the eigenbasis of each weight matrix's gradients.
    weight_decay: NonNegative = 0.2  # Each step multiplies the weight matrices by 1 - this x the learning rate.
    max_grad_norm: NonNegative = 0.5  # Scale gradients down to this norm; 0 turns it off.

    # Network
    hidden_sizes: tuple[Size, ...] = (128, 128)  # Widths of the hidden layers.
    activation: Literal["leaky-relu", "tanh"] = "leaky-relu"  # What follows each hidden layer.
    init_gain: Positive = 0.5  # The scale of the hidden layers' orthogonal weights at the start.
    critic_layer_norm: bool = True  # Normalise the critic's own hidden layers before their activation.
    shared_trunk: bool = False  # Policy and value share their hidden layers.
    log_std_init: Annotated[float, -20, 20] = -0.8  # The policy's log standard deviation at the start.

    # Scaling
    obs_history: Size = 1  # Observe this many last observations, and the actions between them.
    norm_obs: bool = True  # Standardise observations with running statistics.
    obs_clip: Positive | None = None  # Clip standardised observations at this, in place of compressing them.
    norm_reward: bool = True  # Divide rewards by the running spread of the discounted return.
    reward_clip: Positive | None = None  # Clip scaled rewards at this, in place of compressing outliers.
    scale_actions: bool = True  # Map the policy's [-1, 1] onto the task's bounds, where they are finite.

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
        chosen_steps = None if isinstance(self.num_steps, Derived) else self.num_steps
        envs_are_chosen = "num_envs" in given_flags(self) and not isinstance(self.num_envs, Derived)
        settle_flags(self)
        if "gamma" in given_flags(self) and "extend_horizon" not in given_flags(self):
            self.extend_horizon = False
        if self.objective == "adaptive-kl" and "steer_kl" not in given_flags(self):
            self.steer_kl = 0.0  # Two controllers would pull the same KL towards different targets.
        # Whichever of num_envs and num_steps was left out is Derived, to keep the rollout at 2048 transitions.
        if not envs_are_chosen and self.preset == "fast":
            self.num_envs = Derived(math.ceil(2048 / chosen_steps) if chosen_steps else Args.num_envs)
        if not chosen_steps:
            self.num_steps = Derived(math.ceil(2048 / self.num_envs))
        if self.batch_size < 2 * self.num_minibatches and not (self.resume or self.evaluate):
            raise UserError(
                f"a rollout of {self.batch_size} transitions leaves a minibatch with fewer than 2: "
                f"lower --num-minibatches ({self.num_minibatches}), or raise --num-steps or --num-envs"
            )

    @property
    def batch_size(self) -> int:
        assert self.num_steps is not None
        return self.num_envs * self.num_steps

    @property
    def budget(self) -> int:
        """--total-timesteps, rounded up to whole rollouts."""
        return math.ceil(self.total_timesteps / self.batch_size) * self.batch_size


class Derived(int):
    """Marks a flag that was worked out from others, so that dataclasses.replace works it out again."""


REFERENCE = {  # --preset reference
    "gamma": 0.99,
    "extend_horizon": False,
    "gae_lambda": 0.95,
    "clip_vloss": True,
    "recompute_adv": False,
    "num_envs": 1,
    "stagger_envs": False,
    "correlated_steps": 0,
    "wait_for_reward": False,
    "num_minibatches": 32,
    "update_epochs": 10,
    "learning_rate": 3e-4,
    "steer_kl": 0.0,
    "soap": False,
    "weight_decay": 0.0,
    "hidden_sizes": (64, 64),
    "activation": "tanh",
    "init_gain": math.sqrt(2),
    "critic_layer_norm": False,
    "log_std_init": 0.0,
    "obs_clip": 10.0,
    "reward_clip": 10.0,
    "scale_actions": False,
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

    The `peak` is the fifth largest |reward| so far. What lies beyond 3 peaks is compressed, so that a glitch counts for
    little, while a rare reward that keeps coming counts in full.
    """

    def __init__(self, args: Args) -> None:
        super().__init__(1)
        self.enabled = args.norm_reward
        self.clip = args.reward_clip
        self.gamma = args.gamma  # Even under a longer Horizon, so that the scale stays the same.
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
        scaled_peak = (self.peak * self.scale).item()
        return soft_clip(rewards.double() * self.scale, 3 * scaled_peak).float()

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


def is_paid_back(rewards: np.ndarray, short: int, long: int) -> bool:
    """Whether a gain tends to be lost again: then long sums of rewards vary less, per step, than short ones.  [T, N]

    For independent rewards the two are equal. Each sum is compared with the one before it, so a trend adds little.
    """

    def variance_per_step(length: int) -> float:
        totals = rewards.cumsum(axis=0, dtype=float)
        sums = totals[length:] - totals[:-length]
        changes = sums[length:] - sums[:-length]
        return float(changes.var()) / length

    is_constant = rewards.min() == rewards.max()  # Then both variances are only rounding.
    return not is_constant and variance_per_step(long) < 0.8 * variance_per_step(short)


class Horizon:
    """Looks far ahead where a short view would mislead: there, a policy takes a quick gain and then stalls.

    Such a habit is hard to lose, so a long task begins with γ = 1 - 0.1 / time limit, on trial. It keeps that if its
    early gains prove to be paid back, and if no episode ever terminates. Meanwhile `estimate_advantages` takes the mean
    off the rewards, which would change what a termination is worth.
    """

    def __init__(self, args: Args, time_limit: int | None) -> None:
        self.limit = time_limit or 0
        outlasts_gamma = self.limit >= 10 and 1 - 1 / self.limit > args.gamma  # γ sees 1 / (1 - γ) steps ahead.
        self.is_long = args.extend_horizon and outlasts_gamma
        self.has_terminated = False
        self.trial: list[np.ndarray] | None = []  # The rewards of each rollout, until the verdict.

    def update(self, rewards: Tensor, terminated: Tensor) -> None:
        """One rollout, before scaling. Both [T, N]."""
        if terminated.any():
            self.has_terminated = True
            self.is_long = False
        if not self.is_long or self.trial is None:
            return
        self.trial.append(rewards.numpy(force=True).copy())
        seen = np.concatenate(self.trial)
        span = min(self.limit, 1000)
        if len(seen) >= span and seen.size >= 32 * span:
            self.is_long = is_paid_back(seen, short=math.ceil(span / 50), long=span // 5)
            self.trial = None

    def inherit(self, state: dict[str, Any]) -> None:
        """For --init-from: a trained policy may no longer show the sign, so the verdict of its own run stands."""
        self.is_long = self.is_long and state["is_long"]
        if not state.get("trial"):
            self.trial = None

    def gamma(self, args: Args) -> float:
        return 1 - 0.1 / self.limit if self.is_long else args.gamma

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class ActionScaler(nn.Module):
    """Flat actions [B, A] -> the task's shape and bounds. With `scale`, [-1, 1] spans each bounded dimension."""

    def __init__(self, spaces: Spaces, scale: bool) -> None:
        super().__init__()
        self.shape = spaces.action_shape
        self.low = nn.Buffer(torch.tensor(spaces.low))
        self.high = nn.Buffer(torch.tensor(spaces.high))
        scaled = (self.high - self.low).isfinite() & scale
        self.center = nn.Buffer(torch.where(scaled, (self.high + self.low) / 2, 0))
        self.radius = nn.Buffer(torch.where(scaled, (self.high - self.low) / 2, 1))

    def forward(self, actions: Tensor) -> Tensor:
        actions = torch.addcmul(self.center, self.radius, actions)  # center + radius × actions
        actions = actions.clamp(self.low, self.high)
        return actions.reshape(actions.shape[:-1] + self.shape)


# ======== 3. Networks ========


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def hidden_layers(sizes: tuple[int, ...], args: Args, layer_norm: bool = False) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers.append(linear(inputs, outputs, args.init_gain))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
        # A plain ReLU has no gradient at 0, so an observation that never varies would leave every unit dead.
        layers.append(nn.Tanh() if args.activation == "tanh" else nn.LeakyReLU(inplace=True))
    return layers


class Agent(nn.Module):
    """A Gaussian policy, N(actor(trunk(obs)), exp(log_std)), and a value function, critic(trunk(obs))."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        sizes = (spaces.obs_dim, *args.hidden_sizes)
        shared_sizes = sizes if args.shared_trunk else ()  # With no layers, a Sequential passes its input on.
        own_sizes = () if args.shared_trunk else sizes
        self.trunk = nn.Sequential(*hidden_layers(shared_sizes, args))
        self.actor = nn.Sequential(*hidden_layers(own_sizes, args))
        self.actor.append(linear(sizes[-1], spaces.action_dim, gain=0.01))  # So that every mean starts near 0.
        self.critic = nn.Sequential(*hidden_layers(own_sizes, args, args.critic_layer_norm))
        self.critic.append(linear(sizes[-1], 1, gain=1.0))
        self.log_std = nn.Parameter(torch.full((spaces.action_dim,), args.log_std_init))
        self.normalize = ObsNormalizer(spaces.obs_dim, args)
        self.scale_reward = RewardScaler(args)
        self.to_task_units = ActionScaler(spaces, args.scale_actions)

    def mean(self, obs: Tensor) -> Tensor:
        return self.actor(self.trunk(obs))

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.trunk(obs)).squeeze(-1)

    def mean_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.trunk(obs)
        return self.actor(features), self.critic(features).squeeze(-1)

    def sample(self, obs: Tensor, noise: Tensor | None = None) -> Tensor:
        mean = self.mean(obs)
        return mean + self.log_std.exp() * (torch.randn_like(mean) if noise is None else noise)

    def forward(self, raw_obs: Tensor, sampled: bool = False) -> Tensor:
        """The policy as it is deployed: raw observations in, actions in the task's units out."""
        obs = self.normalize(raw_obs)
        return self.to_task_units(self.sample(obs) if sampled else self.mean(obs))


# ======== 4. Maths and updating ========


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """log π(a) = -Σ [(a - μ)² / 2σ² + log σ + ½ log 2π].  [B, A], [B, A], [A] -> [B]"""
    z = (actions - mean) / log_std.exp()
    return -0.5 * (z * z).sum(-1) - (log_std + 0.5 * math.log(2 * math.pi)).sum(-1)


def gaussian_entropy(log_std: Tensor) -> Tensor:
    """H = Σ [log σ + ½ log 2πe].  [A] -> []"""
    return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


def gaussian_kl(old_mean: Tensor, old_log_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """KL(old ‖ new) = Σ [log σ/σ₀ + (σ₀² + (μ₀ - μ)²) / 2σ² - ½].  [B, A], [A], [B, A], [A] -> [B]"""
    scaled_error = (torch.exp(2 * old_log_std) + (old_mean - mean).square()) * torch.exp(-2 * log_std)
    return (log_std - old_log_std + 0.5 * (scaled_error - 1)).sum(-1)


def next_noise(noise: Tensor, correlated: bool) -> Tensor:
    """ξ ← ρ ξ + √(1 - ρ²) N(0, 1), with ρ = 0.9 in envs 0, 2, 4... if `correlated`, and else 0.  [N, A] -> [N, A]

    Each draw is still N(0, 1). But noise that keeps its direction explores further, where independent draws cancel.
    """
    fresh = torch.randn_like(noise)
    if correlated:
        fresh[::2] = 0.9 * noise[::2] + math.sqrt(1 - 0.9**2) * fresh[::2]
    return fresh


def choose_lambda(action_dim: int, horizon: Horizon) -> float:
    """A high λ sees a fall or a stall before the critic has learned to. It also lets in every later action's noise."""
    consequences_come_late = horizon.has_terminated or horizon.is_long
    is_cut_early = 0 < horizon.limit <= 100  # Most of V then lies past the limit, where the critic can only guess.
    return 0.95 if (consequences_come_late or is_cut_early) and action_dim <= 6 else 0.8


def compute_gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor,
    gamma: float, gae_lambda: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Aₜ = δₜ + γλ Aₜ₊₁, with δₜ = rₜ + γ V(sₜ₊₁) - V(sₜ).  All [T, N] or [T] -> advantages, value targets A + V

    `next_values` are those of the true next observations, before any reset. Nothing follows a termination, so its
    next value counts as 0; a truncation keeps it. Either one ends the sum.
    """
    deltas = rewards + gamma * next_values * terminated.logical_not() - values
    goes_on = terminated.logical_or(truncated).logical_not()
    decays = gamma * gae_lambda * goes_on.to(deltas.dtype)
    advantage = torch.zeros_like(deltas[0])
    last_to_first = []
    for delta, decay in zip(deltas.flip(0), decays.flip(0), strict=True):
        advantage = torch.addcmul(delta, decay, advantage)  # delta + decay × advantage
        last_to_first.append(advantage)
    advantages = torch.stack(last_to_first).flip(0)
    return advantages, advantages + values


def compute_ppo_loss(
    log_probs_current: Tensor, log_probs_old: Tensor, advantages: Tensor, epsilon: float = 0.2
) -> tuple[Tensor, Tensor, Tensor]:
    """L = -mean min(r A, clip(r, 1 - ε, 1 + ε) A), with r = π/π_old.  All [B] -> loss, ratio, clipped ratio"""
    ratio = torch.exp(log_probs_current - log_probs_old)
    clipped_ratio = ratio.clamp(1 - epsilon, 1 + epsilon)
    loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
    return loss, ratio, clipped_ratio


def compute_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """L = ½ mean (V - target)²; with a clip, the larger of the clipped and unclipped errors.  All [B] -> []"""
    errors = (values - targets).square()
    if clip is not None:
        held = values.clamp(old_values - clip, old_values + clip)
        errors = torch.maximum(errors, (held - targets).square())
    return 0.5 * errors.mean()


def adapt_kl_coef(kl_coef: float, kl: float, kl_target: float) -> float:
    """Halve β when the policy moved too little, and double it when it moved too far."""
    if kl < kl_target / 1.5:
        return kl_coef / 2
    if kl > kl_target * 1.5:
        return kl_coef * 2
    return kl_coef


def kl_share(action_dim: int) -> float:
    """How much of --steer-kl a task gets. A KL sums over the actions, so the same KL moves each of a few further."""
    return min(action_dim / 6, 1)


def steer_boost(boost: float, kl: float, wanted_kl: float) -> float:
    """The next factor on the actor's learning rate.

    As KL ∝ rate², a square root would reach the wanted KL at once. One KL is noisy, so a fourth root goes half way.
    """
    change = (wanted_kl / max(kl, 1e-12)) ** 0.25
    change = min(max(change, 0.6), 1.2)
    return min(max(boost * change, 0.001), 3)


class Soap:
    """Adam in a basis where the entries of a matrix's gradient G are uncorrelated (Vyas et al., 2024).

    The bases L and R are the eigenvectors of the running means of G Gᵀ and Gᵀ G. Adam is shown Lᵀ G R, and its step Δ
    is turned back as L Δ Rᵀ. Vectors, and matrices so large that this would cost too much, get Adam's own step.
    """

    def __init__(self, adam: torch.optim.Optimizer, enabled: bool) -> None:
        self.adam = adam
        weights = [weight for group in adam.param_groups for weight in group["params"]]
        self.weights = [weight for weight in weights if enabled and weight.dim() == 2 and max(weight.shape) <= 512]
        self.moments = [[weight.new_zeros(size, size) for size in weight.shape] for weight in self.weights]
        self.bases = [[torch.eye(size).to(weight) for size in weight.shape] for weight in self.weights]

    @torch.no_grad()
    def step(self) -> None:
        rotated = []
        for weight, (rows, columns), (left, right) in zip(self.weights, self.moments, self.bases, strict=True):
            if weight.grad is not None:
                rows.addmm_(weight.grad, weight.grad.T, beta=0.99, alpha=0.01)  # 0.99 rows + 0.01 G Gᵀ
                columns.addmm_(weight.grad.T, weight.grad, beta=0.99, alpha=0.01)
                weight.grad.copy_(left.T @ weight.grad @ right)
                rotated.append((weight, weight.clone(), left, right))
        self.adam.step()
        for weight, before, left, right in rotated:
            weight.copy_(before + left @ (weight - before) @ right.T)

    def renew_bases(self) -> None:
        """Find new bases, and turn Adam's averages into them. Those of squares take the squares of the turn."""
        for weight, moments, (left, right) in zip(self.weights, self.moments, self.bases, strict=True):
            if averages := self.adam.state.get(weight):
                new_left, new_right = (torch.linalg.eigh(moment.double()).eigenvectors.float() for moment in moments)
                left_turn, right_turn = new_left.T @ left, right.T @ new_right
                averages["exp_avg"].copy_(left_turn @ averages["exp_avg"] @ right_turn)
                averages["exp_avg_sq"].copy_(left_turn.square() @ averages["exp_avg_sq"] @ right_turn.square())
                left.copy_(new_left)
                right.copy_(new_right)

    def state_dict(self) -> dict[int, Tensor]:
        return dict(enumerate(itertools.chain(*self.moments, *self.bases)))

    def load_state_dict(self, state: dict[int, Tensor]) -> None:
        for index, tensor in self.state_dict().items():
            tensor.copy_(state[index])


class Rollout(NamedTuple):
    """What the policy met, each field [T, N, ...]. Observations are normalised and rewards scaled."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor


class Batch(NamedTuple):
    """What the loss needs, each field [B, ...]."""

    obs: Tensor
    actions: Tensor
    old_means: Tensor
    old_log_probs: Tensor
    old_values: Tensor
    advantages: Tensor
    targets: Tensor

    def shuffle_and_split(self, parts: int) -> list[Batch]:
        order = torch.randperm(len(self.obs))
        split_columns = [column[order].tensor_split(parts) for column in self]
        return [Batch(*columns) for columns in zip(*split_columns, strict=True)]


def stagger(state: TrainState, ended: Tensor) -> Tensor:
    """Cut one episode of env i of N short, at i/N of its length, so that the envs fall out of step.  -> those cut [N]

    With a time limit, that is episode 0. With none, episode 0 shows the length, if all end together, and 1 is cut.
    """
    envs = state.envs
    first_episodes_ended_together = ended.all() and set(envs.episodes) == {1}
    if not state.episode_length and first_episodes_ended_together:
        state.episode_length = envs.finished[-1]["length"]
    episode_to_cut = 0 if envs.time_limit else 1
    cut = []
    for index, (episode, length) in enumerate(zip(envs.episodes, envs.lengths, strict=True)):
        cut_at = state.episode_length * index // len(envs.lengths)
        cut.append(episode == episode_to_cut and length == cut_at and cut_at > 0)
    if any(cut):
        envs.restart(cut)
    return ended.new_tensor(cut)


@torch.no_grad()
def collect(state: TrainState, args: Args) -> Rollout:
    """Only the actor runs at each step: values and log-probabilities are cheaper in one batch afterwards."""
    agent, envs = state.agent, state.envs
    length = args.batch_size // args.num_envs  # --num-steps
    steps, noise = [], state.noise
    pending_obs = []  # With few envs, the normaliser gets 32 observations at a time, which is cheaper.
    with torch.inference_mode():  # Less overhead per call than no_grad.
        for t in range(length):
            pending_obs.append(envs.obs)
            is_first_or_last = t in (0, length - 1)
            if len(pending_obs) * args.num_envs >= 32 or is_first_or_last:
                agent.normalize.update(torch.cat(pending_obs), envs.global_step)
                pending_obs.clear()
            obs = agent.normalize(envs.obs)
            # Where episodes are short, as when a robot keeps falling, three in each env are enough.
            is_early = envs.global_step < args.correlated_steps and min(envs.episodes) < 3
            noise = next_noise(noise, correlated=is_early and not args.init_from)
            actions = agent.sample(obs, noise)  # Stored as drawn, so the ratio starts at 1. The env's copy is clipped.
            next_obs, rewards, terminated, truncated = envs.step(agent.to_task_units(actions))
            if args.stagger_envs and min(envs.episodes) <= 1:  # Only episodes 0 and 1 are ever cut.
                truncated = truncated | stagger(state, terminated | truncated)
            steps.append((obs, actions, next_obs, rewards, terminated, truncated))
    obs, actions, next_obs, rewards, terminated, truncated = map(torch.stack, zip(*steps, strict=True))
    state.noise = noise
    state.horizon.update(rewards, terminated)
    agent.scale_reward.update(rewards, terminated | truncated, envs.global_step)
    rewards = agent.scale_reward(rewards)
    next_obs = agent.normalize(next_obs)
    return Rollout(obs, actions, next_obs, rewards, terminated, truncated)


@torch.no_grad()
def estimate_advantages(state: TrainState, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """Advantages and value targets under the present critic, flattened to [T × N]."""
    agent, gamma = state.agent, state.horizon.gamma(args)
    gae_lambda = args.gae_lambda
    if gae_lambda is None:
        gae_lambda = choose_lambda(state.envs.spaces.action_dim, state.horizon)
    values = agent.value(rollout.obs.flatten(0, 1)).view_as(rollout.rewards)
    # V(sₜ₊₁) is already in the next row, except at a truncation and in the last row. GAE masks terminations.
    next_values = values.roll(-1, dims=0)
    needs_own_value = rollout.truncated.clone()
    needs_own_value[-1] = True
    next_values[needs_own_value] = agent.value(rollout.next_obs[needs_own_value])
    rewards = rollout.rewards
    if state.horizon.is_long:  # Keeps V small. Where nothing terminates, a constant changes no choice.
        rewards = rewards - rewards.mean()
    advantages, targets = compute_gae(
        rewards, values, next_values, rollout.terminated, rollout.truncated, gamma, gae_lambda
    )
    return advantages.flatten(), targets.flatten()


def total_loss(
    agent: Agent, batch: Batch, old_log_std: Tensor, kl_coef: Tensor, args: Args
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Policy loss + vf_coef × value loss - ent_coef × entropy.  -> the loss, log ratios [B], the parts worth logging"""
    means, values = agent.mean_and_value(batch.obs)
    log_probs = gaussian_log_prob(batch.actions, means, agent.log_std)
    advantages = batch.advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    epsilon = args.clip_coef if args.objective == "clip" else math.inf  # An infinite range leaves ratio × advantage.
    policy_loss, _, _ = compute_ppo_loss(log_probs, batch.old_log_probs, advantages, epsilon)
    if args.objective in ("adaptive-kl", "fixed-kl"):
        policy_loss = policy_loss + kl_coef * gaussian_kl(batch.old_means, old_log_std, means, agent.log_std).mean()
    value_clip = args.clip_coef if args.clip_vloss else None
    value_loss = compute_value_loss(values, batch.old_values, batch.targets, value_clip)
    entropy = gaussian_entropy(agent.log_std)

    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    log_ratio = log_probs.detach() - batch.old_log_probs
    return loss, log_ratio, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def gradient_step(
    state: TrainState, batch: Batch, old_log_std: Tensor, kl_coef: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """One step down the loss of one minibatch.  -> log ratios [B], the parts worth logging"""
    loss, log_ratio, parts = total_loss(state.agent, batch, old_log_std, kl_coef, args)
    state.optimizer.zero_grad()
    loss.backward()
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(state.agent.parameters(), args.max_grad_norm, foreach=not args.compile)
    state.soap.step()  # With --no-soap, this is the optimiser's own step.
    if args.weight_decay:  # Kept out of the gradient, so that Adam does not rescale it.
        with torch.no_grad():
            for group in state.optimizer.param_groups:
                for weight in group["params"]:
                    if weight.dim() == 2 and weight.grad is not None:  # Not biases or log_std, nor what is frozen.
                        weight.mul_(1 - args.weight_decay * group["lr"])
    return log_ratio, {name: part.detach() for name, part in parts.items()}


def update(state: TrainState, rollout: Rollout, args: Args, take_step: Callable[..., Any]) -> dict[str, Tensor]:
    """Epochs of shuffled minibatches. `take_step` is gradient_step, perhaps compiled.  -> the values to log"""
    agent = state.agent
    obs = rollout.obs.flatten(0, 1)
    actions = rollout.actions.flatten(0, 1)
    with torch.no_grad():
        old_means, old_values = agent.mean_and_value(obs)
        old_log_std = agent.log_std.clone()
        old_log_probs = gaussian_log_prob(actions, old_means, old_log_std)
    kl_coef = obs.new_tensor(state.kl_coef)  # A float would make torch.compile start again whenever it changed.

    log_ratios = []
    for epoch in range(args.update_epochs):
        if epoch == 0 or args.recompute_adv:
            advantages, targets = estimate_advantages(state, rollout, args)
        batch = Batch(obs, actions, old_means, old_log_probs, old_values, advantages, targets)
        agent.train()  # Dropout or batch norm, if you add any, is in training mode here and nowhere else.
        for minibatch in batch.shuffle_and_split(args.num_minibatches):
            log_ratio, parts = take_step(state, minibatch, old_log_std, kl_coef, args)
            log_ratios.append(log_ratio)
        agent.eval()
        approx_kl = (log_ratio.expm1() - log_ratio).mean()  # r - 1 - log r: http://joschu.net/blog/kl-approx.html
        if args.target_kl is not None and approx_kl > args.target_kl:
            break

    with torch.no_grad():
        kl = gaussian_kl(old_means, old_log_std, agent.mean(obs), agent.log_std).mean()
    require_not_diverged(state.envs.global_step, {"the value loss": parts["value_loss"], "the KL": kl})
    state.soap.renew_bases()
    if args.objective == "adaptive-kl":
        state.kl_coef = adapt_kl_coef(state.kl_coef, kl.item(), args.kl_target)
    return parts | {  # The parts and the two approximations are those of the last minibatch.
        "kl": kl,
        "kl_coef": kl_coef,
        "approx_kl": approx_kl,
        "old_approx_kl": -log_ratio.mean(),
        "clipfrac": (torch.cat(log_ratios).expm1().abs() > args.clip_coef).float().mean(),
        "explained_variance": 1 - (targets - old_values).var() / (targets.var() + 1e-8),
    }


# ======== 5. Training ========


@dataclass
class TrainState:
    """Everything that changes during a run. A field added here is checkpointed and resumed.

    A field is either plain data (numbers, text, tensors, arrays, and lists, tuples or dicts of them) or an object with
    `state_dict` and `load_state_dict`, such as a network or an optimiser, built in `create`.
    """

    envs: Envs  # Has the present `obs` [N, ...], `step(actions)`, and `global_step`, the transitions so far.
    agent: Agent
    optimizer: torch.optim.Optimizer  # Its second group of parameters is the actor's.
    soap: Soap
    horizon: Horizon
    noise: Tensor  # The latest of each env's exploration.
    kl_coef: float
    episode_length: int  # For staggering; 0 while it is unknown.
    boost: float = 1.0  # The actor's steered learning rate, over --learning-rate.
    rewarded: bool = False  # Whether any reward so far was not 0.

    @classmethod
    def create(cls, args: Args, envs: Envs) -> TrainState:
        sizes = (envs.spaces.obs_dim, *args.hidden_sizes)
        weights = 2 * sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))
        require_memory(4 * weights, "the networks", "lower --hidden-sizes")  # With gradients and Adam's two moments.
        per_transition = 8 * envs.spaces.obs_dim + sum(sizes)  # Copies of the observation, and the activations.
        require_memory(args.batch_size * per_transition, "a rollout", "lower --num-steps or --num-envs")
        agent = Agent(args, envs.spaces).to(envs.device).eval()
        actor_weights = [*agent.trunk.parameters(), *agent.actor.parameters()]
        other_weights = [weight for weight in agent.parameters() if weight not in set(actor_weights)]  # Critic, σ.
        betas = (0.9, 0.99 if args.soap else 0.999)  # Under SOAP, Adam must forget as fast as the bases change.
        optimizer = torch.optim.Adam(other_weights, lr=args.learning_rate, betas=betas, eps=1e-5, fused=True)
        optimizer.add_param_group({"params": actor_weights})
        soap = Soap(optimizer, enabled=args.soap)
        horizon = Horizon(args, envs.time_limit)
        noise = torch.zeros(args.num_envs, envs.spaces.action_dim, device=envs.device)
        return cls(envs, agent, optimizer, soap, horizon, noise, args.kl_coef, episode_length=envs.time_limit or 0)


def train(args: Args) -> Path:
    """Train until the budget is spent, and return the run's folder."""
    args = resolve_args(args)  # With --resume, these are the saved flags.
    if args.resume and is_finished(args.resume, args):
        return args.resume
    with open_envs(args) as envs:
        state = TrainState.create(args, envs)
        take_step = compile_if_asked(gradient_step, args)
        plan = (
            f"{args.budget // args.batch_size} rollouts of {args.num_envs} envs x {args.num_steps} steps, "
            f"{args.update_epochs} epochs of {args.num_minibatches} minibatches "
            f"of {args.batch_size // args.num_minibatches}"
        )
        with open_run(args, state, plan) as run:
            while envs.global_step < args.budget:
                remaining = 1 - envs.global_step / args.budget if args.anneal_lr else 1
                learning_rate = args.learning_rate * remaining
                actor_rate = args.learning_rate * state.boost if args.steer_kl else learning_rate
                if args.init_from and not state.optimizer.state:  # Adam's first steps would wreck a trained actor.
                    actor_rate = 0.0
                state.optimizer.param_groups[0]["lr"] = learning_rate
                state.optimizer.param_groups[1]["lr"] = actor_rate
                rollout = collect(state, args)
                run.log({"charts/learning_rate": learning_rate, "charts/actor_learning_rate": actor_rate})
                run.log({"charts/gamma": state.horizon.gamma(args)})
                # Before any reward, advantages are the critic's noise, which normalising turns into full-size steps.
                state.rewarded = state.rewarded or bool(rollout.rewards.any())
                if state.rewarded or not args.wait_for_reward:
                    losses = update(state, rollout, args, take_step)
                    run.log({f"losses/{name}": value for name, value in losses.items()})
                    wanted_kl = args.steer_kl * kl_share(envs.spaces.action_dim) * remaining
                    state.boost = steer_boost(state.boost, losses["kl"].item(), wanted_kl)
                run.tick()  # Saves and evaluates when they are due, and stops here after Ctrl-C.
    if not state.rewarded:
        warn("every reward was 0, so there was nothing to learn from: add a shaping term")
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

# /// script
# requires-python = ">=3.14"
# dependencies = [
#   "filelock>=4.7", "gymnasium[mujoco]>=1.4,<2", "mujoco>=3.8,<4.3", "numpy>=2.6",
#   "tensorboard>=2.22", "torch>=2.16", "tqdm>=4.67", "tyro>=1.0.17,<2",
# ]
# ///
"""Proximal Policy Optimization (Schulman et al., 2017) for continuous actions, in one file.

    python ppo_continuous_action.py --env-id Hopper-v5
    python ppo_continuous_action.py --preset reference --objective adaptive-kl
    python ppo_continuous_action.py --resume runs/<folder>

Sections: 1 flags, 2 the task and its scaling, 3 networks, 4 maths and updating, 5 training. All that decides what is
learned is in those: start at `train`. Section 6, the runtime, can stay unread.

`--preset reference` is the textbook's PPO, and REFERENCE lists where the default departs from it.
"""

import contextlib
import copy
import functools
import itertools
import json
import math
import os
import pkgutil
import random
import re
import shlex
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypedDict, get_args, get_origin, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

with contextlib.suppress(ImportError):  # Torch would load it later, which crashes once MuJoCo has loaded OSMesa.
    import triton  # noqa: F401

ALGORITHM = "ppo"
SCRIPT = Path(globals().get("__file__", "notebook.py")).resolve()

# ======== 1. Flags ========

Count = Annotated[int, 1, 10**12]  # The two numbers are the lowest and highest values allowed.
Whole = Annotated[int, 0, 10**12]
Size = Annotated[int, 1, 4096]
Fraction = Annotated[float, 0, 1]
NonNegative = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-30, 1e30]
JsonObject = dict[str, Any]


@dataclass(init=False)
class Args:
    """Train a PPO agent."""

    TASK: ClassVar = "Task and budget"  # Each of these is a heading in --help.
    env_id: str = "HalfCheetah-v5"  # A task with Box actions; module:Name-v0 imports the module first.
    env_kwargs: JsonObject = field(default_factory=dict)  # Arguments for the task's constructor.
    wrappers: tuple[str, ...] = ()  # Callables from env to env, each as module:name, applied in order.
    vectorized: bool = False  # The task is one batched env: a vector entry point, envpool:Name-v0 or module:callable.
    critic_only: tuple[str, ...] = ()  # Keys of a Dict observation that the policy never sees.
    total_timesteps: Count = 1_000_000  # The budget, in transitions over all envs.
    preset: Literal["fast", "reference"] = "fast"  # Our tuned settings, or the textbook's. A flag beats the preset.
    seed: Annotated[int, 0, 2**32 - 1] = 1  # On a CPU, the same seed repeats a run exactly.
    env_seeds: Count = 2**31  # The seed of each episode is below this.

    LOSS: ClassVar = "Loss"
    gamma: Fraction = 0.993  # Discount per step, in the advantages and in the rewards' scale.
    gae_lambda: Fraction = 0.9  # 0 trusts the critic, 1 the sampled returns.
    objective: Literal["clip", "adaptive-kl", "fixed-kl", "none"] = "clip"  # What keeps the new policy near the old.
    clip_coef: NonNegative = 0.2  # Epsilon: how far the ratio may move from 1. Also the limit of --clip-vloss.
    kl_coef: NonNegative = 1.0  # Weight of the KL penalty; its first value under adaptive-kl.
    kl_target: Positive = 0.01  # The KL per update that adaptive-kl steers towards.
    vf_coef: NonNegative = 0.5  # Weight of the value loss.
    ent_coef: NonNegative = 0.0  # Weight of the entropy bonus.
    norm_adv: bool = True  # Standardise the advantages in each minibatch.
    adv_eps: Positive = 0.05  # Added to their std, so that advantages which are only the critic's noise stay small.
    clip_vloss: bool = False  # Clip the value's change as the ratio is clipped.
    recompute_adv: bool = True  # Recompute the advantages with the latest critic before each epoch.

    UPDATE: ClassVar = "Rollout and update"
    num_envs: Size = 32  # Copies of the task. Left out, it is 2048 / --num-steps, or lower for long episodes.
    num_steps: Count | None = None  # Steps per env in a rollout; left out, 2048 / --num-envs.
    stagger_envs: bool = True  # Cut the first episodes short, so that the envs do not all reset together.
    correlated_steps: Whole = 65_536  # For up to this many transitions, the noise of half the envs changes slowly.
    wait_for_reward: bool = True  # Make no update before the first reward that is not 0.
    num_minibatches: Count = 4  # Gradient steps per epoch.
    update_epochs: Size = 4  # Passes over each rollout.
    target_kl: NonNegative | None = 0.06  # Skip the remaining epochs once one ends with a KL above this; 0 never does.
    learning_rate: NonNegative = 1e-3  # Adam's step size.
    actor_lr_factor: NonNegative = 3.0  # The actor's learning rate is this times --learning-rate.
    anneal_lr: bool = True  # Lower the learning rate linearly to 0 over the budget.
    soap: bool = True  # Take Adam's steps in the eigenbasis of each weight matrix's gradients.
    weight_decay: NonNegative = 0.2  # Each step multiplies the weight matrices by 1 - this x the learning rate.
    max_grad_norm: NonNegative = 0.5  # Scale gradients down to this norm; 0 turns it off.

    NETWORK: ClassVar = "Network"
    hidden_sizes: tuple[Size, ...] = (128, 128)  # Widths of the hidden layers.
    activation: Literal["leaky-relu", "tanh"] = "leaky-relu"  # What follows each hidden layer.
    init_gain: Positive = 0.5  # The scale of the hidden layers' orthogonal weights at the start.
    critic_layer_norm: bool = True  # Normalise the critic's own hidden layers before their activation.
    shared_trunk: bool = False  # Policy and value share their hidden layers.
    log_std_init: Annotated[float, -20, 20] = -0.8  # The policy's log standard deviation at the start.
    scale_actions: bool = True  # Map the policy's [-1, 1] onto the task's bounds, where they are finite.

    SCALING: ClassVar = "Scaling"
    obs_history: Size = 1  # Observe this many last observations, and the actions between them.
    norm_obs: bool = True  # Standardise observations with running statistics.
    obs_clip: Positive | None = None  # If set, standardise by the plain mean and std, and clip at this.
    norm_reward: bool = True  # Scale rewards so that their discounted sum is usually about 3.
    reward_clip: Positive | None = None  # If set, divide by that sum's std instead, and clip at this.

    FOLDER: ClassVar = "Folder and curves"
    exp_name: str = SCRIPT.stem  # Goes into the name of the run's folder.
    run_dir: Path | None = None  # The run's folder, in place of a generated name under runs/.
    resume: Path | None = None  # Continue the run in this folder. If it is also --run-dir, it may be new.
    allow_other_code: bool = False  # With --resume: go on although the script or the env is another.
    init_from: Path | None = None  # Start a new run from the networks and flags of this one.
    checkpoint_every: Whole = 100_000  # Transitions between checkpoints; 0 saves only at the start and the end.
    log_info: tuple[str, ...] = ()  # Keys of the env's info to sum over each episode, besides those named reward*.
    capture_video: bool = False  # Film evaluation episodes into the run's folder.
    track: bool = False  # Mirror the curves to Weights & Biases.
    wandb_project_name: str = "onefile-rl"  # The Weights & Biases project.
    wandb_entity: str | None = None  # The Weights & Biases team.
    save_model: bool = True  # Accepted for CleanRL's command lines; the model is always saved.

    EVALUATION: ClassVar = "Evaluation"
    eval_every: Whole = 100_000  # Transitions between evaluations; 0 evaluates only at the end.
    eval_episodes: Annotated[int, 0, 10**6] = 10  # Episodes per evaluation; 0 never evaluates.
    eval_env_kwargs: JsonObject = field(default_factory=dict)  # Overrides --env-kwargs in evaluation.
    eval_max_steps: Count | None = None  # Cut an evaluation episode here, in a task that has no time limit.
    evaluate: Path | None = None  # Score the policy in this folder; no training.
    best: bool = False  # With --evaluate: the best policy, not the latest.
    sampled: bool = False  # With --evaluate: sample actions, as in training.

    SPEED: ClassVar = "Speed"
    threads: Size = 1  # Torch threads.
    num_workers: Size = 1  # Processes that step the envs.
    compile: bool = False  # Pass the whole gradient step through torch.compile.
    cuda: bool = False  # Use a GPU if there is one.
    torch_deterministic: bool = True  # On a GPU, use kernels that give the same result each time.

    def __init__(self, **given: Any) -> None:
        """A flag that is given beats the preset, and the preset beats the defaults above."""
        self.given = check_flags(given)
        empties = {flag.name: flag.default_factory() for flag in fields(self) if callable(flag.default_factory)}
        preset = REFERENCE if given.get("preset") == "reference" else {}
        vars(self).update(empties | preset | self.given)

    @property
    def steps_per_env(self) -> int:
        return self.num_steps or math.ceil(2048 / self.num_envs)

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.steps_per_env

    @property
    def budget(self) -> int:
        """--total-timesteps, rounded up to whole rollouts."""
        return math.ceil(self.total_timesteps / self.batch_size) * self.batch_size


REFERENCE = {  # --preset reference
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "adv_eps": 1e-8,
    "clip_vloss": True,
    "recompute_adv": False,
    "num_envs": 1,
    "stagger_envs": False,
    "correlated_steps": 0,
    "wait_for_reward": False,
    "num_minibatches": 32,
    "update_epochs": 10,
    "target_kl": None,
    "learning_rate": 3e-4,
    "actor_lr_factor": 1.0,
    "soap": False,
    "weight_decay": 0.0,
    "hidden_sizes": (64, 64),
    "activation": "tanh",
    "init_gain": math.sqrt(2),
    "critic_layer_norm": False,
    "log_std_init": 0.0,
    "scale_actions": False,
    "obs_clip": 10.0,
    "reward_clip": 10.0,
}

# ======== 2. The task and its scaling ========
# Shapes: T steps, N envs, B samples, F features of an observation, A dimensions of an action.


def make_env(args: Args, **kwargs: Any) -> gym.Env[Any, Any]:
    """One copy of the task, for training, evaluation or video."""
    import mujoco  # Late, because the import fixes the rendering backend.

    mujoco.set_mju_user_warning(on_mujoco_warning)  # Or it writes MUJOCO_LOG.TXT.
    if extras and args.vectorized:
        env, wrappers = extras.batch_of_one(args, **kwargs), []  # It has --wrappers around the batch.
    else:
        env = gym.make(args.env_id, **{"disable_env_checker": True} | args.env_kwargs | kwargs)
        wrappers = list(args.wrappers)
    # Add wrappers of your own here. They see raw values and apply to evaluation too, and their state is not saved.
    for name in wrappers:
        env = pkgutil.resolve_name(name)(env)
        if not isinstance(env, gym.Env):
            raise UserError(f"--wrappers {name} must be a callable from env to env, but it returned {env!r}")
    return env


def on_mujoco_warning(text: str) -> None:
    if "simulation is unstable" in text:
        Features.went_unstable = True
    elif "deprecated" not in text:  # gymnasium's own models would give that warning.
        print(f"MuJoCo: {text}", file=sys.stderr)


class Spaces(NamedTuple):
    """What the networks need to know about the task."""

    obs_dim: int  # The features that the policy sees.
    action_shape: tuple[int, ...]
    low: list[float]
    high: list[float]
    critic_only_dim: int  # Those that follow them in training.

    @property
    def width(self) -> int:
        return self.obs_dim + self.critic_only_dim


def read_spaces(env: gym.Env[Any, Any], args: Args) -> Spaces:
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Box) or actions.dtype.kind != "f":
        way_out = "try Pendulum-v1, or for discrete actions the fork of PPO in examples/forks/discrete.patch"
        raise UserError(f"{args.env_id} has the actions {actions}, and this script needs a continuous Box: {way_out}")
    if (actions.low == actions.high).all():
        raise UserError(f"no action of {args.env_id} can move, as low equals high: give each actuator a ctrlrange")
    obs_dim, critic_only_dim = count_features(env, args)
    return Spaces(obs_dim, actions.shape, actions.low.ravel().tolist(), actions.high.ravel().tolist(), critic_only_dim)


def count_features(env: gym.Env[Any, Any], args: Args) -> tuple[int, int]:
    """-> the policy's, the critic-only ones"""
    space: Any = env.observation_space
    hidden = sum(gym.spaces.flatdim(space[key]) for key in set(args.critic_only))
    shown = gym.spaces.flatdim(space) - hidden
    if hidden and not shown:
        raise UserError("--critic-only hides every entry of the observation: leave at least one for the policy")
    return shown + (shown + gym.spaces.flatdim(env.action_space)) * (args.obs_history - 1), hidden


class Features(gym.Wrapper[Any, Any, Any, Any]):
    """What the agent sees: one flat vector, [oldest observation, action, ..., newest, its critic-only entries]."""

    went_unstable = False  # MuJoCo has given up on a step, and reset its state.

    def __init__(self, env: gym.Env[Any, Any], args: Args) -> None:
        super().__init__(env)
        self.spaces, self.history = read_spaces(env, args), args.obs_history
        self.task_space, self.action_dtype = env.observation_space, env.action_space.dtype
        if isinstance(self.task_space, gym.spaces.Dict):
            hidden_last = sorted(self.task_space.items(), key=lambda entry: entry[0] in args.critic_only)
            self.task_space = gym.spaces.Dict(hidden_last)

    def padded(self, obs: np.ndarray) -> np.ndarray:
        """As an episode begins. Like `shifted`, it takes flat values, of one env or of a batch."""
        shown = obs[..., : obs.shape[-1] - self.spaces.critic_only_dim]
        no_action = np.zeros((*obs.shape[:-1], gym.spaces.flatdim(self.action_space)))
        return np.concatenate([shown, no_action] * (self.history - 1) + [obs], axis=-1)

    def shifted(self, seen: np.ndarray, action: np.ndarray, obs: np.ndarray) -> np.ndarray:
        """The oldest observation and action drop out."""
        return np.concatenate([seen[..., : self.spaces.obs_dim], action, obs], axis=-1)[..., -self.spaces.width :]

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.seen = self.padded(flat(self.task_space, obs))
        if len(self.seen) != self.spaces.width:
            raise UserError("reset must return (observation, info), and the observation must fit observation_space")
        Features.went_unstable, self.worst_reward = False, math.inf
        return self.seen, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action.astype(self.action_dtype))
        reward = np.asarray(reward, float).item()
        if Features.went_unstable:
            return self.cut_at_blow_up(reward)
        self.worst_reward = min(self.worst_reward, reward)
        newest = flat(self.task_space, obs)
        self.seen = self.shifted(self.seen, flat(self.action_space, action), newest) if self.history > 1 else newest
        return self.seen, reward, bool(terminated), bool(truncated), info or {}

    def cut_at_blow_up(self, reward: float) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Truncate at the last good observation. The reward is the episode's worst, so that blowing up never pays."""
        Features.went_unstable = False
        for data in vars(self.unwrapped).values():
            if type(data).__name__ == "MjData":
                data.warning.number[:] = 0  # MuJoCo reports only the first.
        worst = reward if self.worst_reward == math.inf else self.worst_reward
        return self.seen, min(0.0, worst), False, True, {"went_unstable": True}


def flat(space: gym.Space[Any], value: Any) -> np.ndarray:
    if not isinstance(space, gym.spaces.Box):
        value = gym.spaces.flatten(space, value)
    return np.array(value, np.float64).ravel()  # In float32, a small change in a large reading would be lost.


def episode_length(args: Args) -> int:
    """The time limit. Where there is none, or a wrapper may change it, the length of an episode of random actions."""
    with make_env(args) as env:
        if isinstance(env, gym.wrappers.TimeLimit) and env.spec and env.spec.max_episode_steps:
            return env.spec.max_episode_steps
        env.reset(seed=0)
        env.action_space.seed(0)
        for length in range(1, 10_000):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                return length
    return 10_000


def envs_that_fit(args: Args) -> int:
    """Halves --num-envs until one episode in each env takes 50,000 transitions. More would see only their starts."""
    num_envs, length = args.num_envs, episode_length(args)
    while num_envs > 1 and num_envs * length > 50_000:
        num_envs //= 2
    return num_envs


def soft_clip(x: Tensor, limit: float) -> Tensor:
    """x within ±limit, and growing by a logarithm beyond. Unlike a clip, it never makes unequal values equal."""
    inside = x.clamp(-limit, limit)
    excess = x - inside
    return inside + excess.sign() * excess.abs().log1p()


def without_glitches(x: Tensor, median: Tensor) -> Tensor:
    """A value that strays ten times as far as is usual for its feature becomes the median.  [T, N, F], [F]"""
    distances = (x - median).abs()
    furthest = distances.amax(dim=1)  # One for each step, so that a glitch in all envs at once is still one.
    moves = furthest.where(furthest > 0, torch.nan)  # Only steps with a move count, so a rare cue is no glitch.
    usual = moves.nanquantile(0.9, dim=0, interpolation="lower")  # Nine steps in ten stay within this.
    return torch.where(distances > 10 * usual, median, x)


class Normalizer(nn.Module):
    """(x - mean) × scale, from all the values so far. In float64 and with no floor, so any units and offset will do.

    With a `clip`, even an infinite one, the statistics are the textbook's: scale = 1 / std.
    With None they are robust: the mean is that of the batches' medians, and scale = mean |d| / mean d², d = x - mean.
    That too is near 1 / std for a bell curve. But for a feature that is mostly at rest, such as a contact force, it is
    1 / the size of its moves, where 1 / std would be huge.
    """

    def __init__(self, size: int, clip: float | None) -> None:
        super().__init__()
        self.clip = clip
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.var = nn.Buffer(torch.zeros(size, dtype=torch.float64))  # mean d²
        self.distance = nn.Buffer(torch.zeros(size, dtype=torch.float64))  # mean |d|
        self.scale = nn.Buffer(torch.ones(size, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        z = (x - self.mean) * self.scale
        return (z.clamp(-self.clip, self.clip) if self.clip else soft_clip(z, 3)).float()

    def update(self, x: Tensor) -> None:
        """x is [T, N, F]."""
        middle = (x.shape[0] * x.shape[1] + 1) // 2  # The median's rank. On a GPU, `median` itself gives a warning.
        centre = x.mean(dim=(0, 1)) if self.clip else x.flatten(0, 1).kthvalue(middle, dim=0).values
        rows = (x if self.clip else without_glitches(x, centre)).flatten(0, 1)
        self.count.add_(len(rows))
        share = len(rows) / self.count
        shift = share * (centre - self.mean)
        self.mean.add_(shift)
        self.var.add_(shift.square())  # The earlier values, seen from the new mean.
        self.var.lerp_((rows - self.mean).square().mean(dim=0), share)
        self.distance.lerp_((rows - self.mean).abs().mean(dim=0), share)
        spread = self.var.sqrt() if self.clip else self.var / self.distance
        varies = self.distance > 1e-13 * self.mean.abs()  # Anything less is rounding noise on a constant.
        self.scale.copy_(1 / torch.where(varies, spread, self.mean.abs().clamp(min=1)))


class RewardScaler(nn.Module):
    """Scales rewards so that their discounted sum is about 3. That is linear, so the best policy stays the task's own.

    Smaller values would drown in the jitter of the critic's steps. The sum's size is the median of its root mean square
    in the last 31 rollouts, so a wild reward is soon forgotten. With --reward-clip, they are divided by its std.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.gamma, self.clip = args.gamma, args.reward_clip
        self.running: Tensor = nn.Buffer(torch.zeros(args.num_envs, dtype=torch.float64))  # Each env's sum.
        self.sizes: Tensor = nn.Buffer(torch.full((31,), torch.nan, dtype=torch.float64))  # Newest first.
        self.statistics = Normalizer(1, clip=math.inf)

    def forward(self, rewards: Tensor, ended: Tensor) -> Tensor:
        """Takes a rollout into the statistics, and scales it.  All [T, N]"""
        by_step = []
        for reward, decay in zip(rewards, self.gamma * ended.logical_not(), strict=True):
            by_step.append(self.running + reward)
            self.running = decay * by_step[-1]
        sums = torch.stack(by_step)
        if self.clip:
            self.statistics.update(sums[..., None])
            return (rewards * self.statistics.scale).clamp(-self.clip, self.clip)
        if not rewards.any():
            return rewards
        self.sizes = self.sizes.roll(1)
        self.sizes[0] = max(sums.square().mean().sqrt(), rewards.abs().max())  # A last reward is in only one sum.
        return 3 * rewards / self.sizes.nanmedian()


class ActionScaler(nn.Module):
    """Flat actions [B, A] -> the task's shape and bounds. With `scale`, [-1, 1] spans each bounded dimension."""

    def __init__(self, spaces: Spaces, scale: bool) -> None:
        super().__init__()
        self.shape = spaces.action_shape
        exact = torch.tensor([spaces.low, spaces.high], dtype=torch.float64)
        low, high = exact.float()
        low = torch.where(low < exact[0], low.nextafter(high), low)  # Rounding must not carry a bound outwards.
        high = torch.where(high > exact[1], high.nextafter(low), high)
        is_scaled = (high - low < 1e30) & scale
        self.low, self.high = nn.Buffer(low, persistent=False), nn.Buffer(high, persistent=False)
        self.centre = nn.Buffer(torch.where(is_scaled, (high + low) / 2, 0), persistent=False)
        self.radius = nn.Buffer(torch.where(is_scaled, (high - low) / 2, 1), persistent=False)

    def forward(self, actions: Tensor) -> Tensor:
        actions = torch.addcmul(self.centre, self.radius, actions)  # centre + radius × actions
        actions = actions.clamp(self.low, self.high)
        return actions.reshape(actions.shape[:-1] + self.shape)


# ======== 3. Networks ========


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def hidden_layers(sizes: tuple[int, ...], args: Args, layer_norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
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
        self.spaces, action_dim = spaces, len(spaces.low)
        sizes, critic_sizes = (spaces.obs_dim, *args.hidden_sizes), (spaces.width, *args.hidden_sizes)
        self.trunk = hidden_layers(sizes if args.shared_trunk else (), args)  # With no layers, it passes its input on.
        self.actor = hidden_layers(() if args.shared_trunk else sizes, args)
        self.actor.append(linear(sizes[-1], action_dim, gain=0.01))  # So that every mean starts near 0.
        self.critic = hidden_layers(() if args.shared_trunk else critic_sizes, args, args.critic_layer_norm)
        self.critic.append(linear(sizes[-1], 1, gain=1.0))
        self.log_std = nn.Parameter(torch.full((action_dim,), args.log_std_init))
        self.float()  # An env may have changed torch's default.
        self.normalize = Normalizer(spaces.width, args.obs_clip if args.norm_obs else math.inf)
        self.to_task_units = ActionScaler(spaces, args.scale_actions)

    def mean(self, obs: Tensor) -> Tensor:
        return self.actor(self.trunk(obs[..., : self.spaces.obs_dim]))

    def policy(self, obs: Tensor) -> Normal:
        return Normal(self.mean(obs), self.log_std.exp(), validate_args=False)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.trunk(obs)).squeeze(-1)

    def reset(self, starts: Tensor | None = None) -> None:
        """An episode begins in these rows of the batch, or in all. A policy with a memory would clear it here."""

    def forward(self, raw_obs: Tensor, sampled: bool = False) -> Tensor:
        """The policy as it is deployed: raw observations in, actions in the task's units out."""
        obs = self.normalize(nn.functional.pad(raw_obs, (0, self.spaces.critic_only_dim)))  # Zeros that nothing reads.
        return self.to_task_units(self.policy(obs).sample() if sampled else self.mean(obs))


# ======== 4. Maths and updating ========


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
    last_to_first = [torch.zeros_like(deltas[0])]
    for delta, decay in zip(deltas.flip(0), decays.flip(0), strict=True):
        last_to_first.append(delta + decay * last_to_first[-1])
    advantages = torch.stack(last_to_first[1:]).flip(0)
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


def adapt_kl_coef(kl_coef: Tensor, kl: Tensor, kl_target: float) -> Tensor:
    """Halve β when the policy moved too little, and double it when it moved too far."""
    if kl < kl_target / 1.5:
        return kl_coef / 2
    if kl > kl_target * 1.5:
        return kl_coef * 2
    return kl_coef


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
        """Find new bases, and rotate Adam's first moment into them. Its second takes the rotation's squared entries."""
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


def next_noise(noise: Tensor, correlated: bool) -> Tensor:
    """ξ ← ρ ξ + √(1 - ρ²) N(0, 1), with ρ = 0.9 in envs 0, 2, 4... if `correlated`, and else 0.  [N, A] -> [N, A]

    Each draw is still N(0, 1). But noise that keeps its direction explores further, where independent draws cancel.
    """
    fresh = torch.randn_like(noise)
    if correlated:
        fresh[::2] = 0.9 * noise[::2] + math.sqrt(1 - 0.9**2) * fresh[::2]
    return fresh


Batch = dict[str, Tensor]  # What the loss needs, each entry [B, ...]. `update` builds it.


class Rollout(NamedTuple):
    """What the policy met, each field [T, N, ...]. Observations are normalised and rewards scaled."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor


def collect(state: TrainState, args: Args) -> Rollout:
    """Only the actor runs at each step: statistics, values and log-probabilities are cheaper in one batch after."""
    agent, envs = state.agent, state.envs
    # Correlated noise is for a new policy's first steps, and ends sooner if each env has had three episodes by then.
    is_early = envs.global_step < args.correlated_steps and envs.episodes_ended < 3 * args.num_envs
    std, steps = agent.log_std.detach().exp(), []
    for _ in range(args.steps_per_env):
        obs = envs.obs
        with torch.inference_mode():
            agent.reset(envs.starts)
            state.noise = next_noise(state.noise, correlated=is_early and not args.init_from)
            actions = agent.mean(agent.normalize(obs)) + std * state.noise
            clipped_actions = agent.to_task_units(actions)  # For the env alone: the loss needs them as drawn.
        outcome = envs.step(clipped_actions)
        steps.append((obs[envs.rows], actions[envs.rows], *outcome))
    obs, actions, next_obs, rewards, terminated, truncated = map(torch.stack, zip(*steps, strict=True))
    if args.norm_obs:  # Before the update, so that it never sees raw units. That moves the "old" policy very slightly.
        agent.normalize.update(obs)
    if args.norm_reward:
        rewards = state.scale_rewards(rewards, terminated | truncated)
    return Rollout(agent.normalize(obs), actions, agent.normalize(next_obs), rewards.float(), terminated, truncated)


@torch.no_grad()
def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """Advantages and value targets under the present critic.  -> both [T × N]"""
    values = agent.value(rollout.obs.flatten(0, 1)).view_as(rollout.rewards)
    # V(sₜ₊₁) is already in the next row, except at a truncation and in the last row. GAE masks terminations.
    next_values = values.roll(-1, dims=0)
    needs_own_value = rollout.truncated.clone()
    needs_own_value[-1] = True
    next_values[needs_own_value] = agent.value(rollout.next_obs[needs_own_value])
    transitions = rollout.rewards, values, next_values, rollout.terminated, rollout.truncated
    advantages, targets = compute_gae(*transitions, args.gamma, args.gae_lambda)
    return advantages.flatten(), targets.flatten()


def kl_from_old_policy(batch: Batch, policy: Normal) -> Tensor:
    old_policy = Normal(batch["old_means"], batch["old_stds"], validate_args=False)
    return kl_divergence(old_policy, policy).sum(-1).mean()


def total_loss(agent: Agent, batch: Batch, kl_coef: Tensor, args: Args) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Policy loss + vf_coef × value loss - ent_coef × entropy.  -> the loss, ratios [B], the parts worth logging"""
    policy, values = agent.policy(batch["obs"]), agent.value(batch["obs"])
    log_probs = policy.log_prob(batch["actions"]).sum(-1)
    advantages = batch["advantages"]
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + args.adv_eps)

    epsilon = args.clip_coef if args.objective == "clip" else math.inf  # An infinite range leaves ratio × advantage.
    policy_loss, ratio, _ = compute_ppo_loss(log_probs, batch["old_log_probs"], advantages, epsilon)
    if args.objective in ("adaptive-kl", "fixed-kl"):
        policy_loss = policy_loss + kl_coef * kl_from_old_policy(batch, policy)
    value_clip = args.clip_coef if args.clip_vloss else None
    value_loss = compute_value_loss(values, batch["old_values"], batch["targets"], value_clip)

    loss = policy_loss + args.vf_coef * value_loss
    if args.ent_coef:
        loss = loss - args.ent_coef * policy.entropy().sum(-1).mean()
    return loss, ratio.detach(), {"policy_loss": policy_loss, "value_loss": value_loss}


def gradient_step(state: TrainState, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """One step down the loss of one minibatch.  -> ratios [B], the parts worth logging"""
    loss, ratio, parts = total_loss(state.agent, batch, state.kl_coef, args)
    state.optimizer.zero_grad()
    loss.backward()
    others, actor = state.optimizer.param_groups
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(others["params"] + actor["params"], args.max_grad_norm, foreach=not args.compile)
    state.soap.step()  # With --no-soap, this is the optimiser's own step.
    for group in others, actor:  # Weight decay is applied here, because SOAP would rotate AdamW's.
        for weight in group["params"]:
            if args.weight_decay and weight.dim() == 2 and weight.grad is not None:  # Only matrices that are learned.
                weight.detach().mul_(1 - args.weight_decay * group["lr"])
    return ratio, {name: part.detach() for name, part in parts.items()}


def update(state: TrainState, rollout: Rollout, args: Args, take_step: Callable[..., Any]) -> dict[str, Tensor]:
    """Epochs of shuffled minibatches. `take_step` is gradient_step, perhaps compiled.  -> the values to log"""
    agent = state.agent
    obs, actions = rollout.obs.flatten(0, 1), rollout.actions.flatten(0, 1)
    with torch.no_grad():
        old_policy = agent.policy(obs)
        batch = {"obs": obs, "actions": actions, "old_means": old_policy.mean, "old_stds": old_policy.stddev}
        batch |= {"old_log_probs": old_policy.log_prob(actions).sum(-1), "old_values": agent.value(obs)}

    ratios = []
    for epoch in range(args.update_epochs):
        if epoch == 0 or args.recompute_adv:
            batch["advantages"], batch["targets"] = estimate_advantages(agent, rollout, args)
        agent.train()  # Dropout or batch norm, if you add any, is in training mode here and nowhere else.
        for indices in torch.randperm(len(obs)).to(obs.device).tensor_split(args.num_minibatches):
            minibatch = {name: column.index_select(0, indices) for name, column in batch.items()}
            ratio, parts = take_step(state, minibatch, args)
            ratios.append(ratio)
        agent.eval()
        approx_kl = (ratio - 1 - ratio.log()).mean()  # http://joschu.net/blog/kl-approx.html
        if args.target_kl and approx_kl > args.target_kl:
            break

    with torch.no_grad():
        policy = agent.policy(obs)
    kl = kl_from_old_policy(batch, policy)
    require_not_diverged("the loss or the KL", sum(parts.values()) + kl, state.envs.global_step)
    state.soap.renew_bases()
    return parts | {  # The parts and the two approximations are those of the last minibatch.
        "entropy": policy.entropy().sum(-1).mean(),
        "kl": kl,
        "kl_coef": state.kl_coef,
        "approx_kl": approx_kl,
        "old_approx_kl": -ratio.log().mean(),
        "clipfrac": ((torch.cat(ratios) - 1).abs() > args.clip_coef).float().mean(),
        "explained_variance": 1 - (batch["targets"] - batch["old_values"]).var() / (batch["targets"].var() + 1e-8),
    }


# ======== 5. Training ========


def fill_in_flags(args: Args) -> None:
    """Those that were left out and follow from other flags, or from the task. The run records the outcome."""
    if args.preset == "fast" and "num_envs" not in args.given:
        args.num_envs = math.ceil(2048 / args.num_steps) if args.num_steps else envs_that_fit(args)
    args.num_steps = args.steps_per_env
    if args.critic_only and args.shared_trunk:
        raise UserError("--shared-trunk would show the policy what --critic-only hides: leave it out")
    if args.batch_size < 2 * args.num_minibatches:
        raise UserError(f"a rollout of {args.batch_size} is too small: lower --num-minibatches, or raise --num-steps")


def first_cuts(args: Args) -> list[int]:
    """The first episode of env i of N is cut at i/N of its length, so that a rollout sees every stage of an episode."""
    length = episode_length(args) if args.stagger_envs and args.num_envs > 1 else 0
    return [length * index // args.num_envs for index in range(args.num_envs)]  # 0 is no cut.


class TrainState:
    """Everything that changes in a run. Each attribute is saved: a tensor, a plain value, or its `state_dict`."""

    def __init__(self, args: Args, envs: Envs) -> None:
        spaces, device, widths = envs.spaces, envs.device, (envs.spaces.width, *args.hidden_sizes)
        if extras:
            extras.require_memory(8 * sum(map(math.prod, itertools.pairwise(widths))), "the networks", "--hidden-sizes")
            extras.require_memory(args.batch_size * (16 * spaces.width + sum(widths)), "a rollout", "--num-steps")
        self.envs = envs  # Has the present `obs`, `step(actions)`, and `global_step`, the transitions so far.
        self.agent = Agent(args, spaces).to(device).eval()
        self.scale_rewards = RewardScaler(args).to(device)
        betas = (0.9, 0.99 if args.soap else 0.999)  # Under SOAP, Adam must forget as fast as the bases change.
        actor = [*self.agent.trunk.parameters(), *self.agent.actor.parameters()]
        others = [weight for weight in self.agent.parameters() if weight not in set(actor)]  # The critic, and log_std.
        self.optimizer = torch.optim.Adam(others, args.learning_rate, betas, eps=1e-5, fused=True)
        self.optimizer.add_param_group({"params": actor})
        self.soap = Soap(self.optimizer, enabled=args.soap)
        self.noise = torch.zeros(args.num_envs, len(spaces.low), dtype=torch.float32, device=device)
        self.kl_coef = torch.tensor(args.kl_coef, dtype=torch.float32, device=device)  # A float would recompile.
        self.rewarded = False  # Whether any reward so far was not 0.


def train(args: Args) -> Path:
    """Train until the budget is spent, and return the run's folder."""
    args = resolve_args(args)  # With --resume, these are the saved flags.
    if extras and args.resume and extras.is_finished(args.resume, args):
        return args.resume
    with open_run(args) as run:
        state, envs = run.state, run.state.envs
        take_step = extras.compile(gradient_step, args) if extras and args.compile else gradient_step
        tqdm.write(f"gamma {args.gamma:g}, lambda {args.gae_lambda:g}, {args.num_envs} envs x {args.num_steps} steps")
        while envs.global_step < args.budget:
            remaining = 1 - envs.global_step / args.budget if args.anneal_lr else 1
            others, actor = state.optimizer.param_groups
            others["lr"] = args.learning_rate * remaining
            actor["lr"] = others["lr"] * args.actor_lr_factor
            if args.init_from and not state.optimizer.state:  # Adam's first, blind steps would wreck a trained actor,
                actor["lr"] = 0.0  # so it sits out one update.
            rollout = collect(state, args)
            run.log({"charts/learning_rate": others["lr"], "charts/actor_learning_rate": actor["lr"]})
            run.log({"charts/gamma": args.gamma})
            # Before any reward, advantages are the critic's noise, which normalising turns into full-size steps.
            state.rewarded |= bool(rollout.rewards.any())
            if state.rewarded or not args.wait_for_reward:
                losses = update(state, rollout, args, take_step)
                run.log({f"losses/{name}": value for name, value in losses.items()})
                if args.objective == "adaptive-kl":
                    state.kl_coef = adapt_kl_coef(state.kl_coef, losses["kl"], args.kl_target)
            run.tick()  # Saves and evaluates when they are due, and stops here after Ctrl-C.
    return run.name


# ======== 6. The runtime: it knows no algorithm, and is the same text in the PPO and SAC scripts ========

FORMAT_VERSION = 5  # Of a run's folder.
SOURCE = SCRIPT.read_bytes() if "__file__" in globals() else b""  # Read now, since it may be edited while it runs.
RARER_SIGNALS = {"SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"}  # These too save and stop a run.
CSV_ROW = "{0:.0f},{1},{2:.0f},{3:.3f}\n"
NOTHING = contextlib.nullcontext()
PACKAGE_FLAGS = "vectorized", "init_from", "compile", "capture_video", "track"  # A lone copy cannot serve these.
OPERATING_FLAGS = {  # These leave what is learned as it is, so a resumed run may change them.
    "run_dir", "resume", "allow_other_code", "checkpoint_every", "log_info", "capture_video", "track",
    "wandb_project_name", "wandb_entity", "save_model", "eval_every", "eval_episodes", "eval_max_steps", "evaluate",
    "threads", "num_workers", "compile", "cuda", "torch_deterministic",
}  # fmt: skip


class UserError(ValueError):
    """Something for the user to put right. The command line prints it without a traceback."""


class Diverged(UserError):
    """Training went non-finite, so its state must not replace the last checkpoint."""


def require_not_diverged(name: str, values: Tensor, step: int) -> None:
    if not np.isfinite(values.numpy(force=True)).all():
        raise Diverged(f"{name} went non-finite at step {step}: try a lower learning rate, or --max-grad-norm")


def require_finite(name: str, rows: np.ndarray, step: int) -> None:
    if not np.isfinite(rows).all():
        row, *feature = np.argwhere(~np.isfinite(rows))[0].tolist()
        culprit = f"observation{feature} is {rows[row, *feature]}" if feature else f"it is {rows[row]}"
        raise UserError(f"{name} went non-finite at step {step}: {culprit}. Mend the env, or cap it with np.clip")


def derive_seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def reseed(*key: int) -> None:
    """The global generators begin afresh at every tick, so their state needs no saving."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed)
    for generator in torch.default_generator, *torch.cuda.default_generators:  # torch.manual_seed is far slower.
        generator.manual_seed(seed)


def checked(flag: str, value: Any, hint: Any) -> Any:
    """A value from JSON as the type that `hint` names, if it is one and lies in its range."""
    origin, details = get_origin(hint), get_args(hint)
    if type(None) in details:
        return None if value is None else checked(flag, value, details[0])
    if origin is tuple and isinstance(value, list):
        return tuple(checked(flag, item, details[0]) for item in value)
    if hint is Path and isinstance(value, str):
        return Path(value).expanduser()
    if hint is int:  # A fork's own flag, which names no range.
        return checked(flag, value, Annotated[int, -(10**15), 10**15])
    if origin is Annotated and not isinstance(details[1], int | float):  # An option of tyro's.
        return checked(flag, value, details[0])
    if origin is Annotated:
        kind, low, high = details[:3]
        if not isinstance(value, int | float) or not low <= value <= high or kind(value) != value:
            raise UserError(f"{flag} must be a {'whole ' * (kind is int)}number from {low} to {high}, not {value!r}")
        return kind(value)
    if origin is Literal and value not in details:
        raise UserError(f"{flag} must be one of {details}, not {value!r}")
    if (origin or hint) in (bool, str, Path, dict, tuple) and not isinstance(value, origin or hint):
        raise UserError(f"{flag} must be a {hint.__name__}, not {value!r}")
    return value


def check_flags(given: JsonObject) -> JsonObject:
    """They pass through JSON first, so that they are what config.json will give back."""
    hints = get_type_hints(Args, globals(), include_extras=True)
    if unknown := given.keys() - hints.keys():
        raise UserError(f"the flags {sorted(unknown)} are unknown here: if a run has them, use the fork that made it")
    plain = json.loads(json.dumps(given, default=lambda x: x.tolist() if hasattr(x, "tolist") else os.fspath(x)))
    return {name: checked("--" + name.replace("_", "-"), value, hints[name]) for name, value in plain.items()}


def parse_args(argv: list[str]) -> Args:
    """Each group of flags goes to tyro as a TypedDict with optional keys, so only the typed flags come back."""
    tools: Any = tyro.constructors
    one_word = functools.partial(tools.PrimitiveConstructorSpec, nargs=1, is_instance=bool, str_from_instance=str)
    as_json = one_word(metavar="JSON", instance_from_str=lambda words: json.loads(words[0]))
    as_count = one_word(metavar="INT", instance_from_str=lambda words: float(words[0]))  # So that 1e6 is one.
    registry = tools.ConstructorRegistry()
    registry.primitive_rule(lambda info: as_count if info.type is int else None)
    as_tyro_sees_it = registry.get_struct_spec(tools.StructTypeInfo.make(Args, Args(), False))
    flags = {flag.name: flag for flag in as_tyro_sees_it.fields}
    groups, heading = defaultdict[str, JsonObject](dict), "Other"
    for name, hint in get_type_hints(Args, globals(), include_extras=True).items():
        if hint is ClassVar:
            heading = getattr(Args, name)
            continue
        values = f"default: {flags[name].default}" + (f"; reference: {REFERENCE[name]}" if name in REFERENCE else "")
        text = flags[name].helptext() if {"-h", "--help"} & set(argv) else None  # Finding it is slow.
        usage = tyro.conf.arg(help=text, help_behavior_hint=f"({values})")
        groups[heading][name] = Annotated[str, as_json, usage] if hint == JsonObject else Annotated[hint, usage]
    table: Any = TypedDict
    layout = table("Flags", {title: table(title, group, total=False) for title, group in groups.items()})
    no_prefixes = (tyro.conf.OmitArgPrefixes,)
    typed: Any = tyro.cli(layout, args=argv, description=Args.__doc__, registry=registry, config=no_prefixes)
    return Args(**{name: value for group in typed.values() for name, value in group.items()})


def resolve_args(typed: Args) -> Args:
    """The flags to go by: those given, and for the rest those of the run that is resumed, scored or fine-tuned."""
    if extras:
        typed = extras.vet_flags(typed)
    elif typed.num_workers > 1 or any(getattr(typed, name) for name in PACKAGE_FLAGS):
        raise UserError("one of these flags needs the onefile-rl package: run `pip install .` in a clone of it")
    folder = typed.resume or typed.evaluate
    if not folder or (typed.run_dir and not (folder / "config.json").exists()):
        typed = copy.copy(typed)
        typed.resume = None  # With --run-dir too, it may name a new run.
        return typed
    saved = read_run_file(folder / "config.json")["args"]
    given = typed.given | {name: saved[name] | getattr(typed, name) for name in ("env_kwargs", "eval_env_kwargs")}
    if extras:
        saved = extras.vet_saved_flags(folder, given)
    before = Args(**saved)
    variants = {
        "best",
        "sampled",
        "seed",
        "env_id",
        "env_kwargs",
        "eval_env_kwargs",
        "wrappers",
        "vectorized",
        "critic_only",
    }
    for name in given.keys() - OPERATING_FLAGS - (variants if typed.evaluate else {"total_timesteps"}):
        if given[name] != (value := getattr(before, name)):
            raise UserError(f"--{name.replace('_', '-')} {given[name]} contradicts the run's {value}: leave it out")
    return Args(**before.given | given)


def all_true(value: Any) -> bool:
    return all(map(all_true, value.values())) if isinstance(value, dict) else bool(np.asarray(value).all())


@dataclass
class Episode:
    number: int
    actions: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=100_000))  # A longer one cannot resume.
    length: int = 0
    total_reward: float = 0.0
    terms: JsonObject = field(default_factory=lambda: defaultdict(float))  # Sums of numbers in the steps' info.
    success: bool | None = None  # On the latest step, if the task tells.
    reached: bool = False  # Success on any step.
    ending: Literal["whole", "cut", "unstable"] | None = None

    def add_term(self, name: str, value: Any) -> None:
        if isinstance(value, (float, int, np.floating)):
            self.terms[name] += float(value)
        elif isinstance(value, dict):
            for key, part in value.items():
                self.add_term(f"{name}/{key}", part)
        elif hasattr(value, "shape") and math.prod(value.shape) == 1:
            self.add_term(name, value.item())


class Env:
    """One copy of the task. Each episode has a seed of its own, so its number and actions can play it again."""

    def __init__(self, args: Args, stream: int, cut_at: int = 0, **kwargs: Any) -> None:
        """Stream 0 of the seeds is for evaluation, and 1 + i for training env i. `cut_at` truncates episode 0."""
        self.args, self.stream, self.cut_at, self.skips = args, stream, cut_at, 0
        self.task = Features(make_env(args, **kwargs), args)
        self.spaces = self.task.spaces

    def reset(self, number: int, skips: int = 0) -> np.ndarray:
        for _ in range(skips + 1):
            self.obs, _ = self.task.reset(seed=derive_seed(self.args.seed, self.stream, number) % self.args.env_seeds)
        self.episode = Episode(number)
        return self.obs

    def take_turns(self, turn: int) -> np.ndarray:
        """Skip the episodes that the other copies play."""
        self.skips = self.args.num_envs - 1
        return self.reset(0, skips=turn)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        self.obs, reward, terminated, truncated, info = self.task.step(action)
        episode = self.episode
        episode.actions.append(action)
        episode.length += 1
        episode.total_reward += reward
        if terminated or truncated:
            episode.ending = "unstable" if "went_unstable" in info else "whole"
        elif episode.number == 0 and episode.length == self.cut_at:
            episode.ending, truncated = "cut", True
        if episode.success:  # It lasts only while each step says so.
            episode.success = False
        for key, value in info.items():
            if key in ("is_success", "success"):
                episode.success = all_true(value)
                episode.reached |= episode.success
            if str(key).startswith("reward") or key in self.args.log_info:
                episode.add_term(key, value)
        return self.obs, reward, terminated, truncated

    def step_and_reset(self, action: np.ndarray) -> tuple[Any, ...]:
        """-> the four results of `step`, the observation to act on next, and the episode if it has ended"""
        transition, episode = self.step(action), self.episode
        if episode.ending:
            self.reset(episode.number + 1, self.skips)
        return *transition, self.obs, episode if episode.ending else None

    def snapshot(self, _: object) -> tuple[Any, ...]:
        return self.episode.number, np.array(self.episode.actions), self.obs.tolist(), self.episode.total_reward

    def replay(self, snapshot: tuple[Any, ...]) -> tuple[np.ndarray, int, bool]:
        """MuJoCo's qpos and qvel are not its whole state, so play the episode again.  -> obs, length, whether exact"""
        number, actions, obs, total_reward = snapshot  # An older format has None for what it did not keep.
        self.reset(number)
        for action in itertools.takewhile(lambda _: not self.episode.ending, actions):
            self.step(action)
        is_exact = obs in (None, self.obs.tolist()) and total_reward in (None, self.episode.total_reward)
        if self.episode.ending or not is_exact:
            self.reset(number + 1)
        return self.obs, self.episode.length, is_exact


class Copies:
    """Copies of the task, stepped together. One whose episode ends is reset within the same step."""

    rows = slice(None)  # Each copy makes a transition at every step.

    def __init__(self, args: Args, cuts: list[int]) -> None:
        self.workers = extras.start_workers(args, cuts) if extras and args.num_workers > 1 else None
        own_cuts = cuts[: self.workers.first] if self.workers else cuts
        self.envs = [Env(args, 1 + index, cut_at) for index, cut_at in enumerate(own_cuts)]
        self.sample, self.count = self.envs[0], len(cuts)

    def call(self, method: Callable[[Env, Any], Any], arguments: Any) -> list[Any]:
        """Call a method of every copy, each with its own argument."""
        if self.workers:
            return self.workers.call(method, self.envs, arguments)
        return list(map(method, self.envs, arguments, strict=True))

    def reset(self) -> np.ndarray:
        """Copies that ignore their seeds start alike, and would walk the same sequence. So they take turns at it."""
        first, obs = (np.array(self.call(Env.reset, [0] * self.count)) for _ in range(2))
        same_under_other_seeds, varies_under_one_seed = (first == first[0]).all(axis=0), (first != obs).any(axis=0)
        if (same_under_other_seeds & varies_under_one_seed).any():
            return np.array(self.call(Env.take_turns, range(self.count)))
        return obs

    def step(self, actions: np.ndarray) -> tuple[list[np.ndarray], dict[int, Any]]:
        """-> [next_obs, rewards, terminated, truncated, the observations to act on], the episodes that have ended"""
        *columns, episodes = zip(*self.call(Env.step_and_reset, actions), strict=True)
        return list(map(np.array, columns)), {index: episode for index, episode in enumerate(episodes) if episode}

    def snapshots(self) -> list[Any]:
        snapshots = self.call(Env.snapshot, [None] * self.count)
        return [(number, torch.from_numpy(actions), *rest) for number, actions, *rest in snapshots]

    def restore(self, snapshots: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """-> the observations, and whether each begins an episode"""
        snapshots = [(number, actions.numpy().copy(), *rest) for number, actions, *rest in snapshots]
        obs, lengths, are_exact = map(np.array, zip(*self.call(Env.replay, snapshots), strict=True))
        if not are_exact.all():
            print("warning: the env did not replay exactly, so it resumes with fresh episodes", file=sys.stderr)
        return obs, lengths == 0

    def close(self) -> None:
        for env in self.envs:
            env.task.close()
        if self.workers:
            self.workers.close()


class Envs:
    """The training envs, as tensors that have been checked and counted."""

    def __init__(self, args: Args, cuts: list[int]) -> None:
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.source = extras.open_batch(args) if extras and args.vectorized else Copies(args, cuts)
        self.spaces, self.global_step, self.episodes_ended = Spaces(*self.source.sample.spaces), 0, 0
        self.on_step: Callable[[np.ndarray, np.ndarray, dict[int, Any]], None] = lambda *_: None
        self.observe(self.source.reset(), starts=np.ones(len(cuts), bool))
        reseed(args.seed)  # Making an env may have seeded the generators.
        self.torch_seed = derive_seed(args.seed)

    def observe(self, obs: np.ndarray, starts: np.ndarray) -> None:
        require_finite("an observation", obs, self.global_step)
        self.obs, self.starts = torch.from_numpy(obs).to(self.device), torch.from_numpy(starts).to(self.device)

    def step(self, actions: Tensor) -> list[Tensor]:
        """-> next_obs, rewards, terminated, truncated, all from before any reset. Act on `self.obs` next.

        They follow from obs[self.rows] and actions[self.rows]. That is every row in order, unless a batched env has
        spent this step on resetting some: each of those repeats another's transition, marked as truncated.
        """
        step = self.global_step + len(actions)
        require_not_diverged("the policy's action", actions, step)
        (next_obs, rewards, terminated, truncated, obs), episodes = self.source.step(actions.numpy(force=True))
        require_finite("an observation", next_obs, step)
        require_finite("a reward", rewards, step)
        self.global_step, self.rows = step, self.source.rows
        self.episodes_ended += len(episodes)
        self.on_step(next_obs, rewards, episodes)
        self.observe(obs, starts=terminated | truncated)
        torch.default_generator.manual_seed(self.torch_seed + step)  # An env may have seeded it.
        return [torch.from_numpy(array).to(self.device) for array in (next_obs, rewards, terminated, truncated)]

    def close(self) -> None:
        self.source.close()

    def state_dict(self) -> JsonObject:
        counts = {"global_step": self.global_step, "episodes_ended": self.episodes_ended}
        return counts | {"episodes": self.source.snapshots()}

    def load_state_dict(self, state: JsonObject) -> None:
        self.global_step, self.episodes_ended = state["global_step"], state["episodes_ended"]
        self.observe(*self.source.restore(state["episodes"]))


# A fork's state may come to hold one of NumPy's numbers long after the first save.
NUMPY_NUMBERS: list[Any] = [np.dtype, np.float64().__reduce__()[0], *(type(np.dtype(code)) for code in "?ilfd")]
torch.serialization.add_safe_globals(NUMPY_NUMBERS)


def write_run_file(path: Path, content: JsonObject) -> None:
    """Write beside the file and then swap, so that a kill or a full disk leaves the old one good."""
    content = content | {"format_version": FORMAT_VERSION, "algorithm": ALGORITHM}
    partial = path.with_suffix(".partial")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(partial.unlink, missing_ok=True)
        with partial.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2, default=str).encode() + b"\n")
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        if path.suffix == ".pt" and (kinds := torch.serialization.get_unsafe_globals_in_checkpoint(partial)):
            raise UserError(f"TrainState cannot be saved with {', '.join(kinds)}: use tensors and plain values")
        partial.replace(path)


def read_run_file(path: Path) -> JsonObject:
    def load() -> JsonObject:
        is_json = path.suffix == ".json"
        return json.loads(path.read_bytes()) if is_json else torch.load(path, "cpu", weights_only=True, mmap=True)

    content = extras.read(path, load) if extras else load()
    if (content["algorithm"], content["format_version"]) != (ALGORITHM, FORMAT_VERSION):
        raise UserError(f"{path} is of another algorithm or release: to open older runs, `pip install .` in a clone")
    return content


def rebuild_policy(record: JsonObject, args: Args) -> Agent:
    with torch.random.fork_rng(devices=[]):
        policy = Agent(args, Spaces(*record["spaces"])).requires_grad_(False).eval()
    with extras.checking_policy(policy, record) if extras else NOTHING:
        policy.load_state_dict(record["agent"])
    policy.reset()
    return policy


def load_policy(run_dir: str | Path, best: bool = False) -> Agent:
    """A module from raw, flattened observations [B, obs_dim] to deterministic actions in the task's units."""
    flags = read_run_file(Path(run_dir, "config.json"))["args"]
    args = Args(**{name: value for name, value in flags.items() if name in Args.__annotations__})
    return rebuild_policy(read_run_file(Path(run_dir, "best_policy.pt" if best else "policy.pt")), args)


def evaluation_envs(args: Args, count: int, cleanup: contextlib.ExitStack) -> list[Env]:
    """Copy i begins i episodes on, so that the copies play different ones even if they ignore their seeds."""
    reseed(args.seed)
    envs = [Env(args, 0, **args.eval_env_kwargs) for _ in range(min(count, 32))]
    for index, env in enumerate(envs):
        cleanup.enter_context(env.task)
        for _ in range(index):
            env.reset(0)
    return envs


def play(policy: Agent, envs: list[Env], first: int, sampled: bool = False, skips: int = 0) -> Iterator[None]:
    """Play episode `first` and those after it, one in each env, pausing before each step. The batch never shrinks."""
    for number, env in enumerate(envs, start=first):
        env.reset(number, skips)
    policy.reset()
    while not all(env.episode.ending for env in envs):
        yield
        with torch.inference_mode():
            obs = np.array([env.obs[: env.spaces.obs_dim] for env in envs])
            actions = policy(torch.from_numpy(obs), sampled).numpy()
        for env, action in zip(envs, actions, strict=True):
            if not env.episode.ending:
                env.step(action)


def evaluate(record: JsonObject, envs: list[Env], args: Args, each_step: Callable[[], None]) -> JsonObject:
    policy, episodes = rebuild_policy(record, args), []
    time_limit = envs[0].task.spec and envs[0].task.spec.max_episode_steps
    max_steps = time_limit or args.eval_max_steps or max(10_000, 2 * record["longest_episode"])
    reseed(args.seed)
    for first in range(0, args.eval_episodes, len(envs)):
        group = envs[: args.eval_episodes - first]
        skips = len(envs) - 1 if first else 0  # Past the episodes that the other copies have just played.
        for length, _ in enumerate(play(policy, group, first, args.sampled, skips)):
            each_step()
            require_finite("an evaluation observation", np.array([env.obs for env in group]), record["global_step"])
            if length == max_steps:
                break
        episodes += [env.episode for env in group]
    returns, endings = np.array([each.total_reward for each in episodes]), [each.ending for each in episodes]
    require_finite("an evaluation reward", returns, record["global_step"])
    name = "eval_return" if set(endings) == {"whole"} else "eval_partial_return"
    scores = {name: returns.mean().item(), f"{name}_std": returns.std().item()}
    if any(each.success is not None for each in episodes):
        scores["success_rate"] = sum(bool(each.success) for each in episodes) / len(episodes)
        scores["reached_rate"] = sum(each.reached for each in episodes) / len(episodes)
    if "unstable" in endings:
        scores["unstable_rate"] = endings.count("unstable") / len(episodes)
    return scores


def describe(scores: JsonObject, args: Args) -> str:
    (name, mean), (_, std), *rates = scores.items()
    text = f"{name} {mean:.2f} +/- {std:.2f} over {args.eval_episodes} episodes"
    return text + "".join(f", {name.replace('_', ' ')} {rate:.0%}" for name, rate in rates)


def evaluate_saved(folder: Path, typed: Args) -> None:
    args = resolve_args(typed)
    args.eval_env_kwargs |= typed.env_kwargs | typed.eval_env_kwargs  # What is typed now beats what was saved.
    args.eval_episodes, args.capture_video = args.eval_episodes or Args.eval_episodes, typed.capture_video
    torch.set_num_threads(args.threads)
    record = read_run_file(folder / ("best_policy.pt" if args.best else "policy.pt"))
    is_one_copy = read_run_file(folder / "config.json")["args"]["eval_episodes"] == 0  # There may be no second.
    with extras.evaluating(folder, args, record) if extras else NOTHING, contextlib.ExitStack() as cleanup:
        envs = evaluation_envs(args, 1 if is_one_copy else args.eval_episodes, cleanup)
        print(describe(evaluate(record, envs, args, each_step=lambda: None), args))


class Run:
    """What happens between updates: logging, saving, evaluating and stopping."""

    def __init__(self, args: Args, state: TrainState, eval_envs: list[Env], folder: Path) -> None:
        self.args, self.state, self.envs, self.eval_envs = args, state, state.envs, eval_envs
        self.name, self.folder = folder, folder.resolve()  # An env may move the working folder.
        self.config: JsonObject = read_run_file(folder / "config.json") if args.resume else {"cwd": os.getcwd()}
        self.episodes: list[list[float]] = []  # The columns of episodes.csv, and the success or NaN.
        self.evaluation: JsonObject = {"global_step": 0, "best_return": None, "scores": {}}  # The latest.
        self.began, self.unstable_episodes = time.monotonic(), 0
        self.stop_signal, self.signalled_at = 0, math.inf
        self.on_log: Callable[[JsonObject, int], None] = lambda *_: None

    def restore(self) -> None:
        """Networks, optimisers and tensors are restored in place, since other attributes refer to them."""
        saved = read_run_file(self.folder / "checkpoint.pt")
        for name, value in saved["state"].items():
            live: Any = getattr(self.state, name, None)
            if hasattr(live, "load_state_dict"):  # An optimiser would hold on to the file, which is mapped.
                live.load_state_dict(copy.deepcopy(value) if isinstance(live, torch.optim.Optimizer) else value)
            elif isinstance(live, Tensor) and isinstance(value, Tensor):
                live.data = value.detach().to(live.device, copy=True)
            else:
                setattr(self.state, name, copy.deepcopy(value))
        self.episodes, self.unstable_episodes = saved["episodes"].tolist(), saved["unstable_episodes"]
        self.began = time.monotonic() - saved["seconds"]
        if (self.folder / "evaluation.json").exists():  # It may be later than the checkpoint.
            self.evaluation = read_run_file(self.folder / "evaluation.json")

    def open_logs(self, cleanup: contextlib.ExitStack) -> None:
        """Whatever they hold from after the checkpoint is dropped, being about to happen again."""
        self.last_tick = step = self.envs.global_step
        self.last_evaluated = min(step, self.evaluation["global_step"])
        self.csv = cleanup.enter_context((self.folder / "episodes.csv").open("w", buffering=1, newline="\n"))
        self.csv.write("global_step,return,length,seconds\n" + "".join(CSV_ROW.format(*row) for row in self.episodes))
        self.writer = cleanup.enter_context(SummaryWriter(self.folder, purge_step=step + 1, flush_secs=10))
        self.bar = cleanup.enter_context(tqdm(total=self.args.budget, initial=step, unit_scale=True, disable=None))
        self.envs.on_step = lambda _obs, _rewards, episodes: self.log_episodes(episodes)

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def recent_return(self) -> float | None:
        return statistics.fmean(row[1] for row in self.episodes[-100:]) if self.episodes else None

    def log(self, values: JsonObject, step: int | None = None) -> None:
        """Add a point to each curve. The keys are TensorBoard's tags."""
        numbers = {tag: value.item() if isinstance(value, Tensor) else float(value) for tag, value in values.items()}
        for tag, number in numbers.items():
            self.writer.add_scalar(tag, number, step or self.envs.global_step)
        self.on_log(numbers, step or self.envs.global_step)

    def log_episodes(self, episodes: dict[int, Episode]) -> None:
        step, count = self.envs.global_step, self.args.num_envs
        for index, episode in episodes.items():
            self.unstable_episodes += episode.ending == "unstable"
            if episode.ending != "whole":
                continue
            success = math.nan if episode.success is None else episode.success
            self.episodes.append([step, episode.total_reward, episode.length, self.seconds(), success])
            self.csv.write(CSV_ROW.format(*self.episodes[-1]))
            stride = min(10, math.ceil(self.args.budget / 100_000))
            if index >= 64 or (step // count) % stride >= episode.length:
                continue  # A point costs more than a step, so many envs, and a long run's short episodes, are sampled.
            values = {"charts/episodic_return": episode.total_reward, "charts/episodic_length": episode.length}
            values |= {f"info/{key}": total for key, total in episode.terms.items()}
            if episode.success is not None:
                values["charts/success_rate"] = statistics.fmean(row[4] == 1 for row in self.episodes[-100:])
            self.log(values, step - count + 1 + index)  # TensorBoard keeps one point for each step.

    def policy_record(self) -> JsonObject:
        """The probe is a few observations and their actions, which show whether a network is the one that was saved."""
        policy = copy.deepcopy(self.state.agent).cpu().requires_grad_(False)
        obs = self.envs.obs[:8, : self.envs.spaces.obs_dim].cpu().clone()
        policy.eval().reset()
        longest = int(max((row[2] for row in self.episodes), default=0))
        record = {"global_step": self.envs.global_step, "longest_episode": longest, "spaces": tuple(self.envs.spaces)}
        return record | {"agent": policy.state_dict(), "probe": (obs, policy(obs))}

    def save(self) -> None:
        state = {}
        for name, value in vars(self.state).items():
            for weight in value.parameters() if isinstance(value, nn.Module) else []:
                require_not_diverged(f"a weight of {name}", weight, self.envs.global_step)
            state[name] = value.state_dict() if hasattr(value, "state_dict") else value
        self.writer.flush()
        policy, episodes = self.policy_record(), torch.tensor(self.episodes, dtype=torch.float64)
        progress = {"episodes": episodes, "unstable_episodes": self.unstable_episodes, "seconds": self.seconds()}
        write_run_file(self.folder / "checkpoint.pt", {"state": state, "policy": policy} | progress)
        write_run_file(self.folder / "policy.pt", policy)

    def evaluate(self) -> None:
        record, best = self.policy_record(), self.evaluation["best_return"]
        scores = evaluate(record, self.eval_envs, self.args, each_step=self.stop_if_asked)
        name, score = next(iter(scores.items()))
        curve = "eval/episodic_return" if name == "eval_return" else "eval/partial_return"
        self.log({curve: score} | {f"eval/{name}": rate for name, rate in scores.items() if name.endswith("_rate")})
        self.writer.flush()
        if "unstable_rate" not in scores and (best is None or score > best):
            best = score
            write_run_file(self.folder / "best_policy.pt", record)
        self.last_evaluated = self.envs.global_step
        self.evaluation = {"global_step": self.last_evaluated, "best_return": best, "scores": scores}
        write_run_file(self.folder / "evaluation.json", self.evaluation)

    def crossed(self, interval: int, since: int) -> bool:
        """Whether a multiple of `interval` transitions has been passed since that step. Never, for 0."""
        return interval > 0 and self.envs.global_step // interval > since // interval

    def tick(self) -> None:
        """Call this only where the state is whole: it is all that a resumed run will have."""
        args, step = self.args, self.envs.global_step
        is_last = step >= args.budget
        if self.crossed(1000, self.last_tick) or self.last_tick < args.budget <= step:
            self.log({"charts/SPS": step / self.seconds()})
            self.bar.set_postfix({"return": self.recent_return()}, refresh=False)
            self.bar.update(step - self.bar.n)
        if self.crossed(args.checkpoint_every, self.last_tick) or is_last:
            self.save()
        needs_final_score = is_last and self.evaluation["global_step"] != step
        if self.eval_envs and (self.crossed(args.eval_every, self.last_evaluated) or needs_final_score):
            self.evaluate()
        if not is_last:
            self.stop_if_asked()
        self.last_tick = step
        reseed(args.seed, 1 + step)

    def catch_signals(self, cleanup: contextlib.ExitStack) -> None:
        for number in signal.Signals:
            is_free = signal.getsignal(number) == signal.SIG_DFL  # Under nohup, for one, SIGHUP stays ignored.
            if number.name in ("SIGINT", "SIGTERM") or (number.name in RARER_SIGNALS and is_free):
                previous = signal.signal(number, self.on_signal)
                cleanup.callback(signal.signal, number, previous)

    def on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and time.monotonic() > self.signalled_at + 1:  # `timeout` sends one Ctrl-C twice.
            os._exit(128 + number)
        self.stop_signal, self.signalled_at = number, min(self.signalled_at, time.monotonic())

    def stop_if_asked(self) -> None:
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)

    def finish(self) -> None:
        summary = {"global_step": self.envs.global_step, "seconds": self.seconds(), "eval_return": None}
        summary["train_return"] = self.recent_return()
        if self.unstable_episodes:
            summary["unstable_episodes"] = self.unstable_episodes
        scores = self.evaluation["scores"] if self.evaluation["global_step"] == self.envs.global_step else {}
        write_run_file(self.folder / "summary.json", summary | scores)
        self.bar.close()
        if scores:
            print(describe(scores, self.args))


def new_folder(args: Args) -> Path:
    name = "__".join(re.sub(r"[^A-Za-z0-9_.-]", "-", part)[:80] for part in (args.env_id, args.exp_name))
    second = int(time.time())
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{name}__{args.seed}__{second}")).mkdir(parents=True)
            return folder
        second += 1


def claim_folder(args: Args, cleanup: contextlib.ExitStack) -> Path:
    """The run's folder, locked against other writers. It holds either no run, or the one that `args` resumes."""
    folder = args.resume or args.run_dir or new_folder(args)
    folder.mkdir(parents=True, exist_ok=True)
    cleanup.enter_context(filelock.FileLock(folder.resolve() / ".lock", timeout=0))
    if not args.resume and (folder / "config.json").exists():
        raise UserError(f"{folder} already holds a run: continue it with --resume, or choose another --run-dir")
    for name in "summary.json", "episodes.csv", "checkpoint.pt", "policy.pt", "best_policy.pt", SCRIPT.name:
        if not args.resume and (folder / name).exists():
            raise UserError(f"the run would overwrite {folder / name}: choose another --run-dir")
    return folder


@contextlib.contextmanager
def open_run(args: Args) -> Iterator[Run]:
    """Build the state, open the folder and restore what it holds. However the run ends, save what is sound."""
    home = Path.cwd()  # An env may move the working folder, so each `chdir` below comes back to this one.
    with contextlib.chdir(home), extras.training(args) if extras else NOTHING, contextlib.ExitStack() as cleanup:
        torch.set_num_threads(args.threads)
        torch.empty(30_000_000, dtype=torch.uint8)  # Once glibc has freed a large block, it reuses memory: faster.
        torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which a CPU handles very slowly.
        cleanup.callback(torch.set_flush_denormal, False)
        reseed(args.seed)
        fill_in_flags(args)
        state = TrainState(args, cleanup.enter_context(contextlib.closing(Envs(args, first_cuts(args)))))
        eval_envs = evaluation_envs(args, args.eval_episodes, cleanup)
        if args.torch_deterministic and state.envs.device.type == "cuda":  # Else its sums come in any order.
            torch.use_deterministic_algorithms(True, warn_only=True)
            cleanup.callback(torch.use_deterministic_algorithms, False)

        with contextlib.chdir(home):
            has_begun = bool(args.resume and any(args.resume.glob("*.pt")))
            if extras and args.init_from and not has_begun:
                extras.load_networks(args, state)
            with extras.claiming(args) if extras else NOTHING:
                folder = claim_folder(args, cleanup)
            run = Run(args, state, eval_envs, folder)
            with extras.opening(run, has_begun) if extras else NOTHING:
                if has_begun:
                    run.restore()
        (run.folder / "summary.json").unlink(missing_ok=True)
        flags = asdict(args) | {"run_dir": None, "resume": None, "allow_other_code": False}
        write_run_file(run.folder / "config.json", run.config | {"script": SCRIPT.name, "args": flags})
        run.open_logs(cleanup)
        if threading.current_thread() is threading.main_thread():
            run.catch_signals(cleanup)
        if not has_begun:
            (run.folder / SCRIPT.name).write_bytes(SOURCE)
            run.save()

        tqdm.write(f"{ALGORITHM.upper()} on {args.env_id} ({run.envs.device}), {args.budget} steps")
        tqdm.write(f"folder: {run.name}, resumed at step {run.last_tick}" if has_begun else f"folder: {run.name}")
        tqdm.write(f"curves: tensorboard --logdir {shlex.quote(str(run.name))}")
        with extras.watching(run) if extras else NOTHING:
            try:
                run.tick()  # A checkpoint comes before its evaluation, so one may be owed.
                yield run
            except BaseException as error:
                if not isinstance(error, Diverged):  # What was collected and not yet learned from is lost.
                    run.save()
                    command = shlex.join([sys.executable, str(SCRIPT), "--resume", str(run.name)])
                    run.bar.write(f"Saved at step {run.envs.global_step}. Resume with:\n{command}")
                raise
            run.finish()


def main() -> None:
    try:
        with extras.main() if extras else NOTHING, tempfile.TemporaryDirectory() as cache:
            args = parse_args(sys.argv[1:] if SOURCE else [])  # A notebook's arguments are its kernel's.
            del sys.argv[1:]  # An env may parse them too.
            if not args.compile:
                os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)  # Or torch leaves a folder behind, even unused.
            if args.evaluate:
                evaluate_saved(args.evaluate, args)
            else:
                train(args)
    except UserError as error:
        sys.exit(f"error: {error}")


sys.path.append("")  # The working folder, for the user's own tasks and wrappers.
extras = None  # Explanations, and what only some runs need. `Script` is all that the package learns of this file.
with contextlib.suppress(ModuleNotFoundError):
    from onefile_rl.extras.seam import Extras, Script

    extras = Extras(Script(
        ALGORITHM, FORMAT_VERSION, SCRIPT, SOURCE, REFERENCE, OPERATING_FLAGS, UserError, Args, Env, make_env,
        read_run_file, write_run_file, rebuild_policy, play,
    ))  # fmt: skip

if __name__ == "__main__":
    main()

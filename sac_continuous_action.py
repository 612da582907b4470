# /// script
# requires-python = ">=3.14"
# dependencies = [
#   "filelock>=4.7", "gymnasium[mujoco]>=1.4,<2", "mujoco>=3.8,<4.3", "numpy>=2.6",
#   "tensorboard>=2.22", "torch>=2.16", "tqdm>=4.67", "tyro>=1.0.17,<2",
# ]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018) for continuous actions, in one file.

    python sac_continuous_action.py --env-id Hopper-v5
    python sac_continuous_action.py --preset reference --prioritized-replay
    python sac_continuous_action.py --resume runs/<folder>

Sections: 1 flags, 2 the task and its scaling, 3 networks, 4 maths, replay and updating, 5 training. All that decides
what is learned is in those: `train` calls `collect` and `update`. Section 6, the runtime, can stay unread.

`--preset reference` is the textbook's SAC, and REFERENCE lists where the default departs from it.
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
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

with contextlib.suppress(ImportError):  # Torch would load it later, which crashes once MuJoCo has loaded OSMesa.
    import triton  # noqa: F401

ALGORITHM = "sac"
SCRIPT = Path(globals().get("__file__", "notebook.py")).resolve()

# ======== 1. Flags ========

Count = Annotated[int, 1, 10**12]  # The two numbers are the lowest and highest values allowed.
Whole = Annotated[int, 0, 10**12]
Size = Annotated[int, 1, 4096]
Fraction = Annotated[float, 0, 1]
NonNegative = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-30, 1e30]
Real = Annotated[float, -1e30, 1e30]
JsonObject = dict[str, Any]


@dataclass(init=False)
class Args:
    """Train a SAC agent."""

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

    TARGET: ClassVar = "Target and temperature"
    gamma: Fraction = 0.995  # Discount per step, in the targets and in the rewards' scale.
    n_step: Annotated[int, 1, 100] = 3  # Rewards summed in a critic's target before it bootstraps.
    atoms: Size = 101  # A critic gives the chances of this many returns. With 1 it gives Q, and its loss is a square.
    pessimism: Fraction = 0.0  # 0 takes the mean of the two critics, and 1 the smaller.
    tau: Annotated[float, 1e-30, 1] = 0.04  # How far the target critics move towards the critics at a time.
    target_network_frequency: Count = 1  # Critic updates between moves of the targets.
    autotune: bool = True  # Learn the temperature alpha, steering the policy's entropy to its target.
    alpha: NonNegative = 0.2  # The temperature under --no-autotune, in the task's own rewards.
    alpha_init: Positive = 0.01  # The temperature's first value under --autotune, in scaled rewards.
    target_entropy: Real | None = None  # The entropy to steer to; left out, entropy-per-dim x the action dimension.
    entropy_per_dim: Real = -0.5  # The target entropy for each dimension of the action.
    entropy_drop: NonNegative = 1.0  # With --anneal-lr, entropy-per-dim falls by this over the budget.

    UPDATE: ClassVar = "Update"
    num_envs: Size = 8  # Copies of the task. Left out, it is lower for very long episodes.
    updates_per_step: Annotated[float, 1e-6, 1000] = 0.25  # Critic updates per transition.
    policy_frequency: Size = 2  # Critic updates between the actor's turns.
    actor_catch_up: bool = False  # In its turn the actor makes policy-frequency updates, not one.
    learning_starts: Whole = 5000  # Transitions before the first update. A new policy acts at random until then.
    warm_up_hold: Size = 20  # Meanwhile each env repeats one dimension of its action for about this many steps.
    noise_hold: Size = 16  # After that, it repeats the policy's noise for up to this many steps.
    batch_size: Annotated[int, 1, 10**6] = 256  # Transitions per update.
    policy_lr: NonNegative = 1e-3  # Adam's step size for the actor.
    q_lr: NonNegative = 1e-3  # Adam's step size for the critics and the temperature.
    anneal_lr: bool = True  # Lower the actor's and the critics' learning rates linearly to 0 over the budget.
    adam_beta2: Annotated[float, 0, 0.999999] = 0.99  # How slowly Adam forgets the size of the gradients.
    max_grad_norm: NonNegative = 0.0  # Scale the actor's and the critics' gradients down to this norm; 0 turns it off.

    REPLAY: ClassVar = "Replay"
    buffer_size: Count = 1_000_000  # Transitions that the replay buffer holds, at most the budget.
    recency: Annotated[float, 0, 10] = 1.0  # Sample new transitions more often than old ones; 0 samples uniformly.
    clear_buffer_every: Whole = 0  # Transitions between clearings, which keep the newest batch-size; 0 never clears.
    prioritized_replay: bool = False  # Sample transitions by the size of their TD errors, not by their age.
    priority_exponent: Fraction = 0.6  # 0 samples uniformly, 1 in proportion to the error.
    importance_exponent: Fraction = 0.4  # How much of that bias the weights undo at first; it rises to 1.

    NETWORK: ClassVar = "Network"
    hidden_sizes: tuple[Size, ...] = (128, 128)  # Widths of the actor's hidden layers.
    critic_width: Annotated[int, 1, 64] = 2  # The critics' are this many times as wide.
    bfloat16: bool = True  # Critics with several atoms multiply in bfloat16, on a CPU or GPU where that is fast.
    critic_layer_norm: bool = True  # Normalise the critics' hidden layers before their activation.
    action_emphasis: Positive = 2.5  # The critics multiply actions by this, and divide observations by it.
    log_std_init: Annotated[float, -4.99, 1.99] = -1.5  # The policy's log standard deviation at the start, roughly.

    SCALING: ClassVar = "Scaling"
    obs_history: Size = 1  # Observe this many last observations, and the actions between them.
    norm_obs: bool = True  # Standardise observations with running statistics.
    obs_clip: Positive | None = None  # If set, standardise by the plain mean and std, and clip at this.
    norm_reward: bool = True  # Divide rewards by the standard deviation of their discounted sum.
    reward_clip: Positive | None = None  # Clip scaled rewards at this.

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
    def budget(self) -> int:
        """--total-timesteps, rounded up to whole steps of all envs."""
        return math.ceil(self.total_timesteps / self.num_envs) * self.num_envs


REFERENCE = {  # --preset reference
    "gamma": 0.99,
    "n_step": 1,
    "atoms": 1,
    "pessimism": 1.0,
    "tau": 0.005,
    "alpha_init": 1.0,
    "entropy_per_dim": -1.0,
    "entropy_drop": 0.0,
    "num_envs": 1,
    "updates_per_step": 1.0,
    "actor_catch_up": True,
    "warm_up_hold": 1,
    "noise_hold": 1,
    "policy_lr": 3e-4,
    "anneal_lr": False,
    "adam_beta2": 0.999,
    "recency": 0.0,
    "hidden_sizes": (256, 256),
    "critic_width": 1,
    "critic_layer_norm": False,
    "action_emphasis": 1.0,
    "norm_obs": False,
    "obs_clip": 10.0,  # The clips are for --norm-obs and --norm-reward, if you add them.
    "norm_reward": False,
    "reward_clip": 10.0,
}

# ======== 2. The task and its scaling ========
# Shapes: T steps, N envs, B samples, F features of an observation, A dimensions of an action, K atoms.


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
    """Divides rewards by the std of their discounted sum. That is linear, so the best policy stays the task's own.

    The std covers the whole run, because the buffer still replays old rewards.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.gamma = args.gamma
        self.clip = args.reward_clip if args.norm_reward else None
        self.running: Tensor = nn.Buffer(torch.zeros(args.num_envs, dtype=torch.float64))  # Each env's sum.
        self.statistics = Normalizer(1, clip=math.inf)

    def forward(self, rewards: Tensor) -> Tensor:
        scaled = (rewards * self.statistics.scale).float()
        return scaled.clamp(-self.clip, self.clip) if self.clip else scaled

    def update(self, rewards: Tensor, ended: Tensor) -> None:
        """Both [T, N]."""
        sums = []
        for reward, goes_on in zip(rewards, ended.logical_not(), strict=True):
            sums.append(self.running + reward)
            self.running = self.gamma * sums[-1] * goes_on
        self.statistics.update(torch.stack(sums)[..., None])


class ReturnRange(nn.Module):
    """The largest size that a discounted sum of rewards has had, or would have had without the time limit.

    Targets look past that limit. So a sum runs on into the next episode, and a gain that was cut off counts as endless.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.gamma = args.gamma
        self.running = nn.Buffer(torch.zeros(args.num_envs, dtype=torch.float64))  # Each env's sum.
        self.last_rewards = nn.Buffer(torch.zeros_like(self.running))
        self.largest = nn.Buffer(torch.zeros((), dtype=torch.float64))

    def update(self, rewards: Tensor, terminated: Tensor, truncated: Tensor) -> None:
        """All [N]."""
        sums = self.running + rewards
        steady = torch.minimum(rewards, self.last_rewards)  # A bonus for the last step would not go on.
        endless = truncated * steady / max(1 - self.gamma, 1e-3)
        self.largest.clamp_(min=torch.maximum(sums.abs(), endless).max())
        self.running.copy_(self.gamma * sums * terminated.logical_not())
        self.last_rewards.copy_(rewards)


class ActionScaler(nn.Module):
    """Flat actions [B, A] in [-1, 1] -> the task's shape and bounds."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.shape = spaces.action_shape
        exact = torch.tensor([spaces.low, spaces.high], dtype=torch.float64)
        low, high = exact.float()
        low = torch.where(low < exact[0], low.nextafter(high), low)  # Rounding must not carry a bound outwards.
        high = torch.where(high > exact[1], high.nextafter(low), high)
        if not (high - low < 1e30).all():
            raise UserError("SAC needs finite action bounds: give the task a bounded Box, or use PPO")
        self.low, self.high = nn.Buffer(low, persistent=False), nn.Buffer(high, persistent=False)
        self.centre = nn.Buffer((high + low) / 2, persistent=False)
        self.radius = nn.Buffer((high - low) / 2, persistent=False)

    def forward(self, actions: Tensor) -> Tensor:
        actions = torch.addcmul(self.centre, self.radius, actions)  # centre + radius × actions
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
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1])).float()  # In case an env changed the default.


class Agent(nn.Module):
    """The policy: a = tanh(u), u ~ N(mean, exp(log_std)). Actions are rescaled only on their way to the env."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces
        self.actor = mlp(spaces.obs_dim, *args.hidden_sizes, 2 * len(spaces.low))
        share_of_range = (args.log_std_init - LOG_STD_MIN) / (LOG_STD_MAX - LOG_STD_MIN)
        self.offset = math.atanh(2 * share_of_range - 1)  # With it, an output of 0 means log_std_init.
        self.normalize = Normalizer(spaces.width, args.obs_clip if args.norm_obs else math.inf)
        self.to_task_units = ActionScaler(spaces)

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log_std of u. A tanh bounds log_std, since a clamp would stop its gradient."""
        mean, raw = self.actor(obs[..., : self.spaces.obs_dim]).chunk(2, dim=-1)
        half_range = (LOG_STD_MAX - LOG_STD_MIN) / 2
        return mean, LOG_STD_MIN + half_range * (torch.tanh(raw + self.offset) + 1)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities."""
        mean, log_std = self.gaussian(obs)
        return squashed_gaussian(mean, log_std, torch.randn_like(mean))

    def act(self, obs: Tensor, noise: Tensor | float) -> Tensor:
        mean, log_std = self.gaussian(obs)
        return torch.tanh(mean + log_std.exp() * noise)

    def reset(self, starts: Tensor | None = None) -> None:
        """An episode begins in these rows of the batch, or in all. A policy with a memory would clear it here."""

    def forward(self, raw_obs: Tensor, sampled: bool = False) -> Tensor:
        """The policy as it is deployed: raw observations in, actions in the task's units out."""
        obs = self.normalize(nn.functional.pad(raw_obs, (0, self.spaces.critic_only_dim)))  # Zeros that nothing reads.
        noise = torch.randn(len(obs), len(self.spaces.low), dtype=obs.dtype, device=obs.device) if sampled else 0.0
        return self.to_task_units(self.act(obs, noise))


def has_fast_bfloat16(device: torch.device) -> bool:
    """Elsewhere it is emulated, and far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


class Critics(nn.Module):
    """Two estimates of the return from (s, a). Each gives the logits of K atoms, or with K = 1, Q itself."""

    def __init__(self, args: Args, spaces: Spaces, device: torch.device) -> None:
        super().__init__()
        widths = [args.critic_width * width for width in args.hidden_sizes]
        self.q1 = mlp(spaces.width + len(spaces.low), *widths, args.atoms, layer_norm=args.critic_layer_norm)
        self.q2 = mlp(spaces.width + len(spaces.low), *widths, args.atoms, layer_norm=args.critic_layer_norm)
        self.emphasis = args.action_emphasis  # Keeps a few action inputs from drowning among many observations.
        self.rounds = args.bfloat16 and args.atoms > 1 and has_fast_bfloat16(device)  # Q itself needs more digits.
        self.weights = list(self.to(device).parameters())  # Finding them for every move of the targets would be slow.

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """-> [2, B, K]"""
        inputs = torch.cat([obs / self.emphasis, actions * self.emphasis], dim=-1)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.rounds):
            outputs = [self.q1(inputs), self.q2(inputs)]
        return torch.stack(outputs).float()


# ======== 4. Maths, replay and updating ========


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(u), u = μ + σ ξ, and log π(a) = Σ [log N(u) - log(1 - a²)].  All [B, A] -> [B, A], [B]

    log(1 - tanh² u) is written as 2 (log 2 - u - softplus(-2u)), which stays finite where tanh rounds to ±1.
    torch.distributions would work ξ out again from u, which slows every update.
    """
    u = mean + log_std.exp() * noise
    log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
    return u.tanh(), (log_gaussian - log_slope).sum(-1)


def compute_q_target(
    rewards: Tensor, terminated: Tensor, next_q: Tensor, next_log_pi: Tensor, alpha: Tensor, discounts: Tensor
) -> Tensor:
    """y = r + γⁿ (1 - terminated) (Q′ - α log π′), where r is the discounted sum of n rewards.  All [B] -> [B]

    A time limit is no termination. The steps in between get no entropy bonus, and no correction for their older policy.
    """
    return rewards + discounts * terminated.logical_not() * (next_q - alpha * next_log_pi)


def return_atoms(state: TrainState, args: Args) -> Tensor:
    """K evenly spaced returns, in scaled rewards. They reach half as far again as any so far, or ±1 before any.

    Where α is large, they reach as far as its bonus could add up to, at about α for each dimension of the action.
    """
    earned = 1.5 * state.return_range.largest * state.scale_rewards.statistics.scale
    bonus = 1.5 * temperature(state, args) * state.actions.shape[1] / max(1 - args.gamma**args.n_step, 1e-3)
    reach = torch.maximum(earned.where(earned > 0, 1).float(), bonus)
    return reach * torch.linspace(-1, 1, args.atoms, dtype=reach.dtype, device=reach.device)


def mean_return(outputs: Tensor, atoms: Tensor) -> Tensor:
    """Q = Σ pₖ zₖ, with p = softmax(outputs) and z the atoms.  [2, B, K], [K] -> [2, B]"""
    return outputs.softmax(dim=-1) @ atoms if len(atoms) > 1 else outputs.squeeze(-1)


def critic_shares(q: Tensor, pessimism: float) -> Tensor:
    """(1 + pessimism) / 2 for the critic with the smaller Q, and the rest for the other.  [2, B] -> [2, B]"""
    first = 0.5 + pessimism * ((q[0] <= q[1]).float() - 0.5)
    return torch.stack([first, 1 - first])


def project(chances: Tensor, returns: Tensor, atoms: Tensor) -> Tensor:
    """Share each return's chance between the two atoms around it, keeping the mean.  [B, K], [B, K], [K] -> [B, K]"""
    last = len(atoms) - 1
    places = ((returns - atoms[0]) / (atoms[1] - atoms[0])).clamp(0, last)
    below = places.long().clamp(0, last - 1)
    to_above = chances * (places - below)
    return torch.zeros_like(chances).scatter_add(1, below, chances - to_above).scatter_add(1, below + 1, to_above)


class Batch(NamedTuple):
    """Transitions of up to n steps, each field [B, ...]. Actions are in [-1, 1], and next_obs is before any reset."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor  # The discounted sum over the n steps.
    terminated: Tensor
    discounts: Tensor  # γⁿ
    weights: Tensor  # Of each one's loss.


def critic_loss(
    state: TrainState, batch: Batch, alpha: Tensor, atoms: Tensor, args: Args
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """L = Σᵢ mean w ℓᵢ.  -> the loss, the size of each sample's TD error [B], the parts worth logging

    With one atom, ℓ = (Q(s, a) - y)². With more, each atom z of the next state moves to the y that Q′ = z would give,
    and ℓ is the cross-entropy with that distribution (Bellemare et al., 2017).
    """
    with torch.no_grad():
        next_actions, next_log_pi = state.agent.sample(batch.next_obs)
        next_outputs = state.targets(batch.next_obs, next_actions)
        next_q = mean_return(next_outputs, atoms)
        shares = critic_shares(next_q, args.pessimism)

    def target(next_value: Tensor) -> Tensor:
        return compute_q_target(batch.rewards, batch.terminated, next_value, next_log_pi, alpha, batch.discounts)

    outputs = state.critics(batch.obs, batch.actions)
    q = mean_return(outputs, atoms)
    errors = q - target((shares * next_q).sum(dim=0))
    if len(atoms) > 1:
        next_chances = (shares[..., None] * next_outputs.softmax(dim=-1)).sum(dim=0)
        chances = project(next_chances, target(atoms[:, None]).T, atoms)
        losses = -(chances * outputs.log_softmax(dim=-1)).sum(dim=-1)
    else:
        losses = errors.square()

    q, errors = q.detach(), errors.detach()
    loss1, loss2 = (batch.weights * errors.square()).mean(dim=1)  # The curves show squared errors under either loss.
    parts = {"qf1_values": q[0].mean(), "qf2_values": q[1].mean(), "qf1_loss": loss1, "qf2_loss": loss2}
    loss = (batch.weights * losses).mean(dim=1).sum()
    return loss, errors.abs().mean(dim=0), parts | {"qf_loss": (loss1 + loss2) / 2}


def actor_loss(state: TrainState, batch: Batch, alpha: Tensor, atoms: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """L = mean w (α log π(a) - Q(s, a)), with the gradient flowing through a ~ π.  -> the loss, mean log π"""
    actions, log_pi = state.agent.sample(batch.obs)
    both = mean_return(state.critics(batch.obs, actions), atoms)
    q = (critic_shares(both, args.pessimism) * both).sum(dim=0)
    loss = (batch.weights * (alpha * log_pi - q)).mean()
    return loss, (batch.weights * log_pi.detach()).sum() / batch.weights.sum()


def entropy_target(args: Args, action_dim: int, progress: float) -> float:
    """It falls as the run goes on: wide exploration early, and at the end a policy that is tuned for little noise."""
    if args.target_entropy is not None:
        return args.target_entropy
    drop = args.entropy_drop * progress if args.anneal_lr else 0
    return (args.entropy_per_dim - drop) * action_dim


def alpha_loss(log_alpha: Tensor, log_pi: Tensor, target_entropy: Tensor) -> Tensor:
    """L = log α (entropy - target): α falls while the policy is more random than the target, and rises otherwise."""
    return log_alpha * (-log_pi - target_entropy)


def uniform(count: int) -> np.ndarray:
    """Numbers in [0, 1), from torch's generator. An env may seed NumPy's."""
    return torch.rand(count, dtype=torch.float64).numpy()


class ReplayBuffer:
    """A ring of float32 rows, one per transition. They are stored raw, since the normalisers keep moving.

    Observations are stored minus a fixed `origin`, so that float32 keeps small changes in large readings.
    """

    def __init__(self, capacity: int, spaces: Spaces, args: Args) -> None:
        widths = [spaces.width, len(spaces.low), spaces.width, 1, 1]
        if extras:
            extras.require_memory(capacity * sum(widths), f"a buffer of {capacity} transitions", "--buffer-size")
        self.args = args
        self.rows = np.empty((capacity, sum(widths)), np.float32)
        self.columns = np.split(self.rows, np.cumsum(widths[:-1]), axis=1)  # Views, one for each field.
        self.ended = np.ones(capacity, bool)  # Whether sums of rewards stop at a row, as at an episode's end.
        self.origin = np.zeros(spaces.width)
        self.added = self.size = 0

    def slots(self, ages: np.ndarray) -> np.ndarray:
        """Where the transitions of these ages are. The newest has age 0."""
        return (self.added - 1 - ages) % len(self.rows)

    def newest_slots(self) -> np.ndarray:
        """One for each env."""
        return np.arange(self.added - self.args.num_envs, self.added) % len(self.rows)

    def add(self, *columns: Tensor) -> None:
        """One step of every env, so that an env's next step is always num_envs slots further on."""
        obs, actions, next_obs, rewards, terminated, ended = (column.numpy(force=True) for column in columns)
        if self.added == 0 and self.args.norm_obs:
            self.origin = np.median(obs, axis=0)
        self.added += len(obs)
        self.size = min(self.size + len(obs), len(self.rows))
        slots = self.newest_slots()
        self.rows[slots] = np.column_stack([obs - self.origin, actions, next_obs - self.origin, rewards, terminated])
        self.ended[slots] = ended

    def keep_newest(self, count: int) -> None:
        self.size = min(self.size, count)

    def sample(self, count: int, progress: float) -> tuple[np.ndarray, np.ndarray]:
        """age = size × u^(1 + recency), with u uniform.  -> slots, the weights of their losses

        Sampled evenly, a large buffer hardly ever shows the critics what the present policy does.
        """
        ages = self.size * uniform(count) ** (1 + self.args.recency)
        return self.slots(ages.astype(int)), np.ones(count, np.float32)

    def read(self, slots: np.ndarray, weights: np.ndarray, device: torch.device) -> Batch:
        """Transitions n steps long, or shorter where the episode or the data ends."""
        obs, actions, next_obs, rewards, terminated = self.columns
        gamma, num_envs = self.args.gamma, self.args.num_envs
        last = slots  # The latest step that each sum has reached.
        sums = rewards[slots, 0]
        discounts = np.full(len(slots), gamma, np.float32)
        for _ in range(self.args.n_step - 1):
            ages = (self.added - 1 - last) % len(self.rows)
            goes_on = ~self.ended[last] & (ages >= num_envs)  # The env's next step must be stored already.
            last = np.where(goes_on, (last + num_envs) % len(self.rows), last)
            sums = sums + goes_on * discounts * rewards[last, 0]
            discounts[goes_on] *= gamma
        first_obs, last_obs = self.origin + obs[slots], self.origin + next_obs[last]
        columns = first_obs, actions[slots], last_obs, sums, terminated[last, 0] > 0, discounts, weights
        return Batch(*(torch.from_numpy(column).to(device) for column in columns))

    def record_errors(self, slots: np.ndarray, td_errors: Tensor) -> None:
        """Sampling by age has no use for them."""

    def state_dict(self) -> dict[str, Any]:
        arrays = {"rows": self.rows[: self.added], "ended": self.ended[: self.added], "origin": self.origin}
        return {name: torch.from_numpy(array) for name, array in arrays.items()} | {"counts": (self.added, self.size)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.size = state["counts"]
        self.rows[: self.added], self.ended[: self.added] = state["rows"].numpy(), state["ended"].numpy()
        self.origin[:] = state["origin"].numpy()


class PrioritizedBuffer(ReplayBuffer):
    """Samples slot i with P(i) ∝ |δᵢ|^a and weighs it by P(i)^-b over the batch's largest weight (Schaul et al., 2016).

    The priorities are the leaves of a tree in which a node is the sum of its 16 children.
    """

    def __init__(self, capacity: int, spaces: Spaces, args: Args) -> None:
        super().__init__(capacity, spaces, args)
        self.highest = 1.0  # The priority of a new transition.
        self.levels = [np.zeros((math.ceil(capacity / 16), 16))]  # Leaves first; a row holds one node's children.
        while len(self.levels[-1]) > 1:
            self.levels.append(np.zeros((math.ceil(len(self.levels[-1]) / 16), 16)))

    def set_priorities(self, nodes: np.ndarray, values: np.ndarray | float) -> None:
        for level in self.levels:  # Sums are taken afresh, so repeated slots and rounding errors cannot build up.
            level.ravel()[nodes] = values
            nodes = nodes // 16
            values = level[nodes].sum(axis=1)

    def add(self, *columns: Tensor) -> None:
        super().add(*columns)
        self.set_priorities(self.newest_slots(), self.highest)

    def keep_newest(self, count: int) -> None:
        self.set_priorities(self.slots(np.arange(count, self.size)), 0.0)
        super().keep_newest(count)

    def sample(self, count: int, progress: float) -> tuple[np.ndarray, np.ndarray]:
        nodes = np.zeros(count, dtype=np.int64)
        for level in reversed(self.levels):  # From the root down, pick each child in proportion to its sum.
            sums = level[nodes].cumsum(axis=1)
            draws = uniform(count)[:, None] * sums[:, -1:]
            children = (sums > draws).argmax(axis=1)
            nodes = 16 * nodes + children
        priorities = self.levels[0].ravel()[nodes]
        exponent = self.args.importance_exponent + (1 - self.args.importance_exponent) * progress
        weights = (priorities.min() / priorities) ** exponent  # The same as P^-b over its largest.
        return nodes, weights.astype(np.float32)

    def record_errors(self, slots: np.ndarray, td_errors: Tensor) -> None:
        priorities = (td_errors.cpu().numpy() + 1e-6) ** self.args.priority_exponent
        self.set_priorities(slots, priorities)
        self.highest = max(self.highest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        priorities = self.levels[0].ravel()[: min(self.added, len(self.rows))]
        return super().state_dict() | {"priorities": torch.from_numpy(priorities), "highest": self.highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.set_priorities(np.arange(len(state["priorities"])), state["priorities"].numpy())
        self.highest = state["highest"]


def warm_up_actions(last: Tensor, starts: Tensor, hold: int) -> Tensor:
    """Uniform, but env i redraws dimension i mod A only with probability 1 / hold.  [N, A], [N] -> [N, A]

    A held push explores further than independent ones, which cancel, and every second env that holds a dimension
    pushes it at full strength. Holding every dimension would tip a robot over.
    """
    actions = torch.empty_like(last).uniform_(-1, 1)
    if hold == 1:
        return actions
    envs = torch.arange(len(last), device=last.device)
    held, is_full = envs % last.shape[1], envs // last.shape[1] % 2 == 1
    redraws = starts | (torch.rand(len(last), device=last.device) < 1 / hold)
    pushes = torch.where(redraws, actions[envs, held], last[envs, held])
    actions[envs, held] = torch.where(is_full, pushes.sign(), pushes)
    return actions


def held_noise(noise: Tensor, steps_left: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """An env keeps its noise for n ≤ longest steps, with P(n) ∝ 1 / n².  [N, A], [N] -> the same, a step later

    Each draw is still N(0, 1), and most last one step. But now and then the policy strays far.
    """
    lengths = torch.arange(1, longest + 1, device=noise.device)
    new_lengths = lengths[torch.multinomial(1 / lengths.square(), len(noise), replacement=True)]
    is_over = steps_left == 0
    noise = torch.where(is_over[:, None], torch.randn_like(noise), noise)
    return noise, torch.where(is_over, new_lengths, steps_left) - 1


def collect(state: TrainState, args: Args) -> None:
    """One step of every env, into the buffer."""
    agent, envs, obs = state.agent, state.envs, state.envs.obs
    warming_up = envs.global_step < args.learning_starts and not args.init_from
    with torch.inference_mode():
        agent.reset(envs.starts)
        if warming_up:
            state.actions = warm_up_actions(state.actions, envs.starts, args.warm_up_hold)
        else:
            state.noise, state.noise_left = held_noise(state.noise, state.noise_left * ~envs.starts, args.noise_hold)
            state.actions = agent.act(agent.normalize(obs), state.noise)
        task_actions = agent.to_task_units(state.actions)
    next_obs, rewards, terminated, truncated = envs.step(task_actions)
    obs, actions, ended = obs[envs.rows], state.actions[envs.rows], terminated | truncated
    is_held = warming_up and args.warm_up_hold > 1  # Then targets take one reward: more would include repeats.
    state.buffer.add(obs, actions, next_obs, rewards, terminated, ended | is_held)
    state.return_range.update(rewards, terminated, truncated)
    state.steps_for_statistics.append((obs.cpu(), rewards.cpu(), ended.cpu()))


def update_scales(state: TrainState, args: Args) -> None:
    """Steps enter the statistics 512 transitions at a time, among which a glitch can be told from the rest."""
    needed_now = state.updates == 0 and state.envs.global_step >= args.learning_starts
    if len(state.steps_for_statistics) * args.num_envs >= 512 or needed_now:
        columns = zip(*state.steps_for_statistics, strict=True)
        obs, rewards, ended = (torch.stack(column).to(state.envs.device) for column in columns)
        state.steps_for_statistics.clear()
        if args.norm_obs:
            state.agent.normalize.update(obs)
        if args.norm_reward:
            state.scale_rewards.update(rewards, ended)


def temperature(state: TrainState, args: Args) -> Tensor:
    """α, in the units of the scaled rewards that it is weighed against."""
    if args.autotune:
        return state.log_alpha.detach().exp()
    return args.alpha * state.scale_rewards.statistics.scale[0].float()


def descend(loss: Tensor, optimizer: torch.optim.Optimizer, args: Args) -> None:
    """Only this optimiser's weights get gradients, which saves computing the critics' in the actor's step."""
    groups = optimizer.param_groups  # The first is the network.
    optimizer.zero_grad()
    loss.backward(inputs=[weight for group in groups for weight in group["params"] if weight.requires_grad])
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(groups[0]["params"], args.max_grad_norm, foreach=not args.compile)
    optimizer.step()


def update_actor(state: TrainState, batch: Batch, args: Args) -> dict[str, Tensor]:
    """One step of the actor and the temperature.  -> the values worth logging"""
    loss, log_pi = actor_loss(state, batch, temperature(state, args), return_atoms(state, args), args)
    parts = {"actor_loss": loss.detach(), "log_pi": log_pi}
    if args.autotune:  # The two losses share no weight, so one step on their sum is a step on each.
        temperature_loss = alpha_loss(state.log_alpha, log_pi, state.target_entropy)
        parts["alpha_loss"] = temperature_loss.detach()
        loss = loss + temperature_loss
    descend(loss, state.actor_optimizer, args)
    return parts


@torch.no_grad()
def move_targets(targets: Critics, critics: Critics, tau: float) -> None:
    """target += τ (critic - target). Buffers, such as batch norm's statistics, are averages already and are copied."""
    for target, weight in zip(targets.weights, critics.weights, strict=True):
        target.lerp_(weight, tau)
    for target_buffer, buffer in zip(targets.buffers(), critics.buffers(), strict=True):
        target_buffer.copy_(buffer)


def gradient_step(
    state: TrainState, raw: Batch, actors_turn: bool, targets_turn: bool, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """One step of the critics and, in their turns, of the actor and the targets.  -> TD errors [B], values to log

    If you add dropout or batch norm: the actor is in training mode in its own step, and the critics at other times.
    """
    agent, critics = state.agent, state.critics
    obs, next_obs = agent.normalize(raw.obs), agent.normalize(raw.next_obs)
    batch = raw._replace(obs=obs, next_obs=next_obs, rewards=state.scale_rewards(raw.rewards))
    loss, td_errors, parts = critic_loss(state, batch, temperature(state, args), return_atoms(state, args), args)
    descend(loss, state.critic_optimizer, args)
    if actors_turn:
        agent.train()
        critics.eval()
        for _ in range(args.policy_frequency if args.actor_catch_up else 1):
            parts |= update_actor(state, batch, args)
        agent.eval()
        critics.train()
    if targets_turn:
        move_targets(state.targets, critics, args.tau)
    return td_errors, parts


def update(state: TrainState, args: Args, progress: float, take_step: Callable[..., Any]) -> None:
    """Draw a batch from the buffer, and learn from it. `take_step` is gradient_step, perhaps compiled."""
    slots, weights = state.buffer.sample(args.batch_size, progress)
    raw = state.buffer.read(slots, weights, state.envs.device)
    state.target_entropy.fill_(entropy_target(args, raw.actions.shape[1], progress))
    state.updates += 1
    actors_turn = state.updates % args.policy_frequency == 0
    targets_turn = state.updates % args.target_network_frequency == 0
    td_errors, parts = take_step(state, raw, actors_turn, targets_turn, args)
    require_not_diverged("the critics' error", td_errors, state.envs.global_step)
    state.buffer.record_errors(slots, td_errors)
    state.losses |= parts


def loss_curves(state: TrainState, args: Args) -> dict[str, Tensor]:
    """α is in the task's own rewards, like --alpha, and the rest are in scaled ones."""
    raw_alpha = temperature(state, args) / state.scale_rewards.statistics.scale
    return {"losses/alpha": raw_alpha} | {f"losses/{name}": value for name, value in state.losses.items()}


# ======== 5. Training ========


def fill_in_flags(args: Args) -> None:
    """Those that were left out and follow from the task. The run records the outcome."""
    if args.preset == "fast" and "num_envs" not in args.given:
        args.num_envs = envs_that_fit(args)
    if args.buffer_size < args.num_envs:
        raise UserError(f"--buffer-size must hold one step of every env: raise it to {args.num_envs} or more")
    if args.autotune and "alpha" in args.given and not (args.resume or args.init_from):
        print("warning: --alpha is unused while alpha is learned: add --no-autotune to hold it", file=sys.stderr)
    if (args.budget - args.learning_starts) * args.updates_per_step < args.policy_frequency:
        print("warning: the budget ends before the policy is updated: lower --learning-starts", file=sys.stderr)


def first_cuts(args: Args) -> list[int]:
    """Where each env's first episode is cut short: nowhere, as replay mixes all the stages of an episode anyway."""
    return [0] * args.num_envs


class TrainState:
    """Everything that changes in a run. Each attribute is saved: a tensor, a plain value, or its `state_dict`."""

    def __init__(self, args: Args, envs: Envs) -> None:
        spaces, device = envs.spaces, envs.device
        if extras:
            widths = [spaces.width, *(args.critic_width * width for width in args.hidden_sizes), args.atoms]
            weights = sum(map(math.prod, itertools.pairwise(widths)))
            extras.require_memory(15 * weights, "the networks", "--hidden-sizes")
            extras.require_memory(4 * args.batch_size * sum(widths), "a batch", "--batch-size or --hidden-sizes")
        self.envs = envs  # Has the present `obs`, `step(actions)`, and `global_step`, the transitions so far.
        kind_of_buffer = PrioritizedBuffer if args.prioritized_replay else ReplayBuffer
        self.buffer = kind_of_buffer(min(args.buffer_size, args.budget), spaces, args)
        self.agent = Agent(args, spaces).to(device).eval()
        self.critics = Critics(args, spaces, device)
        self.targets = copy.deepcopy(self.critics).eval().requires_grad_(False)
        self.scale_rewards = RewardScaler(args).to(device)
        self.return_range = ReturnRange(args).to(device)
        self.actions = torch.zeros(args.num_envs, len(spaces.low), dtype=torch.float32, device=device)  # The latest.
        self.noise = torch.zeros_like(self.actions)
        self.noise_left = torch.zeros(args.num_envs, dtype=torch.long, device=device)  # Steps until it is drawn anew.
        self.log_alpha = self.actions.new_tensor(math.log(args.alpha_init), requires_grad=True)
        self.target_entropy = self.actions.new_zeros(())  # A tensor, since a changing float would recompile.
        betas = (0.9, args.adam_beta2)
        self.actor_optimizer = torch.optim.Adam(self.agent.parameters(), args.policy_lr, betas, fused=True)
        self.actor_optimizer.add_param_group({"params": [self.log_alpha], "lr": args.q_lr})
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.q_lr, betas, fused=True)
        self.steps_for_statistics: list[tuple[Tensor, ...]] = []  # Until `update_scales` takes them.
        self.losses: dict[str, Tensor] = {}  # The latest values, for the curves under losses/.
        self.updates = 0


def train(args: Args) -> Path:
    """Train until the budget is spent, and return the run's folder."""
    args = resolve_args(args)  # With --resume, these are the saved flags.
    if extras and args.resume and extras.is_finished(args.resume, args):
        return args.resume
    with open_run(args) as run:
        state, envs, buffer = run.state, run.state.envs, run.state.buffer
        take_step = extras.compile(gradient_step, args) if extras and args.compile else gradient_step
        size = f"{len(buffer.rows)} ({buffer.rows.nbytes / 1e6:.0f} MB)"
        tqdm.write(f"gamma {args.gamma:g}, {args.num_envs} envs, a buffer of {size}")
        # Resuming may have restarted some envs, and a sum of n rewards must not reach across that.
        buffer.ended[buffer.newest_slots()] |= envs.starts.numpy(force=True)
        while envs.global_step < args.budget:
            progress = envs.global_step / args.budget
            if args.anneal_lr:  # Alpha keeps its rate, so that it holds the entropy to the end.
                state.actor_optimizer.param_groups[0]["lr"] = args.policy_lr * (1 - progress)
                state.critic_optimizer.param_groups[0]["lr"] = args.q_lr * (1 - progress)
            collect(state, args)
            update_scales(state, args)
            steps_since_warm_up = envs.global_step - args.learning_starts
            updates_due = int(steps_since_warm_up * args.updates_per_step + 1e-6)  # So that 2.9999999 is 3.
            while state.updates < updates_due:
                update(state, args, progress, take_step)
            if run.crossed(args.clear_buffer_every, since=run.last_tick):
                buffer.keep_newest(args.batch_size)
            if state.losses and (run.crossed(200, since=run.last_tick) or envs.global_step >= args.budget):
                run.log(loss_curves(state, args))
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

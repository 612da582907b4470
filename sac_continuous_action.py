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

Sections: 1 flags, 2 networks, 3 maths, 4 replay and updating, 5 training, 6 plumbing.

Beyond the paper: the actor is updated less often than the critics, and entropy is measured on actions in [-1, 1],
whatever the task's units. The default preset makes fewer, cheaper updates, sums several rewards in each target,
normalises observations and rewards, and anneals the learning rates.
"""

from __future__ import annotations

import contextlib
import copy
import difflib
import errno
import functools
import importlib.util
import inspect
import itertools
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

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

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0


@dataclass(kw_only=True)
class Args:
    """Train a SAC agent. The defaults shown are those of --preset fast."""

    gamma: Fraction = 0.99  # Discount per step.
    n_step: Annotated[int, 1, 100] = 2  # Rewards summed in a critic's target before it bootstraps.
    tau: Annotated[float, 1e-30, 1] = 0.04  # How far the target critics move towards the critics at a time.
    target_network_frequency: Count = 1  # Critic updates between moves of the targets.
    autotune: bool = True  # Learn the temperature alpha, steering the policy's entropy to its target.
    alpha: NonNegative = 0.001  # The temperature under --no-autotune. This suits normalised rewards, and 0.2 raw ones.
    alpha_init: Positive = 0.01  # The temperature's first value under --autotune.
    target_entropy: Real | None = None  # The entropy to steer to; left out, entropy-per-dim x the action dimension.
    entropy_per_dim: Real = -0.5  # The target entropy for each dimension of the action.
    num_envs: Size = 8  # Copies of the task, stepped together.
    updates_per_step: Annotated[float, 1e-6, 1e6] = 0.25  # Critic updates per transition.
    policy_frequency: Count = 2  # Critic updates between the actor's turns.
    actor_catch_up: bool = False  # In its turn the actor makes policy-frequency updates, not one.
    learning_starts: Whole = 5000  # Transitions of uniformly random actions before the first update.
    batch_size: Annotated[int, 1, 10**6] = 256  # Transitions per update.
    policy_lr: NonNegative = 1e-3  # Adam's step size for the actor.
    q_lr: NonNegative = 1e-3  # Adam's step size for the critics and the temperature.
    anneal_lr: bool = True  # Lower the actor's and the critics' learning rates linearly to 0 over the budget.
    max_grad_norm: NonNegative = 0.0  # Scale the actor's and the critics' gradients down to this norm; 0 turns it off.

    buffer_size: Count = 1_000_000  # Transitions that the replay buffer holds, at most the budget.
    clear_buffer_every: Whole = 0  # Transitions between clearings, which keep the newest batch-size; 0 never clears.
    prioritized_replay: bool = False  # Sample transitions by the size of their TD errors.
    priority_exponent: Fraction = 0.6  # 0 samples uniformly, 1 in proportion to the error.
    importance_exponent: Fraction = 0.4  # How much of that bias the weights undo at first; it rises to 1.

    hidden_sizes: tuple[Size, ...] = (128, 128)  # Widths of the hidden layers.
    action_emphasis: Positive = 2.5  # The critics multiply actions by this, and divide observations by it.
    log_std_init: Annotated[float, -4.99, 1.99] = -1.5  # The policy's log standard deviation at the start, roughly.
    norm_obs: bool = True  # Standardise observations with running statistics.
    norm_reward: bool = True  # Divide rewards by the running spread of the discounted return.
    obs_history: Size = 1  # Observe this many last observations, and the actions between them.

    env_id: str = "HalfCheetah-v5"  # A task with Box actions; module:Name-v0 imports the module first.
    env_kwargs: JsonObject = field(default_factory=dict)  # Arguments for the task's constructor.
    total_timesteps: Count = 1_000_000  # The budget: transitions over all envs.
    preset: Literal["fast", "reference"] = "fast"  # Our tuned settings, or the textbook's. A flag beats the preset.
    seed: Seed = 1  # On a CPU, one seed gives one result.
    exp_name: str = Path(__file__).stem  # Goes into the name of the run's folder.
    run_dir: Path | None = None  # The run's folder, in place of a generated name under runs/.
    resume: Path | None = None  # Continue the run in this folder; --total-timesteps may extend it.
    evaluate: Path | None = None  # Score the policy in this folder; no training.
    best: bool = False  # With --evaluate: the best policy, not the latest.
    sampled: bool = False  # With --evaluate: sample actions, as in training.
    checkpoint_every: Whole = 100_000  # Transitions between checkpoints; 0 saves only at the start and the end.
    eval_every: Whole = 100_000  # Transitions between evaluations; 0 evaluates only at the end.
    eval_episodes: Count = 10  # Episodes per evaluation.
    capture_video: bool = False  # Film evaluation episodes into the run's folder.
    save_model: bool = True  # Accepted for CleanRL's command lines; the model is always saved.
    track: bool = False  # Mirror the curves to Weights & Biases.
    wandb_project_name: str = "onefile-rl"  # The Weights & Biases project.
    wandb_entity: str | None = None  # The Weights & Biases team.
    threads: Size = 1  # Torch threads.
    num_workers: Size = 1  # Threads that step the envs; changes the speed, never the result.
    compile: bool = False  # Pass the losses through torch.compile.
    cuda: bool = True  # Use a GPU if there is one.
    torch_deterministic: bool = True  # Ask cuDNN for repeatable kernels.

    def __new__(cls, **flags: Any) -> Args:
        args = super().__new__(cls)
        vars(args)["given"] = set(flags)  # These beat the preset, and must agree with a resumed run.
        return args

    def __post_init__(self) -> None:
        settle_flags(self, REFERENCE if self.preset == "reference" else {})
        if self.buffer_size < self.num_envs:
            raise UserError(f"--buffer-size must hold one step of every env: raise it to {self.num_envs} or more")


# --preset reference. It also fills in the flags that an older run lacks, so put a new flag's "off" value here.
REFERENCE = {
    "num_envs": 1, "updates_per_step": 1.0, "actor_catch_up": True, "tau": 0.005, "policy_lr": 3e-4, "q_lr": 1e-3,
    "anneal_lr": False, "alpha": 0.2, "alpha_init": 1.0, "entropy_per_dim": -1.0, "hidden_sizes": (256, 256),
    "norm_obs": False, "norm_reward": False, "n_step": 1, "action_emphasis": 1.0,
}  # fmt: skip

# ======== 2. Networks ========


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class Agent(nn.Module):
    """The policy: a = tanh(u), u ~ N(mean, exp(log_std)). Only the env sees actions outside [-1, 1]."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.actor = mlp(spaces.obs_dim, *args.hidden_sizes, 2 * spaces.action_dim)
        # With this offset, an output of 0 means log_std_init.
        self.offset = math.atanh(2 * (args.log_std_init - LOG_STD_MIN) / (LOG_STD_MAX - LOG_STD_MIN) - 1)
        self.normalize = ObsNormalizer(spaces.obs_dim, args.norm_obs)
        self.scale_reward = RewardScaler(args.num_envs, args.gamma, args.norm_reward)
        self.to_task_units = ActionScaler(spaces, scale=True)

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log_std of u. A tanh bounds log_std, since a clamp would stop its gradient."""
        mean, raw = self.actor(obs).chunk(2, dim=-1)
        return mean, LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (torch.tanh(raw + self.offset) + 1)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities."""
        mean, log_std = self.gaussian(obs)
        return squashed_gaussian(mean, log_std, torch.randn_like(mean))

    def act(self, obs: Tensor, sampled: bool) -> Tensor:
        mean, log_std = self.gaussian(obs)
        return torch.tanh(mean + log_std.exp() * torch.randn_like(mean) if sampled else mean)

    def forward(self, raw_obs: Tensor, sampled: bool = False) -> Tensor:
        """The policy as it is deployed: raw observations in, actions in the task's units out."""
        return self.to_task_units(self.act(self.normalize(raw_obs), sampled))


class Critics(nn.Module):
    """Two estimates of Q(s, a). Taking the smaller keeps the actor from exploiting either one's errors."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.q1, self.q2 = (mlp(spaces.obs_dim + spaces.action_dim, *args.hidden_sizes, 1) for _ in range(2))
        self.emphasis = args.action_emphasis  # Keeps a few action inputs from drowning among many observations.

    def forward(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([obs / self.emphasis, actions * self.emphasis], dim=-1)
        return self.q1(inputs).squeeze(-1), self.q2(inputs).squeeze(-1)


# ======== 3. Maths ========
# Shapes: B samples, A action dimensions.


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


def critic_loss(
    agent: Agent, critics: Critics, targets: Critics, batch: Transitions, weights: Tensor, alpha: Tensor,
    discounts: Tensor,
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:  # fmt: skip
    """L = Σᵢ mean w (Qᵢ(s, a) - y)².  -> the loss, the size of each sample's TD error [B], the parts worth logging"""
    with torch.no_grad():
        next_actions, next_log_pi = agent.sample(batch.next_obs)
        next_q = torch.minimum(*targets(batch.next_obs, next_actions))
        y = compute_q_target(batch.rewards, batch.terminated, next_q, next_log_pi, alpha, discounts)
    q = torch.stack(critics(batch.obs, batch.actions))
    losses = (weights * (q - y).square()).mean(dim=1)
    q, (loss1, loss2) = q.detach(), losses.detach()
    parts = {"qf1_values": q[0].mean(), "qf2_values": q[1].mean(), "qf1_loss": loss1, "qf2_loss": loss2}
    return losses.sum(), (q - y).abs().mean(dim=0), parts | {"qf_loss": (loss1 + loss2) / 2}


def actor_loss(agent: Agent, critics: Critics, obs: Tensor, weights: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """L = mean w (α log π(a) - min Q(s, a)), with the gradient flowing through a ~ π.  -> the loss, mean log π"""
    actions, log_pi = agent.sample(obs)
    loss = (weights * (alpha * log_pi - torch.minimum(*critics(obs, actions)))).mean()
    return loss, (weights * log_pi.detach()).sum() / weights.sum()


def alpha_loss(log_alpha: Tensor, log_pi: Tensor, target_entropy: float) -> Tensor:
    """L = log α (entropy - target): α falls while the policy is more random than the target, and rises otherwise."""
    return log_alpha * (-log_pi - target_entropy)


# ======== 4. Replay and updating ========


class Transitions(NamedTuple):
    """Each field [B, ...]. Actions are in [-1, 1], and next_obs is from before any reset."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor
    terminated: Tensor


class ReplayBuffer:
    """A ring of float32 rows, one per transition. They are stored raw, since the normalisers keep moving."""

    def __init__(self, capacity: int, spaces: Spaces) -> None:
        self.widths = [spaces.obs_dim, spaces.action_dim, spaces.obs_dim, 1, 1]
        require_memory(capacity * sum(self.widths) * 4, f"a buffer of {capacity} transitions", "lower --buffer-size")
        self.rows = np.empty((capacity, sum(self.widths)), np.float32)
        self.ended = np.ones(capacity, bool)  # Whether a row is the last of its episode.
        self.added = self.size = 0

    def slots(self, ages: np.ndarray) -> np.ndarray:
        """Where the transitions of these ages are. The newest has age 0."""
        return (self.added - 1 - ages) % len(self.rows)

    def add(self, transitions: Transitions, truncated: Tensor) -> None:
        """One step of every env, so that an env's next step is always num_envs slots further on."""
        count = len(transitions.obs)
        self.added, self.size = self.added + count, min(self.size + count, len(self.rows))
        slots = self.slots(np.arange(count)[::-1])
        self.rows[slots] = torch.column_stack(transitions).cpu().numpy()
        self.ended[slots] = (transitions.terminated | truncated).cpu().numpy()

    def end_episodes(self, which: list[bool]) -> None:
        """Mark these envs' newest steps as the last of their episodes."""
        self.ended[self.slots(np.arange(len(which))[::-1])] |= which

    def keep_newest(self, count: int) -> None:
        self.size = min(self.size, count)

    def sample(self, count: int, progress: float) -> tuple[np.ndarray, Tensor]:
        """Slots, and the weights of their losses. `progress`, from 0 to 1 over the budget, is for the subclass."""
        return self.slots(np.random.randint(self.size, size=count)), torch.ones(count)

    def read(self, slots: np.ndarray, args: Args, device: torch.device) -> tuple[Transitions, Tensor]:
        """Transitions n steps long, or shorter where the episode or the data ends. -> those, and each one's γⁿ [B]"""
        obs, actions, next_obs, rewards, terminated = np.split(self.rows, np.cumsum(self.widths[:-1]), axis=1)
        last = slots  # The latest step that each sum has reached.
        sums, discounts = rewards[slots, 0], np.full(len(slots), args.gamma, np.float32)
        for _ in range(args.n_step - 1):
            ages = (self.added - 1 - last) % len(self.rows)
            goes_on = ~self.ended[last] & (ages >= args.num_envs)  # The next step is of this episode, and stored.
            last = self.slots(ages - goes_on * args.num_envs)  # It is num_envs younger. The others stay put.
            sums = sums + goes_on * discounts * rewards[last, 0]
            discounts[goes_on] *= args.gamma
        columns = obs[slots], actions[slots], next_obs[last], sums, terminated[last, 0] > 0
        batch = Transitions._make(torch.from_numpy(column).to(device) for column in columns)
        return batch, torch.from_numpy(discounts).to(device)

    def record_errors(self, slots: np.ndarray, td_errors: Tensor) -> None:
        """Uniform sampling has no use for them."""

    def state_dict(self) -> dict[str, Any]:
        used = slice(self.added)
        return {"rows": self.rows[used], "ended": self.ended[used], "added": self.added, "size": self.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows[: len(state["rows"])], self.added, self.size = state["rows"], state["added"], state["size"]
        self.ended[: len(state["rows"])] = state.get("ended", True)  # A run that is older than --n-step has none.


class PrioritizedBuffer(ReplayBuffer):
    """Samples slot i with P(i) ∝ |δᵢ|^a and weighs it by P(i)^-b, the batch's largest being 1 (Schaul et al., 2016).

    The priorities are the leaves of a tree in which a node is the sum of its 16 children.
    """

    def __init__(self, capacity: int, spaces: Spaces, priority_exponent: float, importance_exponent: float) -> None:
        super().__init__(capacity, spaces)
        self.priority_exponent, self.importance_exponent, self.highest = priority_exponent, importance_exponent, 1.0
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
        self.set_priorities(self.slots(np.arange(len(transitions.obs))), self.highest)

    def keep_newest(self, count: int) -> None:
        self.set_priorities(self.slots(np.arange(count, self.size)), 0.0)
        super().keep_newest(count)

    def sample(self, count: int, progress: float) -> tuple[np.ndarray, Tensor]:
        nodes = np.zeros(count, dtype=np.int64)
        for level in reversed(self.levels):  # From the root down, pick each child in proportion to its sum.
            sums = level[nodes].cumsum(axis=1)
            nodes = 16 * nodes + (sums > np.random.random((count, 1)) * sums[:, -1:]).argmax(axis=1)
        priorities = self.levels[0].ravel()[nodes]
        exponent = self.importance_exponent + (1 - self.importance_exponent) * progress
        return nodes, torch.from_numpy((priorities.min() / priorities) ** exponent).float()

    def record_errors(self, slots: np.ndarray, td_errors: Tensor) -> None:
        priorities = (td_errors.cpu().numpy() + 1e-6) ** self.priority_exponent
        self.set_priorities(slots, priorities)
        self.highest = max(self.highest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"priorities": self.levels[0].ravel()[: self.added], "highest": self.highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.set_priorities(np.arange(len(state["priorities"])), state["priorities"])
        self.highest = state["highest"]


@torch.inference_mode()
def collect(state: TrainState, args: Args) -> None:
    """One step of every env, into the buffer."""
    agent, envs, obs = state.agent, state.envs, state.envs.obs
    agent.normalize.update(obs)
    if envs.global_step < args.learning_starts:
        actions = obs.new_empty(args.num_envs, envs.spaces.action_dim).uniform_(-1, 1)
    else:
        actions = agent.act(agent.normalize(obs), sampled=True)
    next_obs, rewards, terminated, truncated = envs.step(agent.to_task_units(actions))
    agent.scale_reward.update(rewards[None], (terminated | truncated)[None])
    state.buffer.add(Transitions(obs, actions, next_obs, rewards, terminated), truncated)


def update(state: TrainState, args: Args, progress: float) -> None:
    """One step of the critics and, when their turns come, of the actor, the temperature and the targets."""
    agent, critics, device = state.agent, state.critics, state.envs.device
    slots, weights = state.buffer.sample(args.batch_size, progress)
    (obs, actions, next_obs, rewards, terminated), discounts = state.buffer.read(slots, args, device)
    batch = Transitions(
        agent.normalize(obs), actions, agent.normalize(next_obs), agent.scale_reward(rewards), terminated
    )
    weights, alpha = weights.to(device), state.log_alpha.detach().exp()

    loss, td_errors, parts = compiled(critic_loss, args)(
        agent, critics, state.targets, batch, weights, alpha, discounts
    )
    descend(state.critic_optimizer, loss, args.max_grad_norm)
    state.buffer.record_errors(slots, td_errors)
    state.losses |= parts | {"alpha": alpha}
    state.updates += 1

    if state.updates % args.policy_frequency == 0:
        for _ in range(args.policy_frequency if args.actor_catch_up else 1):
            update_actor(state, batch.obs, weights, args)
    if state.updates % args.target_network_frequency == 0:
        with torch.no_grad():  # target += τ (critic - target), for all the weights in one call.
            torch._foreach_lerp_(list(state.targets.parameters()), list(critics.parameters()), args.tau)


def update_actor(state: TrainState, obs: Tensor, weights: Tensor, args: Args) -> None:
    state.critics.requires_grad_(False)  # The actor needs dQ/da; gradients of the critics' weights would be waste.
    loss, log_pi = compiled(actor_loss, args)(state.agent, state.critics, obs, weights, state.log_alpha.detach().exp())
    state.losses |= {"actor_loss": loss.detach(), "log_pi": log_pi}
    if args.autotune:  # The two losses share no weight, so one step on their sum is a step on each.
        default_target = args.entropy_per_dim * state.envs.spaces.action_dim
        target_entropy = default_target if args.target_entropy is None else args.target_entropy
        temperature_loss = alpha_loss(state.log_alpha, log_pi, target_entropy)
        state.losses["alpha_loss"] = temperature_loss.detach()
        loss = loss + temperature_loss
    descend(state.actor_optimizer, loss, args.max_grad_norm)
    state.critics.requires_grad_(True)


# ======== 5. Training ========


@dataclass
class TrainState:
    """Everything that changes during a run. A field added here is checkpointed and resumed.

    Networks, optimisers and other objects are restored in place, so build them in `create`.
    """

    envs: Envs
    buffer: ReplayBuffer
    agent: Agent
    critics: Critics
    targets: Critics
    log_alpha: Tensor
    actor_optimizer: torch.optim.Optimizer  # Its second group of parameters is log_alpha.
    critic_optimizer: torch.optim.Optimizer
    updates: int = 0
    losses: dict[str, Tensor] = field(default_factory=dict)  # The latest values, for the curves under losses/.

    @classmethod
    def create(cls, args: Args, envs: Envs, capacity: int) -> TrainState:
        if not np.isfinite([envs.spaces.low, envs.spaces.high]).all():
            raise UserError(f"SAC needs finite action bounds: give {args.env_id} a bounded Box, or use PPO")
        buffer = (
            PrioritizedBuffer(capacity, envs.spaces, args.priority_exponent, args.importance_exponent)
            if args.prioritized_replay
            else ReplayBuffer(capacity, envs.spaces)
        )
        agent, critics = Agent(args, envs.spaces).to(envs.device), Critics(args, envs.spaces).to(envs.device)
        alpha = torch.tensor(args.alpha_init if args.autotune else args.alpha, device=envs.device)
        log_alpha = alpha.log().requires_grad_()
        actor_optimizer = torch.optim.Adam(agent.parameters(), lr=args.policy_lr, fused=True)
        actor_optimizer.add_param_group({"params": [log_alpha], "lr": args.q_lr})
        critic_optimizer = torch.optim.Adam(critics.parameters(), lr=args.q_lr, fused=True)
        targets = copy.deepcopy(critics).requires_grad_(False)
        return cls(envs, buffer, agent, critics, targets, log_alpha, actor_optimizer, critic_optimizer)


def train(args: Args) -> Path:
    """Train until the budget is spent, and return the run's folder."""
    if args.autotune and "alpha" in vars(args)["given"] and not args.resume:
        print("warning: --alpha is unused while alpha is learned: add --no-autotune to hold it", file=sys.stderr)
    with Run(args) as run:
        args, envs = run.args, run.envs  # With --resume, these are the saved flags.
        budget = math.ceil(args.total_timesteps / args.num_envs) * args.num_envs
        state = TrainState.create(args, envs, capacity=min(args.buffer_size, budget))
        sizes = (
            f"{args.num_envs} envs, {args.updates_per_step:g} updates of {args.batch_size} per step, "
            f"a buffer of {len(state.buffer.rows)} ({state.buffer.rows.nbytes / 1e6:.0f} MB)"
        )
        run.start(state, budget, sizes)
        state.buffer.end_episodes([env.length == 0 for env in envs.envs])  # Resuming may have had to restart some.
        if (budget - args.learning_starts) * args.updates_per_step < args.policy_frequency:
            print("warning: the budget ends before the policy is updated: lower --learning-starts", file=sys.stderr)

        while envs.global_step < budget:
            progress = envs.global_step / budget
            if args.anneal_lr:  # Alpha keeps its rate, so that it holds the entropy to the end.
                state.actor_optimizer.param_groups[0]["lr"] = args.policy_lr * (1 - progress)
                state.critic_optimizer.param_groups[0]["lr"] = args.q_lr * (1 - progress)
            collect(state, args)
            updates_due = int((envs.global_step - args.learning_starts) * args.updates_per_step + 1e-6)
            while state.updates < updates_due:
                update(state, args, progress)
            if run.crossed(args.clear_buffer_every):
                state.buffer.keep_newest(args.batch_size)
            if run.due(200):
                run.log({f"losses/{name}": value for name, value in state.losses.items()})
            run.tick(state)  # Evaluates and checkpoints when they are due, and stops here after Ctrl-C.
    return run.dir


# ======== 6. Plumbing: it knows no algorithm, and is the same text in the PPO and SAC scripts ========

FORMAT_VERSION = 1  # Of a run's folder.
EVAL_STEP_CAP = 10_000  # Ends an evaluation episode of a task that has no time limit.
REPLAY_STEP_CAP = 100_000  # A longer episode is not recorded for resuming, so that memory stays bounded.
VIDEO_FRAME_CAP = 500
CSV_HEADER = b"global_step,return,length,seconds\n"


class UserError(ValueError):
    """Something for the user to put right. The command line prints it without a traceback."""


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
    "checkpoint_every", "eval_every", "capture_video", "save_model", "track", "wandb_project_name", "wandb_entity",
    "threads", "num_workers", "compile", "cuda", "torch_deterministic", "run_dir", "resume", "evaluate",
}  # fmt: skip


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(name: str, value: Any, hint: Any) -> Any:
    """The value as a plain instance of its flag's type, if it is in range."""
    origin, details = get_origin(hint), get_args(hint)
    if type(None) in details:
        return None if value is None else checked(name, value, details[0])
    if origin is tuple and details[-1] is ...:
        return tuple(checked(name, item, details[0]) for item in value)
    if origin is Literal and value not in details:
        raise UserError(f"{flag(name)} must be one of {', '.join(details)}, not {value!r}")
    if hint == JsonObject:  # A resumed run reads it from config.json, so use from the start what JSON keeps.
        try:
            return json.loads(json.dumps(value, default=lambda x: str(x) if isinstance(x, Path) else x.tolist()))
        except AttributeError as error:
            raise UserError(f"{flag(name)} can hold only what JSON can: register a task for other objects") from error
    if origin is Annotated and value is not None and isinstance(details[-1], int | float):
        kind, low, high = details
        if not low <= value <= high or kind(value) != value:
            raise UserError(
                f"{flag(name)} must be a {'whole ' * (kind is int)}number from {low} to {high}, not {value}"
            )
        return kind(value)
    return Path(value).expanduser() if hint is Path else value.item() if isinstance(value, np.generic) else value


def settle_flags(args: Args, preset: dict[str, Any]) -> None:
    """Fill in the preset wherever no flag was given, and check every flag against its annotation."""
    vars(args).update({name: value for name, value in preset.items() if name not in vars(args)["given"]})
    for name, hint in get_type_hints(Args, include_extras=True).items():
        setattr(args, name, checked(name, getattr(args, name), hint))
    if args.resume and args.evaluate:
        raise UserError("give --resume or --evaluate, not both")
    if args.resume and args.run_dir and args.run_dir.resolve() != args.resume.resolve():
        raise UserError("--run-dir contradicts --resume, which continues in its own folder: leave it out")
    if (args.best or args.sampled) and not args.evaluate:
        raise UserError("--best and --sampled go with --evaluate DIR")


def saved_flags(folder: Path) -> dict[str, Any]:
    """A run that is older than a flag did without it, as the reference does."""
    return REFERENCE | read_run_file(folder / "config.json")["args"]


def saved_args(folder: Path, args: Args, changeable: set[str]) -> Args:
    """The flags of the run in `folder`, with the changes that `args` asks for."""
    flags = saved_flags(folder)
    if unknown := flags.keys() - asdict(args).keys():
        raise UserError(f"{folder} has flags unknown here ({', '.join(map(flag, unknown))}): use the fork that made it")
    saved, given = Args(**flags), {name: getattr(args, name) for name in sorted(vars(args)["given"])}
    for name, value in given.items():
        shortens = name == "total_timesteps" and value < saved.total_timesteps
        if shortens or (name not in OPERATING_FLAGS | changeable and value != getattr(saved, name)):
            raise UserError(f"{flag(name)} {value} contradicts the saved run's {getattr(saved, name)}: leave it out")
    if given.get("env_id", saved.env_id) == saved.env_id:  # Trying one other argument keeps the rest.
        given["env_kwargs"] = saved.env_kwargs | args.env_kwargs
    given["resume"] = args.resume
    return Args(**flags | given)


def parse_args(argv: list[str]) -> Args:
    def number(word: str) -> int | float:  # Takes 1e6; `checked` refuses 1.5 by name.
        return int(float(word)) if float(word).is_integer() else float(word)

    def json_object(word: str) -> JsonObject:
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(word), dict):
                return value
        raise ValueError(f"""expected a JSON object such as '{{"xml_file": "./robot.xml"}}', not {word}""")

    def spec(kind: type, label: str, parse: Callable[[str], Any]) -> Any:
        return tyro.constructors.PrimitiveConstructorSpec(
            1, label, lambda words: parse(words[0]), lambda x: isinstance(x, kind), lambda x: [json.dumps(x)]
        )

    specs = {int: spec(int, "INT", number), JsonObject: spec(dict, "JSON", json_object)}
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: specs.get(info.type))

    class Unchecked(Args):  # Flags can be judged only once the preset is in.
        __doc__ = Args.__doc__

        def __post_init__(self) -> None: ...

    parsed = asdict(tyro.cli(Unchecked, args=argv, registry=registry))
    typed = {word[2:].split("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    return Args(**{name: value for name, value in parsed.items() if {name, f"no_{name}"} & typed})


# -------- Scaling and gradient steps --------


class RunningMoments(nn.Module):
    """Mean and variance of every row seen so far (Welford's method, a batch at a time)."""

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.var = nn.Buffer(torch.ones(size, dtype=torch.float64))
        self.shift, self.scale = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))  # Mean and 1/std, to use.

    def add(self, rows: Tensor) -> None:
        count, mean, var = self.count.add_(len(rows)), self.mean, self.var
        deviations = rows - mean
        mean.addcdiv_(deviations.sum(0), count)
        var.addcdiv_((deviations * (rows - mean) - var).sum(0), count)
        self.shift.copy_(mean)
        self.scale.copy_((var + 1e-8).rsqrt())


class ObsNormalizer(RunningMoments):
    def __init__(self, size: int, enabled: bool, clip: float = 10.0) -> None:
        super().__init__(size, enabled)
        self.clip = clip

    def update(self, obs: Tensor) -> None:
        if self.enabled:
            self.add(obs)

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs.float() - self.shift) * self.scale).clamp(-self.clip, self.clip) if self.enabled else obs.float()


class RewardScaler(RunningMoments):
    """Divides rewards by the spread of a discounted sum of past rewards. A shift would change the task."""

    def __init__(self, num_envs: int, gamma: float, enabled: bool) -> None:
        super().__init__(1, enabled)
        self.gamma = gamma
        self.running = nn.Buffer(torch.zeros(num_envs, dtype=torch.float64))

    def update(self, rewards: Tensor, ended: Tensor) -> None:
        """Both [T, N]."""
        if self.enabled:
            running, sums = self.running, []
            for reward, decay in zip(rewards, self.gamma * ~ended, strict=True):
                sums.append(running + reward)
                running = sums[-1] * decay
            self.running.copy_(running)
            self.add(torch.cat(sums)[:, None])

    def forward(self, rewards: Tensor) -> Tensor:
        return (rewards * self.scale).clamp(-10, 10) if self.enabled else rewards


class ActionScaler(nn.Module):
    """Flat actions [B, A] -> the task's shape and bounds. With `scale`, [-1, 1] spans each bounded dimension."""

    def __init__(self, spaces: Spaces, scale: bool) -> None:
        super().__init__()
        self.shape = spaces.action_shape
        self.low, self.high = nn.Buffer(torch.tensor(spaces.low)), nn.Buffer(torch.tensor(spaces.high))
        scaled = (self.high - self.low).isfinite() & scale
        self.center = nn.Buffer(torch.where(scaled, (self.high + self.low) / 2, 0))
        self.radius = nn.Buffer(torch.where(scaled, (self.high - self.low) / 2, 1))

    def forward(self, actions: Tensor) -> Tensor:
        actions = torch.addcmul(self.center, self.radius, actions).clamp(self.low, self.high)
        return actions if len(self.shape) == 1 else actions.reshape(actions.shape[:-1] + self.shape)


def compiled(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    return compile_once(function) if args.compile else function


compile_once: Callable[..., Any] = functools.cache(torch.compile)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float) -> None:
    """One step down the loss. Only the optimiser's first group of parameters is clipped."""
    optimizer.zero_grad()
    loss.backward()
    if max_grad_norm:  # As nn.utils.clip_grad_norm_, in half the time.
        grads = [weight.grad for weight in optimizer.param_groups[0]["params"] if weight.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        torch._foreach_mul_(grads, (max_grad_norm / (norm + 1e-6)).clamp(max=1))
    optimizer.step()


# -------- Environments --------


class Spaces(NamedTuple):
    obs_dim: int
    action_shape: tuple[int, ...]
    low: list[float]
    high: list[float]

    @property
    def action_dim(self) -> int:
        return len(self.low)


def raised_in_users_code(error: BaseException | None) -> bool:
    libraries = (__file__, os.path.dirname(gym.__file__) + os.sep, os.path.dirname(importlib.__file__), "<frozen")
    return error is not None and (
        isinstance(error, SyntaxError)
        or any(not frame.filename.startswith(libraries) for frame in traceback.extract_tb(error.__traceback__))
        or raised_in_users_code(error.__context__)
    )


def make_env(args: Args, **kwargs: Any) -> gym.Env[Any, Any]:
    import mujoco  # Late, because the import fixes the rendering backend.

    # Left alone, MuJoCo writes MUJOCO_LOG.TXT, and warns of deprecations in gymnasium's own models.
    mujoco.set_mju_user_warning(lambda text: "deprecated" in text or print(f"MuJoCo: {text}", file=sys.stderr))
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            return gym.make(args.env_id, **{"disable_env_checker": True} | args.env_kwargs | kwargs)
    except gym.error.UnregisteredEnv as error:
        known = {name.lower(): name for name in gym.registry}
        close = difflib.get_close_matches(args.env_id.split(":")[-1].lower(), known, n=1)
        hint = f"did you mean {known[close[0]]}?" if close else "for a task of your own, write module:Name-v0"
        raise UserError(f"--env-id {args.env_id} is not a known task: {hint}") from error
    except Exception as error:
        if raised_in_users_code(error):
            raise
        raise UserError(f"cannot make {args.env_id}; check --env-id and --env-kwargs: {error}") from error


def holds_image(space: gym.Space[Any]) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return any(map(holds_image, space.values() if isinstance(space, gym.spaces.Dict) else space))
    shape = space.shape or ()
    return len(shape) > 1 and (space.dtype == np.uint8 or len(shape) > 2 and math.prod(shape) >= 1024)


def require_finite(step: int, values: dict[str, Any], advice: str) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise UserError(f"{name} went non-finite at step {step}: {advice}")


def require_memory(size: int, what: str, advice: str) -> None:
    """Memory is handed out as it is first touched, so without this check the kill would come hours later."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    with contextlib.suppress(OSError, ValueError):  # A container may have less than its machine.
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if size > limit:
        raise UserError(f"{what} would take {size / 1e9:.1f} GB of memory, and there are {limit / 1e9:.1f}: {advice}")


DIVERGED = "training diverged; try a lower learning rate, or --max-grad-norm"


class Env:
    """One copy of the task, with flat float32 observations: [oldest, action, ..., action, newest].

    Each episode has a seed of its own, so its number and its actions are enough to play it again.
    """

    def __init__(self, args: Args, stream: int, **kwargs: Any) -> None:
        self.env, self.key, self.history = make_env(args, **kwargs), (args.seed, stream), args.obs_history
        self.obs_space, actions = self.env.observation_space, self.env.action_space
        if not isinstance(actions, gym.spaces.Box) or actions.dtype.kind != "f":
            raise UserError(f"{args.env_id} has the actions {actions}: choose a task with a continuous Box of actions")
        if holds_image(self.obs_space) or not self.obs_space.is_np_flattenable:
            raise UserError(f"{args.env_id} observes images or no fixed size: wrap it to give a vector of features")
        self.action_dtype, self.time_limit = actions.dtype, self.env.spec and self.env.spec.max_episode_steps
        # Huge bounds stand for none. The rest are rounded inwards to float32, so that no clipped action is outside.
        exact = np.stack([-actions.low.ravel(), actions.high.ravel()])
        outer = np.where(exact < 1e30, exact, np.inf).astype(np.float32)
        low, high = np.where((outer > exact) & (exact < 1e30), np.nextafter(outer, -np.inf), outer)
        obs_dim = gym.spaces.flatdim(self.obs_space) * self.history + len(low) * (self.history - 1)
        self.spaces = Spaces(obs_dim, actions.shape, (-low).tolist(), high.tolist())

    def flatten(self, obs: Any) -> np.ndarray:
        is_box = isinstance(self.obs_space, gym.spaces.Box)
        return np.array(obs if is_box else gym.spaces.flatten(self.obs_space, obs), np.float32).ravel()  # A copy.

    def reset(self, episode: int) -> None:
        seed = int(np.random.SeedSequence([*self.key, episode]).generate_state(1)[0])
        obs = self.flatten(self.env.reset(seed=seed)[0])
        self.obs = np.concatenate([obs, np.zeros(self.spaces.action_dim, np.float32)] * (self.history - 1) + [obs])
        self.episode, self.length, self.total_reward, self.ended = episode, 0, 0.0, False
        self.actions: list[np.ndarray] = []

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        obs, reward, terminated, truncated, self.info = self.env.step(np.array(action, self.action_dtype))
        obs, reward = self.flatten(obs), np.asarray(reward, float).item()
        if self.history > 1:
            obs = np.concatenate([self.obs[obs.size + action.size :], action.ravel(), obs])
        if self.length < REPLAY_STEP_CAP:
            self.actions.append(action)
        self.obs, self.ended = obs, bool(terminated or truncated)
        self.length += 1
        self.total_reward += reward
        return obs, reward, bool(terminated), bool(truncated)


class Envs:
    """The training envs, stepped together. One whose episode ends is reset within the same step."""

    def __init__(self, args: Args) -> None:
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.envs = [Env(args, stream=1 + index) for index in range(args.num_envs)]  # Stream 0 is for evaluation.
        self.spaces, self.workers = self.envs[0].spaces, min(args.num_workers, args.num_envs)
        self.pool = ThreadPoolExecutor(self.workers, initializer=torch.set_flush_denormal, initargs=(True,))
        self.global_step = 0
        self.finished: list[tuple[int, float, int]] = []  # The step, return and length of episodes not yet logged.
        self.cuts = [0] * args.num_envs  # The length at which each env's first episode is cut short; 0 is never.
        for env in self.envs:
            env.reset(episode=0)
        self.observe()

    def stagger(self) -> None:
        """Spread the envs evenly over the task's time limit, if it has one, by cutting their first episodes short."""
        limit = self.envs[0].time_limit or 0
        self.cuts = [limit * index // len(self.envs) for index in range(len(self.envs))]

    def observe(self) -> None:
        obs = np.array([env.obs for env in self.envs])
        require_finite(self.global_step, {"an observation": obs}, "check the env")
        self.obs = torch.from_numpy(obs).to(self.device)

    def step(self, actions: Tensor) -> tuple[Tensor, ...]:
        """Returns next_obs, rewards, terminated, truncated, all from before any reset. Act on `self.obs` next."""
        self.global_step += len(self.envs)
        rows = actions.cpu().numpy().copy()
        results: list[Any] = [None] * len(self.envs)
        require_finite(self.global_step, {"the policy's action": rows}, DIVERGED)
        waiting = iter(range(len(self.envs)))

        def work() -> None:  # Threads gain because MuJoCo releases the GIL.
            for index in waiting:
                results[index] = self.envs[index].step(rows[index])

        helpers = [self.pool.submit(work) for _ in range(self.workers - 1)]
        work()
        for helper in helpers:
            helper.result()
        next_obs, rewards, terminated, truncated = map(np.array, zip(*results, strict=True))
        require_finite(self.global_step, {"an observation": next_obs, "a reward": rewards}, "check the env")
        for index, env in enumerate(self.envs):
            if env.ended:
                self.finished.append((self.global_step, env.total_reward, env.length))
                env.reset(env.episode + 1)
            elif env.episode == 0 and env.length == self.cuts[index]:  # Only part of an episode, so not logged.
                truncated[index] = True
                env.reset(episode=1)
        self.observe()
        arrays = next_obs, rewards.astype(np.float32), terminated, truncated
        return tuple(torch.from_numpy(array).to(self.device) for array in arrays)

    def state_dict(self) -> dict[str, Any]:
        records = [(env.episode, np.array(env.actions), env.length, env.total_reward, env.obs) for env in self.envs]
        return {"global_step": self.global_step, "episodes": records}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A MuJoCo env cannot be pickled, and qpos and qvel are not its whole state. So play each episode again."""
        self.global_step, exact = state["global_step"], True
        for env, (episode, actions, length, total_reward, obs) in zip(self.envs, state["episodes"], strict=True):
            env.reset(episode)
            for action in actions.copy():
                if not env.ended:
                    env.step(action)
            if env.ended or (env.length, env.total_reward) != (length, total_reward) or (env.obs != obs).any():
                env.reset(episode + 1)
                exact = False
        if not exact:
            print("warning: the env did not replay exactly, so it resumes with fresh episodes", file=sys.stderr)
        self.observe()

    def close(self) -> None:
        self.pool.shutdown()
        for env in self.envs:
            env.env.close()


# -------- Saving and loading --------


def pack(value: Any) -> Any:
    """Any part of the TrainState as tensors and plain values, which load without running code. Copies no array."""
    if hasattr(value, "state_dict"):
        return pack(value.state_dict())
    if isinstance(value, np.ndarray):
        return {"__array__": torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.random.Generator):
        return pack(value.bit_generator.state)
    if isinstance(value, torch.Generator | np.random.RandomState | random.Random):
        return pack(value.getstate() if isinstance(value, random.Random) else value.get_state())
    if isinstance(value, dict):
        return {pack(key): pack(item) for key, item in value.items()}
    if isinstance(value, tuple) and globals().get(type(value).__name__) is type(value):  # One of our NamedTuples.
        return {"__record__": type(value).__name__, "fields": pack(tuple(value))}
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(map(pack, value))
    if isinstance(value, Tensor | int | float | str | set | None):
        return value
    if not hasattr(value, "__dict__"):
        raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}: keep it out of TrainState")
    return pack({name: x for name, x in vars(value).items() if not inspect.isroutine(x) and not inspect.isclass(x)})


def unpack(saved: Any, live: Any = None) -> Any:
    """The reverse of `pack`. Returns `live` restored in place, since others refer to it, or else a new plain value."""
    if hasattr(live, "load_state_dict"):
        live.load_state_dict(unpack(saved))
    elif isinstance(live, np.random.Generator):
        live.bit_generator.state = unpack(saved)
    elif isinstance(live, torch.Generator | np.random.RandomState | random.Random):
        (live.setstate if isinstance(live, random.Random) else live.set_state)(unpack(saved))
    elif isinstance(saved, Tensor):
        if not isinstance(live, Tensor) or (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved.clone()
        live.detach().copy_(saved.detach())
    elif isinstance(saved, list | tuple):
        items = map(unpack, saved, itertools.chain(live or (), itertools.repeat(None)))
        return deque(items, live.maxlen) if isinstance(live, deque) else getattr(live, "_make", type(saved))(items)
    elif isinstance(saved, dict) and "__record__" in saved:
        return globals()[saved["__record__"]]._make(unpack(saved["fields"], live))
    elif isinstance(saved, dict) and "__array__" in saved:
        return saved["__array__"].numpy() if live is None else saved["__array__"].numpy().copy()
    elif isinstance(saved, dict) and isinstance(live, dict | None):
        live = {} if live is None else live
        entries = {key: unpack(item, live.get(key)) for key, item in saved.items()}
        live.clear()
        live.update(entries)
    elif isinstance(saved, dict):
        vars(live).update({name: unpack(item, getattr(live, name, None)) for name, item in saved.items()})
    else:
        return saved
    return live


def random_state() -> tuple[Any, ...]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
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


def write_run_file(path: Path, content: dict[str, Any]) -> None:
    """Write beside the file and then swap, so that a kill or a full disk leaves the old one good."""
    content = {"format_version": FORMAT_VERSION, "algorithm": ALGORITHM} | content
    content = content if path.suffix == ".json" else pack(content)
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2, default=str).encode() + b"\n")
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as an obscure RuntimeError.
        partial.unlink(missing_ok=True)
        cause = getattr(error, "strerror", "the disk seems full")
        raise UserError(f"cannot write {path} ({cause}): free some space, then --resume") from error


def read_run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        too_early = path.name == "best_policy.pt" and path.with_name("config.json").exists()
        advice = "wait for the first evaluation" if too_early else "give the folder of one run, such as runs/<name>"
        raise UserError(f"{path} does not exist: {advice}")
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load would not notice.
                    raise ValueError("wrong checksum")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        newer = content["format_version"] > FORMAT_VERSION
        algorithm = None if newer else content["algorithm"]
    except Exception as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}): restore it from a copy, or start anew") from error
    if newer:
        raise UserError(f"{path} has the newer format {content['format_version']}: upgrade onefile-rl to open it")
    if algorithm != ALGORITHM:
        raise UserError(f"{path.parent} is a {str(algorithm).upper()} run: use {algorithm}_continuous_action.py")
    return content


def frozen(agent: Agent, step: int) -> Agent:
    """A copy on the CPU, to evaluate or to save."""
    agent = copy.deepcopy(agent).cpu().requires_grad_(False).eval()
    require_finite(step, {f"the agent's {name}": value.numpy() for name, value in agent.named_parameters()}, DIVERGED)
    return agent


def record_policy(agent: Agent, spaces: Spaces, step: int) -> dict[str, Any]:
    """The probe lets `rebuild_policy` notice a script whose network is not the one that was trained."""
    wobble = torch.arange(4.0 * spaces.obs_dim).sin().view(4, -1)
    obs = (agent.normalize.mean + agent.normalize.var.sqrt() * wobble).float()
    return {"global_step": step, "spaces": tuple(spaces), "agent": agent, "probe": (obs, agent(obs))}


def rebuild_policy(record: dict[str, Any], args: Args, folder: str | Path) -> Agent:
    with torch.random.fork_rng(devices=[]):
        agent = Agent(args, Spaces(*record["spaces"])).requires_grad_(False).eval()
    with contextlib.suppress(RuntimeError):
        agent.load_state_dict(record["agent"])
        obs, actions = record["probe"]
        if (agent(obs) - actions).abs().max() <= 1e-3 * actions.abs().max() + 1e-6:
            return agent
    raise UserError(f"the policy in {folder} does not fit this script's network: use the fork that made it")


def load_policy(run_dir: str | Path, best: bool = False) -> Agent:
    """A module from raw, flattened observations [B, obs_dim] to deterministic actions in the task's units."""
    args = Args(**{name: value for name, value in saved_flags(Path(run_dir)).items() if name in Args.__annotations__})
    return rebuild_policy(read_run_file(Path(run_dir, "best_policy.pt" if best else "policy.pt")), args, run_dir)


# -------- Evaluation and video --------


@torch.no_grad()
def play(agent: Agent, envs: list[Env], args: Args, step: int) -> Iterator[None]:
    """Play the envs' episodes to their ends, pausing before each step."""
    cap = envs[0].time_limit or EVAL_STEP_CAP
    while playing := [env for env in envs if not env.ended and env.length < cap]:
        yield
        actions = agent(torch.from_numpy(np.array([env.obs for env in playing])), args.sampled).numpy()
        require_finite(step, {"the policy's action": actions}, DIVERGED)
        obs, rewards, *_ = zip(*map(Env.step, playing, actions), strict=True)
        require_finite(step, {"an evaluation observation": obs, "an evaluation reward": rewards}, "check the env")


def evaluate(agent: Agent, args: Args, step: int) -> dict[str, float]:
    """Score a policy on envs and random streams of its own. Every call plays from the same starts."""
    returns, successes, capped = list[float](), [], 0
    with seeded(args.seed ^ 0x5EED5EED), contextlib.ExitStack() as stack:
        envs = [Env(args, stream=0) for _ in range(min(args.eval_episodes, 32))]
        for env in envs:
            stack.callback(env.env.close)
        if envs[0].spaces[:2] != (len(agent.normalize.mean), agent.to_task_units.shape):
            raise UserError(f"the spaces of {args.env_id} do not fit the policy: check --env-id and --env-kwargs")
        while group := envs[: args.eval_episodes - len(returns)]:
            for episode, env in enumerate(group, start=len(returns)):
                env.reset(episode)
            for _ in play(agent, group, args, step):
                pass
            returns += [env.total_reward for env in group]
            successes += [env.info.get("is_success") for env in group]
            capped += sum(not env.ended for env in group)
    if capped:
        tqdm.write(f"warning: evaluation stopped {capped} episodes at its cap of {EVAL_STEP_CAP} steps", sys.stderr)
    scores = {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns))}
    if any(success is not None for success in successes):
        scores["success_rate"] = float(np.mean(list(map(bool, successes))))
    return scores


def describe(scores: dict[str, float], args: Args) -> str:
    success = f", success rate {scores['success_rate']:.0%}" if "success_rate" in scores else ""
    spread = f"{scores['eval_return_std']:.2f} over {args.eval_episodes} episodes"
    return f"eval_return {scores['eval_return']:.2f} +/- {spread}{success}"


def choose_renderer() -> None:
    """With no display, MuJoCo must be told its backend before it is imported. So try each in a process of its own."""
    if sys.platform == "linux" and not {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        for backend in "egl", "osmesa":
            trial = [sys.executable, "-c", "import mujoco; mujoco.GLContext(8, 8).make_current()"]
            if subprocess.run(trial, env=os.environ | {"MUJOCO_GL": backend}, capture_output=True).returncode == 0:
                os.environ["MUJOCO_GL"] = backend
                return


@contextlib.contextmanager
def camera(args: Args) -> Iterator[Env]:
    """The first evaluation episode, ready to film."""
    with seeded(args.seed ^ 0x5EED5EED), contextlib.ExitStack() as stack:
        make_env(args).close()  # A fault of the task itself is not one of filming.
        try:
            env = Env(args, stream=0, render_mode="rgb_array")
            task: Any = stack.enter_context(env.env).unwrapped
            if hasattr(task, "mujoco_renderer"):  # Small and plain frames are ten times as fast in software.
                task.mujoco_renderer.width, task.mujoco_renderer.height = 320, 240
                task.model.light_castshadow[:] = task.model.mat_reflectance[:] = task.model.vis.quality.offsamples = 0
                cameras = [task.model.camera(index).name for index in range(task.model.ncam)]
                if "track" in cameras and not {"camera_id", "camera_name"} & args.env_kwargs.keys():
                    task.mujoco_renderer.camera_id = cameras.index("track")  # gymnasium's default stands still.
            env.reset(episode=0)
            with warnings.catch_warnings(action="ignore"):
                np.asarray(env.env.render(), np.uint8)
        except Exception as error:
            advice = "it needs render_mode rgb_array and, with no display, OSMesa (apt install libosmesa6) or EGL"
            raise UserError(f"--capture-video cannot film {args.env_id} ({error}): {advice}") from error
        yield env


def film(agent: Agent, args: Args, folder: Path, step: int) -> Path:
    import imageio.v3 as imageio

    with camera(args) as env:
        fps = env.env.metadata.get("render_fps") or 25
        stride = math.ceil(fps / 25)
        moments = itertools.islice(play(agent, [env], args, step), 0, VIDEO_FRAME_CAP * stride, stride)
        frames = np.array([np.array(env.env.render()) for _ in moments])
    path = folder / "videos" / f"step-{step}{'-sampled' * args.sampled}.gif"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(imageio.imwrite("<bytes>", frames, extension=".gif", duration=1000 * stride / fps, loop=0))
    return path


def evaluate_saved(folder: Path, args: Args) -> None:
    free = {"best", "sampled", "eval_episodes", "seed", "env_id", "env_kwargs"}
    filming, args = args.capture_video, saved_args(folder, args, free)
    torch.set_num_threads(args.threads)
    if filming:
        choose_renderer()
    agent = load_policy(folder, args.best)
    step = read_run_file(folder / ("best_policy.pt" if args.best else "policy.pt"))["global_step"]
    kind = f"{'best' if args.best else 'latest'} policy (step {step}), {'sampled' if args.sampled else 'deterministic'}"
    print(f"{args.env_id}, {kind}\n{describe(evaluate(agent, args, step), args)}")
    if filming:
        print(f"video: {film(agent, args, folder, step)}")


# -------- The run: its folder, logs, cadences and signals --------


@dataclass
class Progress:
    """The run's own part of a checkpoint."""

    seconds: float = 0.0
    csv_bytes: int = 0
    best_return: float = -math.inf
    last_returns: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    scores: dict[str, float] = field(default_factory=dict)
    wandb_id: str = field(default_factory=lambda: os.urandom(8).hex())

    def train_return(self) -> float | None:
        return float(np.mean(self.last_returns)) if self.last_returns else None


def new_folder(args: Args) -> Path:
    name = "__".join(re.sub(r"[^A-Za-z0-9_.-]", "-", part)[:80] for part in (args.env_id, args.exp_name))
    second = int(time.time())
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{name}__{args.seed}__{second}")).mkdir(parents=True)
            return folder
        second += 1


@contextlib.contextmanager
def claim_folder(args: Args) -> Iterator[Path]:
    """The run's folder, locked against other writers. The system lifts the lock however the process ends."""
    try:
        folder = args.resume or args.run_dir or new_folder(args)
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"another process is writing the run in {folder}: stop it or wait for it") from None
    except OSError as error:
        raise UserError(f"cannot write to {error.filename} ({error.strerror}): choose another --run-dir") from error
    with lock:
        if not args.resume and any((folder / name).exists() for name in ("config.json", "summary.json")):
            raise UserError(f"{folder} already holds a run: continue it with --resume, or choose another --run-dir")
        # A start that was cut short may have left part of these; anything else under their names is the user's.
        for name, ours in (Path(__file__).name, Path(__file__).read_bytes()), ("episodes.csv", CSV_HEADER):
            if not args.resume and (folder / name).exists() and not ours.startswith((folder / name).read_bytes()):
                raise UserError(f"the run would overwrite {folder / name}: choose another --run-dir")
        yield folder


class Run(contextlib.ExitStack):
    """Entering builds the envs. Nothing is written before `start`, so a refused run leaves no folder."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        if args.evaluate:
            raise UserError("train() does not evaluate: use --evaluate on the command line, or load_policy()")
        self.args = saved_args(args.resume, args, {"total_timesteps"}) if args.resume else args
        self.progress, self.stop_signal = Progress(), 0
        self.wandb: Any = None
        self.filming: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Run:
        if self.args.track and not importlib.util.find_spec("wandb"):
            raise UserError("--track needs Weights & Biases: pip install wandb")
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        if self.args.compile and not any(map(shutil.which, compilers)):
            raise UserError(f"--compile needs a C++ compiler: install {compilers[0]}, or leave the flag out")
        if self.args.capture_video:
            choose_renderer()
            with camera(self.args):  # Better to learn now that filming fails.
                pass
        torch.set_num_threads(self.args.threads)
        torch.backends.cudnn.deterministic = self.args.torch_deterministic
        torch.empty(30 << 20, dtype=torch.uint8)  # Once glibc has freed a large block, it stops trimming its heap.
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(self.args.seed))
            torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which a CPU handles very slowly.
            stack.callback(torch.set_flush_denormal, False)
            self.envs = stack.enter_context(contextlib.closing(Envs(self.args)))
            self.push(stack.pop_all())
        return self

    def start(self, state: TrainState, budget: int, sizes: str) -> None:
        """Open the folder and, with --resume, restore `state` from it."""
        args, self.budget = self.args, budget
        summary = args.resume and args.resume / "summary.json"
        if summary and summary.exists() and (step := read_run_file(summary)["global_step"]) >= budget:
            self.dir, self.envs.global_step = summary.parent, step
            print(f"{self.dir} is already finished, at {step} steps. A larger --total-timesteps extends it.")
            return
        self.dir = self.enter_context(claim_folder(args))
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self.callback(signal.signal, number, signal.signal(number, self.on_signal))
        if args.resume:
            self.restore(state)
        self.last_tick = step = self.envs.global_step

        # Whatever was logged after the checkpoint is about to happen again.
        (self.dir / "summary.json").unlink(missing_ok=True)
        self.csv = self.enter_context((self.dir / "episodes.csv").open("ab"))
        self.csv.truncate(min(self.progress.csv_bytes, self.csv.tell()))
        if self.csv.seek(0, os.SEEK_END) == 0:
            self.csv.write(CSV_HEADER)
        while any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.1)  # TensorBoard reads its files in the order of their names, which count whole seconds.
        self.writer = self.enter_context(SummaryWriter(self.dir.resolve(), purge_step=step + 1, flush_secs=10))
        script, flags = Path(__file__), asdict(args) | {"run_dir": None, "resume": None}
        if not args.resume:
            self.writer.add_text("hyperparameters", "\n".join(f"    {name}: {value}" for name, value in flags.items()))
            (self.dir / script.name).write_bytes(script.read_bytes())
            self.checkpoint(state)
        # Last, because this file is what marks a folder as a run.
        versions = {name: version(name) for name in ("torch", "gymnasium", "mujoco", "numpy")}
        write_run_file(self.dir / "config.json", {"script": script.name, "args": flags, "versions": versions})
        if args.track:
            self.start_wandb(flags)

        print(f"{ALGORITHM.upper()} on {args.env_id} ({self.envs.device}), {budget} steps: {sizes}")
        print(f"folder: {self.dir}{f', resumed at step {step}' * bool(args.resume)}")
        print(f"curves: tensorboard --logdir {shlex.quote(str(self.dir))}", flush=True)
        self.bar = self.enter_context(tqdm(total=budget, initial=step, unit="step", unit_scale=True, disable=None))
        self.began, self.last_line = time.monotonic() - self.progress.seconds, time.monotonic()
        if step >= budget:  # It was killed between its last checkpoint and its summary.
            self.finish(state)

    def start_wandb(self, flags: dict[str, Any]) -> None:
        import wandb

        for name in "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
            os.environ.setdefault(name, str(self.dir.resolve() / "wandb"))
        try:
            self.wandb = self.enter_context(wandb.init(
                project=self.args.wandb_project_name, entity=self.args.wandb_entity, name=self.dir.name,
                dir=self.dir, config=flags, id=self.progress.wandb_id, resume="allow" if self.args.resume else None,
            ))  # fmt: skip
        except wandb.Error as error:
            raise UserError(f"--track: {error}. Run `wandb login` or set WANDB_MODE=offline, then resume") from error
        self.wandb.define_metric("*", step_metric="global_step")

    def on_signal(self, number: int, _frame: object) -> None:
        if self.stop_signal and number == signal.SIGINT:
            os._exit(128 + number)
        self.stop_signal = number

    def log(self, values: dict[str, Any], step: int | None = None) -> None:
        """Add a point to each curve. The keys are TensorBoard's tags."""
        step = step or self.envs.global_step
        values = {tag: value.item() if isinstance(value, Tensor) else value for tag, value in values.items()}
        require_finite(step, values, DIVERGED)
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        if self.wandb:
            self.wandb.log(values | {"global_step": step})

    def crossed(self, every: int) -> bool:
        """Whether a multiple of `every` transitions has been passed since the last tick. Never, for 0."""
        return every > 0 and self.envs.global_step // every > self.last_tick // every

    def due(self, every: int) -> bool:
        return self.crossed(every) or self.envs.global_step >= self.budget

    def tick(self, state: TrainState) -> None:
        """Call this only where `state` is whole: it is all that a resumed run will have."""
        step, self.progress.seconds = self.envs.global_step, time.monotonic() - self.began
        for episode_step, total_reward, length in self.envs.finished:
            self.csv.write(f"{episode_step},{total_reward},{length},{self.progress.seconds:.3f}\n".encode())
            self.log({"charts/episodic_return": total_reward, "charts/episodic_length": length}, episode_step)
            self.progress.last_returns.append(total_reward)
        self.envs.finished.clear()
        self.csv.flush()
        if self.due(1000):
            self.show_progress()
        if self.due(self.args.eval_every):
            self.evaluate(state)
        if (stop := self.stop_signal) or self.due(self.args.checkpoint_every):
            self.checkpoint(state)
        self.last_tick = step
        if step >= self.budget:
            self.finish(state)
        elif stop:
            self.bar.close()
            command = shlex.join([sys.executable, __file__, "--resume", str(self.dir)])
            print(f"Saved at step {step}. Resume with:\n{command}")
            raise SystemExit(128 + stop)

    def show_progress(self) -> None:
        step, rate = self.envs.global_step, self.envs.global_step / max(self.progress.seconds, 1e-3)
        self.log({"charts/SPS": rate})
        recent = f"return {self.progress.train_return():.1f}" if self.progress.last_returns else "no episode yet"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(step - self.bar.n)
        if self.bar.disable and (time.monotonic() - self.last_line > 10 or step >= self.budget):
            self.last_line, left = time.monotonic(), tqdm.format_interval((self.budget - step) / rate)
            print(f"step {step}/{self.budget}, {recent}, {rate:.0f} steps/s, {left} left", flush=True)

    def evaluate(self, state: TrainState) -> None:
        step, progress, agent = self.envs.global_step, self.progress, frozen(state.agent, self.envs.global_step)
        progress.scores = evaluate(agent, self.args, step)
        tags = {"eval_return": "eval/episodic_return", "success_rate": "eval/success_rate"}
        self.log({tag: progress.scores[name] for name, tag in tags.items() if name in progress.scores})
        if progress.scores["eval_return"] > progress.best_return:
            progress.best_return = progress.scores["eval_return"]
            write_run_file(self.dir / "best_policy.pt", record_policy(agent, self.envs.spaces, step))
        if self.args.capture_video and step < self.budget and not (self.filming and self.filming.poll() is None):
            # Another process films, so that training neither waits nor changes.
            write_run_file(self.dir / "policy.pt", record_policy(agent, self.envs.spaces, step))
            command = [sys.executable, __file__, f"--evaluate={self.dir}", "--capture-video", "--eval-episodes=1"]
            self.filming = self.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, process_group=0))
            self.callback(self.filming.terminate)

    def checkpoint(self, state: TrainState) -> None:
        step = self.envs.global_step
        policy = record_policy(frozen(state.agent, step), self.envs.spaces, step)
        self.writer.flush()
        self.csv.flush()
        self.progress.csv_bytes = self.csv.tell()
        content = {"state": state, "policy": policy, "progress": self.progress, "rng": random_state()}
        write_run_file(self.dir / "policy.pt", policy)
        write_run_file(self.dir / "checkpoint.pt", content)

    def restore(self, state: TrainState) -> None:
        saved = read_run_file(self.dir / "checkpoint.pt")
        rebuild_policy(saved["policy"], self.args, self.dir)  # Refuses a script with another network than the run's.
        if saved["policy"]["spaces"] != self.envs.spaces:
            raise UserError(f"the spaces of {self.args.env_id} have changed since this run: put them back to resume")
        try:
            unpack(saved["state"], state)
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
            raise UserError(f"the networks in {self.dir} do not fit this script: use the fork that made it") from error
        unpack(saved["progress"], self.progress)
        set_random_state(unpack(saved["rng"]))

    def finish(self, state: TrainState) -> None:
        step, progress = self.envs.global_step, self.progress
        summary = {"global_step": step, "seconds": progress.seconds, "train_return": progress.train_return()}
        write_run_file(self.dir / "summary.json", summary | progress.scores)
        self.bar.close()
        print(describe(progress.scores, self.args), flush=True)
        if self.args.capture_video and not self.stop_signal:
            if self.filming:
                self.filming.wait()
            print(f"video: {film(frozen(state.agent, step), self.args, self.dir, step)}")


def disk_is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main() -> None:
    # TensorBoard's thread hands its error on to this one, so it need not print it too.
    threading.excepthook = lambda hook: disk_is_full(hook.exc_value) or threading.__excepthook__(hook)
    try:
        args = parse_args(sys.argv[1:])
        with tempfile.TemporaryDirectory() as cache:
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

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

Sections: 1 flags, 2 networks, 3 maths, 4 collecting and updating, 5 training, 6 plumbing.

Beyond the paper: observations, rewards and advantages are normalised, gradients are clipped, and a time limit
bootstraps from the last observation. The default preset also steps many envs at once, scales actions to the
task's bounds, recomputes the advantages as the critic improves, and uses wider networks with weight decay.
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

ALGORITHM = "ppo"

# ======== 1. Flags ========


@dataclass(kw_only=True)
class Args:
    """Train a PPO agent. The defaults shown are those of --preset fast."""

    objective: Literal["clip", "adaptive-kl", "fixed-kl", "none"] = "clip"  # What keeps the new policy near the old.
    clip_coef: NonNegative = 0.2  # Epsilon: how far the ratio may move from 1, and the value under --clip-vloss.
    kl_coef: NonNegative = 1.0  # Weight of the KL penalty; its first value under adaptive-kl.
    kl_target: Positive = 0.01  # The KL per update that adaptive-kl steers towards.
    target_kl: Positive | None = None  # Skip the remaining epochs once one ends with an approximate KL above this.
    gamma: Fraction = 0.995  # Discount per step.
    gae_lambda: Fraction = 0.9  # 0 trusts the critic (biased), 1 trusts the sampled returns (noisy).
    vf_coef: NonNegative = 0.5  # Weight of the value loss.
    ent_coef: NonNegative = 0.0  # Weight of the entropy bonus.
    norm_adv: bool = True  # Standardise the advantages in each minibatch.
    clip_vloss: bool = False  # Clip the value's change as the ratio is clipped.
    recompute_adv: bool = True  # Recompute the advantages with the latest critic before each epoch.
    num_envs: Size = 32  # Copies of the task, stepped together.
    stagger_envs: bool = True  # Keep the envs out of step, so that a rollout covers every part of an episode.
    num_steps: Count | None = None  # Steps per env per update; left out, 2048 / num-envs.
    num_minibatches: Count = 4  # Gradient steps per epoch.
    update_epochs: Count = 5  # Passes over each rollout.
    learning_rate: NonNegative = 1e-3  # Adam's step size.
    weight_decay: NonNegative = 0.2  # Each step multiplies the weight matrices by 1 - this x the learning rate.
    anneal_lr: bool = True  # Lower the learning rate linearly to 0 over the budget.
    max_grad_norm: NonNegative = 0.5  # Scale gradients down to this norm; 0 turns it off.

    hidden_sizes: tuple[Size, ...] = (128, 128)  # Widths of the hidden layers.
    activation: Literal["leaky-relu", "tanh"] = "leaky-relu"  # What follows each hidden layer.
    init_gain: Positive = 0.5  # The scale of the hidden layers' orthogonal weights at the start.
    critic_layer_norm: bool = True  # Normalise the critic's own hidden layers before their activation.
    shared_trunk: bool = False  # Policy and value share their hidden layers.
    log_std_init: Annotated[float, -20, 20] = -0.9  # The policy's log standard deviation at the start.
    scale_actions: bool = True  # Map the policy's [-1, 1] onto the task's bounds, where they are finite.
    norm_obs: bool = True  # Standardise observations with running statistics.
    obs_clip: Positive = 3.0  # Clip standardised observations at this many standard deviations.
    norm_reward: bool = True  # Divide rewards by the running spread of the discounted return.
    obs_history: Size = 1  # Observe this many last observations, and the actions between them.

    env_id: str = "HalfCheetah-v5"  # A task with Box actions; module:Name-v0 imports the module first.
    env_kwargs: JsonObject = field(default_factory=dict)  # Arguments for the task's constructor.
    total_timesteps: Count = 1_000_000  # The budget: transitions over all envs, rounded up to whole rollouts.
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
    compile: bool = False  # Pass the loss through torch.compile.
    cuda: bool = True  # Use a GPU if there is one.
    torch_deterministic: bool = True  # Ask cuDNN for repeatable kernels.

    def __new__(cls, **flags: Any) -> Args:
        args = super().__new__(cls)
        vars(args)["given"] = set(flags)  # These beat the preset, and must agree with a resumed run.
        return args

    def __post_init__(self) -> None:
        settle_flags(self, REFERENCE if self.preset == "reference" else {})
        self.num_steps = self.batch_size // self.num_envs  # Fills it in, if it was left out.
        if self.batch_size < 2 * self.num_minibatches and not (self.resume or self.evaluate):
            raise UserError(
                f"a rollout of {self.batch_size} transitions leaves a minibatch with fewer than 2: "
                f"lower --num-minibatches ({self.num_minibatches}), or raise --num-steps or --num-envs"
            )

    @property
    def batch_size(self) -> int:
        return self.num_envs * (self.num_steps or math.ceil(2048 / self.num_envs))


# --preset reference. It also fills in the flags that an older run lacks, so put a new flag's "off" value here.
REFERENCE = {
    "num_envs": 1, "num_minibatches": 32, "update_epochs": 10, "learning_rate": 3e-4, "gamma": 0.99, "gae_lambda": 0.95,
    "clip_vloss": True, "recompute_adv": False, "hidden_sizes": (64, 64), "log_std_init": 0.0, "scale_actions": False,
    "activation": "tanh", "init_gain": math.sqrt(2), "critic_layer_norm": False, "weight_decay": 0.0, "obs_clip": 10.0,
    "stagger_envs": False,
}  # fmt: skip

# ======== 2. Networks ========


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
        self.trunk = nn.Sequential(*hidden_layers(sizes, args)) if args.shared_trunk else nn.Identity()
        own = () if args.shared_trunk else sizes
        # The small gain starts every mean near 0, whatever the observation.
        self.actor = nn.Sequential(*hidden_layers(own, args), linear(sizes[-1], spaces.action_dim, gain=0.01))
        self.critic = nn.Sequential(*hidden_layers(own, args, args.critic_layer_norm), linear(sizes[-1], 1, gain=1.0))
        self.log_std = nn.Parameter(torch.full((spaces.action_dim,), args.log_std_init))
        self.normalize = ObsNormalizer(spaces.obs_dim, args.norm_obs, args.obs_clip)
        self.scale_reward = RewardScaler(args.num_envs, args.gamma, args.norm_reward)
        self.to_task_units = ActionScaler(spaces, args.scale_actions)

    def mean(self, obs: Tensor) -> Tensor:
        return self.actor(self.trunk(obs))

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.trunk(obs)).squeeze(-1)

    def mean_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.trunk(obs)
        return self.actor(features), self.critic(features).squeeze(-1)

    def sample(self, obs: Tensor) -> Tensor:
        mean = self.mean(obs)
        return mean + self.log_std.exp() * torch.randn_like(mean)

    def forward(self, raw_obs: Tensor, sampled: bool = False) -> Tensor:
        """The policy as it is deployed: raw observations in, actions in the task's units out."""
        obs = self.normalize(raw_obs)
        return self.to_task_units(self.sample(obs) if sampled else self.mean(obs))


# ======== 3. Maths ========
# Shapes: T steps, N envs, B samples, A action dimensions.


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """log π(a) = -Σ [(a - μ)² / 2σ² + log σ + ½ log 2π].  [B, A], [B, A], [A] -> [B]"""
    z = (actions - mean) / log_std.exp()
    return -0.5 * (z * z).sum(-1) - (log_std + 0.5 * math.log(2 * math.pi)).sum(-1)


def gaussian_entropy(log_std: Tensor) -> Tensor:
    """H = Σ [log σ + ½ log 2πe].  [A] -> []"""
    return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


def gaussian_kl(old_mean: Tensor, old_log_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """KL(old ‖ new) = Σ [log σ/σ₀ + (σ₀² + (μ₀ - μ)²) / 2σ² - ½].  [B, A], [A], [B, A], [A] -> [B]"""
    spread = (torch.exp(2 * old_log_std) + (old_mean - mean).square()) * torch.exp(-2 * log_std)
    return (log_std - old_log_std + 0.5 * (spread - 1)).sum(-1)


def compute_gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor,
    gamma: float, gae_lambda: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Aₜ = δₜ + γλ Aₜ₊₁, with δₜ = rₜ + γ V(sₜ₊₁) - V(sₜ).  All [T, N] or [T] -> advantages, value targets A + V

    `next_values` are those of the true next observations, before any reset. Nothing follows a termination, so its
    next value counts as 0; a truncation keeps it. Either one ends the sum.
    """
    deltas = rewards + gamma * next_values * terminated.logical_not() - values
    decays = gamma * gae_lambda * terminated.logical_or(truncated).logical_not().to(deltas.dtype)
    backwards = [torch.zeros_like(deltas[0])]
    for delta, decay in zip(deltas.flip(0), decays.flip(0), strict=True):
        backwards.append(delta.addcmul(decay, backwards[-1]))
    advantages = torch.stack(backwards[1:]).flip(0)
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
    """L = ½ mean (V - target)²; with a clip, the worse of V and V held within that of V_old.  All [B] -> []"""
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


# ======== 4. Collecting and updating ========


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

    def shuffle_and_split(self, parts: int) -> Iterator[Batch]:
        order = torch.randperm(len(self.obs))
        pieces = [column[order].tensor_split(parts) for column in self]
        return map(Batch._make, zip(*pieces, strict=True))


@torch.no_grad()
def collect(agent: Agent, envs: Envs, args: Args) -> Rollout:
    """Only the actor runs at each step: values and log-probabilities are cheaper in one batch afterwards."""
    steps, unseen, length = [], [], args.batch_size // args.num_envs
    with torch.inference_mode():  # Less overhead per call than no_grad.
        for t in range(length):
            unseen.append(envs.obs)
            if t in (0, length - 1) or len(unseen) * args.num_envs >= 32:  # With few envs, gather a batch first.
                agent.normalize.update(torch.cat(unseen))
                unseen.clear()
            obs = agent.normalize(envs.obs)
            actions = agent.sample(obs)  # Stored as drawn, so the ratio starts at 1. Only the env's copy is clipped.
            steps.append((obs, actions, *envs.step(agent.to_task_units(actions))))
    obs, actions, next_obs, rewards, terminated, truncated = map(torch.stack, zip(*steps, strict=True))
    agent.scale_reward.update(rewards, terminated | truncated)
    return Rollout(obs, actions, agent.normalize(next_obs), agent.scale_reward(rewards), terminated, truncated)


@torch.no_grad()
def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """Advantages and value targets under the present critic, flattened to [T × N]."""
    values = agent.value(rollout.obs)
    # V(sₜ₊₁) is already in the next row, except at a time limit and at the rollout's end.
    next_values, missing = values.roll(-1, dims=0), rollout.truncated.clone()
    missing[-1] = True
    next_values[missing] = agent.value(rollout.next_obs[missing])
    advantages, targets = compute_gae(
        rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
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


def update(state: TrainState, rollout: Rollout, args: Args) -> dict[str, Tensor | float]:
    """Several epochs of shuffled minibatches on one rollout. Returns the values for the curves under losses/."""
    agent, obs, actions = state.agent, rollout.obs.flatten(0, 1), rollout.actions.flatten(0, 1)
    with torch.no_grad():
        old_means, old_values = agent.mean_and_value(obs)
        old_log_std = agent.log_std.clone()
        old_log_probs = gaussian_log_prob(actions, old_means, old_log_std)
    kl_coef = obs.new_tensor(state.kl_coef)  # A float would make torch.compile start again whenever it changed.
    matrices = tuple(weight for weight in agent.parameters() if weight.dim() == 2)  # For decay, which spares log_std.
    shrink = 1 - args.weight_decay * state.optimizer.param_groups[0]["lr"]

    log_ratios = []
    for epoch in range(args.update_epochs):
        if epoch == 0 or args.recompute_adv:
            advantages, targets = estimate_advantages(agent, rollout, args)
        batch = Batch(obs, actions, old_means, old_log_probs, old_values, advantages, targets)
        for minibatch in batch.shuffle_and_split(args.num_minibatches):
            loss, log_ratio, parts = compiled(total_loss, args)(agent, minibatch, old_log_std, kl_coef, args)
            descend(state.optimizer, loss, args.max_grad_norm)
            if args.weight_decay:  # Kept out of the gradient, so that Adam does not rescale it.
                with torch.no_grad():
                    torch._foreach_mul_(matrices, shrink)
            log_ratios.append(log_ratio)
        approx_kl = (log_ratio.expm1() - log_ratio).mean()  # http://joschu.net/blog/kl-approx.html
        if args.target_kl is not None and approx_kl > args.target_kl:
            break

    with torch.no_grad():
        kl = gaussian_kl(old_means, old_log_std, agent.mean(obs), agent.log_std).mean()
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

    Networks, optimisers and other objects are restored in place, so build them in `create`.
    """

    envs: Envs
    agent: Agent
    optimizer: torch.optim.Optimizer
    kl_coef: float

    @classmethod
    def create(cls, args: Args, envs: Envs) -> TrainState:
        rollout_bytes = args.batch_size * (envs.spaces.obs_dim + envs.spaces.action_dim) * 4
        require_memory(4 * rollout_bytes, "a rollout and its copies", "lower --num-steps or --num-envs")
        if args.stagger_envs:
            envs.stagger()
        agent = Agent(args, envs.spaces).to(envs.device)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5, fused=True)
        return cls(envs, agent, optimizer, args.kl_coef)


def train(args: Args) -> Path:
    """Train until the budget is spent, and return the run's folder."""
    with Run(args) as run:
        args, envs = run.args, run.envs  # With --resume, these are the saved flags.
        state = TrainState.create(args, envs)
        budget = math.ceil(args.total_timesteps / args.batch_size) * args.batch_size
        sizes = (
            f"{budget // args.batch_size} rollouts of {args.num_envs} envs x {args.num_steps} steps, "
            f"{args.update_epochs} epochs of {args.num_minibatches} minibatches "
            f"of {args.batch_size // args.num_minibatches}"
        )
        run.start(state, budget, sizes)

        while envs.global_step < budget:
            learning_rate = args.learning_rate * (1 - envs.global_step / budget if args.anneal_lr else 1)
            state.optimizer.param_groups[0]["lr"] = learning_rate
            rollout = collect(state.agent, envs, args)
            losses = update(state, rollout, args)
            run.log({"charts/learning_rate": learning_rate} | {f"losses/{name}": x for name, x in losses.items()})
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

# /// script
# requires-python = ">=3.14"
# dependencies = ["numpy>=2.6", "pillow>=11", "tensorboard>=2.22", "tyro>=1.0.17,<2"]
# ///
"""Monte Carlo, TD, n-step and GAE on a grid small enough to solve exactly.

    python gae_gridworld.py
    python gae_gridworld.py episode --path 13 9 10 14 15 --alpha 0.5
    python gae_gridworld.py bias-variance --critic-error 3

Sections: 1 flags, 2 the world and its exact values, 3 estimators, 4 lessons, 5 output and command line.

States are numbered by rows, and the last is the goal, which ends the episode. A move into a wall stays put.
"""

import bisect
import contextlib
import io
import itertools
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro
from PIL import Image, ImageDraw
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

# ======== 1. Flags ========

RANGES = {
    "size": (2, 10), "slip": (0, 1), "epsilon": (0, 1), "gamma": (0, 1), "gae_lambda": (0, 1),
    "alpha": (0, 1), "n": (1, 10**6), "episodes": (1, 10**5), "seeds": (1, 1000),
    "seed": (0, 2**32 - 1), "critic_error": (0, 10**6), "samples": (1, 10**9), "iterations": (1, 10**4),
    "clip_coef": (0, 1), "ent_coef": (0, 100), "learning_rate": (0, 100),
}  # fmt: skip
MAX_SAMPLED_STEPS = 10**7


class UserError(ValueError):
    """Something for the user to put right. The command line prints it without a traceback."""


@dataclass(kw_only=True)
class Checked:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            low, high = RANGES.get(name, (-(10**9), 10**9))
            for item in value if isinstance(value, tuple) else [value]:
                if isinstance(item, int | float) and not low <= item <= high:
                    raise UserError(f"--{name.replace('_', '-')} must be in [{low}, {high}], not {item}")


@dataclass(kw_only=True)
class World(Checked):
    size: int = 4  # Cells along each side, at most 10.
    step_reward: float = -1.0  # What a move pays.
    goal_reward: float = 0.0  # What the move into the goal pays instead.
    slip: float = 0.0  # The chance that a move goes sideways.
    policy: Literal["uniform", "epsilon-greedy"] = "uniform"  # The policy whose values are estimated.
    epsilon: float = 0.2  # How often epsilon-greedy moves at random, and not towards the goal.
    gamma: float = 1.0  # Discount per step.


@dataclass(kw_only=True)
class Experiment(World):
    seed: int = 1  # One seed gives one result.
    run_dir: Path | None = None  # Where curves and pictures go, in place of a generated name under runs/.


@dataclass(kw_only=True)
class Episode(World):
    """One episode, update by update."""

    path: tuple[int, ...] = ()  # States up to the goal; left out, 9 10 6 7 11 10 14 15 on the 4x4 grid.
    alpha: float = 0.1  # Step size.
    n: int = 3  # Rewards in an n-step target.


@dataclass(kw_only=True)
class Trajectory(Checked):
    """GAE, step by step."""

    rewards: tuple[float, ...] = (-1, -1, -1, 9)  # One per step.
    values: tuple[float, ...] = (5, 6, 7, 8)  # The critic's value of the state before each step.
    bootstrap_value: float | None = None  # The value after the last step; left out, the last step terminates.
    gamma: float = 0.9  # Discount per step.
    gae_lambda: float = 0.9  # Shown beside 0 and 1.


@dataclass(kw_only=True)
class Compare(Experiment):
    """Learn V with each estimator, and measure its error."""

    alpha: float = 0.05  # Step size.
    n: tuple[int, ...] = (4, 16)  # The n-step methods to try.
    gae_lambda: tuple[float, ...] = (0.5, 0.8, 0.95)  # The lambda-returns to try.
    episodes: int = 300  # Episodes to learn from.
    seeds: int = 20  # Repeats to average over.


@dataclass(kw_only=True)
class BiasVariance(Experiment):
    """The bias and variance of GAE under a wrong critic, across lambda."""

    critic_error: float = 10.0  # The standard deviation of the critic's error in each state.
    gae_lambda: tuple[float, ...] = (0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 1)  # The values to try.
    samples: int = 500  # How many estimates of one advantage a batch averages.
    seeds: int = 50  # Wrong critics to average over.


@dataclass(kw_only=True)
class Control(Experiment):
    """Learn the shortest path with a tabular PPO."""

    gae_lambda: float = 0.8  # 0 trusts the critic, 1 the sampled returns.
    alpha: float = 0.5  # The critic's step size.
    learning_rate: float = 0.5  # The policy's step size.
    clip_coef: float = 0.2  # How far the ratio may move from 1.
    ent_coef: float = 0.02  # Weight of the entropy bonus.
    iterations: int = 150  # Rounds of collecting and updating.


@dataclass(kw_only=True)
class Tour(Experiment):
    """Every lesson in turn. This is what runs with no subcommand."""


# ======== 2. The world and its exact values ========
# Shapes: S states, A = 4 actions.

ARROWS, MOVES = "↑→↓←", [(-1, 0), (0, 1), (1, 0), (0, -1)]


class Walk(NamedTuple):
    states: list[int]  # One more than there are steps.
    actions: list[int]
    rewards: list[float]


class Grid:
    """transitions [S, A, S] and rewards [S] by the state arrived in. Nothing leaves the goal, so its value is 0."""

    def __init__(self, world: World) -> None:
        size, states = world.size, world.size**2
        self.size, self.goal, self.gamma = size, states - 1, world.gamma
        self.rewards = np.append(np.full(self.goal, world.step_reward), world.goal_reward)
        self.transitions, towards_goal = np.zeros((states, 4, states)), np.zeros((states, 4))
        for state, action in itertools.product(range(self.goal), range(4)):
            for turn, chance in (0, 1 - world.slip), (1, world.slip / 2), (-1, world.slip / 2):
                self.transitions[state, action, self.move(state, (action + turn) % 4)] += chance
            towards_goal[state, action] = self.move(state, action) > state
        towards_goal[self.goal] = 1
        epsilon = 1 if world.policy == "uniform" else world.epsilon
        self.policy = epsilon / 4 + (1 - epsilon) * towards_goal / towards_goal.sum(1, keepdims=True)

    def move(self, state: int, action: int) -> int:
        row, column = np.clip(np.add(divmod(state, self.size), MOVES[action]), 0, self.size - 1)
        return int(row * self.size + column)

    def chain(self, policy: np.ndarray) -> np.ndarray:
        """P(s′ | s) under a policy.  [S, A] -> [S, S]"""
        return np.einsum("sa,sat->st", policy, self.transitions)

    def reaches_goal(self, policy: np.ndarray) -> bool:
        linked = (self.chain(policy) > 1e-12) | np.eye(self.goal + 1, dtype=bool)
        return bool(np.linalg.matrix_power(linked, self.goal)[:, self.goal].all())

    def solve(self, policy: np.ndarray, payoffs: np.ndarray, discount: float) -> tuple[np.ndarray, np.ndarray]:
        """The Bellman equations Q(s, a) = E[payoff + discount V(s′)] and V = Σ π Q, for payoffs by (s, a, s′)."""
        if discount == 1 and not self.reaches_goal(policy):
            raise UserError("this policy cannot reach the goal, so its episodes never end: change --slip or --epsilon")
        expected = (self.transitions * payoffs).sum(-1)
        v = np.linalg.solve(np.eye(self.goal + 1) - discount * self.chain(policy), (policy * expected).sum(1))
        return v, expected + discount * self.transitions @ v

    def true_values(self, policy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """V [S], Q [S, A] and the advantage A = Q - V."""
        v, q = self.solve(policy, self.rewards, self.gamma)
        return v, q, q - v[:, None]

    def optimal_values(self) -> np.ndarray:
        """Policy iteration, from the uniform policy."""
        policy = np.full((self.goal + 1, 4), 0.25)
        while True:
            v, _, advantages = self.true_values(policy)
            improvable = advantages.max(1) > 1e-9 * (1 + np.abs(v))
            if not improvable.any():
                return v
            policy[improvable] = np.eye(4)[advantages.argmax(1)[improvable]]

    def visits(self, policy: np.ndarray) -> np.ndarray:
        """The expected number of visits to each state in an episode that starts anywhere.  -> [S]"""
        self.solve(policy, self.rewards, discount=1)  # Refuses episodes that never end.
        visits = np.linalg.solve(np.eye(self.goal) - self.chain(policy)[:-1, :-1].T, np.full(self.goal, 1 / self.goal))
        return np.append(visits, 0)

    def walks(self, policy: np.ndarray, rng: np.random.Generator, limit: float = np.inf) -> Iterator[Walk]:
        """Episodes from random starts, each ending at the goal or after `limit` steps."""
        outcomes = (policy[:, :, None] * self.transitions).reshape(self.goal + 1, -1).cumsum(1).tolist()
        while True:
            states, actions = [int(rng.integers(self.goal))], list[int]()
            while states[-1] != self.goal and len(actions) < limit:
                sums = outcomes[states[-1]]
                action, state = divmod(bisect.bisect(sums, rng.random() * sums[-1]), self.goal + 1)
                actions.append(action)
                states.append(state)
            yield Walk(states, actions, self.rewards[states[1:]].tolist())


# ======== 3. Estimators ========
# Each yields (step, target) pairs. They are lazy, so a TD target sees the updates made before it.

Targets = Iterator[tuple[int, float]]
Estimator = Callable[[Walk, list[float], float], Targets]


def monte_carlo(walk: Walk, v: list[float], gamma: float) -> Targets:
    """Gₜ = rₜ + γ Gₜ₊₁: the return that follows each state's first visit."""
    returns = list(itertools.accumulate(reversed(walk.rewards), lambda later, reward: reward + gamma * later))[::-1]
    for state in dict.fromkeys(walk.states[:-1]):
        t = walk.states.index(state)
        yield t, returns[t]


def td0(walk: Walk, v: list[float], gamma: float) -> Targets:
    """rₜ + γ V(sₜ₊₁)"""
    for t, reward in enumerate(walk.rewards):
        yield t, reward + gamma * v[walk.states[t + 1]]


def n_step(walk: Walk, v: list[float], gamma: float, n: int) -> Targets:
    """rₜ + γ rₜ₊₁ + ... + γⁿ V(sₜ₊ₙ), or up to the goal if that comes first."""
    for t in range(len(walk.rewards)):
        rewards = walk.rewards[t : t + n]
        target = v[walk.states[t + len(rewards)]]
        for reward in reversed(rewards):
            target = reward + gamma * target
        yield t, target


def compute_gae(
    rewards: Sequence[float], values: Sequence[float], last_value: float, gamma: float, gae_lambda: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """δₜ = rₜ + γ Vₜ₊₁ - Vₜ and Aₜ = δₜ + γλ Aₜ₊₁.  -> δ, A, value targets A + V.

    `last_value` is that of the state after the last step, and 0 after a termination.
    """
    deltas = np.add(rewards, gamma * np.append(values[1:], last_value)) - values
    backwards = itertools.accumulate(deltas[::-1].tolist(), lambda later, delta: delta + gamma * gae_lambda * later)
    advantages = np.array(list(backwards))[::-1]
    return deltas, advantages, advantages + values


def lambda_return(walk: Walk, v: list[float], gamma: float, gae_lambda: float) -> Targets:
    """GAE's value targets: all the n-step targets, averaged with weights (1 - λ) λⁿ⁻¹."""
    *values, last_value = (v[state] for state in walk.states)
    yield from enumerate(compute_gae(walk.rewards, values, last_value, gamma, gae_lambda)[2].tolist())


def learn(estimator: Estimator, walk: Walk, v: list[float], gamma: float, alpha: float) -> list[tuple[float, ...]]:
    """V(s) += α (target - V(s)), in place. Returns each update as (step, state, target, error, new value)."""
    updates: list[tuple[float, ...]] = []
    for t, target in estimator(walk, v, gamma):
        state = walk.states[t]
        error = target - v[state]
        v[state] += alpha * error
        updates.append((t, state, target, error, v[state]))
    return updates


def gae_moments(grid: Grid, critic: np.ndarray, gae_lambda: float) -> tuple[np.ndarray, np.ndarray]:
    """The exact mean and variance of GAE, given the first state and action.  [S] -> [S, A], [S, A]

    Â = δ + γλ Â′ is a Bellman equation with payoff δ, and so is its square: Â² = (δ² + 2γλ δ Â′) + (γλ)² Â′².
    """
    decay, deltas = grid.gamma * gae_lambda, grid.rewards + grid.gamma * critic - critic[:, None, None]
    later, mean = grid.solve(grid.policy, deltas, decay)
    _, mean_square = grid.solve(grid.policy, deltas**2 + 2 * decay * deltas * later, decay**2)
    return mean, np.maximum(mean_square - mean**2, 0)


def gae_errors(grid: Grid, critic: np.ndarray, gae_lambda: float) -> tuple[float, float]:
    """GAE's bias² and variance, averaged over states and actions as often as the policy meets them."""
    mean, variance = gae_moments(grid, critic, gae_lambda)
    bias = mean - grid.true_values(grid.policy)[2]
    # What shifts all of a state's actions alike is a baseline, and leaves the policy gradient as it was.
    bias -= (grid.policy * bias).sum(1, keepdims=True)
    weights = grid.visits(grid.policy)[:, None] * grid.policy
    return float(np.average(bias**2, weights=weights)), float(np.average(variance, weights=weights))


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def ppo_gradient(
    logits: np.ndarray, old_policy: np.ndarray, states: np.ndarray, actions: np.ndarray, advantages: np.ndarray,
    clip_coef: float, ent_coef: float,
) -> np.ndarray:  # fmt: skip
    """The gradient of Σ [min(r A, clip(r) A) + ent_coef H] over the samples, with respect to the logits [S, A]."""
    policy = softmax(logits)[states]
    ratio = policy[np.arange(len(states)), actions] / old_policy[states, actions]
    clipped = np.where(advantages > 0, ratio > 1 + clip_coef, ratio < 1 - clip_coef)
    surrogate = (~clipped * ratio * advantages)[:, None] * (np.eye(4)[actions] - policy)
    log_policy = np.log(policy + 1e-300)
    entropy = -policy * (log_policy - (policy * log_policy).sum(1, keepdims=True))
    gradient = np.zeros_like(logits)
    np.add.at(gradient, states, surrogate + ent_coef * entropy)
    return gradient


def tabular_ppo(grid: Grid, args: Control) -> Iterator[np.ndarray]:
    """Collect, estimate advantages, take a few clipped steps. Yields the policy after each round."""
    rng, logits, v = np.random.default_rng(args.seed), np.zeros((grid.goal + 1, 4)), np.zeros(grid.goal + 1)
    for _ in range(args.iterations):
        old_policy, samples = softmax(logits), []
        for walk in itertools.islice(grid.walks(old_policy, rng, limit=4 * grid.size), 4 * grid.goal):
            *values, last_value = v[walk.states]  # 0 at the goal; a walk cut short bootstraps.
            _, estimates, _ = compute_gae(walk.rewards, values, last_value, grid.gamma, args.gae_lambda)
            samples.append((walk.states[:-1], walk.actions, estimates))
        states, actions, advantages = map(np.concatenate, zip(*samples, strict=True))
        counts = np.maximum(np.bincount(states, minlength=len(v)), 1)  # Rare states learn as fast as common ones.
        v += args.alpha * np.bincount(states, advantages, len(v)) / counts
        advantages /= advantages.std() + 1e-8
        for _ in range(4):
            gradient = ppo_gradient(logits, old_policy, states, actions, advantages, args.clip_coef, args.ent_coef)
            logits += args.learning_rate * gradient / counts[:, None]
        yield softmax(logits)


# ======== 4. Lessons ========


def episode(args: Episode) -> None:
    grid, size = Grid(args), args.size
    along_the_edge = [*range(size - 1), *range(size - 1, size**2, size)]
    path = list(args.path) or ([9, 10, 6, 7, 11, 10, 14, 15] if size == 4 else along_the_edge)
    if not all(0 <= state <= grid.goal for state in path):
        raise UserError(f"--path must hold states from 0 to {grid.goal}")
    for here, there in itertools.pairwise(path):
        if not (options := np.flatnonzero(grid.transitions[here].sum(0)).tolist()):
            raise UserError(f"--path goes on after the goal, {here}: end it there")
        if there not in options:
            raise UserError(f"--path has an impossible move from {here} to {there}: one move leads to {options}")
    if len(path) < 2 or path[-1] != grid.goal:
        raise UserError(f"--path must make at least one move and end at the goal, {grid.goal}")

    walk = Walk(path, [], grid.rewards[path[1:]].tolist())
    heading(
        f"One episode: {' → '.join(map(str, path))}, with γ = {args.gamma:g}, α = {args.alpha:g} and V = 0 at first"
    )
    print_grid(range(size**2), size)
    methods: list[tuple[str, Estimator, int]] = [
        ("First-visit Monte Carlo", monte_carlo, len(path)),
        ("TD(0)", td0, 1),
        (f"{args.n}-step TD", partial(n_step, n=args.n), args.n),
    ]
    for name, estimator, n in methods:
        rows = []
        for t, state, *numbers in learn(estimator, walk, [0.0] * size**2, args.gamma, args.alpha):
            rewards = walk.rewards[int(t) :][:n]
            formula = f"{sum(args.gamma**k * reward for k, reward in enumerate(rewards)):g}"
            if (end := path[int(t) + len(rewards)]) != grid.goal:
                formula += f" + V({end})" if args.gamma == 1 else f" + {args.gamma ** len(rewards):g} V({end})"
            rows.append([t, state, formula, *numbers])
        print_table(name, ["step", "state", "target is", "target", "error", "new V"], rows)


def trajectory(args: Trajectory) -> None:
    if not len(args.rewards) == len(args.values) > 0:
        lengths = f"--rewards has {len(args.rewards)} numbers and --values has {len(args.values)}"
        raise UserError(f"{lengths}: give lists of equal length, one number for each step")
    ending = "terminates" if args.bootstrap_value is None else f"bootstraps from {args.bootstrap_value:g}"
    heading(f"GAE on one trajectory: γ = {args.gamma:g}, and the last step {ending}")
    print("δ(t) = r(t) + γ V(t+1) - V(t);  A(t) = δ(t) + γλ A(t+1);  value target = A(t) + V(t)")
    for gae_lambda in dict.fromkeys([args.gae_lambda, 0, 1]):
        columns = compute_gae(args.rewards, args.values, args.bootstrap_value or 0, args.gamma, gae_lambda)
        rows = zip(itertools.count(), map(float, args.rewards), map(float, args.values), *columns)
        print_table(f"λ = {gae_lambda:g}", ["step", "reward", "value", "TD error", "advantage", "value target"], rows)


def compare(args: Compare, board: Board) -> None:
    grid = Grid(args)
    truth = grid.true_values(grid.policy)[0]
    if (steps := grid.visits(grid.policy).sum() * args.episodes * args.seeds) > MAX_SAMPLED_STEPS:
        raise UserError(
            f"that needs {steps:.1e} steps, and the limit is {MAX_SAMPLED_STEPS:.0e}: lower --episodes or --seeds"
        )
    methods: dict[str, Estimator] = {"MC": monte_carlo, "TD(0)": td0}
    methods |= {f"n={n}": partial(n_step, n=n) for n in args.n}
    methods |= {f"λ={x:g}": partial(lambda_return, gae_lambda=x) for x in args.gae_lambda}
    errors = {name: np.zeros(args.episodes + 1) for name in methods}
    for seed in range(args.seeds):
        walks = grid.walks(grid.policy, np.random.default_rng([args.seed, seed]))
        learned = {name: [0.0] * len(truth) for name in methods}
        for index in range(args.episodes + 1):
            walk = next(walks)  # Every method learns from the same episodes.
            for name, v in learned.items():
                if index > 0:
                    learn(methods[name], walk, v, args.gamma, args.alpha)
                errors[name][index] += np.linalg.norm(v - truth) / np.sqrt(grid.goal) / args.seeds

    heading(f"Learning V: the {args.policy} policy, α = {args.alpha:g}, {args.seeds} seeds")
    marks = sorted({args.episodes * percent // 100 for percent in (0, 5, 10, 25, 50, 100)})
    rows = [[name, *curve[marks]] for name, curve in errors.items()]
    print_table("Root-mean-square error after this many episodes", ["method", *map(str, marks)], rows)
    grids = {"true V": truth} | {name: np.array(v) for name, v in learned.items()}
    for name, values in grids.items():
        print(f"\n{name}" if values is truth else f"\n{name}, as one seed learned it")
        print_grid((f"{value:z.1f}" for value in values), args.size)
    board.curves("compare", np.arange(args.episodes + 1), errors, "episodes", "RMS error of V")
    board.heat_maps("values", grids, args.size)


def bias_variance(args: BiasVariance, board: Board) -> None:
    grid, lambdas = Grid(args), np.unique(args.gae_lambda).astype(float)
    if len(lambdas) == 0:
        raise UserError("--gae-lambda needs at least one value")
    noise = np.random.default_rng(args.seed).normal(0, args.critic_error, (args.seeds, grid.goal + 1))
    noise[:, grid.goal] = 0
    critics = grid.true_values(grid.policy)[0] + noise
    bias, variance = np.mean([[gae_errors(grid, critic, x) for x in lambdas] for critic in critics], axis=0).T
    batch = f"MSE of a mean of {args.samples}"
    curves = {"bias²": bias, "variance": variance, "MSE": bias + variance, batch: bias + variance / args.samples}

    heading(f"Bias and variance of GAE: the critic is wrong by about {args.critic_error:g} in each state")
    print_table(
        "Against the true advantage", ["λ", *curves], zip(map("{:g}".format, lambdas), *curves.values(), strict=True)
    )
    print(f"\nThe best λ is {lambdas[curves['MSE'].argmin()]:g} for one estimate,", end=" ")
    print(
        f"and {lambdas[curves[batch].argmin()]:g} for a mean of {args.samples}: averaging removes variance, not bias."
    )
    board.curves("bias-variance", lambdas, curves, "λ", "squared error", steps_per_unit=100, scale="symlog")


def control(args: Control, board: Board) -> None:
    if args.gamma == 1 and args.step_reward > 0:
        raise UserError("with a positive --step-reward it pays to walk for ever: make it negative, or lower --gamma")
    grid = Grid(args)

    def mean_return(policy: np.ndarray) -> float:
        endless = args.gamma == 1 and not grid.reaches_goal(policy)
        return -np.inf if endless else float(grid.true_values(policy)[0][:-1].mean())

    policies, optimum = list(tabular_ppo(grid, args)), float(grid.optimal_values()[:-1].mean())
    returns, greedy = np.array([mean_return(policy) for policy in policies]), policies[-1].argmax(1)
    heading(f"Control: a tabular PPO after {args.iterations} rounds")
    print_grid([*(ARROWS[action] for action in greedy[:-1]), "G"], args.size)
    rows = [["learned, sampled", returns[-1]], ["the arrows", mean_return(np.eye(4)[greedy])], ["optimum", optimum]]
    print_table("Exact return, averaged over the starts", ["policy", "return"], rows)
    curves = {"learned": returns, "optimum": np.full_like(returns, optimum)}
    board.curves("control", np.arange(1, args.iterations + 1), curves, "rounds", "return")


def tour(args: Tour, board: Board) -> None:
    world = {field.name: getattr(args, field.name) for field in fields(World)}
    episode(Episode(**world))
    trajectory(Trajectory())
    compare(Compare(**vars(args)), board)
    bias_variance(BiasVariance(**vars(args)), board)
    control(Control(**vars(args)), board)


# ======== 5. Output and command line ========


def heading(text: str) -> None:
    print(f"\n{text}\n{'=' * len(text)}")


def print_table(title: str, header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    cells = [header, *([f"{x:z.4f}" if isinstance(x, float) else str(x) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}", *("  " + "  ".join(map(str.rjust, row, widths, strict=True)) for row in cells), sep="\n")


def print_grid(items: Iterable[object], size: int) -> None:
    cells = list(map(str, items))
    for row in np.reshape(cells, (size, size)):
        print("".join(cell.rjust(max(map(len, cells)) + 2) for cell in row))


class Board:
    """A run folder for TensorBoard, made at the first write. Pictures are saved there as PNG files too."""

    def __init__(self, folder: Path | None) -> None:
        self.dir = folder.expanduser() if folder else Path("runs", f"gridworld__{time.time_ns()}")
        if any(self.dir.glob("events.out.*")):
            raise UserError(f"{self.dir} already holds a run: choose another --run-dir")
        self.writer: EventFileWriter | None = None

    def write(self, step: int, **value: Any) -> None:
        self.writer = self.writer or EventFileWriter(str(self.dir.resolve()))
        self.writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=[value])))

    def picture(self, name: str, save: Callable[..., None]) -> None:
        save(png := io.BytesIO(), format="png")
        width, height = Image.open(png).size
        self.write(0, tag=name, image={"width": width, "height": height, "encoded_image_string": png.getvalue()})
        (self.dir / f"{name}.png").write_bytes(png.getvalue())

    def curves(
        self, name: str, x: np.ndarray, curves: dict[str, np.ndarray], xlabel: str, ylabel: str,
        steps_per_unit: int = 1, scale: str = "linear",
    ) -> None:  # fmt: skip
        for label, curve in curves.items():
            for position, value in zip(x, curve, strict=True):
                self.write(round(position * steps_per_unit), tag=f"{name}/{label}", simple_value=value)
        with contextlib.suppress(ImportError):  # TensorBoard draws the same curves without matplotlib.
            from matplotlib.figure import Figure

            figure = Figure(figsize=(7, 4), layout="constrained")
            axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel, yscale=scale)
            for label, curve in curves.items():
                axes.plot(x, curve, label=label)
            axes.grid(alpha=0.3)
            axes.legend()
            self.picture(name, figure.savefig)

    def heat_maps(self, name: str, grids: dict[str, np.ndarray], size: int) -> None:
        """Four to a row, on one colour scale."""
        cell, low, high = 48, np.min(list(grids.values())), np.max(list(grids.values()))
        panel = cell * size + 32
        image = Image.new("RGB", (4 * panel, -(-len(grids) // 4) * panel + 8), "white")
        draw = ImageDraw.Draw(image)
        for index, (title, values) in enumerate(grids.items()):
            left, top = index % 4 * panel + 16, index // 4 * panel + 32
            draw.text((left, top - 20), title.replace("λ", "lambda"), "black", font_size=15)
            for state, value in enumerate(values):
                x, y = left + state % size * cell, top + state // size * cell
                colour = tuple(int(np.interp(value, [low, high], ends)) for ends in [(90, 255), (150, 245), (220, 190)])
                draw.rectangle([x, y, x + cell - 2, y + cell - 2], colour)
                draw.text((x + cell / 2, y + cell / 2), f"{value:z.1f}", "black", anchor="mm", font_size=13)
        self.picture(name, image.save)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
            print(f"\nCurves and pictures: tensorboard --logdir {shlex.quote(str(self.dir))}")


def parse_args(argv: list[str]) -> Checked:
    words: list[str] = []
    for word in argv:  # Lists are often pasted from a page, as "[−1, −1, 9]" or "9 → 10".
        plain = word.replace("−", "-").replace("->", " ").replace("→", " ")
        is_list = re.fullmatch(r"[-\d\s.,\[\]]+", plain) and words[-1:] not in (["--run-dir"], ["--run_dir"])
        words += re.findall(r"[-\d.]+", plain) if is_list else [word]
    if not words or words[0].startswith("--") and words[0] != "--help":
        words.insert(0, "tour")
    lessons = Tour | Episode | Trajectory | Compare | BiasVariance | Control
    return tyro.cli(lessons, args=words, description=__doc__.splitlines()[0])


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        args = parse_args(sys.argv[1:])
        lessons: dict[type, Callable[..., None]] = {
            Episode: episode, Trajectory: trajectory, Compare: compare, BiasVariance: bias_variance, Control: control,
            Tour: tour,
        }  # fmt: skip
        if isinstance(args, Experiment):
            with contextlib.closing(Board(args.run_dir)) as board:
                lessons[type(args)](args, board)
        else:
            lessons[type(args)](args)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

"""--vectorized: one batched env, stepped in place of a script's copies. Nothing here loops over all the envs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from onefile_rl.errors import UserError
from onefile_rl.extras import batched_envs
from onefile_rl.extras.batched_envs import as_array, as_arrays, like_observations, row_of
from onefile_rl.extras.console import warn
from onefile_rl.runs.protocol import Features, Flags, JsonObject, Script


def flatten(space: gym.Space[Any], batch: Any) -> np.ndarray:
    """gymnasium.spaces.flatten, for a whole batch.  -> [N, F]"""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return np.hstack([flatten(part, batch[key]) for key, part in parts])
    rows = as_array(batch, np.float64).reshape(len(batch), -1)
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
        choices = (rows - np.ravel(space.start)).T[..., None]
        return np.hstack(
            [choice == np.arange(count) for choice, count in zip(choices, counts, strict=True)], dtype=float
        )
    return rows


def columns(info: JsonObject, keys: list[Any], count: int, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The numbers under these keys of a batched info, nested ones too, with 0 for an env that gave none."""
    for key in keys:
        if isinstance(info[key], dict):
            inner = [name for name in info[key] if not str(name).startswith("_")]
            yield from columns(info[key], inner, count, f"{prefix}{key}/")
        elif (values := as_array(info[key])).dtype.kind in "biuf" and values.shape[:1] == (count,):
            is_given = as_array(info.get(f"_{key}", True), bool).reshape(-1, 1)
            yield f"{prefix}{key}", np.where(is_given, values.reshape(count, -1), 0)


class Episode(NamedTuple):
    length: int
    total_reward: float
    terms: JsonObject
    success: bool | None
    ending: str = "whole"


class Tally:
    """The sums over each env's present episode."""

    def __init__(self, args: Flags) -> None:
        self.count, self.log_info = args.num_envs, args.log_info
        self.lengths, self.returns = np.zeros(self.count, int), np.zeros(self.count)
        self.terms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(self.count))
        self.success: np.ndarray | None = None  # On the latest step, once the task has told of any.

    def read_info(self, info: JsonObject, rows: np.ndarray) -> None:
        """For the envs where `rows` is true."""
        terms = [key for key in info if str(key).startswith("reward") or key in self.log_info]
        for name, values in columns(info, terms, self.count):
            if values.shape[1] == 1:
                self.terms[name] += np.where(rows, values[:, 0], 0)
        flags = [values for _, values in columns(info, list(info.keys() & {"is_success", "success"}), self.count)]
        if flags or self.success is not None:
            now = np.hstack(flags).all(axis=1) if flags else False
            self.success = np.where(rows, now, False if self.success is None else self.success)

    def add(self, rewards: np.ndarray, is_real: np.ndarray, ended: np.ndarray) -> dict[int, Any]:
        """-> the episodes that have ended"""
        self.lengths += is_real
        self.returns += np.where(is_real, rewards, 0)
        episodes = {}
        for index in np.flatnonzero(ended).tolist():
            terms = {name: sums.item(index) for name, sums in self.terms.items()}
            success = None if self.success is None else self.success.item(index)
            episodes[index] = Episode(self.lengths.item(index), self.returns.item(index), terms, success)
        for sums in self.lengths, self.returns, *self.terms.values():
            sums[ended] = 0
        return episodes


class Batch:
    """It has the methods of the scripts' Copies.

    Under next-step autoreset, an env spends the step after an episode on its reset. That is no transition, so `rows`
    names another env whose transition stands in for it.
    """

    def __init__(self, script: Script, args: Flags) -> None:
        self.args, self.sample = args, script.env(args, 1)
        self.sample.task.close()  # A simulator may allow only one at a time.
        if not isinstance(self.sample.task.env, batched_envs.BatchOfOne):
            raise UserError("make_env's own wrappers cannot wrap a batch: give vector wrappers with --wrappers instead")
        self.features = cast(Features, self.sample.task)
        self.batched = batched_envs.make_batched(args, args.num_envs)
        self.mode = batched_envs.autoreset_mode(self.batched)
        self.rows: np.ndarray | slice = slice(None)
        self.steps = 0

    def reset(self) -> np.ndarray:
        seed = np.random.SeedSequence([self.args.seed, 1, self.steps]).generate_state(1).item() % self.args.env_seeds
        self.first_obs, _ = self.batched.reset(seed=seed)
        self.seen = self.features.padded(flatten(self.features.task_space, self.first_obs))
        self.is_resetting, self.tally = np.zeros(self.args.num_envs, bool), Tally(self.args)
        return self.seen

    def send(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, JsonObject]:
        actions = like_observations(actions.astype(self.batched.single_action_space.dtype), self.first_obs)
        obs, rewards, terminated, truncated, info = self.batched.step(actions)
        flags = (as_array(flag, bool).reshape(len(actions)) & ~self.is_resetting for flag in (terminated, truncated))
        rewards = as_array(rewards, float).reshape(len(actions))
        return flatten(self.features.task_space, obs), rewards, next(flags), next(flags), info

    def last_observations(self, info: JsonObject, ended: np.ndarray) -> np.ndarray:
        final, space = batched_envs.final_observations(info, len(ended)), self.features.task_space
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            return np.array(
                [gym.spaces.flatten(space, as_arrays(row_of(final, i))) for i in np.flatnonzero(ended).tolist()]
            )
        return flatten(space, final)[ended]

    def step(self, actions: np.ndarray) -> tuple[list[np.ndarray], dict[int, Any]]:
        self.steps += 1
        obs, rewards, terminated, truncated, info = self.send(actions)
        ended, is_real, next_obs = terminated | truncated, ~self.is_resetting, obs.copy()
        self.tally.read_info(info, is_real & ~ended)
        if ended.any():
            self.tally.read_info(batched_envs.final_info(info), ended)
        episodes = self.tally.add(rewards, is_real, ended)

        begins = self.is_resetting  # The envs whose row of `obs` is an episode's first.
        if self.mode == AutoresetMode.SAME_STEP and ended.any():
            next_obs[ended], begins = self.last_observations(info, ended), ended
        elif self.mode == AutoresetMode.DISABLED and ended.any():
            first_obs, _ = self.batched.reset(options={"reset_mask": like_observations(ended.copy(), self.first_obs)})
            obs, begins = flatten(self.features.task_space, first_obs), ended
        elif ended.all():  # No env would have a transition to lend in the next step, so it is taken now.
            obs, begins = self.send(actions)[0], ended
        self.is_resetting = ended & ~begins

        if self.features.history > 1:
            next_obs = self.features.shifted(self.seen, flatten(self.batched.single_action_space, actions), next_obs)
        self.seen = next_obs.copy()
        self.seen[begins] = self.features.padded(obs[begins])
        self.rows = slice(None) if is_real.all() else self.stand_ins(is_real)
        transition = [column[self.rows] for column in (next_obs, rewards, terminated)]
        return [*transition, truncated | ~is_real, self.seen], episodes

    def stand_ins(self, is_real: np.ndarray) -> np.ndarray:
        """Each env itself, or else the next of the real ones, which take turns."""
        rows, real = np.arange(len(is_real)), np.flatnonzero(is_real)
        rows[~is_real] = real[(self.steps + np.arange(len(rows) - len(real))) % len(real)]
        return rows

    def snapshots(self) -> list[Any]:
        return [self.steps]

    def restore(self, snapshots: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        (self.steps,) = snapshots
        if self.steps:
            warn("a batched env's state cannot be restored, so it resumes with fresh episodes. All else is as it was")
        return self.reset(), np.ones(self.args.num_envs, bool)

    def close(self) -> None:
        self.batched.close()

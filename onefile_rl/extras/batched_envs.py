"""Making the batched env that --vectorized names, and reading what it returns, whether in NumPy or in torch."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from onefile_rl.errors import UserError
from onefile_rl.extras.wording import explained
from onefile_rl.runs.protocol import Flags, JsonObject

Batched = VectorEnv[Any, Any, Any]


class SeededPool(VectorWrapper):
    """envpool takes a seed only as it is made."""

    def __init__(self, make: Callable[..., Batched]) -> None:
        with explained("envpool cannot make this task: check --env-id and --env-kwargs", "envpool"):
            super().__init__(make())
        self.make = make

    def reset(self, *, seed: Any = None, options: JsonObject | None = None) -> tuple[Any, JsonObject]:
        self.env.close()
        self.env = self.make(seed=seed % 2**30)  # It adds each env's index, in 32 bits.
        return self.env.reset()


def make_unwrapped(env_id: str, kwargs: JsonObject) -> Any:
    module_name, _, name = env_id.rpartition(":")
    module = importlib.import_module(module_name) if module_name else None
    maker = getattr(module, name, None)
    if module and module_name == "envpool":
        return SeededPool(functools.partial(maker or functools.partial(module.make_gymnasium, name), **kwargs))
    if maker:
        return maker(**kwargs)
    return gym.make_vec(env_id, vectorization_mode="vector_entry_point", **kwargs)


def make_batched(args: Flags, num_envs: int, **kwargs: Any) -> Batched:
    kinds = "a task with a vector entry point, envpool:Name-v0 (pip install envpool), or module:callable(num_envs)"
    with explained(f"cannot make {args.env_id} as a batch: --vectorized takes {kinds}"):
        batched = make_unwrapped(args.env_id, args.env_kwargs | kwargs | {"num_envs": num_envs})
    for name in args.wrappers:
        with explained(f"with --vectorized, --wrappers {name} must be the module:name of a vector env's wrapper"):
            batched = pkgutil.resolve_name(name)(batched)
    if not isinstance(batched, VectorEnv) or getattr(batched, "num_envs", None) != num_envs:
        raise UserError(f"{args.env_id} must give a gymnasium.vector.VectorEnv whose num_envs is the one it was given")
    with explained(f"{args.env_id} must have a single_observation_space and a single_action_space"):
        _ = batched.single_observation_space, batched.single_action_space
    return batched


def autoreset_mode(batched: Batched) -> AutoresetMode:
    """It is never guessed, since a wrong guess would join episodes without a sign."""
    advice = "gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED"
    with explained(f'a batched env must say when it resets: set its metadata["autoreset_mode"] to {advice}'):
        return AutoresetMode(batched.metadata["autoreset_mode"])


def as_array(value: Any, dtype: Any = None) -> np.ndarray:
    """A copy, since a simulator may write into the same memory again."""
    return np.array(value.numpy(force=True) if hasattr(value, "detach") else value, dtype)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | tuple):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
    return [value]


def like_observations(array: np.ndarray, obs: Any) -> Any:
    """A simulator that gives tensors is given tensors, on its device."""
    example = leaves(obs)[0]
    if hasattr(example, "detach"):
        import torch  # Late, as the workers import this module.

        return torch.from_numpy(array).to(example.device)
    return array


def row_of(value: Any, index: int) -> Any:
    """One env's part of a batch of observations, or of a column of an info."""
    if isinstance(value, dict):
        return {key: row_of(part, index) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(row_of(part, index) for part in value)
    return value[index]


def as_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_arrays(part) for key, part in value.items()}
    return tuple(map(as_arrays, value)) if isinstance(value, tuple) else as_array(value)


def final_observations(info: JsonObject, num_envs: int) -> Any:
    """Under same-step autoreset: a batch, or as in gymnasium's own envs, one object for each env."""
    if "final_obs" not in info or len(leaves(info["final_obs"])[0]) != num_envs:
        advice = 'give the last observations as info["final_obs"], with a row for every env'
        raise UserError(f"a batched env that resets in the same step must {advice}")
    return info["final_obs"]


def final_info(info: JsonObject) -> JsonObject:
    """That of the envs whose episodes have ended."""
    if not isinstance(final := info.get("final_info", info), dict):
        raise UserError('info["final_info"] must be a dict of arrays, like info itself: make it one, or leave it out')
    return final


def info_of_one(info: JsonObject) -> JsonObject:
    """For a batch of one env."""
    result: JsonObject = {}
    for key, value in info.items():
        if isinstance(value, dict):
            result[key] = info_of_one(value)
        elif not str(key).startswith("_"):
            result[key] = as_array(value)[0] if getattr(value, "shape", ())[:1] == (1,) else value
    return result


class BatchOfOne(gym.Env[Any, Any]):
    """A batch of one as a plain env, so that it is tried, evaluated, filmed and described like any other."""

    def __init__(self, batched: Batched) -> None:
        self.batched, self.mode = batched, autoreset_mode(batched)
        self.observation_space, self.action_space = batched.single_observation_space, batched.single_action_space
        self.metadata = dict(batched.metadata)
        if hasattr(batched.unwrapped, "dt"):
            self.dt = batched.unwrapped.dt

    def reset(self, *, seed: int | None = None, options: JsonObject | None = None) -> tuple[Any, JsonObject]:
        super().reset(seed=seed)
        self.first_obs, _ = self.batched.reset(seed=int(self.np_random.integers(2**31)) if seed is None else seed)
        return as_arrays(row_of(self.first_obs, 0)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, JsonObject]:
        actions = like_observations(np.array([action], self.action_space.dtype), self.first_obs)
        obs, *outcome, info = self.batched.step(actions)
        reward, terminated, truncated = (as_array(column).item() for column in outcome)
        if self.mode == AutoresetMode.SAME_STEP and (terminated or truncated):
            obs, info = final_observations(info, 1), final_info(info)
        return as_arrays(row_of(obs, 0)), reward, bool(terminated), bool(truncated), info_of_one(info)

    def render(self) -> Any:
        frames: Any = self.batched.render()
        return as_array(frames[0])

    def close(self) -> None:
        self.batched.close()

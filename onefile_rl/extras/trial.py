"""Trying a task before a run, to name the usual mistakes in an env while nothing has been written."""

import contextlib
import copy
import difflib
import math
import pkgutil
import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.wrappers import vector

from onefile_rl.errors import UserError
from onefile_rl.extras.batched_envs import BatchOfOne, make_batched
from onefile_rl.extras.console import warn
from onefile_rl.extras.task_files import layers
from onefile_rl.extras.wording import explained
from onefile_rl.runs.protocol import Env, Flags, JsonObject, Script

Task = gym.Env[Any, Any]
KEEPS_STATE = (
    "ignores its seed, or keeps state across resets, as a curriculum does. Evaluation has copies of its own, which "
    "begin where a new one does (--eval-env-kwargs can set that), and so does every copy after --resume"
)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and afterwards put them back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def make_as_flagged(args: Flags, kwargs: JsonObject) -> Task:
    if args.vectorized:
        return BatchOfOne(make_batched(args, 1, **kwargs))
    known = {name.lower(): name for name in gym.registry}
    is_known = args.env_id in gym.registry or ":" in args.env_id
    close = [] if is_known else difflib.get_close_matches(args.env_id.lower(), known, n=1)
    advice = f"did you mean {known[close[0]]}?" if close else "check --env-id (module:Name-v0) and --env-kwargs"
    with explained(f"cannot make {args.env_id}: {advice}"):
        return gym.make(args.env_id, **{"disable_env_checker": True} | args.env_kwargs | kwargs)


def name_the_mistake(args: Flags, kwargs: JsonObject, actions_were_refused: bool) -> None:
    """Build the task step by step, as the flags describe it. If that works, the mistake lies elsewhere."""
    with make_as_flagged(args, kwargs) as task:
        for name in () if args.vectorized else args.wrappers:
            with explained(f"--wrappers {name} must be the module:name of a callable from env to env"):
                task = pkgutil.resolve_name(name)(task)
            if not isinstance(task, gym.Env):
                return
        if (
            actions_were_refused and holds_image(task.observation_space)
        ) or not task.observation_space.is_np_flattenable:
            refuse_images(args)
        require_keys(task.observation_space, args)
        actions = task.action_space
        if isinstance(actions, gym.spaces.Dict | gym.spaces.Tuple) and is_continuous(actions):
            wrapper = "onefile_rl.extras.wrappers:FlattenAction"
            raise UserError(f"{args.env_id} has actions in several parts: join them with --wrappers {wrapper}")


def require_keys(space: gym.Space[Any], args: Flags) -> None:
    for key in args.critic_only:
        if not isinstance(space, gym.spaces.Dict):
            kind = type(space).__name__
            raise UserError(f"--critic-only needs a Dict observation, and {args.env_id} has a {kind}: leave it out")
        if key not in space.spaces:
            keys = " ".join(map(str, space))
            raise UserError(f"--critic-only {key} is no key of the observation: choose among {keys}")


def parts_of(space: gym.Space[Any]) -> list[gym.Space[Any]]:
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return [space]
    children = space.values() if isinstance(space, gym.spaces.Dict) else space
    return [part for child in children for part in parts_of(child)]


def is_continuous(space: gym.Space[Any]) -> bool:
    return all(isinstance(part, gym.spaces.Box) and part.dtype.kind == "f" for part in parts_of(space))


def holds_image(space: gym.Space[Any]) -> bool:
    kinds = [(part.shape or (), part.dtype) for part in parts_of(space)]
    return any(
        len(shape) > 1 if dtype == np.uint8 else len(shape) > 2 and math.prod(shape) >= 1024 for shape, dtype in kinds
    )


def refuse_images(args: Flags) -> None:
    pixels = "for pixels, start from the fork in examples/forks/atari.patch, or wrap it to give features"
    table = "if it is a table, give --wrappers gymnasium.wrappers:FlattenObservation"
    raise UserError(f"{args.env_id} observes images or no fixed size: {pixels}; {table}")


def open_env(script: Script, args: Flags, stream: int = 0, **kwargs: Any) -> Env:
    try:
        return script.env(args, stream, **kwargs)
    except Exception as error:
        failure = error
    actions_were_refused = "has the actions" in str(failure)
    if actions_were_refused or not isinstance(failure, script.error):  # Otherwise the script has said it best.
        name_the_mistake(args, kwargs, actions_were_refused)
    raise failure


def try_one_step(env: Env, args: Flags) -> None:
    task = env.task.env
    task.action_space.seed(0)
    is_flattened = hasattr(env.task, "task_space") and env.spaces[0] >= gym.spaces.flatdim(task.observation_space)
    if holds_image(task.observation_space) and is_flattened:  # A fork for pixels has Features of its own.
        refuse_images(args)
    with explained(f"in {args.env_id}, reset(self, *, seed=None, options=None) must return (observation, info)"):
        first_obs, info = task.reset(seed=0)
        dict(info or {})
    with explained(f"in {args.env_id}, step(action) must return (observation, reward, terminated, truncated, info)"):
        next_obs, reward, _, _, _ = task.step(task.action_space.sample())
        np.asarray(reward, float).item()
    declared = gym.spaces.flatdim(task.observation_space)
    for obs in first_obs, next_obs:
        with explained(f"an observation of {args.env_id} does not fit its observation_space"):
            size = np.asarray(gym.spaces.flatten(task.observation_space, obs)).size
        if size != declared:
            raise UserError(f"{args.env_id} observes {size} numbers but declares {declared}: mend observation_space")
    try:
        task.reset(seed=args.env_seeds - 1)
    except Exception as error:
        advice = "if its seeds number its scenarios, give their count as --env-seeds"
        raise UserError(f"{args.env_id} takes the seed 0 but not {args.env_seeds - 1} ({error!r}): {advice}") from error


def first_step(env: Env, action: Any, disturber: Env | None = None) -> bytes:
    with seeded(0):
        first_obs = env.reset(0)
    if disturber:
        disturber.reset(1)
        disturber.step(copy.copy(action))
    with seeded(0):
        obs, reward, _, _ = env.step(copy.copy(action))
    return first_obs.tobytes() + np.append(obs, reward).tobytes()


def why_only_one_copy(script: Script, env: Env, args: Flags) -> str | None:
    """What keeps a second copy from running beside `env`, if anything does."""
    action = np.asarray(env.task.action_space.sample())
    try:
        other = script.env(args, 0)
    except Exception as error:
        return f"a second copy of {args.env_id} cannot be opened ({error})"
    with other.task:
        alone = first_step(env, action)
        for _ in range(5):  # Several times, since an env that no seed controls could differ by chance.
            if first_step(env, action, other) == alone:
                return None  # The copies are independent.
            if first_step(env, action) != alone:
                return None  # It does not repeat itself even alone, so there is no telling.
    return f"the copies of {args.env_id} share state, so one disturbs the others (keep it in `self`, not in a global)"


def keeps_state(env: Env) -> bool:
    action = np.asarray(env.task.action_space.sample())
    return first_step(env, action) != first_step(env, action)


def refuse_normalising_wrappers(task: Task) -> None:
    for layer in layers(task):
        if any(isinstance(layer, each.NormalizeObservation | each.NormalizeReward) for each in (wrappers, vector)):
            reason = "its statistics would reach neither evaluation nor an export, and the script normalises already"
            raise UserError(f"leave out the wrapper {type(layer).__name__}: {reason} (--norm-obs, --norm-reward)")


def require_fit(env: Env, spaces: tuple[Any, ...], args: Flags) -> None:
    if env.spaces[:2] != tuple(spaces[:2]):
        theirs, ours = env.spaces[:2], tuple(spaces[:2])
        raise UserError(f"the spaces of {args.env_id}, {theirs}, do not fit the policy's {ours}: check its flags")


def try_for_training(script: Script, args: Flags) -> None:
    env = open_env(script, args)
    with env.task:
        try_one_step(env, args)
        if not args.resume:
            refuse_normalising_wrappers(env.task)
        is_stateful = keeps_state(env)
        needs_copies = args.eval_episodes > 0 or (args.num_envs > 1 and not args.vectorized)
        if needs_copies and (reason := why_only_one_copy(script, env, args)):
            flags = "--eval-episodes 0" if args.vectorized else "--num-envs 1 --eval-episodes 0"
            raise UserError(f"{reason}. To train on one copy, give {flags}")
    if args.eval_env_kwargs and args.eval_episodes > 0:
        try_for_evaluation(script, args, env.spaces)
    if is_stateful:
        warn(f"{args.env_id} {KEEPS_STATE}")


def try_for_evaluation(script: Script, args: Flags, spaces: tuple[Any, ...]) -> None:
    env = open_env(script, args, **args.eval_env_kwargs)
    with env.task:
        try_one_step(env, args)
        require_fit(env, spaces, args)

"""What a policy's input and output mean, worked out from its task."""

import math
from typing import Any
from unittest import mock

import gymnasium as gym

from onefile_rl.extras.task_files import wrapper_names


def layout(space: gym.Space[Any], name: str = "obs", first: int = 0) -> list[dict[str, Any]]:
    """Where each part of an observation lies once it is flattened."""
    if isinstance(space, gym.spaces.Dict):
        parts = [(f"{name}[{key!r}]", part) for key, part in space.items()]
    elif isinstance(space, gym.spaces.Tuple):
        parts = [(f"{name}[{index}]", part) for index, part in enumerate(space)]
    else:
        one_hot = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
        return [{"name": name, "start": first, "stop": first + gym.spaces.flatdim(space), "one_hot": one_hot}]
    entries = []
    for part_name, part in parts:
        entries += layout(part, part_name, first)
        first += gym.spaces.flatdim(part)
    return entries


def show_layout(entries: list[dict[str, Any]]) -> str:
    texts = []
    for entry in entries:
        texts.append(f"{entry['start']}:{entry['stop']} {entry['name']}" + (" (one-hot)" if entry["one_hot"] else ""))
    return ", ".join(texts)


def control_period(env: gym.Env[Any, Any]) -> float | None:
    """A wrapper may repeat each action, so the simulator's steps in one of the agent's are counted."""
    if not env.has_wrapper_attr("dt"):
        return None
    env.reset(seed=0)
    with mock.patch.object(env.unwrapped, "step", wraps=env.unwrapped.step) as inner_step:
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
    if wrapper_names(env) and (terminated or truncated):  # The repeats may have been cut short.
        return None
    has_own_dt = env.get_wrapper_attr("dt") != getattr(env.unwrapped, "dt", None)
    return float(env.get_wrapper_attr("dt")) * (1 if has_own_dt else inner_step.call_count) or None


def describe_task(env: gym.Env[Any, Any], critic_only: tuple[str, ...] = ()) -> dict[str, Any]:
    """A bound that is infinite is None, since JSON has no infinity."""
    actions, shown = env.action_space, env.observation_space
    if isinstance(shown, gym.spaces.Dict):
        shown = gym.spaces.Dict([(key, part) for key, part in shown.items() if key not in critic_only])
    description = {"observation": layout(shown), "wrappers": wrapper_names(env)}
    if not isinstance(actions, gym.spaces.Box):
        return description | {"action_space": str(actions), "control_period": control_period(env)}
    low, high = (
        [x if math.isfinite(x) else None for x in side.ravel().tolist()] for side in (actions.low, actions.high)
    )
    return description | {"action_low": low, "action_high": high, "control_period": control_period(env)}

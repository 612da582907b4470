"""What a policy's input and output mean, worked out from its task."""

from typing import Any

import gymnasium as gym

ALWAYS_ADDED = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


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


def describe_task(env: gym.Env[Any, Any]) -> dict[str, Any]:
    actions, wrappers, inner = env.action_space, list[str](), env
    while isinstance(inner, gym.Wrapper):
        if type(inner).__name__ not in ALWAYS_ADDED:
            wrappers.insert(0, type(inner).__name__)
        inner = inner.env
    period = env.get_wrapper_attr("dt") if env.has_wrapper_attr("dt") else None
    description = {"observation": layout(env.observation_space), "wrappers": wrappers}
    if isinstance(actions, gym.spaces.Box):
        bounds = {"action_low": actions.low.ravel().tolist(), "action_high": actions.high.ravel().tolist()}
        return description | bounds | {"control_period": period and float(period)}
    return description | {"action_space": str(actions), "control_period": period and float(period)}

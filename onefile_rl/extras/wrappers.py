"""Wrappers that gymnasium lacks, for --wrappers."""

import functools
from typing import Any

import gymnasium as gym


class FlattenAction(gym.wrappers.TransformAction[Any, Any, Any]):
    """One Box in place of a Dict or a Tuple of them, in the order of gymnasium.spaces.flatten."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        unflatten = functools.partial(gym.spaces.unflatten, env.action_space)
        super().__init__(env, unflatten, gym.spaces.flatten_space(env.action_space))

"""A task with delay: InvertedPendulum-v5, seen three steps (0.12 s) late.

python sac_continuous_action.py --env-id examples.delayed:DelayedPendulum-v0 --obs-history 4

What the pole is doing now follows from the late observation and the actions since. A history of delay + 1 holds them.
"""

from typing import Any

import gymnasium as gym


def delayed_pendulum(delay: int = 3, **kwargs: Any) -> gym.Env[Any, Any]:
    return gym.wrappers.DelayObservation(gym.make("InvertedPendulum-v5", **kwargs).unwrapped, delay)


gym.register("DelayedPendulum-v0", delayed_pendulum, max_episode_steps=1000)

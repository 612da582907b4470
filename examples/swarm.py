"""A batched simulator for --vectorized: point masses that start 1 from the origin, and pay their distance from it.

python ppo_continuous_action.py --vectorized --env-id examples.swarm:Swarm --num-envs 1024 --num-steps 16

The best return is near -16. It could as well take and give torch's tensors.
"""

from typing import Any

import gymnasium as gym
import numpy as np

TIME_LIMIT = 200


class Swarm(gym.vector.VectorEnv[Any, Any, Any]):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = gym.spaces.Box(-2, 2, (4,), np.float64)
    single_action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.position, self.velocity = np.zeros((2, num_envs, 2))
        self.age = np.zeros(num_envs, int)

    def observe(self) -> np.ndarray:
        return np.hstack([self.position, self.velocity])

    def begin(self, rows: np.ndarray) -> None:
        angles = self.np_random.uniform(0, 2 * np.pi, rows.sum())
        self.position[rows] = np.column_stack([np.cos(angles), np.sin(angles)])
        self.velocity[rows] = self.age[rows] = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.begin(np.ones(self.num_envs, bool))
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self.velocity = 0.9 * self.velocity + 0.1 * actions
        self.position = (self.position + 0.05 * self.velocity).clip(-2, 2)
        self.age += 1
        distances, truncated = np.hypot(*self.position.T), self.age == TIME_LIMIT
        info = {"final_obs": self.observe(), "is_success": distances < 0.1}  # From before the reset.
        self.begin(truncated)
        return self.observe(), -distances, np.zeros(self.num_envs, bool), truncated, info

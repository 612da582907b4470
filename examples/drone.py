"""A robot of our own, to copy: a two-rotor drone that must fly to the origin and hover there.

python ppo_continuous_action.py --env-id examples.drone:Drone-v0 --total-timesteps 1e5
"""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

MODEL = Path(__file__).with_suffix(".xml")


class Drone(MujocoEnv):
    """Observes x, z, pitch and their rates. The actions are the rotors' thrusts, with the bounds in the XML."""

    metadata = {"render_modes": ["human", "rgb_array", "depth_array", "rgbd_tuple"], "render_fps": 25}

    def __init__(self, xml_file: str | Path = MODEL, **kwargs: Any) -> None:
        observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float64)
        super().__init__(str(Path(xml_file).resolve()), frame_skip=4, observation_space=observation_space, **kwargs)

    def reset_model(self) -> np.ndarray:
        # Draw from self.np_random alone: that is what lets a run resume in mid-episode.
        self.set_state(self.np_random.uniform([-1, -1, -0.3], [1, 1, 0.3]), np.zeros(3))
        return self.state_vector()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        self.do_simulation(action, self.frame_skip)
        distance, pitch = np.linalg.norm(self.data.qpos[:2]), self.data.qpos[2]
        terminated = bool(distance > 3 or abs(pitch) > np.pi / 2)
        return self.state_vector(), np.exp(-2 * distance), terminated, False, {"is_success": distance < 0.15}


gym.register("Drone-v0", Drone, max_episode_steps=150)  # The time limit supplies `truncated`.

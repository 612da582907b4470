"""Small, ordinary tasks with known best returns. Each defeats some rule that is fitted to the robots.

python ppo_continuous_action.py --env-id benchmarks.small_tasks:small/Progress-v0 --total-timesteps 1e5
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Task(gym.Env[Any, Any]):
    def __init__(self, observations: int, actions: int) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (observations,), np.float64)
        self.action_space = gym.spaces.Box(-1, 1, (actions,), np.float32)

    def begin(self) -> np.ndarray:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        return self.begin(), {}


class Reach(Task):
    """A point mass starts 1 from the origin, and pays `gain` times its distance. The best return is near -16 gain.

    With `steps`, the env counts its own time limit.
    """

    def __init__(self, gain: float = 1.0, dt: float = 0.05, steps: float = math.inf) -> None:
        super().__init__(4, 2)
        self.gain, self.dt, self.steps = gain, dt, steps

    def begin(self) -> np.ndarray:
        angle = self.np_random.uniform(0, 2 * math.pi)
        self.state = [math.cos(angle), math.sin(angle), 0.0, 0.0]
        return np.array(self.state)

    def step(self, action: np.ndarray) -> Step:
        (x, y, u, v), (a, b) = self.state, action.tolist()
        before = math.hypot(x, y)
        u, v = 0.9 * u + 0.1 * a, 0.9 * v + 0.1 * b
        x, y = max(-2, min(2, x + self.dt * u)), max(-2, min(2, y + self.dt * v))
        self.state, self.t, distance = [x, y, u, v], self.t + 1, math.hypot(x, y)
        reward = self.reward(before, distance, a * a + b * b)
        return np.array(self.state), reward, False, self.t >= self.steps, {"is_success": distance < 0.1}

    def reward(self, before: float, distance: float, push: float) -> float:
        return -self.gain * distance


class Progress(Reach):
    """It is paid for its progress, less its effort. The best return is near 1, and standing still gets 0."""

    def __init__(self, effort: float = 0.003, dt: float = 0.2) -> None:
        super().__init__(dt=dt)
        self.effort = effort

    def reward(self, before: float, distance: float, push: float) -> float:
        return before - distance - self.effort * push


class Ledge(Task):
    """Repeating a cue pays up to 0.01 a step, and walking off the ledge costs 100. Best: 1. Blind: 0.6."""

    def __init__(self) -> None:
        super().__init__(2, 2)

    def begin(self) -> np.ndarray:
        self.x, self.cue = 0.0, self.np_random.uniform(-0.8, 0.8)
        return np.array([self.x, self.cue])

    def step(self, action: np.ndarray) -> Step:
        self.x += 0.1 * float(action[0])
        reward, fell = 0.01 * (1 - abs(float(action[1]) - self.cue)), abs(self.x) > 1
        self.cue = self.np_random.uniform(-0.8, 0.8)
        return np.array([self.x, self.cue]), -100.0 if fell else reward, fell, False, {}


class Prize(Task):
    """A cart pays for its effort, and a goal that random actions reach once or twice pays 100. Best: about 96."""

    def __init__(self) -> None:
        super().__init__(1, 1)

    def begin(self) -> np.ndarray:
        self.x = 0.0
        return np.array([self.x])

    def step(self, action: np.ndarray) -> Step:
        self.x = max(-1, self.x + 0.1 * float(action[0]))
        won = self.x > 6
        return np.array([self.x]), 100.0 if won else -0.1 * float(action[0]) ** 2, won, False, {"is_success": won}


class Year(Task):
    """Heat or cool against the weather, hourly for a year. Best: 0."""

    def __init__(self) -> None:
        super().__init__(2, 1)

    def begin(self) -> np.ndarray:
        self.weather = -0.6 * math.cos(2 * math.pi * self.t / 8760) + self.np_random.uniform(-0.1, 0.1)
        return np.array([self.weather, self.t / 8760])

    def step(self, action: np.ndarray) -> Step:
        reward = -abs(float(action[0]) + self.weather)
        self.t += 1
        return self.begin(), reward, False, False, {}


class Cue(Task):
    """A cue of ±1 shows on the first step only. Four to nine steps later, answer with its sign. Best: 1. Blind: 0.5."""

    def __init__(self) -> None:
        super().__init__(2, 1)

    def begin(self) -> np.ndarray:
        self.cue, self.left = self.np_random.choice([-1.0, 1.0]), int(self.np_random.integers(4, 10))
        return np.array([self.cue, 0])

    def step(self, action: np.ndarray) -> Step:
        self.left -= 1
        is_last = self.left == 0
        return np.array([0.0, self.left == 1]), float(is_last and action[0] * self.cue > 0), is_last, False, {}


def blind_pendulum() -> gym.Env[Any, Any]:
    """Pendulum without its velocity. About -150 is good."""
    space = gym.spaces.Box(-1, 1, (2,), np.float32)
    return gym.wrappers.TransformObservation(PendulumEnv(), lambda obs: obs[:2], space)


gym.register("small/Cue-v0", f"{__name__}:Cue")
gym.register("small/BlindPendulum-v0", f"{__name__}:blind_pendulum", max_episode_steps=200)
gym.register("small/Reach-v0", f"{__name__}:Reach", max_episode_steps=200)
gym.register("small/OwnLimit-v0", f"{__name__}:Reach", kwargs={"steps": 50})
gym.register("small/Progress-v0", f"{__name__}:Progress", max_episode_steps=1000)
gym.register(
    "small/SlowProgress-v0", f"{__name__}:Progress", max_episode_steps=1000, kwargs={"effort": 0.001, "dt": 0.05}
)
gym.register("small/Ledge-v0", f"{__name__}:Ledge", max_episode_steps=100)
gym.register("small/Prize-v0", f"{__name__}:Prize", max_episode_steps=100)
gym.register("small/Year-v0", f"{__name__}:Year", max_episode_steps=8760)

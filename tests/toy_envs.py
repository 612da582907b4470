"""Tiny tasks with known answers. Their ids are toy_envs:Name-v0."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CREATED = []


class Counter(gym.Env):
    """Observes its step index and pays 1. The options turn it into each of the awkward cases."""

    def __init__(self, low=-1.0, high=1.0, shape=None, dtype="float32", terminate_at=None, constant=False,
                 in_place=False, offset=0.0, nan_reward_at=None, nan_obs_at=None, bug_at=None, keep=False):  # fmt: skip
        low, high = (np.array(x, dtype) if shape is None else np.full(shape, x, dtype) for x in (low, high))
        self.action_space = spaces.Box(np.atleast_1d(low), np.atleast_1d(high), dtype=np.dtype(dtype))
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.dtype(dtype))
        self.terminate_at, self.constant, self.in_place, self.offset = terminate_at, constant, in_place, offset
        self.nan_reward_at, self.nan_obs_at, self.bug_at = nan_reward_at, nan_obs_at, bug_at
        self.array, self.steps, self.actions, self.draws = np.zeros(1, dtype), 0, [], []
        if keep:
            CREATED.append(self)

    def observe(self):
        self.array[0] = np.nan if self.steps == self.nan_obs_at else self.offset + self.t * (not self.constant)
        return self.array if self.in_place else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.draws.append(self.np_random.random())
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype
        self.t, self.steps = self.t + 1, self.steps + 1
        self.actions.append(action.copy())
        if self.steps == self.bug_at:
            open("/no/such/file/of/the/user")  # noqa: SIM115
        reward = np.nan if self.steps == self.nan_reward_at else 1.0
        return self.observe(), reward, self.t == self.terminate_at, False, {}


class Aim(Counter):
    """Pays for actions near the middle of the upper half of the bounds, in any units."""

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        miss = float(np.abs(action / self.action_space.high - 0.5).mean())
        return obs, -miss, terminated, truncated, {"is_success": miss < 0.1}


class Nested(Counter):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = spaces.Dict(t=self.observation_space, a=spaces.Discrete(2), m=spaces.Box(0, 9, (2, 2)))

    def observe(self):
        return {"t": super().observe(), "m": np.array([[1, 2], [3, 4]], np.float32), "a": 1}


class Pictures(Counter):
    def __init__(self, nested=False):
        super().__init__()
        image = spaces.Box(0, 255, (8, 8, 3), np.uint8)
        self.observation_space = spaces.Dict(camera=image) if nested else image


class Noisy(Counter):
    """Draws from NumPy's global generator, or from the clock, which no seed controls."""

    def __init__(self, clock=False):
        super().__init__()
        self.clock = clock

    def observe(self):
        return super().observe() + np.float32(time.perf_counter() % 1 if self.clock else np.random.random())


def is_under_way():
    """Whether a run is catching signals. Before that, the task is only being tried."""
    return signal.getsignal(signal.SIGTERM) != signal.SIG_DFL


class Interrupter(gym.Wrapper):
    """A real task. With TOY_SIGNAL=step,NAME,... in the environment, it sends those signals to its own process."""

    steps = 0

    def __init__(self, task, limit):
        super().__init__(gym.wrappers.TimeLimit(gym.make(task).unwrapped, limit))

    def step(self, action):
        Interrupter.steps += is_under_way()
        at, *names = os.environ.get("TOY_SIGNAL", "0").split(",")
        for name in names if Interrupter.steps == int(at) else []:
            time.sleep(1.1) if name == "wait" else signal.raise_signal(getattr(signal, name))
        return super().step(action)


class Doubled(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)

    def observation(self, obs):
        return 2 * obs


class Terms(Counter):
    """Reports the terms of its reward, and succeeds in every other episode."""

    def step(self, action):
        *result, _ = super().step(action)
        info = {"reward_time": np.float32(self.t), "speed": 2, "reward_name": "text", "success": len(self.draws) % 2}
        return *result, info


class Dial(gym.Env):
    """A goal env: a point moves by up to 0.2 a step, and pays -1 until it is within 0.05 of the goal, which ends it."""

    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (2,)) for key in ("achieved_goal", "desired_goal")})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def compute_terminated(self, achieved, goal, info):
        return bool(np.linalg.norm(achieved - goal) < 0.05)

    def compute_reward(self, achieved, goal, info):
        return (np.linalg.norm(achieved - goal, axis=-1) < 0.05) - 1.0

    def step(self, action):
        self.place = self.place + 0.2 * action
        outcome = self.place, self.goal, {}
        obs, reached = {"achieved_goal": self.place, "desired_goal": self.goal}, self.compute_terminated(*outcome)
        return obs, self.compute_reward(*outcome), reached, False, {"is_success": reached}


class Lamp(gym.Env):
    """Frames as Atari's preprocessing gives them. A lamp is lit on one side, and naming that side pays 5."""

    action_space, observation_space = spaces.Discrete(2), spaces.Box(0, 255, (4, 84, 84), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.frames = self.np_random.integers(2), np.zeros((4, 84, 84), np.uint8)
        self.frames[:, 40:44, 20 + 40 * self.side : 24 + 40 * self.side] = 255
        return self.frames, {}

    def step(self, action):
        return self.frames, 5.0 * (action == self.side), True, False, {}


def pay_double(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def repeat_four_times(env):
    return gym.wrappers.RepeatAction(env, 4)


def broken(*_):
    raise KeyError("a bug in the user's constructor")


for kind in Counter, Aim, Nested, Pictures, Noisy, Terms:
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=3)
gym.register("toys/Counter-v0", Counter, max_episode_steps=3)
gym.register("Dial-v0", Dial, max_episode_steps=20)
gym.register("Endless-v0", Counter)
gym.register("Broken-v0", broken)
gym.register("Interrupter-v0", lambda task, limit: Interrupter(task, limit))

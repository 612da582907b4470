"""Small tasks that are awkward in the ways that users' own are. Their ids are hard_envs:Name-v0."""

import os
import sys
import time

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.spaces import Box


class Echo(gym.Env):
    """Shows a number in its own units, and pays for repeating it. The best return is 0, and a blind one about -3.3."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, offset=0.0, unit=1.0, declared=2, bad_obs=(), bad_reward=()):
        self.observation_space = Box(-np.inf, np.inf, (declared,), np.float64)
        self.offset, self.unit, self.bad_obs, self.bad_reward, self.steps = offset, unit, bad_obs, bad_reward, 0

    def show(self):
        self.number = self.np_random.uniform(-1, 1)
        return np.array([1e8 if self.steps in self.bad_obs else self.offset + self.unit * self.number, 3.0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        reward = -1e9 if self.steps in self.bad_reward else -((action.item() - self.number) ** 2)
        return self.show(), reward, False, False, {}


class Finale(Echo):
    """A cart that is paid once, at the end: from 40 at the far left to 60 at the far right."""

    def __init__(self, length=150):
        super().__init__()
        self.length = length

    def show(self):
        self.place = self.place if self.t else 0.0
        return np.array([self.place, self.t / self.length])

    def step(self, action):
        self.t += 1
        self.place = min(1, max(-1, self.place + action.item() / 20))
        return self.show(), 50 + 10 * self.place if self.t == self.length else 0, self.t == self.length, False, {}


class LateHint(Echo):
    """Shows 0 until the last of 40 steps, then 1 or 2, for the actions -0.5 and 0.5. A blind return is -0.25."""

    def show(self):
        self.hint = self.np_random.integers(1, 3) if self.t == 39 else 0
        return np.array([self.hint, 0.0])

    def step(self, action):
        self.t += 1
        reward = -((action.item() - self.hint + 1.5) ** 2) if self.hint else 0
        return self.show(), reward, self.t == 40, False, {}


class Gusty(Echo):
    """Draws from NumPy's global generator on every 50th step."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + (np.random.random() if self.steps % 50 == 0 else 0), *rest


class OnePort(Echo):
    is_open = False

    def __init__(self):
        if OnePort.is_open:
            raise OSError("the device is busy")
        super().__init__()
        OnePort.is_open = True

    def close(self):
        OnePort.is_open = False


class OneWorld(Echo):
    def show(self):
        obs = super().show()
        OneWorld.number = vars(self).pop("number")
        return obs


class BareReset(Echo):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class NoSeed(Echo):
    def reset(self):
        return super().reset()


class OldStep(Echo):
    def step(self, action):
        return *super().step(action)[:3], {}


class Exploding(gym.Env):
    """Observes MuJoCo's clock. Its fifth step makes the simulation unstable."""

    action_space, observation_space = Box(-1, 1, (1,)), Box(0, np.inf, (1,))

    def __init__(self):
        body = '<body><joint type="slide"/><geom size="1"/></body>'
        self.model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        mujoco.mj_resetData(self.model, self.data)
        return np.zeros(1), {}

    def step(self, action):
        self.data.qfrc_applied = 1e20 if self.data.time > 0.007 else 0
        mujoco.mj_step(self.model, self.data)
        return np.array([self.data.time]), 1.0, False, False, {}


class Remote(Echo):
    """In any process but the run's, its 20th step does as it is told."""

    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def step(self, action):
        if self.steps == 20 and "torch" not in sys.modules:
            print("noise on standard output")
            if self.trouble == "raise":
                raise KeyError("a bug in a worker's env")
            if self.trouble == "die":
                os._exit(7)
            with open("worker.pid", "w") as file:
                file.write(str(os.getpid()))
            time.sleep(600)
        return super().step(action)


for kind in Echo, Gusty, OnePort, OneWorld, BareReset, NoSeed, OldStep, Exploding, Remote:
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=10)
for kind in Finale, LateHint:
    gym.register(f"{kind.__name__}-v0", kind)

"""Envs that behave as other people's do. Their ids are awkward_envs:awkward/Name-v0."""

import argparse
import os

import gymnasium as gym
import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box, Dict


class Aim(gym.Env):
    """The sound base: say the goal that is shown, for 20 steps. The best return is 0, and a blind one about -4.3."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,), np.float64), Box(-1, 1, (1,))

    def draw(self):
        return self.np_random.uniform(-0.8, 0.8)

    def observe(self):
        return np.array([self.goal, self.t / 20])

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.goal = 0, self.draw()
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), -((float(action[0]) - self.goal) ** 2), False, False, self.info()


class OwnSeed(Aim):
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def draw(self):
        return self.rng.uniform(-0.8, 0.8)


class Days(Aim):
    """Each reset takes the next day of a year."""

    day = -1

    def draw(self):
        self.day = (self.day + 1) % 365
        return -0.8 + 1.6 * self.day / 364


class Curriculum(Aim):
    resets = 0

    def draw(self):
        self.resets += 1
        return super().draw() * min(1, self.resets / 100)


class Ramp(Aim):
    """A curriculum in the reward alone."""

    age = 0

    def step(self, action):
        self.age += 1
        obs, reward, *rest = super().step(action)
        return obs, reward * self.age / 500, *rest


class Reports(Aim):
    """Gives one of these as its info."""

    def __init__(self, kind):
        self.kind = kind

    def info(self):
        return {
            "none": None,
            "failed part": {"is_success": {"task": True, "grasp": np.array([True, False])}},
            "all parts": {"is_success": {"task": torch.ones(2), "grasp": [True]}},
            "in passing": {"success": float(self.t == 10)},
            "once": {"success": True} if self.t == 10 else {},
            "terms": {"reward_plain": 1.0, "reward_array": np.array(2.0), "reward_tensor": torch.tensor([3.0]),
                      "rewards": {"aim": 4, "several": np.ones(2)}},
        }[self.kind]  # fmt: skip


class SeedsTorch(Aim):
    def __init__(self):
        torch.manual_seed(0)

    def step(self, action):
        torch.manual_seed(0)
        np.random.seed(0)
        return super().step(action)


class BlowsUp(Aim):
    """Costs 1 a step, and blows up on the fifth. Its reset leaves MuJoCo's count of warnings alone."""

    def __init__(self, at=5):
        self.at = at
        body = '<body><joint type="slide" axis="1 0 0"/><geom size=".1"/></body>'
        self.model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
        self.physics = mujoco.MjData(self.model)

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.physics.qfrc_applied[:] = 1e15 * (self.t == self.at)
        mujoco.mj_step(self.model, self.physics)
        return obs, -1.0, *rest


class Scenarios(Aim):
    def __init__(self, count=2**31):
        self.count = count

    def reset(self, *, seed=None, options=None):
        if seed >= self.count:
            raise ValueError(f"there is no scenario {seed}")
        return super().reset(seed=seed)


class MovesFolder(Aim):
    def draw(self):
        os.makedirs("deeper", exist_ok=True)
        os.chdir("deeper")
        return super().draw()


class UsesGradients(Aim):
    def step(self, action):
        (torch.zeros(1, requires_grad=True) - self.goal).square().sum().backward()
        return super().step(action)


class ClosesAll(Aim):
    server_is_up = False

    def __init__(self):
        ClosesAll.server_is_up = True

    def close(self):
        ClosesAll.server_is_up = False

    def observe(self):
        assert ClosesAll.server_is_up
        return super().observe()


class Doubles(Aim):
    def __init__(self):
        torch.set_default_dtype(torch.float64)

    def observe(self):
        assert torch.zeros(1).dtype == torch.float64
        return super().observe()


class ParsesArguments(Aim):
    def __init__(self):
        argparse.ArgumentParser().parse_args()


class Lidar(Aim):
    def observe(self):
        return np.array([self.goal, np.inf if self.t == 15 else 2.0])


class PriceWindow(Aim):
    observation_space = Box(-np.inf, np.inf, (3, 10, 50))

    def observe(self):
        return np.full((3, 10, 50), self.goal, np.float32)


class DictActions(Aim):
    action_space = Dict(arm=Box(-1, 1, (1,)), grip=Box(0, 1, (1,)))

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(action["arm"])


for task in Aim.__subclasses__():
    gym.register(f"awkward/{task.__name__}-v0", task, max_episode_steps=20)

"""Tiny batched envs with known answers."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


class Relay(gym.vector.VectorEnv):
    """Env i observes (i, its episode's number, t) and pays t. Its episodes last 2 + i × spread steps.

    The even envs terminate in success, and the odd ones are truncated. It writes into the same arrays at every step.
    """

    single_observation_space = spaces.Box(0, np.inf, (3,), np.float64)
    single_action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, num_envs, mode="NextStep", tensors=False, spread=1, tells_final_obs=True):
        self.num_envs, self.tensors, self.tells_final_obs = num_envs, tensors, tells_final_obs
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode else {}
        self.mode, self.obs, self.lengths = mode, np.zeros((num_envs, 3)), 2 + spread * np.arange(num_envs)
        self.obs[:, 0] = np.arange(num_envs)

    def give(self, array):
        return torch.from_numpy(array) if self.tensors else array

    def begin(self, rows):
        self.obs[rows, 1] += 1
        self.obs[rows, 2] = 0

    def reset(self, *, seed=None, options=None):
        if options:
            self.begin(np.asarray(options["reset_mask"]))
        else:
            self.obs[:, 1:] = 0
        return self.give(self.obs), {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor if self.tensors else np.ndarray) and actions.shape == (self.num_envs, 1)
        was_over = self.obs[:, 2] == self.lengths
        assert self.mode == "NextStep" or not was_over.any()
        self.obs[:, 2] += 1
        self.begin(was_over)
        rewards = np.where(was_over, 1000, self.obs[:, 2])  # A reset's step is no transition, whatever it pays.
        ended, is_even = self.obs[:, 2] == self.lengths, self.obs[:, 0] % 2 == 0
        info = {"reward_parts": {"time": self.give(rewards)}, "is_success": self.give(ended & is_even), "name": "text"}
        info["ended_envs"] = np.flatnonzero(ended)
        if self.mode == "SameStep":
            info |= {"final_obs": self.give(self.obs.copy())} if self.tells_final_obs else {}
            self.begin(ended)
        return *map(self.give, (self.obs, rewards, ended & is_even, ended & ~is_even)), info


class OnlyOne(Relay):
    is_open = False

    def __init__(self, num_envs):
        if OnlyOne.is_open:
            raise RuntimeError("the simulator is running already")
        super().__init__(num_envs)
        OnlyOne.is_open = True

    def close_extras(self):
        OnlyOne.is_open = False


def gymnasiums_own(num_envs, task, mode, **kwargs):
    return gym.make_vec(task, num_envs, "sync", {"autoreset_mode": mode}, **kwargs)


def pay_double(env):
    return gym.wrappers.vector.TransformReward(env, lambda rewards: 2 * rewards)


def not_a_batch(num_envs):
    return gym.make("Pendulum-v1")


def broken(num_envs):
    raise KeyError("a bug in the user's constructor")


gym.register("Relay-v0", vector_entry_point=Relay)

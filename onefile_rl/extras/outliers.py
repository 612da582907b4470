"""Warnings of readings that lie so far from the rest that they may be glitches."""

import numpy as np

from onefile_rl.extras.console import warn

ROWS, FEWEST_STEPS = 1024, 16  # Of the transitions that are judged together.
MOST_WARNINGS = 3


class Outliers:
    def __init__(self) -> None:
        self.steps: list[tuple[np.ndarray, np.ndarray]] = []
        self.widest: np.ndarray | float = 0.0  # Each feature's usual move, at its largest so far.
        self.largest_rewards = np.zeros(5)  # Counting one for each step of all the envs.
        self.warnings_left = {"observation": MOST_WARNINGS, "reward": MOST_WARNINGS}

    def add(self, obs: np.ndarray, rewards: np.ndarray, step: int) -> None:
        readings = obs[:64] if obs.dtype.kind == "f" else obs[:, :0]  # A sample of many envs, and no pixels.
        self.steps.append((readings, rewards))
        if len(self.steps) * len(rewards) >= ROWS and len(self.steps) >= FEWEST_STEPS:
            obs, rewards = map(np.array, zip(*self.steps, strict=True))
            self.steps.clear()
            self.judge_observations(obs, step, rewards.shape[1])
            self.judge_rewards(rewards, step)

    def judge_observations(self, obs: np.ndarray, step: int, num_envs: int) -> None:
        """Only in a feature that always moves, since a rare cue is no glitch.  [T, N, F]"""
        highest, lowest = obs.max(axis=1), obs.min(axis=1)
        furthest = np.maximum(highest - (centre := np.median(highest, axis=0)), centre - lowest)
        tenth, usual = np.quantile(furthest, [0.1, 0.9], axis=0, method="lower")
        self.widest = np.maximum(self.widest, usual)
        for t, feature in np.argwhere((furthest > 1000 * self.widest) & (tenth > 0))[:1]:
            value = max(highest[t, feature], lowest[t, feature], key=lambda x: abs(x - centre[feature]))
            when = step - (len(obs) - 1 - t) * num_envs
            self.warn("observation", f"observation[{feature}] was {value:g} near step {when}: it looks like a glitch")

    def judge_rewards(self, rewards: np.ndarray, step: int) -> None:
        """[T, N]"""
        sizes = np.abs(rewards).max(axis=1)
        self.largest_rewards = np.sort(np.append(self.largest_rewards, sizes))[-5:]
        if 0 < 100 * self.largest_rewards[0] < sizes.max():
            index = np.abs(rewards).argmax()
            advice = "it is far beyond the rest, and counts in full. If it is a glitch, mend the env"
            self.warn(
                "reward", f"the reward was {rewards.flat[index]:g} near step {step - rewards.size + index}: {advice}"
            )

    def warn(self, kind: str, text: str) -> None:
        self.warnings_left[kind] -= 1
        if self.warnings_left[kind] >= 0:
            warn(text)

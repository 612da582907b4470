"""The statistics of a report. Intervals are 95% percentile bootstraps over seeds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000


class Estimate(NamedTuple):
    value: Any  # A number, or an array for a curve.
    low: Any = None  # None where there is one seed, which gives no interval.
    high: Any = None


def estimate(statistic: Callable[..., Any], *strata: np.ndarray) -> Estimate:
    """Seeds lie along the last axis. Each stratum is resampled on its own."""
    value = statistic(*strata, axis=-1)
    if min(stratum.shape[-1] for stratum in strata) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    result = stats.bootstrap(strata, statistic, n_resamples=RESAMPLES, batch=200, axis=-1, method="percentile", rng=rng)
    return Estimate(value, *result.confidence_interval)


def interquartile_mean(*tasks: np.ndarray, axis: int) -> Any:
    """The mean of the middle half of all tasks' scores together."""
    return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)


def probability_of_improvement(*samples: np.ndarray, axis: int) -> Any:
    """That a run of one setting beats a run of another, a tie being half, averaged over tasks (Agarwal et al., 2021).

    The samples are the first setting's scores on each task, and then the second's. Seeds lie along the last axis.
    """
    tasks = len(samples) // 2
    pairs = zip(samples[:tasks], samples[tasks:], strict=True)
    signs = [np.sign(ours[..., :, None] - theirs[..., None, :]).mean(axis=(-2, -1)) for ours, theirs in pairs]
    return (1 + np.mean(signs, axis=0)) / 2


def average_by(keys: np.ndarray, x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, bins, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.bincount(bins, x) / counts, np.bincount(bins, values) / counts


def smooth(x: np.ndarray, returns: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """One run's curve on an even grid: episodes are averaged around each point, and gaps are bridged by lines."""
    return np.interp(grid, *average_by(np.round((x - grid[0]) / (grid[1] - grid[0] or 1)), x, returns))


def mean_curve(curves: list[tuple[np.ndarray, np.ndarray]], points: int = 60) -> tuple[np.ndarray, Estimate]:
    """The mean of (x, return) curves, as far as the shortest goes, so that every point has every seed."""
    end = min(x[-1] for x, _ in curves)
    start, longest = min(end, max(x[0] for x, _ in curves)), max((x for x, _ in curves), key=len)
    if len(longest) > points:
        grid = np.linspace(start, end, points)
        columns = [smooth(x, values, grid) for x, values in curves]
    else:  # So few need no smoothing.
        grid = np.unique(longest.clip(start, end))
        columns = [np.interp(grid, *average_by(x, x, values)) for x, values in curves]
    return grid, estimate(np.mean, np.column_stack(columns))

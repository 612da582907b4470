"""Whatever a task's units, offset, sparsity or glitches, scaling keeps its signal."""

import numpy as np
import pytest
import torch
from helpers import summary
from hypothesis import given
from hypothesis import strategies as st

import ppo_continuous_action as ppo
import sac_continuous_action as sac

seeds = st.integers(0, 10**6)
SCRIPTS = st.sampled_from([ppo, sac])
ARGS = {ppo: ppo.Args(num_envs=1), sac: sac.Args(num_envs=1, n_step=1)}


def normalizer(script, rows, batch=256, args=None):
    normalize = script.ObsNormalizer(rows.shape[1], args or ARGS[script])
    for index, part in enumerate(torch.tensor(rows).split(batch), start=1):
        normalize.update(part, index * batch)
    return normalize


def scaler(script, rewards, batch=100, length=50):
    scale, ended = script.RewardScaler(ARGS[script]), torch.arange(1, len(rewards) + 1)[:, None] % length == 0
    for index, pair in enumerate(zip(torch.tensor(rewards)[:, None].split(batch), ended.split(batch), strict=True)):
        scale.update(*pair, (index + 1) * batch)
    return scale


def awkward_rows(seed):
    """A dense feature, a rare one, a constant, and a heavy tail."""
    rng = np.random.default_rng(seed)
    rare = rng.integers(1, 3, 2048) * (np.arange(2048) % 300 == 7)
    return np.column_stack([rng.normal(size=2048), rare, np.ones(2048), rng.standard_cauchy(2048)])


@given(SCRIPTS, seeds, st.sampled_from([None, 10]), st.sampled_from([32, 128, 1024]))
def test_the_moments_are_those_of_all_rows(script, seed, clip, batch):
    rows = np.random.default_rng(seed).normal(1000, 2, (2048, 3)).astype(np.float32).astype(float)
    normalize = normalizer(script, rows, batch, script.Args(obs_clip=clip))
    np.testing.assert_allclose(normalize.mean, rows.mean(0))
    np.testing.assert_allclose(normalize.var, rows.var(0), atol=1e-7)


@given(SCRIPTS, seeds)
def test_order_is_kept(script, seed):
    ladder = torch.tensor([-1e20, -1e6, -120, -80, -1, 0, 1, 2, 80, 120, 1e6, 1e20], dtype=torch.float64)
    rows = awkward_rows(seed)
    assert (normalizer(script, rows)(ladder[:, None].expand(-1, 4)).diff(dim=0) > 0).all()
    for column in rows.T:
        assert (scaler(script, column[:400])(ladder).diff() > 0).all()


@given(SCRIPTS, seeds, st.integers(-30, 30), st.floats(-1e9, 1e9))
def test_units_and_offset_do_not_matter(script, seed, exponent, offset):
    rows, unit = awkward_rows(seed), 10.0**exponent
    moved = (rows + offset) * unit
    expected = normalizer(script, rows)(torch.tensor(rows))
    torch.testing.assert_close(normalizer(script, moved)(torch.tensor(moved)), expected, atol=1e-3, rtol=1e-3)
    for rewards in rows[:400].T:
        expected = scaler(script, rewards)(torch.tensor(rewards))
        torch.testing.assert_close(scaler(script, rewards * unit)(torch.tensor(rewards * unit)), expected)


@given(SCRIPTS, st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=20))
def test_everything_stays_finite(script, values):
    values, extremes = np.array(values), torch.tensor([-3e38, 0, 1e-40, 3e38], dtype=torch.float64)
    assert normalizer(script, values[:, None], batch=3)(extremes[:, None]).abs().max() < 100
    assert scaler(script, values, batch=1)(extremes).isfinite().all()


@given(SCRIPTS, seeds, st.integers(0, 4000), st.integers(1, 4), st.sampled_from([1e5, -1e30]))
def test_a_glitch_at_any_time_leaves_the_scales_near_the_clean_ones(script, seed, start, length, size):
    clean = np.random.default_rng(seed).normal(size=4096)
    dirty = clean.copy()
    dirty[start : start + length] = size
    assert normalizer(script, dirty[:, None]).scale.item() == pytest.approx(1, abs=0.3)
    clean, dirty = clean[start // 500 * 500 :][:500], dirty[start // 500 * 500 :][:500]
    assert 0.1 < scaler(script, dirty, batch=2).scale / scaler(script, clean, batch=2).scale < 2


def test_a_sensor_that_glitches_again_and_again_is_still_read(script):
    rows = np.random.default_rng(0).normal(size=(40_000, 1))
    rows[::2000] = -9999
    assert normalizer(script, rows).scale.item() == pytest.approx(1, abs=0.2)


def test_rounding_noise_around_a_constant_stays_nothing(script):
    rows = 7 + np.random.default_rng(0).integers(-2, 3, (2048, 1)) * np.spacing(7.0)
    assert normalizer(script, rows)(torch.tensor(rows)).abs().max() < 1e-12


def test_a_rare_reward_that_keeps_coming_counts_in_full(script):
    rewards = np.full(6000, -0.01)
    rewards[::500] = 100
    jackpot, cost = scaler(script, rewards)(torch.tensor([100, -0.01]))
    assert jackpot / cost == pytest.approx(-10_000) and jackpot <= 1


def test_a_robot_that_has_come_to_rest_is_no_outlier_when_it_moves_again(script, capsys):
    rows = np.random.default_rng(0).normal(size=(4096, 1))
    rows[1024:4000] *= 1e-4
    rows[4001:] *= 1e-4
    assert normalizer(script, rows).var.item() == pytest.approx(rows.var()) and not capsys.readouterr().err


def test_rewards_are_divided_by_the_spread_of_the_discounted_sum(script):
    scale = script.RewardScaler(script.Args(num_envs=1, gamma=0.5, reward_clip=10))
    for ended in [False, True], [False, False], [False, False]:
        scale.update(torch.ones(2, 1), torch.tensor(ended)[:, None], 0)
    assert scale(torch.tensor([2.0, 99])).tolist() == pytest.approx([2 / np.std([1, 1.5, 1, 1.5, 1.75, 1.875]), 10])
    sums = np.cumsum(ARGS[script].gamma ** np.arange(50))
    assert scaler(script, np.ones(200))(torch.ones(1)).item() == pytest.approx(1 / sums.std())


def final_return(script, task, steps, **kwargs):
    quick = {"learning_starts": 1100, "batch_size": 64, "hidden_sizes": (32, 32)} if script is sac else {}
    args = script.Args(env_id=f"hard_envs:{task}-v0", env_kwargs=kwargs, total_timesteps=steps, **quick)
    return summary(script.train(args))["eval_return"]


@pytest.mark.parametrize(("task", "warning"), [
    ({"offset": 1e9}, ""), ({"unit": 1e-7}, ""),
    ({"bad_obs": [101]}, "observation[0] was 1e+08 near step"),
    ({"bad_reward": [101]}, "the reward was -1e+09 near step"),
], ids=str)  # fmt: skip
def test_awkward_readings_are_learned_from(script, capsys, task, warning):
    steps = 20_000 if script is ppo else 9000
    assert final_return(script, "Echo", steps, **task) > -1
    printed = capsys.readouterr().err
    assert warning in printed if warning else not printed


def test_a_reward_at_the_end_and_a_rare_hint_are_learned():
    assert final_return(ppo, "Finale", 150_000) > 59
    assert final_return(ppo, "LateHint", 60_000) > -0.12

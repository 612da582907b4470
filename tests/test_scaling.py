"""Whatever a task's units, offset, sparsity or glitches, scaling keeps its signal."""

import numpy as np
import pytest
import torch
from helpers import summary
from hypothesis import given
from hypothesis import strategies as st

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl.extras.outliers import Outliers

seeds = st.integers(0, 10**6)
SCRIPTS = st.sampled_from([ppo, sac])


def normalizer(script, rows, steps=64, envs=4, clip=None):
    normalize = script.Normalizer(rows.shape[1], clip)
    for part in torch.tensor(rows).view(-1, envs, rows.shape[1]).split(steps):
        normalize.update(part)
    return normalize


def scaled(script, rewards, batch=100, length=50, **flags):
    """The last batch of one env's rewards, as the agent learns from it."""
    scale = script.RewardScaler(script.Args(num_envs=1, **flags))
    ended = torch.arange(1, len(rewards) + 1)[:, None] % length == 0
    for part, ends in zip(torch.tensor(rewards)[:, None].split(batch), ended.split(batch), strict=True):
        if script is sac:
            scale.update(part, ends)
        result = scale(part) if script is sac else scale(part, ends)
    return result.flatten().numpy()


def awkward_rows(seed):
    """A dense feature, a rare one, a constant, and a heavy tail."""
    rng = np.random.default_rng(seed)
    rare = rng.integers(1, 3, 2048) * (np.arange(2048) % 300 == 7)
    return np.column_stack([rng.normal(size=2048), rare, np.ones(2048), rng.standard_cauchy(2048)])


@given(SCRIPTS, seeds, st.sampled_from([7, 64, 512]))
def test_the_textbooks_moments_are_those_of_all_rows(script, seed, steps):
    rows = np.random.default_rng(seed).normal(1000, 2, (2048, 3)) + np.arange(2048)[:, None] / 100
    normalize = normalizer(script, rows, steps, clip=10)
    np.testing.assert_allclose(normalize.mean, rows.mean(0))
    np.testing.assert_allclose(normalize.scale, 1 / rows.std(0))


@given(SCRIPTS, seeds, st.sampled_from([0.3, 0.03, 0.003]), st.sampled_from([0, 10]))
def test_a_feature_that_is_mostly_at_rest_moves_by_one_however_rarely(script, seed, share, rest):
    rows = rest + 70.0 * (np.random.default_rng(seed).random((8192, 1)) < share)
    assert normalizer(script, rows)(torch.tensor([[rest], [rest + 70.0]])).flatten().tolist() == pytest.approx([0, 1])


@given(SCRIPTS, seeds)
def test_the_order_of_observations_is_kept(script, seed):
    ladder = torch.tensor([-1e20, -1e6, -120, -80, -1, 0, 1, 2, 80, 120, 1e6, 1e20], dtype=torch.float64)
    assert (normalizer(script, awkward_rows(seed))(ladder[:, None].expand(-1, 4)).diff(dim=0) > 0).all()


@given(SCRIPTS, seeds, st.floats(1, 1e9))
def test_the_scale_of_rewards_is_linear(script, seed, prize):
    rewards = np.random.default_rng(seed).normal(size=400)
    rewards[-7] = prize
    factors = scaled(script, rewards) / rewards[-100:]
    np.testing.assert_allclose(factors, abs(factors[0]), rtol=1e-5)


@given(SCRIPTS, seeds, st.integers(-30, 30), st.floats(-1e9, 1e9))
def test_units_and_offset_do_not_matter(script, seed, exponent, offset):
    rows, unit = awkward_rows(seed), 10.0**exponent
    moved = (rows + offset) * unit
    expected = normalizer(script, rows)(torch.tensor(rows))
    torch.testing.assert_close(normalizer(script, moved)(torch.tensor(moved)), expected, atol=1e-3, rtol=1e-3)
    for rewards in rows[:400].T:
        np.testing.assert_allclose(scaled(script, rewards * unit), scaled(script, rewards), rtol=1e-5)


@given(SCRIPTS, st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=20))
def test_observations_stay_finite(script, values):
    extremes = torch.tensor([-3e38, 0, 1e-40, 3e38], dtype=torch.float64)
    assert normalizer(script, np.array(values)[:, None], steps=3, envs=1)(extremes[:, None]).abs().max() < 300


@given(SCRIPTS, seeds, st.integers(0, 127), st.integers(1, 4), st.sampled_from([1e5, -1e30]))
def test_a_glitch_in_all_envs_at_once_leaves_the_scale_as_it_was(script, seed, start, length, size):
    clean = np.random.default_rng(seed).normal(size=(128, 32))
    dirty = clean.copy()
    dirty[start : start + length] = size
    scales = [normalizer(script, rows.reshape(-1, 1), envs=32).scale.item() for rows in (dirty, clean)]
    assert scales[0] == pytest.approx(scales[1], rel=0.05)


@given(seeds, st.integers(0, 899))
def test_one_wild_reward_leaves_ppos_scale_as_it_was(seed, step):
    clean = np.random.default_rng(seed).normal(1, 0.1, size=1000)
    dirty = clean.copy()
    dirty[step] = 4e8
    np.testing.assert_allclose(scaled(ppo, dirty), scaled(ppo, clean), rtol=0.05)


def test_rounding_noise_around_a_constant_stays_nothing(script):
    rows = 7 + np.random.default_rng(0).integers(-2, 3, (2048, 1)) * np.spacing(7.0)
    assert normalizer(script, rows)(torch.tensor(rows)).abs().max() < 1e-12


def test_rewards_are_divided_by_the_size_of_the_discounted_sum():
    sums = np.array([1, 1.5, 1.75, 1.875])
    flags = {"rewards": np.ones(8), "batch": 4, "length": 4, "gamma": 0.5}
    assert scaled(ppo, **flags) == pytest.approx(3 / np.sqrt(np.mean(sums**2)))
    assert scaled(sac, **flags) == pytest.approx(1 / sums.std())
    for script in ppo, sac:
        assert scaled(script, **flags, reward_clip=10) == pytest.approx(1 / sums.std())
        assert scaled(script, **flags, reward_clip=2) == pytest.approx(2)


def test_a_reward_that_is_paid_only_at_the_end_scales_to_three():
    assert scaled(ppo, np.tile([0.0] * 49 + [70], 4))[-1] == 3


def final_return(script, task, steps, **kwargs):
    quick = {"learning_starts": 1100, "batch_size": 64, "hidden_sizes": (32, 32)} if script is sac else {}
    args = script.Args(env_id=f"hard_envs:{task}-v0", env_kwargs=kwargs, total_timesteps=steps, **quick)
    return summary(script.train(args))["eval_return"]


def test_awkward_readings_are_learned_from(script, capsys):
    task = {"offset": 100, "unit": 1e-7, "bad_obs": [21]}  # In float32, the signal would be lost beside the offset.
    assert final_return(script, "Echo", 20_000 if script is ppo else 9000, **task) > -1
    assert "observation[0] was 1e+08 near step" in capsys.readouterr().err


def test_the_reset_of_a_feature_that_the_policy_has_learned_to_hold_is_no_glitch(capsys):
    outliers, rng = Outliers(), np.random.default_rng(0)
    swinging, held = rng.uniform(-1, 1, (128, 8, 1)), rng.uniform(0.9999, 1, (128, 8, 1))
    held[60] = -1
    for step, obs in enumerate([*swinging, *held]):
        outliers.add(obs, np.zeros(8), step)
    assert not capsys.readouterr().err


def test_ppo_learns_through_a_wild_reward_and_warns_of_it(capsys):
    assert final_return(ppo, "Echo", 20_000, bad_reward=[101]) > -1
    assert "the reward was -1e+09 near step" in capsys.readouterr().err


def test_a_reward_at_the_end_and_a_rare_hint_are_learned():
    assert final_return(ppo, "Finale", 150_000) > 59
    assert final_return(ppo, "LateHint", 60_000) > -0.12

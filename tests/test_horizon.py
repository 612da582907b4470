"""--extend-horizon: when the discount changes, and when it must not."""

import numpy as np
import pytest
import torch
from helpers import same, saved_state, train
from hypothesis import given
from hypothesis import strategies as st

import ppo_continuous_action as ppo
import sac_continuous_action as sac

FADING, RISING, CONSTANT = [1.0] * 20 + [0.5] * 180, [0.5] * 20 + [1.0] * 180, [0.1] * 200
ROCKING = np.sin(np.arange(200) * np.pi / 10).tolist()  # Every gain is lost again within 20 steps.
LONG = {ppo: 0.9995, sac: 0.995}
MISLEADING = {ppo: ROCKING, sac: FADING}


def extending(script):
    task = "toy_envs:Rocking-v0" if script is ppo else "toy_envs:Fading-v0"
    flags = {"gamma": 0.5, "extend_horizon": True, "anneal_lr": False}
    return flags | {"env_id": task, "env_kwargs": {"max_episode_steps": 10}}


def gamma_after(script, episodes, terminated_in=None, **flags):
    args = script.Args(num_envs=1, **flags)
    horizon = script.Horizon(args, time_limit=200)
    for index, episode in enumerate(episodes):
        rewards = torch.tensor(episode)[:, None]
        terminated = torch.full(rewards.shape, index == terminated_in)
        if script is ppo:
            horizon.update(rewards, terminated)
        else:
            for length in range(len(episode)):
                horizon.update(np.array([length]), rewards[length], terminated[length], torch.tensor([length == 199]))
    return horizon.gamma(args) if script is ppo else horizon.gamma


@given(st.integers(0, 2**32 - 1), st.sampled_from([1e-6, 1, 1e6]), st.sampled_from([0, 100]))
def test_gains_count_as_paid_back_in_any_units_and_under_a_trend(seed, unit, offset):
    noise = np.random.default_rng(seed).normal(size=(1001, 256))
    trend = offset + np.linspace(0, 5, 1000)[:, None]
    lost_again, independent, lasting = np.diff(noise, axis=0), noise[1:], noise[1:].cumsum(axis=0)
    verdicts = [ppo.is_paid_back(unit * (each + trend), 20, 200) for each in (lost_again, independent, lasting)]
    assert verdicts == [True, False, False]


@pytest.mark.parametrize(("episodes", "is_long"), [
    ([], True), ([RISING] * 31, True), ([RISING] * 32, False), ([ROCKING] * 32 + [RISING] * 64, True),
    ([CONSTANT] * 32 + [ROCKING] * 64, False),
])  # fmt: skip
def test_ppo_keeps_it_if_gains_are_paid_back_in_the_first_32_episodes(episodes, is_long):
    assert gamma_after(ppo, episodes) == (LONG[ppo] if is_long else ppo.Args.gamma)


@pytest.mark.parametrize(("episodes", "is_long"), [
    ([RISING] + [FADING] * 16 + [RISING] + [FADING] * 16, True), ([FADING] * 15, False),
    ([FADING] * 15 + [RISING, FADING], False), ([CONSTANT] * 16, False), ([FADING[:100]] * 16, False),
])  # fmt: skip
def test_sac_extends_it_after_16_whole_episodes_in_a_row_fade(episodes, is_long, capsys):
    assert gamma_after(sac, episodes) == (LONG[sac] if is_long else sac.Args.gamma)
    assert capsys.readouterr().out.count("gamma is now 0.995") == is_long


def horizon_after_endings(lengths, **flags):
    """Episodes of these lengths, of which those under 1000 steps terminate."""
    horizon = sac.Horizon(sac.Args(num_envs=2, **flags), time_limit=1000)
    for length in lengths:  # The second env is in the middle of an episode.
        terminated, truncated = torch.tensor([[length < 1000, False], [length == 1000, False]])
        horizon.update(np.array([length - 1, 500]), torch.zeros(2), terminated, truncated)
    return horizon


@pytest.mark.parametrize(("lengths", "flags", "expected"), [
    ([300] * 16, {}, 0.995), ([20] + [999] * 64 + [20] + [999] * 16, {}, 0.995), ([300] * 15, {}, 0.99),
    ([299] * 16, {}, 0.99), ([500] * 15 + [1000, 500], {}, 0.99), ([500] * 15 + [20, 500], {}, 0.99),
    ([500] * 16, {"gamma": 0.9}, 0.9), ([31] * 16, {"gamma": 0.9, "extend_horizon": True}, 0.95),
    ([500] * 16, {"gamma": 1, "extend_horizon": True}, 1),
])  # fmt: skip
def test_sac_doubles_it_once_after_16_late_terminations_in_a_row(lengths, flags, expected, capsys):
    horizon = horizon_after_endings(lengths, **flags)
    assert horizon.gamma == pytest.approx(expected)
    assert capsys.readouterr().out.count("gamma is now") == (expected in (0.995, 0.95))


@pytest.mark.parametrize(("flags", "expected"), [({}, 0.995), ({"gamma": 0.9}, 0.9)])
def test_fine_tuning_keeps_a_doubled_horizon_through_later_terminations(flags, expected):
    horizon = sac.Horizon(sac.Args(num_envs=1, **flags), time_limit=1000)
    horizon.inherit(horizon_after_endings([500] * 16).state_dict())
    horizon.update(np.array([3]), torch.zeros(1), torch.tensor([True]), torch.tensor([False]))
    assert horizon.gamma == expected


@pytest.mark.parametrize("terminated_in", [0, 33])
def test_one_termination_rules_it_out(script, terminated_in):
    assert gamma_after(script, [MISLEADING[script]] * 51, terminated_in) == script.Args.gamma


def test_ppo_remembers_a_termination_under_any_gamma():
    horizon = ppo.Horizon(ppo.Args(num_envs=1, gamma=0.9), time_limit=None)
    seen = []
    for terminated in False, True, False:
        horizon.update(torch.ones(1, 1), torch.tensor([[terminated]]))
        seen.append(horizon.has_terminated)
    assert seen == [False, True, True]


@pytest.mark.parametrize(("flags", "expected"), [
    ({"gamma": 0.9}, 0.9), ({"gamma": 0.9, "extend_horizon": True}, None), ({"preset": "reference"}, 0.99),
    ({"gamma": 0.9999, "extend_horizon": True}, 0.9999),
])  # fmt: skip
def test_a_chosen_gamma_is_kept_and_none_is_lowered(script, flags, expected):
    assert gamma_after(script, [MISLEADING[script]] * 32, **flags) == (expected or LONG[script])


def test_a_run_resumes_exactly_on_either_side_of_the_verdict(script):
    whole, resumed = train(script, **extending(script), total_timesteps=448), train(script, **extending(script))
    for steps in 384, 448:
        script.train(script.Args(resume=resumed, total_timesteps=steps))
    assert same(saved_state(whole), saved_state(resumed))
    assert saved_state(whole)["horizon"].items() >= ({"is_long": True} if script is ppo else {"gamma": 0.9}).items()


def test_fine_tuning_keeps_a_long_horizon_unless_a_gamma_is_given(script):
    source = train(script, **extending(script), total_timesteps=448)
    flags = {"init_from": source, "total_timesteps": 192, "env_id": "toy_envs:Counter-v0"}  # It pays evenly.
    for chosen, is_long in ({}, True), ({"gamma": 0.6}, False):
        folder = script.train(script.Args(**flags, **chosen, env_kwargs={"max_episode_steps": 10}))
        horizon = saved_state(folder)["horizon"]
        assert (horizon["is_long"] if script is ppo else horizon["gamma"] == 0.9) == is_long

"""--extend-horizon: when the discount changes, and when it must not."""

import numpy as np
import pytest
import torch
from helpers import same, saved_state, train

import ppo_continuous_action as ppo
import sac_continuous_action as sac

FADING, RISING, CONSTANT = [1.0] * 20 + [0.5] * 180, [0.5] * 20 + [1.0] * 180, [0.1] * 200
LONG = {ppo: 0.9995, sac: 0.995}
SHORT_TASK = {"env_id": "toy_envs:Fading-v0", "env_kwargs": {"max_episode_steps": 10}}
EXTENDING = SHORT_TASK | {"gamma": 0.5, "extend_horizon": True, "anneal_lr": False}


def gamma_after(script, episodes, terminated_in=None, **flags):
    args = script.Args(num_envs=1, **flags)
    horizon = script.Horizon(args, time_limit=200)
    for index, rewards in enumerate(episodes):
        for length, reward in enumerate(rewards):
            horizon.update(np.array([length]), torch.tensor([reward]), torch.tensor([index == terminated_in]))
    return horizon.gamma(args) if script is ppo else horizon.gamma


@pytest.mark.parametrize(("episodes", "is_long"), [
    ([], True), ([RISING] * 12 + [FADING] * 20 + [RISING] * 20, True), ([RISING[:100]] * 13, True),
    ([FADING] * 19 + [RISING] * 13, False), ([CONSTANT] * 13 + [FADING] * 40, False),
])  # fmt: skip
def test_ppo_keeps_it_if_20_of_the_first_32_whole_episodes_fade(episodes, is_long):
    assert gamma_after(ppo, episodes) == (LONG[ppo] if is_long else ppo.Args.gamma)


@pytest.mark.parametrize(("episodes", "is_long"), [
    ([RISING] + [FADING] * 16 + [RISING] + [FADING] * 16, True), ([FADING] * 15, False),
    ([FADING] * 15 + [RISING, FADING], False), ([CONSTANT] * 16, False), ([FADING[:100]] * 16, False),
])  # fmt: skip
def test_sac_extends_it_after_16_whole_episodes_in_a_row_fade(episodes, is_long, capsys):
    assert gamma_after(sac, episodes) == (LONG[sac] if is_long else sac.Args.gamma)
    assert capsys.readouterr().out.count("gamma is now 0.995") == is_long


@pytest.mark.parametrize("terminated_in", [0, 33])
def test_one_termination_rules_it_out(script, terminated_in):
    assert gamma_after(script, [FADING] * 51, terminated_in) == script.Args.gamma


def test_ppo_remembers_a_termination_under_any_gamma():
    horizon = ppo.Horizon(ppo.Args(num_envs=1, gamma=0.9), time_limit=None)
    seen = []
    for terminated in False, True, False:
        horizon.update(np.array([0]), torch.ones(1), torch.tensor([terminated]))
        seen.append(horizon.has_terminated)
    assert seen == [False, True, True]


@pytest.mark.parametrize(("flags", "expected"), [
    ({"gamma": 0.9}, 0.9), ({"gamma": 0.9, "extend_horizon": True}, None), ({"preset": "reference"}, 0.99),
    ({"gamma": 0.9999, "extend_horizon": True}, 0.9999),
])  # fmt: skip
def test_a_chosen_gamma_is_kept_and_none_is_lowered(script, flags, expected):
    assert gamma_after(script, [FADING] * 32, **flags) == (expected or LONG[script])


def test_a_run_resumes_exactly_on_either_side_of_the_verdict(script):
    whole, resumed = train(script, **EXTENDING, total_timesteps=448), train(script, **EXTENDING)
    for steps in 384, 448:
        script.train(script.Args(resume=resumed, total_timesteps=steps))
    assert same(saved_state(whole), saved_state(resumed))
    assert saved_state(whole)["horizon"].items() >= ({"is_long": True} if script is ppo else {"gamma": 0.9}).items()


def test_fine_tuning_keeps_a_long_horizon_unless_a_gamma_is_given(script):
    source = train(script, **EXTENDING, total_timesteps=448)
    flags = {"init_from": source, "total_timesteps": 192, "env_id": "toy_envs:Counter-v0"}  # Its rewards do not fade.
    for given, is_long in ({}, True), ({"gamma": 0.6}, False):
        folder = script.train(script.Args(**flags, **given, env_kwargs={"max_episode_steps": 10}))
        horizon = saved_state(folder)["horizon"]
        assert (horizon["is_long"] if script is ppo else horizon["gamma"] == 0.9) == is_long

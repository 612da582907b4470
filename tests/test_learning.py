"""The defaults solve ordinary tasks that are nothing like the robots."""

import pytest
from helpers import episodes, summary

import ppo_continuous_action as ppo
import sac_continuous_action as sac


def trained(script, task, steps, **flags):
    return script.train(script.Args(env_id=f"benchmarks.small_tasks:small/{task}-v0", total_timesteps=steps, **flags))


@pytest.mark.parametrize(("task", "steps", "flags", "least"), [
    ("Progress", 100_000, {}, 0.97), ("SlowProgress", 200_000, {"num_envs": 256}, 0.97), ("Ledge", 100_000, {}, 0.93),
    ("Year", 50_000, {"eval_episodes": 1}, -400),
])  # fmt: skip
def test_ppo_solves(task, steps, flags, least):
    assert summary(trained(ppo, task, steps, **flags))["eval_return"] > least


def test_it_does_not_matter_where_a_time_limit_is_declared():
    own, declared = trained(ppo, "OwnLimit", 6000), trained(ppo, "Reach", 6000, env_kwargs={"max_episode_steps": 50})
    assert episodes(own) == episodes(declared) != []


def test_sac_keeps_a_prize_that_it_has_hardly_seen():
    assert summary(trained(sac, "Prize", 10_000))["eval_return"] > 90


def test_fine_tuning_under_another_scale_of_reward_keeps_the_policy():
    source = trained(ppo, "Reach", 60_000)
    tuned = trained(ppo, "Reach", 40_000, init_from=source, env_kwargs={"gain": 0.001})
    assert summary(source)["success_rate"] == summary(tuned)["success_rate"] == 1


@pytest.mark.parametrize(("limit", "ppo_envs", "sac_envs"), [(1000, 32, 8), (8760, 4, 4), (10**6, 1, 1)])
def test_long_episodes_get_fewer_envs_unless_their_number_is_given(limit, ppo_envs, sac_envs):
    for script, given, expected in (ppo, {}, ppo_envs), (sac, {}, sac_envs), (ppo, {"num_envs": 32}, 32):
        args = script.Args(env_id="Pendulum-v1", env_kwargs={"max_episode_steps": limit}, **given)
        script.fill_in_flags(args)
        assert args.num_envs == expected

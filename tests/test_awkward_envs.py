"""On other people's envs the figures are true, and the agent is undisturbed."""

import re
from pathlib import Path

import pytest
import torch
from helpers import curves, episodes, fresh, python, same, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac


def awkward(name, **kwargs):
    return {"env_id": f"awkward_envs:awkward/{name}-v0", "env_kwargs": kwargs}


@pytest.mark.parametrize("name", ["OwnSeed", "Days"])
def test_evaluation_episodes_differ_though_the_env_ignores_its_seed(script, name, monkeypatch):
    goals, step = set(), script.Env.step

    def noting_the_goal(env, action):
        goals.update([env.obs[0]] if env.stream == 0 else [])
        return step(env, action)

    folder = train(script, **awkward(name))
    monkeypatch.setattr(script.Env, "step", noting_the_goal)
    script.evaluate_saved(folder, script.Args(evaluate=folder, eval_episodes=70))
    assert len(goals) == 70


@pytest.mark.parametrize("workers", [1, 2])
def test_copies_that_ignore_their_seeds_take_turns_at_the_days(workers):
    folder = train(sac, **awkward("Days"), num_envs=4, total_timesteps=240, norm_obs=False, num_workers=workers)
    goals = saved_state(folder)["buffer"]["rows"][:, 0].view(3, 20, 4)[:, 0]
    assert ((goals.flatten() + 0.8) * 364 / 1.6).round().tolist() == list(range(2, 14))


def test_copies_of_a_curriculum_keep_their_own_pace_and_the_run_says_what_follows(capsys):
    assert {env.skips for env in fresh(ppo, **awkward("Curriculum"))[0].envs.source.envs} == {0}
    train(ppo, **awkward("Curriculum"))
    assert "keeps state across resets" in capsys.readouterr().err


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_whose_statistics_would_be_lost_is_refused(wrapper):
    with pytest.raises(ppo.UserError, match="normalises already"):
        train(ppo, wrappers=(f"gymnasium.wrappers:{wrapper}",))


@pytest.mark.parametrize(("kind", "rates"), [
    ("failed part", (0, 0)), ("all parts", (1, 1)), ("in passing", (0, 1)), ("once", (0, 1)), ("none", (None, None)),
])  # fmt: skip
def test_success_is_read_as_the_suites_give_it(kind, rates):
    folder = train(ppo, **awkward("Reports", kind=kind))
    assert (summary(folder).get("success_rate"), summary(folder).get("reached_rate")) == rates
    assert curves(folder).get("eval/reached_rate", [(128, None)]) == [(128, rates[1])]


def test_every_reward_term_of_one_number_has_a_curve():
    logged = curves(train(ppo, **awkward("Reports", kind="terms")))
    terms = {tag: points[0][1] for tag, points in logged.items() if tag.startswith("info/")}
    assert terms == {"info/reward_plain": 20, "info/reward_array": 40, "info/reward_tensor": 60, "info/rewards/aim": 80}


def test_an_env_that_seeds_the_generators_fixes_neither_the_weights_nor_the_noise(script):
    first, second = (saved_state(train(script, **awkward("SeedsTorch"), seed=seed)) for seed in (1, 2))
    assert (first["agent"]["actor.0.weight"] - second["agent"]["actor.0.weight"]).abs().max() > 0.1
    state, args = fresh(ppo, **awkward("SeedsTorch"), correlated_steps=0)
    assert ppo.collect(state, args).actions[1:, 0].std() > 0.2


def test_each_blow_up_is_seen_and_none_is_scored_as_whole_or_worth_seeking(capsys):
    folder = train(sac, **awkward("BlowsUp"), num_envs=1, total_timesteps=100)
    result, rows = summary(folder), saved_state(folder)["buffer"]["rows"]
    assert (result["unstable_episodes"], result["eval_return"], result["train_return"]) == (20, None, None)
    assert not (folder / "best_policy.pt").exists() and "unstable in evaluation" in capsys.readouterr().err
    assert rows[:, -2].eq(-1).all() and not rows[:, -1].any()  # Every step costs 1, and none is a way out.


def test_a_blow_up_in_evaluation_leaves_training_alone():
    flags = awkward("BlowsUp", at=0) | {"eval_env_kwargs": {"at": 5}}
    assert same(saved_state(train(sac, **flags, eval_every=32)), saved_state(train(sac, **flags)))


@pytest.mark.parametrize("name", ["Scenarios", "UsesGradients", "ClosesAll", "Doubles", "MovesFolder"])
def test_it_trains_and_resumes_exactly(script, name, request, tmp_path):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    flags = awkward(name) | {"eval_every": 64, "anneal_lr": False}
    whole, resumed = train(script, **flags, total_timesteps=192), train(script, **flags, run_dir="run")
    script.train(script.Args(resume=resumed, total_timesteps=192))
    assert same(saved_state(whole), saved_state(tmp_path / "run")) and episodes(whole) == episodes(resumed) != []


def test_an_env_that_parses_the_command_line_trains():
    assert python(ppo.__file__, *words(small(ppo, **awkward("ParsesArguments"), num_workers=2))).returncode == 0


@pytest.mark.parametrize("task", [awkward("PriceWindow"), awkward("DictActions")], ids=["table", "actions"])
def test_a_refusal_names_a_wrapper_that_works(task):
    with pytest.raises(ppo.UserError) as refusal:
        train(ppo, **task)
    assert summary(train(ppo, **task, wrappers=re.findall(r"--wrappers (\S+)", str(refusal.value))))["eval_return"] < 0


def test_seeds_that_number_scenarios_are_kept_in_range():
    with pytest.raises(ppo.UserError, match="--env-seeds"):
        train(ppo, **awkward("Scenarios", count=1000))
    assert not Path("runs").exists()
    assert summary(train(ppo, **awkward("Scenarios", count=1000), env_seeds=1000))["eval_return"] < 0


def test_an_infinite_reading_is_named_with_a_way_out(script):
    with pytest.raises(script.UserError, match=r"observation\[1\] is inf.*cap it"):
        train(script, **awkward("Lidar"))

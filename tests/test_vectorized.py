"""--vectorized"""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import curves, episodes, fresh, same, saved_state, summary, train
from hypothesis import given
from hypothesis import strategies as st

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl import cli
from onefile_rl.extras.batch import flatten

MODES = ["NextStep", "SameStep", "Disabled"]


def relay(**env_kwargs):
    return {"vectorized": True, "env_id": "toy_batches:Relay", "env_kwargs": env_kwargs, "num_envs": 4}


@pytest.mark.parametrize("mode", MODES)
@given(tensors=st.booleans(), spread=st.integers(0, 2), num_envs=st.integers(1, 5))
def test_no_row_of_a_rollout_crosses_two_episodes(mode, tensors, spread, num_envs):
    raw = {"norm_obs": False, "norm_reward": False, "num_envs": num_envs}
    rollout = ppo.collect(*fresh(ppo, **relay(mode=mode, tensors=tensors, spread=spread) | raw))
    (index, _, t), ended = rollout.next_obs.unbind(-1), rollout.terminated | rollout.truncated
    assert torch.equal(rollout.next_obs, rollout.obs + torch.tensor([0, 0, 1])) and torch.equal(rollout.rewards, t)
    is_last = t == 2 + spread * index
    assert torch.equal(rollout.terminated, is_last & (index % 2 == 0)) and ended[is_last].all()
    assert torch.equal(rollout.obs[1:][~ended[:-1]], rollout.next_obs[:-1][~ended[:-1]])
    is_own = index == torch.arange(num_envs)
    assert torch.equal(ended, is_last | ~is_own) and (is_own.all() or mode == "NextStep")
    assert rollout.obs[:, 0, 2][is_own[:, 0]][:6].tolist() == [0, 1] * 3  # No step of an env is lost.


def test_a_stand_in_has_the_action_of_the_env_that_it_stands_for():
    rollout = ppo.collect(*fresh(ppo, **relay(), norm_obs=False))
    lenders = rollout.obs[..., :1].long()
    assert (lenders[..., 0] != torch.arange(4)).any()
    assert torch.equal(rollout.actions, rollout.actions.gather(1, lenders))


@pytest.mark.parametrize("mode", MODES)
def test_sums_of_three_rewards_stay_within_an_episode(mode):
    state, args = fresh(sac, **relay(mode=mode), norm_obs=False, n_step=3, gamma=1.0, warm_up_hold=1)
    for _ in range(20):
        sac.collect(state, args)
    batch = state.buffer.read(np.arange(80), np.ones(80, np.float32), torch.device("cpu"))
    first, last = batch.obs[:, 2], batch.next_obs[:, 2]
    assert torch.equal(batch.obs[:, :2], batch.next_obs[:, :2]) and set((last - first).tolist()) == {1, 2, 3}
    assert batch.rewards.tolist() == ((last * (last + 1) - first * (first + 1)) / 2).tolist()
    assert torch.equal(batch.terminated, (last == 2 + batch.obs[:, 0]) & (batch.obs[:, 0] % 2 == 0))


@pytest.mark.parametrize("mode", MODES)
def test_curves_and_evaluation_count_whole_episodes(script, mode):
    folder = train(script, **relay(mode=mode, tensors=True))
    assert {row[1:] for row in episodes(folder)} == {(3, 2), (6, 3), (10, 4), (15, 5)}
    points = curves(folder)
    assert points["info/reward_parts/time"] == points["charts/episodic_return"]
    wins = [length % 2 == 0 for _, _, length in episodes(folder)]
    assert points["charts/success_rate"][-1][1] == pytest.approx(np.mean(wins))
    assert (summary(folder)["eval_return"], summary(folder)["success_rate"]) == (3, 1)


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
@pytest.mark.parametrize("task", ["Nested", "Terms"])
def test_a_batch_of_gymnasiums_trains_as_its_copies_would(script, task, mode):
    flags = {"obs_history": 3, "critic_only": ("a",) * (task == "Nested")}
    flags |= {"stagger_envs": False} if script is ppo else {}
    copies = train(script, env_id=f"toy_envs:{task}-v0", **flags)
    kwargs = {"task": f"toy_envs:{task}-v0", "mode": mode}
    batch = train(script, vectorized=True, env_id="toy_batches:gymnasiums_own", env_kwargs=kwargs, **flags)
    assert same(saved_state(copies)["agent"], saved_state(batch)["agent"]) and episodes(copies) == episodes(batch)
    assert curves(copies).get("info/reward_time") == curves(batch).get("info/reward_time")


@given(st.integers(0, 1000))
def test_a_batch_is_flattened_as_each_of_its_rows_is(seed):
    parts = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]), spaces.MultiBinary(2)
    space = spaces.Dict([("z", spaces.Box(0, 1, (2, 2))), ("a", spaces.Tuple(parts))])
    batched = gym.vector.utils.batch_space(space, 3)
    batched.seed(seed)
    batch = batched.sample()
    rows = [spaces.flatten(space, row).tolist() for row in gym.vector.utils.iterate(batched, batch)]
    assert flatten(space, batch).tolist() == rows


def test_a_resume_keeps_all_but_the_episodes_and_says_so(script, capsys):
    folder = train(script, **relay(), wrappers=("toy_batches:pay_double",))
    before = episodes(folder)
    assert capsys.readouterr().err == ""
    script.train(script.Args(resume=folder, total_timesteps=256))
    assert "resumes with fresh episodes" in capsys.readouterr().err and episodes(folder)[: len(before)] == before
    assert {row[1:] for row in episodes(folder)[len(before) :]} == {(6, 2), (12, 3), (20, 4), (30, 5)}
    assert saved_state(folder)["agent"]["normalize.count"] >= 32 and summary(folder)["global_step"] == 256


def test_a_vector_entry_point_is_checked_evaluated_and_exported(capsys):
    assert cli.run(["check", "toy_batches:Relay-v0", "--vectorized"]) == 0
    folder = train(ppo, **relay() | {"env_id": "toy_batches:Relay-v0"})
    ppo.evaluate_saved(folder, ppo.Args(evaluate=folder))
    assert "eval_return 3.00" in capsys.readouterr().out.splitlines()[-1]
    assert cli.run(["export", str(folder), "--format", "torch"]) == 0
    assert "0:3 obs" in capsys.readouterr().out


def test_a_simulator_that_allows_one_instance_trains_without_evaluation():
    flags = relay() | {"env_id": "toy_batches:OnlyOne"}
    with pytest.raises(ppo.UserError, match="give --eval-episodes 0"):
        train(ppo, **flags)
    assert episodes(train(ppo, **flags, eval_episodes=0))


def test_the_example_is_learned_with_many_envs():
    flags = {"env_id": "examples.swarm:Swarm", "num_envs": 128, "total_timesteps": 100_000, "eval_episodes": 4}
    assert summary(ppo.train(ppo.Args(vectorized=True, **flags)))["eval_return"] > -25


def test_envpool_follows_the_seed():
    pytest.importorskip("envpool")
    runs = [train(ppo, vectorized=True, env_id="envpool:Hopper-v5", seed=seed) for seed in (1, 1, 2)]
    assert episodes(runs[0]) == episodes(runs[1]) and summary(runs[0])["eval_return_std"] > 0
    first_obs = [fresh(ppo, vectorized=True, env_id="envpool:Hopper-v5", seed=seed)[0].envs.obs for seed in (1, 2)]
    assert not torch.equal(*first_obs)
    with pytest.raises(ppo.UserError, match="envpool cannot make"):
        train(ppo, vectorized=True, env_id="envpool:Hoper-v5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (relay(mode=None), "autoreset_mode"),
        (relay(mode="SameStep", tells_final_obs=False), "final_obs"),
        (relay(speed=1), "cannot make .* as a batch"),
        (relay() | {"env_id": "Pendulum-v1"}, "vector entry point"),
        (relay() | {"env_id": "toy_batches:not_a_batch"}, "must give a gymnasium.vector.VectorEnv"),
        (relay() | {"num_workers": 2}, "leave out --num-workers"),
        (relay() | {"wrappers": ("gymnasium.wrappers:ClipAction",)}, "a vector env's wrapper"),
        (relay() | {"wrappers": ("gymnasium.wrappers.vector:NormalizeReward",)}, "leave out the wrapper"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(ppo.UserError, match=message):
        train(ppo, **flags)


def test_a_bug_in_the_users_simulator_keeps_its_traceback():
    with pytest.raises(KeyError, match="a bug"):
        train(ppo, **relay() | {"env_id": "toy_batches:broken"})


@pytest.mark.parametrize("name", ["numpy:save", "gymnasium:make_vec", "pathlib:Path", "torch.nn:Linear"])
def test_a_folder_cannot_name_any_function_as_its_simulator(name):
    config = train(ppo, **relay(), run_dir="run") / "config.json"
    content = json.loads(config.read_text())
    config.write_text(json.dumps(content | {"args": content["args"] | {"env_id": name}}))
    with pytest.raises(ppo.UserError, match="if you trust it"):
        ppo.evaluate_saved(Path("run"), ppo.Args(evaluate="run"))

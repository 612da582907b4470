"""What both scripts must do while they train."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, curves, episodes, python, same, saved_state, small, summary, train, words
from hypothesis import given
from hypothesis import strategies as st

import ppo_continuous_action as ppo

TAGS = {
    "ppo": "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac explained_variance",
    "sac": "qf1_values qf2_values qf1_loss qf2_loss qf_loss actor_loss alpha alpha_loss log_pi",
}


def test_the_two_plumbing_blocks_are_equal():
    first, second = ((ROOT / f"{name}_continuous_action.py").read_text().split("# ======== 6.")[1] for name in TAGS)
    assert first == second and "class Run" in first


def test_the_file_runs_alone_quietly_and_leaves_only_its_folder(script, tmp_path):
    for name in "home", "temp":
        (tmp_path / name).mkdir()
    lone = shutil.copy(script.__file__, tmp_path)
    flags = words(small(script, env_id="HalfCheetah-v5", total_timesteps="2e3"))
    result = python(lone, *flags, PYTHONPATH="", HOME=str(tmp_path / "home"), TMPDIR=str(tmp_path / "temp"))
    assert (result.returncode, result.stderr) == (0, "")
    (folder,) = Path("runs").iterdir()
    assert f"tensorboard --logdir {folder}" in result.stdout and "steps/s" in result.stdout
    assert folder.name.startswith(f"HalfCheetah-v5__{script.__name__}__1__")
    outside = {path.name for path in tmp_path.rglob("*") if folder.name not in path.parts}
    assert outside == {"home", "temp", "runs", Path(lone).name}
    assert (folder / Path(lone).name).read_bytes() == Path(lone).read_bytes()
    tags = {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "eval/episodic_return"}
    assert tags | {f"losses/{name}" for name in TAGS[script.ALGORITHM].split()} <= curves(folder).keys()
    assert summary(folder)["train_return"] == pytest.approx(np.mean([row[1] for row in episodes(folder)]))


def test_a_fork_that_compiles_without_the_flag_leaves_no_cache_behind(script, tmp_path):
    temp = tmp_path / "temp"
    temp.mkdir()
    fork = f"""
import {script.__name__} as script
def train(args):
    from torch._inductor.codecache import write_text  # How torch.compile stores its kernels.
    print(write_text("a kernel"))
script.train = train
script.main()
"""
    result = python("-c", fork, TMPDIR=str(temp))
    assert result.returncode == 0 and result.stdout.startswith(str(temp))
    assert not list(temp.iterdir())


def test_every_episode_is_logged_once_with_its_raw_return(script):
    in_step = {"stagger_envs": False} if script is ppo else {}
    folder = train(script, norm_reward=True, **in_step)
    assert episodes(folder) == [(step, 3, 3) for step in range(6, 128, 6) for _ in range(2)]
    folder = train(script, env_id="Pendulum-v1", num_envs=4, total_timesteps=800, **in_step)
    assert [(step, length) for step, _, length in episodes(folder)] == [(800, 200)] * 4


def test_cadences_fire_on_crossing(script):
    steps = {"num_steps": 2} if script is ppo else {}
    folder = train(script, num_envs=3, eval_every=100, total_timesteps=324, **steps)
    assert [step for step, _ in curves(folder)["eval/episodic_return"]] == [102, 204 if steps else 201, 300, 324]


def test_no_stream_is_shared_between_envs_seeds_or_evaluation(script, created):
    for seed in 1, 2:
        train(script, num_envs=4, seed=seed, env_kwargs={"keep": True})
    draws = [draw for env in created for draw in env.draws]
    assert len(created) == 12 and len(set(draws)) == len(draws)


@pytest.mark.parametrize("env_id", ["Hopper-v5", "toy_envs:Noisy-v0"])
def test_only_the_seed_changes_the_result(script, env_id):
    def result(**flags):
        return saved_state(train(script, env_id=env_id, num_envs=4, total_timesteps=256, **flags))

    expected = result()
    assert same(expected, result(eval_every=50, eval_episodes=3, checkpoint_every=70))
    assert not same(expected["agent"], result(seed=2)["agent"])
    if env_id == "Hopper-v5":
        assert same(expected, result(num_workers=3))


def test_dict_observations_float64_and_matrix_actions(script):
    task = {"shape": [5, 5], "dtype": "float64", "low": -0.1, "high": 0.1}
    envs = script.Envs(script.Args(**small(script, env_id="toy_envs:Nested-v0", env_kwargs=task)))
    last = [envs.step(torch.zeros(2, 5, 5))[0] for _ in range(3)][-1]
    assert last[0].tolist() == [3, 0, 1, 1, 2, 3, 4] and envs.obs[0].tolist() == [0, 0, 1, 1, 2, 3, 4]
    folder = train(script, env_id="toy_envs:Nested-v0", env_kwargs=task, log_std_init=1.5)
    assert script.load_policy(folder)(last).shape == (2, 5, 5)


def test_history_holds_observations_and_the_actions_between_them(script):
    envs = script.Envs(script.Args(**small(script, num_envs=1, obs_history=3, env_kwargs={"offset": 10})))
    assert envs.obs.tolist() == [[10, 0, 10, 0, 10]]
    seen = [envs.step(torch.tensor([[action]]))[0][0].tolist() for action in (0.25, 0.5, 0.75)]
    assert seen == [[10, 0, 10, 0.25, 11], [10, 0.25, 11, 0.5, 12], [11, 0.5, 12, 0.75, 13]]
    assert envs.obs.tolist() == [[10, 0, 10, 0, 10]]


@given(st.integers(0, 10**6), st.lists(st.integers(1, 9), min_size=1, max_size=8))
def test_running_moments_equal_those_of_all_rows(seed, sizes):
    rows, normalize = np.random.default_rng(seed).normal(1000, 2, (sum(sizes), 3)), ppo.ObsNormalizer(3, True)
    for part in torch.tensor(rows).split(sizes):
        normalize.update(part)
    np.testing.assert_allclose(normalize.mean, rows.mean(0))
    np.testing.assert_allclose(normalize.var, rows.var(0), atol=1e-7)


def test_rewards_are_divided_by_the_spread_of_the_discounted_sum():
    scale = ppo.RewardScaler(num_envs=1, gamma=0.5, enabled=True)
    for ended in [False, True], [False, False], [False, False]:
        scale.update(torch.ones(2, 1), torch.tensor(ended)[:, None])
    assert scale(torch.tensor([2.0])).item() == pytest.approx(2 / np.std([1, 1.5, 1, 1.5, 1.75, 1.875]))


def test_folders_are_unique_and_safe(script, monkeypatch):
    monkeypatch.setattr(script.time, "time", lambda: 1700000000.0)
    folders = {train(script, env_id="toy_envs:toys/Counter-v0", exp_name="../a b") for _ in range(2)}
    assert {str(path) for path in folders} == {f"runs/toy_envs-toys-Counter-v0__..-a-b__1__170000000{n}" for n in "01"}
    assert json.loads((folders.pop() / "config.json").read_text())["args"]["env_id"] == "toy_envs:toys/Counter-v0"


def test_evaluation_of_an_endless_task_stops_at_the_cap(script, capsys):
    assert summary(train(script, env_id="toy_envs:Endless-v0", eval_episodes=1))["eval_return"] == 10_000
    assert "cap of 10000" in capsys.readouterr().err


@pytest.mark.parametrize("env_id", ["examples.drone:Drone-v0", "examples.delayed:DelayedPendulum-v0", "Hopper-v4"])
def test_examples_and_older_ids_train_without_warnings(script, env_id, recwarn):
    assert summary(train(script, env_id=env_id))["eval_return"] > 0 and not recwarn.list


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_training_matches_eager():
    eager, compiled = (saved_state(train(ppo, objective="adaptive-kl", compile=on))["agent"] for on in (False, True))
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=1e-4)

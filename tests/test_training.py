"""What both scripts must do while they train."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, curves, episodes, fresh, python, same, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac

TAGS = {
    "ppo": "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac explained_variance",
    "sac": "qf1_values qf2_values qf1_loss qf2_loss qf_loss actor_loss alpha alpha_loss log_pi",
}


@pytest.fixture
def no_package(tmp_path_factory):
    """A PYTHONPATH under which onefile_rl is missing, even where it is installed."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['onefile_rl'] = None")
    return str(folder)


def test_the_two_runtimes_are_equal():
    first, second = ((ROOT / f"{name}_continuous_action.py").read_text().split("# ======== 6.")[1] for name in TAGS)
    assert first == second and "class Run" in first


def test_the_file_runs_alone_quietly_and_leaves_only_its_folder(script, tmp_path, no_package):
    for name in "home", "temp":
        (tmp_path / name).mkdir()
    lone = shutil.copy(script.__file__, tmp_path)
    flags = words(small(script, env_id="HalfCheetah-v5", total_timesteps="2e3"))
    result = python(lone, *flags, PYTHONPATH=no_package, HOME=str(tmp_path / "home"), TMPDIR=str(tmp_path / "temp"))
    assert (result.returncode, result.stderr) == (0, "")
    (folder,) = Path("runs").iterdir()
    assert f"tensorboard --logdir {folder}" in result.stdout and "eval_return" in result.stdout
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


def test_intervals_fire_on_crossing(script):
    steps = {"num_steps": 2} if script is ppo else {}
    folder = train(script, num_envs=3, eval_every=100, total_timesteps=324, **steps)
    assert [step for step, _ in curves(folder)["eval/episodic_return"]] == [102, 204 if steps else 201, 300, 324]


def test_no_stream_is_shared_between_envs_seeds_or_evaluation(script, created):
    for seed in 1, 2:
        train(script, num_envs=4, seed=seed, env_kwargs={"keep": True})
    half = len(created) // 2
    used = (
        created[half - 6 : half] + created[-6:]
    )  # Four for training and two for evaluation, after those that are tried.
    draws = [draw for env in used for draw in set(env.draws[-1:] + env.draws[1:])]
    assert len(set(draws)) == len(draws) > 80


@pytest.mark.parametrize("env_id", ["Hopper-v5", "toy_envs:Noisy-v0"])
def test_only_the_seed_changes_the_result(script, env_id):
    def result(**flags):
        return saved_state(train(script, env_id=env_id, num_envs=4, total_timesteps=256, **flags))

    expected = result()
    assert same(expected, result(eval_every=50, eval_episodes=3, checkpoint_every=70))
    assert not same(expected["agent"], result(seed=2)["agent"])
    assert same(expected, result(num_workers=3))


def test_dict_observations_float64_and_matrix_actions(script):
    task = {"shape": [5, 5], "dtype": "float64", "low": -0.1, "high": 0.1}
    envs = script.Envs(script.Args(**small(script, env_id="toy_envs:Nested-v0", env_kwargs=task)), [0, 0])
    last = [envs.step(torch.zeros(2, 5, 5))[0] for _ in range(3)][-1]
    assert last[0].tolist() == [3, 0, 1, 1, 2, 3, 4] and envs.obs[0].tolist() == [0, 0, 1, 1, 2, 3, 4]
    folder = train(script, env_id="toy_envs:Nested-v0", env_kwargs=task, log_std_init=1.5)
    assert script.load_policy(folder)(last).shape == (2, 5, 5)


def test_history_holds_observations_and_the_actions_between_them(script):
    envs = script.Envs(script.Args(**small(script, num_envs=1, obs_history=3, env_kwargs={"offset": 10})), [0])
    assert envs.obs.tolist() == [[10, 0, 10, 0, 10]]
    seen = [envs.step(torch.tensor([[action]]))[0][0].tolist() for action in (0.25, 0.5, 0.75)]
    assert seen == [[10, 0, 10, 0.25, 11], [10, 0.25, 11, 0.5, 12], [11, 0.5, 12, 0.75, 13]]
    assert envs.obs.tolist() == [[10, 0, 10, 0, 10]]


def test_folders_are_unique_and_safe(script, monkeypatch):
    monkeypatch.setattr(script.time, "time", lambda: 1700000000.0)
    folders = {train(script, env_id="toy_envs:toys/Counter-v0", exp_name="../a b") for _ in range(2)}
    assert {str(path) for path in folders} == {f"runs/toy_envs-toys-Counter-v0__..-a-b__1__170000000{n}" for n in "01"}
    assert json.loads((folders.pop() / "config.json").read_text())["args"]["env_id"] == "toy_envs:toys/Counter-v0"


@pytest.mark.parametrize("env_id", ["examples.drone:Drone-v0", "examples.delayed:DelayedPendulum-v0", "Hopper-v4"])
def test_examples_and_older_ids_train_without_warnings(script, env_id, recwarn):
    assert summary(train(script, env_id=env_id))["eval_return"] > 0 and not recwarn.list


def test_a_lone_copy_is_killed_resumes_and_learns_exactly_what_a_clone_does(script, tmp_path, no_package):
    def lone(*flags, **environ):
        return python(shutil.copy(script.__file__, tmp_path), *flags, PYTHONPATH=no_package, **environ)

    shutil.copy(ROOT / "tests/toy_envs.py", tmp_path)
    task = {"env_id": "toy_envs:Interrupter-v0", "env_kwargs": {"task": "Hopper-v5", "limit": 23}}
    flags = task | {"total_timesteps": 512, "checkpoint_every": 100}
    assert lone(*words(small(script, **flags, run_dir="run")), TOY_SIGNAL="370,SIGKILL").returncode == -9
    assert lone("--resume", "run").returncode == 0
    in_a_clone = train(script, **flags)
    assert same(saved_state(Path("run")), saved_state(in_a_clone)) and episodes(Path("run")) == episodes(in_a_clone)
    assert f"{summary(in_a_clone)['eval_return']:.2f}" in lone("--evaluate", "run").stdout


@pytest.mark.parametrize(("flags", "message"), [
    ({"track": True}, "pip install ."), ({"env_id": "hard_envs:BareReset-v0"}, "must return"),
    ({"env_kwargs": {"low": 0, "high": 0}}, "ctrlrange"),
])  # fmt: skip
def test_what_a_lone_copy_cannot_do_rightly_it_refuses(script, monkeypatch, flags, message):
    monkeypatch.setattr(script, "extras", None)
    with pytest.raises(script.UserError, match=message):
        train(script, **flags)
    assert not Path("runs").exists()


def test_the_script_trains_from_a_notebooks_cell(script):
    source = Path(script.__file__).read_text().replace('"HalfCheetah-v5"', '"Pendulum-v1"')
    Path("cell.txt").write_text(source.replace("total_timesteps: Count = 1_000_000", "total_timesteps: Count = 64"))
    result = python("-c", "exec(open('cell.txt').read())", "-f", "kernel.json")
    assert result.returncode == 0 and "eval_return" in result.stdout, result.stderr


def test_the_script_trains_under_pythons_profiler(script):
    """cProfile runs a script outside sys.modules, where annotations kept as text cannot be looked up."""
    result = python("-m", "cProfile", script.__file__, *words(small(script)))
    assert "eval_return" in result.stdout and "(collect)" in result.stdout, result.stderr


def test_a_real_tensorboard_serves_every_episode():
    folder = train(sac, num_envs=8, total_timesteps=48)  # All eight end on the same step, twice.
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(match[0] for line in server.stderr if (match := re.search(r"http://127.0.0.1:\d+", line)))
            direct, points = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
            for _ in range(100):
                with contextlib.suppress(urllib.error.HTTPError):
                    points = json.load(
                        direct.open(f"{address}/data/plugin/scalars/scalars?run=.&tag=charts/episodic_return")
                    )
                if len(points) == 16:
                    break
                time.sleep(0.1)
        finally:
            server.terminate()
    assert [step for _, step, _ in points] == [*range(17, 25), *range(41, 49)]


def test_reward_terms_and_successes_have_curves(script, capsys):
    folder = train(script, env_id="toy_envs:Terms-v0", num_envs=1, log_info=("speed", "sped"), total_timesteps=48)
    values = {tag: [value for _, value in points] for tag, points in curves(folder).items()}
    assert values["info/reward_time"] == values["info/speed"] == [6] * 16 and "info/reward_name" not in values
    assert values["charts/success_rate"][:4] == pytest.approx([0, 1 / 2, 1 / 3, 1 / 2])
    assert summary(folder)["success_rate"] == 0.5 and "no number called sped\n" in capsys.readouterr().err


def test_a_long_run_of_tiny_episodes_thins_its_curves_but_not_its_table():
    state, args = fresh(ppo, env_kwargs={"terminate_at": 1}, total_timesteps=10**6, num_steps=500)
    with contextlib.ExitStack() as cleanup:
        ppo.Run(args, state, [], Path()).open_logs(cleanup)
        ppo.collect(state, args)
    assert len(episodes(Path())) == 1000 and len(curves(Path())["charts/episodic_return"]) == 100


def test_a_cut_episode_is_not_reported_as_a_whole_one(script, capsys):
    task = {"env_id": "toy_envs:Endless-v0", "env_kwargs": {"terminate_at": 500}, "eval_episodes": 1}
    folder = train(script, **task, eval_max_steps=300)
    assert (summary(folder)["eval_return"], summary(folder)["eval_partial_return"]) == (None, 300)
    assert "--eval-max-steps" in capsys.readouterr().err and "eval/episodic_return" not in curves(folder)
    assert summary(train(script, **task))["eval_return"] == 500


def test_evaluation_lasts_as_long_as_training_episodes_do():
    task = {"env_id": "toy_envs:Endless-v0", "env_kwargs": {"terminate_at": 10_100}, "eval_episodes": 1}
    assert summary(train(ppo, **task, num_envs=1, num_steps=10_200))["eval_return"] == 10_100


def test_a_task_of_one_copy_trains_and_is_evaluated_afterwards(script, capsys):
    folder = train(script, env_id="hard_envs:OnePort-v0", num_envs=1, eval_episodes=0)
    assert summary(folder)["eval_return"] is None and summary(folder)["train_return"] < 0
    script.evaluate_saved(folder, script.Args(evaluate=folder))
    assert "over 10 episodes" in capsys.readouterr().out


def test_one_fixed_action_among_others_trains(script):
    assert summary(train(script, env_kwargs={"low": [0, -1], "high": [0, 1]}))["eval_return"] == 3


def test_wrappers_and_evaluation_arguments_stay_with_the_run(script, capsys):
    wrappers = ("toy_envs:pay_double", "toy_envs:Doubled")
    folder = train(script, wrappers=wrappers, eval_env_kwargs={"terminate_at": 2})
    script.train(script.Args(resume=folder, total_timesteps=256))
    assert {row[1] for row in episodes(folder)} == {6} and summary(folder)["eval_return"] == 4
    assert script.load_policy(folder).normalize.mean.item() == pytest.approx(2, abs=0.2)
    for typed, score in ({}, "4.00"), ({"terminate_at": 1}, "2.00"):
        capsys.readouterr()
        script.evaluate_saved(folder, script.Args(evaluate=folder, env_kwargs=typed))
        assert f"eval_return {score}" in capsys.readouterr().out


def test_the_recorded_command_repeats_the_run(script):
    flags = {"env_id": "toy_envs:Aim-v0", "env_kwargs": {"low": -2}, "anneal_lr": False, "exp_name": "a b"}
    folder = train(script, **flags, run_dir="first")
    command = shlex.split(json.loads((folder / "config.json").read_text())["command"])
    assert same(saved_state(script.train(script.parse_args(command[2:]))), saved_state(folder))


def test_the_jump_of_an_unstable_simulation_is_not_learned_from(capsys):
    folder = train(sac, env_id="hard_envs:Exploding-v0", num_envs=1, norm_obs=False)
    rows = saved_state(folder)["buffer"]["rows"]
    time_before, time_after, terminated = rows[:, 0], rows[:, 2], rows[:, 4]
    count = summary(folder)["unstable_episodes"]
    assert (time_after >= time_before).all() and (time_after == time_before).sum() == count == 128 // 5
    assert not terminated.any() and f"unstable in {count} training episodes" in capsys.readouterr().err

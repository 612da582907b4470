"""Loading, scoring, filming and tracking."""

import ctypes.util
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ENVIRON, curves, python, same, saved_state, small, summary, train, words
from PIL import Image, ImageSequence

import ppo_continuous_action as ppo


def scored(script, capsys, folder, *flags):
    capsys.readouterr()
    script.evaluate_saved(folder, script.parse_args(["--evaluate", str(folder), *flags]))
    return capsys.readouterr().out


def test_a_loaded_policy_has_frozen_statistics_and_runs_no_stored_code(script):
    folder = train(script, env_id="toy_envs:Aim-v0", env_kwargs={"offset": 1000, "low": 0, "high": 8})
    (folder / Path(script.__file__).name).write_text("raise SystemExit('the copy was run')")
    policy, obs = script.load_policy(folder), torch.tensor([[1000.0], [1001.0], [1002.0]])
    actions = policy(obs)
    assert policy.normalize.mean.item() == pytest.approx(1001, abs=0.2) and len(actions.unique()) == 3
    assert -(actions / 8 - 0.5).abs().sum().item() == pytest.approx(summary(folder)["eval_return"], abs=1e-5)
    code = (
        f"import torch, {script.__name__} as s; print(s.load_policy('{folder}')(torch.tensor({obs.tolist()})).tolist())"
    )
    assert python("-c", code).stdout.strip() == str(policy.train()(obs.double()).tolist())


def test_evaluate_scores_the_latest_the_best_and_the_sampled_policy(script, capsys):
    rate = {"learning_rate": 0.03, "soap": False} if script is ppo else {"policy_lr": 0.3, "atoms": 1}
    folder = train(script, env_id="Pendulum-v1", eval_every=32, total_timesteps=256, **rate)
    best = max(value for _, value in curves(folder)["eval/episodic_return"])
    latest = f"{summary(folder)['eval_return']:.2f} +/- {summary(folder)['eval_return_std']:.2f}"
    assert latest in scored(script, capsys, folder) and best > summary(folder)["eval_return"] + 0.01
    assert f"{best:.2f}" in scored(script, capsys, folder, "--best")
    assert "over 40 episodes" in scored(script, capsys, folder, "--eval-episodes", "40")
    with pytest.raises(script.UserError, match="do not fit"):
        scored(script, capsys, folder, "--env-id", "Hopper-v5")


def test_evaluating_with_one_more_argument_keeps_the_saved_ones(capsys):
    folder = train(ppo, env_id="Pendulum-v1", env_kwargs={"g": 2.0})
    trained = scored(ppo, capsys, folder)
    assert scored(ppo, capsys, folder, "--env-kwargs", '{"max_episode_steps": 200}') == trained
    assert scored(ppo, capsys, folder, "--env-kwargs", '{"g": 9}') != trained
    for typed in "{}", '{"offset": 1}':  # Another task gets them too.
        other = ["--env-id", "toy_envs:toys/Counter-v0", "--env-kwargs", typed]
        assert "eval_return 2.00" in scored(ppo, capsys, train(ppo, env_kwargs={"terminate_at": 2}), *other)


def test_success_rate_and_sampling(script, capsys):
    rate = {"learning_rate": 0.01} if script is ppo else {"updates_per_step": 0.5, "policy_lr": 0.01, "q_lr": 0.01}
    folder = train(script, env_id="toy_envs:Aim-v0", total_timesteps=1000, gamma=0, **rate)
    assert "success rate 100%" in scored(script, capsys, folder) and summary(folder)["success_rate"] == 1
    assert "+/- 0.00" in scored(script, capsys, folder)
    assert "+/- 0.00" not in scored(script, capsys, folder, "--sampled", "--eval-episodes", "9")
    assert "success" not in scored(script, capsys, train(script))


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_filming_needs_no_display_and_leaves_training_as_it_is(script, monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL":
        monkeypatch.delitem(ENVIRON, name, raising=False)
    flags = {"env_id": "Hopper-v5", "eval_every": 100}
    result = python(script.__file__, *words(small(script, run_dir="run", capture_video=True, **flags)))
    assert (result.returncode, result.stderr) == (0, "")
    assert same(saved_state(Path("run")), saved_state(train(script, **flags)))
    frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open("run/videos/step-128.gif"))]
    assert frames[0].shape == (240, 320, 3) and frames[0].std() > 10 and (frames[0] != frames[-1]).any()


def test_filming_that_cannot_work_says_so_before_training():
    result = python(ppo.__file__, "--capture-video", "--env-id", "Hopper-v5", MUJOCO_GL="disable")
    assert result.returncode == 1 and "libosmesa6" in result.stderr and "Traceback" not in result.stderr
    assert not Path("runs").exists()


def test_tracking_offline_writes_the_curves_inside_the_folder(tmp_path):
    (tmp_path / "home").mkdir()
    result = python(ppo.__file__, *words(small(ppo, run_dir="run", track=True)), HOME=str(tmp_path / "home"))
    assert result.returncode == 0, result.stderr
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"charts/episodic_return" in record.read_bytes() and b"losses/value_loss" in record.read_bytes()
    assert not [path for path in (tmp_path / "home").rglob("*") if path.is_file()]


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_the_camera_follows_the_robot():
    code = """if True:
        import ppo_continuous_action as ppo
        from onefile_rl.extras.video import camera
        with camera(ppo.extras.script, ppo.Args()) as env:
            task = env.task.unwrapped
            task.set_state(task.data.qpos + ([20] + [0] * 8), task.data.qvel)
            frame = env.task.render().astype(int)
        print((frame[..., 0] - frame[..., 2] > 40).sum())"""
    assert int(python("-c", code, MUJOCO_GL="osmesa").stdout) > 200  # The cheetah is orange, and the floor grey.


def test_tracking_ends_cleanly_on_ctrl_c():
    task = {"env_id": "toy_envs:Interrupter-v0", "env_kwargs": {"task": "Pendulum-v1", "limit": 9}}
    result = python(ppo.__file__, *words(small(ppo, track=True, **task)), TOY_SIGNAL="50,SIGINT")
    assert result.returncode == 130 and "Traceback" not in result.stderr


def test_tracking_sends_no_point_twice_after_a_crash(monkeypatch):
    wandb = mock.Mock(Error=RuntimeError, __spec__=True)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with monkeypatch.context() as patch, pytest.raises(ppo.Diverged):
        patch.setattr(ppo, "adapt_kl_coef", mock.Mock(side_effect=[torch.ones(()), torch.ones(()), ppo.Diverged]))
        train(ppo, track=True, objective="adaptive-kl", run_dir="run")
    ppo.train(ppo.Args(resume="run"))
    points = [call.args[0] for call in wandb.init().log.call_args_list]
    assert [point["global_step"] for point in points if "losses/kl" in point] == [32, 64, 96, 128]
    assert [call.kwargs["exit_code"] for call in wandb.init().finish.call_args_list] == [1, 0]


def test_an_error_of_the_trackers_never_stops_a_run(monkeypatch, capsys):
    wandb = mock.Mock(Error=RuntimeError, __spec__=True)
    wandb.init().log.side_effect = BrokenPipeError
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert summary(train(ppo, track=True))["global_step"] == 128
    assert capsys.readouterr().err.count("--track failed") == 1

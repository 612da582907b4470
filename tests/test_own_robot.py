"""Checking a task, fine-tuning on it, and watching the result."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import ENVIRON, contents, episodes, python, same, saved_state, train
from PIL import ImageGrab

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl import cli
from onefile_rl.errors import UserError


@pytest.mark.parametrize(("arguments", "status", "findings"), [
    (["examples.drone:Drone-v0"], 0, ["0:6 obs", "0.04 s", "no complaint", "replays exactly", "steps per second"]),
    (["toy_envs:Nested-v0"], 0, ["3:7 obs['m']", "[1, 2, 3, 4, 5, 6] never vary", "lasts 3 steps and returns 3"]),
    (["toy_envs:Counter-v0", "--wrappers", "toy_envs:pay_double"], 0, ["rewards lie from 2 to 2"]),
    (["toy_envs:Noisy-v0"], 0, ["does not replay", "checker objects"]),
    (["toy_envs:Endless-v0"], 0, ["no time limit", "replays exactly"]),
    (["hard_envs:Exploding-v0"], 0, ["unstable in 600 of 600"]),
    (["toy_envs:Counter-v0", "--env_kwargs", '{"nan_obs_at": 70}'], 1, ["not finite in feature 0 at step 70"]),
    (["hard_envs:OneWorld-v0"], 1, ["share state"]), (["hard_envs:OnePort-v0"], 1, ["cannot be opened"]),
    (["hard_envs:OldStep-v0"], 1, ["must return"]), (["CartPole-v1"], 1, ["discrete.patch"]),
    (["Hoper-v5"], 1, ["did you mean Hopper-v5"]),
], ids=lambda value: value[0] if isinstance(value, list) else "")  # fmt: skip
def test_check_finds_what_there_is_to_find(arguments, status, findings, capsys):
    assert cli.run(["check", *arguments]) == status
    printed = capsys.readouterr().out
    assert [finding for finding in findings if finding not in printed] == [] and not list(Path().iterdir())


def test_fine_tuning_starts_from_the_sources_networks_and_flags(script):
    source = train(script, env_id="Pendulum-v1", hidden_sizes=(5, 7), env_kwargs={"max_episode_steps": 9})
    before = contents(source)
    still = {"learning_rate": 0, "num_steps": 16} if script is ppo else {"policy_lr": 0, "q_lr": 0}
    tuned = script.train(script.Args(init_from=source, env_kwargs={"g": 3}, num_envs=4, total_timesteps=64, **still))
    old, new = saved_state(source), saved_state(tuned)
    for name in {"agent", "critics"} & old.keys():
        assert all(same(old[name][key], new[name][key]) for key in old[name] if "weight" in key or key == "log_std")
    assert new["agent"]["normalize.count"] > old["agent"]["normalize.count"] > 0
    assert same(old.get("log_alpha"), new.get("log_alpha"))
    flags = json.loads((tuned / "config.json").read_text())["args"]
    assert flags["init_from"] == str(source) and flags["env_kwargs"] == {"max_episode_steps": 9, "g": 3}
    assert contents(source) == before


@pytest.mark.parametrize("rollouts", [1, 2])
def test_ppo_fine_tunes_the_critic_for_one_update_before_the_actor(rollouts):
    source = train(ppo, env_id="Pendulum-v1")
    tuned = ppo.train(ppo.Args(init_from=source, total_timesteps=32 * rollouts, eval_episodes=0))
    old, new = saved_state(source)["agent"], saved_state(tuned)["agent"]
    assert not same(old["critic.0.weight"], new["critic.0.weight"])
    assert same(old["actor.0.weight"], new["actor.0.weight"]) == (rollouts == 1)


def test_a_fine_tuned_run_resumes_exactly_without_its_source(script):
    source = train(script, env_id="Hopper-v5", anneal_lr=False)
    whole, resumed = (
        script.train(script.Args(init_from=source, total_timesteps=n, eval_episodes=1)) for n in (256, 128)
    )
    shutil.rmtree(source)
    script.train(script.Args(resume=resumed, total_timesteps=256))
    assert same(saved_state(whole), saved_state(resumed)) and episodes(whole) == episodes(resumed)


def test_sac_fine_tunes_with_no_random_warm_up_and_within_the_new_bounds(created):
    source = train(sac, log_std_init=-4.9)
    task = {"low": 0, "high": 10, "keep": True}
    sac.train(sac.Args(init_from=source, env_kwargs=task, learning_starts=1000, total_timesteps=64, eval_episodes=0))
    actions = np.array(created[-1].actions)
    assert actions[::3].std() < 0.3 and actions.min() > 1


@pytest.mark.parametrize(("flags", "message"), [
    ({"env_id": "Hopper-v5"}, "has 3 observations .* but this task has 11"),
    ({"hidden_sizes": (3,)}, "do not fit"), ({"activation": "tanh"}, "do not fit"),
    ({"run_dir": "source/new"}, "never"),
])  # fmt: skip
def test_what_does_not_fit_is_refused_and_leaves_no_folder(flags, message):
    before = contents(train(ppo, env_id="Pendulum-v1", run_dir="source"))
    with pytest.raises(ppo.UserError, match=message):
        ppo.train(ppo.Args(init_from="source", **flags))
    assert contents(Path()) == before


def test_play_with_no_display_names_the_way_out(monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    for flags, message in ([], "no display .* --video"), (["--video", "a.avi"], ".mp4 or .gif"):
        with pytest.raises(UserError, match=message):
            cli.run(["play", "run", *flags])


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
def test_a_video_has_the_chosen_size_and_the_tasks_pace(name):
    flags = ["--video", name, "--size", 200, 120, "--seconds", 0.5]
    result = python("-m", "onefile_rl", "play", train(ppo, env_id="HalfCheetah-v5"), *flags, MUJOCO_GL="osmesa")
    assert (result.returncode, result.stderr) == (0, "")
    frames = np.array([frame[..., :3] for frame in imageio.mimread(name)])
    assert frames.shape == (10, 120, 200, 3) and (frames[0] != frames[-1]).any()


@pytest.mark.skipif(not shutil.which("Xvfb"), reason="needs Xvfb")
def test_the_viewer_shows_the_robot_in_a_window():
    folder = train(ppo, env_id="HalfCheetah-v5", env_kwargs={"max_episode_steps": 20})
    reader, writer = os.pipe()
    screen = subprocess.Popen(["Xvfb", "-displayfd", str(writer), "-screen", "0", "640x480x24"], pass_fds=[writer])
    try:
        display = f":{int(os.read(reader, 9))}"
        command = [sys.executable, "-m", "onefile_rl", "play", folder, "--seconds", "6"]
        with subprocess.Popen(command, env=ENVIRON | {"DISPLAY": display}, stdout=subprocess.PIPE, text=True) as player:
            orange = []
            for line in player.stdout:
                assert "in 20 steps" in line
                picture = np.array(ImageGrab.grab(xdisplay=display), int)
                orange.append((picture[..., 0] - picture[..., 2] > 40).sum())
    finally:
        screen.terminate()
    assert player.returncode == 0 and max(orange) > 200

"""A run that is stopped and resumed must equal the run that never stopped."""

import errno
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import deque
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from helpers import ENVIRON, ROOT, contents, curves, episodes, python, same, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac

FEATURES = {
    "ppo": {"objective": "adaptive-kl", "shared_trunk": True, "obs_history": 3, "clip_vloss": True},
    "sac": {"prioritized_replay": True, "obs_history": 3, "norm_reward": True, "max_grad_norm": 1.0, "buffer_size": 150,
            "clear_buffer_every": 170, "anneal_lr": True},
}  # fmt: skip
PLAIN = {"norm_obs": False, "norm_reward": False, "anneal_lr": False}


def interruptible(script, task="Hopper-v5", **flags):
    env = {"env_id": "toy_envs:Interrupter-v0", "env_kwargs": {"task": task, "limit": 23}}
    return small(script, total_timesteps=512, checkpoint_every=100, eval_every=150, **env | flags)


def assert_same_run(a, b):
    assert same(saved_state(a), saved_state(b)) and episodes(a) == episodes(b) != []
    assert summary(a) | {"seconds": 0} == summary(b) | {"seconds": 0}
    assert curves(a) | {"charts/SPS": 0} == curves(b) | {"charts/SPS": 0}
    assert same(*(torch.load(folder / "best_policy.pt") for folder in (a, b)))


@pytest.mark.parametrize(("task", "features", "name", "status"), [
    ("Hopper-v5", False, "SIGINT", 130), ("Hopper-v5", True, "SIGKILL", -9),
    ("Ant-v5", False, "SIGKILL", -9), ("Ant-v5", True, "SIGTERM", 143),
])  # fmt: skip
def test_resuming_in_a_new_process_is_exact(script, task, features, name, status):
    flags = interruptible(script, task, **FEATURES[script.ALGORITHM] if features else PLAIN)
    straight = script.train(script.Args(**flags))
    quiet = {"PYTHONWARNINGS": "ignore:resource_tracker"} if name == "SIGKILL" else {}  # Python reports tqdm's lock.
    stopped = python(script.__file__, *words(flags), "--run-dir", "a run", TOY_SIGNAL=f"370,{name}", **quiet)
    assert (stopped.returncode, stopped.stderr) == (status, "")
    assert 0 < saved_state(Path("a run"))["envs"]["global_step"] < 512 and not Path("a run/summary.json").exists()
    if name != "SIGKILL":
        assert shlex.split(stopped.stdout.splitlines()[-1])[1:] == [script.__file__, "--resume", "a run"]
    assert_same_run(straight, script.train(script.Args(resume=Path("a run").rename("moved"))))


def test_resuming_within_the_same_second_keeps_the_curves(script, monkeypatch):
    clock = [1e9]  # It moves only while the script waits.
    monkeypatch.setattr("time.time", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda seconds: clock.append(clock.pop() + seconds))
    monkeypatch.setattr("socket.gethostname", lambda: "b")  # Within a second, TensorBoard's files sort by this.
    folder = train(script, total_timesteps=128, eval_every=0)
    monkeypatch.setattr("socket.gethostname", lambda: "a")
    script.train(script.Args(resume=folder, total_timesteps=256))
    assert [step for step, _ in curves(folder)["eval/episodic_return"]] == [128, 256]


def test_a_second_interrupt_quits_at_once():
    flags = words(interruptible(ppo, run_dir="run"))
    assert python(ppo.__file__, *flags, TOY_SIGNAL="140,SIGINT,wait,SIGINT").returncode == 130
    assert saved_state(Path("run"))["envs"]["global_step"] == 128


def test_one_interrupt_that_arrives_twice_still_saves():
    """As under `timeout`, which is in the terminal's process group and also forwards it."""
    flags = words(interruptible(ppo, run_dir="run"))
    assert python(ppo.__file__, *flags, TOY_SIGNAL="140,SIGINT,SIGINT").returncode == 130
    assert saved_state(Path("run"))["envs"]["global_step"] == 160


def test_extending_a_run_equals_the_longer_run(script, capsys):
    flags = {"env_id": "Hopper-v5", "anneal_lr": False, "total_timesteps": 256}
    longer, shorter = train(script, **flags), train(script, **flags | {"total_timesteps": 128})
    script.train(script.Args(resume=shorter, total_timesteps=256, num_workers=2))
    assert same(saved_state(longer), saved_state(shorter)) and episodes(longer) == episodes(shorter)
    assert summary(shorter)["global_step"] == 256 and capsys.readouterr().err == ""


def test_resuming_between_the_cuts_that_stagger_the_envs_is_exact():
    flags = {"env_kwargs": {"max_episode_steps": 40}, "num_envs": 4, "anneal_lr": False}  # Cuts at 10, 20 and 30.
    longer, shorter = train(ppo, **flags, total_timesteps=256), train(ppo, **flags, total_timesteps=64)
    ppo.train(ppo.Args(resume=shorter, total_timesteps=256))
    assert same(saved_state(longer), saved_state(shorter))
    assert episodes(shorter) == [(160, 40, 40), (200, 40, 40), (240, 40, 40)]


def test_a_full_disk_loses_nothing(script, monkeypatch):
    flags, save = interruptible(script), torch.save

    def save_until_full(content, file):
        if content.get("state", {}).get("envs", {}).get("global_step", 0) > 300:
            file.write(b"half a file")
            raise OSError(28, "No space left on device")
        save(content, file)

    with monkeypatch.context() as patch, pytest.raises(script.UserError, match="No space left"):
        patch.setattr(torch, "save", save_until_full)
        script.train(script.Args(run_dir="run", **flags))
    assert not list(Path("run").glob("*.partial"))
    assert_same_run(script.train(script.Args(resume="run")), script.train(script.Args(**flags)))


def test_a_run_killed_just_before_its_summary_finishes(script):
    expected = summary(folder := train(script))
    (folder / "summary.json").unlink()
    assert summary(script.train(script.Args(resume=folder))) | {"seconds": 0} == expected | {"seconds": 0}


def test_an_env_that_does_not_replay_gets_fresh_episodes_and_a_warning(script, capsys):
    folder = train(script, env_id="toy_envs:Noisy-v0", env_kwargs={"clock": True})
    script.train(script.Args(resume=folder, total_timesteps=256))
    assert "fresh episodes" in capsys.readouterr().err
    assert [step for step, _, _ in episodes(folder) if step > 128][0] == 128 + 6


@pytest.mark.parametrize("restarts", [False, True])
def test_an_n_step_target_does_not_reach_into_an_episode_that_resuming_restarted(restarts):
    task = {"env_id": "toy_envs:Noisy-v0", "env_kwargs": {"clock": True}} if restarts else {}
    folder = train(sac, **task)  # Stops one step into an episode.
    sac.train(sac.Args(resume=folder, total_timesteps=256))
    assert saved_state(folder)["buffer"]["ended"][124:128].tolist() == [True, True, restarts, restarts]


def test_resuming_a_finished_run_changes_nothing(script, capsys):
    before = contents(folder := train(script))
    script.train(script.Args(**small(script, resume=folder)))
    assert "already finished" in capsys.readouterr().out and contents(folder) == before


@pytest.mark.parametrize(
    "typed", ["--gamma 0.99", "--seed 2", "--env-id Ant-v5", "--total-timesteps 64", "--run-dir x"]
)
def test_a_contradicting_flag_is_refused_by_name(script, typed):
    before = contents(folder := train(script, gamma=0.9))
    with pytest.raises(script.UserError, match=f"{typed.split()[0]} .*contradicts"):
        script.train(script.parse_args(["--resume", str(folder), *typed.split()]))
    assert contents(folder) == before


def test_two_processes_cannot_write_one_run():
    folder = train(ppo)
    with filelock.FileLock(folder / ".lock"):
        result = python(ppo.__file__, "--resume", folder, "--total-timesteps", 256)
    assert result.returncode == 1 and re.search("another process .* delete .*.lock", result.stderr)
    assert summary(folder)["global_step"] == 128


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def flip_a_weight(path):
    weights = torch.load(path)["state"]["agent"]["actor.0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))


@pytest.mark.parametrize(("name", "damage", "message"), [
    ("checkpoint.pt", lambda path: path.write_bytes(path.read_bytes()[:999]), "checkpoint.pt is damaged"),
    ("checkpoint.pt", flip_a_weight, "checkpoint.pt is damaged"),
    ("checkpoint.pt", lambda path: torch.save(Trap(), path), "checkpoint.pt is damaged"),
    ("checkpoint.pt", lambda path: torch.save(torch.load(path) | {"format_version": 99}, path), "newer format"),
    ("checkpoint.pt", Path.unlink, "checkpoint.pt does not exist"),
    ("config.json", lambda path: path.write_text("{"), "config.json is damaged"),
    ("config.json", lambda path: path.write_text(path.read_text().replace('"seed": 1', '"seed": "1"')), "--seed"),
    ("config.json", lambda path: path.write_text(json.dumps({"format_version": 99})), "newer format"),
])  # fmt: skip
def test_each_kind_of_bad_file_has_its_message(script, name, damage, message):
    damage((folder := train(script)) / name)
    with pytest.raises(script.UserError, match=message):
        script.train(script.Args(resume=folder, total_timesteps=256))
    assert not Path("sprung").exists() and summary(folder)["global_step"] == 128


def test_a_damaged_policy_does_not_stop_a_resume(script):
    ((folder := train(script)) / "policy.pt").write_text("junk")
    assert summary(script.train(script.Args(resume=folder, total_timesteps=256)))["global_step"] == 256


def test_a_script_with_another_network_is_refused(monkeypatch):
    folder = train(ppo, env_id="Pendulum-v1", learning_rate=0.01)
    monkeypatch.setattr(torch.nn, "LeakyReLU", torch.nn.ELU)
    with pytest.raises(ppo.UserError, match="fork"):
        ppo.load_policy(folder)
    with pytest.raises(ppo.UserError, match="fork"):
        ppo.train(ppo.Args(resume=folder, total_timesteps=256))


def test_the_other_algorithms_run_is_refused():
    with pytest.raises(sac.UserError, match="is a PPO run: use ppo_continuous_action.py"):
        sac.train(sac.Args(resume=train(ppo)))


def test_numpy_scalars_as_flags_still_load(script):
    rate = {"learning_rate" if script is ppo else "q_lr": np.float64(1e-3)}
    others = {"anneal_lr": np.False_, "env_kwargs": {"offset": np.float32(2)}}
    folder = train(script, seed=np.int64(3), gamma=np.float32(0.5), **rate, **others)
    saved = json.loads((folder / "config.json").read_text())["args"]
    assert saved["anneal_lr"] is False and saved["env_kwargs"] == {"offset": 2}
    assert summary(script.train(script.Args(resume=folder, total_timesteps=256)))["global_step"] == 256


def test_a_script_with_other_critics_is_refused(monkeypatch):
    folder, mlp = train(sac), sac.mlp
    monkeypatch.setattr(sac, "mlp", lambda *sizes, **_: mlp(sizes[0], 7, 1) if sizes[-1] == 1 else mlp(*sizes))
    with pytest.raises(sac.UserError, match="fork"):
        sac.train(sac.Args(resume=folder, total_timesteps=256))


@pytest.mark.parametrize("name", ["ppo_continuous_action.py", "episodes.csv", "policy.pt"])
def test_a_new_run_overwrites_no_file_of_the_users(name):
    Path(name).write_text("mine")
    with pytest.raises(ppo.UserError, match=f"would overwrite {name}"):
        train(ppo, run_dir=".")
    assert Path(name).read_text() == "mine"


def test_signal_handlers_are_put_back():
    before = signal.getsignal(signal.SIGTERM)
    train(ppo)
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
def test_other_signals_save_too(name, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    result = python(ppo.__file__, *words(interruptible(ppo, run_dir="run")), TOY_SIGNAL=f"50,{name}")
    assert result.returncode == 128 + getattr(signal, name) and saved_state(Path("run"))["envs"]["global_step"] == 64


def test_under_nohup_a_hangup_changes_nothing():
    command = ["nohup", sys.executable, ppo.__file__, *words(interruptible(ppo, run_dir="run"))]
    assert subprocess.run(command, env=ENVIRON | {"TOY_SIGNAL": "50,SIGHUP"}, capture_output=True).returncode == 0


def test_a_pipe_with_no_reader_saves_and_stops():
    command = [sys.executable, ppo.__file__, *words(small(ppo, run_dir="run"))]
    with subprocess.Popen(command, env=ENVIRON, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 143)
    assert summary(ppo.train(ppo.Args(resume="run")))["global_step"] == 128


def test_an_error_in_the_env_saves_all_the_state_as_it_stands_and_the_run_goes_on(script, monkeypatch, capsys):
    flags = small(script, env_id="Hopper-v5", total_timesteps=512, eval_every=0, checkpoint_every=0)
    step = script.Env.step

    def failing_step(env, action):
        script.Env.calls += env.stream > 0
        return step(env, action) if script.Env.calls <= 301 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.Env, "step", failing_step)
        patch.setattr(script.Env, "calls", 0, raising=False)
        script.train(script.Args(run_dir="run", **flags))
    before = episodes(Path("run"))
    assert saved_state(Path("run"))["envs"]["global_step"] == 300
    folder = script.train(script.Args(resume="run"))
    assert 512 <= summary(folder)["global_step"] < 512 + 32 and episodes(folder)[: len(before)] == before != []
    assert capsys.readouterr().err == ""
    script.train(script.Args(resume="run"))
    assert "already finished" in capsys.readouterr().out


def test_the_checkpoint_comes_before_an_evaluation_that_kills_the_process(script):
    flags = interruptible(script) | {"eval_every": 0, "checkpoint_every": 0}
    assert python(script.__file__, *words(flags), "--run-dir", "run", TOY_SIGNAL="530,SIGKILL").returncode == -9
    assert saved_state(Path("run"))["envs"]["global_step"] == 512
    assert_same_run(script.train(script.Args(resume="run")), script.train(script.Args(**flags)))


def test_a_signal_during_a_long_evaluation_saves_and_stops():
    flags = interruptible(ppo, run_dir="run") | {"eval_episodes": 10**6, "checkpoint_every": 0}
    assert python(ppo.__file__, *words(flags), TOY_SIGNAL="300,SIGTERM").returncode == 143
    assert saved_state(Path("run"))["envs"]["global_step"] == 160
    folder = ppo.train(ppo.Args(resume="run", eval_episodes=2))
    assert_same_run(folder, ppo.train(ppo.Args(**interruptible(ppo))))


def test_a_mistyped_extension_keeps_the_finished_run(script):
    folder = script.train(script.Args(**interruptible(script)))
    before, policy = summary(folder), (folder / "policy.pt").read_bytes()
    result = python(script.__file__, "--resume", folder, "--total-timesteps", "48e9", TOY_SIGNAL="99,SIGINT")
    kept, step = folder / "finished-at-512", saved_state(folder)["envs"]["global_step"]
    assert result.returncode == 130 and summary(kept) == before and (kept / "policy.pt").read_bytes() == policy
    with pytest.raises(script.UserError, match="finished-at-512"):
        script.train(script.Args(resume=folder, total_timesteps=512))
    assert summary(script.train(script.Args(resume=folder, total_timesteps=step)))["eval_return"] > 0
    assert summary(script.train(script.Args(resume=kept, total_timesteps=640)))["global_step"] == 640


def test_one_command_line_starts_continues_and_leaves_a_finished_run(script):
    flags = interruptible(script, run_dir="run", resume="run")
    assert python(script.__file__, *words(flags), TOY_SIGNAL="99,SIGTERM").returncode == 143
    before = contents(script.train(script.Args(**flags)))
    assert contents(script.train(script.Args(**flags))) == before
    assert_same_run(Path("run"), script.train(script.Args(**interruptible(script))))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text('global_step, return\n"1,200",\n')])
def test_a_run_does_not_depend_on_its_table_of_episodes(script, damage):
    folder = train(script, anneal_lr=False)
    damage(folder / "episodes.csv")
    script.train(script.Args(resume=folder, total_timesteps=256))
    assert episodes(folder) == episodes(train(script, anneal_lr=False, total_timesteps=256))


def test_a_resumed_run_lets_go_of_its_checkpoint(script, monkeypatch):
    folder, maps = train(script), []
    monkeypatch.setattr(script.Run, "stop_if_asked", lambda _: maps.append(Path("/proc/self/maps").read_text()))
    script.train(script.Args(resume=folder, total_timesteps=256))
    assert maps and not any(f"{folder}/checkpoint.pt" in text for text in maps)


def test_extending_on_a_full_disk_leaves_nothing_half_made(monkeypatch):
    before = contents(folder := train(ppo))

    def fill_the_disk(source, target, **_):
        Path(target).write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_the_disk)
    with pytest.raises(ppo.UserError, match="free some space"):
        ppo.train(ppo.Args(resume=folder, total_timesteps=256))
    assert contents(folder) == before and not any(path.is_dir() for path in folder.iterdir())


def test_resuming_compares_rewards_too(capsys):
    folder = train(ppo, env_id="awkward_envs:awkward/Ramp-v0")
    assert "keeps state across resets" in capsys.readouterr().err
    ppo.train(ppo.Args(resume=folder, total_timesteps=256))
    assert "did not replay exactly" in capsys.readouterr().err


@pytest.mark.parametrize("typed", [{}, {"xml_file": "./robot.xml"}, {"xml_file": "../robot.xml"}], ids=str)
def test_a_relative_model_file_is_found_from_another_folder(monkeypatch, capsys, typed):
    shutil.copy(ROOT / "examples/drone.xml", "robot.xml")
    folder = train(ppo, env_id="examples.drone:Drone-v0", env_kwargs={"xml_file": "./robot.xml"}).resolve()
    monkeypatch.chdir("runs")
    Path("robot.xml").write_text("another file of the same name")
    ppo.train(ppo.Args(resume=folder, total_timesteps=256, env_kwargs=typed))
    assert summary(folder)["global_step"] == 256 and capsys.readouterr().err == ""


@pytest.mark.parametrize("value", [np.zeros(1), {"a": deque()}, [torch.nn.Linear(1, 1)]], ids=type)
def test_state_that_could_not_be_loaded_again_is_refused_at_the_first_save(monkeypatch, value):
    monkeypatch.setattr(
        ppo.TrainState, "__setattr__", lambda state, name, x: vars(state).update({name: x, "mine": value})
    )
    with pytest.raises(ppo.UserError, match="TrainState cannot be saved with .*(numpy|deque|Linear)"):
        train(ppo, run_dir="run")
    assert not list(Path("run").glob("*.pt"))


def test_a_disk_without_locks_is_named(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(ppo.UserError, match=r"lock run \(No locks available\)"):
        train(ppo, run_dir="run")


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_on_a_disk_without_flock_a_run_still_has_one_writer(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    folder = train(ppo)
    with filelock.FileLock(folder / ".lock"), pytest.raises(ppo.UserError, match="another process"):
        ppo.train(ppo.Args(resume=folder, total_timesteps=256))

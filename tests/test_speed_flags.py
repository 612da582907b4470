"""--num-workers and --compile change the speed, and nothing else."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import toy_envs
from helpers import ENVIRON, episodes, python, same, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl.errors import UserError
from onefile_rl.extras import compiling

needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")


def remote(trouble):
    flags = small(ppo, env_id="hard_envs:Remote-v0", env_kwargs={"trouble": trouble}, num_workers=2, run_dir="run")
    return [ppo.__file__, *words(flags)]


def test_resuming_with_other_workers_is_exact(script):
    flags = {"env_id": "Hopper-v5", "anneal_lr": False, "num_envs": 4}
    whole, resumed = train(script, **flags, total_timesteps=256), train(script, **flags, num_workers=2)
    script.train(script.Args(resume=resumed, total_timesteps=256, num_workers=3))
    assert same(saved_state(whole), saved_state(resumed)) and episodes(whole) == episodes(resumed)


def test_workers_know_a_task_that_the_program_registered_and_round_as_the_run_does():
    def make():
        return gym.wrappers.TransformReward(toy_envs.Counter(), lambda reward: float(reward * 1e-300 * 1e-10 > 0))

    gym.register("Denormal-v0", make, max_episode_steps=3)
    folders = [train(ppo, env_id="Denormal-v0", num_workers=count) for count in (1, 2)]
    del gym.registry["Denormal-v0"]
    assert episodes(folders[0]) == episodes(folders[1])


def test_with_workers_a_gpus_generator_still_follows_the_seed(monkeypatch):
    stand_in, seeds = torch.Generator(), set()
    monkeypatch.setattr(torch.cuda, "default_generators", (stand_in,))
    for seed in 1, 2:
        train(ppo, num_workers=2, seed=seed, eval_episodes=0)
        seeds.add(stand_in.initial_seed())
    assert len(seeds) == 2


def test_an_error_in_a_worker_arrives_with_its_traceback():
    result = python(*remote("raise"))
    assert result.returncode == 1 and 'in step\n    raise KeyError("a bug in a worker\'s env")' in result.stderr
    assert saved_state(Path("run"))["envs"]["global_step"] == 40


def test_a_dead_worker_ends_the_run_with_a_good_checkpoint():
    result = python(*remote("die"))
    assert "error: a worker died with the status 7" in result.stderr and "Traceback" not in result.stderr
    assert saved_state(Path("run"))["envs"]["global_step"] == 40
    assert summary(ppo.train(ppo.Args(resume="run", num_workers=1)))["global_step"] >= 128


def test_an_env_that_draws_from_a_global_generator_now_and_then_is_stepped_by_one_process(capsys):
    folders = [train(ppo, env_id="hard_envs:Gusty-v0", total_timesteps=512, num_workers=count) for count in (1, 2)]
    assert episodes(folders[0]) == episodes(folders[1]) and "global generator" in capsys.readouterr().err


def test_a_stuck_worker_does_not_outlive_a_killed_run():
    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with subprocess.Popen([sys.executable, *remote("hang")], env=ENVIRON) as run:
        try:
            wait_until(lambda: Path("worker.pid").exists() and Path("worker.pid").read_text())
        finally:
            run.kill()
    command = ["ps", "-o", "state=", "-p", Path("worker.pid").read_text()]
    wait_until(lambda: subprocess.run(command, capture_output=True).stdout.strip() in (b"", b"Z"))


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile traces. They run as they are, which takes no C++ compiler's time."""
    traced, compile = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda step, options, **rest: compile(step, **rest, backend=backend))
    monkeypatch.setattr(compiling, "use_the_users_cache", lambda: None)
    return traced


@needs_a_compiler
def test_the_step_is_one_graph_at_any_rate_and_matches_the_plain_one(script, graphs, capsys, monkeypatch):
    def some_bases(soap):  # True eigenvectors of so few gradients would turn a rounding error into another step.
        for moments, bases in zip(soap.moments, soap.bases, strict=True):
            for moment, basis in zip(moments, bases, strict=True):
                assert moment.any()
                basis.copy_(torch.linalg.qr(torch.randn_like(basis)).Q)

    monkeypatch.setattr(ppo.Soap, "renew_bases", some_bases)
    flags = {"env_id": "Pendulum-v1", "hidden_sizes": (8,)} | ({"objective": "adaptive-kl"} if script is ppo else {})
    with torch._dynamo.config.patch(recompile_limit=2 if script is sac else 1):  # With the actor's turn, and without.
        plain, compiled = (saved_state(train(script, **flags, compile=on))["agent"] for on in (False, True))
    assert graphs and "cannot be compiled" not in capsys.readouterr().err
    torch.testing.assert_close(compiled, plain, atol=1e-4, rtol=1e-3)


@needs_a_compiler
def test_a_fork_that_cannot_be_traced_still_trains(graphs, monkeypatch, capsys):
    def with_a_branch(values, old_values, targets, clip):
        return (values - targets).square().mean() * (2 if values.detach().numpy().sum() > 0 else 1)

    monkeypatch.setattr(ppo, "compute_value_loss", with_a_branch)
    plain, compiled = (saved_state(train(ppo, compile=on))["agent"] for on in (False, True))
    assert same(compiled, plain) and "cannot be compiled" in capsys.readouterr().err


@needs_a_compiler
def test_a_step_whose_gradients_the_tracer_would_lose_still_learns(graphs, monkeypatch):
    step = ppo.gradient_step

    def looking_first(state, batch, args):
        others, actor = state.optimizer.param_groups
        return step(state, batch, args)

    monkeypatch.setattr(ppo, "gradient_step", looking_first)
    assert saved_state(train(ppo, env_id="Pendulum-v1", compile=True))["optimizer"]["state"][0]["step"] == 16


@needs_a_compiler
def test_compiled_code_is_cached_for_the_user_and_resumes_exactly(tmp_path):
    (tmp_path / "temp").mkdir()
    places = {"TMPDIR": str(tmp_path / "temp"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    flags = small(ppo, env_id="Pendulum-v1", hidden_sizes=(), anneal_lr=False, compile=True, total_timesteps=256)
    environ = {name: value for name, value in ENVIRON.items() if name != "TORCHINDUCTOR_CACHE_DIR"} | places
    program = f"""import ppo_continuous_action as ppo
ppo.train(ppo.Args(**{flags}, run_dir="whole"))
ppo.train(ppo.Args(**{flags | {"total_timesteps": 128}}, run_dir="resumed"))"""
    subprocess.run([sys.executable, "-c", program], env=environ, check=True)
    kernels = set((tmp_path / "cache/onefile-rl").rglob("*.so"))
    resume = [sys.executable, ppo.__file__, "--resume", "resumed", "--total-timesteps", "256"]
    warnings = subprocess.run(resume, env=environ, capture_output=True, check=True).stderr.splitlines()
    assert all(b"No CUDA runtime" in line for line in warnings)  # Torch's, where there is a toolkit but no GPU.
    assert same(saved_state(Path("whole")), saved_state(Path("resumed")))
    assert saved_state(Path("whole"))["optimizer"]["state"][0]["step"] == 32
    assert kernels and kernels == set((tmp_path / "cache").rglob("*.so"))
    assert not [name for _, _, names in os.walk(tmp_path / "temp") for name in names]


def test_the_cache_is_the_users_choice_or_one_for_each_kind_of_cpu(monkeypatch):
    def chosen(**environ):
        monkeypatch.setattr(os, "environ", environ)
        compiling.use_the_users_cache()
        return Path(environ["TORCHINDUCTOR_CACHE_DIR"])

    assert chosen(TORCHINDUCTOR_CACHE_DIR="onefile-rl-mine") == Path("onefile-rl-mine").resolve()
    here = chosen(XDG_CACHE_HOME="cache")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse2": True})
    assert chosen(XDG_CACHE_HOME="cache") != here and here.is_dir()
    with pytest.raises(UserError, match="cannot keep its code in /dev/null"):
        chosen(XDG_CACHE_HOME="/dev/null")

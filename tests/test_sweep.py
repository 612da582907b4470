import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from helpers import ENVIRON, ROOT, contents, episodes, python, same, saved_state, small, summary, train, words
from ray.cluster_utils import Cluster

import ppo_continuous_action as ppo
from onefile_rl import cli
from onefile_rl.errors import UserError
from onefile_rl.extras import memory
from onefile_rl.reports.groups import find_runs, group_runs
from onefile_rl.studies import backends
from onefile_rl.studies.grid import plan

# Stands in for a fork: the sweep may rely on flags and folders alone.
STUB = """
import pathlib, sys
folder = pathlib.Path(sys.argv[-1])
folder.mkdir(exist_ok=True)
(folder / "config.json").write_text("{}")
with open(folder / "calls", "a") as file:
    print(sys.argv[-2], file=file)
if "2" in sys.argv and pathlib.Path("broken").exists():
    sys.exit("it broke")
(folder / "summary.json").write_text("{}")
"""
# PPO itself, but a run waits half way for as long as the file "hold" exists: a test need not be quick to catch it.
HELD = f"""
import os, pathlib, sys, time
sys.path.insert(0, {str(ROOT)!r})
import ppo_continuous_action as ppo
print("WANDB_PROBE=" + os.environ.get("WANDB_PROBE", ""))
tick = ppo.Run.tick
def tick_and_wait(run):
    tick(run)
    while run.envs.global_step >= run.args.budget // 2 and pathlib.Path("hold").exists() and not run.stop_signal:
        (run.folder / "held").touch()
        time.sleep(0.02)
    time.sleep(0.5 if run.stop_signal else 0)  # Saving may take a while.
ppo.Run.tick = tick_and_wait
ppo.main()
"""
RUN = small(ppo, total_timesteps=4800, checkpoint_every=320)
del RUN["env_id"]
SWEEP = ["-m", "onefile_rl", "sweep", "--env-ids", "Hopper-v5", "--seeds", "1", "2", "3"]


def start(out, *flags):
    Path("held.py").write_text(HELD)
    command = [sys.executable, *SWEEP, "--script", "held.py", "--out", out, *flags, "--", *words(RUN)]
    return subprocess.Popen(
        command,
        env=ENVIRON | {"WANDB_PROBE": "from the sweep"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    )


def wait_until(condition, sweep):
    deadline = time.monotonic() + 120
    while not condition():
        if sweep.poll() is not None or time.monotonic() > deadline:
            sweep.kill()
            pytest.fail(f"waited in vain. The sweep said:\n{sweep.communicate()[0]}")
        time.sleep(0.02)


def start_and_hold(runs, out, *flags):
    Path("hold").touch()
    sweep = start(out, *flags)
    wait_until(lambda: len(list(Path(out).glob("*/held"))) == runs, sweep)
    return sweep


def processes_naming(text):
    return subprocess.run(["pgrep", "-f", str(text)], capture_output=True, text=True).stdout.split()


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    out = tmp_path_factory.mktemp("straight")
    return [ppo.train(ppo.Args(env_id="Hopper-v5", seed=seed, run_dir=out / str(seed), **RUN)) for seed in (1, 2, 3)]


def assert_equal_to(straight, out):
    for ours, theirs in zip(sorted(Path(out).glob("Hopper*")), straight, strict=True):
        assert same(saved_state(ours), saved_state(theirs)) and episodes(ours) == episodes(theirs)
        assert summary(ours)["eval_return"] == summary(theirs)["eval_return"]


def test_the_grid_covers_every_combination_in_folders_of_its_own():
    vary = [
        ["hidden_sizes", "8 8", "16"],
        ["norm-obs=true,false"],
        ["env-kwargs", '{"a": "/", "b": 1}', '{"a": ":", "b": 1}'],
    ]
    jobs = plan(
        [Path("ppo-continuous-action")], Path("out"), ["m:a/B-v0", "C-v0"], ["1,2", "2"], vary, ["--gamma", "1"]
    )
    assert len({job.folder for job in jobs}) == len({tuple(job.flags) for job in jobs}) == 32
    assert {job.folder.parent for job in jobs} == {Path("out").resolve()}
    assert jobs[2].flags == ["--env-id", "m:a/B-v0", "--seed", "1", "--env-kwargs", '{"a": "/", "b": 1}',
                             "--hidden-sizes", "8", "8", "--no-norm-obs", "--gamma", "1"]  # fmt: skip


@pytest.mark.parametrize(("typed", "message"), [
    ("--script nowhere.py", "not a file"), ("--vary gamma", "needs values"), ("-- --seed 3", "--seeds"),
    ("--vary gamma 1 -- --gamma 1", "twice"), ("--seeds x", "whole numbers"),
    ("--vary hidden-sizes 64,64", "ambiguous"), ("--vary gamma 0,9 0,99", "ambiguous"), ("--gamma 1", "after --"),
])  # fmt: skip
def test_mistakes_get_a_message(typed, message):
    with pytest.raises(UserError, match=message):
        cli.run(["sweep", "--script", ppo.__file__, "--out", "out", *typed.split()])
    assert not Path("out").exists()


def test_a_dry_run_prints_the_commands_and_writes_nothing(capsys):
    flags = ["--script", ppo.__file__, "--out", "out", "--dry-run", "--", "--exp-name", "a b; c"]
    assert cli.run([*SWEEP[2:], *flags]) == 0
    assert capsys.readouterr().out.count("--exp-name 'a b; c' --run-dir") == 3 and not Path("out").exists()


def test_a_failure_spares_the_rest_and_a_second_call_resumes_only_that():
    Path("fork.py").write_text(STUB)
    Path("broken").touch()
    command = ["-m", "onefile_rl", "sweep", "--script", "fork.py", "--seeds", 1, 2, 3, "--out", "out"]
    result = python(*command)
    assert result.returncode == 1 and "seed=2, exit status 1: it broke" in result.stderr
    assert Path(result.stderr.split("log: ")[1].strip()).read_text() == "it broke\n"
    Path("broken").unlink()
    assert python(*command).returncode == 0
    calls = [path.read_text().split() for path in sorted(Path("out").glob("*/calls"))]
    assert calls == [["--run-dir"], ["--run-dir", "--resume"], ["--run-dir"]]
    before = contents(Path("out"))
    assert "3 finished, 0 to run" in python(*command).stdout and contents(Path("out")) == before
    assert "0 finished, 3 to run" in python(*command, "--dry-run", "--", "--total-timesteps", "2e6").stdout


def test_an_interrupted_sweep_leaves_no_process_and_resumes_exactly(straight, tmp_path):
    sweep = start_and_hold(2, "out", "--jobs", "2")
    os.killpg(sweep.pid, signal.SIGUSR1)  # As a scheduler sends it. The test on Ray sends Ctrl-C.
    assert sweep.wait() == 128 + signal.SIGUSR1
    assert not processes_naming(tmp_path / "out") and not any(Path("out").glob("*/summary.json"))
    Path("hold").unlink()
    assert start("out").wait() == 0
    assert_equal_to(straight, "out")


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    # Without this file in its home, a head node asks the clouds' metadata addresses where it is, statistics or not.
    Path("ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or, on a busy machine, the runs hardly get a turn.
    cluster = Cluster()
    yield cluster
    cluster.shutdown()


def test_a_sweep_on_ray_survives_the_loss_of_a_node(straight, cluster, tmp_path):
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As for `ray start &` in a shell script.
    nodes = [cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False) for _ in range(2)]
    signal.signal(signal.SIGINT, handler)
    sweep = start_and_hold(2, "out", "--ray-address", cluster.address)
    cluster.remove_node(nodes[1], allow_graceful=False)
    wait_until(lambda: len(processes_naming(tmp_path / "out")) == 1, sweep)
    Path("hold").unlink()
    output = sweep.communicate(timeout=240)[0]
    assert sweep.returncode == 0, output
    assert any("resumed at step" in log.read_text() for log in Path("out/logs").glob("*/output.log"))
    assert_equal_to(straight, "out")

    sweep = start_and_hold(1, "interrupted", "--ray-address", cluster.address)
    os.killpg(sweep.pid, signal.SIGINT)
    assert "Traceback" not in sweep.communicate()[0] and sweep.returncode == 130
    (folder,) = Path("interrupted").glob("Hopper*")
    assert saved_state(folder)["envs"]["global_step"] >= episodes(folder)[-1][0]
    assert not processes_naming(tmp_path / "out") and not processes_naming(folder.resolve())

    sweep = start_and_hold(1, "killed", "--ray-address", cluster.address)
    sweep.kill()  # Ray then ends its worker, and the run must still get to save.
    (folder,) = Path("killed").glob("Hopper*")
    log, deadline = Path("killed/logs", folder.name, "output.log"), time.monotonic() + 60
    while "Saved at step" not in log.read_text() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert "Saved at step" in log.read_text() and "WANDB_PROBE=from the sweep" in log.read_text()


def test_an_address_with_no_cluster_is_refused():
    with socket.socket() as reserved:  # Bound by us, and not listening.
        reserved.bind(("127.0.0.1", 0))
        sweep = start("out", "--ray-address", f"127.0.0.1:{reserved.getsockname()[1]}")
        assert "no Ray cluster" in sweep.communicate()[0] and sweep.returncode == 1


def test_commas_within_lists_make_layers():
    jobs = plan([Path(ppo.__file__)], Path("out"), ["A-v0"], ["1"], [["hidden-sizes", "64,64", "256,256"]], [])
    assert [job.flags[4:] for job in jobs] == [["--hidden-sizes", "64", "64"], ["--hidden-sizes", "256", "256"]]


def test_runs_of_other_code_are_never_taken_for_each_other():
    def sweep(source, *seeds):
        Path("fork.py").write_text(source)
        flags = ["--script", "fork.py", "--out", "out", "--env-ids", "Pendulum-v1", "--seeds", *seeds]
        return python("-m", "onefile_rl", "sweep", *flags, "--", *words(RUN | {"total_timesteps": 64})).stdout

    source = Path(ppo.__file__).read_text()
    assert "1 of 1 runs finished" in sweep(source, 1)
    assert "1 finished, 0 to run" in sweep(source.replace("\nALGORITHM", "\n# A remark.\n\nALGORITHM"), 1)
    assert "0 finished, 2 to run" in sweep(source.replace("gain=0.01", "gain=0.02"), 1, 2)
    groups, notes = group_runs(find_runs([Path("out")])[0])
    assert sorted(len(group.finished) for group in groups) == [1, 2] and not notes


def test_the_sweep_brings_the_package_and_keeps_standard_input_free():
    probe = "import onefile_rl, os; print(onefile_rl.__file__, os.read(0, 1), os.environ['CUDA_VISIBLE_DEVICES'])"
    Path("fork.py").write_text(f"{probe}\n{STUB}\nimport time; time.sleep(1)")
    launch = f"import sys; sys.path.append({str(ROOT)!r}); from onefile_rl.cli import main; main()"
    flags = ["--script", "fork.py", "--out", "out", "--seeds", 1, 3, "--jobs", 2, "--", "--cuda"]
    assert python("-c", launch, "sweep", *flags, PYTHONPATH="", CUDA_VISIBLE_DEVICES="4,7").returncode == 0
    logs = [path.read_text().split() for path in Path("out/logs").glob("*/output.log")]
    assert all(".zip" in log[0] and log[1] == "b''" for log in logs) and {log[2] for log in logs} == {"4", "7"}


def test_a_containers_cpu_quota_sets_the_number_of_runs(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda *_: 1)
    assert backends.Place().slots() == 1


def test_another_version_of_ray_gets_a_message(monkeypatch):
    monkeypatch.setattr("ray.init", mock.Mock(side_effect=RuntimeError("Version mismatch: 1.0")))
    with pytest.raises(UserError, match="same versions .* Version mismatch"):
        backends.connect_to_ray("auto")


def test_several_scripts_run_on_the_same_seeds(capsys):
    Path("fork.py").write_text(STUB)
    for scripts in ["--script", ppo.__file__, "fork.py"], ["--script", ppo.__file__, "--script", "fork.py"]:
        assert cli.run(["sweep", *scripts, "--seeds", "1", "2", "--out", "out", "--dry-run"]) == 0
        folders = [line.rsplit("v5__")[-1] for line in capsys.readouterr().out.splitlines()[1:]]
        assert folders == [f"script={name}__seed={seed}" for seed in "12" for name in (ppo.__name__, "fork")]


def test_a_run_with_a_flag_is_not_taken_for_one_without():
    train(ppo, env_id="Pendulum-v1", gamma=0.5, threads=1, run_dir="out/Pendulum-v1__seed=1")
    shared = words({name: value for name, value in small(ppo).items() if name != "env_id"})
    assert plan([Path(ppo.__file__)], Path("out"), ["Pendulum-v1"], ["1"], [], [*shared, "--gamma", "0.5"])
    with pytest.raises(UserError, match="was run with --gamma"):
        plan([Path(ppo.__file__)], Path("out"), ["Pendulum-v1"], ["1"], [], shared)


def test_only_as_many_runs_start_as_fit_in_memory(monkeypatch):
    monkeypatch.setenv("ONEFILE_RL_MEMORY_SHARES", "shares")
    monkeypatch.setattr(memory, "memory_limit", lambda: 8e9)
    first, _second = memory.wait_for_room(3e9), memory.wait_for_room(3e9)
    monkeypatch.setattr(time, "sleep", pause := mock.Mock(side_effect=lambda _: first.close()))
    assert memory.wait_for_room(3e9) and pause.call_count == 1

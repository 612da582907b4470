import json
import math
import os
import shutil
from pathlib import Path

import gymnasium as gym
import onnx
import pytest
import torch
from helpers import ENVIRON, ROOT, python, small, summary, train, words

import ppo_continuous_action as ppo
from onefile_rl import cli
from onefile_rl.commands import export
from onefile_rl.commands.describe import control_period
from onefile_rl.errors import UserError


def test_onnx_scores_as_evaluation_does_without_torch(script):
    folder = train(script, env_id="Hopper-v5", obs_history=2, total_timesteps=512, eval_episodes=10)
    (folder / Path(script.__file__).name).write_text("raise SystemExit('the copy was run')")
    assert cli.run(["export", str(folder)]) == 0
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    result = python("-c", code, ROOT / "examples/run_onnx.py", folder)
    assert float(result.stdout.split()[1]) == pytest.approx(summary(folder)["eval_return"], abs=0.02), result.stderr


def test_a_torch_program_takes_any_batch_and_keeps_the_tasks_units(script):
    folder = train(script, env_kwargs={"shape": [2, 3], "low": 5, "high": 9, "offset": 1000})
    cli.run(["export", str(folder), "--best", "--out", "deploy/policy.pt2"])
    program = torch.export.load("deploy/policy.pt2").module()
    for obs in 1000 + torch.randn(1, 1), 1000 + torch.randn(77, 1):
        assert torch.equal(program(obs), script.load_policy(folder, best=True)(obs)) and program(obs).min() >= 5


def test_a_fork_with_another_network_is_exported_by_that_fork():
    Path("fork.py").write_text(Path(ppo.__file__).read_text().replace("nn.LeakyReLU(", "nn.ELU("))
    assert python("fork.py", *words(small(ppo, env_id="Pendulum-v1", run_dir="run"))).returncode == 0
    assert cli.run(["export", "run", "--format", "torch"]) == 0
    os.remove("fork.py")
    with pytest.raises(UserError, match="--script"):
        cli.run(["export", "run", "--out", "again.pt2"])
    cli.run(["export", "run", "--out", "again.pt2", "--script", "run/fork.py"])
    assert Path("again.pt2").exists()


def test_an_export_that_differs_is_not_written(monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/format-1/ppo", "run")
    monkeypatch.setattr(export, "as_torch_file", lambda *_: (b"", lambda obs: [obs[:, :1]]))
    with pytest.raises(UserError, match="differs from load_policy"):
        cli.run(["export", "run", "--format", "torch"])
    with pytest.raises(UserError, match="must end in .onnx"):
        cli.run(["export", "run", "--out", "run/policy.pt"])
    assert not Path("run/policy.pt2").exists()


def test_an_export_describes_itself_and_holds_no_path(capsys):
    folder = train(ppo, env_id="toy_envs:Nested-v0", env_kwargs={"low": -2}, wrappers=("toy_envs:pay_double",))
    cli.run(["export", str(folder)])
    cli.run(["export", str(folder), "--format", "torch"])
    printed = capsys.readouterr().out
    assert "0:1 obs['t'], 1:3 obs['a'] (one-hot), 3:7 obs['m']" in printed and "from [-2] to [1]" in printed
    assert "must first pass through TransformReward" in printed and ", raw" not in printed
    model, stored = onnx.load(folder / "policy.onnx"), {"onefile_rl": ""}
    torch.export.load(folder / "policy.pt2", extra_files=stored)
    description = json.loads(model.metadata_props[0].value)
    assert description == json.loads(stored["onefile_rl"]) and description["observation"][2]["start"] == 3
    assert model.ir_version == 8 and description["obs_dtype"] == "float32"
    for name in "policy.onnx", "policy.pt2":
        assert str(ROOT).encode() not in (folder / name).read_bytes()


def test_large_readings_are_exported_in_float64(capsys):
    folder = train(ppo, env_id="hard_envs:Echo-v0", env_kwargs={"offset": 1e9})
    cli.run(["export", str(folder)])
    assert "obs: float64" in capsys.readouterr().out
    result = python(ROOT / "examples/run_onnx.py", folder)
    assert float(result.stdout.split()[1]) == pytest.approx(summary(folder)["eval_return"], abs=0.02), result.stderr


def test_the_example_plays_the_drone_from_a_clone(capsys, monkeypatch):
    folder = train(ppo, env_id="examples.drone:Drone-v0").resolve()
    cli.run(["export", str(folder)])
    assert "control period: 0.04 s" in capsys.readouterr().out
    monkeypatch.chdir(ROOT)
    result = python("examples/run_onnx.py", folder, PYTHONPATH="")
    assert float(result.stdout.split()[1]) == pytest.approx(summary(folder)["eval_return"], abs=0.02), result.stderr


def test_onnxruntime_stores_nothing_and_the_description_is_strict_json(monkeypatch):
    task = {"low": -math.inf, "high": math.inf}
    folder, home = train(ppo, env_kwargs=task), Path("home").resolve()
    home.mkdir()
    for name in "ORT_DISABLE_TELEMETRY", "CI":
        monkeypatch.delitem(ENVIRON, name, raising=False)
    # The import is stopped if it would come too early, so that even a failure of this test sends nothing.
    guard = """import os, runpy, sys
def check(event, details):
    if event == "import" and details[0] == "onnxruntime" and os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
        os._exit(3)
sys.addaudithook(check)
"""
    for launch, arguments in [
        ("runpy.run_module('onefile_rl', run_name='__main__')", ["export", folder]),
        (f"runpy.run_path({str(ROOT / 'examples/run_onnx.py')!r}, run_name='__main__')", [folder]),
    ]:
        assert python("-c", guard + launch, *arguments, HOME=str(home)).returncode == 0
    assert not [path for path in home.rglob("*") if path.is_file()]
    text = onnx.load(folder / "policy.onnx").metadata_props[0].value
    assert json.loads(text, parse_constant=pytest.fail)["action_high"] == [None]


def test_the_control_period_counts_repeated_actions():
    swimmer = gym.make("Swimmer-v5")
    assert (control_period(swimmer), control_period(gym.wrappers.RepeatAction(swimmer, 4))) == (0.04, 0.16)

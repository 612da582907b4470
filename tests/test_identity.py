"""A run is known by all that made it, and a stranger's folder chooses no function to call."""

import ast
import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT, contents, python, small, train, words

import ppo_continuous_action as ppo
from onefile_rl import cli
from onefile_rl.errors import UserError
from onefile_rl.reports.groups import find_runs, group_runs
from onefile_rl.runs.identity import fingerprint, outline
from onefile_rl.studies.grid import plan

ROBOT = """
import gymnasium as gym
from examples.drone import Drone
from robot_settings import GAIN

make = lambda: gym.wrappers.TransformReward(Drone("./robot.xml"), lambda r: GAIN * r)
gym.register("Robot-v0", make, max_episode_steps=9)
"""
FLAGS = small(ppo, env_id="robot:Robot-v0")


def edit(name, old, new):
    """As a new process would see it."""
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new, 1))
    forget_the_robot()


def forget_the_robot():
    for module in "robot", "robot_settings":
        sys.modules.pop(module, None)
    gym.registry.pop("Robot-v0", None)


@pytest.fixture
def robot(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    Path("robot.py").write_text(ROBOT)
    Path("robot_settings.py").write_text("GAIN = 1\n")
    Path("robot.xml").write_text('<mujoco><include file="body.xml"/></mujoco>')
    shutil.copy(ROOT / "examples/drone.xml", "body.xml")
    yield
    forget_the_robot()


def swept(seed):
    shared = words({name: value for name, value in FLAGS.items() if name != "env_id"})
    (job,) = plan([Path(ppo.__file__)], Path("out"), [FLAGS["env_id"]], [str(seed)], [], shared)
    return ppo.train(ppo.parse_args(job.arguments()))


@pytest.mark.parametrize(
    "change",
    [("robot_settings.py", "1", "100"), ("robot.py", "GAIN * r", "GAIN + r"), ("body.xml", 'size="', 'size="0')],
)
def test_an_edited_task_is_never_taken_for_its_old_self(robot, change):
    before = contents(first := swept(1))
    edit(*change)
    with pytest.raises(ppo.UserError, match=f"the task has changed .*{change[0]}.*--allow-other-code"):
        ppo.train(ppo.Args(resume=first, total_timesteps=256))
    assert swept(1) == swept(1) != first and swept(2) and contents(first) == before
    assert sorted(len(group.finished) for group in group_runs(find_runs([Path("out")])[0])[0]) == [1, 2]
    ppo.train(ppo.Args(resume=first, total_timesteps=256, allow_other_code=True))
    assert len(json.loads((first / "config.json").read_text())["task_codes"]) == 2


def test_comments_change_nothing(robot):
    first = swept(1)
    edit("robot.py", "\nimport gymnasium", '"""A robot."""\n# Mine.\nimport gymnasium')
    edit("robot.xml", "<include", "\n<!-- Mine. -->\n<include")
    assert swept(1) == first == ppo.train(ppo.Args(resume=first, total_timesteps=256))


def test_a_fingerprint_does_not_depend_on_pythons_version():
    source = b"class A:\n    def f(self, x=0):\n        return f'{x:>{x}} {x!r}'\n"
    assert fingerprint(source) == "5627cc97" != fingerprint(source.replace(b"0", b"1"))
    tree = ast.parse(source)
    expected = outline(tree)
    tree.body[0].novelties, tree.body[0]._fields = [], (*tree.body[0]._fields, "novelties")  # As a later one may add.
    assert outline(tree) == expected


@pytest.mark.parametrize("flags", [
    {"wrappers": ["builtins:print"]}, {"wrappers": ["victim:erase"]}, {"wrappers": ["pip.__main__:main"]},
    {"wrappers": ["run.helper:wrap"]}, {"env_id": "this:Pendulum-v1"},
], ids=str)  # fmt: skip
def test_a_strangers_folder_cannot_choose_what_is_called(flags, monkeypatch, capsys):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    config = train(ppo, env_id="Pendulum-v1", run_dir="run") / "config.json"
    content = json.loads(config.read_text())
    config.write_text(json.dumps(content | {"args": content["args"] | flags}))
    Path("victim.py").write_text("def erase(path):\n    open('sprung', 'w')")
    Path("run/helper.py").write_text("open('sprung', 'w')\ndef wrap(env): return env")
    for attempt in (
        lambda: ppo.evaluate_saved(Path("run"), ppo.Args(evaluate="run")),
        lambda: ppo.train(ppo.Args(resume="run", total_timesteps=256)),
        lambda: ppo.train(ppo.Args(init_from="run")),
        lambda: cli.run(["play", "run", "--video", "a.gif"]),
    ):
        with pytest.raises((ppo.UserError, UserError), match="if you trust it"):
            attempt()
    assert cli.run(["export", "run", "--format", "torch"]) == 0 and "if you trust it" in capsys.readouterr().err
    assert not Path("sprung").exists()


def test_editing_the_program_that_calls_train_is_no_change_of_its_task():
    program = f"""
import gymnasium as gym, toy_envs, ppo_continuous_action as ppo
class Mine(toy_envs.Counter): gain = 1
gym.register("Mine-v0", Mine, max_episode_steps=3)
flags = {small(ppo, env_id="Mine-v0", run_dir="run", resume="run")}
ppo.train(ppo.Args(**flags))
"""
    Path("program.py").write_text(program)
    assert python("program.py").returncode == 0
    Path("program.py").write_text(program.replace("128", "256"))
    assert python("program.py").returncode == 0

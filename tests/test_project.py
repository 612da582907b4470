"""The lists of dependencies, and the docs' lists of flags, must agree with the code."""

import ast
import dataclasses
import pkgutil
import re
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, curves, python
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(name):
    lines = [line for line in (ROOT / name).read_text().splitlines() if line[:1].isalpha()]
    return {Requirement(line).name: line.split("==")[1] for line in lines}


@pytest.mark.parametrize("path", sorted(ROOT.glob("*.py")), ids=lambda path: path.name)
def test_inline_metadata_lists_what_a_script_imports_as_pyproject_does(path):
    text = path.read_text()
    block = tomllib.loads(re.sub(r"(?m)^# ?", "", text.split("# /// script\n")[1].split("# ///")[0]))
    assert block["requires-python"] == PROJECT["requires-python"]
    assert set(block["dependencies"]) <= set(PROJECT["dependencies"])
    statements = [node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in statements}
    needed = {{"PIL": "pillow"}.get(name, name) for name in modules - sys.stdlib_module_names}
    assert needed <= {Requirement(line).name for line in block["dependencies"]}


@pytest.mark.parametrize(("file", "lines"), [
    ("requirements.txt", PROJECT["dependencies"]),
    ("requirements-dev.txt", [line for extra, lines in PROJECT["optional-dependencies"].items() if extra != "benchmark"
                              for line in lines if not line.startswith("onefile-rl")]),
])  # fmt: skip
def test_the_pins_satisfy_pyproject(file, lines):
    wanted = {requirement.name: requirement.specifier for requirement in map(Requirement, lines)}
    assert pins(file).keys() == wanted.keys() and all(pin in wanted[name] for name, pin in pins(file).items())


def test_the_commands_exist():
    assert PROJECT["scripts"].keys() == {
        "ppo-continuous-action",
        "sac-continuous-action",
        "gae-gridworld",
        "onefile-rl",
    }
    assert all(callable(pkgutil.resolve_name(target)) for target in PROJECT["scripts"].values())


def test_every_flag_is_in_the_docs(script):
    docs = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in (script.ALGORITHM, "runs"))
    flags = {script.flag(field.name) for field in dataclasses.fields(script.Args)}
    assert flags - set(re.findall(r"--[a-z-]+", docs)) == set()


def test_the_fork_in_the_docs_applies_and_trains():
    source = (ROOT / "ppo_continuous_action.py").read_text()
    for hunk in re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs/fork-a-script.md").read_text()):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("fork.py").write_text(source)
    flags = "--env-id Pendulum-v1 --total-timesteps 4096 --eval-episodes 1 --learning-rate 0.1 --bound-coef 1e-6"
    flags += " --objective none"  # Nothing holds the means back, so some leave the bounds.
    assert python("fork.py", *flags.split(), "--run-dir", "run").returncode == 0
    assert max(value for _, value in curves(Path("run"))["losses/bound_loss"]) > 0


def test_links_in_the_docs_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)

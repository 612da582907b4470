"""The scripts' lists of dependencies, the docs and the Makefile must agree with the code."""

import ast
import dataclasses
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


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


def test_every_flag_is_in_the_docs(script):
    docs = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in (script.ALGORITHM, "runs"))
    flags = {"--" + field.name.replace("_", "-") for field in dataclasses.fields(script.Args)}
    assert flags - set(re.findall(r"--[a-z\d-]+", docs)) == set()


def test_links_in_the_docs_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_make_names_an_old_python_and_then_replaces_its_venv():
    def fake_python(path, version):  # It answers the version check, makes a venv of itself, and does nothing else.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"""#!/bin/sh
        [ "$1" = -c ] && exec {sys.executable} -c "import sys; sys.version_info = {version}; $2"
        [ "$2" = venv ] && rm -rf .venv && mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip
        exit 0""")
        path.chmod(0o755)

    def make(python):
        return subprocess.run(["make", "-f", ROOT / "Makefile", "train", f"PYTHON=./{python}"], capture_output=True)

    Path("requirements.txt").touch()
    for name in "old", ".venv/bin/python", ".venv/bin/pip":
        fake_python(Path(name), (3, 13))
    fake_python(Path("new"), (3, 15))
    assert b"Python 3.14 or newer" in make("old").stderr
    assert make("new").returncode == 0 and "(3, 15)" in Path(".venv/bin/python").read_text()


MAY_IMPORT = {
    "runs": set(),
    "extras": {"runs"},
    "studies": {"runs"},
    "reports": {"runs"},
    "commands": {"runs", "extras"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    texts = "".join(path.read_text() for path in (ROOT / "onefile_rl" / folder).glob("*.py"))
    imported = set(re.findall(r"(?m)^ *(?:from|import) onefile_rl\.(\w+)", texts))
    assert imported and imported <= MAY_IMPORT[folder] | {folder, "errors"}

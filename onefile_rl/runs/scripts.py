"""Finding and importing a training script."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from onefile_rl.errors import UserError
from onefile_rl.runs.folders import read_config
from onefile_rl.runs.identity import made_by_other_code
from onefile_rl.runs.protocol import Script


def installed_script(name: str) -> Path | None:
    stem = name.removesuffix(".py").replace("-", "_")
    spec = importlib.util.find_spec(stem) if stem in ("ppo_continuous_action", "sac_continuous_action") else None
    return Path(spec.origin) if spec and spec.origin else None


def find_script(script: Path) -> Path:
    found = script if script.is_file() else installed_script(str(script))
    if found is None:
        raise UserError(f"--script {script} is not a file: give the path of a training script")
    return found


def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("training_script", path)
    if spec is None or spec.loader is None:
        raise UserError(f"--script {path} is not a Python file: give the path of a training script")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode = True
    sys.path.append(str(path.resolve().parent))  # For modules that a fork keeps beside it.
    spec.loader.exec_module(module)
    return module


def import_script(path: Path) -> Script:
    extras = getattr(import_file(path), "extras", None)
    script = getattr(extras, "script", None)
    if not isinstance(script, Script):
        advice = "give --script the path of one, or port a fork of an earlier release as CHANGELOG.md says"
        raise UserError(f"{path} is no training script of this release: {advice}")
    return script


@contextlib.contextmanager
def script_of_run(folder: Path, named: Path | None) -> Iterator[Script]:
    """The script that made a run. The folder's own copy runs only if it is named, as a folder may come from anyone."""
    config = read_config(folder)
    name = Path(config["script"]).name
    way_out = f"name the fork with --script; if you trust the folder, its copy is {folder / name}"
    if named:
        path = find_script(named)
    elif Path(name).is_file() and not Path.cwd().is_relative_to(folder.resolve()):
        path = Path(name)
    else:
        path = find_script(Path(f"{config['algorithm']}_continuous_action"))
    if made_by_other_code(folder, path.name, path.read_bytes()):
        print(f"warning: other code than {path} made this run, so its wrappers may differ: {way_out}", file=sys.stderr)
    script = import_script(path)
    try:
        yield script
    except script.error as error:
        raise UserError(f"{error}. To do so, {way_out}" if "use the fork" in str(error) else str(error)) from error

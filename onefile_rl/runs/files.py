"""Reading a run's file for a script: with its checksum, its migration, and a message for whatever is wrong."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path

from onefile_rl.errors import UserError
from onefile_rl.runs.folders import FORMAT_VERSION
from onefile_rl.runs.protocol import JsonObject


@functools.cache
def verify(path: Path, _version: tuple[int, int]) -> None:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load would not notice.
            raise ValueError("wrong checksum")


def read_file(path: Path, load: Callable[[], JsonObject], algorithm: str) -> JsonObject:
    if not path.is_file():
        too_early = path.name == "best_policy.pt" and path.with_name("config.json").exists()
        advice = (
            "the run has had no sound evaluation" if too_early else "give the folder of one run, such as runs/<name>"
        )
        raise UserError(f"{path} does not exist: {advice}")
    try:
        if path.suffix == ".pt":
            verify(path.resolve(), (path.stat().st_size, path.stat().st_ctime_ns))
        content = load()
        version = int(content["format_version"])
        if path.name == "config.json" and version <= FORMAT_VERSION:
            content["args"] = dict(content["args"])
    except Exception as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}): restore it from a copy, or start anew") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format {version}: upgrade onefile-rl to open it")
    if (theirs := str(content.get("algorithm"))) != algorithm:
        raise UserError(f"{path.parent} is a {theirs.upper()} run: use {theirs}_continuous_action.py")
    if version < FORMAT_VERSION:
        from onefile_rl.runs.migrations import upgrade

        return upgrade(path, content)
    return content

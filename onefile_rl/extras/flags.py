"""Flags that cannot go together, and those that a saved run hands on."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from onefile_rl.errors import UserError
from onefile_rl.runs.protocol import Flags, JsonObject, Script
from onefile_rl.runs.trust import require_trusted

KWARGS = ("env_kwargs", "eval_env_kwargs")


def depth(value: Any) -> int:
    level, count = [value], 0
    while level := [item for each in level if isinstance(each, dict | list) for item in items_of(each)]:
        count += 1
    return count


def items_of(value: dict[str, Any] | list[Any]) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value


def refuse_conflicts(args: Flags) -> None:
    if args.resume and args.evaluate:
        raise UserError("give --resume or --evaluate, not both")
    if args.resume and args.run_dir and args.run_dir.resolve() != args.resume.resolve():
        raise UserError("--run-dir contradicts --resume, which continues in its own folder: leave it out")
    if (args.best or args.sampled) and not args.evaluate:
        raise UserError("--best and --sampled go with --evaluate DIR")
    if args.vectorized and args.num_workers > 1:
        raise UserError("a --vectorized env steps its own copies, so leave out --num-workers")
    if max(depth(args.env_kwargs), depth(args.eval_env_kwargs)) > 32:
        raise UserError("--env-kwargs must be at most 32 levels deep: register a task for other objects")


def find_file(path: str, first_cwd: str) -> str | None:
    """A relative path means what it meant in the working folder where the run began, if that file is still there."""
    if first_cwd != os.getcwd() and os.path.isfile(os.path.join(first_cwd, path)):
        return os.path.join(first_cwd, path)
    return path if os.path.isfile(path) else None


def vet_saved_flags(script: Script, folder: Path, given: JsonObject) -> JsonObject:
    """A run's flags, safe to build its task from. Where a file has moved, they and `given` get its new path."""
    config = script.read_run_file(folder / "config.json")
    saved = config["args"]
    if (saved | given).get("capture_video"):  # Before a wrapper's module can import MuJoCo.
        from onefile_rl.extras.video import choose_renderer

        choose_renderer()
    hidden, is_same_task = set(given.get("critic_only", ())), (saved | given)["env_id"] == saved["env_id"]
    if hidden and is_same_task and hidden != set(saved["critic_only"]):
        raise UserError(f"this --critic-only would give the policy of {folder} other inputs: leave it out")
    untyped = {name: value for name, value in saved.items() if name not in given}
    require_trusted(folder, untyped, (saved | given).get("vectorized", False))
    for name in KWARGS:
        for key, value in (saved[name] | given.get(name, {})).items():
            path = find_file(str(value), config["cwd"])
            if path and Path(path).name == Path(str(saved[name].get(key))).name:
                saved[name][key] = path
                given.get(name, {})[key] = path
    return saved


def command_line(script: Script, args: Flags) -> str:
    """The command that repeats a new run."""
    words = ["python", script.path.name]
    for name, value in args.given.items():
        if name in ("run_dir", "resume"):
            continue
        words.append(f"--{'no-' * (value is False)}{name.replace('_', '-')}")
        if isinstance(value, tuple):
            words += map(str, value)
        elif not isinstance(value, bool):
            words.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return shlex.join(words)

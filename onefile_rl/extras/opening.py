"""A run's folder is locked, and still unchanged: check that the run goes on as itself, and record what makes it."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np

from onefile_rl.errors import UserError
from onefile_rl.extras.console import say
from onefile_rl.extras.flags import command_line
from onefile_rl.extras.task_files import task_files, wrapper_names
from onefile_rl.runs.folders import read_config, script_copies
from onefile_rl.runs.identity import fingerprint, made_by_other_code, task_code
from onefile_rl.runs.protocol import Flags, JsonObject, Run, Script


def is_finished(script: Script, folder: Path, args: Flags) -> bool:
    if not (folder / "summary.json").exists():
        return False
    if script.args(**script.read_run_file(folder / "config.json")["args"]).budget != args.budget:
        return False
    say(f"{folder} is already finished, at {args.budget} steps. A larger --total-timesteps extends it.")
    return True


def same_spaces(ours: tuple[object, ...], theirs: tuple[object, ...]) -> bool:
    """Older formats rounded the bounds to float32, and stored huge ones as infinite."""
    pairs = [
        (np.clip(np.array(a), -1e30, 1e30), np.clip(np.array(b), -1e30, 1e30))
        for a, b in zip(ours, theirs, strict=True)
    ]
    return all(a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0) for a, b in pairs)


def require_the_same_run(script: Script, run: Run, policy: JsonObject, task: JsonObject) -> None:
    args, config, folder, step = run.args, run.config, run.folder, policy["global_step"]
    if args.budget < step and args.total_timesteps < config["args"]["total_timesteps"]:
        kept = "".join(f"; an earlier result is kept in {path}" for path in sorted(folder.glob("finished-at-*")))
        raise UserError(f"--total-timesteps {args.total_timesteps} contradicts the run, which is at step {step}{kept}")
    script.rebuild_policy(policy, args)  # Refuses a script with another network than the run's.
    if not same_spaces(run.envs.source.sample.spaces, policy["spaces"]):
        raise UserError(f"the spaces of {args.env_id} have changed since this run: put them back to resume")
    if args.allow_other_code:
        return
    same_file = config.get("script_path") == str(script.path) and config.get("wrappers") == task["wrappers"]
    if made_by_other_code(folder, script.path.name, script.source) and not same_file:
        raise UserError(f"other code made {folder}: resume it with its own {config['script']}, or --allow-other-code")
    now: dict[str, str] = task["task_files"]
    before: dict[str, str] = config.get("task_files", now)
    if task_code(before.values()) != task_code(now.values()):
        edited = [name for name in now if now[name] not in before.values()] or list(before.keys() - now.keys())
        advice = "start a new run, as with --init-from, or go on with --allow-other-code"
        raise UserError(f"the task has changed since {folder} was trained ({', '.join(edited)}): {advice}")


def keep_the_finished_run(folder: Path, step: int) -> None:
    """The extension may be a mistake. The copy gets its name only once it is whole."""
    kept, partial = folder / f"finished-at-{step}", folder / ".finished.partial"
    others = shutil.ignore_patterns("finished-at-*", "events.*", "videos", "wandb", "report", ".*")
    try:
        shutil.copytree(folder, partial, ignore=others, dirs_exist_ok=True)
        shutil.rmtree(kept, ignore_errors=True)
        partial.rename(kept)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"cannot keep a copy of the finished run in {kept}: free some space, then --resume") from error
    say(f"the result so far is kept in {kept}")


def store_in_the_present_format(script: Script, run: Run) -> None:
    """Each file's migration reads the next one's old form, so they are rewritten in this order."""
    folder = run.folder
    script.write_run_file(folder / "config.json", script.read_run_file(folder / "config.json"))
    checkpoint = script.read_run_file(folder / "checkpoint.pt")
    if "best_return" in checkpoint and not (folder / "evaluation.json").exists():
        run.evaluation["best_return"] = checkpoint.pop("best_return")
        script.write_run_file(folder / "evaluation.json", run.evaluation)
    del checkpoint["migrated_from"]
    script.write_run_file(folder / "checkpoint.pt", checkpoint)


def record_the_script(script: Script, run: Run, step: int) -> None:
    copies = script_copies(run.folder, run.config)
    if not copies or fingerprint(copies[-1].read_bytes()) != fingerprint(script.source):
        copy = run.folder / f"{script.path.stem}.from-step-{step}.py"
        copy.write_bytes(script.source)
        run.config["copies"] = [*(path.name for path in copies), copy.name]
        say(f"the script has changed, and its new copy is {copy}")


@contextlib.contextmanager
def opening(script: Script, run: Run, has_begun: bool) -> Iterator[None]:
    """Around the restoring of a run's state."""
    args, config, folder = run.args, run.config, run.folder
    task = run.envs.source.sample.task.env
    facts: JsonObject = {"wrappers": wrapper_names(task), "task_files": task_files(task, args, script)}
    if has_begun:
        checkpoint = script.read_run_file(folder / "checkpoint.pt")
        require_the_same_run(script, run, checkpoint["policy"], facts)
        was_migrated = "migrated_from" in checkpoint
        del checkpoint
    try:
        yield
    except RuntimeError as error:
        if "loading state_dict" not in str(error):
            raise
        raise UserError(f"the networks in {folder} do not fit this script: use the fork that made it") from error

    if has_begun:
        if (folder / "summary.json").exists():
            keep_the_finished_run(folder, run.envs.global_step)
        if was_migrated:
            store_in_the_present_format(script, run)
        record_the_script(script, run, run.envs.global_step)
        if config.get("command") and args.total_timesteps != read_config(folder)["args"]["total_timesteps"]:
            config["command"] += f" --total-timesteps {args.total_timesteps}"
    else:
        config |= {"command": config.get("command") or command_line(script, args), "copies": [script.path.name]}
    codes = config.get("task_codes", []) + ([task_code(facts["task_files"].values())] if facts["task_files"] else [])
    if args.track:
        config.setdefault("wandb_id", os.urandom(8).hex())
    versions = {name: version(name) for name in ("torch", "gymnasium", "mujoco", "numpy")}
    config |= facts | {"task_codes": list(dict.fromkeys(codes)), "script_path": script.path, "versions": versions}
    while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
        time.sleep(0.1)  # TensorBoard reads its files in the order of their names, which count whole seconds.

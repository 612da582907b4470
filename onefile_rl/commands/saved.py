"""A saved run's flags and policy, through the script that is to open it."""

import inspect
from pathlib import Path

from onefile_rl.extras.flags import vet_saved_flags
from onefile_rl.runs.protocol import Flags, JsonObject, Policy, Script


def known_args(script: Script, flags: JsonObject) -> Flags:
    """A fork's own flags are left out. If its network differs too, the policy is refused."""
    known = inspect.get_annotations(script.args)
    return script.args(**{name: value for name, value in flags.items() if name in known})


def saved_args(script: Script, folder: Path) -> Flags:
    """Safe to build the task from."""
    return known_args(script, vet_saved_flags(script, folder, given={}))


def saved_policy(script: Script, folder: Path, best: bool) -> tuple[Policy, JsonObject]:
    """-> the policy, and its record"""
    args = known_args(script, script.read_run_file(folder / "config.json")["args"])
    record = script.read_run_file(folder / ("best_policy.pt" if best else "policy.pt"))
    return script.rebuild_policy(record, args), record

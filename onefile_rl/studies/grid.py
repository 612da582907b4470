"""From a sweep's flags to its list of jobs."""

import contextlib
import itertools
import math
import os
import re
import shlex
from pathlib import Path

from onefile_rl.errors import UserError
from onefile_rl.runs.folders import NOT_SETTINGS, read_config
from onefile_rl.runs.identity import changed_task_code, fingerprint, made_by_other_code, short_hash
from onefile_rl.runs.scripts import find_script
from onefile_rl.studies.job import Job

MAX_RUNS = 10_000
LISTS = {"hidden-sizes", "wrappers", "log-info", "critic-only"}  # Flags that take several words.
SET_BY_THE_SWEEP = {"env-id": "--env-ids", "seed": "--seeds", "run-dir": "--out", "resume": "--out"}


def flag_name(word: str) -> str:
    return word.lstrip("-").split("=")[0].replace("_", "-")


def as_words(name: str, value: str) -> list[str]:
    if value.lower() in ("true", "false"):
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    if name in LISTS or re.fullmatch(r"\d+( +\d+)+", value):  # As in --hidden-sizes "64 64".
        return [f"--{name}", *value.split()]
    return [f"--{name}", value]


def folder_name(parts: list[str]) -> str:
    name = "__".join(parts)
    safe = re.sub(r"[^\w.=-]", "-", name, flags=re.ASCII)[:150]
    return name if safe == name else f"{safe}__{short_hash(name.encode())}"


def split_commas(words: list[str]) -> list[str]:
    """So that `1,2,3` and `1, 2, 3` mean `1 2 3`. JSON stays whole, and repeats go."""
    parts = (part for word in words for part in ([word] if word.startswith("{") else word.split(",")))
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def split_values(name: str, words: list[str]) -> list[str]:
    """A flag's values. A comma could part two values, or the items of one list, so an unclear one is refused."""
    words = [word.strip(" ,") for word in words if word.strip(" ,")]
    lists = [word for word in words if "," in word and not word.startswith("{")]
    if name in LISTS and lists and len(words) > 1:
        return list(dict.fromkeys(" ".join(word.replace(",", " ").split()) for word in words))
    if lists and (name in LISTS or len(words) > 1):
        advice = f'put spaces between values, and quote each list, as in {name} "64 64" "256 256"'
        raise UserError(f"the comma in {name} {' '.join(words)} is ambiguous: {advice}")
    return split_commas(words)


def folder_for(script: Path, source: bytes, folder: Path, shared: list[str]) -> Path:
    """A run that another script or another env made is left as it is, and this code gets a folder beside it."""
    if "allow-other-code" in map(flag_name, shared):
        return folder
    last_used = folder.parent / "logs" / folder.name / script.name  # It may only launch the script that the run keeps.
    was_used = last_used.is_file() and fingerprint(last_used.read_bytes()) == fingerprint(source)
    with contextlib.suppress(UserError):  # There is no run there yet.
        if not was_used and made_by_other_code(folder, script.name, source):
            folder = folder.with_name(f"{folder.name}__code={fingerprint(source)}")
        first = folder
        while code := changed_task_code(folder):  # That run may have recorded further files, so it is asked in turn.
            folder = first.with_name(f"{first.name}__code={short_hash(f'{folder.name} {code}'.encode())}")
    return folder


def require_no_flag_dropped(job: Job) -> None:
    """A resumed run takes what it is not given from its own flags, so it would pass for one with the defaults."""
    try:
        command = shlex.split(str(read_config(job.folder).get("command") or ""))
    except UserError, ValueError:  # There is no run there yet.
        return
    before, now = (
        {flag_name(word).removeprefix("no-") for word in words if word[:2] == "--"} for words in (command, job.flags)
    )
    if "init-from" in now:  # Its command names all that it inherited.
        return
    for name in sorted(before - now - {name.replace("_", "-") for name in NOT_SETTINGS}):
        raise UserError(f"{job.folder} was run with --{name}: give that again, or choose another --out")


def script_labels(scripts: list[Path]) -> dict[Path, list[str]]:
    """What each script adds to the names of its folders: nothing, if it is the only one."""
    found = list(dict.fromkeys(find_script(script).resolve() for script in scripts))
    if not found:
        raise UserError("name a training script, as in --script ppo_continuous_action.py")
    if len(found) == 1:
        return {found[0]: []}
    stems_differ = len({path.stem for path in found}) == len(found)
    return {path: [f"script={path.stem if stems_differ else os.path.relpath(path)}"] for path in found}


def plan(
    scripts: list[Path],
    out: Path,
    env_ids: list[str],
    seeds: list[str],
    vary: list[list[str]],
    shared: list[str],
    prefix: str = "",
) -> list[Job]:
    """One job for each combination. Seeds change slowest, so that a part of a sweep already covers the grid."""
    labels = script_labels(scripts)
    env_ids, seeds = split_commas(env_ids), split_commas(seeds)
    if not (env_ids and seeds and all(seed.isdecimal() for seed in seeds)):
        raise UserError("--env-ids needs a task, and --seeds whole numbers, such as --seeds 1 2 3")

    given = [flag_name(word) for word in shared if word.startswith("--")]
    axes: dict[str, list[str]] = {}
    for first, *rest in (words or [""] for words in vary):
        name = flag_name(first)
        values = split_values(name, first.split("=", 1)[1:] + rest)
        if not values:
            raise UserError(f"--vary {first} needs values, as in --vary learning-rate 1e-4 3e-4")
        if name in axes or name in given or f"no-{name}" in given:
            raise UserError(f"--{name} is given twice: vary it once, and leave it out after --")
        axes[name] = values
    for name in SET_BY_THE_SWEEP.keys() & {*given, *axes}:
        raise UserError(f"the sweep sets --{name} for each run: use its {SET_BY_THE_SWEEP[name]}")
    if (total := math.prod(map(len, [labels, env_ids, seeds, *axes.values()]))) > MAX_RUNS:
        raise UserError(f"that is {total} runs, and the limit is {MAX_RUNS}: split the sweep")

    jobs, sources = [], {script: script.read_bytes() for script in labels}
    choices = itertools.product(*axes.values())
    for seed, env_id, choice, script in itertools.product(seeds, env_ids, choices, labels):
        setting = sorted(zip(axes, choice, strict=True))
        parts = [env_id, *labels[script], *(f"{flag}={value}" for flag, value in setting), f"seed={seed}"]
        folder = out.resolve() / folder_name([prefix, *parts] if prefix else parts)
        if not prefix:
            folder = folder_for(script, sources[script], folder, shared)
        flags = ["--env-id", env_id, "--seed", seed, *(word for pair in setting for word in as_words(*pair)), *shared]
        jobs.append(Job(script, sources[script], flags, folder, Path.cwd()))
        require_no_flag_dropped(jobs[-1])
    return jobs

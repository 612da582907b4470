"""From a sweep's flags to its list of jobs."""

import hashlib
import itertools
import math
import re
from importlib.util import find_spec
from pathlib import Path

from onefile_rl.errors import UserError
from onefile_rl.job import Job

MAX_RUNS = 10_000
SET_BY_THE_SWEEP = {"env-id": "--env-ids", "seed": "--seeds", "run-dir": "--out", "resume": "--out"}


def installed_script(name: str) -> Path | None:
    stem = name.removesuffix(".py").replace("-", "_")
    spec = find_spec(stem) if stem in ("ppo_continuous_action", "sac_continuous_action") else None
    return Path(spec.origin) if spec and spec.origin else None


def flag_name(word: str) -> str:
    return word.lstrip("-").split("=")[0].replace("_", "-")


def as_words(name: str, value: str) -> list[str]:
    if value.lower() in ("true", "false"):
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    if re.fullmatch(r"\d+( +\d+)+", value):  # As in --hidden-sizes "64 64".
        return [f"--{name}", *value.split()]
    return [f"--{name}", value]


def folder_name(parts: list[str]) -> str:
    name = "__".join(parts)
    safe = re.sub(r"[^\w.=-]", "-", name, flags=re.ASCII)[:150]
    return name if safe == name else f"{safe}__{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def split_commas(words: list[str]) -> list[str]:
    """So that `1,2,3` and `1, 2, 3` mean `1 2 3`. JSON stays whole, and repeats go."""
    parts = (part for word in words for part in ([word] if word.startswith("{") else word.split(",")))
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def plan(
    script: Path, out: Path, env_ids: list[str], seeds: list[str], vary: list[list[str]], shared: list[str]
) -> list[Job]:
    """One job for each combination. Seeds change slowest, so that a part of a sweep already covers the grid."""
    found = script if script.is_file() else installed_script(str(script))
    if found is None:
        raise UserError(f"--script {script} is not a file: give the path of a training script")
    env_ids, seeds = split_commas(env_ids), split_commas(seeds)
    if not (env_ids and seeds and all(seed.isdecimal() for seed in seeds)):
        raise UserError("--env-ids needs a task, and --seeds whole numbers, such as --seeds 1 2 3")

    given = [flag_name(word) for word in shared if word.startswith("--")]
    axes: dict[str, list[str]] = {}
    for first, *rest in vary:
        name, values = flag_name(first), split_commas(first.split("=", 1)[1:] + rest)
        if not values:
            raise UserError(f"--vary {first} needs values, as in --vary learning-rate 1e-4 3e-4")
        if name in axes or name in given or f"no-{name}" in given:
            raise UserError(f"--{name} is given twice: keep one --vary for it, and leave it out after --")
        axes[name] = values
    for name in SET_BY_THE_SWEEP.keys() & {*given, *axes}:
        raise UserError(f"the sweep sets --{name} for each run: use its {SET_BY_THE_SWEEP[name]}")
    if (total := math.prod(map(len, [env_ids, seeds, *axes.values()]))) > MAX_RUNS:
        raise UserError(f"that is {total} runs, and the limit is {MAX_RUNS}: split the sweep")

    jobs, source = [], found.read_bytes()
    for seed, env_id, *choice in itertools.product(seeds, env_ids, *axes.values()):
        setting = sorted(zip(axes, choice, strict=True))
        name = folder_name([env_id, *(f"{flag}={value}" for flag, value in setting), f"seed={seed}"])
        flags = ["--env-id", env_id, "--seed", seed, *(word for pair in setting for word in as_words(*pair)), *shared]
        jobs.append(Job(found.resolve(), source, flags, out.resolve() / name, Path.cwd()))
    return jobs

"""From a sweep's flags to its list of jobs."""

import contextlib
import hashlib
import itertools
import math
import re
from pathlib import Path

from onefile_rl.errors import UserError
from onefile_rl.folders import fingerprint, made_by_other_code
from onefile_rl.job import Job
from onefile_rl.scripts import find_script

MAX_RUNS = 10_000
LISTS = {"hidden-sizes", "wrappers", "log-info"}  # Flags that take several words.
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
    return name if safe == name else f"{safe}__{hashlib.sha256(name.encode()).hexdigest()[:8]}"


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
    """A run that other code made is left as it is, and this code gets a folder beside it."""
    allowed = "allow-other-code" in map(flag_name, shared)
    last_used = folder.parent / "logs" / folder.name / script.name  # It may only launch the script that the run keeps.
    if last_used.is_file() and fingerprint(last_used.read_bytes()) == fingerprint(source):
        return folder
    with contextlib.suppress(UserError):  # There is no run there yet.
        if not allowed and made_by_other_code(folder, script.name, source):
            return folder.with_name(f"{folder.name}__code={fingerprint(source)}")
    return folder


def plan(
    script: Path,
    out: Path,
    env_ids: list[str],
    seeds: list[str],
    vary: list[list[str]],
    shared: list[str],
    prefix: str = "",
) -> list[Job]:
    """One job for each combination. Seeds change slowest, so that a part of a sweep already covers the grid."""
    found = find_script(script)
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
    if (total := math.prod(map(len, [env_ids, seeds, *axes.values()]))) > MAX_RUNS:
        raise UserError(f"that is {total} runs, and the limit is {MAX_RUNS}: split the sweep")

    jobs, source = [], found.read_bytes()
    for seed, env_id, *choice in itertools.product(seeds, env_ids, *axes.values()):
        setting = sorted(zip(axes, choice, strict=True))
        parts = [env_id, *(f"{flag}={value}" for flag, value in setting), f"seed={seed}"]
        folder = out.resolve() / folder_name([prefix, *parts] if prefix else parts)
        flags = ["--env-id", env_id, "--seed", seed, *(word for pair in setting for word in as_words(*pair)), *shared]
        jobs.append(
            Job(
                found.resolve(),
                source,
                flags,
                folder if prefix else folder_for(found, source, folder, shared),
                Path.cwd(),
            )
        )
    return jobs

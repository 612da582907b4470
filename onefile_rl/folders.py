"""Reading a run's folder. docs/runs.md has the format."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.errors import UserError

FORMAT_VERSION = 1


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    """One of a run's JSON files, which must have these keys."""
    if not path.is_file():
        raise UserError(f"{path} does not exist: give the folder of one run, such as runs/<name>")
    try:
        content = json.loads(path.read_bytes())
        if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format {content['format_version']}: upgrade onefile-rl to open it")
        return content | {key: content[key] for key in keys}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}): restore it from a copy") from error


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json", "format_version", "algorithm", "script", "args")


def read_episodes(folder: Path) -> np.ndarray:
    """Rows of global_step, return, seconds. A live run's unfinished last line is left out."""
    path = folder / "episodes.csv"
    try:
        finished, lines = (folder / "summary.json").exists(), path.read_text(encoding="utf-8-sig").split("\n")
        header, *rows = lines if finished else lines[:-1]
        names = [name.strip().lower() for name in next(csv.reader([header]))]
        columns = [names.index(name) for name in ("global_step", "return", "seconds")]
        rows = [row for row in rows if row.strip(", ")]
        return np.loadtxt(rows, delimiter=",", quotechar='"', usecols=columns, ndmin=2) if rows else np.empty((0, 3))
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {path} as global_step,return,length,seconds: {error}") from error

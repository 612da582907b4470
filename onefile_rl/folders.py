"""Reading a run's folder, of any format so far. docs/runs.md describes it."""

import ast
import csv
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.errors import UserError

FORMAT_VERSION = 4
RELEASED_SCRIPTS = {  # SHA-256 of the training scripts of earlier releases.
    "a86a5774c9ac4604b9e4eaffd427067da67dcd33f83178bf7df1ed5d69c89d55",
    "2178c75a6dec15be0a76fe062bf4ad42c2384a5c501a8b52ee27f1441611b7eb",
}


def read_json(path: Path, **kinds: Any) -> dict[str, Any]:
    """One of a run's JSON files, which must have these keys with values of these types."""
    if not path.is_file():
        raise UserError(f"{path} does not exist: give the folder of one run, such as runs/<name>")
    try:
        content = json.loads(path.read_bytes())
        if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format {content['format_version']}: upgrade onefile-rl to open it")
        for key, kind in kinds.items():
            if not isinstance(content[key], kind):
                raise TypeError(f"{key} is {content[key]!r}")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OSError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}): restore it from a copy") from error
    return content


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json", format_version=int, algorithm=str, script=str, args=dict)


def read_episodes(folder: Path) -> np.ndarray:
    """Rows of global_step, return, seconds. A live run's unfinished last line is left out."""
    path = folder / "episodes.csv"
    try:
        finished, text = (folder / "summary.json").exists(), path.read_text(encoding="utf-8-sig")
        if ";" in text or "\t" in text:  # As a spreadsheet may save it, with a comma as the decimal mark.
            text = text.replace(",", ".").replace(";", ",").replace("\t", ",")
        lines = text.split("\n")
        header, *rows = lines if finished else lines[:-1]
        names = [name.strip().lower() for name in next(csv.reader([header]))]
        columns = [names.index(name) for name in ("global_step", "return", "seconds")]
        rows = [row for row in rows if row.strip(", ")]
        return np.loadtxt(rows, delimiter=",", quotechar='"', usecols=columns, ndmin=2) if rows else np.empty((0, 3))
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {path} as global_step,return,length,seconds: {error}") from error


@functools.cache
def fingerprint(source: bytes) -> str:
    """A short name for a script's code, which comments and layout do not change."""
    try:
        source = ast.dump(ast.parse(source)).encode()
    except (SyntaxError, ValueError):
        source = b"unparsed" + source
    return hashlib.sha256(source).hexdigest()[:8]


def script_copies(folder: Path, config: dict[str, Any]) -> list[Path]:
    """The folder's copies of the scripts that trained it, oldest first."""
    names = config.get("copies") or [config["script"]]
    paths = [folder / Path(str(name)).name for name in names]
    return [path for path in paths if path.is_file()]


def is_released_script(path: Path) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() in RELEASED_SCRIPTS


def made_by_other_code(folder: Path, script_name: str, source: bytes) -> bool:
    """A later release under the same name is an upgrade, and not other code."""
    config = read_config(folder)
    copies = script_copies(folder, config)
    if not copies or is_released_script(copies[-1]):
        return config["script"] != script_name
    return fingerprint(copies[-1].read_bytes()) != fingerprint(source)

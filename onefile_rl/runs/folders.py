"""Reading a run's folder, of any format so far. docs/runs.md describes it."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.errors import UserError

FORMAT_VERSION = 5
# These flags say where and how a run was carried out, and not what it learned.
NOT_SETTINGS = {
    "env_id", "seed", "run_dir", "resume", "evaluate", "checkpoint_every", "eval_every", "capture_video", "save_model",
    "track", "wandb_project_name", "wandb_entity", "torch_deterministic", "threads", "num_workers", "compile", "cuda",
    "log_info", "allow_other_code", "eval_max_steps",
}  # fmt: skip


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


def number(cell: str, has_decimal_commas: bool) -> float:
    if has_decimal_commas:
        return float(cell.replace(",", "."))
    return float(cell.replace(",", "") if "," in cell and re.fullmatch(r" *-?\d+(,\d{3})+(\.\d*)? *", cell) else cell)


def read_episodes(folder: Path, columns: tuple[str, ...] = ("global_step", "return", "seconds")) -> np.ndarray:
    """Rows of these columns, of which the first is the step. A live run's unfinished last line is left out."""
    path = folder / "episodes.csv"
    try:
        finished, text = (folder / "summary.json").exists(), path.read_text(encoding="utf-8-sig")
        has_decimal_commas = ";" in text or "\t" in text  # As a spreadsheet may save it.
        lines = text.replace("\t", ";").split("\n")
        header, *rows = csv.reader(lines if finished else lines[:-1], delimiter=";" if has_decimal_commas else ",")
        indices = [[name.strip().lower() for name in header].index(name) for name in columns]
        cells = [[row[index] for index in indices] for row in rows if "".join(row).strip()]
        table = np.array([[number(cell, has_decimal_commas) for cell in row] for row in cells]).reshape(
            -1, len(columns)
        )
        if (table[:, 0] % 1 > 0).any():
            raise ValueError("a step is not whole, so save it without thousands separators")
        return table
    except (ValueError, IndexError, OSError, csv.Error) as error:
        raise UserError(f"cannot read {path} as global_step,return,length,seconds: {error}") from error


def script_copies(folder: Path, config: dict[str, Any]) -> list[Path]:
    """The folder's copies of the scripts that trained it, oldest first."""
    names = config.get("copies") or [config["script"]]
    paths = [folder / Path(str(name)).name for name in names]
    return [path for path in paths if path.is_file()]

"""Short names for the code that made a run. Comments, layout and Python's version do not change them."""

import ast
import contextlib
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from onefile_rl.runs.folders import read_config, script_copies

RELEASED_SCRIPTS = {  # SHA-256 of the training scripts of earlier releases.
    "a86a5774c9ac4604b9e4eaffd427067da67dcd33f83178bf7df1ed5d69c89d55",
    "2178c75a6dec15be0a76fe062bf4ad42c2384a5c501a8b52ee27f1441611b7eb",
    "5fbe30d4921d99de2c4a3e7c25240c02bded04be0582caa61b70a9b47650bfa6",
    "aa3cbe9fcf1b4049499c37ac46085788fc5483a7304a85bad763e86721ff5f84",
}
XML = {".xml", ".urdf", ".mjcf", ".sdf"}


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def outline(node: Any) -> Any:
    """As ast.dump, without docstrings, and without the empty fields that differ between Python's versions."""
    if isinstance(node, list):
        return [outline(item) for item in node if not is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr):  # Some versions put empty texts between the parts of an f-string.
        return "JoinedStr", [outline(part) for part in node.values if not isinstance(part, ast.Constant) or part.value]
    fields = [(name, outline(value)) for name, value in ast.iter_fields(node) if name not in ("ctx", "kind")]
    return type(node).__name__, [(name, value) for name, value in fields if value is not None and value != []]


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@functools.cache
def fingerprint(source: bytes) -> str:
    with contextlib.suppress(SyntaxError, ValueError):
        return short_hash(ascii(outline(ast.parse(source))).encode())
    return short_hash(source)


def file_fingerprint(path: Path) -> str:
    content = path.read_bytes()
    if path.suffix == ".py":
        return fingerprint(content)
    with contextlib.suppress(ElementTree.ParseError):
        if path.suffix in XML:
            return short_hash(ElementTree.canonicalize(from_file=path, strip_text=True).encode())
    return short_hash(content)


def task_code(fingerprints: Iterable[str]) -> str:
    """One name for all the files of a task, wherever they lie."""
    return short_hash(" ".join(sorted(fingerprints)).encode())


def changed_task_code(folder: Path) -> str | None:
    """The name of the task's files as they are now, if one that a run recorded has been edited since."""
    recorded = read_config(folder).get("task_files", {})
    now = {name: file_fingerprint(Path(name)) if Path(name).is_file() else then for name, then in recorded.items()}
    return None if now == recorded else task_code(now.values())


def is_released_script(path: Path) -> bool:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() in RELEASED_SCRIPTS


def made_by_other_code(folder: Path, script_name: str, source: bytes) -> bool:
    """A later release under the same name is an upgrade, and not other code."""
    config = read_config(folder)
    copies = script_copies(folder, config)
    if not copies or is_released_script(copies[-1]):
        return config["script"] != script_name
    return fingerprint(copies[-1].read_bytes()) != fingerprint(source)

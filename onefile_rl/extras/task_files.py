"""The files that make a task what it is: its code, its wrappers' code, and its models."""

import ast
import contextlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import gymnasium as gym

from onefile_rl.extras.batched_envs import BatchOfOne
from onefile_rl.runs.identity import XML, file_fingerprint, fingerprint
from onefile_rl.runs.protocol import Flags, Script

MODELS = XML | {".mjb"}
SETTINGS = {".json", ".yaml", ".yml", ".toml"}  # These count only where --env-kwargs names them.
LIBRARIES = [Path(name).resolve() for name in (sysconfig.get_path("stdlib"), *site.getsitepackages())]
GYMNASIUM = Path(gym.__file__).resolve().parent  # The versions in its ids stand for its code.


def layers(task: Any) -> list[Any]:
    """From the innermost out."""
    if isinstance(task, BatchOfOne):
        return layers(task.batched)
    return [*layers(task.env), task] if isinstance(task, gym.Wrapper | gym.vector.VectorWrapper) else [task]


def wrapper_names(task: gym.Env[Any, Any]) -> list[str]:
    """From the innermost out, without those that come with making it."""
    names = [type(layer).__name__ for layer in layers(task)[1:]]
    return [name for name in names if name not in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "SeededPool")]


def module_file(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return Path(file).resolve() if file and file.endswith(".py") and Path(file).is_file() else None


def is_users_own(path: Path) -> bool:
    return "site-packages" not in path.parts and not any(map(path.is_relative_to, LIBRARIES))


def imported_names(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def existing(names: list[str], suffixes: set[str], *folders: Path) -> set[Path]:
    paths = [folder / name for name in names if len(name) < 255 and Path(name).suffix in suffixes for folder in folders]
    return {path.resolve() for path in paths if path.is_file()}


def with_includes(models: set[Path]) -> set[Path]:
    """A model may name further files, such as other models and meshes."""
    found, waiting = set(models), list(models)
    while waiting:
        model = waiting.pop()
        with contextlib.suppress(ElementTree.ParseError):
            tags = [tag.attrib for tag in ElementTree.parse(model).iter()] if model.suffix in XML else []
            folders = [model.parent / tag[key] for tag in tags for key in ("meshdir", "assetdir") if key in tag]
            names = [tag["file"] for tag in tags if "file" in tag]
            new = existing(names, MODELS | {".stl", ".obj"}, model.parent, *folders) - found
            found |= new
            waiting += new
    return found


def task_files(task: gym.Env[Any, Any], args: Flags, script: Script) -> dict[str, str]:
    """Each file's fingerprint. The user's own modules are followed through their imports, and a library's are not."""
    entry_point = task.spec and task.spec.entry_point
    waiting = [kind.__module__ for layer in layers(task) for kind in type(layer).__mro__]
    waiting += [getattr(entry_point, "__module__", None) or str(entry_point).partition(":")[0]]
    waiting += [name.partition(":")[0] for name in (args.env_id, *args.wrappers) if ":" in name]
    attributes = [str(value) for value in vars(layers(task)[0]).values() if isinstance(value, str | Path)]
    models = existing(attributes, MODELS, Path()) | existing([*strings_in(args.env_kwargs)], MODELS | SETTINGS, Path())
    code, in_program = set(), {}
    while waiting:
        name = waiting.pop()
        path = module_file(name)
        if not path or path in code or path == script.path or name.partition(".")[0] in sys.stdlib_module_names:
            continue
        tree = ast.parse(path.read_bytes()) if is_users_own(path) else ast.Module([], [])
        if name == "__main__":  # A program that calls `train` is edited for other reasons, so only its classes count.
            classes = [ast.unparse(node) for node in tree.body if isinstance(node, ast.ClassDef)]
            in_program["the program's classes"] = fingerprint("\n".join(classes).encode())
        elif not name.startswith("onefile_rl"):
            code.add(path)
            imports = imported_names(tree, sys.modules[name].__package__)
            waiting += [other for other in imports if (file := module_file(other)) and is_users_own(file)]
        texts = [
            node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)
        ]
        models |= existing(texts, MODELS, path.parent, Path())
    files = [path for path in code | with_includes(models) if not path.is_relative_to(GYMNASIUM)]
    return {str(path): file_fingerprint(path) for path in sorted(files)} | in_program

"""A run's folder may come from anyone. What its config names must be a task or a wrapper before it is called."""

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym

from onefile_rl.errors import UserError
from onefile_rl.runs.protocol import JsonObject


def is_importable_for(folder: Path, module: str) -> bool:
    """Importing runs a module. None of Python's own is a task, nor is a program's entry, nor what the folder holds."""
    parts = module.split(".")
    if module == "__main__":  # The program that is running already.
        return True
    if parts[0] in sys.stdlib_module_names or "__main__" in parts or not all(map(str.isidentifier, parts)):
        return False
    spec = None if parts[0] in sys.modules else importlib.util.find_spec(parts[0])
    places = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
    return not any(place and Path(place).resolve().is_relative_to(folder.resolve()) for place in places)


def belongs_to_gymnasium(value: Any) -> bool:
    is_wrapper_class = isinstance(value, type) and issubclass(value, gym.Wrapper | gym.vector.VectorWrapper)
    return value is gym or value is gym.wrappers or is_wrapper_class


def is_wrapper(value: Any) -> bool:
    """A gym.Wrapper, or a function that takes `env` or uses gymnasium's wrappers."""
    if isinstance(value, functools.partial):
        return is_wrapper(value.func)
    if inspect.isfunction(value):
        takes_env = list(inspect.signature(value).parameters)[:1] == ["env"]
        return takes_env or any(map(belongs_to_gymnasium, inspect.getclosurevars(value).globals.values()))
    return isinstance(value, type) and issubclass(value, gym.Env | gym.vector.VectorEnv)


def makes_a_batch(module: str, name: str) -> bool:
    """A registered task, a VectorEnv, or a function that takes `num_envs` and no task of the caller's choosing."""
    value = getattr(importlib.import_module(module), name, None)
    if value is None or isinstance(value, type):
        return value is None or issubclass(value, gym.vector.VectorEnv)
    if module == "envpool":
        return name == "make_gymnasium"
    return callable(value) and value is not gym.make_vec and "num_envs" in inspect.signature(value).parameters


def require_trusted(folder: Path, flags: JsonObject, is_vectorized: bool) -> None:
    """`flags` are the saved ones that the user has not typed again."""
    module, _, task = str(flags.get("env_id", "")).rpartition(":")
    if module and not is_importable_for(folder, module):
        raise UserError(f"{folder} would import {module} for the task {task}: if you trust it, give --env-id yourself")
    with contextlib.suppress(ModuleNotFoundError):  # Making the task reports that.
        if module and is_vectorized and not makes_a_batch(module, task):
            advice = "if you trust it, give --env-id yourself, or give it a parameter `num_envs`"
            raise UserError(f"{folder} would call {module}:{task}, which does not look like a batched env: {advice}")
    for name in map(str, flags.get("wrappers") or ()):
        if is_importable_for(folder, re.sub(r":.*|\.\w+$", "", name)):
            try:
                if is_wrapper(pkgutil.resolve_name(name)):
                    continue
            except (ImportError, AttributeError, ValueError) as error:
                raise UserError(f"cannot find {name}, a wrapper of {folder}: {error}") from error
        advice = "if you trust it, give --wrappers yourself, or name its parameter `env`"
        raise UserError(f"{folder} would call {name}, which does not look like a wrapper: {advice}")

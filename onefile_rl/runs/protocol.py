"""All that the package knows of a training script. mypy holds both sides to it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    import gymnasium as gym
    import numpy as np
    import torch
    from tqdm import tqdm

JsonObject = dict[str, Any]


class Flags(Protocol):
    """Those that every script has."""

    given: JsonObject
    env_id: str
    env_kwargs: JsonObject
    wrappers: tuple[str, ...]
    vectorized: bool
    critic_only: tuple[str, ...]
    total_timesteps: int
    seed: int
    env_seeds: int
    num_envs: int
    obs_history: int
    run_dir: Path | None
    resume: Path | None
    allow_other_code: bool
    init_from: Path | None
    log_info: tuple[str, ...]
    capture_video: bool
    track: bool
    wandb_project_name: str
    wandb_entity: str | None
    eval_episodes: int
    eval_env_kwargs: JsonObject
    evaluate: Path | None
    best: bool
    sampled: bool
    num_workers: int
    compile: bool
    cuda: bool

    @property
    def budget(self) -> int: ...


class Policy(Protocol):
    def reset(self) -> None: ...
    def __call__(self, raw_obs: torch.Tensor, /) -> torch.Tensor: ...


@runtime_checkable
class Recurrent(Protocol):
    """A fork's policy with a memory, in the form that an export needs. An episode begins with a state of zeros."""

    state_size: int

    def step(self, raw_obs: torch.Tensor, state: torch.Tensor, /) -> tuple[torch.Tensor, torch.Tensor]:
        """-> the actions, and the next state"""


class Episode(Protocol):
    number: int
    length: int
    total_reward: float
    terms: JsonObject

    @property
    def ending(self) -> str | None: ...


class Env(Protocol):
    obs: np.ndarray

    @property
    def task(self) -> gym.Wrapper[Any, Any, Any, Any]:
        """The script's own wrapper, around what `make_env` gave."""

    @property
    def spaces(self) -> tuple[Any, ...]:
        """It begins with the size of an observation and the shape of an action."""

    @property
    def episode(self) -> Episode: ...
    def reset(self, number: int) -> np.ndarray: ...
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]: ...
    def step_and_reset(self, action: np.ndarray) -> tuple[Any, ...]: ...
    def snapshot(self, _: object) -> tuple[Any, ...]: ...


class Features(Protocol):
    """What turns a task's flattened observations into the agent's. It is Env.task."""

    task_space: gym.Space[Any]
    history: int

    def padded(self, obs: np.ndarray) -> np.ndarray: ...
    def shifted(self, seen: np.ndarray, action: np.ndarray, obs: np.ndarray) -> np.ndarray: ...


class Source(Protocol):
    """The script's copies of the task, or a batched env."""

    @property
    def sample(self) -> Env:
        """One copy, to be looked at and not stepped."""


class Envs(Protocol):
    global_step: int
    on_step: Callable[[np.ndarray, np.ndarray, dict[int, Any]], None]  # Next observations, rewards, ended episodes.

    @property
    def source(self) -> Source: ...


class State(Protocol):
    @property
    def envs(self) -> Envs: ...


class Writer(Protocol):
    def add_text(self, tag: str, text_string: str) -> None: ...


class Run(Protocol):
    folder: Path
    config: JsonObject
    evaluation: JsonObject
    stop_signal: int
    unstable_episodes: int
    on_log: Callable[[JsonObject, int], None]

    @property
    def args(self) -> Flags: ...
    @property
    def envs(self) -> Envs: ...
    @property
    def bar(self) -> tqdm[Any]: ...
    @property
    def writer(self) -> Writer: ...
    def recent_return(self) -> float | None: ...
    def policy_record(self) -> JsonObject: ...


@dataclass(frozen=True)
class Script:
    """A script builds this at its end. Each field is the script's name of that spelling."""

    algorithm: str
    format_version: int
    path: Path
    source: bytes
    reference: Mapping[str, Any]
    operating_flags: set[str]
    error: type[ValueError]
    args: Callable[..., Flags]
    env: Callable[..., Env]
    make_env: Callable[..., gym.Env[Any, Any]]
    read_run_file: Callable[[Path], JsonObject]
    write_run_file: Callable[[Path, JsonObject], None]
    rebuild_policy: Callable[[JsonObject, Any], Policy]
    play: Callable[..., Iterator[None]]

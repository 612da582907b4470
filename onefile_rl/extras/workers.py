"""--num-workers: stepping groups of envs in other processes, which never import torch.

The script's own Env is sent to them by value, so a fork's make_env and wrappers go along.
"""

import contextlib
import ctypes
import importlib
import itertools
import multiprocessing.connection
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import IO, Any

import cloudpickle
import gymnasium as gym
import numpy as np

from onefile_rl.errors import UserError
from onefile_rl.runs.protocol import Env, Flags, Script

LAUNCHER = (
    "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from onefile_rl.extras.workers import serve; serve()"
)
STAY_AWAKE = 0.005  # Seconds.


def start_workers(script: Script, args: Flags, cuts: list[int]) -> Workers | None:
    from onefile_rl.extras.console import warn

    if draws_from_global_generators(script, args):
        warn(f"{args.env_id} draws from a global generator, so one process steps it: use self.np_random in it")
        return None
    return Workers(script, args, cuts)


def draws_from_global_generators(script: Script, args: Flags) -> bool:
    """Such an env's draws depend on the order in which all copies step, so workers would change the result."""
    import torch

    from onefile_rl.extras.trial import seeded

    def states() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

    with seeded(0), contextlib.chdir("."):
        before, deadline = states(), time.monotonic() + 0.2
        env = script.env(args, 0)
        with env.task:
            env.reset(0)
            for _ in range(1000):
                env.step_and_reset(np.asarray(env.task.action_space.sample()))
                if time.monotonic() > deadline:
                    break
        return before != states()


def maths_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


def rounding_mode() -> bytes:
    """How this process treats denormal numbers, which torch has changed. Workers must do the same."""
    mode = ctypes.create_string_buffer(128)
    maths_library().fegetenv(mode)
    return mode.raw


def registered_tasks() -> dict[str, bytes]:
    """A task may have been registered by the running program itself, which a worker does not run."""
    tasks = {}
    for name, spec in gym.registry.items():
        if not str(spec.entry_point).startswith("gymnasium."):
            with contextlib.suppress(pickle.PicklingError, TypeError):
                tasks[name] = cloudpickle.dumps(spec)
    return tasks


def send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def stay_awake(pipe: IO[bytes]) -> None:
    """Poll briefly before a read that would sleep: waking a virtual machine's core costs a good part of a step."""
    end = time.perf_counter() + STAY_AWAKE
    while os.name == "posix" and time.perf_counter() < end:
        if multiprocessing.connection.wait([pipe.fileno()], timeout=0):
            return
        os.sched_yield()  # To any process that has work for this core.


class Workers:
    """The run's own process steps the `first` envs itself, while it waits for the others."""

    def __init__(self, script: Script, args: Flags, cuts: list[int]) -> None:
        count = min(args.num_workers, args.num_envs)
        edges = [args.num_envs * index // count for index in range(1, count + 1)]
        self.first, self.shares = edges[0], [slice(*pair) for pair in itertools.pairwise(edges)]
        self.processes: list[Any] = []
        # In a spawned process the program has another name than __main__.
        programs = {sys.modules[name] for name in (script.env.__module__, "__main__") if name in sys.modules}
        try:
            for module in programs:
                cloudpickle.register_pickle_by_value(module)
            tasks = registered_tasks()
            for share in self.shares:
                command = [sys.executable, "-c", LAUNCHER, *sys.path]
                threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                process: Any = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=threads | os.environ, process_group=0
                )
                self.processes.append(process)
                recipe = cloudpickle.dumps((script.env, args, list(enumerate(cuts))[share]))
                send(process.stdin, (recipe, tasks, rounding_mode()))
        except BaseException:
            self.close()
            raise
        finally:
            for module in programs:
                cloudpickle.unregister_pickle_by_value(module)

    def call(self, method: Callable[[Any, Any], Any], own: Sequence[Env], arguments: Any) -> list[Any]:
        """Every worker is heard out, even after an error, so that the run can still ask them for its checkpoint."""
        for process, share in zip(self.processes, self.shares, strict=True):
            with contextlib.suppress(BrokenPipeError):  # `receive` reports a dead worker.
                send(process.stdin, (method.__name__, arguments[share]))
        try:
            results = list(map(method, own, arguments[: len(own)], strict=True))
        finally:
            answers = [receive(process) for process in self.processes]
        for (answer, error), share in zip(answers, self.shares, strict=True):
            if error and method.__name__ == Env.snapshot.__name__:  # The worker is lost, so its envs begin afresh.
                answer = [(2**32 + own[0].episode.number, np.zeros(0), None, None)] * (share.stop - share.start)
            elif error:
                raise pickle.loads(error)
            results += zip(*answer, strict=True) if method.__name__ == Env.step_and_reset.__name__ else answer
        return results

    def close(self) -> None:
        for process in self.processes:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
            process.stdout.close()
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


def receive(process: Any) -> tuple[Any, bytes | None]:
    stay_awake(process.stdout)
    try:
        return pickle.load(process.stdout)
    except EOFError, pickle.UnpicklingError:
        advice = "look for a crash in the env or a lack of memory, then --resume"
        return None, pickle.dumps(UserError(f"a worker died with the status {process.wait()}: {advice}"))


def exit_with_parent(parent: int) -> None:
    """The pipe's closing ends a worker that is waiting. This ends one whose env never returns."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(2)
    os._exit(1)


def portable(error: Exception) -> bytes:
    """The error with its traceback as a note, or a stand-in if it would not survive the journey."""
    text = "In a worker:\n" + "".join(traceback.format_exception(error))
    error.add_note(text)
    try:
        pickle.loads(content := cloudpickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(text))
    return content


def build_envs(recipe: bytes, tasks: dict[str, bytes]) -> list[Env]:
    with warnings.catch_warnings(action="ignore"):
        kind, args, cuts = pickle.loads(recipe)
        if ":" in args.env_id:
            importlib.import_module(args.env_id.split(":")[0])
        for name in tasks.keys() - gym.registry.keys():
            try:
                gym.registry[name] = pickle.loads(tasks[name])
            except Exception:
                if name == args.env_id:  # Another task's trouble is no reason to stop.
                    raise
        random.seed(args.seed + cuts[0][0])
        np.random.seed([args.seed, cuts[0][0]])
        return [kind(args, 1 + index, cut_at) for index, cut_at in cuts]


def answer(envs: list[Env], method: str, arguments: Any) -> Any:
    results = [getattr(env, method)(argument) for env, argument in zip(envs, arguments, strict=True)]
    if method != Env.step_and_reset.__name__:
        return results
    next_obs, rewards, terminated, truncated, obs, episodes = zip(*results, strict=True)
    summaries = [episode and SimpleNamespace(**vars(episode) | {"actions": None}) for episode in episodes]
    return np.array(next_obs), rewards, terminated, truncated, np.array(obs), summaries  # Few arrays travel faster.


def serve() -> None:
    """A worker's whole life."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What an env prints must stay out of the answers.
    for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU":  # The run saves first.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    threading.Thread(target=exit_with_parent, args=(os.getppid(),), daemon=True).start()
    with contextlib.ExitStack() as cleanup, contextlib.suppress(BrokenPipeError):
        cleanup.callback(os.dup2, 2, answers.fileno())  # So that an unread answer raises nothing at exit.
        recipe, tasks, mode = pickle.load(requests)
        maths_library().fesetenv(mode)
        envs: list[Env] = []
        while requests.peek(1):
            method, arguments = pickle.load(requests)
            try:
                if not envs:
                    envs = build_envs(recipe, tasks)
                    for env in envs:
                        cleanup.callback(env.task.close)
                result: tuple[Any, bytes | None] = answer(envs, method, arguments), None
            except Exception as error:
                result = None, portable(error)
            send(answers, result)
            stay_awake(requests)

"""--num-workers: stepping groups of envs in other processes, which never import torch.

The script's own EnvGroup is sent to them by value, so a fork's make_env and wrappers go along.
"""

import contextlib
import ctypes
import importlib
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
from typing import IO, Any

import cloudpickle
import gymnasium as gym
import numpy as np

LAUNCHER = "import sys; sys.path[:] = sys.argv[1:]; from onefile_rl.workers import serve; serve()"
STAY_AWAKE = 0.005  # Seconds.


def start(script: Any, args: Any) -> Any:
    """Something that acts as the script's EnvGroup for all of the envs."""
    if draws_from_global_generators(script, args):
        script.warn(f"{args.env_id} draws from a global generator, so one process steps it: use self.np_random in it")
        return script.EnvGroup(args, range(args.num_envs))
    return Workers(script, args)


def draws_from_global_generators(script: Any, args: Any) -> bool:
    """Such an env's draws depend on the order in which all copies step, so workers would change the result."""
    with script.seeded(0), script.make_env(args) as env:
        before = pickle.dumps((random.getstate(), np.random.get_state(), script.torch.get_rng_state().numpy()))
        env.reset(seed=0)
        env.step(env.action_space.sample())
        return before != pickle.dumps((random.getstate(), np.random.get_state(), script.torch.get_rng_state().numpy()))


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
    """This process steps the first group itself, while it waits for the others."""

    def __init__(self, script: Any, args: Any) -> None:
        self.script = script
        count = min(args.num_workers, args.num_envs)
        edges = [args.num_envs * index // count for index in range(count + 1)]
        self.shares = [slice(first, last) for first, last in zip(edges, edges[1:], strict=False)]
        self.processes: list[Any] = []
        self.envs: list[Any] = []
        indices = range(args.num_envs)
        programs = {script, sys.modules["__main__"]}  # In a spawned process the second has another name.
        try:
            for module in programs:
                cloudpickle.register_pickle_by_value(module)
            tasks = registered_tasks()
            for share in self.shares[1:]:
                command = [sys.executable, "-c", LAUNCHER, *sys.path]
                threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                process: Any = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=threads | os.environ, process_group=0
                )
                self.processes.append(process)
                send(
                    process.stdin, (cloudpickle.dumps((script.EnvGroup, args, indices[share])), tasks, rounding_mode())
                )
            self.local = script.EnvGroup(args, indices[self.shares[0]])
            self.envs = self.local.envs
            for process in self.processes:
                self.receive(process)
        except BaseException:
            self.close()
            raise
        finally:
            for module in programs:
                cloudpickle.unregister_pickle_by_value(module)

    def call(self, method: str, arguments: Any) -> list[Any]:
        for process, share in zip(self.processes, self.shares[1:], strict=True):
            with contextlib.suppress(BrokenPipeError):  # `receive` reports a dead worker.
                send(process.stdin, (method, arguments[share]))
        results = self.local.call(method, arguments[self.shares[0]])
        for process in self.processes:
            answer = self.receive(process)
            results += zip(*answer, strict=True) if method == "step_and_reset" else answer
        return results

    def receive(self, process: Any) -> Any:
        stay_awake(process.stdout)
        try:
            answer, error = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            advice = "look for a crash in the env or a lack of memory, then --resume"
            raise self.script.UserError(f"a worker died with the status {process.wait()}: {advice}") from None
        if error:
            raise pickle.loads(error)
        return answer

    def close(self) -> None:
        for process in self.processes:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
            process.stdout.close()
        for env in self.envs:
            env.env.close()
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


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


def build_group(recipe: bytes, tasks: dict[str, bytes]) -> Any:
    with warnings.catch_warnings(action="ignore"):
        kind, args, indices = pickle.loads(recipe)
        if ":" in args.env_id:
            importlib.import_module(args.env_id.split(":")[0])
        for name in tasks.keys() - gym.registry.keys():
            try:
                gym.registry[name] = pickle.loads(tasks[name])
            except Exception:
                if name == args.env_id:  # Another task's trouble is no reason to stop.
                    raise
    random.seed(args.seed + indices[0])
    np.random.seed([args.seed, indices[0]])
    return kind(args, indices)


def serve() -> None:
    """A worker's whole life."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What an env prints must stay out of the answers.
    for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2":  # The run needs its workers until it has saved.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    threading.Thread(target=exit_with_parent, args=(os.getppid(),), daemon=True).start()
    with contextlib.ExitStack() as cleanup, contextlib.suppress(BrokenPipeError):
        cleanup.callback(os.dup2, 2, answers.fileno())  # So that an unread answer raises nothing at exit.
        try:
            recipe, tasks, mode = pickle.load(requests)
            maths_library().fesetenv(mode)
            group = build_group(recipe, tasks)
            cleanup.callback(group.close)
            send(answers, (None, None))
            while requests.peek(1):
                method, arguments = pickle.load(requests)
                answer = group.call(method, arguments)
                if method == "step_and_reset":  # A few arrays travel much faster than many.
                    next_obs, rewards, terminated, truncated, obs, results = zip(*answer, strict=True)
                    answer = np.array(next_obs), rewards, terminated, truncated, np.array(obs), results
                send(answers, (answer, None))
                stay_awake(requests)
        except Exception as error:
            send(answers, (None, portable(error)))

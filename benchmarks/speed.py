"""Steps per second, start-up and memory, beside Stable-Baselines3 and SBX. For a quiet Linux machine.

python benchmarks/speed.py [--tables ppo workers] [--repeats 3]

Contestants run in turn, each in a new process held to one core unless its name says otherwise. All are timed by the
same clock, over a window that begins after start-up, warm-up and compilation. Only the first repeat compiles anew,
so the median start-up is that of a second start.
"""

import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import tyro

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Contestant:
    name: str
    package: str  # "ours", or a peer's module.
    window: tuple[int, int]  # The steps at which the clock starts and stops.
    flags: dict[str, Any] = field(default_factory=dict)
    cores: int = 1
    task: str = "HalfCheetah-v5"


def ours(name: str, window: tuple[int, int], cores: int = 1, task: str = "HalfCheetah-v5", **flags: Any) -> Contestant:
    return Contestant(name, "ours", window, flags, cores, task)


def one_and_two_workers(task: str, rollouts: int) -> list[Contestant]:
    window = (2048, 2048 * (1 + rollouts))
    return [ours(f"{task}, one worker", window, 2, task), ours(f"{task}, two", window, 2, task, num_workers=2)]


def workers_and_envpool(task: str, rollouts: int) -> list[Contestant]:
    one, two = one_and_two_workers(task, rollouts)
    pool: dict[str, Any] = {"vectorized": True, "env_id": f"envpool:{task}", "env_kwargs": {"num_threads": 2}}
    return [one, two, ours(f"{task}, envpool on two threads", one.window, 2, task, **pool)]


def on_cpu_and_gpu(name: str, window: tuple[int, int], **flags: Any) -> list[Contestant]:
    return [ours(f"{name}, CPU", window, **flags), ours(f"{name}, GPU", window, cuda=True, **flags)]


WIDE: dict[str, Any] = {"hidden_sizes": (1024, 1024)}
SHORT: dict[str, Any] = {"learning_starts": 200}
REFERENCE: dict[str, Any] = SHORT | {"preset": "reference"}
TABLES = {  # A table's ratios are to its first row, or for workers to the task's first.
    "ppo": [
        Contestant("Stable-Baselines3", "stable_baselines3", (2048, 6144)),
        ours("ours, reference", (2048, 8192), preset="reference"),
        ours("ours, default", (4096, 36864)),
        ours("ours, --compile", (4096, 36864), compile=True),
    ],
    "sac": [
        Contestant("Stable-Baselines3", "stable_baselines3", (150, 350)),
        Contestant("SBX", "sbx", (200, 500)),
        Contestant("SBX, two cores", "sbx", (200, 600), cores=2),
        ours("ours, reference", (250, 550), **REFERENCE),
        ours("ours, reference, --compile", (250, 550), compile=True, **REFERENCE),
        ours("the same with --threads 2, two cores", (250, 650), 2, compile=True, threads=2, **REFERENCE),
        ours("ours, default", (1200, 4000), **SHORT),
        ours("ours, default, --compile", (1200, 4000), compile=True, **SHORT),
    ],
    "workers": [
        *workers_and_envpool("HalfCheetah-v5", 10),
        *workers_and_envpool("Hopper-v5", 6),
        *workers_and_envpool("Humanoid-v5", 3),
        *one_and_two_workers("SlowPython-v0", 1),
    ],
    "ppo-gpu": [
        *on_cpu_and_gpu("default", (4096, 36864)),
        *on_cpu_and_gpu("--compile", (4096, 36864), compile=True),
        *on_cpu_and_gpu("1024 wide", (4096, 12288), **WIDE),
    ],
    "sac-gpu": [
        *on_cpu_and_gpu("default", (1200, 4000), **SHORT),
        *on_cpu_and_gpu("--compile", (1200, 4000), compile=True, **SHORT),
        *on_cpu_and_gpu("1024 wide", (400, 800), **WIDE, **SHORT),
    ],
}


class Measurement(NamedTuple):
    rate: float  # Steps per second.
    start_up: float  # Seconds before the window.
    memory: float  # The peak in MB,
    worker_memory: float  # and that of the largest worker.


class WindowOver(Exception):
    pass


def peak_memory(process: int) -> float:
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(kilobytes) / 1024


class SlowPython(gym.Wrapper[Any, Any, Any, Any]):
    """Pendulum, with a millisecond of Python in each step."""

    def step(self, action: Any) -> Any:
        end = time.thread_time() + 1e-3
        while time.thread_time() < end:
            pass
        return self.env.step(action)


class Clock:
    """Is told the number of steps so far, and ends the run with its measurement."""

    def __init__(self, window: tuple[int, int]) -> None:
        self.first, self.last = window
        self.created = self.started = time.perf_counter()

    def at(self, step: int, workers: Sequence[Any] = ()) -> bool:
        if step == self.first:
            self.started = time.perf_counter()
        if step == self.last:
            rate = (self.last - self.first) / (time.perf_counter() - self.started)
            worker_memory = max((peak_memory(worker.pid) for worker in workers), default=0)
            raise WindowOver(Measurement(rate, self.started - self.created, peak_memory(os.getpid()), worker_memory))
        return True


def train(contestant: Contestant, algorithm: str, folder: str) -> None:
    clock = Clock(contestant.window)
    if contestant.package == "ours":
        script: Any = importlib.import_module(f"{algorithm}_continuous_action")
        step = script.Envs.step

        def timed_step(envs: Any, actions: Any) -> Any:
            workers = getattr(
                getattr(envs, "source", envs), "workers", None
            )  # Another release may keep them elsewhere.
            clock.at(envs.global_step, getattr(workers, "processes", ()))
            return step(envs, actions)

        script.Envs.step = timed_step
        script.train(script.Args(run_dir=folder, **{"env_id": contestant.task, "cuda": False} | contestant.flags))
    importlib.import_module("torch").set_num_threads(1)
    peer = getattr(importlib.import_module(contestant.package), algorithm.upper())
    model = peer("MlpPolicy", gym.make(contestant.task, disable_env_checker=True), seed=1, device="cpu")
    model.learn(1_000_000, callback=lambda *_: clock.at(model.num_timesteps - 1))


def measure(contestant: Contestant, algorithm: str, scripts: Path) -> Measurement:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: contestant.cores])
    sys.path.insert(0, str(scripts))
    importlib.import_module("mujoco").set_mju_user_warning(lambda _: None)
    gym.register("SlowPython-v0", lambda **_: SlowPython(gym.make("Pendulum-v1").unwrapped), max_episode_steps=200)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
            train(contestant, algorithm, folder)
    except WindowOver as over:
        return over.args[0]
    raise RuntimeError(f"{contestant.name} ended before its window did")


def physics_rate(seconds: float) -> float:
    env = gym.make("Humanoid-v5")
    env.reset(seed=1)
    steps, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        steps += 1
        if env.step(env.action_space.sample())[2]:
            env.reset()
    return steps / seconds


def gain_from_second_core() -> float:
    """The most that two workers, which wait for the slower, can give. It is far below 2 on two threads of one core."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        ratios = [2 * min(pool.map(physics_rate, [3, 3])) / min(pool.map(physics_rate, [3])) for _ in range(5)]
    return statistics.median(ratios)


def main(
    tables: tuple[Literal["ppo", "sac", "workers", "ppo-gpu", "sac-gpu"], ...] = ("ppo", "sac", "workers"),
    repeats: int = 5,
    rows: str = "",
    scripts: Path = ROOT,
) -> None:
    """Print the medians as Markdown tables.

    Args:
        tables: Which to measure.
        repeats: Runs of each row.
        rows: A regular expression; only the rows whose names match it are measured.
        scripts: The folder of the scripts to time, such as that of a fork or of another release.
    """
    for table in tables:
        contestants = [each for each in TABLES[table] if re.search(rows, each.name)]
        for package in {each.package for each in contestants} - {"ours"}:
            if not importlib.util.find_spec(package):
                sys.exit(f'error: {package} is missing: pip install ".[benchmark]"')
        if "gpu" in table and not importlib.import_module("torch").cuda.is_available():
            sys.exit(f"error: the table {table} needs a GPU, and torch finds none")
        results: dict[str, list[Measurement]] = {each.name: [] for each in contestants}
        for contestant in contestants * repeats:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                future = pool.submit(measure, contestant, "sac" if "sac" in table else "ppo", scripts)
                results[contestant.name].append(future.result())
        print(f"| {table} | Steps/s | Each repeat | Ratio | Start-up, s | Peak MB | Worker's MB |")
        print("|---" * 7 + "|")
        baselines: dict[str, float] = {}
        for contestant in contestants:
            rates, start_ups, memory, worker_memory = zip(*results[contestant.name], strict=True)
            rate, each = statistics.median(rates), ", ".join(f"{rate:.0f}" for rate in rates)
            ratio = rate / baselines.setdefault(contestant.task, rate)
            costs = f"{statistics.median(start_ups):.1f} | {max(memory):.0f} | {max(worker_memory):.0f}"
            print(f"| {contestant.name} | {rate:.0f} | {each} | {ratio:.2f} | {costs} |")
        if table == "workers":
            print(f"\nOn Humanoid's physics alone, a second core gives at most {gain_from_second_core():.2f} times.")
        print(flush=True)


if __name__ == "__main__":
    tyro.cli(main)

"""Where jobs run: on this machine, or on a Ray cluster."""

import contextlib
import dataclasses
import hashlib
import io
import logging
import math
import os
import queue
import signal
import socket
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import filelock

import onefile_rl.studies.job
from onefile_rl.errors import UserError, require_extra
from onefile_rl.studies.job import Job, run_job

RARER_SIGNALS = {"SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"}
Submit = Callable[[Job], Future[str | None]]


class Place(NamedTuple):
    """The flags that say where to run."""

    jobs: int | None = None
    cores_per_run: int = 1
    ray_address: str | None = None

    def slots(self) -> int:
        """Runs at a time on this machine."""
        if self.jobs:
            return self.jobs
        import joblib  # It knows of CPU affinity, and of a container's quota.

        return max(1, joblib.cpu_count() // self.cores_per_run)

    def __str__(self) -> str:
        return f"on Ray at {self.ray_address}" if self.ray_address else f"{self.slots()} at a time"


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


@contextlib.contextmanager
def on_this_machine(slots: int) -> Iterator[tuple[Submit, int]]:
    stop, pool = threading.Event(), ThreadPoolExecutor(slots)
    free_slots: queue.Queue[int] = queue.Queue()
    for slot in range(slots):
        free_slots.put(slot)

    def run_in_a_slot(job: Job) -> str | None:
        slot = free_slots.get()
        try:
            if "--cuda" in job.flags and (gpus := visible_gpus()):
                job = dataclasses.replace(job, environ=job.environ | {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]})
            return run_job(job, stop)
        finally:
            free_slots.put(slot)

    try:
        yield lambda job: pool.submit(run_in_a_slot, job), slots
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


def connect_to_ray(address: str) -> Any:
    require_extra("ray", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            url = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), timeout=10).close()
        handler = signal.getsignal(signal.SIGTERM)
        # A worker that exits would kill its run before that has saved. The run stops by itself instead.
        environ = {"RAY_kill_child_processes_on_worker_exit": "false"}
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, runtime_env={"env_vars": environ})
        signal.signal(signal.SIGTERM, handler)
    except ray.exceptions.AuthenticationError as error:
        raise UserError(f"the Ray cluster at {address} wants its token: {error}") from error
    except (OSError, ValueError) as error:
        advice = "give the HOST:PORT that `ray start` printed"
        raise UserError(f"no Ray cluster at {address} ({error}): {advice}") from error
    except RuntimeError as error:
        advice = "use the same versions of Ray and Python here as on its nodes"
        raise UserError(f"cannot join the Ray cluster at {address}: {advice}. {error}") from error
    return ray


@contextlib.contextmanager
def on_ray(address: str, cores_per_run: int) -> Iterator[tuple[Submit, int]]:
    ray = connect_to_ray(address)

    def run_until_cancelled(job: Job) -> str | None:
        # Ray cancels through Python's SIGINT handler, which a node started in a script's background lacks.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return run_job(job)

    ray.cloudpickle.register_pickle_by_value(onefile_rl.studies.job)
    task, references, resources = ray.remote(run_until_cancelled), [], ray.cluster_resources()
    settings = {name: value for name, value in os.environ.items() if name.startswith("WANDB_") or name == "MUJOCO_GL"}

    def submit(job: Job) -> Future[str | None]:
        gpus = int("--cuda" in job.flags and "GPU" in resources)
        options = task.options(num_cpus=cores_per_run, num_gpus=gpus, max_retries=10)  # For lost nodes only.
        references.append(options.remote(dataclasses.replace(job, environ=job.environ | settings)))
        return references[-1].future()

    try:
        yield submit, max(1, int(resources.get("CPU", 1)) // cores_per_run)
    finally:
        for reference in reversed(references):  # Waiting tasks first, or they would take the freed cores.
            ray.cancel(reference)
        if references:
            ray.wait(references, num_returns=len(references), timeout=120)
        ray.shutdown()


def bundle_package(folder: Path) -> Path:
    """This package as an importable zip file, so that no node needs it installed."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        package = Path(onefile_rl.__file__).parent
        for path in sorted(package.rglob("*.py")):
            archive.writestr(zipfile.ZipInfo(path.relative_to(package.parent).as_posix()), path.read_bytes())
    bundle = folder / f"onefile_rl-{hashlib.sha256(content.getvalue()).hexdigest()[:8]}.zip"
    if not bundle.exists() or bundle.read_bytes() != content.getvalue():
        bundle.write_bytes(content.getvalue())
    return bundle


def stop_on_signals() -> None:
    first_at = math.inf

    def stop(number: int, _frame: object) -> None:
        nonlocal first_at
        if first_at == math.inf:
            first_at = time.monotonic()
            with contextlib.suppress(OSError):  # The terminal may be gone.
                print("\nStopping: the runs are saving. The same command resumes them.", file=sys.stderr)
            raise SystemExit(128 + number)
        if number == signal.SIGINT and time.monotonic() > first_at + 1:  # `timeout` sends one Ctrl-C twice.
            os._exit(128 + number)  # The runs still save.

    for number in signal.Signals:
        is_free = signal.getsignal(number) == signal.SIG_DFL  # Under nohup, for one, SIGHUP stays ignored.
        if number.name in ("SIGINT", "SIGTERM") or (number.name in RARER_SIGNALS and is_free):
            signal.signal(number, stop)


@contextlib.contextmanager
def open_backend(out: Path, place: Place) -> Iterator[tuple[Submit, int]]:
    """Lock the study's folder.  -> a function that starts a job, and how many jobs run at a time"""
    stop_on_signals()
    (out / "logs").mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / "logs" / ".lock").acquire(timeout=0)
    except filelock.Timeout as error:
        advice = f"wait for it, choose another --out, or if there is none delete {error.lock_file}"
        raise UserError(f"another sweep is running in {out}: {advice}") from None
    except OSError as error:
        raise UserError(f"cannot lock {out} ({error.strerror}): choose an --out on another disk") from error
    backend = on_ray(place.ray_address, place.cores_per_run) if place.ray_address else on_this_machine(place.slots())
    with lock, backend as (submit, slots):
        bundle = bundle_package(out.resolve() / "logs")
        # Unless --jobs says how many there are to be, a run waits until there is memory for it.
        shares = {} if place.jobs or place.ray_address else {"ONEFILE_RL_MEMORY_SHARES": str(bundle.parent / ".memory")}
        yield lambda job: submit(dataclasses.replace(job, package=bundle, environ=job.environ | shares)), slots

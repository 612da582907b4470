"""Running a list of jobs, on this machine or on a Ray cluster."""

import contextlib
import logging
import os
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from urllib.parse import urlsplit

import filelock
from tqdm import tqdm

import onefile_rl.job
from onefile_rl.errors import UserError, require_extra
from onefile_rl.folders import read_config, read_episodes
from onefile_rl.job import Job, run_job

Futures = dict[Future[str | None], Job]


@contextlib.contextmanager
def on_this_machine(jobs: list[Job], slots: int) -> Iterator[Futures]:
    stop, pool = threading.Event(), ThreadPoolExecutor(slots)
    try:
        yield {pool.submit(run_job, job, stop): job for job in jobs}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


@contextlib.contextmanager
def on_ray(jobs: list[Job], address: str, cores_per_run: int) -> Iterator[Futures]:
    require_extra("ray", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            url = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), timeout=10).close()
        handler = signal.getsignal(signal.SIGTERM)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        signal.signal(signal.SIGTERM, handler)
    except ray.exceptions.AuthenticationError as error:
        raise UserError(f"the Ray cluster at {address} wants its token: {error}") from error
    except (OSError, ValueError) as error:
        raise UserError(
            f"no Ray cluster at {address} ({error}): give the HOST:PORT that `ray start` printed"
        ) from error

    def run_until_cancelled(job: Job) -> str | None:
        # Ray cancels through Python's SIGINT handler, which a node started in a script's background lacks.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return run_job(job)

    ray.cloudpickle.register_pickle_by_value(onefile_rl.job)
    task = ray.remote(run_until_cancelled).options(num_cpus=cores_per_run, max_retries=10)  # For lost nodes only.
    references = [task.remote(job) for job in jobs]
    try:
        yield {reference.future(): job for reference, job in zip(references, jobs, strict=True)}
    finally:
        for reference in reversed(references):  # Waiting tasks first, or they would take the freed cores.
            ray.cancel(reference)
        ray.wait(references, num_returns=len(references), timeout=120)
        ray.shutdown()


def fraction_done(job: Job) -> float:
    with contextlib.suppress(UserError, IndexError, KeyError):
        return min(1.0, read_episodes(job.folder)[-1, 0] / read_config(job.folder)["args"]["total_timesteps"])
    return 0.0


def watch(futures: Futures) -> list[tuple[Job, str]]:
    """Show progress until all have ended, and return the failures."""
    failures, pending, ended, last_line = [], set(futures), 0, time.monotonic()
    layout = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"
    with tqdm(total=len(futures), bar_format=layout, disable=None, smoothing=0) as bar:
        while pending:
            done, pending = wait(pending, timeout=5, return_when=FIRST_COMPLETED)
            for future in done:
                job, ended = futures[future], ended + 1
                if problem := str(future.exception() or future.result() or ""):
                    failures.append((job, problem))
                bar.write(f"[{ended}/{len(futures)}] {'FAILED' if problem else 'finished'} {job.folder.name}")
            progress = ended + sum(fraction_done(futures[future]) for future in pending)
            bar.update(progress - bar.n)
            if bar.disable and time.monotonic() - last_line > 60:
                last_line = time.monotonic()
                print(f"{progress / len(futures):.0%} done")
            sys.stdout.flush()
    return failures


def sweep(jobs: list[Job], slots: int, cores_per_run: int, ray_address: str | None, dry_run: bool) -> int:
    """Returns the exit status."""
    out, waiting = jobs[0].folder.parent, [job for job in jobs if not job.is_finished()]
    where = f"on Ray at {ray_address}" if ray_address else f"{slots} at a time"
    print(f"{len(jobs)} runs in {out}: {len(jobs) - len(waiting)} finished, {len(waiting)} to run, {where}", flush=True)
    if dry_run or not waiting:
        for job in waiting:
            print(shlex.join([sys.executable, str(job.script), *job.arguments()]))
        return 0

    def stop(number: int, _frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C quits at once; the runs still save.
        print("\nStopping: the runs are saving. The same command resumes them.", file=sys.stderr)
        raise SystemExit(128 + number)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    (out / "logs").mkdir(parents=True, exist_ok=True)
    backend = on_ray(waiting, ray_address, cores_per_run) if ray_address else on_this_machine(waiting, slots)
    try:
        with filelock.FileLock(out / "logs" / ".lock", timeout=0), backend as futures:
            failures = watch(futures)
    except filelock.Timeout:
        raise UserError(f"another sweep is running in {out}: wait for it, or choose another --out") from None

    for job, problem in failures:
        print(f"failed: {job.folder.name}, {problem}\n  log: {job.log}", file=sys.stderr)
    print(f"{len(jobs) - len(failures)} of {len(jobs)} runs finished. Next: onefile-rl report {shlex.quote(str(out))}")
    return 1 if failures else 0

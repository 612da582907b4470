"""`onefile-rl sweep`: running a list of jobs, and showing how far they are."""

import contextlib
import shlex
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait

from tqdm import tqdm

from onefile_rl.errors import UserError
from onefile_rl.runs.folders import read_config, read_episodes
from onefile_rl.studies.backends import Place, open_backend
from onefile_rl.studies.job import Job

Futures = dict[Future[str | None], Job]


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


def sweep(jobs: list[Job], place: Place, dry_run: bool) -> int:
    """Returns the exit status."""
    out, waiting = jobs[0].folder.parent, [job for job in jobs if not job.is_finished()]
    print(f"{len(jobs)} runs in {out}: {len(jobs) - len(waiting)} finished, {len(waiting)} to run, {place}", flush=True)
    if apart := [job for job in waiting if "__code=" in job.folder.name]:
        print(f"Other code made {len(apart)} of these runs before. Those stay, and the new ones end in __code=...")
    if dry_run or not waiting:
        for job in waiting:
            print(shlex.join([sys.executable, str(job.script), *job.arguments()]))
        return 0
    with open_backend(out, place) as (submit, _):
        failures = watch({submit(job): job for job in waiting})
    for job, problem in failures:
        print(f"failed: {job.folder.name}, {problem}\n  log: {job.log}", file=sys.stderr)
    print(f"{len(jobs) - len(failures)} of {len(jobs)} runs finished. Next: onefile-rl report {shlex.quote(str(out))}")
    return 1 if failures else 0

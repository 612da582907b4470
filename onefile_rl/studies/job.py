"""One run of a sweep. This module is sent to Ray's nodes by value, so it imports nothing of ours."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

import filelock

# Runs a script, and sends it SIGTERM once its standard input closes. The system closes that pipe however the parent
# dies, so no run outlives its sweep or its Ray worker, and each saves before it goes. The pipe is moved off standard
# input first, since on Windows a read that waits there hangs `import numpy`.
LAUNCHER = """
import os, runpy, signal, sys, threading
pipe = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
threading.Thread(target=lambda: (os.read(pipe, 1), signal.raise_signal(signal.SIGTERM)), daemon=True).start()
sys.path[0] = sys.argv.pop(1)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclass
class Job:
    script: Path
    source: bytes  # As it was when the sweep began, so that editing the script changes no run.
    flags: list[str]
    folder: Path
    cwd: Path
    environ: dict[str, str] = field(default_factory=dict)  # Laid over that of the machine that runs it.
    package: Path | None = None  # A zip file of onefile_rl, for the flags that need it.

    @property
    def task(self) -> str:
        return self.flags[self.flags.index("--env-id") + 1]

    @property
    def seed(self) -> str:
        return self.flags[self.flags.index("--seed") + 1]

    @property
    def log(self) -> Path:
        return self.folder.parent / "logs" / self.folder.name / "output.log"

    @property
    def receipt(self) -> Path:
        """Holds the flags that the run was last finished with."""
        return self.log.with_name("flags.json")

    @property
    def stop_file(self) -> Path:
        """A file reaches the job on any node."""
        return self.log.with_name("stop")

    def ask_to_stop(self) -> None:
        self.stop_file.parent.mkdir(exist_ok=True)
        self.stop_file.touch()

    def is_finished(self) -> bool:
        """With other flags than last time, the script decides: it may extend the run, or refuse them."""
        same_flags = self.receipt.exists() and self.receipt.read_text() == json.dumps(self.flags)
        return same_flags and (self.folder / "summary.json").exists()

    def arguments(self) -> list[str]:
        return [*self.flags, "--resume" if (self.folder / "config.json").exists() else "--run-dir", str(self.folder)]


def run_job(job: Job, stop: threading.Event | None = None) -> str | None:
    """Start or resume the run, and wait for it. Returns what went wrong, if anything did."""
    if not job.log.parent.parent.is_dir():
        return f"its node cannot see {job.folder.parent}: --out must be on storage that all nodes share"
    if job.stop_file.exists():
        return "it was stopped"
    if job.folder.is_dir():  # When Ray retries, the last attempt may still be saving.
        with contextlib.suppress(OSError), filelock.FileLock(job.folder / ".lock", timeout=30):
            pass
    job.log.parent.mkdir(exist_ok=True)
    script = job.log.with_name(job.script.name)
    script.write_bytes(job.source)
    command = [sys.executable, "-u", "-c", LAUNCHER, str(job.script.parent), str(script), *job.arguments()]
    with job.log.open("ab") as log:
        cwd = job.cwd if job.cwd.is_dir() else None
        environ = os.environ | job.environ
        environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in (job.package, environ.get("PYTHONPATH")) if path)
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=cwd, env=environ, process_group=0
        )
        try:
            while process.poll() is None and not (stop and stop.is_set()) and not job.stop_file.exists():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
        finally:
            process.communicate()  # Closes the pipe, and waits.
    if process.returncode != 0 or not (job.folder / "summary.json").exists():
        last_lines = job.log.read_text(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"exit status {process.returncode}", *(line for line in last_lines if line[0].isalnum())])
    job.receipt.write_text(json.dumps(job.flags))
    return None

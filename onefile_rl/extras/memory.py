"""Memory is handed out as it is first touched, so without an estimate the kill would come hours into a run."""

import contextlib
import math
import os
import re
import time
from pathlib import Path

import filelock

from onefile_rl.errors import UserError
from onefile_rl.extras.console import say

SHARES = 64  # The runs of a sweep divide the memory into this many, each a lock file.
BESIDES = 5e8  # Bytes for torch, the envs and the networks.


def memory_limit(root: Path = Path("/")) -> float:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    if (root / "proc/self/cgroup").exists():  # A container or a Slurm job may limit any cgroup above this process.
        limits += map(int, re.findall(r"Max address space +(\d+)", (root / "proc/self/limits").read_text()))
        for name in re.findall(r"(?m)^\d+:(?:memory)?:/(.*)$", (root / "proc/self/cgroup").read_text()):
            for group in Path(name), *Path(name).parents:
                for file in group / "memory.max", "memory" / group / "memory.limit_in_bytes":
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return min(limits)


def require_memory(size: float, what: str, flag: str) -> None:
    if size > (limit := memory_limit()):
        raise UserError(f"{what} would take {size / 1e9:.1f} GB of memory, of {limit / 1e9:.1f}: lower {flag}")


def try_to_take(folder: Path, count: int) -> contextlib.ExitStack | None:
    with contextlib.ExitStack() as held, filelock.FileLock(folder / "choosing"):
        for share in range(SHARES):
            with contextlib.suppress(filelock.Timeout):
                held.enter_context(filelock.FileLock(folder / str(share), timeout=0))
                count -= 1
            if count == 0:
                return held.pop_all()
    return None


def wait_for_room(size: float) -> contextlib.AbstractContextManager[object]:
    """In a sweep, wait until the other runs leave this much. It is held until the result is closed."""
    folder = os.environ.get("ONEFILE_RL_MEMORY_SHARES")
    if not folder:
        return contextlib.nullcontext()
    count = min(SHARES, max(1, math.ceil(SHARES * (size + BESIDES) / memory_limit())))
    if not (held := try_to_take(Path(folder), count)):
        say(f"waiting until the sweep's other runs leave {(size + BESIDES) / 1e9:.1f} GB of memory")
    while not held:
        time.sleep(1)
        held = try_to_take(Path(folder), count)
    return held

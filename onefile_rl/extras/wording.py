"""Short messages in place of tracebacks, for failures that are no bug in anyone's code."""

import contextlib
import errno
import functools
import os
import pkgutil
import select
import signal
import sys
import threading
import traceback
from collections.abc import Iterator

from onefile_rl.errors import UserError
from onefile_rl.extras.console import silence


@contextlib.contextmanager
def explained(message: str, *other_libraries: str) -> Iterator[None]:
    """Turn an error into a short message, unless it came from the user's own code, whose traceback is needed."""
    packages = [
        sys.modules[name].__path__[0] + os.sep for name in ("gymnasium", "numpy", "importlib", *other_libraries)
    ]
    libraries = (*packages, os.path.dirname(__file__), pkgutil.__file__, functools.__file__, "<frozen")
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if error.__context__:
            frames += traceback.extract_tb(error.__context__.__traceback__)
        if isinstance(error, SyntaxError) or any(not frame.filename.startswith(libraries) for frame in frames):
            raise
        raise UserError(f"{message} ({type(error).__name__}: {error})") from error


def full_disk(error: BaseException | None) -> OSError | None:
    """torch.save hides one behind an obscure RuntimeError."""
    if isinstance(error, RuntimeError):
        error = error.__context__
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return error if isinstance(error, OSError) and is_full else None


@contextlib.contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        if not (cause := full_disk(error)):
            raise
        raise UserError(f"{cause.strerror}. The last checkpoint is good: free some space, then --resume") from error


def on_thread_error(failure: threading.ExceptHookArgs) -> None:
    if not full_disk(failure.exc_value):  # TensorBoard's thread hands that on to the main one, which reports it.
        threading.__excepthook__(failure)


@contextlib.contextmanager
def quiet_endings(user_error: type[ValueError]) -> Iterator[None]:
    """For a script's whole command line: Ctrl-C, and the loss of its terminal or pipe, are no crashes."""
    threading.excepthook = on_thread_error
    try:
        yield
    except user_error:
        sys.unraisablehook = lambda _: None  # A half-built renderer would add a traceback as it is collected.
        raise
    except RecursionError as error:
        if "JSON" not in str(error):
            raise
        sys.exit("error: a flag's JSON must be at most 32 levels deep")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EPIPE) or not stdout_is_gone():
            raise
        raise error.__context__ if isinstance(error.__context__, SystemExit) else SystemExit(143) from None
    finally:
        stdout_is_gone()


def stdout_is_gone() -> bool:
    try:
        sys.stdout.flush()
        if hasattr(select, "poll"):
            (watch := select.poll()).register(1, select.POLLERR | select.POLLHUP)
            if watch.poll(0):
                raise BrokenPipeError
    except OSError:
        silence(sys.stdout)
        return True
    return False

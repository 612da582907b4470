"""Printing during a run, which must go on if its terminal is gone."""

import os
import signal
import sys
from typing import TextIO

from tqdm import tqdm


def say(text: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """Losing the reader of a pipe asks the run to stop, as SIGTERM does."""
    stream = stream or sys.stdout
    try:
        with tqdm.external_write_mode(stream):  # Keeps clear of the progress bar.
            print(text, file=stream, end=end, flush=True)
    except OSError as error:
        silence(stream)
        if isinstance(error, BrokenPipeError):
            signal.raise_signal(signal.SIGTERM)


def silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)

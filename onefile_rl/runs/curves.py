"""Reading a run's evaluations back from its TensorBoard files."""

import struct
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

Points = dict[int, float]  # From step to value.


def records(path: Path) -> Iterator[bytes]:
    """TensorBoard's own reader checks every record's sum in Python, which takes seconds for each run."""
    content, start = path.read_bytes(), 0
    while start + 12 <= len(content):
        (length,) = struct.unpack_from("<Q", content, start)  # Then a checksum, the record, and another checksum.
        yield content[start + 12 : start + 12 + length]
        start += length + 16


def read_evaluations(folder: Path) -> dict[str, Points]:
    """Each curve under eval/. Where a resumed run did steps again, its points replace the earlier ones."""
    curves: dict[str, Points] = {}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        for record in (record for record in records(path) if b"eval/" in record):
            try:
                event = Event.FromString(record)
            except DecodeError:  # A kill may have left half of one.
                break
            for value in (value for value in event.summary.value if value.tag.startswith("eval/")):
                points = curves.setdefault(value.tag, {})
                while points and next(reversed(points)) >= event.step:
                    points.popitem()
                points[event.step] = value.simple_value
    return curves

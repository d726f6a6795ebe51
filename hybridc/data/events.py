"""The in-memory representation of events, and the error type of the readers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from hybridc.errors import Diagnostic, InputError

EVENTS = np.dtype([("t", np.int64), ("x", np.int16), ("y", np.int16), ("p", np.int8)])
CHUNK_EVENTS = 1 << 18

Size = tuple[int, int]
"""Height and width."""
Progress = Callable[[str, int, int], None]
"""A callback that receives a description, the completed count and the total count."""


class SizedEvents(np.ndarray):
    """An event array that carries its file's sensor size, also through slicing and masking."""

    sensor: Size | None = None

    def __array_finalize__(self, source: object) -> None:
        self.sensor = getattr(source, "sensor", None)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key] if isinstance(key, str) else super().__getitem__(key)


def attach_sensor_size(events: np.ndarray, sensor: Size | None) -> np.ndarray:
    """Return a view of the events that carries the sensor size.

    Args:
        events: An `EVENTS` array of shape (events,).
        sensor: The height and width, or None to return `events` unchanged.
    """
    if sensor is None:
        return events
    sized_events = events.view(SizedEvents)
    sized_events.sensor = sensor
    return sized_events


class EventFormatError(Exception):
    """Invalid event data, raised by code that lacks the file name. `attach_file_context` adds the name."""

    def __init__(self, cause: str, remedy: str, line: int | None = None) -> None:
        self.cause, self.remedy, self.line = cause, remedy, line


@contextmanager
def attach_file_context(name: str | PathLike[str]) -> Iterator[None]:
    """Convert an `EventFormatError` in the block to an `InputError` for the file or recording `name`."""
    try:
        yield
    except EventFormatError as error:
        raise InputError(Diagnostic(error.cause, error.remedy, name, error.line)) from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open the UTF-8 text file `path`, and convert a decoding error in the block to an `InputError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        remedy = "It may be UTF-16 or in a Windows code page. Save it as UTF-8 (in Excel, as CSV UTF-8)."
        raise InputError(Diagnostic("the file is not UTF-8 text", remedy, path)) from None


def make_truncation_error(position: str) -> EventFormatError:
    """Build the error for a file that ends at `position`, a phrase such as "within an event"."""
    return EventFormatError(
        f"the file ends {position}", "It is truncated or has another format. Copy or export it again."
    )


def make_events(t: np.ndarray, x: np.ndarray, y: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Build an `EVENTS` array from its columns.

    Args:
        t: Timestamps in µs, of shape (events,).
        x: Pixel columns, of shape (events,).
        y: Pixel rows, of shape (events,).
        p: Polarities, of shape (events,); 1 is ON.
    """
    events = np.empty(len(t), EVENTS)
    events["t"], events["x"], events["y"], events["p"] = t, x, y, p
    return events


def join_events(chunks: list[np.ndarray]) -> np.ndarray:
    """Concatenate `chunks`, a list of `EVENTS` arrays. A single chunk is returned without a copy."""
    if len(chunks) == 1:
        return chunks[0]
    # Concatenate as bytes: NumPy copies structured arrays field by field, many times slower.
    return np.concatenate([np.empty(0, np.uint8), *(chunk.view(np.uint8) for chunk in chunks)]).view(EVENTS)


def compute_extent(events: np.ndarray) -> Size:
    """Return the smallest height and width that contain all `events`."""
    return int(events["y"].max(initial=0)) + 1, int(events["x"].max(initial=0)) + 1


def are_outliers_rare(outlier_count: int, event_count: int) -> bool:
    """Return whether the events outside the sensor are rare enough to be noise rather than a wrong sensor size.

    Args:
        outlier_count: The number of events outside the sensor.
        event_count: The total number of events.
    """
    return outlier_count <= min(max(3, event_count // 1000), event_count // 20)

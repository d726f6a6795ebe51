"""The result type of the readers, and utilities that the binary formats share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hybridc.data.events import CHUNK_EVENTS, EventFormatError, Size, make_events, make_truncation_error
from hybridc.data.parsing.columns import TableDecoder
from hybridc.errors import HybridcError
from hybridc.spec.data import MAX_SENSOR_SIDE

LazyArray = Any
"""An object with a shape, a dtype and slicing: a NumPy array, a memory map or an h5py dataset."""

MAX_HEADER_LINE_BYTES = 1 << 16
CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


@dataclass(frozen=True)
class Decoder:
    """The metadata and the event iterator of one open file."""

    format: str
    size: Size | None
    iterate_chunks: Callable[[], Iterator[np.ndarray]]
    """Yields the events in file order, with their raw timestamps."""
    wrap_periods_us: tuple[int, ...] = ()
    """The periods after which those timestamps may wrap around."""
    table_decoder: TableDecoder | None = None
    """For text and array files, the decoder that determines the time unit and column order."""

    def __post_init__(self) -> None:
        if self.size and not 1 <= min(self.size) <= max(self.size) <= MAX_SENSOR_SIDE:
            cause = f"the file specifies a sensor of {self.size[1]}x{self.size[0]}"
            raise EventFormatError(cause, f"Each side must be from 1 to {MAX_SENSOR_SIDE} pixels. Export it again.")


def make_format_error(format_name: str, reason: str) -> EventFormatError:
    """Build the error for a file that is not in the format `format_name`; `reason` describes the mismatch."""
    return EventFormatError(f"not a valid {format_name} file: {reason}", "Check the file's source and extension.")


def read_text_header(path: Path, line_prefix: bytes, end_line: bytes) -> tuple[str, int]:
    """Read the text header of a binary file.

    Args:
        path: The file.
        line_prefix: The bytes that each header line starts with.
        end_line: The line that terminates the header, if it is present.

    Returns:
        The header, and its length in bytes.
    """
    lines = []
    with path.open("rb") as file:
        # The first event may begin with the prefix too, but does not continue as text.
        while (line := file.readline(MAX_HEADER_LINE_BYTES)).startswith(line_prefix) and not CONTROL_BYTE.search(line):
            if not line.endswith(b"\n"):
                if len(line) > 8:
                    raise make_truncation_error("within its header")
                break
            lines.append(line)
            if line.strip() == end_line:
                break
    header = b"".join(lines)
    return header.decode("latin-1"), len(header)


def check_record_alignment(byte_count: int, record_size: int) -> None:
    """Raise a truncation error unless `byte_count` is a multiple of `record_size`."""
    if byte_count % record_size:
        raise make_truncation_error(f"within an event, after {byte_count % record_size} of its {record_size} bytes")


def iterate_records(path: Path, offset: int, dtype: np.dtype, block_size: int = CHUNK_EVENTS) -> Iterator[np.ndarray]:
    """Yield the fixed-size records of a file in blocks.

    Args:
        path: The file.
        offset: The byte offset of the first record.
        dtype: The record type.
        block_size: The maximum number of records in a block.
    """
    check_record_alignment(path.stat().st_size - offset, dtype.itemsize)
    with path.open("rb") as file:
        file.seek(offset)
        while block := file.read(block_size * dtype.itemsize):
            yield np.frombuffer(block, dtype)


@contextmanager
def translate_library_errors(
    format_name: str, remedy: str = "It is corrupt or truncated. Copy it again."
) -> Iterator[None]:
    """Convert any exception of a decoding library to an `EventFormatError`.

    It catches `BaseException`, from which Rust panics derive.

    Args:
        format_name: The format, for the error message.
        remedy: The remedy to report.
    """
    try:
        yield
    except (EventFormatError, HybridcError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:
        raise EventFormatError(f"cannot be read as {format_name}: {error}", remedy) from None


def select_camera_path(names: list[str], camera: str | None) -> str:
    """Select one camera's HDF5 path or ROS topic.

    Args:
        names: The paths or topics that contain events.
        camera: A substring of the requested name, or None to require a single camera.
    """
    path_component = f"/{(camera or '').strip('/')}/"
    exact_matches = [name for name in names if f"/{name.strip('/')}/" == path_component]
    component_matches = [name for name in names if path_component in f"/{name}/"]
    substring_matches = [name for name in names if (camera or "") in name]
    matches = exact_matches or component_matches or substring_matches
    # A dataset may mix files with one unnamed camera and files with several cameras.
    if len(matches) == 1 or (len(names) == 1 and not re.search(r"left|right|\d", names[0])):
        return (matches or names)[0]
    cause = f"the file contains events in {', '.join(names)[:400]}"
    cause += f", and {camera!r} does not select exactly one" if camera else ""
    raise EventFormatError(cause, f"Select one with data.camera (--camera), as in {names[0]}.")


def open_with_faery(path: Path, format_name: str, **options: Any) -> Decoder:
    """Open a file with faery's decoder.

    Args:
        path: The file.
        format_name: The format, for error messages.
        options: Keyword arguments of faery's decoder.
    """
    try:
        import faery
    except ImportError as error:
        remedy = "Run: pip install faery. If it has no build for this machine, convert the file to HDF5 or NumPy."
        raise EventFormatError(f"reading {format_name} needs the package faery: {error}", remedy) from None

    fallback_size = (MAX_SENSOR_SIDE, MAX_SENSOR_SIDE)
    with translate_library_errors(format_name):
        stream = faery.file_decoder.Decoder(path, dimensions_fallback=fallback_size, **options)
    width, height = stream.dimensions()

    def iterate_chunks() -> Iterator[np.ndarray]:
        with translate_library_errors(format_name):
            for packet in stream:
                yield make_events(packet["t"], packet["x"], packet["y"], packet["on"])

    return Decoder(format_name, None if (height, width) == fallback_size else (height, width), iterate_chunks)

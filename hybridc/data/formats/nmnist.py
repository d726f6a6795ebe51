"""Reader for N-MNIST's and N-Caltech101's 5-byte events: x, y, 1 polarity bit and 23 time bits, big-endian.

SLAYER's .bs2 files are the same without overflow markers, and in its .bs1 files x takes the first two bytes.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from hybridc.data.events import EventFormatError, make_events
from hybridc.data.formats.base import Decoder, check_record_alignment, iterate_records, make_format_error
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.spec.data import MAX_SENSOR_SIDE

RECORD = np.dtype([("x", "u1"), ("packed_fields", ">u4")])
TIME_BITS = 23
OVERFLOW_ROW, OVERFLOW_US = 240, 1 << 13


def open_bin(path: Path, options: ReaderOptions) -> Decoder:
    """Open the N-MNIST file `path`. The reader `options` do not apply."""
    return _build_decoder(lambda: iterate_records(path, 0, RECORD))


def open_slayer(path: Path, options: ReaderOptions) -> Decoder:
    """Open the SLAYER file `path`. The reader `options` do not apply."""

    def iterate_chunks() -> Iterator[np.ndarray]:
        for block in iterate_records(path, 0, RECORD):
            events = _decode_records(block)
            if path.suffix.lower() == ".bs1":
                if events["x"].max() >= MAX_SENSOR_SIDE >> 8:
                    raise make_format_error(".bs1", f"it has channels beyond {MAX_SENSOR_SIDE - 1}")
                events["x"], events["y"] = events["x"] << 8 | events["y"], 0
            yield events

    return Decoder("SLAYER", None, iterate_chunks, (1 << TIME_BITS,))


def _decode_records(block: np.ndarray) -> np.ndarray:
    packed_fields = block["packed_fields"].astype(np.uint32)
    return make_events(
        packed_fields & (1 << TIME_BITS) - 1, block["x"], packed_fields >> 24, packed_fields >> TIME_BITS & 1
    )


def open_bytes(content: bytes) -> Decoder:
    """Open the `content` of an N-MNIST file that was read from an archive."""
    if not content:
        raise EventFormatError("the file is empty", "Download the archive again.")
    check_record_alignment(len(content), RECORD.itemsize)
    return _build_decoder(lambda: [np.frombuffer(content, RECORD)])


def _build_decoder(iterate_blocks: Callable[[], Iterable[np.ndarray]]) -> Decoder:
    def iterate_chunks() -> Iterator[np.ndarray]:
        overflow_count = 0
        for block in iterate_blocks():
            events = _decode_records(block)
            is_overflow_marker = events["y"] == OVERFLOW_ROW
            if overflow_count or is_overflow_marker.any():
                events["t"] += (overflow_count + is_overflow_marker.cumsum()) * OVERFLOW_US
                overflow_count += int(is_overflow_marker.sum())
                events = events[~is_overflow_marker]
            yield events

    return Decoder("N-MNIST", None, iterate_chunks, (1 << TIME_BITS,))

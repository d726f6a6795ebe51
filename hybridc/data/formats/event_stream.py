"""Reader for the Event Stream format (.es)."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from hybridc.data.events import make_truncation_error
from hybridc.data.formats.base import Decoder, open_with_faery
from hybridc.data.parsing.columns import ReaderOptions

HEADER_BYTES, TYPE_BYTE, DVS_TYPE = 20, 15, 1
EVENT_BYTES, OVERFLOW_US = 5, 127
PARTIAL_EVENT = re.compile(rb"\xff*[^\xfe\xff].{0,3}", re.DOTALL)


def open_es(path: Path, options: ReaderOptions) -> Decoder:
    """Open the Event Stream file `path`. The reader `options` do not apply."""
    decoder = open_with_faery(path, "Event Stream", file_type="es")

    # faery ignores a truncated last event, so account for every byte: five per event, and one per 127 µs of gap.
    def iterate_chunks() -> Iterator[np.ndarray]:
        byte_count, previous_us = HEADER_BYTES, 0
        for events in filter(len, decoder.iterate_chunks()):
            overflow_counts = np.diff(events["t"], prepend=previous_us) // OVERFLOW_US
            byte_count += EVENT_BYTES * len(events) + int(overflow_counts.sum())
            previous_us = events["t"][-1]
            yield events
        with path.open("rb") as file:
            if file.read(HEADER_BYTES)[TYPE_BYTE] == DVS_TYPE:
                file.seek(byte_count)
                if PARTIAL_EVENT.fullmatch(file.read()):
                    raise make_truncation_error("within an event")

    return replace(decoder, iterate_chunks=iterate_chunks)

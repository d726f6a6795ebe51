"""The event cache: decoded recordings in one memory-mapped file, at 8 bytes per event.

Each recording has three planes: uint32 µs since its first event, uint16 x, and uint16 2 * y + polarity. The file ends
with an index, the recording count and the checksum of both. The index has a checksum for each recording, which is
verified on first use. The content does not depend on the input size or time step, so all trials share it.
"""

import hashlib
import logging
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from filelock import FileLock
from xxhash import xxh3_64, xxh3_64_intdigest

from hybridc.data.events import Size, compute_extent, join_events
from hybridc.data.formats import Recording
from hybridc.data.transforms.cleaning import Cleaner, CleanRule
from hybridc.data.transforms.spatial import encode_rows
from hybridc.errors import Diagnostic, InputError
from hybridc.files import get_cache_directory, write_atomically

CACHE_VERSION = 3
"""Increment it when the layout changes, or when a reader, the cleaning or the simulator produces different events."""
MAX_SELECTIONS = 8
"""The number of stores kept for one dataset. Adding or removing a recording creates a new one."""
MAX_SPAN_US = (1 << 32) - 2
BUFFERED_EVENT_COUNT = 1 << 21  # Bounds the memory for sorting and writing a long recording.
COPY_BYTES = 1 << 20
INDEX_DTYPE = np.dtype(
    [
        ("count", "i8"),  # The event count after cleaning.
        # The fields up to "time_unit" describe the recording before cleaning.
        ("first_time_us", "i8"),
        ("duration_us", "i8"),
        ("sensor_size", "i8", 2),
        ("extent", "i8", 2),
        ("hash", "u8"),
        ("time_unit", "U2"),
        ("outlier_count", "i8"),
        ("hot_pixels", "i8"),
        ("hot_events", "i8"),
        ("burst_events", "i8"),
        ("checksum", "u8"),  # Covers the three planes.
    ]
)

logger = logging.getLogger(__name__)


class DecodedRecording(NamedTuple):
    """A recording's events, either in memory or as a file that is read on demand."""

    name: str
    source: np.ndarray | Recording
    size: Size | None

    def iterate_chunks(self, buffer_size: int = BUFFERED_EVENT_COUNT) -> Iterator[np.ndarray]:
        """Yield non-empty chunks in time order, buffering at least `buffer_size` events of a file for sorting."""
        return self.source.chunks(buffer_size) if isinstance(self.source, Recording) else filter(len, [self.source])

    def read(self) -> np.ndarray:
        """Return all events in time order, as one `EVENTS` array."""
        return join_events(list(self.iterate_chunks()))


class EventStore:
    """Read access to a cache file.

    Args:
        file: The open cache file.
        repair: Returns a rebuilt store; called if a recording is corrupt.

    Raises:
        ValueError: If the index is corrupt.
    """

    def __init__(self, file: IO[bytes], repair: "Callable[[], EventStore] | None" = None) -> None:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        recording_count, checksum = (int.from_bytes(field, "little") for field in (buffer[-16:-8], buffer[-8:]))
        index_offset = len(buffer) - 16 - recording_count * INDEX_DTYPE.itemsize
        if (
            index_offset < 0
            or not recording_count
            or xxh3_64_intdigest(memoryview(buffer)[index_offset:-8]) != checksum
        ):
            raise ValueError("the index does not match its checksum")
        # Copy the index, so that later changes to the file cannot bypass verification.
        self.index = np.frombuffer(buffer[index_offset:-16], INDEX_DTYPE)
        self._starts = [0, *self.index["count"].cumsum().tolist()]
        if 8 * self._starts[-1] != index_offset:
            raise ValueError("the index does not match the events")
        self._uint32_view, self._uint16_view = np.frombuffer(buffer, np.uint32), np.frombuffer(buffer, np.uint16)
        self._path, self._repair = file.name if repair else get_cache_directory("events"), repair
        self._is_verified = [False] * recording_count

    def get_planes(self, recording_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return views of one recording's planes.

        Args:
            recording_index: The recording's position in the store.

        Returns:
            The uint32 µs since the first event, the uint16 x and the uint16 2 * y + polarity, each of shape (events,).
        """
        if not (self._is_verified[recording_index] or self._verify_recording(recording_index)):
            self._remap_repaired_file()
        start = self._starts[recording_index]
        event_count = self._starts[recording_index + 1] - start
        x_offset = 4 * start + 2 * event_count
        return (
            self._uint32_view[2 * start : x_offset // 2],
            self._uint16_view[x_offset : x_offset + event_count],
            self._uint16_view[x_offset + event_count : x_offset + 2 * event_count],
        )

    def verify_recordings(self) -> bool:
        """Return whether all recordings match their checksums."""
        return all(map(self._verify_recording, range(len(self.index))))

    def _verify_recording(self, recording_index: int) -> bool:
        content = self._uint32_view[2 * self._starts[recording_index] : 2 * self._starts[recording_index + 1]]
        expected_checksum = int(self.index["checksum"][recording_index])
        self._is_verified[recording_index] = xxh3_64_intdigest(content.data) == expected_checksum
        return self._is_verified[recording_index]

    def _remap_repaired_file(self) -> None:
        new_store = self._repair() if self._repair else None
        if new_store is None or new_store.index.tobytes() != self.index.tobytes() or not new_store.verify_recordings():
            cause = "this event cache is corrupt, and the same events could not be decoded again"
            remedy = "Repeat the command. If the error persists, check the disk."
            raise InputError(Diagnostic(cause, remedy, self._path))
        self._uint32_view, self._uint16_view = new_store._uint32_view, new_store._uint16_view
        self._is_verified = new_store._is_verified


def open_cached_store(
    dataset: str,
    selection: str,
    fingerprint: str,
    decode: Callable[[], Iterable[DecodedRecording]],
    clean_rule: CleanRule,
) -> EventStore:
    """Open the cached store of a selection of recordings. It is rebuilt if it is missing, outdated or corrupt.

    Args:
        dataset: Identifies the dataset.
        selection: Identifies the subset of its recordings.
        fingerprint: A value that changes whenever the content of the recordings changes.
        decode: Returns the recordings, for rebuilding.
        clean_rule: The cleaning rule to apply.
    """
    digests = map(_compute_digest, (dataset, f"{clean_rule} {selection}", fingerprint))
    path = get_cache_directory("events") / f"{'-'.join(digests)}.v{CACHE_VERSION}"
    rebuild = partial(_rebuild_store, path, decode, clean_rule)
    with suppress(OSError, ValueError), path.open("rb") as file:
        return EventStore(file, rebuild)
    return rebuild()


def _rebuild_store(path: Path, decode: Callable[[], Iterable[DecodedRecording]], clean_rule: CleanRule) -> EventStore:
    """Write the store at `path`, unless another process has done so while this one waited for the lock."""
    dataset_digest, selection_digest, _ = path.name.split("-")
    directory, prefix = path.parent, f"{dataset_digest}-{selection_digest}"
    rebuild = partial(_rebuild_store, path, decode, clean_rule)
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / f"{prefix}.lock"):
        with suppress(OSError, ValueError), path.open("rb") as file:
            if (store := EventStore(file, rebuild)).verify_recordings():
                return store
        if path.exists():
            logger.warning("The event cache %s is corrupt. Decoding its recordings again.", path)
        with suppress(OSError):  # Another process may remove these files concurrently or, on Windows, have one mapped.
            for stale_path in directory.glob(f"*{prefix}-*"):
                stale_path.unlink()
            sibling_paths = sorted(
                directory.glob(f"{dataset_digest}-*.v*"), key=lambda sibling_path: -sibling_path.stat().st_mtime
            )
            for rank, sibling_path in enumerate(sibling_paths, 1):
                if rank >= MAX_SELECTIONS or sibling_path.suffix != path.suffix:
                    sibling_path.unlink()
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as output:
            _write_store(output, decode(), clean_rule)
        with path.open("rb") as file:
            return EventStore(file, rebuild)


def create_temporary_store(recordings: Iterable[DecodedRecording], clean_rule: CleanRule) -> EventStore:
    """Create a store that is deleted with its last reference, for recordings whose changes cannot be detected.

    Args:
        recordings: The recordings to store.
        clean_rule: The cleaning rule to apply.
    """
    directory = get_cache_directory("events")
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        _write_store(file, recordings, clean_rule)
        file.flush()
        return EventStore(file)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _write_store(file: IO[bytes], recordings: Iterable[DecodedRecording], clean_rule: CleanRule) -> None:
    index = [_RecordingWriter(recording).write(file, clean_rule) for recording in recordings]
    trailer = np.array(index, INDEX_DTYPE).tobytes() + len(index).to_bytes(8, "little")
    file.write(trailer + xxh3_64_intdigest(trailer).to_bytes(8, "little"))


class _RecordingWriter:
    """Writes a recording of any size in constant memory."""

    def __init__(self, recording: DecodedRecording) -> None:
        self.recording = recording
        self.first_time_us: int | None = None
        self.duration_us = self.hash = 0
        self.extent = (1, 1)

    def write(self, file: IO[bytes], clean_rule: CleanRule) -> tuple:
        """Clean the recording with `clean_rule`, append its planes to `file`, and return its index row."""
        cleaner, checksum, event_count = Cleaner(clean_rule), xxh3_64(), 0
        with _create_spool_file() as x_plane, _create_spool_file() as row_plane:
            for events in cleaner.clean(self._iterate_chunks()):
                times = (events["t"] - self.first_time_us).astype(np.uint32).data
                checksum.update(times)
                file.write(times)
                x_plane.write(events["x"].astype(np.uint16).data)
                row_plane.write(encode_rows(events).data)
                event_count += len(events)
            for plane in x_plane, row_plane:
                plane.seek(0)
                while block := plane.read(COPY_BYTES):
                    checksum.update(block)
                    file.write(block)
        source, sensor_size = self.recording.source, self.recording.size or (0, 0)
        unit, outlier_count = (source.time_unit, source.outlier_count) if isinstance(source, Recording) else ("us", 0)
        removal_counts = outlier_count, len(cleaner.hot_pixels), cleaner.hot_event_count, cleaner.burst_event_count
        metadata = self.first_time_us or 0, self.duration_us, sensor_size, self.extent, self.hash, unit or "us"
        return event_count, *metadata, *removal_counts, checksum.intdigest()

    def _iterate_chunks(self) -> Iterator[np.ndarray]:
        for events in self.recording.iterate_chunks():
            self.first_time_us = int(events["t"][0]) if self.first_time_us is None else self.first_time_us
            self.duration_us = int(events["t"][-1]) - self.first_time_us
            if self.duration_us > MAX_SPAN_US:
                cause = f"the recording lasts over {MAX_SPAN_US / 6e7:.1f} minutes, the limit in a dataset"
                remedy = "Split it into shorter recordings, or check data.time_unit."
                raise InputError(Diagnostic(cause, remedy, self.recording.name))
            height, width = compute_extent(events)
            self.extent = max(self.extent[0], height), max(self.extent[1], width)
            self.hash = (self.hash + _hash_events(events, self.first_time_us)) % (1 << 64)
            yield events


def _create_spool_file() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(8 * BUFFERED_EVENT_COUNT)


def _hash_events(events: np.ndarray, first_time_us: int) -> int:
    """Return a sum of per-event hashes, which is independent of the clock's origin, the chunking and the order of ties.

    Runs store this value, so it must never change.
    """
    words = (events["t"] - first_time_us).view(np.uint64) << np.uint64(32)
    words |= events["x"].astype(np.uint32) << np.uint32(16) | encode_rows(events)
    words += np.uint64(1)
    for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:  # The SplitMix64 constants.
        words ^= words >> np.uint64(30)
        words *= np.uint64(multiplier)
    return int((words ^ words >> np.uint64(31)).sum())

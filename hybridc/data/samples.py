"""Decoding of recordings, and their division into the labeled samples that the task defines."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from hybridc.data.datasets.catalog import Entry
from hybridc.data.events import EventFormatError, Progress
from hybridc.data.labelling import Labeller, RecordingInfo
from hybridc.data.parsing.timestamps import compute_time_origins
from hybridc.data.store import EventStore
from hybridc.data.transforms.cleaning import get_clean_rule
from hybridc.data.transforms.spatial import get_declared_sensor_size
from hybridc.spec.data import DataSpec
from hybridc.spec.model import InputSpec

if TYPE_CHECKING:
    from hybridc.spec import Spec

DURATION_CHECK_MIN_EVENTS = 100
SAMPLE_DTYPE = np.dtype(
    [
        ("recording", "i8"),  # index into the store
        ("start", "f8"),  # all times are in µs, relative to the recording's first event
        ("end", "f8"),
        ("segment_start", "f8"),  # events from here to `end` are attributed to this sample, even outside its window
        ("sensor", "i8", 2),  # (height, width), or zeros if it is not declared
    ]
)


def compute_start_times(
    first_us: np.ndarray, input_spec: InputSpec, data: DataSpec, latest_start_us: float | None = None
) -> np.ndarray:
    """Return the start time of each recording in µs, in its time base, of shape (recordings,).

    Args:
        first_us: The timestamp of each recording's first event, of shape (recordings,).
        input_spec: The `input` section of the spec.
        data: The `data` section of the spec.
        latest_start_us: The maximum time from start to first event in a run's training data. `data.latest_start_ms`
            overrides it. A recording with a much later first event is assumed to have a free-running clock, and
            starts at that event.
    """
    window_us = input_spec.steps * input_spec.dt_ms * 1000
    starts_us = compute_time_origins(first_us, data, window_us)
    if data.latest_start_ms is not None:
        latest_start_us = data.latest_start_ms * 1000
    if latest_start_us is None or data.time_origin != "auto":
        return starts_us
    threshold_us = 2 * latest_start_us + max(window_us / 10, input_spec.dt_ms * 1000)
    return np.where(first_us > threshold_us, first_us, starts_us)


def build_empty_window_error(
    event_count: int, first_us: float, last_us: float, end_us: float, data: DataSpec
) -> EventFormatError:
    """Return the error for a recording without events in its window. Times are relative to the recording's start.

    Args:
        event_count: The number of events in the recording.
        first_us: The time of the first event.
        last_us: The time of the last event.
        end_us: The end of the window, or infinity for a stream.
        data: The `data` section of the spec, whose `start_ms` is the start of the window.
    """
    window = f"from {data.start_ms:g} " + (f"to {end_us / 1000:g} ms" if math.isfinite(end_us) else "ms on")
    event_range = f"{first_us / 1000:g} to {last_us / 1000:g} ms"
    remedy = (
        "If the timestamps have an offset, set data.time_origin=first_event. Otherwise check data.start_ms, "
        "data.time_unit and the input's duration, or set data.allow_empty_windows=true."
    )
    return EventFormatError(
        f"the window {window} contains none of its {event_count:,} events, at {event_range}", remedy
    )


def check_duration(duration_us: float, event_count: float, input_spec: InputSpec) -> None:
    """Raise EventFormatError if many events all fall into one step, which indicates too small a `data.time_unit`.

    Args:
        duration_us: The time from the recording's first event to its last.
        event_count: The number of events in the recording.
        input_spec: The `input` section of the spec.
    """
    is_single_step = 0 < duration_us < input_spec.dt_ms * 1000
    if event_count >= DURATION_CHECK_MIN_EVENTS and is_single_step and (input_spec.frames or input_spec.steps) > 2:
        raise EventFormatError(
            f"all its {event_count:,.0f} events fall within {duration_us:,.0f} µs, into one step of "
            f"{input_spec.dt_ms:g} ms",
            "If its timestamps are not in µs, set data.time_unit (--time-unit), or reduce input.dt_ms.",
        )


def hash_text(text: str) -> str:
    """Return a 64-bit hash in hexadecimal that is stable across processes.

    Args:
        text: The string to hash.
    """
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


class DecodedRecordings:
    """Catalog entries together with the store that contains their events.

    Args:
        entries: The entries, in the order of `store.index`.
        store: The decoded events.
        simulation_id: The catalog's `identity` if it is simulated, and None otherwise.
    """

    def __init__(self, entries: list[Entry], store: EventStore, simulation_id: str | None) -> None:
        self.entries, self.store, self._simulation_id = entries, store, simulation_id
        self.index_by_name = {entry.name: index for index, entry in enumerate(entries)}

    @cached_property
    def hashes(self) -> list[str]:
        """The content hash of each recording, which is equal for duplicates.

        Simulated and empty recordings are hashed by name, since they can be equal without being duplicates.
        """
        return [
            f"{value:016x}" if value and not self._simulation_id else hash_text(f"{self._simulation_id} {entry.name}")
            for entry, value in zip(self.entries, self.store.index["hash"].tolist(), strict=True)
        ]


@dataclass(frozen=True)
class Samples:
    """A set of samples, sorted by recording and time."""

    recordings: DecodedRecordings
    table: np.ndarray
    """Structured array of `SAMPLE_DTYPE`, of shape (samples,)."""
    labels: np.ndarray
    """The result of `Labeller.stack_labels`, of shape (samples, ...)."""
    is_timed: bool
    """Whether the samples are windows that end at the timestamps of their labels."""
    is_partial: bool = False
    """Whether their recordings also have samples in other splits."""

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def entries(self) -> list[Entry]:
        """The catalog entry of each sample's recording."""
        return [self.recordings.entries[index] for index in self.table["recording"].tolist()]

    @cached_property
    def hashes(self) -> list[str]:
        """The hash of each sample's recording."""
        return [self.recordings.hashes[index] for index in self.table["recording"].tolist()]

    @property
    def class_indices(self) -> np.ndarray | None:
        """The labels, of shape (samples,), if they are class indices, and None otherwise."""
        return self.labels if self.labels.ndim == 1 and self.labels.dtype.kind == "i" else None

    def select(self, mask: np.ndarray, *, is_partial: bool = False) -> "Samples":
        """Return a subset of the samples.

        Args:
            mask: Boolean array of shape (samples,).
            is_partial: Whether other samples of the same recordings are assigned to another split.
        """
        is_partial = self.is_partial or is_partial
        return Samples(self.recordings, self.table[mask], self.labels[mask], self.is_timed, is_partial)


Selection = list[Entry] | Samples
"""Entire recordings, which may not be decoded yet, or samples."""


class Sampler:
    """Builds samples from catalog entries. Recordings are decoded lazily, and the results are reused.

    Args:
        spec: The spec that defines the input window, the sensor and the cleaning rule.
        labeller: Provides the catalog and the labels.
        progress: Callback for decoding progress.
    """

    def __init__(self, spec: "Spec", labeller: Labeller, progress: Progress | None) -> None:
        self.spec, self.labeller, self.catalog, self.progress = spec, labeller, labeller.catalog, progress
        self.latest_start_us: int | None = None
        """Passed to `compute_start_times`."""
        self._decoded_recordings: list[DecodedRecordings] = []

    def find_decoded(self, entries: list[Entry]) -> DecodedRecordings | None:
        """Return a previous result of `decode_recordings` that includes all `entries`, or None if there is none.

        Args:
            entries: The recordings to look up.
        """
        for recordings in self._decoded_recordings:
            if all(entry.name in recordings.index_by_name for entry in entries):
                return recordings
        return None

    def decode_recordings(self, entries: list[Entry]) -> DecodedRecordings:
        """Return decoded recordings that include `entries`, and possibly others.

        Args:
            entries: The recordings to decode, unless a previous call has included all of them.
        """
        if (recordings := self.find_decoded(entries)) is None:
            store = self.catalog.decode_recordings(entries, get_clean_rule(self.spec.data), self.progress)
            simulation_id = self.catalog.identity if self.catalog.is_simulated else None
            recordings = DecodedRecordings(entries, store, simulation_id)
            self._decoded_recordings.append(recordings)
        return recordings

    def build_samples(self, selection: Selection) -> Samples:
        """Return the samples of a selection.

        Args:
            selection: Entries, which are decoded and labeled, or samples, which are returned unchanged.
        """
        if isinstance(selection, Samples):
            return selection
        spec, recordings = self.spec, self.decode_recordings(selection)
        window_us = spec.input.steps * spec.input.dt_ms * 1000
        index = recordings.store.index
        dataset_extent = tuple(index["extent"].max(0).tolist())
        default_sensor = get_declared_sensor_size(None, spec) or (
            dataset_extent if self.catalog.has_single_sensor else None
        )
        recording_indices = [recordings.index_by_name[entry.name] for entry in selection]
        starts_us = (
            compute_start_times(index["first_time_us"], spec.input, spec.data, self.latest_start_us)
            - index["first_time_us"]
        )
        index_columns = (
            index[name][recording_indices].T for name in ("first_time_us", "duration_us", "sensor_size", "extent")
        )
        columns = np.vstack([recording_indices, starts_us[recording_indices], *index_columns]).tolist()

        rows, labels, is_timed = [], [], False
        for entry, recording_index, start_us, first_us, duration_us, sensor_height, sensor_width, height, width in zip(
            selection, *columns, strict=True
        ):
            sensor = (sensor_height, sensor_width) if sensor_height else default_sensor
            info = RecordingInfo(first_us, first_us + duration_us, sensor, (height, width), dataset_extent)
            previous_end_us = 0
            for sample in self.labeller.build_samples(entry, info):
                if sample.end_us is None:
                    times_us = start_us, duration_us + 1, 0
                elif sample.start_us is None:
                    end_us, is_timed = sample.end_us - first_us, True
                    times_us = end_us - window_us, end_us, previous_end_us
                    previous_end_us = end_us
                else:
                    times_us = sample.start_us - first_us, sample.end_us - first_us, sample.start_us - first_us
                rows.append((recording_index, *times_us, sample.sensor or sensor or (0, 0)))
                labels.append(sample.label)
        self.labeller.check_samples()
        return Samples(recordings, np.array(rows, SAMPLE_DTYPE), self.labeller.stack_labels(labels), is_timed)

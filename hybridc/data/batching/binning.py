"""Binning of a recording of any length into consecutive chunks of input steps, in constant memory."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hybridc.data.batching.batch import EventBatch
from hybridc.data.events import EVENTS, EventFormatError, Size, attach_file_context, compute_extent, join_events
from hybridc.data.formats import Recording
from hybridc.data.parsing.timestamps import compute_step_edges
from hybridc.data.samples import build_empty_window_error, check_duration, compute_start_times
from hybridc.data.transforms.cleaning import Cleaner, get_clean_rule
from hybridc.data.transforms.spatial import (
    build_empty_crop_error,
    build_placement,
    check_outlier_count,
    count_outliers,
    covers_only_corner,
    encode_rows,
    filter_events,
    get_declared_sensor_size,
    get_input_shape,
    resolve_sensor_size,
)

if TYPE_CHECKING:
    from hybridc.spec import Spec

MAX_CHUNK_STEPS = 4096
MAX_CHUNK_VALUES = 1 << 23


class BinnedRecording:
    """An iterable over single-sample `EventBatch` chunks, fitted to the input as in training.

    The last window is padded with empty steps if it is the first one, or if the recording covers most of it.

    Args:
        recording: The recording.
        spec: The model's spec.
        latest_start_us: The maximum first-event timestamp in the training data. It applies if the spec omits
            `data.latest_start_ms`.
    """

    def __init__(self, recording: Recording, spec: "Spec", latest_start_us: int | None = None) -> None:
        self.recording, self.spec, self.latest_start_us = recording, spec, latest_start_us
        self.event_count = 0
        """The number of events read so far."""
        self.binned_event_count = 0
        """The number of events in the input. The others were removed as noise, or are outside the window or crop."""
        self.origin_us = 0
        """The timestamp of the recording's start, available after the first chunk."""
        self._shape = get_input_shape(spec)
        self._dt_us = spec.input.dt_ms * 1000
        steps_per_frame = spec.convert.steps_per_frame if spec.convert else 1
        self._chunk_steps = max(1, min(MAX_CHUNK_STEPS, MAX_CHUNK_VALUES // math.prod(self._shape)) // steps_per_frame)
        # Standardization needs complete samples.
        self._step_multiple = spec.input.steps if spec.input.standardize else 1
        self._chunk_steps = max(self._step_multiple, self._chunk_steps - self._chunk_steps % self._step_multiple)

    def __iter__(self) -> Iterator[EventBatch]:
        spec, window_steps = self.spec, self.spec.input.steps
        self._sensor = resolve_sensor_size(self._find_sensor_size(), (1, 1), spec)
        self.placement = build_placement(np.array([self._sensor]), spec)
        self.cleaner, self._extent = Cleaner(get_clean_rule(spec.data)), (1, 1)
        self.event_count = self.binned_event_count = self._step_count = self._outlier_count = 0
        self._pending_events = np.empty(0, EVENTS)
        with attach_file_context(self.recording.name):
            for events in filter(len, self.cleaner.clean(self._read_chunks())):
                if self._extent[0] > self._sensor[0] or self._extent[1] > self._sensor[1]:
                    self._outlier_count += count_outliers(events["x"], events["y"], self._sensor)
                    check_outlier_count(self._outlier_count, self.event_count, self._extent, self._sensor, spec)
                self._pending_events = join_events([self._pending_events, events])
                yield from self._bin_until(self._get_step_index(int(events["t"][-1])))
            if not self.event_count:
                raise EventFormatError("the recording has no events", "Specify another recording.")
            check_duration(self._last_us - self._first_us, self.event_count, spec.input)
        covered_step_count = self._get_step_index(self._last_us) + 1
        rounded_step_count = (covered_step_count + window_steps // 2) // window_steps * window_steps
        yield from self._bin_until(max(covered_step_count, window_steps, rounded_step_count))
        if not (self.binned_event_count or spec.data.allow_empty_windows):
            with attach_file_context(self.recording.name):
                if covered_step_count > 0:
                    raise build_empty_crop_error(self.event_count, self._sensor, spec)
                first_us, last_us = self._first_us - self.origin_us, self._last_us - self.origin_us
                raise build_empty_window_error(self.event_count, first_us, last_us, math.inf, spec.data)

    def list_notes(self) -> list[str]:
        """Return notes on removed events and on the sensor size. Call it after iteration."""
        notes = self.cleaner.describe_removals()
        if outlier_count := self.recording.outlier_count + self._outlier_count:
            notes.append(f"Dropped {outlier_count:,} stray events outside the sensor.")
        if covers_only_corner(self.recording.size, self._extent, self.spec):
            height, width = self._extent
            notes.append(
                f"The events fill only {width}x{height} of the {self._sensor[1]}x{self._sensor[0]} sensor. "
                f"If the camera is smaller, add --set data.sensor=[{height},{width}]."
            )
        return notes

    def _read_chunks(self) -> Iterator[np.ndarray]:
        for events in self.recording.chunks():
            if not self.event_count:
                self._first_us = int(events["t"][0])
                origins_us = compute_start_times(events["t"][:1], self.spec.input, self.spec.data, self.latest_start_us)
                self.origin_us = int(origins_us[0])
            self.event_count, self._last_us = self.event_count + len(events), int(events["t"][-1])
            height, width = compute_extent(events)
            self._extent = max(self._extent[0], height), max(self._extent[1], width)
            yield events

    def _get_step_index(self, time_us: int) -> int:
        return math.floor((time_us - self.origin_us - self.spec.data.start_ms * 1000 + 1e-4) / self._dt_us)

    def _find_sensor_size(self) -> Size:
        size = get_declared_sensor_size(self.recording.size, self.spec)
        if size or self.spec.data.fit == "pad":
            return size or self.spec.input.size
        extents = [(1, 1), *map(compute_extent, self.recording.chunks())]  # This reads the file an extra time.
        return max(height for height, _ in extents), max(width for _, width in extents)

    def _bin_until(self, stop: int) -> Iterator[EventBatch]:
        """Yield the pending events of the steps before `stop`."""
        t = np.ascontiguousarray(self._pending_events["t"])
        stop -= stop % self._step_multiple
        while self._step_count < stop:
            step_count = min(self._chunk_steps, stop - self._step_count)
            edges = compute_step_edges(
                self.spec.data.start_ms * 1000, self._dt_us, self._step_count + np.arange(step_count + 1)
            )
            bounds = t.searchsorted(self.origin_us + edges)
            events = self._pending_events[bounds[0] : bounds[-1]]
            self._pending_events, t = self._pending_events[bounds[-1] :], t[bounds[-1] :]
            cells = self.placement.compute_cells(0, events["x"], encode_rows(events))
            cells, offsets = filter_events(cells, bounds - bounds[0])
            self._step_count += step_count
            self.binned_event_count += len(cells)
            yield EventBatch(cells, offsets, (1, step_count, *self._shape))

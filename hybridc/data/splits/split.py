"""The `Split` class, which builds batches from the samples of one split."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from hybridc.data.batching.batch import EventBatch
from hybridc.data.events import attach_file_context, make_events
from hybridc.data.labelling import Labeller
from hybridc.data.parsing.timestamps import compute_step_edges
from hybridc.data.samples import Samples, build_empty_window_error, check_duration
from hybridc.data.store import MAX_SPAN_US
from hybridc.data.transforms.spatial import (
    Placement,
    build_placement,
    check_outlier_count,
    count_outliers,
    filter_events,
    get_input_shape,
    resolve_sensor_size,
)
from hybridc.errors import HybridcError

if TYPE_CHECKING:
    from hybridc.spec import Spec

Indices = Sequence[int] | np.ndarray
StreamWindow = tuple[int, float, int]
"""A sample index, the window's start within that sample in µs, and the index of the next sample or -1."""

PLACEMENT_CHUNK_SIZE = 1024
"""The maximum number of samples per `Placement`, whose lookup tables grow with the sample count and sensor size."""


class Split:
    """The samples of one split.

    Args:
        spec: The spec that defines the input and the augmentation.
        samples: The samples, with their decoded recordings.
        labeller: Transforms the labels together with the events.
    """

    def __init__(self, spec: "Spec", samples: Samples, labeller: Labeller) -> None:
        self.spec, self.samples = spec, samples
        self.labels = samples.labels
        """Stacked labels of shape (samples, ...), with positions in sensor pixels."""
        self.names = [labeller.catalog.get_location(entry) for entry in samples.entries]
        """The location of each sample's recording."""
        self._labeller = labeller
        self._store = samples.recordings.store
        self._recording_indices = samples.table["recording"]
        self._dt_us = spec.input.dt_ms * 1000
        self._window_us = self._dt_us * spec.input.steps
        self._start_us = spec.data.start_ms * 1000
        starts_us, ends_us = samples.table["start"], samples.table["end"]
        self._first_event_us = -starts_us  # the recording's first event, relative to each sample's start
        self._bounds_us = np.column_stack([starts_us, ends_us]).clip(0, MAX_SPAN_US + 1)
        # Measured from data.start_ms. A recording shorter than the window is padded with empty steps.
        self._durations_us = np.maximum(ends_us - starts_us - self._start_us, self._window_us)
        self._check_windows()
        self.out_of_bounds_count = 0
        """The number of events outside the sensor, which are dropped."""
        self.sensors = self._resolve_sensors()
        """The (height, width) that is mapped to the input, of shape (samples, 2)."""

    def __len__(self) -> int:
        return len(self._recording_indices)

    @cached_property
    def window_event_counts(self) -> np.ndarray:
        """The number of events in each sample's window, of shape (samples,)."""
        return self._event_offsets[:, 2] - self._event_offsets[:, 1]

    @cached_property
    def unused_event_fraction(self) -> float:
        """The fraction of events that are outside every window."""
        segment_start, window_start, window_end, segment_end = self._event_offsets.T
        total_count = int((segment_end - segment_start).sum())
        used_count = int((window_end - np.maximum(window_start, segment_start)).clip(0).sum())
        return (total_count - used_count) / max(total_count, 1)

    @property
    def targets(self) -> np.ndarray:
        """The targets of all samples without augmentation, of shape (samples, ...), with positions in input pixels."""
        chunks = (slice(start, start + PLACEMENT_CHUNK_SIZE) for start in range(0, len(self), PLACEMENT_CHUNK_SIZE))
        return np.concatenate(
            [self._labeller.transform_labels(self.labels[chunk], self.get_placement(chunk)) for chunk in chunks]
        )

    def get_placement(self, indices: Indices | slice) -> Placement:
        """Return the mapping from sensor pixels to input pixels, without augmentation.

        Args:
            indices: The sample indices.
        """
        return build_placement(self.sensors[indices], self.spec)

    def batch(self, indices: Indices, rng: np.random.Generator | None = None) -> EventBatch:
        """Return the events of samples as a batch of shape (batch, steps, channels, height, width).

        Args:
            indices: The sample indices, of shape (batch,).
            rng: The generator for `data.augment`, or None for no augmentation.
        """
        return self._build_batch(self._normalize_indices(indices), rng)[0]

    def build_labeled_batch(
        self, indices: Indices, rng: np.random.Generator | None = None
    ) -> tuple[EventBatch, np.ndarray]:
        """Return a batch of shape (batch, steps, channels, height, width) and its targets, of shape (batch, ...).

        Args:
            indices: The sample indices, of shape (batch,).
            rng: The generator for `data.augment`, or None for no augmentation.
        """
        sample_indices = self._normalize_indices(indices)
        batch, placement = self._build_batch(sample_indices, rng)
        return batch, self._labeller.transform_labels(self.labels[sample_indices], placement)

    def remap_labels(self, index_map: np.ndarray) -> Self:
        """Return a shallow copy with new class or output indices.

        Args:
            index_map: The new index of each class or output, of shape (classes,).
        """
        split = copy.copy(self)
        split.labels = self._labeller.remap_labels(self.labels, index_map)
        return split

    def get_events(self, index: int) -> np.ndarray:
        """Return the events in a sample's window, in sensor pixels, with times relative to the window's start.

        Args:
            index: The sample index.

        Returns:
            A structured array of shape (events,).
        """
        t, x, rows = self._get_event_columns(index)
        edges = self._compute_edges(np.array([index]), np.zeros(1), self._window_us, np.arange(2))[0]
        window = slice(*t.searchsorted(edges))
        offset_us = self._first_event_us[index] - self._start_us
        return make_events(t[window].astype(np.int64) + offset_us, x[window], *np.divmod(rows[window], 2))

    def plan_stream(self, indices: Indices, offset: float = 0.0) -> list[StreamWindow]:
        """Return the consecutive windows of a stream that concatenates entire samples, for `render_windows`.

        Args:
            indices: The sample indices, in stream order.
            offset: The start of the stream as a fraction of the first sample's duration, from 0 to 1.
        """
        sample_indices = np.append(indices, -1)
        ends_us = self._durations_us[sample_indices[:-1]].cumsum()
        times_us = np.arange(offset * ends_us[0], ends_us[-1] - self._window_us + 1, self._window_us)
        positions = ends_us.searchsorted(times_us, side="right")
        starts_us = times_us - np.append(0, ends_us)[positions]
        current_indices, next_indices = sample_indices[positions], sample_indices[positions + 1]
        return list(zip(current_indices.tolist(), starts_us.tolist(), next_indices.tolist(), strict=True))

    def render_windows(self, windows: Sequence[StreamWindow]) -> EventBatch:
        """Return stream windows as a batch of shape (windows, steps, channels, height, width).

        Args:
            windows: Elements of a result of `plan_stream`.
        """
        sample_indices, starts_us, next_indices = map(np.array, zip(*windows, strict=True))
        return self._bin_events(sample_indices, starts_us, next_indices, self._dt_us, None)[0]

    @cached_property
    def _event_offsets(self) -> np.ndarray:
        """The event indices of segment start, window start, window end and segment end, of shape (samples, 4)."""
        window_edges = self._compute_edges(np.arange(len(self)), np.zeros(len(self)), self._window_us, np.arange(2))
        segment_starts_us = self.samples.table["segment_start"].clip(0, MAX_SPAN_US + 1)
        edges = np.column_stack([segment_starts_us, window_edges, self._bounds_us[:, 1]]).astype(np.uint32)
        return np.array([self._get_event_columns(index)[0].searchsorted(row) for index, row in enumerate(edges)])

    @cached_property
    def _class_lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """The sample indices sorted by class, and the offset of each class in them, of shape (classes + 1,)."""
        return np.argsort(self.labels, kind="stable"), np.append(0, np.bincount(self.labels).cumsum())

    def _normalize_indices(self, indices: Indices) -> np.ndarray:
        """Return `indices` as a bounds-checked array without negative values."""
        return np.arange(len(self))[np.asarray(indices, np.int64)]

    def _build_batch(self, sample_indices: np.ndarray, rng: np.random.Generator | None) -> tuple[EventBatch, Placement]:
        """Draw the temporal augmentation of each sample, and bin its events."""
        batch_size = len(sample_indices)
        starts_us, next_indices = np.zeros(batch_size), np.full(batch_size, -1)
        if rng is None or self.samples.is_timed:  # a timed window must end at its label's timestamp
            return self._bin_events(sample_indices, starts_us, next_indices, self._dt_us, rng)
        augment = self.spec.data.augment
        dt_us = self._dt_us * rng.uniform(1 - augment.speed, 1 + augment.speed, (batch_size, 1))
        durations_us = self._durations_us[sample_indices]
        if augment.random_window:
            starts_us = rng.uniform(0, np.maximum(durations_us - dt_us[:, 0] * self.spec.input.steps, 0))
        starts_us += rng.uniform(-1000, 1000, batch_size) * augment.time_shift_ms
        if augment.join and self.samples.class_indices is not None:
            join_indices = np.flatnonzero(rng.random(batch_size) < augment.join)
            starts_us[join_indices] = rng.uniform(0, durations_us[join_indices])
            next_indices[join_indices] = self._draw_same_class_samples(sample_indices[join_indices], rng)
        return self._bin_events(sample_indices, starts_us, next_indices, dt_us, rng)

    def _draw_same_class_samples(self, sample_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        order, offsets = self._class_lookup
        labels = self.labels[sample_indices]
        return order[rng.integers(offsets[labels], offsets[labels + 1])]

    def _bin_events(
        self,
        sample_indices: np.ndarray,
        starts_us: np.ndarray,
        next_indices: np.ndarray,
        dt_us: np.ndarray | float,
        rng: np.random.Generator | None,
    ) -> tuple[EventBatch, Placement]:
        """Bin the events of one window per batch element, and map them to input cells.

        Args:
            sample_indices: The sample in which each window starts, of shape (batch,).
            starts_us: The start of each window relative to `data.start_ms`, of shape (batch,).
            next_indices: The sample that is appended to each, or -1 for none, of shape (batch,).
            dt_us: The step duration, as a scalar or of shape (batch, 1).
            rng: The generator for spatial augmentation and event dropout, or None for neither.
        """
        batch_size, steps = len(sample_indices), self.spec.input.steps
        # A window consists of one or two pieces: its sample, optionally followed by the next sample.
        batch_indices = np.sort(np.append(np.arange(batch_size), np.flatnonzero(next_indices >= 0)))
        is_appended = np.diff(batch_indices, prepend=-1) == 0
        piece_samples = np.where(is_appended, next_indices[batch_indices], sample_indices[batch_indices])
        piece_starts_us = starts_us[batch_indices] - is_appended * self._durations_us[sample_indices[batch_indices]]
        piece_dt_us = np.broadcast_to(dt_us, (batch_size, 1))[batch_indices]
        min_times_us = np.where(is_appended, self._start_us - self._first_event_us[piece_samples], 0)
        edges = self._compute_edges(piece_samples, piece_starts_us, piece_dt_us, np.arange(steps + 1))
        edges = np.maximum(edges, min_times_us.clip(0, MAX_SPAN_US).astype(np.uint32)[:, None])
        placement = build_placement(self.sensors[piece_samples], self.spec, rng)

        cell_arrays = [np.empty(0, np.int32)]
        cumulative_counts = np.zeros((batch_size, steps + 1), np.int64)
        for piece_index, (batch_index, sample_index) in enumerate(
            zip(batch_indices.tolist(), piece_samples.tolist(), strict=True)
        ):
            t, x, rows = self._get_event_columns(sample_index)
            step_offsets = t.searchsorted(edges[piece_index])
            window = slice(step_offsets[0], step_offsets[-1])
            cell_arrays.append(placement.compute_cells(piece_index, x[window], rows[window]))
            cumulative_counts[batch_index] += step_offsets
        offsets = np.append(0, np.diff(cumulative_counts).cumsum())
        event_counts = cumulative_counts[:, -1] - cumulative_counts[:, 0]
        keep_mask = _draw_keep_mask(event_counts, self.spec.data.augment.drop, rng)
        shape = (batch_size, steps, *get_input_shape(self.spec))
        return EventBatch(*filter_events(np.concatenate(cell_arrays), offsets, keep_mask), shape), placement

    def _compute_edges(
        self, sample_indices: np.ndarray, starts_us: np.ndarray, dt_us: np.ndarray | float, step_indices: np.ndarray
    ) -> np.ndarray:
        """Return step boundaries of shape (samples, len(step_indices)), clipped to each sample's bounds.

        They have the store's time base and dtype, so that `searchsorted` does not convert the recording's timestamps.
        """
        edges = compute_step_edges((self._start_us + starts_us)[:, None], dt_us, step_indices)
        edges = edges - self._first_event_us[sample_indices, None]
        return edges.clip(self._bounds_us[sample_indices, :1], self._bounds_us[sample_indices, 1:]).astype(np.uint32)

    def _get_event_columns(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return t, x and 2 * y + p for the entire recording of sample `index`, each of shape (events,)."""
        return self._store.get_planes(self._recording_indices[index])

    def _check_windows(self) -> None:
        """Raise an error if the windows miss the events, which indicates an incorrect time unit or origin."""
        index, data = self._store.index[self._recording_indices], self.spec.data
        if data.check_duration:
            sample_index = np.argsort(index["duration_us"])[
                len(index) * 9 // 10
            ]  # the 90th percentile of the durations
            with attach_file_context(self.names[sample_index]):
                check_duration(index["duration_us"][sample_index], index["count"][sample_index], self.spec.input)
        onsets_us = self._first_event_us - self._start_us
        has_events = index["count"] > 0
        overlaps_window = (onsets_us < self._window_us) & (onsets_us + index["duration_us"] >= 0)
        end_us = self._start_us + self._window_us
        if not (has_events & overlaps_window).any():
            window = f"from {data.start_ms:g} to {end_us / 1000:g} ms"
            remedy = "Check data.start_ms, data.time_unit and data.time_origin."
            if index["burst_events"].any() and not has_events.any():
                remedy = "All events were removed as bursts because of their high rate. Set data.clean_rule=structure."
            raise HybridcError(f"no recording has events {window}; see {self.names[0]}. {remedy}")
        # A timed label or span may cover an interval without events, so only entire recordings are checked.
        table = self.samples.table
        is_entire = (table["start"] <= 0) & (table["end"] == index["duration_us"] + 1) & (not self.samples.is_timed)
        if not data.allow_empty_windows and (is_empty := is_entire & has_events & ~overlaps_window).any():
            empty_index = int(is_empty.argmax())
            first_us = self._first_event_us[empty_index]
            last_us = first_us + index["duration_us"][empty_index]
            with attach_file_context(self.names[empty_index]):
                raise build_empty_window_error(index["count"][empty_index], first_us, last_us, end_us, data)

    def _resolve_sensors(self) -> np.ndarray:
        """Return the sensor sizes, of shape (samples, 2), and validate and count the events outside them."""
        extents = self._store.index["extent"][self._recording_indices]
        # Each key is (declared height, declared width, extent height, extent width).
        keys = list(map(tuple, np.hstack([self.samples.table["sensor"], extents]).tolist()))
        sensors_by_key = {
            key: resolve_sensor_size(key[:2] if key[0] else None, key[2:], self.spec) for key in set(keys)
        }
        sensors = np.array([sensors_by_key[key] for key in keys])
        oversized_indices = np.flatnonzero((extents > sensors).any(1))
        first_per_recording = np.unique(self._recording_indices[oversized_indices], return_index=True)[1]
        for index in oversized_indices[first_per_recording].tolist():
            _, x, rows = self._get_event_columns(index)
            sensor = sensors_by_key[keys[index]]
            outside_count = count_outliers(x, rows >> 1, sensor)
            with attach_file_context(self.names[index]):
                check_outlier_count(outside_count, len(x), keys[index][2:], sensor, self.spec)
            self.out_of_bounds_count += outside_count
        return sensors


def _draw_keep_mask(event_counts: np.ndarray, max_rate: float, rng: np.random.Generator | None) -> np.ndarray | None:
    """Return the boolean mask of event dropout, of shape (events,), or None if dropout is disabled.

    `event_counts` has shape (batch,). Each sample's dropout rate is drawn uniformly from [0, `max_rate`).
    """
    if rng is None or not max_rate:
        return None
    total_count = int(event_counts.sum())
    # Splitting each 64-bit draw into four 16-bit values is several times faster than drawing one float per event.
    draws = rng.integers(1 << 64, size=total_count // 4 + 1, dtype=np.uint64).view(np.uint16)[:total_count]
    thresholds = rng.uniform(0, max_rate * 65536, len(event_counts)).astype(np.uint16)
    return draws >= np.repeat(thresholds, event_counts)

"""The sparse batch of binned events that the backends take as input."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hybridc.data.events import SizedEvents, attach_file_context, compute_extent, join_events
from hybridc.data.formats.tables import convert_to_events
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.parsing.timestamps import compute_step_edges
from hybridc.data.samples import build_empty_window_error, compute_start_times
from hybridc.data.transforms.cleaning import Cleaner, get_clean_rule
from hybridc.data.transforms.spatial import (
    build_empty_crop_error,
    build_placement,
    check_outlier_count,
    count_outliers,
    encode_rows,
    filter_events,
    get_input_shape,
    resolve_sensor_size,
)
from hybridc.errors import HybridcError

if TYPE_CHECKING:
    import torch

    from hybridc.spec import Spec


@dataclass(frozen=True, eq=False)
class EventBatch:
    """A sparse (batch, steps, channels, height, width) tensor of event counts, validated on construction."""

    cells: np.ndarray
    """int32 (channel * height + y) * width + x, one entry per event, grouped by sample, then step."""
    offsets: np.ndarray
    """int64; step t of sample b is cells[offsets[b * steps + t] : offsets[b * steps + t + 1]]."""
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        shape = tuple(map(int, self.shape))
        cells, offsets = np.asarray(self.cells), np.asarray(self.offsets)
        if len(shape) != 5 or min(shape[:2]) < 0 or min(shape[2:]) < 1 or math.prod(shape[2:]) >= 1 << 31:
            raise HybridcError(f"an EventBatch's shape must be (batch, steps, channels, height, width), not {shape}")
        if any(array.ndim != 1 or (array.size and array.dtype.kind not in "iu") for array in (cells, offsets)):
            raise HybridcError("an EventBatch's cells and offsets must be one-dimensional arrays of integers")
        if cells.size and not 0 <= cells.min() <= cells.max() < math.prod(shape[2:]):
            raise HybridcError(f"an EventBatch's cells must lie in 0 to {math.prod(shape[2:]) - 1} for shape {shape}")
        has_valid_bounds = len(offsets) == shape[0] * shape[1] + 1 and offsets[0] == 0 and offsets[-1] == len(cells)
        if not has_valid_bounds or (offsets[1:] < offsets[:-1]).any():
            raise HybridcError("an EventBatch's offsets must be batch * steps + 1 values rising from 0 to len(cells)")
        object.__setattr__(self, "shape", shape)
        # Copy the arrays: the kernels rely on these bounds, and the caller may modify its own arrays later.
        for name, array in ("cells", cells.astype(np.int32)), ("offsets", offsets.astype(np.int64)):
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[type, tuple]:
        return EventBatch, (self.cells, self.offsets, self.shape)

    @classmethod
    def from_events(cls, recordings: Iterable[object], spec: "Spec", steps: int | None = None) -> "EventBatch":
        """Bin recordings into time steps, as training does.

        Args:
            recordings: Event arrays, each with the fields t, x, y and p, or of shape (events, 4).
            spec: The model's spec.
            steps: The number of steps; by default `input.steps`. If it is set, events that all lie within those steps
                are treated as a packet of a stream, and keep their timestamps.
        """
        if isinstance(recordings, np.ndarray) and recordings.ndim == (1 if recordings.dtype.names else 2):
            raise HybridcError("from_events takes a list of recordings; write from_events([events], spec)")
        step_count = spec.input.steps if steps is None else steps
        edges = compute_step_edges(spec.data.start_ms * 1000, spec.input.dt_ms * 1000, np.arange(step_count + 1))
        segments = []
        for index, recording in enumerate(recordings):
            with attach_file_context(f"recording {index}"):
                segments.append(_bin_recording(recording, spec, edges, may_be_packet=steps is not None))
        return cls._from_segments(segments, (len(segments), step_count, *get_input_shape(spec)))

    @classmethod
    def from_dense(cls, counts: "np.ndarray | torch.Tensor") -> "EventBatch":
        """Convert `counts`, non-negative integers of shape (batch, steps, channels, height, width)."""
        dense = np.asarray(counts.detach().cpu().float() if hasattr(counts, "detach") else counts)
        if dense.ndim != 5:
            raise HybridcError(f"expected a (batch, steps, channels, height, width) tensor, not shape {dense.shape}")
        flat_indices = np.flatnonzero(dense != 0)
        values = dense.reshape(-1)[flat_indices].astype(np.float64)
        if not ((values > 0) & (values < 1 << 24) & (values == np.floor(values))).all():
            raise HybridcError("event counts must be non-negative integers; run analog input with backend='torch'")
        flat_indices = np.repeat(flat_indices, values.astype(np.int64))
        frame_size = math.prod(dense.shape[2:])
        offsets = flat_indices.searchsorted(np.arange(dense.shape[0] * dense.shape[1] + 1) * frame_size)
        return cls(flat_indices % frame_size, offsets, dense.shape)

    @classmethod
    def join(cls, batches: Sequence["EventBatch"]) -> "EventBatch":
        """Concatenate `batches` of the same samples along the step axis."""
        if len({(len(batch), *batch.shape[2:]) for batch in batches}) != 1:
            raise HybridcError("join needs one or more batches that differ only in their number of steps")
        if len(batches) == 1:
            return batches[0]
        sample_count, _, *frame_shape = batches[0].shape
        segments = [
            batch._slice_sample(sample, 0, batch.shape[1]) for sample in range(sample_count) for batch in batches
        ]
        return cls._from_segments(segments, (sample_count, sum(batch.shape[1] for batch in batches), *frame_shape))

    def to_dense(self) -> "torch.Tensor":
        """Return the event counts as a float32 tensor of shape (batch, steps, channels, height, width)."""
        import torch

        frame_size = math.prod(self.shape[2:])
        flat_indices = np.repeat(np.arange(len(self.offsets) - 1) * frame_size, np.diff(self.offsets)) + self.cells
        dense = np.zeros(self.shape, np.float32)
        np.add.at(dense.reshape(-1), flat_indices, np.float32(1))
        return torch.from_numpy(dense)

    def window(self, start: int, stop: int) -> "EventBatch":
        """Return the steps from `start` to `stop` - 1 of every sample, with the semantics of a slice."""
        steps = range(self.shape[1])[start:stop]
        segments = [self._slice_sample(sample, steps.start, len(steps)) for sample in range(len(self))]
        return self._from_segments(segments, (len(self), len(steps), *self.shape[2:]))

    def repeat_steps(self, repeat_count: int) -> "EventBatch":
        """Return a batch in which each step occurs `repeat_count` consecutive times."""
        starts, lengths = self.offsets[:-1].repeat(repeat_count), np.diff(self.offsets).repeat(repeat_count)
        offsets = np.append(0, lengths.cumsum())
        cells = self.cells[np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)]
        return EventBatch(cells, offsets, (len(self), self.shape[1] * repeat_count, *self.shape[2:]))

    def select(self, indices: Sequence[int] | np.ndarray | slice) -> "EventBatch":
        """Return the samples at `indices`."""
        samples = np.arange(len(self))[indices if isinstance(indices, slice) else list(indices)]
        segments = [self._slice_sample(sample, 0, self.shape[1]) for sample in samples]
        return self._from_segments(segments, (len(segments), *self.shape[1:]))

    def _slice_sample(self, sample: int, start: int, step_count: int) -> tuple[np.ndarray, np.ndarray]:
        bounds = self.offsets[sample * self.shape[1] + start :][: step_count + 1]
        return self.cells[bounds[0] : bounds[-1]], bounds - bounds[0]

    @classmethod
    def _from_segments(cls, segments: list[tuple[np.ndarray, np.ndarray]], shape: tuple[int, ...]) -> "EventBatch":
        cells = np.concatenate([np.empty(0, np.int32), *(cells for cells, _ in segments)])
        offsets = np.concatenate([[0], *(np.diff(bounds) for _, bounds in segments)]).cumsum()
        return cls(cells, offsets, shape)


def _bin_recording(
    recording: object, spec: "Spec", edges: np.ndarray, *, may_be_packet: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells and offsets of one recording, for steps with these `edges` in µs from its start."""
    events = convert_to_events(recording, ReaderOptions.from_spec(spec.data))
    if not len(events):
        return np.empty(0, np.int32), np.zeros(len(edges), np.int64)
    first_us, last_us = int(events["t"][0]), int(events["t"][-1])
    is_packet = may_be_packet and spec.data.time_origin == "auto" and first_us >= 0 and last_us < edges[-1]
    origin_us = 0 if is_packet else int(compute_start_times(events["t"][:1], spec.input, spec.data)[0])
    extent = compute_extent(events)
    sensor = resolve_sensor_size(recording.sensor if isinstance(recording, SizedEvents) else None, extent, spec)
    events = join_events(list(Cleaner(get_clean_rule(spec.data)).clean([events])))
    check_outlier_count(count_outliers(events["x"], events["y"], sensor), len(events), extent, sensor, spec)
    bounds = events["t"].searchsorted(origin_us + edges)
    requires_events = len(edges) > 1 and not (is_packet or spec.data.allow_empty_windows)
    if requires_events and bounds[0] == bounds[-1]:
        raise build_empty_window_error(len(events), first_us - origin_us, last_us - origin_us, edges[-1], spec.data)
    events = events[bounds[0] : bounds[-1]]
    cells = build_placement(np.array([sensor]), spec).compute_cells(0, events["x"], encode_rows(events))
    cells, offsets = filter_events(cells, bounds - bounds[0])
    if requires_events and not len(cells):
        raise build_empty_crop_error(len(events), sensor, spec)
    return cells, offsets

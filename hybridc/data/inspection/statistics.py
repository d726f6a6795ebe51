"""Statistics and snapshots of a recording or a dataset, for `hybridc inspect` and `hybridc init`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from hybridc.data.datasets.catalog import Entry
from hybridc.data.events import Progress, Size, compute_extent, join_events
from hybridc.data.formats import Recording
from hybridc.data.labelling import Labeller, Marker, RecordingInfo, Sample
from hybridc.data.parsing.timestamps import SECOND_US
from hybridc.data.splits.sampling import draw_stratified_mask

SPLIT_NAMES: tuple[str, ...] = ("train", "validation", "test")
RATE_BIN_COUNT = 200
MAX_LONG_RECORDINGS = 16
"""The maximum number of recordings to read from a dataset that has several samples per recording."""
RECORDING_SNAPSHOT_COUNT = 6
LABEL_SNAPSHOT_COUNT = 8
MAX_CLASS_SNAPSHOTS = 24
MAX_SNAPSHOT_EVENTS = 100_000
TIMED_SNAPSHOT_US = 50_000
"""The maximum duration of a snapshot that ends at the timestamp of a label."""


class RecordingSummary(TypedDict):
    """The JSON output of `hybridc inspect` for a recording."""

    format: str
    size: list[int]
    size_stated: bool
    events: int
    on: int
    first_us: int
    duration_ms: float
    events_per_second: float | None


class Distribution(TypedDict):
    """Order statistics of a quantity over the recordings of a dataset."""

    min: float
    median: float
    max: float


class DatasetSummary(TypedDict):
    """The JSON output of `hybridc inspect` for a dataset, without its notes."""

    classes: list[str]
    samples: dict[str, dict[str, int]]
    counted: str
    recordings: int
    recordings_read: int
    size: list[int]
    size_stated: bool
    on_share: float
    events: Distribution
    duration_ms: Distribution
    height: Distribution
    width: Distribution


@dataclass(frozen=True)
class Snapshot:
    """A slice of consecutive events that is short enough to render without motion blur."""

    title: str
    events: np.ndarray
    size: Size
    markers: Sequence[Marker] = ()


@dataclass(frozen=True)
class RecordingStatistics:
    """The result of `compute_recording_statistics`."""

    summary: RecordingSummary
    snapshots: list[Snapshot]
    event_rates: np.ndarray
    """OFF and ON events per second from the first event to the last, of shape (2, RATE_BIN_COUNT)."""


@dataclass(frozen=True)
class DatasetStatistics:
    """The result of `compute_dataset_statistics`. Per-recording arrays cover only the recordings that were read."""

    class_names: list[str]
    label_counts: dict[str, dict[str, int]]
    """The number of labels by split and class name."""
    has_class_labels: bool
    """Whether each label is a class index."""
    count_unit: str
    """The plural noun for the items in `label_counts`."""
    entries_by_split: dict[str, list[Entry]]
    sample_durations_us: np.ndarray
    """For each sample with a timestamp, the duration of its span or the time since the previous label."""
    is_timed: bool
    """Whether the samples are windows that end at the timestamps of their labels."""
    event_counts: np.ndarray
    """Of shape (recordings,)."""
    on_event_counts: np.ndarray
    """Of shape (recordings,)."""
    first_us: np.ndarray
    """The timestamp of the first event, of shape (recordings,)."""
    durations_us: np.ndarray
    """The time from the first event to the last, of shape (recordings,)."""
    sizes: np.ndarray
    """The sensor's (height, width), of shape (recordings, 2)."""
    has_declared_size: np.ndarray
    """Whether the file specifies its sensor size, of shape (recordings,)."""
    snapshots: list[Snapshot]
    """One per class or, if the labels are not classes, up to `LABEL_SNAPSHOT_COUNT`."""

    @property
    def summary(self) -> DatasetSummary:
        """The statistics as JSON-serializable values."""
        return {
            "classes": self.class_names,
            "samples": self.label_counts,
            "counted": self.count_unit,
            "recordings": sum(map(len, self.entries_by_split.values())),
            "recordings_read": len(self.event_counts),
            "size": self.sizes.max(axis=0).tolist(),
            "size_stated": bool(self.has_declared_size.all()),
            "on_share": int(self.on_event_counts.sum()) / max(int(self.event_counts.sum()), 1),
            "events": _summarize_distribution(self.event_counts),
            "duration_ms": _summarize_distribution(self.durations_us / 1000),
            "height": _summarize_distribution(self.sizes[:, 0]),
            "width": _summarize_distribution(self.sizes[:, 1]),
        }


class _EventTotals(NamedTuple):
    event_count: int
    on_event_count: int
    first_us: int
    last_us: int
    height: int
    width: int


class _LocatedSample(NamedTuple):
    entry: Entry
    sample: Sample
    sensor_size: Size


def compute_recording_statistics(recording: Recording) -> RecordingStatistics:
    """Compute the statistics of a recording in two passes with constant memory.

    The first pass computes the totals, which determine the rate bins and snapshot offsets of the second.

    Args:
        recording: The recording to read.
    """
    event_count, on_event_count, first_us, last_us, height, width = _compute_totals(recording.chunks())
    size, duration_us = recording.size or (height, width), last_us - first_us
    summary: RecordingSummary = {
        "format": recording.decoder.format,
        "size": list(size),
        "size_stated": recording.size is not None,
        "events": event_count,
        "on": on_event_count,
        "first_us": first_us,
        "duration_ms": duration_us / 1000,
        "events_per_second": event_count * SECOND_US / duration_us if duration_us else None,
    }

    length = _get_snapshot_length(event_count // RECORDING_SNAPSHOT_COUNT, size)
    slices_by_start: dict[int, list[np.ndarray]] = {
        event_count * i // RECORDING_SNAPSHOT_COUNT: [] for i in range(RECORDING_SNAPSHOT_COUNT if event_count else 0)
    }
    histogram, offset = np.zeros(2 * RATE_BIN_COUNT), 0
    for events in recording.chunks():
        bins = ((events["t"] - first_us) * (RATE_BIN_COUNT / (duration_us + 1))).astype(np.int64)
        histogram += np.bincount(2 * np.minimum(bins, RATE_BIN_COUNT - 1) + events["p"], minlength=len(histogram))
        for start, slices in slices_by_start.items():
            if offset - length < start < offset + len(events):
                slices.append(events[max(start - offset, 0) : start + length - offset].copy())
        offset += len(events)
    snapshots = [
        Snapshot("{:.1f} to {:.1f} ms".format(*(events["t"][[0, -1]] - first_us) / 1000), events, size)
        for events in map(join_events, slices_by_start.values())
    ]
    event_rates = histogram.reshape(-1, 2).T * RATE_BIN_COUNT * SECOND_US / (duration_us + 1)
    return RecordingStatistics(summary, snapshots, event_rates)


def compute_dataset_statistics(
    labeller: Labeller, sensor: Size | None = None, limit: int | None = None, progress: Progress | None = None
) -> DatasetStatistics:
    """Count all labels of a dataset, and compute event statistics from a stratified subset of its recordings.

    Args:
        labeller: Provides the catalog and the labels.
        sensor: The (height, width) of recordings that do not specify their size.
        limit: The maximum number of recordings to read, or None for all. `MAX_LONG_RECORDINGS` also applies.
        progress: Callback for reading progress.
    """
    catalog = labeller.catalog
    entries = _subsample_entries(catalog.entries, limit)
    all_totals, declared_sizes = [], []
    for read_count, entry in enumerate(entries, 1):
        recording = catalog.read_recording(entry)
        all_totals.append(_compute_totals(recording.iterate_chunks()))
        declared_sizes.append(recording.size)
        if progress:
            progress("Reading recordings", read_count, len(entries))

    dataset_extent = max(totals.height for totals in all_totals), max(totals.width for totals in all_totals)
    all_samples: list[_LocatedSample] = []
    sizes, sample_durations_us = [], []
    for entry, totals, declared_size in zip(entries, all_totals, declared_sizes, strict=True):
        event_extent = totals.height, totals.width
        info = RecordingInfo(totals.first_us, totals.last_us, declared_size or sensor, event_extent, dataset_extent)
        samples = labeller.build_samples(entry, info)
        height, width = next((sample.sensor for sample in samples if sample.sensor), info.sensor or event_extent)
        size = (height, width) if declared_size else (max(height, totals.height), max(width, totals.width))
        sizes.append(size)
        all_samples += [_LocatedSample(entry, sample, size) for sample in samples]
        previous_end_us = totals.first_us
        for sample in samples:
            if sample.end_us is not None:
                start_us = previous_end_us if sample.start_us is None else sample.start_us
                sample_durations_us.append(sample.end_us - start_us)
                previous_end_us = sample.end_us
    labeller.check_samples()
    has_class_labels = all(isinstance(sample.label, int) for _, sample, _ in all_samples)

    entries_by_split = {
        split: catalog.entries_by_split[split] for split in SPLIT_NAMES if split in catalog.entries_by_split
    }
    event_counts, on_event_counts, first_us, last_us = np.array(all_totals, np.int64).T[:4]
    return DatasetStatistics(
        class_names=labeller.names,
        label_counts=_count_labels(labeller, entries_by_split),
        has_class_labels=has_class_labels,
        count_unit=labeller.count_unit,
        entries_by_split=entries_by_split,
        sample_durations_us=np.array(sample_durations_us),
        is_timed=any(sample.is_timed for _, sample, _ in all_samples),
        event_counts=event_counts,
        on_event_counts=on_event_counts,
        first_us=first_us,
        durations_us=last_us - first_us,
        sizes=np.array(sizes),
        has_declared_size=np.array([size is not None for size in declared_sizes]),
        snapshots=_build_snapshots(labeller, _select_examples(all_samples, has_class_labels=has_class_labels)),
    )


def _compute_totals(chunks: Iterable[np.ndarray]) -> _EventTotals:
    event_count = on_event_count = first_us = last_us = 0
    max_height = max_width = 1
    for events in chunks:
        first_us = first_us if event_count else int(events["t"][0])
        last_us = int(events["t"][-1])
        event_count += len(events)
        on_event_count += int(np.count_nonzero(events["p"]))
        height, width = compute_extent(events)
        max_height, max_width = max(max_height, height), max(max_width, width)
    return _EventTotals(event_count, on_event_count, first_us, last_us, max_height, max_width)


def _summarize_distribution(values: np.ndarray) -> Distribution:
    return {"min": values.min().item(), "median": float(np.median(values)), "max": values.max().item()}


def _subsample_entries(entries: list[Entry], limit: int | None) -> list[Entry]:
    max_count = MAX_LONG_RECORDINGS if any(entry.sample_count > 1 for entry in entries) else len(entries)
    labels = np.unique([entry.label for entry in entries], return_inverse=True)[1]
    mask = draw_stratified_mask(labels, min(limit or len(entries), max_count), np.random.default_rng(0))
    return [entries[index] for index in np.flatnonzero(mask)]


def _count_labels(labeller: Labeller, entries_by_split: dict[str, list[Entry]]) -> dict[str, dict[str, int]]:
    """Return the label counts by split and class name, or under the key "all" if the task has no classes."""
    counters = {split: Counter[str]() for split in entries_by_split}
    for split, entries in entries_by_split.items():
        for entry in entries:
            counters[split].update(labeller.count_labels(entry))
    has_only_totals = any("all" in counter for counter in counters.values()) and "all" not in labeller.names
    names = ["all"] if has_only_totals else labeller.names
    return {split: {name: counter[name] for name in names} for split, counter in counters.items()}


def _select_examples(samples: list[_LocatedSample], *, has_class_labels: bool) -> list[_LocatedSample]:
    """Return the first sample of each class or, if the labels are not classes, evenly spaced samples."""
    if has_class_labels:
        first_by_class = {example.sample.label: example for example in reversed(samples)}
        return [first_by_class[label] for label in sorted(first_by_class)[:MAX_CLASS_SNAPSHOTS]]
    positions = (np.arange(LABEL_SNAPSHOT_COUNT) + 0.5) * len(samples) / LABEL_SNAPSHOT_COUNT
    return [samples[index] for index in np.unique(positions.astype(int))]


def _get_snapshot_length(event_count: int, size: Size) -> int:
    return max(1, min(event_count, size[0] * size[1] // 2, MAX_SNAPSHOT_EVENTS))


def _build_snapshots(labeller: Labeller, examples: list[_LocatedSample]) -> list[Snapshot]:
    """Return a snapshot from the middle of each sample, or from its end if it is timed. Recordings are read once."""
    slices_by_example: list[list[np.ndarray]] = [[] for _ in examples]
    for entry in dict.fromkeys(example.entry for example in examples):
        for events in labeller.catalog.read_recording(entry).iterate_chunks():
            for example, slices in zip(examples, slices_by_example, strict=True):
                if example.entry == entry:
                    slices.append(_slice_sample_events(example.sample, events))
    snapshots = []
    for (entry, sample, size), events in zip(examples, map(join_events, slices_by_example), strict=True):
        length = _get_snapshot_length(len(events), size)
        start = max(0, len(events) - length) // (1 if sample.is_timed else 2)
        caption, markers = labeller.describe_label(sample.label)
        snapshots.append(Snapshot(caption or entry.name, events[start : start + length].copy(), size, markers))
    return snapshots


def _slice_sample_events(sample: Sample, events: np.ndarray) -> np.ndarray:
    if sample.end_us is None:
        return events
    start_us = sample.end_us - TIMED_SNAPSHOT_US if sample.start_us is None else sample.start_us
    return events[slice(*events["t"].searchsorted([start_us, sample.end_us]))].copy()

"""The manifest: a run's record of its recordings and splits, which remains valid if the dataset's files change."""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from hybridc.data.loading import Data
from hybridc.data.samples import Samples
from hybridc.data.splits.exposure import (
    Exposure,
    Lineage,
    TimeSpans,
    get_sample_spans,
    get_subjects,
    group_by_recording,
)
from hybridc.data.splits.screening import screen_samples
from hybridc.data.splits.time_spans import merge_spans
from hybridc.errors import escape_control_characters

MIN_EVENT_FRACTION = 0.1
"""`Manifest.min_events` as a fraction of the first percentile of the training windows' event counts."""


class ManifestRecord(NamedTuple):
    """The assignment of a recording to a split, stored as a JSON array.

    The fields from `hash` on are None for a test recording that was not decoded.
    """

    name: str
    split: str
    label: str
    group: str | None
    """Its subject, or another group of recordings that are assigned to one split."""
    hash: str | None = None
    sensor: tuple[int, int] | None = None
    """(height, width)."""
    origin_us: int | None = None
    """The start of its first sample, in the recording's time base."""
    time_unit: str | None = None
    spans: TimeSpans | None = None
    """The time spans of its samples, if the recording also has samples in another split."""


class Manifest(BaseModel):
    """The content of a run's manifest.json.gz."""

    columns: tuple[str, ...] = ManifestRecord._fields
    """The field names of the rows in `recordings`."""
    recordings: list[ManifestRecord]
    digest: str
    """The result of `compute_digest`."""
    min_events: int
    """A window with fewer events is treated as empty."""
    latest_start_us: int | None
    """The maximum time from a recording's start to its first event, if each sample is an entire recording."""
    lineage: Lineage
    """The data that the source runs of the weights had seen."""
    lineage_has_splits: bool = True
    """False if `lineage` lists all recordings as training data, without subjects. The source runs then have both."""
    unverified_validation: str | None = None
    """The reason why the validation score may not be independent of the weights."""

    def get_run_lineage(self) -> Lineage:
        """Return the data that this run has seen, excluding that of its source runs."""
        return Lineage(train=self._build_exposure("train"), validation=self._build_exposure("validation"))

    def _build_exposure(self, split: str) -> Exposure:
        records = [record for record in self.recordings if record.split == split]
        exposure = Exposure(subjects=sorted(get_subjects(record.group for record in records)))
        exposure.add_recordings((record.hash, record.spans) for record in records if record.hash)
        return exposure


def build_manifest(data: Data) -> Manifest:
    """Build the manifest for a run. A predefined test split is listed without being decoded.

    Args:
        data: The run's dataset.
    """
    train, validation = data.train.samples, data.validation.samples
    manifest = Manifest.model_construct(
        recordings=_list_records(data),
        digest=compute_digest(data),
        min_events=_compute_min_events(data),
        latest_start_us=_compute_latest_start_us(train, validation, is_raster=bool(data.spec.data.raster)),
        lineage=data.lineage,
    )
    screening = screen_samples(validation, data.sampler, "validation", manifest.get_run_lineage(), data.lineage)
    manifest.unverified_validation = screening.unverified_reason
    if seen_count := int(screening.excluded.sum()):
        manifest.unverified_validation = f"The weights have trained on {seen_count:,} of its samples or their subjects."
    return manifest


def compute_digest(data: Data) -> str:
    """Return a hash of the training and validation samples and their labels, independent of file names and order.

    Args:
        data: The dataset to hash.
    """
    hasher = hashlib.sha256()
    for samples in data.train.samples, data.validation.samples:
        hashes = np.array([int(value, 16) for value in samples.hashes], np.uint64)
        labels = samples.labels.reshape(len(samples), -1)
        order = np.lexsort([labels[:, 0], samples.table["end"], hashes])
        for column in hashes, samples.table["end"], labels:
            hasher.update(column[order].tobytes())
    return hasher.hexdigest()[:16]


def _compute_min_events(data: Data) -> int:
    """Return `Manifest.min_events`. Recordings with removed bursts are ignored, unless there are no others."""
    samples, event_counts = data.train.samples, data.train.window_event_counts
    has_no_bursts = samples.recordings.store.index["burst_events"][samples.table["recording"]] == 0
    if has_no_bursts.any():
        event_counts = event_counts[has_no_bursts]
    return math.ceil(MIN_EVENT_FRACTION * np.quantile(event_counts, 0.01, method="lower"))


def _compute_latest_start_us(train: Samples, validation: Samples, *, is_raster: bool) -> int | None:
    """Return `Manifest.latest_start_us`. It is None for rasters, which always start at their first row."""
    if is_raster or train.is_timed or any(entry.sample_count != 1 for entry in train.entries):
        return None
    delays_us = -np.concatenate([train.table["start"], validation.table["start"]])
    return max(0, int(delays_us.max()))


def _list_records(data: Data) -> list[ManifestRecord]:
    end_only = data.spec.data.split.by == "random"
    records = [
        *_iterate_records(data.train.samples, "train", end_only=end_only),
        *_iterate_records(data.validation.samples, "validation", end_only=end_only),
    ]
    test = data.partition.test
    if isinstance(test, list) and not (test and data.sampler.find_decoded(test)):
        records += [
            ManifestRecord(escape_control_characters(entry.name), "test", entry.label, entry.group) for entry in test
        ]
    else:
        records += _iterate_records(data.sampler.build_samples(test), "test", end_only=end_only)
    return records


def _iterate_records(samples: Samples, split: str, *, end_only: bool) -> Iterator[ManifestRecord]:
    """Yield one record per recording of `samples`. See `get_sample_spans` for `end_only`."""
    recordings, spans = samples.recordings, get_sample_spans(samples, end_only=end_only)
    index = recordings.store.index[samples.table["recording"]]
    origins_us = (index["first_time_us"] + samples.table["start"].astype(np.int64)).tolist()
    declared_sensors = samples.table["sensor"]
    sensors = np.where(declared_sensors, declared_sensors, index["extent"]).tolist()
    time_units = index["time_unit"].tolist()
    for recording_index, sample_indices in group_by_recording(samples).items():
        entry, first_index = recordings.entries[recording_index], sample_indices[0]
        yield ManifestRecord(
            name=escape_control_characters(entry.name),
            split=split,
            label=entry.label,
            group=entry.group,
            hash=recordings.hashes[recording_index],
            sensor=tuple(sensors[first_index]),
            origin_us=origins_us[first_index],
            time_unit=time_units[first_index],
            spans=list(map(tuple, merge_spans(spans[sample_indices]).tolist())) if samples.is_partial else None,
        )

"""Tracking of the samples and subjects that a set of weights has seen, and their exclusion from validation and test."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from hybridc.data.datasets.catalog import Catalog, Entry
from hybridc.data.datasets.groups import SUBJECT_PREFIX
from hybridc.data.samples import Sampler, Samples, Selection
from hybridc.data.splits.time_spans import compute_overlap_mask, merge_spans
from hybridc.errors import HybridcError

TimeSpans = list[tuple[float, float]]
"""Start and end times in µs, relative to a recording's first event."""


class Exposure(BaseModel):
    """The recordings and subjects that have influenced a set of weights."""

    recordings: dict[str, TimeSpans | None] = {}
    """The time spans that were used, by recording hash. None denotes the entire recording."""
    subjects: list[str] = []

    def add_recordings(self, recordings: Iterable[tuple[str, TimeSpans | None]]) -> None:
        """Add recordings in place.

        Args:
            recordings: Pairs of a recording hash and its time spans, or None for the entire recording.
        """
        for digest, spans in recordings:
            old_spans = self.recordings.get(digest, [])
            self.recordings[digest] = None if old_spans is None or spans is None else sorted({*old_spans, *spans})

    def merge(self, other: "Exposure") -> "Exposure":
        """Return the union of two exposures.

        Args:
            other: The exposure to combine with this one.
        """
        subjects = sorted({*self.subjects, *other.subjects})
        union = Exposure.model_construct(recordings=dict(self.recordings), subjects=subjects)
        union.add_recordings(other.recordings.items())
        return union


class Lineage(BaseModel):
    """The training and validation data of one or more runs."""

    train: Exposure = Exposure()
    validation: Exposure = Exposure()
    complete: bool = True
    """False if the data of one of the runs is unknown."""

    def merge(self, other: "Lineage") -> "Lineage":
        """Return the union of two lineages.

        Args:
            other: The lineage to combine with this one.
        """
        train, validation = self.train.merge(other.train), self.validation.merge(other.validation)
        return Lineage(train=train, validation=validation, complete=self.complete and other.complete)

    def get_exposure(self, split: str) -> Exposure:
        """Return the data that a split must exclude. Validation data may be reused for validation, but not for test.

        Args:
            split: "validation" or "test".
        """
        return self.train if split == "validation" else self.train.merge(self.validation)


class SeenMasks(NamedTuple):
    """Boolean masks of shape (samples,) over a split."""

    samples: np.ndarray
    """True for samples that have events in common with a seen sample."""
    subjects: np.ndarray
    """True for samples whose subject has a seen recording in the split."""

    def select_excluded(self) -> np.ndarray:
        """Return the union of both masks, or only `samples` if the union would exclude every sample."""
        union = self.samples | self.subjects
        return self.samples if union.all() else union


class InheritedFilter:
    """Excludes the data of source runs from the validation and test splits.

    Args:
        sampler: Provides the decoded recordings.
        lineage: The data that the source runs have seen.
    """

    def __init__(self, sampler: Sampler, lineage: Lineage) -> None:
        self._sampler, self._lineage = sampler, lineage

    def find_seen_entries(self, entries: list[Entry], split: str) -> list[bool]:
        """Return for each entry whether it should not be held out for `split`.

        Args:
            entries: The candidates. Unless they are decoded, they are matched by subject only.
            split: "validation" or "test".
        """
        exposure, recordings = self._lineage.get_exposure(split), self._sampler.find_decoded(entries)
        subjects = set(exposure.subjects)
        return [
            entry.group in subjects
            or (
                recordings is not None
                and recordings.hashes[recordings.index_by_name[entry.name]] in exposure.recordings
            )
            for entry in entries
        ]

    def filter_validation(self, selection: Selection) -> Selection:
        """Remove the samples on which a source run has trained, which can remain in a fold or a predefined split.

        Args:
            selection: The validation split.

        Raises:
            HybridcError: If no sample remains.
        """
        if not self._lineage.train.recordings or not len(selection):
            return selection
        samples = self._sampler.build_samples(selection)
        is_excluded = find_seen_samples(samples, self._lineage.train, self._sampler, "validation").select_excluded()
        if is_excluded.all():
            if self._sampler.spec.convert:  # conversion selects no epoch, and its manifest marks the score unverified
                return samples
            raise HybridcError(
                f"the source run or teacher has trained on all {len(samples):,} validation samples\n"
                "  Use its data.split, or add recordings that it has not seen. With data.split.exclude_inherited: "
                "false, training proceeds and the validation score is unverified."
            )
        return samples.select(~is_excluded)


def get_subjects(groups: Iterable[str | None]) -> set[str]:
    """Return the groups that are subjects, as opposed to ranges of consecutive files.

    Args:
        groups: Values of `Entry.group`.
    """
    return {group for group in groups if group and group.startswith(SUBJECT_PREFIX)}


def get_sample_spans(samples: Samples, *, end_only: bool) -> np.ndarray:
    """Return the start and end of each sample in µs, of shape (samples, 2).

    Args:
        samples: The samples of one split.
        end_only: Return only the last microsecond of each sample. Windows of `data.split.by: random` overlap by
            design, so they are identified by their end times.
    """
    ends_us = samples.table["end"]
    return np.column_stack([ends_us - 1 if end_only else samples.table["start"], ends_us])


def group_by_recording(samples: Samples) -> dict[int, list[int]]:
    """Return the sample indices for each recording index.

    Args:
        samples: The samples to group.
    """
    indices: dict[int, list[int]] = {}
    for sample_index, recording_index in enumerate(samples.table["recording"].tolist()):
        indices.setdefault(recording_index, []).append(sample_index)
    return indices


def find_seen_samples(samples: Samples, exposure: Exposure, sampler: Sampler, split: str) -> SeenMasks:
    """Match samples against the data that a set of weights has seen.

    Different datasets reuse subject names such as user1, so a subject counts as seen only if one of its recordings is
    in `exposure`.

    Args:
        samples: The samples to check.
        exposure: The data that the weights have seen.
        sampler: The sampler that built `samples`.
        split: The name of the split that `samples` belong to.
    """
    seen_spans, entries = exposure.recordings, samples.entries
    seen_subjects = get_subjects(
        entry.group
        for entry, digest in zip(entries, samples.hashes, strict=True)
        if digest in seen_spans and seen_spans[digest] is None
    )
    seen_subjects -= _get_exempt_subjects(sampler.catalog, split)
    return SeenMasks(
        _find_overlapping_samples(samples, seen_spans, end_only=sampler.spec.data.split.by == "random"),
        np.array([entry.group in seen_subjects and not samples.is_partial for entry in entries], bool),
    )


def _get_exempt_subjects(catalog: Catalog, split: str) -> set[str]:
    """Return the training subjects if the dataset predefines `split`, since it may assign a subject to both."""
    entries = catalog.entries_by_split.get("train", []) if split in catalog.entries_by_split else []
    return get_subjects(entry.group for entry in entries)


def _find_overlapping_samples(
    samples: Samples, spans_by_hash: Mapping[str, TimeSpans | None], *, end_only: bool
) -> np.ndarray:
    mask, sample_spans = np.zeros(len(samples), bool), get_sample_spans(samples, end_only=end_only)
    for recording_index, indices in group_by_recording(samples).items():
        if (digest := samples.recordings.hashes[recording_index]) not in spans_by_hash:
            continue
        if (seen_spans := spans_by_hash[digest]) is None:
            mask[indices] = True
        else:
            mask[indices] = compute_overlap_mask(sample_spans[indices], merge_spans(np.array(seen_spans)))
    return mask

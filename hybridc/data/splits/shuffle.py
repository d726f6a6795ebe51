"""Splits for `data.split.draw: shuffle`. Stored runs depend on the exact sequence of random draws in this module."""

from functools import cached_property

import numpy as np

from hybridc.data.datasets.catalog import Entry
from hybridc.data.samples import Samples, Selection
from hybridc.data.splits.partition import Partition, make_group_count_error, select_entries
from hybridc.data.splits.sampling import draw_stratified_mask, draw_stratified_order

FRAME_GROUP_COUNT = 20
"""The number of groups of consecutive files into which single-window recordings are divided."""


class ShuffledPartition(Partition):
    """Holds out groups in a seeded random order. `data.limit` applies to training and validation together."""

    @property
    def train(self) -> Selection:
        return self._limited_splits[0]

    @property
    def validation(self) -> Selection:
        return self._limited_splits[1]

    @cached_property
    def _limited_splits(self) -> tuple[Selection, Selection]:
        """The training and validation splits after applying `data.limit`."""
        remainder, limit = self._remainder_and_test[0], self._data_spec.limit
        if isinstance(remainder, Samples) or not _has_one_class_per_entry(remainder):
            splits = [self._sampler.build_samples(selection) for selection in self._train_and_validation]
            fraction, rng = (limit or np.inf) / max(1, sum(map(len, splits))), self._create_rng("limit")
            train_samples, validation_samples = (
                samples.select(rng.permutation(len(samples)) < fraction * len(samples)) for samples in splits
            )
            return train_samples, validation_samples
        validation = self._entries_by_split.get("validation", [])
        if limit and limit < (total_count := len(remainder) + len(validation)):
            validation_count = max(1, limit * len(validation) // total_count) if validation else 0
            remainder = self._subsample_entries(remainder, limit - validation_count)
            validation = self._subsample_entries(validation, validation_count)
        # Decode both into one store, because the time origin is inferred from the majority of a store's recordings.
        self._sampler.decode_recordings(remainder + validation)
        return (remainder, validation) if validation else self._hold_out(remainder, "validation")

    def _hold_out(self, selection: Selection, split: str) -> tuple[Selection, Selection]:
        fraction, rng = getattr(self._data_spec.split, split), self._create_rng(split)
        if isinstance(selection, list) and _has_one_class_per_entry(selection):
            groups = [entry.group or entry.name for entry in selection]
            mask = _draw_holdout_mask(self._get_class_indices(selection), groups, fraction, rng)
            if not mask.any():
                raise make_group_count_error(len(selection), len(set(groups)), split)
            return select_entries(selection, ~mask), select_entries(selection, mask)
        samples = self._sampler.build_samples(selection)
        entries = samples.recordings.entries
        recording_groups = [
            entry.group or (f"run {index * FRAME_GROUP_COUNT // len(entries)}" if entry.is_frame else entry.name)
            for index, entry in enumerate(entries)
        ]
        groups = [recording_groups[index] for index in samples.table["recording"].tolist()]
        if self._data_spec.split.by == "random" or len(set(groups)) < (3 if split == "test" else 2):
            return self._hold_out_samples(samples, split)
        mask = _draw_holdout_mask(np.zeros(len(samples), np.int64), groups, fraction, rng)
        return samples.select(~mask), samples.select(mask)

    def _subsample_entries(self, entries: list[Entry], entry_count: int) -> list[Entry]:
        mask = draw_stratified_mask(self._get_class_indices(entries), entry_count, self._create_rng("limit"))
        return select_entries(entries, mask)

    def _get_class_indices(self, entries: list[Entry]) -> np.ndarray:
        index_by_name = {name: index for index, name in enumerate(self._sampler.labeller.names)}
        return np.array([index_by_name[entry.label] for entry in entries], np.int64)


def _has_one_class_per_entry(entries: list[Entry]) -> bool:
    """Return whether every entry is a single sample with a class label."""
    return all(entry.label and entry.sample_count == 1 for entry in entries)


def _draw_holdout_mask(labels: np.ndarray, groups: list[str], fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a boolean mask of shape (samples,) that selects entire groups with about `fraction` of each class.

    At least one sample of every class remains unselected. `labels` and `groups` have one element per sample.
    """
    index_by_group: dict[str, int] = {}
    group_indices = np.array([index_by_group.setdefault(group, len(index_by_group)) for group in groups])
    order, offsets = np.argsort(group_indices, kind="stable"), np.append(0, np.bincount(group_indices).cumsum())
    class_sizes = np.bincount(labels)
    target_counts = np.maximum(fraction * class_sizes, 1)
    counts = np.zeros_like(class_sizes)
    mask = np.zeros(len(labels), bool)
    for group_index in draw_stratified_order(labels[order[offsets[:-1]]], rng):
        sample_indices = order[offsets[group_index] : offsets[group_index + 1]]
        group_labels = labels[sample_indices]
        new_counts = counts + np.bincount(group_labels, minlength=len(class_sizes))
        reduces_error = np.abs(new_counts - target_counts).sum() < np.abs(counts - target_counts).sum()
        adds_class = not counts[group_labels].all()
        if (reduces_error or adds_class) and (new_counts < class_sizes)[group_labels].all():
            mask[sample_indices], counts = True, new_counts
            if (counts >= target_counts - 0.5)[class_sizes > 1].all():
                break
    return mask

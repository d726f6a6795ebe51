"""Generation of the splits that a dataset does not define, by hashing each recording's group or events."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import compress

import numpy as np

from hybridc.data.datasets.catalog import Entry
from hybridc.data.samples import Sampler, Samples, Selection, hash_text
from hybridc.data.splits.sampling import draw_stratified_mask, draw_stratified_order
from hybridc.data.splits.time_spans import compute_overlap_mask, merge_spans
from hybridc.errors import HybridcError

HOLDOUT_TOLERANCE = 0.5
"""The maximum relative deviation of a class's held-out group count from its expected value."""


class Partition:
    """Assigns recordings or samples to the training, validation and test splits.

    Args:
        sampler: Provides the catalog, and decodes recordings where needed.
        find_seen_entries: Maps entries and a split name to one flag per entry. Flagged entries are not held out for
            that split, unless no other entry is available.
    """

    def __init__(self, sampler: Sampler, find_seen_entries: Callable[[list[Entry], str], list[bool]]) -> None:
        self._sampler = sampler
        self._find_seen_entries = find_seen_entries
        self._entries_by_split = sampler.catalog.entries_by_split
        self._data_spec = sampler.spec.data
        self._group_keys: dict[str, str] = {}
        self.validation_duplicate_count = 0
        """The number of samples removed from the validation split because they are also in the training split."""

    @cached_property
    def train(self) -> Selection:
        """The training samples, at most `data.limit`."""
        selection = self._apply_limit(self._train_and_validation[0])
        return self._sampler.build_samples(selection) if len(selection) else selection

    @cached_property
    def validation(self) -> Selection:
        """The validation samples, without duplicates of training recordings."""
        selection = self._train_and_validation[1]
        if not len(selection) or (samples := self._sampler.build_samples(selection)).is_partial:
            return selection
        train_hashes = set(self._sampler.build_samples(self.train).hashes)
        is_unique = np.array([digest not in train_hashes for digest in samples.hashes], bool)
        if not is_unique.any():  # the user passed the training data as the validation data
            return samples
        self.validation_duplicate_count = int((~is_unique).sum())
        return samples.select(is_unique)

    @property
    def test(self) -> Selection:
        """The test recordings or samples. A predefined test split is not decoded."""
        return self._entries_by_split["test"] if "test" in self._entries_by_split else self._remainder_and_test[1]

    @cached_property
    def _remainder_and_test(self) -> tuple[Selection, Selection]:
        if not (entries := self._entries_by_split.get("train")):
            raise HybridcError("the data has no training samples. Add a train directory, or use no split directories.")
        return (entries, []) if "test" in self._entries_by_split else self._hold_out(entries, "test")

    @cached_property
    def _train_and_validation(self) -> tuple[Selection, Selection]:
        remainder = self._remainder_and_test[0]
        if "validation" not in self._entries_by_split:
            return self._hold_out(remainder, "validation")
        if self._data_spec.split.folds and "test" in self._entries_by_split:
            raise HybridcError("data.split.folds cannot be applied: the dataset defines its validation and test splits")
        return remainder, self._entries_by_split["validation"]

    def _hold_out(self, selection: Selection, split: str) -> tuple[Selection, Selection]:
        """Divide `selection` into the remainder and the split named `split`: by group if possible, else by sample."""
        split_spec = self._data_spec.split
        use_folds = bool(split_spec.folds) and (split == "test" or "test" in self._entries_by_split)
        if isinstance(selection, list):
            groups = self._get_group_keys(selection)
            has_enough_groups = self._count_min_class_groups(selection, groups) > self._count_reserved_groups(split)
            is_single_sample = all(entry.sample_count == 1 for entry in selection)
            if use_folds or is_single_sample or (has_enough_groups and split_spec.by != "random"):
                seen_groups = set(compress(groups, self._find_seen_entries(selection, split)))
                held_out = self._select_groups(selection, groups, split, seen_groups, use_folds=use_folds)
                held_out = held_out or self._select_groups(selection, groups, split, set(), use_folds=use_folds)
                mask = np.array([group in held_out for group in groups])
                if mask.any():
                    return select_entries(selection, ~mask), select_entries(selection, mask)
                if all(entry.label for entry in selection):
                    raise make_group_count_error(len(selection), len(set(groups)), split)
        return self._hold_out_samples(self._sampler.build_samples(selection), split)

    def _count_min_class_groups(self, entries: list[Entry], groups: list[str]) -> int:
        """Return the minimum, over all classes, of the number of groups that contain the class."""
        pairs = {(entry.label, group) for entry, group in zip(entries, groups, strict=True)}
        group_counts = Counter(label for label, _ in pairs)
        if self._data_spec.extended_layouts and len(group_counts) > 1:
            # A recording with spans of several classes has the label "", and counts toward every class.
            return min(count + group_counts[""] for label, count in group_counts.items() if label)
        return min(group_counts.values())

    def _count_reserved_groups(self, split: str) -> int:
        """Return the number of groups per class that must remain: one for training, and one for a later validation."""
        return 2 if split == "test" and "validation" not in self._entries_by_split else 1

    def _get_group_keys(self, entries: list[Entry]) -> list[str]:
        """Return the key that determines each entry's split: its group, or else its hash. Duplicates have one key."""
        if not self._group_keys:
            all_entries = self._entries_by_split["train"]
            hashes = self._compute_hashes(all_entries)
            groups_by_hash: dict[str, str] = {}
            for entry, digest in zip(all_entries, hashes, strict=True):
                if entry.group:
                    groups_by_hash[digest] = min(entry.group, groups_by_hash.get(digest, entry.group))
            keys = [groups_by_hash.get(digest, digest) for digest in hashes]
            if len(set(keys)) < 3:  # if nearly all recordings are duplicates, distinct subjects remain distinct
                keys = [entry.group or key for entry, key in zip(all_entries, keys, strict=True)]
            self._group_keys = {entry.name: key for entry, key in zip(all_entries, keys, strict=True)}
        return [self._group_keys[entry.name] for entry in entries]

    def _compute_hashes(self, entries: list[Entry]) -> list[str]:
        sampler = self._sampler
        if sampler.catalog.is_simulated:
            return [entry.name for entry in entries]
        if all(entry.sample_count == 1 for entry in entries):
            recordings = sampler.decode_recordings(entries)
            return [recordings.hashes[recordings.index_by_name[entry.name]] for entry in entries]
        # Long recordings are not decoded here, since data.limit may use only some of them.
        return sampler.catalog.compute_prefix_hashes(entries, sampler.progress)

    def _select_groups(
        self, entries: list[Entry], groups: list[str], split: str, excluded_groups: set[str], *, use_folds: bool
    ) -> set[str]:
        """Return the groups to hold out for `split`.

        Each group is hashed to a position in [0, 1), and is held out if that is below the split's fraction. Adding or
        removing a recording therefore reassigns no other, unless a class would exceed `HOLDOUT_TOLERANCE`.
        """
        split_spec = self._data_spec.split
        labels_by_group: dict[str, set[str]] = defaultdict(set)
        for entry, group in zip(entries, groups, strict=True):
            labels_by_group[group].add(entry.label)
        strata_by_label: dict[str | None, list[tuple[float, str]]] = defaultdict(list)
        for group, labels in labels_by_group.items():
            position = int(hash_text(f"{split_spec.seed} {split} {group}"), 16) / 2**64
            strata_by_label[next(iter(labels)) if len(labels) == 1 else None].append((position, group))
        strata = [sorted(strata_by_label[label]) for label in sorted(strata_by_label, key=str)]
        if use_folds:
            assert split_spec.folds
            if (group_count := len(labels_by_group)) < split_spec.folds:
                raise HybridcError(
                    f"{group_count} subjects or recordings are too few for data.split.folds = {split_spec.folds}"
                )
            return set([group for stratum in strata for _, group in stratum][split_spec.fold :: split_spec.folds])

        fraction, held_out = getattr(split_spec, split), set[str]()
        remaining_counts = Counter(label for labels in labels_by_group.values() for label in labels)
        reserved_count = self._count_reserved_groups(split)
        for stratum in strata:
            expected_count = fraction * len(stratum)
            min_count, max_count = (max(1, int(expected_count * (1 + sign * HOLDOUT_TOLERANCE))) for sign in (-1, 1))
            hashed_count = sum(position < fraction for position, _ in stratum)
            quota = min(max(hashed_count, min_count), max_count, len(stratum) - 1)
            for group in (group for _, group in stratum if group not in excluded_groups):
                # Every class retains a training group and, unless the split would be empty, one for validation.
                min_remaining = reserved_count if held_out else 1
                if quota and all(remaining_counts[label] > min_remaining for label in labels_by_group[group]):
                    held_out.add(group)
                    remaining_counts.subtract(labels_by_group[group])
                    quota -= 1
        return held_out

    def _hold_out_samples(self, samples: Samples, split: str) -> tuple[Samples, Samples]:
        """Hold out the last samples of each recording and class, and drop the remaining samples that overlap them.

        With `data.split.by: random`, the samples are selected at random, and may overlap.
        """
        fraction, table = getattr(self._data_spec.split, split), samples.table
        if self._data_spec.split.by == "random":
            is_held_out = self._create_rng(split).permutation(len(table)) < max(1, round(fraction * len(table)))
            return samples.select(~is_held_out, is_partial=True), samples.select(is_held_out, is_partial=True)
        is_held_out, is_overlapping = np.zeros((2, len(table)), bool)
        classes = _get_strata(samples)
        for recording_index in np.unique(table["recording"]):
            indices = np.flatnonzero(table["recording"] == recording_index)
            for label in np.unique(classes[indices]):
                class_members = indices[classes[indices] == label]
                if len(class_members) > 1 or samples.class_indices is None:
                    is_held_out[class_members[-max(1, round(fraction * len(class_members))) :]] = True
            spans = np.column_stack([table["start"][indices], table["end"][indices]])
            is_overlapping[indices] = compute_overlap_mask(spans, merge_spans(spans[is_held_out[indices]]))
        remainder = samples.select(~is_held_out & ~is_overlapping, is_partial=True)
        return remainder, samples.select(is_held_out, is_partial=True)

    def _apply_limit(self, selection: Selection) -> Selection:
        """Select at most `data.limit` samples, from the fewest recordings. A larger limit only adds recordings."""
        limit = self._data_spec.limit
        if limit is None:
            return selection
        if isinstance(selection, list):
            labels = np.unique([entry.label for entry in selection], return_inverse=True)[1]
            order = draw_stratified_order(labels, self._create_rng("limit"))
            sample_counts = np.array([entry.sample_count for entry in selection])[order]
            is_needed = sample_counts.cumsum() - sample_counts < limit
            selection = [selection[index] for index in np.sort(order[is_needed]).tolist()]
            if sum(entry.sample_count for entry in selection) <= limit:
                return selection
        samples = self._sampler.build_samples(selection)
        return samples.select(draw_stratified_mask(_get_strata(samples), limit, self._create_rng("limit")))

    def _create_rng(self, key: str) -> np.random.Generator:
        """Return a generator seeded with `data.split.seed` and `key`, so that draws are independent of call order."""
        return np.random.default_rng([self._data_spec.split.seed, *key.encode()])


def _get_strata(samples: Samples) -> np.ndarray:
    """Return the class indices of shape (samples,), or zeros if the labels are not classes."""
    return np.zeros(len(samples), int) if samples.class_indices is None else samples.class_indices


def make_group_count_error(sample_count: int, group_count: int, split: str) -> HybridcError:
    """Return the error for a dataset from which no group can be held out.

    Args:
        sample_count: The number of available samples.
        group_count: The number of groups that they form.
        split: "validation" or "test".
    """
    return HybridcError(
        f"{sample_count} samples from {group_count} subjects or distinct recordings are too few to hold out a {split} "
        "split and still train on every class. Add recordings or, if a subject may be in several splits, set "
        "data.split.subject and data.split.subject_column to null."
    )


def select_entries(entries: list[Entry], mask: np.ndarray) -> list[Entry]:
    """Return the entries for which `mask` is True.

    Args:
        entries: The entries to filter.
        mask: Boolean array of shape (entries,).
    """
    return [entries[index] for index in np.flatnonzero(mask).tolist()]

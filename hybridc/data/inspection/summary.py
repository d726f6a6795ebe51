"""The summary of the data that `hybridc train` prints before the first epoch."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from hybridc.data.datasets.catalog import Entry
from hybridc.data.datasets.groups import SUBJECT_PREFIX
from hybridc.data.loading import Data
from hybridc.data.samples import Samples, Selection
from hybridc.data.splits.split import Split
from hybridc.data.transforms.spatial import covers_only_corner
from hybridc.errors import escape_control_characters

MAX_CLASS_ROWS = 12


def summarize_data(data: Data) -> list[str]:
    """Return lines of text with the sample counts, the groups, and notes on unused or removed data.

    Args:
        data: The dataset. A predefined test split is not decoded.
    """
    selections = {"train": data.train.samples, "validation": data.validation.samples, "test": data.partition.test}
    lines = [
        *_format_count_table(selections, data.class_names),
        *_describe_groups(selections, data),
        *_describe_duplicates(data),
        *data.catalog.list_notes(),
        *iterate_split_notes(data.train, data.validation),
        *data.labeller.list_notes(),
    ]
    return list(map(escape_control_characters, lines))


def iterate_split_notes(*splits: Split) -> Iterator[str]:
    """Yield messages about empty windows, removed events, and recordings that are much smaller than the sensor.

    Args:
        splits: One or more splits of the same dataset, which are reported together.
    """
    empty_names = [split.names[index] for split in splits for index in np.flatnonzero(split.window_event_counts == 0)]
    if empty_names:
        yield f"No events in {_format_count(len(empty_names), 'window')}, as in {empty_names[0]}."
    names, index_rows = [], []
    for split in splits:
        recording_indices, sample_indices = np.unique(split.samples.table["recording"], return_index=True)
        names += [split.names[sample_index] for sample_index in sample_indices.tolist()]
        index_rows.append(split.samples.recordings.store.index[recording_indices])
    index, spec = np.concatenate(index_rows), splits[0].spec
    if recording_count := int(np.count_nonzero(index["hot_events"])):
        yield (
            f"Hot pixels: up to {index['hot_pixels'].max():,} in each of {_format_count(recording_count, 'recording')};"
            f" removed their {index['hot_events'].sum():,} events."
        )
    if recording_count := int(np.count_nonzero(index["burst_events"])):
        yield (
            f"Bursts: removed {index['burst_events'].sum():,} events from {_format_count(recording_count, 'recording')}"
            f", most from {names[index['burst_events'].argmax()]}. data.clean: false keeps them."
        )
    if event_count := int(index["outlier_count"].sum()) + sum(split.out_of_bounds_count for split in splits):
        yield f"Dropped {_format_count(event_count, 'stray event')} outside the sensor."
    uses_data_sensor = (index["sensor_size"][:, 0] == 0) & (index["count"] > 0) & bool(spec.data.sensor)
    if small_indices := [
        i for i in np.flatnonzero(uses_data_sensor) if covers_only_corner(None, index["extent"][i], spec)
    ]:
        height, width = index["extent"][small_indices[0]]
        yield (
            f"Only a corner of data.sensor has events in {_format_count(len(small_indices), 'recording')}, as in "
            f"{names[small_indices[0]]} ({width}x{height}). Recordings from a smaller sensor are not upscaled."
        )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _get_entries(selection: Selection) -> list[Entry]:
    return selection.entries if isinstance(selection, Samples) else selection


def _count_samples_by_class(selection: Selection, class_names: list[str]) -> Counter[str]:
    """Return the sample count by class name. Samples without a known class are counted under ""."""
    if isinstance(selection, list):
        counts: Counter[str] = Counter()
        for entry in selection:
            counts[entry.label] += entry.sample_count
        return counts
    if (class_indices := selection.class_indices) is None:
        return Counter({"": len(selection)})
    return Counter(class_names[index] for index in class_indices.tolist())


def _format_count_table(selections: dict[str, Selection], class_names: list[str]) -> list[str]:
    """Return the lines of a table of sample counts, with one column per split."""
    columns = [_count_samples_by_class(selection, class_names) for selection in selections.values()]
    rows = [["samples", *selections], ["all", *(f"{counts.total():,}" for counts in columns)]]
    if not columns[0][""]:
        if len(class_names) <= MAX_CLASS_ROWS:
            # A test column is blank if it has recordings with several classes that are not decoded.
            rows += [[name, *("" if counts[""] else f"{counts[name]:,}" for counts in columns)] for name in class_names]
        else:
            class_sizes = [[counts[name] for name in class_names] for counts in columns]
            ranges = [f"{min(sizes)} to {max(sizes)}" for sizes in class_sizes]
            rows.append([f"each of {len(class_names)} classes", *ranges])
    width = max(len(row[0]) for row in rows)
    return [f"  {row[0]:<{width}}" + "".join(f"{cell:>14}" for cell in row[1:]) for row in rows]


def _describe_groups(selections: dict[str, Selection], data: Data) -> Iterator[str]:
    groups_by_split = {
        split: {entry.group for entry in _get_entries(selection) if entry.group}
        for split, selection in selections.items()
    }
    entries = {entry.name: entry for selection in selections.values() for entry in _get_entries(selection)}.values()
    if example := next((entry for entry in entries if entry.group), None):
        has_subjects = str(example.group).startswith(SUBJECT_PREFIX)
        title = "Subjects" if has_subjects else "Groups of consecutive files"
        counts = ", ".join(f"{len(groups):,} in {split}" for split, groups in groups_by_split.items())
        yield f"{title}: {counts}. For example, {example.name} belongs to {example.group}."
        if has_subjects:
            yield from _describe_subject_overlap(groups_by_split)
            if names := [entry.name for entry in entries if not str(entry.group).startswith(SUBJECT_PREFIX)]:
                yield f"No subject is known for {_format_count(len(names), 'recording')}, such as {names[0]}."
    if data.train.samples.is_partial:
        is_random = data.spec.data.split.by == "random"
        method = "at random" if is_random else "by time, since there are too few to hold out entire recordings"
        yield f"Recordings are divided between the splits {method}."


def _describe_subject_overlap(groups_by_split: dict[str, set[str]]) -> Iterator[str]:
    """Yield a message for each pair of splits that have subjects in common."""
    for split, other_split in ("test", "train"), ("validation", "train"), ("test", "validation"):
        common_groups = groups_by_split[split] & groups_by_split[other_split]
        if subjects := {group for group in common_groups if group.startswith(SUBJECT_PREFIX)}:
            other_name = "training" if other_split == "train" else other_split
            counts = f"{len(subjects):,} of {len(groups_by_split[split]):,}"
            yield f"{split.capitalize()} subjects that are also in {other_name}: {counts}, such as {min(subjects)}."


def _describe_duplicates(data: Data) -> Iterator[str]:
    recording_sets = dict.fromkeys(split.samples.recordings for split in (data.train, data.validation))
    names_by_hash: dict[str, str] = {}
    duplicates = [
        (entry.name, original_name)
        for recordings in recording_sets
        for entry, digest in zip(recordings.entries, recordings.hashes, strict=True)
        if (original_name := names_by_hash.setdefault(digest, entry.name)) != entry.name
    ]
    if duplicates:
        name, original_name = duplicates[0]
        yield (
            f"Duplicates: {_format_count(len(duplicates), 'recording')} with the same events as another, "
            f"such as {name} and {original_name}."
        )
    if sample_count := data.partition.validation_duplicate_count:
        yield f"Excluded from validation: {_format_count(sample_count, 'sample')} also in the training split."

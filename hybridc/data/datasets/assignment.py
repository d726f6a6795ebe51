"""Assignment of the splits and subjects that a dataset specifies to its recordings, for every layout and task.

For the split, a table column takes precedence over a file list, and both over directory and file names.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

from hybridc.data.datasets.annotations import Annotation, Annotations
from hybridc.data.datasets.catalog import Entry
from hybridc.data.datasets.files import FileCatalog, parse_split_name
from hybridc.data.datasets.groups import SUBJECT_PREFIX, assign_groups, get_directory_subject, match_subject
from hybridc.data.datasets.metadata import (
    RecordingIndex,
    find_metadata_tables,
    read_file_metadata,
    read_subject_splits,
)
from hybridc.data.events import attach_file_context
from hybridc.data.parsing.class_names import fold_case, normalize_integer
from hybridc.data.parsing.label_tables import LabelTable
from hybridc.errors import Diagnostic, InputError
from hybridc.spec.data import SUBJECT_PATTERN


def assign_splits_and_subjects(catalog: FileCatalog, annotations: Annotations, outer_root: Path | None = None) -> None:
    """Update `catalog.entries_by_split` from annotations, metadata files and recording paths.

    Args:
        catalog: The catalog to modify in place.
        annotations: The annotations from the label files. Those from metadata files are added to it.
        outer_root: The directory that the user specified, if `catalog.root` may be a subdirectory of it.
    """
    extended_layouts = catalog.data_spec.extended_layouts
    if extended_layouts and any(entry.sample_count for entry in catalog.entries):
        # A recording whose label file has no rows has no split or subject, and contributes no samples to a split.
        catalog.update_entries(lambda entry: entry if entry.sample_count else None)
    entries = catalog.entries
    splits = {entry.name: split for split, split_entries in catalog.entries_by_split.items() for entry in split_entries}
    tables = _collect_metadata_tables(catalog, outer_root) if extended_layouts else []
    catalog.label_files |= {Path(os.path.relpath(table.path, catalog.root)).as_posix() for table in tables}
    if file_tables := [table for table in tables if table.column_indices]:
        index = RecordingIndex(catalog.root, splits)
        catalog.notes += [note for table in file_tables for note in read_file_metadata(table, index, annotations)]

    if extended_layouts and catalog.data_spec.layout == "subjects" and not annotations.values["subject"]:
        entries = _assign_directory_subjects(catalog, entries)
    if subjects := annotations.values["subject"]:
        catalog.has_subject_column = True
        entries = [
            entry._replace(group=SUBJECT_PREFIX + subjects[entry.name].value) if entry.name in subjects else entry
            for entry in entries
        ]
    for table in tables:
        if not table.column_indices:
            _add_subject_splits(catalog, entries, table, annotations)
    if extended_layouts:
        splits = _resolve_splits(catalog, splits, annotations)
        _check_subjects(catalog, splits, annotations)
        catalog.notes += annotations.describe_ignored_columns()
    else:
        catalog.notes.append("data.extended_layouts is false, so splits and subjects may be ignored.")
        splits |= {name: annotation.value for name, annotation in annotations.values["split"].items()}
    catalog.entries_by_split = {}
    for entry in entries:
        catalog.entries_by_split.setdefault(splits[entry.name], []).append(entry)


def _collect_metadata_tables(catalog: FileCatalog, outer_root: Path | None) -> list[LabelTable]:
    """Return the metadata tables of `catalog.root` and `outer_root`, without duplicates."""
    used_names = [*(entry.name for entry in catalog.entries), *catalog.label_files]
    tables = find_metadata_tables(catalog.root, catalog.data_spec, used_names)
    if outer_root and outer_root.resolve() != catalog.root:
        inner_paths = {table.path for table in tables}
        outer_tables = find_metadata_tables(outer_root.resolve(), catalog.data_spec)
        tables += [table for table in outer_tables if table.path not in inner_paths]
    return tables


def _resolve_splits(catalog: FileCatalog, directory_splits: dict[str, str], annotations: Annotations) -> dict[str, str]:
    """Return the split for each entry name. `directory_splits` is the catalog's initial assignment."""
    _check_blank_cells("split", annotations, "Specify train, validation or test in every row.")
    list_splits, column_splits = annotations.values["list"], annotations.values["split"]
    if len(list_splits) == len(directory_splits) and len({split.value for split in list_splits.values()}) == 1:
        list_splits = {}  # a single list of all recordings defines no split, regardless of its file name
    explicit_splits = list_splits | column_splits
    unassigned_names = [name for name in directory_splits if name not in explicit_splits]
    if len(catalog.entries_by_split) > 1:
        path_splits: dict[str, str] | None = directory_splits
    else:
        path_splits = _infer_path_splits(catalog, allow_unnamed=not unassigned_names)
    if explicit_splits and unassigned_names and path_splits is None:
        sources = [*column_splits.values(), *(split for split in list_splits.values() if split.value == "train")]
        if sources:  # without a training list, the unlisted recordings form the training split
            cause = f"recording has no split, but {sources[0].path} specifies one for other recordings"
            remedy = "Assign a split to every recording, or remove this one."
            raise InputError(Diagnostic(cause, remedy, catalog.root / unassigned_names[0]))
    if path_splits:
        overridden_names = [name for name, split in explicit_splits.items() if split.value != path_splits[name]]
        if overridden_names:
            example = explicit_splits[overridden_names[0]]
            catalog.notes.append(
                f"Recordings whose split differs from the one in their path: {len(overridden_names):,}. For example, "
                f"{example.path.name} assigns {overridden_names[0]} to {example.value}, which takes precedence."
            )
    return (path_splits or directory_splits) | {name: split.value for name, split in explicit_splits.items()}


def _infer_path_splits(catalog: FileCatalog, *, allow_unnamed: bool) -> dict[str, str] | None:
    """Return the split for each entry name if directories at any depth, or else file names, define several splits.

    Unless `allow_unnamed`, a directory without a split name is an error if another one is named for training.
    """
    names_by_directory: dict[str, list[str]] = defaultdict(list)
    labels_by_directory: dict[str, set[str]] = defaultdict(set)
    for entry in catalog.entries:
        directory = entry.name.rpartition("/")[0]
        names_by_directory[directory].append(entry.name)
        labels_by_directory[directory].add(entry.label)
    components = dict(
        zip(names_by_directory, _strip_common_prefix(list(map(_split_path, names_by_directory))), strict=True)
    )
    # A directory named `train` that contains only the class `train` is a class directory.
    for directory, labels in labels_by_directory.items():
        if len(labels) == 1:
            label = fold_case(next(iter(labels)))
            if components[directory] and fold_case(components[directory][-1]) == label:
                components[directory].pop()
            elif components[directory] and fold_case(components[directory][0]) == label:
                components[directory].pop(0)

    def find_splits(parse: Callable[[str], str | None]) -> dict[str, str | None]:
        return {directory: next(filter(None, map(parse, names)), None) for directory, names in components.items()}

    splits = find_splits(parse_split_name)
    if None in splits.values():  # a name such as test_day counts only if every directory has a split name
        splits = find_splits(lambda name: parse_split_name(name, at_end=True))
    if len(set(splits.values())) == 1:
        return _infer_file_name_splits(catalog.entries)
    if not allow_unnamed and {"train", None} <= set(splits.values()):
        unnamed_directory = next(directory for directory, split in splits.items() if split is None)
        cause = "directory contains recordings, but its name is not a split name, and a train directory exists"
        remedy = "Move the recordings into train, validation or test, or assign a split to each in a table."
        raise InputError(Diagnostic(cause, remedy, catalog.root / unnamed_directory))
    return {name: splits[directory] or "train" for directory, names in names_by_directory.items() for name in names}


def _infer_file_name_splits(entries: Sequence[Entry]) -> dict[str, str] | None:
    """Return the split for each entry name if every file name contains one, and there are several."""
    splits = {}
    for entry in entries:
        if (split := parse_split_name(PurePosixPath(entry.name).stem)) is None:
            return None
        splits[entry.name] = split
    return splits if len(set(splits.values())) > 1 else None


def _split_path(directory: str) -> list[str]:
    return directory.split("/") if directory else []


def _strip_common_prefix(paths: list[list[str]]) -> list[list[str]]:
    prefix_length = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False)))
    return [path[prefix_length:] for path in paths]


def _assign_directory_subjects(catalog: FileCatalog, entries: list[Entry]) -> list[Entry]:
    """Apply `data.layout: subjects`: the subject is the first directory that is neither a split nor a common prefix."""
    if all(entry.group for entry in entries):
        return entries
    paths = [
        [name for name in entry.name.split("/")[:-1] if not parse_split_name(name, at_end=True)] for entry in entries
    ]
    if all(relative_paths := _strip_common_prefix(paths)):
        paths = relative_paths
    if not all(paths):
        cause = "data.layout is subjects, but this recording is not in a subject directory"
        entry = entries[paths.index([])]
        raise InputError(Diagnostic(cause, "Move it, or change data.layout.", catalog.root / entry.name))
    return [
        entry._replace(group=get_directory_subject(path[0], catalog.data_spec))
        for entry, path in zip(entries, paths, strict=True)
    ]


def _add_subject_splits(
    catalog: FileCatalog, entries: list[Entry], table: LabelTable, annotations: Annotations
) -> None:
    """Annotate each recording with the split of its subject. `sub-01` in `table` also matches subject `1` of a path."""
    splits_by_group: dict[str, Annotation] = {}
    subject_splits = read_subject_splits(table, catalog.data_spec)
    for subject, annotation in subject_splits.items():
        if group := match_subject(catalog.data_spec.split.subject or SUBJECT_PATTERN, subject):
            splits_by_group[group] = annotation
    for subject, annotation in subject_splits.items():
        splits_by_group[SUBJECT_PREFIX + normalize_integer(fold_case(subject))] = annotation
    groups = {entry.name: entry.group or "" for entry in assign_groups(entries, catalog.data_spec)}
    splits = {
        name: splits_by_group.get(group) or splits_by_group.get(fold_case(group)) for name, group in groups.items()
    }
    if not any(splits.values()):
        cause = "table assigns splits to subjects, but no recording belongs to any of them"
        remedy = "Specify the recordings' subjects with data.split.subject, data.layout: subjects or a table of files."
        raise InputError(Diagnostic(cause, remedy, table.path))
    catalog.has_subject_column = True
    with attach_file_context(table.path):
        for name, split in splits.items():
            if split:
                annotations.add_value("split", name, split)


def _check_blank_cells(role: str, annotations: Annotations, remedy: str) -> None:
    """Reject a column that has values for only some recordings, which results from exporting merged cells."""
    values = annotations.values[role]
    for name, cell in annotations.blank_cells[role].items() if values else ():
        if name not in values:
            cause = f"column {cell.value!r} is empty for {name}, but specifies the {role} of other recordings"
            raise InputError(Diagnostic(cause, remedy, cell.path, cell.line))


def _check_subjects(catalog: FileCatalog, splits: dict[str, str], annotations: Annotations) -> None:
    """Reject a split in which only some recordings have a subject: the others could belong to a held-out subject."""
    remedy = "Specify the subject of every recording (unmerge merged cells), or set data.split.subject_column to null."
    _check_blank_cells("subject", annotations, remedy)
    subjects = annotations.values["subject"]
    source_paths = {splits[name]: annotation.path for name, annotation in subjects.items()}
    for name, split in splits.items():
        if split in source_paths and name not in subjects:
            cause = f"recording has no subject, but {source_paths[split]} specifies one for other recordings"
            raise InputError(Diagnostic(cause, remedy, catalog.root / name))

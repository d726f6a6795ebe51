"""Parsing of the split and subject columns of label tables and label files, for every task."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hybridc.data.datasets.files import parse_split_name
from hybridc.data.events import EventFormatError, attach_file_context
from hybridc.data.parsing.class_names import fold_case, normalize_integer
from hybridc.data.parsing.label_tables import LabelTable, normalize_column_name
from hybridc.errors import escape_control_characters
from hybridc.spec.data import SUBJECT_WORDS, DataSpec

MAX_REPORTED_COLUMNS = 12
SUBJECT_COLUMN_PATTERNS = (
    re.compile("(subject|user|participant|person)( ?id)?"),
    re.compile(rf"({SUBJECT_WORDS}|writer|individual)( ?(id|idx|index|name|code|number|num|no|nr))?|subjects|pid"),
)
"""In descending priority. Without `data.extended_layouts`, only the first applies."""
SPLIT_COLUMN_PATTERN = re.compile(r"(data ?)?split( ?name)?")
AMBIGUOUS_SPLIT_COLUMN_PATTERN = re.compile(
    r"(set|subset|data ?set|partition|usage|fold|train ?test)( ?(name|type|split))?"
)
"""A matching column is the split column only if one of its values is a split name."""
_MISSING_VALUE_PATTERN = re.compile(r"""[-\u2013\u2014?"]*|#?n/a|nan|null|none""", re.IGNORECASE)


class Annotation(NamedTuple):
    """A value with its source location. `line` is None for binary files."""

    value: str
    path: Path
    line: int | None


def find_subject_column(names: Sequence[str], data: DataSpec, excluded_indices: Iterable[int] = ()) -> int | None:
    """Return the index of the column that `data.split.subject_column` selects, or None if there is none.

    Args:
        names: The column names.
        data: The `data` section of the spec.
        excluded_indices: Columns that automatic detection skips.

    Raises:
        EventFormatError: If several unrelated columns match.
    """
    column_name = data.split.subject_column
    if column_name is None:
        return None
    if column_name == "auto":
        patterns = SUBJECT_COLUMN_PATTERNS if data.extended_layouts else SUBJECT_COLUMN_PATTERNS[:1]
    else:
        patterns, excluded_indices = (re.compile(re.escape(normalize_column_name(column_name))),), ()
    candidates = sorted(set(range(len(names))) - set(excluded_indices))
    for pattern in patterns:
        indices = [index for index in candidates if pattern.fullmatch(normalize_column_name(names[index]))]
        first_words = {normalize_column_name(names[index]).partition(" ")[0] for index in indices}
        if len(first_words) > 1:  # speaker_id and speaker_name identify the same subject; speaker and actor may not
            cause = f"ambiguous subject column; candidates are {', '.join(names[index] for index in indices)}"
            raise EventFormatError(cause, "Select one with data.split.subject_column.")
        if indices:
            return indices[0]
    return None


def find_annotation_columns(table: LabelTable, data: DataSpec, excluded_indices: Iterable[int] = ()) -> dict[str, int]:
    """Return the column indices of the roles `split` and `subject`. A role without a column is omitted.

    Args:
        table: The table to search.
        data: The `data` section of the spec.
        excluded_indices: Columns that automatic detection skips.
    """

    def read_values(index: int) -> Iterable[str]:
        return (row["cell"] for _, row in replace(table, column_indices={"cell": index}).iterate_rows())

    return _find_columns(table.names, read_values, data, set(excluded_indices))


def _find_columns(
    names: Sequence[str], read_values: Callable[[int], Iterable[str]], data: DataSpec, excluded_indices: set[int]
) -> dict[str, int]:
    candidates = {
        index: normalize_column_name(name) for index, name in enumerate(names) if index not in excluded_indices
    }
    if not data.extended_layouts:
        candidates = {index: name for index, name in candidates.items() if name in ("split", "set", "subset")}
    split_indices = [index for index, name in candidates.items() if SPLIT_COLUMN_PATTERN.fullmatch(name)] or [
        index
        for index, name in candidates.items()
        if AMBIGUOUS_SPLIT_COLUMN_PATTERN.fullmatch(name) and any(map(parse_split_name, read_values(index)))
    ]
    if len(split_indices) > 1:
        cause = f"ambiguous split column; candidates are {', '.join(names[index] for index in split_indices)}"
        raise EventFormatError(cause, "Keep one of them.")
    columns = {"split": split_indices[0]} if split_indices else {}
    subject_index = find_subject_column(names, data, excluded_indices)
    return columns if subject_index is None else columns | {"subject": subject_index}


class Annotations:
    """Collects annotations by role and recording name.

    The roles are `split`, `subject` and `list`. The last is the split in the name of a file that lists the recording.

    Args:
        data: The `data` section of the spec.
    """

    def __init__(self, data: DataSpec) -> None:
        self._data_spec = data
        self.values: dict[str, dict[str, Annotation]] = {"split": {}, "subject": {}, "list": {}}
        self.blank_cells: dict[str, dict[str, Annotation]] = {"split": {}, "subject": {}}
        """The first blank cell of each recording, in reading order. `Annotation.value` is the column name."""
        self._ignored_columns: dict[str, Path] = {}

    def read_table(
        self,
        table: LabelTable,
        get_recording_name: Callable[[int, Mapping[str, str]], str | None],
        excluded_indices: Iterable[int] = (),
    ) -> None:
        """Add the annotations of a table whose rows may refer to different recordings.

        Args:
            table: The table. Columns that already have a role are skipped.
            get_recording_name: Maps a line number and a row to the recording name, or to None to skip the row.
            excluded_indices: Further columns to skip.
        """
        with attach_file_context(table.path):
            columns = find_annotation_columns(
                table, self._data_spec, [*table.column_indices.values(), *excluded_indices]
            )
            table = replace(table, column_indices=table.column_indices | columns)
            self._add_ignored_columns(table.path, table.names, table.column_indices.values())
            for line, row in table.iterate_rows() if columns else ():
                if (recording_name := get_recording_name(line, row)) is not None:
                    for role, index in columns.items():
                        cell = Annotation(row[role], table.path, line)
                        self._add_cell(role, recording_name, cell, table.names[index])

    def read_label_file(self, table: LabelTable, recording_name: str, excluded_indices: Iterable[int] = ()) -> None:
        """Add the annotations in the label file of one recording, if `data.extended_layouts` is set.

        Args:
            table: The label file. Columns that already have a role are skipped.
            recording_name: The entry name of the recording.
            excluded_indices: Further columns to skip.
        """
        if self._data_spec.extended_layouts:
            self.read_table(table, lambda _line, _row: recording_name, excluded_indices)

    def read_array(
        self,
        path: Path,
        names: Sequence[str],
        used_indices: Sequence[int],
        read_values: Callable[[int], Iterable[str]],
        recording_name: str,
        excluded_indices: Iterable[int],
    ) -> None:
        """Add the annotations in a structured array that contains the labels of one recording.

        Args:
            path: The file that contains the array.
            names: The field names.
            used_indices: Fields that already have a role.
            read_values: Maps a field index to the values of that field.
            recording_name: The entry name of the recording.
            excluded_indices: Further fields to skip, which are reported as ignored.
        """
        with attach_file_context(path):
            columns = _find_columns(names, read_values, self._data_spec, {*used_indices, *excluded_indices})
            self._add_ignored_columns(path, names, [*used_indices, *columns.values()])
            for role, index in columns.items():
                for value in read_values(index):
                    self._add_cell(role, recording_name, Annotation(value, path, None), names[index])

    def add_value(self, role: str, recording_name: str, annotation: Annotation) -> None:
        """Add a parsed annotation.

        Args:
            role: "split", "subject" or "list".
            recording_name: The entry name of the recording.
            annotation: The normalized value and its source location.

        Raises:
            EventFormatError: If the recording already has a different value for `role`.
        """
        existing = self.values[role].setdefault(recording_name, annotation)
        if existing.value != annotation.value:
            noun = "subject" if role == "subject" else "split"
            is_same_file = existing.path == annotation.path
            location = f"line {existing.line}" if is_same_file and existing.line else str(existing.path)
            cause = f"{noun} {annotation.value!r} of {recording_name} conflicts with {existing.value!r} in {location}"
            remedy = f"Assign one {noun} to each recording"
            remedy += ", or set data.split.subject_column to another column or null." if role == "subject" else "."
            raise EventFormatError(cause, remedy, annotation.line)

    def describe_ignored_columns(self) -> list[str]:
        """Return a message that lists the columns without a role or without values, or an empty list."""
        blank_cells = [
            cell for role, cells in self.blank_cells.items() if not self.values[role] for cell in cells.values()
        ]
        paths = self._ignored_columns | {f"{cell.value} (empty)": cell.path for cell in blank_cells}
        if not (names := list(paths)):
            return []
        column_list = ", ".join(names[:MAX_REPORTED_COLUMNS])
        if len(names) > MAX_REPORTED_COLUMNS:
            column_list += f" and {len(names) - MAX_REPORTED_COLUMNS} more"
        hint = "" if self.values["subject"] else " If one contains the subject, set data.split.subject_column to it."
        return [f"Ignored columns, as in {paths[names[0]].name}: {column_list}.{hint}"]

    def _add_cell(self, role: str, recording_name: str, cell: Annotation, column_name: str) -> None:
        """Parse a `split` or `subject` cell, and add its value."""
        extended_layouts = self._data_spec.extended_layouts
        if not cell.value or (extended_layouts and _MISSING_VALUE_PATTERN.fullmatch(cell.value)):
            self.blank_cells[role].setdefault(recording_name, cell._replace(value=column_name))
            return
        if role == "subject":
            subject = fold_case(cell.value) if extended_layouts else cell.value.casefold()
            value = escape_control_characters(normalize_integer(subject))
        elif (split := parse_split_name(cell.value)) is not None:
            value = split
        else:
            raise EventFormatError(f"unknown split {cell.value!r}", "Use train, validation or test.", cell.line)
        self.add_value(role, recording_name, cell._replace(value=value))

    def _add_ignored_columns(self, path: Path, names: Sequence[str], used_indices: Iterable[int]) -> None:
        used_indices = set(used_indices)
        for index, name in enumerate(names):
            if name and index not in used_indices:
                self._ignored_columns.setdefault(name, path)

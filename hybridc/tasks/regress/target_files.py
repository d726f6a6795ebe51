"""Parses regression label files: tables with a single row of targets, or with one row per time."""

import re
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hybridc.data.datasets.annotations import find_annotation_columns
from hybridc.data.events import EventFormatError, attach_file_context, open_text
from hybridc.data.parsing.columns import COLUMN_NAME_PATTERNS, TIME_UNIT_PATTERNS
from hybridc.data.parsing.label_tables import LABEL_FILE_SUFFIXES, MAX_PREAMBLE_LINES, LabelTable, split_cells
from hybridc.errors import escape_control_characters
from hybridc.spec.data import DataSpec
from hybridc.tasks.regress import Regress

LAYOUT_REMEDY = "Add a file NAME_labels.csv for each recording NAME, or use one directory with a labels.csv for each."
_COMMENT_PREFIXES = ("#", "%")
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_TIME_COLUMN_PATTERN = re.compile(rf"({COLUMN_NAME_PATTERNS['t']})( (in )?(?P<unit>\w+))?")


@dataclass(frozen=True)
class Targets:
    """The regression targets of one recording.

    Attributes:
        source: Path of the label file, or name of the sample, for error messages.
        names: Name of each output.
        values: Targets, of shape `(rows, outputs)`.
        times: Unconverted time of each row, of shape `(rows,)`. If None, a single row labels the entire recording.
        time_unit: Unit of `times`, or None if the file does not specify it.
        table: The label file, with roles assigned to the time and target columns only.
    """

    source: str
    names: list[str]
    values: np.ndarray
    times: np.ndarray | None = None
    time_unit: str | None = None
    table: LabelTable | None = None


class TargetFileSummary(NamedTuple):
    """The properties of a label file from which `hybridc init` infers the `task` section."""

    target_names: list[str]
    has_time_column: bool
    row_count: int


def is_target_file(path: Path) -> bool:
    """Return whether a file is named like a regression label file.

    Args:
        path: The file, which is not opened.
    """
    return path.suffix.lower() in LABEL_FILE_SUFFIXES and bool(
        re.search(r"(^|[_.-])(label|target)s?$", path.stem.lower())
    )


def read_targets(path: Path, task: Regress, data_spec: DataSpec | None = None) -> Targets:
    """Read a regression label file.

    Args:
        path: The label file.
        task: Selects the target columns, and the row rate if there is no time column.
        data_spec: Identifies the split and subject columns, which are not targets by default.

    Raises:
        InputError: If the file is malformed or does not match `task`.
    """
    with attach_file_context(path):
        first_line_number, separator, names = _detect_layout(path)
        time_index, time_unit = _find_time_column(names)
        # One column beyond the header is read, to detect rows that are too long.
        column_indices = {str(index): index for index in range(len(names) + 1)}
        table = LabelTable(path, first_line_number - 1, separator, column_indices, {})
        rows = [(line_number, _strip_brackets(list(cells.values()))) for line_number, cells in table.iterate_rows()]
        for line_number, cells in rows:
            if cells[-1]:
                cause = f"the row has more than {len(names)} values"
                raise EventFormatError(cause, "Use the same columns in all rows.", line_number)

        def parse_column(index: int) -> np.ndarray:
            description = f"column {names[index]}"
            return np.array([table.parse_number(cells[index], description, line_number) for line_number, cells in rows])

        if len(names) == 1 and len(rows) == task.outputs > 1 and not task.rate_hz:
            # One vector, saved as a column by `numpy.savetxt`.
            return Targets(str(path), [str(index) for index in range(task.outputs)], parse_column(0)[None])
        table = replace(table, names=tuple(names))
        default_indices = _find_default_targets(table, time_index, data_spec or DataSpec())
        target_indices = _select_target_columns(names, default_indices, task)
        used_indices = {str(index): index for index in (*target_indices, time_index) if index is not None}
        targets = Targets(
            str(path),
            [names[index] for index in target_indices],
            np.column_stack([parse_column(index) for index in target_indices]),
            table=replace(table, column_indices=used_indices),
        )
        if time_index is not None and task.rate_hz:
            cause = f"the file has the time column {names[time_index]!r}, and task.rate_hz is also set"
            raise EventFormatError(cause, "Remove task.rate_hz.")
        if time_index is not None:
            return replace(targets, times=parse_column(time_index), time_unit=time_unit)
        if task.rate_hz:
            return replace(targets, times=np.arange(len(rows)) / task.rate_hz, time_unit="s")
        if len(rows) > 1:
            remedy = "Add a header and a time column, such as t_ms, or set task.rate_hz to the rows per second."
            raise EventFormatError(f"the file has {len(rows):,} rows, but no time column", remedy)
        return targets


def inspect_target_file(path: Path, data_spec: DataSpec) -> TargetFileSummary:
    """Summarize a label file without parsing its values.

    Args:
        path: The label file.
        data_spec: Identifies the split and subject columns, which are not targets.
    """
    with attach_file_context(path):
        first_line_number, separator, names = _detect_layout(path)
        time_index, _ = _find_time_column(names)
        table = LabelTable(path, first_line_number - 1, separator, {}, {}, tuple(names))
        target_names = [names[index] for index in _find_default_targets(table, time_index, data_spec)]
        return TargetFileSummary(target_names, time_index is not None, sum(1 for _ in table.iterate_rows()))


def _find_default_targets(table: LabelTable, time_index: int | None, data_spec: DataSpec) -> list[int]:
    """Return the indices of all columns except the time, the split and the subject."""
    excluded_indices = {time_index}
    if data_spec.extended_layouts:
        excluded_indices.update(find_annotation_columns(table, data_spec).values())
    return [index for index in range(len(table.names)) if index not in excluded_indices]


def _detect_layout(path: Path) -> tuple[int, str, list[str]]:
    """Return the line number of the first data row, the separator, and the column names (indices without a header)."""
    header_line = ""
    with open_text(path) as file:
        for line_number, line in enumerate(islice(file, MAX_PREAMBLE_LINES), 1):
            if not line.strip(" \t\r\n,;|\"'"):
                continue
            separator = next((character for character in ";\t|," if character in line), " ")
            cells = _parse_cells(line, separator, line_number)
            numeric_count = sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in cells)
            is_text = numeric_count <= (len(cells) / 2 if separator == " " else 0)
            if is_text or line.lstrip().startswith(_COMMENT_PREFIXES):
                header_line = line
                continue
            header = _parse_cells(header_line.lstrip("#% "), separator, line_number - 1) if header_line else []
            if len(header) == len(cells) or (
                len(header) > len(cells) and not header_line.startswith(_COMMENT_PREFIXES)
            ):
                return line_number, separator, [escape_control_characters(name) for name in header]
            if header_line and not header_line.lstrip().startswith(_COMMENT_PREFIXES):
                cause = f"the row has {len(cells)} values, but the header has {len(header)} names"
                raise EventFormatError(
                    cause, "Name each column in the header, or start a title line with #.", line_number
                )
            return line_number, separator, [str(index) for index in range(len(cells))]
    raise EventFormatError("the file has no numeric row", "Write the targets as a table with one column per output.")


def _parse_cells(line: str, separator: str, line_number: int) -> list[str]:
    """Split `line` into cells, and drop trailing empty cells."""
    cells = _strip_brackets(split_cells(line, separator, line_number))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _strip_brackets(cells: list[str]) -> list[str]:
    """Remove the brackets of a printed tuple or list, but not of "(5)", which means -5 in a spreadsheet."""
    last_index = max((index for index, cell in enumerate(cells) if cell), default=0)
    delimiters = cells[0][:1] + cells[last_index][-1:] if cells else ""
    if delimiters == "[]" or (delimiters == "()" and not cells[0].endswith(")")):
        cells[0] = cells[0][1:].strip()
        cells[last_index] = cells[last_index][:-1].strip()
    return cells


def _find_time_column(names: list[str]) -> tuple[int | None, str | None]:
    """Return the index of the time column and the unit in its name. Each is None if it is absent."""
    normalized_names = [" ".join(re.findall(r"[^\W_]+", name.lower())) for name in names]
    for index, match in enumerate(map(_TIME_COLUMN_PATTERN.fullmatch, normalized_names)):
        if match and not match["unit"]:
            return index, None
        if match and (
            units := [unit for unit, pattern in TIME_UNIT_PATTERNS.items() if re.fullmatch(pattern, match["unit"])]
        ):
            return index, units[0]
    return None, None


def _select_target_columns(names: list[str], default_indices: list[int], task: Regress) -> list[int]:
    """Return the indices of the columns in task.columns, or `default_indices` if that field is not set."""
    available_names = ", ".join(names[:20])
    normalized_names = [name.casefold() for name in names]
    if task.columns is None:
        indices = default_indices
        if len(indices) != task.outputs:
            target_names = ", ".join(names[index] for index in indices[:20])
            cause = f"the file has {len(indices)} target columns ({target_names}), but task.outputs is {task.outputs}"
            remedy = "Select columns with task.columns, or change task.outputs. Name a time column t_ms."
            raise EventFormatError(cause, remedy)
    else:
        indices_by_name = {str(index): index for index in range(len(names))}
        indices_by_name |= {name: index for index, name in enumerate(normalized_names)}
        if missing_names := [name for name in task.columns if name.casefold() not in indices_by_name]:
            cause = f"the file has no column {missing_names[0]!r}"
            raise EventFormatError(cause, f"Set task.columns to a subset of: {available_names}.")
        indices = [indices_by_name[name.casefold()] for name in task.columns]
    if any(not normalized_names[index] or normalized_names.count(normalized_names[index]) > 1 for index in indices):
        raise EventFormatError(
            f"empty or duplicate column name in: {available_names}", "Use a unique name for each column."
        )
    return indices

"""Reading of label tables with a header row, as spreadsheets and scripts save them."""

import csv
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from hybridc.data.events import EventFormatError, attach_file_context, open_text
from hybridc.data.parsing.columns import TIME_UNIT_PATTERNS
from hybridc.errors import Diagnostic, InputError

LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_LABEL_FILE_BYTES = 1 << 28
MAX_PREAMBLE_LINES = 100
MAX_HEADER_CHARACTERS = 4096
_UNIT_SUFFIX = re.compile(rf" ({'|'.join(TIME_UNIT_PATTERNS.values())})$")


@dataclass(frozen=True)
class LabelTable:
    """A label file with a known header, separator and column roles."""

    path: Path
    header_line: int
    separator: str
    column_indices: dict[str, int]
    """The index of each role's column."""
    units: dict[str, str]
    """The time unit of each role whose column names one."""
    names: tuple[str, ...] = ()
    """All cells of the header."""

    def iterate_rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's line number and its cells by role. Blank rows and comments are skipped."""
        if self.path.stat().st_size > MAX_LABEL_FILE_BYTES:
            raise EventFormatError(
                f"a label file has at most {MAX_LABEL_FILE_BYTES >> 20} MB", "Split it into smaller files."
            )
        with open_text(self.path) as file:
            lines = islice(enumerate(file, 1), self.header_line, None)
            for line_number, line in _join_multiline_cells(lines, self.separator):
                if not line.lstrip().startswith("# ") and any(cells := split_cells(line, self.separator, line_number)):
                    row = {role: cells[i] if i < len(cells) else "" for role, i in self.column_indices.items()}
                    yield line_number, row

    def parse_number(self, cell: str, description: str, line: int) -> float:
        """Parse a cell as a finite number, with a decimal point or comma.

        Args:
            cell: The cell's text.
            description: The name of the value, for the error message.
            line: The row's line number, for the error message.
        """
        if self.separator == "," and re.search(r"\d,\d{3}\b", cell):
            raise EventFormatError(
                f"the comma in {cell} could separate thousands", "Remove thousands separators.", line
            )
        try:
            if math.isfinite(value := float(cell.replace(",", "."))):
                return value
        except ValueError:
            pass
        raise EventFormatError(f"{description} is {cell[:40]!r}", "Write a number.", line)


def _join_multiline_cells(lines: Iterator[tuple[int, str]], separator: str) -> Iterator[tuple[int, str]]:
    """Yield each row with the number of its first line. A line break within a quoted cell becomes a space."""
    # A quotation mark alone in a cell is a ditto mark, and starts no quoted cell.
    unclosed_cell_pattern = re.compile(rf'(^|{re.escape(separator)})"[^"\s{re.escape(separator)}]([^"]|"")*$')
    for line_number, line in lines:
        if line.count('"') % 2 and not line.lstrip().startswith("# ") and unclosed_cell_pattern.search(line):
            row_lines = [line]
            for _, continuation in lines:
                row_lines.append(continuation)
                if continuation.count('"') % 2:
                    break
            else:
                raise EventFormatError("a quoted cell has no closing quotation mark", "Add it.", line_number)
            line = " ".join(part.rstrip("\r\n") for part in row_lines)
        yield line_number, line


def open_label_table(path: Path, role_patterns: Mapping[str, str], required_roles: set[str]) -> LabelTable | None:
    """Find the header of a label file.

    Args:
        path: The file.
        role_patterns: A regular expression for each role's lower-case column name.
        required_roles: The roles that the header must have.

    Returns:
        The table, or None if the file has no such header.
    """
    if path.suffix.lower() not in LABEL_FILE_SUFFIXES or not path.is_file():
        return None
    for table in iterate_header_candidates(path):
        names = list(map(normalize_column_name, table.names))
        matches = {
            role: [index for index, name in enumerate(names) if re.fullmatch(pattern, _UNIT_SUFFIX.sub("", name))]
            for role, pattern in role_patterns.items()
        }
        if all(matches[role] for role in required_roles):
            if duplicate_indices := next((indices for indices in matches.values() if len(indices) > 1), None):
                duplicate_names = " and ".join(table.names[index] for index in duplicate_indices)
                cause = f"the columns {duplicate_names} have the same role"
                raise InputError(Diagnostic(cause, "Keep one of them.", path, table.header_line))
            indices = {role: indices[0] for role, indices in matches.items() if indices}
            units = {
                role: unit
                for role, index in indices.items()
                for unit, pattern in TIME_UNIT_PATTERNS.items()
                if re.search(rf" ({pattern})$", names[index])
            }
            return replace(table, column_indices=indices, units=units)
    return None


def iterate_header_candidates(path: Path) -> Iterator[LabelTable]:
    """Yield a table without roles for each of the first `MAX_PREAMBLE_LINES` lines of `path`, taken as its header."""
    with open_text(path) as file, attach_file_context(path):
        for line_number in range(1, MAX_PREAMBLE_LINES + 1):
            if not (line := file.readline(MAX_HEADER_CHARACTERS)):
                return
            line = line.lstrip("#% ")
            separator = next((candidate for candidate in ";\t|," if candidate in line), " ")
            yield LabelTable(path, line_number, separator, {}, {}, tuple(split_cells(line, separator, line_number)))


def normalize_column_name(name: str) -> str:
    """Return the words of `name` in lower case: "subject id" for `SubjectID` and `subject_id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def split_cells(line: str, separator: str, line_number: int) -> list[str]:
    """Split one row of a table into stripped cells.

    Args:
        line: The row's text.
        separator: The column separator.
        line_number: The row's line number, for the error message.
    """
    try:
        rows = csv.reader([line.strip(" \r\n")], delimiter=separator, skipinitialspace=True)
        return [cell.strip() for cell in next(rows)]
    except csv.Error as error:
        raise EventFormatError(f"invalid table row: {error}", "Export the file again.", line_number) from None

"""Reader for text and CSV files with one event per line, as cameras, scripts and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybridc.data.events import EventFormatError, Size, open_text
from hybridc.data.formats.base import Decoder
from hybridc.data.formats.cameras import get_camera_mask, select_camera_id
from hybridc.data.formats.sensor_sizes import find_size_in_text
from hybridc.data.parsing.columns import (
    Header,
    ReaderOptions,
    TableDecoder,
    find_column_roles,
    parse_header,
    require_header,
)
from hybridc.data.parsing.timestamps import WORD_PERIODS_US

MAX_PREAMBLE_LINES = 1000
MAX_LINE_LENGTH = 1 << 16
BLOCK_CHARACTERS = 1 << 21
SEPARATORS = ";\t|,"
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
# An empty row or a comment. A spreadsheet's #N/A, #REF! or #### is not a comment, but marks a lost value.
NON_EVENT_LINE = re.compile(r"""[-\s,;|"']*($|%|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))""")
POLARITY_WORD = re.compile(r"\b(?:(true|on)|false|off)\b", re.IGNORECASE)
WRAP_PERIODS_US = (*WORD_PERIODS_US, 1 << 24)


@dataclass(frozen=True)
class TextLayout:
    """The structure of a text file."""

    preamble_line_count: int
    """The number of lines before the first event."""
    separator: str | None
    field_count: int
    header: Header | None
    size: Size | None
    names: list[str]
    """The header's column names. The header may be repeated within the file."""


def open_text_table(path: Path, options: ReaderOptions) -> Decoder:
    """Open the text file `path`, with the reader `options`."""
    layout = _detect_layout(path, options)
    size = layout.size or (None if options.infer_sensor is False else _find_size_in_preamble(path, layout))
    table_decoder = TableDecoder(options, layout.header, size)

    def read_blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with open_text(path) as file:
            line_number = 1 + sum(1 for _ in itertools.islice(file, layout.preamble_line_count))
            while lines := file.readlines(BLOCK_CHARACTERS):
                yield _parse_block(lines, line_number, layout)
                line_number += len(lines)

    camera_id = None
    if layout.header and layout.header.camera_index is not None:
        camera_id = select_camera_id((cameras for _, cameras in read_blocks()), options)

    def iterate_chunks() -> Iterator[np.ndarray]:
        for table, cameras in read_blocks():
            rows = table if camera_id is None else table[get_camera_mask(cameras, camera_id)]
            yield table_decoder(list(rows.T))

    return Decoder("text", size, iterate_chunks, WRAP_PERIODS_US, table_decoder)


def _find_size_in_preamble(path: Path, layout: TextLayout) -> Size | None:
    with open_text(path) as file:
        return find_size_in_text("".join(itertools.islice(file, layout.preamble_line_count)))


def _split_fields(line: str, separator: str | None) -> list[str]:
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) if separator else line.split()
    fields = [field.strip().strip("\"'").strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _detect_separator(line: str, column_count: int) -> str | None:
    """Return the first separator that gives `column_count` columns; None means whitespace."""
    if line.count("\t") >= column_count - 1 and len(line.split()) == column_count:
        return None  # Tabs may be repeated to align columns.
    return next((separator for separator in SEPARATORS if line.count(separator) >= column_count - 1), None)


def _parse_names(line: str, column_count: int) -> list[str]:
    line = line.lstrip("#%/ ")
    separator = _detect_separator(line, column_count)
    # A unit in brackets belongs to the name before it.
    return _split_fields(line if separator else re.sub(r" (?=[(\[])", "", line), separator)


def _parse_values(line: str, separator: str | None) -> list[str]:
    return _split_fields(POLARITY_WORD.sub(lambda word: "1" if word[1] else "0", line.partition("#")[0]), separator)


def _detect_layout(path: Path, options: ReaderOptions) -> TextLayout:
    header: Header | None = None
    names: list[str] = []
    size, unparsed_lines = None, []
    with open_text(path) as file:
        for line_number in range(1, MAX_PREAMBLE_LINES):
            line = file.readline(MAX_LINE_LENGTH)
            if "\0" in line or len(line) == MAX_LINE_LENGTH:
                cause = "the file is not UTF-8 text with one event per line"
                raise EventFormatError(cause, "Save it as UTF-8 text or CSV.")
            column_count = len(header.order if header else options.columns or "txyp")
            separator = _detect_separator(line.partition("#")[0], column_count)
            values = _parse_values(line, separator)
            numeric_count = sum(bool(NUMBER.fullmatch(value)) for value in values)
            if header and not line:
                return TextLayout(line_number, None, len(names), header, size, names)
            if parsed_header := _parse_header_line(line, header):
                header, names = parsed_header
                if size_match := re.search(r"x@(\d{1,9})\W+y@(\d{1,9})", line):
                    size = int(size_match[2]), int(size_match[1])
            elif NON_EVENT_LINE.match(line):
                unparsed_lines.append((line_number, line))
            elif header:
                header_with_units = parse_header([f"{name} {unit}" for name, unit in zip(names, values, strict=False)])
                if numeric_count or not (header_with_units and header_with_units.get_time_unit(ReaderOptions())):
                    return TextLayout(line_number - 1, separator, len(names), header, size, names)
                header = header_with_units
            elif numeric_count >= min(3, column_count):
                header = _find_unrecognized_header(unparsed_lines, len(values), separator, options)
                if not header and len(values) != column_count:
                    remedy = "Name the columns t, x, y and p in a header, or set data.columns (--columns), as in txp."
                    raise EventFormatError(f"the line has {len(values)} values", remedy, line_number)
                return TextLayout(line_number - 1, separator, len(values), header, size, names)
            elif size_match := re.fullmatch(r"\s*(\d{1,9})[\s,;]+(\d{1,9})[\s,;]*", line):
                size = int(size_match[2]), int(size_match[1])
            else:
                unparsed_lines.append((line_number, line))
    for line_number, line in unparsed_lines:
        if {"t", "x"} <= find_column_roles(names := _parse_names(line, 2)).keys():
            cause = f"it is ambiguous whether one of the columns {', '.join(names)[:200]} is y or the polarity"
            remedy = "Name them t, x, y and p. Without y or p, remove all other columns."
            raise EventFormatError(cause, remedy, line_number)
    remedy = "Each line needs time, x, y and polarity. For fewer, name them in a header or set data.columns, as in tx."
    raise EventFormatError("no events were found", remedy)


def _parse_header_line(line: str, previous_header: Header | None) -> tuple[Header, list[str]] | None:
    """Parse a possible header. A comment such as `# time, x` does not replace a header with more roles."""
    for column_count in (4, 2):
        header = parse_header(names := _parse_names(line, column_count))
        if header and len(header.order) >= len(previous_header.order if previous_header else ""):
            return header, names
    return None


def _find_unrecognized_header(
    lines: list[tuple[int, str]], column_count: int, separator: str | None, options: ReaderOptions
) -> Header | None:
    """Find a line of unrecognized column names among titles and comments, so that it is not silently ignored."""
    for line_number, line in reversed(lines):
        names = _parse_names(line, column_count)
        roles = find_column_roles(names).keys()
        has_only_names = len(names) == column_count and not any(NUMBER.fullmatch(name) for name in names)
        is_comment = bool(NON_EVENT_LINE.match(line))
        has_row_format = _detect_separator(line, column_count) == separator and (separator or not is_comment)
        has_coordinate_names = {"x", "y"} <= roles and not is_comment
        if (has_only_names and (has_row_format or len(roles) >= 2)) or has_coordinate_names:
            return require_header(names, options, line_number)
    return None


def _parse_block(lines: list[str], first_line_number: int, layout: TextLayout) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of shape (events, roles), and the camera column, which is empty if there is none.

    A block of purely numeric rows is parsed by `np.loadtxt`; any other block is parsed line by line.
    """
    camera_index = layout.header.camera_index if layout.header else None
    column_indices = list(layout.header.column_indices if layout.header else range(layout.field_count))
    if not NON_EVENT_LINE.match(lines[0]):
        block = "".join(lines).lower().replace("true", "1").replace("false", "0")
        block = block if layout.separator == "," else block.replace(",", ".")
        with suppress(ValueError):
            table = np.loadtxt(block.split("\n"), delimiter=layout.separator, comments=None, quotechar='"', ndmin=2)
            if table.shape[1] == layout.field_count:
                return table[:, column_indices], np.empty(0) if camera_index is None else table[:, camera_index]
    rows, cameras = [], []
    for line_number, line in enumerate(lines, first_line_number):
        if NON_EVENT_LINE.match(line):
            continue
        values = _parse_values(line, layout.separator) if len(line) < MAX_LINE_LENGTH else []
        has_valid_length = max(column_indices) < len(values) <= layout.field_count
        if has_valid_length and all(NUMBER.fullmatch(values[i]) for i in column_indices):
            rows.append([float(values[i].replace(",", ".")) for i in column_indices])
            if camera_index is not None:
                cameras.append(values[camera_index] if camera_index < len(values) else "")
        elif not values or _parse_names(line, len(column_indices)) != layout.names:
            remedy = f"A line has {layout.field_count} columns, with numeric values for the event's fields."
            raise EventFormatError(f"{line.strip()[:60]!r} is not an event", remedy, line_number)
    return np.array(rows).reshape(-1, len(column_indices)), np.array(cameras)

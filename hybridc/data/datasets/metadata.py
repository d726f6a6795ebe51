"""Discovery and parsing of metadata files: tables of splits and subjects, and file lists such as test.txt."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from hybridc.data.datasets.annotations import Annotation, Annotations, find_annotation_columns, find_subject_column
from hybridc.data.datasets.files import (
    AUXILIARY_FILE_PATTERN,
    HIDDEN_PREFIXES,
    ROLE_SUFFIX_PATTERN,
    parse_split_name,
    strip_recording_suffixes,
)
from hybridc.data.events import EventFormatError, attach_file_context
from hybridc.data.formats import READERS
from hybridc.data.parsing.label_tables import (
    LABEL_FILE_SUFFIXES,
    LabelTable,
    iterate_header_candidates,
    normalize_column_name,
)
from hybridc.errors import InputError
from hybridc.spec.data import DataSpec

FILE_COLUMN_PATTERN = "(file|recording) ?(name|path)?|path"
MAX_CANDIDATE_FILES = 20
"""Number of text files per directory that are checked for a table header."""
_ID_COLUMN_PATTERN = "((file|recording|sample|clip|video|sequence|take)s?)? ?(id|name)?|fname|stem"
_LIST_WORD_PATTERN = re.compile(r"list|files|names|labels?|annotations?|metadata|index|(?<![a-z])ids", re.IGNORECASE)
_METADATA_STEM_PATTERN = re.compile(r"meta|split|subjects|participants|^labels?$", re.IGNORECASE)
_METADATA_DIRECTORY_PATTERN = re.compile(r"splits?|meta(data)?|lists?|annotations?|imagesets", re.IGNORECASE)


def parse_list_split(path: Path) -> str | None:
    """Return the split in the name of a file list, or None if the name contains none.

    Args:
        path: A file such as test.csv, validation_list.txt or trainlist01.txt.
    """
    return parse_split_name(re.sub("[ _-]+", " ", _LIST_WORD_PATTERN.sub(" ", path.stem)).strip(), at_end=True)


def find_metadata_tables(root: Path, data: DataSpec, excluded_names: Iterable[str] = ()) -> list[LabelTable]:
    """Return the metadata tables in `root` and in its split and metadata directories; see `open_metadata_table`.

    Args:
        root: The dataset directory.
        data: The `data` section of the spec.
        excluded_names: Paths relative to `root` that are known to be recordings or label files.
    """
    excluded_paths = {f"{root}{os.sep}{name}" for name in excluded_names}
    tables: list[LabelTable] = []
    for directory in _list_metadata_directories(root):
        with os.scandir(directory) as items:
            paths = [Path(item) for item in items if _is_text_file(item) and item.path not in excluded_paths]
        # Recordings and label files may also be text files. Most of them are numbered, so numbered names sort last.
        paths.sort(
            key=lambda path: (not _METADATA_STEM_PATTERN.search(path.stem), bool(re.search(r"\d", path.stem)), path)
        )
        for path in paths[:MAX_CANDIDATE_FILES]:
            has_metadata_name = _METADATA_STEM_PATTERN.search(path.stem) or parse_list_split(path)
            with suppress(*([] if has_metadata_name else [InputError])):
                tables += filter(None, [open_metadata_table(path, data)])
    return tables


def _is_text_file(item: os.DirEntry[str]) -> bool:
    name = item.name
    return name.lower().endswith(LABEL_FILE_SUFFIXES) and not (
        name.startswith(HIDDEN_PREFIXES) or AUXILIARY_FILE_PATTERN.search(name) or item.is_dir()
    )


def _list_metadata_directories(root: Path) -> list[Path]:
    with os.scandir(root) as items:
        names = sorted(item.name for item in items if item.is_dir() and not item.name.startswith(HIDDEN_PREFIXES))
    names = [
        name for name in names if parse_split_name(name, at_end=True) or _METADATA_DIRECTORY_PATTERN.fullmatch(name)
    ]
    return [root, *(root / name for name in names), *filter(Path.is_dir, [root / "ImageSets" / "Main"])]


def open_metadata_table(path: Path, data: DataSpec) -> LabelTable | None:
    """Open a text file as a metadata table.

    Args:
        path: The text file.
        data: The `data` section of the spec.

    Returns:
        A table with the column role `file` if the file lists recordings, a table without column roles if it assigns
        splits to subjects, and None otherwise.
    """
    candidates = list(iterate_header_candidates(path))
    # A title above the header may contain column names as words, so space-separated lines are checked last.
    with attach_file_context(path):
        for table in sorted(candidates, key=lambda table: table.separator == " "):
            columns = find_annotation_columns(table, data)
            file_index = _find_file_column(table, set(columns.values()))
            is_title = table.separator == " " and len(table.names) > 1 and not columns
            if file_index is not None and not is_title:
                return replace(table, column_indices={"file": file_index})
            if len(columns) == 2:
                return table
            if "split" in columns and table.separator != " " and sum(map(bool, table.names)) > 1:
                cause = f"table has a split column, but no file or subject column among {', '.join(table.names)}"
                remedy = "Rename the file column to `file`, or set data.split.subject_column."
                raise EventFormatError(cause, remedy, table.header_line)
    # A list without a header has one file name per line, optionally followed by the class.
    candidate = next((table for table in candidates if any(table.names)), None)
    if candidate and len(candidate.names) <= 2 and parse_list_split(path) and not ROLE_SUFFIX_PATTERN.search(path.stem):
        ends_with_extension = re.fullmatch(r".*\.[A-Za-z]\w*", " ".join(candidate.names))
        is_single_column = bool(ends_with_extension) and candidate.separator == " "
        return LabelTable(path, 0, "\t" if is_single_column else candidate.separator, {"file": 0}, {})
    return None


def _find_file_column(table: LabelTable, annotation_indices: set[int]) -> int | None:
    """Return the index of the column that identifies recordings.

    If the table has annotation columns, a generic name such as `id`, or a file name in the first row, also qualifies.
    """
    candidates = {index: normalize_column_name(name) for index, name in enumerate(table.names) if name}
    candidates = {index: name for index, name in candidates.items() if name and index not in annotation_indices}
    for pattern in (FILE_COLUMN_PATTERN, _ID_COLUMN_PATTERN) if annotation_indices else (FILE_COLUMN_PATTERN,):
        if indices := [index for index, name in candidates.items() if re.fullmatch(pattern, name)]:
            return indices[0]
    if annotation_indices:
        for _, row in islice(
            replace(table, column_indices={str(index): index for index in candidates}).iterate_rows(), 1
        ):
            return next((int(key) for key, cell in row.items() if Path(cell).suffix.lower() in READERS), None)
    return None


class RecordingIndex:
    """Looks up recordings by any trailing part of their path, with or without the file extension.

    Args:
        root: The dataset directory.
        names: POSIX paths of the recordings, relative to `root`.
    """

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        self._root, self._names = root, set(names)
        self._names_by_key: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._names):
            stem = strip_recording_suffixes(name)
            variants = name, stem, ROLE_SUFFIX_PATTERN.sub("", stem)
            for key in {key for path in variants for key in _iterate_path_tails(path)}:
                self._names_by_key[key].append(name)

    def find_recording(self, cell: str, table_path: Path, line: int) -> str | None:
        """Return the name of the recording that a table cell refers to, or None if there is none.

        Args:
            cell: A path, file name or stem.
            table_path: The table's path. Recordings in its directory take precedence.
            line: The line number of the cell, for error messages.

        Raises:
            EventFormatError: If several recordings match.
        """
        path = posixpath.normpath(cell.replace("\\", "/"))
        directory = Path(os.path.relpath(table_path.parent, self._root)).as_posix()
        # An absolute path from another machine has the recording's name as its suffix.
        for name in (posixpath.normpath(f"{directory}/{path}"), *_iterate_path_tails(path)):
            if name in self._names:
                return name
        keys = [f"{directory}/{path}", path]
        if AUXILIARY_FILE_PATTERN.search(path):  # the lists of image datasets refer to the recording's image file
            keys.append(Path(path).stem)
        matches = next(filter(None, map(self._names_by_key.get, keys)), [])
        if len(matches) > 1 and (local_matches := [name for name in matches if name.startswith(f"{directory}/")]):
            matches = local_matches
        if len(matches) > 1:
            cause = f"ambiguous file name {cell!r} matches {', '.join(matches[:3])}"
            raise EventFormatError(cause, "Use a path relative to the dataset directory.", line)
        return matches[0] if matches else None


def _iterate_path_tails(path: str) -> Iterator[str]:
    components = path.split("/")
    return ("/".join(components[start:]) for start in range(len(components)))


def read_file_metadata(table: LabelTable, index: RecordingIndex, annotations: Annotations) -> list[str]:
    """Add the splits and subjects from a table of recordings to `annotations`.

    Args:
        table: A table with a `file` column.
        index: Resolves the cells of that column.
        annotations: Modified in place.

    Returns:
        A message about the rows that match no recording, or an empty list.
    """
    unmatched_cells: dict[int, str] = {}
    matched_lines = set()

    def find_recording(line: int, cell: str) -> str | None:
        name = index.find_recording(cell, table.path, line)
        if name is None:
            unmatched_cells[line] = cell
        else:
            matched_lines.add(line)
        return name

    annotations.read_table(table, lambda line, row: find_recording(line, row["file"]))
    with attach_file_context(table.path):
        if not any(table.iterate_rows()):
            raise EventFormatError("table has no rows", "List the recordings, or remove this table.")
        if split := parse_list_split(table.path):
            for line, row in table.iterate_rows():
                if name := find_recording(line, row["file"]):
                    annotations.add_value("list", name, Annotation(split, table.path, line))
        if not unmatched_cells:
            return []
        line, cell = min(unmatched_cells.items())
        if not matched_lines and table.names:
            cause = f"no row matches a recording of the dataset; {cell!r} was not found"
            raise EventFormatError(cause, "Use paths relative to the dataset directory, or remove this table.", line)
    row_count = len(unmatched_cells)
    return [f"Rows of {table.path.name} that match no recording: {row_count:,}, such as {cell!r} in line {line}."]


def read_subject_splits(table: LabelTable, data: DataSpec) -> dict[str, Annotation]:
    """Return the split of each subject, keyed by the unnormalized subject cell.

    Args:
        table: A table with a subject column and a split column.
        data: The `data` section of the spec.
    """
    annotations = Annotations(data)
    subject_index = find_subject_column(table.names, data)
    assert subject_index is not None
    annotations.read_table(replace(table, column_indices={"key": subject_index}), lambda _, row: row["key"] or None)
    return annotations.values["split"]

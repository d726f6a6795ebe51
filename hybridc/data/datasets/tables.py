"""Layouts whose classes come from tables: a table of files, or one table of labeled spans per recording."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from hybridc.data.datasets.annotations import Annotation, Annotations
from hybridc.data.datasets.assignment import assign_splits_and_subjects
from hybridc.data.datasets.bags import merge_bag_files
from hybridc.data.datasets.catalog import Entry, LabeledSpans, get_natural_sort_key
from hybridc.data.datasets.files import (
    HIDDEN_PREFIXES,
    ROLE_SUFFIX_PATTERN,
    FileCatalog,
    iterate_files,
    parse_split_name,
)
from hybridc.data.datasets.metadata import FILE_COLUMN_PATTERN, MAX_CANDIDATE_FILES, parse_list_split
from hybridc.data.datasets.paired import PairedFileCatalog
from hybridc.data.events import EventFormatError, attach_file_context
from hybridc.data.formats.ros import is_bag_directory
from hybridc.data.parsing.class_names import ClassSpellings, normalize_integer
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.parsing.label_tables import LABEL_FILE_SUFFIXES, LabelTable, open_label_table
from hybridc.errors import Diagnostic, InputError
from hybridc.spec.data import DataSpec

COLUMN_PATTERNS = {
    "file": FILE_COLUMN_PATTERN,
    "class": "(class|label|category)( ?(id|name))?|gesture|activity|target",
    "start": "(t |time )?(start|begin|onset|from)( ?time)?",
    "end": "(t |time )?(end|stop|offset|to)( ?time)?",
}
SPAN_LAYOUT_REMEDY = "Add a file NAME_labels.csv with the columns start, end and class for each recording NAME."

type Rows = list[tuple[int, dict[str, str]]]
"""Pairs of a line number and the cells of that line by column role."""


def find_class_tables(root: Path, data: DataSpec) -> list[LabelTable]:
    """Return the tables that list files with their classes: a single one in `root`, or one per split.

    Args:
        root: The dataset directory.
        data: The `data` section of the spec.
    """
    tables = list(_iterate_tables(root, {"file", "class"}))
    if len(tables) > 1 and (not data.extended_layouts or not all(parse_list_split(table.path) for table in tables)):
        cause = f"both {tables[0].path.name} and {tables[1].path.name} list files and classes"
        remedy = "Merge them into one table with a `split` column, or name each after its split."
        raise InputError(Diagnostic(cause, remedy, root))
    if tables or not data.extended_layouts:
        return tables
    directories = sorted(path for path in root.iterdir() if parse_split_name(path.name, at_end=True) and path.is_dir())
    split_tables = [list(_iterate_tables(directory, {"file", "class"})) for directory in directories]
    return [tables[0] for tables in split_tables] if all(len(tables) == 1 for tables in split_tables) else []


def has_span_table(root: Path, roles: tuple[str, ...] = ("start", "end", "class")) -> bool:
    """Return whether a table of spans exists in `root` or along the chain of its first subdirectories.

    Args:
        root: The dataset directory.
        roles: The columns that the table must have, as keys of `COLUMN_PATTERNS`.
    """
    for directory, subdirectories, _ in os.walk(root):
        if any(_iterate_tables(Path(directory), set(roles))):
            return True
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(HIDDEN_PREFIXES))[:1]
    return False


def is_class_table(path: Path) -> bool:
    """Return whether a file is a table that assigns classes to files or spans.

    Args:
        path: A text file.
    """
    return any(open_label_table(path, COLUMN_PATTERNS, {"class", role}) for role in ("file", "start"))


def _iterate_tables(directory: Path, required_roles: set[str]) -> Iterator[LabelTable]:
    """Yield the tables in `directory` that have the columns `required_roles`.

    The directory may contain thousands of text recordings, so only the most likely candidates are opened.
    """
    with os.scandir(directory) as items:
        paths = [Path(item) for item in items if item.name.lower().endswith(LABEL_FILE_SUFFIXES)]
    paths = [path for path in paths if not path.name.startswith(HIDDEN_PREFIXES)]
    paths.sort(key=lambda path: (not ROLE_SUFFIX_PATTERN.search(path.stem), path.stat().st_size))
    for path in paths[:MAX_CANDIDATE_FILES]:
        # An unreadable file is an error only if its name identifies it as a label file.
        with suppress(*([] if ROLE_SUFFIX_PATTERN.search(path.stem) else [InputError])):
            if table := open_label_table(path, COLUMN_PATTERNS, required_roles):
                yield table


class TableCatalog(FileCatalog):
    """A catalog defined by tables with one row per file or, if they have start and end columns, per span.

    Args:
        root: The dataset directory.
        tables: The result of `find_class_tables`. File paths are relative to each table's directory.
        reader_options: Options for decoding the recordings.
        data: The `data` section of the spec.
    """

    def __init__(self, root: Path, tables: Sequence[LabelTable], reader_options: ReaderOptions, data: DataSpec) -> None:
        super().__init__(root, reader_options, data)
        self.spans: dict[str, LabeledSpans] = {}
        self.entries_by_split = {"train": []}
        self._names_by_key: dict[str, list[str]] | None = None
        classes, annotations = ClassSpellings(case_sensitive=data.extended_layouts), Annotations(data)
        for table in tables:
            relative_path = table.path.relative_to(root)
            self.label_files.add(relative_path.as_posix())
            with attach_file_context(table.path):
                self._read_table(table, relative_path.parent.as_posix(), classes, annotations)
        self.class_names = sorted(classes.get_names(), key=get_natural_sort_key)
        self.case_variants = classes.case_variants
        assign_splits_and_subjects(self, annotations)

    def _read_table(self, table: LabelTable, directory: str, classes: ClassSpellings, annotations: Annotations) -> None:
        """Add the recordings of `table`, which is in `directory` relative to the root."""
        if ("start" in table.column_indices) != ("end" in table.column_indices):
            cause = "table has only one of the columns start and end"
            raise EventFormatError(cause, "Add the missing column.", table.header_line)
        rows_by_name, names_by_line = defaultdict(list), {}
        for line, row in table.iterate_rows():
            names_by_line[line] = self._find_recording(row["file"], directory, line)
            rows_by_name[names_by_line[line]].append((line, row))
        if not rows_by_name:
            raise EventFormatError("table has no rows", "List each recording with its class.")
        annotations.read_table(table, lambda line, _: names_by_line[line])
        table_split = parse_list_split(table.path) or parse_split_name(directory)
        existing_names = {entry.name for entry in self.entries}
        for name, rows in sorted(rows_by_name.items()):
            first_line = rows[0][0]
            if name in existing_names:
                cause = f"{name} is already listed in another table"
                raise EventFormatError(cause, "List each recording in one table.", first_line)
            if table_split:
                annotations.add_value("list", name, Annotation(table_split, table.path, first_line))
            if "start" in table.column_indices:
                spans = self.spans[name] = _parse_spans(table, rows, classes)
                self.entries_by_split["train"].append(spans.annotate_entry(Entry(name)))
            else:
                self.entries_by_split["train"].append(Entry(name, _get_file_class(table, rows, classes)))

    def _find_recording(self, cell: str, directory: str, line: int) -> str:
        """Resolve `cell` to an entry name: as a path, or else as a file name with or without its extension."""
        path = os.path.normpath(cell.replace("\\", "/")).replace(os.sep, "/")
        for candidate in dict.fromkeys([self.root / directory / path, self.root / path]):
            if candidate.is_file() or is_bag_directory(candidate):
                return Path(os.path.relpath(candidate, self.root)).as_posix()
        if self._names_by_key is None:
            self._names_by_key = self._build_name_index()
        matches = self._names_by_key.get(path, [])
        matches = [name for name in matches if name.startswith(f"{directory}/")] or matches
        remedy = "Use a path relative to the table's directory."
        if not matches:
            raise EventFormatError(f"no such file {cell!r}", remedy, line)
        if len(matches) > 1:
            raise EventFormatError(f"ambiguous file name {cell!r} matches {', '.join(matches[:3])}", remedy, line)
        return matches[0]

    def _build_name_index(self) -> dict[str, list[str]]:
        """Return the relative paths of all files and bags by file name, by stem, and by path without extension."""
        names = [name.removeprefix("./") for name in iterate_files(self.root, ".")]
        bag_names = set(merge_bag_files(self.root, names)) - set(names) if self.data_spec.extended_layouts else set()
        names_by_key = defaultdict(list)
        for name in [*names, *sorted(bag_names)]:
            for key in {Path(name).name, Path(name).stem, name.removesuffix(Path(name).suffix)}:
                names_by_key[key].append(name)
        return names_by_key


class SpanFileCatalog(PairedFileCatalog):
    """A catalog of long recordings that each have a table of labeled spans. Arguments are those of `FileCatalog`."""

    def __init__(self, root: Path, reader_options: ReaderOptions, data: DataSpec) -> None:
        super().__init__(root, reader_options, _is_span_file, SPAN_LAYOUT_REMEDY, data)
        classes, annotations = ClassSpellings(case_sensitive=data.extended_layouts), Annotations(data)
        self.spans: dict[str, LabeledSpans] = {}
        for entry in self.entries:
            with attach_file_context(path := self.get_label_path(entry)):
                if (table := open_label_table(path, COLUMN_PATTERNS, {"start", "end", "class"})) is None:
                    raise EventFormatError("found no header with the columns start, end and class", SPAN_LAYOUT_REMEDY)
                self.spans[entry.name] = _parse_spans(table, list(table.iterate_rows()), classes)
            annotations.read_label_file(table, entry.name)
        if not classes.get_names():
            raise InputError(Diagnostic("the span tables have no rows", "Add a row for each span.", root))
        self.update_entries(lambda entry: self.spans[entry.name].annotate_entry(entry))
        self.class_names = sorted(classes.get_names(), key=get_natural_sort_key)
        self.case_variants = classes.case_variants
        assign_splits_and_subjects(self, annotations)


def _is_span_file(path: Path) -> bool:
    has_label_name = path.suffix.lower() in LABEL_FILE_SUFFIXES and path.stem.lower().endswith(
        ("label", "labels", "spans")
    )
    return has_label_name or open_label_table(path, COLUMN_PATTERNS, {"start", "end", "class"}) is not None


def _register_class(table: LabelTable, line: int, cell: str, classes: ClassSpellings) -> str:
    if not cell:
        raise EventFormatError("row has no class", "Specify the class, or remove the row.", line)
    return classes.register_spelling(normalize_integer(cell), table.path, line)


def _get_file_class(table: LabelTable, rows: Rows, classes: ClassSpellings) -> str:
    """Return the class of a file, which must be the same in all its `rows`."""
    names = [_register_class(table, line, row["class"], classes) for line, row in rows]
    for name, (line, _) in zip(names, rows, strict=True):
        if name != names[0]:
            cause = f"class {name!r} of this file conflicts with {names[0]!r} in line {rows[0][0]}"
            raise EventFormatError(cause, "Assign one class to each file.", line)
    return names[0]


def _parse_spans(table: LabelTable, rows: Rows, classes: ClassSpellings) -> LabeledSpans:
    times = [[table.parse_number(row[role], f"the {role}", line) for role in ("start", "end")] for line, row in rows]
    for (start, end), (line, _) in zip(times, rows, strict=True):
        if end <= start:
            raise EventFormatError(f"the span from {start:g} to {end:g} is empty", "Ensure that end > start.", line)
    units = {table.units[role] for role in ("start", "end") if role in table.units}
    if len(units) > 1:
        cause = f"the columns start and end have different units: {', '.join(sorted(units))}"
        raise EventFormatError(cause, "Use the same unit for both.", table.header_line)
    labels = [_register_class(table, line, row["class"], classes) for line, row in rows]
    return LabeledSpans(str(table.path), np.reshape(times, (-1, 2)), labels, next(iter(units), None))

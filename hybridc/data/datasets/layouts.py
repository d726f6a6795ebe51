"""Detection of the directory layout of a classification dataset."""

from pathlib import Path

from hybridc.data.datasets.annotations import Annotations
from hybridc.data.datasets.assignment import assign_splits_and_subjects
from hybridc.data.datasets.builtin.gesture import GestureCatalog, is_gesture_directory
from hybridc.data.datasets.builtin.heidelberg import HeidelbergCatalog, find_heidelberg_files
from hybridc.data.datasets.builtin.nmnist import NmnistArchiveCatalog, has_nmnist_archives
from hybridc.data.datasets.catalog import Catalog
from hybridc.data.datasets.class_directories import ClassDirectoryCatalog
from hybridc.data.datasets.files import check_dataset_directory
from hybridc.data.datasets.metadata import parse_list_split
from hybridc.data.datasets.ncars_groups import group_ncars_files
from hybridc.data.datasets.sources import get_data_path
from hybridc.data.datasets.tables import SpanFileCatalog, TableCatalog, find_class_tables, has_span_table
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import InputError
from hybridc.spec.data import DataSpec


def open_classification_dataset(data: DataSpec, description: str) -> Catalog:
    """Detect the layout of the directory `data.path`, and return its catalog.

    Args:
        data: The `data` section of the spec.
        description: Noun phrase for the expected directory, used in the error message if `data.path` is not set.
    """
    root = get_data_path(data, description)
    check_dataset_directory(root)
    reader_options = ReaderOptions.from_spec(data)
    if is_gesture_directory(root):
        return GestureCatalog(root)
    if has_nmnist_archives(root):
        return NmnistArchiveCatalog(root)
    if paths := find_heidelberg_files(root):
        return HeidelbergCatalog(paths, reader_options)
    prefers_tables = data.layout == "auto" and not _has_only_held_out_tables(root, data)
    if prefers_tables and (table_catalog := _open_table_layout(root, data)):
        return table_catalog
    try:
        catalog = ClassDirectoryCatalog(root, reader_options, data)
    except InputError:
        if table_catalog := _open_table_layout(root, data):
            return table_catalog
        if has_span_table(root, ("start",)):  # SpanFileCatalog reports the missing columns
            return SpanFileCatalog(root, reader_options, data)
        raise
    lacks_class_directories = len(catalog.class_names) < 2 or catalog.has_file_name_classes
    if lacks_class_directories and (table_catalog := _open_table_layout(root, data)):
        return table_catalog
    catalog.entries_by_split = {
        split: group_ncars_files(entries) for split, entries in catalog.entries_by_split.items()
    }
    assign_splits_and_subjects(catalog, Annotations(data), root)
    return catalog


def _has_only_held_out_tables(root: Path, data: DataSpec) -> bool:
    """Return whether tables such as test.csv only select the held-out recordings from class directories."""
    tables = find_class_tables(root, data) if data.extended_layouts else []
    if not tables or any(parse_list_split(table.path) not in ("validation", "test") for table in tables):
        return False
    row_count = sum(1 for table in tables for _ in table.iterate_rows())
    try:
        return row_count < len(ClassDirectoryCatalog(root, ReaderOptions(), data).entries)
    except InputError:
        return False


def _open_table_layout(root: Path, data: DataSpec) -> Catalog | None:
    """Return the catalog if class tables or span tables define the classes, and None otherwise."""
    if tables := find_class_tables(root, data):
        return TableCatalog(root, tables, ReaderOptions.from_spec(data), data)
    return SpanFileCatalog(root, ReaderOptions.from_spec(data), data) if has_span_table(root) else None

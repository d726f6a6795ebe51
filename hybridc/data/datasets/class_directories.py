"""The layout with one subdirectory per class, optionally below directories for splits and subjects."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hybridc.data.datasets.bags import merge_bag_files
from hybridc.data.datasets.catalog import Entry, get_natural_sort_key
from hybridc.data.datasets.files import (
    AUXILIARY_FILE_PATTERN,
    HIDDEN_PREFIXES,
    FileCatalog,
    iterate_files,
    parse_split_name,
)
from hybridc.data.datasets.groups import get_directory_subject
from hybridc.data.datasets.subject_directories import infer_file_name_classes
from hybridc.data.formats.ros import is_bag_directory
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import Diagnostic, InputError, escape_control_characters
from hybridc.spec.data import BASIC_SUBJECT_PATTERN, SUBJECT_PATTERN, DataSpec

CAMERA_SUFFIXES = (".bin", ".dat", ".raw", ".aedat", ".aedat2", ".aedat4", ".es", ".bs1", ".bs2", ".bag", ".mcap")
LAYOUT_REMEDY = "Use one subdirectory of recordings per class, optionally below train and test directories."


class ClassDirectoryCatalog(FileCatalog):
    """A dataset with the layout [SPLIT/][SUBJECT/]CLASS/RECORDING. The arguments are those of `FileCatalog`."""

    def __init__(self, root: Path, reader_options: ReaderOptions, data: DataSpec | None = None) -> None:
        super().__init__(_skip_wrapper_directory(root) if root.is_dir() else root, reader_options, data)
        data = self.data_spec
        self.entries_by_split = {}
        for split, directory in _find_split_directories(self.root):
            self.entries_by_split.setdefault(split, []).extend(self._list_entries(split, directory))
        self.has_file_name_classes = False
        """Whether the directories are subjects, and the file names are the classes."""
        may_be_subjects = (
            data.extended_layouts and data.layout != "classes" and not any(entry.group for entry in self.entries)
        )
        if may_be_subjects and (entries_by_split := infer_file_name_classes(self.root, self.entries_by_split, data)):
            self.entries_by_split, self.has_file_name_classes = entries_by_split, True
            example = self.entries[0]
            self.notes.append(f"Classes are inferred from file names: {example.name} has class {example.label}.")
        self.class_names = self._collect_class_names()

    def _collect_class_names(self) -> list[str]:
        """Return the sorted class names. Every class must occur in the training split, if there is one."""
        classes_by_split = {
            split: {entry.label for entry in entries} for split, entries in self.entries_by_split.items()
        }
        class_names = classes_by_split.get("train") or set().union(*classes_by_split.values())
        for split, split_classes in classes_by_split.items():
            if extra_classes := ", ".join(sorted(split_classes - class_names)):
                cause = f"the {split} directory has classes that are missing from the train directory: {extra_classes}"
                raise InputError(Diagnostic(cause, "Use the same class directory names in every split.", self.root))
        return sorted(class_names, key=get_natural_sort_key)

    def _list_entries(self, split: str, directory: Path) -> list[Entry]:
        extended_layouts = self.data_spec.extended_layouts
        has_subjects = self._has_subject_directories(directory)
        entries = []
        _reject_recordings(directory.glob("*"), "recording is not in a class directory")
        for parent in _list_subdirectories(directory) if has_subjects else [directory]:
            group = get_directory_subject(parent.name, self.data_spec) if has_subjects else None
            if has_subjects:
                _reject_recordings(parent.glob("*"), "recording is not in a class directory")
            class_directories = _list_subdirectories(parent)
            if has_subjects and extended_layouts and _has_only_split_names(class_directories):  # SUBJECT/SPLIT/CLASS
                class_directories = [path for child in class_directories for path in _list_subdirectories(child)]
            for class_directory in class_directories:
                paths = iterate_files(class_directory, class_directory.relative_to(self.root).as_posix())
                names = sorted(path for path in paths if not AUXILIARY_FILE_PATTERN.search(path.rpartition("/")[2]))
                if extended_layouts:
                    names = merge_bag_files(self.root, names)
                if not names and split == "train" and not has_subjects:
                    remedy = "Add recordings, or remove the directory."
                    raise InputError(Diagnostic("class directory has no recordings", remedy, class_directory))
                label = escape_control_characters(class_directory.name)
                entries += [Entry(name, label, group) for name in names]
        if not entries:
            raise InputError(Diagnostic("found no class directories with recordings", LAYOUT_REMEDY, directory))
        return entries

    def _has_subject_directories(self, directory: Path) -> bool:
        """Return whether `directory` has the layout SUBJECT/CLASS."""
        layout, extended_layouts = self.data_spec.layout, self.data_spec.extended_layouts
        if layout == "classes":
            return False
        parents = _list_subdirectories(directory)
        pattern = SUBJECT_PATTERN if extended_layouts else BASIC_SUBJECT_PATTERN
        if layout == "auto" and not (parents and all(re.search(pattern, path.name) for path in parents)):
            return False
        children = [
            [path for path in _list_subdirectories(parent) if not (extended_layouts and is_bag_directory(path))]
            for parent in parents
        ]
        if layout == "subjects":
            return any(children) or not extended_layouts
        return all(children) and not any(re.search(pattern, path.name) for paths in children for path in paths)


def has_class_directories(root: Path, reader_options: ReaderOptions) -> bool:
    """Return whether `root` is a valid dataset with at least two class directories.

    Args:
        root: The dataset directory.
        reader_options: Options for decoding the recordings.
    """
    try:
        return len(ClassDirectoryCatalog(root, reader_options).class_names) > 1
    except InputError:
        return False


def _list_subdirectories(directory: Path) -> list[Path]:
    with os.scandir(directory) as items:
        return sorted(Path(item) for item in items if item.is_dir() and not item.name.startswith(HIDDEN_PREFIXES))


def _has_only_split_names(directories: list[Path]) -> bool:
    return all(parse_split_name(directory.name, at_end=True) for directory in directories)


def _skip_wrapper_directory(root: Path) -> Path:
    """Return the only subdirectory of `root` if it wraps the dataset, as after extracting an archive, or `root`."""
    children = _list_subdirectories(root)
    is_wrapper = (
        len(children) == 1 and not parse_split_name(children[0].name, at_end=True) and _list_subdirectories(children[0])
    )
    return children[0] if is_wrapper else root


def _find_split_directories(root: Path) -> list[tuple[str, Path]]:
    """Return (split, directory) pairs. A directory without subdirectories is not a split: `train` may be a class."""
    directories = _list_subdirectories(root)
    splits = {
        path: split for path in directories if (split := parse_split_name(path.name)) and _list_subdirectories(path)
    }
    if len(splits) < len(directories) and not any(parse_split_name(path.name, at_end=True) for path in splits):
        if {"train", "test"} <= {parse_split_name(path.name, at_end=True) for path in directories}:
            cause = "the train and test directories have no class directories"
            raise InputError(Diagnostic(cause, LAYOUT_REMEDY, root))
        return [("train", root)]
    class_names = {child.name for path in splits for child in _list_subdirectories(path)}
    for directory in directories:
        if directory not in splits:
            _check_unused_directory(directory, class_names)
    split_directories = []
    for path, split in splits.items():
        children = _list_subdirectories(path)
        is_wrapped = (
            len(children) == 1 and parse_split_name(children[0].name) == split and _list_subdirectories(children[0])
        )
        split_directories.append((split, children[0] if is_wrapped else path))
    return split_directories or [("train", root)]


def _check_unused_directory(directory: Path, class_names: set[str]) -> None:
    """Raise InputError if a sibling of the split directories appears to contain samples."""
    if parse_split_name(directory.name, at_end=True) and any(iterate_files(directory, ".")):
        raise InputError(Diagnostic("split directory has no class directories", LAYOUT_REMEDY, directory))
    if class_names & {child.name for child in _list_subdirectories(directory)}:
        cause = "directory contains class directories, but its name is not a split name"
        remedy = "Rename it to train, validation or test, or move it out of the dataset."
        raise InputError(Diagnostic(cause, remedy, directory))
    _reject_recordings(directory.rglob("*"), "recording is outside the train, validation and test directories")


def _reject_recordings(paths: Iterable[Path], cause: str) -> None:
    """Raise InputError for the first camera file. Text and array files are ignored, since they are likely labels."""
    for path in paths:
        if path.suffix.lower() in CAMERA_SUFFIXES and not path.name.startswith(HIDDEN_PREFIXES):
            raise InputError(Diagnostic(cause, f"Move it. {LAYOUT_REMEDY}", path))

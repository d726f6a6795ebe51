"""The layout in which each recording has a label file. Files are paired by name, across directories."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from hybridc.data.datasets.bags import merge_bag_files
from hybridc.data.datasets.catalog import Entry, get_natural_sort_key
from hybridc.data.datasets.files import (
    AUXILIARY_FILE_PATTERN,
    ROLE_SUFFIX_PATTERN,
    FileCatalog,
    iterate_files,
    parse_split_name,
    strip_recording_suffixes,
)
from hybridc.data.datasets.metadata import find_metadata_tables
from hybridc.data.events import open_text
from hybridc.data.formats import READERS
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import Diagnostic, InputError, escape_control_characters
from hybridc.spec.data import DataSpec

CLASS_LIST_FILES = ("classes.txt", "obj.names")
# The auxiliary files of the Event-Camera Dataset, and the image lists of YOLO tools.
_IGNORED_TEXT_FILE_PATTERN = re.compile(r"(calib|groundtruth|images|imu|train|val|test)\.txt", re.IGNORECASE)
# DSEC: SEQUENCE/events/CAMERA/events.h5 and SEQUENCE/object_detections/CAMERA/tracks.npy.
_DSEC_FILE_PATTERN = re.compile(
    r"(?:.*?([^/]+)/)?(?:events/(left|right)/events\.h5|object_detections/(left|right)/tracks\.npy)"
)
_DSEC_AUXILIARY_FILE_PATTERN = re.compile(r"rectify_maps?\.h5|(\w+_)?timestamps(_\w+)?\.txt")


class PairedFileCatalog(FileCatalog):
    """A catalog of recordings that each have a label file. Directory names may specify the splits.

    Args:
        root: The dataset directory.
        reader_options: Options for decoding the recordings.
        is_label_file: Returns whether the file at an absolute path contains labels.
        layout_remedy: Description of the expected layout, for errors about unpaired files.
        data: The `data` section of the spec, or None for its defaults.
    """

    def __init__(
        self,
        root: Path,
        reader_options: ReaderOptions,
        is_label_file: Callable[[Path], bool],
        layout_remedy: str = "Add a file NAME_labels.csv for each recording NAME.",
        data: DataSpec | None = None,
    ) -> None:
        super().__init__(root, reader_options, data)
        self._layout_remedy = layout_remedy
        self._label_paths: dict[str, Path] = {}
        recording_paths, label_paths = [], []
        for path in self._list_files(is_label_file):
            is_auxiliary = AUXILIARY_FILE_PATTERN.search(path.name)
            if path.name.lower() in CLASS_LIST_FILES:
                self._read_class_list(path)
            elif path.suffix.lower() == ".xml" or not (is_auxiliary or _IGNORED_TEXT_FILE_PATTERN.fullmatch(path.name)):
                if is_label_file(self.root / path):
                    label_paths.append(path)
                elif not is_auxiliary:
                    recording_paths.append(path)
        splits = self._infer_directory_splits(recording_paths + label_paths)
        self.entries_by_split = {}
        for recording_path, label_path in self._pair_files(recording_paths, label_paths, splits):
            name = recording_path.as_posix()
            self.entries_by_split.setdefault(splits[recording_path.parent], []).append(Entry(name))
            self._label_paths[name] = label_path
            self.label_files.add(label_path.as_posix())
        if not self.entries_by_split:
            raise InputError(Diagnostic("found no recordings with labels", layout_remedy, root))

    def get_label_path(self, entry: Entry) -> Path:
        """Return the absolute path of a recording's label file.

        Args:
            entry: An entry of this catalog.
        """
        return self.root / self._label_paths[entry.name]

    def _list_files(self, is_label_file: Callable[[Path], bool]) -> list[Path]:
        """Return the relative paths of all files and bags, except metadata tables and DSEC's auxiliary files."""
        names = sorted((name.removeprefix("./") for name in iterate_files(self.root, ".")), key=get_natural_sort_key)
        if not self.data_spec.extended_layouts:
            return list(map(Path, names))
        keys = {name: self._get_pairing_key(Path(name)) for name in names if not AUXILIARY_FILE_PATTERN.search(name)}
        # Files with the same name in several directories, such as metadata.csv, do not form a pair.
        key_counts = Counter(key for key, _ in {(key, name.rpartition("/")[2]) for name, key in keys.items()})
        paired_names = {name for name, key in keys.items() if key and key_counts[key] > 1}
        # Storage files of a bag that have individual label files remain separate recordings.
        names = [*paired_names, *merge_bag_files(self.root, (name for name in names if name not in paired_names))]
        paths = sorted(map(Path, names), key=lambda path: get_natural_sort_key(path.as_posix()))
        if any(_DSEC_FILE_PATTERN.fullmatch(name) for name in paired_names):
            paths = [path for path in paths if not self._is_unused_dsec_file(path, key_counts)]
        file_counts = Counter(path.parent for path in paths if not AUXILIARY_FILE_PATTERN.search(path.name))
        # In a directory with a single recording, labels.csv is its label file even if it has a file column.
        keyless_names = [name for name, key in keys.items() if not key and file_counts[Path(name).parent] == 2]
        keyless_label_names = [name for name in keyless_names if is_label_file(self.root / name)]
        tables = find_metadata_tables(self.root, self.data_spec, [*paired_names, *keyless_label_names])
        # A label file with the columns subject and split would otherwise be classified as a table of subjects.
        tables = [table for table in tables if "file" in table.column_indices or not is_label_file(table.path)]
        metadata_paths = {table.path.relative_to(self.root) for table in tables}
        return [path for path in paths if path not in metadata_paths]

    def _is_unused_dsec_file(self, path: Path, key_counts: Counter[str]) -> bool:
        """Return True for calibration files, frame timestamps, and the right camera's events if they have no labels."""
        match = _DSEC_FILE_PATTERN.fullmatch(path.as_posix())
        is_unlabeled_camera = bool(match and match[2] == "right" and key_counts[self._get_pairing_key(path)] == 1)
        return is_unlabeled_camera or bool(_DSEC_AUXILIARY_FILE_PATTERN.fullmatch(path.name))

    def _get_pairing_key(self, path: Path) -> str:
        """Return the key that a recording and its label file have in common. It is "" for names such as labels.csv."""
        if not self.data_spec.extended_layouts:
            return ROLE_SUFFIX_PATTERN.sub("", path.stem).lower()
        if match := _DSEC_FILE_PATTERN.fullmatch(path.as_posix()):
            return f"{match[1]}/{match[2] or match[3]}"
        is_bag = path.suffix.lower() not in (*READERS, ".xml") and (self.root / path).is_dir()
        stem = strip_recording_suffixes(path.name if is_bag else path.stem)
        return strip_recording_suffixes(ROLE_SUFFIX_PATTERN.sub("", stem)).lower()

    def _read_class_list(self, path: Path) -> None:
        """Set `class_names` from a file with one name per line. Of two lists, one must be a prefix of the other."""
        with open_text(self.root / path) as file:
            names = [escape_control_characters(line.strip()) for line in file if line.strip()]
        if self.data_spec.extended_layouts:
            prefix, names = sorted([self.class_names, names], key=len)
            if names[: len(prefix)] != prefix:
                cause = f"class indices differ from those in {min(self.label_files)}"
                raise InputError(Diagnostic(cause, "Use one class list for the entire dataset.", self.root / path))
        self.class_names = names
        self.label_files.add(path.as_posix())

    def _infer_directory_splits(self, paths: list[Path]) -> dict[Path, str]:
        """Return the split of each parent directory. If a train directory exists, all must have a split name."""
        splits = {
            directory: next(filter(None, map(parse_split_name, directory.parts)), None)
            for directory in dict.fromkeys(path.parent for path in paths)
        }
        if "train" in splits.values() and None in splits.values():
            unnamed_directory = next(directory for directory, split in splits.items() if split is None)
            cause = "directory contains recordings or labels, but its name is not a split name"
            remedy = "Move them into train, validation or test, or out of the dataset."
            raise InputError(Diagnostic(cause, remedy, self.root / unnamed_directory))
        return {directory: split or "train" for directory, split in splits.items()}

    def _pair_files(
        self, recording_paths: list[Path], label_paths: list[Path], splits: dict[Path, str]
    ) -> list[tuple[Path, Path]]:
        """Return (recording, label file) pairs. Both files of a pair have the same split and pairing key."""
        recordings_by_directory = defaultdict(list)
        for path in recording_paths:
            recordings_by_directory[path.parent].append(path)
            recordings_by_directory[path].append(path)  # for a label file inside a bag directory
        paths_by_key: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path in sorted(recording_paths + label_paths, key=lambda path: get_natural_sort_key(path.as_posix())):
            key = self._get_pairing_key(path)
            # A file such as label.txt belongs to the only recording in its directory.
            if not key and len(recordings_by_directory[path.parent]) == 1:
                key = self._get_pairing_key(recordings_by_directory[path.parent][0])
            paths_by_key[splits[path.parent], key].append(path)
        all_label_paths = set(label_paths)
        return [pair for paths in paths_by_key.values() for pair in self._pair_by_distance(paths, all_label_paths)]

    def _pair_by_distance(self, paths: list[Path], all_label_paths: set[Path]) -> list[tuple[Path, Path]]:
        """Pair each recording in `paths`, which all have the same key, with the label file nearest in the tree."""
        label_paths = [path for path in paths if path in all_label_paths]
        recording_paths = [path for path in paths if path not in all_label_paths]
        if not recording_paths or not label_paths:
            cause = "label file has no recording" if label_paths else "file has no labels"
            is_supported = label_paths or recording_paths[0].suffix.lower() in READERS
            remedy = self._layout_remedy if is_supported else "It is not a recording. Move it out of the dataset."
            raise InputError(Diagnostic(cause, remedy, self.root / paths[0]))
        labels_by_directory = defaultdict(list)
        for path in label_paths:
            labels_by_directory[path.parent].append(path)
        recordings_by_label: dict[Path, Path] = {}
        for recording_path in recording_paths:
            # XML takes precedence over text, because it also specifies the sensor size.
            scores = {
                path: (len({*path.parts} & {*recording_path.parts[:-1]}), path.suffix == ".xml")
                for path in labels_by_directory[recording_path.parent] or label_paths
            }
            max_score = max(scores.values())
            candidates = [path for path, score in scores.items() if score == max_score]
            if len(candidates) > 1 or candidates[0] in recordings_by_label:
                cause = f"ambiguous pairing of recordings and label files among {', '.join(map(str, paths[:6]))}"
                remedy = "Use a unique name and one label file for each recording."
                raise InputError(Diagnostic(cause, remedy, self.root / recording_path))
            recordings_by_label[candidates[0]] = recording_path
        return [(recording_path, label_path) for label_path, recording_path in recordings_by_label.items()]

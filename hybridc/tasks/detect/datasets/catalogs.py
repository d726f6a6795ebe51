"""Catalogs that pair recordings with their boxes, from a directory or from in-memory sequences."""

import re
from abc import abstractmethod
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from hybridc.data.datasets.annotations import Annotations
from hybridc.data.datasets.assignment import assign_splits_and_subjects
from hybridc.data.datasets.catalog import Catalog, Entry
from hybridc.data.datasets.files import ROLE_SUFFIX_PATTERN, iterate_files
from hybridc.data.datasets.paired import PairedFileCatalog
from hybridc.data.datasets.sequences import SequenceCatalog
from hybridc.data.events import EventFormatError, attach_file_context, open_text
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import InputError
from hybridc.spec.data import DataSpec
from hybridc.tasks.detect.datasets.box_files import (
    BoxLabels,
    is_timed_box_file,
    normalize_class_name,
    read_box_annotations,
    read_labels,
)

LAYOUT_REMEDY = "For each recording NAME, add a file NAME_bbox.csv, NAME_bbox.npy, NAME.xml or, for YOLO, NAME.txt."
LABEL_SUFFIXES = (".xml", ".csv", ".tsv", ".txt", ".npy")
MAX_PROBED_FILES = 100  # per suffix


class BoxCatalog(Catalog):
    """A catalog of recordings with boxes. If `class_names` is not empty, an integer class is an index into it."""

    @abstractmethod
    def get_box_labels(self, entry: Entry) -> BoxLabels:
        """Return the boxes of a recording.

        Args:
            entry: An entry of this catalog.
        """


class BoxDirectoryCatalog(PairedFileCatalog, BoxCatalog):
    """A directory in which each recording has a box file.

    Args:
        root: The directory, which is searched recursively.
        data_spec: The spec's `data` section.
    """

    def __init__(self, root: Path, data_spec: DataSpec) -> None:
        super().__init__(root, ReaderOptions.from_spec(data_spec), _is_box_file, LAYOUT_REMEDY, data_spec)
        self._box_labels = {entry.name: read_labels(self.get_label_path(entry)) for entry in self.entries}
        self.update_entries(lambda entry: set_window_count(entry, self.get_box_labels(entry)))
        annotations = Annotations(data_spec)
        for name, labels in self._box_labels.items():
            read_box_annotations(labels, name, annotations, data_spec)
        assign_splits_and_subjects(self, annotations)

    def get_box_labels(self, entry: Entry) -> BoxLabels:
        return self._box_labels[entry.name]


class BoxSequenceCatalog(SequenceCatalog, BoxCatalog):
    """A sequence of `(events, boxes)`. The boxes are rows of (x0, y0, x1, y1, class) at the end of the events."""

    def get_box_labels(self, entry: Entry) -> BoxLabels:
        rows = np.asarray(self.get_label(entry), float)
        rows = rows if rows.size else rows.reshape(0, 5)
        with attach_file_context(entry.name):
            if rows.shape[1:] != (5,) or not np.isfinite(rows).all() or (rows[:, 2:4] < rows[:, :2]).any():
                cause = f"the boxes, of shape {rows.shape}, are not valid rows of x0, y0, x1, y1 and class"
                raise EventFormatError(cause, "Pass a finite array of shape (boxes, 5) with x0 <= x1 and y0 <= y1.")
        return BoxLabels(entry.name, rows[:, :4], [normalize_class_name(label) for label in rows[:, 4]])


def set_window_count(entry: Entry, labels: BoxLabels) -> Entry:
    """Return a copy of an entry with one sample per labeled time, or marked as a frame if its labels have no times.

    Args:
        entry: The entry of a recording.
        labels: The boxes of that recording.
    """
    if labels.times is None:
        return entry._replace(is_frame=True)
    return entry._replace(sample_count=len(np.unique(labels.times)))


def has_box_files(directory: Path) -> bool:
    """Return whether a directory has a file that is named like a box file or that parses to at least one box.

    Args:
        directory: The directory, which is searched recursively. At most `MAX_PROBED_FILES` per suffix are parsed.
    """
    paths = [directory / name for name in iterate_files(directory, ".") if name.lower().endswith(LABEL_SUFFIXES)]
    if any(is_timed_box_file(path) and "box" in path.stem.lower() for path in paths):
        return True
    for suffix in LABEL_SUFFIXES:
        for path in islice((path for path in paths if path.suffix.lower() == suffix), MAX_PROBED_FILES):
            with suppress(InputError):
                if _is_box_file(path) and len(read_labels(path).boxes):
                    return True
    return False


def _is_box_file(path: Path) -> bool:
    if is_timed_box_file(path) or path.suffix.lower() == ".xml":
        return True
    if path.suffix.lower() != ".txt" or ROLE_SUFFIX_PATTERN.search(path.stem):
        return False
    # A line of an event file has four fields, and a YOLO line has five.
    with open_text(path) as file:
        lines = [line for line in file.read(4096).splitlines() if line.strip() and not line.startswith("#")]
    return not lines or len(re.split(r"[\s;]+" if " " in lines[0] else r"[\s,;]+", lines[0].strip())) > 4

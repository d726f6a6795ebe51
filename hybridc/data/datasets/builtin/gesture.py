"""DVS128 Gesture (Amir et al. 2017) in its published layout: an AEDAT 3.1 file and a CSV label file per trial."""

import csv
from pathlib import Path

import numpy as np

from hybridc.data.datasets.catalog import Catalog, Entry
from hybridc.data.datasets.files import get_file_fingerprint
from hybridc.data.datasets.groups import SUBJECT_PREFIX
from hybridc.data.events import open_text
from hybridc.data.formats import read_events
from hybridc.data.store import DecodedRecording
from hybridc.data.transforms.spatial import DATASET_SENSORS
from hybridc.errors import Diagnostic, InputError

TRIAL_LIST_FILES = {"train": "trials_to_train.txt", "test": "trials_to_test.txt"}
CLASS_NAMES = (
    "hand_clapping",
    "right_hand_wave",
    "left_hand_wave",
    "right_arm_clockwise",
    "right_arm_counter_clockwise",
    "left_arm_clockwise",
    "left_arm_counter_clockwise",
    "arm_roll",
    "air_drums",
    "air_guitar",
    "other_gestures",
)


def is_gesture_directory(directory: Path) -> bool:
    """Return whether a directory contains DVS128 Gesture.

    Args:
        directory: The DvsGesture directory or its parent.
    """
    return any((root / TRIAL_LIST_FILES["train"]).is_file() for root in (directory, directory / "DvsGesture"))


class GestureCatalog(Catalog):
    """A catalog with one entry per labeled gesture.

    Args:
        root: The DvsGesture directory or its parent.
    """

    def __init__(self, root: Path) -> None:
        root = root.resolve()
        self.root = root / "DvsGesture" if (root / "DvsGesture").is_dir() else root
        self.identity, self.class_names = str(self.root), list(CLASS_NAMES)
        self._segments: dict[str, tuple[Path, int, int]] = {}
        """The trial path, start time and end time in µs, by entry name."""
        self._cached_trial: tuple[Path, np.ndarray] | None = None
        """The path and events of the most recently read trial."""
        self.entries_by_split = {
            split: [
                entry
                for trial_name in _read_text(self.root / list_name).split()
                for entry in self._list_gestures(self.root / trial_name)
            ]
            for split, list_name in TRIAL_LIST_FILES.items()
        }

    def read_recording(self, entry: Entry) -> DecodedRecording:
        trial_path, start_us, end_us = self._segments[entry.name]
        if self._cached_trial is None or self._cached_trial[0] != trial_path:
            self._cached_trial = trial_path, read_events(trial_path)
        events = self._cached_trial[1]
        events = events[slice(*events["t"].searchsorted([start_us, end_us]))].copy()
        events["t"] -= start_us
        return DecodedRecording(self.get_location(entry), events, DATASET_SENSORS["dvsgesture"])

    def get_fingerprint(self, entry: Entry) -> object:
        return get_file_fingerprint(self._segments[entry.name][0])

    def get_location(self, entry: Entry) -> str:
        return str(self.root / entry.name)

    def _list_gestures(self, trial_path: Path) -> list[Entry]:
        """Parse the label file of a trial, register its segments, and return their entries."""
        label_path = trial_path.with_name(f"{trial_path.stem}_labels.csv")
        group = SUBJECT_PREFIX + trial_path.name.partition("_")[0]
        entries = []
        for line, row in enumerate(csv.reader(_read_text(label_path).splitlines()), 1):
            if not any(row) or row[0].strip().lower() == "class":
                continue
            values = [int(cell) for cell in row if cell.strip().isdecimal()]
            if len(values) != 3 or not 1 <= values[0] <= len(CLASS_NAMES) or values[1] >= values[2]:
                remedy = "Use the format class,start,end, with a class from 1 to 11 and start < end in µs."
                raise InputError(Diagnostic(f"invalid gesture label {','.join(row)!r}", remedy, label_path, line))
            class_number, start_us, end_us = values
            name = f"{trial_path.name} from {start_us} to {end_us} µs"
            self._segments[name] = trial_path, start_us, end_us
            entries.append(Entry(name, CLASS_NAMES[class_number - 1], group))
        return entries


def _read_text(path: Path) -> str:
    if not path.is_file():
        remedy = "Extract the complete DVS128 Gesture archive, and specify its directory."
        raise InputError(Diagnostic("no such file", remedy, path))
    with open_text(path) as file:
        return file.read()

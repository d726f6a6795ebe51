"""SHD and SSC (Cramer et al. 2020) in their published layout: an HDF5 file per split, with a row per sample."""

from pathlib import Path

import numpy as np

from hybridc.data.datasets.catalog import Entry
from hybridc.data.datasets.files import HIDDEN_PREFIXES, FileCatalog, get_file_fingerprint, parse_split_name
from hybridc.data.datasets.groups import SUBJECT_PREFIX
from hybridc.data.events import EventFormatError, attach_file_context
from hybridc.data.formats.arrays import open_hdf5_arrays
from hybridc.data.formats.base import translate_library_errors
from hybridc.data.formats.tables import convert_to_events
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.store import DecodedRecording
from hybridc.errors import Diagnostic, InputError, escape_control_characters

TIMES_KEY = "spikes/times"
UNITS_KEY = "spikes/units"


def find_heidelberg_files(directory: Path) -> list[Path]:
    """Return the HDF5 files that have a split in their name and the SHD layout, such as shd_train.h5.

    Args:
        directory: The directory to search, non-recursively.
    """

    def has_layout(path: Path) -> bool:
        with attach_file_context(path), open_hdf5_arrays(path) as (arrays, _):
            return {TIMES_KEY, UNITS_KEY, "labels"} <= arrays.keys()

    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in (".h5", ".hdf5"))
    paths = [path for path in paths if not path.name.startswith(HIDDEN_PREFIXES)]
    return [path for path in paths if parse_split_name(path.stem) and has_layout(path)]


class HeidelbergCatalog(FileCatalog):
    """A catalog with one entry per row, named "FILE sample INDEX".

    Args:
        paths: The result of `find_heidelberg_files`.
        reader_options: Only `time_unit` is used. It defaults to seconds.
    """

    def __init__(self, paths: list[Path], reader_options: ReaderOptions) -> None:
        import h5py

        super().__init__(paths[0].parent, reader_options)
        self.label_files = {path.name for path in paths}
        self._fingerprints = {path.name: get_file_fingerprint(path) for path in paths}
        self.entries_by_split = {}
        for path in paths:
            if (split := parse_split_name(path.stem) or "") in self.entries_by_split:
                cause = f"multiple files contain the {split} split"
                raise InputError(Diagnostic(cause, "Use a separate directory for each dataset.", self.root))
            with attach_file_context(path):
                self.entries_by_split[split] = self._list_entries(path)
        files = {path.name: h5py.File(path, "r") for path in paths}
        self._spike_arrays = {name: (file[TIMES_KEY], file[UNITS_KEY]) for name, file in files.items()}

    def read_recording(self, entry: Entry) -> DecodedRecording:
        file_name, _, index = entry.name.rpartition(" sample ")
        with attach_file_context(self.get_location(entry)), translate_library_errors("HDF5"):
            t, x = (array[int(index)] for array in self._spike_arrays[file_name])
            events = convert_to_events({"t": t, "x": x}, ReaderOptions(self.reader_options.time_unit or "s"))
        return DecodedRecording(self.get_location(entry), events, None)

    def get_fingerprint(self, entry: Entry) -> object:
        return self._fingerprints[entry.name.rpartition(" sample ")[0]]

    def _list_entries(self, path: Path) -> list[Entry]:
        """Return the entries of one file, and add its classes to `class_names`."""
        with open_hdf5_arrays(path) as (arrays, _):
            labels = arrays["labels"][...]
            speakers = arrays["extra/speaker"][...].tolist() if "extra/speaker" in arrays else None
            has_equal_lengths = arrays[TIMES_KEY].shape == arrays[UNITS_KEY].shape == (len(labels),)
            if labels.dtype.kind not in "iu" or not has_equal_lengths:
                cause = f"expected {TIMES_KEY}, {UNITS_KEY} and integer labels of equal length"
                raise EventFormatError(cause, "Download the file again.")
            if "extra/keys" in arrays:
                class_names = [escape_control_characters(key.decode()) for key in arrays["extra/keys"][...]]
            else:
                class_names = [str(label) for label in np.unique(labels)]
                labels = np.unique(labels, return_inverse=True)[1]
            self.class_names = list(dict.fromkeys([*self.class_names, *class_names]))
            return [
                Entry(
                    f"{path.name} sample {index}",
                    class_names[label],
                    f"{SUBJECT_PREFIX}{speakers[index]}" if speakers else None,
                )
                for index, label in enumerate(labels.tolist())
            ]

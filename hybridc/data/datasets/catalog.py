"""The `Catalog` base class, which lists the recordings of a dataset without decoding them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from hybridc.data.events import CHUNK_EVENTS, EVENTS, Progress
from hybridc.data.parsing.class_names import CaseVariant
from hybridc.data.store import DecodedRecording, EventStore, open_cached_store
from hybridc.data.transforms.cleaning import CleanRule
from hybridc.errors import escape_control_characters

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
PREFIX_EVENT_COUNT = 4096
"""Number of leading events from which `Catalog.compute_prefix_hashes` computes a hash."""
PROGRESS_INTERVAL = 32
"""Number of single-sample recordings between two progress reports."""


class Entry(NamedTuple):
    """One recording of a catalog."""

    name: str
    """Unique within the dataset. For a file, its path relative to the dataset directory."""
    label: str = ""
    """The class, if the entire recording has a single one. Generated splits are stratified by it."""
    group: str | None = None
    """Recordings of one group are assigned to the same split. If None, `data.split.subject` determines the group."""
    sample_count: int = 1
    """Number of samples that its labels define."""
    is_frame: bool = False
    """Whether the recording is a single window, which may have been extracted from a longer scene."""


class LabeledSpans(NamedTuple):
    """The time spans of one recording, each with a class."""

    source: str
    """Path of the label file."""
    times: np.ndarray
    """Start and end times as written in the label file, of shape (spans, 2)."""
    labels: list[str]
    time_unit: str | None

    def annotate_entry(self, entry: Entry) -> Entry:
        """Return a copy of `entry` with one sample per span, and with the class if all spans have the same.

        Args:
            entry: The recording that these spans belong to.
        """
        return entry._replace(label=self.labels[0] if len(set(self.labels)) == 1 else "", sample_count=len(self.labels))


class Catalog(ABC):
    """The recordings of a dataset, grouped by split. Recordings are read on demand."""

    identity: str
    """Key of this dataset in the event cache."""
    class_names: list[str]
    entries_by_split: dict[str, list[Entry]]
    """A missing validation or test split is held out from `train`."""
    spans: Mapping[str, LabeledSpans] = MappingProxyType({})
    """Labeled spans by entry name, for recordings that have them."""
    is_simulated = False
    """Whether each recording is a deterministic function of its name."""
    has_single_sensor = False
    """Whether all recordings without a declared size come from one sensor, whose size is their combined extent."""
    notes: Sequence[str] = ()
    """Messages that describe how directories and label files were interpreted."""
    case_variants: Sequence[CaseVariant] = ()
    """Class names in the label files that differ only in case."""
    has_subject_column = False
    """Whether a column of the label files specifies the subjects."""

    @property
    def entries(self) -> list[Entry]:
        """The entries of all splits."""
        return [entry for split_entries in self.entries_by_split.values() for entry in split_entries]

    @abstractmethod
    def read_recording(self, entry: Entry) -> DecodedRecording:
        """Open or generate a recording.

        Args:
            entry: An entry of this catalog.
        """

    def get_fingerprint(self, entry: Entry) -> object:
        """Return a value whose `repr` changes whenever the recording changes, for cache invalidation.

        Args:
            entry: An entry of this catalog.
        """
        return None

    def get_location(self, entry: Entry) -> str:
        """Return the name that identifies a recording in messages, such as its absolute path.

        Args:
            entry: An entry of this catalog.
        """
        return entry.name

    def find_unused_files(self) -> dict[str, list[str]]:
        """Return the relative paths of the files that are not part of the dataset, grouped by reason."""
        return {}

    def list_notes(self) -> list[str]:
        """Return messages about unused files and columns, and about how the others were interpreted."""
        unused_file_notes = [
            f"Not used: {len(names):,} file{'s' * (len(names) > 1)}, such as {names[0]}: {reason}."
            for reason, names in self.find_unused_files().items()
        ]
        case_notes = [f"Treated as distinct: {variant.describe()}." for variant in self.case_variants[:1]]
        return list(map(escape_control_characters, [*self.notes, *case_notes, *unused_file_notes]))

    def update_entries(self, transform: Callable[[Entry], Entry | None]) -> None:
        """Replace each entry in place.

        Args:
            transform: Returns the new entry, or None to remove it.
        """
        self.entries_by_split = {
            split: list(filter(None, map(transform, entries))) for split, entries in self.entries_by_split.items()
        }

    def decode_recordings(self, entries: list[Entry], clean_rule: CleanRule, progress: Progress | None) -> EventStore:
        """Return a store with the events of `entries`, which are decoded unless they are cached.

        Args:
            entries: The recordings, in the order of the store's index.
            clean_rule: The rule for removing hot pixels and bursts.
            progress: Callback for decoding progress.
        """
        return self._open_store(
            entries, lambda: self._iterate_recordings(entries, "Decoding recordings", progress), clean_rule
        )

    def compute_prefix_hashes(self, entries: list[Entry], progress: Progress | None) -> list[str]:
        """Return a hash of each recording's first events, which identifies a long recording without decoding it all.

        Args:
            entries: The recordings to hash.
            progress: Callback for reading progress.
        """

        def iterate_prefixes() -> Iterator[DecodedRecording]:
            for recording in self._iterate_recordings(entries, "Opening recordings", progress):
                events = next(recording.iterate_chunks(CHUNK_EVENTS), np.empty(0, EVENTS))
                if len(events) > PREFIX_EVENT_COUNT:
                    events = events[: events["t"].searchsorted(events["t"][PREFIX_EVENT_COUNT], "right")]
                yield DecodedRecording(recording.name, events, None)

        store = self._open_store(entries, iterate_prefixes, None, "prefixes")
        return [f"{value:016x}" for value in store.index["hash"].tolist()]

    def _open_store(
        self,
        entries: list[Entry],
        decode: Callable[[], Iterable[DecodedRecording]],
        clean_rule: CleanRule,
        tag: str = "",
    ) -> EventStore:
        """Return the cached store for `entries` and `tag`. `decode` is called only on a cache miss."""
        selection_key = "\n".join([tag, *(entry.name for entry in entries)])
        fingerprint = repr([self.get_fingerprint(entry) for entry in entries])
        return open_cached_store(self.identity, selection_key, fingerprint, decode, clean_rule)

    def _iterate_recordings(
        self, entries: list[Entry], activity: str, progress: Progress | None
    ) -> Iterator[DecodedRecording]:
        for read_count, entry in enumerate(entries, 1):
            yield self.read_recording(entry)
            if progress and (
                read_count % PROGRESS_INTERVAL == 0 or read_count == len(entries) or entry.sample_count > 1
            ):
                progress(activity, read_count, len(entries))


def get_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key that compares digit sequences numerically, so that "a2" precedes "a10".

    Args:
        name: The string to sort by.
    """
    return [(int(token), token) if token.isdecimal() else (-1, token) for token in re.split(r"(\d+)", name)]

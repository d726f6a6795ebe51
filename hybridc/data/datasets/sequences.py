"""A catalog for user-provided sequences of (events, label) or (events, label, subject), such as Tonic datasets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hybridc.data.datasets.catalog import SPLIT_ALIASES, Catalog, Entry
from hybridc.data.datasets.groups import SUBJECT_PREFIX
from hybridc.data.events import SizedEvents, attach_file_context
from hybridc.data.formats.tables import convert_to_events
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.store import DecodedRecording, EventStore, create_temporary_store
from hybridc.data.transforms.cleaning import CleanRule
from hybridc.errors import HybridcError
from hybridc.spec.data import DataSpec

type SampleSource = Any
"""A `Catalog`, a user's sequence of (events, label), or a mapping from split names to such sequences."""
type UserValue = Any
"""A sample of a user's sequence, or one of its elements, before validation."""


class SequenceCatalog(Catalog):
    """A catalog of in-memory samples, which are not cached on disk.

    A Tonic dataset's `targets`, `users` and `sensor_size` are used unless a transform may have invalidated them.

    Args:
        source: A sequence of samples, or a mapping from split names to such sequences.
        data: The `data` section of the spec.
    """

    def __init__(self, source: SampleSource, data: DataSpec) -> None:
        self._sequences = _parse_source(source)
        self._reader_options = ReaderOptions.from_spec(data)
        self._labels: dict[str, UserValue] = {}
        self.identity, self.class_names = "sequences", []
        self.has_single_sensor = any(hasattr(samples, "sensor_size") for samples in self._sequences.values())
        self.entries_by_split = {}
        for split, samples in self._sequences.items():
            targets, users = getattr(samples, "targets", ()), getattr(samples, "users", ())
            has_targets = len(targets) == len(samples) and not _has_any_attribute(
                samples, "target_transform", "transforms"
            )
            self.entries_by_split[split] = []
            for index in range(len(samples)):
                label, *subjects = [targets[index]] if has_targets else self._get_sample(split, index)[1:]
                subjects = [users[index]] if len(users) == len(samples) else subjects
                name = f"{split} sample {index}"
                group = f"{SUBJECT_PREFIX}{to_python_value(subjects[0])}" if subjects else None
                self.entries_by_split[split].append(Entry(name, group=group))
                self._labels[name] = label

    def get_label(self, entry: Entry) -> UserValue:
        """Return the label of a sample, unconverted.

        Args:
            entry: An entry of this catalog.
        """
        return self._labels[entry.name]

    def read_recording(self, entry: Entry) -> DecodedRecording:
        split, _, index = entry.name.split()
        samples, raw_events = self._sequences[split], self._get_sample(split, int(index))[0]
        size = raw_events.sensor if isinstance(raw_events, SizedEvents) else None
        sensor_size = getattr(samples, "sensor_size", None)  # (width, height, polarities)
        if sensor_size and not _has_any_attribute(samples, "transform", "transforms"):
            size = sensor_size[1], sensor_size[0]
        with attach_file_context(entry.name):
            return DecodedRecording(entry.name, convert_to_events(raw_events, self._reader_options), size)

    def _open_store(
        self,
        entries: list[Entry],
        decode: Callable[[], Iterable[DecodedRecording]],
        clean_rule: CleanRule,
        tag: str = "",
    ) -> EventStore:
        return create_temporary_store(decode(), clean_rule)

    def _get_sample(self, split: str, index: int) -> Sequence[UserValue]:
        sample = self._sequences[split][index]
        if not isinstance(sample, tuple | list) or len(sample) not in (2, 3):
            raise HybridcError(
                f"invalid {split} sample {index} of type {type(sample).__name__}; expected a pair (events, label)"
            )
        return sample


def to_python_value(value: UserValue) -> UserValue:
    """Convert a NumPy or torch value to the built-in Python type, and an integral number to `int`.

    Args:
        value: A label or subject ID. Values of other types are returned unchanged.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    return int(value) if isinstance(value, int | float) and float(value).is_integer() else value


def _parse_source(source: SampleSource) -> dict[str, Sequence[UserValue]]:
    """Validate `source`, and return its sequences by canonical split name."""
    raw_splits = source if isinstance(source, Mapping) else {"train": source}
    sequences = {SPLIT_ALIASES.get(str(name).lower(), ""): samples for name, samples in raw_splits.items()}
    if "" in sequences or len(sequences) < len(raw_splits):
        names = ", ".join(map(str, raw_splits))
        raise HybridcError(f"invalid split names: {names}; expected train, validation and test, each at most once")
    for samples in sequences.values():
        if isinstance(samples, str) or not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
            raise HybridcError(f"data must be a sequence of (events, label), got {type(samples).__name__}")
    return sequences


def _has_any_attribute(samples: Sequence[UserValue], *attribute_names: str) -> bool:
    """Return whether at least one of the attributes exists and is not None."""
    return any(getattr(samples, name, None) is not None for name in attribute_names)

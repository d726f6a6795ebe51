"""The interface through which a task provides its labels. Splitting, windowing and augmentation are task-agnostic."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hybridc.data.datasets.catalog import Catalog, Entry
from hybridc.data.events import Size
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.transforms.spatial import Placement
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue

SUBJECT_COLUMN_FIELD = "data.split.subject_column"

type Label = Any
"""The label of one sample: a number or an array, depending on the task."""


class RecordingInfo(NamedTuple):
    """Properties of a decoded recording. Times are in the recording's time base, and sizes are (height, width)."""

    first_us: int
    """Timestamp of the first event."""
    last_us: int
    """Timestamp of the last event."""
    sensor: Size | None
    """The size that the file, the spec or the dataset declares."""
    extent: Size
    """The smallest size that contains all events."""
    dataset_extent: Size
    """The maximum `extent` of all recordings that were decoded together with this one."""


class Sample(NamedTuple):
    """A labeled part of a recording.

    It is the entire recording if both times are None, the input window that ends at `end_us` if only that is set, and
    the span from `start_us` to `end_us` otherwise.
    """

    label: Label
    """Positions are in sensor pixels."""
    end_us: int | None = None
    start_us: int | None = None
    sensor: Size | None = None
    """Overrides the recording's sensor size."""

    @property
    def is_timed(self) -> bool:
        """Whether the sample is a window that ends at the timestamp of its label."""
        return self.end_us is not None and self.start_us is None


class Marker(NamedTuple):
    """A box in sensor pixels, for drawing. If its corners coincide, it is a point."""

    x0: float
    y0: float
    x1: float
    y1: float
    text: str


class Labeller(ABC):
    """Reads the labels of a dataset for one task. A task selects its subclass with the attribute `labels`.

    The subclass is constructed with `(spec, source, progress)`. `source` is a `SampleSource`, or None to read the
    directory `data.path`. `progress` is a `Progress` callback or None.
    """

    catalog: Catalog
    names: list[str]
    """The names of the classes or outputs."""
    count_unit: ClassVar[str] = "samples"
    """The plural noun for the items that `count_labels` counts."""
    max_scaffold_side: ClassVar[int] = 64
    """The maximum input height and width, in pixels, of a spec that `hybridc init` generates."""

    @abstractmethod
    def build_samples(self, entry: Entry, recording: RecordingInfo) -> Sequence[Sample]:
        """Return the samples of a recording, sorted by time.

        Args:
            entry: An entry of `catalog`.
            recording: The time range and size of its events.
        """

    def check_samples(self) -> None:  # noqa: B027 - optional
        """Raise errors that are detectable only across recordings. Called after each batch of `build_samples` calls."""

    def check_labels(self) -> None:  # noqa: B027 - optional
        """Raise an error if the labels are invalid for training, such as too few classes. Not called for evaluation."""

    def stack_labels(self, labels: Sequence[Label]) -> np.ndarray:
        """Return an array of shape (samples, ...). A one-dimensional integer array is interpreted as class indices.

        Args:
            labels: The label of each sample.
        """
        return np.array(labels)

    def transform_labels(self, labels: np.ndarray, placement: Placement) -> np.ndarray:
        """Return the targets of a batch, of shape (batch, ...), with positions in input pixels.

        Args:
            labels: Stacked labels of shape (batch, ...), with positions in sensor pixels.
            placement: The spatial transform that was applied to the events.
        """
        return labels

    def remap_labels(self, labels: np.ndarray, index_map: np.ndarray) -> np.ndarray:
        """Return `labels` with new class or output indices, to evaluate a run on data with a subset of its classes.

        Args:
            labels: Stacked labels of shape (samples, ...).
            index_map: The new index of each element of `names`, of shape (len(names),).
        """
        return labels

    def list_notes(self) -> list[str]:
        """Return messages for the data summary about the samples built so far."""
        return []

    # The remaining methods are used only by `hybridc init` and `hybridc inspect`.

    @classmethod
    def infer_task_fields(
        cls, directory: Path, reader_options: ReaderOptions, user_fields: Mapping[str, YamlValue]
    ) -> YamlMapping | None:
        """Return the `task` fields needed to read a dataset, or None if it has no labels for this task.

        Args:
            directory: The dataset directory.
            reader_options: Options for decoding the recordings.
            user_fields: The `task` fields that the user has set, and `SUBJECT_COLUMN_FIELD` if that is set.
        """
        return None

    def count_labels(self, entry: Entry) -> Mapping[str, int]:
        """Return the number of labels in a recording by class name, or under the key "all" if there are no classes.

        Args:
            entry: An entry of `catalog`.
        """
        return {"all": entry.sample_count}

    def describe_label(self, label: Label) -> tuple[str, list[Marker]]:
        """Return a caption and the markers for drawing a label.

        Args:
            label: The label of one sample.
        """
        return "", []

    def count_stable_samples(self) -> int:
        """Return the number of consecutive label timestamps over which the labels are approximately constant."""
        return 1

    def get_scaffold_fields(self, size: Size) -> YamlMapping:
        """Return overrides, by dotted path, that adapt the generated classification spec to this task.

        Args:
            size: The input's (height, width).
        """
        return {}

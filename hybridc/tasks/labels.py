"""The default labeller, for datasets that are sequences of `(events, label)` with numeric or array labels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hybridc.data.datasets.catalog import Entry
from hybridc.data.datasets.sequences import SampleSource, SequenceCatalog
from hybridc.data.events import Progress
from hybridc.data.labelling import Labeller, RecordingInfo, Sample
from hybridc.errors import HybridcError
from hybridc.spec import Spec


class SequenceLabeller(Labeller):
    """Passes the labels of an in-memory or plug-in dataset through as float32.

    Args:
        spec: The spec of the run.
        source: The samples. None stands for a directory, which this labeller cannot read.
        progress: Unused.
    """

    catalog: SequenceCatalog

    def __init__(self, spec: Spec, source: SampleSource | None = None, progress: Progress | None = None) -> None:
        if source is None:
            remedy = "Set data.dataset to a plug-in, or give the task a `labels` class that reads directories."
            raise HybridcError(f"task {spec.task.kind!r} cannot read labels from a directory\n  {remedy}")
        self.catalog = SequenceCatalog(source, spec.data)
        self.names = []

    def build_samples(self, entry: Entry, recording: RecordingInfo) -> Sequence[Sample]:
        return [Sample(self.catalog.get_label(entry))]

    def stack_labels(self, labels: Sequence[ArrayLike]) -> np.ndarray:
        return np.array(labels, np.float32)

"""Loading of the training, validation and test splits of a spec, for any task."""

from functools import cached_property
from typing import TYPE_CHECKING

from hybridc.data.datasets import open_dataset
from hybridc.data.datasets.groups import assign_groups
from hybridc.data.datasets.sequences import SampleSource
from hybridc.data.events import Progress
from hybridc.data.labelling import Labeller
from hybridc.data.samples import Sampler, Selection
from hybridc.data.splits.exposure import InheritedFilter, Lineage
from hybridc.data.splits.partition import Partition
from hybridc.data.splits.shuffle import ShuffledPartition
from hybridc.data.splits.split import Split
from hybridc.errors import HybridcError

if TYPE_CHECKING:
    from hybridc.spec import Spec


class Data:
    """The three splits of a dataset. Each is decoded on first access.

    Args:
        spec: The spec that defines the input and the splits.
        labeller: Provides the catalog and the labels.
        progress: Callback for decoding progress.
        lineage: The data that the source runs of the weights have seen.
    """

    def __init__(
        self, spec: "Spec", labeller: Labeller, progress: Progress | None = None, lineage: Lineage | None = None
    ) -> None:
        self.spec, self.labeller = spec, labeller
        self.catalog, self.class_names = labeller.catalog, labeller.names
        self.catalog.entries_by_split = {
            split: assign_groups(entries, spec.data) for split, entries in self.catalog.entries_by_split.items()
        }
        self.sampler = Sampler(spec, labeller, progress)
        self.lineage = lineage or Lineage()
        self._filter = InheritedFilter(self.sampler, self.lineage if spec.data.split.exclude_inherited else Lineage())
        partition_class = ShuffledPartition if spec.data.split.draw == "shuffle" else Partition
        self.partition = partition_class(self.sampler, self._filter.find_seen_entries)

    @cached_property
    def train(self) -> Split:
        return self.build_split(self.partition.train, "training")

    @cached_property
    def validation(self) -> Split:
        return self.build_split(self._filter.filter_validation(self.partition.validation), "validation")

    @cached_property
    def test(self) -> Split:
        return self.build_split(self.partition.test, "test")

    def build_split(self, selection: Selection, purpose: str) -> Split:
        """Decode a selection of recordings or samples, and return it as a `Split`.

        Args:
            selection: Entries of `catalog`, or samples of them.
            purpose: The name of the split in error messages, such as "training".

        Raises:
            HybridcError: If the selection has no samples.
        """
        if not len(selection) or not len(samples := self.sampler.build_samples(selection)):
            remedy = "Add recordings (duplicates and recordings of one subject count as one), or change data.split."
            raise HybridcError(f"too few labeled windows remain for {purpose}. {remedy}")
        return Split(self.spec, samples, self.labeller)


def load_data(
    spec: "Spec",
    source: SampleSource = None,
    progress: Progress | None = None,
    *,
    require_all_classes: bool = True,
    lineage: Lineage | None = None,
) -> Data:
    """Open a dataset. Its recordings are decoded when a split is first accessed.

    Args:
        spec: The spec that defines the dataset, the task and the input.
        source: A sequence of (events, label), or a dict of such sequences by split. It replaces `data.dataset`.
        progress: Callback for download and decoding progress.
        require_all_classes: Validate the labels for training. If False, the data may have fewer classes than the spec.
        lineage: The data that source runs have seen, which is excluded from validation and test.
    """
    source = open_dataset(spec, progress) if source is None else source
    labeller: Labeller = spec.task.load_component("labels")(spec, source, progress)
    if require_all_classes:
        labeller.check_labels()
        if (column := spec.data.split.subject_column) not in ("auto", None) and not labeller.catalog.has_subject_column:
            cause = f"data.split.subject_column is {column!r}, but no label file has values in such a column"
            raise HybridcError(" ".join([f"{cause}. Correct it, or set it to auto.", *labeller.catalog.notes]))
    return Data(spec, labeller, progress, lineage)

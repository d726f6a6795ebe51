"""Reads classification labels: the class of each recording, or of each labeled span of a recording."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hybridc.data.datasets import open_classification_dataset
from hybridc.data.datasets.catalog import Catalog, Entry, get_natural_sort_key
from hybridc.data.datasets.sequences import SampleSource, SequenceCatalog, to_python_value
from hybridc.data.events import Progress, Size, attach_file_context
from hybridc.data.labelling import Labeller, Marker, RecordingInfo, Sample
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.parsing.label_times import convert_label_times
from hybridc.errors import Diagnostic, HybridcError, InputError, escape_control_characters
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue

if TYPE_CHECKING:
    from hybridc.spec import Spec

EXPECTED_LAYOUT = (
    "a directory with one subdirectory per class, or set data.dataset to nmnist (a download) or shapes (built in)"
)


class ClassLabeller(Labeller):
    """Labels each sample with a class index. Stacked labels are int64 of shape `(samples,)`.

    Args:
        spec: The spec of the run.
        source: A catalog or a sequence of samples. If None, the dataset is read from data.path.
        progress: Unused.
    """

    def __init__(
        self, spec: "Spec", source: Catalog | SampleSource | None = None, progress: Progress | None = None
    ) -> None:
        self._expected_class_count = spec.task.output_size
        self._data_spec = spec.data
        if source is None:
            self.catalog = open_classification_dataset(spec.data, EXPECTED_LAYOUT)
        elif isinstance(source, Catalog):
            self.catalog = source
        else:
            self.catalog = sequences = SequenceCatalog(source, spec.data)
            self._assign_class_names(sequences)
        dataset_names = self.catalog.class_names
        self.names = list(spec.data.classes or dataset_names)
        if set(self.names) - set(dataset_names) or len(set(self.names)) < len(self.names):
            raise HybridcError(
                f"data.classes is {self.names}; expected distinct classes of the dataset: {', '.join(dataset_names)}"
            )
        self._class_indices = {name: index for index, name in enumerate(self.names)}
        if spec.data.classes:
            self.catalog.update_entries(self._filter_entry)

    def check_labels(self) -> None:
        if (class_count := len(self.names)) != self._expected_class_count:
            cause = (
                f"the data has {class_count} classes ({', '.join(self.names[:20])}), "
                f"but task.classes is {self._expected_class_count}"
            )
            diagnostic = Diagnostic(cause, f"Set it to {class_count}, or select classes with data.classes.")
            raise InputError(diagnostic, *(variant.to_diagnostic() for variant in self.catalog.case_variants[:3]))

    def build_samples(self, entry: Entry, recording: RecordingInfo) -> Sequence[Sample]:
        if (spans := self.catalog.spans.get(entry.name)) is None:
            return [Sample(self._class_indices[entry.label])]
        with attach_file_context(spans.source):
            times_us = convert_label_times(
                spans.times.ravel(), spans.time_unit, recording.first_us, recording.last_us, self._data_spec
            )
        rows = sorted(set(zip(times_us[0::2].tolist(), times_us[1::2].tolist(), spans.labels, strict=True)))
        return [
            Sample(self._class_indices[name], end_us, start_us)
            for start_us, end_us, name in rows
            if name in self._class_indices
        ]

    def stack_labels(self, labels: Sequence[int]) -> np.ndarray:
        return np.array(labels, np.int64)

    def remap_labels(self, labels: np.ndarray, index_map: np.ndarray) -> np.ndarray:
        return index_map[labels]

    @classmethod
    def infer_task_fields(
        cls, directory: Path, reader_options: ReaderOptions, user_fields: Mapping[str, YamlValue]
    ) -> YamlMapping:
        return {"classes": 2}  # a placeholder: reading the dataset does not depend on the class count

    def count_labels(self, entry: Entry) -> Mapping[str, int]:
        spans = self.catalog.spans.get(entry.name)
        return Counter(spans.labels) if spans else {entry.label: 1}

    def describe_label(self, label: int) -> tuple[str, list[Marker]]:
        return self.names[label], []

    def get_scaffold_fields(self, size: Size) -> YamlMapping:
        if len(self.names) < 2:
            raise HybridcError(f"training needs recordings of two or more classes; found {', '.join(self.names)}")
        return {"task.classes": len(self.names)}

    def _filter_entry(self, entry: Entry) -> Entry | None:
        """Restrict the sample count of `entry` to the classes in data.classes. Return None if no sample remains."""
        spans = self.catalog.spans.get(entry.name)
        sample_count = sum(name in self._class_indices for name in (spans.labels if spans else [entry.label]))
        return entry._replace(sample_count=sample_count) if sample_count else None

    def _assign_class_names(self, catalog: SequenceCatalog) -> None:
        """Set `catalog.class_names` and the label of each entry from the strings or integers of the samples."""
        labels = [to_python_value(catalog.get_label(entry)) for entry in catalog.entries]
        class_count = self._expected_class_count
        if all(isinstance(label, str) for label in labels):
            catalog.class_names = sorted(map(escape_control_characters, set(labels)), key=get_natural_sort_key)
        elif all(isinstance(label, int) and (0 <= label < class_count or self._data_spec.classes) for label in labels):
            catalog.class_names = [str(label) for label in sorted({*labels, *range(class_count)})]
        else:
            examples = ", ".join(sorted(set(map(repr, labels)), key=get_natural_sort_key)[-12:])
            raise HybridcError(
                f"labels must be all strings, or all integers from 0 to {class_count - 1} (task.classes - 1); "
                f"found {examples}"
            )

        def set_class_name(entry: Entry) -> Entry:
            return entry._replace(label=escape_control_characters(str(to_python_value(catalog.get_label(entry)))))

        catalog.update_entries(set_class_name)

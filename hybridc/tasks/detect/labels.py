"""Reads detection labels: for each labeled time of a recording, the boxes of the window that ends at that time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from hybridc.data.datasets import check_no_path, get_data_path
from hybridc.data.datasets.catalog import Entry, get_natural_sort_key
from hybridc.data.datasets.sequences import SampleSource
from hybridc.data.events import EventFormatError, Progress, Size, attach_file_context
from hybridc.data.labelling import Labeller, Marker, RecordingInfo, Sample
from hybridc.data.parsing.class_names import ClassSpellings, fold_case
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.parsing.label_times import convert_label_times
from hybridc.data.transforms.spatial import Placement
from hybridc.errors import Diagnostic, HybridcError, InputError
from hybridc.spec.data import DataSpec
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue
from hybridc.tasks.detect import Detect
from hybridc.tasks.detect.datasets.box_files import BoxLabels
from hybridc.tasks.detect.datasets.catalogs import (
    BoxCatalog,
    BoxDirectoryCatalog,
    BoxSequenceCatalog,
    has_box_files,
    set_window_count,
)
from hybridc.tasks.detect.datasets.wall import WallCatalog

if TYPE_CHECKING:
    from hybridc.spec import Spec

NO_BOX = -1  # the class index of a padding row
MAX_BOXES_PER_WINDOW = 1000
MIN_VISIBLE_FRACTION = 0.3  # a box is dropped unless more of its area remains after cropping and augmentation


class BoxLabeller(Labeller):
    """Labels each window with its boxes.

    Stacked labels are float32 rows of (x0, y0, x1, y1, class), of shape `(windows, boxes, 5)`, padded with `NO_BOX`.
    If the dataset has difficult boxes and task.difficult is "ignore", a sixth column is 1 for these boxes.

    Args:
        spec: The spec of the run.
        source: A catalog or a sequence of samples. If None, recordings and label files are read from data.path.
        progress: Unused.
    """

    catalog: BoxCatalog
    count_unit = "boxes"
    max_scaffold_side = 240

    def __init__(
        self, spec: "Spec", source: BoxCatalog | SampleSource | None = None, progress: Progress | None = None
    ) -> None:
        task = cast(Detect, spec.task)
        self._data_spec, self._input_size = spec.data, spec.input.size
        self._expected_class_count = task.classes
        self.catalog = _open_catalog(spec.data, source)
        self._labels = {entry.name: self.catalog.get_box_labels(entry) for entry in self.catalog.entries}
        has_difficult_boxes = any(any(labels.difficult_flags) for labels in self._labels.values())
        self._column_count = 6 if has_difficult_boxes and task.difficult == "ignore" else 5
        self.catalog.update_entries(lambda entry: set_window_count(entry, self._labels[entry.name]))
        self._canonical_names = self._resolve_spellings()
        self._source_by_class = {
            name: labels.source for labels in self._labels.values() for name in self._get_row_classes(labels) if name
        }
        self.names = self._select_classes()
        self._class_indices = {name: index for index, name in enumerate(self.names)}
        # Box counts by label file.
        self._on_sensor_counts: Counter[str] = Counter()
        self._off_sensor_counts: Counter[str] = Counter()

    def check_labels(self) -> None:
        if (class_count := len(self.names)) != self._expected_class_count:
            cause = (
                f"the boxes have {class_count} classes ({', '.join(self.names[:20])}), "
                f"but task.classes is {self._expected_class_count}"
            )
            remedy = f"Set it to {class_count}, correct the class names, or select classes with data.classes."
            diagnostic = Diagnostic(cause, remedy, self._source_by_class.get(self.names[-1]))
            raise InputError(diagnostic, *(variant.to_diagnostic() for variant in self.catalog.case_variants[:3]))

    def build_samples(self, entry: Entry, recording: RecordingInfo) -> Sequence[Sample]:
        labels = self._labels[entry.name]
        class_indices = np.array([self._class_indices.get(name, NO_BOX) for name in self._get_row_classes(labels)])
        with attach_file_context(labels.source):
            boxes, sensor_size = self._convert_to_sensor_pixels(labels, recording)
            end_times_us, row_groups = self._group_rows_by_time(labels, recording)
            difficult_flags = labels.difficult_flags or np.zeros(len(class_indices))
            rows = np.column_stack([boxes, class_indices, difficult_flags])[:, : self._column_count]
            has_class = class_indices != NO_BOX
            is_valid = has_class & (boxes[:, 2:] > boxes[:, :2]).all(1)
            valid_groups = [group[is_valid[group]] for group in row_groups]
            windows = [rows[group] for group in valid_groups]
            if (box_count := max(map(len, windows))) > MAX_BOXES_PER_WINDOW:
                cause = f"{box_count} boxes have the same time; expected at most {MAX_BOXES_PER_WINDOW}"
                raise EventFormatError(cause, "Check the time column.")
        self._on_sensor_counts[labels.source] = int(is_valid.sum())
        self._off_sensor_counts[labels.source] = int((has_class & ~is_valid).sum())
        return [Sample(rows, end_us, sensor=sensor_size) for rows, end_us in zip(windows, end_times_us, strict=False)]

    def check_samples(self) -> None:
        if (off_sensor_count := self._off_sensor_counts.total()) > self._on_sensor_counts.total():
            cause = (
                f"most boxes of the dataset ({off_sensor_count}) lie outside the sensor, including some in this file"
            )
            remedy = "Specify boxes in sensor pixels, or check data.sensor."
            raise InputError(Diagnostic(cause, remedy, self._off_sensor_counts.most_common(1)[0][0]))

    def list_notes(self) -> list[str]:
        if not (off_sensor_count := self._off_sensor_counts.total()):
            return []
        source = self._off_sensor_counts.most_common(1)[0][0]
        return [f"Boxes outside the sensor: dropped {off_sensor_count:,}, most from {source}."]

    def stack_labels(self, labels: Sequence[np.ndarray]) -> np.ndarray:
        max_box_count = max([1, *map(len, labels)])
        padded_labels = np.full((len(labels), max_box_count, self._column_count), NO_BOX, np.float32)
        for rows, boxes in zip(padded_labels, labels, strict=True):
            rows[: len(boxes)] = boxes
        return padded_labels

    def transform_labels(self, labels: np.ndarray, placement: Placement) -> np.ndarray:
        """Replace each box with the bounding box of its transformed corners, clipped to the input."""
        corners = placement.to_input(labels[..., [[0, 1], [2, 1], [0, 3], [2, 3]]])
        boxes = np.stack([corners.min(2), corners.max(2)], 2)
        clipped_boxes = boxes.clip(0, placement.size[::-1])
        full_area, visible_area = (np.diff(box, axis=2)[:, :, 0].prod(-1) for box in (boxes, clipped_boxes))
        class_indices = np.where(visible_area > MIN_VISIBLE_FRACTION * full_area, labels[..., 4], NO_BOX)
        columns = [clipped_boxes.reshape(len(labels), -1, 4), class_indices[..., None], labels[..., 5:]]
        return np.concatenate(columns, -1, dtype=np.float32)

    def remap_labels(self, labels: np.ndarray, index_map: np.ndarray) -> np.ndarray:
        labels = labels.copy()
        labels[..., 4] = np.append(index_map, NO_BOX)[labels[..., 4].astype(int)]
        return labels

    @classmethod
    def infer_task_fields(
        cls, directory: Path, reader_options: ReaderOptions, user_fields: Mapping[str, YamlValue]
    ) -> YamlMapping | None:
        # The class count is a placeholder, which `get_scaffold_fields` replaces after the boxes have been read.
        return {"classes": 1} if "kind" in user_fields or has_box_files(directory) else None

    def count_labels(self, entry: Entry) -> Mapping[str, int]:
        return Counter(filter(None, self._get_row_classes(self._labels[entry.name])))

    def describe_label(self, label: np.ndarray) -> tuple[str, list[Marker]]:
        markers = [Marker(x0, y0, x1, y1, self.names[int(index)]) for x0, y0, x1, y1, index, *_ in label.tolist()]
        caption = ", ".join(marker.text for marker in markers[:3]) + "…" * (len(markers) > 3)
        return caption or "no boxes", markers

    def get_scaffold_fields(self, size: Size) -> YamlMapping:
        layers = {"stem": {"channels": 8, "kernel": 5, "stride": 2, "delay": 0}}
        if is_large_input := max(size) > 64:
            layers["out"] = {"channels": 8, "stride": 2, "delay": 0}
        stacks = [{"blocks": 1, "channels": 16, "pool": is_large_input}, {"blocks": 2, "channels": 48}]
        return {
            "task.classes": len(self.names),
            "backbone": {"layers": layers},
            "head": {"stacks": stacks, "dropout": 0},
            "data.augment": {"shift": max(1, min(size) // 12), "zoom": 0.2},
            "train.batch_size": 8,
        }

    def _resolve_spellings(self) -> dict[str, str]:
        """Map each spelling to its class name. Case is significant, unless the class list has only one spelling."""
        sources = {name: labels.source for labels in self._labels.values() for name in labels.classes}
        class_list = self.catalog.class_names
        spellings = ClassSpellings(case_sensitive=self._data_spec.extended_layouts)
        spelling_counts = Counter(map(fold_case, set(class_list)))
        unambiguous_names = {fold_case(name): name for name in class_list if spelling_counts[fold_case(name)] == 1}
        for name in reversed(class_list):
            spellings.register_spelling(name, "")
        class_list_variant_count = len(spellings.case_variants)
        canonical_names = {
            name: unambiguous_names.get(fold_case(name)) or spellings.register_spelling(name, sources[name])
            for name in sorted(sources, reverse=True)
        }
        self.catalog.case_variants = spellings.case_variants[class_list_variant_count:]
        return canonical_names

    def _get_row_classes(self, labels: BoxLabels) -> list[str]:
        """Return the class name of each row. An integer class is an index into the catalog's class list."""
        class_list = self.catalog.class_names
        if not labels.has_class_column and self._expected_class_count > 1:
            cause = f"the file has no class column, but task.classes is {self._expected_class_count}"
            raise InputError(Diagnostic(cause, "Add a column named `class`.", labels.source))
        return [
            class_list[int(name)] if name.isdecimal() and int(name) < len(class_list) else self._canonical_names[name]
            for name in labels.classes
        ]

    def _select_classes(self) -> list[str]:
        """Return the names in data.classes after validating them, or else all classes of the dataset."""
        class_count, requested_names = self._expected_class_count, self._data_spec.classes
        box_classes = sorted(self._source_by_class, key=get_natural_sort_key)
        dataset_names = list(dict.fromkeys([*self.catalog.class_names, *box_classes]))
        if all(name.isdecimal() and int(name) < class_count for name in dataset_names):
            dataset_names = [str(index) for index in range(class_count)]
        if not requested_names:
            return dataset_names
        if len(set(requested_names)) < len(requested_names) or set(requested_names) - set(dataset_names):
            raise HybridcError(
                f"data.classes is {list(requested_names)}; "
                f"expected distinct classes of the dataset: {', '.join(dataset_names)}"
            )
        return list(requested_names)

    def _group_rows_by_time(self, labels: BoxLabels, recording: RecordingInfo) -> tuple[list[int], list[np.ndarray]]:
        """Return the distinct label times in µs in ascending order, and the row indices of each."""
        if labels.times is None:
            return [recording.last_us + 1], [np.arange(len(labels.classes))]
        times_us = convert_label_times(
            labels.times, labels.time_unit, recording.first_us, recording.last_us, self._data_spec
        )
        order = np.argsort(times_us, kind="stable")
        unique_times_us, group_starts = np.unique(times_us[order], return_index=True)
        return unique_times_us.tolist(), np.split(order, group_starts[1:])

    def _convert_to_sensor_pixels(self, labels: BoxLabels, recording: RecordingInfo) -> tuple[np.ndarray, Size]:
        """Return the boxes in pixels, clipped to the sensor, and the sensor size."""
        sensor_size, image_size = recording.sensor, labels.image_size
        is_padded = self._data_spec.fit == "pad"
        if sensor_size and image_size and tuple(sensor_size) != image_size:
            cause = (
                f"the boxes are labeled for size {image_size[1]}x{image_size[0]}, "
                f"but the sensor is {sensor_size[1]}x{sensor_size[0]}"
            )
            raise EventFormatError(cause, "Label the events at the sensor's resolution, or correct data.sensor.")
        sensor_size = sensor_size or image_size
        if labels.is_normalized and sensor_size is None:
            # With padding the sensor is at most the input size, so events that fill the input determine it exactly.
            if not is_padded or recording.dataset_extent != self._input_size:
                cause = "the boxes are fractions of the sensor size, which the recording does not specify"
                raise EventFormatError(cause, "Set data.sensor to [height, width].")
            sensor_size = self._input_size
        if sensor_size:
            limits = [sensor_size[1], sensor_size[0]] * 2
            return (labels.boxes * (limits if labels.is_normalized else 1)).clip(0, limits), sensor_size
        boxes = labels.boxes.clip(0)
        extent = np.ceil(np.maximum(recording.extent, boxes[:, :1:-1].max(0, initial=0))).astype(int)
        if is_padded:
            extent = np.maximum(recording.extent, np.minimum(extent, self._input_size))
        return boxes, (int(extent[0]), int(extent[1]))


def load_wall(spec: "Spec", progress: Progress | None) -> BoxCatalog:
    """Return the catalog of the built-in dataset "wall".

    Args:
        spec: The spec of the run, in which data.path must not be set.
        progress: Unused.
    """
    check_no_path(spec.data)
    return WallCatalog()


def _open_catalog(data_spec: DataSpec, source: BoxCatalog | SampleSource | None) -> BoxCatalog:
    if source is not None:
        return source if isinstance(source, BoxCatalog) else BoxSequenceCatalog(source, data_spec)
    expected_layout = "a directory of recordings and box files, or set data.dataset to wall (built in)"
    return BoxDirectoryCatalog(get_data_path(data_spec, expected_layout), data_spec)

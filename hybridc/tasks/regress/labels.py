"""Reads regression labels: the targets of each recording, or of each window that ends at a labeled time."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np

from hybridc.data.datasets import get_data_path
from hybridc.data.datasets.annotations import Annotations
from hybridc.data.datasets.assignment import assign_splits_and_subjects
from hybridc.data.datasets.catalog import Entry
from hybridc.data.datasets.class_directories import has_class_directories
from hybridc.data.datasets.files import iterate_files
from hybridc.data.datasets.metadata import open_metadata_table
from hybridc.data.datasets.paired import PairedFileCatalog
from hybridc.data.datasets.sequences import SampleSource, SequenceCatalog
from hybridc.data.datasets.tables import is_class_table
from hybridc.data.events import EventFormatError, Progress, Size, attach_file_context
from hybridc.data.labelling import SUBJECT_COLUMN_FIELD, Labeller, Marker, RecordingInfo, Sample
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.parsing.label_tables import LABEL_FILE_SUFFIXES
from hybridc.data.parsing.label_times import LABEL_MARGIN_US, convert_label_times
from hybridc.data.transforms.spatial import Placement
from hybridc.errors import Diagnostic, HybridcError, InputError
from hybridc.spec import Spec
from hybridc.spec.data import DataSpec, SplitSpec
from hybridc.spec.fields import ensure_list
from hybridc.spec.parsing.document import Document
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue
from hybridc.spec.task import check_timed_labels
from hybridc.tasks.regress import Regress
from hybridc.tasks.regress.target_files import LAYOUT_REMEDY, Targets, inspect_target_file, is_target_file, read_targets

PIXEL_CENTER = 0.5  # labels and events use pixel indices, while `Placement` measures from the corner of a pixel
COMMON_RATES_HZ = (10, 20, 25, 30, 50, 60, 100, 120, 125, 200, 240, 250, 500, 1000)
RATE_TOLERANCE = 0.015  # relative
MAX_STABLE_CHANGE = 0.5  # in standard deviations of the targets
MAX_TARGET = 1e15  # squared errors must not overflow float32
_X_COORDINATE_PATTERN = re.compile(r"(?<![a-z])x(?![a-z])")


def to_label_units(outputs: np.ndarray, placement: Placement, position_pairs: list[tuple[int, int]]) -> np.ndarray:
    """Return a copy of a regressor's outputs with the positions converted from input to sensor coordinates.

    Args:
        outputs: Model outputs, of shape `(batch, outputs)`.
        placement: The transform from sensor to input coordinates of each sample.
        position_pairs: The output indices of the x and y coordinates of each position.
    """
    values = outputs.astype(float)
    if position_pairs:
        values[:, position_pairs] = placement.to_sensor(values[:, position_pairs] + PIXEL_CENTER) - PIXEL_CENTER
    return values


class TargetLabeller(Labeller):
    """Labels each sample with a vector. Stacked labels are float32 of shape `(samples, outputs)`.

    Args:
        spec: The spec of the run.
        source: A sequence of samples. If None, recordings and label files are read from data.path.
        progress: Unused.
    """

    max_scaffold_side = 40

    def __init__(self, spec: Spec, source: SampleSource | None = None, progress: Progress | None = None) -> None:
        self._task, self._data_spec = cast(Regress, spec.task), spec.data
        self._targets: dict[str, Targets] = {}
        if source is None:
            self._load_directory()
        else:
            self.catalog = catalog = SequenceCatalog(source, spec.data)
            for entry in catalog.entries:
                self._targets[entry.name] = self._convert_label(entry.name, catalog.get_label(entry))
        if not self._targets:
            raise HybridcError("the data has no samples\n  Pass a nonempty sequence of (events, targets).")
        self._first_targets = next(iter(self._targets.values()))
        self.names = self._first_targets.names
        for targets in self._targets.values():
            self._check_targets(targets)
        self.catalog.update_entries(lambda entry: entry._replace(sample_count=len(self._targets[entry.name].values)))

    def check_labels(self) -> None:
        if self._first_targets.times is not None:
            document = Document({})
            check_timed_labels(self._task, self._data_spec, document)
            document.raise_if_invalid()

    def build_samples(self, entry: Entry, recording: RecordingInfo) -> Sequence[Sample]:
        targets = self._targets[entry.name]
        column_names = [name.casefold() for name in targets.names]
        values = targets.values[:, [column_names.index(name.casefold()) for name in self.names]]
        if targets.times is None:
            return [Sample(values[0])]
        with attach_file_context(targets.source):
            times_us = convert_label_times(
                targets.times, targets.time_unit, recording.first_us, recording.last_us, self._data_spec
            )
            end_times_us, row_indices, row_counts = np.unique(times_us, return_index=True, return_counts=True)
            if (values != values[row_indices[end_times_us.searchsorted(times_us)]]).any():
                cause = f"two rows have different targets at the same time, {end_times_us[row_counts.argmax()]} µs"
                raise EventFormatError(cause, "Remove one of the rows.")
            self._check_rate(end_times_us[-1] - end_times_us[0], recording.last_us - recording.first_us)
        rows = zip(row_indices.tolist(), end_times_us.tolist(), strict=True)
        return [Sample(values[row_index], end_us) for row_index, end_us in rows]

    def stack_labels(self, labels: Sequence[np.ndarray]) -> np.ndarray:
        return np.array(labels, np.float32).reshape(-1, self._task.outputs)

    def transform_labels(self, labels: np.ndarray, placement: Placement) -> np.ndarray:
        """Return targets of shape `(batch, 2, outputs)`: the values, and the factors from their unit to the labels'."""
        values, unit_scales = labels.copy(), np.ones_like(labels)
        if pairs := self._task.position_pairs:
            values[:, pairs] = placement.to_input(labels[:, pairs] + PIXEL_CENTER) - PIXEL_CENTER
            unit_scales[:, pairs] = 1 / np.abs(placement.gain[:, None])
        return np.stack([values, unit_scales], 1)

    def remap_labels(self, labels: np.ndarray, index_map: np.ndarray) -> np.ndarray:
        return labels[:, np.argsort(index_map)]

    @classmethod
    def infer_task_fields(
        cls, directory: Path, reader_options: ReaderOptions, user_fields: Mapping[str, YamlValue]
    ) -> YamlMapping | None:
        data_spec = DataSpec(split=SplitSpec(subject_column=user_fields.get(SUBJECT_COLUMN_FIELD, "auto")))
        if not _is_regression_dataset(directory, reader_options, user_fields, data_spec):
            return None
        catalog = PairedFileCatalog(directory, reader_options, is_target_file, LAYOUT_REMEDY, data_spec)
        first_entry = catalog.entries[0]
        names, has_time_column, row_count = inspect_target_file(catalog.get_label_path(first_entry), data_spec)
        if columns := user_fields.get("columns"):
            names = [str(column) for column in ensure_list(columns)]
        fields: YamlMapping = {"outputs": len(names)}
        adjacent_names = pairwise(name.casefold() for name in names)
        pairs = [[index, index + 1] for index, pair in enumerate(adjacent_names) if _is_coordinate_pair(*pair)]
        if pairs:
            fields["positions"] = True if 2 * len(pairs) == len(names) else pairs
        if not has_time_column and row_count > 1 and "rate_hz" not in user_fields:
            time_ranges = [events["t"][[0, -1]] for events in catalog.read_recording(first_entry).iterate_chunks()]
            rate_hz = row_count * 1e6 / max(1, int(time_ranges[-1][1] - time_ranges[0][0])) if time_ranges else 0
            if matching_rates := [rate for rate in COMMON_RATES_HZ if abs(rate_hz / rate - 1) < RATE_TOLERANCE]:
                fields["rate_hz"] = matching_rates[0]
            elif len(names) == 1:
                fields["outputs"] = row_count  # one vector, saved as a column by `numpy.savetxt`
        return fields

    def describe_label(self, label: np.ndarray) -> tuple[str, list[Marker]]:
        assumes_position = self._task.positions is None and self.names[:2] == ["0", "1"]
        pairs = [(0, 1)] if assumes_position else self._task.position_pairs
        positions = [label[list(pair)] + PIXEL_CENTER for pair in pairs]
        markers = [Marker(x, y, x, y, "if 0, 1 are x, y" if assumes_position else "") for x, y in positions]
        return ", ".join(f"{value:.4g}" for value in label[:4]), markers

    def count_stable_samples(self) -> int:
        """Return the largest power-of-two lag over which the mean change of each target is small.

        A stationary object causes few events, so a longer window helps while the targets are nearly constant in it.
        """
        series = [targets.values for targets in self._targets.values()]
        std, lag = np.maximum(np.concatenate(series).std(0), 1e-30), 1
        while changes := [values[2 * lag :] - values[: -2 * lag] for values in series if len(values) > 4 * lag]:
            absolute_changes = np.abs(np.concatenate(changes))
            if (absolute_changes.mean(0) / std).max() > MAX_STABLE_CHANGE:
                break
            lag *= 2
        return lag

    def get_scaffold_fields(self, size: Size) -> YamlMapping:
        position_augment = {"shift": max(1, min(size) // 6), "zoom": 0.2, "drop": 0.2}
        return {
            "backbone": {"layers": {"stem": {"channels": 16, "kernel": 5, "stride": 2, "delay": 0}}},
            "head": {"stacks": [{"blocks": 1, "pool": False, "channels": 24}, {"blocks": 2}], "dropout": 0},
            "data.augment": position_augment if self._task.position_pairs else {},
        }

    def _load_directory(self) -> None:
        """Set `catalog` and `_targets` from the files under data.path."""
        data_spec = self._data_spec
        directory = get_data_path(data_spec, "a directory of recordings and their label files")
        catalog = PairedFileCatalog(
            directory, ReaderOptions.from_spec(data_spec), is_target_file, LAYOUT_REMEDY, data_spec
        )
        self.catalog, annotations = catalog, Annotations(data_spec)
        for entry in catalog.entries:
            targets = self._targets[entry.name] = read_targets(catalog.get_label_path(entry), self._task, data_spec)
            if targets.table:
                annotations.read_label_file(targets.table, entry.name)
        assign_splits_and_subjects(catalog, annotations)

    def _convert_label(self, sample_name: str, label: object) -> Targets:
        """Convert a label with `outputs` elements, or of shape `(rows, 1 + outputs)` with the time in µs first."""
        output_count = self._task.outputs
        names = list(self._task.columns or map(str, range(output_count)))
        try:
            values = np.asarray(label, float)
        except (TypeError, ValueError):
            values = np.empty(0)
        if np.isfinite(values).all():
            if values.size == output_count:
                return Targets(sample_name, names, values.reshape(1, output_count))
            if values.ndim == 2 and len(values) and values.shape[1] == 1 + output_count:
                return Targets(sample_name, names, values[:, 1:], values[:, 0], "us")
        remedy = "Pass task.outputs numbers, or an array with one row per time: the time in µs, then the targets."
        raise InputError(Diagnostic(f"invalid label; expected {output_count} finite numbers", remedy, sample_name))

    def _check_targets(self, targets: Targets) -> None:
        """Check that `targets` are in range and have the same columns as those of the first recording."""
        reference = self._first_targets
        with attach_file_context(targets.source):
            if {name.casefold() for name in targets.names} != {name.casefold() for name in reference.names}:
                actual, expected = ", ".join(targets.names[:20]), ", ".join(reference.names[:20])
                cause = f"the columns are {actual}; expected {expected}, as in {reference.source}"
                raise EventFormatError(cause, "Use the same header in all label files.")
            if (targets.times is None) != (reference.times is None):
                cause = f"either this file or {reference.source} has times, but not both"
                raise EventFormatError(cause, "Specify times in all label files or in none.")
            if (magnitude := np.abs(targets.values).max()) > MAX_TARGET:
                cause = f"a target has magnitude {magnitude:g}; expected at most {MAX_TARGET:g}"
                raise EventFormatError(cause, "Express the targets in a larger unit.")

    def _check_rate(self, label_span_us: int, duration_us: int) -> None:
        """Check that rows at task.rate_hz, which span `label_span_us`, cover a recording of `duration_us`."""
        rate_hz = self._task.rate_hz
        if rate_hz and label_span_us + 1e6 / rate_hz < duration_us - max(LABEL_MARGIN_US, duration_us / 10):
            cause = f"the rows span {label_span_us / 1e6:.3g} s, but the events span {duration_us / 1e6:.3g} s"
            raise EventFormatError(cause, "Correct task.rate_hz, or add a time column to the file.")


def _is_regression_dataset(
    directory: Path, reader_options: ReaderOptions, user_fields: Mapping[str, YamlValue], data_spec: DataSpec
) -> bool:
    """Return whether `directory` has target files. Ambiguous files count only if the user has selected this task."""
    paths = [directory / name for name in iterate_files(directory, ".") if name.lower().endswith(LABEL_FILE_SUFFIXES)]
    paths = list(filter(is_target_file, paths))
    is_task_explicit = "kind" in user_fields
    if not paths or (not is_task_explicit and is_class_table(paths[0])):
        return False
    are_metadata_tables = all(
        (table := open_metadata_table(path, data_spec)) and "file" in table.column_indices for path in paths
    )
    if are_metadata_tables and not user_fields.keys() & {"kind", "columns"}:
        return False
    return is_task_explicit or len(paths) > 1 or not has_class_directories(directory, reader_options)


def _is_coordinate_pair(x_name: str, y_name: str) -> bool:
    """Return whether two column names form a pair such as "x" and "y", or "pupil_x" and "pupil_y"."""
    return bool(_X_COORDINATE_PATTERN.search(x_name)) and _X_COORDINATE_PATTERN.sub("y", x_name) == y_name

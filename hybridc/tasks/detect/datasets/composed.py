"""The built-in dataset "composed": N-MNIST recordings at random positions on a larger canvas."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from hybridc.data.datasets.catalog import Entry
from hybridc.data.events import Progress, join_events
from hybridc.data.loading import load_data
from hybridc.data.parsing.timestamps import sort_by_time
from hybridc.data.store import DecodedRecording
from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from hybridc.tasks.detect.datasets.box_files import BoxLabels
from hybridc.tasks.detect.datasets.catalogs import BoxCatalog

if TYPE_CHECKING:
    from hybridc.spec import Spec

DIGIT_SIZE = 34
CANVAS_COUNTS = {"train": 1200, "validation": 150, "test": 300}
MAX_DIGITS_PER_CANVAS = 4
OUTLIER_FRACTION = 0.02  # the fraction of a digit's events that lies beyond each side of its box


class ComposedCatalog(BoxCatalog):
    """Generates each canvas from a seed in its entry name. A split uses only digits of the same N-MNIST split.

    Args:
        spec: The spec of the run. The canvas has the size data.sensor, or else input.size.
        progress: Receives the progress of loading N-MNIST.
    """

    def __init__(self, spec: "Spec", progress: Progress | None) -> None:
        data_spec = spec.data
        self._canvas_size = data_spec.sensor or spec.input.size
        if min(self._canvas_size) < DIGIT_SIZE:
            raise HybridcError(
                f"the canvas size is {list(self._canvas_size)}; expected at least {DIGIT_SIZE}x{DIGIT_SIZE}\n"
                "  Increase input.size or data.sensor."
            )
        self._duration_us = round(spec.input.steps * spec.input.dt_ms * 1000)
        split_fields = data_spec.split.model_dump(exclude={"by", "folds", "fold"})
        cleaning_fields = data_spec.model_dump(include={"clean", "clean_rule", "allow_empty_windows"})
        nmnist_spec = load_spec(
            {
                "input": {"size": DIGIT_SIZE, "dt_ms": spec.input.dt_ms, "steps": spec.input.steps},
                "backbone": {"layers": {"placeholder": {"channels": 1, "delay": 0}}},
                "task": {"classes": 10},
                "data": {"dataset": "nmnist", "path": data_spec.path, "split": split_fields, **cleaning_fields},
            }
        )
        self._nmnist = load_data(nmnist_spec, None, progress)
        self.identity = f"composed {self._canvas_size} {self._duration_us}"
        self.class_names = self._nmnist.class_names
        self.entries_by_split = {
            split_name: [Entry(f"{split_name} {index}") for index in range(canvas_count)]
            for split_name, canvas_count in CANVAS_COUNTS.items()
        }

    def read_recording(self, entry: Entry) -> DecodedRecording:
        events = sort_by_time(join_events([events for events, _ in self._sample_digits(entry)]))
        return DecodedRecording(entry.name, events, self._canvas_size)

    def get_box_labels(self, entry: Entry) -> BoxLabels:
        digits = [(events, label) for events, label in self._sample_digits(entry) if len(events)]
        boxes = np.reshape([_compute_bounding_box(events) for events, _ in digits], (-1, 4))
        times_us = np.full(len(digits), self._duration_us)
        return BoxLabels(entry.name, boxes, [self.class_names[label] for _, label in digits], times_us, "us")

    def get_fingerprint(self, entry: Entry) -> object:
        return hashlib.sha256(b"".join(events.tobytes() for events, _ in self._sample_digits(entry))).hexdigest()

    def _sample_digits(self, entry: Entry) -> list[tuple[np.ndarray, int]]:
        """Return the events, in canvas coordinates, and the class index of each nonoverlapping digit of `entry`."""
        rng, split = np.random.default_rng(list(entry.name.encode())), getattr(self._nmnist, entry.name.split()[0])
        position_counts = np.array(self._canvas_size) - DIGIT_SIZE + 1
        corners: list[tuple[int, int]] = []
        for y, x in rng.integers(position_counts, size=(8 * MAX_DIGITS_PER_CANVAS, 2)).tolist():
            if all(max(abs(y - other_y), abs(x - other_x)) >= DIGIT_SIZE for other_y, other_x in corners):
                corners.append((y, x))
        digits = []
        for y, x in corners[: rng.integers(1, MAX_DIGITS_PER_CANVAS + 1)]:
            sample_index = int(rng.integers(len(split)))
            events = split.get_events(sample_index)
            events["x"] += x
            events["y"] += y
            digits.append((events, int(split.labels[sample_index])))
        return digits


def _compute_bounding_box(events: np.ndarray) -> list[int]:
    x, y, outlier_count = np.sort(events["x"]), np.sort(events["y"]), int(OUTLIER_FRACTION * len(events))
    return [x[outlier_count], y[outlier_count], x[-1 - outlier_count] + 1, y[-1 - outlier_count] + 1]

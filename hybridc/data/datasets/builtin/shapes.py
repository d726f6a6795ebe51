"""The simulated shapes dataset: a bright or dark shape translates in front of an event camera."""

from collections.abc import Callable

import numpy as np

from hybridc.data.datasets.builtin.simulator import simulate_events
from hybridc.data.datasets.catalog import Catalog, Entry
from hybridc.data.store import DecodedRecording
from hybridc.errors import HybridcError
from hybridc.spec.data import DataSpec
from hybridc.spec.model import InputSpec

SAMPLES_PER_CLASS = {"train": 200, "test": 50}
FRAME_COUNT = 17
MAX_PIXEL_COUNT = 640 * 480


def _compute_box_distance(x: np.ndarray, y: np.ndarray, half_width: float, half_height: float) -> np.ndarray:
    return np.maximum(abs(x) - half_width, abs(y) - half_height)


SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "disc": lambda x, y: np.hypot(x, y) - 1,
    "cross": lambda x, y: np.minimum(_compute_box_distance(x, y, 1.1, 0.25), _compute_box_distance(x, y, 0.25, 1.1)),
    "triangle": lambda x, y: np.maximum(0.866 * abs(x) - 0.5 * y, y) - 0.6,
    "square": lambda x, y: _compute_box_distance(x, y, 0.9, 0.9),
    "bar": lambda x, y: _compute_box_distance(x, y, 1.1, 0.3),
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) - 0.25,
    "diamond": lambda x, y: (abs(x) + abs(y) - 1.2) * 0.707,
    "pillar": lambda x, y: _compute_box_distance(x, y, 0.3, 1.1),
    "frame": lambda x, y: abs(_compute_box_distance(x, y, 0.75, 0.75)) - 0.22,
    "pair": lambda x, y: np.hypot(abs(x) - 0.7, y) - 0.45,
}
"""The signed distance function of each shape: negative inside, in units of the shape's radius."""


class ShapesCatalog(Catalog):
    """A simulated catalog with one class per shape.

    Args:
        input_spec: The `input` section of the spec, which sets the duration and the default sensor size.
        data: The `data` section of the spec.
        class_count: Number of shapes to use. If `data.classes` is set, all shapes are available to it.
    """

    is_simulated = True

    def __init__(self, input_spec: InputSpec, data: DataSpec, class_count: int) -> None:
        height, width = self._size = data.sensor or input_spec.size
        if class_count > len(SHAPES) or height * width > MAX_PIXEL_COUNT:
            raise HybridcError(
                f"dataset 'shapes' supports at most {len(SHAPES)} classes and 640x480 pixels, got {class_count} and "
                f"{width}x{height}. Reduce task.classes, or set a smaller data.sensor with data.fit: stretch."
            )
        self._duration_us = round((data.start_ms + input_spec.steps * input_spec.dt_ms) * 1000)
        self.identity = f"shapes {self._size} {self._duration_us}"
        self.class_names = list(SHAPES)[: None if data.classes else class_count]
        self.entries_by_split = {
            split: [Entry(f"{split}/{name}/{index}", name) for name in self.class_names for index in range(count)]
            for split, count in SAMPLES_PER_CLASS.items()
        }

    def read_recording(self, entry: Entry) -> DecodedRecording:
        rng = np.random.default_rng(list(entry.name.encode()))
        return DecodedRecording(
            entry.name, simulate_moving_shape(entry.label, self._size, self._duration_us, rng), self._size
        )


def simulate_moving_shape(name: str, size: tuple[int, int], duration_us: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate a shape with random radius, rotation, contrast, position and direction of motion.

    Args:
        name: A key of `SHAPES`.
        size: The sensor's (height, width).
        duration_us: The duration of the recording.
        rng: The source of all randomness.

    Returns:
        A structured array of shape (events,), sorted by time.
    """
    height, width = size
    radius = min(size) * rng.uniform(0.18, 0.27)
    direction, rotation = rng.uniform(0, 2 * np.pi), rng.uniform(-0.25, 0.25)
    frame_times = np.linspace(-0.5, 0.5, FRAME_COUNT, dtype=np.float32)[:, None, None]
    displacement = frame_times * min(size) * rng.uniform(0.2, 0.35)
    x = np.arange(width, dtype=np.float32) - width * rng.uniform(0.4, 0.6) - displacement * float(np.cos(direction))
    y = np.arange(height, dtype=np.float32)[:, None] - height * rng.uniform(0.4, 0.6)
    y = y - displacement * float(np.sin(direction))
    cos, sin = float(np.cos(rotation)) / radius, float(np.sin(rotation)) / radius
    coverage = np.clip(0.5 - radius * SHAPES[name](x * cos + y * sin, y * cos - x * sin), 0, 1)
    brightness = rng.uniform(2.5, 4) ** (1 if rng.random() < 0.5 else -1)
    return simulate_events(1 + (brightness - 1) * coverage, duration_us, rng)

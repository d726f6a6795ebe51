"""The built-in dataset "wall": a simulation of shapes_translation, with ten shapes and a moving 240x180 camera."""

from functools import cached_property

import numpy as np

from hybridc.data.datasets.builtin.shapes import SHAPES
from hybridc.data.datasets.builtin.simulator import simulate_events
from hybridc.data.datasets.catalog import Entry
from hybridc.data.events import join_events
from hybridc.data.store import DecodedRecording
from hybridc.tasks.detect.datasets.box_files import BoxLabels
from hybridc.tasks.detect.datasets.catalogs import BoxCatalog

SENSOR_SIZE = (180, 240)
WALL_SIZE = (420, 540)
WINDOW_COUNTS = {"train": 1356, "test": 340}
WINDOW_US = 44_000
FRAMES_PER_WINDOW = 4
WINDOWS_PER_CHUNK = 20
SHAPE_BRIGHTNESS = 0.4  # relative to the wall
MIN_VISIBLE_FRACTION = 0.5  # a shape is labeled only if more of its box is in view


class Scene:
    """An arrangement of the shapes on the wall, and a camera that oscillates along all three axes.

    Args:
        split_name: A key of `WINDOW_COUNTS`, which also seeds the arrangement and the camera path.
    """

    def __init__(self, split_name: str) -> None:
        rng = np.random.default_rng(list(split_name.encode()))
        self.split_name, self.window_count = split_name, WINDOW_COUNTS[split_name]
        grid_cells = rng.permutation(12)[: len(SHAPES)]
        grid_positions = np.stack([grid_cells % 4 - 1.5, grid_cells // 4 - 1], 1)
        self.centers = grid_positions * 62 + rng.uniform(-7, 7, (len(SHAPES), 2))
        self.centers += np.array(WALL_SIZE[::-1]) / 2
        self.radii = rng.uniform(14, 19, len(SHAPES))
        self.frequencies_hz = np.array([[0.31, 0.83], [0.43, 0.97], [0.11, 0.29]]) * rng.uniform(0.9, 1.1, (3, 2))
        self.phases = rng.uniform(0, 2 * np.pi, (3, 2))

    @cached_property
    def shape_masks(self) -> list[np.ndarray]:
        """The antialiased mask of each shape, an array of shape `WALL_SIZE` with values from 0 to 1."""
        y, x = np.ogrid[: WALL_SIZE[0], : WALL_SIZE[1]]
        shapes = zip(SHAPES.values(), self.centers - 0.5, self.radii, strict=True)
        return [
            np.clip(0.5 - radius * signed_distance((x - center_x) / radius, (y - center_y) / radius), 0, 1)
            for signed_distance, (center_x, center_y), radius in shapes
        ]

    def compute_labels(self) -> BoxLabels:
        """Return the box of each shape at the end of each window."""
        shape_pixels = [np.nonzero(mask > 0.5) for mask in self.shape_masks]
        wall_boxes = np.array([[x.min(), y.min(), x.max() + 1, y.max() + 1] for y, x in shape_pixels])
        times_us = WINDOW_US * np.arange(1, self.window_count + 1)
        origins, scales = self._compute_camera_poses(times_us)
        boxes = (wall_boxes - np.tile(origins, 2)[:, None]) / scales[:, None]
        clipped_boxes = boxes.clip(0, SENSOR_SIZE[::-1] * 2)
        full_area, visible_area = ((box[..., 2:] - box[..., :2]).prod(-1) for box in (boxes, clipped_boxes))
        classes = np.where(visible_area > MIN_VISIBLE_FRACTION * full_area, list(SHAPES), "").ravel().tolist()
        return BoxLabels(self.split_name, clipped_boxes.reshape(-1, 4), classes, times_us.repeat(len(SHAPES)), "us")

    def simulate_events(self) -> np.ndarray:
        """Return the events of the entire recording."""
        wall_image = (1 - (1 - SHAPE_BRIGHTNESS) * np.max(self.shape_masks, 0)).astype(np.float32)
        chunks = []
        for start in range(0, self.window_count, WINDOWS_PER_CHUNK):
            window_count = min(WINDOWS_PER_CHUNK, self.window_count - start)
            times_us = WINDOW_US * np.linspace(start, start + window_count, window_count * FRAMES_PER_WINDOW + 1)
            poses = zip(*self._compute_camera_poses(times_us), strict=True)
            frames = np.stack([_render_frame(wall_image, *pose) for pose in poses])
            rng = np.random.default_rng([start, *self.split_name.encode()])
            events = simulate_events(frames, window_count * WINDOW_US, rng)
            events["t"] += start * WINDOW_US
            chunks.append(events)
        return join_events(chunks)

    def _compute_camera_poses(self, times_us: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the wall (x, y) of the sensor's top left corner, `(times, 2)`, and the scale, `(times, 1)`.

        The scale is the number of wall pixels per sensor pixel.
        """
        sinusoids = np.sin(2 * np.pi * self.frequencies_hz * times_us[:, None, None] / 1e6 + self.phases)
        displacements = (sinusoids * [[38, 14], [26, 12], [0.17, 0.05]]).sum(-1)
        scales = 1.05 * np.exp(displacements[:, 2:])
        return np.array(WALL_SIZE[::-1]) / 2 + displacements[:, :2] - scales * np.array(SENSOR_SIZE[::-1]) / 2, scales


def _render_frame(image: np.ndarray, origin: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Resample `image` to `SENSOR_SIZE` with bilinear interpolation, for one camera pose."""
    for axis, size in enumerate(SENSOR_SIZE):
        indices, fractions = np.divmod(origin[1 - axis] + scale * (np.arange(size) + 0.5) - 0.5, 1)
        lower, upper = (image.take(indices.astype(int) + offset, axis) for offset in (0, 1))
        image = lower + np.expand_dims(fractions.astype(np.float32), 1 - axis) * (upper - lower)
    return image


class WallCatalog(BoxCatalog):
    """One simulated recording for each key of `WINDOW_COUNTS`."""

    identity = "wall"
    is_simulated = True

    def __init__(self) -> None:
        self.class_names = list(SHAPES)
        self.entries_by_split = {split_name: [Entry(split_name)] for split_name in WINDOW_COUNTS}

    def read_recording(self, entry: Entry) -> DecodedRecording:
        return DecodedRecording(entry.name, Scene(entry.name).simulate_events(), SENSOR_SIZE)

    def get_box_labels(self, entry: Entry) -> BoxLabels:
        return Scene(entry.name).compute_labels()

    def get_fingerprint(self, entry: Entry) -> object:
        return WINDOW_COUNTS[entry.name]

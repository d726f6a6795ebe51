"""Moving Rectangles (Kugele et al. 2020): two frames of a rectangle, whose class is its direction of motion."""

import numpy as np

from hybridc.data.datasets.catalog import Catalog, Entry
from hybridc.data.events import make_events
from hybridc.data.store import DecodedRecording

SENSOR_SIZE = (10, 60)
RECTANGLE_WIDTH = 5
FRAME_INTERVAL_US = 1000
SAMPLE_COUNTS = {"train": 10_000, "test": 2_000}


class RectanglesCatalog(Catalog):
    """A simulated catalog. Each pixel of the rectangle emits one ON event per frame."""

    identity = "rectangles"
    is_simulated = True

    def __init__(self) -> None:
        self.class_names = ["left", "right"]
        self.entries_by_split = {
            split: [Entry(f"{split}/{index}", self.class_names[index % 2]) for index in range(sample_count)]
            for split, sample_count in SAMPLE_COUNTS.items()
        }

    def read_recording(self, entry: Entry) -> DecodedRecording:
        rng = np.random.default_rng(list(entry.name.encode()))
        max_x = SENSOR_SIZE[1] - RECTANGLE_WIDTH
        start_x = rng.integers(1, max_x)
        end_x = rng.integers(start_x) if entry.label == "left" else rng.integers(start_x + 1, max_x + 1)
        frame, y, x = np.indices((2, SENSOR_SIZE[0], RECTANGLE_WIDTH)).reshape(3, -1)
        events = make_events(frame * FRAME_INTERVAL_US, x + np.where(frame, end_x, start_x), y, np.ones_like(y))
        return DecodedRecording(entry.name, events, SENSOR_SIZE)

"""Small synthetic recordings with box labels or with labeled time spans.

An object is a rectangle filled with random events. Wide rectangles have class 0, and tall ones class 1.
"""

import numpy as np

from hybridc.data.events import join_events, make_events
from hybridc.data.parsing.timestamps import sort_by_time
from support.event_files import make_random_events

SENSOR_SIZE = (24, 32)
WINDOW_US = 8000
DETECTOR_SPEC = {
    "name": "detector",
    "input": {"size": list(SENSOR_SIZE), "dt_ms": 2, "steps": 4},
    "backbone": {"layers": {"stem": {"channels": 8, "stride": 2, "delay": 0}}},
    "head": {"stacks": [{"blocks": 1, "pool": False, "channels": 16}, {"blocks": 1}], "dropout": 0},
    "task": {"kind": "detect", "classes": 2},
    "data": {"sensor": list(SENSOR_SIZE)},
    "train": {"epochs": 2, "batch_size": 8, "initial_rate": 0.05},
}


def make_box_events(box, rng, start_us=0, event_count=160):
    """Return events that are uniformly distributed over `box` and over the window that begins at `start_us`."""
    x0, y0, x1, y1 = map(int, box[:4])
    t = start_us + np.sort(rng.integers(WINDOW_US, size=event_count))
    x, y = rng.integers(x0, x1, event_count), rng.integers(y0, y1, event_count)
    return make_events(t, x, y, rng.integers(2, size=event_count))


def make_box_window(rng, start_us=0):
    """Return the events of one random object, and its (x0, y0, x1, y1, class) as an array of shape `(1, 5)`."""
    label = int(rng.integers(2))
    width, height = (11, 6) if label == 0 else (6, 11)
    x, y = int(rng.integers(SENSOR_SIZE[1] - width)), int(rng.integers(SENSOR_SIZE[0] - height))
    box = [x, y, x + width, y + height, label]
    return make_box_events(box, rng, start_us), np.array([box])


def make_box_recording(window_count, seed=0, start_us=0):
    """Return the events of consecutive windows, and a row of (end time, x, y, width, height, class) for each."""
    rng = np.random.default_rng(seed)
    windows = [make_box_window(rng, start_us + index * WINDOW_US) for index in range(window_count)]
    rows = [
        (start_us + (index + 1) * WINDOW_US, x0, y0, x1 - x0, y1 - y0, label)
        for index, (_, boxes) in enumerate(windows)
        for x0, y0, x1, y1, label in boxes.tolist()
    ]
    return sort_by_time(join_events([events for events, _ in windows])), rows


def write_box_recording(directory, window_count=40, name="drive", seed=0, start_us=0):
    """Write `make_box_recording` as `name`.npy and `name`_bbox.csv, and return the label rows."""
    events, rows = make_box_recording(window_count, seed, start_us)
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / f"{name}.npy", events)
    (directory / f"{name}_bbox.csv").write_text("t,x,y,w,h,class\n" + "".join(f"{str(row)[1:-1]}\n" for row in rows))
    return rows


def write_span_recording(directory, name="session", span_count=40, stride_ms=30, length_ms=10, seed=0):
    """Write a recording with labeled spans, and return its events and the (start_ms, end_ms, class) of each span.

    An event at t ms has x = t // 100. The first half of the spans has class "a", and the second half class "b".
    """
    events = make_random_events(span_count * 300, duration_us=(span_count + 2) * stride_ms * 1000, seed=seed)
    events["x"] = events["t"] // 100_000
    np.save(directory / f"{name}.npy", events)
    rows = [
        (index * stride_ms, index * stride_ms + length_ms, "ab"[2 * index // span_count]) for index in range(span_count)
    ]
    text = "start_ms,end_ms,class\n" + "".join(f"{start_ms},{end_ms},{label}\n" for start_ms, end_ms, label in rows)
    (directory / f"{name}_labels.csv").write_text(text)
    return events, rows

"""Generators of test events, and encoders for the file formats, each based on the format's specification."""

import struct

import numpy as np

from hybridc.data import EVENTS
from hybridc.graph import load_spec


def convert_rows_to_events(*rows):
    """Return an `EVENTS` array of (t, x, y, p) tuples."""
    return np.array(list(rows), EVENTS)


def make_random_events(count=200, size=(12, 16), duration_us=20_000, seed=0):
    """Return sorted events, one of which is at the sensor's maximum coordinates."""
    rng = np.random.default_rng(seed)
    events = np.zeros(count, EVENTS)
    events["t"] = np.sort(rng.integers(duration_us, size=count))
    events["y"], events["x"], events["p"] = (rng.integers(limit, size=count) for limit in (*size, 2))
    events["y"][0], events["x"][0] = size[0] - 1, size[1] - 1
    return events


def make_data_spec(size=(12, 16), steps=20, dt_ms=1, classes=2, channels=2, **data):
    return load_spec(
        {
            "input": {"size": list(size), "steps": steps, "dt_ms": dt_ms, "channels": channels},
            "backbone": {"layers": {"only": {"op": "conv", "from": "input", "channels": 4}}},
            "task": {"kind": "classify", "classes": classes},
            "data": data,
        }
    )


def _get_columns(events):
    return (events[name].astype(np.int64) for name in "txyp")


def encode_nmnist(events):
    t, x, y, p = _get_columns(events)
    return np.stack([x, y, p << 7 | t >> 16 & 127, t >> 8 & 255, t & 255], axis=1).astype(np.uint8).tobytes()


def encode_dat(events, header="% Version 2\n"):
    t, x, y, p = _get_columns(events)
    return header.encode() + b"\x00\x08" + np.stack([t, x | y << 14 | p << 28], axis=1).astype("<u4").tobytes()


def encode_aedat3_packet(events, overflows=0, valid=1):
    t, x, y, p = _get_columns(events)
    body = np.stack([x << 17 | y << 2 | p << 1 | valid, t], axis=1).astype("<u4").tobytes()
    return struct.pack("<HHIIIIII", 1, 1, 8, 4, overflows, len(t), len(t), len(t) * valid) + body


def encode_aedat3(*packets):
    return b"#!AER-DAT3.1\r\n#Format: RAW\r\n#Source 1: DVS128\r\n#!END-HEADER\r\n" + b"".join(packets)


def write_class_directories(root, names, **options):
    """Write a random .npy recording at each path in `names`, relative to `root`."""
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / name, make_random_events(seed=seed, **options))
    return root


def encode_evt2(events):
    t, x, y, p = _get_columns(events)
    return np.stack([8 << 28 | t >> 6, p << 28 | (t & 63) << 22 | x << 11 | y], 1).astype("<u4").ravel()


def encode_evt3(events):
    t, x, y, p = _get_columns(events)
    return np.stack([0x8000 | t >> 12 & 0xFFF, 0x6000 | t & 0xFFF, y, 0x2000 | p << 11 | x], 1).astype("<u2").ravel()

"""Minimal specs, datasets and sweep files for tests that train."""

import csv
import time

import numpy as np

from hybridc.data.datasets.builtin.shapes import simulate_moving_shape
from hybridc.spec.parsing.yaml_text import dump_yaml

TINY_SPEC = {
    "name": "tiny",
    "input": {"size": [12, 12], "dt_ms": 4, "steps": 12},
    "backbone": {"family": "densenet", "growth": 4, "blocks": 1, "layers_per_block": 2},
    "head": {"stacks": [{"blocks": 2}]},
    "task": {"classes": 2},
    "data": {"dataset": "shapes", "limit": 60, "split": {"validation": 0.25}, "augment": {"shift": 1}},
    "train": {"epochs": 3, "batch_size": 16},
}
DIRECTORY_SPEC = TINY_SPEC | {"data": {"dataset": "folder", "split": {"validation": 0.25}}}
# Uses the task and the dataset of tests/plugins/toy_plugin.py.
COUNT_TASK_SPEC = {
    "input": {"size": 8, "dt_ms": 4, "steps": 4},
    "backbone": {"layers": {"only": {"channels": 4, "kernel": 1, "delay": 0}}},
    "head": {"stacks": [{"layers": {"mean": {"op": "avg_pool", "kernel": 8}, "scaled": {"op": "norm"}}}]},
    "task": {"kind": "count", "tolerance": 0.5},
    "data": {"dataset": "dots", "options": {"samples": 200}, "clean": False},
    "train": {"epochs": 12, "batch_size": 16, "lr": 0.1},
}


def write_yaml(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dump_yaml(content), encoding="utf-8")
    return path


def write_sweep(directory, space, spec=TINY_SPEC, **sections):
    write_yaml(directory / "tiny.yaml", spec)
    return write_yaml(directory / "search.yaml", {"spec": "tiny.yaml", "space": space, **sections})


def make_samples(sample_count, shapes=("bar", "pillar"), seed=0):
    """Return (events, label) pairs of 12x12 pixels and 48 ms, whose labels cycle through `shapes`."""
    rng = np.random.default_rng(seed)
    return [
        (simulate_moving_shape(shapes[i % len(shapes)], (12, 12), 48_000, rng), i % len(shapes))
        for i in range(sample_count)
    ]


def write_dataset(directory, names=("bar", "pillar"), sample_count=40, seed=0):
    """Write train/ and test/ directories with one subdirectory for each class."""
    for split in ("train", "test"):
        for index, (events, label) in enumerate(make_samples(sample_count, seed=seed + len(split))):
            (directory / split / names[label]).mkdir(parents=True, exist_ok=True)
            np.save(directory / split / names[label] / f"{index}.npy", events)
    return directory


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def wait_until(condition, process=None, timeout_s=300):
    """Poll `condition` and return its first true result. Fail after `timeout_s`, or if `process` exits."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s"
        time.sleep(0.02)
    return result

"""Tests of the time steps that `hybridc init` generates for rasters and frames."""

import numpy as np
import pytest

import hybridc
from hybridc.data import load_data
from hybridc.graph import load_spec
from hybridc.sweeping.config.load import load_sweep
from support.event_files import make_random_events


def run_init(cli, directory, make_array, *options):
    """Return the spec that `init` writes, and the (steps, dt_ms) pairs in its sweep's search space."""
    for index in range(12):
        (class_directory := directory / "dataset" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        np.save(class_directory / f"{index}.npy", make_array(index))
    cli("init", "dataset", *options, cwd=directory)
    space = load_sweep(directory / "sweeps" / "dataset.yaml").space
    cases = space["steps"].options.values() if "steps" in space else ()
    return load_spec(directory / "specs" / "dataset.yaml"), [
        (case["input.steps"], case["input.dt_ms"]) for case in cases
    ]


@pytest.mark.parametrize(
    ("shape", "axes", "raster_ms", "expected", "expected_cases"),
    [
        ((80, 12), "tx", 5, (40, 10), [(20, 20), (40, 10), (80, 5)]),
        ((20, 12), "tx", 5, (20, 5), [(10, 10), (20, 5)]),
        ((50, 12), "tx", 1.25, (50, 1.25), [(25, 2.5), (50, 1.25)]),
        ((3, 12), "tx", 5, (3, 5), []),
        ((1, 2, 10, 10), "tpyx", 300, (1, 300), []),
    ],
)
def test_steps_align_with_raster_rows(cli, tmp_path, shape, axes, raster_ms, expected, expected_cases):
    rng = np.random.default_rng(0)
    spec, cases = run_init(cli, tmp_path, lambda index: rng.random(shape) < 0.5, "--raster", axes, raster_ms)
    assert ((spec.input.steps, spec.input.dt_ms), cases) == (expected, expected_cases)
    assert load_data(spec).train.unused_event_fraction == 0
    if shape[0] < 5:
        hybridc.train(spec, out=tmp_path / "run", overrides={"train.epochs": 1}, backend="torch")


def test_steps_align_with_frames_in_event_lists(cli, tmp_path):
    def make_frames(index):
        events = make_random_events(2000, size=(34, 34), duration_us=330_000, seed=index)
        events["t"] = events["t"] // 33_000 * 33_000
        return events

    spec, cases = run_init(cli, tmp_path, make_frames)
    assert ((spec.input.steps, spec.input.dt_ms), cases) == ((10, 33), [(5, 66), (10, 33)])

"""Tests of regression on the position of a dot: label files, target geometry, metrics and commands."""

import json
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import hybridc
from hybridc.data import EVENTS, load_data
from hybridc.graph import load_spec
from hybridc.report.html.run_page import write_report
from hybridc.tasks import build_objective
from hybridc.tasks.regress import Regress
from hybridc.tasks.regress.target_files import read_targets

SENSOR_SIZE = (24, 48)
MARKER_COLOR = (46, 160, 67)
SPEC = {
    "input": {"size": [12, 12], "dt_ms": 2, "steps": 5},
    "backbone": {"layers": {"stem": {"channels": 4, "delay": 0}}},
    "head": {"stacks": [{"blocks": 2, "channels": 8}], "dropout": 0},
    "task": {"kind": "regress", "outputs": 2, "positions": True},
    "data": {"fit": "stretch", "sensor": SENSOR_SIZE, "clean": False},
    "train": {"epochs": 12, "batch_size": 16},
}


def make_dot_events(x, y, start_us, rng, radius=0):
    """Return 10 ms of events within `radius` pixels of (x, y)."""
    events = np.zeros(30 + 60 * radius, EVENTS)
    events["t"] = start_us + np.sort(rng.integers(10_000, size=len(events)))
    events["x"], events["y"] = np.array([[x], [y]]) + rng.integers(-radius, radius + 1, (2, len(events)))
    return events


def write_track(directory, name, window_count, seed):
    """Write a dot at a random position in each 10 ms window, labeled at the window's end. Return the positions."""
    rng = np.random.default_rng(seed)
    positions = rng.integers(3, [45, 21], (window_count, 2))
    directory.mkdir(exist_ok=True)
    windows = [make_dot_events(x, y, 10_000 * index, rng, radius=2) for index, (x, y) in enumerate(positions)]
    np.save(directory / f"{name}.npy", np.concatenate(windows))
    rows = [f"{10 * index},{x},{y}" for index, (x, y) in enumerate(positions, 1)]
    (directory / f"{name}_labels.csv").write_text("\n".join(["t_ms,x,y", *rows]))
    return positions


@pytest.mark.parametrize(
    ("text", "task_fields", "expected_names", "expected_times", "expected_unit"),
    [
        ("t_ms,x,y\n0,1.5,2\n10,3,-4\n", {}, ["x", "y"], [0, 10], "ms"),
        ("\ufeffEye 3\r\n\r\nx;y;Time (s)\r\n1,5;2;0\r\n;;\r\n3;-4;0,01\r\n", {}, ["x", "y"], [0, 0.01], "s"),
        ("# t x y\n0 1.5e0 2\n10  3 -4\n", {}, ["x", "y"], [0, 10], None),
        (",t,Y,X,who\n0,0,2,1.5,S1\n1,10,-4,3,S1\n", {"columns": ["x", "y"]}, ["X", "Y"], [0, 10], None),
        ("(1.5, 2, 0)\n(3, -4, 1)\n", {"columns": [0, 1], "rate_hz": 100}, ["0", "1"], [0, 0.01], "s"),
        ("angle\tspeed\n1.5\t2\n", {}, ["angle", "speed"], None, None),
        ("1.5\n2\n", {}, ["0", "1"], None, None),
    ],
)
def test_label_file_dialects_are_parsed(tmp_path, text, task_fields, expected_names, expected_times, expected_unit):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    targets = read_targets(tmp_path / "labels.csv", Regress(outputs=2, **task_fields))
    assert targets.values.tolist() == [[1.5, 2], [3, -4]][: len(expected_times or [0])]
    assert targets.names == expected_names
    assert (None if targets.times is None else targets.times.tolist()) == expected_times
    assert targets.time_unit == expected_unit


@pytest.mark.parametrize(
    ("text", "task_fields", "message"),
    [
        ("1,2\n3,4\n", {}, "2 rows, but no time column"),
        ("0,1,2\n10,3,4\n", {}, "3 target columns"),
        ("t,x,y\n0,1,2\n10,3\n", {}, r"labels.csv:3: column y is ''"),
        ("t,x,y\n0,1,2\n10,nan,4\n", {}, "column x is 'nan'"),
        ("t,x,y\n0,1,2\n10,3,4,5\n", {}, "more than 3 values"),
        ("t,x,y\n0,1,5,2,5\n", {}, "5 values, but the header has 3"),
        ("t,x,y\n0,1,2\n", {"rate_hz": 5}, "Remove task.rate_hz"),
        ("t,x,x\n0,1,2\n", {}, "duplicate column name"),
        ("t,x,y\n0,1,2\n", {"columns": ["x", "z"]}, "no column 'z'"),
        ("t,x,y\n0,1,(2)\n", {}, r"column y is '\(2\)'"),
        ("t,x,y\n", {}, "no numeric row"),
    ],
)
def test_invalid_label_file_is_rejected(tmp_path, text, task_fields, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(hybridc.HybridcError, match=message):
        read_targets(tmp_path / "labels.csv", Regress(outputs=2, **task_fields))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.positions": None, "data.augment.flip": True}, "whether the targets move"),
        ({"task.outputs": 3}, "expected an even number"),
        ({"task.positions": [[0, 2]]}, "from 0 to 1"),
        ({"task.columns": ["x"]}, "2 distinct columns"),
        ({"task.classes": 2}, "a regressor has no classes"),
        ({"train.label_smoothing": 0.1}, "applies to classes"),
        ({"data.dataset": "shapes"}, "no labels for a regressor"),
    ],
)
def test_invalid_spec_is_rejected(overrides, message):
    with pytest.raises(hybridc.HybridcError, match=message):
        load_spec(SPEC, overrides)


@pytest.mark.parametrize(
    ("second_file_text", "overrides", "message"),
    [
        ("t_ms,x,z\n10,1,2", {}, "the columns are x, z"),
        ("x,y\n1,2", {}, "has times"),
        ("t_ms,x,y\n10,1,2\n10,1,3", {}, "different targets at the same time"),
        ("t_ms,x,y\n10,1,2", {"data.augment.speed": 0.1}, "end at the times of their labels"),
    ],
)
def test_inconsistent_dataset_is_rejected(tmp_path, second_file_text, overrides, message):
    for seed, name in enumerate("ab"):
        write_track(tmp_path, name, 20, seed)
    (tmp_path / "b_labels.csv").write_text(second_file_text)
    with pytest.raises(hybridc.HybridcError, match=message):
        _ = load_data(load_spec(SPEC, {"data.path": str(tmp_path), **overrides})).train


def test_rate_inconsistent_with_duration_is_rejected(tmp_path):
    write_track(tmp_path, "a", 300, 0)
    (tmp_path / "a_labels.csv").write_text("1,2\n" * 300)
    assert len(load_data(load_spec(SPEC, {"data.path": str(tmp_path), "task.rate_hz": 100})).test) > 30
    with pytest.raises(hybridc.HybridcError, match=r"the rows span 0.299 s"):
        _ = load_data(load_spec(SPEC, {"data.path": str(tmp_path), "task.rate_hz": 1000})).test


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_only_position_targets_are_transformed_with_events(fit):
    rng = np.random.default_rng(0)
    samples = [(make_dot_events(x, y, 0, rng), [7.0, y, x]) for x, y in rng.integers([21, 9], [27, 15], (40, 2))]
    overrides = {
        "input.size": [30, 54] if fit == "pad" else [14, 16],
        "data.fit": fit,
        "data.augment": {"shift": 1, "flip": True, "flip_vertical": True, "zoom": 0.1, "rotate": 10},
        "task.outputs": 3,
        "task.positions": [[2, 1]],
    }
    split = load_data(load_spec(SPEC, overrides), {"test": samples}).test
    x, targets = split.build_labeled_batch(np.arange(len(split)), rng)
    _, rows, columns = x.to_dense().sum((1, 2)).nonzero().T.numpy()
    assert np.abs(targets[:, 0, 1:] - np.column_stack([rows, columns])).max() <= 0.501
    assert (targets[:, 0, 0] == 7).all()


def test_metrics_are_in_label_units():
    rng = np.random.default_rng(0)
    model = hybridc.compile(SPEC)
    split = load_data(model.spec, {"test": [(make_dot_events(x, 5, 0, rng), [x, 5]) for x in (10, 30)]}).test
    objective, targets = build_objective(model), torch.from_numpy(split.targets)
    objective.prepare_model(split)
    # One input pixel spans 4 sensor pixels along x and 2 along y.
    metrics = objective.metrics(targets[:, 0] + torch.tensor([0.75, -2]), targets)
    expected = {"mae": 3.5, "rmse": 12.5**0.5, "distance": 5, "baseline_mae": 5}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_train_eval_run_report_and_export(cli, tmp_path):
    for seed in range(6):
        write_track(tmp_path / "data", f"track{seed}", 80, seed)
    run = hybridc.train(SPEC, tmp_path / "data", tmp_path / "run", overrides={"data.augment.flip": True})
    metrics = hybridc.evaluate(run)
    assert metrics["mae"] < metrics["rmse"] < metrics["baseline_mae"] / 3 and metrics["class_names"] == ["x", "y"]
    assert "Output y on validation samples" in write_report([run.path]).read_text()

    expected_positions = write_track(tmp_path, "new", 12, seed=9)
    result = json.loads(cli("run", run.path, tmp_path / "new.npy", "--json", "--gif", tmp_path / "a.gif").stdout)
    actual_positions = [prediction["values"] for prediction in result["predictions"]]
    assert np.abs(actual_positions - expected_positions).mean() < metrics["baseline_mae"] / 3
    with Image.open(tmp_path / "a.gif") as gif:
        marker_mask = (np.array(gif.convert("RGB")) == MARKER_COLOR).all(-1)
        marker_position = np.argwhere(marker_mask).mean(0)[::-1] / gif.width * SENSOR_SIZE[::-1]
    assert marker_position == pytest.approx(np.add(actual_positions[0], 0.5), abs=0.3)

    cli("export", run.path)
    exported_model = runpy.run_path(run.path / "torch/model.py")["load"](run.path / "torch/weights.pt")
    x = load_data(run.spec).test.batch([0, 1])
    torch.testing.assert_close(exported_model(x.to_dense()), hybridc.load(run)(x), atol=1e-3, rtol=0)

"""Tests of `hybridc init` and `hybridc inspect` on datasets labeled with boxes, regression targets or spans."""

import json

import numpy as np
import pytest
from PIL import Image

from hybridc.data import load_data
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from hybridc.report.terminal.recording import MARK_COLOR
from hybridc.scaffold.discovery import generate_spec
from support.event_files import make_random_events, write_class_directories
from support.labelled_windows import (
    SENSOR_SIZE,
    WINDOW_US,
    make_box_recording,
    write_box_recording,
    write_span_recording,
)


def generate_and_load_spec(directory, **overrides):
    """Return the generated spec and the dataset statistics, after checking that the spec loads its data."""
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    text, statistics = generate_spec(directory, "generated", ".", ReaderOptions(), overrides)
    (directory / "generated.yaml").write_text(text)
    spec = load_spec(directory / "generated.yaml")
    assert len(load_data(spec).train)
    return spec, statistics


def write_positions(directory, header="t_us,x,y\n", row_template="{t},{x},{y}\n", window_count=40):
    events, rows = make_box_recording(window_count)
    np.save(directory / "drive.npy", events)
    lines = [row_template.format(t=t, x=x + w // 2, y=y + h // 2) for t, x, y, w, h, _ in rows]
    (directory / "drive_labels.csv").write_text(header + "".join(lines))


def test_box_files_generate_detection_spec(tmp_path):
    rows = write_box_recording(tmp_path)
    spec, statistics = generate_and_load_spec(tmp_path)
    assert (spec.task.kind, spec.task.classes, spec.data.sensor) == ("detect", 2, (23, 31))
    assert spec.input.steps * spec.input.dt_ms * 1000 == WINDOW_US
    assert statistics.label_counts == {"train": {str(label): sum(row[5] == label for row in rows) for label in (0, 1)}}
    for snapshot in statistics.snapshots:
        x0, y0, x1, y1, _ = snapshot.markers[0]
        x, y = snapshot.events["x"][-100:], snapshot.events["y"][-100:]
        assert ((x0 <= x) & (x < x1) & (y0 <= y) & (y < y1)).all()


def test_position_labels_generate_regression_spec(tmp_path):
    write_positions(tmp_path)
    spec, statistics = generate_and_load_spec(tmp_path, data__sensor=list(SENSOR_SIZE))
    assert (spec.task.kind, spec.task.outputs, spec.task.positions) == ("regress", 2, True)
    assert spec.input.size == SENSOR_SIZE
    for snapshot in statistics.snapshots:
        events = snapshot.events[-100:]
        assert snapshot.markers[0][:2] == pytest.approx((events["x"].mean(), events["y"].mean()), abs=1.6)


def test_label_rate_is_inferred_without_time_column(tmp_path):
    write_positions(tmp_path, "", "({x}, {y}, 0)\n", window_count=100)
    spec, _ = generate_and_load_spec(tmp_path)
    assert (spec.task.rate_hz, spec.task.outputs, spec.task.positions) == (125, 3, None)
    assert spec.data.augment.shift == (0, 0)
    assert generate_and_load_spec(tmp_path, task__columns=[0, 1], task__positions=True)[0].task.position_pairs == [
        (0, 1)
    ]


def test_span_tables_generate_classification_spec(tmp_path):
    write_span_recording(tmp_path)
    spec, statistics = generate_and_load_spec(tmp_path)
    assert (spec.task.kind, spec.task.classes, spec.input.steps * spec.input.dt_ms) == ("classify", 2, 10)
    assert statistics.label_counts == {"train": {"a": 20, "b": 20}}
    max_columns = [(snapshot.title, int(snapshot.events["x"].max())) for snapshot in statistics.snapshots]
    assert max_columns == [("a", 0), ("b", 6)]


def test_class_directories_take_precedence_over_unrelated_files(tmp_path):
    write_class_directories(tmp_path, [f"{label}/{i}.npy" for label in "ab" for i in range(5)])
    (tmp_path / "labels.csv").write_text("number,meaning\n0,a\n1,b\n")
    (tmp_path / "a" / "biases.xml").write_text("<preferences/>")
    np.savetxt(tmp_path / "b" / "text.txt", make_random_events(seed=77).tolist(), "%d")
    assert generate_and_load_spec(tmp_path)[0].task.kind == "classify"
    with pytest.raises(HybridcError, match="does not affect"):
        generate_and_load_spec(tmp_path, train__lr=1)


def test_inspect_draws_label_markers(cli, tmp_path):
    write_box_recording(tmp_path / "data")
    summary = json.loads(cli("inspect", tmp_path / "data", "--json", "--out", tmp_path / "a.png").stdout)
    assert (summary["counted"], sum(summary["samples"]["train"].values())) == ("boxes", 40)
    with Image.open(tmp_path / "a.png") as image:
        assert (np.asarray(image.convert("RGB")) == list(bytes.fromhex(MARK_COLOR[1:]))).all(2).sum() > 500

"""Tests of box label files, the splits and augmentation of detection data, and the built-in detection datasets."""

import shutil

import numpy as np
import pytest

from hybridc import HybridcError, read_events
from hybridc.data import load_data
from hybridc.graph import load_spec
from hybridc.tasks.detect.datasets import composed, wall
from support.labelled_windows import (
    DETECTOR_SPEC,
    SENSOR_SIZE,
    WINDOW_US,
    make_box_events,
    make_box_recording,
    make_box_window,
    write_box_recording,
)


def load_dataset(directory, samples=None, **fields):
    """Load `directory` or `samples` for `DETECTOR_SPEC`. In the keys of `fields`, "__" stands for a dot."""
    overrides = {key.replace("__", "."): value for key, value in fields.items()}
    overrides |= {"data.path": str(directory)} if directory else {}
    return load_data(load_spec(DETECTOR_SPEC, overrides), samples)


def read_all_windows(directory, samples=None, **fields):
    """Return the event cells, event offsets and boxes of each split as lists."""
    data = load_dataset(directory, samples, **fields)
    batches = (split.build_labeled_batch(range(len(split))) for split in (data.train, data.validation, data.test))
    return [(x.cells.tolist(), x.offsets.tolist(), boxes.round(3).tolist()) for x, boxes in batches]


def compute_fraction_in_boxes(x, boxes):
    """Return the fraction of the events of the batch `x` that lie in a box of their window."""
    event_counts, inside_count = x.to_dense().sum((1, 2)).numpy(), 0
    for image, rows in zip(event_counts, boxes, strict=True):
        mask = np.zeros(image.shape, bool)
        for x0, y0, x1, y1, _ in rows[rows[:, 4] >= 0]:
            mask[int(y0) : int(np.ceil(y1)), int(x0) : int(np.ceil(x1))] = True
        inside_count += image[mask].sum()
    return inside_count / event_counts.sum()


def write_box_file(directory, rows, header="t,x,y,w,h,class", name="drive", encoding="utf-8"):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    (directory / f"{name}_bbox.csv").write_text("\n".join(lines), encoding)


def test_single_recording_splits_by_time_without_overlap(tmp_path):
    rows = write_box_recording(tmp_path, 50, start_us=10**9)
    data = load_dataset(tmp_path)
    boxes = [[x, y, x + width, y + height, label] for _, x, y, width, height, label in rows]
    actual = [split.targets[:, 0].tolist() for split in (data.train, data.validation, data.test)]
    assert actual == [boxes[:36], boxes[36:40], boxes[40:]]
    x, targets = data.test.build_labeled_batch(range(10))
    assert len(x.cells) == 1600 and compute_fraction_in_boxes(x, targets) == 1
    assert data.train.unused_event_fraction == 0

    data = load_dataset(tmp_path, input__steps=10)  # each window overlaps the two preceding windows
    assert (len(data.train), len(data.validation), len(data.test)) == (32, 4, 10)
    assert load_dataset(tmp_path, input__steps=2).train.unused_event_fraction == pytest.approx(0.5, abs=0.03)
    random_test_split = load_dataset(tmp_path, data__split__by="random", data__split__test=0.7).test
    assert len(random_test_split) == 35 and random_test_split.targets[:, 0].tolist() != boxes[15:]


def test_multiple_recordings_split_by_recording(tmp_path):
    for seed in range(5):
        write_box_recording(tmp_path, 6, f"drive{seed}", seed)
    data = load_dataset(tmp_path)
    names = [set(split.names) for split in (data.train, data.validation, data.test)]
    assert list(map(len, names)) == [3, 1, 1] and len(set.union(*names)) == 5


def test_labels_select_windows_and_boxes_are_clipped_to_sensor(tmp_path):
    events, _ = make_box_recording(30)
    for split_name in ("train", "val", "test"):
        (tmp_path / split_name).mkdir()
        np.save(tmp_path / split_name / "a_td.npy", events)
        text = "t,x,y,w,h,class\n16000,-4,20,10,10,1\n16000,1,2,3,4,0\n160000,,,,,\n200000,40,40,5,5,0\n"
        (tmp_path / split_name / "a_bbox.csv").write_text(text)
    x, boxes = load_dataset(tmp_path).train.build_labeled_batch(range(3))
    assert boxes[0].tolist() == [[0, 20, 6, 24, 1], [1, 2, 4, 6, 0]] and (boxes[1:, :, 4] == -1).all()
    assert len(load_dataset(tmp_path).train) == 3 and len(x.cells) == 3 * 160


@pytest.mark.parametrize(
    ("header", "format_row"),
    [
        (
            "\ufeffMy labels\n\nTime (ms);X;Y;Width;Height;Label\r",
            lambda t, *box: f"{t / 1e3:.1f};".replace(".", ",") + ";".join(map(str, box)) + "\r\n;;;;;",
        ),
        (
            "class_id\tt\txmin\tymin\txmax\tymax\ttrack_id",
            lambda t, x, y, w, h, label: f"{label}.0\t{t / 1e6:e}\t{x}\t{y}\t{x + w}\t{y + h}\t7",
        ),
        (
            "# timestamp x1 y1 x2 y2 label",
            lambda t, x, y, w, h, label: f"{t // 1000}  {x} {y} {x + w} {y + h} {label}",
        ),
        ('"ts","x0","y0","x1","y1","class"', lambda t, x, y, w, h, label: f'{t},{x},{y},{x + w},{y + h},"{label}",'),
    ],
)
def test_csv_dialects_load_identically(tmp_path, header, format_row):
    rows = write_box_recording(tmp_path)
    expected = read_all_windows(tmp_path)
    (tmp_path / "drive_bbox.csv").write_text("\n".join([header, *(format_row(*row) for row in rows[::-1])]), "utf-8")
    assert read_all_windows(tmp_path) == expected


@pytest.mark.parametrize("time_field", ["t", "ts"])
def test_prophesee_array_matches_csv(tmp_path, time_field):
    rows = write_box_recording(tmp_path)
    expected = read_all_windows(tmp_path)
    (tmp_path / "drive_bbox.csv").unlink()
    dtype = [(time_field, "u8"), *((name, "f4") for name in "xywh"), ("class_id", "u1"), ("class_confidence", "f4")]
    np.save(tmp_path / "drive_bbox.npy", np.array([(*row, 1) for row in rows], dtype))
    assert read_all_windows(tmp_path) == expected


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("drive_bbox.csv", "8000,1,2,3,4,0", "no header"),
        ("drive_bbox.csv", "t,x,y,w,h,class\n8000,1,two,3,4,0", r"csv:2: a coordinate is 'two'"),
        ("drive_bbox.csv", "t,x,y,w,h,class\n8000,1,2,-3,4,0", r"csv:2: .*negative"),
        ("drive_bbox.csv", "t_s,x,y,w,h,class\n8000,1,2,3,4,0", "one clock"),
        ("drive_bbox.csv", "t,x,y,w,h,class\n8000,100,200,3,4,0", "most boxes .* outside the sensor"),
        ("drive_bbox.csv", "t,x,y,w,h,class\n8000,1,2,3,4,car", r"1 classes \(car\)"),
        ("drive_bbox.csv", 't,x,y,w,h,class\n"8,000",1,2,3,4,0', r"csv:2: .*thousands"),
        ("drive_bbox.csv", "t;x;y;w;h;class\n8.000;1,5;2;3;4;0", "thousands"),
        ("drive_bbox.csv", "t,x,y,w,h,kind\n8000,1,2,3,4,1", "no class column"),
        ("other_bbox.csv", "t,x,y,w,h,class", "no recording"),
        ("other.csv", "t,x,y,p\n1,2,3,1", "no labels"),
        ("drive_labels.csv", "t,x,y,w,h,class", "ambiguous pairing of recordings and label files"),
        ("drive_bbox.csv", "t,x,y,w,h,class\n8000,1,2,3,4,0", "too few labeled windows"),
    ],
)
def test_invalid_dataset_raises_with_cause(tmp_path, file_name, text, message):
    write_box_recording(tmp_path)
    (tmp_path / file_name).write_text(text)
    with pytest.raises(HybridcError, match=message):
        read_all_windows(tmp_path)


def test_voc_yolo_and_in_memory_labels_load_identically(tmp_path):
    rng = np.random.default_rng(0)
    samples = [make_box_window(rng, 10**7 * index) for index in range(20)]
    samples[3] = samples[3][0], np.empty((0, 5))
    voc_directory, yolo_directory = tmp_path / "voc", tmp_path / "yolo"
    for directory in (voc_directory, yolo_directory):
        (directory / "labels").mkdir(parents=True)
        for index, (events, _) in enumerate(samples):
            np.save(directory / f"frame{index}.npy", events)
    for index, (_, boxes) in enumerate(samples):
        voc_objects = yolo_lines = ""
        for x0, y0, x1, y1, label in boxes:
            corners = f"<xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
            name = ["flat", "ho\u0308her" if index % 2 else "höher"][label]  # both Unicode normalization forms
            voc_objects += f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>"
            yolo_lines += f"{label} {(x0 + x1) / 64} {(y0 + y1) / 48} {(x1 - x0) / 32} {(y1 - y0) / 24}\r\n\r\n"
        (voc_directory / "labels" / f"frame{index}.xml").write_text(f"<annotation>{voc_objects}</annotation>", "utf-8")
        (yolo_directory / "labels" / f"Frame{index}.txt").write_text(yolo_lines)
    (yolo_directory / "classes.txt").write_text("flat\nhöher\n", "utf-8")
    assert load_dataset(voc_directory).class_names == load_dataset(yolo_directory).class_names == ["flat", "höher"]
    voc_windows = read_all_windows(voc_directory)
    assert voc_windows == read_all_windows(yolo_directory) == read_all_windows(None, samples)
    assert sum(len(cells) for cells, _, _ in voc_windows) == 20 * 160


def test_pedro_voc_and_yolo_boxes_agree(real_data, tmp_path):
    boxes_by_format = {}
    for label_format in ("xml", "yolo"):
        for subdirectory in ("numpy", label_format):
            shutil.copytree(real_data / "pedro" / subdirectory, tmp_path / label_format / subdirectory)
        fields = {"input__size": [260, 346], "data__sensor": None, "input__dt_ms": 11, "task__classes": 1}
        split = load_dataset(tmp_path / label_format, **fields).validation
        x, boxes_by_format[label_format] = split.build_labeled_batch([0, 1])
        assert len(x.cells) == sum(len(read_events(path)) for path in (real_data / "pedro/numpy/val").iterdir())
    assert boxes_by_format["xml"][0].tolist() == [[28, 85, 152, 260, 0]]
    np.testing.assert_allclose(boxes_by_format["xml"], boxes_by_format["yolo"], atol=1e-3)


@pytest.mark.parametrize(("fit", "input_size"), [("pad", [30, 40]), ("stretch", [12, 48]), ("crop", [22, 30])])
def test_boxes_track_events_under_fit_and_augmentation(fit, input_size):
    rng, box = np.random.default_rng(0), [9, 7, 20, 13, 1]
    samples = [(make_box_events(box, rng), [box]) for _ in range(40)]
    augment = {"shift": 3, "flip": True, "flip_vertical": True, "zoom": 0.3}
    split = load_dataset(None, samples, data__fit=fit, input__size=input_size, data__augment=augment).train
    x, boxes = split.build_labeled_batch(range(len(split)), rng)
    assert compute_fraction_in_boxes(x, boxes) == 1 and len(np.unique(boxes[:, 0, 0])) > 20
    column_has_events = x.to_dense().sum((1, 2, 3)).numpy() > 0
    np.testing.assert_allclose(column_has_events.argmax(1), boxes[:, 0, 0], atol=1.5)


def test_boxes_track_events_under_rotation():
    rng, box = np.random.default_rng(0), [9, 9, 22, 13, 1]
    samples = [(make_box_events(box, rng, event_count=600), [box]) for _ in range(40)]
    split = load_dataset(None, samples, data__augment={"rotate": 90, "flip": True, "shift": 1}).train
    x, boxes = split.build_labeled_batch(range(len(split)), rng)
    assert compute_fraction_in_boxes(x, boxes) == 1 and len(x.cells) == 600 * len(split)
    heights = (x.to_dense().sum((1, 2, 4)) > 0).sum(1).numpy()
    np.testing.assert_allclose(heights, boxes[:, 0, 3] - boxes[:, 0, 1], atol=1.6)
    assert heights.min() < 7 and heights.max() > 11


def test_wall_events_lie_in_shape_boxes(monkeypatch):
    assert len(np.unique(wall.Scene("train").compute_labels().times)) == 1356
    assert not np.allclose(wall.Scene("train").centers, wall.Scene("test").centers, atol=20)
    monkeypatch.setattr(wall, "WINDOW_COUNTS", {"train": 20, "test": 5})
    data = load_dataset(None, data__dataset="wall", task__classes=10, input__size=[180, 240], data__sensor=None)
    assert (len(data.train), len(data.validation), len(data.test)) == (18, 2, 5)
    assert compute_fraction_in_boxes(*data.train.build_labeled_batch(range(18))) > 0.7
    assert len(np.unique(data.train.targets[..., 4])) >= 9


def test_composed_test_split_uses_nmnist_test_digits(real_data, monkeypatch):
    monkeypatch.setattr(composed, "CANVAS_COUNTS", {"train": 30, "validation": 10, "test": 10})
    fields = {"input__size": [80, 100], "data__sensor": None, "input__steps": 25, "task__classes": 10}
    split = load_dataset(real_data / "nmnist", data__dataset="composed", **fields).test
    assert compute_fraction_in_boxes(*split.build_labeled_batch(range(10))) > 0.9
    test_recordings = map(read_events, real_data.glob("nmnist/Test/*/*.bin"))
    expected_counts = {len(events[events["t"] < 50_000]) for events in test_recordings}
    single_digit_indices = [index for index, rows in enumerate(split.targets) if (rows[:, 4] >= 0).sum() == 1]
    assert single_digit_indices
    assert all(len(split.get_events(index)) in expected_counts for index in single_digit_indices)


def test_window_ends_at_label_time(tmp_path):
    write_box_recording(tmp_path)
    events, x = read_events(tmp_path / "drive.npy"), load_dataset(tmp_path).train.batch([5])
    expected_counts = np.histogram(events["t"], 5 * WINDOW_US + 2000 * np.arange(5) - 0.5)[0]
    assert x.to_dense().sum((0, 2, 3, 4)).tolist() == expected_counts.tolist()
    assert x.shape[3:] == SENSOR_SIZE


@pytest.mark.parametrize("start_us", [100_000, 800_000, 6_400_000])
def test_relative_label_times_require_label_origin(tmp_path, start_us):
    rows = write_box_recording(tmp_path, start_us=start_us)
    expected = read_all_windows(tmp_path)
    first_event_us = int(read_events(tmp_path / "drive.npy")["t"][0])
    write_box_file(tmp_path, [(t - first_event_us, *box) for t, *box in rows])
    with pytest.raises(HybridcError, match=r"data\.label_origin: first_event"):
        read_all_windows(tmp_path)
    assert read_all_windows(tmp_path, data__label_origin="first_event") == expected


def test_ambiguous_time_origin_requires_label_origin(tmp_path):
    rows = write_box_recording(tmp_path, 60, start_us=100_000)
    write_box_file(tmp_path, rows[:30])
    with pytest.raises(HybridcError, match="origin of the label times is ambiguous"):
        read_all_windows(tmp_path)
    split = load_dataset(tmp_path, data__label_origin="clock").train
    assert compute_fraction_in_boxes(*split.build_labeled_batch(range(20))) == 1


def test_ambiguous_time_unit_requires_setting_or_header(tmp_path):
    rows = write_box_recording(tmp_path, 6)
    expected = read_all_windows(tmp_path)
    late_events = make_box_events([0, 0, 5, 5], np.random.default_rng(0), 60_000_000)
    np.save(tmp_path / "drive.npy", np.concatenate([np.load(tmp_path / "drive.npy"), late_events]))
    with pytest.raises(HybridcError, match=r"could be ms or us(.|\n)*data\.label_time_unit"):
        read_all_windows(tmp_path)
    assert read_all_windows(tmp_path, data__label_time_unit="us") == expected
    write_box_file(tmp_path, rows, "t_us,x,y,w,h,class")
    assert read_all_windows(tmp_path, data__label_time_unit="ms") == expected


def test_normalized_boxes_require_sensor_size(tmp_path):
    rows = write_box_recording(tmp_path)
    expected = read_all_windows(tmp_path, input__size=[48, 48])
    write_box_file(tmp_path, [(t, x / 32, y / 24, w / 32, h / 24, label) for t, x, y, w, h, label in rows])
    assert read_all_windows(tmp_path, input__size=[48, 48]) == expected
    with pytest.raises(HybridcError, match=r"Set data\.sensor"):
        read_all_windows(tmp_path, input__size=[48, 48], data__sensor=None)


def test_pedro_yolo_boxes_on_padded_input_require_sensor_size(real_data, tmp_path):
    for subdirectory in ("numpy", "yolo"):
        shutil.copytree(real_data / "pedro" / subdirectory, tmp_path / subdirectory)
    with pytest.raises(HybridcError, match=r"Set data\.sensor"):
        load_dataset(tmp_path, task__classes=1, input__size=384, data__sensor=None).validation.build_labeled_batch([0])
    split = load_dataset(tmp_path, task__classes=1, input__size=384, data__sensor=[260, 346]).validation
    _, boxes = split.build_labeled_batch([0])
    np.testing.assert_allclose(boxes[0, 0], [28, 85, 152, 260, 0], atol=1e-3)


def test_minority_of_boxes_outside_sensor_is_dropped(tmp_path):
    for seed in range(5):
        rows = write_box_recording(tmp_path, 6, f"drive{seed}", seed)
    write_box_file(tmp_path, [(t, x + 100, y, w, h, label) for t, x, y, w, h, label in rows], name="drive4")
    data = load_dataset(tmp_path)
    assert sum((split.targets[..., 4] >= 0).sum() for split in (data.train, data.validation, data.test)) == 24


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_non_utf8_label_file_is_rejected(tmp_path, encoding):
    class_names = ["кот", "пёс"]
    rows = [(*row, class_names[label]) for *row, label in write_box_recording(tmp_path)]
    write_box_file(tmp_path, rows)
    assert load_dataset(tmp_path).class_names == class_names
    write_box_file(tmp_path, rows, encoding=encoding)
    with pytest.raises(HybridcError, match=r"drive_bbox\.csv: the file is not UTF-8"):
        load_dataset(tmp_path)

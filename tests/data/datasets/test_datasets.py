"""Tests of class directories, the event cache, built-in datasets and user-provided sequences."""

import os
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hybridc.data import EventBatch, load_data, read_events
from hybridc.data.datasets.builtin.simulator import simulate_events
from hybridc.data.manifest import build_manifest
from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from support.event_files import (
    convert_rows_to_events,
    encode_aedat3,
    encode_aedat3_packet,
    encode_dat,
    make_data_spec,
    make_random_events,
    write_class_directories,
)

RECORDING_NAMES = [f"{label}/{index}.npy" for label in ("cat", "dog") for index in range(20)]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HYBRIDC_CACHE", str(directory))
    return directory


def get_splits(data):
    return data.train, data.validation, data.test


def count_decoded_recordings(spec):
    """Return the number of recordings that are decoded when the training split is opened."""
    totals = [0]
    assert len(load_data(spec, progress=lambda _activity, _completed, total: totals.append(total)).train)
    return totals[-1]


def assert_batches_match_files(split):
    expected = EventBatch.from_events(map(read_events, split.names), split.spec)
    actual = split.batch(range(len(split)))
    assert len(actual.cells)
    assert np.array_equal(actual.cells, expected.cells)
    assert np.array_equal(actual.offsets, expected.offsets)


def test_class_directory_splits_are_seeded_and_stratified(tmp_path):
    write_class_directories(tmp_path, RECORDING_NAMES)
    for auxiliary_file in "cat/.DS_Store", "cat/Thumbs.db", "dog/README.txt", "labels.csv":
        (tmp_path / auxiliary_file).write_text("no events")
    data = load_data(make_data_spec(path=tmp_path))
    assert data.class_names == ["cat", "dog"]
    shuffled_data = load_data(make_data_spec(path=tmp_path, split={"draw": "shuffle"}))
    assert [np.bincount(split.labels).tolist() for split in get_splits(shuffled_data)] == [[14, 14], [2, 2], [4, 4]]
    assert len({name for split in get_splits(data) for name in split.names}) == 40
    assert all(("dog" in name[-10:]) == label for name, label in zip(data.test.names, data.test.labels, strict=True))
    assert_batches_match_files(data.train)
    assert load_data(make_data_spec(path=tmp_path, limit=10)).test.names == data.test.names
    assert load_data(make_data_spec(path=tmp_path, split={"seed": 1})).test.names != data.test.names


def test_split_directories_define_splits(tmp_path):
    names = [f"{label}/{stem}.npy" for label in (2, 10) for stem in "ab"]
    write_class_directories(tmp_path, [f"set/{split}/{name}" for split in ("Train", "val", "TEST") for name in names])
    data = load_data(make_data_spec(path=tmp_path))
    assert data.class_names == ["2", "10"]
    for split, directory_name in zip(get_splits(data), ("Train", "val", "TEST"), strict=True):
        assert [directory_name in name for name in split.names] == [True] * 4


def test_class_named_train_is_not_split(tmp_path):
    write_class_directories(tmp_path, [name.replace("dog", "train") for name in RECORDING_NAMES])
    assert load_data(make_data_spec(path=tmp_path)).class_names == ["cat", "train"]


@pytest.mark.parametrize(
    ("name_template", "split_fields"),
    [
        ("User{subject:02}_take{index}.npy", {}),
        ("subject_{subject}/{index}.npy", {}),
        ("s{subject}x{index}.npy", {"subject": r"s(\d)x"}),
    ],
)
def test_subjects_stay_in_one_split(tmp_path, name_template, split_fields):
    names = [name_template.format(subject=subject, index=index) for subject in range(6) for index in range(3)]
    write_class_directories(tmp_path, [f"{label}/{name}" for label in ("person1", "person2") for name in names])
    data = load_data(make_data_spec(path=tmp_path, split=split_fields))
    subjects = [{re.findall(r"\d+", name)[-2] for name in split.names} for split in get_splits(data)]
    assert list(map(len, subjects)) == [4, 1, 1]
    assert len(set.union(*subjects)) == 6


def test_recordings_may_differ_in_duration_and_size(tmp_path):
    write_class_directories(tmp_path, RECORDING_NAMES[::2], size=(40, 30), duration_us=40_000)
    write_class_directories(tmp_path, RECORDING_NAMES[1::2], size=(5, 9), duration_us=3000)
    for fit in "crop", "stretch":
        train = load_data(make_data_spec(path=tmp_path, fit=fit)).train
        assert_batches_match_files(train)
    binned_event_count = len(train.batch(range(len(train))).cells)
    assert train.unused_event_fraction == pytest.approx(1 - binned_event_count / 200 / len(train))
    assert train.unused_event_fraction > 0.1
    with pytest.raises(HybridcError, match=r"\d\.npy: events reach x = 29 and y = 39.*\n.*data\.fit"):
        len(load_data(make_data_spec(path=tmp_path)).train)


def test_clips_with_time_offsets_start_at_first_event():
    clips = [(convert_rows_to_events((i * 300_000 + 10, i % 8, i // 8, 0)), i % 2) for i in range(40)]
    train = load_data(make_data_spec(), clips).train
    assert train.batch(range(len(train))).to_dense()[:, 0].sum() == len(train)


def test_cache_is_shared_across_specs_and_invalidated_by_changes(tmp_path, cache_directory):
    spec = make_data_spec(path=write_class_directories(tmp_path, RECORDING_NAMES))
    assert count_decoded_recordings(spec) == 40
    resized_spec = make_data_spec(path=tmp_path, size=(8, 8), fit="stretch", dt_ms=2, split={"validation": 0.3})
    assert count_decoded_recordings(resized_spec) == 0
    modified_path = load_data(spec).train.names[0]
    old_stat = Path(modified_path).stat()
    np.save(modified_path, make_random_events(seed=99))
    os.utime(modified_path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns + (os.name == "nt") * 1000))
    assert count_decoded_recordings(spec) == 40
    assert_batches_match_files(load_data(spec).train)
    (store_path,) = cache_directory.glob("events/*.v*")
    for corrupt_content in store_path.read_bytes()[:-100], b"":
        store_path.write_bytes(corrupt_content)
        assert count_decoded_recordings(spec) == 40


def test_cache_size_is_bounded(tmp_path, cache_directory):
    write_class_directories(tmp_path, RECORDING_NAMES)
    for index in range(12):
        (tmp_path / RECORDING_NAMES[index]).unlink()
        assert count_decoded_recordings(make_data_spec(path=tmp_path)) == 39 - index
    assert len(list(cache_directory.glob("events/*.v*"))) == 8


def test_concurrent_loads_decode_once(tmp_path):
    spec = make_data_spec(path=write_class_directories(tmp_path, RECORDING_NAMES))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(count_decoded_recordings, [spec] * 4)) == [0, 0, 0, 40]


def test_loading_does_not_materialize_dataset_in_memory(tmp_path):
    names = [f"{label}/{i}.npy" for label in "ab" for i in range(100)]
    spec = make_data_spec(path=write_class_directories(tmp_path, names, count=10_000))
    tracemalloc.start()
    train = load_data(spec).train
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(train) * 10_000 * 8 / 4


def test_shuffled_split_limit_covers_training_and_validation(tmp_path):
    write_class_directories(
        tmp_path, [f"{label}/{i}.npy" for label, count in {"a": 75, "b": 25}.items() for i in range(count)]
    )
    spec = make_data_spec(path=tmp_path, limit=20, split={"draw": "shuffle"})
    assert count_decoded_recordings(spec) == 20
    data = load_data(spec)
    assert np.bincount([*data.train.labels, *data.validation.labels]).tolist() == [15, 5]
    assert len(data.test) == 20


def test_manifest_does_not_decode_test_recordings(tmp_path):
    write_class_directories(tmp_path, [f"{split}/{name}" for split in ("train", "test") for name in RECORDING_NAMES])
    (tmp_path / "test/cat/0.npy").write_text("corrupt")
    records = build_manifest(load_data(make_data_spec(path=tmp_path))).recordings
    assert len(records) == 80 and all((record.hash is None) == (record.split == "test") for record in records)
    assert records[0][-4:] == ((12, 16), 0, "us", None)


def test_data_classes_selects_and_orders_classes(tmp_path):
    write_class_directories(tmp_path, [f"{label}/{i}.npy" for label in range(3) for i in range(5)])
    data = load_data(load_spec(make_data_spec(path=tmp_path), {"data.classes": [2, 0]}))
    assert data.class_names == ["2", "0"]
    assert [Path(name).parent.name for name in data.test.names] == [data.class_names[i] for i in data.test.labels]


@pytest.mark.parametrize(
    ("names", "data_fields", "message"),
    [
        (["1.npy"], {}, "no class directories"),
        (["train/1.npy", "test/1.npy"], {}, "have no class directories"),
        ([*RECORDING_NAMES, "eel/1.npy"], {}, "3 classes .* task.classes is 2"),
        (["train/a/1.npy", "train/b/1.npy", "test/B/1.npy"], {}, "missing from the train directory: B"),
        (["a/1.npy", "b/1.npy"], {}, "too few"),
        ([f"{label}/user1_{i}.npy" for label in "ab" for i in range(9)], {}, "1 subjects"),
        (RECORDING_NAMES, {"start_ms": 50}, "no recording has events from 50 to 70 ms"),
        (RECORDING_NAMES, {"dataset": "shapes"}, "would not be read"),
    ],
)
def test_invalid_directories_are_rejected(tmp_path, names, data_fields, message):
    with pytest.raises(HybridcError, match=message):
        get_splits(load_data(make_data_spec(path=write_class_directories(tmp_path, names), **data_fields)))


@pytest.mark.parametrize(
    "invalid_file", ["train/cat/corrupt.npy", "train/cat/other.h5", "train/unlabeled.dat", "extra/eel/1.dat"]
)
def test_invalid_files_are_not_silently_dropped(tmp_path, invalid_file):
    write_class_directories(tmp_path / "train", RECORDING_NAMES)
    (tmp_path / invalid_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / invalid_file).write_bytes(b"?")
    with pytest.raises(HybridcError, match=invalid_file.rpartition("/")[2]):
        get_splits(load_data(make_data_spec(path=tmp_path)))


@pytest.mark.parametrize("dataset", ["folder", "ncars", "dvsgesture"])
def test_missing_path_error_mentions_data_option(dataset):
    with pytest.raises(HybridcError, match="--data"):
        load_data(make_data_spec(dataset=dataset))


def test_real_nmnist_loads(real_data):
    data = load_data(make_data_spec((34, 34), 150, classes=10, dataset="nmnist", path=real_data / "nmnist"))
    assert (data.class_names, len(data.train) + len(data.validation), len(data.test)) == (list("0123456789"), 800, 100)
    assert 0.4 < data.train.unused_event_fraction < 0.6
    assert_batches_match_files(data.test)


def test_real_ncars_loads(real_data):
    data = load_data(make_data_spec((32, 40), 100, dataset="ncars", path=real_data / "ncars", fit="stretch"))
    assert data.class_names == ["background", "cars"]
    assert (len(data.train) + len(data.validation), len(data.test)) == (400, 150)
    assert data.train.unused_event_fraction == 0
    assert_batches_match_files(data.test)


def test_consecutive_ncars_files_stay_in_one_split(tmp_path):
    for split, count in ("train", 100), ("test", 2):
        for index in range(count):
            directory = tmp_path / f"n-cars_{split}" / ("cars" if index < count / 2 else "background")
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"obj_{index:06}_td.dat").write_bytes(encode_dat(make_random_events(9, seed=index)))
    names = load_data(make_data_spec(dataset="ncars", path=tmp_path)).validation.names
    assert (len(names), len({int(name[-13:-7]) // 5 for name in names})) == (10, 2)
    split_fields = {"subject": r"obj_(\d+)\d_td", "validation": 0.2}
    data = load_data(make_data_spec(dataset="ncars", path=tmp_path, split=split_fields))
    assert len(data.validation) == 10 * len({name[-13:-8] for name in data.validation.names})
    assert data.train.samples.entries[0].group.startswith("subject")


def test_dvs_gesture_loads_labeled_segments(tmp_path):
    trials = [f"user{user:02}_{lighting}.aedat" for user in range(1, 6) for lighting in ("led", "natural")]
    (tmp_path / "trials_to_train.txt").write_text("\n".join(trials[:8]) + "\n\n")
    (tmp_path / "trials_to_test.txt").write_text("\r\n".join(trials[8:]))
    starts_us = {gesture: 80_000_000 + gesture * 100_000 for gesture in range(1, 12)}
    offsets_us = -1, 3000, 10_000
    events = convert_rows_to_events(
        *((t + offset, gesture, 0, 1) for gesture, t in starts_us.items() for offset in offsets_us)
    )
    for trial in trials:
        (tmp_path / trial).write_bytes(encode_aedat3(encode_aedat3_packet(events)))
        rows = "".join(f"{gesture},{t},{t + 10_000}\r\n" for gesture, t in starts_us.items())
        (tmp_path / trial.replace(".aedat", "_labels.csv")).write_text("class,startTime_usec,endTime_usec\r\n" + rows)
    data = load_data(make_data_spec((128, 128), classes=11, dataset="dvsgesture", path=tmp_path))
    assert list(map(len, get_splits(data))) == [66, 22, 22]
    assert len({re.search(r"user\d+", name)[0] for name in data.validation.names}) == 1
    assert data.class_names[data.test.labels[7]] == "arm_roll"
    assert data.test.batch([7]).to_dense().nonzero().tolist() == [[0, 3, 1, 0, 8]]


class FakeTonicDataset:
    sensor_size = (32, 24, 2)

    def __init__(self):
        self.targets = [i % 2 for i in range(50)]
        self.read_count = 0

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.read_count += 1
        fields = [("x", int), ("y", int), ("t", int), ("p", int)]
        return np.array([(9, 4, 1500, self.targets[index]), (0, 0, 50_000 + index, 0)], fields), self.targets[index]


def test_tonic_dataset_uses_targets_and_sensor_size():
    source = FakeTonicDataset()
    train = load_data(make_data_spec(fit="stretch", limit=10), source).train
    assert source.read_count == 50
    assert train.batch([0]).to_dense().nonzero().tolist() == [[0, 1, train.labels[0], 2, 4]]


@pytest.mark.parametrize("attribute", ["transform", "transforms"])
def test_tonic_transforms_override_targets_and_sensor_size(attribute):
    class TransformedDataset(FakeTonicDataset):
        """Downscales the sensor by 2. The joint transform, `transforms`, also swaps the labels."""

        def __getitem__(self, index):
            events = convert_rows_to_events((1500, 3, 2, 0), (50_000 + index, *((15, 11) if index % 5 else (4, 4)), 0))
            return events, abs(self.targets[index] - (attribute == "transforms"))

    source = TransformedDataset()
    setattr(source, attribute, object())
    test = load_data(make_data_spec(fit="stretch"), {"test": source}).test
    assert test.labels.tolist() == [source[index][1] for index in range(50)]
    assert test.batch(range(50)).to_dense()[:, 1, 0, 2, 3].all()


def test_sequences_support_splits_class_names_and_subjects():
    samples = [(make_random_events(seed=i), np.str_("ab"[i % 2]), i // 10) for i in range(40)]
    data = load_data(make_data_spec(), {"train": samples, "test": samples[:3]})
    assert (data.class_names, list(map(len, get_splits(data)))) == (["a", "b"], [30, 10, 3])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([(make_random_events(), 2)], "from 0 to 1"),
        ([(make_random_events(), [0, 1])], "labels must"),
        ([make_random_events()], "expected a pair"),
        ({"dev": []}, "invalid split names: dev"),
        (iter([]), "must be a sequence"),
        ([], "classes|no training"),
        ([(np.zeros((3, 2, 4, 4)), i % 2) for i in range(20)], r"train sample \d+: an array of shape"),
    ],
)
def test_invalid_sequences_are_rejected(source, message):
    with pytest.raises(HybridcError, match=message):
        len(load_data(make_data_spec(), source).train)


def test_shapes_dataset_is_deterministic(monkeypatch, tmp_path):
    spec = make_data_spec((24, 32), classes=3, dataset="shapes", limit=30)
    expected = load_data(spec).train.batch(range(27))
    monkeypatch.setenv("HYBRIDC_CACHE", str(tmp_path))
    assert np.array_equal(load_data(spec).train.batch(range(27)).cells, expected.cells)
    assert expected.to_dense().sum((1, 3, 4)).min() > 50


def test_simulator_emits_event_per_threshold_crossing():
    frames = np.exp([[[0, 0, 0]], [[0.8, -0.3, 0.2]], [[0.8, -0.1, 0]]])
    events = simulate_events(frames, 1600, np.random.default_rng(0), threshold=0.25, mismatch=0, noise_hz=0)
    assert events[["x", "p"]].tolist() == [(0, 1), (0, 1), (1, 0), (0, 1)]
    assert events["t"] == pytest.approx([250, 500, 667, 750], abs=1)
    noise = simulate_events(np.ones((2, 50, 40)), 500_000, np.random.default_rng(0), noise_hz=3)
    assert len(noise) == pytest.approx(3000, rel=0.1)

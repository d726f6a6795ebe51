"""Tests of the assignment of recordings to splits, and of the data summary."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hybridc.data import load_data
from hybridc.data.inspection.summary import summarize_data
from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from support.event_files import encode_dat, make_data_spec, make_random_events, write_class_directories
from support.labelled_windows import DETECTOR_SPEC, make_box_window, write_box_recording

SPLITS = ("train", "validation", "test")
RECORDING_NAMES = [f"{label}/{index}.npy" for label in ("cat", "dog") for index in range(60)]


def assign_splits(root, spec=None, **data_fields):
    """Return the split of each recording, by its path relative to `root`."""
    data = load_data(load_spec(spec, {"data.path": str(root)}) if spec else make_data_spec(path=root, **data_fields))
    return {Path(name).relative_to(root).as_posix(): split for split in SPLITS for name in getattr(data, split).names}


def format_summary(root, **data_fields):
    return "\n".join(summarize_data(load_data(make_data_spec(path=root, **data_fields))))


def test_assignment_is_stable_under_adding_removing_and_renaming(tmp_path):
    old_splits = assign_splits(write_class_directories(tmp_path, RECORDING_NAMES))
    np.save(tmp_path / "cat/new.npy", make_random_events(seed=999))
    (tmp_path / "dog/3.npy").unlink()
    (tmp_path / "dog/4.npy").rename(tmp_path / "dog/four.npy")
    del old_splits["dog/3.npy"]
    old_splits["dog/four.npy"] = old_splits.pop("dog/4.npy")
    assert old_splits.items() <= assign_splits(tmp_path).items()


@pytest.mark.parametrize("class_size", [3, 5, 10, 40])
def test_small_classes_occur_in_every_split_near_requested_fraction(class_size):
    samples = [(make_random_events(seed=index), index % 2) for index in range(2 * class_size)]
    for seed in range(10):
        data = load_data(make_data_spec(split={"seed": seed}), samples)
        train, validation, test = (np.bincount(getattr(data, name).labels, minlength=2) for name in SPLITS)
        assert min(*train, *validation, *test) >= 1
        assert class_size // 10 <= test.min() <= test.max() <= np.ceil(0.3 * class_size)


def test_duplicates_stay_in_one_split_and_are_reported(tmp_path):
    for name in RECORDING_NAMES:
        events = make_random_events(seed=RECORDING_NAMES.index(name))
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, events)
        # The duplicate differs in file format, time offset, and the order of simultaneous events.
        events = events[np.lexsort([-events["x"], events["t"]])]
        events["t"] += 7
        (tmp_path / name.replace(".npy", " (1).dat")).write_bytes(encode_dat(events))
    splits = assign_splits(tmp_path)
    assert all(splits[name] == splits[name.replace(".npy", " (1).dat")] for name in RECORDING_NAMES)
    assert "Duplicates: 120 recordings" in format_summary(tmp_path)


def test_validation_directory_excludes_training_duplicates(tmp_path):
    write_class_directories(
        tmp_path, [f"{split}/{name}" for split in ("train", "val", "test") for name in RECORDING_NAMES[::10]]
    )
    shutil.copy(tmp_path / "train/cat/0.npy", tmp_path / "val/cat/duplicate.npy")
    assert len(load_data(make_data_spec(path=tmp_path)).validation) == 12
    assert "Excluded from validation: 1 sample" in format_summary(tmp_path)


@pytest.mark.parametrize(
    "directories",
    [("train_set", "test_set"), ("train", "testset"), ("TrainData", "gesturesTest"), ("train2017", "test_1", "test_2")],
)
def test_split_directory_aliases_are_recognized(tmp_path, directories):
    write_class_directories(
        tmp_path, [f"{directory}/{name}" for directory in directories for name in RECORDING_NAMES[::10]]
    )
    splits = assign_splits(tmp_path)
    assert {name.split("/")[0] for name, split in splits.items() if split == "test"} == set(directories[1:])
    assert len(splits) == 12 * len(directories)


def test_class_directories_outside_splits_are_rejected(tmp_path):
    names = [f"{directory}/{name}" for directory in ("train", "holdout") for name in RECORDING_NAMES[::10]]
    write_class_directories(tmp_path, names)
    with pytest.raises(HybridcError, match=r"holdout: .*is not a split name"):
        assign_splits(tmp_path)


def test_split_directories_apply_to_detection(tmp_path):
    for seed, directory in enumerate(("train", "val2017", "test_1")):
        write_box_recording(tmp_path / directory, 4, seed=seed)
    expected = {"train/drive.npy": "train", "val2017/drive.npy": "validation", "test_1/drive.npy": "test"}
    assert assign_splits(tmp_path, DETECTOR_SPEC) == expected
    write_box_recording(tmp_path / "holdout", 4, seed=9)
    with pytest.raises(HybridcError, match=r"holdout: .*is not a split name"):
        assign_splits(tmp_path, DETECTOR_SPEC)


@pytest.mark.parametrize(
    "path_template",
    [
        "{label}/S{subject:02}_{index}",
        "{label}/sub-{subject:02}/{index}",
        "{label}/subj{subject}_{index}",
        "{label}/waveUser{subject}_{index}",
        "user{subject}/{label}/{index}",
    ],
)
def test_subjects_are_detected_and_stay_in_one_split(tmp_path, path_template):
    subjects = {
        path_template.format(label=label, subject=subject, index=index) + ".npy": subject
        for label in "ab"
        for subject in range(8)
        for index in range(3)
    }
    splits = assign_splits(write_class_directories(tmp_path, subjects))
    assert len({(subjects[path], split) for path, split in splits.items()}) == 8
    assert load_data(make_data_spec(path=tmp_path)).class_names == ["a", "b"]
    assert "Subjects: " in format_summary(tmp_path) and "belongs to subject " in format_summary(tmp_path)


def test_folds_hold_out_each_subject_once(tmp_path):
    write_class_directories(
        tmp_path, [f"{label}/user{user}_{i}.npy" for label in "ab" for user in range(7) for i in range(2)]
    )
    folds = [assign_splits(tmp_path, split={"folds": 3, "fold": fold}) for fold in range(3)]
    held_out_subjects = [{name[2:7] for name, split in fold.items() if split == "test"} for fold in folds]
    assert sorted(map(len, held_out_subjects)) == [2, 2, 3] and len(set.union(*held_out_subjects)) == 7
    assert all(len({(name[2:7], split) for name, split in fold.items()}) == 7 for fold in folds)


def test_assignment_is_stable_under_adding_detection_recordings(tmp_path):
    for seed in range(30):
        write_box_recording(tmp_path, 3, f"drive{seed}", seed)
    old_splits = assign_splits(tmp_path, DETECTOR_SPEC)
    write_box_recording(tmp_path, 3, "another", 99)
    write_box_recording(tmp_path, 3, "copy", 4)
    new_splits = assign_splits(tmp_path, DETECTOR_SPEC)
    assert old_splits.items() <= new_splits.items() and new_splits["copy.npy"] == new_splits["drive4.npy"]


def test_numbered_frames_are_held_out_in_consecutive_groups():
    rng = np.random.default_rng(0)
    data = load_data(load_spec(DETECTOR_SPEC), [make_box_window(rng) for _ in range(100)])
    indices = [int(name.split()[-1]) for name in data.test.names]
    assert len(indices) == 4 * len({index // 4 for index in indices}) > 4


def test_limit_affects_only_training_split(tmp_path):
    unlimited = assign_splits(write_class_directories(tmp_path, RECORDING_NAMES))
    limited_to_10, limited_to_30 = (assign_splits(tmp_path, limit=limit) for limit in (10, 30))
    assert limited_to_10.items() <= limited_to_30.items() <= unlimited.items()
    assert sorted(name[:3] for name, split in limited_to_10.items() if split == "train") == ["cat"] * 5 + ["dog"] * 5
    assert {unlimited[name] for name in unlimited.keys() - limited_to_10.keys()} == {"train"}


def test_limit_decodes_only_selected_long_recordings(tmp_path):
    for seed in range(12):
        write_box_recording(tmp_path, 6, f"drive{seed}", seed)
    progress_reports = []
    spec = load_spec(DETECTOR_SPEC, {"data.path": str(tmp_path), "data.limit": 10})
    assert len(load_data(spec, progress=lambda *report: progress_reports.append(report)).train) == 10
    assert [total for activity, _, total in progress_reports if activity == "Decoding recordings"] == [2, 2]


def test_summary_accounts_for_every_file(tmp_path):
    write_class_directories(tmp_path, [*RECORDING_NAMES[::6], "cat/note-1.npy", "cat/license-plate.npy"])
    np.save(tmp_path / "dog/empty.npy", make_random_events()[:0])
    for name in "README.md", "cat/notes.txt", "cat/.DS_Store", "stats.csv":
        (tmp_path / name).write_text("no events")
    assert {"cat/note-1.npy", "cat/license-plate.npy"} <= assign_splits(tmp_path).keys()
    lines = format_summary(tmp_path, split={"test": 0.01, "seed": 1}).splitlines()
    counts = {line.split()[0]: sum(map(int, line.split()[1:])) for line in lines[1:4]}
    assert counts == {"all": 23, "cat": 12, "dog": 11}
    assert [line.split(",")[0] for line in lines[4:]] == [
        "Not used: 2 files",
        "Not used: 1 file",
        "Not used: 1 file",
        "No events in 1 window",
    ]


def test_control_characters_in_names_are_escaped(tmp_path):
    write_class_directories(tmp_path, [name.replace("cat", "\x1b[2Jcat") for name in RECORDING_NAMES[::6]])
    assert load_data(make_data_spec(path=tmp_path)).class_names == ["\\x1b[2Jcat", "dog"]
    assert "\x1b" not in format_summary(tmp_path)
    (tmp_path / "\x1b[2Jcat" / "corrupt.npy").write_text("?")
    with pytest.raises(HybridcError, match=r"\\x1b\[2Jcat.corrupt"):
        assign_splits(tmp_path)

"""Tests that the splits, subjects and classes in tables, label files and paths are applied, for every task."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml
from typer.testing import CliRunner

from hybridc.cli.inspect import inspect_data
from hybridc.data import load_data
from hybridc.data.inspection.summary import summarize_data
from hybridc.data.manifest import build_manifest
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from hybridc.scaffold.discovery import generate_spec
from support.dataset_layouts import (
    BASE_SPEC,
    RECORDINGS,
    TASKS,
    write_box_case_variants,
    write_case_variants,
    write_label_files,
    write_merged_subject_cells,
    write_numeric_classes,
    write_recordings,
    write_split_bag,
    write_table,
    write_table_layout,
    write_text,
)
from support.event_files import make_random_events, write_class_directories

RECORDINGS_BY_NAME = {recording.name: recording for recording in RECORDINGS}
TEST_RECORDINGS = [recording for recording in RECORDINGS if recording.split == "test"]
TRAIN_RECORDINGS = [recording for recording in RECORDINGS if recording.split == "train"]
BAGS = [f"{label}/take{index}" for label in "ab" for index in range(3)]
CLASS_DIRECTORIES = "{label}/{name}.npy"


def load_dataset(root, task="spans", overrides=None):
    return load_data(load_spec(BASE_SPEC | TASKS[task], {"data.path": str(root), **(overrides or {})}))


def list_records(data):
    """Return (Recording, manifest record) pairs."""
    records = build_manifest(data).recordings
    return [(RECORDINGS_BY_NAME[re.search(r"[ab]\d\d", record.name)[0]], record) for record in records]


def assert_predefined_split(data):
    records = list_records(data)
    assert len(records) == len(RECORDINGS)
    assert {recording for recording, record in records if record.split == "test"} == set(TEST_RECORDINGS)


def assert_disjoint_subjects(data):
    combinations = {(recording.subject, record.split, record.group) for recording, record in list_records(data)}
    assert len(combinations) == len({group for _, _, group in combinations}) == 5
    assert {split for _, split, _ in combinations} == {"train", "validation", "test"}


def generate_spec_fields(root, overrides=None):
    return yaml.safe_load(generate_spec(root, "generated", ".", ReaderOptions(), overrides or {})[0])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("task", TASKS)
def test_label_file_columns_define_splits_and_subjects(tmp_path, task, version):
    write_label_files(tmp_path, task, ",split,subject", ",{split},{subject}")
    data = load_dataset(tmp_path, task, {"version": version})
    assert_predefined_split(data)
    assert_disjoint_subjects(data)


def test_box_array_fields_define_splits_and_subjects(tmp_path):
    write_recordings(tmp_path)
    dtype = [*((name, "i8") for name in ("t", "x", "y", "w", "h", "class_id", "subject")), ("split", "S5")]
    for recording in RECORDINGS:
        boxes = np.array([(19000, 2, 3, 6, 5, 1, recording.subject, recording.split)], dtype)
        np.save(tmp_path / f"{recording.name}_bbox.npy", boxes)
    data = load_dataset(tmp_path, "detect")
    assert_predefined_split(data)
    assert_disjoint_subjects(data)


@pytest.mark.parametrize("task", TASKS)
def test_metadata_table_applies_to_paired_files(tmp_path, task):
    write_label_files(tmp_path, task)
    write_table(tmp_path / "metadata.csv", "recording;Set;Patient ID", "{name};{split};n{subject}")
    data = load_dataset(tmp_path, task)
    assert_predefined_split(data)
    assert_disjoint_subjects(data)
    assert generate_spec_fields(tmp_path)["task"]["kind"] == data.spec.task.kind


@pytest.mark.parametrize(
    ("header", "row", "layout"),
    [
        ("file,split,subject", "{label}/{name}.npy,{split},n{subject}", "auto"),
        ("file,label,split,subject", "{label}/{name}.npy,{label},{split},n{subject}", "classes"),
        ("File list\n\nID,Partition,Speaker", "{name},{split},n{subject}", "auto"),
        ("file,notes,split,subject", '{name},"two\nlines",{split},n{subject}', "auto"),
        ("events,split,subject", "C:\\data\\{label}\\{name}.npy,{split},n{subject}", "auto"),
    ],
)
def test_metadata_table_applies_to_class_directories(tmp_path, header, row, layout):
    write_table_layout(tmp_path, CLASS_DIRECTORIES, header, row)
    data = load_dataset(tmp_path, overrides={"data.layout": layout})
    assert_predefined_split(data)
    assert_disjoint_subjects(data)
    assert not data.catalog.find_unused_files()


def test_metadata_table_applies_outside_wrapper_directory(tmp_path):
    write_table_layout(tmp_path, "raw/" + CLASS_DIRECTORIES, "file,split", "raw/{label}/{name}.npy,{split}")
    assert_predefined_split(load_dataset(tmp_path))


def test_training_log_is_not_parsed_as_file_list(tmp_path):
    write_recordings(tmp_path, "{label}/{index}.npy")
    write_text(tmp_path / "train_log.csv", ["epoch,loss", "1,0.5"])
    assert "such as train_log.csv" in "".join(summarize_data(load_dataset(tmp_path)))


@pytest.mark.parametrize("task", ["spans", "detect"])
def test_empty_label_file_needs_no_split_or_subject(tmp_path, task):
    write_label_files(tmp_path, task, ",split,subject", ",{split},{subject}")
    (path,) = tmp_path.glob("a00_*.csv")
    write_text(path, path.read_text().splitlines()[:1])
    data = load_dataset(tmp_path, task)
    assert (len(data.train) + len(data.validation), len(data.test)) == (31, 8)


def test_split_directories_may_have_metadata_tables(tmp_path):
    write_label_files(tmp_path, "regress", directory="{split}/")
    for split, recordings in ("train", TRAIN_RECORDINGS), ("test", TEST_RECORDINGS):
        write_table(tmp_path / split / "metadata.csv", "file,subject", "{name}.npy,{subject}", recordings)
    assert_disjoint_subjects(load_dataset(tmp_path, "regress"))


def test_metadata_table_applies_to_file_table(tmp_path):
    write_table_layout(tmp_path, "{name}.npy", "file,label", "{name},{label}")
    write_table(tmp_path / "info.tsv", "file\tsplit\tsigner", "{name}.npy\t{split}\t{subject}")
    data = load_dataset(tmp_path)
    assert_predefined_split(data)
    assert_disjoint_subjects(data)


def test_subject_table_defines_splits(tmp_path):
    write_recordings(tmp_path, "{label}/sub-0{subject}_{name}.npy")
    write_table(tmp_path / "participants.tsv", "participant_id\tsplit", "sub-0{subject}\t{split}", RECORDINGS[:20:4])
    assert_predefined_split(load_dataset(tmp_path))


@pytest.mark.parametrize(
    "path_template",
    ["{split}/{name}.npy", "training_data/{split}/{name}.npy", "{label}/{split}/{name}.npy", "{split}_{name}.npy"],
)
def test_paths_define_splits_for_file_table(tmp_path, path_template):
    write_table_layout(tmp_path, path_template, "file,label", path_template + ",{label}")
    assert_predefined_split(load_dataset(tmp_path))


@pytest.mark.parametrize(
    "path_template",
    ["{label}/{split}/{name}.npy", "{label}/{name}_{split}.npy", "user{subject}/{split}/{label}/{name}.npy"],
)
def test_paths_define_splits_below_class_and_subject_directories(tmp_path, path_template):
    write_recordings(tmp_path, path_template)
    assert_predefined_split(load_dataset(tmp_path))


def test_class_directory_named_train_is_not_split_for_file_table(tmp_path):
    names = [f"{label}/{index}.npy" for label in ("car", "train") for index in range(5)]
    rows = [f"{name},{Path(name).parent}" for name in names]
    write_text(write_class_directories(tmp_path, names) / "labels.csv", ["file,label", *rows])
    assert list(load_dataset(tmp_path).catalog.entries_by_split) == ["train"]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("testing_list.txt", "", "{label}/{name}.npy"), ("test.csv", "file,label", "{name},{label}")],
)
def test_held_out_file_list_applies_to_class_directories(tmp_path, name, header, row):
    write_recordings(tmp_path, CLASS_DIRECTORIES)
    write_table(tmp_path / name, header, row, TEST_RECORDINGS)
    assert_predefined_split(load_dataset(tmp_path))


def test_image_lists_apply_to_detection_dataset(tmp_path):
    write_label_files(tmp_path, "detect")
    write_table(tmp_path / "train.txt", "", "data/obj/{name}.jpg", TRAIN_RECORDINGS)
    write_table(tmp_path / "test.txt", "", "data/obj/{name}.jpg", TEST_RECORDINGS)
    assert_predefined_split(load_dataset(tmp_path, "detect"))


@pytest.mark.parametrize(("directory", "table"), [("clips", "{}.csv"), ("{split}", "{}/labels.csv")])
def test_splits_may_have_separate_file_tables(tmp_path, directory, table):
    write_recordings(tmp_path, directory + "/{name}.npy")
    for split, recordings in ("train", TRAIN_RECORDINGS), ("test", TEST_RECORDINGS):
        write_table(tmp_path / table.format(split), "file,label", "{name}.npy,{label}", recordings)
    assert_predefined_split(load_dataset(tmp_path))


def test_split_column_overrides_directories_with_note(tmp_path):
    write_table_layout(tmp_path, "{split}/{name}.npy", "file,label,split", "{name},{label},{split}")
    table = tmp_path / "labels.csv"
    table.write_text(table.read_text().replace("a03,a,train", "a03,a,val"))
    data = load_dataset(tmp_path)
    assert [Path(name).stem for name in data.validation.names] == ["a03"]
    assert "labels.csv assigns train/a03.npy to validation" in "".join(summarize_data(data))


@pytest.mark.parametrize("column", ["speaker", "signer", "patient", "performer", "subj", "subject_name", "ActorID"])
def test_subject_column_synonyms_are_detected(tmp_path, column):
    write_table_layout(tmp_path, "{name}.npy", f"file,label,{column}", "{name},{label},n{subject}")
    assert_disjoint_subjects(load_dataset(tmp_path))


@pytest.mark.parametrize("task", [*TASKS, "table"])
def test_unknown_column_is_reported_and_selectable(tmp_path, task):
    if task == "table":
        write_table_layout(tmp_path, "{name}.npy", "file,label,Animal", "{name},{label},{subject}")
    else:
        write_label_files(tmp_path, task, ",Animal", ",{subject}")
    task, overrides = task.replace("table", "spans"), {"task.columns": ["angle"]} if task == "regress" else {}
    assert re.search(
        "Ignored columns.*: Animal.*subject_column", "".join(summarize_data(load_dataset(tmp_path, task, overrides)))
    )
    assert_disjoint_subjects(load_dataset(tmp_path, task, {"data.split.subject_column": "animal"}))
    with pytest.raises(HybridcError, match=r"subject_column is 'mouse'.*Animal"):
        load_dataset(tmp_path, task, overrides | {"data.split.subject_column": "mouse"})


def test_empty_split_column_is_reported(tmp_path):
    write_table_layout(tmp_path, "{name}.npy", "file,label,split", "{name},{label},")
    assert "labels.csv: split (empty)." in "".join(summarize_data(load_dataset(tmp_path)))


def test_inspect_reports_ignored_columns(tmp_path):
    write_table_layout(tmp_path, "{name}.npy", "file,label,[bold]animal", "{name},{label},{subject}")
    command = typer.Typer()
    command.command()(inspect_data)
    assert "labels.csv: [bold]animal." in CliRunner().invoke(command, [str(tmp_path)]).output
    (note,) = json.loads(CliRunner().invoke(command, [str(tmp_path), "--json"]).stdout)["notes"]
    assert "[bold]animal" in note


def test_subject_column_can_be_disabled(tmp_path):
    write_table_layout(tmp_path, "{name}.npy", "file,label,speaker", "{name},{label},{label}")
    with pytest.raises(HybridcError, match="subject_column to null"):
        len(load_dataset(tmp_path).train)
    records = list_records(load_dataset(tmp_path, overrides={"data.split.subject_column": None}))
    assert {record.group for _, record in records} == {None}


def test_person_id_in_box_files_is_not_subject(tmp_path):
    write_label_files(tmp_path, "detect", ",person_id", ",0")
    assert {record.group for _, record in list_records(load_dataset(tmp_path, "detect"))} == {None}


def test_numeric_subject_is_not_regression_target(tmp_path):
    write_label_files(tmp_path / "detected", "regress", ",subject,split", ",{subject},{split}")
    write_label_files(tmp_path / "selected", "regress", ",animal", ",{subject}")
    assert generate_spec_fields(tmp_path / "detected")["task"]["outputs"] == 1
    assert generate_spec_fields(tmp_path / "selected", {"data.split.subject_column": "animal"})["task"]["outputs"] == 1
    data = load_dataset(tmp_path / "detected", "regress")
    assert data.class_names == ["angle"]
    assert_disjoint_subjects(data)


def test_blank_subject_cells_are_rejected_at_first_line(tmp_path):
    write_merged_subject_cells(tmp_path)
    with pytest.raises(HybridcError, match=r"labels\.csv:3: column 'subject' is empty for a01\.npy"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0,19,a,train,"], r"a05_labels\.csv:2: column 'subject' is empty"),
        (["0,19,a,train,N/A"], r"a05_labels\.csv:2: column 'subject' is empty"),
        (["0,19,a,,1"], r"a05_labels\.csv:2: column 'split' is empty"),
        (["0,9,a,train,1", "9,19,a,test,1"], r"csv:3: split 'test' of a05\.npy conflicts with 'train' in line 2"),
        (["0,9,a,train,1", "9,19,a,train,2"], r"csv:3: subject '2' of a05\.npy conflicts with '1' in line 2"),
    ],
)
def test_incomplete_or_conflicting_label_files_are_rejected(tmp_path, rows, message):
    write_label_files(tmp_path, "spans", ",split,subject", ",{split},{subject}")
    write_text(tmp_path / "a05_labels.csv", ["start_ms,end_ms,class,split,subject", *rows])
    with pytest.raises(HybridcError, match=message):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("header", "row", "recordings", "message"),
    [
        ("file,subject", "{name},{subject}", RECORDINGS[1:], r"a00\.npy: recording has no subject"),
        ("file,split", "{name},{split}", RECORDINGS[1:], r"a00\.npy: recording has no split"),
        ("file,split", "x{name},{split}", RECORDINGS, r"labels\.csv:2: no row matches a recording"),
        ("file,split", "", [], "table has no rows"),
        ("file,split,notes", '{name},{split},"unclosed', RECORDINGS[:1], "csv:2: a quoted cell has no closing"),
        ("key,split", "{name},{split}", RECORDINGS, "no file or subject column among key, split"),
        ("file,speaker,actor", "{name},1,2", RECORDINGS, "ambiguous subject column.* speaker, actor"),
    ],
)
def test_invalid_metadata_tables_are_rejected(tmp_path, header, row, recordings, message):
    write_recordings(tmp_path, CLASS_DIRECTORIES)
    write_table(tmp_path / "labels.csv", header, row, recordings)
    with pytest.raises(HybridcError, match=message):
        load_dataset(tmp_path)


def test_summary_and_manifest_report_subject_overlap(tmp_path):
    write_recordings(tmp_path)
    rows = [
        f"{recording.name},{recording.label},{'train' if recording.index % 4 else 'test'},n{recording.subject}"
        for recording in RECORDINGS
    ]
    write_text(tmp_path / "labels.csv", ["file,label,split,subject", *rows])
    data = load_dataset(tmp_path)
    assert "Test subjects that are also in training: 4 of 5" in "".join(summarize_data(data))
    assert all(record.group == f"subject n{recording.subject}" for recording, record in list_records(data))


@pytest.mark.parametrize(
    ("write_dataset", "task"), [(write_case_variants, "spans"), (write_box_case_variants, "detect")]
)
def test_class_names_are_case_sensitive(tmp_path, write_dataset, task):
    write_dataset(tmp_path)
    assert load_dataset(tmp_path, task, {"task.classes": 3}).class_names == ["A", "a", "b"]
    assert generate_spec_fields(tmp_path)["task"]["classes"] == 3
    with pytest.raises(HybridcError, match="the classes 'a' and 'A' differ only in case"):
        load_dataset(tmp_path, task)


def test_init_rejects_case_variants_unless_class_count_is_set(tmp_path):
    write_case_variants(tmp_path, ("wave", "Wave"))
    with pytest.raises(HybridcError, match=r"labels\.csv:3: the classes 'wave' and 'Wave'"):
        generate_spec_fields(tmp_path)
    assert generate_spec_fields(tmp_path, {"task.classes": 3})["task"]["classes"] == 3


def test_conflicting_class_lists_are_rejected(tmp_path):
    write_label_files(tmp_path, "detect", directory="{split}/")
    write_text(tmp_path / "train" / "classes.txt", "ab")
    write_text(tmp_path / "test" / "classes.txt", "ba")
    with pytest.raises(HybridcError, match=r"class indices differ from those in test/classes\.txt"):
        load_dataset(tmp_path, "detect")


@pytest.mark.parametrize("path_template", ["user{subject}_day{index}/{label}/", "speaker{subject}/{label}/"])
def test_subject_directories_form_one_group(tmp_path, path_template):
    write_recordings(tmp_path, path_template + "{name}.npy")
    assert_disjoint_subjects(load_dataset(tmp_path))


def test_numeric_class_does_not_mask_subject_in_path(tmp_path):
    write_numeric_classes(tmp_path)
    assert_disjoint_subjects(load_dataset(tmp_path))


@pytest.mark.parametrize("task", TASKS)
def test_subjects_layout_applies_to_paired_files(tmp_path, task):
    write_label_files(tmp_path, task, directory="raw/n{subject}/")
    assert_disjoint_subjects(load_dataset(tmp_path, task, {"data.layout": "subjects"}))


@pytest.mark.parametrize("mixed_recordings", [RECORDINGS[:1], RECORDINGS[1:]])
def test_subjects_are_held_out_with_multi_class_recordings(tmp_path, mixed_recordings):
    write_label_files(tmp_path, "spans", ",subject", ",{subject}")
    for recording in mixed_recordings:
        path = tmp_path / f"{recording.name}_labels.csv"
        write_table(path, "start_ms,end_ms,class,subject", "0,9,a,{subject}\n9,19,b,", [recording])
    assert_disjoint_subjects(load_dataset(tmp_path))


def write_gesture_sessions(directory, users, lightings=("fluorescent", "led")):
    for user in users:
        for lighting_index, lighting in enumerate(lightings):
            (session := directory / f"user{user:02}_{lighting}").mkdir(parents=True)
            for label in range(3):
                events = make_random_events(60, seed=100 * user + 10 * lighting_index + label)
                columns = [events["x"], events["y"], events["p"], events["t"] / 1000]
                np.save(session / f"{label}.npy", np.column_stack(columns))


@pytest.mark.parametrize(("directory", "layout"), [("ibmGestureTrain", "auto"), ("", "auto"), ("", "subjects")])
def test_file_names_define_classes_in_session_directories(tmp_path, directory, layout):
    write_gesture_sessions(tmp_path / "ibmGestureTrain", range(1, 5))
    write_gesture_sessions(tmp_path / "ibmGestureTest", [24])
    overrides = {"task.classes": 3, "data.time_unit": "ms", "data.layout": layout}
    records = build_manifest(load_dataset(tmp_path / directory, overrides=overrides)).recordings
    assert len(records) == (24 if directory else 30)
    assert all(record.label == Path(record.name).stem for record in records)
    assert len({(record.group, record.split) for record in records}) == (4 if directory else 5)
    assert directory or {record.group for record in records if record.split == "test"} == {"subject 24"}


def test_numbered_files_in_subject_directories_require_layout(tmp_path):
    write_class_directories(tmp_path, [f"user{user}/{index}.npy" for user in range(3) for index in range(4)])
    with pytest.raises(HybridcError, match=r"named like subjects.*\n.*data\.layout"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, overrides={"data.layout": "subjects", "task.classes": 4}).class_names == list("0123")
    assert load_dataset(tmp_path, overrides={"data.layout": "classes", "task.classes": 3}).class_names[0] == "user0"


def test_repetition_numbers_are_stripped_from_file_name_classes(tmp_path):
    write_class_directories(
        tmp_path, [f"S{user}/{name}_{i}.npy" for user in range(3) for name in ("clap", "wave") for i in "12"]
    )
    assert load_dataset(tmp_path).class_names == ["clap", "wave"]


@pytest.mark.parametrize(
    ("events_template", "boxes_template"),
    [
        ("{}_td.dat.h5", "{}_bbox.npy"),
        ("{}/events/left/events.h5", "{}/object_detections/left/tracks.npy"),
    ],
)
def test_published_detection_layouts_pair_recordings_with_boxes(tmp_path, events_template, boxes_template):
    h5py = pytest.importorskip("h5py")
    is_dsec = "left" in events_template
    offset_us = 50_000_000_000 * is_dsec
    dtype = [("t", "u8"), *((name, "f4") for name in "xywh"), ("class_id", "u1"), ("class_confidence", "f4")]
    sequences = ["train/drive_0", "train/drive_1", "train/drive_2", "test/drive_3"]
    for index, sequence in enumerate(sequences):
        events_path, boxes_path = (tmp_path / name.format(sequence) for name in (events_template, boxes_template))
        for path in events_path, boxes_path:
            path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(events_path, "w") as file:
            events = make_random_events(seed=index)
            file.update({f"events/{name}": events[name] for name in "txyp"} | {"t_offset": offset_us})
        np.save(boxes_path, np.array([(offset_us + 19000, index, 3, 6, 5, index % 2, 1)], dtype))
        if is_dsec:
            events_path.with_name("rectify_map.h5").write_bytes(b"unread")
            write_text(tmp_path / sequence / "events" / "right" / "events.h5", ["unread"])
            write_text(tmp_path / sequence / "images" / "timestamps.txt", [offset_us])
    data = load_dataset(tmp_path, "detect", {"data.time_unit": "us"})
    splits = data.train, data.validation, data.test
    box_x = {name: boxes[0, 0] for split in splits for name, boxes in zip(split.names, split.labels, strict=True)}
    assert box_x == {str(tmp_path / events_template.format(name)): index for index, name in enumerate(sequences)}
    assert data.test.labels[0, 0, 0] == 3 and data.test.window_event_counts[0] > 150
    assert generate_spec_fields(tmp_path, {"data.time_unit": "us"})["task"]["kind"] == "detect"


@pytest.fixture(scope="module")
def bag_dataset(tmp_path_factory):
    pytest.importorskip("rosbags")
    root = tmp_path_factory.mktemp("bags")
    for seed, bag in enumerate(BAGS):
        write_split_bag(root / bag, make_random_events(30, seed=seed))
    return root


@pytest.mark.parametrize("label_source", ["directories", "table", "file_sibling", "file_nested"])
def test_multi_file_bag_is_one_recording(bag_dataset, tmp_path, label_source):
    shutil.copytree(bag_dataset, tmp_path, dirs_exist_ok=True)
    for seed, bag in enumerate(BAGS):
        if label_source.startswith("file"):
            write_text(tmp_path / f"{bag}{'_' if label_source == 'file_sibling' else '/'}labels.csv", ["angle", seed])
    if label_source == "table":
        write_text(tmp_path / "labels.csv", ["file,label", *(f"{bag},{bag[0]}" for bag in BAGS)])
    data = load_dataset(tmp_path, "regress" if label_source.startswith("file") else "spans")
    assert sorted(entry.name for entry in data.catalog.entries) == BAGS
    assert set(data.train.window_event_counts) == {30} and not data.catalog.find_unused_files()
    fingerprint = data.catalog.get_fingerprint(data.catalog.entries[0])
    with (tmp_path / BAGS[0] / "take0_1.db3").open("ab") as file:
        file.write(b"0")
    assert data.catalog.get_fingerprint(data.catalog.entries[0]) != fingerprint

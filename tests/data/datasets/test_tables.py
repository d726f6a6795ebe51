"""Tests of datasets whose classes are defined by tables of files or of labeled spans."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest

from hybridc.data import load_data
from hybridc.data.inspection.summary import summarize_data
from hybridc.errors import HybridcError
from support.event_files import make_data_spec, write_class_directories
from support.labelled_windows import write_span_recording

SPLITS = ("train", "validation", "test")
FILES = [(f"clips/{i}.npy", ("wave", "clap")[i % 2], SPLITS[i // 4]) for i in range(12)]


def read_dataset(directory, **data_fields):
    """Return the class names, and the labels and binned events of each split."""
    data = load_data(make_data_spec(path=directory, **data_fields))
    splits = [getattr(data, name) for name in SPLITS]
    batches = [(split.labels.tolist(), split.batch(range(len(split))).cells.tolist()) for split in splits]
    return data.class_names, batches


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("file,label,split", "{path},{label},{split}"),
        ("\ufeffMy data\r\nSet;Class Name;notes;File Name\r", "{split};{label};x;{windows_path}\r\n;;;"),
        ("path\tclass\tsplit", "{stem}\t{label} \t{split}"),
    ],
)
def test_file_table_defines_classes_and_splits(tmp_path, header, row_template):
    write_class_directories(tmp_path, [*(path for path, _, _ in FILES), "clips/unlisted.npy"])
    rows = [
        row_template.format(
            path=path, windows_path=path.replace("/", "\\"), stem=Path(path).stem, label=label, split=split
        )
        for path, label, split in FILES
    ]
    (tmp_path / "index.csv").write_text("\n".join([header, *rows]), "utf-8")
    data = load_data(make_data_spec(path=tmp_path))
    actual = {
        (Path(name).relative_to(tmp_path).as_posix(), data.class_names[label], split)
        for split in SPLITS
        for name, label in zip(getattr(data, split).names, getattr(data, split).labels, strict=True)
    }
    assert actual == set(FILES) and "1 file, such as clips/unlisted.npy" in summarize_data(data)[-1]


def test_file_table_without_splits_holds_out_subjects(tmp_path):
    write_class_directories(tmp_path, [f"{i}.npy" for i in range(24)])
    rows = "".join(f"{i}.npy,{i % 2},{i // 4}{'.0' * (i % 2)}\n" for i in range(24))
    (tmp_path / "labels.csv").write_text("file,label,subject\n" + rows)
    data = load_data(make_data_spec(path=tmp_path))
    subjects = [{int(Path(name).stem) // 4 for name in getattr(data, split).names} for split in SPLITS]
    assert sum(map(len, subjects)) == len(set.union(*subjects)) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n0.npy,a\n7.npy,b", r"csv:3: no such file '7.npy'"),
        ("file,label\n0.npy,a\n0.npy,b", r"csv:3: .*class 'b' of this file conflicts with 'a' in line 2"),
        ("file,label\n0.npy,", r"csv:2: row has no class"),
        ("file,label,split\n0.npy,a,later", r"csv:2: unknown split 'later'"),
        ("file,label,start\n0.npy,a,0", "only one of the columns"),
        ("file,label,start,end\n0.npy,a,5,2", r"csv:2: the span from 5 to 2"),
        ("file,label,start_s,end_s\n0.npy,a,50,60\n0.npy,b,70,80", "one clock"),
        ("file,label,class\n0.npy,a,a", "have the same role"),
    ],
)
def test_invalid_file_tables_are_rejected(tmp_path, text, message):
    write_class_directories(tmp_path, ["0.npy"])
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(HybridcError, match=message):
        read_dataset(tmp_path)


def test_span_contains_only_events_within_bounds(tmp_path):
    events, rows = write_span_recording(tmp_path)
    data = load_data(make_data_spec(path=tmp_path, augment={"time_shift_ms": 15, "join": 0.5}))
    assert [np.bincount(getattr(data, name).labels).tolist() for name in SPLITS] == [[14, 14], [2, 2], [4, 4]]
    for index, (start, end, _) in enumerate(rows[16:20] + rows[36:]):
        expected = np.histogram(events["t"], np.arange(start, end + 1) * 1000 - 0.5)[0].tolist()
        assert data.test.batch([index]).to_dense().sum((0, 2, 3, 4)).tolist() == expected + [0] * 10
    x, labels = data.train.build_labeled_batch(range(28), np.random.default_rng(0))
    column_counts = x.to_dense().sum((1, 2, 3)).numpy()
    assert not column_counts[labels == 0, 5:].any() and not column_counts[labels == 1, :6].any()


def test_overlapping_spans_have_disjoint_events_across_splits(tmp_path):
    write_span_recording(tmp_path, stride_ms=8, length_ms=20)
    data = load_data(make_data_spec(path=tmp_path))
    time_ranges = [
        {t for row in getattr(data, name).samples.table for t in range(int(row["start"]), int(row["end"]))}
        for name in SPLITS
    ]
    assert sum(map(len, time_ranges)) == len(set.union(*time_ranges)) and len(data.test) == 8


def test_spans_are_held_out_by_recording(tmp_path):
    for seed in range(5):
        write_span_recording(tmp_path, f"day{seed}", 6, seed=seed)
    data = load_data(make_data_spec(path=tmp_path))
    names = [set(getattr(data, split).names) for split in SPLITS]
    assert sum(map(len, names)) == len(set.union(*names)) == 5


def test_span_table_formats_are_equivalent(tmp_path):
    _, rows = write_span_recording(tmp_path)
    expected = read_dataset(tmp_path)
    (tmp_path / "session_labels.csv").unlink()
    lines = [f"{label};{start / 1000};{end / 1000}" for start, end, label in rows]
    (tmp_path / "labels.csv").write_text("\n".join(["Label;Start Time (s);End Time (s)", *lines]).replace(".", ","))
    assert read_dataset(tmp_path) == expected
    lines = [f"session.npy,{start},{end},{label}" for start, end, label in rows[::-1]]
    (tmp_path / "labels.csv").write_text("\n".join(["file,start,end,class", *lines]))
    assert read_dataset(tmp_path, label_time_unit="ms") == expected


def test_class_names_are_unicode_normalized(tmp_path):
    _, rows = write_span_recording(tmp_path)
    names = {label: f"caf\u00e9 {label}" for *_, label in rows}
    lines = [f"{start},{end},{names[label]}" for start, end, label in rows]
    lines[-1] = unicodedata.normalize("NFD", lines[-1])
    (tmp_path / "session_labels.csv").write_text("\n".join(["start_ms,end_ms,class", *lines]), encoding="utf-8")
    assert sorted(read_dataset(tmp_path)[0]) == sorted(names.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [("start_ms,end_ms\n0,10\n", "start, end and class"), ("start_ms,end_ms,class\n", "have no rows")],
)
def test_invalid_span_tables_are_rejected(tmp_path, text, message):
    write_span_recording(tmp_path)
    (tmp_path / "session_labels.csv").write_text(text)
    with pytest.raises(HybridcError, match=message):
        read_dataset(tmp_path)

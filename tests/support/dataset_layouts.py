"""Functions that write one small dataset in many layouts: 20 recordings for each of two classes, from five subjects."""

import shutil
from functools import partial
from typing import NamedTuple

import numpy as np
import yaml

from support.event_files import make_random_events

BASE_SPEC = {
    "input": {"size": [12, 16], "dt_ms": 5, "steps": 4},
    "backbone": {"layers": {"a": {"op": "conv", "channels": 2, "stride": 2, "delay": 0}}},
    "head": {"stacks": []},
    "task": {"classes": 2},
    "train": {"epochs": 1, "batch_size": 16, "backend": "torch"},
}
TASKS = {
    "spans": {"task": {"classes": 2}},
    "regress": {"task": {"kind": "regress", "outputs": 1}},
    "detect": {"task": {"kind": "detect", "classes": 2}, "head": {"stacks": [{"blocks": 1}]}},
}
# The file name, the header and the row of one recording's label file.
LABEL_FILES = {
    "spans": ("{name}_labels.csv", "start_ms,end_ms,class", "0,19,{label}"),
    "regress": ("{name}_labels.csv", "angle", "{index}.5"),
    "detect": ("{name}_bbox.csv", "t_us,x,y,w,h,class", "19000,2,3,6,5,{label}"),
}


class Recording(NamedTuple):
    name: str
    label: str
    index: int
    subject: int
    split: str


RECORDINGS = [
    Recording(f"{label}{index:02}", label, index, index // 4, "test" if index >= 16 else "train")
    for label in "ab"
    for index in range(20)
]


def write_text(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_recordings(root, path_template="{name}.npy"):
    """Write the recordings. All templates in this module are formatted with the fields of each `Recording`."""
    for seed, recording in enumerate(RECORDINGS):
        path = root / path_template.format(**recording._asdict())
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, make_random_events(60, seed=seed))


def write_table(path, header, row_template, recordings=RECORDINGS):
    rows = [row_template.format(**recording._asdict()) for recording in recordings]
    write_text(path, [header, *rows] if header else rows)


def write_label_files(root, task, extra_header="", extra_cells="", directory=""):
    """Write the recordings, each with a label file for `task` that has the extra columns."""
    file_name, header, row = LABEL_FILES[task]
    write_recordings(root, directory + "{name}.npy")
    for recording in RECORDINGS:
        path = root / (directory + file_name).format(**recording._asdict())
        write_table(path, header + extra_header, row + extra_cells, [recording])


def write_table_layout(root, path_template, header, row_template, table_name="labels.csv"):
    write_recordings(root, path_template)
    write_table(root / table_name, header, row_template)


def write_merged_subject_cells(root):
    write_recordings(root)
    rows = [f"{name},{label},{'' if index % 4 else f'n{subject}'}" for name, label, index, subject, _ in RECORDINGS]
    write_text(root / "labels.csv", ["file,label,subject", *rows])


def write_case_variants(root, variants=("a", "A")):
    write_recordings(root)
    rows = [f"{name},{variants[index % 2] if label == 'a' else 'b'}" for name, label, index, *_ in RECORDINGS]
    write_text(root / "labels.csv", ["file,label", *rows])


def write_box_case_variants(root):
    write_label_files(root, "detect")
    for recording in RECORDINGS[:20:2]:
        write_table(root / f"{recording.name}_bbox.csv", "t_us,x,y,w,h,class", "19000,2,3,6,5,A", [recording])


def write_split_bag(directory, events, file_count=3):
    """Write `events` as a ROS 2 bag with several storage files, as `ros2 bag record -d` does."""
    from rosbags import rosbag2, typesys

    store = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE)
    definitions = {
        "dvs_msgs/msg/Event": "uint16 x\nuint16 y\nbuiltin_interfaces/Time ts\nbool polarity",
        "dvs_msgs/msg/EventArray": "std_msgs/Header header\nuint32 height\nuint32 width\ndvs_msgs/Event[] events",
    }
    for name, definition in definitions.items():
        store.register(typesys.get_types_from_msg(definition, name))
    event_type, array_type = (store.types[name] for name in definitions)
    time_type, header_type = store.types["builtin_interfaces/msg/Time"], store.types["std_msgs/msg/Header"]
    file_names = [f"{directory.name}_{index}.db3" for index in range(file_count)]
    directory.mkdir(parents=True)
    for index, chunk in enumerate(np.array_split(events, file_count)):
        rows = [event_type(x, y, time_type(0, t * 1000), bool(p)) for t, x, y, p in chunk.tolist()]
        message = array_type(header_type(time_type(0, 0), ""), 12, 16, rows)
        with rosbag2.Writer(directory / "part", version=9) as writer:
            connection = writer.add_connection("/events", array_type.__msgtype__, typestore=store)
            writer.write(connection, 1, store.serialize_cdr(message, array_type.__msgtype__))
        (directory / "part" / "part.db3").rename(directory / file_names[index])
        metadata = yaml.safe_load((directory / "part" / "metadata.yaml").read_text())
        shutil.rmtree(directory / "part")
    metadata["rosbag2_bagfile_information"]["relative_file_paths"] = file_names
    (directory / "metadata.yaml").write_text(yaml.safe_dump(metadata))


def write_split_list(root):
    write_recordings(root, "{label}/{name}.npy")
    write_table(root / "test.txt", "", "{label}/{name}.npy", RECORDINGS[:5])


def write_numeric_classes(root):
    write_recordings(root, "user{subject}/{name}.npy")
    rows = [f"{recording.name},{int(recording.label == 'a')}" for recording in RECORDINGS]
    write_text(root / "labels.csv", ["file,label", *rows])


def make_label_file_writer(task, header=",split,subject", cells=",{split},{subject}"):
    return partial(write_label_files, task=task, extra_header=header, extra_cells=cells)


def make_table_writer(path_template, header, row_template):
    return partial(write_table_layout, path_template=path_template, header=header, row_template=row_template)


# Layouts whose interpretation depends on data.extended_layouts: (writer, spec sections) by name.
CHANGED_LAYOUTS = {
    "span_columns": (make_label_file_writer("spans"), {}),
    "box_columns": (make_label_file_writer("detect"), TASKS["detect"]),
    "subject_as_target": (
        make_label_file_writer("regress", ",subject", ",{subject}"),
        {"task": {"kind": "regress", "outputs": 2}},
    ),
    "table_and_split_directories": (make_table_writer("{split}/{name}.npy", "file,label", "{name},{label}"), {}),
    "class_directories_and_table": (
        make_table_writer("{label}/{name}.npy", "file,split,subject", "{name},{split},{subject}"),
        {},
    ),
    "speaker_column": (
        make_table_writer("{name}.npy", "file,label,speaker,set", "{name},{label},{subject},{split}"),
        {},
    ),
    "merged_cells": (write_merged_subject_cells, {}),
    "case_variants": (write_case_variants, {}),
    "box_case_variants": (write_box_case_variants, TASKS["detect"]),
    "split_list": (write_split_list, {}),
    "numeric_classes": (write_numeric_classes, {"data": {"layout": "auto"}}),
    "nested_split_directories": (partial(write_recordings, path_template="{label}/{split}/{name}.npy"), {}),
    "session_directories": (
        partial(write_recordings, path_template="user{subject}_{index}/{label}/{name}.npy"),
        {"data": {"layout": "auto"}},
    ),
    "numbered_files": (partial(write_recordings, path_template="user1_{label}/{index}.npy"), {}),
}

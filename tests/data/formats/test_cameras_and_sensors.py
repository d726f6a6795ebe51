"""Camera columns, sensor sizes inferred from files, and events outside the range of any sensor."""

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from hybridc import EventBatch, read_events
from hybridc.data import open_recording
from hybridc.data.formats import Recording
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import InputError
from hybridc.graph import load_spec
from hybridc.migrations import migrate_stored_spec
from support.event_files import encode_aedat3, encode_aedat3_packet, encode_evt2, make_data_spec, make_random_events

EVENTS = make_random_events(2000, size=(100, 120), duration_us=2_000_000)
COLUMNS = {name: EVENTS[name].astype(np.int64) for name in "txyp"}
CAMERA_IDS = np.arange(len(EVENTS)) % 4
VERSION_2_SPEC = {"version": 2, "input": {"size": 8, "steps": 2}, "backbone": {"family": "mlp"}, "task": {"classes": 2}}


def write_hdf5(path, datasets, attributes=()):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        for object_path, name, value in attributes:
            file[object_path].attrs[name] = value


def write_table(path, columns, preamble=""):
    """Write `columns`, a mapping from names to arrays, in the format of the suffix of `path`."""
    if path.suffix == ".mat":
        aliases = {"t": "timeStamp", "p": "polarity"}
        savemat(path, {"aedat": {"data": {"polarity": {aliases.get(key, key): columns[key] for key in columns}}}})
    elif path.suffix == ".h5":
        write_hdf5(path, {f"events/{name}": column for name, column in columns.items()})
    elif path.suffix == ".npz":
        np.savez(path, **columns)
    elif path.suffix == ".npy":
        np.save(path, np.rec.fromarrays(list(columns.values()), names=list(columns)))
    else:
        rows = [columns, *zip(*columns.values(), strict=True)]
        path.write_text(preamble + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("suffix", "name"), [(".mat", "cam"), (".h5", "camera"), (".npz", "cam_id"), (".npy", "Cam"), (".csv", "cameraId")]
)
def test_camera_column_requires_and_filters_by_camera_option(tmp_path, suffix, name):
    path = write_table(tmp_path / f"events{suffix}", COLUMNS | {name: CAMERA_IDS})
    for camera in (None, "7", "left"):
        with pytest.raises(InputError, match=r"(?s)IDs 0, 1, 2, 3.*data\.camera"):
            read_events(path, camera=camera)
    assert np.array_equal(read_events(path, camera="1"), EVENTS[CAMERA_IDS == 1])
    assert np.array_equal(read_events(path, camera="all"), EVENTS)


def test_camera_column_with_one_id_needs_no_camera_option(tmp_path):
    path = write_table(tmp_path / "events.csv", COLUMNS | {"cam": np.full(len(EVENTS), 2)})
    assert all(np.array_equal(read_events(path, camera=camera), EVENTS) for camera in (None, "2"))
    with pytest.raises(InputError, match="camera='1' is none of them"):
        read_events(path, camera="1")


def test_version_2_runs_ignore_camera_column(tmp_path):
    path = write_table(tmp_path / "events.npz", COLUMNS | {"cam": CAMERA_IDS})
    options = ReaderOptions.from_spec(load_spec(migrate_stored_spec(VERSION_2_SPEC)).data)
    assert np.array_equal(Recording.open(path, options).read(), EVENTS)


def test_camera_column_accepts_names(tmp_path):
    path = write_table(tmp_path / "events.csv", {"camera": np.where(CAMERA_IDS, "Left", "right")} | COLUMNS)
    assert np.array_equal(read_events(path, camera="left"), EVENTS[CAMERA_IDS > 0])


def test_camera_column_applies_to_tables_in_memory():
    spec = make_data_spec(size=(100, 120), dt_ms=100, camera="1", time_unit="us", clean=False)
    actual, expected = (
        EventBatch.from_events([table], spec) for table in (COLUMNS | {"cam": CAMERA_IDS}, EVENTS[CAMERA_IDS == 1])
    )
    assert len(actual.cells) == 500 and np.array_equal(actual.cells, expected.cells)


@pytest.mark.parametrize(
    ("header", "expected_size"),
    [
        ("system_ID 21", (480, 640)),
        (f"system_ID 21\n% subsystem_ID {0x90100402}", (480, 640)),
        (f"system_ID 21\n% sub_system_ID {0x90100403}", (360, 480)),
        ("system_ID 48\n% integrator_name Prophesee", (720, 1280)),
        ("system_ID 48\n% geometry 320x240", (240, 320)),
        ("system_ID 48\n% integrator_name Other", None),
        ("system_ID 999", None),
    ],
)
def test_system_id_determines_sensor_size(tmp_path, header, expected_size):
    (path := tmp_path / "events.raw").write_bytes(f"% evt 2.0\n% {header}\n% end\n".encode() + encode_evt2(EVENTS).data)
    assert open_recording(path).size == expected_size


@pytest.mark.parametrize(("name", "expected_size"), [("evt2.raw", (480, 640)), ("evt3.raw", (720, 1280))])
def test_real_raw_files_have_system_id_size(real_data, name, expected_size):
    assert open_recording(real_data / "formats" / name).size == expected_size


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".mat"])
def test_scalar_arrays_determine_sensor_size(tmp_path, suffix):
    path = write_table(tmp_path / f"events{suffix}", COLUMNS | {"width": 304, "height": 240.0})
    assert open_recording(path).size == (240, 304)
    assert np.array_equal(read_events(path), EVENTS)


def test_camera_attributes_determine_sensor_size(tmp_path):
    datasets = {"left/events": EVENTS, "right/events": EVENTS, "frames/width": 640, "frames/height": 480}
    attributes = [("left", "Width", 304), ("left", "Height", 240)]
    write_hdf5(path := tmp_path / "events.h5", datasets, attributes)
    assert [open_recording(path, camera=camera).size for camera in ("left", "right")] == [(240, 304), None]


def test_comments_determine_sensor_size_except_in_version_2_runs(tmp_path):
    path = write_table(tmp_path / "events.csv", COLUMNS, "# width: 304\n# height: 240\n")
    sizes = [
        Recording.open(path, ReaderOptions.from_spec(load_spec(raw_fields).data)).size
        for raw_fields in (migrate_stored_spec(VERSION_2_SPEC), VERSION_2_SPEC)
    ]
    assert sizes == [None, (240, 304)]


@pytest.mark.parametrize("y", [900, 33_000, 65_536 + 5, -1])
def test_event_outside_declared_sensor_is_dropped(tmp_path, y):
    columns = COLUMNS | {"y": np.where(np.arange(len(EVENTS)) == 7, y, EVENTS["y"].astype(int))}
    write_hdf5(tmp_path / "events.h5", columns, [("/", "geometry", "1280x720")])
    for path in (tmp_path / "events.h5", write_table(tmp_path / "events.csv", columns, "1280 720\n")):
        recording = open_recording(path)
        for _ in range(2):
            assert np.array_equal(recording.read(), np.delete(EVENTS, 7)) and recording.outlier_count == 1


def test_out_of_range_events_are_dropped_only_if_rare_and_sensor_is_specified(tmp_path):
    few_outliers_path, many_outliers_path = (
        write_table(tmp_path / f"{count}.npz", COLUMNS | {"y": np.append(np.full(count, 33_000), EVENTS["y"][count:])})
        for count in (1, 100)
    )
    with pytest.raises(InputError, match=r"(?s)y = 33000.*data\.sensor"):
        read_events(few_outliers_path)
    assert np.array_equal(read_events(few_outliers_path, sensor=(100, 120)), EVENTS[1:])
    with pytest.raises(InputError, match="y = 33000"):
        read_events(many_outliers_path, sensor=(100, 120))


def test_aedat3_event_outside_any_sensor_is_dropped(tmp_path):
    events = EVENTS.copy()
    events["y"][7] = 20_000
    (path := tmp_path / "events.aedat").write_bytes(encode_aedat3(encode_aedat3_packet(events)))
    assert np.array_equal(read_events(path), np.delete(EVENTS, 7))

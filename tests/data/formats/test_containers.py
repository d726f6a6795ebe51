"""HDF5, MATLAB and ROS files, written by those formats' own libraries in the layouts of published datasets."""

import json
import tracemalloc

import h5py
import numpy as np
import pytest

from hybridc.cli.inspect import inspect_data
from hybridc.data import EventBatch, load_data, open_recording, read_events
from hybridc.errors import HybridcError, InputError
from support.event_files import encode_evt3, encode_nmnist, make_data_spec, make_random_events

EVENTS, OTHER_EVENTS = make_random_events(), make_random_events(seed=1)
TABLE = np.stack([EVENTS[name] for name in "txyp"], axis=1).astype(np.int64)
UNIX_TIME_US = 1_500_000_000_000_000


def shift_times(events, offset_us):
    events = events.copy()
    events["t"] += offset_us
    return events


def make_columns(group, events=EVENTS, suffix=""):
    return {f"{group}{name}{suffix}": events[name] for name in "txyp"}


def convert_to_mvsec_array(events):
    return np.stack([events["x"], events["y"], (events["t"] + UNIX_TIME_US) / 1e6, 2 * events["p"] - 1], 1)


def write_hdf5(path, arrays, attributes=(), **options):
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes)
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options if np.ndim(array) else {}))
    return path


@pytest.mark.parametrize(
    ("name", "offset_us"),
    [
        ("1.bs2", 0),
        ("a_0001.mat", 0),
        ("cd.hdf5", 0),
        ("events.h5", 0),
        ("genx.raw", 0),
        ("v2e.aedat", 0),
        ("early.raw", None),
        ("walk.bag", None),
    ],
)
def test_same_recording_matches_csv_in_every_format(real_data, name, offset_us):
    expected, actual = (read_events(real_data / "reported" / file) for file in ("events.csv", name))
    if offset_us is None:  # The file has a different time origin.
        offset_us = actual["t"][0] - expected["t"][0]
    assert np.array_equal(actual, shift_times(expected, offset_us))


def test_dsec_layout(tmp_path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    arrays = make_columns("events/") | {
        "events/t": EVENTS["t"].astype("u4"),
        "t_offset": 1 << 35,
        "ms_to_idx": np.arange(20),
    }
    path = write_hdf5(tmp_path / "events.h5", arrays, **hdf5plugin.Blosc("zstd"))
    assert np.array_equal(read_events(path), shift_times(EVENTS, 1 << 35))


def test_prophesee_hdf5_layout(tmp_path):
    arrays = {
        "CD/events": np.rec.fromarrays([EVENTS[name] for name in "xypt"], names="x,y,p,t"),
        "CD/indexes": np.zeros(3, [("id", "u8"), ("ts", "i8")]),
        "EXT_TRIGGER/events": np.zeros(3, [("p", "i2"), ("t", "i8"), ("id", "i2")]),
    }
    recording = open_recording(write_hdf5(tmp_path / "a.hdf5", arrays, {"geometry": "20x14"}), time_unit="ms")
    assert recording.size == (14, 20) and np.array_equal(recording.read(), EVENTS)
    with h5py.File(tmp_path / "b.hdf5", "w") as file:
        file.create_dataset("CD/events", (9,), arrays["CD/events"].dtype, compression=0x8ECF, allow_unknown_filter=True)
    with pytest.raises(InputError, match=r"ECF(.|\n)*metavision_file_to_dat"):
        read_events(tmp_path / "b.hdf5")


@pytest.mark.parametrize(
    ("arrays", "offset_us", "size"),
    [
        (
            {
                "davis/left/events": convert_to_mvsec_array(EVENTS),
                "davis/right/events": convert_to_mvsec_array(OTHER_EVENTS),
                "davis/left/pose": np.eye(4),
            },
            UNIX_TIME_US,
            None,
        ),
        (
            make_columns("prophesee/left/")
            | make_columns("prophesee/right/", OTHER_EVENTS)
            | {"prophesee/left/calib/resolution": [20, 14], "prophesee/left/ms_map_idx": [0, 9], "ovc/ts": [1, 2]},
            0,
            (14, 20),
        ),
    ],
    ids=["MVSEC", "M3ED"],
)
def test_stereo_file_requires_camera(tmp_path, arrays, offset_us, size):
    path = write_hdf5(tmp_path / "a.h5", arrays)
    for camera in (None, "middle"):
        with pytest.raises(InputError, match=r"left.*right(.|\n)*data\.camera"):
            read_events(path, camera=camera)
    assert open_recording(path, camera="left").size == size
    assert np.array_equal(read_events(path, camera="left"), shift_times(EVENTS, offset_us))
    assert np.array_equal(read_events(path, camera="right"), shift_times(OTHER_EVENTS, offset_us))


@pytest.mark.parametrize(
    "arrays",
    [
        {"events": EVENTS},
        {"events": TABLE.astype("u4"), "frames": np.zeros((2, 12, 16))},
        {"data": TABLE.T},
        make_columns("events/", suffix="s") | {"events/ts": EVENTS["t"] / 1e6},
        make_columns("") | {"t_start": 5, "x_size": 16},
        {name: column[None] for name, column in make_columns("TD/").items()},
    ],
    ids=["3ET", "v2e", "4 x N", "plural names", "extra scalars", "MATLAB 7.3"],
)
def test_hdf5_and_npz_layouts(tmp_path, arrays):
    assert np.array_equal(read_events(write_hdf5(tmp_path / "a.h5", arrays)), EVENTS)
    np.savez(tmp_path / "a.npz", **arrays)
    assert np.array_equal(read_events(tmp_path / "a.npz"), EVENTS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"frames": np.zeros((2, 3, 5))}, r"frames of shape \(2, 3, 5\) contains no events"),
        (make_columns("") | {"x": EVENTS["x"][:-1]}, "of equal length"),
        ({"t": EVENTS["t"], "x": EVENTS["x"], "y": EVENTS["y"], "kind": EVENTS["p"]}, "contain no events"),
    ],
)
def test_incomplete_event_arrays_are_rejected(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        read_events(write_hdf5(tmp_path / "a.h5", arrays))


def test_hdf5_is_read_in_constant_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("hybridc.data.formats.tables.CHUNK_EVENTS", 5000)
    events = make_random_events(500_000, (480, 640), 5_000_000)
    recording = open_recording(write_hdf5(tmp_path / "a.h5", make_columns("events/", events)))
    tracemalloc.start()
    timestamp_sum = sum(int(chunk["t"].sum()) for chunk in recording.chunks(buffer_size=5000))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert timestamp_sum == events["t"].sum() and peak_bytes < events.nbytes / 4


@pytest.mark.parametrize(
    "variables",
    [
        {"ts": EVENTS["t"][:, None], "x": EVENTS["x"][:, None], "y": EVENTS["y"][:, None], "pol": EVENTS["p"][:, None]},
        {"aedat": {"data": {"polarity": make_columns("")}, "info": "a camera"}},
        {"out": TABLE.astype(float), "label": 3},
    ],
    ids=["ASL-DVS", "struct", "matrix"],
)
def test_matlab_layouts(tmp_path, variables):
    pytest.importorskip("scipy.io").savemat(tmp_path / "a.mat", variables, do_compression=True)
    assert np.array_equal(read_events(tmp_path / "a.mat"), EVENTS)


def test_slayer_formats(tmp_path):
    events = EVENTS.copy()
    events["y"][3] = 240  # Only N-MNIST files use this value as an overflow marker.
    for name in ("a.bs1", "a.bs2"):
        (tmp_path / name).write_bytes(encode_nmnist(events))
    assert np.array_equal(read_events(tmp_path / "a.bs2"), events)
    assert read_events(tmp_path / "a.bs1").tolist() == [(t, 256 * x + y, 0, p) for t, x, y, p in events.tolist()]


MESSAGE_DEFINITIONS = {
    "dvs_msgs/msg/Event": "uint16 x\nuint16 y\nbuiltin_interfaces/Time ts\nbool polarity",
    "dvs_msgs/msg/EventArray": "std_msgs/Header header\nuint32 height\nuint32 width\ndvs_msgs/Event[] events",
    "event_camera_msgs/msg/EventPacket": "std_msgs/Header header\nuint32 height\nuint32 width\nuint64 seq\n"
    "uint64 time_base\nstring encoding\nbool is_bigendian\nuint8[] events",
}


def write_bag(directory, suffix, topics, use_packets=False):
    pytest.importorskip("rosbags")
    from rosbags import rosbag1, rosbag2, typesys

    is_ros1 = suffix == "bag"
    store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if is_ros1 else typesys.Stores.ROS2_HUMBLE)
    for name, text in MESSAGE_DEFINITIONS.items():
        store.register(typesys.get_types_from_msg(text, name))
    event_type, array_type, packet_type = (store.types[name] for name in MESSAGE_DEFINITIONS)
    time_type = store.types["builtin_interfaces/msg/Time"]

    def build_message(events, frame_id):
        header = store.types["std_msgs/msg/Header"](*[0] * is_ros1, time_type(1, 2), frame_id)
        if use_packets:
            return packet_type(header, 14, 20, 0, 0, "evt3", False, encode_evt3(events).view("u1"))
        rows = [event_type(x, y, time_type(t // 10**6, t % 10**6 * 1000), bool(p)) for t, x, y, p in events.tolist()]
        return array_type(header, 14, 20, rows)

    if is_ros1:
        writer = rosbag1.Writer(directory / "a.bag")
    else:
        storage = rosbag2.StoragePlugin.MCAP if suffix == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(directory / "a", version=9, storage_plugin=storage)
    message_type = (packet_type if use_packets else array_type).__msgtype__
    with writer:
        for topic, events in topics.items():
            connection = writer.add_connection(topic, message_type, typestore=store)
            for index, chunk in enumerate(np.split(events, [0, 1, 3, 50, 50, 120])):
                serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
                writer.write(connection, index + 1, serialize(build_message(chunk, "c" * index), message_type))
    return next(directory.rglob(f"*.{suffix}"))


@pytest.mark.parametrize("use_packets", [False, True])
@pytest.mark.parametrize("suffix", ["bag", "db3", "mcap"])
def test_ros_bags(tmp_path, capsys, suffix, use_packets):
    events = shift_times(EVENTS, 0 if use_packets else UNIX_TIME_US)
    path = write_bag(tmp_path, suffix, {"/left/events": events, "/right/events": OTHER_EVENTS}, use_packets)
    with pytest.raises(InputError, match=r"/left/events, /right/events(.|\n)*data\.camera"):
        read_events(path)
    recording = open_recording(path, camera="left")
    assert recording.size == (14, 20) and np.array_equal(recording.read(), events)
    if suffix != "bag":
        assert np.array_equal(read_events(path.parent, camera="left"), events)
        inspect_data(path.parent, camera="left", as_json=True)
        assert json.loads(capsys.readouterr().out)["events"] == len(events)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="cannot be read as a ROS"):
        read_events(path, camera="left")


ONE_DIMENSIONAL_EVENTS = [(t, x, 0, 1) for t, x, _, _ in TABLE.tolist()]


@pytest.mark.parametrize(
    ("header", "row_format", "options", "has_polarity"),
    [
        ("t,x\n", "{t},{x}\n", {}, False),
        ("unit\ttime (ms)\n", "{x}\t{ms}\n", {}, False),
        (",time,channel,polarity\n", "7,{t},{x},{p}\n", {}, True),
        ("", "{x} {t}\n", {"columns": "xt"}, False),
        ("", "{t};{x};{p}\n", {"columns": "txp"}, True),
    ],
)
def test_text_without_y_or_polarity(tmp_path, header, row_format, options, has_polarity):
    rows = [row_format.format(t=t, ms=t / 1e3, x=x, p=p) for t, x, _, p in TABLE]
    (tmp_path / "a.csv").write_text(header + "".join(rows))
    expected = [(t, x, 0, p) for t, x, _, p in TABLE.tolist()] if has_polarity else ONE_DIMENSIONAL_EVENTS
    assert read_events(tmp_path / "a.csv", **options).tolist() == expected


def test_arrays_without_y_or_polarity(tmp_path):
    np.savez(tmp_path / "a.npz", times=EVENTS["t"] / 1e6, units=EVENTS["x"], label=3)
    np.save(tmp_path / "b.npy", np.rec.fromarrays([EVENTS["t"], EVENTS["x"]], names="t,x"))
    np.save(tmp_path / "c.npy", TABLE[:, :2])
    assert read_events(tmp_path / "a.npz").tolist() == ONE_DIMENSIONAL_EVENTS
    assert read_events(tmp_path / "b.npy").tolist() == ONE_DIMENSIONAL_EVENTS
    assert read_events(tmp_path / "c.npy", columns="tx").tolist() == ONE_DIMENSIONAL_EVENTS
    with pytest.raises(InputError, match=r"data\.columns(.|\n)*data\.raster"):
        read_events(tmp_path / "c.npy")


@pytest.mark.parametrize("axes", ["tpyx", "xpt", "tx", "xt"])
def test_raster_round_trips_to_dense_input(tmp_path, monkeypatch, axes):
    monkeypatch.setattr("hybridc.data.formats.rasters.CHUNK_VALUES", 40)
    shape = 20, 1 + ("p" in axes), 1 + 2 * ("y" in axes), 7
    counts = np.random.default_rng(0).poisson(0.5, shape).astype(np.float32)
    raster = np.einsum(f"tpyx->{axes}", counts)
    np.save(tmp_path / "a.npy", raster)
    spec = make_data_spec(shape[2:], 20, 0.3, channels=shape[1], raster={"axes": axes, "dt_ms": 0.3})
    for path in (tmp_path / "a.npy", write_hdf5(tmp_path / "a.h5", {"spikes": raster, "label": 3})):
        recording = open_recording(path, raster=(axes, 0.3))
        assert recording.size == shape[2:]
        assert np.array_equal(EventBatch.from_events([recording.read(), raster], spec).to_dense(), [counts, counts])


@pytest.mark.parametrize(
    ("array", "axes", "message"),
    [
        (np.full((5, 3), 0.5), "tx", "the value 0.5"),
        (np.ones((5, 3, 3)), "tpx", "cannot have the axes"),
        (np.ones((5, 3)), "tpx", r"only an array of shape \(5, 3\)"),
        (np.ones((5, 3)), "tt", "invalid raster"),
    ],
)
def test_invalid_raster_is_rejected(tmp_path, array, axes, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(HybridcError, match=message):
        read_events(tmp_path / "a.npy", raster=(axes, 1))


def test_ambiguous_extra_column_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("time,channel,kind\n5,1,0\n")
    with pytest.raises(InputError, match=r"a\.csv:1: it is ambiguous whether one of the columns time, channel, kind"):
        read_events(tmp_path / "a.csv")


def write_shd_file(path, sample_count, seed):
    """Write an SHD file, and return each sample's dense input at 10 ms per step."""
    rng, dense = np.random.default_rng(seed), np.zeros((sample_count, 100, 700))
    with h5py.File(path, "w") as file:
        times = file.create_dataset("spikes/times", (sample_count,), h5py.vlen_dtype(np.float16))
        units = file.create_dataset("spikes/units", (sample_count,), h5py.vlen_dtype(np.uint16))
        for sample in range(sample_count):
            steps, channels = np.sort(rng.integers(100, size=300 + sample)), rng.integers(700, size=300 + sample)
            times[sample], units[sample] = (steps + 0.5) / 100, channels
            np.add.at(dense[sample], (steps, channels), 1)
        file["labels"] = np.arange(sample_count, dtype=np.uint16) % 2
        file["extra/keys"] = np.array([b"zero", b"eins"])
        file["extra/speaker"] = np.arange(sample_count, dtype=np.uint16) // 4 + 10 * seed
    return dense


def test_shd_layout_loads_as_dataset(tmp_path):
    write_shd_file(tmp_path / "shd_train.h5", 24, 0)
    dense = write_shd_file(tmp_path / "shd_test.h5", 6, 1)
    spec = make_data_spec((1, 700), 100, 10, channels=1, path=str(tmp_path))
    data = load_data(spec)
    x, labels = data.test.build_labeled_batch(range(6))
    assert data.class_names == ["zero", "eins"] and labels.tolist() == [0, 1] * 3
    assert np.array_equal(x.to_dense()[:, :, 0, 0], dense)
    speakers = [{int(name.split()[-1]) // 4 for name in split.names} for split in (data.train, data.validation)]
    assert len(data.train) + len(data.validation) == 24 and not speakers[0] & speakers[1]

    write_shd_file(tmp_path / "ssc_train.h5", 4, 2)
    with pytest.raises(InputError, match="multiple files contain the train split"):
        load_data(spec)


def test_commands_accept_raster_and_camera_options(cli, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(20):
        (directory := tmp_path / "touch" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        write_hdf5(directory / f"{index}.h5", {hand: rng.random((30, 12)) < 0.2 for hand in ("left", "right")})
    cli("init", "touch", "--raster", "tx", "5", "--camera", "left", cwd=tmp_path)
    cli("train", "specs/touch.yaml", "--out", "run", "--set", "train.epochs=1", cwd=tmp_path)
    with h5py.File(directory / "1.h5") as file:
        spike_count = file["right"][...].sum()
    result = cli("run", "run", directory / "1.h5", "--camera", "right", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["events"] == spike_count

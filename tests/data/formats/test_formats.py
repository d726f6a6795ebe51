"""The readers of the binary, array and text formats."""

import struct

import faery
import numpy as np
import pytest

from hybridc.data import open_recording, read_events
from hybridc.errors import InputError
from support.event_files import (
    convert_rows_to_events,
    encode_aedat3,
    encode_aedat3_packet,
    encode_dat,
    encode_nmnist,
    make_random_events,
)

EVENTS = make_random_events()
TABLE = np.stack([EVENTS[name] for name in "txyp"], axis=1).astype(np.int64)


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content)
        return read_events(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "size", "expected_statistics"),
    [
        ("sample.aedat4", (240, 320), (111954, 55023, 18342405, 15105898, 589917)),
        ("dvs128.aedat4", (128, 128), (18342, 8297, 912567, 1098973, 5459498)),
        ("evt3.raw", (720, 1280), (219596, 115532, 159113225, 85638051, 8811)),
        ("evt2.raw", (480, 640), (521252, 185861, 128979953, 216346680, 95871)),
        ("dvs.es", (240, 320), (473225, 270001, 72946016, 56007796, 999000)),
        ("rpg_events.txt", None, (50000, 21147, 5741863, 5095686, 170345)),
        ("dvs128_v2.aedat", (128, 128), (19182,)),
    ],
)
def test_real_recording_statistics(real_data, name, size, expected_statistics):
    recording = open_recording(real_data / "formats" / name)
    events = recording.read()
    statistics = len(events), *(events[field].sum() for field in "pxy"), events["t"][-1] - events["t"][0]
    assert (recording.size, statistics[: len(expected_statistics)]) == (size, expected_statistics)
    assert np.array_equal(np.concatenate(list(recording.chunks(buffer_size=5000))), events)


@pytest.mark.parametrize("name", ["sample.aedat4", "evt3.raw", "evt2.raw", "dvs.es", "dvs128_v2.aedat"])
@pytest.mark.parametrize("length", [31, 100_001])
def test_truncated_real_recording_is_rejected(real_data, read_content, name, length):
    with pytest.raises(InputError, match=name):
        read_content(name, (real_data / "formats" / name).read_bytes()[:length])


def test_real_n_by_4_array(real_data):
    path = real_data / "pedro" / "numpy" / "val" / "frame0000092.npy"
    assert read_events(path).tolist() == list(map(tuple, np.load(path).tolist()))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.bin", encode_nmnist(EVENTS)),
        ("A.DAT", encode_dat(EVENTS)),
        ("a.aedat", encode_aedat3(encode_aedat3_packet(EVENTS[:70]), encode_aedat3_packet(EVENTS[70:]))),
    ],
    ids=["nmnist", "dat", "aedat3"],
)
def test_binary_format_round_trip_and_truncation(read_content, name, content):
    assert np.array_equal(read_content(name, content), EVENTS)
    with pytest.raises(InputError, match=rf"{name}: the file ends within"):
        read_content(name, content[:-3])


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("a.dat", "dat1"),
        ("a.dat", "dat2"),
        ("a.raw", "evt2"),
        ("a.raw", "evt3"),
        ("a.es", None),
        ("a.aedat4", None),
        ("a.csv", None),
    ],
)
def test_files_written_by_faery(tmp_path, name, version):
    events = np.zeros(len(EVENTS), faery.EVENTS_DTYPE)
    events["t"], events["x"], events["y"], events["on"] = TABLE.T
    faery.events_stream_from_array(events, (20, 14)).to_file(tmp_path / name, version=version, zero_t0=False)
    recording = open_recording(tmp_path / name)
    assert recording.size == (14, 20)
    assert np.array_equal(recording.read(), EVENTS)


def test_known_byte_sequences(read_content):
    assert read_content("a.bin", bytes([7, 9, 0x81, 0x02, 0x03])).tolist() == [(0x010203, 7, 9, 1)]
    assert read_content("a.dat", b"% Version 2\n\x0c\x08\x05\0\0\0\x03\x80\x00\x10").tolist() == [(5, 3, 2, 1)]
    assert read_content("a.es", b"Event Stream\2\0\0\1\x08\0\4\0" + b"\xff\x07\5\0\0\0").tolist() == [(130, 5, 3, 1)]
    evt2_words = struct.pack("<II", 8 << 28 | 2, 1 << 28 | 3 << 22 | 5 << 11 | 6)
    assert read_content("a.raw", b"% evt 2.0\n" + evt2_words).tolist() == [(131, 5, 6, 1)]
    evt3_words = struct.pack("<4H", 0x8001, 0x6002, 0x0006, 0x2805)
    assert read_content("a.raw", b"% format EVT3;height=8;width=8\n% end\n" + evt3_words).tolist() == [(4098, 5, 6, 1)]


def test_aedat2_skips_frames_and_triggers(read_content):
    davis_words = [140 << 22 | 9 << 12 | 1 << 11, 5, 1 << 31 | 77, 6, 1 << 10, 7]  # The first byte is "#".
    header = b"#!AER-DAT2.0\r\n# AEChip: eu.seebetter.ini.chips.davis.DAVIS240C\r\n"
    assert read_content("a.aedat", header + struct.pack(">6I", *davis_words)).tolist() == [(5, 230, 39, 1)]
    dvs_records = struct.pack(">4I", 3 << 8 | 4 << 1, 5, 1 << 15, 6)
    assert read_content("a.aedat", b"#!AER-DAT2.0\r\n" + dvs_records).tolist() == [(5, 123, 124, 1)]


def test_aedat3_applies_overflows_and_skips_other_packets(read_content):
    imu_packet = struct.pack("<HHIIIIII", 3, 1, 36, 4, 0, 1, 1, 1) + bytes(36)
    before_overflow = convert_rows_to_events(((1 << 31) - 5, 1, 2, 1))
    after_overflow = convert_rows_to_events((3, 4, 5, 0))
    content = encode_aedat3(
        encode_aedat3_packet(before_overflow),
        imu_packet,
        encode_aedat3_packet(before_overflow, valid=0),
        encode_aedat3_packet(after_overflow, overflows=1),
    )
    assert read_content("a.aedat", content).tolist() == [((1 << 31) - 5, 1, 2, 1), ((1 << 31) + 3, 4, 5, 0)]


def test_timestamp_wraparound_with_out_of_order_event(read_content):
    times = [(1 << 32) - 10, (1 << 32) + 2, (1 << 32) - 1, (1 << 32) + 7]
    events = convert_rows_to_events(*((t, 0, 0, 0) for t in times))
    assert read_content("a.dat", encode_dat(events))["t"].tolist() == sorted(times)


def test_events_are_sorted_across_chunks(tmp_path):
    events = make_random_events(600_000, duration_us=3_000_000)
    events["t"] += (1 << 32) - 1_500_000 + np.random.default_rng(0).integers(2000, size=len(events))
    (tmp_path / "a.dat").write_bytes(encode_dat(events))
    chunks = list(open_recording(tmp_path / "a.dat").chunks(buffer_size=10_000))
    assert len(chunks) > 2
    assert np.array_equal(np.concatenate(chunks), events[np.argsort(events["t"], kind="stable")])


def test_clock_restart_is_rejected(read_content):
    with pytest.raises(InputError, match=r"backwards, from 60\.0+ s to 0\.0+5 s"):
        read_content("a.dat", encode_dat(convert_rows_to_events((60_000_000, 0, 0, 0), (5, 0, 0, 0))))


def test_events_outside_declared_sensor_are_rejected(read_content):
    with pytest.raises(InputError, match=r"a\.dat: events reach x = 15 and y = 11, outside 15x12"):
        read_content("a.dat", encode_dat(EVENTS, "% Width 15\n% Height 12\n"))
    with pytest.raises(InputError, match=r"a\.raw"):
        read_content("a.raw", b"% evt 2.0\n% geometry 4x4\n" + struct.pack("<II", 8 << 28, 1 << 28 | 5 << 11 | 6))


@pytest.mark.parametrize(
    "suffix",
    ["bin", "dat", "raw", "aedat", "aedat4", "es", "csv", "npy", "npz", "h5", "mat", "bag", "db3", "mcap", "xyz"],
)
@pytest.mark.parametrize(
    "content",
    [b"", b"<!DOCTYPE html>\n<html><body>Not found</body></html>\n" * 5, np.random.default_rng(0).bytes(4000)],
    ids=["empty", "html", "random bytes"],
)
def test_wrong_format_is_rejected(read_content, suffix, content):
    with pytest.raises(InputError, match=rf"a\.{suffix}"):
        read_content(f"a.{suffix}", content)


@pytest.mark.parametrize(
    "array",
    [
        TABLE,
        TABLE[:, [1, 2, 0, 3]],
        TABLE[:, [1, 2, 3, 0]].astype(np.uint32),
        TABLE * [1e-6, 1, 1, 2] - [0, 0, 0, 1],
        np.asfortranarray(TABLE.astype(np.float32)),
        np.rec.fromarrays([EVENTS["x"], EVENTS["y"], EVENTS["p"] > 0, EVENTS["t"]], names="x,y,p,t"),
    ],
)
def test_numpy_array_layouts(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", array)
    assert np.array_equal(read_events(tmp_path / "a.npy"), EVENTS)
    assert np.array_equal(read_events(tmp_path / "a.npz"), EVENTS)


def test_npz_with_column_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", **{name: EVENTS[name] for name in "pyxt"})
    assert np.array_equal(read_events(tmp_path / "a.npz"), EVENTS)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{"t": 1}], object), "Python objects"),
        (np.zeros((5, 3)), r"shape \(5, 3\)"),
        (TABLE - [0, 1, 0, 0], "x = -1"),
        (TABLE * [1, 1, 1, 2], "polarity = 2"),
        (TABLE * [np.nan, 1, 1, 1], "nan"),
    ],
)
def test_invalid_array_is_rejected(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=message):
        read_events(tmp_path / "a.npy")


def format_table(header, row_format):
    return header + "".join(
        row_format.format(t=t, s=t / 1e6, ms=t / 1e3, x=x, y=y, p=p, sign=2 * p - 1, on=p > 0) for t, x, y, p in TABLE
    )


@pytest.mark.parametrize(
    "content",
    [
        format_table("", "{t},{x},{y},{p}\n"),
        format_table("", "{s:.9f} {x} {y} {sign}\n"),
        format_table("", "{s:e}\t\t{x}\t{y}\t{p}\r\n"),
        format_table("", "{x}, {y}, {p}, {t}\n"),
        format_table("", "{x}|{y}|{t}|{on}\r"),
        format_table("", "{s:.6f};{x};{y};{p};\n").replace(".", ","),
        format_table("16 12\n", "{s:.6f} {x} {y} {p}\n"),
        format_table("\ufeffMy recording, day 2\n\nY;X;Polarity;Timestamp (µs)\n", "{y};{x};{p};{t}\n;;;\n"),
        format_table("# t[ms] x y p\n", "{ms} {x} {y} {p}\n\n"),
        format_table("time (s) x y pol\n", "{s} {x} {y} {p} # note\n"),
        format_table("x,y,time,p\npx,px,ms,-\n", "{x},{y},{ms},{p}\n"),
        format_table("t,x,y,p\n-,-,-,-\n", "{t},{x},{y},{p}\n"),
        format_table(",t,x,y,p\n", "7,{t},{x},{y},{on}\n"),
        format_table('"camera","t","x","y","on"\n', '"left, top","{t}","{x}","{y}","{p}"\n'),
        format_table("t,x@16,y@12,on\n", "{t},{x},{y},{p}\n").rstrip(),
        format_table("t_ns,x,y,p\n", "{t}000,{x}.0,{y}.0,{p}\n"),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_text_format_variants(read_content, content):
    assert np.array_equal(read_content("a.csv", content.encode()), EVENTS)


def test_unix_timestamps_keep_microseconds(read_content):
    for row_format in (
        "1700000000.{t:06} {x} {y} {p}\n",
        "1700000000{t:06} {x} {y} {p}\n",
        "1700000000{t:06}000 {x} {y} {p}\n",
    ):
        actual = read_content("a.txt", format_table("", row_format).encode())
        assert np.array_equal(actual["t"], EVENTS["t"] + 1_700_000_000_000_000)


def test_ambiguous_text_requires_options(read_content):
    content = format_table("", "{ms},{x},{y},{p}\n").encode()
    with pytest.raises(InputError, match="time unit is ambiguous"):
        read_content("a.csv", content)
    assert np.array_equal(read_content("a.csv", content, time_unit="ms"), EVENTS)
    with pytest.raises(InputError, match="column order is ambiguous"):
        read_content("a.csv", b"3,2,3,1\n")
    assert read_content("a.csv", b"3,2,4,1\n", columns="yxtp").tolist() == [(4, 2, 3, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("t,x,y,p\n1,2,3,1\n\n4,5\n", r"a\.csv:4: '4,5' is not an event"),
        ("t,x,y,p\n1,2,3,1\n4,,5,1\n", r"a\.csv:3"),
        ("t,x,y,p\n1,2,3,1\n1,000,2,3,1\n", r"a\.csv:3"),
        ("t,x,y,p\n1,2,3,1\nTotal,2,3,1\n", r"a\.csv:3"),
        ("t,x,y,p\noops\n1,2,3,1\n", r"a\.csv:2"),
        ("t,x,y,p\n#N/A,2,3,1\n4,2,3,1\n", r"a\.csv:2"),
        ("9,2,3,1\n#DIV/0!,2,3,1\n", r"a\.csv:2"),
        ("1,2,3,1,9\n", r"a\.csv:1: the line has 5 values"),
        ("when,y,x,kind\n1,2,3,1\n", "are not recognized"),
    ],
)
def test_invalid_line_error_includes_line_number(read_content, content, message):
    with pytest.raises(InputError, match=message):
        read_content("a.csv", content.encode())

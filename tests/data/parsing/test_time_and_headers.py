"""Ambiguous time units, columns, encodings and cameras raise errors instead of being guessed."""

import struct
import sys

import numpy as np
import pytest

from hybridc.data import open_recording, read_events
from hybridc.data.formats import evt
from hybridc.errors import InputError
from support.event_files import convert_rows_to_events, encode_dat, encode_evt2, encode_evt3, make_random_events

EVENTS = make_random_events(4000, (34, 34), 300_000)
TABLE = np.stack([EVENTS[name] for name in "txyp"], axis=1).astype(np.int64)
UNIX_TIME_US = 1_700_000_000_000_000


def format_table(header, row_format, table=TABLE):
    rows = [row_format.format(t=t, ms=t / 1e3, unix_us=t + UNIX_TIME_US, x=x, y=y, p=p) for t, x, y, p in table]
    return header + "".join(rows)


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(name, content, **options):
        if isinstance(content, np.ndarray):
            np.save(tmp_path / name, content)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_events(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(("version", "encode", "words_per_event"), [("2.0", encode_evt2, 2), ("3.0", encode_evt3, 4)])
def test_words_before_first_time_high_are_skipped(read_content, version, encode, words_per_event):
    events = convert_rows_to_events(*((6_400_000 + 5000 * i, i, 2 * i, i % 2) for i in range(9)))
    header = f"% evt {version}\n".encode()
    assert np.array_equal(read_content("a.raw", header + encode(events)[1:].tobytes()), events[1:])
    with pytest.raises(InputError, match="it has no timestamps"):
        read_content("a.raw", header + encode(events)[1:words_per_event].tobytes())


def test_real_recording_starting_before_time_high(real_data, read_content):
    content = (real_data / "formats" / "evt2.raw").read_bytes()
    body_offset = content.index(b"% evt 2.0\n") + 10
    words = np.frombuffer(content[body_offset:], "<u4")
    time_high_index = np.flatnonzero(words >> 28 == 8)[1000]
    skipped_count = int((words[:time_high_index] >> 28 < 2).sum())
    all_events = read_content("a.raw", content)
    trimmed_content = content[:body_offset] + words[time_high_index - 20 :].tobytes()
    assert np.array_equal(read_content("b.raw", trimmed_content), all_events[skipped_count:])


@pytest.mark.parametrize("missing_time_high", [4095, 4096])
def test_evt3_recovers_missing_time_high_at_wraparound(read_content, missing_time_high):
    time_highs = [time_high for time_high in range(4090, 4100) if time_high != missing_time_high]
    events = convert_rows_to_events(*((time_high << 12 | 7, 1, 2, 1) for time_high in time_highs))
    assert np.array_equal(read_content("a.raw", b"% evt 3.0\n" + encode_evt3(events).tobytes()), events)


def test_evt3_vectors_decode_at_any_block_length():
    incomplete_words = [0x0003, 0x2001, 0x8001, 0x2002, 0x4001]  # These lack a timestamp, a y or a base x.
    vectors = [0x6005, 0x0006, 0x4001, 0x3810, 0x4801, 0xA101, 0x4002, 0x5F80, 0x2004, 0x8001, 0x2805, 0x8002, 0x2006]
    words = np.array([*incomplete_words, *vectors, 0x1001, 0x2007], "<u2")
    expected = [(4101, x, 6, 1) for x in (16, 27, 29, 47)] + [(4101, 4, 6, 0), (4101, 5, 6, 1), (8192, 6, 6, 0)]
    for length in range(1, len(words) + 1):
        blocks = [words[start : start + length] for start in range(0, len(words), length)]
        assert np.concatenate(list(evt.decode_evt3(blocks))).tolist() == expected


@pytest.mark.parametrize("name", ["evt2.raw", "evt3.raw"])
def test_real_streams_match_faery(real_data, name):
    faery = pytest.importorskip("faery")
    expected = np.concatenate(list(faery.file_decoder.Decoder(real_data / "formats" / name)))
    assert read_events(real_data / "formats" / name).tolist() == expected.tolist()


@pytest.mark.parametrize("header_suffix", ["", ";endianness={}"])
@pytest.mark.parametrize("endianness", ["little", "legacy"])
def test_evt21_decodes_both_word_orders(read_content, endianness, header_suffix):
    word_pairs = [(1, 1 << 28), (0, 8 << 28 | 2), (1 << 31 | 0b101, 1 << 28 | 3 << 22 | 64 << 11 | 6), (9, 10 << 28)]
    body = b"".join(struct.pack("<II", *(pair if endianness == "little" else pair[::-1])) for pair in word_pairs)
    header = f"% format EVT21;height=320;width=320{header_suffix.format(endianness)}\n% end\n".encode()
    assert read_content("a.raw", header + body).tolist() == [(131, x, 6, 1) for x in (64, 66, 95)]


@pytest.mark.parametrize("repeat_count", [1, 30])
def test_integer_milliseconds_are_ambiguous(read_content, repeat_count):
    table = np.concatenate([TABLE + np.array([300_000 * index, 0, 0, 0]) for index in range(repeat_count)])
    table[:, 0] //= 1000
    with pytest.raises(InputError, match=r"could be in ms(.|\n)*data\.time_unit"):
        read_content("a.npy", table)
    assert np.array_equal(read_content("a.npy", table, time_unit="ms")["t"], table[:, 0] * 1000)


@pytest.mark.parametrize(("event_count", "size"), [(18_000, (128, 128)), (300, (1, 12))], ids=["camera", "touch"])
def test_sparse_integer_milliseconds_are_ambiguous(read_content, event_count, size):
    with pytest.raises(InputError, match="could be in ms"):
        read_content("a.npy", make_random_events(event_count, size, 3000))


@pytest.mark.parametrize("jitter", [0, 1])
def test_integer_nanoseconds_are_ambiguous(read_content, jitter):
    table = TABLE * [1000, 1, 1, 1] + TABLE[:, 1:2] * [jitter, 0, 0, 0]
    with pytest.raises(InputError, match="could be in ns"):
        read_content("a.npy", table)
    assert np.array_equal(read_content("a.npy", table, time_unit="ns")["t"], EVENTS["t"])


def test_binned_or_gapped_microseconds_are_accepted(read_content):
    binned_table = TABLE // [1000, 1, 1, 1] * [1000, 1, 1, 1]
    gapped_table = np.concatenate([TABLE, TABLE + np.array([600_000_000, 0, 0, 0])])
    for table in (binned_table, binned_table * [100, 1, 1, 1], gapped_table):
        assert np.array_equal(read_content("a.npy", table)["t"], table[:, 0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npy", (TABLE + np.array([UNIX_TIME_US, 0, 0, 0])).astype(np.float32)),
        ("a.npy", ((TABLE + np.array([UNIX_TIME_US, 0, 0, 0])) * [1e-6, 1, 1, 1]).astype(np.float32)),
        ("a.csv", format_table("t,x,y,p\n", "{unix_us:.5E},{x},{y},{p}\n")),
        ("a.csv", format_table("t_us,x,y,p\n", "{unix_us:.5E},{x},{y},{p}\n")),
        ("a.csv", format_table("", "{t:.5E},{x},{y},{p}\n", TABLE * [10, 1, 1, 1] + [123_456_000_000, 0, 0, 0])),
    ],
    ids=["float32 µs", "float32 s", "Excel", "Excel with a unit", "Excel with a time offset"],
)
def test_rounded_timestamps_are_rejected(read_content, name, content):
    with pytest.raises(InputError, match="lost digits"):
        read_content(name, content)


@pytest.mark.parametrize("row_format", ["{unix_us},{x},{y},{p}\n", "1700000000.{t:06},{x},{y},{p}\n"])
def test_zero_timestamp_before_unix_times_is_rejected(read_content, row_format):
    with pytest.raises(InputError, match=r"jumps by over an hour, from 0\.0+ s to 1700000000"):
        read_content("a.csv", format_table("t,x,y,p\n0,1,1,1\n", row_format))


@pytest.mark.parametrize("header", ["t_ms,pos_y,pos_x,p", "# timeMs, posY, posX, polarity", "t (ms),y_pos,x_pos,pol"])
def test_alternative_column_names_are_recognized(read_content, header):
    assert np.array_equal(read_content("a.csv", format_table(f"{header}\n", "{ms},{y},{x},{p}\n")), EVENTS)


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("t_ms,v,u,p", "{ms},{y},{x},{p}\n"),
        ("Zeit (ms);Zeile;Spalte;Art", "{ms};{y};{x};{p}\n"),
        ("# t[ms] v u pol", "{ms} {y} {x} {p}\n"),
        ("t_ms,y,x,kind", "{ms},{y},{x},{p}\n"),
    ],
)
def test_unrecognized_header_requires_columns(read_content, header, row_format):
    with pytest.raises(InputError, match=r"a\.csv:1: the columns .* are not recognized"):
        read_content("a.csv", format_table(f"{header}\n", row_format))
    assert np.array_equal(read_content("a.csv", format_table(f"{header}\n", row_format), columns="tyxp"), EVENTS)


@pytest.mark.parametrize("name", ["t (min)", "time_ticks", "t (10 us)", "t (?s)", "t (\ufffds)"])
def test_unknown_time_unit_is_rejected(read_content, name):
    content = format_table(f"{name},x,y,p\n", "{t},{x},{y},{p}\n")
    with pytest.raises(InputError, match=r"unit of the column .* is unknown"):
        read_content("a.csv", content)
    assert np.array_equal(read_content("a.csv", content, time_unit="us"), EVENTS)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_text_is_rejected(read_content, encoding):
    with pytest.raises(InputError, match=r"a\.csv: the file is not UTF-8"):
        read_content("a.csv", format_table("t (µs),x,y,p\n", "{t},{x},{y},{p}\n").encode(encoding))


def test_dat_without_version_header(read_content):
    version_1_records = np.stack([TABLE[:, 0], TABLE[:, 1:] @ [1, 1 << 9, 1 << 17]], 1).astype("<u4").tobytes()
    with pytest.raises(InputError, match="no '% Version' line"):
        read_content("a.dat", b"% Date 2015\n\0\x08" + version_1_records)
    assert np.array_equal(read_content("a.dat", b"% Version 1\n\0\x08" + version_1_records), EVENTS)
    assert np.array_equal(read_content("a.dat", encode_dat(EVENTS, "% Date 2020\n")), EVENTS)


def test_rare_outliers_are_dropped_and_counted(tmp_path):
    events = EVENTS.copy()
    events["x"][[5, 77]] = 40
    (tmp_path / "a.dat").write_bytes(encode_dat(events, "% Version 2\n% Width 34\n% Height 34\n"))
    recording = open_recording(tmp_path / "a.dat")
    assert np.array_equal(recording.read(), np.delete(EVENTS, [5, 77])) and recording.outlier_count == 2


def encode_aedat2(events, size, chip=None, camera=0):
    """Encode events as jAER and v2e do."""
    x, y, p = size[1] - 1 - events["x"].astype(int), size[0] - 1 - events["y"].astype(int), events["p"].astype(int)
    address = y << 11 | x << 1 | p if size == (480, 640) else y << 22 | x << 12 | p << 11 | camera
    header = "#!AER-DAT2.0\r\n" + (f"# AEChip: {chip}\r\n" if chip else "")
    return header.encode() + np.stack([address, events["t"]], 1).astype(">u4").tobytes()


@pytest.mark.parametrize(
    ("chip", "size"),
    [
        ("eu.seebetter.ini.chips.davis.DVS240", (180, 240)),
        ("ch.unizh.ini.jaer.chip.retina.DVS640", (480, 640)),
        (None, (180, 240)),
        (None, (260, 346)),
        (None, (480, 640)),
    ],
)
def test_aedat2_from_jaer_and_v2e(read_content, tmp_path, chip, size):
    events = make_random_events(5000, size)
    assert np.array_equal(read_content("a.aedat2", encode_aedat2(events, size, chip)), events)
    assert open_recording(tmp_path / "a.aedat2").size == size


def test_aedat2_with_ambiguous_sensor(read_content):
    events = convert_rows_to_events((5, 200, 150, 1), (9, 230, 170, 0))
    with pytest.raises(InputError, match=r"data\.sensor"):
        read_content("a.aedat", encode_aedat2(events, (260, 346)))
    assert np.array_equal(read_content("a.aedat", encode_aedat2(events, (260, 346)), sensor=(260, 346)), events)


@pytest.mark.parametrize("chip", ["multicamera.MultiDAVIS240CCameraChip", "stereo3D.DVS128StereoPair", None])
def test_aedat2_with_several_cameras_is_rejected(read_content, chip):
    with pytest.raises(InputError, match="several"):
        read_content("a.aedat", encode_aedat2(EVENTS, (180, 240), chip, camera=np.arange(len(EVENTS)) % 2))


def test_missing_faery_affects_only_dependent_formats(read_content, monkeypatch):
    monkeypatch.setitem(sys.modules, "faery", None)
    assert np.array_equal(read_content("a.raw", b"% evt 3.0\n" + encode_evt3(EVENTS).tobytes()), EVENTS)
    with pytest.raises(InputError, match=r"a\.aedat4: reading AEDAT 4\.0 needs the package faery"):
        read_content("a.aedat4", b"#!AER-DAT4.0\r\n" + bytes(100))

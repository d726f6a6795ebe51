"""Readers for iniVation's AEDAT 2.0, 3.1 and 4.0. Frames, IMU samples and triggers are skipped."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hybridc.data.events import EventFormatError, Size, make_events, make_truncation_error
from hybridc.data.formats.base import Decoder, iterate_records, make_format_error, open_with_faery, read_text_header
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.spec.data import MAX_SENSOR_SIDE

CHIP_SIZES = {
    "dvs128": (128, 128),
    "tmpdiff128": (128, 128),
    "davis128": (128, 128),
    "davis208": (192, 208),
    "davis240": (180, 240),
    "dvs240": (180, 240),
    "davis346": (260, 346),
    "davis640": (480, 640),
    "dvs640": (480, 640),
}
DVS128_CHIPS = ("dvs128", "tmpdiff128")
V2_RECORD = np.dtype([("address", ">u4"), ("t", ">u4")])
V3_RECORD = np.dtype([("address", "<u4"), ("t", "<i4")])
V3_PACKET_HEADER = struct.Struct("<HHIIIIII")
V3_POLARITY_TYPE = 1


def open_aedat(path: Path, options: ReaderOptions) -> Decoder:
    """Open the AEDAT file `path` with the reader for its version, and the reader `options`."""
    with path.open("rb") as file:
        magic = re.match(rb"#!AER-DAT(\d\.\d)", file.read(12))
    if not magic:
        raise make_format_error("AEDAT", "it does not start with #!AER-DAT")
    readers = {"2.0": _open_v2, "3.1": _open_v3, "4.0": _open_v4}
    if (version := magic[1].decode()) not in readers:
        raise EventFormatError(f"AEDAT {version} is not supported", f"Convert it to AEDAT {', '.join(readers)}.")
    return readers[version](path, options)


def _parse_chip(header: str, key: str) -> tuple[str | None, str | None]:
    """Return the chip name on the header line `key`, and its key in `CHIP_SIZES`."""
    line = re.search(rf"(?im)^#\s*{key}:(.*)", header)
    chip_name = line[1].strip() if line else None
    return chip_name, next((chip for chip in CHIP_SIZES if chip in (chip_name or "").lower()), None)


def _open_v2(path: Path, options: ReaderOptions) -> Decoder:
    header, data_offset = read_text_header(path, b"#", b"#End Of ASCII Header")
    chip_name, chip_key = _parse_chip(header, "AEChip")
    if chip_name and re.search(r"(?i)multi|stereo|cochlea", chip_name):
        raise EventFormatError(
            f"the chip {chip_name} mixes several sensors", "Export one camera from jAER, or record AEDAT 4."
        )
    if chip_name and not chip_key:
        remedy = "DVS128, DVS240, DVS640 and DAVIS are supported. Convert it to AEDAT 4."
        raise EventFormatError(f"the addresses of the chip {chip_name} are unknown", remedy)
    chip = chip_key or _infer_chip(path, data_offset, options.sensor)
    height, width = CHIP_SIZES[chip]

    def iterate_chunks() -> Iterator[np.ndarray]:
        for block in iterate_records(path, data_offset, V2_RECORD):
            address = block["address"].astype(np.uint32)
            if chip in DVS128_CHIPS and (address >> 16).any():
                raise make_format_error("DVS128", "its addresses exceed 16 bits")
            is_event, x, y, p = _decode_v2_addresses(address, chip)
            # As in jAER, both axes are reversed relative to image coordinates.
            yield make_events(block["t"][is_event], width - 1 - x[is_event], height - 1 - y[is_event], p[is_event])

    return Decoder("AEDAT 2.0", (height, width), iterate_chunks, (1 << 32, 1 << 31))


def _decode_v2_addresses(address: np.ndarray, chip: str) -> tuple[np.ndarray, ...]:
    """Return a mask of the change events, and each record's x, y and polarity."""
    address = address.astype(np.int64)
    if chip in DVS128_CHIPS:
        return address >> 15 == 0, address >> 1 & 0x7F, address >> 8 & 0x7F, ~address & 1
    if chip == "dvs640":
        return address >> 31 == 0, address >> 1 & 0x3FF, address >> 11 & 0x3FF, address & 1
    return address & (1 << 31 | 1 << 10) == 0, address >> 12 & 0x3FF, address >> 22 & 0x1FF, address >> 11 & 1


def _infer_chip(path: Path, data_offset: int, sensor: Size | None) -> str:
    """Return the only chip that is consistent with the addresses. v2e writes no chip name."""
    address_bits, max_x, max_y = 0, 0, 0
    for block in iterate_records(path, data_offset, V2_RECORD):
        is_event, x, y, _ = _decode_v2_addresses(block["address"], "davis346")
        address_bits |= int(np.bitwise_or.reduce(block["address"][block["address"] >> 31 == 0], initial=0))
        max_x, max_y = max(max_x, x[is_event].max(initial=0)), max(max_y, y[is_event].max(initial=0))
    if address_bits < 1 << 16:
        return "dvs128"
    if address_bits < 1 << 20 and address_bits & 0x3FF:
        return "dvs640"
    if address_bits & 0x3F8:
        raise make_format_error("AEDAT 2", "no '# AEChip:' line names its chip, and its addresses fit no known chip")
    if address_bits & 0x7 and not address_bits & 1 << 10:
        raise EventFormatError(
            "the file has events of several cameras", "Export one camera from jAER, or record AEDAT 4."
        )
    for chip in ("davis240", "davis346", "davis640"):
        if CHIP_SIZES[chip] == (sensor or (max_y + 1, max_x + 1)):
            return chip
    # The events could also lie in a corner of a DAVIS640, but jAER names that chip in the header.
    if sensor is None and (max_x >= 240 or max_y >= 180) and max_x < 346 and max_y < 260:
        return "davis346"
    remedy = "Set data.sensor (--sensor) to [180, 240], [260, 346] or [480, 640]."
    raise EventFormatError("no '# AEChip:' line names its chip, and its events do not show the sensor's size", remedy)


def _open_v3(path: Path, options: ReaderOptions) -> Decoder:
    header, data_offset = read_text_header(path, b"#", b"#!END-HEADER")
    if "#!END-HEADER" not in header:
        raise make_truncation_error("within its header")
    if re.search(r"(?m)^#Format: *(?! |RAW)", header):
        raise EventFormatError("its packets are compressed", "Record with the format RAW, or convert it to AEDAT 4.")

    size = CHIP_SIZES.get(_parse_chip(header, r"Source \d+")[1] or "")

    def iterate_chunks() -> Iterator[np.ndarray]:
        file_size, sources = path.stat().st_size, set()
        with path.open("rb") as file:
            file.seek(data_offset)
            while packet_header := file.read(V3_PACKET_HEADER.size):
                if len(packet_header) < V3_PACKET_HEADER.size:
                    raise make_truncation_error("within a packet's header")
                header_fields = V3_PACKET_HEADER.unpack(packet_header)
                event_type, source, record_size, _, overflow_count, capacity, event_count, _ = header_fields
                next_offset = file.tell() + record_size * capacity
                if next_offset > file_size:
                    raise make_truncation_error("within a packet")
                if event_type == V3_POLARITY_TYPE:
                    sources.add(source)
                    if record_size != V3_RECORD.itemsize or event_count > capacity or len(sources) > 1:
                        raise make_format_error(
                            "single-camera AEDAT 3.1", f"see the packet that ends at byte {next_offset}"
                        )
                    block = np.frombuffer(file.read(record_size * event_count), V3_RECORD)
                    yield _decode_polarity_events(block, overflow_count, size)
                file.seek(next_offset)

    return Decoder("AEDAT 3.1", size, iterate_chunks)


def _decode_polarity_events(block: np.ndarray, overflow_count: int, size: Size | None) -> np.ndarray:
    block = block[block["address"] & 1 == 1]  # The camera's filters clear this bit to invalidate an event.
    address = block["address"]
    x, y = address >> 17, address >> 2 & 0x7FFF
    if size is None and max(x.max(initial=0), y.max(initial=0)) >= MAX_SENSOR_SIDE:
        raise make_format_error("AEDAT 3.1", "its events lie outside any sensor")
    return make_events(block["t"].astype(np.int64) + (overflow_count << 31), x, y, address >> 1 & 1)


def _open_v4(path: Path, options: ReaderOptions) -> Decoder:
    if options.camera and not options.camera.isdecimal():
        raise EventFormatError(
            "the streams of AEDAT 4 have numbers, not names", "Set data.camera (--camera) to one, as in 0."
        )
    track_id = int(options.camera) if options.camera else None
    return open_with_faery(path, "AEDAT 4.0", file_type="aedat", track_id=track_id)

"""Readers for Prophesee's DAT files and its RAW files in EVT 2.0, 2.1 and 3.0."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hybridc.data.events import EventFormatError, Size, make_events, make_truncation_error
from hybridc.data.formats.base import Decoder, iterate_records, make_format_error, read_text_header
from hybridc.data.formats.evt import TIME_HIGH, decode_evt2, decode_evt3, decode_evt21
from hybridc.data.formats.sensor_sizes import get_system_size
from hybridc.data.parsing.columns import ReaderOptions

DAT_RECORD = np.dtype([("t", "<u4"), ("address", "<u4")])
DAT_EVENT_TYPES = (0x00, 0x0C)
ENCODINGS = {"2.0": ("<u4", decode_evt2), "2.1": ("<u8", decode_evt21), "3.0": ("<u2", decode_evt3)}
BLOCK_WORDS = 1 << 16  # Small enough that the temporary arrays stay in the CPU cache.


def open_dat(path: Path, options: ReaderOptions) -> Decoder:
    """Open the DAT file `path`. The reader `options` do not apply."""
    header, data_offset = _read_header(path, "Prophesee DAT")
    with path.open("rb") as file:
        file.seek(data_offset)
        record_type = file.read(2)
    if len(record_type) < 2 or record_type.startswith(b"%"):
        raise make_truncation_error("within its header")
    if record_type[0] not in DAT_EVENT_TYPES or record_type[1] != DAT_RECORD.itemsize:
        raise make_format_error(
            "DAT change-event", f"its records are of type {record_type[0]} and {record_type[1]} bytes long"
        )
    version = re.search(r"(?im)^% version (\d+)", header)
    # Only version 2 sets bit 28, which is its polarity bit.
    if not version and not any(
        (block["address"] >> 28 == 1).any() for block in iterate_records(path, data_offset + 2, DAT_RECORD)
    ):
        remedy = "Add the line '% Version 2' to it, or '% Version 1' if x and y take 9 and 8 bits."
        raise EventFormatError("its header has no '% Version' line, so the layout of its addresses is unknown", remedy)
    x_bits, y_bits = (9, 8) if version and version[1] in ("0", "1") else (14, 14)

    def iterate_chunks() -> Iterator[np.ndarray]:
        for block in iterate_records(path, data_offset + 2, DAT_RECORD):
            address = block["address"]
            x, y = address & (1 << x_bits) - 1, address >> x_bits & (1 << y_bits) - 1
            yield make_events(block["t"], x, y, address >> x_bits + y_bits != 0)

    return Decoder("Prophesee DAT", _parse_sensor_size(header), iterate_chunks, (1 << 32,))


def open_raw(path: Path, options: ReaderOptions) -> Decoder:
    """Open the RAW file `path`. Of the reader `options`, only `infer_sensor` applies."""
    header, data_offset = _read_header(path, "Prophesee RAW")
    match = re.search(r"(?im)^% (?:evt |format evt)(\d)\.?(\d?)", header)
    encoding = f"{match[1]}.{match[2] or 0}" if match else ""
    if encoding not in ENCODINGS:
        cause = f"its encoding is EVT {encoding}" if match else "its header names no encoding"
        remedy = "EVT 2.0, 2.1 and 3.0 are supported, with a header line such as '% evt 3.0'. Convert it to DAT."
        raise EventFormatError(cause, remedy)
    word_dtype, decode = ENCODINGS[encoding]

    def iterate_blocks() -> Iterator[np.ndarray]:
        return iterate_records(path, data_offset, np.dtype(word_dtype), BLOCK_WORDS)

    is_swapped = encoding == "2.1" and _has_swapped_halves(header, next(iterate_blocks(), np.empty(0, word_dtype)))

    def iterate_chunks() -> Iterator[np.ndarray]:
        has_timestamps = False
        blocks = (words << 32 | words >> 32 for words in iterate_blocks()) if is_swapped else iterate_blocks()
        for events in decode(blocks):
            has_timestamps = True
            yield events
        if not has_timestamps and path.stat().st_size > data_offset:
            raise make_format_error(f"EVT {encoding}", "it has no timestamps")

    size = _parse_sensor_size(header) or (None if options.infer_sensor is False else get_system_size(header))
    return Decoder(f"EVT {encoding.removesuffix('.0')}", size, iterate_chunks, (1 << 34,))


def _has_swapped_halves(header: str, words: np.ndarray) -> bool:
    """Return whether the upper half of each EVT 2.1 word comes first, as in older cameras.

    If `header` specifies no endianness, the result depends on which half of the TIME_HIGH words is zero.
    """
    if match := re.search(r"(?i)endianness[ =](\w+)", header):
        return match[1].lower() == "legacy"
    upper, lower = words >> 32, words & 0xFFFFFFFF
    return bool(((lower >> 28 == TIME_HIGH) & (upper == 0)).sum() > ((upper >> 28 == TIME_HIGH) & (lower == 0)).sum())


def _read_header(path: Path, format_name: str) -> tuple[str, int]:
    header, data_offset = read_text_header(path, b"%", b"% end")
    if not header:
        raise make_format_error(format_name, "it has no header of lines that start with %")
    return header, data_offset


def _parse_sensor_size(header: str) -> Size | None:
    if geometry := re.search(r"(?im)^% geometry (\d{1,9})x(\d{1,9})", header):
        return int(geometry[2]), int(geometry[1])
    height, width = (re.search(rf"(?i)\b{side}[ =](\d{{1,9}})", header) for side in ("height", "width"))
    return (int(height[1]), int(width[1])) if height and width else None

"""Events in arrays, in memory or in a file: structured, N x 4, 4 x N, one array per column, or a dense raster.

Only one chunk of an array is read at a time.
"""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridc.data.events import CHUNK_EVENTS, EVENTS, EventFormatError, Size, join_events
from hybridc.data.formats.base import Decoder, LazyArray, select_camera_path
from hybridc.data.formats.cameras import get_camera_mask, select_camera_id
from hybridc.data.formats.rasters import get_raster_size, iterate_raster_chunks
from hybridc.data.formats.sensor_sizes import find_size_in_scalars
from hybridc.data.parsing.columns import (
    Header,
    ReaderOptions,
    TableDecoder,
    find_column_roles,
    parse_header,
    require_header,
)
from hybridc.data.parsing.timestamps import WORD_PERIODS_US, sort_by_time, unwrap_timestamps

Arrays = Mapping[str, LazyArray]
"""Arrays by their paths within a file, such as events/t."""
LAYOUT_REMEDY = (
    "Events are N x 4, or columns named t, x, y and p. For other columns set data.columns (--columns), "
    "and for a dense raster data.raster (--raster)."
)


@dataclass(frozen=True)
class EventTable:
    """The location and layout of the events among a file's arrays."""

    name: str
    """The path of its array, or of the group that contains its columns."""
    array_paths: tuple[str, ...]
    """The path of its array, or those of its columns in the header's order."""
    header: Header | None
    size: Size | None = None
    offset_us: int = 0
    camera_path: str | None = None
    """The path of the camera column, if it is a separate array."""
    camera_id: str | None = None
    """Only the rows with this value in the camera column are read."""

    def iterate_chunks(self, get_arrays: Callable[[], Arrays], table_decoder: TableDecoder) -> Iterator[np.ndarray]:
        """Yield the table's events as `EVENTS` arrays.

        Args:
            get_arrays: Returns the file's arrays. It is called for each chunk.
            table_decoder: The decoder for the columns.
        """
        first_array = get_arrays()[self.array_paths[0]]
        if self.header:
            event_count = max(math.prod(get_arrays()[path].shape) for path in self.array_paths)
        else:
            event_count = first_array.shape[first_array.shape[-1] != len(table_decoder.order or "txyp")]
        for start in range(0, event_count, CHUNK_EVENTS):
            rows = slice(start, start + CHUNK_EVENTS)
            columns = self._read_columns(get_arrays(), rows, event_count)
            if self.camera_id is not None:
                mask = get_camera_mask(self._read_camera_column(get_arrays(), rows), self.camera_id)
                # `table_decoder` rejects columns of unequal length.
                columns = [column[mask] if len(column) == len(mask) else column for column in columns]
            events = table_decoder(columns)
            events["t"] += self.offset_us
            yield events

    def select_camera(self, arrays: Arrays, options: ReaderOptions) -> "EventTable":
        """Return this table restricted to `options.camera`, if it has a camera column in `arrays`."""
        if self.header is None or self.header.camera_index is None:
            return self
        starts = range(0, arrays[self.array_paths[0]].size, CHUNK_EVENTS)
        chunks = (self._read_camera_column(arrays, slice(start, start + CHUNK_EVENTS)) for start in starts)
        return replace(self, camera_id=select_camera_id(chunks, options))

    def _read_camera_column(self, arrays: Arrays, rows: slice) -> np.ndarray:
        assert self.header
        column = _slice_vector(arrays[self.camera_path or self.array_paths[0]], rows)
        return column if self.camera_path else column[column.dtype.names[self.header.camera_index]]

    def _read_columns(self, arrays: Arrays, rows: slice, event_count: int) -> list[np.ndarray]:
        array = arrays[self.array_paths[0]]
        if self.header is None:
            return list(array[rows].T if array.shape[0] == event_count else array[:, rows])
        if len(self.array_paths) > 1:
            return [_slice_vector(arrays[path], rows) for path in self.array_paths]
        block = _slice_vector(array, rows)
        return [block[block.dtype.names[index]] for index in self.header.column_indices]


def _is_vector(array: LazyArray) -> bool:
    """Return whether `array` is one-dimensional, or N x 1 or 1 x N as in MATLAB."""
    return len(array.shape) < 2 or (len(array.shape) == 2 and 1 in array.shape)


def _slice_vector(vector: LazyArray, rows: slice) -> LazyArray:
    if len(vector.shape) == 2 and vector.shape[0] == 1:
        return vector[0, rows]
    return (vector[rows] if vector.shape else vector[...]).reshape(-1)


def find_table(arrays: Arrays, options: ReaderOptions) -> EventTable:
    """Locate the events among a file's arrays, which may include frames, triggers, calibration and other cameras.

    Args:
        arrays: The file's arrays.
        options: The reader options.
    """
    tables, groups = [], defaultdict(list)
    for path, array in arrays.items():
        if array.dtype.names:
            header = parse_header(array.dtype.names) if len(arrays) > 1 else require_header(array.dtype.names, options)
            if header and _is_vector(array):
                tables.append(EventTable(path, (path,), header))
            continue
        if len(array.shape) == 2 and len(options.columns or "txyp") in array.shape:
            tables.append(EventTable(path, (path,), None))
        if _is_vector(array):
            groups[posixpath.dirname(path)].append(path)
    for group, paths in groups.items():
        roles = find_column_roles([posixpath.basename(path) for path in paths])
        if "t" in roles:
            event_count = math.prod(arrays[paths[roles["t"]]].shape)
            columns = [path for i, path in enumerate(paths) if i in roles.values() or arrays[path].size == event_count]
            if header := parse_header([posixpath.basename(path) for path in columns]):
                array_paths = tuple(columns[index] for index in header.column_indices)
                camera_path = None if header.camera_index is None else columns[header.camera_index]
                tables.append(EventTable(group, array_paths, header, camera_path=camera_path))
    if not tables:
        verb = "contain" if len(arrays) > 1 else "contains"
        raise EventFormatError(f"{_describe_arrays(arrays)} {verb} no events", LAYOUT_REMEDY)

    def score_table(table: EventTable) -> int:
        if table.header:
            return len(table.header.order)
        return 4 if re.search(r"(?i)events?$", table.name) else 0

    best_score = max(map(score_table, tables))
    best_tables = {table.name: table for table in tables if score_table(table) == best_score}
    # With a camera column, `camera` selects rows of the only table.
    first_table = next(iter(best_tables.values()))
    selects_rows = len(best_tables) == 1 and first_table.header and first_table.header.camera_index is not None
    table = first_table if selects_rows else best_tables[select_camera_path(list(best_tables), options.camera)]
    return _apply_dataset_metadata(table.select_camera(arrays, options), arrays)


def _describe_arrays(arrays: Arrays) -> str:
    descriptions = [f"{path or 'an array'} of shape {array.shape}" for path, array in list(arrays.items())[:8]]
    return (", ".join(descriptions) or "the file") + (", ..." if len(arrays) > len(descriptions) else "")


def _apply_dataset_metadata(table: EventTable, arrays: Arrays) -> EventTable:
    """Apply the sensor size, time offset and time unit that published datasets store next to their events."""

    def read_integers(path: str, count: int) -> list[int] | None:
        array = arrays.get(path)
        if array is None or array.size != count or array.dtype.kind not in "iuf":
            return None
        values = np.ravel(array[...])
        return [int(value) for value in values] if (np.abs(values.astype(float)) < 2.0**61).all() else None

    if resolution := read_integers(f"{table.name}/calib/resolution", 2):  # M3ED
        table = replace(table, size=(resolution[1], resolution[0]))
    if offset := read_integers(posixpath.join(posixpath.dirname(table.name), "t_offset"), 1):  # DSEC
        table = replace(table, offset_us=offset[0])
    is_in_microseconds = table.name == "CD/events" or "ms_to_idx" in arrays or f"{table.name}/ms_map_idx" in arrays
    if table.header and is_in_microseconds and arrays[table.array_paths[0]].dtype.kind != "f":
        table = replace(table, header=replace(table.header, time_name=f"{table.header.time_name} us"))
    return table


def _find_raster(arrays: Arrays, options: ReaderOptions) -> str | None:
    if options.raster is None:
        return None
    paths = [path for path, array in arrays.items() if len(array.shape) == len(options.raster.axes)]
    if not paths:
        cause = f"data.raster has the axes {options.raster.axes}, but there is only {_describe_arrays(arrays)}"
        raise EventFormatError(cause, "Specify one letter of t, x, y and p for each axis.")
    return select_camera_path(paths, options.camera)


def build_array_decoder(
    format_name: str,
    open_arrays: Callable[[], AbstractContextManager[Callable[[], Arrays]]],
    options: ReaderOptions,
    size: Size | None = None,
    attributes: Arrays | None = None,
) -> Decoder:
    """Build the decoder of a file of arrays.

    Args:
        format_name: The file format.
        open_arrays: Opens the file, and yields a function that returns its arrays. That function is called for each
            chunk.
        options: The reader options.
        size: The sensor size that the file specifies.
        attributes: The attributes of an HDF5 file's groups and datasets, by path.
    """
    with open_arrays() as get_arrays:
        if (path := _find_raster(get_arrays(), options)) is not None and (raster := options.raster):

            def iterate_raster_events() -> Iterator[np.ndarray]:
                with open_arrays() as get_arrays:
                    yield from iterate_raster_chunks(lambda: get_arrays()[path], raster)

            raster_size = get_raster_size(get_arrays()[path].shape, raster)
            return Decoder(f"{format_name} raster", raster_size, iterate_raster_events)
        table = find_table(get_arrays(), options)
        size = table.size or size
        if size is None and options.infer_sensor is not False:
            size = find_size_in_scalars({**(attributes or {}), **get_arrays()}, table.name)
    table_decoder = TableDecoder(options, table.header, size)

    def iterate_chunks() -> Iterator[np.ndarray]:
        with open_arrays() as get_arrays:
            yield from table.iterate_chunks(get_arrays, table_decoder)

    return Decoder(format_name, size, iterate_chunks, WORD_PERIODS_US, table_decoder)


def convert_to_events(source: Any, options: ReaderOptions) -> np.ndarray:
    """Return a validated copy of in-memory events as an `EVENTS` array, sorted by time.

    Args:
        source: A structured array, an array of shape (events, 4) or (4, events), a mapping of columns, or a dense
            raster.
        options: The reader options.
    """
    if hasattr(source, "keys"):
        names = list(source.keys())
        arrays = {str(name): np.asarray(source[name]) for name in names}
    else:
        arrays = {"": np.asarray(source)}
        if arrays[""].shape == (0,):
            return np.empty(0, EVENTS)
        if arrays[""].dtype == EVENTS:
            options = ReaderOptions("us")  # Already decoded: the options describe its source file.
    if (path := _find_raster(arrays, options)) is not None and options.raster:
        return join_events(list(iterate_raster_chunks(lambda: arrays[path], options.raster)))
    table = find_table(arrays, options)
    chunks = table.iterate_chunks(lambda: arrays, TableDecoder(options, table.header, is_packet=True))
    return sort_by_time(join_events(list(unwrap_timestamps(chunks, WORD_PERIODS_US))))

"""Readers for event file formats. Each yields chunks, so that a recording of any length is read in constant memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hybridc.data.events import (
    CHUNK_EVENTS,
    EventFormatError,
    Size,
    attach_file_context,
    attach_sensor_size,
    join_events,
)
from hybridc.data.formats import aedat, arrays, event_stream, nmnist, prophesee, ros, text
from hybridc.data.formats.base import Decoder
from hybridc.data.parsing.columns import MAX_OUTLIER_FRACTION, ReaderOptions
from hybridc.data.parsing.timestamps import sort_chunks, unwrap_timestamps

READERS: dict[str, Callable[[Path, ReaderOptions], Decoder]] = {
    ".bin": nmnist.open_bin,
    ".bs1": nmnist.open_slayer,
    ".bs2": nmnist.open_slayer,
    ".dat": prophesee.open_dat,
    ".raw": prophesee.open_raw,
    ".aedat": aedat.open_aedat,
    ".aedat2": aedat.open_aedat,
    ".aedat4": aedat.open_aedat,
    ".es": event_stream.open_es,
    ".txt": text.open_text_table,
    ".csv": text.open_text_table,
    ".tsv": text.open_text_table,
    ".npy": arrays.open_npy,
    ".npz": arrays.open_npz,
    ".h5": arrays.open_hdf5,
    ".hdf5": arrays.open_hdf5,
    ".mat": arrays.open_mat,
    ".bag": ros.open_bag,
    ".db3": ros.open_bag,
    ".mcap": ros.open_bag,
}


@dataclass
class Recording:
    """An open recording file."""

    name: str
    decoder: Decoder
    outlier_count: int = 0
    """The number of events that the latest pass dropped because they are outside the file's sensor size."""

    @classmethod
    def open(cls, path: str | PathLike[str], options: ReaderOptions) -> "Recording":
        """Open a recording with the reader for its file extension.

        Args:
            path: A file, or the directory of a ROS 2 bag.
            options: Settings for ambiguous files.
        """
        path = Path(path)
        with attach_file_context(path):
            if not path.is_file():
                if ros.is_bag_directory(path):
                    return cls(str(path), ros.open_bag(path, options))
                raise EventFormatError(
                    "the path is a directory" if path.is_dir() else "no such file", "Specify a recording file."
                )
            if (reader := READERS.get(path.suffix.lower())) is None:
                raise EventFormatError("unknown file format", f"Recordings end in {', '.join(READERS)}.")
            if not path.stat().st_size:
                raise EventFormatError("the file is empty", "Copy or export it again, or remove it.")
            return cls(str(path), reader(path, options))

    @property
    def size(self) -> Size | None:
        """The sensor's height and width, if the file specifies them."""
        return self.decoder.size

    @property
    def time_unit(self) -> str | None:
        """The unit of the file's times. For text and arrays it may be None until events have been read."""
        return self.decoder.table_decoder.unit if self.decoder.table_decoder else "us"

    @property
    def columns(self) -> str | None:
        """The roles of the columns of text and arrays, such as txyp, once events have been read."""
        return self.decoder.table_decoder.order if self.decoder.table_decoder else None

    def chunks(self, buffer_size: float = CHUNK_EVENTS) -> Iterator[np.ndarray]:
        """Yield non-empty `EVENTS` arrays in time order. Each call reads the file from its start.

        Args:
            buffer_size: The minimum number of events to buffer for sorting.
        """
        with attach_file_context(self.name):
            unwrapped_chunks = unwrap_timestamps(self._filter_outliers(), self.decoder.wrap_periods_us)
            yield from sort_chunks(unwrapped_chunks, buffer_size)

    def read(self) -> np.ndarray:
        """Return all events in time order, as an `EVENTS` array that carries the sensor size."""
        return attach_sensor_size(join_events(list(self.chunks(buffer_size=math.inf))), self.size)

    def _filter_outliers(self) -> Iterator[np.ndarray]:
        self.outlier_count = event_count = 0
        if table_decoder := self.decoder.table_decoder:
            table_decoder.outlier_count = 0
        for events in self.decoder.iterate_chunks():
            event_count += len(events)
            if self.size:
                height, width = self.size
                x, y = events["x"].astype(np.uint16), events["y"].astype(np.uint16)
                if x.max(initial=0) >= width or y.max(initial=0) >= height:
                    is_outside = (x >= width) | (y >= height)
                    self.outlier_count += int(is_outside.sum())
                    if self.outlier_count > 1 + MAX_OUTLIER_FRACTION * event_count or self.outlier_count == event_count:
                        description = f"events reach x = {x.max()} and y = {y.max()}"
                        cause = f"{description}, outside {width}x{height} (width x height)"
                        raise EventFormatError(cause, "The file contradicts its own header. Export it again.")
                    events = events[~is_outside]
            yield events
        self.outlier_count += table_decoder.outlier_count if table_decoder else 0


def open_recording(
    path: str | PathLike[str],
    time_unit: str | None = None,
    columns: str | None = None,
    *,
    camera: str | None = None,
    sensor: Size | None = None,
    raster: tuple[str, float] | None = None,
) -> Recording:
    """Open a recording for reading in chunks. Each option has the meaning of the `data` field of the same name.

    Args:
        path: A file, or the directory of a ROS 2 bag.
        time_unit: "s", "ms", "us" or "ns".
        columns: The column order, such as "xytp".
        camera: A part of a path or topic, such as "left", or an ID in a camera column.
        sensor: The sensor's height and width.
        raster: A dense array's axes and its step in ms, such as ("tx", 5).
    """
    return Recording.open(path, ReaderOptions.from_arguments(time_unit, columns, camera, sensor, raster))


def read_events(
    path: str | PathLike[str], time_unit: str | None = None, columns: str | None = None, **options: Any
) -> np.ndarray:
    """Read all events of a recording.

    Args:
        path: A file, or the directory of a ROS 2 bag.
        time_unit: As in `open_recording`.
        columns: As in `open_recording`.
        options: The keyword arguments of `open_recording`.

    Returns:
        A structured array of shape (events,), sorted by time, with t (µs on the file's clock), x and y (from the top
        left) and p (1 is ON).
    """
    return open_recording(path, time_unit, columns, **options).read()

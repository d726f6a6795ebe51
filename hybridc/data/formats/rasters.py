"""Conversion of dense rasters of spike counts to events. Each spike is placed in the middle of its step."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from hybridc.data.events import EventFormatError, Size, make_events
from hybridc.data.formats.base import LazyArray
from hybridc.data.parsing.time_units import is_integral
from hybridc.spec.data import MAX_SENSOR_SIDE, RasterSpec

CHUNK_VALUES = 1 << 22
MAX_COUNT = 255


def get_raster_size(shape: tuple[int, ...], raster: RasterSpec) -> Size:
    """Return the height and width of an array of this `shape`, whose axes `raster` names."""
    axis_lengths = dict(zip(raster.axes, shape, strict=True))
    size = axis_lengths.get("y", 1), axis_lengths["x"]
    if axis_lengths.get("p", 1) > 2 or max(size) > MAX_SENSOR_SIDE:
        cause = f"a raster of shape {shape} cannot have the axes {raster.axes}"
        remedy = f"p has at most 2 values, and x and y at most {MAX_SENSOR_SIDE}. Check data.raster."
        raise EventFormatError(cause, remedy)
    return size


def iterate_raster_chunks(get_array: Callable[[], LazyArray], raster: RasterSpec) -> Iterator[np.ndarray]:
    """Yield a raster's spikes as `EVENTS` arrays.

    Args:
        get_array: Returns the array, with the axes of `raster`. It is called for each chunk.
        raster: The axis order and step duration.
    """
    shape, time_axis = get_array().shape, raster.axes.index("t")
    chunk_step_count = max(1, CHUNK_VALUES // max(1, math.prod(get_raster_size(shape, raster))))
    has_polarity = "p" in raster.axes and shape[raster.axes.index("p")] == 2
    for start in range(0, shape[time_axis], chunk_step_count):
        chunk_slices = (*[slice(None)] * time_axis, slice(start, start + chunk_step_count))
        block = np.moveaxis(get_array()[chunk_slices], time_axis, 0)
        if block.dtype.kind not in "biuf":
            raise EventFormatError("the raster is not numeric", "Unset data.raster for lists of events.")
        nonzero_indices = np.unravel_index(np.flatnonzero(block != 0), block.shape)
        counts = block[nonzero_indices]
        if not (is_valid := (counts > 0) & (counts <= np.int64(MAX_COUNT)) & is_integral(counts)).all():
            remedy = f"A raster contains spike counts from 0 to {MAX_COUNT}. Unset data.raster for lists of events."
            raise EventFormatError(f"the raster contains the value {counts[is_valid.argmin()]}", remedy)
        indices_by_axis = dict(zip("t" + raster.axes.replace("t", ""), nonzero_indices, strict=True))
        t = np.floor((start + indices_by_axis["t"] + 0.5) * raster.dt_ms * 1000)
        events = make_events(
            t,
            indices_by_axis["x"],
            indices_by_axis.get("y", np.zeros_like(t)),
            indices_by_axis["p"] if has_polarity else t >= 0,
        )
        yield events.repeat(counts.astype(np.int64))

"""Alignment of time steps to rasters and frames, so that every step spans the same integer number of timestamps."""

import math

import numpy as np

from hybridc.data.datasets.catalog import Catalog
from hybridc.data.events import CHUNK_EVENTS
from hybridc.spec.data import RasterSpec

MICROSECOND_MS = 0.001
MAX_SAMPLED_RECORDINGS = 8


def detect_time_resolution_ms(catalog: Catalog, raster: RasterSpec | None) -> float:
    """Return the greatest common divisor of the inter-event intervals, estimated from a subset of the recordings.

    Args:
        catalog: The dataset.
        raster: The value of `data.raster`. If it is set, its `dt_ms` is returned and no recording is read.
    """
    if raster:
        return raster.dt_ms
    entries, divisor_us = catalog.entries, 0
    for entry in entries[:: math.ceil(len(entries) / MAX_SAMPLED_RECORDINGS)]:
        if (events := next(iter(catalog.read_recording(entry).iterate_chunks(CHUNK_EVENTS)), None)) is not None:
            intervals_us = np.diff(events["t"])
            divisor_us = math.gcd(divisor_us, int(np.gcd.reduce(intervals_us)))
        if divisor_us == 1:
            break
    return max(divisor_us, 1) / 1000


def align_steps(duration_ms: float, max_steps: int, resolution_ms: float) -> tuple[int, float]:
    """Return `(steps, dt_ms)` with the smallest `dt_ms` that satisfies the constraints.

    Args:
        duration_ms: The minimum of `steps * dt_ms`.
        max_steps: The maximum of `steps`.
        resolution_ms: `dt_ms` is a multiple of this.
    """
    dt_ms = math.ceil(round(duration_ms / max_steps / resolution_ms, 9)) * resolution_ms
    return math.ceil(round(duration_ms / dt_ms, 9)), dt_ms

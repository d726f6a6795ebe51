"""Detection of bursts: short peaks of the event rate whose events are independent and uniform over the sensor.

A high rate alone does not imply noise, since downsampling, cropping and frames all raise it.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hybridc.data.events import join_events

BIN_US = 1000
MIN_BIN_EVENTS = 100
MIN_RATE_RATIO = 8
PEAK_FRACTION = 0.25  # Each bin of a peak has at least this fraction of the highest bin's count.
MAX_BURST_US = 100_000
MIN_BURST_EVENTS = 4096
MIN_EVENTS_PER_PIXEL = 0.5
MIN_SIDE = 8  # With fewer rows or columns, signal can be uniform too.
MAX_SIGNAL_FRACTION = 1 / MIN_RATE_RATIO  # The fraction of a burst's events that may be non-uniform.
# A change of illumination is nearly uniform too, but has one polarity at a time. The unipolar limits are stricter.
MIN_POLARITY_CHANGES = 0.45  # The fraction of consecutive events that differ in polarity; 0.5 if it is random.
MIN_UNIPOLAR_EVENTS = 1 << 15
MAX_UNIPOLAR_SIGNAL_FRACTION = 1 / 64
MIN_UNIFORM_FRACTION = 0.75  # The fraction of a burst's events in bins that are individually uniform.
MIN_COVERED_FRACTION = 0.98  # The fraction of non-burst events inside the burst's bounding box.
STRAY_FRACTION = 0.001  # The fraction of a burst's events beyond each side of its bounding box.
TILE_EVENTS = 64  # The expected event count of a tile in the uniformity test.
COARSE_TILES = 4  # The number of tiles along each axis of the coarse grid.
POISSON_DEVIATION = math.sqrt(2 / math.pi)  # The mean absolute deviation of Poisson counts over sqrt(mean).
MIN_RANDOM_DEVIATION = 0.45  # The minimum of that ratio for counts to be considered random.
MAX_DEFICIT_SIGMAS = 5


class _BoundingBox(NamedTuple):
    x: int
    y: int
    width: int
    height: int


def find_bursts(events: np.ndarray, times: np.ndarray) -> np.ndarray | None:
    """Return a boolean mask of the events in bursts, or None if there is no burst.

    Args:
        events: An `EVENTS` array in time order, of shape (events,).
        times: A contiguous copy of `events["t"]`.
    """
    if len(events) < MIN_BURST_EVENTS:
        return None
    bounds = times.searchsorted(np.arange(times[0], times[-1] + BIN_US + 1, BIN_US))
    counts = np.diff(bounds)
    if counts.max() < MIN_BIN_EVENTS:
        return None
    in_burst = np.zeros(len(events), bool)
    for first_bin, stop_bin in _find_rate_peaks(counts):
        start, stop = bounds[first_bin], bounds[stop_bin]
        box = _compute_bounding_box(events[start:stop])
        if not _is_poisson_noise(events[start:stop], box) or not _covers_events(box, events[:start], events[stop:]):
            continue
        # An edge that sweeps the sensor is uniform in total, but not in any one bin.
        bins = [events[low:high] for low, high in pairwise(bounds[first_bin : stop_bin + 1])]
        is_uniform = [len(bin_events) > 0 and _is_uniform(_count_by_tile(bin_events, box)) for bin_events in bins]
        if (is_noise := np.repeat(is_uniform, counts[first_bin:stop_bin])).mean() >= MIN_UNIFORM_FRACTION:
            in_burst[start:stop] = is_noise
    return in_burst if in_burst.any() and not in_burst.all() else None


def _find_rate_peaks(counts: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) bins of each short range with at least `MIN_RATE_RATIO` times the typical count."""
    min_peak_count = max(MIN_BIN_EVENTS, MIN_RATE_RATIO * float(np.quantile(counts, 0.25)))
    candidates = np.flatnonzero(counts >= min_peak_count)
    order = np.argsort(-counts[candidates], kind="stable")
    padded_counts, is_visited = np.pad(counts, 1), np.zeros(len(counts), bool)
    for peak in candidates[order].tolist():
        if is_visited[peak]:
            continue
        is_high = (counts >= PEAK_FRACTION * counts[peak]) & ~is_visited
        # In frame-based data, a peak's range continues over the empty bins between frames.
        is_frame = padded_counts[peak] == padded_counts[peak + 2] == 0
        is_break: np.ndarray = ~is_high & (counts > 0) if is_frame else ~is_high
        breaks = np.flatnonzero(np.pad(is_break, 1, constant_values=True)) - 1
        previous_break, next_break = breaks[breaks.searchsorted(peak) - 1 :][:2]
        peak_bins = previous_break + 1 + np.flatnonzero(is_high[previous_break + 1 : next_break])
        start, stop = int(peak_bins[0]), int(peak_bins[-1]) + 1
        is_visited[start:stop] = True
        event_count, bin_count = int(counts[start:stop].sum()), stop - start
        if event_count < MIN_BURST_EVENTS or bin_count * BIN_US >= MAX_BURST_US:
            continue
        baseline_counts = np.delete(counts, slice(start, stop))
        if is_frame and len(peak_bins) > np.count_nonzero(baseline_counts):
            continue  # Too few frames remain for a baseline: the first and last are often incomplete.
        min_event_count = MIN_RATE_RATIO * _estimate_typical_count(baseline_counts, bin_count)
        if 0 < min_event_count <= event_count:
            # A burst may begin and end within the adjacent bins.
            min_bin_events = max(min_event_count / bin_count, 1)
            start -= int(padded_counts[start] >= min_bin_events)
            stop += int(padded_counts[stop + 1] >= min_bin_events)
            yield start, stop


def _estimate_typical_count(counts: np.ndarray, length: int) -> float:
    """Return the median count of the non-empty ranges of `length` bins, or 0 if all are empty."""
    if not counts.any():
        return 0
    window = min(length, len(counts))
    totals = np.convolve(counts, np.ones(window), "valid")
    return float(np.median(totals[totals > 0])) * length / window


def _compute_bounding_box(events: np.ndarray) -> _BoundingBox:
    """Return the events' bounding box without its last row and column, which downsampling may leave incomplete."""
    (left, right), (top, bottom) = (
        np.quantile(events[axis], [STRAY_FRACTION, 1 - STRAY_FRACTION], method="nearest").tolist() for axis in "xy"
    )
    return _BoundingBox(left, top, right - left, bottom - top)


def _covers_events(box: _BoundingBox, preceding_events: np.ndarray, following_events: np.ndarray) -> bool:
    """Return whether `box` contains nearly all other events. A smaller uniform patch is an object, not noise."""
    events = join_events([preceding_events, following_events])
    is_inside = np.ones(len(events), bool)
    for axis, start, length in ("x", box.x, box.width), ("y", box.y, box.height):
        margin = int(4 * STRAY_FRACTION * length)
        is_inside &= (events[axis] >= start - margin) & (events[axis] <= start + length + margin)
    return bool(np.count_nonzero(is_inside) >= MIN_COVERED_FRACTION * len(events) > 0)


def _is_poisson_noise(events: np.ndarray, box: _BoundingBox) -> bool:
    if min(box.width, box.height) + 1 < MIN_SIDE or len(events) < MIN_EVENTS_PER_PIXEL * box.width * box.height:
        return False
    tile_counts = _count_by_tile(events, box)
    if not _is_uniform(tile_counts) or not _has_random_variation(tile_counts):
        return False
    # Signal only adds to noise, so a tile far below the noise level is part of a scene.
    noise_level = (1 - MAX_SIGNAL_FRACTION) * tile_counts.mean()
    if tile_counts.min() < noise_level - MAX_DEFICIT_SIGMAS * math.sqrt(noise_level):
        return False
    polarities = events["p"]
    is_change: np.ndarray = polarities[1:] != polarities[:-1]
    if is_change.mean() >= MIN_POLARITY_CHANGES:
        subsets = (events.compress(polarities == polarity) for polarity in (0, 1))
        return all(_is_uniform_at_all_scales(subset, box, MAX_SIGNAL_FRACTION) for subset in subsets)
    return len(events) >= MIN_UNIPOLAR_EVENTS and _is_uniform_at_all_scales(events, box, MAX_UNIPOLAR_SIGNAL_FRACTION)


def _is_uniform_at_all_scales(events: np.ndarray, box: _BoundingBox, signal_fraction: float) -> bool:
    # Tiles average out a fine texture, which leaves more pixels without events than noise does.
    pixel_counts = _count_in_grid(events, box, 1, 1)
    expected_active_fraction = 1 - math.exp(-(1 - signal_fraction) * pixel_counts.mean())
    # Large tiles have less sampling error, and so reveal a smooth gradient.
    coarse_counts = _count_in_grid(events, box, box.width // COARSE_TILES, box.height // COARSE_TILES)
    return (
        bool(np.count_nonzero(pixel_counts) >= 0.95 * expected_active_fraction * pixel_counts.size)
        and _is_uniform(_count_by_tile(events, box), signal_fraction)
        and _is_uniform(coarse_counts, signal_fraction)
    )


def _count_by_tile(events: np.ndarray, box: _BoundingBox) -> np.ndarray:
    """Return the event counts of a grid of at least 2x2 tiles, with about `TILE_EVENTS` events per tile."""
    side = math.ceil(math.sqrt(TILE_EVENTS * box.width * box.height / len(events)))
    return _count_in_grid(events, box, min(side, box.width // 2), min(side, box.height // 2))


def _count_in_grid(events: np.ndarray, box: _BoundingBox, tile_width: int, tile_height: int) -> np.ndarray:
    """Return the (rows, columns) event counts of the complete tiles that fit into `box`."""
    column_count, row_count = box.width // tile_width, box.height // tile_height
    columns = (events["x"].astype(np.int32) - box.x) // tile_width
    rows = (events["y"].astype(np.int32) - box.y) // tile_height
    is_inside = (columns >= 0) & (columns < column_count) & (rows >= 0) & (rows < row_count)
    counts = np.bincount((rows * column_count + columns)[is_inside], minlength=row_count * column_count)
    return counts.reshape(row_count, column_count)


def _has_random_variation(counts: np.ndarray) -> bool:
    """Return whether `counts` vary as those of independent events do. A flash gives each pixel the same count.

    Variation by row and by column is excluded, since rescaling by a fractional factor causes it.
    """
    expected_counts = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    residuals: np.ndarray = np.abs(counts - expected_counts)
    return bool(residuals.mean() >= MIN_RANDOM_DEVIATION * math.sqrt(counts.mean()))


def _is_uniform(counts: np.ndarray, signal_fraction: float = MAX_SIGNAL_FRACTION) -> bool:
    """Return whether `counts` deviate no more than Poisson counts do with `signal_fraction` of other events added."""
    median = float(np.median(counts))
    tolerance = 1 + 2 / math.sqrt(counts.size)  # Allow for the sampling error of the deviation.
    limit = tolerance * POISSON_DEVIATION * math.sqrt(median) + signal_fraction * median
    deviations: np.ndarray = np.abs(counts - median)
    return bool(deviations.mean() < limit)

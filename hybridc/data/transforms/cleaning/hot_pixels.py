"""Detection of hot pixels: isolated camera pixels that fire at a high, constant rate regardless of the scene."""

import math

import numpy as np

from hybridc.data.parsing.timestamps import SECOND_US
from hybridc.data.transforms.cleaning.common import (
    ROW_STRIDE,
    compute_neighbor_ratios,
    compute_pixel_ids,
    count_distinct,
    find_frequent_pixels,
)

MIN_EVENTS = 30
MIN_RATE_HZ = 250
MIN_NEIGHBOR_RATIO = 8
# In a shorter segment, a small moving object may stay within one pixel, so the required ratio rises in proportion.
FULL_EVIDENCE_US = 30_000
MIN_SIDE = 12  # Touch and audio sensors are narrower, and their adjacent channels are independent.
MAX_HOT_FRACTION = 0.25  # If a larger fraction of the active pixels is isolated, those pixels are signal.
# Many pixels between this ratio and MIN_NEIGHBOR_RATIO indicate independent channels, or a coarsely sampled scene.
INTERMEDIATE_RATIO = 2
MAX_INTERMEDIATE_FRACTION = 0.01  # Relative to the number of active pixels.
MIN_INTERMEDIATE_COUNT = 5
# The required neighbor ratio if there are many intermediate pixels. It also applies to two adjacent pixels and to a
# border pixel, which may belong to an object.
STRICT_RATIO = 64
MIN_TIMESTAMPS = 3
# A gap is longer than this many mean intervals. A Poisson process spends 4 % of its time in gaps.
GAP_INTERVALS = 5
MAX_GAP_FRACTION = 0.3
# Any MAJORITY_FRACTION of a hot pixel's events spans at least MIN_MAJORITY_TIME of the segment.
MAJORITY_FRACTION, MIN_MAJORITY_TIME = 0.7, 0.3
# Of a blinking light's periods, MIN_REGULAR_FRACTION lie within PERIOD_TOLERANCE of their median.
MIN_REGULAR_FRACTION, PERIOD_TOLERANCE = 0.7, 0.2
MIN_BLINK_CYCLES = 4
MIN_POLARITY_FRACTION = 0.2
MIN_BLINK_PERIOD_US = 500


def find_hot_pixels(events: np.ndarray, times: np.ndarray) -> list[int]:
    """Return the IDs of the hot pixels of one segment.

    Args:
        events: The segment's `EVENTS` array, of shape (events,).
        times: The events' timestamps in µs, of shape (events,), with the durations of bursts removed.
    """
    if len(events) < MIN_EVENTS:
        return []
    pixel_ids = compute_pixel_ids(events)
    sorted_ids = np.sort(pixel_ids)
    span_us = max(int(times[-1] - times[0]), 1)
    min_count = max(MIN_EVENTS, math.ceil(MIN_RATE_HZ * span_us / SECOND_US))
    if not len(frequent_ids := find_frequent_pixels(sorted_ids, min_count)):
        return []
    if not len(isolated_ids := _select_isolated_pixels(frequent_ids, events, sorted_ids, span_us)):
        return []
    intervals = np.diff(times)
    if np.count_nonzero(intervals) + 1 < MIN_TIMESTAMPS:
        return []
    positive_intervals: np.ndarray = intervals[intervals > 0]
    frame_period_us = float(np.median(positive_intervals))
    indices = np.flatnonzero(np.isin(pixel_ids, isolated_ids))
    indices = indices[np.argsort(pixel_ids[indices], kind="stable")]
    groups = np.split(indices, pixel_ids[indices].searchsorted(isolated_ids[1:]))
    return [
        pixel_id
        for pixel_id, group in zip(isolated_ids.tolist(), groups, strict=True)
        if _is_continuous(times[group], times[0], times[-1], frame_period_us)
        and not _is_blinking(times[group], events["p"][group], frame_period_us)
    ]


def _select_isolated_pixels(
    frequent_ids: np.ndarray, events: np.ndarray, sorted_ids: np.ndarray, span_us: int
) -> np.ndarray:
    """Return the `frequent_ids` whose event counts far exceed their neighbors', or none if such pixels are common."""
    ratios, active_count = compute_neighbor_ratios(sorted_ids, frequent_ids), count_distinct(sorted_ids)
    isolated_count = int(np.count_nonzero(ratios > MIN_NEIGHBOR_RATIO))
    if not 0 < isolated_count <= MAX_HOT_FRACTION * active_count:
        return frequent_ids[:0]
    is_on_border = np.zeros(len(frequent_ids), bool)
    for axis, coordinates in zip("yx", np.divmod(frequent_ids, ROW_STRIDE), strict=True):
        low, high = events[axis].min(), events[axis].max()
        if high - low + 1 < MIN_SIDE:
            return frequent_ids[:0]
        is_on_border |= (coordinates == low) | (coordinates == high)
    intermediate_count = np.count_nonzero(ratios > INTERMEDIATE_RATIO) - isolated_count
    has_many_intermediates = intermediate_count >= max(
        MIN_INTERMEDIATE_COUNT, isolated_count, MAX_INTERMEDIATE_FRACTION * active_count
    )
    min_ratio = MIN_NEIGHBOR_RATIO * max(1, FULL_EVIDENCE_US / span_us)
    is_single: np.ndarray = compute_neighbor_ratios(sorted_ids, frequent_ids, rank=1) > min_ratio
    is_extreme: np.ndarray = ratios > max(STRICT_RATIO, min_ratio)
    return frequent_ids[is_extreme if has_many_intermediates else is_extreme | (is_single & ~is_on_border)]


def _is_continuous(times: np.ndarray, start_us: int, end_us: int, frame_period_us: float) -> bool:
    """Return whether a pixel fires evenly from `start_us` to `end_us`. A stimulus response does not."""
    duration_us = end_us - start_us + frame_period_us
    intervals = np.diff(times, prepend=start_us - frame_period_us, append=end_us + frame_period_us)
    min_gap_us = max(GAP_INTERVALS * float(intervals.mean()), 1.5 * frame_period_us)
    gaps: np.ndarray = intervals[intervals > min_gap_us] - frame_period_us
    majority_count = math.ceil(MAJORITY_FRACTION * len(times))
    shortest_majority_us = (times[majority_count:] - times[:-majority_count]).min()
    return bool(
        gaps.sum() <= MAX_GAP_FRACTION * duration_us and shortest_majority_us >= MIN_MAJORITY_TIME * duration_us
    )


def _is_blinking(times: np.ndarray, polarities: np.ndarray, frame_period_us: float) -> bool:
    """Return whether a pixel's polarity alternates periodically, as it does in front of a modulated light."""
    is_onset: np.ndarray = polarities[1:] > polarities[:-1]
    onset_indices = np.flatnonzero(is_onset) + 1
    if len(onset_indices) < MIN_BLINK_CYCLES:
        # A few long runs of each polarity: the brightness rises and falls.
        return bool(MIN_POLARITY_FRACTION <= polarities.mean() <= 1 - MIN_POLARITY_FRACTION)
    periods_us = np.diff(times[onset_indices])
    if periods_us.mean() < MIN_BLINK_PERIOD_US:
        return False
    # Frames that are too long to resolve the period still show a constant number of events in each cycle.
    is_resolved = frame_period_us <= PERIOD_TOLERANCE * periods_us.mean()
    return _is_regular(periods_us) or (not is_resolved and _is_regular(np.diff(onset_indices)))


def _is_regular(periods: np.ndarray) -> bool:
    median = float(np.median(periods))
    deviations: np.ndarray = np.abs(periods - median)
    regular_count = np.count_nonzero(deviations <= PERIOD_TOLERANCE * median)
    return bool(median > 0 and regular_count >= MIN_REGULAR_FRACTION * len(periods))

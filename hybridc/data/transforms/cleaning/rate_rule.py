"""The cleaning rule `data.clean_rule: rate`. Stored runs depend on it, so its results must never change.

It applies thresholds to the event rate in consecutive blocks of 100 ms, so it also removes dense signal.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from hybridc.data.events import compute_extent, join_events
from hybridc.data.transforms.cleaning.common import (
    CleanedSegment,
    compute_neighbor_ratios,
    compute_pixel_ids,
    count_distinct,
    find_frequent_pixels,
)

BLOCK_US = 100_000
MIN_SIDE = 16
MIN_HOT_EVENTS = 30  # Per block.
MIN_HOT_RATIO = 8
MAX_HOT_FRACTION = 0.25  # Relative to the number of active pixels.
BURST_EVENTS_PER_MS = 0.4  # Per sensor pixel.
BURST_MS = 10
MIN_BURST_AREA = 32 * 32
MIN_BURST_PIXELS = 64


def clean_by_rate(chunks: Iterable[np.ndarray]) -> Iterator[CleanedSegment]:
    """Clean non-empty `chunks` block by block. The last block of each chunk is buffered until the next chunk."""
    buffered_events, first_us = None, 0
    for events in chunks:
        if buffered_events is None:
            first_us = int(events["t"][0])
        else:
            events = join_events([buffered_events, events])
        block_indices = (events["t"] - first_us) // BLOCK_US
        boundaries: np.ndarray = np.flatnonzero(np.diff(block_indices)) + 1
        starts = [0, *boundaries.tolist()]
        buffered_events = events[starts[-1] :]
        yield from (_clean_block(events[start:stop]) for start, stop in pairwise(starts))
    if buffered_events is not None:
        yield _clean_block(buffered_events)


def _clean_block(events: np.ndarray) -> CleanedSegment:
    if len(events) < MIN_HOT_EVENTS:
        return CleanedSegment(events)
    pixel_ids = compute_pixel_ids(events)
    sorted_ids = np.sort(pixel_ids)
    hot_pixels = find_frequent_pixels(sorted_ids, MIN_HOT_EVENTS)
    if len(hot_pixels):
        hot_pixels = hot_pixels[compute_neighbor_ratios(sorted_ids, hot_pixels) > MIN_HOT_RATIO]
    may_have_burst = len(events) > BURST_EVENTS_PER_MS * BURST_MS * MIN_BURST_AREA
    if not (len(hot_pixels) or may_have_burst) or min(size := compute_extent(events)) < MIN_SIDE:
        return CleanedSegment(events)
    active_count, segment = count_distinct(sorted_ids), CleanedSegment(events)
    if 0 < len(hot_pixels) <= MAX_HOT_FRACTION * active_count:
        events = events.compress(~np.isin(pixel_ids, hot_pixels))
        segment = CleanedSegment(events, hot_pixels.tolist(), len(pixel_ids) - len(events))
    if may_have_burst and active_count >= MIN_BURST_PIXELS:
        remaining_events = _remove_bursts(events, max(size[0] * size[1], MIN_BURST_AREA))
        return segment._replace(events=remaining_events, burst_event_count=len(events) - len(remaining_events))
    return segment


def _remove_bursts(events: np.ndarray, pixel_count: int) -> np.ndarray:
    """Drop each millisecond above the rate limit for `pixel_count` pixels, if any `BURST_MS` window exceeds it."""
    limit = BURST_EVENTS_PER_MS * pixel_count
    if len(events) <= limit * BURST_MS:
        return events
    milliseconds = (events["t"] - events["t"][0]) // 1000
    counts = np.bincount(milliseconds)
    if np.convolve(counts, np.ones(BURST_MS)).max() <= limit * BURST_MS:
        return events
    return events.compress((counts <= limit)[milliseconds])

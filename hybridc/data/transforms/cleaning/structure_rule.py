"""The cleaning rule `data.clean_rule: structure`, which removes the bursts and hot pixels of each time segment."""

from collections.abc import Iterable, Iterator

import numpy as np

from hybridc.data.events import join_events
from hybridc.data.transforms.cleaning.bursts import MAX_BURST_US, find_bursts
from hybridc.data.transforms.cleaning.common import CleanedSegment, compute_pixel_ids
from hybridc.data.transforms.cleaning.hot_pixels import find_hot_pixels

MAX_SEGMENT_US = 1_000_000
# To bound the memory, a segment with MAX_SEGMENT_EVENTS ends early, though not before MIN_SEGMENT_US.
MAX_SEGMENT_EVENTS = 1 << 21
MIN_SEGMENT_US = 100_000
# The margin on each side of a segment, for measuring the duration of a burst that crosses its boundary.
CONTEXT_US = MAX_BURST_US


def clean_by_structure(chunks: Iterable[np.ndarray]) -> Iterator[CleanedSegment]:
    """Clean non-empty `chunks`. The segments' boundaries depend on the events alone, and not on the chunks."""
    buffered_chunks: list[np.ndarray] = []
    start = buffered_count = flush_count = flush_time_us = 0  # The first `start` buffered events are context.
    for chunk in chunks:
        buffered_chunks.append(chunk)
        buffered_count += len(chunk)
        if chunk["t"][-1] < flush_time_us and buffered_count < flush_count:
            continue
        events = join_events(buffered_chunks)
        times = np.ascontiguousarray(events["t"])
        while True:
            end_us = _find_segment_end(times[start:])
            flush_time_us = end_us + CONTEXT_US
            boundaries_us = [times[start] - CONTEXT_US, end_us, flush_time_us]
            context_start, stop, context_stop = times.searchsorted(boundaries_us).tolist()
            if context_stop == len(times):
                break
            context = slice(context_start, context_stop)
            yield _clean_segment(events[context], times[context], start - context_start, stop - context_start)
            start = stop
        buffered_chunks, buffered_count = [events[context_start:]], len(events) - context_start
        start -= context_start
        flush_count = 2 * buffered_count
    if buffered_chunks:
        events = join_events(buffered_chunks)
        yield _clean_segment(events, np.ascontiguousarray(events["t"]), start, len(events))


def _find_segment_end(times: np.ndarray) -> int:
    """Return the exclusive end, in µs, of the segment that starts at `times[0]`."""
    first_us = int(times[0])
    if len(times) <= MAX_SEGMENT_EVENTS:
        return first_us + MAX_SEGMENT_US
    return min(max(int(times[MAX_SEGMENT_EVENTS]), first_us + MIN_SEGMENT_US), first_us + MAX_SEGMENT_US)


def _clean_segment(context: np.ndarray, context_times: np.ndarray, start: int, stop: int) -> CleanedSegment:
    """Clean `context[start:stop]`. The surrounding events are used only for burst detection."""
    events, times = context[start:stop], context_times[start:stop]
    if (in_burst := find_bursts(context, context_times)) is not None:
        keep_mask = ~in_burst[start:stop]
        # Remove the bursts from the time axis, so that they do not count as gaps in a hot pixel's activity.
        intervals = np.diff(times, append=times[-1])[keep_mask]
        events, times = events.compress(keep_mask), intervals.cumsum() - intervals
    burst_event_count = stop - start - len(events)
    if hot_pixels := find_hot_pixels(events, times):
        events = events.compress(~np.isin(compute_pixel_ids(events), hot_pixels))
    return CleanedSegment(events, hot_pixels, len(times) - len(events), burst_event_count)

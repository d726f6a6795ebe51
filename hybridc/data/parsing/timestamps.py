"""Timestamp processing: counter wraparound, sorting, time origins and step boundaries."""

from collections.abc import Iterable, Iterator

import numpy as np

from hybridc.data.events import EventFormatError, join_events
from hybridc.spec.data import DataSpec

SECOND_US = 1_000_000
MAX_DISORDER_US = SECOND_US
MAX_GAP_US = 3600 * SECOND_US
WORD_PERIODS_US = (1 << 32, 1 << 31)


def unwrap_timestamps(chunks: Iterable[np.ndarray], periods_us: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Undo the wraparound of a time counter in place, and drop empty chunks.

    Args:
        chunks: `EVENTS` arrays in file order.
        periods_us: The periods after which the counter may wrap.

    Raises:
        EventFormatError: If consecutive events are more than `MAX_GAP_US` apart.
    """
    previous_us, offset_us = None, 0
    for events in filter(len, chunks):
        t = events["t"]
        deltas = np.diff(t, prepend=t[0] if previous_us is None else previous_us)
        previous_us = int(t[-1])
        if offset_us or deltas.min() < -MAX_DISORDER_US:
            corrections = np.zeros(len(t), np.int64)
            for period in periods_us:
                corrections[np.abs(deltas + period) < period // 8] = period
                # An out-of-order event may still have a timestamp from before the wraparound.
                is_before_wraparound = (deltas < period) & (deltas > period - MAX_DISORDER_US)
                corrections[is_before_wraparound] = -period
            t += offset_us + np.cumsum(corrections)
            offset_us += int(corrections.sum())
            deltas += corrections
        if deltas.max() > MAX_GAP_US:
            gap_end_us = int(t[deltas.argmax()])
            start_s, end_s = (gap_end_us - deltas.max()) / SECOND_US, gap_end_us / SECOND_US
            raise EventFormatError(
                f"time jumps by over an hour, from {start_s:.6f} s to {end_s:.6f} s",
                "Remove the events with a wrong timestamp, split the file there, or check data.time_unit.",
            )
        yield events


def sort_by_time(events: np.ndarray) -> np.ndarray:
    """Stably sort `events` by timestamp. A sorted array is returned without a copy."""
    t = events["t"]
    return events.take(np.argsort(t, kind="stable")) if (t[1:] < t[:-1]).any() else events


def sort_chunks(chunks: Iterable[np.ndarray], buffer_size: float) -> Iterator[np.ndarray]:
    """Sort a stream of events by timestamp, across chunk boundaries.

    Args:
        chunks: Non-empty `EVENTS` arrays in file order.
        buffer_size: The minimum number of events to buffer before yielding any.

    Raises:
        EventFormatError: If an event is out of order by more than `MAX_DISORDER_US`, or precedes a yielded event.
    """
    buffered_chunks: list[np.ndarray] = []
    buffered_count = 0
    max_time_us = last_yielded_us = -(1 << 62)
    for events in chunks:
        t = events["t"]
        running_max = np.maximum(np.maximum.accumulate(t), max_time_us)
        is_late = (t < running_max - MAX_DISORDER_US) | (t < last_yielded_us)
        if is_late.any():
            index = is_late.argmax()
            raise EventFormatError(
                f"time runs backwards, from {running_max[index] / SECOND_US:.6f} s to {t[index] / SECOND_US:.6f} s",
                "The file is corrupt, has another format, or contains several recordings. Split it or sort it by time.",
            )
        max_time_us = running_max[-1]
        buffered_chunks.append(events)
        buffered_count += len(events)
        if buffered_count >= 2 * buffer_size:
            events = sort_by_time(join_events(buffered_chunks))
            buffered_count = int(buffer_size)
            buffered_chunks, last_yielded_us = [events[-buffered_count:]], events["t"][-buffered_count - 1]
            yield events[:-buffered_count]
    if buffered_chunks:
        yield sort_by_time(join_events(buffered_chunks))


def compute_time_origins(first_times_us: np.ndarray, data: DataSpec, window_us: float) -> np.ndarray:
    """Return the timestamp, in µs, at which each recording starts.

    Args:
        first_times_us: The timestamp of each recording's first event, of shape (recordings,).
        data: The spec's `data` section.
        window_us: The duration of the input window.
    """
    if data.time_origin != "auto":
        return first_times_us * (data.time_origin == "first_event")
    has_time_offset = (first_times_us < 0) | (first_times_us >= max(SECOND_US, data.start_ms * 1000 + window_us))
    # Clips cut from one long recording share its clock, including the earliest clips.
    return first_times_us if 2 * has_time_offset.sum() > len(first_times_us) else first_times_us * has_time_offset


def compute_step_edges(start_us: np.ndarray | float, dt_us: np.ndarray | float, steps: np.ndarray) -> np.ndarray:
    """Return the first integer microsecond of each step. A tolerance keeps 3 * 0.1 ms from rounding up to 301 µs.

    Args:
        start_us: The start of step 0; a scalar or an array that broadcasts against `steps`.
        dt_us: The step duration; a scalar or an array like `start_us`.
        steps: The step indices.
    """
    return np.ceil(start_us + dt_us * steps - 1e-4).astype(np.int64)

"""An event camera simulator. A pixel emits an event whenever its log intensity has changed by a contrast threshold."""

import numpy as np

from hybridc.data.events import join_events, make_events
from hybridc.data.parsing.timestamps import SECOND_US, sort_by_time


def simulate_events(
    frames: np.ndarray,
    duration_us: int,
    rng: np.random.Generator,
    threshold: float = 0.25,
    mismatch: float = 0.1,
    noise_hz: float = 1.0,
) -> np.ndarray:
    """Convert intensity frames to events. Log intensity is interpolated linearly between frames.

    Args:
        frames: Positive intensities of shape (frames, height, width), evenly spaced over `duration_us`.
        duration_us: The time from the first frame to the last.
        rng: The generator for threshold mismatch and noise.
        threshold: The median contrast threshold, in units of log intensity.
        mismatch: The standard deviation of the log threshold across pixels.
        noise_hz: The rate of Poisson noise events per pixel.

    Returns:
        A structured array of shape (events,), sorted by time.
    """
    frame_count, height, width = frames.shape
    thresholds = threshold * np.exp(rng.normal(0, mismatch, height * width))
    # Relative to the first frame and in units of each pixel's threshold, the reference levels are integers.
    log_intensity = np.log(frames.reshape(frame_count, -1) / frames[0].reshape(-1)) / thresholds
    levels = np.zeros_like(log_intensity)
    for i in range(1, frame_count):
        levels[i] = levels[i - 1] + np.trunc(log_intensity[i] - levels[i - 1])
    crossings = np.diff(levels, axis=0).astype(np.int64).reshape(-1)

    active_indices = np.flatnonzero(crossings)
    event_counts = abs(crossings[active_indices])
    flat_index = np.repeat(active_indices, event_counts)
    crossing_number = np.arange(len(flat_index)) - np.repeat(event_counts.cumsum() - event_counts, event_counts) + 1
    frame, pixel = np.divmod(flat_index, height * width)
    sign = np.sign(crossings[flat_index])
    start_value, end_value = log_intensity[frame, pixel], log_intensity[frame + 1, pixel]
    frame_time = frame + (levels[frame, pixel] + sign * crossing_number - start_value) / (end_value - start_value)
    t = np.minimum(frame_time * duration_us / (frame_count - 1), duration_us - 1)
    signal = make_events(t, pixel % width, pixel // width, sign > 0)

    noise_count = rng.poisson(noise_hz * height * width * duration_us / SECOND_US)
    noise = make_events(*(rng.integers(limit, size=noise_count) for limit in (max(duration_us, 1), width, height, 2)))
    return sort_by_time(join_events([signal, noise]))

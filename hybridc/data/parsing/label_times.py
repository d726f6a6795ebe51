"""Conversion of the times in a label file to the clock of its recording."""

import numpy as np

from hybridc.data.events import EventFormatError
from hybridc.data.parsing.time_units import MICROSECONDS_PER_UNIT
from hybridc.data.parsing.timestamps import SECOND_US
from hybridc.spec.data import DataSpec

LABEL_MARGIN_US = SECOND_US  # A static scene produces no events, but may have labels.
MIN_GAP_US = 500  # Label rates above 2 kHz are implausible.
CLOCK_START_US = 50_000  # If the clock starts with the recording, the first event precedes this time.
UNIT_REMEDY = "Name the unit in the header, as in t_ms, or set data.label_time_unit."
ORIGIN_REMEDY = (
    "Set data.label_origin: first_event if the labels count from the start of the recording, "
    "as those of Metavision's tools do, or clock if they are on the events' clock."
)


def convert_label_times(
    times: np.ndarray, unit: str | None, first_event_us: int, last_event_us: int, data: DataSpec
) -> np.ndarray:
    """Convert label times to integer microseconds on the events' clock.

    A unit or origin that neither the file nor the spec specifies is accepted only if no other is possible.

    Args:
        times: The times as written in the label file, of shape (labels,).
        unit: The unit that the file names, if any.
        first_event_us: The timestamp of the recording's first event.
        last_event_us: The timestamp of its last event.
        data: The spec's `data` section.
    """
    if not len(times):
        return np.empty(0, np.int64)
    unit = unit or data.label_time_unit
    min_time, max_time = float(times.min()), float(times.max())
    range_description = (
        f"the label times range from {min_time:.16g} to {max_time:.16g}, "
        f"and the events from {first_event_us} to {last_event_us} µs"
    )

    def compute_overshoot_us(unit: str, origin_us: int) -> float:
        """Return how far the labels extend beyond the events' time range, for this unit and origin."""
        scale = MICROSECONDS_PER_UNIT[unit]
        return max(0, first_event_us - origin_us - min_time * scale, origin_us + max_time * scale - last_event_us)

    origins_by_setting = {
        "clock": [0],
        "first_event": [first_event_us],
        None: [0, first_event_us] if first_event_us > CLOCK_START_US else [0],
    }
    candidate_origins = origins_by_setting[data.label_origin]
    candidate_units = [unit] if unit else list(MICROSECONDS_PER_UNIT)
    units = [
        name
        for name in candidate_units
        if any(compute_overshoot_us(name, origin) <= LABEL_MARGIN_US for origin in candidate_origins)
    ]
    if not units:
        raise EventFormatError(
            range_description, "Use one clock for both, and check data.label_time_unit and data.label_origin."
        )
    if len(units) > 1:
        # Any time is in range with a unit that is too small, but the label rate is then implausible.
        gap = np.median(np.diff(np.unique(times))) if max_time > min_time else max_time
        units = [name for name in units if name != "ns" and gap * MICROSECONDS_PER_UNIT[name] >= MIN_GAP_US] or units
    if len(units) > 1:
        raise EventFormatError(f"the time unit could be {' or '.join(units)}: {range_description}", UNIT_REMEDY)
    unit = units[0]
    max_overshoot_us = min(LABEL_MARGIN_US, compute_overshoot_us(unit, 0) + first_event_us / 2)
    if len(candidate_origins) > 1 and compute_overshoot_us(unit, first_event_us) <= max_overshoot_us:
        raise EventFormatError(f"the origin of the label times is ambiguous: {range_description}", ORIGIN_REMEDY)
    if compute_overshoot_us(unit, candidate_origins[0]) > LABEL_MARGIN_US:
        raise EventFormatError(range_description, ORIGIN_REMEDY)
    is_exact = unit == "us" and times.dtype.kind != "f"
    times_us = times if is_exact else np.rint(times.astype(np.float64) * MICROSECONDS_PER_UNIT[unit])
    return times_us.astype(np.int64) + candidate_origins[0]

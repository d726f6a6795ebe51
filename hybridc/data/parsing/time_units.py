"""Inference of the unit of a time column without a declared unit. A unit is accepted only if no other is plausible."""

import numpy as np

from hybridc.data.events import EventFormatError
from hybridc.data.parsing.timestamps import SECOND_US

MICROSECONDS_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
TIME_UNIT_REMEDY = "Name the unit in a header, as in t_ms or t_us, or set data.time_unit (--time-unit)."
MIN_EVENT_COUNT = 20  # With fewer events, the event rate does not determine the unit.
# Mean rates over all of a sensor's pixels.
MIN_PIXEL_HZ = 0.05  # Sensor noise alone reaches this rate.
MAX_CAMERA_HZ = 100  # Above one event per µs, this saturates a camera's readout.
MAX_PIXEL_HZ = 5000
MAX_ROUNDING_US = 2000


def is_integral(column: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the elements of `column` that have integer values."""
    return column == np.floor(column) if column.dtype.kind == "f" else np.ones(len(column), bool)


def infer_time_unit(t: np.ndarray, x: np.ndarray, y: np.ndarray, *, is_packet: bool) -> str:
    """Infer the unit of timestamps. By default, fractional values are seconds and integers are microseconds.

    Args:
        t: Timestamps, of shape (events,).
        x: Pixel columns, of shape (events,).
        y: Pixel rows, of shape (events,).
        is_packet: Whether the events may be a very short part of a stream.

    Raises:
        EventFormatError: If another unit is plausible too.
    """
    has_integer_times, middle_time = is_integral(t).all(), float(t[len(t) // 2])
    # The magnitude of a Unix timestamp determines its unit.
    if middle_time > 1e14:
        return "ns" if middle_time > 1e17 else "us"
    if 1e12 < middle_time < 4e12:
        return "ms"
    if not has_integer_times and 1e9 < middle_time < 4e9:
        return "s"
    span = float(t.max()) - float(t.min())
    if has_integer_times:
        alternative_units = (
            _describe_alternative_units(t, x, y, span, is_packet=is_packet) if len(t) >= MIN_EVENT_COUNT else None
        )
    else:
        has_three_decimals = np.allclose(t, np.round(t, 3), rtol=2 * float(np.finfo(t.dtype).eps), atol=0)
        alternative_units = "s, ms or µs" if span > 3 and (has_three_decimals or span > len(t)) else None
    if alternative_units:
        description = f"{len(t):,} events from {t.min():.12g} to {t.max():.12g}"
        cause = f"the time unit is ambiguous: {description} could be in {alternative_units}"
        raise EventFormatError(cause, TIME_UNIT_REMEDY)
    return "us" if has_integer_times else "s"


def _describe_alternative_units(
    t: np.ndarray, x: np.ndarray, y: np.ndarray, span: float, *, is_packet: bool
) -> str | None:
    """Describe the other plausible units if, in µs, the event rate is outside the range of real sensors."""
    if span < 1000:
        return None if is_packet else "ms, s or steps, as in µs they would last under a millisecond"
    pixel_hz = len(t) / ((int(x.max()) + 1) * (int(y.max()) + 1)) * SECOND_US / span
    if span < SECOND_US / 10 and pixel_hz > (MAX_CAMERA_HZ if len(t) > span else MAX_PIXEL_HZ):
        return f"ms, as in µs each pixel would fire at {pixel_hz:,.0f} Hz"
    if span > 10 * SECOND_US and pixel_hz < MIN_PIXEL_HZ:
        gaps = np.diff(np.unique(t))
        if not (gaps % 1000).any() or (span > 120 * SECOND_US and np.median(gaps) >= 1000):
            return f"ns, as in µs they would last {span / SECOND_US:,.0f} s"
    return None


def check_timestamp_precision(t: np.ndarray, unit: str | None) -> None:
    """Reject timestamps that a narrow dtype or a spreadsheet has rounded too coarsely to order the events.

    Args:
        t: Timestamps, of shape (events,).
        unit: Their unit, or None if it is not known yet.
    """
    max_time = np.abs(t).max()
    scale = MICROSECONDS_PER_UNIT[unit or ("us" if is_integral(t).all() else "s")]
    if t.dtype.kind == "f" and t.itemsize < 8 and float(np.spacing(max_time)) * scale > MAX_ROUNDING_US:
        resolution = np.spacing(max_time)
        cause = f"the times have lost digits: {t.dtype} represents {max_time:.12g} only to the nearest {resolution:g}"
    elif len(t) >= MIN_EVENT_COUNT and max_time >= 1e9 and _is_rounded(t):
        cause = f"the times have lost digits: {len(t):,} events share {len(np.unique(t))}, such as {max_time:.6g}"
    else:
        return
    raise EventFormatError(cause, "Export them again with all their digits, as int64 or float64, or counted from zero.")


def _is_rounded(t: np.ndarray) -> bool:
    """Return whether many events share each time, and the times differ only within their first seven digits."""
    if np.count_nonzero(t[1:] != t[:-1]) * 10 > len(t):
        return False
    gaps = np.diff(np.unique(t))
    return not len(gaps) or float(gaps.min()) >= max(1e5 if t.itemsize == 8 else 0, float(t.max()) * 5e-8)

"""Mapping of event counts to colors: blue for OFF events, orange for ON events."""

import numpy as np

OFF_COLOR, ON_COLOR = "#2f7fd8", "#f08a24"


def compute_shade_levels(counts: np.ndarray, level_count: int) -> np.ndarray:
    """Quantize the event count of each pixel.

    Args:
        counts: OFF and ON event counts of shape (2, height, width).
        level_count: The number of intensity levels for each polarity.

    Returns:
        Integers in [-level_count, level_count] of shape (height, width), negative where OFF events outnumber ON events.
    """
    totals = counts.sum(axis=0)
    # Saturating at a quantile instead of the maximum prevents hot pixels from dimming the image.
    saturation_count = np.quantile(totals[totals > 0], 0.95) if totals.any() else 1
    intensity = np.minimum(np.ceil(totals / saturation_count * level_count), level_count).astype(np.int64)
    return np.where(counts[0] > counts[-1], -intensity, intensity)


def build_palette(level_count: int) -> np.ndarray:
    """Return the uint8 RGB colors of the levels from -`level_count` to `level_count`, of shape (levels, 3)."""
    off_rgb, on_rgb = (np.array(list(bytes.fromhex(color[1:]))) for color in (OFF_COLOR, ON_COLOR))
    levels = np.linspace(-1, 1, 2 * level_count + 1)[:, None]
    return (255 + abs(levels) * (np.where(levels < 0, off_rgb, on_rgb) - 255)).astype(np.uint8)

"""The result type and the per-pixel event counts that both cleaning rules use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ROW_STRIDE = 1 << 15  # Exceeds any sensor width, so that neighbor offsets never wrap into another row.
_NEIGHBOR_OFFSETS = np.array([y * ROW_STRIDE + x for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x], np.int32)


class CleanedSegment(NamedTuple):
    """The remaining events of a time interval, and statistics of the removed ones."""

    events: np.ndarray
    hot_pixels: Sequence[int] = ()
    hot_event_count: int = 0
    burst_event_count: int = 0


def compute_pixel_ids(events: np.ndarray) -> np.ndarray:
    """Return y * ROW_STRIDE + x of `events` as int32."""
    return events["y"].astype(np.int32) * ROW_STRIDE + events["x"]


def count_distinct(sorted_values: np.ndarray) -> int:
    """Return the number of distinct values in the non-empty array `sorted_values`."""
    return int(np.count_nonzero(sorted_values[1:] != sorted_values[:-1])) + 1


def find_frequent_pixels(sorted_ids: np.ndarray, min_count: int) -> np.ndarray:
    """Return the pixel IDs that occur at least `min_count` times in `sorted_ids`, in ascending order."""
    shifted_ids = sorted_ids[min_count - 1 :]
    frequent_ids = shifted_ids[shifted_ids == sorted_ids[: len(shifted_ids)]]
    is_first = np.ones(len(frequent_ids), bool)
    is_first[1:] = frequent_ids[1:] != frequent_ids[:-1]
    return frequent_ids[is_first]


def compute_neighbor_ratios(sorted_ids: np.ndarray, pixel_ids: np.ndarray, rank: int = 2) -> np.ndarray:
    """Return each pixel's event count divided by 1 + the count of one of its eight neighbors.

    Args:
        sorted_ids: The sorted pixel IDs of all events, of shape (events,).
        pixel_ids: The pixels to evaluate, of shape (pixels,).
        rank: Selects the neighbor with the rank-th highest count. With 2, two adjacent hot pixels both have a high
            ratio.
    """
    neighborhoods = np.column_stack([pixel_ids, pixel_ids[:, None] + _NEIGHBOR_OFFSETS])
    counts = sorted_ids.searchsorted(neighborhoods, "right") - sorted_ids.searchsorted(neighborhoods, "left")
    return counts[:, 0] / (np.sort(counts[:, 1:])[:, -rank] + 1)

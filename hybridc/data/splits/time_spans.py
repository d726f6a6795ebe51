"""Set operations on half-open time intervals."""

import numpy as np


def merge_spans(spans: np.ndarray) -> np.ndarray:
    """Return the union of intervals as sorted, non-adjacent intervals, of shape (merged_spans, 2).

    Args:
        spans: Start and end times, of shape (spans, 2).
    """
    if not len(spans):
        return spans
    spans = spans[np.argsort(spans[:, 0])]
    max_ends = np.maximum.accumulate(spans[:, 1])
    has_gap = spans[1:, 0] > max_ends[:-1]
    return np.column_stack([spans[np.append(True, has_gap), 0], max_ends[np.append(has_gap, True)]])


def compute_overlap_mask(spans: np.ndarray, union: np.ndarray) -> np.ndarray:
    """Return a boolean mask of shape (spans,) that is True for the intervals that intersect `union`.

    Args:
        spans: Start and end times, of shape (spans, 2).
        union: A result of `merge_spans`.
    """
    return union[:, 1].searchsorted(spans[:, 0], "right") < union[:, 0].searchsorted(spans[:, 1], "left")

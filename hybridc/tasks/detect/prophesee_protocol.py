"""Prophesee's evaluation protocol for its Gen1 and 1 Mpx datasets (Perot et al. 2020)."""

import numpy as np
import torch
from torch import Tensor

from hybridc.data import Split
from hybridc.data.samples import compute_start_times
from hybridc.data.splits.split import PLACEMENT_CHUNK_SIZE
from hybridc.tasks.detect.labels import NO_BOX

WARMUP_US = 500_000
MIN_BOX_SIZES = {"gen1": (10, 30), "1mpx": (20, 60)}  # (side, diagonal) in sensor pixels
SIZE_TOLERANCE = 1e-3  # for the rounding error of scaling a box to the input and back


def apply_protocol(
    protocol: str, split: Split, indices: np.ndarray, detections: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Mask the small boxes, then select the windows that end after `WARMUP_US` and still have a ground-truth box.

    Args:
        protocol: A key of `MIN_BOX_SIZES`.
        split: The split that was evaluated.
        indices: Indices of the evaluated windows, of shape `(windows,)`.
        detections: Rows of (box, score, class) in input pixels, of shape `(windows, detections, 6)`.
        targets: Rows of (box, class) in input pixels, of shape `(windows, boxes, 5)` or with a sixth column.

    Returns:
        The `detections` and `targets` of the selected windows. Small boxes have the class `NO_BOX`.
    """
    index_chunks = np.array_split(indices, -(-len(indices) // PLACEMENT_CHUNK_SIZE))
    gain = torch.from_numpy(np.concatenate([split.get_placement(chunk).gain for chunk in index_chunks]))
    min_side, min_diagonal = MIN_BOX_SIZES[protocol]

    def mask_small_boxes(rows: Tensor, class_column: int) -> Tensor:
        sides = (rows[..., 2:4] - rows[..., :2]) / gain[:, None] + SIZE_TOLERANCE
        is_small = (sides.amin(-1) < min_side) | (sides.norm(dim=-1) < min_diagonal)
        rows = rows.clone()
        rows[..., class_column].masked_fill_(is_small, NO_BOX)
        return rows

    detections, targets = mask_small_boxes(detections, class_column=5), mask_small_boxes(targets, class_column=4)
    windows = split.samples.table[indices]
    first_event_us = split.samples.recordings.store.index["first_time_us"][windows["recording"]]
    start_us = compute_start_times(first_event_us, split.spec.input, split.spec.data)
    elapsed_us = windows["end"] + (first_event_us - start_us)
    is_scored = torch.from_numpy(elapsed_us > WARMUP_US) & (targets[..., 4] != NO_BOX).any(1)
    return detections[is_scored], targets[is_scored]

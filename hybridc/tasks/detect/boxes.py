"""Geometry of boxes in (x0, y0, x1, y1) format.

Everything after the import statement is copied verbatim into the model.py of a detector, so it may depend only on
PyTorch, and its lines have at most 88 columns.
"""

import torch


def compute_prior_shapes(sizes: torch.Tensor) -> torch.Tensor:
    """Compute the four prior box shapes of each feature map.

    Args:
        sizes: Rows of (s, S, ratio), of shape `(..., 3)`.

    Returns:
        Rows of (width, height), of shape `(..., 4, 2)`.
    """
    min_side, max_side, ratio = sizes.unbind(-1)
    mean_side = (min_side * max_side).sqrt()
    long_side, short_side = min_side * ratio, min_side / ratio
    squares = [min_side, min_side, mean_side, mean_side]
    rectangles = [long_side, short_side, short_side, long_side]
    return torch.stack(squares + rectangles, -1).unflatten(-1, (4, 2))


def compute_iou(boxes_a: torch.Tensor, boxes_b: torch.Tensor) -> torch.Tensor:
    """Compute the pairwise intersection over union, of shape `(..., n, m)`.

    Args:
        boxes_a: Boxes of shape `(..., n, 4)`.
        boxes_b: Boxes of shape `(..., m, 4)`.
    """
    ax0, ay0, ax1, ay1 = boxes_a.unsqueeze(-2).unbind(-1)
    bx0, by0, bx1, by1 = boxes_b.unsqueeze(-3).unbind(-1)
    width = (ax1.minimum(bx1) - ax0.maximum(bx0)).relu()
    intersection = width * (ay1.minimum(by1) - ay0.maximum(by0)).relu()
    area_sum = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0)
    return intersection / (area_sum - intersection).clamp(min=1e-9)


def apply_nms(
    output: torch.Tensor,
    input_size: tuple[int, int],
    min_score: float,
    nms_iou: float,
) -> torch.Tensor:
    """Apply per-class non-maximum suppression (NMS) to the top 400 candidates.

    Args:
        output: Boxes and logits of one prediction, of shape `(priors, 5 + classes)`.
        input_size: The (height, width) to which boxes are clipped.
        min_score: Minimum class probability of a candidate.
        nms_iou: IoU above which a box suppresses a lower-scoring box of its class.

    Returns:
        At most 100 rows of (x0, y0, x1, y1, probability, class), by descending score.
    """
    scores = output[:, 4:].T.contiguous().softmax(0)[1:]
    labels, prior_indices = (scores >= min_score).nonzero().unbind(1)
    scores, order = scores[labels, prior_indices].topk(min(400, len(labels)))
    boxes, labels = output[prior_indices[order], :4], labels[order]
    boxes = boxes.relu().minimum(boxes.new_tensor([input_size[1], input_size[0]] * 2))
    suppresses = (compute_iou(boxes, boxes) > nms_iou) & (labels[:, None] == labels)
    suppresses = suppresses.triu(1)
    keep_mask = torch.ones_like(labels, dtype=torch.bool)
    # Only a kept box suppresses others. The fixed point is the result of greedy NMS.
    while True:
        next_keep_mask = ~suppresses[keep_mask].any(0)
        if next_keep_mask.equal(keep_mask):
            break
        keep_mask = next_keep_mask
    return torch.column_stack([boxes, scores, labels])[keep_mask][:100]

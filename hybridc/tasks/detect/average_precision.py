"""Mean average precision (mAP), as defined by Pascal VOC (since 2010) and by COCO."""

from typing import TypedDict

import numpy as np
from torch import Tensor

from hybridc.tasks.detect.boxes import compute_iou
from hybridc.tasks.detect.labels import NO_BOX

VOC_IOU_THRESHOLD = 0.5
COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
IOU_THRESHOLDS = np.append(VOC_IOU_THRESHOLD, COCO_IOU_THRESHOLDS)  # index 0 uses the matching rule of VOC
COCO_RECALL_LEVELS = np.linspace(0, 1, 101)
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = range(3)
CHUNK_SIZE = 256  # number of samples whose IoU matrices are in memory at once


class AveragePrecisionMetrics(TypedDict):
    """The VOC mAP, the COCO mAP, and the VOC average precision of each class."""

    map: float
    coco_map: float
    class_ap: list[float | None]


def compute_average_precision(detections: Tensor, targets: Tensor, class_count: int) -> AveragePrecisionMetrics:
    """Score detections against the ground truth.

    A class without any non-difficult ground-truth box has an average precision of None and is excluded from the means.

    Args:
        detections: Rows of (box, score, class) by descending score, of shape `(samples, detections, 6)`.
        targets: Rows of (box, class), of shape `(samples, boxes, 5)`. An optional sixth column marks difficult boxes,
            which count neither as true positives nor as false negatives.
        class_count: Number of classes, excluding the background.
    """
    class_ap: list[float | None] = [None] * class_count
    if not len(targets):
        return {"map": 0.0, "coco_map": 0.0, "class_ap": class_ap}
    chunks = zip(detections.split(CHUNK_SIZE), targets.split(CHUNK_SIZE), strict=True)
    outcomes = np.concatenate([_match_detections(*chunk) for chunk in chunks])
    scores, labels = detections[..., 4:].flatten(0, 1).T.numpy()
    order = np.argsort(-scores, kind="stable")
    outcomes, labels = outcomes.reshape(len(order), len(IOU_THRESHOLDS))[order], labels[order]
    target_labels = targets[(targets[..., 4] != NO_BOX) & ~targets[..., 5:].any(-1)][:, 4].long().numpy()
    coco_aps = []
    for label, target_count in zip(*np.unique(target_labels, return_counts=True), strict=True):
        class_outcomes = outcomes[labels == label].T
        true_positive_counts = (class_outcomes == TRUE_POSITIVE).cumsum(1)
        detection_counts = (class_outcomes != IGNORED).cumsum(1)
        precision = np.pad(true_positive_counts / detection_counts.clip(1), ((0, 0), (0, 1)))
        envelopes = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        class_ap[label] = float(np.diff(true_positive_counts[0], prepend=0) @ envelopes[0, :-1] / target_count)
        for envelope, recall in zip(envelopes[1:], true_positive_counts[1:] / target_count, strict=True):
            coco_aps.append(envelope[recall.searchsorted(COCO_RECALL_LEVELS)].mean())
    voc_aps = [ap for ap in class_ap if ap is not None]
    return {"map": float(np.mean(voc_aps or 0)), "coco_map": float(np.mean(coco_aps or 0)), "class_ap": class_ap}


def _match_detections(detections: Tensor, targets: Tensor) -> np.ndarray:
    """Return each detection's outcome at each of `IOU_THRESHOLDS`, of shape `(samples, detections, thresholds)`."""
    is_same_class = (detections[..., 5:] == targets[:, None, :, 4]) & (detections[..., 5:] != NO_BOX)
    iou = (compute_iou(detections[..., :4].double(), targets[..., :4].double()) * is_same_class).numpy()
    is_difficult = targets[..., 5:].any(-1).numpy()
    outcomes = np.full((*iou.shape[:2], len(IOU_THRESHOLDS)), FALSE_POSITIVE, np.int8)
    is_matched = np.zeros((len(iou), len(IOU_THRESHOLDS), iou.shape[2]), bool)
    for rank in np.flatnonzero(iou.max((0, 2)) >= IOU_THRESHOLDS.min()):
        is_candidate = ~is_matched & (iou[:, None, rank] >= IOU_THRESHOLDS[:, None])
        # COCO selects the best unmatched box, and a difficult one only as a last resort. VOC tries only the best box.
        priorities = iou[:, None, rank] + ~is_difficult[:, None]
        best_boxes = np.where(is_candidate, priorities, 0).argmax(2)
        best_boxes[:, 0] = iou[:, rank].argmax(1)
        sample_indices, threshold_indices = np.take_along_axis(is_candidate, best_boxes[..., None], 2)[..., 0].nonzero()
        box_indices = best_boxes[sample_indices, threshold_indices]
        is_ignored = is_difficult[sample_indices, box_indices]
        outcomes[sample_indices, rank, threshold_indices] = np.where(is_ignored, IGNORED, TRUE_POSITIVE)
        # In VOC, a difficult box can match any number of detections.
        is_matched[sample_indices, threshold_indices, box_indices] = (threshold_indices > 0) | ~is_ignored
    return outcomes

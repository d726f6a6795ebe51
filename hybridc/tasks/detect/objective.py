"""The multibox loss of SSD (Liu et al. 2016), and the detection metrics."""

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hybridc.data import Split
from hybridc.errors import HybridcError
from hybridc.tasks.detect import Detect
from hybridc.tasks.detect.average_precision import compute_average_precision
from hybridc.tasks.detect.boxes import compute_iou
from hybridc.tasks.detect.labels import NO_BOX
from hybridc.tasks.detect.output import CENTER_VARIANCE, SIZE_VARIANCE
from hybridc.tasks.detect.priors import select_priors
from hybridc.tasks.detect.prophesee_protocol import apply_protocol
from hybridc.tasks.objective import Objective, Prediction, estimate_binomial_error
from hybridc.tasks.records import JsonObject, Metrics

MIN_EVALUATION_SCORE = 0.01
MAX_DETECTIONS = 100
CHANCE_MAP = 0.01


class BoxPrediction(Prediction):
    """A prediction whose `values` are rows of (x0, y0, x1, y1, probability, class) in input pixels."""

    @property
    def boxes(self) -> np.ndarray:
        """The rows of `values` in sensor pixels, of shape `(detections, 6)`."""
        corners = (self.values[:, :4] - np.tile(self.placement.offset, 2)) / np.tile(self.placement.gain, 2)
        return np.hstack([corners, self.values[:, 4:]])


class DetectObjective(Objective):
    """The objective of a detector, whose outputs have shape `(batch, priors, 5 + classes)`.

    Targets are rows of (x0, y0, x1, y1, class) of shape `(batch, boxes, 5)`, as described in `BoxLabeller`.
    """

    task: Detect
    prediction_class = BoxPrediction
    estimate_standard_error = staticmethod(estimate_binomial_error)  # an upper bound for any score in [0, 1]
    reports_training_metrics = False  # NMS is too slow to run on every training batch

    def prepare_model(self, train_split: Split) -> JsonObject:
        priors = select_priors(self.model.graph, train_split)
        self.model.head.detector.sizes.copy_(torch.tensor(priors.sizes))
        return {"priors": asdict(priors)}

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the smooth L1 loss of the positives plus the cross-entropy of the positives and hard negatives.

        The sum is divided by the number of positives, or by the batch size if that is larger.
        """
        priors = self.model.head.detector.compute_priors()
        prior_count = len(priors)
        centers, sizes = priors.split(2, 1)
        prior_boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], 1)
        with torch.no_grad():
            background_loss = -outputs[..., 4:].transpose(1, 2).contiguous().log_softmax(1)[:, 0]
        positives, negatives, matched_boxes = [], [], []
        for sample_index, rows in enumerate(targets):
            boxes = rows[rows[:, 4] != NO_BOX]
            prior_indices, box_indices = match_priors(prior_boxes, boxes[:, :4], self.task.match_iou)
            # A window without boxes still contributes negatives, as if it had one match.
            requested_count = max(1, round(self.task.negatives * max(1, len(prior_indices))))
            negative_count = min(prior_count - len(prior_indices), requested_count)
            hard_negatives = background_loss[sample_index].index_fill(0, prior_indices, -1).topk(negative_count).indices
            negatives.append(hard_negatives + sample_index * prior_count)
            positives.append(prior_indices + sample_index * prior_count)
            matched_boxes.append(boxes[box_indices])
        positive_indices, target_boxes = torch.cat(positives), torch.cat(matched_boxes)
        positive_count = len(positive_indices)
        sampled_outputs = outputs.flatten(0, 1)[torch.cat([positive_indices, *negatives])]
        # Class 0 is the background, which is the target of all negatives.
        target_classes = functional.pad(target_boxes[:, 4].long() + 1, (0, len(sampled_outputs) - positive_count))
        class_loss = functional.cross_entropy(
            sampled_outputs[:, 4:], target_classes, reduction="sum", label_smoothing=smoothing
        )
        prior_sizes = sizes[positive_indices % prior_count]
        predicted_offsets = _encode_boxes(sampled_outputs[:positive_count, :4], prior_sizes)
        target_offsets = _encode_boxes(target_boxes[:, :4], prior_sizes)
        box_loss = functional.smooth_l1_loss(predicted_offsets, target_offsets, reduction="sum")
        return (class_loss + box_loss) / max(positive_count, len(targets))

    def predictions(self, outputs: Tensor) -> Tensor:
        """Return rows of (box, probability, class) of shape `(batch, MAX_DETECTIONS, 6)`, padded with `NO_BOX`."""
        detections = [self.model.boxes(output, MIN_EVALUATION_SCORE) for output in outputs]
        return torch.stack(
            [functional.pad(rows, (0, 0, 0, MAX_DETECTIONS - len(rows)), value=NO_BOX) for rows in detections]
        )

    def metrics(self, predictions: Tensor, targets: Tensor) -> JsonObject:
        return dict(compute_average_precision(predictions, targets, self.task.classes))

    @staticmethod
    def is_at_chance(metrics: Metrics) -> bool:
        return metrics["map"] < CHANCE_MAP

    def compute_split_metrics(
        self, split: Split, indices: np.ndarray, predictions: Tensor, targets: Tensor
    ) -> JsonObject:
        if self.task.protocol == "all":
            return self.metrics(predictions, targets)
        predictions, targets = apply_protocol(self.task.protocol, split, indices, predictions, targets)
        if not len(targets) and len(indices) == len(split):
            raise HybridcError(
                f"task.protocol {self.task.protocol} excludes all boxes: they are too small or in the first 0.5 s\n"
                "  Set task.protocol to all."
            )
        return self.metrics(predictions, targets) | {"scored_windows": len(targets)}

    def decode_outputs(self, outputs: Tensor) -> list[np.ndarray]:
        return [self.model.boxes(output).numpy() for output in outputs.cpu()]


def match_priors(priors: Tensor, boxes: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Assign prior boxes to ground-truth boxes. Each ground-truth box gets at least one prior.

    Args:
        priors: Rows of (x0, y0, x1, y1), of shape `(priors, 4)`.
        boxes: Ground-truth boxes in the same format, of shape `(boxes, 4)`.
        iou_threshold: Minimum IoU at which a prior matches a box whose best prior it is not.

    Returns:
        The indices of the matched priors and the index of the box of each, both of shape `(matches,)`.
    """
    if not len(boxes):
        return (priors.new_empty(0, dtype=torch.long),) * 2
    iou = compute_iou(boxes, priors)
    best_iou, box_indices = iou.max(0)
    for box_index, box_iou in enumerate(iou):
        # An infinite IoU reserves a prior, so boxes with the same best prior get distinct ones.
        best_prior = box_iou.masked_fill(best_iou == torch.inf, -1).argmax(0, keepdim=True)
        best_iou.index_fill_(0, best_prior, torch.inf)  # unlike item assignment, this does not synchronize a GPU
        box_indices.index_fill_(0, best_prior, box_index)
    prior_indices = (best_iou >= iou_threshold).nonzero()[:, 0]
    return prior_indices, box_indices[prior_indices]


def _encode_boxes(boxes: Tensor, prior_sizes: Tensor) -> Tensor:
    """Encode `(n, 4)` boxes as SSD offsets, up to a term that depends only on the prior and cancels in the loss."""
    top_left, bottom_right = boxes.split(2, 1)
    centers, sizes = (top_left + bottom_right) / 2, (bottom_right - top_left).clamp(min=1e-3)
    return torch.cat([centers / prior_sizes / CENTER_VARIANCE, sizes.log() / SIZE_VARIANCE], 1)

"""Fits the sizes of the prior boxes to the training boxes by random search, within each map's receptive field.

Both search objectives reduce IoUs as Kugele et al. 2021 do: (mean IoU + 2 * matched fraction) / 3. The paper objective
uses the best IoU of each prior with any box. The coverage objective uses the best IoU of each box with any prior.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from hybridc.data import Split
from hybridc.errors import HybridcError
from hybridc.graph import Graph
from hybridc.tasks.detect import Detect
from hybridc.tasks.detect.boxes import compute_prior_shapes
from hybridc.tasks.detect.labels import NO_BOX
from hybridc.tasks.detect.output import BoxMap, Detector

ROUND_COUNT = 20
CANDIDATES_PER_ROUND = 100
MUTATION_PROBABILITY = 0.4  # that a candidate perturbs a given coordinate
MAX_RECEPTIVE_FIELD_FRACTION = 0.9
MAX_RATIO = 3.0
MAX_SCORED_BOXES = 10_000  # a larger set is subsampled
SAMPLED_CELL_COUNT = 128  # per feature map, for the paper objective
R2_SEQUENCE_STEP = (0.7548777, 0.5698403)  # its multiples modulo 1 are a low-discrepancy sequence in the unit square
PROBE_SIDE_COUNT = 8
BLOCK_COUNT = 20  # number of contiguous blocks into which the boxes are divided for validation
VALIDATION_BLOCK_PERIOD = 5
SIGNIFICANCE_Z_SCORE = 2


@dataclass(frozen=True)
class Priors:
    """Prior box sizes and their fit to a set of boxes. The field names are keys of metrics.json.

    Attributes:
        method: The origin of `sizes`: "tuned", "paper", "ssd", or "given" for task.prior_sizes.
        sizes: [s, S, ratio] for each feature map.
        boxes: Number of boxes.
        matched: Fraction of the boxes whose best IoU reaches task.match_iou.
        mean_iou: Mean over the boxes of the best IoU with any prior.
        paper_objective: The paper objective, estimated on a sample of each map's cells.
        too_large: Number of boxes that are wider or taller than the receptive field of every map.
    """

    method: str
    sizes: list[list[float]]
    boxes: int
    matched: float
    mean_iou: float
    paper_objective: float
    too_large: int


def select_priors(graph: Graph, train_split: Split, method: str | None = None) -> Priors:
    """Compute the prior box sizes for a training set.

    Args:
        graph: The graph of a detector.
        train_split: The training samples.
        method: A value of task.priors. The default is the method of the graph's task.
    """
    task, targets = cast(Detect, graph.task), train_split.targets
    if not len(boxes := targets[targets[..., 4] != NO_BOX][:, :4]):
        raise HybridcError("the training windows have no boxes\n  Check the label files, data.classes and data.fit.")
    return fit_priors(graph, boxes, method or ("given" if task.prior_sizes else task.priors))


def fit_priors(graph: Graph, boxes: np.ndarray, method: str) -> Priors:
    """Compute the prior box sizes for a set of boxes.

    Args:
        graph: The graph of a detector.
        boxes: Rows of (x0, y0, x1, y1) in input pixels, ordered by recording and time, of shape `(boxes, 4)`.
        method: "paper" and "tuned" search for sizes; any other value keeps those of `graph`. "tuned" falls back to
            "ssd" unless its result is significantly better on both the validation boxes and all boxes.
    """
    box_maps, rng = cast(Detector, graph.head.output).maps, np.random.default_rng(0)

    def build_scorer(box_subset: np.ndarray) -> _PriorScorer:
        sampled_boxes = torch.tensor(rng.permutation(box_subset)[:MAX_SCORED_BOXES], dtype=torch.float32)
        return _PriorScorer(box_maps, sampled_boxes, cast(Detect, graph.task).match_iou)

    scorer, sizes = build_scorer(boxes), torch.tensor([box_map.prior_sizes for box_map in box_maps])
    if method == "paper":
        sizes = _search_sizes(scorer, method, rng)
    elif method == "tuned":
        # Consecutive boxes often belong to the same object, so the validation set consists of contiguous blocks.
        is_validation = np.arange(len(boxes)) * BLOCK_COUNT // len(boxes) % VALIDATION_BLOCK_PERIOD == 0
        tuned_sizes = sizes if is_validation.all() else _search_sizes(build_scorer(boxes[~is_validation]), method, rng)
        if scorer.is_better(tuned_sizes, sizes) and build_scorer(boxes[is_validation]).is_better(tuned_sizes, sizes):
            sizes = tuned_sizes
        else:
            method = "ssd"
    sizes = sizes.double().round(decimals=2)
    best_iou = scorer.compute_best_ious(sizes.float())
    fits_map = [((boxes[:, 2:] - boxes[:, :2]) <= box_map.receptive_field[::-1]).all(1) for box_map in box_maps]
    return Priors(
        method=method,
        sizes=sizes.tolist(),
        boxes=len(boxes),
        matched=float((best_iou >= scorer.iou_threshold).float().mean()),
        mean_iou=float(best_iou.mean()),
        paper_objective=float(scorer.compute_paper_objective(sizes.float())),
        too_large=int((~np.any(fits_map, 0)).sum()),
    )


def _compute_offset_iou(prior_sizes: Tensor, box_sizes: Tensor, center_distances: Tensor) -> Tensor:
    """Return the IoU of priors and boxes. The arguments broadcast, and their first axis is (x, y)."""
    overlap = ((box_sizes / 2 - center_distances) + prior_sizes / 2).clamp_(min=0)
    width, height = overlap.minimum(box_sizes).minimum(prior_sizes)
    intersection = width.mul_(height)
    return intersection / (box_sizes[0] * box_sizes[1] + prior_sizes[0] * prior_sizes[1] - intersection)


class _PriorScorer:
    """Scores `sizes` of shape `(maps, 3)` on fixed boxes. All that is independent of `sizes` is precomputed."""

    def __init__(self, box_maps: tuple[BoxMap, ...], boxes: Tensor, iou_threshold: float) -> None:
        self.box_maps, self.iou_threshold = box_maps, iou_threshold
        top_left, bottom_right = boxes.T.contiguous().split(2)
        box_centers, self.box_sizes = (top_left + bottom_right) / 2, bottom_right - top_left
        prior_counts = [box_map.prior_count for box_map in box_maps]
        self._map_weights = torch.tensor(prior_counts) / sum(prior_counts)
        nearest_distances, candidates = [], []
        for box_map in box_maps:
            stride, grid_size = (torch.tensor(pair[::-1])[:, None] for pair in (box_map.stride, box_map.shape[1:]))
            # Among the priors of one shape, the one with the nearest center has the highest IoU with a box.
            nearest_centers = ((box_centers // stride).minimum(grid_size - 1) + 0.5) * stride
            nearest_distances.append((box_centers - nearest_centers).abs())
            unit_points = torch.tensor(R2_SEQUENCE_STEP)[:, None] * torch.arange(1, SAMPLED_CELL_COUNT + 1) % 1
            cell_centers = ((unit_points * grid_size).floor() + 0.5) * stride
            distances = (box_centers[:, None] - cell_centers[..., None]).abs()
            candidates.append(self._select_candidate_boxes(distances, max(box_map.receptive_field)))
        self._nearest_distances = torch.stack(nearest_distances, 1)[:, :, None]
        self._candidate_sizes, self._candidate_distances = torch.stack(candidates, 2)[:, :, :, None]

    def _select_candidate_boxes(self, distances: Tensor, max_side: int) -> Tensor:
        """Select, for each sampled cell, the best box for each shape in a grid of probe priors.

        Args:
            distances: Center distances along x and y, of shape `(2, cells, boxes)`.
            max_side: Side of the largest probe.

        Returns:
            The sizes and the center distances of the selected boxes, stacked to shape `(2, 2, cells, probes)`.
        """
        min_side = min(max_side / 4, float(self.box_sizes.min()))
        sides = torch.tensor(np.geomspace(min_side, max_side, PROBE_SIDE_COUNT)).float()
        probes = torch.cartesian_prod(sides, sides)[:, :, None, None]
        box_indices = torch.stack(
            [_compute_offset_iou(probe, self.box_sizes[:, None], distances).argmax(1) for probe in probes], 1
        )
        return torch.stack([self.box_sizes[:, box_indices], distances.gather(2, box_indices.expand(2, -1, -1))])

    def compute_best_ious(self, sizes: Tensor) -> Tensor:
        """Return the best IoU of each box with any prior of these `sizes`, of shape `(boxes,)`."""
        prior_sizes = compute_prior_shapes(sizes).movedim(-1, 0)[..., None]
        iou = _compute_offset_iou(prior_sizes, self.box_sizes[:, None, None], self._nearest_distances)
        return iou.flatten(0, 1).amax(0)

    def compute_paper_objective(self, sizes: Tensor) -> Tensor:
        """Return the paper objective of `sizes` as a scalar, estimated on the sampled cells."""
        prior_sizes = compute_prior_shapes(sizes).movedim(-1, 0)[..., None, None]
        iou = _compute_offset_iou(prior_sizes, self._candidate_sizes, self._candidate_distances)
        return self.reduce_ious(iou.amax(-1).flatten(1)) @ self._map_weights

    def is_better(self, sizes: Tensor, baseline_sizes: Tensor) -> bool:
        """Return whether `sizes` significantly improve on `baseline_sizes` in mean IoU and in matched fraction.

        An unchanged set of matched boxes also passes the second test.
        """
        iou, baseline_iou = self.compute_best_ious(sizes), self.compute_best_ious(baseline_sizes)
        match_gains = (iou >= self.iou_threshold).float() - (baseline_iou >= self.iou_threshold).float()
        gains = torch.stack([iou - baseline_iou, match_gains])
        lower_bounds = gains.mean(1) - SIGNIFICANCE_Z_SCORE * gains.std(1, correction=0) / len(iou) ** 0.5
        return bool(lower_bounds[0] > 0 and lower_bounds[1] >= 0)

    def reduce_ious(self, iou: Tensor) -> Tensor:
        """Return (mean IoU + 2 * matched fraction) / 3 over the last axis of `iou`."""
        return (iou + 2 * (iou >= self.iou_threshold)).mean(-1) / 3


def _search_sizes(scorer: _PriorScorer, method: str, rng: np.random.Generator) -> Tensor:
    """Return the best sizes, of shape `(maps, 3)`, of a random search with a decreasing step size.

    A candidate is a vector of logarithms: `maps + 1` sides, of which adjacent maps share one, then `maps` ratios.
    """
    min_box_side = float(scorer.box_sizes.prod(0).sqrt().min())
    receptive_fields = np.array([max(box_map.receptive_field) for box_map in scorer.box_maps])
    map_order, map_count = np.argsort(receptive_fields, kind="stable"), len(receptive_fields)
    max_sides = np.maximum(MAX_RECEPTIVE_FIELD_FRACTION * receptive_fields[map_order], 1)
    min_side = max(0.5, min(min_box_side, max_sides[0] / 2))
    upper_bounds = np.log([max_sides[0], *max_sides, *[MAX_RATIO] * map_count])
    lower_bounds = np.log([*[min_side] * (map_count + 1), *[1] * map_count])

    def decode_candidate(candidate: np.ndarray) -> Tensor:
        sides, sizes = np.exp(np.sort(candidate[: map_count + 1])), np.empty((map_count, 3), np.float32)
        sizes[map_order] = np.column_stack([sides[:-1], sides[1:], np.exp(candidate[map_count + 1 :])])
        return torch.from_numpy(sizes)

    def score_candidate(candidate: np.ndarray) -> float:
        sizes = decode_candidate(candidate)
        coverage_objective = scorer.reduce_ious(scorer.compute_best_ious(sizes)) if method == "tuned" else 0
        return float(scorer.compute_paper_objective(sizes) + coverage_objective)

    round_shape = (CANDIDATES_PER_ROUND, len(lower_bounds))
    best_candidate = max(rng.uniform(lower_bounds, upper_bounds, round_shape), key=score_candidate)
    for step_size in np.geomspace(0.3, 0.02, ROUND_COUNT - 1):
        perturbations = rng.normal(0, step_size, round_shape) * (upper_bounds - lower_bounds)
        perturbations *= rng.random(round_shape) < MUTATION_PROBABILITY
        perturbations[0] = 0  # the best candidate competes in every round
        best_candidate = max(np.clip(best_candidate + perturbations, lower_bounds, upper_bounds), key=score_candidate)
    return decode_candidate(best_candidate)

"""The score at each output of a network, as a function of elapsed time and cumulative operations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from hybridc.data import Split
from hybridc.graph import count_operations
from hybridc.graph.analysis.op_counts import compute_head_cost
from hybridc.graph.ops import Cost, compute_dense_cost
from hybridc.model import Model
from hybridc.tasks import build_objective
from hybridc.training.records import Metrics

COST_SAMPLE_COUNT = 64
MAX_COST_BATCH_SIZE = 8


@torch.no_grad()
def compute_timeline(
    model: Model, split: Split, scores: np.ndarray, total_ops: float, custom_head_cost: Cost | None
) -> Metrics:
    """Return `over_time`, with each output's time, score and cumulative operations, and the task's related metrics.

    Args:
        model: The evaluated model.
        split: The evaluated samples. The distribution of operations over time is estimated on a subset.
        scores: The scores of shape (samples, outputs), in chronological order.
        total_ops: The mean number of operations of a complete sample.
        custom_head_cost: The measured cost of a custom head, or None if the head is the graph's.
    """
    graph = model.graph
    stops = sorted(stop for _, stop in graph.intervals)
    times_ms = np.round(np.array(stops) * graph.dt_ms, 6)
    backbone_fractions = _estimate_backbone_fractions(model, split, stops) if len(stops) > 1 else np.ones(1)
    if custom_head_cost:
        head_ops = [custom_head_cost.ops] * len(stops)
    else:  # up to the k-th output, each layer of the head has run at most k times
        head_ops = [
            sum(compute_dense_cost(layer, min(run_count, k)).ops for layer, run_count in graph.head.layer_run_counts)
            for k in range(1, len(stops) + 1)
        ]
    ops = backbone_fractions * (total_ops - head_ops[-1]) + head_ops
    points = zip(times_ms.tolist(), scores.mean(0).tolist(), ops.tolist(), strict=True)
    return {
        "over_time": [dict(zip(("time_ms", graph.task.metric, "ops"), point, strict=True)) for point in points],
        **build_objective(model).compute_timeline_metrics(scores, times_ms),
    }


def _estimate_backbone_fractions(model: Model, split: Split, stops: Sequence[int]) -> np.ndarray:
    """Return the fraction of the backbone's operations that occur before each of `stops`."""
    graph = model.graph
    indices = np.unique(np.linspace(0, len(split) - 1, COST_SAMPLE_COUNT).astype(int))
    batch_count = -(-len(indices) // min(MAX_COST_BATCH_SIZE, model.spec.train.batch_size))
    step_counts = [*stops, graph.steps]
    ops = np.zeros(len(step_counts))
    for batch_indices in np.array_split(indices, batch_count):
        for index, maps in enumerate(model.backbone.iterate_cumulative_maps(split.batch(batch_indices), step_counts)):
            ops[index] += count_operations(replace(graph, steps=step_counts[index]), maps, len(batch_indices)).ops
            ops[index] -= compute_head_cost(graph.head).ops
    return ops[:-1] / max(ops[-1], 1)


def compute_area_ratio(
    snn_curve: Sequence[Mapping[str, float]], ann_curve: Sequence[Mapping[str, float]], metric: str
) -> float | None:
    """Return the ratio of the areas under two score curves, or None if the ANN's area is zero.

    Each score is weighted by the time since the previous output.

    Args:
        snn_curve: The `over_time` points of the converted network.
        ann_curve: The `over_time` points of the original network.
        metric: The key of the score in each point.
    """
    widths = np.diff([point["time_ms"] for point in ann_curve]).tolist()
    widths = [widths[0], *widths] if any(widths) else [1.0] * len(ann_curve)
    snn_area, ann_area = (float(np.dot([point[metric] for point in curve], widths)) for curve in (snn_curve, ann_curve))
    return snn_area / ann_area if ann_area else None

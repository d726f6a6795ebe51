"""Measures early exit, where the prediction is the first output whose confidence reaches task.exit_confidence."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypedDict

import numpy as np
import torch

from hybridc.data import EventBatch, Split
from hybridc.graph import count_operations
from hybridc.graph.analysis.op_counts import compute_head_cost
from hybridc.graph.ops import compute_dense_cost
from hybridc.model import Model


class EarlyExitMetrics(TypedDict):
    """The "early_exit" entry of the output of `eval`. All values except `confidence` are means over the samples."""

    confidence: float
    accuracy: float
    latency_ms: float
    ops: float | None
    exited_early: float


@torch.no_grad()
def evaluate_early_exit(model: Model, split: Split, confidence: float) -> EarlyExitMetrics:
    """Evaluate a classifier with early exit.

    Args:
        model: The classifier.
        split: The samples to evaluate.
        confidence: The top probability at which a sample exits. If it is never reached, the last output is used.
    """
    stop_steps = np.sort([stop for _, stop in model.graph.intervals])
    boundary_frames = np.append(0, stop_steps // model.graph.steps_per_frame)
    batch_size = model.spec.train.batch_size
    correct_masks, batch_exit_indices, backbone_ops = [], [], 0.0
    for start in range(0, len(split), batch_size):
        x, labels = split.build_labeled_batch(np.arange(start, min(len(split), start + batch_size)))
        top_probabilities, predicted_classes = model.each_output(model.backbone(x)).softmax(-1).cpu().max(-1)
        # As on a stream, a sample cannot exit before its first event.
        event_offsets = x.offsets[np.arange(len(x))[:, None] * x.shape[1] + boundary_frames]
        can_exit = (top_probabilities.numpy() >= confidence) & (event_offsets[:, 1:] > event_offsets[:, :1])
        can_exit[:, -1] = True
        exit_indices = can_exit.argmax(1)
        batch_exit_indices.append(exit_indices)
        correct_masks.append(predicted_classes.numpy()[np.arange(len(x)), exit_indices] == labels)
        for exit_index in np.unique(exit_indices).tolist():
            sample_indices = np.flatnonzero(exit_indices == exit_index).tolist()
            mean_ops = _count_backbone_ops(model, x.select(sample_indices), int(stop_steps[exit_index]))
            backbone_ops += len(sample_indices) * mean_ops
    exit_indices = np.concatenate(batch_exit_indices)
    return {
        "confidence": confidence,
        "accuracy": float(np.concatenate(correct_masks).mean()),
        "latency_ms": float(stop_steps[exit_indices].mean() * model.graph.dt_ms),
        "ops": _add_head_ops(model, backbone_ops / len(split), float(exit_indices.mean()) + 1),
        "exited_early": float((exit_indices < len(stop_steps) - 1).mean()),
    }


def count_stream_ops(model: Model, chunks: Iterable[EventBatch], frame_count: int, output_count: int) -> float | None:
    """Count the operations of a prefix of a stream.

    Args:
        model: The classifier.
        chunks: The stream from its start, in chunks of shape `(1, steps, channels, height, width)`.
        frame_count: Length of the prefix, in input frames.
        output_count: Number of outputs within the prefix.

    Returns:
        The number of operations, or None if the model has a custom head.
    """
    graph, prefix_chunks, length = model.graph, [], 0
    for chunk in chunks:
        prefix_chunks.append(chunk)
        if (length := length + chunk.shape[1]) >= frame_count:
            break
    x, reset_period = EventBatch.join(prefix_chunks), graph.frame_count if graph.stream_reset else length
    backbone_ops = 0.0
    for start in range(0, frame_count, reset_period):
        stop_step = min(reset_period, frame_count - start) * graph.steps_per_frame
        backbone_ops += _count_backbone_ops(model, x.window(start, start + reset_period), stop_step)
    return _add_head_ops(model, backbone_ops, output_count)


def _count_backbone_ops(model: Model, x: EventBatch, stop_step: int) -> float:
    """Return the mean number of backbone operations per sample of `x` before `stop_step`."""
    spike_counts = next(model.backbone.iterate_cumulative_maps(x, [stop_step]))
    graph = replace(model.graph, steps=stop_step)
    return count_operations(graph, spike_counts, len(x)).ops - compute_head_cost(graph.head).ops


def _add_head_ops(model: Model, backbone_ops: float, output_count: float) -> float | None:
    """Add the cost of one run of the head per output. Return None for a custom head, whose cost is unknown."""
    if model.has_custom_head:
        return None
    head_ops = sum(compute_dense_cost(layer, 1).ops for layer, _ in model.graph.head.layer_run_counts)
    return backbone_ops + output_count * head_ops

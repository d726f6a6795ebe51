"""Measures the accuracy of a classifier on continuous streams that start at a random offset."""

import copy

import numpy as np
import torch

from hybridc.data import EventBatch, Split
from hybridc.errors import HybridcError
from hybridc.model import Model, compile
from hybridc.tasks.classify import Classify


def stream_accuracy(
    model: Model, split: Split, *, reset: bool | None = None, whole: bool = True, length: int = 10, seed: int = 0
) -> float:
    """Return the fraction of correct predictions on streams of concatenated samples of one class.

    Each stream starts at a random offset into its first sample. Predictions count only after input.steps steps, and
    each stream is weighted by its number of samples, so the result is comparable to the accuracy of `eval`.

    Args:
        model: A classifier.
        split: The samples to concatenate.
        reset: Overrides the spec's stream.reset, unless it is None.
        whole: Whether to concatenate entire recordings, rather than only the windows that `eval` uses.
        length: Number of samples per stream. Remaining samples are distributed over the streams of their class.
        seed: Seed for the order of the samples and for the offsets.
    """
    if not isinstance(model.spec.task, Classify):
        raise HybridcError(f"stream_accuracy requires a classifier, but task.kind is {model.spec.task.kind!r}")
    if length < 2:
        raise HybridcError(f"length is {length}; expected at least 2 samples per stream")
    if reset is not None and reset != model.spec.stream.reset:
        model = _recompile_model(model, reset=reset)
    rng, frame_count = np.random.default_rng(seed), model.graph.frame_count
    last_stop = max(stop for _, stop in model.graph.intervals)
    warmup_output_count = sum(stop < last_stop for _, stop in model.graph.intervals)
    weighted_accuracy = 0.0
    for label in np.unique(split.labels).tolist():
        class_indices = rng.permutation(np.flatnonzero(split.labels == label))
        for group in np.array_split(class_indices, max(1, len(class_indices) // length)):
            # The first sample is repeated at the end, to compensate for the part of it that the offset skips.
            indices, start_fraction = np.append(group, group[0]), rng.random()
            if whole:
                stream = _concatenate_in_time(split.render_windows(split.plan_stream(indices, start_fraction)))
            else:
                stream = _concatenate_in_time(split.batch(indices))
                stream = stream.window(int(start_fraction * frame_count), len(indices) * frame_count)
            is_correct, state = [], None
            for start in range(0, stream.shape[1] - frame_count + 1, frame_count):
                logits, state = model.step(stream.window(start, start + frame_count), state, reuse=True)
                is_correct += (logits[0].argmax(-1) == label).tolist()
            weighted_accuracy += len(group) * float(np.mean(is_correct[warmup_output_count:]))
    return weighted_accuracy / len(split)


def _recompile_model(model: Model, *, reset: bool) -> Model:
    """Return a copy of `model` whose stream.reset is `reset`."""
    with torch.random.fork_rng(devices=[]):
        backend = model.backbone.backends.requested_name
        new_model = compile(model.spec, {"stream.reset": reset}, backend, copy.deepcopy(model.head))
    new_model.load_state_dict(model.state_dict())
    return new_model


def _concatenate_in_time(batch: EventBatch) -> EventBatch:
    """Reshape `(batch, steps, ...)` to `(1, batch * steps, ...)`."""
    return EventBatch(batch.cells, batch.offsets, (1, len(batch) * batch.shape[1], *batch.shape[2:]))

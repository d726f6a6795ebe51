"""Mixing of the samples of a batch, after CutMix (Yun et al. 2019) and EventMix (Shen et al. 2023)."""

import numpy as np

from hybridc.data.batching.batch import EventBatch


def apply_cutmix(batch: EventBatch, probability: float, rng: np.random.Generator) -> tuple[EventBatch, np.ndarray]:
    """Replace a random box in space and time of each sample with the events of the preceding sample.

    Args:
        batch: The batch, of shape (batch, steps, channels, height, width).
        probability: The probability that a sample is mixed.
        rng: The random generator.

    Returns:
        The mixed batch, and the fraction of each sample's events that were copied, of shape (batch,).
    """
    sample_count, step_count, _, height, width = batch.shape
    axis_lengths = np.array([step_count, height, width])
    volumes = rng.random((sample_count, 1)) * (rng.random((sample_count, 1)) < probability)
    dimension_count = max(1, int((axis_lengths > 1).sum()))
    lengths = np.ceil(axis_lengths * volumes ** (1 / dimension_count)).astype(int)
    starts = rng.integers(axis_lengths - lengths + 1)
    in_time, in_rows, in_columns = (
        (np.arange(axis_length) >= starts[:, [axis]]) & (np.arange(axis_length) < (starts + lengths)[:, [axis]])
        for axis, axis_length in enumerate(axis_lengths)
    )
    in_time, in_space = in_time.ravel(), (in_rows[:, :, None] & in_columns[:, None, :]).reshape(sample_count, -1)

    # A slot is one step of one sample.
    slots = np.repeat(np.arange(sample_count * step_count, dtype=np.int32), np.diff(batch.offsets))
    next_slots, pixels = (slots + step_count) % (sample_count * step_count), batch.cells % (height * width)
    is_retained = ~(in_time[slots] & in_space[slots // step_count, pixels])
    is_copied = in_time[next_slots] & in_space[next_slots // step_count, pixels]
    retained_counts, copied_counts = (
        np.bincount(slot_indices, minlength=sample_count * step_count)
        for slot_indices in (slots[is_retained], next_slots[is_copied])
    )
    order = np.argsort(np.concatenate([slots[is_retained], next_slots[is_copied]]), kind="stable")
    cells = np.concatenate([batch.cells[is_retained], batch.cells[is_copied]])[order]
    total_counts = retained_counts + copied_counts
    sample_event_counts = total_counts.reshape(sample_count, -1).sum(1)
    copied_fractions = copied_counts.reshape(sample_count, -1).sum(1) / sample_event_counts.clip(1)
    return EventBatch(cells, np.append(0, total_counts.cumsum()), batch.shape), copied_fractions

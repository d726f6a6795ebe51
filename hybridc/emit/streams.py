"""Stream state and summation over output intervals.

Everything after the imports is copied verbatim into each model.py, so it must depend only on torch and fit 88 columns.
"""

from bisect import bisect_right
from typing import Any, NamedTuple

import torch

Chunk = Any  # a tensor or event batch of shape (batch, steps, C, H, W)
Accumulator = Any  # see `Intervals`
OpaqueState = Any  # a state that only its producer interprets


class Stream(NamedTuple):
    """The state of a stream. Only `steps` and `batch` are public."""

    steps: int  # the number of steps processed so far
    batch: int  # the batch size
    owner: object = None  # identifies the network and method that created it
    accumulator_state: OpaqueState = None
    partial_counts: tuple = ()  # (index, count so far) of each unfinished interval
    head_state: OpaqueState = None


class Intervals:
    """Sums an accumulator's output over intervals that repeat periodically.

    An accumulator has two methods. `advance_state(x, state, reuse=...)` returns
    the state after the chunk `x`, starting from zero if `state` is None.
    `drain_counts(state)` returns the sum of the outputs so far, and resets it.

    Args:
        intervals: Pairs [start, stop) of steps within a period.
        period: Number of steps after which the intervals repeat.
        reset: Whether each period starts from the zero state.
    """

    def __init__(self, intervals: tuple, period: int, *, reset: bool) -> None:
        self.period, self.reset = period, reset
        self.stops = [stop for _, stop in intervals]
        self.boundaries = sorted({period}.union(*intervals) - {0})
        # The indices of the intervals, by the first boundary after their start.
        self.indices_by_boundary: dict[int, list[int]] = {}
        for index, (start, _) in enumerate(intervals):
            boundary = self.boundaries[bisect_right(self.boundaries, start)]
            self.indices_by_boundary.setdefault(boundary, []).append(index)

    def slice_steps(self, x: Chunk, start: int, stop: int) -> Chunk:
        """Return the steps of `x` from `start` to before `stop`."""
        return x[:, start:stop]

    def process_chunk(
        self,
        accumulator: Accumulator,
        x: Chunk,
        stream: Stream,
        *,
        reuse: bool,
    ) -> tuple[list[tuple[int, torch.Tensor]], Stream]:
        """Advance a stream by one chunk.

        Args:
            accumulator: Computes the steps.
            x: Input of shape (batch, steps, C, H, W).
            stream: State before `x`.
            reuse: Whether the accumulator may overwrite its state in `stream`.

        Returns:
            The index and the (batch, C, H, W) count of each interval that ends in
            `x`, and the state after `x`.
        """
        first_step, batch, owner, state, partial_counts, head_state = stream
        results, offset, step_count = [], 0, x.shape[1]
        while offset < step_count:
            phase = (first_step + offset) % self.period
            boundary = self.boundaries[bisect_right(self.boundaries, phase)]
            stop = min(step_count, offset + boundary - phase)
            length = stop - offset
            segment = x if length == step_count else self.slice_steps(x, offset, stop)
            state = accumulator.advance_state(segment, state, reuse=reuse)
            if phase + length < boundary:
                break
            offset, reuse, total = stop, True, accumulator.drain_counts(state)
            sums = {index: count + total for index, count in partial_counts}
            new_indices = self.indices_by_boundary.get(boundary, ())
            sums.update(dict.fromkeys(new_indices, total))
            finished_indices = sorted(i for i in sums if self.stops[i] == boundary)
            results += [(index, sums.pop(index)) for index in finished_indices]
            partial_counts = tuple(sums.items())
            if boundary == self.period and self.reset:
                state = None
        steps = first_step + step_count
        return results, Stream(steps, batch, owner, state, partial_counts, head_state)

    def count_sample(
        self,
        accumulator: Accumulator,
        x: Chunk,
        state: OpaqueState,
    ) -> torch.Tensor:
        """Return the (batch, intervals, C, H, W) counts of complete samples.

        Args:
            accumulator: Computes the steps.
            x: Input of shape (batch, period, C, H, W).
            state: The accumulator's initial state, which may be overwritten.
        """
        stream = Stream(0, x.shape[0], accumulator_state=state)
        counts = dict(self.process_chunk(accumulator, x, stream, reuse=True)[0])
        return torch.stack([counts[index] for index in sorted(counts)], 1)

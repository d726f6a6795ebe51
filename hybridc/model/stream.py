"""Validation of stream states, and the accumulators with which backbone and head stream separately."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybridc.backends import Backend, Input, to_dense
from hybridc.emit.streams import Stream
from hybridc.errors import HybridcError
from hybridc.graph import Graph


def resolve_stream_state(state: Stream | None, batch_size: int, owner: tuple[str, Graph]) -> Stream:
    """Return `state` after validating it, or the state of a new stream if it is None.

    Args:
        state: The state that the previous call returned.
        batch_size: The batch size of the next chunk.
        owner: An identifier of the calling method and its backend, and the network's graph.

    Raises:
        HybridcError: If `state` has another owner or batch size.
    """
    if state is None:
        return Stream(0, batch_size, owner)
    if not isinstance(state, Stream) or state.owner != owner:
        raise HybridcError(
            "`state` was created by another network, backend or method. "
            "Pass the state that the same method returned last, or None to start a stream."
        )
    if state.batch != batch_size:
        raise HybridcError(
            f"`state` has batch size {state.batch}, but the chunk has batch size {batch_size}. "
            "Keep the batch size, or pass None to start new streams."
        )
    return state


class SpikeAccumulator:
    """An `Accumulator` that sums precomputed backbone outputs, which may come from another device.

    Its state is a list that contains the (batch, channels, height, width) sum, or is empty after `drain_counts`.
    """

    def advance_state(self, x: Input, state: list[Tensor] | None, *, reuse: bool) -> list[Tensor]:
        """Add `x` to the sum. `state` stays valid regardless of `reuse`."""
        return [to_dense(x).sum(1) + (state[0] if state else 0)]

    def drain_counts(self, state: list[Tensor]) -> Tensor:
        """Remove the sum from `state` and return it."""
        return state.pop()


class OutputRecorder[State]:
    """An accumulator that records the backbone's output at every step instead of summing it.

    Args:
        backend: The backend that runs the backbone.
        output_names: The names of the backbone's output layers.

    Attributes:
        chunks: The recorded outputs, each of shape (batch, steps, channels, height, width).
    """

    def __init__(self, backend: Backend[State], output_names: Sequence[str]) -> None:
        self.backend, self.output_names = backend, output_names
        self.chunks: list[Input] = []

    def advance_state(self, x: Input, state: State | None, *, reuse: bool) -> State:
        """Run `x` from `state` and record the output. `state` stays valid regardless of `reuse`."""
        outputs, next_state = self.backend.record_outputs(x, state, self.output_names)
        if len(self.output_names) == 1:
            self.chunks.append(outputs[self.output_names[0]])
        else:
            features = [to_dense(outputs[name]).flatten(2) for name in self.output_names]
            self.chunks.append(torch.cat(features, 2)[..., None, None])
        return next_state

    def drain_counts(self, state: State) -> Tensor:
        """Return an empty tensor, since `state` accumulates no counts."""
        return torch.empty(0)

"""The protocol that every backend implements, and helpers for its inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hybridc.data import EventBatch
from hybridc.emit.streams import Intervals
from hybridc.graph import Graph

Input = Tensor | EventBatch
"""Dense or sparse frames of shape `(batch, steps, channels, height, width)`."""


class Rollout(NamedTuple):
    """The result of running a backbone on complete samples.

    Attributes:
        counts: The output's spike counts, of shape `(batch, intervals, channels, height, width)`. Differentiable.
        spikes: The sum of each layer's outputs, of shape `(batch, layers)`. Differentiable.
        maps: If requested, the `(channels, height, width)` sums over samples and steps of the input and of each layer.
        squares: The sum of each layer's squared outputs, of shape `(batch, layers)`. It is available during training
            if any layer's output is not binary.
    """

    counts: Tensor
    spikes: Tensor
    maps: dict[str, np.ndarray] | None
    squares: Tensor | None = None


class Accumulator[State](Protocol):
    """Processes a stream in chunks, and accumulates the output in its state."""

    def advance_state(self, x: Input, state: State | None, *, reuse: bool) -> State:
        """Return the state after a chunk.

        Args:
            x: The chunk, of shape `(batch, steps, channels, height, width)`.
            state: The state before the chunk, or None to start from rest.
            reuse: Allow `state` to be overwritten. Otherwise it remains valid.
        """

    def drain_counts(self, state: State) -> Tensor:
        """Return the `(batch, channels, height, width)` output accumulated in `state`, and reset it to zero."""


class Backend[State](Accumulator[State], Protocol):
    """Executes a backbone. Callers must validate the shape of the input; a backend may not check it."""

    name: str

    def rollout(self, x: Input, *, maps: bool, initial_voltages: Mapping[str, Tensor] | None) -> Rollout:
        """Run complete samples, with gradients if grad mode is enabled.

        Args:
            x: The samples, of shape `(batch, steps, channels, height, width)`.
            maps: Also compute `Rollout.maps`.
            initial_voltages: By layer name, the `(batch, channels, height, width)` initial value of the first state
                variable. All other state starts from rest.
        """

    def record_outputs(self, x: Input, state: State | None, names: Sequence[str]) -> tuple[dict[str, Input], State]:
        """Process a chunk without gradients, and record the output of some layers at every step.

        Args:
            x: The chunk, of shape `(batch, steps, channels, height, width)`.
            state: The state before the chunk, or None to start from rest. It remains valid.
            names: The layers to record.

        Returns:
            The `(batch, steps, channels, height, width)` output of each of those layers, and the state after the chunk.
        """


type AnyBackend = Backend[Any]
"""A backend that was selected at run time. Callers pass its state back to it and do not inspect it."""


def merge_squares(graph: Graph, spikes: Tensor, squares: Tensor) -> Tensor | None:
    """Return the value of `Rollout.squares`, which is None if all layers are binary.

    Args:
        graph: The network.
        spikes: The `(batch, layers)` sums of outputs. They supply the value and the gradient for binary layers.
        squares: The `(batch, layers)` sums of squared outputs, which are used for the other layers.
    """
    is_binary = [layer.neuron.is_binary for layer in graph.backbone.layers]
    return None if all(is_binary) else torch.where(torch.tensor(is_binary, device=spikes.device), spikes, squares)


def concatenate_outputs(outputs: Sequence[Tensor]) -> Tensor:
    """Combine the counts of a backbone's output layers into a tensor of shape `(..., *output_shape)`.

    Args:
        outputs: One `(..., height, width, channels)` tensor per output layer. Multiple outputs are flattened and
            concatenated to the channels of a 1x1 map.
    """
    maps = [counts.movedim(-1, -3) for counts in outputs]
    return maps[0] if len(maps) == 1 else torch.cat([counts.flatten(-3) for counts in maps], -1)[..., None, None]


def to_dense(x: Input) -> Tensor:
    """Return `x` as a `(batch, steps, channels, height, width)` tensor."""
    return x.to_dense() if isinstance(x, EventBatch) else x


def slice_steps(x: Input, start: int, stop: int) -> Input:
    """Return a range of steps, in the same representation as `x`.

    Args:
        x: Frames of shape `(batch, steps, channels, height, width)`.
        start: The first step.
        stop: The exclusive last step.
    """
    if stop - start == x.shape[1]:
        return x
    return x.window(start, stop) if isinstance(x, EventBatch) else x[:, start:stop]


class EventIntervals(Intervals):
    """`Intervals` that accept event batches as well as tensors."""

    def slice_steps(self, x: Input, start: int, stop: int) -> Input:
        return slice_steps(x, start, stop)

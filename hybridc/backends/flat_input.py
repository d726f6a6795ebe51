"""An adapter for lowered backbones that treat each input element as one channel of a 1x1 map."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from hybridc.backends.base import Backend, Input, Rollout
from hybridc.data import EventBatch
from hybridc.graph.backbone import INPUT


class FlatInputAdapter[State](Backend[State]):
    """Reshapes every input to `(batch, steps, channels * height * width, 1, 1)`.

    Args:
        backend: The backend that receives the reshaped input.
    """

    def __init__(self, backend: Backend[State]) -> None:
        self.backend, self.name = backend, backend.name

    def rollout(self, x: Input, *, maps: bool, initial_voltages: Mapping[str, Tensor] | None) -> Rollout:
        rollout = self.backend.rollout(_flatten_frames(x), maps=maps, initial_voltages=initial_voltages)
        if rollout.maps:
            rollout.maps[INPUT] = rollout.maps[INPUT].reshape(x.shape[2:])
        return rollout

    def advance_state(self, x: Input, state: State | None, *, reuse: bool) -> State:
        return self.backend.advance_state(_flatten_frames(x), state, reuse=reuse)

    def record_outputs(self, x: Input, state: State | None, names: Sequence[str]) -> tuple[dict[str, Input], State]:
        return self.backend.record_outputs(_flatten_frames(x), state, names)

    def drain_counts(self, state: State) -> Tensor:
        return self.backend.drain_counts(state)


def _flatten_frames(x: Input) -> Input:
    shape = (*x.shape[:2], math.prod(x.shape[2:]), 1, 1)
    return EventBatch(x.cells, x.offsets, shape) if isinstance(x, EventBatch) else x.reshape(shape)

"""Static types of the classes that an emitted model.py defines.

The emitted classes exist only after `load_module` has executed their source, and do not inherit from these classes.
Use these in annotations only, and import them under `TYPE_CHECKING` where torch is imported lazily.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from torch import Tensor, nn

from hybridc.emit.streams import Stream

type StateTensors = dict[str, Tensor]
"""A backbone's recurrent tensors by `<layer>.<state>`, each of shape (batch, channels, height, width)."""

type HeadState = dict[str, Tensor]
"""A head's recurrent tensors by key. The first dimension of each is the batch."""

type StepCallback = Callable[[Mapping[str, Tensor]], None]
"""Receives one step's input and, unless the step is idle, each layer's output, as (batch, channels, height, width)."""


class BackboneState(Protocol):
    """The state of an emitted backbone between two chunks of a stream."""

    tensors: StateTensors


class EmittedLayer(nn.Conv2d):
    """A backbone layer: a convolution and its neurons. Each neuron parameter is an attribute of the same name.

    A model.py defines only the members that its network uses.
    """

    state_names: list[str]
    norm: nn.BatchNorm2d | None
    delays: nn.ParameterDict  # learned delays in [0, 1], by the index of their edge
    folded_cache: list[Tensor | None] | None  # the result of `folded`, or None to disable caching

    # Clamp the learned neuron parameters and delays to their bounds.
    project: Callable[[], None]
    # Return the weight of the equivalent undilated convolution, with delays and norm folded in.
    effective_weight: Callable[[], Tensor]
    # Return that convolution's bias, of shape (channels,).
    effective_bias: Callable[[], Tensor | None]
    # Return the folded weight and bias and, for scaled fixed point, both scales and the weight unit.
    folded: Callable[[], tuple[Tensor | None, ...]]
    # Return the folded weight and bias before quantization.
    get_unrounded_parameters: Callable[[], tuple[Tensor, Tensor | None]]
    # Return the scales of the input-driven and of the spike-driven states.
    get_scales: Callable[[], list[Tensor]]


class EmittedLayers(nn.ModuleDict):
    """A backbone's layers by name."""

    def __getitem__(self, key: str) -> EmittedLayer:
        raise NotImplementedError

    def values(self) -> Iterator[EmittedLayer]:  # type: ignore[override]
        raise NotImplementedError

    def items(self) -> Iterable[tuple[str, EmittedLayer]]:  # type: ignore[override]
        raise NotImplementedError


class EmittedBackbone(nn.Module):
    """The spiking backbone. A frame is (batch, channels, height, width); a chunk has a step dimension after `batch`."""

    layers: EmittedLayers

    # Map a frame to zero tensors for its batch.
    create_zero_state: Callable[[Tensor], StateTensors]
    # Map a frame to the state in which a sample starts, with dropout masks and idle steps.
    create_initial_state: Callable[[Tensor], BackboneState]
    # Standardize a chunk and repeat its frames. Defined only if the network does either.
    preprocess_input: Callable[[Tensor], Tensor]
    # Map a frame and the state to each layer's spikes and the next state.
    step: Callable[[Tensor, StateTensors], tuple[dict[str, Tensor], StateTensors]]
    # Map each layer's spikes to the head's input.
    select_output: Callable[[dict[str, Tensor]], Tensor]
    # Return the output accumulated in a state, and reset it to zero.
    drain_counts: Callable[[BackboneState], Tensor]

    def advance_state(
        self, x: Tensor, state: BackboneState | None, *, reuse: bool = False, step_callback: StepCallback | None = None
    ) -> BackboneState:
        """Return the state after the chunk `x`.

        Args:
            x: Input of shape (batch, steps, channels, height, width).
            state: State before `x`, or None for the zero state.
            reuse: Ignored; `state` always stays valid.
            step_callback: Called after each step.
        """
        raise NotImplementedError

    def update_norms(self, get_output: Callable[[str, int], Tensor], *, keep_output: bool = False) -> None:
        """Update the norms' running statistics. Defined only if a layer has a norm.

        Args:
            get_output: Maps a layer name and a step to that layer's (batch, channels, height, width) output.
            keep_output: Replace the statistics, and adjust the affine parameters so that outputs do not change.
        """
        raise NotImplementedError


class EmittedHead(nn.Module):
    """The head, which maps (batch, intervals, channels, height, width) spike counts to predictions."""

    def step(self, count: Tensor, state: HeadState | None = None) -> tuple[Tensor, HeadState]:
        """Return the prediction after one interval, and the next state.

        Args:
            count: The interval's spike counts, of shape (batch, channels, height, width).
            state: State after the previous interval, or None at the start of a stream.
        """
        raise NotImplementedError


class EmittedModel(nn.Module):
    """The complete network."""

    backbone: EmittedBackbone
    head: EmittedHead

    def step(self, chunk: Tensor, state: Stream | None = None) -> tuple[Tensor, Stream]:
        """Return the (batch, intervals, ...) predictions of the intervals that end in `chunk`, and the next state.

        Args:
            chunk: Input of shape (batch, steps, channels, height, width).
            state: State after the previous chunk, or None at the start of a stream.
        """
        raise NotImplementedError

"""The complete hybrid network: a spiking backbone and a head."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from hybridc.backends import Accumulator, Input, Rollout
from hybridc.backends.base import EventIntervals
from hybridc.emit import load_module
from hybridc.emit.streams import Stream
from hybridc.errors import HybridcError
from hybridc.graph import Graph, build_graph, load_spec
from hybridc.graph.analysis.memory import check_memory
from hybridc.graph.backbone import Shape
from hybridc.model.backbone import Backbone
from hybridc.model.inputs import validate_input
from hybridc.model.stream import SpikeAccumulator, resolve_stream_state
from hybridc.plugins import HEADS
from hybridc.spec import Spec
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.spec.plugin import PluginSpec

type HeadModule = Any
"""An `EmittedHead`, whose submodules depend on the task, or a custom `nn.Module` with an optional `step` method."""

type AnyHeadState = Any
"""The state that a head's `step` returns or, for a head without `step`, a tuple of the latest intervals' counts."""


class Model(nn.Module):
    """A hybrid network. Inputs are event batches or tensors.

    Args:
        spec: The validated spec.
        backend: "auto", "event", "triton" or "torch".
        head: A module that replaces the spec's head. Its input is (batch, intervals, channels, height, width).
    """

    class_names: tuple[str, ...] = ()
    """The names of the classes or outputs, if the model was loaded from a run."""

    def __init__(self, spec: Spec, backend: str = "auto", head: nn.Module | None = None) -> None:
        super().__init__()
        self.spec, self.graph = spec, build_graph(spec)
        check_memory(self.graph)
        if head is None and self.graph.head.module:
            head = _build_plugin_head(self.graph, self.graph.head.module)
        if head is not None and self.graph.head.output.maps:
            raise HybridcError(
                "A detector does not support a custom `head`, because its priors are derived from the spec's head. "
                "Define the head as the `layers` of a stack."
            )
        emitted_module = load_module(self.graph)
        self.backbone = Backbone(self.graph, emitted_module.Backbone(), backend)
        self.head: HeadModule = emitted_module.Head() if head is None else head
        self._intervals = EventIntervals(self.graph.intervals, self.graph.steps, reset=self.graph.stream_reset)
        self._backends = self.backbone.backends
        self._empty_predictions = torch.empty(0)
        self._needs_preprocessing = self.graph.steps_per_frame > 1 or self.graph.standardized_frames > 0

    @property
    def backend(self) -> str:
        """The backend of the latest call; after construction or `.to()`, that of a call without input gradient."""
        return self._backends.get_latest_choice()[0].name

    @property
    def backend_reason(self) -> str:
        """The reason why `backend` was selected."""
        return self._backends.get_latest_choice()[1]

    @property
    def has_custom_head(self) -> bool:
        """Whether the head is a user-defined module rather than an emitted one."""
        return type(self.head).__module__ != type(self.backbone.layers).__module__

    def forward(
        self,
        x: Input,
        return_rollout: bool = False,  # not keyword-only: torch.onnx.export(dynamo=False) passes defaults by position
        every_output: bool = False,
        noise: torch.Generator | None = None,
    ) -> Tensor | tuple[Tensor, Rollout]:
        """Run the network on complete samples.

        Args:
            x: Input of shape (batch, steps, channels, height, width). If a frame is one row of one channel, a tensor
                of shape (batch, steps, features) is also accepted.
            return_rollout: Return `(outputs, rollout)` instead of `outputs`.
            every_output: Return the output after each interval, as (batch, intervals, ...).
            noise: The generator for random initial voltages, as in `Backbone.rollout`.

        Returns:
            Logits of shape (batch, classes) or, for a detector, (batch, priors, 5 + classes), which `boxes` decodes.
        """
        if isinstance(x, Tensor) and x.dim() == 3 and (1, 1, x.shape[2]) == self.graph.backbone.input_shape:
            x = x[:, :, None, None]
        head = self.each_output if every_output else self.head
        if not return_rollout and noise is None:
            return head(self.backbone(x))
        rollout = self.backbone.rollout(x, noise=noise)
        outputs = head(rollout.counts)
        return (outputs, rollout) if return_rollout else outputs

    def each_output(self, counts: Tensor) -> Tensor:
        """Return the prediction after each interval, as (batch, intervals, ...), ordered by the intervals' ends.

        Args:
            counts: The backbone's output, of shape (batch, intervals, channels, height, width).
        """
        stops = [stop for _, stop in self.graph.intervals]
        return self._run_head_per_interval(counts[:, sorted(range(len(stops)), key=stops.__getitem__)], None)[0]

    def boxes(self, output: Tensor, min_score: float | None = None) -> Tensor:
        """Decode one prediction of a detector.

        Args:
            output: The prediction for one sample, of shape (priors, 5 + classes).
            min_score: The minimum probability of a box. Defaults to the task's.

        Returns:
            A (boxes, 6) tensor of x0, y0, x1, y1, probability and class. Coordinates are in input pixels.
        """
        if not hasattr(self.head, "detector") or output.shape != self.graph.head.output.shape:
            raise HybridcError(
                "boxes() expects one prediction of a detector, as in model.boxes(model(x)[0]), "
                f"but got shape {tuple(output.shape)} for task {self.spec.task.kind!r}."
            )
        return self.head.detector.boxes(output.detach(), *([] if min_score is None else [min_score]))

    def step(self, chunk: Input, state: Stream | None = None, *, reuse: bool = False) -> tuple[Tensor, Stream]:
        """Run inference on the next chunk of a stream, without gradients or dropout.

        Args:
            chunk: Input of shape (batch, steps, channels, height, width), with any number of steps.
            state: The state after the previous chunk, or None to start a stream.
            reuse: Allow overwriting `state`, which invalidates it and avoids copying every voltage.

        Returns:
            The (batch, intervals, ...) predictions of the intervals that end in `chunk`, and the next state.
        """
        backend, frame_shape = self._backends.select_backend()[0], self.graph.backbone.input_shape
        if self._needs_preprocessing:
            validate_input(chunk, frame_shape)
            chunk = self.backbone.preprocess_input(chunk)
        return self._process_chunk(backend, backend.name, frame_shape, chunk, state, reuse=reuse)

    def readout(self, spikes: Input, state: Stream | None = None) -> tuple[Tensor, Stream]:
        """Run only the head on the next chunk of a stream, and return the same values as `step`.

        Args:
            spikes: The output of `Backbone.step`, of shape (batch, steps, channels, height, width).
            state: The state after the previous chunk, or None to start a stream.
        """
        frame_shape = self.graph.backbone.output_shape
        return self._process_chunk(SpikeAccumulator(), "readout", frame_shape, spikes, state, reuse=False)

    def _process_chunk[State](
        self,
        accumulator: Accumulator[State],
        owner_name: str,
        frame_shape: Shape,
        chunk: Input,
        state: Stream | None,
        *,
        reuse: bool,
    ) -> tuple[Tensor, Stream]:
        batch_size, _ = validate_input(chunk, frame_shape)
        state = resolve_stream_state(state, batch_size, (owner_name, self.graph))
        counts, state = self._intervals.process_chunk(accumulator, chunk, state, reuse=reuse)
        if counts:
            channels_last_counts = torch.stack([count.movedim(1, -1) for _, count in counts], 1)
            predictions, head_state = self._run_head_inference(channels_last_counts, state.head_state)
            return predictions, state._replace(head_state=head_state)
        if self._empty_predictions.shape[0] != batch_size:
            device = self.backbone.layers[self.graph.backbone.output.name].weight.device
            self._empty_predictions = torch.empty(batch_size, 0, *self.graph.head.output.shape, device=device)
        return self._empty_predictions, state

    @torch.no_grad()
    def _run_head_inference(
        self, channels_last_counts: Tensor, head_state: AnyHeadState
    ) -> tuple[Tensor, AnyHeadState]:
        counts = channels_last_counts.movedim(-1, 2).to(next(self.head.parameters(), channels_last_counts))
        with _use_eval_mode(self.head):
            return self._run_head_per_interval(counts, head_state)

    def _run_head_per_interval(self, counts: Tensor, head_state: AnyHeadState) -> tuple[Tensor, AnyHeadState]:
        """Return the (batch, intervals, ...) predictions for `counts`, and the head's next state."""
        if self._head_is_stateless:
            # Batch the intervals: on small feature maps, the call overhead exceeds the arithmetic.
            return self.head(counts.flatten(0, 1).unsqueeze(1)).unflatten(0, counts.shape[:2]), None
        predictions = []
        for count in counts.unbind(1):
            if hasattr(self.head, "step"):
                prediction, head_state = self.head.step(count, head_state)
            else:  # a custom head receives a sliding window with as many intervals as a sample has
                head_state = (*(head_state or [torch.zeros_like(count)] * len(self.graph.intervals))[1:], count)
                prediction = self.head(torch.stack(head_state, 1))
            predictions.append(prediction)
        return torch.stack(predictions, 1), head_state

    @property
    def _head_is_stateless(self) -> bool:
        """Whether each prediction depends on only one interval."""
        if self.has_custom_head:
            return len(self.graph.intervals) == 1 and not hasattr(self.head, "step")
        head = self.graph.head
        return head.window == 1 and all(stack.window == 1 for stack in head.stacks) and not head.is_temporal

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._empty_predictions = torch.empty(0)  # reallocated on the new device at its next use
        return super()._apply(fn, recurse)

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[object, ...]]:
        # Emitted classes are not importable, so the pickle contains the spec, which is compiled again on loading.
        tensors, head = self.state_dict(keep_vars=True), self.head if self.has_custom_head else None
        return _unpickle, (self.spec, self._backends.requested_name, head, tensors, self.training)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        memo[id(self)] = clone = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(vars(self), memo))
        return clone


def _build_plugin_head(graph: Graph, plugin: PluginSpec) -> nn.Module:
    input_shape = (len(graph.intervals), *graph.head.input_shape)
    head = HEADS.bind(plugin.kind, 2, plugin.options)(input_shape, graph.head.output.shape)
    if not isinstance(head, nn.Module):
        raise HybridcError(
            f"head plug-in {plugin.kind!r} returned a {type(head).__name__}\n  Return a torch.nn.Module."
        )
    return head


def _unpickle(spec: Spec, backend: str, head: nn.Module | None, tensors: dict[str, Tensor], training: bool) -> Model:
    """Rebuild a pickled model. Existing pickles refer to this function by name, and pass all arguments by position."""
    # A spec that an earlier release pickled lacks the fields that were added since.
    spec = load_spec(spec.model_dump(mode="json", by_alias=True, warnings=False), stored=True)
    with torch.random.fork_rng(devices=[]):
        model = Model(spec, backend, head)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(tensors[name].requires_grad)
    model.load_state_dict(tensors, assign=True)
    return model.train(training)


@contextmanager
def _use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, and restore the mode of each submodule on exit."""
    training_modules = [submodule for submodule in module.modules() if submodule.training]
    try:
        for submodule in training_modules:
            submodule.training = False
        yield
    finally:
        for submodule in training_modules:
            submodule.training = True


def compile(
    spec: str | Path | Mapping[str, YamlValue] | Spec,
    overrides: Mapping[str, YamlValue] | None = None,
    backend: str = "auto",
    head: nn.Module | None = None,
) -> Model:
    """Build the network of a spec, with weights drawn from PyTorch's global generator.

    Args:
        spec: The path of a YAML spec, its content as a mapping, or a validated spec.
        overrides: Values that replace the spec's, by dotted field path.
        backend: "auto", "event", "triton" or "torch".
        head: A module that replaces the spec's head. Its input is (batch, intervals, channels, height, width).
    """
    return Model(load_spec(spec, overrides), backend, head)

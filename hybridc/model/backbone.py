"""The spiking backbone of a model, which dispatches each call to a backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from hybridc.backends import BackendSelector, Input, Rollout, slice_steps, to_dense
from hybridc.backends.base import EventIntervals
from hybridc.backends.selection import is_tracing
from hybridc.data import EventBatch
from hybridc.emit.backbone import count_norm_samples
from hybridc.emit.protocols import EmittedBackbone
from hybridc.emit.streams import Stream
from hybridc.errors import HybridcError
from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT
from hybridc.graph.passes.delays import compute_delay_steps
from hybridc.model import calibration, initialization
from hybridc.model.inputs import validate_input
from hybridc.model.stream import OutputRecorder, resolve_stream_state

RECORDING_CHUNK_STEPS = 16  # bounds the memory of `iterate_cumulative_maps`


class Backbone(nn.Module):
    """The spiking layers of a network. Inputs are event batches or tensors.

    Args:
        graph: The network.
        emitted_backbone: The emitted module whose layers this one shares and initializes.
        backend: "auto", "event", "triton" or "torch".
    """

    def __init__(self, graph: Graph, emitted_backbone: EmittedBackbone, backend: str) -> None:
        super().__init__()
        self.graph = graph
        self.layers = emitted_backbone.layers
        self.backends = BackendSelector(graph, emitted_backbone, backend)
        self._standardize = emitted_backbone.preprocess_input if graph.standardized_frames else None
        self._update_norms = getattr(emitted_backbone, "update_norms", None)
        with torch.no_grad():
            for layer in graph.backbone.layers:
                if not layer.has_fixed_weights:
                    self.layers[layer.name].weight.copy_(initialization.draw_weight(layer, graph))

    def forward(self, x: Input) -> Tensor:
        """Return the output layer's spike counts, of shape (batch, intervals, channels, height, width).

        Args:
            x: Complete samples of shape (batch, steps, channels, height, width).
        """
        return self.rollout(x).counts

    def rollout(self, x: Input, maps: bool = False, noise: torch.Generator | None = None) -> Rollout:
        """Return the output layer's spike counts and the activity of all layers.

        Args:
            x: Complete samples of shape (batch, steps, channels, height, width).
            maps: Also return each layer's spike totals per neuron.
            noise: A generator for initial voltages with mean threshold / 2 and standard deviation threshold / 10.
                If None, neurons start at rest.
        """
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            # torch.compile cannot trace the kernels, and would unroll every step of the reference backend.
            return torch.compiler.disable(self.rollout)(x, maps, noise)
        batch_size, step_count = validate_input(x, self.graph.backbone.input_shape)
        if step_count != self.graph.frame_count:
            raise HybridcError(
                f"The input has {step_count} steps but the spec has {self.graph.frame_count}. "
                "Set input.steps, or use step() for input of any length."
            )
        x = self.preprocess_input(x)
        if self.training and torch.is_grad_enabled() and not is_tracing():
            self.project()
            self._update_norm_statistics(x)
        initial_voltages = None if noise is None else self._draw_initial_voltages(batch_size, noise)
        input_requires_grad = isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
        backend, _ = self.backends.select_backend(input_requires_grad=input_requires_grad)
        return backend.rollout(x, maps=maps, initial_voltages=initial_voltages)

    def preprocess_input(self, x: Input) -> Input:
        """Standardize, round or repeat the frames of `x`, as the spec requires.

        Args:
            x: Input of shape (batch, frames, channels, height, width).

        Returns:
            The layers' input, of shape (batch, frames * steps_per_frame, channels, height, width).
        """
        steps_per_frame = self.graph.steps_per_frame
        if self._standardize:
            if x.shape[1] % self.graph.frame_count:
                raise HybridcError(
                    f"input.standardize requires chunks of complete samples: expected a multiple of "
                    f"{self.graph.frame_count} steps, but got {x.shape[1]}."
                )
            return self._standardize(to_dense(x).float()) if x.shape[1] else x
        if self.graph.backbone.weight_bits and isinstance(x, Tensor) and x.is_floating_point():
            return x.round() + (x - x.detach()) if x.requires_grad else x.round()
        if steps_per_frame == 1:
            return x
        return x.repeat_steps(steps_per_frame) if isinstance(x, EventBatch) else x.repeat_interleave(steps_per_frame, 1)

    def iterate_cumulative_maps(self, x: Input, stops: Sequence[int]) -> Iterator[dict[str, np.ndarray]]:
        """Yield, for each of `stops`, the `Rollout.maps` of a rollout that ends there.

        Args:
            x: Input of shape (batch, steps, channels, height, width).
            stops: Step counts in ascending order.

        Yields:
            The (channels, height, width) totals of the input and each layer. The next iteration updates them in place.
        """
        backend, _ = self.backends.select_backend()
        shapes, layer_names = self.graph.backbone.shapes, list(self.graph.backbone.layers_by_name)
        totals = {name: np.zeros(shape) for name, shape in shapes.items()}
        x, state, previous_stop = self.preprocess_input(x), None, 0
        for stop in stops:
            for start in range(previous_stop, stop, RECORDING_CHUNK_STEPS):
                chunk = slice_steps(x, start, min(stop, start + RECORDING_CHUNK_STEPS))
                outputs, state = backend.record_outputs(chunk, state, layer_names)
                for name, spikes in (outputs | {INPUT: chunk}).items():
                    if isinstance(spikes, EventBatch):
                        totals[name] += np.bincount(spikes.cells, minlength=shapes[name].size).reshape(shapes[name])
                    else:
                        totals[name] += spikes.sum((0, 1)).cpu().numpy()
            previous_stop = stop
            yield totals

    def raster(self, x: Input) -> dict[str, Tensor]:
        """Return each layer's output, of shape (batch, steps, channels, height, width), without gradients.

        Args:
            x: Input of shape (batch, steps, channels, height, width).
        """
        _, step_count = validate_input(x, self.graph.backbone.input_shape)
        if not step_count:
            raise HybridcError("raster() requires at least one step, but the input has 0.")
        return {name: to_dense(output) for name, output in self._record_all_layers(self.preprocess_input(x)).items()}

    def step(self, chunk: Input, state: Stream | None = None) -> tuple[Input, Stream]:
        """Run the backbone on the next chunk of a stream.

        Args:
            chunk: Input of shape (batch, steps, channels, height, width).
            state: The state after the previous chunk, or None to start a stream.

        Returns:
            The (batch, steps, channels, height, width) output for `Model.readout`, and the next state. The output is
            an event batch if all output layers are binary, and otherwise a tensor.
        """
        batch_size, _ = validate_input(chunk, self.graph.backbone.input_shape)
        chunk = self.preprocess_input(chunk)
        backend, backbone = self.backends.select_backend()[0], self.graph.backbone
        state = resolve_stream_state(state, batch_size, (f"{backend.name} backbone", self.graph))
        recorder = OutputRecorder(backend, backbone.outputs)
        intervals = EventIntervals((), self.graph.steps, reset=self.graph.stream_reset)
        _, state = intervals.process_chunk(recorder, chunk, state, reuse=False)
        outputs = recorder.chunks or [torch.zeros(batch_size, 0, *backbone.output_shape)]
        if not all(backbone.layers_by_name[name].neuron.is_binary for name in backbone.outputs):
            return torch.cat([to_dense(output) for output in outputs], 1), state
        events = [
            output if isinstance(output, EventBatch) else EventBatch.from_dense(output.cpu()) for output in outputs
        ]
        return EventBatch.join(events), state

    def calibrate(self, x: Input, rate: float | Mapping[str, float] = 0.01) -> None:
        """Rescale the weights so that each spiking layer fires at approximately `rate` on `x`.

        Rates are measured over the steps in which a layer lies on a path from the input to the output.

        Args:
            x: Input of shape (batch, steps, channels, height, width). If it is all zero, nothing is changed.
            rate: Spikes per neuron and step, or a mapping from the layers to calibrate to their rates.
        """
        validate_input(x, self.graph.backbone.input_shape)
        if not (len(x.cells) if isinstance(x, EventBatch) else x.any()):
            return
        if not isinstance(rate, Mapping):
            rate = {layer.name: rate for layer in self.graph.backbone.layers if layer.neuron.is_spiking}
        backend, x = self.backends.select_backend()[0], self.preprocess_input(x)
        weights = {name: self.layers[name].weight for name in rate}
        get_rates = partial(calibration.measure_rates, self.graph, backend, x)
        calibration.calibrate_weights(self.graph, weights, rate, get_rates)
        self._update_norm_statistics(x, keep_output=True)

    def neuron_parameters(self) -> list[nn.Parameter]:
        """Return the learned thresholds, leaks, delays and norm parameters, which should have no weight decay."""
        parameters = []
        for layer in self.graph.backbone.layers:
            module = self.layers[layer.name]
            parameters += [getattr(module, name) for name in layer.neuron.learned_names]
            parameters += module.delays.values() if layer.learns_delays else ()
            parameters += module.norm.parameters() if layer.norm and module.norm else ()
        return parameters

    def learned_delays(self) -> dict[str, Tensor]:
        """Return the learned delays as integer steps, by `source->target`. Each broadcasts over its edge's weights."""
        delays = {}
        for layer in self.graph.backbone.layers:
            for index, edge in enumerate(layer.edges):
                if edge.learn:
                    parameter = self.layers[layer.name].delays[str(index)]
                    delays[f"{edge.source}->{layer.name}"] = compute_delay_steps(edge, parameter.detach()).long()
        return delays

    def project(self) -> None:
        """Clamp the neuron parameters and delays to their bounds. A forward pass in training mode also does this."""
        for layer in self.layers.values():
            layer.project()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.backends.latest_choice = None  # a new device or dtype may require another backend
        return super()._apply(fn, recurse)

    def _record_all_layers(self, x: Input) -> dict[str, Input]:
        """Return each layer's output at every step of the preprocessed input `x`."""
        backend, _ = self.backends.select_backend()
        return backend.record_outputs(x, None, list(self.graph.backbone.layers_by_name))[0]

    @torch.no_grad()
    def _update_norm_statistics(self, x: Input, *, keep_output: bool = False) -> None:
        """Update the norms' running statistics from the first `count_norm_samples` samples of `x`."""
        if self._update_norms is None:
            return
        sample_slice = slice(count_norm_samples(self.graph.backbone))
        x = x.select(sample_slice) if isinstance(x, EventBatch) else x[sample_slice]
        outputs = self._record_all_layers(x) | {INPUT: x}
        weight = self.layers[self.graph.backbone.output.name].weight

        @cache
        def get_output(name: str, step: int) -> Tensor:
            return to_dense(slice_steps(outputs[name], step, step + 1))[:, 0].to(weight)

        self._update_norms(get_output, keep_output=keep_output)

    def _draw_initial_voltages(self, batch_size: int, generator: torch.Generator) -> dict[str, Tensor]:
        """Return (batch, channels, height, width) voltages for each layer that has a state and a threshold."""
        voltages = {}
        for layer in self.graph.backbone.layers:
            if layer.neuron.fire_nodes and layer.neuron.state:
                threshold = getattr(self.layers[layer.name], "threshold", torch.ones(())).detach().cpu()
                if self.graph.backbone.is_scaled:
                    threshold = threshold * self.layers[layer.name].get_scales()[0].cpu()
                fractions = torch.normal(0.5, 0.1, (batch_size, *layer.shape), generator=generator)
                voltages[layer.name] = fractions * threshold.view(-1, 1, 1)
        return voltages

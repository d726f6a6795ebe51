"""The forward and backward pass of a batch on the GPU.

The forward pass saves one byte per spike, and a checkpoint of the neuron states at the start of each block of steps.
Within a block, a layer outside any cycle convolves all steps at once and scans them in one kernel.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from hybridc.backends.gpu import kernels
from hybridc.backends.gpu.launch import bind_grid
from hybridc.backends.gpu.schedule import Schedule
from hybridc.backends.gpu.state import DeviceInput, State, get_map_shape
from hybridc.graph.backbone import INPUT, Layer


class LayerParameters(NamedTuple):
    weight: Tensor
    neuron: Tensor  # all neuron parameters, concatenated in the order of `NeuronKernels`


class _GradientSums(NamedTuple):
    """A layer's partial sums, which are reduced to its gradients at the end of the backward pass."""

    weight: Tensor  # see `Convolution.allocate_grad_sums`
    shared: Tensor  # (programs, shared parameters)
    per_channel: Tensor  # (per-channel parameters, batch, height, width, channels)


def _split_range(start: int, stop: int, length: int) -> list[tuple[int, int]]:
    return [(offset, min(offset + length, stop)) for offset in range(start, stop, length)]


def _view_for_kernel(spikes: Tensor) -> Tensor:
    """Return float8 spikes as uint8, and float32 outputs unchanged."""
    return spikes if spikes.dtype is torch.float32 else spikes.view(torch.uint8)


class BatchPass:
    """One forward pass over a batch, and optionally its backward pass.

    Each layer's spike buffer starts with the history from `state`, so that a delayed read is a view.

    Args:
        schedule: Plan of the backbone.
        parameters: Each layer's parameters, in the order of the backbone's layers.
        inputs: Input of the batch.
        state: Initial state. Its neuron states are updated in place.
        needs_grad: Whether to save the checkpoints that `backward` needs.

    Attributes:
        blocks: The [start, stop) of each block of steps.
        totals: Each layer's outputs summed over the steps, as (batch, height, width, channels).
    """

    def __init__(
        self,
        schedule: Schedule,
        parameters: Sequence[LayerParameters],
        inputs: DeviceInput,
        state: State,
        *,
        needs_grad: bool,
    ) -> None:
        self.schedule, self.backbone, self.inputs, self.state = schedule, schedule.backbone, inputs, state
        self.parameters = dict(zip(self.backbone.layers_by_name, parameters, strict=True))
        self._forward_weights = {
            name: schedule.convolutions[name].pack_forward_weights(p.weight) for name, p in self.parameters.items()
        }
        self._needs_grad = needs_grad
        self._block_steps = schedule.compute_block_steps(inputs.batch_size, inputs.step_count, needs_grad=needs_grad)
        self.blocks = _split_range(0, inputs.step_count, self._block_steps)
        self._input_history = state.get_view("history", INPUT).clone()
        self._spikes, self.totals = {}, {}
        for name, layer in self.backbone.layers_by_name.items():
            ring_length = self.backbone.ring_lengths[name]
            dtype = torch.float8_e5m2 if layer.neuron.is_binary else torch.float32
            self._spikes[name] = self._allocate_maps(layer, ring_length + inputs.step_count, dtype)
            self._spikes[name][:ring_length] = state.get_view("history", name)
            self.totals[name] = self._allocate_maps(layer, 1).zero_()[0]
        self._checkpoints: list[Tensor] = []

    def get_spikes(self, name: str, start: int, stop: int) -> Tensor:
        """Return the outputs of a layer, or the input, as (steps, batch, height, width, channels).

        Args:
            name: Name of the layer, or `INPUT`.
            start: First step. Negative steps come from the initial state.
            stop: End of the range of steps, exclusive.
        """
        ring_length = self.backbone.ring_lengths[name]
        if name != INPUT:
            return self._spikes[name][ring_length + start : ring_length + stop]
        segments = [self._input_history[ring_length + start : ring_length + min(stop, 0)]] if start < 0 else []
        segments += [self.inputs.get_frames(max(start, 0), stop)] if stop > 0 else []
        return torch.cat(segments) if len(segments) > 1 else segments[0]

    def forward(self) -> None:
        """Compute every layer's outputs for all steps."""
        for block in self.blocks:
            if self._needs_grad:
                self._checkpoints.append(self.state.neuron_buffer.clone())
            for layers, segment_length in self.schedule.stages:
                for segment in _split_range(*block, segment_length):
                    for layer in layers:
                        self._run_layer(layer, self._get_sources(layer, *segment), self.state, *segment, replay=False)

    def collect_results(self) -> tuple[Tensor, ...]:
        """Return the differentiable results of `forward`.

        Returns:
            First each layer's sum of outputs, as (batch, 1, layers), or as (batch, 2, layers) with the sums of squares
            if any layer is not binary. Then each output layer's (batch, intervals, height, width, channels) counts.
        """
        intervals, layers = self.schedule.graph.intervals, self.backbone.layers
        counts = [
            torch.stack([self._count_spikes(name, *interval) for interval in intervals], 1)
            for name in self.backbone.outputs
        ]
        sums = [total.sum((1, 2, 3)) for total in self.totals.values()]
        if not all(layer.neuron.is_binary for layer in layers):
            sums += [
                layer_sum if layer.neuron.is_binary else self._sum_squares(layer)
                for layer, layer_sum in zip(layers, sums, strict=True)
            ]
        return torch.stack(sums, 1).unflatten(1, (len(sums) // len(layers), -1)), *counts

    def store_final_state(self) -> None:
        """Write the history and the counts to `state`, so that another pass can continue the stream."""
        step_count = self.inputs.step_count
        for name, ring_length in self.backbone.ring_lengths.items():
            if ring_length:
                self.state.get_view("history", name).copy_(self.get_spikes(name, step_count - ring_length, step_count))
        for name in self.backbone.outputs:
            self.state.get_view("counts", name).add_(self.totals[name])

    def backward(self, grad_sums: Tensor, *grad_counts: Tensor) -> list[Tensor]:
        """Return the gradients of each layer's weight and neuron parameters, as a flat list.

        Args:
            grad_sums: Gradient of the first tensor of `collect_results`.
            *grad_counts: Gradients of its other tensors.
        """
        layers, convolutions = self.backbone.layers_by_name, self.schedule.convolutions
        self._grad_totals = dict(zip(layers, grad_sums.permute(2, 1, 0).contiguous(), strict=True))
        self._grad_state = self.state.wrap_buffer(torch.zeros_like(self.state.neuron_buffer))
        self._gradient_sums = {name: self._allocate_gradient_sums(layer) for name, layer in layers.items()}
        self._backward_weights = {
            name: convolutions[name].pack_backward_weights(p.weight) for name, p in self.parameters.items()
        }
        self._grad_spikes = {
            name: self._allocate_maps(layer, self.backbone.ring_lengths[name] + self._block_steps)
            for name, layer in layers.items()
        }
        for (start, stop), checkpoint in zip(self.blocks[::-1], self._checkpoints[::-1], strict=True):
            self._block_start = start
            self._initialize_grad_spikes(start, stop, grad_counts)
            for stage, segment_length in self.schedule.stages[::-1]:
                self._run_stage_backward(stage, segment_length, self.state.wrap_buffer(checkpoint), start, stop)
        gradients = []
        for name, sums in self._gradient_sums.items():
            neuron_grads = [sums.shared.sum(0)]
            if len(sums.per_channel):
                neuron_grads.append(sums.per_channel.sum((1, 2, 3)).flatten())
            has_parameters = len(neuron_grads) > 1 or neuron_grads[0].numel()
            grad_neuron = torch.cat(neuron_grads) if has_parameters else sums.shared.new_zeros(1)
            gradients += [convolutions[name].reduce_grad_sums(sums.weight), grad_neuron]
        del self._grad_spikes, self._grad_state, self._gradient_sums, self._backward_weights
        return gradients

    def _sum_squares(self, layer: Layer) -> Tensor:
        return self.get_spikes(layer.name, 0, self.inputs.step_count).square().sum((0, 2, 3, 4))

    def _count_spikes(self, name: str, start: int, stop: int) -> Tensor:
        segments = _split_range(start, stop, self._block_steps)
        return reduce(torch.add, (self.get_spikes(name, *segment).float().sum(0) for segment in segments))

    def _allocate_gradient_sums(self, layer: Layer) -> _GradientSums:
        name, neuron_kernels = layer.name, self.schedule.kernels[layer.name]
        image_count = self._block_steps * self.inputs.batch_size
        return _GradientSums(
            self.schedule.convolutions[name].allocate_grad_sums(self.parameters[name].weight, image_count),
            self.state.buffer.new_zeros(self._count_programs(name), len(neuron_kernels.shared_names)),
            self._allocate_maps(layer, len(neuron_kernels.per_channel_names)).zero_(),
        )

    def _initialize_grad_spikes(self, start: int, stop: int, grad_counts: Sequence[Tensor]) -> None:
        """Prepare the spike gradients of the block [start, stop), from the following block and from the counts."""
        for name, grad_spikes in self._grad_spikes.items():
            # The following block read this block's last steps, and left their gradients at the start of the buffer.
            ring_length = self.backbone.ring_lengths[name]
            grad_history = grad_spikes[:ring_length]
            grad_last_steps = self._get_grad_spikes(name, stop - ring_length, stop)
            if stop == self.inputs.step_count:
                grad_last_steps.zero_()
            else:  # the two ranges overlap if the block is shorter than the ring
                grad_last_steps.copy_(grad_history if stop - start >= ring_length else grad_history.clone())
            if name not in self.schedule.first_grad_writers:
                grad_spikes[: stop - start].zero_()
        for name, grad_output in zip(self.backbone.outputs, grad_counts, strict=True):
            for interval, grad_count in zip(self.schedule.graph.intervals, grad_output.unbind(1), strict=True):
                overlap_start, overlap_stop = max(interval[0], start), min(interval[1], stop)
                if overlap_start < overlap_stop:
                    self._get_grad_spikes(name, overlap_start, overlap_stop).add_(grad_count)

    def _run_stage_backward(
        self, stage: Sequence[Layer], segment_length: int, checkpoint: State, start: int, stop: int
    ) -> None:
        # All spikes are stored, so even a cycle recomputes its tapes and its weight gradient for the block at once.
        sources = {layer.name: self._get_sources(layer, start, stop) for layer in stage}
        tapes = {
            layer.name: self._run_layer(layer, sources[layer.name], checkpoint, start, stop, replay=True)
            for layer in stage
        }
        for segment_start, segment_stop in _split_range(start, stop, segment_length)[::-1]:
            segment = slice(segment_start - start, segment_stop - start)
            for layer in stage[::-1]:
                name, convolution = layer.name, self.schedule.convolutions[layer.name]
                segment_tapes = tuple(tape[segment] for tape in tapes[name])
                bind_grid(self.schedule.kernels[name].backward_scan, self._count_programs(name))(
                    grad_spikes=self._get_grad_spikes(name, segment_start, segment_stop),
                    grad_totals=self._grad_totals[name],
                    spikes=_view_for_kernel(self.get_spikes(name, segment_start, segment_stop)),
                    tapes=segment_tapes,
                    grad_states=self._grad_state.get_view("neurons", name),
                    shared_sums=self._gradient_sums[name].shared,
                    channel_sums=self._gradient_sums[name].per_channel,
                    neuron_count=layer.shape.size,
                    PACK_PAIRS=not convolution.is_depthwise,
                    **self._get_scan_arguments(layer, segment_stop - segment_start),
                )
                grad_sources = [
                    self._get_grad_spikes(edge.source, segment_start - edge.delay, segment_stop - edge.delay)
                    for edge in layer.edges
                    if edge.source != INPUT
                ]
                if grad_sources:
                    segment_sources = [source[segment] for source in sources[name]]
                    weights, grad_drives = self._backward_weights[name], segment_tapes[0]
                    convolution.accumulate_input_grad(grad_sources, weights, grad_drives, segment_sources)
        for name, (grad_drives, *_) in tapes.items():
            weight_sums = self._gradient_sums[name].weight
            self.schedule.convolutions[name].accumulate_weight_grad(sources[name], grad_drives, weight_sums)

    def _get_grad_spikes(self, name: str, start: int, stop: int) -> Tensor:
        offset = self.backbone.ring_lengths[name] - self._block_start
        return self._grad_spikes[name][start + offset : stop + offset]

    def _get_sources(self, layer: Layer, start: int, stop: int) -> list[Tensor]:
        return [_view_for_kernel(self.get_spikes(e.source, start - e.delay, stop - e.delay)) for e in layer.edges]

    def _run_layer(
        self, layer: Layer, sources: Sequence[Tensor], state: State, start: int, stop: int, *, replay: bool
    ) -> tuple[Tensor, ...]:
        """Convolve and scan the steps [start, stop). A replay writes only the tapes, which it returns."""
        name, neuron_kernels = layer.name, self.schedule.kernels[layer.name]
        tapes = tuple(
            self._allocate_tape(layer, stop - start) for _ in range(neuron_kernels.tape_count if replay else 1)
        )
        self.schedule.convolutions[name].compute_drive(sources, self._forward_weights[name], tapes[0])
        bind_grid(neuron_kernels.forward_scan, self._count_programs(name))(
            drives=tapes[0],
            spikes=_view_for_kernel(self.get_spikes(name, start, stop)),
            states=state.get_view("neurons", name),
            totals=self.totals[name],
            tapes=tapes,
            REPLAY=replay,
            **self._get_scan_arguments(layer, stop - start),
        )
        return tapes

    def _get_scan_arguments(self, layer: Layer, step_count: int) -> dict[str, Tensor | int]:
        return {
            "parameters": self.parameters[layer.name].neuron,
            "step_count": step_count,
            "element_count": self.totals[layer.name].numel(),
            "channels": layer.shape.channels,
            "BLOCK_SIZE": kernels.BLOCK_SIZE,
        }

    def _count_programs(self, name: str) -> int:
        return triton.cdiv(self.totals[name].numel(), kernels.BLOCK_SIZE)

    def _allocate_tape(self, layer: Layer, step_count: int) -> Tensor:
        # Always allocate a full block, so that the caching allocator reuses the same memory.
        return self._allocate_maps(layer, self._block_steps)[:step_count]

    def _allocate_maps(self, layer: Layer, map_count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.state.buffer.new_empty(get_map_shape(layer.shape, map_count, self.inputs.batch_size), dtype=dtype)

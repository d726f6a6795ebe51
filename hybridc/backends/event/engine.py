"""The event engine's implementation of the `Backend` protocol."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from hybridc.backends.base import Backend, Input, Rollout, concatenate_outputs, merge_squares
from hybridc.backends.event.autograd import BatchFunction, BatchPass
from hybridc.backends.event.llvm.jit import Kernel
from hybridc.backends.event.memory import KernelInput, SpikeArrays, Workspace
from hybridc.backends.event.plan.delays import collapse_delays
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.program import Program
from hybridc.backends.event.weights import (
    BackboneTensors,
    PackedWeightCache,
    collect_tensors,
    get_differentiable_tensors,
    pack_inference_weights,
    pack_weights,
)
from hybridc.data import EventBatch
from hybridc.emit.protocols import EmittedLayers
from hybridc.errors import HybridcError
from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT


class EventEngine(Backend[Tensor]):
    """Runs a backbone on JIT-compiled CPU kernels. Its state is a `(batch, layout.max_state_size)` tensor.

    Args:
        graph: The network, with a lowered backbone.
        layers: The emitted backbone's layers, which contain the weights.
    """

    name = "event"

    def __init__(self, graph: Graph, layers: EmittedLayers) -> None:
        self.graph, self.layers = graph, layers
        self._weight_cache: PackedWeightCache | None = None
        # Steps that belong to the same set of intervals accumulate into the same row of counts.
        is_inside = np.array([[start <= step < stop for start, stop in graph.intervals] for step in range(graph.steps)])
        row_is_outside, count_rows = np.unique(~is_inside, axis=0, return_inverse=True)
        self._count_rows = count_rows.astype(np.int64).ravel()
        membership = ~row_is_outside  # (rows, intervals)
        is_identity = np.array_equal(membership, np.eye(*membership.shape)) and len(membership) >= len(graph.intervals)
        self._rows_to_intervals = None if is_identity else torch.tensor(membership.T, dtype=torch.float32)

    def __reduce__(self) -> tuple[type["EventEngine"], tuple[Graph, EmittedLayers]]:
        # Machine code cannot be copied or pickled, so a copy loads it from the kernel cache.
        return EventEngine, (self.graph, self.layers)

    @cached_property
    def program(self) -> Program:
        """The kernels for inference."""
        return Program(collapse_delays(self.graph.backbone), inference=True)

    @cached_property
    def training_program(self) -> Program:
        """The kernels for training. They differ from `program` only for some quantized layers and learned delays."""
        layout, backbone = self.program.layout, collapse_delays(self.graph.backbone, training=True)
        return self.program if layout.supports_training and layout.graph == backbone else Program(backbone)

    def rollout(self, x: Input, *, maps: bool, initial_voltages: Mapping[str, Tensor] | None) -> Rollout:
        tensors: BackboneTensors = {}
        if torch.is_grad_enabled() or initial_voltages:
            tensors = collect_tensors(self.graph.backbone, self.layers, training=True)
        parameters: list[Tensor] = []
        if torch.is_grad_enabled():
            parameters = get_differentiable_tensors(self.training_program.layout, tensors)
        requires_grad = any(parameter.requires_grad for parameter in parameters)
        if requires_grad or initial_voltages:
            program, weights = self.training_program, pack_weights(self.training_program.layout, tensors)
        else:
            program, weights = self.program, self._get_weight_cache().weights
        layout = program.layout
        batch_pass = BatchPass(program, weights, KernelInput(x), self._count_rows, initial_voltages or {})
        if requires_grad:
            row_counts, layer_totals = BatchFunction.apply(batch_pass, maps, *parameters)
        else:
            row_counts, layer_totals = batch_pass.forward(requires_grad=False, sum_neurons=maps)
        if self._rows_to_intervals is None:
            interval_counts = row_counts[:, : len(self.graph.intervals)]
        else:
            interval_counts = self._rows_to_intervals @ row_counts
        counts = concatenate_outputs([output.contiguous() for output in _view_outputs(layout, interval_counts)])
        spikes, squares = layer_totals.unbind(1)
        layer_maps = None
        if maps:
            neuron_totals = np.sum(list(batch_pass.neuron_totals.values()), 0)
            layer_maps = {INPUT: neuron_totals[layout.maps_size :].reshape(layout.input_map.shape)}
            layer_maps |= {name: feature_map.view_layer(neuron_totals) for name, feature_map in layout.maps.items()}
        return Rollout(counts, spikes, layer_maps, merge_squares(self.graph, spikes, squares))

    def advance_state(self, x: Input, state: Tensor | None, *, reuse: bool) -> Tensor:
        inputs, weights, program = KernelInput(x), self._get_weight_cache(), self.program
        next_state, step_count = self._get_state_buffer(state, inputs.batch_size, reuse=reuse), inputs.step_count
        if inputs.batch_size > 1:
            kernel = program.inference_kernels.forward

            def run_sample(sample: int, workspace: Workspace) -> None:
                _run_stream(kernel, workspace, weights, inputs, sample, 0, step_count, state, next_state)

            program.run_parallel(inputs.batch_size, run_sample)
        else:
            workspace, kernel = program.acquire_workspace(), program.select_single_sample_kernel(step_count)
            _run_stream(kernel, workspace, weights, inputs, 0, 0, step_count, state, next_state)
            program.release_workspace(workspace)
        return next_state

    def record_outputs(self, x: Input, state: Tensor | None, names: Sequence[str]) -> tuple[dict[str, Input], Tensor]:
        inputs, weights, layout = KernelInput(x), self._get_weight_cache(), self.program.layout
        next_state = self._get_state_buffer(state, inputs.batch_size, reuse=False)
        kernel = self.program.inference_kernels.forward
        # By layer, sample and block of steps.
        spikes: dict[str, list[list[SpikeArrays]]] = {name: [[] for _ in range(inputs.batch_size)] for name in names}

        def run_sample(sample: int, workspace: Workspace) -> None:
            for first_step in range(0, inputs.step_count, layout.block_steps):
                step_count = min(layout.block_steps, inputs.step_count - first_step)
                previous_state = next_state if first_step else state
                _run_stream(
                    kernel, workspace, weights, inputs, sample, first_step, step_count, previous_state, next_state
                )
                for name in names:
                    spikes[name][sample].append(workspace.read_spikes(name, step_count))

        self.program.run_parallel(inputs.batch_size, run_sample)
        outputs: dict[str, Input] = {}
        for name, samples in spikes.items():
            lengths, indices, values = map(np.concatenate, zip(*chain.from_iterable(samples), strict=True))
            feature_map = layout.maps[name]
            flat_indices = np.ravel_multi_index(feature_map.unravel_index(indices), feature_map.shape).astype(np.int32)
            shape = (inputs.batch_size, inputs.step_count, *feature_map.shape)
            if layout.rings[name].has_values:
                frames = np.zeros((len(lengths), feature_map.shape.size), np.float32)
                frames[np.arange(len(lengths)).repeat(lengths), flat_indices] = values
                outputs[name] = torch.from_numpy(frames).view(shape)
            else:
                frame_offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
                outputs[name] = EventBatch(flat_indices, frame_offsets, shape)
        return outputs, next_state

    def drain_counts(self, state: Tensor) -> Tensor:
        layout = self.program.layout
        running_counts = _view_outputs(layout, state.numpy()[:, layout.running_counts_offset :])
        outputs = [torch.from_numpy(counts.copy()) for counts in running_counts]
        for counts in running_counts:
            counts[:] = 0
        return concatenate_outputs(outputs)

    def _get_weight_cache(self) -> PackedWeightCache:
        """Return the packed inference weights, packing them again if a parameter has changed."""
        cache = self._weight_cache
        if cache is None or not cache.is_valid():
            weights = pack_inference_weights(self.program.layout, self.graph.backbone, self.layers)
            cache = PackedWeightCache(weights, self.layers, self.program.inference_kernels.count_changes)
            self._weight_cache = cache
        return cache

    def _get_state_buffer(self, state: Tensor | None, batch_size: int, *, reuse: bool) -> Tensor:
        """Return the tensor that receives the next state: `state` if `reuse` is set, otherwise a new one."""
        shape = (batch_size, self.program.layout.max_state_size)
        if state is None:
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        if state.shape != shape:
            raise HybridcError(
                f"The state has shape {tuple(state.shape)}; expected {shape}. It was created on a different type of "
                "CPU. Pass None to start a new stream."
            )
        return state if reuse else torch.empty_like(state)


def _run_stream(
    kernel: Kernel,
    workspace: Workspace,
    weights: PackedWeightCache,
    inputs: KernelInput,
    sample: int,
    first_step: int,
    step_count: int,
    previous_state: Tensor | None,
    next_state: Tensor,
) -> None:
    """Run a forward kernel that reads row `sample` of `previous_state` and writes that row of `next_state`."""
    layout = workspace.layout
    byte_offset = 4 * sample * layout.max_state_size
    state_address = next_state.data_ptr() + byte_offset
    input_address, offsets_address = inputs.get_addresses(sample, first_step)
    kernel(
        weights=weights.address,
        rings=workspace.rings_address,
        temp=workspace.temp_address,
        previous_state=0 if previous_state is None else previous_state.data_ptr() + byte_offset,
        state=state_address,
        step_count=step_count,
        input=input_address,
        event_offsets=offsets_address,
        counts=state_address + 4 * layout.running_counts_offset,
    )


def _view_outputs[T: (Tensor, np.ndarray)](layout: Layout, counts: T) -> list[T]:
    """Return a `(..., height, width, channels)` view of each output layer in `(..., count_row_size)` counts."""
    return [layout.maps[name].view_neurons(counts[..., offset:]) for name, offset in layout.count_offsets.items()]

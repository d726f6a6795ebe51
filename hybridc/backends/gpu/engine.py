"""The "triton" implementation of the `Backend` protocol."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from hybridc.backends.base import Input, Rollout, concatenate_outputs, merge_squares, slice_steps, to_dense
from hybridc.backends.gpu.captures import CaptureCache, ReplayedPass, capture_graph
from hybridc.backends.gpu.passes import BatchPass, LayerParameters
from hybridc.backends.gpu.schedule import Schedule
from hybridc.backends.gpu.state import DeviceInput, State
from hybridc.backends.tensors import get_layer_tensors
from hybridc.emit.protocols import EmittedLayers
from hybridc.errors import HybridcError
from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT

MAX_PASS_STEPS = 256  # a longer chunk of a stream is split, to bound the memory of its spikes
MAX_CAPTURED_STEPS = 8  # up to this chunk length, launch overhead exceeds kernel time
MAX_STREAM_CAPTURES = 16

type AutogradContext = Any
"""The context of a `torch.autograd.Function`, which takes arbitrary attributes."""


class _StreamCapture(NamedTuple):
    """A CUDA graph that advances `state` in place by the chunk in `frames`."""

    frames: Tensor
    state: State
    replay: Callable[[], None]


class TritonEngine:
    """Runs a backbone with Triton kernels. `Backend` documents the methods.

    Args:
        graph: Network with a lowered backbone.
        layers: The backbone's modules, from which each call reads the parameters.
    """

    name = "triton"

    def __init__(self, graph: Graph, layers: EmittedLayers) -> None:
        self.graph, self.layers = graph, layers
        self._rollout_captures = CaptureCache()
        self._stream_captures: dict[tuple[int, ...], _StreamCapture] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return TritonEngine, (self.graph, self.layers)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.graph)

    def rollout(self, x: Input, *, maps: bool, initial_voltages: Mapping[str, Tensor] | None) -> Rollout:
        """Run the samples `x` from `initial_voltages`. With `maps`, also return each neuron's total."""
        with self._use_weight_device() as device:
            state = State(self.graph.backbone, x.shape[0], device)
            for name, voltage in (initial_voltages or {}).items():
                state.get_view("neurons", name)[0].copy_(voltage.permute(0, 2, 3, 1))
            inputs, parameters = DeviceInput(x, device), self._gather_parameters()
            tensors = [tensor for layer_parameters in parameters for tensor in layer_parameters]
            needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
            with torch.no_grad():
                batch_pass = self._rollout_captures.create_pass(
                    self.schedule, parameters, inputs, state, needs_grad=needs_grad
                )
            layer_sums, *counts = _RolloutFunction.apply(batch_pass, *tensors)
            totals: dict[str, Tensor] = {}
            if maps:
                block_totals = (inputs.get_frames(*block).sum(0) for block in batch_pass.blocks)
                totals = {INPUT: reduce(torch.add, block_totals), **batch_pass.totals}
        total_maps = {name: total.sum(0).permute(2, 0, 1).cpu().numpy() for name, total in totals.items()}
        spikes, squares = layer_sums[:, 0], layer_sums[:, -1]
        squares_or_none = merge_squares(self.graph, spikes, squares)
        return Rollout(concatenate_outputs(counts), spikes, total_maps or None, squares_or_none)

    @torch.no_grad()
    def advance_state(self, x: Input, state: State | None, *, reuse: bool) -> State:
        """Return the state after the chunk `x`. With `reuse`, the buffer of `state` may be overwritten."""
        if x.shape[1] > MAX_CAPTURED_STEPS:
            return self.record_outputs(x, state, ())[1]
        with self._use_weight_device() as device:
            frames, static_state, replay = self._get_stream_capture(x.shape, device)
            frames.copy_(to_dense(x))
            if state is None:
                static_state.buffer.zero_()
            else:
                static_state.buffer.copy_(state.buffer)
            replay()
            if state is not None and reuse:
                return static_state.wrap_buffer(state.buffer.copy_(static_state.buffer))
            return static_state.wrap_buffer(static_state.buffer.clone())

    @torch.no_grad()
    def record_outputs(self, x: Input, state: State | None, names: Sequence[str]) -> tuple[dict[str, Input], State]:
        """Return the outputs of the layers `names` at each step of `x`, and the next state. `state` is not modified."""
        outputs: dict[str, list[Tensor]] = {name: [] for name in names}
        with self._use_weight_device() as device:
            if state is None:
                state = State(self.graph.backbone, x.shape[0], device)
            else:
                state = state.wrap_buffer(state.buffer.clone())
            for start in range(0, x.shape[1], MAX_PASS_STEPS):
                stop = min(start + MAX_PASS_STEPS, x.shape[1])
                batch_pass = self._run_stream_pass(DeviceInput(slice_steps(x, start, stop), device), state)
                for name in names:
                    outputs[name].append(batch_pass.get_spikes(name, 0, stop - start).float().permute(1, 0, 4, 2, 3))
        return {name: torch.cat(chunks, 1) for name, chunks in outputs.items()}, state

    def drain_counts(self, state: State) -> Tensor:
        """Return the (batch, channels, height, width) counts in `state`, and reset them to zero."""
        views = [state.get_view("counts", name) for name in self.graph.backbone.outputs]
        counts = concatenate_outputs([view.clone() for view in views])
        for view in views:
            view.zero_()
        return counts

    def _run_stream_pass(self, inputs: DeviceInput, state: State) -> BatchPass:
        batch_pass = BatchPass(self.schedule, self._gather_parameters(), inputs, state, needs_grad=False)
        batch_pass.forward()
        batch_pass.store_final_state()
        return batch_pass

    def _get_stream_capture(self, shape: Sequence[int], device: torch.device) -> _StreamCapture:
        # A CUDA graph reads the parameters at the addresses that they had during capture.
        key = (*shape, *(tensor.data_ptr() for tensor in self.layers.state_dict(keep_vars=True).values()))
        if key not in self._stream_captures:
            if len(self._stream_captures) >= MAX_STREAM_CAPTURES:
                self._stream_captures.clear()
            with torch.inference_mode(False):
                frames, state = torch.zeros(*shape, device=device), State(self.graph.backbone, shape[0], device)

            def run_chunk() -> None:
                self._run_stream_pass(DeviceInput(frames, device), state)

            self._stream_captures[key] = _StreamCapture(frames, state, capture_graph(run_chunk, device)[0])
        return self._stream_captures[key]

    def _gather_parameters(self) -> list[LayerParameters]:
        parameters = []
        for layer in self.graph.backbone.layers:
            tensors, kernels = get_layer_tensors(layer, self.layers[layer.name]), self.schedule.kernels[layer.name]
            values = [tensors[name].reshape(-1) for name in kernels.shared_names + kernels.per_channel_names]
            weight = self.schedule.convolutions[layer.name].expand_groups(tensors["weight"])
            parameters.append(LayerParameters(weight, torch.cat(values) if values else weight.new_zeros(1)))
        return parameters

    @contextmanager
    def _use_weight_device(self) -> Iterator[torch.device]:
        device = self.layers[self.graph.backbone.output.name].weight.device
        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            raise HybridcError(f"The triton backend needs a GPU, but the weights are on {device}. Use --device cuda.")
        # Triton launches kernels on the current device, regardless of the tensors' device.
        with torch.cuda.device(device if device.type == "cuda" else -1), torch.autocast(device.type, enabled=False):
            yield device


class _RolloutFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, batch_pass: BatchPass | ReplayedPass, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.batch_pass = batch_pass
        # Saved only so that autograd detects in-place changes before the backward pass reads them again.
        ctx.save_for_backward(*tensors, *batch_pass.inputs.tensors)
        batch_pass.forward()
        return batch_pass.collect_results()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: AutogradContext, *grad_results: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (the access runs autograd's version check)
        return None, *ctx.batch_pass.backward(*grad_results)

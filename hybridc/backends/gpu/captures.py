"""Capture and replay of passes as CUDA graphs, since a small network's launch overhead exceeds its kernel time."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from hybridc.backends.gpu.passes import BatchPass, LayerParameters
from hybridc.backends.gpu.schedule import Schedule
from hybridc.backends.gpu.state import DeviceInput, State

MAX_CAPTURED_SPIKES = 1 << 30  # a larger pass saturates the GPU without a graph, and a graph never frees its memory
MAX_CAPTURES = 4
MIN_EVENT_CAPACITY = 1 << 20

type MemoryPool = Any
"""The opaque result of `torch.cuda.CUDAGraph.pool`, or None."""

type _CaptureKey = tuple[torch.device, int, bool, int, bool]


def capture_graph(
    function: Callable[[], None], device: torch.device, pool: MemoryPool = None
) -> tuple[Callable[[], None], MemoryPool]:
    """Run a function once, and then capture it as a CUDA graph.

    Args:
        function: May access only tensors whose addresses do not change between calls.
        device: Device to capture on. If it is not a GPU, `function` is returned unchanged.
        pool: Memory pool to share with an earlier graph.

    Returns:
        A function that replays the graph, and the graph's memory pool.
    """
    function()  # compiles the kernels, which is not allowed during capture
    if device.type != "cuda":
        return function, None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, torch.cuda.Stream(device), capture_error_mode="thread_local"):
        function()
    return graph.replay, graph.pool()


def _compute_input_capacity(inputs: DeviceInput) -> int:
    """Return the length of the static buffer for `inputs.tensors[0]`, in events or in samples."""
    if inputs.is_sparse:
        return max(MIN_EVENT_CAPACITY, 1 << len(inputs.tensors[0]).bit_length())
    return inputs.batch_size


class _StaticOutputs:
    """The objects that the captured functions create, and whose tensors each replay overwrites."""

    batch_pass: BatchPass
    results: tuple[Tensor, ...]
    flat_gradients: Tensor


class _CapturedPass:
    """The CUDA graphs of a pass and their static tensors, which hold the data of the `ReplayedPass` that ran last."""

    def __init__(
        self,
        schedule: Schedule,
        parameters: Sequence[LayerParameters],
        inputs: DeviceInput,
        state: State,
        *,
        needs_grad: bool,
    ) -> None:
        self.owner_token: object = None
        self.parameters = [LayerParameters(*(tensor.clone() for tensor in tensors)) for tensors in parameters]
        self.inputs, self.state = copy(inputs), state.wrap_buffer(state.buffer.clone())
        data, *offsets = inputs.tensors
        data_buffer = data.new_zeros(_compute_input_capacity(inputs), *data.shape[1:])
        self.inputs.tensors = [data_buffer, *map(torch.zeros_like, offsets)]
        # The closures must not refer to `self`: the reference cycle would hold the memory until garbage collection.
        self.outputs = outputs = _StaticOutputs()
        pass_arguments = (schedule, self.parameters, self.inputs, self.state)

        def run_forward() -> None:
            outputs.batch_pass = BatchPass(*pass_arguments, needs_grad=needs_grad)
            outputs.batch_pass.forward()
            outputs.results = outputs.batch_pass.collect_results()

        self.replay_forward, pool = capture_graph(run_forward, data.device)
        if needs_grad:
            self.grad_results = grad_results = [torch.zeros_like(result) for result in outputs.results]

            def run_backward() -> None:
                gradients = outputs.batch_pass.backward(*grad_results)
                outputs.flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])

            self.replay_backward, _ = capture_graph(run_backward, data.device, pool)


class ReplayedPass:
    """Has the interface of `BatchPass`, but copies its arguments into a captured pass and replays that."""

    def __init__(
        self, capture: _CapturedPass, parameters: Sequence[LayerParameters], inputs: DeviceInput, state: State
    ) -> None:
        self._capture, self.inputs, self._state, self._token = capture, inputs, state, object()
        self._parameter_tensors = [tensor for tensors in parameters for tensor in tensors]

    @property
    def blocks(self) -> list[tuple[int, int]]:
        return self._capture.outputs.batch_pass.blocks

    @property
    def totals(self) -> dict[str, Tensor]:
        return self._capture.outputs.batch_pass.totals

    def forward(self) -> None:
        capture = self._capture
        static_parameters = [tensor for tensors in capture.parameters for tensor in tensors]
        torch._foreach_copy_(static_parameters, self._parameter_tensors)
        for static_tensor, tensor in zip(capture.inputs.tensors, self.inputs.tensors, strict=True):
            static_tensor[: len(tensor)] = tensor
        capture.state.buffer.copy_(self._state.buffer)
        capture.replay_forward()
        capture.owner_token = self._token

    def collect_results(self) -> tuple[Tensor, ...]:
        return tuple(result.clone() for result in self._capture.outputs.results)

    def backward(self, *grad_results: Tensor) -> list[Tensor]:
        capture, parameters = self._capture, self._parameter_tensors
        if capture.owner_token is not self._token:  # another forward pass has overwritten the static tensors
            self.forward()
        for static_grad, grad_result in zip(capture.grad_results, grad_results, strict=True):
            static_grad.copy_(grad_result)
        capture.replay_backward()
        gradients = capture.outputs.flat_gradients.clone().split([tensor.numel() for tensor in parameters])
        return [gradient.view(tensor.shape) for gradient, tensor in zip(gradients, parameters, strict=True)]


class CaptureCache:
    """An LRU cache of captured passes. A pass is captured when the same key occurs twice in a row."""

    def __init__(self) -> None:
        self._captures: dict[_CaptureKey, _CapturedPass] = {}
        self._previous_key: _CaptureKey | None = None

    def create_pass(
        self,
        schedule: Schedule,
        parameters: Sequence[LayerParameters],
        inputs: DeviceInput,
        state: State,
        *,
        needs_grad: bool,
    ) -> BatchPass | ReplayedPass:
        """Return a pass that replays a CUDA graph if possible.

        Args:
            schedule: Plan of the backbone.
            parameters: Each layer's parameters.
            inputs: Input of the batch.
            state: Initial state.
            needs_grad: Whether a backward pass may follow.
        """
        key = (state.buffer.device, inputs.batch_size, inputs.is_sparse, _compute_input_capacity(inputs), needs_grad)
        is_repeated, self._previous_key = key == self._previous_key, key
        if key not in self._captures:
            values_per_step = sum(shape.size for shape in schedule.backbone.shapes.values())
            if not is_repeated or inputs.batch_size * inputs.step_count * values_per_step > MAX_CAPTURED_SPIKES:
                return BatchPass(schedule, parameters, inputs, state, needs_grad=needs_grad)
            with torch.inference_mode(False), torch.no_grad():
                self._captures[key] = _CapturedPass(schedule, parameters, inputs, state, needs_grad=needs_grad)
        self._captures[key] = self._captures.pop(key)  # mark as most recently used
        if len(self._captures) > MAX_CAPTURES:
            del self._captures[next(iter(self._captures))]
        return ReplayedPass(self._captures[key], parameters, inputs, state)

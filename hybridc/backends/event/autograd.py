"""Forward and backward pass of a batch, with memory that does not grow with the number of steps.

Samples are independent, so one thread runs all steps of a sample while its state stays in cache. The forward pass
saves the logs of as many segments as fit in a memory budget. The backward pass records the other segments again from a
fixed number of checkpoints. The gradients are bitwise identical in both cases.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hybridc.backends.checkpoints import iterate_checkpoints_reversed
from hybridc.backends.event.memory import KernelInput, Workspace, get_address
from hybridc.backends.event.program import Program
from hybridc.backends.event.weights import unpack_gradients

CHECKPOINT_COUNT = 10  # per thread
LOG_BUDGET = 18 << 20  # elements per batch; a large network instead gets the size of its checkpoints
REPLAY_BUDGET_DIVISOR = 3  # the backward pass gets an additional 1/3 of that budget, reused for each sample
MAX_GRADIENT_GROUPS = 32  # gradients are summed in fixed groups of samples, independent of the thread count
GRADIENT_GROUP_BUDGET = 1 << 20  # elements; reduces the number of groups for large networks


class _RecordedPrefix(NamedTuple):
    """The leading segments of a sample whose logs are in memory."""

    log_addresses: tuple[int, ...] = ()
    state: np.ndarray | None = None  # after those segments, if the sample continues; None at the sample's start


class _LogBuffer:
    """Consecutive logs of one thread. A log may start anywhere below `limit_address`, and extend beyond it."""

    def __init__(self, program: Program, thread_count: int, budget_divisor: int = 1) -> None:
        layout = program.layout
        checkpoints_size = CHECKPOINT_COUNT * (layout.traces_size + layout.min_state_size)
        budget = max(LOG_BUDGET // thread_count, min(checkpoints_size, LOG_BUDGET * 16)) // budget_divisor
        self.buffer, self.release = program.acquire_buffer(budget + 2 * layout.max_log_size, self)
        self.start_address = self.end_address = get_address(self.buffer)
        self.limit_address = self.start_address + 4 * budget


class BatchPass:
    """The forward and backward pass of one batch.

    Args:
        program: The backbone's kernels.
        weights: The packed weights.
        inputs: The batch.
        count_rows: A `(steps,)` int64 array with the row of the counts that accumulates each step's output.
        initial_voltages: `(batch, channels, height, width)` voltages by layer name. Other layers start from rest.
    """

    def __init__(
        self,
        program: Program,
        weights: np.ndarray,
        inputs: KernelInput,
        count_rows: np.ndarray,
        initial_voltages: Mapping[str, Tensor],
    ) -> None:
        self.program, self.layout, self.inputs = program, program.layout, inputs
        self.weights, self.count_rows = weights, count_rows
        self.initial_voltages = {name: voltage.numpy() for name, voltage in initial_voltages.items()}
        self.segment_count = -(-inputs.step_count // self.layout.segment_steps)
        self.neuron_totals: dict[Workspace, np.ndarray] = {}  # one partial sum per thread
        self._thread_count = min(inputs.batch_size, torch.get_num_threads())
        self._log_buffers: dict[Workspace, _LogBuffer] = {}
        self._recorded_prefixes: dict[int, _RecordedPrefix] = {}  # by sample
        self._weights_address, self._count_rows_address = get_address(weights), get_address(count_rows)

    def forward(self, *, requires_grad: bool, sum_neurons: bool) -> tuple[Tensor, Tensor]:
        """Run all samples.

        Args:
            requires_grad: Record logs for `backward`.
            sum_neurons: Accumulate each neuron's output in `neuron_totals`.

        Returns:
            The `(batch, rows, count_row_size)` counts, and the `(batch, 2, layers)` sums of outputs and of squares.
        """
        layout, program = self.layout, self.program
        batch_size, step_count = self.inputs.batch_size, self.inputs.step_count
        counts = np.zeros((batch_size, self.count_rows.max() + 1, layout.count_row_size), np.float32)
        layer_totals = np.zeros((batch_size, 2, len(layout.maps)))

        def run_sample(sample: int, workspace: Workspace) -> None:
            if sum_neurons and workspace not in self.neuron_totals:
                self.neuron_totals[workspace] = np.zeros(layout.maps_size + layout.input_map.shape.size, np.float32)
            outputs = {
                "counts": get_address(counts[sample]),
                "layer_totals": get_address(layer_totals[sample]),
                "neuron_totals": get_address(self.neuron_totals.get(workspace)),
            }
            self._restore_state(workspace, sample, None, clear_traces=requires_grad)
            first_step = 0
            if requires_grad:
                if workspace not in self._log_buffers:
                    self._log_buffers[workspace] = _LogBuffer(program, self._thread_count)
                log_buffer = self._log_buffers[workspace]
                prefix = self._record_until_full(workspace, sample, _RecordedPrefix(), log_buffer, outputs)
                self._recorded_prefixes[sample] = prefix
                first_step = len(prefix.log_addresses) * layout.segment_steps
            if first_step < step_count:
                if batch_size == 1:
                    kernel = program.select_single_sample_kernel(step_count - first_step)
                else:
                    kernel = program.inference_kernels.forward
                kernel(**self._build_arguments(workspace, sample, first_step, step_count), **outputs)

        program.run_parallel(batch_size, run_sample)
        return torch.from_numpy(counts), torch.from_numpy(layer_totals.astype(np.float32))

    def backward(self, grad_counts: Tensor, grad_totals: Tensor) -> np.ndarray:
        """Return the `(weight_grad_size,)` gradient of the packed weights.

        Args:
            grad_counts: The `(batch, rows, count_row_size)` gradient of the first result of `forward`.
            grad_totals: The `(batch, 2, layers)` gradient of the second.
        """
        layout, batch_size, kernel = self.layout, self.inputs.batch_size, self.program.backward_kernel
        group_count = min(batch_size, MAX_GRADIENT_GROUPS, max(8, GRADIENT_GROUP_BUDGET // layout.weight_grad_size))
        group_grads = np.zeros((group_count, layout.weight_grad_size), np.float32)
        count_grads, total_grads = grad_counts.contiguous().numpy(), grad_totals.contiguous().numpy()
        replay_buffers: dict[Workspace, _LogBuffer] = {}

        def run_group(group: int, workspace: Workspace) -> None:
            if workspace not in replay_buffers:
                replay_buffers[workspace] = _LogBuffer(self.program, self._thread_count, REPLAY_BUDGET_DIVISOR)
            for sample in range(group, batch_size, group_count):
                workspace.state_grads.fill(0)
                for segment, log_address in self._iterate_logs_reversed(workspace, sample, replay_buffers[workspace]):
                    first_step = segment * layout.segment_steps
                    workspace.weight_grads.fill(0)
                    kernel(
                        weights=self._weights_address,
                        temp=workspace.temp_address,
                        log=log_address,
                        state_grads=get_address(workspace.state_grads),
                        first_step=first_step,
                        step_count=min(layout.segment_steps, self.inputs.step_count - first_step),
                        count_grads=get_address(count_grads[sample]),
                        count_rows=self._count_rows_address + 8 * first_step,
                        total_grads=get_address(total_grads[sample]),
                        weight_grads=get_address(workspace.weight_grads),
                    )
                    group_grads[group] += workspace.weight_grads

        self.program.run_parallel(group_count, run_group)
        # A second backward pass records all segments again.
        for log_buffer in (*self._log_buffers.values(), *replay_buffers.values()):
            log_buffer.release()
        self._log_buffers, self._recorded_prefixes = {}, {}
        return group_grads.sum(0)

    def _record_until_full(
        self, workspace: Workspace, sample: int, prefix: _RecordedPrefix, buffer: _LogBuffer, outputs: dict[str, int]
    ) -> _RecordedPrefix:
        """Extend `prefix` until the sample ends or `buffer` is full. `workspace` must contain the state after it."""
        log_addresses, state_size = list(prefix.log_addresses), 0
        while len(log_addresses) < self.segment_count and buffer.end_address < buffer.limit_address:
            state_size = self._record_segment(workspace, sample, len(log_addresses), buffer.end_address, outputs)
            log_addresses.append(buffer.end_address)
            buffer.end_address = -(-workspace.log_end_address // 8) * 8
        needs_checkpoint = state_size and len(log_addresses) < self.segment_count
        state = workspace.state[:state_size].copy() if needs_checkpoint else prefix.state
        return _RecordedPrefix(tuple(log_addresses), state)

    def _iterate_logs_reversed(
        self, workspace: Workspace, sample: int, buffer: _LogBuffer
    ) -> Iterator[tuple[int, int]]:
        """Yield each segment's index and log address, last segment first. A log is valid until the next is yielded."""
        prefix = self._recorded_prefixes.get(sample, _RecordedPrefix())
        buffer.end_address = buffer.start_address
        if len(prefix.log_addresses) < self.segment_count:
            self._restore_state(workspace, sample, prefix.state, clear_traces=True)
            prefix = self._record_until_full(workspace, sample, prefix, buffer, {})
        prefix_length = len(prefix.log_addresses)

        def advance_state(checkpoint: np.ndarray | None, start: int, stop: int) -> np.ndarray:
            self._restore_state(workspace, sample, checkpoint, clear_traces=True)
            for segment in range(prefix_length + start, prefix_length + stop):
                state_size = self._record_segment(workspace, sample, segment, buffer.end_address, {})
            return workspace.state[:state_size].copy()

        remaining_count = self.segment_count - prefix_length
        checkpoints = iterate_checkpoints_reversed(remaining_count, {0: prefix.state}, CHECKPOINT_COUNT, advance_state)
        for index, checkpoint in checkpoints:
            self._restore_state(workspace, sample, checkpoint, clear_traces=True)
            self._record_segment(workspace, sample, prefix_length + index, buffer.end_address, {})
            yield prefix_length + index, buffer.end_address
        yield from reversed(list(enumerate(prefix.log_addresses)))

    def _record_segment(
        self, workspace: Workspace, sample: int, segment: int, log_address: int, outputs: dict[str, int]
    ) -> int:
        """Run the recording kernel for one segment, and return the used size of `workspace.state`, including traces."""
        start_step = segment * self.layout.segment_steps
        stop_step = min(start_step + self.layout.segment_steps, self.inputs.step_count)
        arguments = self._build_arguments(workspace, sample, start_step, stop_step)
        traces_address = get_address(workspace.state)
        used_size = self.program.recording_kernel(**arguments, **outputs, traces=traces_address, log=log_address)
        return self.layout.traces_size + used_size

    def _build_arguments(self, workspace: Workspace, sample: int, start_step: int, stop_step: int) -> dict[str, int]:
        state_address = get_address(workspace.state) + 4 * self.layout.traces_size
        input_address, offsets_address = self.inputs.get_addresses(sample, start_step)
        return {
            "weights": self._weights_address,
            "rings": workspace.rings_address,
            "temp": workspace.temp_address,
            "previous_state": state_address if start_step or self.initial_voltages else 0,
            "state": state_address,
            "step_count": stop_step - start_step,
            "input": input_address,
            "event_offsets": offsets_address,
            "count_rows": self._count_rows_address + 8 * start_step,
        }

    def _restore_state(
        self, workspace: Workspace, sample: int, checkpoint: np.ndarray | None, *, clear_traces: bool
    ) -> None:
        """Load `checkpoint` into the workspace or, if it is None, prepare the sample's initial state.

        Without initial voltages, the forward kernel clears the state itself.
        """
        layout = self.layout
        if checkpoint is not None:
            workspace.state[: len(checkpoint)] = checkpoint
            return
        if clear_traces:
            workspace.state[: layout.traces_size] = 0
        if self.initial_voltages:
            state = workspace.state[layout.traces_size :][: layout.min_state_size]
            state[:] = 0
            for name, voltage in self.initial_voltages.items():
                # `Dynamics` may have reordered the state variables.
                voltage_index = layout.dynamics[name].neuron.state.index(
                    layout.graph.layers_by_name[name].neuron.state[0]
                )
                neurons = layout.maps[name].view_neurons(state[layout.state_offsets[name][voltage_index] :])
                neurons[:] = voltage[sample].transpose(1, 2, 0)
            state[layout.tile_flags_offset :].view(np.uint8)[: layout.tile_count] = 1
            state.view(np.uint32)[layout.used_size_offset] = layout.min_state_size


class _Context(Protocol):
    """The autograd context of `BatchFunction`."""

    batch_pass: BatchPass
    parameters: list[Tensor]
    saved_tensors: tuple[Tensor | None, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


class BatchFunction(torch.autograd.Function):
    """Connects a `BatchPass` to autograd. `parameters` are the result of `get_differentiable_tensors`."""

    @staticmethod
    def forward(ctx: _Context, batch_pass: BatchPass, sum_neurons: bool, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        ctx.batch_pass, ctx.parameters = batch_pass, [parameter.detach() for parameter in parameters]
        # The backward pass reads the input again. Saving it makes autograd detect an in-place modification.
        x = batch_pass.inputs.data
        ctx.save_for_backward(x if isinstance(x, Tensor) else None)
        return batch_pass.forward(requires_grad=True, sum_neurons=sum_neurons)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _Context, grad_counts: Tensor, grad_totals: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (the access runs that check)
        packed_grads = ctx.batch_pass.backward(grad_counts, grad_totals)
        return None, None, *unpack_gradients(ctx.batch_pass.layout, packed_grads, ctx.parameters)

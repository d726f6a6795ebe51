"""Detects the calling convention of a module and runs the module under the tracer."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor, nn

from hybridc.errors import HybridcError
from hybridc.graph.layers import Shape
from hybridc.imports.builder.nodes import Node, make_module_error
from hybridc.imports.tracing.errors import CallingConventionError
from hybridc.imports.tracing.tensor_nodes import STATIC_STEP, Signal
from hybridc.imports.tracing.tracer import Tracer, is_spikingjelly_dropout


class CallingConvention(Enum):
    """The input layout of a module, in the order of detection. The values appear in error messages."""

    SINGLE_STEP = "one step at a time"
    TIME_FIRST = "(steps, batch, ...)"
    BATCH_FIRST = "(batch, steps, ...)"
    STATIC_FRAME = "one frame for all steps"


@dataclass(frozen=True)
class Trace:
    """The result of tracing a module on one input.

    Attributes:
        tracer: The tracer, with the nodes and neuron outputs that it recorded.
        convention: How the module was called.
        x: The input, of shape `(batch, steps, ...)`.
        output_node: The node that reduces the module's result over the steps.
        output: The value of `output_node`, of shape `(batch, outputs)`.
    """

    tracer: Tracer
    convention: CallingConvention
    x: Tensor
    output_node: Node
    output: Tensor


def trace_inference(module: nn.Module, example: Tensor, frame_shape: Shape, output_index: int) -> Trace:
    """Trace a module in eval mode, with the first calling convention that runs each neuron once per step.

    Args:
        module: The network to trace.
        example: Input of shape `(batch, steps, ...)`. Each convention is also tried with flattened frames.
        frame_shape: Shape of one frame of `example`.
        output_index: Index of the result to trace, if `module` returns a tuple.
    """
    batch_size, step_count = example.shape[:2]
    failures = {}
    for convention in CallingConvention:
        for x in [example, example.flatten(2)] if example.dim() > 3 else [example]:
            tracer = Tracer(module, frame_shape, batch_size, step_count, training=False)
            module_input = x[:, :1].expand_as(x) if convention is CallingConvention.STATIC_FRAME else x
            try:
                return _trace_call(module, tracer, module_input, convention, output_index)
            except CallingConventionError as error:
                if convention not in failures or tracer.completed_steps:
                    failures[convention] = str(error)
    details = "".join(f"\n  - with input {convention.value}: {message}" for convention, message in failures.items())
    remedy = "Pass an example of shape (batch, steps, ...), with the number of steps that the module runs."
    if example.dtype == torch.float64:  # snnTorch's spikes are float32 regardless of the module's dtype
        remedy += " If the dtypes differ, call .float() on the network."
    cause = f"cannot be run on an example of {batch_size} samples and {step_count} steps:{details}"
    raise make_module_error("", cause, remedy)


def trace_training(module: nn.Module, inference_trace: Trace, output_index: int) -> Trace:
    """Trace a module in training mode, with gradients enabled.

    Args:
        module: The network to trace.
        inference_trace: The eval-mode trace, whose input and calling convention are reused.
        output_index: Index of the result to trace, if `module` returns a tuple.
    """
    x = inference_trace.x
    tracer = Tracer(module, inference_trace.tracer.input_node.shape, *x.shape[:2], training=True)
    try:
        return _trace_call(module, tracer, x, inference_trace.convention, output_index)
    except CallingConventionError as error:
        raise make_module_error("", f"cannot be run in training mode: {error}") from None


def _trace_call(
    module: nn.Module, tracer: Tracer, x: Tensor, convention: CallingConvention, output_index: int
) -> Trace:
    steps = torch.arange(tracer.step_count).repeat(tracer.batch_size)
    if convention is CallingConvention.STATIC_FRAME:
        steps = torch.full_like(steps, STATIC_STEP)
    try:
        traced_input = tracer.bind(x.clone(memory_format=torch.contiguous_format), Signal(tracer.input_node, steps))
        with (
            _use_initial_state(module, training=tracer.training),
            _register_tracer_hooks(module, tracer),
            torch.set_grad_enabled(tracer.training),
            tracer,
        ):
            result = _call_module(module, traced_input, convention, output_index)
    except HybridcError:
        raise
    except Exception as error:  # user code can raise any exception type on an unexpected input
        message = str(error) if isinstance(error, CallingConventionError) else f"{type(error).__name__}: {error}"
        raise CallingConventionError(message.splitlines()[0][:200]) from None
    for neuron, step_count in tracer.completed_steps.items():
        if step_count != tracer.step_count:
            module_path = tracer.module_paths[neuron]
            raise CallingConventionError(f"module {module_path!r} runs {step_count} of the {tracer.step_count} steps")
    if not tracer.completed_steps:
        raise make_module_error("", "calls no neuron module of snnTorch or SpikingJelly")
    tracer.check_value_reads()
    output_node, time_axis = tracer.build_output_node(result)
    output = (result if time_axis is None else result.sum(time_axis)).reshape(len(x), -1)
    return Trace(tracer, convention, x, output_node, output)


def _call_module(module: nn.Module, x: Tensor, convention: CallingConvention, output_index: int) -> Tensor:
    """Run `module` on all steps of `x`, which has shape `(batch, steps, ...)`."""
    if convention is not CallingConvention.SINGLE_STEP:
        inputs = {
            CallingConvention.TIME_FIRST: x.transpose(0, 1),
            CallingConvention.BATCH_FIRST: x,
            CallingConvention.STATIC_FRAME: x[:, 0],
        }
        return _select_output(module(inputs[convention].contiguous()), output_index)
    has_state_argument = "state" in inspect.signature(module.forward).parameters
    state, outputs = None, []
    for frame in x.transpose(0, 1).contiguous():
        result = module(frame, state=state) if has_state_argument else module(frame)
        state = result[-1] if has_state_argument else None
        outputs.append(_select_output(result, output_index))
    return torch.stack(outputs)


def _select_output(result: object, output_index: int) -> Tensor:
    """Return element `output_index` of a module's result. A list of tensors is stacked."""
    results = result if isinstance(result, tuple) else (result,)
    value = results[output_index] if -len(results) <= output_index < len(results) else None
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list) and all(isinstance(element, Tensor) for element in value):
        return torch.stack(value)
    raise make_module_error("", f"returns no tensor at index {output_index}", "Select another result with `output`.")


def _reset_neuron_states(network: nn.Module) -> None:
    for module in network.modules():
        if callable(reset_snntorch := getattr(module, "reset_mem", None)):
            reset_snntorch()
        if hasattr(module, "_memories") and callable(reset_spikingjelly := getattr(module, "reset", None)):
            reset_spikingjelly()


@contextmanager
def _use_initial_state(network: nn.Module, *, training: bool) -> Iterator[None]:
    """Set the mode of `network` and reset its neurons. On exit, restore its modes and buffers, and reset it again."""
    original_modes = {module: module.training for module in network.modules()}
    original_buffers = [(buffer, buffer.detach().clone()) for buffer in network.buffers() if training]
    try:
        network.train(training)
        for module in filter(is_spikingjelly_dropout, network.modules()):
            module.training = False  # the tracer records the dropout without applying it
        _reset_neuron_states(network)
        yield
    finally:
        for buffer, values in original_buffers:
            buffer.data = values
        _reset_neuron_states(network)
        for module, mode in original_modes.items():
            module.training = mode


def _register_tracer_hooks(network: nn.Module, tracer: Tracer) -> ExitStack:
    """Register hooks on all modules. User forward hooks run between `on_forward_end` and `on_module_exit`."""
    handles = ExitStack()
    for module in network.modules():
        handles.enter_context(module.register_forward_pre_hook(tracer.on_module_enter, with_kwargs=True))
        handles.enter_context(module.register_forward_hook(tracer.on_forward_end, prepend=True, with_kwargs=True))
        handles.enter_context(module.register_forward_hook(tracer.on_module_exit))
    return handles

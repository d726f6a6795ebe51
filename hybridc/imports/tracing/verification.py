"""Verifies an imported model against the traces of the original network: graph, spikes, outputs and gradients."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hybridc.imports.builder.model import ImportResult
from hybridc.imports.builder.nodes import Node, list_ancestors, make_module_error
from hybridc.imports.tracing.calls import Trace
from hybridc.model import Model

OUTPUT_TOLERANCE = 1e-3  # relative to the largest expected magnitude
# Relative to the norm of a parameter's gradient. A spike that rounding flips changes the entire gradient of its neuron.
GRADIENT_TOLERANCE = 0.02
GRADIENT_TOLERANCE_WITH_SPIKE_MISMATCH = 0.3
GRADIENT_NORM_FLOOR = 1e-3  # relative to the largest gradient norm of any parameter
GRAD_OUTPUT_SCALE = 1e4  # large enough to trigger gradient clipping in the original network
MISMATCH_REMEDY = "Check whether it has a nonzero initial state, or whether its state is modified between steps."

Gradients = Mapping[Tensor, Tensor]
"""The gradient of each parameter."""


class _NeuronCounts(NamedTuple):
    mismatch_count: int
    active_count: int


def check_modes_agree(inference_trace: Trace, training_trace: Trace) -> None:
    """Reject a network whose graph differs between eval and training mode, except in dropout.

    Args:
        inference_trace: The trace in eval mode.
        training_trace: The trace in training mode.
    """
    if differences := _describe_nodes(inference_trace) ^ _describe_nodes(training_trace):
        module_path, op, _ = min(differences)
        raise make_module_error(module_path, f"has a {op} operation that differs between training and eval mode")


def compute_gradients(network: nn.Module, training_trace: Trace) -> Gradients | None:
    """Backpropagate a fixed random gradient from the traced output to the parameters of the original network.

    Args:
        network: The original network.
        training_trace: Its trace in training mode.

    Returns:
        The gradients of the parameters that receive one, or None if `torch.autograd.grad` fails.
    """
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    output = training_trace.output
    if not output.requires_grad:
        return {}
    try:
        grad_output = _sample_grad_output(output)
        gradients = torch.autograd.grad(output, parameters, grad_output, retain_graph=True, allow_unused=True)
    except RuntimeError:  # for example, after an in-place write to a saved tensor, or with a reentrant checkpoint
        return None
    pairs = zip(parameters, gradients, strict=True)
    return {parameter: gradient for parameter, gradient in pairs if gradient is not None}


def check_outputs(result: ImportResult, source_trace: Trace, reference_trace: Trace) -> None:
    """Reject an imported model whose spikes or output differ from a trace, and warn about layers that never fire.

    Args:
        result: The imported model.
        source_trace: The trace from which `result` was built.
        reference_trace: The trace that provides the input and the expected values.
    """
    with torch.no_grad():
        model = copy.deepcopy(result.model)
        _, counts = _compare_with_trace(model, result.layer_names, source_trace, reference_trace)
    if inactive_paths := [repr(node.module_path) for node in counts if not counts[node].active_count]:
        message = "These modules never fire on the example, so their import is unverified: %s."
        logging.getLogger("hybridc").warning(message, ", ".join(inactive_paths))


def check_gradients(result: ImportResult, network: nn.Module, training_trace: Trace, expected: Gradients) -> None:
    """Reject an imported model whose gradients differ from those of the original network.

    Args:
        result: The imported model. Its gradients are backpropagated further, to the parameters of `network`.
        network: The original network.
        training_trace: The trace from which `result` was built.
        expected: The return value of `compute_gradients`.
    """
    model = copy.deepcopy(result.model)
    output, counts = _compare_with_trace(model, result.layer_names, training_trace, training_trace)
    parameters = dict(model.named_parameters())
    grad_output = _sample_grad_output(output)
    model_gradients = torch.autograd.grad(output, list(parameters.values()), grad_output, materialize_grads=True)
    sources = [result.source_tensors[name] for name in parameters]
    with _suspend_gradient_hooks(network):
        source_gradients = [
            gradient.reshape(source.shape).to(source) for gradient, source in zip(model_gradients, sources, strict=True)
        ]
        actual = torch.autograd.grad(sources, list(expected), source_gradients, materialize_grads=True)
    errors = {
        parameter: (gradient - expected[parameter]).norm() for parameter, gradient in zip(expected, actual, strict=True)
    }
    has_spike_mismatch = any(layer_counts.mismatch_count for layer_counts in counts.values())
    tolerance = GRADIENT_TOLERANCE_WITH_SPIKE_MISMATCH if has_spike_mismatch else GRADIENT_TOLERANCE
    norm_floor = GRADIENT_NORM_FLOOR * max(float(gradient.norm()) for gradient in expected.values())
    # An error propagates backward, so the last parameter that differs is the closest to its cause.
    for name, parameter in reversed(list(network.named_parameters())):
        if parameter in errors and errors[parameter] > tolerance * max(float(expected[parameter].norm()), norm_floor):
            module_path, _, attribute = name.rpartition(".")
            cause = f"has a gradient for {attribute!r} that differs from that of the imported model"
            remedy = "Remove the backward hook, custom autograd.Function or detach() at or after this module."
            raise make_module_error(module_path, cause, remedy)


def _describe_nodes(trace: Trace) -> set[tuple[str, str, str]]:
    """Return the module path, op and fields of each node that must be the same in eval and training mode."""
    return {
        (node.module_path, node.op, repr({key: value for key, value in node.fields.items() if key != "keep_zeros"}))
        for node in list_ancestors(trace.output_node)
        if node.op not in ("dropout", "add", "concat")
    }


def _sample_grad_output(output: Tensor) -> Tensor:
    """Return a random gradient for `output` that depends only on its shape."""
    return GRAD_OUTPUT_SCALE * torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)


@contextmanager
def _suspend_gradient_hooks(network: nn.Module) -> Iterator[None]:
    hook_tables = [parameter._backward_hooks for parameter in network.parameters()]
    backups = [(hooks, dict(hooks)) for hooks in hook_tables if hooks]
    try:
        for hooks, _ in backups:
            hooks.clear()
        yield
    finally:
        for hooks, entries in backups:
            hooks.update(entries)


def _compare_with_trace(
    model: Model, layer_names: Mapping[Node, str], source_trace: Trace, reference_trace: Trace
) -> tuple[Tensor, dict[Node, _NeuronCounts]]:
    """Run `model` with teacher forcing, and check each spiking layer and the output against `reference_trace`.

    Each layer receives the original network's spikes, so a spike that rounding flips does not propagate.

    Returns:
        The output of `model`, of shape `(batch, outputs)`, and the neuron counts of each layer.
    """
    tracer, x = reference_trace.tracer, reference_trace.x
    expected_spikes = {
        node: tracer.neuron_outputs[port]
        for port, node in source_trace.tracer.neuron_nodes.items()
        if node in layer_names
    }
    actual_spikes: dict[Node, list[Tensor]] = {node: [] for node in expected_spikes}

    def force_spikes(node: Node, layer: nn.Module, inputs: object, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        spikes, step = outputs[0], len(actual_spikes[node])
        actual_spikes[node].append(spikes.detach().flatten(1))
        # Straight-through: the original network's values with the imported layer's gradient.
        return expected_spikes[node][step].reshape_as(spikes).float() + (spikes - spikes.detach()), *outputs[1:]

    with ExitStack() as handles:
        for node in actual_spikes:
            layer = model.backbone.layers[layer_names[node]]
            handles.enter_context(layer.register_forward_hook(partial(force_spikes, node)))
        output = model(x.reshape(*x.shape[:2], *tracer.input_node.shape).float().cpu())
    counts = {}
    cause = f"differs from the imported model on the example{' in training mode' * tracer.training}"
    for node, step_spikes in actual_spikes.items():
        actual, expected = torch.stack(step_spikes), torch.stack(expected_spikes[node]).float()
        mismatch_count = int(_find_mismatches(actual, expected).any(0).sum())
        active_count = int(((actual != 0) | (expected != 0)).any(0).sum())
        if mismatch_count > active_count // 500 + (active_count > 50):  # more than rounding can explain
            detail = f"in {mismatch_count} of {active_count} active neurons"
            raise make_module_error(node.module_path, f"{cause}, {detail}", MISMATCH_REMEDY)
        counts[node] = _NeuronCounts(mismatch_count, active_count)
    output = output.log_softmax(1) if reference_trace.output_node.op == "log_softmax" else output
    if _find_mismatches(output, reference_trace.output.cpu()).any():
        raise make_module_error("", f"{cause}, in its output", MISMATCH_REMEDY)
    return output, counts


def _find_mismatches(actual: Tensor, expected: Tensor) -> Tensor:
    """Return a mask of the elements that differ by more than the tolerance or are NaN."""
    return ~((actual - expected.float()).abs() <= OUTPUT_TOLERANCE * expected.abs().max() + 1e-6)

"""Import of PyTorch modules: traces a module in eval and training mode, builds a model, and verifies it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hybridc.backends import Input, to_dense
from hybridc.data import EventBatch
from hybridc.errors import HybridcError
from hybridc.graph.layers import Shape
from hybridc.imports.builder.model import ImportResult, build_model
from hybridc.imports.builder.nodes import check_supported, list_ancestors, make_module_error
from hybridc.imports.tracing.calls import Trace, trace_inference, trace_training
from hybridc.imports.tracing.parameters import check_parameters_map_one_to_one, mark_frozen_tensors
from hybridc.imports.tracing.verification import check_gradients, check_modes_agree, check_outputs, compute_gradients
from hybridc.model import Model


def from_torch(module: nn.Module, example: Input, *, output: int = 0, dt_ms: float = 1.0) -> Model:
    """Convert an snnTorch or SpikingJelly module to a model that sums the module's output over the steps.

    Args:
        module: The network to import. Its weights and mode are preserved, and its neurons are reset.
        example: An input of the new model, of shape `(batch, steps, channels, height, width)` or
            `(batch, steps, features)`. It is used for tracing and for verification.
        output: Index of the result to import, if `module` returns a tuple.
        dt_ms: Duration of one step in a recording.

    Returns:
        The model, in eval mode and on the CPU.

    Raises:
        HybridcError: If `module` has an unsupported operation, or the model differs from it on `example`.
    """
    if not isinstance(module, nn.Module):
        raise HybridcError(f"module has type {type(module).__name__}; expected an nn.Module")
    if not isinstance(example, Tensor | EventBatch):
        raise HybridcError(f"example has type {type(example).__name__}; expected a tensor or an EventBatch")
    x = to_dense(example).detach().float()
    if x.dim() not in (3, 5) or x.shape[1] < 2 or not x.numel():
        raise HybridcError(
            f"example has shape {tuple(x.shape)}; expected (batch, steps, channels, height, width) or "
            "(batch, steps, features), with at least 2 steps\n  For images, repeat each image along the steps axis."
        )
    for name, parameter in module.named_parameters():
        if parameter.dtype in (torch.float16, torch.bfloat16):
            module_path, _, attribute = name.rpartition(".")
            cause = f"has a {attribute} of dtype {parameter.dtype}, but the imported model computes in float32"
            raise make_module_error(module_path, cause, "Call .float() on the network first.")
    x = x.to(next((parameter for parameter in module.parameters() if parameter.is_floating_point()), x))

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        inference_trace = trace_inference(module, x, Shape(*[1, 1, *x.shape[2:]][-3:]), output)
        check_supported(inference_trace.output_node)
        if any(parameter.requires_grad for parameter in module.parameters()):
            return _import_trainable_module(module, inference_trace, output, dt_ms)
        mark_frozen_tensors(list_ancestors(inference_trace.output_node), trained_parameters=())
        result = _build_from_trace(module, inference_trace, dt_ms)
        check_outputs(result, inference_trace, inference_trace)
        return result.model


def _import_trainable_module(module: nn.Module, inference_trace: Trace, output_index: int, dt_ms: float) -> Model:
    with _suggest_inference_import():
        training_trace = trace_training(module, inference_trace, output_index)
        check_supported(training_trace.output_node)
        check_modes_agree(inference_trace, training_trace)
        nodes = list_ancestors(training_trace.output_node)
        gradients = compute_gradients(module, training_trace)
        if gradients is None:
            trained_parameters: list[Tensor] = [tensor for tensor in module.parameters() if tensor.requires_grad]
        else:
            trained_parameters = list(gradients)
        check_parameters_map_one_to_one(module, nodes, trained_parameters)
    mark_frozen_tensors(nodes, trained_parameters)
    result = _build_from_trace(module, training_trace, dt_ms)
    check_outputs(result, training_trace, inference_trace)
    if gradients:
        with _suggest_inference_import():
            check_gradients(result, module, training_trace, gradients)
    _warn_about_backbone_norms(result)
    return result.model


def _warn_about_backbone_norms(result: ImportResult) -> None:
    layers = result.model.graph.backbone.layers_by_name
    module_paths = [
        repr(node.module_path) for node, name in result.layer_names.items() if name in layers and layers[name].norm
    ]
    if module_paths:
        message = "In training, the batch norms of these modules use running statistics, not batch statistics: %s."
        logging.getLogger("hybridc").warning(message, ", ".join(dict.fromkeys(module_paths)))


def _build_from_trace(module: nn.Module, trace: Trace, dt_ms: float) -> ImportResult:
    output_node = trace.output_node
    logits_node = output_node.sources[0].node if output_node.op == "log_softmax" else output_node
    return build_model(logits_node, trace.tracer.step_count, type(module).__name__, dt_ms)


@contextmanager
def _suggest_inference_import() -> Iterator[None]:
    """Add the inference-only workaround to the message of any `HybridcError` raised in the context."""
    try:
        yield
    except HybridcError as error:
        remedy = "This affects only training. To import the network for inference, call requires_grad_(False) on it."
        raise HybridcError(f"{error}\n  {remedy}") from None

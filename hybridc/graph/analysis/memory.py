"""Estimates the host memory that a network requires, before anything is allocated."""

import math

import psutil

from hybridc.errors import Diagnostic, InputError
from hybridc.graph.layers import Layer
from hybridc.graph.network import Graph
from hybridc.graph.ops import count_parameters
from hybridc.graph.passes.lowering import get_unsupported_reason, lower_backbone

GIB = 2**30
# Each pair has the bytes per element in (inference, training).
WEIGHT_BYTES = (32, 112)  # Includes the engine's weight tables, the gradients and the optimizer's moments.
NEURON_BYTES = (12, 72)  # Includes a thread's state, tape and checkpoints.
HEAD_BYTES = (0, 6)  # Per element of the head's feature maps, and per sample.
# The bytes that autograd saves per step and sample on the torch backend, including the allocator's overhead.
DENSE_INPUT_BYTES = 6  # Per element of a layer's merged input.
DENSE_NEURON_BYTES = {"spiking": 28, "analog": 6}


def estimate_memory_bytes(graph: Graph, batch_size: int = 0, *, on_cpu: bool = True, backend: str = "auto") -> float:
    """Estimate the host memory of training or inference.

    Args:
        graph: The network.
        batch_size: The training batch size, or 0 for inference on one stream.
        on_cpu: Whether the states and activations are in host memory. Otherwise only the weights are counted.
        backend: The name of the requested backend.
    """
    layers, is_training = lower_backbone(graph.backbone).layers, batch_size > 0
    head_run_counts = graph.head.layer_run_counts
    weight_count = sum(math.prod(layer.weight_shape) for layer in layers)
    weight_count += sum(count_parameters(layer) for layer, _ in head_run_counts)
    neuron_count = sum(layer.shape.size for layer in layers)
    head_element_count = 2 * len(graph.intervals) * graph.backbone.output_shape.size
    head_element_count += sum(layer.shape.size * run_count for layer, run_count in head_run_counts)
    sample_bytes = HEAD_BYTES[is_training] * head_element_count
    has_dropout = any(layer.dropout for layer in layers)
    if is_training and (backend == "torch" or get_unsupported_reason(graph.backbone) or has_dropout):
        sample_bytes += (graph.steps - graph.idle_steps) * sum(map(_estimate_autograd_bytes, layers))
    activation_bytes = NEURON_BYTES[is_training] * neuron_count + batch_size * sample_bytes
    return WEIGHT_BYTES[is_training] * weight_count + on_cpu * activation_bytes


def _estimate_autograd_bytes(layer: Layer) -> int:
    neuron_bytes = DENSE_NEURON_BYTES["analog" if layer.neuron.is_stateless else "spiking"]
    return DENSE_INPUT_BYTES * layer.merged_shape.size + neuron_bytes * layer.shape.size


def check_memory(graph: Graph, batch_size: int = 0, *, on_cpu: bool = True, backend: str = "auto") -> None:
    """Check that a network fits into host memory.

    Args:
        graph: The network.
        batch_size: The training batch size, or 0 for inference on one stream.
        on_cpu: Whether the states and activations are in host memory.
        backend: The name of the requested backend.

    Raises:
        InputError: If the estimate exceeds the total physical memory.
    """
    required_bytes = estimate_memory_bytes(graph, batch_size, on_cpu=on_cpu, backend=backend)
    total_bytes = psutil.virtual_memory().total
    if required_bytes > total_bytes:
        required_gib, total_gib = required_bytes / GIB, total_bytes / GIB
        cause = f"the network requires about {required_gib:,.0f} GB of memory, but the host has {total_gib:.0f} GB"
        remedy = f"Use {'smaller batches, ' if batch_size > 0 else ''}a smaller input or fewer channels."
        raise InputError(Diagnostic(cause, remedy))

"""Checks learned delays, and defines the shape and encoding of their parameters."""

from typing import Any

from hybridc.graph.backbone import BackboneGraph, Edge, Layer
from hybridc.spec.parsing.document import Document

type Tensor = Any
"""A `torch.Tensor`. This package must not import torch, even for type checking."""


def check_learned_delays(layers: tuple[Layer, ...], document: Document) -> None:
    """Report learned delays that have an empty range or that their layer does not support.

    Args:
        layers: The backbone's layers, with inferred shapes.
        document: The source of the spec, which receives the diagnostics.
    """
    learned_edges = [(layer, edge) for layer in layers for edge in layer.edges if edge.learn]
    for layer, edge in learned_edges:
        if layer.has_fixed_weights:
            cause = f"{layer.name!r} cannot learn delays, because its op is {layer.op}"
            document.report_error(edge.field_path, cause, "Give this edge a fixed delay.")
        elif edge.max_delay <= edge.delay:
            cause = f"a learned delay requires max > min, but min is {edge.delay} and max is {edge.max_delay}"
            document.report_error(edge.field_path, cause, "Increase `max`, or use a fixed delay.")
        elif edge.learn == "synapse" and layer.groups > 1:
            cause = f"{layer.name!r} has {layer.groups} groups, but `learn: synapse` requires 1"
            document.report_error(edge.field_path, cause, "Use `learn: channel` on this edge.")


def get_delay_shape(backbone: BackboneGraph, layer: Layer, edge: Edge) -> tuple[int, int, int, int]:
    """Return the shape of an edge's learned delays, which broadcasts against the edge's weights.

    Args:
        backbone: The graph that contains `layer`.
        layer: The target of the edge. A linear layer treats each input element as a channel.
        edge: An edge with a learned delay.

    Returns:
        (out_channels or 1, in_channels, kernel_height or 1, kernel_width or 1).
    """
    kernel = layer.kernel if edge.learn == "synapse" or layer.op == "linear" else (1, 1)
    return (layer.shape.channels if edge.learn == "synapse" else 1, backbone.count_edge_channels(layer, edge), *kernel)


def compute_delay_steps(edge: Edge, fractions: Tensor) -> Tensor:
    """Convert an edge's delay parameter to delays in steps, rounded to the nearest integer.

    Args:
        edge: An edge with a learned delay.
        fractions: The delays as fractions of the edge's range, with the shape that `get_delay_shape` returns.

    Returns:
        A floating-point tensor of the same shape.
    """
    return (fractions.clamp(0, 1) * (edge.max_delay - edge.delay)).round() + edge.delay

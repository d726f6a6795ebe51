"""Lowers a backbone to the basic convolutions that the kernels implement, and detects unsupported backbones.

An emitted layer's `effective_weight()` and `effective_bias()` return the tensors of its lowered layer.
"""

from dataclasses import replace

from hybridc import neurons
from hybridc.formulas import make_symbol, substitute_nodes
from hybridc.graph.backbone import BackboneGraph, Edge, Layer, Shape
from hybridc.neurons import Neuron
from hybridc.neurons.neuron import BIAS
from hybridc.spec.fields import INPUT


def lower_backbone(backbone: BackboneGraph) -> BackboneGraph:
    """Return an equivalent backbone without dilation, biases, norms or learned delays.

    Args:
        backbone: The backbone to lower. If a layer flattens its sources, the input shape becomes (size, 1, 1).
    """
    if any(layer.flattens_sources for layer in backbone.layers):
        backbone = replace(backbone, input_shape=Shape(backbone.input_shape.size, 1, 1))
    return replace(backbone, layers=tuple(_lower_layer(layer, backbone) for layer in backbone.layers))


def expand_learned_delays(edges: tuple[Edge, ...]) -> tuple[Edge, ...]:
    """Replace each edge with a learned delay by one fixed-delay edge per possible delay.

    Args:
        edges: The edges of a layer. The `tap` of each expanded edge refers to its original.
    """
    return tuple(Edge(edge.source, delay, tap=edge if edge.learn else None) for edge in edges for delay in edge.delays)


def _lower_layer(layer: Layer, backbone: BackboneGraph) -> Layer:
    if layer.learns_delays:
        edges = expand_learned_delays(layer.edges)
        in_channels = sum(backbone.shapes[edge.source].channels for edge in edges)
        merged_shape = layer.merged_shape._replace(channels=in_channels)
        op = "linear" if layer.op == "linear" else "conv"
        layer = replace(layer, op=op, edges=edges, merge="concat", merged_shape=merged_shape, groups=1)
    if layer.bias or layer.norm:
        layer = replace(layer, neuron=_add_bias_parameter(layer.neuron), bias=False, norm=False)
    return replace(layer, kernel=layer.extent, dilation=(1, 1), flattens_sources=False)


def _add_bias_parameter(neuron: Neuron) -> Neuron:
    """Return a neuron that adds the parameter `BIAS` to its input."""
    if BIAS in neuron.parameters:  # `convert_to_fixed_point` has already added it.
        return neuron
    substitutions = {neurons.INPUT: neurons.INPUT + make_symbol(BIAS.name)}
    *updates, output = substitute_nodes([*neuron.updates, neuron.output], substitutions)
    return replace(neuron, parameters=(*neuron.parameters, BIAS), updates=tuple(updates), output=output, labels={})


def get_unsupported_reason(backbone: BackboneGraph) -> str | None:
    """Return the reason why only the torch backend can run a backbone, or None if the kernels support it.

    Args:
        backbone: A backbone that has not been lowered.
    """
    if all(layer.neuron.is_stateless for layer in backbone.layers):
        return "the backbone does not spike"
    if flattening_layers := [layer for layer in backbone.layers if layer.flattens_sources]:
        flattened_sources = {edge.source for layer in flattening_layers for edge in layer.edges}
        spatial_sources = {source for source in flattened_sources if backbone.shapes[source][1:] != (1, 1)}
        other_sources = {edge.source for layer in backbone.layers if not layer.flattens_sources for edge in layer.edges}
        if spatial_sources - {INPUT} or INPUT in other_sources:
            name = flattening_layers[0].name
            return f"layer {name!r} flattens maps of different sizes, which the kernels support only for the input"
    return None

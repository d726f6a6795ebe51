"""The IR of the backbone: layers of neurons that are connected by delayed edges."""

from dataclasses import dataclass
from functools import cached_property

import networkx as nx

from hybridc.graph.layers import Edge, Layer, Shape, sort_in_step_order
from hybridc.spec.fields import INPUT

__all__ = ["INPUT", "BackboneGraph", "Edge", "Layer", "Shape"]


@dataclass(frozen=True)
class BackboneGraph:
    """A directed graph of layers, in which every cycle has a positive delay.

    Attributes:
        input_shape: The shape of one input frame.
        layers: The layers in the order of the spec. The last one is the output.
        head_sources: The names of the layers that the head reads as `backbone.<layer>`.
        weight_bits: The bit width of quantized weights, or 0. If it is positive, the neurons run in the form that
            `quantize.lower_to_fixed_point` produces.
        wraps_on_overflow: Whether `quantize.arithmetic` is `wrapping`.
    """

    input_shape: Shape
    layers: tuple[Layer, ...]
    head_sources: tuple[str, ...] = ()
    weight_bits: int = 0
    wraps_on_overflow: bool = False

    @property
    def is_scaled(self) -> bool:
        """Whether the backbone is quantized with per-layer scales and saturating sums."""
        return self.weight_bits > 0 and not self.wraps_on_overflow

    @property
    def output(self) -> Layer:
        return self.layers[-1]

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The names of the layers that the head reads, starting with the output layer."""
        return tuple(dict.fromkeys([self.output.name, *self.head_sources]))

    @cached_property
    def output_shape(self) -> Shape:
        """The shape of the head's input. Multiple outputs are flattened and concatenated."""
        if len(self.outputs) == 1:
            return self.output.shape
        return Shape(sum(self.shapes[name].size for name in self.outputs), 1, 1)

    @cached_property
    def layers_by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of the input and of each layer's output, by name."""
        return {INPUT: self.input_shape} | {layer.name: layer.shape for layer in self.layers}

    @cached_property
    def digraph(self) -> nx.MultiDiGraph:
        """The connectivity, with `INPUT` and the layer names as nodes, and one edge for each possible `delay`."""
        digraph = nx.MultiDiGraph()
        digraph.add_nodes_from(self.shapes)
        for layer in self.layers:
            for edge in layer.edges:
                digraph.add_edges_from((edge.source, layer.name, {"delay": delay}) for delay in edge.delays)
        return digraph

    @cached_property
    def step_order(self) -> tuple[Layer, ...]:
        """The layers in their execution order within a step, each after its zero-delay sources."""
        return sort_in_step_order(self.layers)

    @cached_property
    def stages(self) -> tuple[tuple[Layer, ...], ...]:
        """The strongly connected components in topological order, each with its layers in step order.

        A stage can run a block of steps before the next stage starts.
        """
        condensation = nx.condensation(self.digraph)
        components: dict[int, list[Layer]] = {index: [] for index in nx.topological_sort(condensation)}
        for layer in self.step_order:
            components[condensation.graph["mapping"][layer.name]].append(layer)
        return tuple(tuple(layers) for layers in components.values() if layers)

    @cached_property
    def ring_lengths(self) -> dict[str, int]:
        """The ring buffer length of the input and of each layer, which is its longest outgoing delay."""
        out_edges = self.digraph.out_edges
        return {name: max((delay for *_, delay in out_edges(name, data="delay")), default=0) for name in self.shapes}

    def emits_spikes(self, name: str) -> bool:
        """Return whether a source's values are spike counts.

        Args:
            name: A layer name, or `INPUT`.
        """
        return name == INPUT or self.layers_by_name[name].emits_spikes

    def get_channel_offsets(self, layer: Layer) -> tuple[int, ...]:
        """Return the index of each edge's first channel in the merged input.

        Args:
            layer: The layer whose edges to locate. If it adds its sources, all offsets are 0.
        """
        offsets, offset = [], 0
        for edge in layer.edges:
            offsets.append(offset)
            offset += self.count_edge_channels(layer, edge) if layer.merge == "concat" else 0
        return tuple(offsets)

    def count_edge_channels(self, layer: Layer, edge: Edge) -> int:
        """Return the number of channels that an edge contributes to a layer's merged input.

        Args:
            layer: The target layer. If it flattens its sources, each element counts as a channel.
            edge: One of `layer.edges`.
        """
        shape = self.shapes[edge.source]
        return shape.size if layer.flattens_sources else shape.channels

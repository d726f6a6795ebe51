"""The nodes and edges of the IR, which the backbone and the head share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import networkx as nx

from hybridc.graph.neuron import NO_NEURON, Neuron
from hybridc.spec.parsing.yaml_text import FieldPath

BACKBONE_PREFIX = "backbone."
"""The prefix with which a head layer refers to a backbone layer."""

Pair = tuple[int, int]
"""A (height, width) pair."""

_FIXED_WEIGHT_OPS = ("avg_pool", "global_avg_pool", "channel_avg_pool", "sum_pool", "max_pool", "identity")


class Shape(NamedTuple):
    """The shape of one sample's feature map at one step."""

    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.channels * self.height * self.width


UNKNOWN_SHAPE = Shape(0, 0, 0)


@dataclass(frozen=True)
class Edge:
    """A layer's connection to one of its sources.

    Attributes:
        source: The name of the source layer, or `INPUT`.
        delay: The delay in steps. For a learned delay, its lower bound.
        field_path: The location of the edge in the spec, for diagnostics.
        learn: "channel" or "synapse" if the delay is learned, and otherwise empty.
        max_delay: The upper bound of a learned delay.
        tap: In a lowered graph, the edge with a learned delay that this edge was expanded from.
    """

    source: str
    delay: int = 0
    field_path: FieldPath = field(default=(), compare=False, repr=False)
    learn: str = ""
    max_delay: int = 0
    tap: "Edge | None" = None

    @property
    def delays(self) -> range:
        """All possible values of the delay."""
        return range(self.delay, max(self.delay, self.max_delay) + 1)


@dataclass(frozen=True)
class Layer:
    """A node that merges its sources, applies an op of `ops.OPS`, and passes the result to its neurons.

    Every op has the geometry of a convolution: a pool is depthwise, `linear` has a kernel and a stride equal to its
    input size, and an elementwise op has a 1x1 kernel. Shape inference fills in the fields that the spec omits.
    """

    name: str
    op: str
    edges: tuple[Edge, ...]
    merge: Literal["concat", "add"] = "concat"
    merged_shape: Shape = UNKNOWN_SHAPE  # The shape of the op's input.
    shape: Shape = UNKNOWN_SHAPE  # The shape of the output.
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    groups: int = 1
    dilation: Pair = (1, 1)
    scale: Pair = (1, 1)  # The scale factor of `upsample`.
    flattens_sources: bool = False  # The sources differ in size, so each element becomes a channel of a 1x1 map.
    like: str = ""  # The layer whose height and width `upsample` matches.
    temporal_kernel: int = 1  # The kernel size of `temporal_conv`, in intervals.
    bias: bool = False
    norm: bool = False
    affine: bool = False
    norm_eps: float | None = None  # None selects PyTorch's default.
    norm_momentum: float | Literal["cumulative"] | None = None
    frozen: tuple[str, ...] = ()  # The tensors that are registered as buffers instead of parameters.
    keep_zeros: bool = False  # Weights that are 0 receive no gradient.
    dropout: float = 0.0
    drops_channels: bool = False  # Dropout masks entire channels instead of individual elements.
    resamples_mask: bool = False  # Dropout draws a mask per step or interval instead of per sample.
    factor: float = 1.0  # The constant of `multiply`.
    neuron: Neuron = NO_NEURON
    emits_spikes: bool = False  # The output is the neurons' spikes, or the sum or maximum of the sources' spikes.
    field_path: FieldPath = field(default=(), compare=False, repr=False)  # The location in the spec.

    @property
    def has_fixed_weights(self) -> bool:
        """Whether the weights of this backbone layer are all equal and not trainable."""
        return self.op in _FIXED_WEIGHT_OPS

    @property
    def learns_delays(self) -> bool:
        return any(edge.learn for edge in self.edges)

    @property
    def extent(self) -> Pair:
        """The effective (height, width) of the dilated kernel."""
        return (self.kernel[0] - 1) * self.dilation[0] + 1, (self.kernel[1] - 1) * self.dilation[1] + 1

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        """(out_channels, in_channels // groups, kernel_height, kernel_width)."""
        if self.op == "max_pool":  # A max pool has one scale factor per channel.
            return (self.shape.channels, 1, 1, 1)
        return (self.shape.channels, self.merged_shape.channels // self.groups, *self.kernel)

    @property
    def fan_in(self) -> int:
        """The number of input elements that one output element depends on."""
        return self.merged_shape.channels // self.groups * self.kernel[0] * self.kernel[1] * self.temporal_kernel


def sort_in_step_order(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    """Sort layers topologically by their zero-delay edges.

    Args:
        layers: Layers without a zero-delay cycle. Their order breaks ties.
    """
    layers_by_name = {layer.name: layer for layer in layers}
    zero_delay_graph = nx.DiGraph()
    zero_delay_graph.add_nodes_from(layers_by_name)
    for name, layer in layers_by_name.items():
        sources = (edge.source for edge in layer.edges if edge.delay == 0 and edge.source in layers_by_name)
        zero_delay_graph.add_edges_from((source, name) for source in sources)
    indices = {name: index for index, name in enumerate(layers_by_name)}
    order = nx.lexicographical_topological_sort(zero_delay_graph, key=indices.get)
    return tuple(layers_by_name[name] for name in order)

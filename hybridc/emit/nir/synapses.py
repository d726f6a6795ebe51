"""Conversion of a layer's weights to one NIR node per edge. Norms are folded, and learned delays become edges."""

from dataclasses import dataclass, replace

import nir
import numpy as np

from hybridc.emit.protocols import EmittedLayer
from hybridc.graph.backbone import BackboneGraph, Edge, Layer
from hybridc.graph.passes.lowering import expand_learned_delays

type Window = tuple[int, int, int]
"""For one axis: the number of zeros inserted before the kernel, the stride, and the padding."""


@dataclass(frozen=True)
class Synapses:
    """The weights of one edge.

    Attributes:
        edge: An edge with a fixed delay.
        layer: The edge's target, with the geometry of an undilated convolution of this source only.
        weight: Array of shape (out_channels, source_channels, kernel_height, kernel_width).
    """

    edge: Edge
    layer: Layer
    weight: np.ndarray

    def build_weight_node(self, bias: np.ndarray, *, is_vector: bool) -> nir.NIRNode:
        """Return a Conv2d node with a square kernel, or an Affine node.

        Args:
            bias: Array of shape (out_channels,).
            is_vector: Whether the input is flattened, so that the node is an Affine.
        """
        if is_vector:
            return nir.Affine(self.weight.reshape(len(self.weight), -1), bias)
        offsets, stride, padding = zip(*filter(None, self.find_square_windows()), strict=True)
        kernel = self.layer.kernel
        pad_widths = [(offset, max(kernel) - size - offset) for offset, size in zip(offsets, kernel, strict=True)]
        square_weight = np.pad(self.weight, [(0, 0), (0, 0), *pad_widths])
        return nir.Conv2d(self.layer.merged_shape[1:], square_weight, stride, padding, 1, 1, bias)

    def build_pool_node(self) -> nir.SumPool2d | nir.AvgPool2d | None:
        """Return the pooling node that is equivalent to these weights, or None if there is none."""
        layer, is_sum = self.layer, self.layer.op == "sum_pool"
        # Sinabs and Norse ignore a pool's padding.
        if layer.op not in ("sum_pool", "avg_pool", "global_avg_pool") or layer.padding != (0, 0):
            return None
        kernel = np.full(layer.kernel, 1 if is_sum else 1 / np.prod(layer.kernel), np.float32)
        if not np.array_equal(self.weight, np.multiply.outer(np.eye(len(self.weight)), kernel)):
            return None  # the layer has several sources, or calibration has rescaled it
        window = map(np.array, (layer.kernel, layer.stride, layer.padding))
        return nir.SumPool2d(*window) if is_sum else nir.AvgPool2d(*window)

    def find_square_windows(self) -> list[Window | None]:
        """Return for each axis the window with which a zero-padded square kernel is equivalent, or None."""
        layer = self.layer
        square_size, windows = max(layer.kernel), []
        for input_size, output_size, kernel_size, stride, padding in zip(
            layer.merged_shape[1:], layer.shape[1:], layer.kernel, layer.stride, layer.padding, strict=True
        ):
            stride = max(stride, square_size) if output_size == 1 else stride
            valid_offsets = (
                offset
                for offset in range(square_size - kernel_size + 1)
                if (input_size + 2 * (padding + offset) - square_size) // stride + 1 == output_size
            )
            windows.append(next(((offset, stride, padding + offset) for offset in valid_offsets), None))
        return windows


def split_synapses(layer: Layer, module: EmittedLayer, backbone: BackboneGraph, gain: np.ndarray) -> list[Synapses]:
    """Return a layer's weights for each edge and, where delays are learned, for each delay in use.

    Args:
        layer: Layer to export.
        module: The layer's module, with its trained weights.
        backbone: Graph that contains the layer.
        gain: Factors of shape (1,) or (channels,) that scale each output channel's weights.
    """
    weight = (module.effective_weight().numpy() * gain.reshape(-1, 1, 1, 1)).astype(np.float32)
    edges = expand_learned_delays(layer.edges)
    channel_counts = [backbone.count_edge_channels(layer, edge) for edge in edges]
    if layer.learns_delays or layer.merge == "concat":
        edge_weights = np.split(_expand_groups(weight, sum(channel_counts)), np.cumsum(channel_counts)[:-1], axis=1)
    else:
        edge_weights = [_expand_groups(weight, channel_counts[0])] * len(edges)
    edge_synapses = []
    for edge, edge_weight in zip(edges, edge_weights, strict=True):
        shape = backbone.shapes[edge.source]
        edge_layer = replace(layer, merged_shape=shape, kernel=shape[1:] if layer.flattens_sources else layer.extent)
        edge_weight = edge_weight.reshape(len(edge_weight), shape.channels, *edge_layer.kernel)
        edge_synapses.append(Synapses(edge, edge_layer, edge_weight))
    # Drop the values of a learned delay that no weight uses, unless that would disconnect the source.
    connected_sources = {synapses.edge.source for synapses in edge_synapses if synapses.weight.any()}
    return [
        synapses
        for synapses in edge_synapses
        if not synapses.edge.tap or synapses.weight.any() or synapses.edge.source not in connected_sources
    ]


def _expand_groups(weight: np.ndarray, in_channels: int) -> np.ndarray:
    """Return the block-diagonal weight of an equivalent ungrouped convolution. NIR's type check ignores groups."""
    column_count, group_count = weight.shape[1], in_channels // weight.shape[1]
    row_count = len(weight) // group_count
    dense_weight = np.zeros((len(weight), in_channels, *weight.shape[2:]), weight.dtype)
    for group, block in enumerate(np.split(weight, group_count)):
        rows = slice(group * row_count, (group + 1) * row_count)
        dense_weight[rows, group * column_count : (group + 1) * column_count] = block
    return dense_weight

"""Weight packing, tile selection and launching for the convolution kernels."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from hybridc.backends.gpu.convolution_gradients import conv_input_grad, conv_weight_grad
from hybridc.backends.gpu.convolution_kernels import Geometry, convolve, split_weights
from hybridc.backends.gpu.launch import bind_grid
from hybridc.graph.backbone import INPUT, BackboneGraph, Layer


class Tile(NamedTuple):
    """A kernel's block sizes and launch options."""

    rows: int  # pixels
    columns: int  # channels
    depth: int  # terms of the convolution's sum
    stage_count: int
    warp_count: int = 4


# The largest tiles, tuned on an H100: for sources of up to MAX_NARROW_CHANNELS channels, and for wider sources.
MAX_NARROW_CHANNELS = 24
TILES = {
    "convolve": (Tile(128, 32, 16, 1, 2), Tile(128, 32, 32, 3)),
    "conv_input_grad": (Tile(128, 64, 32, 1), Tile(64, 64, 32, 3)),
    "conv_weight_grad": (Tile(64, 64, 32, 1, 1), Tile(128, 64, 64, 1)),
}
DEPTHWISE_TILE_SIZE = 2048
WEIGHT_GRAD_WARPS = 4096  # the total number of warps that saturates the GPU
SPLIT_BLOCK_SIZE = 512


class Convolution:
    """A layer's convolution and its gradients.

    Sources, drives and their gradients have the shape (steps, batch, height, width, channels). Binary sources are
    uint8, and all others float32.

    Args:
        backbone: Lowered graph.
        layer: A layer of `backbone`.
        precision: With "float32", each weight is split into two float16 parts; otherwise it is rounded to one.
        overwritten_sources: Sources whose gradient `accumulate_input_grad` overwrites instead of adding to it.
    """

    def __init__(
        self, backbone: BackboneGraph, layer: Layer, precision: str, overwritten_sources: Collection[str]
    ) -> None:
        self.layer = layer
        self.is_depthwise = layer.groups == layer.merged_shape.channels == layer.shape.channels
        self._geometry = Geometry(*layer.shape, *layer.merged_shape, *layer.kernel, *layer.stride, *layer.padding)
        source_channels = [backbone.shapes[edge.source].channels for edge in layer.edges]
        # Each edge's (offset, count) of channels: in the merged input, and as if all sources were concatenated.
        self._edges = tuple(zip(backbone.get_channel_offsets(layer), source_channels, strict=True))
        self._concatenated_edges = tuple(zip(accumulate(source_channels, initial=0), source_channels, strict=False))
        self._grad_edges = tuple(
            (*channel_range, edge.source in overwritten_sources)
            for channel_range, edge in zip(self._edges, layer.edges, strict=True)
            if edge.source != INPUT
        )
        self._part_count = 0 if self.is_depthwise else 2 if precision == "float32" else 1
        self._tap_count, self._phase_count = prod(layer.kernel), prod(layer.stride)
        self._taps_per_phase, self._pixels_per_phase = (
            cdiv(height, layer.stride[0]) * cdiv(width, layer.stride[1])
            for height, width in (layer.kernel, layer.merged_shape[1:])
        )
        self._tiles = {name: self._select_tile(name, max(source_channels)) for name in TILES}
        tile = self._tiles["conv_weight_grad"]
        if self.is_depthwise:
            self._weight_grad_tile_count = self._tap_count * cdiv(layer.shape.channels, tile.columns)
        else:
            term_tile_count = sum(cdiv(self._tap_count * channels, tile.depth) for channels in source_channels)
            self._weight_grad_tile_count = term_tile_count * cdiv(2 * layer.shape.channels, tile.columns)

    def expand_groups(self, weight: Tensor) -> Tensor:
        """Return a grouped `weight` as a block-diagonal one. The kernels support only dense and depthwise weights."""
        if self.is_depthwise or self.layer.groups == 1:
            return weight
        groups = weight.unflatten(0, (self.layer.groups, -1)).movedim(0, -1)
        return torch.diag_embed(groups, dim1=0, dim2=2).flatten(2, 3).flatten(0, 1)

    def pack_forward_weights(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights in the layout of `convolve`, and each output channel's scale.

        Args:
            weight: Result of `expand_groups`. If it is depthwise, the scale is a placeholder that is never read.
        """
        weight = weight.contiguous()
        if self.is_depthwise:
            return weight, weight
        channels, in_channels, height, width = weight.shape
        parts = weight.new_empty(self._part_count * weight.numel(), dtype=torch.float16)
        scales = weight.new_empty(channels)
        launch = bind_grid(split_weights, channels)
        launch(weight, parts, scales, in_channels, height * width, self._part_count, SPLIT_BLOCK_SIZE)
        return parts, scales

    def pack_backward_weights(self, weight: Tensor) -> Tensor:
        """Return `weight`, the result of `expand_groups`, in the layout of `conv_input_grad`."""
        if self.is_depthwise:
            return weight.contiguous()
        weight = weight.permute(2, 3, 0, 1).contiguous()
        high_part = weight.bfloat16()
        return torch.stack([high_part, (weight - high_part).bfloat16()], -1)

    def compute_drive(self, sources: Sequence[Tensor], weights: tuple[Tensor, Tensor], drives: Tensor) -> None:
        """Convolve the sources.

        Args:
            sources: Input of each edge.
            weights: Result of `pack_forward_weights`.
            drives: Output buffer.
        """
        (step_count, batch_size, height, width, channels), tile = drives.shape, self._tiles["convolve"]
        image_count = step_count * batch_size
        bind_grid(convolve, cdiv(image_count * height * width, tile.rows) * cdiv(channels, tile.columns))(
            *(tuple(sources), *weights, drives, image_count, self._geometry, self._edges, self._part_count, *tile[:3]),
            num_stages=tile.stage_count,
            num_warps=tile.warp_count,
        )

    def accumulate_input_grad(
        self, grad_sources: Sequence[Tensor], weights: Tensor, grad_drives: Tensor, sources: Sequence[Tensor]
    ) -> None:
        """Add to the gradients of the sources.

        Args:
            grad_sources: Gradient buffer of each edge that does not read the network's input.
            weights: Result of `pack_backward_weights`.
            grad_drives: Gradient of the drives, as written by the backward scan.
            sources: Input of each edge. Only `MaxPool` needs it.
        """
        image_count, tile = grad_drives.shape[0] * grad_drives.shape[1], self._tiles["conv_input_grad"]
        tile_count = self._phase_count * cdiv(self.layer.merged_shape.channels, tile.columns)
        bind_grid(conv_input_grad, cdiv(image_count * self._pixels_per_phase, tile.rows) * tile_count)(
            *(tuple(grad_sources), weights, self._view_grad_drives(grad_drives), image_count, self._geometry),
            *(self._grad_edges, 0 if self.is_depthwise else 2, self._taps_per_phase, *tile[:3]),
            num_stages=tile.stage_count,
            num_warps=tile.warp_count,
        )

    def allocate_grad_sums(self, weight: Tensor, image_count: int) -> Tensor:
        """Return zero partial sums of the weight gradient, with enough splits (dimension 0) to saturate the GPU.

        Args:
            weight: Result of `expand_groups`.
            image_count: Steps times samples in each call of `accumulate_weight_grad`.
        """
        (channels, height, width), tile = self.layer.shape, self._tiles["conv_weight_grad"]
        max_split_count = cdiv(WEIGHT_GRAD_WARPS, self._weight_grad_tile_count * tile.warp_count)
        split_count = min(cdiv(image_count * height * width, tile.rows), max_split_count)
        if self.is_depthwise:
            return weight.new_zeros(split_count, *weight.shape)
        return weight.new_zeros(split_count, sum(self._concatenated_edges[-1]), *self.layer.kernel, channels, 2)

    def accumulate_weight_grad(self, sources: Sequence[Tensor], grad_drives: Tensor, sums: Tensor) -> None:
        """Add to the partial sums of the weight gradient.

        Args:
            sources: Input of each edge.
            grad_drives: Gradient of the drives, as written by the backward scan.
            sums: Result of `allocate_grad_sums`.
        """
        image_count, tile = grad_drives.shape[0] * grad_drives.shape[1], self._tiles["conv_weight_grad"]
        edges, part_count = (self._edges, 0) if self.is_depthwise else (self._concatenated_edges, 2)
        bind_grid(conv_weight_grad, self._weight_grad_tile_count, len(sums))(
            *(tuple(sources), self._view_grad_drives(grad_drives), sums, image_count, self._geometry),
            *(edges, part_count, *tile[:3]),
            num_stages=tile.stage_count,
            num_warps=tile.warp_count,
        )

    def reduce_grad_sums(self, sums: Tensor) -> Tensor:
        """Return the gradient, in the shape of the weight, from the partial `sums`."""
        if self.is_depthwise:
            return sums.sum(0)
        return sums.view(-1, self.layer.merged_shape.channels, *sums.shape[2:]).sum(0).sum(-1).permute(3, 0, 1, 2)

    def _view_grad_drives(self, grad_drives: Tensor) -> Tensor:
        """Unless the layer is depthwise, each 32-bit element holds a pair of bfloat16 values."""
        return grad_drives if self.is_depthwise else grad_drives.view(torch.bfloat16)

    def _select_tile(self, kernel_name: str, max_source_channels: int) -> Tile:
        is_input_grad, in_channels = kernel_name == "conv_input_grad", self.layer.merged_shape.channels
        channels = next_power_of_2(in_channels if is_input_grad else self.layer.shape.channels)
        if self.is_depthwise:
            return Tile(DEPTHWISE_TILE_SIZE // min(channels, 32), min(channels, 32), 1, 1)
        is_wide = (in_channels if is_input_grad else max_source_channels) > MAX_NARROW_CHANNELS
        tile = TILES[kernel_name][is_wide]
        # `tl.dot` needs at least 16 columns, and each 16-bit part of a value is one column.
        min_columns = {"convolve": 16 // self._part_count, "conv_input_grad": 8, "conv_weight_grad": 16}[kernel_name]
        column_count = channels * (2 if kernel_name == "conv_weight_grad" else 1)
        tile = tile._replace(columns=min(max(column_count, min_columns), tile.columns))
        term_count = next_power_of_2(self._tap_count * max_source_channels)
        return tile if is_input_grad else tile._replace(depth=min(tile.depth, max(term_count, 16)))

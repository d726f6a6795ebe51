"""The geometry of one edge: the patch of the target that a spike updates, and the weight tables for that patch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import Index, Value
from hybridc.backends.event.plan.delays import GRADIENT_WINDOW, count_delays
from hybridc.backends.event.plan.maps import CHANNEL_BLOCK, FeatureMap, InputMap, compute_patch_size, round_up
from hybridc.graph.backbone import Edge, Layer

MAX_UNROLLED_VECTORS = 36
NO_WEIGHT = -1  # in a table of indices, marks an entry whose value is always zero


@dataclass(frozen=True, eq=False)
class Projection:
    """An edge together with the layouts of its source and target.

    A patch consists of runs, which are contiguous ranges of the target map. The phase of a source pixel is its position
    modulo the stride; it determines which taps of the convolution kernel apply.
    """

    layer: Layer  # the target layer
    edge: Edge
    first_channel: int  # the position of the source's channels in the layer's merged input
    source: FeatureMap | InputMap
    target: FeatureMap
    lane_count: int

    @property
    def delay_count(self) -> int:
        """The number of values that the edge's delay can take."""
        return count_delays(self.edge)

    @property
    def gradient_window(self) -> int:
        """The number of delay values that contribute to the gradient of a learned delay."""
        return min(GRADIENT_WINDOW, self.delay_count)

    @property
    def has_per_channel_delays(self) -> bool:
        return self.edge.tap is not None and self.edge.tap.learn == "channel"

    @property
    def is_depthwise(self) -> bool:
        return self.layer.groups == self.layer.merged_shape.channels == self.layer.shape.channels

    @property
    def channel_fan_out(self) -> int:
        """The number of channels of a target pixel that one source channel updates."""
        return self.target.padded_channels if self.layer.groups == 1 else self.layer.shape.channels // self.layer.groups

    @property
    def alignment_count(self) -> int:
        """2 if a patch can start in the middle of a vector, otherwise 1.

        The scatter table then has a variant for each alignment, padded with zero weights on the appropriate side.
        Spikes must update aligned vectors, because a load that partially overlaps a recent store stalls.
        """
        can_be_unaligned = self.layer.groups == 1 and self.channel_fan_out % self.lane_count
        return 2 if can_be_unaligned and self._unpadded_run_length > CHANNEL_BLOCK else 1

    @property
    def _unpadded_run_length(self) -> int:
        return self.channel_fan_out * (compute_patch_size(self.layer)[1] if self.layer.groups == 1 else 1)

    @property
    def patch_shape(self) -> tuple[int, int, int]:
        """`(rows, runs per row, elements per run)` of a patch, including the padding for alignment."""
        height, width = compute_patch_size(self.layer)
        run_length = self._unpadded_run_length
        if self.alignment_count > 1:
            run_length = round_up(run_length + CHANNEL_BLOCK, self.lane_count)
        return height, 1 if self.layer.groups == 1 else width, run_length

    @property
    def patch_lane_count(self) -> int:
        """The width of the vectors into which a patch is divided."""
        return math.gcd(self.patch_shape[2], self.lane_count)

    @property
    def can_group_by_patch(self) -> bool:
        """Whether consecutive spikes can have the same patch: a pixel's channels, or all spikes for a 1x1 target."""
        is_single_pixel = self.target.shape.height * self.target.shape.width == 1
        spans_multiple_blocks = isinstance(self.source, FeatureMap) and self.source.shape.channels > CHANNEL_BLOCK
        return self.layer.groups == 1 and (is_single_pixel or spans_multiple_blocks)

    def locate_patch(self, source_index: Value) -> tuple[Value, Index]:
        """Return the target index of the patch's top left pixel, and the phase, for the neuron at `source_index`."""
        source, target = self.source, self.target
        height, width = compute_patch_size(self.layer)
        (stride_y, stride_x), (padding_y, padding_x) = self.layer.stride, self.layer.padding
        shift = target.get_pixel_offset(padding_y + 1 - height, padding_x + 1 - width)
        if stride_y == stride_x == 1 and isinstance(source, FeatureMap) and source.row_pitch == target.row_pitch:
            return source_index // source.padded_channels * target.padded_channels + shift, 0
        _, row, column = source.unravel_index(source_index)
        if stride_y == stride_x == 1:
            return target.get_pixel_offset(row, column) + shift, 0
        row, column = row + padding_y, column + padding_x
        last_pixel_offset = target.get_pixel_offset(row // stride_y, column // stride_x)
        patch_offset = last_pixel_offset + target.get_pixel_offset(1 - height, 1 - width)
        return patch_offset, row % stride_y * stride_x + column % stride_x

    def compute_scatter_offsets(self, source_index: Value) -> tuple[Value, Value]:
        """Return the start offsets in the target map and in the scatter table for the spike at `source_index`."""
        channel = self.source.unravel_index(source_index)[0]
        patch_offset, phase = self.locate_patch(source_index)
        if self.layer.groups > 1:
            group = (channel + self.first_channel) // self.layer.weight_shape[1]
            patch_offset = patch_offset + group * self.channel_fan_out
        table_row = channel + phase * self.source.shape.channels
        if self.alignment_count > 1:
            aligned_offset = patch_offset - (patch_offset & CHANNEL_BLOCK)
            table_row = table_row * 2 + (patch_offset & CHANNEL_BLOCK) // CHANNEL_BLOCK
            patch_offset = aligned_offset
        return patch_offset, table_row * math.prod(self.patch_shape)

    def iterate_patch_vectors(self, fn: Function, *, unroll: bool = True) -> Iterator[tuple[Index, Index, int]]:
        """Emit loops over the vectors of a patch.

        Args:
            fn: The function that is being built.
            unroll: Unroll the loops, up to MAX_UNROLLED_VECTORS vectors.

        Yields:
            A vector's target offset and table offset, relative to `compute_scatter_offsets`, and its lane count.
        """
        row_count, run_count, run_length = self.patch_shape
        lane_count = self.patch_lane_count
        vector_count, max_unroll = run_length // lane_count, MAX_UNROLLED_VECTORS * unroll
        for row in fn.unroll_range(row_count, max_unroll // (run_count * vector_count)):
            for column in fn.unroll_range(run_count, max_unroll // vector_count):
                target_offset = self.target.get_pixel_offset(row, column)
                table_offset = (row * run_count + column) * run_length
                for vector in fn.unroll_range(vector_count, max_unroll):
                    yield target_offset + vector * lane_count, table_offset + vector * lane_count, lane_count

    def iterate_patch_fragments(
        self, fn: Function, max_vector_count: int
    ) -> Iterator[tuple[Index, Index, list[tuple[int, int]], int]]:
        """Emit loops over the fragments of a patch, each of which fits in registers.

        Args:
            fn: The function that is being built.
            max_vector_count: The maximum number of vectors in a fragment.

        Yields:
            A fragment's target offset and table offset, relative to `compute_scatter_offsets`; the same pair of offsets
            for each of its vectors, relative to the fragment; and the lane count of those vectors.
        """
        row_count, _, run_length = self.patch_shape
        lane_count = self.patch_lane_count
        vector_count = run_length // lane_count
        fragment_width = max(n for n in range(1, min(max_vector_count, vector_count) + 1) if vector_count % n == 0)
        fragment_height = row_count if row_count * vector_count <= max_vector_count else 1
        vector_offsets = [
            (self.target.get_pixel_offset(y, 0) + x * lane_count, y * run_length + x * lane_count)
            for y in range(fragment_height)
            for x in range(fragment_width)
        ]
        for row in fn.unroll_range(row_count // fragment_height, 1):
            for fragment in fn.unroll_range(vector_count // fragment_width, 1):
                target_offset = self.target.get_pixel_offset(row, 0) + fragment * (fragment_width * lane_count)
                table_offset = row * run_length + fragment * (fragment_width * lane_count)
                yield target_offset, table_offset, vector_offsets, lane_count

    def build_scatter_table(self) -> np.ndarray:
        """Return flat weight indices of shape `(phases, source channels, alignments, *patch_shape)`."""
        row_count, run_count, run_length = self.patch_shape
        indices = self._compute_weight_indices(self.source.shape.channels, all_target_channels=self.layer.groups == 1)
        table = np.full((*indices.shape[:2], self.alignment_count, row_count, run_count, run_length), NO_WEIGHT)
        for alignment in range(self.alignment_count):
            shifted_runs = table[:, :, alignment, ..., alignment * CHANNEL_BLOCK :]
            shifted_runs[..., : self._unpadded_run_length] = indices.reshape(*indices.shape[:3], run_count, -1)
        return table

    def build_delay_table(self) -> np.ndarray:
        """Return indices into a flat array of delays that has the shape of the layer's weight.

        Per-channel delays have one index for each value of `compute_delay_index`. Per-synapse delays are laid out as in
        `build_scatter_table`.
        """
        tap_count = math.prod(self.layer.kernel)
        indices = np.arange(0, self.source.shape.channels * tap_count, 1 if self.layer.op == "linear" else tap_count)
        return self.first_channel * tap_count + indices if self.has_per_channel_delays else self.build_scatter_table()

    def compute_delay_index(self, source_index: Value) -> Value:
        """Return the index of the per-channel delay for `source_index`. A linear layer has one per source neuron."""
        (channel, row, column), (height, width) = self.source.unravel_index(source_index), self.layer.kernel
        return (channel * height + row) * width + column if self.layer.op == "linear" else channel

    def build_gather_table(self) -> np.ndarray:
        """Return indices into the layer's flat weight, in the order in which the backward kernel reads them.

        The shape is `(phases, source channel blocks, patch rows, groups per row, CHANNEL_BLOCK, group size)`. A group
        is one patch column for a depthwise edge (size 1), and two adjacent target elements otherwise (size 2).
        """
        channel_count = round_up(self.source.shape.channels, CHANNEL_BLOCK)
        indices = self._compute_weight_indices(channel_count, all_target_channels=not self.is_depthwise)
        phase_count, _, row_count = indices.shape[:3]
        group_size = 1 if self.is_depthwise else 2
        blocks = indices.reshape(phase_count, channel_count // CHANNEL_BLOCK, CHANNEL_BLOCK, row_count, -1, group_size)
        return blocks.transpose(0, 1, 3, 4, 2, 5)

    def _compute_weight_indices(self, channel_count: int, *, all_target_channels: bool) -> np.ndarray:
        """Return flat weight indices of shape `(phases, channel_count, patch rows, patch columns, target channels)`.

        The last axis spans the padded target channels if `all_target_channels` is set, and one group otherwise.
        """
        out_channels, in_channels, kernel_height, kernel_width = self.layer.weight_shape
        height, width = compute_patch_size(self.layer)
        stride_y, stride_x = self.layer.stride
        group_size = out_channels // self.layer.groups
        fan_out = self.target.padded_channels if all_target_channels else group_size
        grid = np.ogrid[:stride_y, :stride_x, :channel_count, :height, :width, :fan_out]
        phase_y, phase_x, channel, row, column, out_channel = grid
        group, in_channel = np.divmod(channel + self.first_channel, in_channels)
        out_channel = out_channel if all_target_channels else out_channel + group * group_size
        y, x = phase_y + (height - 1 - row) * stride_y, phase_x + (width - 1 - column) * stride_x
        is_connected = (channel < self.source.shape.channels) & (out_channel // group_size == group)
        is_valid = is_connected & (y < kernel_height) & (x < kernel_width)
        flat_indices = ((out_channel * in_channels + in_channel) * kernel_height + y) * kernel_width + x
        indices = np.where(is_valid, flat_indices, NO_WEIGHT)
        return indices.reshape(stride_y * stride_x, channel_count, height, width, fan_out)

"""The memory layout of one layer's neurons, and of the input."""

import math
from dataclasses import dataclass
from typing import Self, overload

import numpy as np
from torch import Tensor

from hybridc.backends.event.llvm.values import Index, Value
from hybridc.graph.backbone import Layer, Shape

CHANNEL_BLOCK = 8  # channel counts are padded to a multiple of this
WORD_SIZE = 64  # neurons whose spikes form one 64-bit mask
TILE_SIZE = 128  # neurons that are skipped or updated together
TILE_SKIPPING_THRESHOLD = 1 << 16  # maps with more elements exceed the fast caches, so they skip quiescent tiles


def round_up(value: int, multiple: int) -> int:
    """Round `value` up to a multiple of `multiple`."""
    return -(-value // multiple) * multiple


def compute_patch_size(layer: Layer) -> tuple[int, int]:
    """Return the height and width of a patch: the pixels of `layer` that one input spike can affect."""
    height, width = (-(-kernel // stride) for kernel, stride in zip(layer.kernel, layer.stride, strict=True))
    return height, width


@dataclass(frozen=True)
class InputMap:
    """The layout of an input frame: channels first and unpadded, as in tensors and event batches."""

    shape: Shape

    def unravel_index(self, index: Value) -> tuple[Value, Value, Value]:
        """Return the channel, row and column of the flat `index`."""
        flat_row = index // self.shape.width
        return flat_row // self.shape.height, flat_row % self.shape.height, index % self.shape.width


@dataclass(frozen=True)
class FeatureMap:
    """The channels-last layout of a layer. Index 0 is its first neuron.

    A gap after each row and a margin at each end absorb the writes of patches that cross a border, so kernels need no
    bounds checks. Those elements and the padded channels are masked: they never fire and receive no gradient.
    """

    shape: Shape
    padded_channels: int
    row_pitch: int  # pixels per row, including the gap
    front_margin: int  # elements before index 0
    end_index: int  # elements from index 0 to the end of the back margin
    origin: int  # the offset of index 0 in an array that contains all layers
    can_skip_tiles: bool

    @classmethod
    def from_layer(cls, layer: Layer, start_offset: int, lane_count: int, *, can_skip_tiles: bool) -> Self:
        """Compute the layout of a layer.

        Args:
            layer: The layer, whose kernel, stride and padding determine the margins.
            start_offset: The offset of the front margin in an array that contains all layers.
            lane_count: The vector width, to which rows are aligned.
            can_skip_tiles: Whether the layer's op, delays and neuron allow tile skipping.
        """
        overhangs = []
        for axis, patch_size in enumerate(compute_patch_size(layer)):
            stride, padding = layer.stride[axis], layer.padding[axis]
            last_position = (layer.merged_shape[1 + axis] - 1 + padding) // stride
            overhang_before = max(0, patch_size - 1 - padding // stride)
            overhangs.append((overhang_before, max(0, last_position + 1 - layer.shape[1 + axis])))
        (top, bottom), (left, right) = overhangs
        channel_count = round_up(layer.shape.channels, CHANNEL_BLOCK)
        row_pitch = round_up(layer.shape.width + max(left, right), lane_count // math.gcd(channel_count, lane_count))
        front_margin = round_up((top * row_pitch + left) * channel_count, TILE_SIZE)
        end_index = round_up((layer.shape.height + bottom) * row_pitch * channel_count + CHANNEL_BLOCK, TILE_SIZE)
        origin = start_offset + front_margin
        return cls(layer.shape, channel_count, row_pitch, front_margin, end_index, origin, can_skip_tiles)

    @property
    def size(self) -> int:
        """The number of elements from index 0 to the end of the last row, rounded up to a multiple of WORD_SIZE."""
        return round_up(self.get_pixel_offset(self.shape.height, 0), WORD_SIZE)

    @property
    def size_with_margins(self) -> int:
        return self.front_margin + self.end_index

    @property
    def skips_tiles(self) -> bool:
        """Whether the forward kernel skips quiescent tiles; see kernels/tile_skipping.py."""
        return self.can_skip_tiles and self.size > TILE_SKIPPING_THRESHOLD

    @overload
    def get_pixel_offset(self, row: int, column: int) -> int: ...
    @overload
    def get_pixel_offset(self, row: Value, column: Index) -> Value: ...
    @overload
    def get_pixel_offset(self, row: Index, column: Index) -> Index: ...
    def get_pixel_offset(self, row: Index, column: Index) -> Index:
        """Return the index of channel 0 of the pixel at `row` and `column`."""
        return (row * self.row_pitch + column) * self.padded_channels

    def unravel_index[T: (Value, np.ndarray)](self, index: T) -> tuple[T, T, T]:
        """Return the channel, row and column of the flat `index`."""
        pixel = index // self.padded_channels
        return index % self.padded_channels, pixel // self.row_pitch, pixel % self.row_pitch

    def view_neurons[T: (Tensor, np.ndarray)](self, buffer: T) -> T:
        """Return a `(..., height, width, channels)` view of the neurons, without padding.

        Args:
            buffer: A `(..., elements)` tensor or array whose last axis starts at index 0.
        """
        channels, height, width = self.shape
        rows = buffer[..., : self.get_pixel_offset(height, 0)]
        padded_view = rows.reshape(*buffer.shape[:-1], height, self.row_pitch, self.padded_channels)
        return padded_view[..., :width, :channels]

    def view_layer(self, buffer: np.ndarray) -> np.ndarray:
        """Return a `(channels, height, width)` view of this layer's neurons.

        Args:
            buffer: An `(elements,)` array that contains all layers.
        """
        return self.view_neurons(buffer[self.origin :]).transpose(2, 0, 1)

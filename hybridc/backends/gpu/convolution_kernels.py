"""Triton kernels for a layer's convolution, and the indexing functions that its gradient kernels also use.

Each source is read in place, as (images, height, width, channels). Tensor cores multiply 16-bit values: a spike is
exact in 16 bits, and any other value is split into a rounded high part and a low part that holds the remainder.

A tap is a position in the kernel. A pixel is a tuple of (image, y, x) index vectors.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Geometry(NamedTuple):
    """The output shape, input shape, kernel size, stride and padding of a convolution."""

    channels: int
    height: int
    width: int
    in_channels: int
    in_height: int
    in_width: int
    kernel_y: int
    kernel_x: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int


@triton.jit
def pack_bfloat16_pair(value: tl.tensor) -> tl.tensor:
    """Return 32 bits: `value` rounded to bfloat16 in the high half, and the remainder as bfloat16 in the low half."""
    high_part = (value.to(tl.uint32, bitcast=True) + 0x8000) >> 16 << 16
    low_part = value - high_part.to(tl.float32, bitcast=True)
    return high_part | (low_part.to(tl.uint32, bitcast=True) + 0x8000) >> 16


@triton.jit
def split_weights(
    weights: tl.tensor,
    parts: tl.tensor,
    scales: tl.tensor,
    in_channels: tl.tensor,
    tap_count: tl.tensor,
    PART_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Convert each output channel's weights to float16, scaled by a power of two so that the largest just fits.

    Args:
        weights: Input of shape (out_channels, in_channels, tap_count). The grid is (out_channels,).
        parts: Output of shape (tap_count, in_channels, out_channels, PART_COUNT).
        scales: Output of shape (out_channels,), by which the sum of the parts must be multiplied.
        in_channels: Number of input channels.
        tap_count: Kernel height times width.
        PART_COUNT: Number of float16 parts per weight.
        BLOCK_SIZE: Weights per iteration.
    """
    channel, term_count = tl.program_id(0).to(tl.int64), in_channels * tap_count
    max_magnitude = tl.full([BLOCK_SIZE], 1e-30, tl.float32)
    for start in range(0, term_count, BLOCK_SIZE):
        term = start + tl.arange(0, BLOCK_SIZE)
        max_magnitude = tl.maximum(
            max_magnitude, tl.abs(tl.load(weights + channel * term_count + term, term < term_count, 0.0))
        )
    scale = (tl.max(max_magnitude).to(tl.uint32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True) * 2**-14
    tl.store(scales + channel, scale)
    for start in range(0, term_count, BLOCK_SIZE):
        term = start + tl.arange(0, BLOCK_SIZE)
        residual = tl.div_rn(tl.load(weights + channel * term_count + term, term < term_count, 0.0), scale)
        row = (term % tap_count * in_channels + term // tap_count).to(tl.int64)
        pointer = parts + PART_COUNT * (channel + row * tl.num_programs(0))
        for part in tl.static_range(PART_COUNT):
            tl.store(pointer + part, residual.to(tl.float16), term < term_count)
            residual -= residual.to(tl.float16)


@triton.jit
def convert_spikes_to_float16(spikes: tl.tensor) -> tl.tensor:
    """Convert `spikes`, which are float8 values viewed as uint8, to float16."""
    return spikes.to(tl.float8e5, bitcast=True).to(tl.float16)


@triton.jit
def unravel_pixel(row: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Return the (image, y, x) of the flat index `row`, in maps of size `HEIGHT` by `WIDTH`."""
    return row // (HEIGHT * WIDTH), row // WIDTH % HEIGHT, row % WIDTH


@triton.jit
def compute_offset(
    pixel: tl.tuple,
    channel: tl.tensor,
    image_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Return the offset of `pixel` and `channel` in (image_count, HEIGHT, WIDTH, CHANNELS), and the pixel's mask."""
    image, y, x = pixel
    in_bounds = (image < image_count) & (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
    return image.to(tl.int64) * (HEIGHT * WIDTH * CHANNELS) + ((y * WIDTH + x) * CHANNELS + channel), in_bounds


@triton.jit
def compute_source_offset(
    pixel: tl.tuple,
    channel: tl.tensor,
    image_count: tl.tensor,
    G: tl.constexpr,
    CHANNEL_OFFSET: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Return the offset and mask of an element of the merged input within one source.

    Args:
        pixel: Position in the input.
        channel: Channel of the merged input.
        image_count: Steps times samples.
        G: The layer's `Geometry`.
        CHANNEL_OFFSET: The source's first channel in the merged input.
        CHANNELS: The source's channel count.
    """
    offset, in_bounds = compute_offset(pixel, channel, image_count, G.in_height, G.in_width, CHANNELS)
    return offset - CHANNEL_OFFSET, in_bounds & (channel >= CHANNEL_OFFSET) & (channel < CHANNEL_OFFSET + CHANNELS)


@triton.jit
def load_merged_input(
    sources: tl.tuple, pixel: tl.tuple, channel: tl.tensor, image_count: tl.tensor, G: tl.constexpr, EDGES: tl.constexpr
) -> tl.tensor:
    """Load the (pixels, channels) merged input, as float32.

    Args:
        sources: Input maps of each edge.
        pixel: Positions in the input.
        channel: Channels of the merged input.
        image_count: Steps times samples.
        G: The layer's `Geometry`.
        EDGES: Each source's channel offset in the merged input, and its channel count.
    """
    merged_input = tl.zeros([pixel[0].shape[0], channel.shape[1]], tl.float32)
    for edge in tl.static_range(len(sources)):
        offset, in_bounds = compute_source_offset(pixel, channel, image_count, G, EDGES[edge][0], EDGES[edge][1])
        values = tl.load(sources[edge] + offset, in_bounds, 0)
        if values.dtype == tl.uint8:
            values = convert_spikes_to_float16(values)
        merged_input += values
    return merged_input


@triton.jit
def compute_input_pixel(pixel: tl.tuple, tap: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Return the input pixel that `tap` connects to the output `pixel`, for the geometry `G`."""
    image, y, x = pixel
    return image, y * G.stride_y - G.pad_y + tap // G.kernel_x, x * G.stride_x - G.pad_x + tap % G.kernel_x


@triton.jit
def load_patches(
    source: tl.tensor, pixel: tl.tuple, term: tl.tensor, image_count: tl.tensor, G: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Load the (pixels, terms) im2col matrix of one source.

    Args:
        source: Maps of shape (image_count, height, width, CHANNELS).
        pixel: Positions in the output.
        term: Indices of the form tap * CHANNELS + channel.
        image_count: Steps times samples.
        G: The layer's `Geometry`.
        CHANNELS: The source's channel count.
    """
    input_pixel = compute_input_pixel(pixel, term[None, :] // CHANNELS, G)
    offset, in_bounds = compute_offset(
        input_pixel, term[None, :] % CHANNELS, image_count, G.in_height, G.in_width, CHANNELS
    )
    return tl.load(source + offset, in_bounds & (term < G.kernel_y * G.kernel_x * CHANNELS)[None, :], 0)


@triton.jit(do_not_specialize=["image_count"])
def convolve(
    sources: tl.tuple,
    weights: tl.tensor,
    scales: tl.tensor,
    drives: tl.tensor,
    image_count: tl.tensor,
    G: tl.constexpr,
    EDGES: tl.constexpr,
    PART_COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Convolve the merged sources.

    Args:
        sources: Input maps of each edge.
        weights: The `parts` of `split_weights` or, for a depthwise layer, (channels, taps) float32.
        scales: The `scales` of `split_weights`.
        drives: Output of shape (image_count, height, width, channels).
        image_count: Steps times samples.
        G: The layer's `Geometry`.
        EDGES: Each source's channel offset in the merged input, and its channel count.
        PART_COUNT: Number of float16 parts per weight, or 0 for a depthwise layer.
        ROWS: Pixels per tile.
        COLUMNS: Channels per tile.
        DEPTH: Terms of the sum per tile.
    """
    TAP_COUNT: tl.constexpr = G.kernel_y * G.kernel_x
    tile_count = tl.cdiv(G.channels, COLUMNS)
    pixel = unravel_pixel(tl.program_id(0) // tile_count * ROWS + tl.arange(0, ROWS)[:, None], G.height, G.width)
    first_channel = tl.program_id(0) % tile_count * COLUMNS
    channel = first_channel + tl.arange(0, COLUMNS)[None, :]
    if PART_COUNT == 0:
        drive = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in range(TAP_COUNT):
            weight = tl.load(weights + channel * TAP_COUNT + tap, channel < G.channels, 0.0)
            drive += (
                load_merged_input(sources, compute_input_pixel(pixel, tap, G), channel, image_count, G, EDGES) * weight
            )
    else:
        column = PART_COUNT * first_channel + tl.arange(0, PART_COUNT * COLUMNS)[None, :]
        drive = tl.zeros([ROWS, PART_COUNT * COLUMNS], tl.float32)
        for edge in tl.static_range(len(sources)):
            drive = _accumulate_edge(
                drive,
                sources[edge],
                weights,
                pixel,
                column,
                image_count,
                G,
                EDGES[edge][0],
                EDGES[edge][1],
                PART_COUNT,
                DEPTH,
            )
        if PART_COUNT == 2:
            high_part, low_part = tl.split(drive.reshape(ROWS, COLUMNS, 2))
            drive = high_part + low_part
        drive *= tl.load(scales + channel, channel < G.channels, 0.0)
    offset, in_bounds = compute_offset(pixel, channel, image_count, G.height, G.width, G.channels)
    tl.store(drives + offset, drive, in_bounds & (channel < G.channels))


@triton.jit
def _accumulate_edge(
    drive: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    pixel: tl.tuple,
    column: tl.tensor,
    image_count: tl.tensor,
    G: tl.constexpr,
    CHANNEL_OFFSET: tl.constexpr,
    CHANNELS: tl.constexpr,
    PART_COUNT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    TERM_COUNT: tl.constexpr = G.kernel_y * G.kernel_x * CHANNELS
    for start in range(0, TERM_COUNT, DEPTH):
        term = start + tl.arange(0, DEPTH)
        values, term_mask = load_patches(source, pixel, term, image_count, G, CHANNELS), term < TERM_COUNT
        row = (term // CHANNELS * G.in_channels + CHANNEL_OFFSET + term % CHANNELS)[:, None]
        weight = tl.load(
            weights + row * (PART_COUNT * G.channels) + column,
            term_mask[:, None] & (column < PART_COUNT * G.channels),
            0,
        )
        if values.dtype == tl.uint8:
            drive = tl.dot(convert_spikes_to_float16(values), weight, drive)
        else:
            drive = tl.dot(values, weight.to(tl.float32), drive, input_precision="tf32x3")
    return drive

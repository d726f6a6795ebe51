"""Triton kernels for a convolution's weight and input gradients. convolution_kernels.py defines the conventions."""

import triton
import triton.language as tl

from hybridc.backends.gpu.convolution_kernels import (
    compute_input_pixel,
    compute_offset,
    compute_source_offset,
    convert_spikes_to_float16,
    load_merged_input,
    load_patches,
    pack_bfloat16_pair,
    unravel_pixel,
)


@triton.jit(do_not_specialize=["image_count"])
def conv_weight_grad(
    sources: tl.tuple,
    grad_drives: tl.tensor,
    sums: tl.tensor,
    image_count: tl.tensor,
    G: tl.constexpr,
    EDGES: tl.constexpr,
    PART_COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add to the partial sums of the weight gradient.

    Each split of the pixels (axis 1 of the grid) has separate sums, because atomic additions would be nondeterministic.

    Args:
        sources: Input maps of each edge.
        grad_drives: Gradient of the output, as bfloat16 pairs or, for a depthwise layer, float32.
        sums: (splits, source channels, taps, out_channels, 2) or, for a depthwise layer, (splits, channels, taps).
        image_count: Steps times samples.
        G: The layer's `Geometry`.
        EDGES: Each source's channel offset, and its channel count.
        PART_COUNT: 2, or 0 for a depthwise layer.
        ROWS: Pixels per tile.
        COLUMNS: Channels per tile.
        DEPTH: Terms of the sum per tile.
    """
    TAP_COUNT: tl.constexpr = G.kernel_y * G.kernel_x
    WIDTH: tl.constexpr = (2 if PART_COUNT else 1) * G.channels
    tile_count = tl.cdiv(WIDTH, COLUMNS)
    column = tl.program_id(0) % tile_count * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = tl.program_id(0) // tile_count
    sums += tl.program_id(1).to(tl.int64) * (TAP_COUNT * WIDTH * (EDGES[-1][0] + EDGES[-1][1] if PART_COUNT else 1))
    if PART_COUNT == 0:
        products = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(tl.program_id(1) * ROWS, image_count * (G.height * G.width), tl.num_programs(1) * ROWS):
            pixel = unravel_pixel(start + tl.arange(0, ROWS)[:, None], G.height, G.width)
            offset, in_bounds = compute_offset(pixel, column, image_count, G.height, G.width, WIDTH)
            grad_drive = tl.load(grad_drives + offset, in_bounds & (column < WIDTH), 0)
            products += grad_drive * load_merged_input(
                sources, compute_input_pixel(pixel, tile, G), column, image_count, G, EDGES
            )
        _add_in_place(sums + column * TAP_COUNT + tile, tl.sum(products, 0, keep_dims=True), column < WIDTH)
    else:
        for edge in tl.static_range(len(sources)):
            if (tile >= 0) & (tile * DEPTH < TAP_COUNT * EDGES[edge][1]):
                term = tile * DEPTH + tl.arange(0, DEPTH)
                total = _compute_edge_weight_grad(
                    sources[edge], grad_drives, term, column, image_count, G, EDGES[edge][1], ROWS
                )
                row = (EDGES[edge][0] + term % EDGES[edge][1]) * TAP_COUNT + term // EDGES[edge][1]
                is_valid = (term < TAP_COUNT * EDGES[edge][1])[:, None] & (column < WIDTH)
                _add_in_place(sums + row[:, None] * WIDTH + column, total, is_valid)
            tile -= tl.cdiv(TAP_COUNT * EDGES[edge][1], DEPTH)


@triton.jit
def _compute_edge_weight_grad(
    source: tl.tensor,
    grad_drives: tl.tensor,
    term: tl.tensor,
    column: tl.tensor,
    image_count: tl.tensor,
    G: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([term.shape[0], column.shape[1]], tl.float32)
    for start in range(tl.program_id(1) * ROWS, image_count * (G.height * G.width), tl.num_programs(1) * ROWS):
        pixel = unravel_pixel(start + tl.arange(0, ROWS)[:, None], G.height, G.width)
        offset, in_bounds = compute_offset(pixel, column, image_count, G.height, G.width, 2 * G.channels)
        grad_drive = tl.load(grad_drives + offset, in_bounds & (column < 2 * G.channels), 0)
        values = load_patches(source, pixel, term, image_count, G, CHANNELS)
        if values.dtype == tl.uint8:
            total = tl.dot(convert_spikes_to_float16(values).to(tl.bfloat16, bitcast=True).T, grad_drive, total)
        else:
            pair = pack_bfloat16_pair(values)
            total = tl.dot((pair >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True).T, grad_drive, total)
            total = tl.dot(pair.to(tl.uint16).to(tl.bfloat16, bitcast=True).T, grad_drive, total)
    # A spike's float16 bit pattern (1.0) was reinterpreted as a bfloat16, in which it is 1/128.
    return total * (128 if source.dtype.element_ty == tl.uint8 else 1)


@triton.jit
def _add_in_place(pointer: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, tl.load(pointer, mask, 0.0) + values, mask)


# The input gradient is tiled over input pixels. A phase is a position modulo the stride; its pixels share their taps.


@triton.jit
def _unravel_phase_pixel(row: tl.tensor, phase: tl.tensor, G: tl.constexpr) -> tl.tuple:
    HEIGHT: tl.constexpr = (G.in_height + G.stride_y - 1) // G.stride_y
    WIDTH: tl.constexpr = (G.in_width + G.stride_x - 1) // G.stride_x
    image, y, x = unravel_pixel(row, HEIGHT, WIDTH)
    return image, y * G.stride_y + phase // G.stride_x, x * G.stride_x + phase % G.stride_x


@triton.jit
def _compute_phase_tap(phase: tl.tensor, tap_index: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Return a phase's tap: its flat index, whether it is within the kernel, and its y and x offset in the output."""
    TAPS_PER_ROW: tl.constexpr = (G.kernel_x + G.stride_x - 1) // G.stride_x
    y, x = phase // G.stride_x + G.pad_y, phase % G.stride_x + G.pad_x
    tap_row, tap_column = tap_index // TAPS_PER_ROW, tap_index % TAPS_PER_ROW
    tap_y, tap_x = y % G.stride_y + tap_row * G.stride_y, x % G.stride_x + tap_column * G.stride_x
    is_valid = (tap_y < G.kernel_y) & (tap_x < G.kernel_x)
    return tap_y * G.kernel_x + tap_x, is_valid, y // G.stride_y - tap_row, x // G.stride_x - tap_column


@triton.jit
def _load_grad_drives(
    grad_drives: tl.tensor,
    pixel: tl.tuple,
    tap: tl.tuple,
    channel: tl.tensor,
    mask: tl.tensor,
    image_count: tl.tensor,
    G: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Load the gradient of the output pixels to which `tap` connects the input pixels."""
    image, y, x = pixel
    output_pixel = image, y // G.stride_y + tap[2], x // G.stride_x + tap[3]
    offset, in_bounds = compute_offset(output_pixel, channel, image_count, G.height, G.width, CHANNELS)
    return tl.load(grad_drives + offset, in_bounds & tap[1] & mask, 0)


@triton.jit(do_not_specialize=["image_count"])
def conv_input_grad(
    grad_sources: tl.tuple,
    weights: tl.tensor,
    grad_drives: tl.tensor,
    image_count: tl.tensor,
    G: tl.constexpr,
    EDGES: tl.constexpr,
    PART_COUNT: tl.constexpr,
    TAP_COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add to the gradients of the sources, or overwrite them.

    Args:
        grad_sources: Gradient buffer of each edge in `EDGES`.
        weights: (taps, out_channels, in_channels, 2) bfloat16 or, for a depthwise layer, (channels, taps) float32.
        grad_drives: Gradient of the output, as bfloat16 pairs or, for a depthwise layer, float32.
        image_count: Steps times samples.
        G: The layer's `Geometry`.
        EDGES: Each source's channel offset in the merged input, its channel count, and whether to overwrite it.
        PART_COUNT: 2, or 0 for a depthwise layer.
        TAP_COUNT: Maximum number of taps per phase.
        ROWS: Pixels per tile.
        COLUMNS: Channels per tile.
        DEPTH: Terms of the sum per tile.
    """
    tile_count, phase_count = tl.cdiv(G.in_channels, COLUMNS), G.stride_y * G.stride_x
    first_channel, phase = tl.program_id(0) % tile_count * COLUMNS, tl.program_id(0) // tile_count % phase_count
    pixel = _unravel_phase_pixel(
        tl.program_id(0) // tile_count // phase_count * ROWS + tl.arange(0, ROWS)[:, None], phase, G
    )
    channel = first_channel + tl.arange(0, COLUMNS)[None, :]
    if PART_COUNT == 0:
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap_index in range(TAP_COUNT):
            tap, mask = _compute_phase_tap(phase, tl.full([1, 1], tap_index, tl.int32), G), channel < G.channels
            weight = tl.load(weights + channel * (G.kernel_y * G.kernel_x) + tap[0], mask & tap[1], 0.0)
            total += _load_grad_drives(grad_drives, pixel, tap, channel, mask, image_count, G, G.channels) * weight
    else:
        GRAD_COLUMNS: tl.constexpr = 2 * G.channels
        column = PART_COUNT * first_channel + tl.arange(0, PART_COUNT * COLUMNS)[None, :]
        total = tl.zeros([ROWS, PART_COUNT * COLUMNS], tl.float32)
        for start in range(0, TAP_COUNT * GRAD_COLUMNS, DEPTH):
            row_terms, column_terms = start + tl.arange(0, DEPTH)[None, :], start + tl.arange(0, DEPTH)[:, None]
            tap = _compute_phase_tap(phase, row_terms // GRAD_COLUMNS, G)
            grad_drive = _load_grad_drives(
                grad_drives,
                pixel,
                tap,
                row_terms % GRAD_COLUMNS,
                row_terms < TAP_COUNT * GRAD_COLUMNS,
                image_count,
                G,
                GRAD_COLUMNS,
            )
            flat_tap, is_valid, _, _ = _compute_phase_tap(phase, column_terms // GRAD_COLUMNS, G)
            weight_offset = (flat_tap * G.channels + column_terms % GRAD_COLUMNS // 2) * (
                PART_COUNT * G.in_channels
            ) + column
            total = tl.dot(
                grad_drive, tl.load(weights + weight_offset, is_valid & (column < PART_COUNT * G.in_channels), 0), total
            )
        high_part, low_part = tl.split(total.reshape(ROWS, COLUMNS, 2))
        total = high_part + low_part
    for edge in tl.static_range(len(grad_sources)):
        offset, in_bounds = compute_source_offset(pixel, channel, image_count, G, EDGES[edge][0], EDGES[edge][1])
        if EDGES[edge][2]:
            tl.store(grad_sources[edge] + offset, total, in_bounds)
        else:  # atomic, because two edges may have the same source
            tl.atomic_add(grad_sources[edge] + offset, total, in_bounds, sem="relaxed")

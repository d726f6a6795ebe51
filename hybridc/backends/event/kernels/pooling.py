"""Code generation for max pooling.

The sources' outputs are first scattered to an input map of their own size, multiplied by a factor per channel.
"""

from collections.abc import Iterator

from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import Array, Index, Value, Variable
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.plan.maps import CHANNEL_BLOCK
from hybridc.graph.layers import Layer

type _Window = Iterator[tuple[Value, Value]]
"""Yields the number of each tap, as a float, and its index in the input map."""


def emit_max_pool(
    fn: Function, layout: Layout, layer: Layer, inputs: Array, drive: Array, argmax: Array | None
) -> None:
    """Add the maximum of each pooling window to the drive, then clear the inputs.

    Args:
        fn: The function that is being built.
        layout: The backbone's layout.
        layer: A max pool layer.
        inputs: An array with the layout of the pool's input map.
        drive: An array with the layout of the layer's map.
        argmax: If not None, an array like `drive` that receives the number of the first maximal tap.
    """
    for output_index, window in _iterate_windows(fn, layout, layer):
        max_value, max_tap = Variable(fn, fn.zeros(CHANNEL_BLOCK) - 3e38), Variable(fn, fn.zeros(CHANNEL_BLOCK))
        for tap, input_index in window:
            is_greater = inputs[input_index, CHANNEL_BLOCK] > max_value.value
            max_tap.value = fn.where(is_greater, tap, max_tap.value)
            max_value.value = fn.where(is_greater, inputs[input_index, CHANNEL_BLOCK], max_value.value)
        drive[output_index, CHANNEL_BLOCK] += max_value.value
        if argmax is not None:
            argmax[output_index, CHANNEL_BLOCK] = max_tap.value
    inputs.fill_zeros(layout.pool_input_maps[layer.name].size)


def emit_max_pool_backward(
    fn: Function, layout: Layout, layer: Layer, input_grads: Array, drive_grads: Array, argmax: Array
) -> None:
    """Route the gradient of the drive to the maximal input of each window.

    Args:
        fn: The function that is being built.
        layout: The backbone's layout.
        layer: A max pool layer.
        input_grads: Receives the result, in the layout of the pool's input map.
        drive_grads: The gradient of the drive, in the layout of the layer's map.
        argmax: The tap numbers that `emit_max_pool` stored.
    """
    input_grads.fill_zeros(layout.pool_input_maps[layer.name].size)
    for output_index, window in _iterate_windows(fn, layout, layer):
        for tap, input_index in window:
            input_grads[input_index, CHANNEL_BLOCK] += fn.where(
                argmax[output_index, CHANNEL_BLOCK].eq(tap), drive_grads[output_index, CHANNEL_BLOCK], 0.0
            )


def _iterate_windows(fn: Function, layout: Layout, layer: Layer) -> Iterator[tuple[Value, _Window]]:
    """Emit loops over the layer's channel blocks, and yield the index and the pooling window of each."""
    input_map, output_map = layout.pool_input_maps[layer.name], layout.maps[layer.name]
    (height, width), (stride_y, stride_x), (padding_y, padding_x) = layer.kernel, layer.stride, layer.padding

    def clamp_position(position: Value, size: int) -> Value:
        """Map a position in the padding to the nearest pixel, which does not change the maximum."""
        return fn.clamp(position, 0, size - 1) if padding_y or padding_x else position

    def iterate_taps(row: Value, column: Value, channel: Index) -> _Window:
        tap_number = Variable(fn, 0.0)
        for tap in fn.unroll_range(height * width, 9):
            y = clamp_position(row * stride_y + (tap // width - padding_y), input_map.shape.height)
            x = clamp_position(column * stride_x + (tap % width - padding_x), input_map.shape.width)
            yield tap_number.value, input_map.get_pixel_offset(y, x) + channel
            tap_number.value += 1

    for row in fn.for_range(output_map.shape.height):
        for column in fn.for_range(output_map.shape.width):
            for channel in fn.for_range(0, output_map.padded_channels, CHANNEL_BLOCK):
                yield output_map.get_pixel_offset(row, column) + channel, iterate_taps(row, column, channel)

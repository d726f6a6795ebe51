"""Dataflow analyses over the paths from the input to each layer: delays, depths and receptive fields.

A cycle can make a quantity unbounded. It is then evaluated only over the paths whose delay fits into a sample.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import networkx as nx

from hybridc.graph.backbone import INPUT, BackboneGraph, Layer
from hybridc.graph.passes.lowering import lower_backbone

type TransferFunction[T] = Callable[[Layer, list[tuple[T, int]]], T]
"""Computes a layer's value from the (value, delay) of each of its sources that has a value."""

Spans = dict[float, tuple[float, float]]
"""The receptive field along one axis, as `{jump: (first, last)}`, where `jump` is a path's cumulative stride.

For each entry, neuron `i` depends on the input pixels from `jump * i + first` to `jump * i + last`.
"""

_MAX_JUMP = 2**32  # Strides multiply in every iteration of a cycle, so the cumulative stride is clamped.


@dataclass(frozen=True)
class PathValue[T]:
    """The result of an analysis for one layer.

    Attributes:
        value: The value over all paths, or None if a cycle makes it unbounded.
        within_steps: `value` if it is bounded, and otherwise the value at the last step of a sample. It is None if it
            is unbounded and no input reaches the layer within a sample.
    """

    value: T | None
    within_steps: T | None


def compute_shortest_delays(backbone: BackboneGraph) -> dict[str, int]:
    """Return the shortest delay in steps from the input to each layer.

    Args:
        backbone: The graph to analyze.
    """
    return nx.single_source_dijkstra_path_length(backbone.digraph, INPUT, weight="delay")


def compute_longest_delays(backbone: BackboneGraph, steps: int) -> dict[str, PathValue[int]]:
    """Return the longest delay in steps from the input to each layer.

    Args:
        backbone: The graph to analyze. Every possible value of a learned delay is considered.
        steps: The number of steps per sample.
    """
    return _propagate_values(
        lower_backbone(backbone), steps, 0, lambda _, sources: max(value + delay for value, delay in sources)
    )


def compute_depths(backbone: BackboneGraph, steps: int) -> dict[str, PathValue[int]]:
    """Return the number of layers on the longest path from the input to each layer.

    Args:
        backbone: The graph to analyze.
        steps: The number of steps per sample.
    """
    return _propagate_values(backbone, steps, 0, lambda _, sources: 1 + max(value for value, _ in sources))


def compute_receptive_fields(backbone: BackboneGraph, steps: int) -> dict[str, PathValue[tuple[int, int]]]:
    """Return the (height, width) of each layer's receptive field.

    The fields are not clipped to the input size, and do not include dependencies through neuron state.

    Args:
        backbone: The graph to analyze.
        steps: The number of steps per sample.
    """
    heights, widths = (_compute_field_sizes(backbone, steps, axis) for axis in (0, 1))

    def make_pair(height: int | None, width: int | None) -> tuple[int, int] | None:
        return None if height is None or width is None else (height, width)

    return {
        name: PathValue(
            make_pair(height.value, widths[name].value), make_pair(height.within_steps, widths[name].within_steps)
        )
        for name, height in heights.items()
    }


def _compute_field_sizes(backbone: BackboneGraph, steps: int, axis: int) -> dict[str, PathValue[int]]:
    """Return the size of each layer's receptive field along `axis` (0 is height, 1 is width)."""

    def compute_spans(layer: Layer, sources: list[tuple[Spans, int]]) -> Spans:
        kernel, stride, padding = layer.extent[axis], layer.stride[axis], layer.padding[axis]
        if layer.flattens_sources:
            return {1: (0, backbone.input_shape[1 + axis] - 1)}
        spans: Spans = {}
        for jump, (first, last) in (entry for source_spans, _ in sources for entry in source_spans.items()):
            first, last = first - padding * jump, last + (kernel - 1 - padding) * jump
            output_jump = min(jump * stride, _MAX_JUMP)
            if layer.scale[axis] > 1:
                # An upsampled element copies a source element that lies up to jump - output_jump pixels before it.
                output_jump /= layer.scale[axis]
                first -= jump - output_jump
            previous_first, previous_last = spans.get(output_jump, (first, last))
            spans[output_jump] = (min(first, previous_first), max(last, previous_last))
        return spans

    def compute_size(spans: Spans | None, neuron_count: int) -> int | None:
        if spans is None:
            return None
        # If paths with different strides merge, the receptive field is largest at the first or last neuron.
        endpoints = ([jump * i + end for jump, span in spans.items() for end in span] for i in (0, neuron_count - 1))
        return max(math.ceil(max(pixels) - min(pixels)) + 1 for pixels in endpoints)

    def is_widening(layer: Layer) -> bool:
        return (layer.kernel[axis], layer.stride[axis], layer.padding[axis]) != (1, 1, 0)

    input_spans: Spans = {1: (0, 0)}
    sizes = {}
    for name, result in _propagate_values(backbone, steps, input_spans, compute_spans, is_widening).items():
        side = backbone.shapes[name][1 + axis]
        sizes[name] = PathValue(compute_size(result.value, side), compute_size(result.within_steps, side))
    return sizes


def _propagate_values[T](
    backbone: BackboneGraph,
    steps: int,
    input_value: T,
    transfer_function: TransferFunction[T],
    is_increasing: Callable[[Layer], bool] = lambda _: True,
) -> dict[str, PathValue[T]]:
    """Apply `transfer_function` along all paths from the input.

    The value is unbounded in, and downstream of, every cycle that has a layer for which `is_increasing` is true.
    """
    condensation = nx.condensation(nx.DiGraph(backbone.digraph))
    values, unbounded_names = {INPUT: input_value}, set[str]()
    for component in nx.topological_sort(condensation):
        members = condensation.nodes[component]["members"]
        layers = [backbone.layers_by_name[name] for name in members - {INPUT}]
        sources = {edge.source for layer in layers for edge in layer.edges}
        if sources & unbounded_names or (sources & members and any(map(is_increasing, layers))):
            unbounded_names |= members
        else:
            _iterate_to_fixed_point(layers, values, transfer_function)
    final_values = _simulate_steps(backbone, steps, input_value, transfer_function) if unbounded_names else {}
    return {
        name: PathValue(values.get(name), values.get(name, final_values.get(name))) for name in backbone.layers_by_name
    }


def _iterate_to_fixed_point[T](
    layers: Iterable[Layer], values: dict[str, T], transfer_function: TransferFunction[T]
) -> None:
    """Update the `values` of `layers` in place until they converge."""
    has_changed = True
    while has_changed:
        has_changed = False
        for layer in layers:
            sources = [(values[edge.source], edge.delay) for edge in layer.edges if edge.source in values]
            if sources and (value := transfer_function(layer, sources)) != values.get(layer.name):
                values[layer.name], has_changed = value, True


def _simulate_steps[T](
    backbone: BackboneGraph, steps: int, input_value: T, transfer_function: TransferFunction[T]
) -> dict[str, T]:
    """Run a rollout on abstract values instead of spikes, and return those of the last step."""
    rings = {name: deque[T | None]([None] * (length + 1), length + 1) for name, length in backbone.ring_lengths.items()}
    for _ in range(steps):
        for name, ring in rings.items():
            ring.appendleft(input_value if name == INPUT else None)
        for layer in backbone.step_order:
            inputs = ((rings[edge.source][edge.delay], edge.delay) for edge in layer.edges)
            if sources := [(value, delay) for value, delay in inputs if value is not None]:
                rings[layer.name][0] = transfer_function(layer, sources)
    return {name: ring[0] for name, ring in rings.items() if ring[0] is not None}

"""The static analysis of a network. The field names of its dataclasses are the keys of `compile --json`."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NotRequired, TypedDict

from pydantic import JsonValue

from hybridc.graph.analysis import paths
from hybridc.graph.analysis.op_counts import compute_head_cost, count_active_steps
from hybridc.graph.backbone import INPUT, BackboneGraph, Edge, Layer, Shape
from hybridc.graph.head import FeatureMap, HeadGraph
from hybridc.graph.network import Graph
from hybridc.graph.ops import compute_dense_cost, count_parameters
from hybridc.graph.passes.delays import get_delay_shape
from hybridc.neurons.neuron import compute_time_constant_ms

FORMAT_VERSION = 1  # The version of the JSON output.


class SourceRecord(TypedDict):
    """An incoming edge of a layer. Only a learned delay has `learn` and `max_delay`."""

    source: str
    delay: int
    learn: NotRequired[str]
    max_delay: NotRequired[int]


@dataclass(frozen=True)
class LayerAnalysis:
    """The static properties of a backbone layer. Delays are in steps.

    A quantity that a cycle makes unbounded is None, and its `_within_steps` field has its value within one sample.
    """

    op: str
    neuron: str
    time_constants_ms: dict[str, tuple[float | None, float | None]]  # The initial range of each decay parameter.
    sources: tuple[SourceRecord, ...]
    shape: Shape
    parameters: int
    neurons: int
    fan_in: int
    receptive_field: tuple[int, int] | None
    receptive_field_within_steps: tuple[int, int] | None
    shortest_delay: int
    longest_delay: int | None
    longest_delay_within_steps: int | None
    ring_length: int
    state_size: int
    weight_bytes: int
    state_bytes: int
    dense_macs: int
    dense_ops: int


@dataclass(frozen=True)
class HeadLayerAnalysis:
    """The static properties of a head layer. `runs`, `macs` and `ops` are per prediction."""

    stack: int | None  # The one-based number of the stack, or None for the task's output layers.
    name: str
    op: str
    shape: Shape
    parameters: int
    runs: int
    macs: int
    ops: int


@dataclass(frozen=True)
class Timescales:
    """The (minimum, maximum) membrane time constant, path delay and interval length, in ms.

    None means unbounded, and results from a membrane without leak or from a cycle.
    """

    membrane: tuple[float | None, float | None]
    paths: tuple[float, float | None]
    intervals: tuple[float, float]


@dataclass(frozen=True)
class Analysis:
    """The static properties of a network.

    Of the fields that `LayerAnalysis` also has, delays and receptive fields are those of the output layer, `fan_in` is
    the maximum over the layers, and the others are totals.
    """

    name: str
    input_shape: Shape
    input_ring_length: int
    dt_ms: float
    steps: int
    intervals: tuple[tuple[int, int], ...]
    parameters: int
    backbone_parameters: int
    head_parameters: int
    neurons: int
    fan_in: int
    depth: int | None
    depth_within_steps: int
    shortest_delay: int
    longest_delay: int | None
    longest_delay_within_steps: int
    receptive_field: tuple[int, int] | None
    receptive_field_within_steps: tuple[int, int]
    temporal_receptive_field: int  # The number of input frames that an output step depends on, ignoring neuron state.
    latency_ms: float
    timescales_ms: Timescales
    dense_macs: int
    dense_ops: int
    head_macs: int
    head_ops: int
    state_size: int
    weight_bytes: int
    state_bytes: int
    layers: dict[str, LayerAnalysis]
    head: tuple[HeadLayerAnalysis, ...]
    maps: tuple[FeatureMap, ...]  # The inputs of the task's output layers.

    def to_dict(self) -> dict[str, JsonValue]:
        """Return the JSON object that `compile --json` prints."""
        return json.loads(json.dumps({"version": FORMAT_VERSION, **asdict(self)}))

    @property
    def metrics(self) -> dict[str, float]:
        """The static metrics that a sweep can optimize or constrain. Each is a finite scalar."""
        return {
            "parameters": self.parameters,
            "neurons": self.neurons,
            "fan_in": self.fan_in,
            "depth": self.depth_within_steps,
            "longest_delay": self.longest_delay_within_steps,
            "receptive_field": max(self.receptive_field_within_steps),
            "state_size": self.state_size,
            "weight_bytes": self.weight_bytes,
            "state_bytes": self.state_bytes,
            "latency": self.latency_ms,
        }


def analyze_graph(graph: Graph) -> Analysis:
    """Compute the sizes, delays, receptive fields and dense costs of a network without running it.

    Args:
        graph: The network to analyze.
    """
    backbone, layers, head = graph.backbone, _analyze_backbone_layers(graph), _analyze_head_layers(graph.head)
    output = layers[backbone.output.name]
    depth = paths.compute_depths(backbone, graph.steps)[backbone.output.name]
    # `build_graph` rejects a spec whose output the input does not reach within a sample.
    assert depth.within_steps and output.receptive_field_within_steps and output.longest_delay_within_steps is not None
    backbone_parameter_count = sum(layer.parameters for layer in layers.values())
    head_parameter_count = sum(layer.parameters for layer in head)
    head_cost = compute_head_cost(graph.head)
    state_size = sum(layer.state_size for layer in layers.values())
    state_size += backbone.ring_lengths[INPUT] * backbone.input_shape.size
    delay_range = output.longest_delay_within_steps - output.shortest_delay
    return Analysis(
        name=graph.name,
        input_shape=backbone.input_shape,
        input_ring_length=backbone.ring_lengths[INPUT],
        dt_ms=graph.dt_ms,
        steps=graph.steps,
        intervals=graph.intervals,
        parameters=backbone_parameter_count + head_parameter_count,
        backbone_parameters=backbone_parameter_count,
        head_parameters=head_parameter_count,
        neurons=sum(layer.neurons for layer in layers.values()),
        fan_in=max(layer.fan_in for layer in layers.values()),
        depth=depth.value,
        depth_within_steps=depth.within_steps,
        shortest_delay=output.shortest_delay,
        longest_delay=output.longest_delay,
        longest_delay_within_steps=output.longest_delay_within_steps,
        receptive_field=output.receptive_field,
        receptive_field_within_steps=output.receptive_field_within_steps,
        temporal_receptive_field=delay_range // graph.steps_per_frame + 1,
        latency_ms=_round_time(min(stop for _, stop in graph.intervals) * graph.dt_ms),
        timescales_ms=_compute_timescales(graph, output),
        dense_macs=head_cost.macs + sum(layer.dense_macs for layer in layers.values()),
        dense_ops=head_cost.ops + sum(layer.dense_ops for layer in layers.values()),
        head_macs=head_cost.macs,
        head_ops=head_cost.ops,
        state_size=state_size,
        weight_bytes=sum(layer.weight_bytes for layer in layers.values()),
        state_bytes=state_size * _get_element_bytes(backbone),
        layers=layers,
        head=head,
        maps=graph.head.output.maps,
    )


def _analyze_backbone_layers(graph: Graph) -> dict[str, LayerAnalysis]:
    backbone, active_steps = graph.backbone, count_active_steps(graph)
    shortest_delays = paths.compute_shortest_delays(backbone)
    longest_delays = paths.compute_longest_delays(backbone, graph.steps)
    receptive_fields = paths.compute_receptive_fields(backbone, graph.steps)
    analyses = {}
    for name, layer in backbone.layers_by_name.items():
        cost, ring_length = compute_dense_cost(layer, active_steps[name]), backbone.ring_lengths[name]
        delay_count = sum(math.prod(get_delay_shape(backbone, layer, edge)) for edge in layer.edges if edge.learn)
        state_size = layer.shape.size * (len(layer.neuron.state) + ring_length)
        analyses[name] = LayerAnalysis(
            op=layer.op,
            neuron=layer.neuron.model,
            time_constants_ms={
                parameter.name: _compute_time_constant_range(parameter.initial_range, graph.dt_ms)
                for parameter in layer.neuron.used_parameters
                if parameter.is_decay
            },
            sources=tuple(map(_make_source_record, layer.edges)),
            shape=layer.shape,
            parameters=count_parameters(layer) + layer.neuron.count_learned_values(layer.shape.channels) + delay_count,
            neurons=layer.shape.size,
            fan_in=layer.fan_in,
            receptive_field=receptive_fields[name].value,
            receptive_field_within_steps=receptive_fields[name].within_steps,
            shortest_delay=shortest_delays[name],
            longest_delay=longest_delays[name].value,
            longest_delay_within_steps=longest_delays[name].within_steps,
            ring_length=ring_length,
            state_size=state_size,
            weight_bytes=_compute_weight_bytes(backbone, layer),
            state_bytes=state_size * _get_element_bytes(backbone),
            dense_macs=cost.macs,
            dense_ops=cost.ops,
        )
    return analyses


def _get_element_bytes(backbone: BackboneGraph) -> int:
    """Return the size of an int16 if the backbone is quantized, and otherwise that of a float32."""
    return 2 if backbone.weight_bits else 4


def _compute_weight_bytes(backbone: BackboneGraph, layer: Layer) -> int:
    """Return the size of the bit-packed weights, plus each channel's bias and quantization step, if present."""
    if layer.has_fixed_weights:
        return 0
    values_per_channel = (layer.bias or layer.norm) + (backbone.weight_bits > 0)
    packed_bytes = math.ceil(math.prod(layer.weight_shape) * (backbone.weight_bits or 32) / 8)
    return packed_bytes + layer.shape.channels * values_per_channel * _get_element_bytes(backbone)


def _make_source_record(edge: Edge) -> SourceRecord:
    if edge.learn:
        return SourceRecord(source=edge.source, delay=edge.delay, learn=edge.learn, max_delay=edge.max_delay)
    return SourceRecord(source=edge.source, delay=edge.delay)


def _analyze_head_layers(head: HeadGraph) -> tuple[HeadLayerAnalysis, ...]:
    def analyze_layer(stack_number: int | None, layer: Layer, run_count: int) -> HeadLayerAnalysis:
        parameter_count, cost = count_parameters(layer), compute_dense_cost(layer, run_count)
        return HeadLayerAnalysis(stack_number, layer.name, layer.op, layer.shape, parameter_count, run_count, *cost)

    if head.module:
        return ()
    stack_analyses = [
        analyze_layer(stack_number, layer, stack.run_count)
        for stack_number, stack in enumerate(head.stacks, 1)
        for layer in stack.layers
    ]
    return (*stack_analyses, *(analyze_layer(None, layer, 1) for layer in head.output.layers))


def _round_time(time_ms: float) -> float:
    """Round to 10 significant digits, which removes floating-point error."""
    return float(f"{time_ms:.10g}")


def _compute_time_constant_range(decays: Sequence[float], dt_ms: float) -> tuple[float | None, float | None]:
    """Return the minimum and maximum time constant of `decays` in ms. None represents infinity."""
    taus_ms = (_round_time(compute_time_constant_ms(decay, dt_ms)) for decay in (min(decays), max(decays)))
    minimum_ms, maximum_ms = (tau_ms if math.isfinite(tau_ms) else None for tau_ms in taus_ms)
    return minimum_ms, maximum_ms


def _compute_timescales(graph: Graph, output: LayerAnalysis) -> Timescales:
    decays = [decay for layer in graph.backbone.layers for decay in layer.neuron.compute_membrane_decays()]
    lengths_ms = [_round_time((stop - start) * graph.dt_ms) for start, stop in graph.intervals]
    longest_delay_ms = None if output.longest_delay is None else _round_time(output.longest_delay * graph.dt_ms)
    return Timescales(
        membrane=_compute_time_constant_range(decays, graph.dt_ms),
        paths=(_round_time(output.shortest_delay * graph.dt_ms), longest_delay_ms),
        intervals=(min(lengths_ms), max(lengths_ms)),
    )

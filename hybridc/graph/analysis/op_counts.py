"""Counts operations and bandwidth per sample, following Kugele et al. 2021.

A spike costs one operation per postsynaptic neuron. An analog output element with fan-in f costs f multiply-accumulates
(MACs), which are 2f - 1 operations, plus one for a bias. Normalization, activations and fixed pools are not counted.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybridc.graph.analysis.paths import compute_shortest_delays
from hybridc.graph.backbone import INPUT, Layer
from hybridc.graph.head import HeadGraph
from hybridc.graph.network import Graph
from hybridc.graph.ops import Cost, compute_dense_cost

if TYPE_CHECKING:
    import numpy as np

BYTES_PER_EVENT = 6.125  # 32 bits for the timestamp, 16 for the position and 1 for the polarity.
BYTES_PER_ANALOG_VALUE = 6


@dataclass(frozen=True)
class OperationCounts:
    """The mean cost of a sample.

    Attributes:
        synops: The number of synaptic operations.
        macs: The number of analog multiply-accumulates.
        ops: `synops` plus the number of analog operations.
        bandwidth_mev_s: The bandwidth from the backbone to the head, in millions of events per second.
        bandwidth_mb_s: The same bandwidth in megabytes per second.
        rates: Each layer's spikes per neuron and step, or the mean activation of a ReLU layer.
    """

    synops: float
    macs: float
    ops: float
    bandwidth_mev_s: float
    bandwidth_mb_s: float
    rates: dict[str, float]


def _sum_costs(costs: list[Cost]) -> Cost:
    return Cost(sum(cost.macs for cost in costs), sum(cost.ops for cost in costs))


def compute_head_cost(head: HeadGraph) -> Cost:
    """Return the cost of the head for one prediction.

    Args:
        head: The head. A plug-in module has no known cost, and counts as 0.
    """
    return _sum_costs([compute_dense_cost(layer, run_count) for layer, run_count in head.layer_run_counts])


def count_active_steps(graph: Graph) -> dict[str, int]:
    """Return the number of steps per sample at which each layer runs, from the step at which input first reaches it.

    Args:
        graph: The network. Its `idle_steps` are not counted.
    """
    delays = compute_shortest_delays(graph.backbone)
    return {name: max(0, graph.steps - max(delay, graph.idle_steps)) for name, delay in delays.items()}


def _compute_fan_out(layer: Layer, axis: int) -> list[int]:
    """Return, for each input position along `axis` (0 is height, 1 is width), the number of outputs that read it."""
    fan_out = [0] * layer.merged_shape[1 + axis]
    for output_index in range(layer.shape[1 + axis]):
        start = output_index * layer.stride[axis] - layer.padding[axis]
        for input_index in range(start, start + layer.extent[axis], layer.dilation[axis]):
            if 0 <= input_index < len(fan_out):
                fan_out[input_index] += 1
    return fan_out


def _count_target_positions(layer: Layer, spike_counts: "np.ndarray") -> float:
    """Return the number of output positions that each spike reaches, summed over the (height, width) `spike_counts`."""
    if layer.flattens_sources:
        return float(spike_counts.sum())
    row_counts = spike_counts @ _compute_fan_out(layer, 1)
    return float(row_counts @ _compute_fan_out(layer, 0))


def _find_spike_divisors(graph: Graph) -> dict[str, int]:
    """Return the divisor of each source whose values are spike counts divided by a constant.

    It is 1 for spikes and their sums. An average pool divides by its window size, which the next weights can absorb.
    """
    backbone = graph.backbone
    divisors = {name: 1 for name in backbone.shapes if backbone.emits_spikes(name)}
    if graph.standardized_frames:
        del divisors[INPUT]
    if not graph.counts_pooled_spikes:
        return divisors
    for layer in (layer for stage in backbone.stages for layer in stage):
        has_spike_sources = all(edge.source in divisors for edge in layer.edges)
        if layer.has_fixed_weights and layer.neuron.model == "none" and has_spike_sources:
            window_size = layer.fan_in if layer.op.endswith("avg_pool") else 1
            divisors[layer.name] = window_size * math.lcm(*(divisors[edge.source] for edge in layer.edges))
    return divisors


def count_operations(graph: Graph, maps: Mapping[str, "np.ndarray"], sample_count: int) -> OperationCounts:
    """Compute the mean cost per sample from recorded activity.

    Args:
        graph: The network.
        maps: The (channels, height, width) spike counts of the input and of each layer, summed over samples and steps.
        sample_count: The number of samples that `maps` are summed over.
    """
    backbone, active_steps = graph.backbone, count_active_steps(graph)
    spikes = {name: maps[name].sum(0, dtype="float64") / sample_count for name in backbone.shapes}
    synops, analog_costs = 0.0, [compute_head_cost(graph.head)]
    is_ann = all(layer.neuron.is_stateless for layer in backbone.layers)
    divisors = _find_spike_divisors(graph)
    for layer in backbone.layers:
        has_spike_source = any(edge.source in divisors for edge in layer.edges)
        if is_ann or layer.neuron.model == "relu" or not (has_spike_source or layer.neuron.is_spiking):
            analog_costs.append(compute_dense_cost(layer, active_steps[layer.name]))
            continue
        for edge in layer.edges:
            if edge.source in divisors:
                spike_counts = spikes[edge.source] * divisors[edge.source]
                synops += _count_target_positions(layer, spike_counts) * (layer.shape.channels // layer.groups)
            else:  # Every product is added to a membrane voltage, so each MAC is two operations.
                layer_macs = compute_dense_cost(layer, active_steps[layer.name]).macs
                edge_macs = layer_macs * backbone.count_edge_channels(layer, edge) // layer.merged_shape.channels
                analog_costs.append(Cost(edge_macs, 2 * edge_macs))

    steps = graph.steps - graph.idle_steps
    output_layers = [backbone.layers_by_name[name] for name in backbone.outputs]
    event_count = sum(float(spikes[layer.name].sum()) for layer in output_layers if layer.emits_spikes)
    analog_value_count = sum(layer.shape.size * steps for layer in output_layers if not layer.emits_spikes)
    duration_us = graph.steps * graph.dt_ms * 1000
    analog_cost = _sum_costs(analog_costs)
    return OperationCounts(
        synops=synops,
        macs=analog_cost.macs,
        ops=synops + analog_cost.ops,
        bandwidth_mev_s=(event_count + analog_value_count) / duration_us,
        bandwidth_mb_s=(event_count * BYTES_PER_EVENT + analog_value_count * BYTES_PER_ANALOG_VALUE) / duration_us,
        rates={layer.name: float(spikes[layer.name].sum()) / (layer.shape.size * steps) for layer in backbone.layers},
    )

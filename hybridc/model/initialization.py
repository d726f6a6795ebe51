"""Weight initialization that makes every layer fire. A silent layer receives no gradient and propagates none."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT, Layer
from hybridc.neurons import Neuron

ASSUMED_INPUT_RATE = 0.01  # spikes per neuron and step
MAX_RESPONSE_STEPS = 1000
MAX_GAIN = 1e4


def draw_weight(layer: Layer, graph: Graph) -> Tensor:
    """Draw initial weights for sparse input of unknown statistics from the global generator.

    Args:
        layer: A backbone layer with learned weights.
        graph: The graph that contains `layer`.

    Returns:
        A tensor of shape `layer.weight_shape`: (out_channels, in_channels // groups, height, width).
    """
    fan_in = layer.fan_in * (len(layer.edges) if layer.merge == "add" else 1)
    threshold_distance, peak, energy = _summarize_impulse_response(layer.neuron, min(graph.steps, MAX_RESPONSE_STEPS))
    if layer.op == "pool":
        return torch.empty(layer.weight_shape).uniform_(2, 4) * threshold_distance / fan_in / peak
    noise = torch.randn(layer.weight_shape)
    if not layer.neuron.is_spiking:
        if graph.standardized_frames and layer.edges[0].source == INPUT and noise[0, 0].numel() > 1:
            noise -= noise.mean((2, 3), keepdim=True)  # otherwise the input's mean of 0.5 dominates the output
        return noise * math.sqrt(2 / fan_in / energy) / peak
    # The voltage has a standard deviation of 0.7 thresholds. The small positive mean lets sparser input propagate.
    std = 0.7 / math.sqrt(max(1, fan_in * ASSUMED_INPUT_RATE * energy))
    noise = noise - noise.mean((1, 2, 3), keepdim=True) + 1 / math.sqrt(fan_in)
    return noise * std * threshold_distance / peak


@lru_cache(64)
def _summarize_impulse_response(neuron: Neuron, step_count: int) -> tuple[float, float, float]:
    """Return the distance from rest to threshold, the response's peak, and its energy relative to that peak."""
    threshold_distance, response = neuron.compute_impulse_response(step_count)
    peak = max(response, default=0.0)
    if not MAX_GAIN > peak > 1 / MAX_GAIN:  # the linear estimate is invalid, so calibration must find the scale
        return threshold_distance, 1.0, 1.0
    return threshold_distance, peak, min(step_count, sum((value / peak) * (value / peak) for value in response))

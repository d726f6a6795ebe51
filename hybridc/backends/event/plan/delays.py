"""Collapsing of learned delays, which makes the cost per spike independent of the maximum delay.

A lowered graph has one edge for each value that a learned delay can take. A collapsed graph retains only the first of
them. A spike on that edge adds each weight to a ring buffer of delayed drives, at the step that its delay selects.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hybridc.emit.protocols import EmittedLayer
from hybridc.graph.backbone import BackboneGraph, Edge, Layer
from hybridc.graph.passes.delays import compute_delay_steps

MAX_EXPANDED_DELAYS = 12  # up to this count, one vector addition per delay is faster than one addition per synapse
GRADIENT_WINDOW = 11  # delay values that contribute to a delay's gradient; the others have a Gaussian weight of 1e-6


def count_delays(edge: Edge) -> int:
    """Return the number of delay values that `edge`, an edge of a collapsed graph, represents."""
    return 1 if edge.tap is None else len(edge.tap.delays)


def collapse_delays(backbone: BackboneGraph, *, training: bool = False) -> BackboneGraph:
    """Return the collapsed form of a backbone.

    Args:
        backbone: A lowered backbone.
        training: Do not collapse the edges for which training needs a separate weight gradient per delay value.
    """

    def collapse_layer(layer: Layer) -> Layer:
        if not any(edge.tap for edge in layer.edges):
            return layer
        edges: list[Edge] = []
        for edge, is_collapsed in _iterate_first_edges(backbone, layer, training=training):
            delays = edge.tap.delays if edge.tap else [edge.delay]
            edges += [edge] if is_collapsed else [Edge(edge.source, delay) for delay in delays]
        channel_count = sum(backbone.shapes[edge.source].channels for edge in edges)
        return replace(layer, edges=tuple(edges), merged_shape=layer.merged_shape._replace(channels=channel_count))

    return replace(backbone, layers=tuple(map(collapse_layer, backbone.layers)))


def collapse_weight(
    backbone: BackboneGraph, layer: Layer, module: EmittedLayer, weight: Tensor, *, training: bool = False
) -> dict[str, Tensor]:
    """Convert the weight of a lowered layer to the tensors of the collapsed layer.

    Args:
        backbone: The lowered backbone.
        layer: One of its layers that has a learned delay.
        module: The layer's emitted module.
        weight: The layer's effective weight, of shape `layer.weight_shape`.
        training: The value that was passed to `collapse_delays`.

    Returns:
        "weight", of the collapsed layer's weight shape; "delays.values", of the same shape, in steps beyond each
        edge's minimum delay; and "delays.probes", a flat tensor of zeros with one element per value in the gradient
        window of each per-channel delay. The kernels assign a probe the gradient of moving the channel's weights to
        that delay value, and autograd propagates it to the delay parameter.
    """
    edges = list(_iterate_first_edges(backbone, layer, training=training))
    channel_counts = [count_delays(edge) * backbone.shapes[edge.source].channels for edge, _ in edges]
    edge_weights = weight.split(channel_counts, 1)
    weights, synapse_delays, probes = [], [], [weight.new_zeros(0)]
    for index, ((edge, is_collapsed), edge_weight) in enumerate(zip(edges, edge_weights, strict=True)):
        taps = edge_weight.unflatten(1, (count_delays(edge) if is_collapsed else 1, -1))
        if is_per_channel := is_collapsed and edge.tap is not None and edge.tap.learn == "channel":
            assert edge.tap is not None
            delays = (compute_delay_steps(edge.tap, module.delays[str(index)].detach()) - edge.delay).long()
        else:
            delays = taps.detach().abs().argmax(1)
        synapse_delays.append(delays.expand_as(taps[:, 0]))
        weights.append(taps.gather(1, synapse_delays[-1].unsqueeze(1)).squeeze(1))
        if is_per_channel:
            probes.append(_compute_delay_probes(taps, weights[-1].detach(), delays))
    return {
        "weight": torch.cat(weights, 1),
        "delays.values": torch.cat(synapse_delays, 1),
        "delays.probes": torch.cat(probes),
    }


def _compute_delay_probes(taps: Tensor, weight: Tensor, delays: Tensor) -> Tensor:
    """Project each channel's taps onto its weight, for each value in its gradient window except the current delay.

    `taps` has shape `(out_channels, delay values, in_channels, height, width)`. The result is `(channels * window,)`.
    """
    shared_axes = (0, *(axis for axis in (2, 3) if delays.shape[axis] == 1))
    dual_weight = weight / weight.square().sum(shared_axes, keepdim=True).clamp(min=1e-30)
    shared_tap_axes = [axis + (axis > 0) for axis in shared_axes]
    coefficients = (taps * dual_weight.unsqueeze(1)).sum(shared_tap_axes, keepdim=True)[0].movedim(0, -1)
    current_delays, window_size = delays[0, ..., None], min(GRADIENT_WINDOW, taps.shape[1])
    window_starts = (current_delays - GRADIENT_WINDOW // 2).clamp(0, taps.shape[1] - window_size)
    window_delays = window_starts + torch.arange(window_size, device=delays.device)
    return (coefficients.gather(-1, window_delays) * (window_delays != current_delays)).flatten()


def _iterate_first_edges(backbone: BackboneGraph, layer: Layer, *, training: bool) -> Iterator[tuple[Edge, bool]]:
    """For each edge in the spec, yield its first lowered edge and whether the others are collapsed into it.

    Training needs a separate gradient for each delay value if the delays are per synapse or the weights are quantized.
    """
    for edge in layer.edges:
        if edge.tap is None:
            yield edge, False
        elif edge.delay == edge.tap.delay:
            is_faster_collapsed = count_delays(edge) > (1 if edge.tap.learn == "channel" else MAX_EXPANDED_DELAYS)
            needs_tap_grads = training and (edge.tap.learn == "synapse" or backbone.weight_bits)
            yield edge, is_faster_collapsed and not needs_tap_grads

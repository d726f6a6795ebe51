"""Training defaults for long chains of spiking layers without skip connections, such as the ffsnn family.

All inputs of a spiking layer are non-negative, so the gradients of a neuron's weights mostly have the same sign, and
Adam shifts all of them by about `lr`. This scales the neuron's response to the total input activity. The effect
compounds along the chain, until the last layers encode little else. Gradient centering removes this update component.
"""

from collections.abc import Iterable

import networkx as nx
import torch
from torch import Tensor

from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT, Layer
from hybridc.model.backbone import Backbone
from hybridc.spec.train import TrainSpec
from hybridc.training.rates.identity_init import MAX_RANDOM_INIT_DEPTH

SPIKES_PER_NEURON = 3.0  # per sample, for `initial_rate: auto`; fewer leave the small last layers too little signal
MIN_FAN_IN = 8  # centering removes one degree of freedom from each neuron


def is_spiking_chain(graph: Graph, train_config: TrainSpec) -> bool:
    """Return whether these defaults are enabled and every path has over `MAX_RANDOM_INIT_DEPTH` trained spiking layers.

    Args:
        graph: The network.
        train_config: The spec's `train` section.
    """
    if not train_config.rate_band or not train_config.long_chain_defaults:
        return False
    backbone = graph.backbone
    costs = {layer.name: int(_is_weighted_and_spiking(layer)) for layer in backbone.layers}
    depth = nx.shortest_path_length(backbone.digraph, INPUT, backbone.output.name, lambda _, name, __: costs[name])
    return depth > MAX_RANDOM_INIT_DEPTH


def get_centered_weights(backbone: Backbone) -> list[Tensor]:
    """Return the weights whose gradients are centered: those of spiking layers that combine several channels.

    Args:
        backbone: A backbone for which `is_spiking_chain` is true.
    """
    return [
        backbone.layers[layer.name].weight
        for layer in backbone.graph.backbone.layers
        if _is_weighted_and_spiking(layer) and layer.weight_shape[1] > 1 and layer.fan_in >= MIN_FAN_IN
    ]


@torch.no_grad()
def center_gradients(weights: Iterable[Tensor]) -> None:
    """Subtract each output channel's mean from the gradients, in place.

    Args:
        weights: Parameters of shape (out_channels, in_channels, height, width).
    """
    for weight in weights:
        if weight.grad is not None:
            weight.grad -= weight.grad.mean((1, 2, 3), keepdim=True)


def _is_weighted_and_spiking(layer: Layer) -> bool:
    return layer.neuron.is_spiking and not layer.has_fixed_weights

"""Near-identity initial weights for deep networks without skip connections.

In a long chain of randomly initialized layers, the activity either vanishes or saturates, and the gradient shrinks
about threefold per layer. Layers that approximate the identity preserve both activity and gradient.
"""

import networkx as nx
import torch

from hybridc.graph.backbone import INPUT, BackboneGraph
from hybridc.model.backbone import Backbone

MAX_RANDOM_INIT_DEPTH = 7  # layers on the shortest path from input to output
IDENTITY_WEIGHT = 1.15  # relative to the threshold, so that each input spike causes one output spike
# Scales of the remaining random weights, which break the symmetry between output channels that copy the same input.
SPIKING_NOISE_SCALE, ANALOG_NOISE_SCALE = 0.03, 0.3
MAX_SPIKING_LR = 0.002  # for the spiking layers of a chain, unless their gradients are centered (see chains.py)


def is_deep_chain(graph: BackboneGraph) -> bool:
    """Return whether every path from input to output has more than `MAX_RANDOM_INIT_DEPTH` layers.

    Args:
        graph: The backbone's graph.
    """
    return nx.shortest_path_length(graph.digraph, INPUT, graph.output.name) > MAX_RANDOM_INIT_DEPTH


@torch.no_grad()
def initialize_near_identity(backbone: Backbone) -> None:
    """Make each convolution whose only source is another layer approximate the identity.

    Args:
        backbone: A randomly initialized backbone, which is modified in place.
    """
    for layer in backbone.graph.backbone.layers:
        if layer.op == "conv" and len(layer.edges) == 1 and layer.edges[0].source != INPUT:
            module = backbone.layers[layer.name]
            out_channels, in_channels, height, width = module.weight.shape
            indices = torch.arange(max(out_channels, in_channels))
            diagonal = (indices % out_channels, indices % in_channels, height // 2, width // 2)
            threshold = float(getattr(module, "threshold", torch.ones(())).mean())
            module.weight.mul_(SPIKING_NOISE_SCALE if layer.neuron.is_spiking else ANALOG_NOISE_SCALE)
            module.weight[diagonal] += IDENTITY_WEIGHT * threshold

"""Rejects networks whose weights or state exceed the size limits."""

import math
from collections.abc import Sequence

from hybridc.graph.backbone import BackboneGraph, Layer
from hybridc.graph.ops import OPS, count_parameters
from hybridc.graph.passes.lowering import lower_backbone
from hybridc.spec.fields import MAX_PARAMETERS, MAX_STATE
from hybridc.spec.parsing.document import Document


def check_limits(backbone: BackboneGraph, head_layers: Sequence[Layer], document: Document) -> None:
    """Report a network that exceeds `MAX_PARAMETERS` or `MAX_STATE`.

    Args:
        backbone: The backbone, with inferred shapes.
        head_layers: The layers of the head, with inferred shapes.
        document: The source of the spec, which receives the diagnostics.
    """
    weight_count = sum(map(count_parameters, head_layers))
    # Count the lowered weights, in which an edge with a learned delay has one copy per possible delay.
    for layer in lower_backbone(backbone).layers:
        weight_count += 0 if layer.has_fixed_weights else math.prod(layer.weight_shape)
    if weight_count > MAX_PARAMETERS:
        cause = f"the network's {weight_count:,} weights exceed the limit of {MAX_PARAMETERS:,}"
        document.report_error(("backbone",), cause, "Use fewer channels, or pool more before linear layers.")
    state_size = sum(shape.size * (1 + backbone.ring_lengths[name]) for name, shape in backbone.shapes.items())
    state_size += sum(layer.shape.size + OPS[layer.op].get_state_size(layer) for layer in head_layers)
    if state_size > MAX_STATE:
        cause = f"feature maps and ring buffers of {state_size:,} values exceed the limit of {MAX_STATE:,}"
        document.report_error(("backbone",), cause, "Use a smaller input, fewer channels or shorter delays.")

"""Source generation for the backbone: each layer's constructor call and its update in a step."""

import math
from collections.abc import Callable

from hybridc.emit.formatting import (
    Code,
    build_call,
    build_constructor_call,
    build_flatten,
    build_list,
    build_sum,
    quote_string,
)
from hybridc.graph.backbone import BackboneGraph, Edge, Layer
from hybridc.graph.ops import ModuleCall, build_conv2d_call, is_narrow_shortcut
from hybridc.graph.passes.delays import get_delay_shape
from hybridc.graph.passes.lowering import expand_learned_delays

NORM_VALUE_COUNT = 1024  # approximate number of values per channel from which a norm's statistics are estimated


def detect_features(backbone: BackboneGraph) -> dict[str, bool]:
    """Return which optional features `backbone` uses, so that the templates omit the code of the others."""
    layers = backbone.layers
    features = {
        "norm": any(layer.norm for layer in layers),
        "delays": any(layer.learns_delays for layer in layers),
        "dilation": any(layer.dilation != (1, 1) for layer in layers),
        "max_pool": any(layer.op == "max_pool" for layer in layers),
        "narrow_shortcut": any(map(is_narrow_shortcut, layers)),
        "keep_zeros": any(layer.keep_zeros for layer in layers),
        "fixed_weights": any(layer.has_fixed_weights for layer in layers),
        "dropout": any(layer.dropout for layer in layers),
        "quantize": backbone.weight_bits > 0,
        "scales": backbone.is_scaled,
    }
    return features | {"folding": any(features[name] for name in ("norm", "keep_zeros", "delays", "quantize"))}


def count_norm_samples(backbone: BackboneGraph) -> int:
    """Return the number of samples, and also of steps, from which the norms of `backbone` estimate statistics."""
    pixel_count = min((layer.shape.height * layer.shape.width for layer in backbone.layers if layer.norm), default=1)
    return min(max(4, math.isqrt(NORM_VALUE_COUNT // pixel_count)), 16)


def emit_layer_constructor(backbone: BackboneGraph, layer: Layer, class_name: str) -> Code:
    """Return the expression that constructs a layer's module.

    Args:
        backbone: Graph that contains the layer.
        layer: Layer to construct.
        class_name: Emitted class of the layer's neuron.
    """
    module_call, channels = build_conv2d_call(layer), layer.shape.channels
    if layer.op == "max_pool":
        window = (layer.kernel, layer.stride, layer.padding)
        module_call = ModuleCall(module_call.name, (channels, channels, 1), {"groups": channels, "max_pool": window})
    options: dict[str, Code] = {name: "True" for name in ("bias", "norm", "keep_zeros") if getattr(layer, name)}
    if backbone.weight_bits and not layer.has_fixed_weights:
        options["bits"] = str(backbone.weight_bits)
    if layer.learns_delays:
        options["edges"] = build_list(
            _format_edge(backbone, layer, edge, channel_offset)
            for edge, channel_offset in zip(layer.edges, backbone.get_channel_offsets(layer), strict=True)
        )
    code = build_constructor_call(module_call, class_name, **options)
    if layer.has_fixed_weights:
        return build_call("set_constant_weight", code, *["1.0"] * (layer.op == "sum_pool"))
    return code


def emit_step_update(layer: Layer) -> Code:
    """Return the statement that updates `layer` in `Backbone.step`."""

    def format_source(edge: Edge) -> str:
        if edge.delay:
            return f"state[{quote_string(f'{edge.source}.past{edge.delay}')}]"
        return f"outputs[{quote_string(edge.source)}]"

    return _emit_update_call("update_layer", layer, format_source)


def emit_norm_update(layer: Layer) -> Code:
    """Return the statement that updates the norm of `layer` in `Backbone.update_norms`."""
    return _emit_update_call(
        "update_norm", layer, lambda edge: f"gather_frames({quote_string(edge.source)}, {edge.delay})"
    )


def emit_backbone_output(backbone: BackboneGraph) -> Code:
    """Return the expression that selects the output of `backbone` from a step's `spikes`."""
    maps = [f"spikes[{quote_string(name)}]" for name in backbone.outputs]
    return build_call("pack_maps", *maps) if maps[1:] else maps[0]


def _format_edge(backbone: BackboneGraph, layer: Layer, edge: Edge, channel_offset: int) -> str:
    """Return an entry of the emitted `Synapses.edges`."""
    delay_shape = get_delay_shape(backbone, layer, edge) if edge.learn else None
    return str((channel_offset, backbone.count_edge_channels(layer, edge), len(edge.delays), delay_shape))


def _emit_update_call(function_name: str, layer: Layer, format_source: Callable[[Edge], str]) -> Code:
    sources = [format_source(edge) for edge in expand_learned_delays(layer.edges)]
    if layer.flattens_sources:
        sources = [build_flatten(source) for source in sources]
    # With learned delays, the sources are always concatenated, and `merge: add` repeats the weights for each edge.
    adds_sources = layer.merge == "add" and not layer.learns_delays
    return build_call(function_name, quote_string(layer.name), *([build_sum(sources)] if adds_sources else sources))

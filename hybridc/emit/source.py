"""Generation of model.py, a PyTorch module that depends only on torch. Generating it does not import torch."""

import zlib

from hybridc.emit.backbone import (
    count_norm_samples,
    detect_features,
    emit_backbone_output,
    emit_layer_constructor,
    emit_norm_update,
    emit_step_update,
)
from hybridc.emit.formatting import (
    METHOD_INDENT,
    Code,
    add_prefix,
    build_dict,
    build_list,
    format_code,
    format_layer_assignments,
    quote_string,
)
from hybridc.emit.head import emit_head
from hybridc.emit.neuron import emit_neurons
from hybridc.emit.rendering import read_module_body, render_template
from hybridc.graph import Graph
from hybridc.graph.layers import Layer
from hybridc.graph.passes.quantize import emulate_fixed_point, lower_to_fixed_point


def emit_torch(graph: Graph) -> str:
    """Return the source of the model.py of `graph`."""
    backbone = emulate_fixed_point(lower_to_fixed_point(graph.backbone))
    neurons = emit_neurons(backbone)
    constructors = [
        (layer.name, emit_layer_constructor(backbone, layer, neurons.class_names[layer.neuron]))
        for layer in backbone.layers
    ]
    all_layers = [*backbone.layers, *(layer for stack in graph.head.stacks for layer in stack.layers)]
    constants = _build_constants(graph)
    source = render_template(
        "model.py.jinja",
        graph=graph,
        constants={name: format_code(add_prefix(f"{name} = ", value)) for name, value in constants.items()},
        neuron_definitions=neurons.definitions,
        stream_definitions=read_module_body("hybridc.emit", "streams.py"),
        features=detect_features(backbone),
        norm_sample_count=count_norm_samples(backbone),
        norm_updates=[format_code(emit_norm_update(layer), METHOD_INDENT) for layer in backbone.layers if layer.norm],
        has_frozen_parameters=any(layer.frozen for layer in all_layers),
        has_norm_options=any(layer.norm_eps or layer.norm_momentum for layer in all_layers),
        has_preprocessing=graph.steps_per_frame > 1 or graph.standardized_frames,
        layer_assignments=format_layer_assignments(constructors),
        step_updates=[format_code(emit_step_update(layer), METHOD_INDENT) for layer in backbone.step_order],
        output_statement=format_code(add_prefix("return ", emit_backbone_output(backbone)), METHOD_INDENT),
        head=emit_head(graph),
        task=graph.head.output.emit_source(graph.task),
    )
    return _append_checksum(source)


def is_unedited(source: str) -> bool:
    """Return whether `source` is an unmodified result of `emit_torch`, and can therefore be overwritten."""
    return source == _append_checksum(source.rpartition("\n\n\n#")[0])


def _append_checksum(source: str) -> str:
    # `is_unedited` compares this comment too, so changing it would make existing files count as edited.
    checksum = zlib.crc32(source.encode())
    return f"{source}\n\n\n# hybridc replaces this file only while it is unedited: {checksum:08x}\n"


def _format_mask(layer: Layer) -> str:
    mask_shape = (layer.shape.channels, 1, 1) if layer.drops_channels else tuple(layer.shape)
    return repr((mask_shape, layer.resamples_mask))


def _build_constants(graph: Graph) -> dict[str, Code]:
    backbone = graph.backbone
    dropout_layers = [layer for layer in backbone.layers if layer.dropout]
    return {
        "NAME": quote_string(graph.name),
        "DT_MS": repr(graph.dt_ms),
        "STEPS": str(graph.steps),
        "INTERVALS": build_list(map(str, graph.intervals)),
        "DROPOUT": build_dict((layer.name, repr(layer.dropout)) for layer in dropout_layers),
        "MASKS": build_dict((layer.name, _format_mask(layer)) for layer in dropout_layers),
        "SHAPES": build_dict((name, str(tuple(shape))) for name, shape in backbone.shapes.items()),
        "RING_LENGTHS": build_dict((name, str(length)) for name, length in backbone.ring_lengths.items() if length),
    }

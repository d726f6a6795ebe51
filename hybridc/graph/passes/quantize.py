"""Rewrites a backbone's neurons to fixed-point arithmetic, and checks that they support it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from hybridc.formulas import FormulaError
from hybridc.graph.backbone import BackboneGraph, Layer
from hybridc.graph.ops import LayerDiagnostic
from hybridc.neurons import Neuron
from hybridc.neurons.fixed_point import convert_to_fixed_point
from hybridc.neurons.fixed_point_floats import build_float32_neuron
from hybridc.spec.layers import BackboneSpec
from hybridc.spec.model import InputSpec
from hybridc.spec.parsing.document import Document

# An average pool's weight, 1 / fan_in, is then at least 1/16 of a unit, which 4 additional fractional bits represent.
MAX_AVG_POOL_FAN_IN = 1 << 14


def lower_to_fixed_point(backbone: BackboneGraph) -> BackboneGraph:
    """Rewrite the neurons to the formulas that the integer kernels run.

    Args:
        backbone: The backbone to rewrite. It is returned unchanged if it is not quantized.
    """
    convert_neuron = cache(partial(convert_to_fixed_point, wraps_on_overflow=backbone.wraps_on_overflow))
    return _rewrite_neurons(
        backbone,
        lambda layer: convert_neuron(
            layer.neuron, has_bias=layer.bias or layer.norm, outputs_counts=_is_count_output(layer)
        ),
    )


def emulate_fixed_point(backbone: BackboneGraph) -> BackboneGraph:
    """Rewrite fixed-point neurons to differentiable float32 formulas with identical results.

    Args:
        backbone: The result of `lower_to_fixed_point`. It is returned unchanged if it is not quantized.
    """
    convert_neuron = cache(build_float32_neuron)
    return _rewrite_neurons(backbone, lambda layer: convert_neuron(layer.neuron))


def _rewrite_neurons(backbone: BackboneGraph, build_neuron: Callable[[Layer], Neuron]) -> BackboneGraph:
    if not backbone.weight_bits:
        return backbone
    return replace(backbone, layers=tuple(replace(layer, neuron=build_neuron(layer)) for layer in backbone.layers))


def _is_count_output(layer: Layer) -> bool:
    """Return whether the layer's output is a sum or maximum of its sources' spikes."""
    return layer.emits_spikes and not (layer.neuron.fire_nodes or layer.bias or layer.norm)


def check_quantizable(
    layers: tuple[Layer, ...], backbone: BackboneSpec, input_spec: InputSpec, document: Document, *, is_converted: bool
) -> None:
    """Report the fields and layers that are incompatible with `backbone.quantize`.

    Args:
        layers: The backbone's layers, with their neurons.
        backbone: The `backbone` section.
        input_spec: The `input` section.
        document: The source of the spec, which receives the diagnostics.
        is_converted: Whether the spec has a `convert` section.
    """
    causes_by_remedy: dict[str, str] = {}  # Each remedy is reported once, for the first layer that needs it.
    conflicting_fields = {
        "input.standardize": input_spec.standardize,
        "convert": is_converted,
        "backbone.precision": backbone.precision != "float32",
    }
    for name in filter(conflicting_fields.get, conflicting_fields):
        causes_by_remedy[f"Remove it or {name}."] = f"cannot be combined with {name}"
    source_names = {edge.source for layer in layers for edge in layer.edges}
    wraps_on_overflow = backbone.quantize is not None and backbone.quantize.arithmetic == "wrapping"
    for layer in layers:
        is_source = layer.name in source_names
        for cause, remedy in _iterate_diagnostics(layer, is_source=is_source, wraps_on_overflow=wraps_on_overflow):
            causes_by_remedy.setdefault(remedy, f"layer {layer.name!r} {cause}")
    for remedy, cause in causes_by_remedy.items():
        document.report_error(("backbone", "quantize"), cause, remedy)


def _iterate_diagnostics(layer: Layer, *, is_source: bool, wraps_on_overflow: bool) -> Iterator[LayerDiagnostic]:
    if is_source and not (layer.neuron.is_binary or _is_count_output(layer)):
        remedy = "Give it a spiking neuron. A layer may output other values only if no backbone layer reads it."
        yield LayerDiagnostic("outputs values that are not spikes", remedy)
    if layer.op.endswith("avg_pool") and layer.fan_in > MAX_AVG_POOL_FAN_IN:
        remedy = f"Average at most {MAX_AVG_POOL_FAN_IN:,} values per layer, or move the pool to the head."
        yield LayerDiagnostic(f"averages {layer.fan_in:,} values", remedy)
    try:
        convert_to_fixed_point(layer.neuron, wraps_on_overflow=wraps_on_overflow)
    except FormulaError as error:
        yield LayerDiagnostic(f"has a neuron in which {error.cause}", error.remedy)

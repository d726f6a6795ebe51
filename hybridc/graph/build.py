"""Runs the passes that lower a spec to a graph. Each pass continues after an error, so that all errors are reported."""

from dataclasses import replace

from hybridc.graph.backbone import INPUT, BackboneGraph, Layer, Shape
from hybridc.graph.head import HeadGraph
from hybridc.graph.network import Graph
from hybridc.graph.neuron import NO_NEURON, check_neurons, lower_neuron
from hybridc.graph.passes import conversion, families, wiring
from hybridc.graph.passes.delays import check_learned_delays
from hybridc.graph.passes.intervals import check_output_weights, check_windows, compute_intervals
from hybridc.graph.passes.limits import check_limits
from hybridc.graph.passes.quantize import check_quantizable
from hybridc.graph.passes.shapes import infer_shapes
from hybridc.graph.passes.stacks import assign_windows, build_stack_layers, get_backbone_sources, is_temporal
from hybridc.spec import Spec
from hybridc.spec.fields import MAX_SOURCES
from hybridc.spec.parsing.document import Document

COUNT_PRESERVING_OPS = ("identity", "max_pool", "sum_pool")  # These map integer spike counts to integer spike counts.


def build_graph(spec: Spec, document: Document | None = None) -> Graph:
    """Lower a spec to a graph.

    Args:
        spec: The spec to lower.
        document: The source of the spec, which provides line numbers and may already contain diagnostics.

    Raises:
        InputError: With the existing diagnostics of `document` and those of all passes.
    """
    document = document or Document({})
    family = spec.backbone.family
    if family == "ffann" and spec.input.steps > MAX_SOURCES:
        cause = f"ffann stacks at most {MAX_SOURCES} steps, but the input has {spec.input.steps}"
        document.report_error(("input",), cause, "Increase input.dt_ms.")
        document.raise_if_invalid()
    input_shape, draft = Shape(spec.input.channels, *spec.input.size), _wire_backbone(spec, document)
    shortest_delay = wiring.check_paths(draft, "Give one of its edges a delay of 1 or more.") or 0
    layers: tuple[Layer, ...] = ()
    if ("input",) not in document.error_paths and not document.has_error("input", "channels"):
        layers = _assign_neurons(spec, infer_shapes(draft, {INPUT: input_shape}), document)
    backbone, head_input = BackboneGraph(input_shape, layers), layers[-1].shape if layers else None

    intervals: tuple[tuple[int, int], ...] = ()
    if not document.has_error("input"):
        intervals = compute_intervals(
            spec.input, spec.outputs, shortest_delay, document, last_step_only=family == "ffann"
        )
    check_neurons(spec.neuron, spec.backbone, spec.input.dt_ms, document)
    check_learned_delays(layers, document)
    stack_layers = build_stack_layers(spec.head, layers, document, is_spiking_head=family == "ffsnn")
    head_layers = [layer for stack in stack_layers for layer in stack]
    check_windows(spec.head, intervals, document, is_temporal=is_temporal(head_layers))
    check_output_weights(spec.train, intervals, document)
    if spec.head.module and family == "ffsnn":
        cause = "family ffsnn has a spiking head, which a plug-in cannot replace"
        document.report_error(("head", "module"), cause, "Use another family.")
    output_class = spec.task.load_component("output")
    if not document.has_error("task"):
        spec.task.check(spec, document)
        output_class.check_spec(spec, document, head_input, stack_layers, len(intervals))
    if layers and spec.convert:
        conversion.check_convertible(layers, spec.head, spec.input.steps * spec.convert.steps_per_frame, document)
    if quantize := spec.backbone.quantize:
        check_quantizable(layers, spec.backbone, spec.input, document, is_converted=spec.convert is not None)
        backbone = replace(backbone, weight_bits=quantize.weights, wraps_on_overflow=quantize.arithmetic == "wrapping")
    if layers:
        check_limits(backbone, head_layers, document)
    document.raise_if_invalid()

    backbone = replace(backbone, head_sources=get_backbone_sources(head_layers))
    stacks, window = assign_windows(spec.head, stack_layers, len(intervals), per_frame=spec.outputs.per_frame)
    head_output = output_class.from_spec(spec, backbone, stacks)
    graph = Graph(
        name=spec.name,
        dt_ms=spec.input.dt_ms,
        steps=spec.input.steps,
        backbone=backbone,
        intervals=intervals,
        head=HeadGraph(backbone.output_shape, stacks, head_output, window, spec.head.module, spec.head.variance_floor),
        task=spec.task,
        stream_reset=spec.stream.reset,
        standardized_frames=(spec.input.frames or spec.input.steps) * spec.input.standardize,
        precision=spec.backbone.precision,
        variance_floor=spec.backbone.variance_floor if any(layer.norm for layer in layers) else 0.0,
        counts_pooled_spikes=spec.backbone.count_pooled_spikes,
    )
    if spec.convert:
        graph = conversion.convert_to_spiking(graph, spec.convert.steps_per_frame)
    # Check the limits again, now with the task's output layers and the longer delays of a conversion.
    check_limits(graph.backbone, [layer for layer, _ in graph.head.layer_run_counts], document)
    document.raise_if_invalid()
    return graph


def compute_shortest_delay(spec: Spec) -> int:
    """Return the shortest delay in steps from the input to the backbone's output, or 0 if errors leave it undefined.

    Args:
        spec: The spec of the backbone. Its errors are not reported.
    """
    return wiring.check_paths(_wire_backbone(spec, Document({})), "") or 0


def get_edge_names(spec: Spec) -> list[str]:
    """Return the `source->target` name of each backbone edge, before `backbone.edges` is applied.

    Args:
        spec: The spec of the backbone.
    """
    return wiring.wire_layers(families.expand_backbone(spec), ("backbone",), {"delay": 0}, Document({})).edge_names


def _wire_backbone(spec: Spec, document: Document) -> wiring.DraftGraph:
    if ("backbone",) in document.error_paths or ("backbone", "layers") in document.error_paths:
        return wiring.DraftGraph(document)
    field_path = ("backbone", "family" if spec.backbone.family else "layers")
    defaults = families.get_layer_defaults(spec.backbone)
    draft = wiring.wire_layers(families.expand_backbone(spec), field_path, defaults, document)
    wiring.apply_edge_overrides(draft, spec.backbone.edges, defaults["delay"])
    return draft


def _assign_neurons(spec: Spec, layers: tuple[Layer, ...], document: Document) -> tuple[Layer, ...]:
    """Return `layers` with their neurons, `emits_spikes` flags and default dropout."""
    layer_specs, if_synaptic_current = families.expand_backbone(spec), spec.backbone.if_synaptic_current
    result, spike_sources = [], {INPUT}
    for layer in layers:
        layer_spec = layer_specs[layer.name]
        neuron = lower_neuron(spec.neuron, layer_spec.neuron, spec.input.dt_ms, if_synaptic_current=if_synaptic_current)
        has_count_drive = layer.op in COUNT_PRESERVING_OPS and all(edge.source in spike_sources for edge in layer.edges)
        if has_count_drive and layer_spec.neuron is None:
            neuron = NO_NEURON
        if neuron.is_spiking or (has_count_drive and neuron.model == "none"):
            spike_sources.add(layer.name)
        if layer.op == "conv" and neuron.model == "relu" and layer_spec.dropout is None:
            layer = replace(layer, dropout=spec.backbone.dropout, drops_channels=True)
        result.append(replace(layer, neuron=neuron, emits_spikes=layer.name in spike_sources))
    if spec.backbone.dropout and layers and not any(layer.neuron.model == "relu" for layer in result):
        cause = "applies to ReLU layers, but the backbone has none"
        document.report_error(("backbone", "dropout"), cause, "Use head.dropout.")
    return tuple(result)

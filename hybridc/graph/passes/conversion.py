"""Converts a graph of ReLU layers to its rate-coded spiking equivalent."""

from dataclasses import replace

from hybridc.graph.layers import Layer
from hybridc.graph.network import Graph
from hybridc.graph.neuron import build_rate_coding_neuron
from hybridc.spec.fields import MAX_STEPS
from hybridc.spec.layers import HeadSpec
from hybridc.spec.parsing.document import Document


def convert_to_spiking(graph: Graph, steps_per_frame: int) -> Graph:
    """Replace each ReLU with an integrate-and-fire neuron, and subdivide each step.

    Args:
        graph: A graph that has passed `check_convertible`.
        steps_per_frame: The number of spiking steps per step of `graph`. Delays and intervals are multiplied by it.
    """

    def convert_layer(layer: Layer) -> Layer:
        edges = tuple(replace(edge, delay=edge.delay * steps_per_frame) for edge in layer.edges)
        neuron = build_rate_coding_neuron(steps_per_frame)
        return replace(layer, edges=edges, neuron=neuron, dropout=0.0, emits_spikes=True)

    layers = tuple(map(convert_layer, graph.backbone.layers))
    return replace(
        graph,
        backbone=replace(graph.backbone, layers=layers),
        dt_ms=graph.dt_ms / steps_per_frame,
        steps=graph.steps * steps_per_frame,
        intervals=tuple((start * steps_per_frame, stop * steps_per_frame) for start, stop in graph.intervals),
        steps_per_frame=steps_per_frame,
    )


def check_convertible(layers: tuple[Layer, ...], head: HeadSpec, converted_steps: int, document: Document) -> None:
    """Report the features of a network that conversion does not support.

    Args:
        layers: The backbone's layers, with their neurons.
        head: The `head` section, which must have no stacks.
        converted_steps: The number of steps per sample after conversion.
        document: The source of the spec, which receives the diagnostics.
    """

    def report_error(cause: str, remedy: str) -> None:
        document.report_error(("convert",), cause, remedy)

    if stateful_names := [layer.name for layer in layers if not layer.neuron.is_stateless]:
        report_error(f"layer {stateful_names[0]!r} is already spiking", "Convert a run with `neuron.model: relu`.")
    elif head.stacks:
        cause = f"the head's layer {next(iter(head.stacks[0].layers or ['norm1']))!r} has no spiking form"
        report_error(cause, "Train with all layers in the backbone and `head.stacks: []`, as in specs/rollout.yaml.")
    for layer in layers:
        unsupported_features = {
            "has no neuron": layer.neuron.is_stateless and layer.neuron.model != "relu",
            "is a max_pool": layer.op == "max_pool",
            "has a norm": layer.norm,
            "learns its delays": layer.learns_delays,
            "flattens maps of different sizes": layer.flattens_sources,
        }
        if feature := next((feature for feature, is_present in unsupported_features.items() if is_present), None):
            cause = f"layer {layer.name!r} {feature}, which conversion does not support"
            report_error(cause, "Train the network without this feature.")
        if layer.merge == "add" and len(layer.edges) > 1:
            cause = f"layer {layer.name!r} adds its sources, so they cannot be scaled independently"
            report_error(cause, "Train with `merge: concat`.")
    if converted_steps > MAX_STEPS:
        cause = f"a sample of {converted_steps:,} steps would exceed the limit of {MAX_STEPS:,} steps"
        report_error(cause, "Reduce steps_per_frame.")

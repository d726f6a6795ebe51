"""Infers the input and output shape of each layer, and reports incompatible shapes."""

from collections.abc import Mapping
from dataclasses import replace

from hybridc.graph.layers import Layer, Pair, Shape
from hybridc.graph.ops import OPS, LayerDiagnostic
from hybridc.graph.passes.wiring import DraftGraph


def infer_shapes(draft: DraftGraph, input_shapes: Mapping[str, Shape]) -> tuple[Layer, ...]:
    """Return the layers with their shapes, or an empty tuple if an error leaves any shape undefined.

    Args:
        draft: The wired layers. Its document receives the diagnostics.
        input_shapes: The shape of each of `draft.inputs`.
    """
    document, previous_error_count = draft.document, len(draft.document.diagnostics)
    layers = [layer for layer in draft.layers.values() if layer.name not in draft.invalid_layers]
    propagator = _ShapePropagator(input_shapes)
    while propagator.propagate_shapes(layers):
        pass
    for layer in layers:
        for cause, remedy in propagator.check_layer(layer):
            document.report_error(layer.field_path, cause, remedy)
    if draft.invalid_layers or len(document.diagnostics) > previous_error_count:
        return ()
    for layer in layers:
        if layer.name not in propagator.channels:
            cause = f"the channels of {layer.name!r} are unbounded: a cycle concatenates them with themselves"
            document.report_error(layer.field_path, cause, "Use `merge: add`, or insert a conv into the cycle.")
            return ()
    for layer in layers:
        if layer.like and layer.name not in propagator.sizes:
            cause = f"the size of {layer.like!r} depends on {layer.name!r} itself"
            remedy = "Specify a layer that does not depend on it, or set `scale`."
            document.report_error((*layer.field_path, "like"), cause, remedy)
            return ()
    return tuple(map(propagator.assign_shapes, layers))


def _format_size(size: Pair) -> str:
    return "x".join(map(str, size))


class _ShapePropagator:
    """Propagates channel counts and spatial sizes separately, because in a cycle either may be determined first."""

    def __init__(self, input_shapes: Mapping[str, Shape]) -> None:
        self.channels = {name: shape.channels for name, shape in input_shapes.items()}
        self.sizes: dict[str, Pair] = {name: shape[1:] for name, shape in input_shapes.items()}

    def propagate_shapes(self, layers: list[Layer]) -> bool:
        """Run one iteration over `layers`, and return whether it inferred a new channel count or size."""
        previous_count = len(self.channels) + len(self.sizes)
        for layer in layers:
            if layer.name not in self.channels and (channels := layer.shape.channels or self._get_in_channels(layer)):
                self.channels[layer.name] = channels
            if layer.name in self.sizes:
                continue
            if (input_size := self._get_input_size(layer)) and not self._check_merge(layer):
                output_size = self._infer_output_size(layer, input_size)
                if output_size and min(output_size) > 0:
                    self.sizes[layer.name] = output_size
        return len(self.channels) + len(self.sizes) > previous_count

    def check_layer(self, layer: Layer) -> list[LayerDiagnostic]:
        """Return the errors in the shapes of `layer`, as far as they have been inferred."""
        input_size, in_channels = self._get_input_size(layer), self._get_in_channels(layer)
        diagnostics = [self._check_merge(layer)]
        if input_size and (output_size := self._infer_output_size(layer, input_size)):
            input_text, output_text = _format_size(input_size), _format_size(output_size)
            if layer.like and (output_size[0] < input_size[0] or output_size[1] < input_size[1]):
                cause = f"{layer.name!r} cannot upsample {input_text} to the {output_text} of {layer.like!r}"
                diagnostics.append(LayerDiagnostic(cause, "Set `like` to a larger map, or use a pool."))
            if min(output_size) < 1:
                cause = f"the {_format_size(layer.extent)} kernel of {layer.name!r} does not fit its {input_text} input"
                remedy = "Pool less before it, reduce the kernel size, or increase input.size."
                diagnostics.append(LayerDiagnostic(cause, remedy))
        if in_channels:
            diagnostics.append(OPS[layer.op].check_layer(layer, in_channels, self.channels[layer.name]))
        return [diagnostic for diagnostic in diagnostics if diagnostic]

    def assign_shapes(self, layer: Layer) -> Layer:
        """Return `layer` with its inferred shapes and the attributes that depend on them."""
        op, input_size, in_channels = OPS[layer.op], self._get_input_size(layer), self._get_in_channels(layer)
        assert input_size and in_channels
        if len({self.sizes[edge.source] for edge in layer.edges}) > 1:
            in_channels = sum(Shape(self.channels[edge.source], *self.sizes[edge.source]).size for edge in layer.edges)
            layer, input_size = replace(layer, flattens_sources=True), (1, 1)
        if layer.like:
            height, width = self.sizes[layer.like]
            layer = replace(layer, scale=(round(height / input_size[0]), round(width / input_size[1])))
        return replace(
            op.bind_input_size(layer, input_size),
            merged_shape=Shape(in_channels, *input_size),
            shape=Shape(self.channels[layer.name], *self.sizes[layer.name]),
            groups=op.infer_groups(layer, in_channels),
        )

    def _infer_output_size(self, layer: Layer, input_size: Pair) -> Pair | None:
        if layer.like:
            return self.sizes.get(layer.like)
        op = OPS[layer.op]
        return op.infer_output_size(op.bind_input_size(layer, input_size), input_size)

    def _get_input_size(self, layer: Layer) -> Pair | None:
        return next((self.sizes[edge.source] for edge in layer.edges if edge.source in self.sizes), None)

    def _get_in_channels(self, layer: Layer) -> int | None:
        channel_counts = [self.channels[edge.source] for edge in layer.edges if edge.source in self.channels]
        if layer.merge == "add":
            return channel_counts[0] if channel_counts else None
        return sum(channel_counts) if len(channel_counts) == len(layer.edges) else None

    def _check_merge(self, layer: Layer) -> LayerDiagnostic | None:
        sources = [edge.source for edge in layer.edges]
        sizes = {source: self.sizes[source] for source in sources if source in self.sizes}
        if len(set(sizes.values())) > 1 and not (OPS[layer.op].flattens_input and layer.merge == "concat"):
            details = ", ".join(f"{source} is {_format_size(size)}" for source, size in sizes.items())
            cause = f"the sources of {layer.name!r} differ in size: {details}"
            return LayerDiagnostic(cause, "Pool or stride the larger ones first.")
        channel_counts = {source: self.channels[source] for source in sources if source in self.channels}
        if layer.merge == "add" and len(set(channel_counts.values())) > 1:
            details = ", ".join(f"{source} has {count}" for source, count in channel_counts.items())
            cause = f"{layer.name!r} adds sources that differ in channels: {details}"
            return LayerDiagnostic(cause, "Give them the same number of channels, or use `merge: concat`.")
        return None

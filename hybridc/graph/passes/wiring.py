"""Converts layer specs to IR layers: resolves their sources and op defaults, and checks their connectivity."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import networkx as nx

from hybridc.graph.layers import BACKBONE_PREFIX, Edge, Layer, Shape
from hybridc.graph.ops import OPS, get_op_names
from hybridc.graph.ops.base import NORM_FIELDS
from hybridc.spec.fields import INPUT
from hybridc.spec.layers import BaseLayerSpec, EdgeSpec, LayerSpec, LearnedDelay
from hybridc.spec.parsing.document import Document, find_closest_name, format_suggestion
from hybridc.spec.parsing.yaml_text import FieldPath, YamlMapping

_RESERVED_NAMES = (INPUT, "training")  # Every `nn.Module` has an attribute `training`.
# An error in one of these fields makes the layer's shape undefined.
_SHAPE_KEYS = ("op", "from", "merge", "channels", "kernel", "stride", "padding", "dilation", "groups", "scale", "like")


@dataclass
class DraftGraph:
    """The mutable layers of a backbone or stack before shape inference. They may contain errors.

    Attributes:
        document: The source of the spec, which receives the diagnostics.
        inputs: The names of the external sources, starting with `INPUT`.
        layers: The layers by name. The last one is the output.
        invalid_layers: The names of the layers with an error, which shape inference skips.
        has_valid_sources: False if a `from` field is invalid, in which case unused layers are not reported.
    """

    document: Document
    inputs: tuple[str, ...] = (INPUT,)
    layers: dict[str, Layer] = field(default_factory=dict)
    invalid_layers: set[str] = field(default_factory=set)
    has_valid_sources: bool = True

    @property
    def edge_names(self) -> list[str]:
        """The distinct `source->target` names of the edges."""
        names = (f"{edge.source}->{name}" for name, layer in self.layers.items() for edge in layer.edges)
        return list(dict.fromkeys(names))


def wire_layers(
    specs: Mapping[str, BaseLayerSpec],
    field_path: FieldPath,
    defaults: YamlMapping,
    document: Document,
    inputs: tuple[str, ...] = (INPUT,),
) -> DraftGraph:
    """Create the layers and edges of a backbone or stack.

    Args:
        specs: The layer specs by name.
        field_path: The path of the `layers` field, or of the family or stack that `specs` were expanded from.
        defaults: The values of omitted fields, including `delay`. They take precedence over the op's defaults.
        document: The source of the spec, which receives the diagnostics.
        inputs: The names of the external sources, starting with `INPUT`.
    """
    draft, previous_name = DraftGraph(document, inputs), INPUT
    indices = {name: index for index, name in enumerate(specs)}

    def resolve_source(source: str, target: str, source_path: FieldPath) -> str | None:
        """Return `source` if it exists. Otherwise report it, and return the closest match so that checks continue."""
        if source in inputs or source in specs:
            return source
        candidates = [name for name in (*inputs, *specs) if name != target]
        if source.startswith(BACKBONE_PREFIX) and field_path[0] == "head" and inputs == (INPUT,):
            match = None  # The backbone has errors, so its layers are unknown.
        else:
            prefixed_source = BACKBONE_PREFIX + source
            match = prefixed_source if prefixed_source in inputs else find_closest_name(source, candidates)
            if not document.has_error(*field_path, source):
                remedy = format_suggestion(match or source, candidates)
                document.report_error(source_path, f"unknown layer {source!r}", remedy)
        if match is None:
            draft.invalid_layers.add(target)
        return match

    for name, spec in specs.items():
        layer_path = (*field_path, name) if field_path[-1] == "layers" else field_path
        if any(document.has_error(*layer_path, key) for key in _SHAPE_KEYS):
            draft.invalid_layers.add(name)
        if document.has_error(*layer_path, "from"):
            draft.has_valid_sources = False
        if name in _RESERVED_NAMES:
            document.report_error(layer_path, f"the name {name!r} is reserved", "Rename the layer.")
            if name == INPUT:
                continue
        default_delay = defaults["delay"] if spec.delay is None else spec.delay
        edges = [] if spec.sources else [_make_edge(previous_name, name, default_delay, layer_path, indices)]
        for index, source_spec in enumerate(spec.sources or ()):
            is_list = isinstance(document.get_value(*layer_path, "from"), list)
            source_path = (*layer_path, "from", index) if is_list else (*layer_path, "from")
            source = resolve_source(source_spec.layer, name, source_path) or previous_name
            delay = default_delay if source_spec.delay is None else source_spec.delay
            edges.append(_make_edge(source, name, delay, source_path, indices))
        partial_shape = Shape(spec.channels or 0, 0, 0)
        layer = Layer(name, spec.op, tuple(edges), spec.merge, shape=partial_shape, field_path=layer_path)
        layer = _configure_op(layer, spec, defaults, draft)
        if layer.like:
            layer = replace(layer, like=resolve_source(layer.like, name, (*layer_path, "like")) or "")
        draft.layers[name], previous_name = layer, name
    return draft


def _make_edge(
    source: str, target: str, delay: int | LearnedDelay, field_path: FieldPath, layer_indices: Mapping[str, int]
) -> Edge:
    if isinstance(delay, int):
        return Edge(source, delay, field_path)
    # Every cycle contains a backward edge, so a default minimum of 1 on those prevents zero-delay cycles.
    is_backward = layer_indices.get(source, -1) >= layer_indices[target]
    min_delay = int(is_backward) if delay.min is None else delay.min
    return Edge(source, min_delay, field_path, delay.learn, delay.max)


def _configure_op(layer: Layer, spec: BaseLayerSpec, defaults: YamlMapping, draft: DraftGraph) -> Layer:
    """Return `layer` with the op-specific fields of `spec`, and report those that its op does not accept."""

    def report_error(keys: FieldPath, cause: str, remedy: str) -> None:
        draft.document.report_error((*layer.field_path, *keys), cause, remedy)
        draft.invalid_layers.add(layer.name)

    op_names = get_op_names(in_backbone=layer.field_path[0] == "backbone")
    if layer.op not in op_names:
        if layer.op in OPS:
            report_error(("op",), f"{layer.op} is an op of the head only", f"Choose from: {', '.join(op_names)}.")
        else:
            report_error(("op",), f"unknown op {layer.op[:50]!r}", format_suggestion(layer.op, op_names))
        return replace(layer, op="conv")
    if draft.document.has_error(*layer.field_path, "op"):
        return layer
    op, fields = OPS[layer.op], spec.get_op_fields()
    for name, value in fields.items():
        if name not in op.fields:
            report_error((name,), f"{layer.op} takes no {name}", "Remove it, or change the op.")
        elif diagnostic := op.check_field(name, value):
            report_error((name,), *diagnostic)
    if op.needs_channels and "channels" not in fields and layer.name not in draft.invalid_layers:
        report_error((), f"{layer.op} requires the field `channels`", "Add it, as in `channels: 8`.")
    layer = replace(
        op.configure_layer(layer, {**defaults, **fields} if op.inherits_defaults else fields),
        frozen=tuple(dict.fromkeys(spec.frozen or ())),
        norm_eps=spec.norm_eps,
        norm_momentum=spec.norm_momentum,
        keep_zeros=bool(spec.keep_zeros),
        drops_channels=spec.mask_per == "channel",
        resamples_mask=bool(spec.resample),
    )
    for name in NORM_FIELDS:
        if name in fields and name in op.fields and not (layer.norm or layer.op == "norm"):
            report_error((name,), f"{layer.name!r} has no norm", f"Add `norm: true`, or remove {name}.")
    missing_tensors = [name for name in layer.frozen if name not in op.list_tensors(layer)]
    if "frozen" in op.fields and missing_tensors:
        report_error(("frozen",), f"{layer.name!r} has no {missing_tensors[0]}", "Remove it from `frozen`.")
    return replace(layer, dropout=spec.dropout or 0.0) if isinstance(spec, LayerSpec) else layer


def apply_edge_overrides(draft: DraftGraph, overrides: Mapping[str, EdgeSpec], default_delay: int) -> None:
    """Modify, add and remove edges in place.

    Args:
        draft: The wired backbone.
        overrides: The value of `backbone.edges`. An exact edge name takes precedence over a wildcard pattern.
        default_delay: The delay of an added edge that specifies none.
    """
    edge_names, layers = draft.edge_names, draft.layers
    indices = {name: index for index, name in enumerate(layers)}
    merged_overrides: dict[str, tuple[YamlMapping, FieldPath]] = {}
    for key, override in sorted(overrides.items(), key=lambda item: "*" not in item[0]):
        field_path: FieldPath = ("backbone", "edges", key)
        pattern = key.replace(" ", "")
        source, _, target = pattern.partition("->")
        matches = [name for name in edge_names if fnmatchcase(name, pattern)] if "*" in pattern else []
        has_valid_endpoints = target in layers and (source == INPUT or source in layers)
        if has_valid_endpoints and (pattern in edge_names or override.enabled is not None):
            matches = [pattern]
        if not matches:
            creation_remedy = "Add `enabled: true` to create it."
            remedy = creation_remedy if has_valid_endpoints else format_suggestion(pattern, edge_names)
            draft.document.report_error(field_path, "matches no edge", remedy)
        fields = {field_name: value for field_name, value in override if value is not None}
        for name in matches:
            previous_fields = merged_overrides[name][0] if name in merged_overrides else {}
            merged_overrides[name] = (previous_fields | fields, field_path)
    for name, (fields, field_path) in merged_overrides.items():
        source, _, target = name.partition("->")
        edges = layers[target].edges
        new_edge = _make_edge(source, target, fields.get("delay", default_delay), field_path, indices)
        if not fields.get("enabled", True):
            edges = tuple(edge for edge in edges if edge.source != source)
        elif name not in edge_names:
            edges = (*edges, new_edge)
        elif "delay" in fields:
            edges = tuple(new_edge if edge.source == source else edge for edge in edges)
        layers[target] = replace(layers[target], edges=edges)


def check_paths(draft: DraftGraph, cycle_remedy: str) -> int | None:
    """Report zero-delay cycles, and layers that are not on a path from the input to the output.

    Args:
        draft: The wired layers. Unreachable ones are added to its `invalid_layers`.
        cycle_remedy: The remedy to report for a zero-delay cycle.

    Returns:
        The shortest delay in steps from the input to the output, or None if errors leave it undefined.
    """
    layers, report_error = draft.layers, draft.document.report_error
    if not layers:
        return None
    graph, zero_delay_graph = nx.MultiDiGraph(), nx.DiGraph()
    graph.add_nodes_from([INPUT, *layers])
    graph.add_edges_from((INPUT, name, {"weight": 0}) for name in draft.inputs[1:])
    for layer in layers.values():
        for edge in layer.edges:
            graph.add_edge(edge.source, layer.name, weight=edge.delay)
            if edge.delay == 0:
                zero_delay_graph.add_edge(edge.source, layer.name, field_path=edge.field_path)
    for component in nx.strongly_connected_components(zero_delay_graph):
        names = [name for name in layers if name in component]
        if names and (len(names) > 1 or zero_delay_graph.has_edge(names[0], names[0])):
            cycle = nx.find_cycle(zero_delay_graph.subgraph(component), names[0])
            cycle_text = " -> ".join([cycle[0][0], *(target for _, target in cycle)])
            field_path = zero_delay_graph.edges[cycle[-1]]["field_path"]
            report_error(field_path, f"the cycle {cycle_text} has no delay", cycle_remedy)

    output_name = list(layers)[-1]
    delays = nx.single_source_dijkstra_path_length(graph, INPUT)
    live_names = nx.ancestors(graph, output_name) | {output_name}
    for name, layer in layers.items():
        if name not in delays:
            draft.invalid_layers.add(name)
            remedy = "Add a source that is reachable from the input."
            report_error(layer.field_path, f"no path leads from the input to {name!r}", remedy)
        elif name not in live_names and draft.has_valid_sources:
            remedy = "Make it a source of another layer, or remove it. The last layer is the output."
            report_error(layer.field_path, f"{name!r} does not reach the output, {output_name!r}", remedy)
    return delays.get(output_name) if draft.has_valid_sources else None

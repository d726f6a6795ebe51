"""Source generation for the backbone's neurons: one layer class per distinct neuron."""

import math
from collections import Counter
from dataclasses import dataclass

from hybridc.emit.formatting import (
    METHOD_INDENT,
    Code,
    add_prefix,
    build_call,
    build_dict,
    build_list,
    format_code,
    quote_string,
)
from hybridc.emit.rendering import render_template
from hybridc.formulas import Expr, SourceWriter, make_symbol
from hybridc.formulas.expression import FUNCTIONS
from hybridc.graph.backbone import BackboneGraph
from hybridc.neurons import INPUT, Neuron, Parameter
from hybridc.neurons.neuron import BIAS, INPUT_SCALE, TRACE_SCALE

_CALL_FORMATS = {name: f"torch.{name}({{}})" for name in FUNCTIONS} | {
    "where": "torch.where({}, {}, {})",
    "detach": "torch.detach({})",
    "fire": "torch.gt({}, 0).float()",
}
_RESERVED_NAMES = ("torch", "self", "Fire", "float")  # read by `update_state`, so users' variables must not shadow them
_FOLDED_INDICES = {BIAS.name: 1, INPUT_SCALE.value: 2, TRACE_SCALE.value: 3}  # in the result of `Synapses.folded`


@dataclass(frozen=True)
class NeuronSource:
    definitions: str
    class_names: dict[Neuron, str]  # each class takes the arguments of nn.Conv2d


@dataclass(frozen=True)
class _LayerClassSource:
    """The fragments from which neuron.py.jinja renders one class."""

    name: str
    init_lines: list[str]
    update_signature: str
    update_lines: list[str]
    surrogate_lines: list[str]
    scale_lines: list[str]


def emit_neurons(backbone: BackboneGraph) -> NeuronSource:
    """Return the definitions and names of the layer classes of `backbone`."""
    class_names, model_counts = {}, Counter[str]()
    for neuron in dict.fromkeys(layer.neuron for layer in backbone.layers):
        model_counts[neuron.model] += 1
        suffix = model_counts[neuron.model] if model_counts[neuron.model] > 1 else ""
        class_names[neuron] = f"{neuron.model.title()}Layer{suffix}"
    classes = [_emit_layer_class(name, neuron) for neuron, name in class_names.items()]
    definitions = render_template(
        "neuron.py.jinja",
        classes=classes,
        has_spikes=any(neuron.fire_nodes for neuron in class_names),
        has_initial_ranges=any("sample_range(" in line for source in classes for line in source.init_lines),
    )
    return NeuronSource(definitions, class_names)


def _emit_layer_class(name: str, neuron: Neuron) -> _LayerClassSource:
    signature = build_call("def update_state", "self", "input", *map(_escape_name, neuron.state))
    return _LayerClassSource(
        name=name,
        init_lines=_emit_init_lines(neuron),
        update_signature=format_code(signature, 4, ":"),
        update_lines=_emit_update_lines(neuron),
        surrogate_lines=_emit_surrogate_lines(neuron),
        scale_lines=_emit_scale_lines(neuron),
    )


def _escape_name(name: str) -> str:
    return f"_{name}" if name in _RESERVED_NAMES else name


def _emit_init_lines(neuron: Neuron) -> list[str]:
    """Return the indented statements of `__init__` that define the neuron's states and parameters."""
    parameters = [p for p in neuron.parameters if p.name not in _FOLDED_INDICES]
    bounds = [
        (p.name, str(tuple(bound if math.isfinite(bound) else None for bound in (p.minimum, p.maximum))))
        for p in parameters
        if p.is_learned and (math.isfinite(p.minimum) or math.isfinite(p.maximum))
    ]
    statements = [
        add_prefix("self.state_names = ", build_list(map(quote_string, neuron.state))),
        add_prefix("self.parameter_bounds = ", build_dict(bounds)),
        *map(_emit_parameter_definition, parameters),
    ]
    return [format_code(statement, METHOD_INDENT) for statement in statements]


def _emit_parameter_definition(parameter: Parameter) -> Code:
    low, high = parameter.initial_range
    value: Code
    if not parameter.per_channel:
        value = f"torch.tensor({low!r})"
    elif low == high:
        value = build_call("torch.full", "[self.out_channels]", repr(low))
    elif parameter.is_decay and high < 1:
        time_constants = (repr(-1 / math.log(decay) if decay else 0.0) for decay in (low, high))
        value = build_call("compute_decays", build_call("sample_range", "self.out_channels", *time_constants))
    else:
        value = build_call("sample_range", "self.out_channels", repr(low), repr(high))
    if parameter.is_learned:
        return add_prefix(f"self.{parameter.name} = ", build_call("nn.Parameter", value))
    return build_call("self.register_buffer", quote_string(parameter.name), value)


def _emit_update_lines(neuron: Neuron) -> list[str]:
    """Return the indented body of `update_state`."""
    names = {make_symbol(name): _escape_name(name) for name in neuron.state}
    names |= {make_symbol(p.name): f"self.{p.name}{'[:, None, None]' * p.per_channel}" for p in neuron.parameters}
    lines = []
    for p in neuron.used_parameters:
        if p.name in _FOLDED_INDICES:
            names[make_symbol(p.name)] = variable = f"_{p.name.removeprefix('_')}"
            index = _FOLDED_INDICES[p.name]
            lines.append(f"{variable} = self._get_folded()[{index}]{'[:, None, None]' * p.per_channel}")
    threshold_argument = f", {names[neuron.threshold]}" if neuron.threshold.symbols else ""
    fire_format = f"Fire.apply({{}}, self._compute_grad{threshold_argument})"
    writer = SourceWriter(_CALL_FORMATS | {"fire": fire_format}, names)
    labels = {node: _escape_name(label) for node, label in neuron.labels.items()}
    lines += writer.emit_assignments(neuron.formulas, labels)

    def format_result(formula: Expr) -> str:
        if formula.symbols & {INPUT.value, *neuron.state}:
            return writer.format_expression(formula)
        return f"torch.zeros_like(input) + {writer.format_expression(formula, 3)}"  # broadcast to the input's shape

    results = build_list(map(format_result, (neuron.output, *neuron.updates)))
    return [format_code(statement, METHOD_INDENT) for statement in (*lines, add_prefix("return ", results))]


def _emit_surrogate_lines(neuron: Neuron) -> list[str]:
    """Return the body of `_compute_grad`, which is empty for a neuron that never fires."""
    if not neuron.fire_nodes:
        return []
    writer = SourceWriter(_CALL_FORMATS)
    return [*writer.emit_assignments([neuron.surrogate]), f"return {writer.format_expression(neuron.surrogate)}"]


def _emit_scale_lines(neuron: Neuron) -> list[str]:
    """Return the body of `_compute_scales`, which is empty unless the neuron uses scaled fixed point."""
    if neuron.scaling is None:
        return []
    if neuron.scaling.outputs_counts:
        return ["ones = weight.new_ones(())", "return ones / 1024, ones, ones  # one unit represents a count of 1"]
    magnitude = neuron.scaling.reference_magnitude
    writer = SourceWriter(_CALL_FORMATS, {make_symbol(p.name): f"self.{p.name}" for p in neuron.parameters})
    lines = writer.emit_assignments([magnitude])
    reference = writer.format_expression(magnitude)
    if not magnitude.symbols:
        reference = f"weight.new_full((), {reference})"
    integration_argument = "" if neuron.fire_nodes else f", integration={neuron.scaling.integration:.0f}"
    return [
        *lines,
        f"reference = {reference}",
        *["reference = reference.max()"] * neuron.scaling.scales_output,
        f"return compute_scales(weight, bias, reference{integration_argument})",
    ]

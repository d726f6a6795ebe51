"""Lowers the `neuron` sections of a spec to formulas, and checks their fields against the neuron model."""

import math
from dataclasses import replace
from functools import cache

from hybridc.formulas import ZERO, make_symbol, substitute_nodes
from hybridc.neurons import MODELS, Neuron, Parameter
from hybridc.neurons.models import build_rate_coding_step, has_reset, replace_reset
from hybridc.spec.layers import BackboneSpec
from hybridc.spec.neuron import (
    LEARN_ALIASES,
    SHORTHANDS,
    Equations,
    NeuronOverride,
    NeuronSpec,
    ParameterSpec,
    resolve_learn_alias,
)
from hybridc.spec.parsing.document import Document, format_suggestion, normalize_key
from hybridc.spec.parsing.yaml_text import FieldPath


def lower_neuron(
    base: NeuronSpec, override: NeuronOverride | None, dt_ms: float, *, if_synaptic_current: bool = False
) -> Neuron:
    """Build the neuron of a layer.

    Args:
        base: The top-level `neuron` section.
        override: The layer's `neuron` section, if any.
        dt_ms: The time step, which converts time constants to decays.
        if_synaptic_current: Whether the synaptic decay of the `if` model is configurable.
    """
    spec = override.merge_into(base) if override else base
    equations = _get_equations(spec)
    parameters = _build_parameters(spec, dt_ms, if_synaptic_current=if_synaptic_current)
    values, labels = equations.parse_assignments(dt_ms)

    # Constant-fold the decays that are fixed at 0, and drop the non-voltage states that this makes identically 0.
    zeros = {
        make_symbol(parameter.name): ZERO
        for parameter in parameters
        if parameter.is_decay and parameter.initial_range == (0, 0) and not parameter.is_learned
    }
    state = [name for name in equations.state[1:] if substitute_nodes([values[name]], zeros)[0] is not ZERO]
    state = [*equations.state[:1], *state]
    zeros |= {make_symbol(name): ZERO for name in equations.state if name not in state}
    *updates, output = substitute_nodes([*(values[name] for name in state), values["spike"]], zeros)
    labels = dict(zip(substitute_nodes(labels, zeros), labels.values(), strict=True))
    model, reset = (spec.model, spec.reset) if isinstance(spec.model, str) else ("equations", "")
    neuron = Neuron(model, tuple(state), parameters, tuple(updates), output, labels=labels)
    return replace(neuron, surrogate=spec.surrogate.slope, reset=reset) if neuron.fire_nodes else neuron


def build_rate_coding_neuron(steps_per_frame: int) -> Neuron:
    """Build the neuron that replaces a ReLU in a converted network. It has the parameters of the `if` model.

    Args:
        steps_per_frame: The number of spiking steps per step of the ReLU network.
    """
    if_neuron = lower_neuron(NeuronSpec(model="if", learn=()), None, 1.0)
    step = build_rate_coding_step(steps_per_frame)
    equations = Equations(state=("voltage", "clock"), parameters={"threshold": ParameterSpec(value=1)}, step=step)
    return replace(lower_neuron(NeuronSpec(model=equations), None, 1.0), model="if", parameters=if_neuron.parameters)


def check_neurons(base: NeuronSpec, backbone: BackboneSpec, dt_ms: float, document: Document) -> None:
    """Report unknown parameters, initial values that are out of bounds, and fields that have no effect.

    Args:
        base: The top-level `neuron` section.
        backbone: The section whose layers may override `base`.
        dt_ms: The time step, which converts time constants to decays.
        document: The source of the spec, which receives the diagnostics.
    """
    # Each entry has the path of a section, the section, and the result of merging it into `base`.
    sections: list[tuple[FieldPath, NeuronSpec, NeuronSpec]] = [(("neuron",), base, base)]
    for name, layer in (backbone.layers or {}).items():
        if layer.neuron:
            sections.append((("backbone", "layers", name, "neuron"), layer.neuron, layer.neuron.merge_into(base)))
    if_synaptic_current = backbone.if_synaptic_current
    for field_path, section, merged_spec in sections:
        if document.has_error(*field_path) or document.has_error("neuron"):
            continue
        free_names = _get_free_parameter_names(merged_spec, if_synaptic_current=if_synaptic_current)
        for field, name in _find_unknown_parameters(section, merged_spec, free_names):
            remedy = format_suggestion(name, sorted(free_names))
            document.report_error((*field_path, field), f"the neuron model has no parameter {name!r}", remedy)
        for parameter in lower_neuron(merged_spec, None, dt_ms, if_synaptic_current=if_synaptic_current).parameters:
            low, high = parameter.initial_range
            if not parameter.minimum <= low <= high <= parameter.maximum:
                bounds = f"{parameter.minimum:g} to {parameter.maximum:g}"
                cause = f"the initial value of {parameter.name!r} is outside its range, {bounds}"
                document.report_error(field_path, cause, "Change its value, or its min and max.")
        affected_specs = [spec for *_, spec in sections] if field_path == ("neuron",) else [merged_spec]
        for field in sorted(section.model_fields_set):
            # A file may set fields that its built-in model ignores, but an override or custom equations may not.
            must_have_effect = not isinstance(merged_spec.model, str) or (
                any(path[: len(field_path) + 1] == (*field_path, field) for path in document.overridden_paths)
                and (*field_path, "model") not in document.overridden_paths
            )
            if must_have_effect and not any(
                _has_effect(field, spec, if_synaptic_current=if_synaptic_current) for spec in affected_specs
            ):
                remedy = "Remove it, or change the model."
                document.report_error((*field_path, field), "has no effect on this neuron model", remedy)


def _find_unknown_parameters(
    section: NeuronSpec, merged_spec: NeuronSpec, free_names: set[str]
) -> list[tuple[str, str]]:
    """Return (field, name) for each entry of `section.learn` or `section.parameters` that is not in `free_names`."""
    # Every built-in model accepts the aliases, so that one `learn` list is valid for all of them.
    aliases = LEARN_ALIASES if isinstance(merged_spec.model, str) else {}
    unknown_learn_entries = [
        ("learn", name)
        for name in section.learn or ()
        if _resolve_parameter_name(name, merged_spec) not in free_names and normalize_key(name) not in aliases
    ]
    return unknown_learn_entries + [("parameters", name) for name in section.parameters or () if name not in free_names]


def _has_effect(field: str, spec: NeuronSpec, *, if_synaptic_current: bool) -> bool:
    if field in SHORTHANDS:
        is_shadowed = (spec.parameters or {}).get(SHORTHANDS[field], ParameterSpec()).has_initial_value
        free_names = _get_free_parameter_names(spec, if_synaptic_current=if_synaptic_current)
        return SHORTHANDS[field] in free_names and not is_shadowed
    if field in ("reset", "detach_reset"):
        return isinstance(spec.model, str) and has_reset(spec.model)
    return field != "surrogate" or not isinstance(spec.model, str) or "fire(" in _get_equations(spec).step


@cache
def _load_builtin_equations(model: str) -> Equations:
    fields = {key: value for key, value in MODELS[model].items() if key in Equations.model_fields}
    return Equations.model_validate(fields)


def _get_equations(spec: NeuronSpec) -> Equations:
    if not isinstance(spec.model, str):
        return spec.model
    equations = _load_builtin_equations(spec.model)
    return equations.model_copy(update={"step": replace_reset(equations.step, spec.reset, detach=spec.detach_reset)})


def _get_free_parameter_names(spec: NeuronSpec, *, if_synaptic_current: bool) -> set[str]:
    """Return the names of the parameters that a spec may set and learn."""
    fixed_names = set(MODELS[spec.model].get("fixed", ())) if isinstance(spec.model, str) else set()
    return _get_equations(spec).parameters.keys() - (fixed_names - {"alpha"} if if_synaptic_current else fixed_names)


def _resolve_parameter_name(name: str, spec: NeuronSpec) -> str:
    return name if name in _get_equations(spec).parameters else resolve_learn_alias(name)


def _get_learned_parameter_names(spec: NeuronSpec) -> set[str]:
    default_names = MODELS[spec.model].get("learn", ()) if isinstance(spec.model, str) else ()
    return {_resolve_parameter_name(name, spec) for name in (default_names if spec.learn is None else spec.learn)}


def _collect_parameter_overrides(spec: NeuronSpec) -> dict[str, ParameterSpec]:
    """Merge the shorthand fields with `spec.parameters`, which takes precedence."""
    overrides = {
        SHORTHANDS[field]: ParameterSpec(tau_ms=value) if field.endswith("_ms") else ParameterSpec(value=value)
        for field, value in spec.shorthands.items()
    }
    for name, override in (spec.parameters or {}).items():
        sets_only_bounds = not override.has_initial_value and name in overrides
        overrides[name] = overrides[name].model_copy(update=override.model_dump()) if sets_only_bounds else override
    return overrides


def _build_parameters(spec: NeuronSpec, dt_ms: float, *, if_synaptic_current: bool) -> tuple[Parameter, ...]:
    overrides, learned_names = _collect_parameter_overrides(spec), _get_learned_parameter_names(spec)
    free_names = _get_free_parameter_names(spec, if_synaptic_current=if_synaptic_current)
    parameters = []
    for name, definition in _get_equations(spec).parameters.items():
        parameter = _build_parameter(name, definition, overrides.get(name) if name in free_names else None, dt_ms)
        if name in learned_names and name in free_names:
            parameter = replace(parameter, is_learned=True, per_channel=parameter.per_channel or spec.per == "channel")
        parameters.append(parameter)
    return tuple(parameters)


def _build_parameter(name: str, definition: ParameterSpec, override: ParameterSpec | None, dt_ms: float) -> Parameter:
    override = override or ParameterSpec()
    initializer = override if override.has_initial_value else definition
    initial_value = initializer.value if initializer.tau_ms is None else initializer.tau_ms
    assert initial_value is not None
    low, high = initial_value if isinstance(initial_value, tuple) else (initial_value, initial_value)
    if initializer.tau_ms is not None:
        low, high = (math.exp(-dt_ms / tau) if tau else 0.0 for tau in (low, high))
    is_decay = definition.tau_ms is not None or initializer.tau_ms is not None
    default_minimum, default_maximum = (0.0, 1.0) if is_decay else (-math.inf, math.inf)
    minimum = next(bound for bound in (override.min, definition.min, default_minimum) if bound is not None)
    maximum = next(bound for bound in (override.max, definition.max, default_maximum) if bound is not None)
    return Parameter(name, (low, high), minimum, maximum, is_decay, per_channel=low != high)


NO_NEURON = lower_neuron(NeuronSpec(model="none"), None, 1.0)
"""The identity neuron, which outputs its drive. All head layers have it."""

"""Rejects overrides that are valid according to the schema but have no effect."""

from collections.abc import Iterable

from hybridc.errors import Diagnostic, InputError
from hybridc.graph.build import build_graph
from hybridc.graph.load import load_spec
from hybridc.spec import Spec
from hybridc.spec.load import read_spec
from hybridc.spec.parsing.document import Document, normalize_key
from hybridc.spec.parsing.yaml_text import YamlValue

NETWORK_SECTIONS = ("input", "neuron", "backbone", "outputs", "head")
# For each conditional training field: the field that enables it, and the enabling values. () means any truthy value.
FIELD_CONDITIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "train.schedule.warmup": ("train.schedule.kind", ("one_cycle",)),
    "train.schedule.at": ("train.schedule.kind", ("steps",)),
    "train.schedule.factor": ("train.schedule.kind", ("steps",)),
    "train.penalties.target_spikes": ("train.penalties.homeostasis", ()),
    "train.teacher_weight": ("train.teacher", ()),
    "train.teacher_temperature": ("train.teacher", ()),
}


def check_override_effect(base_spec: Spec, overridden_specs: Iterable[Spec], path: str) -> None:
    """Check that an override has an effect on at least one of the specs that it produced.

    Args:
        base_spec: The spec without the override.
        overridden_specs: The specs with the override, such as the candidates of a sweep.
        path: The dotted path of the overridden field.

    Raises:
        InputError: If all of `overridden_specs` ignore the field.
    """
    reason = None
    for spec in overridden_specs:
        if not (reason := _get_no_effect_reason(base_spec, spec, path)):
            return
    if reason:
        raise InputError(Diagnostic(f"--set {path}: would have no effect, because {reason}", "Remove the override."))


def get_field_value(spec: Spec, path: str) -> YamlValue:
    """Return the serialized value of a field, or None if it is not set.

    Args:
        spec: The spec to read.
        path: The dotted path of the field.
    """
    return Document(spec.model_dump(mode="json", by_alias=True)).get_value(*path.split("."))


def _get_no_effect_reason(base_spec: Spec, overridden_spec: Spec, path: str) -> str | None:
    old_value = get_field_value(base_spec, path)
    if old_value == get_field_value(overridden_spec, path):
        return None
    if normalize_key(path) in FIELD_CONDITIONS:
        condition_path, enabling_values = FIELD_CONDITIONS[normalize_key(path)]
        value = get_field_value(overridden_spec, condition_path)
        is_enabled = value in enabling_values if enabling_values else bool(value)
        return None if is_enabled else f"{condition_path} is {'not set' if value is None else value}"
    # An omitted field may be overridden with its effective default, which leaves the graph unchanged.
    if old_value is None or normalize_key(path.partition(".")[0]) not in NETWORK_SECTIONS:
        return None
    try:
        # Apply the override before load_spec, which rejects some values as overrides that it accepts from a file.
        reverted_spec, document = read_spec(overridden_spec, {path: old_value})
        document.raise_if_invalid()
        reverted_spec = load_spec(reverted_spec)
    except InputError:
        return None
    is_unused = reverted_spec != overridden_spec and build_graph(reverted_spec) == build_graph(overridden_spec)
    return "this network does not use it" if is_unused else None

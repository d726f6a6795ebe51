"""Reads a spec from a file or mapping with overrides, and serializes it to YAML."""

from collections.abc import Mapping
from pathlib import Path

from hybridc import neurons
from hybridc.formulas.parse import NAME_PATTERN
from hybridc.migrations import migrate_stored_spec
from hybridc.spec.layers import BLOCK_FIELDS, FAMILY_FIELDS, HeadSpec
from hybridc.spec.model import Spec
from hybridc.spec.neuron import filter_fields_for_model
from hybridc.spec.parsing.document import Document, find_key, normalize_key
from hybridc.spec.parsing.validation import validate_partially
from hybridc.spec.parsing.yaml_text import FieldPath, YamlMapping, YamlValue, dump_yaml

# Mutually exclusive fields: an override of a key removes the listed keys from the same section.
_CONFLICTING_KEYS: dict[str, tuple[str, ...]] = {
    "steps": ("duration_ms",),
    "frames": ("steps",),
    "duration_ms": ("steps",),
    "count": ("intervals_ms", "per_frame"),
    "intervals_ms": ("count", "per_frame"),
    "per_frame": ("count", "intervals_ms"),
    "priors": ("prior_sizes",),
    "prior_sizes": ("priors",),
    "module": ("stacks", "dropout", "classifier", "bias"),
    "family": ("layers",),
    "blocks": ("layers",),
    "layers": (*FAMILY_FIELDS, *BLOCK_FIELDS),
}
# These replace invalid required values, so that the other sections can be validated. `load_spec` never returns them.
_PLACEHOLDERS: dict[FieldPath, YamlValue] = {
    ("input",): {"size": 1, "steps": 1},
    ("input", "steps"): 1,
    ("backbone",): {"family": "vgg"},
    ("task",): {"classes": 2},
}
PATH_FIELDS = ("data.path", "train.backbone_from", "train.teacher", "train.weights_from", "convert.run")
"""The fields that contain file system paths."""


def read_spec(
    source: str | Path | Mapping[str, YamlValue] | Spec,
    overrides: Mapping[str, YamlValue] | None = None,
    *,
    stored: bool = False,
) -> tuple[Spec, Document]:
    """Validate a spec against the schema. `hybridc.graph.load_spec` also checks the network that it describes.

    The fields in `PATH_FIELDS` become absolute. A path in a file is relative to that file, and any other path is
    relative to the working directory.

    Args:
        source: The path of a YAML file, unvalidated fields, or a spec.
        overrides: Values by dotted path.
        stored: Whether `source` belongs to a stored run or sweep, and so keeps the behavior of its format version.

    Returns:
        The spec without its invalid values, and the document with their diagnostics, which the caller must raise.

    Raises:
        InputError: If `source` cannot be parsed, or removing its invalid values does not produce a valid spec.
    """
    if isinstance(source, Spec):
        source = _serialize_spec(source)
    document = Document.from_mapping(source) if isinstance(source, Mapping) else Document.from_file(source)
    if stored:
        document.data.update(migrate_stored_spec(document.data))
    if document.file:
        document.data.setdefault(find_key(document.data, "name"), document.file.stem)
        _resolve_paths(document, document.file.parent)
    for path, value in (overrides or {}).items():
        _expand_override_target(document, path.split("."))
        _remove_conflicting_keys(document, path.split("."), value)
    document.apply_overrides(overrides)
    _resolve_paths(document, Path.cwd())
    spec = validate_partially(Spec, document, _PLACEHOLDERS)
    if spec is None:
        document.raise_if_invalid()
    assert spec is not None
    return spec, document


def dump_spec(spec: Spec) -> str:
    """Serialize a spec to YAML that loads back to an equal spec.

    Args:
        spec: The spec to serialize. Default values are included.
    """
    return dump_yaml(_serialize_spec(spec))


def _serialize_spec(spec: Spec) -> YamlMapping:
    return spec.model_dump(mode="json", by_alias=True)


def _resolve_paths(document: Document, base_directory: Path) -> None:
    for section_name, key in (field.split(".") for field in PATH_FIELDS):
        path = document.get_value(section_name, key)
        if isinstance(path, str | Path) or type(path) is int:
            section = document.get_value(section_name)
            try:
                section[find_key(section, key)] = str((base_directory / Path(str(path)).expanduser()).resolve())
            except (ValueError, RuntimeError, OSError) as error:
                document.report_error((section_name, key), f"invalid path: {error}", "Specify a directory.")


def _expand_override_target(document: Document, keys: list[str]) -> None:
    """Expand the default `head.stacks` or a surrogate's shorthand, if the override at `keys` sets a value in it."""
    section_path = keys[:-1]
    if keys[:2] == ["head", "stacks"] and keys[2:] and document.get_value("head", "stacks") is None:
        document.apply_overrides({"head.stacks": HeadSpec().model_dump()["stacks"]})
    if section_path[-1:] == ["surrogate"] and isinstance(kind := document.get_value(*section_path), str):
        document.apply_overrides({".".join(section_path): {"kind": kind}})


def _remove_conflicting_keys(document: Document, keys: list[str], value: YamlValue) -> None:
    """Remove the sibling fields that would be invalid after the field at `keys` is set to `value`."""
    *section_path, key = keys
    section, section_name = document.get_value(*section_path), section_path[-1] if section_path else None
    if not isinstance(section, dict) or section_name == "layers" or value is None or value is False:
        return
    conflicting_keys = _CONFLICTING_KEYS.get(key, ())
    if section_name == "surrogate" and key == "kind" and normalize_key(value) in neurons.SURROGATES:
        conflicting_keys = tuple(section.keys() - neurons.SURROGATES[normalize_key(value)].options)
    if section_name == "surrogate" and key == "formula":
        conflicting_keys = tuple(name for name in section if name not in NAME_PATTERN.findall(str(value)))
    if section_name == "neuron" and key == "model" and value != (old_model := document.get_value(*keys) or "lif"):
        compatible_fields = filter_fields_for_model(section, value, old_model)
        section.clear()
        section.update(compatible_fields)
    for conflicting_key in conflicting_keys:
        section.pop(find_key(section, conflicting_key), None)

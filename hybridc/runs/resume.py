"""Restoration of the defaults that a stored run or sweep was started with."""

from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path

from hybridc.graph import load_spec
from hybridc.migrations import UNCORRECTED_VALUES, get_resume_version_override
from hybridc.spec import Spec


def load_resumed_spec(
    source: str | Path | Mapping[str, object] | Spec, overrides: Mapping[str, object], stored_spec: Spec
) -> Spec:
    """Load a spec for resuming, with the defaults that the run was started with for the fields that it omits.

    Args:
        source: The spec passed for resuming: a file, a mapping or a loaded spec.
        overrides: Values by dotted field path.
        stored_spec: The migrated spec of the run.
    """
    spec = load_spec(source, overrides)
    if version_override := get_resume_version_override(spec.version, stored_spec.version):
        if isinstance(source, Spec):
            source = source.model_dump(mode="json", by_alias=True, exclude_unset=True)
        spec = load_spec(source, {**overrides, **version_override})
    return restore_uncorrected_values(spec, stored_spec)


def restore_uncorrected_values(requested_spec: Spec, stored_spec: Spec) -> Spec:
    """Return `requested_spec` with each corrected default replaced by the uncorrected value, if `stored_spec` has it.

    Args:
        requested_spec: The spec passed for resuming.
        stored_spec: The migrated spec of the run or sweep.
    """
    overrides = {}
    for field_path, uncorrected_value in UNCORRECTED_VALUES.items():
        section_path, _, name = field_path.rpartition(".")
        section, stored_section = map(attrgetter(section_path), (requested_spec, stored_spec))
        if section is None or stored_section is None:
            continue
        has_default = getattr(section, name) == type(section).model_fields[name].default
        if has_default and getattr(stored_section, name) == uncorrected_value:
            overrides[field_path] = uncorrected_value
    return load_spec(requested_spec, overrides) if overrides else requested_spec

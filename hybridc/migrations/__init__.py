"""Migrations of stored specs, sweeps, runs and checkpoints to the current format version.

The module `KIND_vN` maps version N to N + 1; a kind that did not change has no module. Migrations act on unvalidated
data, and no other package tests a format version. Where a release changes behavior, the migration sets a spec field
that selects the previous behavior.
"""

from functools import partial
from typing import Any

from hybridc.migrations import checkpoint_v1, run_v2, spec_v1, spec_v2, sweep_v1, sweep_v2
from hybridc.migrations.records import FORMAT_VERSION, Record, Steps, apply_steps, get_version, validate_version
from hybridc.migrations.spec_v2 import UNCORRECTED_VALUES

__all__ = [
    "FORMAT_VERSION",
    "UNCORRECTED_VALUES",
    "Record",
    "get_resume_version_override",
    "migrate_checkpoint",
    "migrate_manifest",
    "migrate_origin",
    "migrate_spec",
    "migrate_stored_spec",
    "migrate_sweep_definition",
    "migrate_sweep_file",
    "migrate_trial",
    "validate_version",
]


def migrate_spec(raw_fields: Any) -> Any:
    """Fill the fields that a spec omits with the defaults of the version that it declares.

    Args:
        raw_fields: Unvalidated YAML data. Its `version` is kept, so that resuming can apply the same defaults.
    """
    return apply_steps(raw_fields, get_version(raw_fields), {1: spec_v1.migrate_spec})


def migrate_stored_spec(raw_fields: Record) -> Record:
    """Apply `migrate_spec`, and also select the behavior that the spec had before later releases corrected it.

    Args:
        raw_fields: The unvalidated spec of a stored run, sweep or trial.
    """
    return apply_steps(raw_fields, get_version(raw_fields), {1: spec_v1.migrate_spec, 2: spec_v2.migrate_spec})


def get_resume_version_override(requested_version: int, stored_version: int) -> dict[str, int]:
    """Return the override that gives a spec the defaults of the run that it resumes; empty if it has them already.

    Args:
        requested_version: The version of the spec passed for resuming, which is the current one if it is omitted.
        stored_version: The version of the run's spec.
    """
    return {"version": stored_version} if stored_version < requested_version else {}


def migrate_sweep_file(raw_fields: Any) -> Any:
    """Fill the fields that a sweep file omits with the defaults of the version that it declares.

    Args:
        raw_fields: Unvalidated YAML data. Its `version` is kept.
    """
    return apply_steps(raw_fields, get_version(raw_fields), {1: sweep_v1.migrate_file})


def migrate_sweep_definition(record: Record) -> Record:
    """Return a sweep definition in the current format, without its `version`.

    Args:
        record: The content of sweep.json.
    """
    return _migrate_record(record, {2: sweep_v2.migrate_definition})


def migrate_trial(record: Record) -> Record:
    """Return a trial record in the current format, without its `version`.

    Args:
        record: A trial from a sweep's journal. Versions 1 and 2 stored no `version` in it.
    """
    return _migrate_record({"version": 1} | record, {1: sweep_v1.migrate_trial})


def migrate_origin(record: Record) -> Record:
    """Return a run's origin in the current format, without its `version`.

    Args:
        record: The content of run.json.
    """
    return _migrate_record(record, {2: run_v2.migrate_origin})


def migrate_manifest(record: Record) -> Record:
    """Return a manifest in the current format, without its `version`.

    Args:
        record: The content of manifest.json.gz. Version 2 introduced the file, and stored no `version` in it.
    """
    return _migrate_record({"version": 2} | record, {2: run_v2.migrate_manifest})


def migrate_checkpoint(record: Record, optimizer_name: str) -> Record:
    """Return a trainer state in the current format, without its `version`.

    Args:
        record: The content of checkpoint.pt.
        optimizer_name: The run's `train.optimizer`.
    """
    return _migrate_record(record, {1: partial(checkpoint_v1.migrate_checkpoint, optimizer_name=optimizer_name)})


def _migrate_record(record: Record, steps: Steps) -> Record:
    content = {key: value for key, value in record.items() if key != "version"}
    return apply_steps(content, record["version"], steps)

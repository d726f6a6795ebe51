"""The format version, and the operations on unvalidated records that migration steps share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hybridc.errors import Diagnostic, InputError

FORMAT_VERSION = 3
"""The version of specs, sweep files and all files in run and sweep directories.

The release of version 2 labeled its JSON files and checkpoints as version 1. Steps from version 1 therefore leave a
record unchanged if it already has the keys of version 2.
"""

Record = dict[str, Any]
"""Unvalidated content of a YAML, JSON or checkpoint file."""
Steps = Mapping[int, Callable[[Record], Record]]
"""Migration steps by the version that they read, in ascending order."""


def get_version(raw_fields: object) -> int:
    """Return the version that a spec or sweep file declares.

    Args:
        raw_fields: Unvalidated YAML data.

    Returns:
        The version, or `FORMAT_VERSION` if it is omitted or invalid. The schema reports an invalid one.
    """
    declared_version = raw_fields.get("version") if isinstance(raw_fields, dict) else None
    older_versions = range(1, FORMAT_VERSION)
    return next((version for version in older_versions if declared_version in (version, str(version))), FORMAT_VERSION)


def validate_version(record: object, path: Path) -> None:
    """Raise an `InputError` unless `record` is a mapping with a supported `version`.

    Args:
        record: The content of a JSON file or checkpoint.
        path: The file, for the error message.
    """
    version = record.get("version") if isinstance(record, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        cause = f"the format version is {version}; this hybridc reads versions 1 to {FORMAT_VERSION}"
        raise InputError(Diagnostic(cause, "Use the hybridc release that wrote the file, or train again.", path))


def apply_steps(record: Record, version: int, steps: Steps) -> Record:
    """Apply each step that reads `version` or a later one.

    Args:
        record: The data to migrate. It is not modified.
        version: The format version of `record`.
        steps: The steps for this kind of record.
    """
    for source_version, migrate in steps.items():
        if source_version >= version:
            record = migrate(record)
    return record


def fill_defaults(record: Record, defaults: Mapping[str, object]) -> Record:
    """Return a copy of `record` with a value for each omitted field of `defaults`.

    Args:
        record: A spec or sweep file. Omitted sections are created; those that are not mappings are left unchanged.
        defaults: Values by dotted field path.
    """
    record = dict(record)
    for field_path, value in defaults.items():
        key, _, nested_path = field_path.partition(".")
        if not nested_path:
            record.setdefault(key, value)
        elif isinstance(section := record.get(key, {}), dict):
            record[key] = fill_defaults(section, {nested_path: value})
    return record

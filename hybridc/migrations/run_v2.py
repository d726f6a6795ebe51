"""Run origins and manifests from version 2 to 3."""

from hybridc.migrations.records import Record

_RENAMED_ORIGIN_KEYS = {"own_data": "has_custom_data", "own_head": "has_custom_head"}


def migrate_origin(record: Record) -> Record:
    """Return a copy of the origin `record` with the keys of version 3."""
    return {_RENAMED_ORIGIN_KEYS.get(key, key): value for key, value in record.items()}


def migrate_manifest(record: Record) -> Record:
    """Replace the keys `inherited` and `complete` of the manifest `record` by a lineage.

    Version 2 stored neither the splits nor the subjects of inherited recordings, so all count as training data.
    """
    manifest = dict(record)
    recordings, is_complete = manifest.pop("inherited", {}), manifest.pop("complete", True)
    return manifest | {
        "lineage": {"train": {"recordings": recordings}, "complete": is_complete},
        "lineage_has_splits": False,
        "unverified_validation": None if is_complete else "The data of its source run is unknown.",
    }

"""Sweep files and trial records from version 1 to 2."""

from hybridc.migrations.records import Record, fill_defaults

_RENAMED_TRIAL_KEYS = {"figures": "metrics", "errors": "seed_errors"}


def migrate_file(raw_fields: Record) -> Record:
    """Return a copy of `raw_fields` in which finalists and the trial timeout are disabled by default."""
    return fill_defaults(raw_fields, {"search.finalists": None, "search.trial_minutes": None})


def migrate_trial(record: Record) -> Record:
    """Return a copy of the trial `record` with the keys of version 2."""
    return {_RENAMED_TRIAL_KEYS.get(key, key): value for key, value in record.items() if key != "identity"}

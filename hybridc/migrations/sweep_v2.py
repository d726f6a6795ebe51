"""Sweep definitions from version 2 to 3."""

from hybridc.migrations.records import Record


def migrate_definition(record: Record) -> Record:
    """Mark the search space in `record` as unpruned: its trials may have drawn cases that overrides left empty."""
    return record | {"pruned": False}

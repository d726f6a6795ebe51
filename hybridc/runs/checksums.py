"""The checksum field of a stored JSON record."""

import json
import zlib
from collections.abc import Mapping

from hybridc.migrations import Record

CHECKSUM_KEY = "checksum"
_CHECKSUM_PREFIX = "crc32:"


def add_checksum(record: Mapping[str, object]) -> Record:
    """Return `record` with a checksum of its values, which does not depend on whitespace or line endings."""
    return {**record, CHECKSUM_KEY: _compute_checksum(record)}


def verify_checksum(record: Record) -> Record:
    """Verify the optional checksum of `record`, and return the other fields.

    Raises:
        ValueError: If the checksum does not match, or is stored under a corrupt key.
    """
    content = {key: value for key, value in record.items() if key != CHECKSUM_KEY}
    if CHECKSUM_KEY in record and record[CHECKSUM_KEY] != _compute_checksum(content):
        raise ValueError("the checksum does not match the content")
    if any(isinstance(value, str) and value.startswith(_CHECKSUM_PREFIX) for value in content.values()):
        raise ValueError(f"the key {CHECKSUM_KEY!r} is corrupt")
    return content


def _compute_checksum(record: Mapping[str, object]) -> str:
    return f"{_CHECKSUM_PREFIX}{zlib.crc32(json.dumps(record).encode()):08x}"

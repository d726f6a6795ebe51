"""Optuna's journal file, with a checksum in each line."""

import json
from pathlib import Path

from optuna.storages.journal import JournalFileBackend

from hybridc.migrations import Record
from hybridc.runs import stored
from hybridc.runs.checksums import add_checksum, verify_checksum

_RECORD_START = b'{"op_code"'


class ChecksummedJournal(JournalFileBackend):
    """Adds a checksum key to each record. Optuna ignores that key, so its tools can still read the file."""

    def append_logs(self, logs: list[Record]) -> None:
        super().append_logs([add_checksum(log) for log in logs])


def verify_journal(path: Path) -> None:
    """Raise an InputError if the journal at `path` has a corrupt line.

    Only the last line may be incomplete, which is the result of an interrupted write.
    """
    *lines, remainder = stored.read_bytes(path).split(b"\n")
    for line_number, line in enumerate(lines, 1):
        try:
            if not isinstance(record := json.loads(line), dict):
                raise ValueError("expected a JSON object")
            verify_checksum(record)
        except ValueError as error:
            raise stored.make_corrupt_file_error(path, f"line {line_number} is corrupt: {error}") from None
    is_printable = remainder.isascii() and remainder.decode().isprintable()
    if (
        not is_printable
        or not _RECORD_START.startswith(remainder[: len(_RECORD_START)])
        or _RECORD_START in remainder[1:]
    ):
        raise stored.make_corrupt_file_error(path, f"line {len(lines) + 1} is corrupt")

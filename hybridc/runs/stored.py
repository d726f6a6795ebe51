"""Reading and atomic writing of the JSON, CSV and binary files in run and sweep directories."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from hybridc.errors import Diagnostic, InputError
from hybridc.files import write_atomically
from hybridc.migrations import FORMAT_VERSION, Record, validate_version
from hybridc.runs.checksums import add_checksum, verify_checksum

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def read_bytes(path: Path) -> bytes:
    """Return the content of the file `path`, or raise an `InputError` that names it."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise make_corrupt_file_error(path, error.strerror) from None


def write_bytes(path: Path, content: bytes) -> None:
    """Atomically replace the file `path` with `content`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Atomically replace the file `path` with `text` in UTF-8."""
    write_bytes(path, text.encode())


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Atomically write a JSON object with the format version and a checksum.

    Args:
        path: The destination file.
        content: JSON-serializable values by key.
    """
    record = add_checksum({"version": FORMAT_VERSION, **content})
    write_text(path, json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Record:
    """Return the verified content of a JSON file that needs no migration, without `version` and `checksum`.

    Args:
        path: A file that `write_json` wrote.
    """
    return {key: value for key, value in read_versioned_json(path).items() if key != "version"}


def read_versioned_json(path: Path) -> Record:
    """Return the verified content of a JSON file with its `version`, as the input of a migration.

    Args:
        path: A file that `write_json` wrote.

    Raises:
        InputError: If the file is unreadable or corrupt, or has an unsupported version.
    """
    try:
        record = json.loads(read_bytes(path))
        content = verify_checksum(record) if isinstance(record, dict) else record
    except ValueError as error:
        raise make_corrupt_file_error(path, error) from None
    validate_version(content, path)
    return content


def make_corrupt_file_error(path: Path, reason: object) -> InputError:
    """Build the error for a stored file that cannot be read.

    Args:
        path: The file.
        reason: A description or an exception.
    """
    return InputError(Diagnostic(f"cannot be read: {reason}", "Restore the file from a backup, or train again.", path))


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Atomically write a CSV file in which no cell is a spreadsheet formula.

    Args:
        path: The destination file.
        columns: The header, in order.
        rows: Values by column name. A missing value gives an empty cell.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)
    write_text(path, buffer.getvalue())


def _escape_formula(cell: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def iterate_differences(old: object, new: object, field_path: str = "") -> Iterator[tuple[str, object, object]]:
    """Compare two nested mappings.

    Args:
        old: The first mapping or leaf value.
        new: The second mapping or leaf value.
        field_path: The dotted path of both.

    Yields:
        The dotted path, the old value and the new value of each leaf that differs.
    """
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in dict.fromkeys([*old, *new]):
            yield from iterate_differences(old.get(key), new.get(key), f"{field_path}.{key}" if field_path else key)
    elif old != new:
        yield field_path, old, new

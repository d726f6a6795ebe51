"""Normalization of the class names in label files."""

import re
import unicodedata
from os import PathLike
from typing import NamedTuple

from hybridc.errors import Diagnostic, escape_control_characters

_INTEGER = re.compile(r"^0*(\d+)([.,]0*)?$")


def normalize_integer(text: str) -> str:
    """Normalize "03" and "3.0" to "3", since spreadsheets reformat integers. Other `text` is returned unchanged."""
    return _INTEGER.sub(r"\1", text)


def fold_case(name: str) -> str:
    """Return a key for `name` that ignores case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


class CaseVariant(NamedTuple):
    """Two classes whose names differ only in case. `path` and `line` locate the first use of `name`."""

    name: str
    other_name: str
    path: str | PathLike[str]
    line: int | None

    def describe(self) -> str:
        """Return the cause for an error message or a note."""
        return f"the classes {self.other_name!r} and {self.name!r} differ only in case"

    def to_diagnostic(self) -> Diagnostic:
        """Build the diagnostic, located at the first use of `name`."""
        remedy = "If they are one class, use one spelling. If they are two, count both in task.classes."
        return Diagnostic(self.describe(), remedy, self.path, self.line)


class ClassSpellings:
    """Maps each spelling to a class name. Unicode normalization never distinguishes classes."""

    def __init__(self, *, case_sensitive: bool) -> None:
        self._case_sensitive = case_sensitive
        self._names: dict[str, str] = {}
        self._names_by_folded_key: dict[str, str] = {}
        self.case_variants: list[CaseVariant] = []

    def register_spelling(self, spelling: str, path: str | PathLike[str], line: int | None = None) -> str:
        """Return the class name for a spelling: the first registered spelling of that class.

        Args:
            spelling: The class name as written in a label file.
            path: That file, for reporting case variants.
            line: The line number in it.
        """
        key = unicodedata.normalize("NFC", spelling) if self._case_sensitive else fold_case(spelling)
        if key not in self._names:
            name = self._names[key] = escape_control_characters(spelling)
            if (other_name := self._names_by_folded_key.setdefault(fold_case(spelling), name)) != name:
                self.case_variants.append(CaseVariant(name, other_name, path, line))
        return self._names[key]

    def get_names(self) -> list[str]:
        """Return the class names in registration order."""
        return list(self._names.values())

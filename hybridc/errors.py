"""Exception types for errors that the user can correct."""

import importlib.util
import re
from dataclasses import dataclass
from os import PathLike

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Escape control characters and lone surrogates, which a terminal would interpret or fail to encode.

    Args:
        text: Text that may contain user-supplied names. Tabs and newlines are preserved.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class HybridcError(Exception):
    """Invalid input or an invalid request. The CLI prints the message, with cause and remedy, without a traceback."""


@dataclass(frozen=True)
class Diagnostic:
    """One error in a user's file, with its location and remedy."""

    cause: str
    remedy: str
    file: str | PathLike[str] | None = None
    line: int | None = None

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        prefix = f"{location}: " if location else ""
        return escape_control_characters(f"{prefix}{self.cause}\n  {self.remedy}")


class InputError(HybridcError):
    """All diagnostics for a spec, sweep file, recording or run directory."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def require_packages(feature: str, extra: str, *packages: str) -> None:
    """Raise a `HybridcError` with an installation command if an optional package is missing.

    Args:
        feature: The feature that requires the packages, for the error message.
        extra: The hybridc extra that installs them.
        packages: Top-level module names.
    """
    if missing_names := [name for name in packages if importlib.util.find_spec(name) is None]:
        remedy = f'In a checkout of hybridc, run: pip install ".[{extra}]", or: pip install {" ".join(missing_names)}'
        raise HybridcError(f"{feature} needs {', '.join(missing_names)}\n  {remedy}")

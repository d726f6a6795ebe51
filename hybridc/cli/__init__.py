"""The `hybridc` CLI. Each module registers one command, and imports slow packages only when that command runs."""

import importlib
import os
import pkgutil
import sys

from hybridc.cli.app import app, stderr_console
from hybridc.errors import HybridcError, escape_control_characters


def main() -> None:
    """Run the CLI, and print a user error without a traceback."""
    # OpenMP's workers spin for milliseconds by default, which makes training ten times slower on a shared machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    try:
        app()
    except (HybridcError, OSError) as error:
        stderr_console.print(escape_control_characters(f"error: {error}"), style="red", soft_wrap=True)
        sys.exit(1)

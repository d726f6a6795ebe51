"""The Typer application and its consoles."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from hybridc import plugins

app = typer.Typer(
    help="Compile, train and sweep hybrid spiking/artificial networks for event cameras.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

# Markup is off so that user-supplied names are printed literally.
# Progress and notes go to stderr, separate from `--json` output.
stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


@app.callback()
def _load_plugins(
    plugin: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py", help="Load this Python file, which registers plug-ins. Repeatable."),
    ] = None,
) -> None:
    for file in plugin or ():
        plugins.load_plugin_file(file)

"""The `hybridc report` command."""

from pathlib import Path
from typing import Annotated

import typer

from hybridc.cli.app import app, stdout_console
from hybridc.cli.options import DataPath


@app.command("report")
def write_run_report(
    runs: Annotated[list[Path], typer.Argument(help="Run directories, a directory of seeds, or one sweep directory.")],
    data: DataPath = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", help="The HTML file. Default: report.html in the run, or comparison.html.")
    ] = None,
) -> None:
    """Write a self-contained HTML report on one or more runs: curves, firing rates and a spike raster.

    Example: hybridc report runs/densenet runs/vgg --out comparison.html
    """
    from hybridc.report.html.run_page import write_report

    stdout_console.print(f"Wrote {write_report(runs, output_path, data)}", soft_wrap=True)

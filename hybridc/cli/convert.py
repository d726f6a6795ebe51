"""The `hybridc convert` command."""

from pathlib import Path
from typing import Annotated

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import Backend, DataPath, OutputDirectory


@app.command("convert")
def convert_run(
    run: Annotated[Path, typer.Argument(help="A run whose backbone is made of ReLUs.")],
    steps_per_frame: Annotated[
        int, typer.Option(min=1, help="More steps cost more operations, and approximate the ANN better.")
    ],
    percentile: Annotated[
        float, typer.Option(help="The percentile of activations scaled to one spike per step.")
    ] = 99.9,
    data: DataPath = None,
    output_directory: OutputDirectory = None,
    backend: Backend = "auto",
) -> None:
    """Convert a trained ReLU network to a rate-coded spiking network, and write it as a new run.

    Example: hybridc convert runs/rectangles --steps-per-frame 32 --out runs/rectangles-snn
    """
    from hybridc import training
    from hybridc.report.terminal.progress import ProgressDisplay
    from hybridc.report.terminal.training import format_conversion_summary
    from hybridc.runs import Run

    with ProgressDisplay(stderr_console) as display:
        converted_run = training.convert(
            run,
            steps_per_frame,
            output_directory,
            percentile=percentile,
            data=data,
            backend=backend,
            progress=display.update_progress,
        )
    stdout_console.print(format_conversion_summary(Run.open(run), converted_run), soft_wrap=True)

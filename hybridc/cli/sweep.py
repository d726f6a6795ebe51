"""The `hybridc sweep` command."""

from pathlib import Path
from typing import Annotated

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import DataPath, OutputDirectory, Overrides, Resume, parse_override_options


@app.command("sweep")
def run_sweep(
    file: Annotated[Path, typer.Argument(help="The sweep's YAML file.")],
    data: DataPath = None,
    output_directory: OutputDirectory = None,
    resume: Resume = False,
    address: Annotated[str | None, typer.Option(help="A Ray cluster to run on: HOST:PORT, or auto.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show candidates and estimate the time.")] = False,
    overrides: Overrides = None,
) -> None:
    """Search architectures and hyperparameters for the best trade-off between accuracy and cost.

    Example: hybridc sweep sweeps/nmnist.yaml --set search.trials=8 --set train.epochs=4
    """
    from hybridc.report import sweeping
    from hybridc.report.terminal.progress import ProgressDisplay
    from hybridc.report.terminal.sweep import SweepDisplay, build_dry_run_summary, build_sweep_summary
    from hybridc.sweeping.dry_run import perform_dry_run
    from hybridc.sweeping.run import load_sweep_with_data

    override_values = parse_override_options(overrides, {"data.path": data})
    if dry_run:
        with ProgressDisplay(stderr_console) as progress_display:
            sweep = load_sweep_with_data(file, data, override_values)
            estimate = perform_dry_run(sweep, progress_display.update_progress)
        stdout_console.print(build_dry_run_summary(estimate))
        return
    with SweepDisplay(stderr_console) as display:
        results = sweeping.sweep(
            file,
            data,
            output_directory,
            overrides=override_values,
            resume=resume,
            address=address,
            progress=display.update_progress,
            on_change=display.update_results,
        )
    stdout_console.print(build_sweep_summary(results), crop=False)

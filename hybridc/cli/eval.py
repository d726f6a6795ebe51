"""The `hybridc eval` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import AsJson, Backend, DataPath, Device, Overrides, parse_override_options


@app.command("eval")
def evaluate_run(
    run: Annotated[Path, typer.Argument(help="A run directory.")],
    data: DataPath = None,
    split: Annotated[str, typer.Option(help="test, validation or train.")] = "test",
    pj_per_op: Annotated[float, typer.Option(help="The energy of one operation, in picojoules.")] = 10.0,
    overrides: Overrides = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Measure a run's score, firing rates, operations, bandwidth and energy.

    Example: hybridc eval runs/densenet --json
    """
    from hybridc import training
    from hybridc.report.terminal.evaluation import build_evaluation_tables
    from hybridc.report.terminal.progress import ProgressDisplay
    from hybridc.runs import Run

    with ProgressDisplay(stderr_console) as display:
        metrics = training.evaluate(
            run,
            data,
            split=split,
            overrides=parse_override_options(overrides, {"data.path": data}),
            pj_per_op=pj_per_op,
            backend=backend,
            device=device,
            progress=display.update_progress,
        )
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        stdout_console.print(build_evaluation_tables(Run.open(run), metrics))

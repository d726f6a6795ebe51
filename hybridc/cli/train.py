"""The `hybridc train` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import (
    Backend,
    DataPath,
    OutputDirectory,
    Overrides,
    Resume,
    load_spec_with_overrides,
    parse_override_options,
)


@app.command("train")
def train_spec(
    spec: Annotated[Path, typer.Argument(help="The network's YAML file.")],
    data: DataPath = None,
    output_directory: OutputDirectory = None,
    resume: Resume = False,
    overrides: Overrides = None,
    backend: Backend = "auto",
    device: Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps; overrides train.device.")] = None,
    seeds: Annotated[
        int | None, typer.Option(help="Train with this many seeds, and score each on the test split.")
    ] = None,
) -> None:
    """Train a network.

    Example: hybridc train specs/densenet.yaml --set train.epochs=20 --out runs/densenet
    """
    # An invalid spec is rejected before torch is imported.
    loaded_spec = load_spec_with_overrides(spec, overrides, {"data.path": data, "train.device": device})
    parse_override_options(overrides, {"train.backend": backend})

    from hybridc import training
    from hybridc.report.terminal.training import TrainingDisplay, format_seeds_summary, format_training_summary

    with TrainingDisplay(stderr_console) as display:
        options: dict[str, Any] = {"out": output_directory, "resume": resume, "backend": backend}
        options |= {"progress": display.update_progress, "on_epoch": display.report_epoch}
        if seeds is None:
            summary = format_training_summary(training.train(loaded_spec, **options))
        else:
            summary = format_seeds_summary(training.train_seeds(loaded_spec, seeds, **options))
    stdout_console.print(summary, soft_wrap=True)

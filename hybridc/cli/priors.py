"""The `hybridc priors` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import AsJson, DataPath, Overrides, load_spec_with_overrides
from hybridc.errors import Diagnostic, InputError


@app.command("priors")
def tune_priors(
    spec: Annotated[Path, typer.Argument(help="A detector's YAML file.")],
    data: DataPath = None,
    objective: Annotated[
        Literal["tuned", "paper"] | None,
        typer.Option(case_sensitive=False, help="tuned also scores each box's coverage. Default: the spec's."),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Size a detector's prior boxes to the training boxes, as training does, and compare them with SSD's.

    Example: hybridc priors specs/detect/wall.yaml --objective paper
    """
    from hybridc.data import load_data
    from hybridc.graph import build_graph, load_spec
    from hybridc.report.terminal.progress import ProgressDisplay
    from hybridc.tasks.detect import Detect

    loaded_spec = load_spec_with_overrides(spec, overrides, {"data.path": data})
    if not isinstance(loaded_spec.task, Detect):
        raise InputError(Diagnostic("only a detector has prior boxes", "Set task.kind to detect.", spec))

    from hybridc.tasks.detect.priors import select_priors
    from hybridc.tasks.detect.views import format_priors_report

    with ProgressDisplay(stderr_console) as display:
        train_split = load_data(loaded_spec, None, display.update_progress).train
    graph = build_graph(load_spec(loaded_spec, {"task.priors": "ssd"}))
    objective = objective or ("paper" if loaded_spec.task.priors == "paper" else "tuned")
    tuned_priors = select_priors(graph, train_split, objective)
    ssd_priors = select_priors(graph, train_split)
    if as_json:
        print(json.dumps(asdict(tuned_priors) | {"ssd": asdict(ssd_priors)}, indent=2))
    else:
        stdout_console.print(format_priors_report(graph, asdict(tuned_priors), asdict(ssd_priors)))

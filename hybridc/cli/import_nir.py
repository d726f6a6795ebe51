"""The `hybridc import` command."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from hybridc.cli.app import app, stdout_console
from hybridc.cli.options import OutputDirectory, Overrides, parse_override_options
from hybridc.errors import require_packages

# Any other field would change the network that the file describes.
OVERRIDABLE_FIELDS = ("name", "input.dt_ms", "input.steps", "input.duration_ms", "data", "train", "stream")


@app.command("import")
def import_nir(
    file: Annotated[Path, typer.Argument(help="A NIR file.")],
    output_directory: OutputDirectory = None,
    library: Annotated[
        Literal["snntorch", "spikingjelly", "norse", "sinabs"] | None,
        typer.Option("--from", case_sensitive=False, help="The library that wrote it, whose conventions apply."),
    ] = None,
    step: Annotated[float | None, typer.Option(min=1e-12, help="One step in the file's time constants, in s.")] = None,
    overrides: Overrides = None,
) -> None:
    """Import a NIR file as a run, to evaluate, stream, export or train further.

    Example: hybridc import model.nir --out runs/model --set input.steps=300
    """
    require_packages("importing NIR", "nir", "nir")
    from hybridc.imports import save
    from hybridc.imports.nir.model import from_nir
    from hybridc.model import compile
    from hybridc.runs import get_default_output_directory
    from hybridc.runs.overrides import apply_run_overrides

    imported_model, dialect = from_nir(file, library, step)
    spec = apply_run_overrides(imported_model.spec, parse_override_options(overrides), OVERRIDABLE_FIELDS)
    model = compile(spec, backend="torch")
    model.load_state_dict(imported_model.state_dict())
    run = save(model, output_directory or get_default_output_directory(spec.name, resume=False), spec.data.classes)
    library_note = f", as {dialect.library} writes them" if dialect.library else ""
    stdout_console.print(
        f"Wrote {len(model.graph.backbone.layers)} layers to {run.path}.\n"
        f"A step is {dialect.step:g} in the file's time constants{library_note}.\n"
        f"A sample is {spec.input.steps} steps of {spec.input.dt_ms:g} ms (input.steps, input.dt_ms).\n"
        f"Next: hybridc eval {shlex.quote(str(run.path))} --data DATA",
        soft_wrap=True,
    )

"""The `hybridc schema` command."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from hybridc.cli.app import app, stdout_console
from hybridc.cli.options import Force


@app.command("schema")
def print_schema(
    kind: Annotated[
        Literal["spec", "sweep"], typer.Argument(case_sensitive=False, help="The schema to print.")
    ] = "spec",
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="Write spec.schema.json and sweep.schema.json into this directory.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the fields of both as a table.")] = False,
    force: Force = False,
) -> None:
    """Print the JSON Schema of specs or sweeps, for completion and validation in editors.

    Example: hybridc schema --out .
    """
    from hybridc.emit.exports import write_files
    from hybridc.report.schema import build_json_schema, format_field_reference
    from hybridc.sweeping.config.schema import FILE_KINDS

    schema_texts = {name: json.dumps(build_json_schema(model), indent=2) + "\n" for name, model in FILE_KINDS.items()}
    if output_directory is None:
        print(format_field_reference(FILE_KINDS) if markdown else schema_texts[kind], end="")
        return
    files = {f"{name}.schema.json": text.encode() for name, text in schema_texts.items()}
    write_files(output_directory, files, force=force)
    stdout_console.print(f"Wrote {' and '.join(files)} to {output_directory}", soft_wrap=True)

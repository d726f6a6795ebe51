"""The `hybridc compile` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import AsJson, Force, Overrides, load_spec_with_overrides
from hybridc.errors import HybridcError


@app.command("compile")
def compile_spec(
    spec: Annotated[Path, typer.Argument(help="A spec file.")],
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="Write model.py, graph.svg and rollout.svg into this directory.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Validate a spec, report its shapes, delays and costs, and write it as PyTorch source.

    Example: hybridc compile specs/densenet.yaml --set backbone.growth=16 --out build
    """
    from hybridc.graph import analyze_graph, build_graph
    from hybridc.report.terminal.compile import build_compile_report

    graph = build_graph(load_spec_with_overrides(spec, overrides))
    analysis = analyze_graph(graph)
    note = "--out DIR writes model.py and diagrams."
    if graph.head.module:
        note = "These numbers exclude the head, which is a plug-in."
        if output_directory is not None:
            raise HybridcError("model.py cannot contain a head that is a plug-in. Omit --out.")
    if output_directory is not None:
        from hybridc.emit import emit_torch, exports
        from hybridc.report.figures.graph import draw_graph
        from hybridc.report.figures.rollout import draw_rollout

        files = {"model.py": emit_torch(graph), "graph.svg": draw_graph(graph), "rollout.svg": draw_rollout(graph)}
        exports.write_files(output_directory, {name: text.encode() for name, text in files.items()}, force=force)
        note = f"Wrote {', '.join(files)} to {output_directory}"
    if as_json:
        print(json.dumps(analysis.to_dict(), indent=2))
    else:
        stdout_console.print(build_compile_report(analysis))
        stderr_console.print(note, style="dim", soft_wrap=True)

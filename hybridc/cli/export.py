"""The `hybridc export` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import Force
from hybridc.errors import HybridcError


@app.command("export")
def export_run(
    run: Annotated[Path, typer.Argument(help="A run directory.")],
    to: Annotated[
        Literal["torch", "onnx", "nir", "library"], typer.Option(case_sensitive=False, help="The format.")
    ] = "torch",
    cpu: Annotated[
        Literal["native", "x86-64", "x86-64-v3", "aarch64", "apple-m1"] | None,
        typer.Option(case_sensitive=False, help="For a library: the target CPU. Default: native, this machine's."),
    ] = None,
    importer: Annotated[
        Literal["snntorch", "spikingjelly", "norse", "sinabs", "realtime"] | None,
        typer.Option("--for", case_sensitive=False, help="For NIR: the library that must run the file correctly."),
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", help="The output directory. Default: RUN/FORMAT, with -FOR or -CPU appended."),
    ] = None,
    force: Force = False,
) -> None:
    """Export a trained network to plain PyTorch or ONNX, or its backbone as NIR or a C library.

    Example: hybridc export runs/densenet --to onnx
    """
    from hybridc import runs
    from hybridc.emit import exports

    if importer and to != "nir":
        raise HybridcError("--for names a library that reads NIR. Add --to nir.")
    if cpu and to != "library":
        raise HybridcError("--cpu names the CPU that runs a library. Add --to library.")
    class_names = runs.Run.open(run).class_names
    model = runs.load(run, backend="torch")
    if to == "library":
        from hybridc.backends.library import build_library_files

        files = build_library_files(model.graph, model.backbone.layers, cpu or "native")
        files |= exports.build_network_file(model.graph, class_names)
    else:
        files = exports.build_export_files(model.graph, model.state_dict(), to, class_names, importer)
    output_directory = output_directory or run / "-".join(filter(None, (to, importer, cpu)))
    exports.write_files(output_directory, files, force=force)
    stdout_console.print(f"Wrote {', '.join(files)} to {output_directory}", soft_wrap=True)
    if to == "nir" and not importer:
        from hybridc.emit.nir.graph import find_incompatible_libraries

        if incompatible_libraries := find_incompatible_libraries(model.graph, model.state_dict()):
            stderr_console.print(
                f"This file is not for {', '.join(incompatible_libraries)}: export with --for LIBRARY.", soft_wrap=True
            )

"""The `hybridc init` command."""

import itertools
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import Camera, ColumnOrder, Overrides, Raster, Sensor, TimeUnit
from hybridc.errors import HybridcError
from hybridc.files import write_atomically

if TYPE_CHECKING:
    from hybridc.data.parsing.columns import ReaderOptions

PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
# A wheel contains specs/ and sweeps/ inside the package; a checkout has them in the repository root.
EXAMPLES_DIRECTORY = (
    PACKAGE_DIRECTORY / "bundled" if (PACKAGE_DIRECTORY / "bundled").is_dir() else PACKAGE_DIRECTORY.parent
)


@app.command("init")
def initialize_project(
    directory: Annotated[
        Path | None, typer.Argument(help="Recordings by class directory, or with label files.")
    ] = None,
    destination: Annotated[Path, typer.Option("--out", help="The parent directory of specs/ and sweeps/.")] = Path(),
    time_unit: TimeUnit = None,
    columns: ColumnOrder = None,
    camera: Camera = None,
    sensor: Sensor = None,
    raster: Raster = None,
    overrides: Overrides = None,
    examples: Annotated[bool, typer.Option("--examples", help="With a directory, also copy the examples.")] = False,
) -> None:
    """Write a spec and a sweep for a dataset or, without one, copy the example specs and sweeps. Overwrites nothing.

    Example: hybridc init recordings
    """
    from hybridc.data.parsing.columns import ReaderOptions

    if overrides and not directory:
        raise HybridcError(
            "--set changes the spec that is generated for a dataset. Specify the dataset's directory too."
        )
    reader_options = ReaderOptions.from_arguments(time_unit, columns, camera, sensor, raster)
    generated_spec = (
        _generate_dataset_spec(directory, destination / "specs", reader_options, overrides or []) if directory else None
    )
    if examples or not directory:
        _copy_examples(destination)
    spec_path, sweep_path = destination / "specs" / "shapes.yaml", destination / "sweeps" / "demo.yaml"
    if generated_spec:
        name, text, sample_count = generated_spec
        spec_path = _write_with_unused_name(destination / "specs", name, text)
        sweep_text = _build_sweep_text(spec_path, sample_count)
        sweep_path = _write_with_unused_name(destination / "sweeps", spec_path.stem, sweep_text)
        stdout_console.print(f"{spec_path} is fitted to {directory}:\n\n{text}", soft_wrap=True)
    stdout_console.print(f"To search for better networks: hybridc sweep {shlex.quote(str(sweep_path))}", soft_wrap=True)
    stdout_console.print(f"Next: hybridc train {shlex.quote(str(spec_path))}", soft_wrap=True)


def _copy_examples(destination: Path) -> None:
    sources = [*EXAMPLES_DIRECTORY.glob("specs/**/*.yaml"), *EXAMPLES_DIRECTORY.glob("sweeps/*.yaml")]
    written_count = sum(
        _write_if_missing(destination / source.relative_to(EXAMPLES_DIRECTORY), source.read_bytes())
        for source in sources
    )
    skipped_note = f", and kept {len(sources) - written_count} existing files" if written_count < len(sources) else ""
    stdout_console.print(
        f"Wrote {written_count} examples to {destination / 'specs'} and {destination / 'sweeps'}{skipped_note}.",
        soft_wrap=True,
    )


def _build_sweep_text(spec_file: Path, training_sample_count: int) -> str:
    from hybridc.graph import load_spec
    from hybridc.scaffold.sweep import generate_sweep
    from hybridc.scaffold.time_resolution import detect_time_resolution_ms

    spec = load_spec(spec_file)
    catalog = spec.task.load_component("labels")(spec, None, None).catalog
    resolution_ms = detect_time_resolution_ms(catalog, spec.data.raster)
    return generate_sweep(spec, f"../specs/{spec_file.name}", training_sample_count, resolution_ms)


def _generate_dataset_spec(
    directory: Path, spec_directory: Path, reader_options: "ReaderOptions", overrides: list[str]
) -> tuple[str, str, int]:
    """Return the name and text of a spec for `directory`, and its number of training samples."""
    from hybridc.report.terminal.progress import ProgressDisplay
    from hybridc.scaffold.discovery import generate_spec
    from hybridc.spec import parse_overrides

    directory, project_directory = directory.resolve(), spec_directory.resolve().parent
    name = re.sub(r"[^A-Za-z0-9]+", "_", directory.name).strip("_")[:40] or "recordings"
    path = ".." / directory.relative_to(project_directory) if directory.is_relative_to(project_directory) else directory
    with ProgressDisplay(stderr_console) as display:
        text, statistics = generate_spec(
            directory, name, path.as_posix(), reader_options, parse_overrides(overrides), display.update_progress
        )
    return name, text, sum(entry.sample_count for entry in statistics.entries_by_split["train"])


def _write_with_unused_name(directory: Path, name: str, text: str) -> Path:
    """Write to the first of NAME.yaml, NAME_2.yaml, ... that is missing or already contains `text`."""
    path, suffix_indices = directory / f"{name}.yaml", itertools.count(2)
    # The examples' names are reserved, since the example sweeps refer to them.
    while (EXAMPLES_DIRECTORY / directory.name / path.name).exists() or (
        not _write_if_missing(path, text.encode()) and path.read_bytes() != text.encode()
    ):
        path = directory / f"{name}_{next(suffix_indices)}.yaml"
    return path


def _write_if_missing(path: Path, content: bytes) -> bool:
    if path.exists():
        return False
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    return True

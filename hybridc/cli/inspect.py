"""The `hybridc inspect` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hybridc.cli.app import app, stderr_console, stdout_console
from hybridc.cli.options import (
    AsJson,
    Camera,
    ColumnOrder,
    Force,
    Overrides,
    Raster,
    Sensor,
    TimeUnit,
    check_image_path,
)
from hybridc.errors import HybridcError


@app.command("inspect")
def inspect_data(
    path: Annotated[Path, typer.Argument(help="A recording, a dataset's directory, or a spec that names a dataset.")],
    image_path: Annotated[
        Path | None, typer.Option("--out", help="Also write a plot to this PNG, SVG or PDF file.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Read at most this many recordings of a dataset.")] = 1000,
    time_unit: TimeUnit = None,
    columns: ColumnOrder = None,
    camera: Camera = None,
    sensor: Sensor = None,
    raster: Raster = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Show the statistics of a recording or a dataset, and an image of its events.

    Example: hybridc inspect recordings/wave/001.aedat4 --out wave.png
    """
    from hybridc.data.datasets import open_dataset
    from hybridc.data.formats import Recording
    from hybridc.data.formats.ros import is_bag_directory
    from hybridc.data.inspection.statistics import (
        DatasetStatistics,
        RecordingStatistics,
        compute_dataset_statistics,
        compute_recording_statistics,
    )
    from hybridc.data.parsing.columns import ReaderOptions
    from hybridc.report.terminal.progress import ProgressDisplay
    from hybridc.report.terminal.recording import build_dataset_view, build_recording_view, save_survey_figure
    from hybridc.spec import parse_overrides

    check_image_path(image_path, ".png", ".svg", ".pdf", force=force)
    reader_options = ReaderOptions.from_arguments(time_unit, columns, camera, sensor, raster)
    override_values = parse_overrides(overrides or [])
    statistics: DatasetStatistics | RecordingStatistics
    notes: list[str] = []
    with ProgressDisplay(stderr_console) as display:
        if path.is_dir() and not is_bag_directory(path):
            from hybridc.scaffold.discovery import discover_dataset

            dataset = discover_dataset(path, reader_options, override_values, display.update_progress)
            statistics = compute_dataset_statistics(
                dataset.labeller, dataset.spec.data.sensor, limit, display.update_progress
            )
            notes = dataset.labeller.catalog.list_notes()
        elif path.suffix.lower() in (".yaml", ".yml"):
            from hybridc.graph import load_spec

            spec = load_spec(path, override_values)
            create_labeller = spec.task.load_component("labels")
            labeller = create_labeller(spec, open_dataset(spec, display.update_progress), display.update_progress)
            statistics = compute_dataset_statistics(labeller, spec.data.sensor, limit, display.update_progress)
            notes = labeller.catalog.list_notes()
        elif override_values:
            raise HybridcError("--set applies to a dataset's directory or a spec, not to a single recording")
        else:
            statistics = compute_recording_statistics(Recording.open(path, reader_options))
    if as_json:
        extra_fields = {"notes": notes} if isinstance(statistics, DatasetStatistics) else {}
        print(json.dumps(statistics.summary | extra_fields, indent=2))
    else:
        if isinstance(statistics, DatasetStatistics):
            stdout_console.print(build_dataset_view(statistics))
        else:
            stdout_console.print(build_recording_view(statistics))
        for note in notes:
            stdout_console.print(note, soft_wrap=True, markup=False, emoji=False)
    if image_path:
        save_survey_figure(statistics, image_path)
        stderr_console.print(f"Wrote {image_path}", soft_wrap=True)

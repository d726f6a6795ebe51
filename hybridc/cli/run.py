"""The `hybridc run` command."""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from hybridc.cli.app import app, stderr_console
from hybridc.cli.options import (
    AsJson,
    Backend,
    Camera,
    ColumnOrder,
    Device,
    Force,
    Overrides,
    Raster,
    Sensor,
    TimeUnit,
    check_image_path,
    parse_override_options,
)
from hybridc.files import write_atomically


@app.command("run")
def run_recording(
    run: Annotated[Path, typer.Argument(help="A run directory.")],
    recording: Annotated[Path, typer.Argument(help="A recording of any length.")],
    gif: Annotated[Path | None, typer.Option(help="Also write the events and predictions to this GIF.")] = None,
    overrides: Overrides = None,
    time_unit: TimeUnit = None,
    columns: ColumnOrder = None,
    camera: Camera = None,
    sensor: Sensor = None,
    raster: Raster = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Stream a recording through a trained network, and print its timed predictions.

    Example: hybridc run runs/densenet recording.aedat4 --gif predictions.gif
    """
    from hybridc import runs
    from hybridc.data.formats import Recording
    from hybridc.data.parsing.columns import ReaderOptions
    from hybridc.runs.overrides import apply_run_overrides, get_inference_fields

    check_image_path(gif, ".gif", force=force)
    reader_options = ReaderOptions.from_arguments(time_unit, columns, camera, sensor, raster)
    override_values = parse_override_options(
        overrides, {f"data.{name}": value for name, value in vars(reader_options).items()}
    )
    override_values |= {"data.sensor": list(sensor)} if sensor else {}  # data.fit depends on data.sensor.
    stored_run = runs.Run.open(run)
    data_spec = apply_run_overrides(stored_run.spec, override_values, get_inference_fields(stored_run.spec)).data
    source = Recording.open(recording, reader_options.with_defaults(ReaderOptions.from_spec(data_spec)))

    from hybridc.report.terminal.playback import JsonWriter, TextWriter
    from hybridc.streaming import Playback
    from hybridc.tasks.views import build_views

    playback = Playback(runs.load(stored_run, backend, overrides=override_values, device=device), source)
    views = build_views(playback.model.spec, stored_run.class_names)
    with ExitStack() as stack:
        animation = None
        if gif:
            from hybridc.report.figures.animation import Animation

            file = stack.enter_context(stack.enter_context(write_atomically(gif)).open("wb"))
            animation = Animation(file, views)
        # Buffer the JSON in a file, so that an error late in the recording prints no partial output.
        output_stream = stack.enter_context(tempfile.TemporaryFile("w+")) if as_json else sys.stdout
        writer = JsonWriter(output_stream, views) if as_json else TextWriter(output_stream, views)
        for chunk, predictions in playback:
            writer.write_predictions(predictions)
            if animation:
                animation.add_chunk(chunk, predictions)
        writer.write_summary(playback)
        if animation:
            animation.write_final_frame()
        if as_json:
            output_stream.seek(0)
            shutil.copyfileobj(output_stream, sys.stdout)
    for note in [*playback.input.list_notes(), *views.format_stream_notes(playback.step_count)]:
        stderr_console.print(note, soft_wrap=True)
    if gif:
        stderr_console.print(f"Wrote {gif}", soft_wrap=True)

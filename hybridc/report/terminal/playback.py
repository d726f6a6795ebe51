"""Text and JSON output of `hybridc run`. Predictions are written incrementally, so memory use is constant."""

import json
from collections.abc import Sequence
from typing import IO

from hybridc.display.numbers import format_metric
from hybridc.streaming import Playback
from hybridc.tasks.objective import Prediction
from hybridc.tasks.views import Views


class TextWriter:
    """Writes predictions as a plain-text table.

    Args:
        file: The output stream.
        views: Formats the task's predictions.
    """

    def __init__(self, file: IO[str], views: Views) -> None:
        self._file, self._views, self._has_header = file, views, False

    def write_predictions(self, predictions: Sequence[Prediction]) -> None:
        """Write and flush the rows of `predictions`. The header precedes the first row."""
        if predictions and not self._has_header:
            print(f"{'time, ms':>12}  {self._views.format_header()}", file=self._file)
            self._has_header = True
        for prediction in predictions:
            for line in self._views.format_record(self._views.build_record(prediction)):
                print(f"{prediction.time_ms:>12,.10g}  {line}", file=self._file)
        self._file.flush()

    def write_summary(self, playback: Playback) -> None:
        """Write the task's footer, and the event counts and timing of the finished `playback`."""
        lines, stream = ["", *self._views.format_footer()], playback.input
        if early_exit := playback.early_exit:
            cost = f", after {format_metric('ops', early_exit['ops'])} operations" if early_exit.get("ops") else ""
            lines.append(f"Exited early at {early_exit['time_ms']:,.10g} ms{cost}")
        if (unused_count := stream.event_count - stream.binned_event_count) and not early_exit:
            lines.append(
                f"{unused_count:,} events were removed as noise, or were before data.start_ms or outside the crop."
            )
        lines.append(
            f"{playback.duration_ms / 1000:,.3f} s and {stream.event_count:,} events "
            f"took {playback.seconds:.3f} s on the "
            f"{playback.model.backend} backend: {playback.real_time_factor:,.1f}x real time"
        )
        print("\n".join(lines), file=self._file)


class JsonWriter:
    """Writes a single JSON object, with one line for each prediction.

    Args:
        file: The output stream.
        views: Converts the task's predictions to JSON records.
    """

    def __init__(self, file: IO[str], views: Views) -> None:
        self._file, self._views, self._separator = file, views, ""
        file.write('{\n  "predictions": [')

    def write_predictions(self, predictions: Sequence[Prediction]) -> None:
        """Append `predictions` to the JSON array."""
        for prediction in predictions:
            record = {"time_ms": prediction.time_ms, **self._views.build_record(prediction)}
            self._file.write(f"{self._separator}\n    {json.dumps(record)}")
            self._separator = ","

    def write_summary(self, playback: Playback) -> None:
        """Close the array, and complete the object with the event counts and timing of the finished `playback`."""
        summary = self._views.build_footer_record() | {
            **({"early_exit": playback.early_exit} if playback.early_exit else {}),
            "origin_us": playback.input.origin_us,
            "duration_ms": playback.duration_ms,
            "events": playback.input.event_count,
            "events_used": playback.input.binned_event_count,
            "backend": playback.model.backend,
            "seconds": playback.seconds,
            "real_time_factor": playback.real_time_factor,
        }
        print("\n  ]," + json.dumps(summary, indent=2).removeprefix("{"), file=self._file)

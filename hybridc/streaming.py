"""Streaming inference: timed predictions over a recording of any length."""

import copy
import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from hybridc.data import EventBatch
from hybridc.data.batching.binning import BinnedRecording
from hybridc.data.formats import Recording
from hybridc.data.manifest import Manifest
from hybridc.graph import Graph
from hybridc.model import Model
from hybridc.tasks import build_objective
from hybridc.tasks.classify.streams import stream_accuracy
from hybridc.tasks.objective import Prediction

__all__ = ["Playback", "stream_accuracy"]


def _iterate_prediction_steps(graph: Graph) -> Iterator[int]:
    """Yield, for each prediction of a stream, the number of input steps that precede it."""
    interval_ends = sorted(stop // graph.steps_per_frame for _, stop in graph.intervals)
    return (start + end for start in itertools.count(0, graph.frame_count) for end in interval_ends)


class Playback:
    """An iterable over a recording's input chunks, each paired with the predictions that it completes.

    Args:
        model: The model to run.
        recording: The recording, from `open_recording`.
        manifest: A run's manifest, which supplies `data.min_events` and `data.latest_start_ms` if the model's spec
            omits them.

    Attributes:
        early_exit: The time and operation count of the prediction that ended the stream early, if any.
        step_count: The number of input steps processed so far.
        seconds: The time spent on reading, binning and inference, excluding kernel compilation and the caller's work.
    """

    def __init__(self, model: Model, recording: Recording, manifest: Manifest | None = None) -> None:
        self.model, self._objective = model, build_objective(model)
        min_events = model.spec.data.min_events
        self.min_events = (manifest.min_events if manifest else 1) if min_events is None else min_events
        self.input = BinnedRecording(recording, model.spec, manifest.latest_start_us if manifest else None)
        self.early_exit: Mapping[str, object] | None = None
        self.step_count = 0
        self.seconds = 0.0

    @property
    def duration_ms(self) -> float:
        """The duration of the input processed so far."""
        return round(self.step_count * self.model.spec.input.dt_ms, 6)

    @property
    def real_time_factor(self) -> float:
        """The processed duration divided by the processing time; above 1 is faster than real time."""
        return self.duration_ms / 1000 / self.seconds

    def __iter__(self) -> Iterator[tuple[EventBatch, list[Prediction]]]:
        model, spec = self.model, self.model.spec
        model.step(EventBatch.from_events([[]], spec))  # Compile the kernels before timing starts.
        prediction_steps, state, prediction_count = _iterate_prediction_steps(model.graph), None, 0
        self.step_count, self.early_exit = 0, None
        self.seconds, resume_time = 0.0, time.perf_counter()
        self._cumulative_counts = np.zeros(spec.input.steps + 1, np.int64)
        for chunk in self.input:
            # Cumulative event counts by step, from one window before the chunk to the chunk's end.
            previous_counts = self._cumulative_counts[-spec.input.steps - 1 :]
            self._cumulative_counts = np.append(previous_counts, previous_counts[-1] + chunk.offsets[1:])
            outputs, state = model.step(chunk, state, reuse=True)
            decoded_outputs = self._objective.decode_outputs(outputs[0])
            predictions = [
                self._build_prediction(values, step)
                for values, step in zip(decoded_outputs, prediction_steps, strict=False)
            ]
            start_step, self.step_count = self.step_count, state.steps // model.graph.steps_per_frame
            self.seconds += time.perf_counter() - resume_time
            for index, prediction in enumerate(predictions):
                if self._objective.should_exit_early(prediction):
                    output_count = prediction_count + index + 1
                    self.early_exit = self._objective.build_exit_record(prediction, output_count, copy.copy(self.input))
                    final_prediction = replace(prediction, is_final=True)
                    yield chunk.window(0, prediction.step - start_step), [*predictions[:index], final_prediction]
                    return
            prediction_count += len(predictions)
            yield chunk, predictions
            resume_time = time.perf_counter()

    def _build_prediction(self, values: np.ndarray, step: int) -> Prediction:
        spec = self.model.spec
        time_ms = round(spec.data.start_ms + step * spec.input.dt_ms, 6)
        event_count = self._count_window_events(step)
        return self._objective.prediction_class(step, time_ms, event_count, values, self.input.placement)

    def _count_window_events(self, step: int) -> int:
        """Return the event count of the window up to `step`, or 0 if it is below the prorated `min_events`."""
        window_length = self.model.spec.input.steps
        end, elapsed_steps = step - self.step_count + window_length, (step - 1) % window_length + 1
        event_count = int(self._cumulative_counts[end] - self._cumulative_counts[end - elapsed_steps])
        return max(event_count, 1) if event_count * window_length >= self.min_events * elapsed_steps else 0

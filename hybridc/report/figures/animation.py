"""A streaming GIF writer that shows a network's input events with its latest prediction."""

from collections import deque
from collections.abc import Sequence
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image

from hybridc.data import EventBatch
from hybridc.data.transforms.spatial import get_input_shape
from hybridc.display.canvas import Canvas
from hybridc.tasks.objective import Prediction
from hybridc.tasks.views import Views

FRAME_DURATION_MS = 40
LAST_FRAME_DURATION_MS = 1200
MIN_FRAMES_PER_SAMPLE = 10
GIF_TRAILER = b";"


class Animation:
    """Writes a GIF frame by frame, in real time, or more slowly if a sample would have under `MIN_FRAMES_PER_SAMPLE`.

    Args:
        file: The binary output stream.
        views: Provides the spec, and draws the predictions.
    """

    def __init__(self, file: IO[bytes], views: Views) -> None:
        self._file, self._views, spec = file, views, views.spec
        self._counts = np.zeros(get_input_shape(spec), np.int64)
        if spec.task.label_applies_to_all_outputs:
            real_time_steps = round(FRAME_DURATION_MS / spec.input.dt_ms)
            self._steps_per_frame = max(1, min(spec.input.steps // MIN_FRAMES_PER_SAMPLE, real_time_steps))
        else:  # a prediction is valid only at the end of its window, so each frame covers one window
            self._steps_per_frame = spec.input.steps
        self._step = 0
        self._latest_prediction: Prediction | None = None
        self._buffered_frame: Image.Image | None = None  # written one frame late: the last has a longer duration

    def add_chunk(self, chunk: EventBatch, predictions: Sequence[Prediction]) -> None:
        """Accumulate the next steps of the stream, and render each frame that they complete.

        Args:
            chunk: Events of shape (1, steps, channels, height, width).
            predictions: The predictions that the model made during `chunk`, in temporal order.
        """
        start_step, end_step, pending_predictions = self._step, self._step + chunk.shape[1], deque(predictions)
        while self._step < end_step:
            stop_step = min(end_step, self._step + self._steps_per_frame - self._step % self._steps_per_frame)
            cells = chunk.cells[chunk.offsets[self._step - start_step] : chunk.offsets[stop_step - start_step]]
            np.add.at(self._counts.reshape(-1), cells, 1)
            self._step = stop_step
            while pending_predictions and pending_predictions[0].step <= stop_step:
                self._latest_prediction = pending_predictions.popleft()
            if stop_step % self._steps_per_frame == 0:
                self._render_frame()

    def write_final_frame(self) -> None:
        """Render the remaining steps, if any, and terminate the GIF."""
        if self._step % self._steps_per_frame:
            self._render_frame()
        self._write_buffered_frame(LAST_FRAME_DURATION_MS)
        self._file.write(GIF_TRAILER)

    def _render_frame(self) -> None:
        spec = self._views.spec
        canvas = Canvas(self._counts, (spec.data.start_ms + self._step * spec.input.dt_ms) / 1000)
        if self._latest_prediction:
            self._views.draw_prediction(canvas, self._latest_prediction)
        self._counts[:] = 0
        if self._buffered_frame is None:
            self._file.writelines(GifImagePlugin.getheader(canvas.image.copy(), info={"loop": 0})[0])
        self._write_buffered_frame(FRAME_DURATION_MS)
        self._buffered_frame = canvas.image

    def _write_buffered_frame(self, duration_ms: int) -> None:
        if self._buffered_frame is not None:
            blocks = GifImagePlugin.getdata(self._buffered_frame, duration=duration_ms)
            self._file.writelines(blocks)
            blocks.clear()  # Pillow references this list until the next garbage collection

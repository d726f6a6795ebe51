"""Presents the results of a classifier."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich.table import Table

from hybridc.display.canvas import Canvas, truncate_text
from hybridc.display.numbers import build_numeric_table, format_metric
from hybridc.spec import Spec
from hybridc.tasks.records import JsonObject, Metrics
from hybridc.tasks.views import Chart, Views

if TYPE_CHECKING:
    from hybridc.tasks.classify.objective import ClassPrediction

MAX_TABLE_CLASSES = 12  # the largest confusion matrix that fits in 80 columns
MAX_ANNOTATED_CLASSES = 20  # a larger confusion matrix is plotted without names and counts


class ClassifyViews(Views["ClassPrediction"]):
    """Shows the confusion matrix of a split, and the class probabilities and overall class of a stream."""

    def __init__(self, spec: Spec, names: Sequence[str]) -> None:
        super().__init__(spec, names)
        self._event_count = 0
        self._probability_sum = np.zeros(len(names))  # each prediction is weighted by its event count

    def format_summary_rows(self, metrics: Metrics) -> dict[str, str]:
        first_correct_time = f"{format_metric('', metrics['first_right_ms']) or 'no'} ms"
        rows = super().format_summary_rows(metrics) | {"first correct output, on average": first_correct_time}
        if early_exit := metrics.get("early_exit"):
            accuracy = format_metric("accuracy", early_exit["accuracy"])
            rows[f"accuracy with early exit at {early_exit['confidence']:g}"] = accuracy
            rows["  samples that exit early"] = f"{100 * early_exit['exited_early']:.1f} %"
            rows["  latency, ms"] = format_metric("latency", early_exit["latency_ms"])
            rows["  operations"] = format_metric("ops", early_exit["ops"]) or "not counted"
        return rows

    def build_tables(self, metrics: Metrics) -> list[Table]:
        confusion, names = metrics["confusion"], self.names
        if len(confusion) <= MAX_TABLE_CLASSES:
            table = build_numeric_table("true \\ predicted", *map(str, range(len(confusion))))
            table.collapse_padding = True
            for index, (name, row) in enumerate(zip(names, confusion, strict=False)):
                table.add_row(name if name == str(index) else f"{index} {name}", *map(str, row))
            return [table]
        table = build_numeric_table("class", "samples", "correct", "most often confused with")
        table.caption = "--json prints the full confusion matrix"
        for index, (name, row) in enumerate(zip(names, confusion, strict=False)):
            errors = ((row[column], names[column]) for column in range(len(names)) if column != index)
            error_count, confused_name = max(errors)
            most_common_error = f"{confused_name} ({error_count})" if error_count else ""
            table.add_row(name, str(sum(row)), str(row[index]), most_common_error)
        return [table]

    def build_charts(self, metrics: Metrics) -> list[Chart]:
        from hybridc.display import plots

        confusion = np.array(metrics["confusion"])
        with plots.create_axes(height=3.8) as axes:
            axes.imshow(confusion, cmap="Blues", interpolation="none", vmin=0)
            if len(confusion) <= MAX_ANNOTATED_CLASSES:
                ticks = [name[:14] for name in self.names]
                axes.set_xticks(range(len(ticks)), ticks, rotation=90 if max(map(len, ticks)) > 2 else 0)
                axes.set_yticks(range(len(ticks)), ticks)
                for row, column in zip(*confusion.nonzero(), strict=True):
                    color = "white" if confusion[row, column] > confusion.max() / 2 else "black"
                    axes.text(column, row, confusion[row, column], ha="center", va="center", color=color, fontsize=7)
            axes.set(xlabel="predicted", ylabel="true")
            return [Chart("Confusion matrix", plots.render_svg(axes))]

    def format_header(self) -> str:
        return "probability  class"

    def build_record(self, prediction: "ClassPrediction") -> JsonObject:
        probabilities = prediction.probabilities.astype(float)
        if prediction.is_final:  # an early exit determines the overall class, regardless of previous predictions
            self._event_count, self._probability_sum = 0, np.zeros(len(self.names))
        self._event_count += prediction.event_count
        self._probability_sum += prediction.event_count * probabilities
        top_class = self._describe_top_class(probabilities, prediction.event_count)
        return top_class | {"probabilities": probabilities.round(6).tolist()}

    def format_record(self, record: JsonObject) -> list[str]:
        if record["label"] is None:
            return [f"{'':>11}  (no events)"]
        return [f"{record['confidence']:>11.1%}  {record['class']}"]

    def build_footer_record(self) -> JsonObject:
        mean_probabilities = self._probability_sum / max(self._event_count, 1)
        return {"classes": self.names, "overall": self._describe_top_class(mean_probabilities, self._event_count)}

    def format_footer(self) -> list[str]:
        if not self._event_count:
            return ["Overall: no class, because every window has too few events"]
        top_class = self.build_footer_record()["overall"]
        return [f"Overall: {top_class['class']}, at a mean probability of {top_class['confidence']:.1%}"]

    def format_stream_notes(self, step_count: int) -> list[str]:
        if step_count <= self.spec.input.steps or self.spec.data.augment.join:
            return []
        return [
            "This run was trained only on the start of each sample. For streams, train with data.augment.join: 0.5."
        ]

    def draw_prediction(self, canvas: Canvas, prediction: "ClassPrediction") -> None:
        if prediction.label is not None:
            confidence = float(prediction.probabilities.max())
            canvas.draw_bar(confidence)
            canvas.draw_caption(f"{truncate_text(self.names[prediction.label])} ({confidence:.0%})")

    def _describe_top_class(self, probabilities: np.ndarray, event_count: int) -> JsonObject:
        if not event_count:
            return {"class": None, "label": None, "confidence": None}
        label = int(probabilities.argmax())
        return {"class": self.names[label], "label": label, "confidence": round(float(probabilities[label]), 6)}

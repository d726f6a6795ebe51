"""Presents the results of a regressor."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from rich.table import Table

from hybridc.data import Split
from hybridc.display.canvas import Canvas, truncate_text
from hybridc.display.numbers import build_numeric_table, format_metric
from hybridc.model import Model
from hybridc.tasks.records import JsonObject, Metrics
from hybridc.tasks.regress import Regress
from hybridc.tasks.regress.labels import PIXEL_CENTER, to_label_units
from hybridc.tasks.views import Chart, Views

if TYPE_CHECKING:
    from hybridc.tasks.objective import Prediction

MAX_PLOTTED_SAMPLES = 256
MAX_PLOTTED_OUTPUTS = 6
OPTIONAL_METRIC_LABELS = {"distance": "mean distance, pixels", "baseline_mae": "MAE of the training mean"}


class RegressViews(Views["Prediction"]):
    """Shows per-output errors and scatter plots of a split, and the outputs of a stream in the units of the labels."""

    task: Regress

    def format_summary_rows(self, metrics: Metrics) -> dict[str, str]:
        optional_rows = {
            label: format_metric(name, metrics[name])
            for name, label in OPTIONAL_METRIC_LABELS.items()
            if name in metrics
        }
        return super().format_summary_rows(metrics) | optional_rows

    def build_tables(self, metrics: Metrics) -> list[Table]:
        table = build_numeric_table("output", "MAE")
        for name, mae in zip(self.names, metrics["output_mae"], strict=True):
            table.add_row(name, format_metric("mae", mae))
        return [table] if len(self.names) > 1 else []

    @torch.no_grad()
    def build_sample_charts(self, model: Model, split: Split) -> list[Chart]:
        from hybridc.display import plots

        indices = np.unique(np.linspace(0, len(split) - 1, MAX_PLOTTED_SAMPLES).astype(int))
        batches = np.array_split(indices, -(-len(indices) // self.spec.train.batch_size))
        outputs = torch.cat([model(split.batch(batch_indices)) for batch_indices in batches]).numpy()
        predictions = to_label_units(outputs, split.get_placement(indices), self.task.position_pairs)
        charts = []
        for output_index, name in enumerate(self.names[:MAX_PLOTTED_OUTPUTS]):
            with plots.create_axes() as axes:
                targets = split.labels[indices, output_index]
                target_range = [targets.min(), targets.max()]
                axes.plot(target_range, target_range, color=plots.MUTED_COLOR, linewidth=1)
                axes.plot(targets, predictions[:, output_index], ".", color=plots.ACCENT_COLOR, markersize=4)
                axes.set(xlabel="true", ylabel="predicted")
                charts.append(Chart(f"Output {name} on validation samples", plots.render_svg(axes)))
        return charts

    def format_header(self) -> str:
        return "  ".join(f"{truncate_text(name, 11):>11}" for name in self.names)

    def build_record(self, prediction: "Prediction") -> JsonObject:
        if not prediction.event_count:
            return {"values": None}
        values = to_label_units(prediction.values[None], prediction.placement, self.task.position_pairs)[0]
        return {"values": [float(f"{value:.7g}") for value in values]}

    def format_record(self, record: JsonObject) -> list[str]:
        return ["  ".join(f"{value:>11.5g}" for value in record["values"]) if record["values"] else "(no events)"]

    def build_footer_record(self) -> JsonObject:
        return {"outputs": self.names}

    def draw_prediction(self, canvas: Canvas, prediction: "Prediction") -> None:
        if values := self.build_record(prediction)["values"]:
            canvas.draw_caption(truncate_text(", ".join(f"{value:.4g}" for value in values), 26))
            for x_index, y_index in self.task.position_pairs:
                canvas.draw_cross(prediction.values[x_index] + PIXEL_CENTER, prediction.values[y_index] + PIXEL_CENTER)

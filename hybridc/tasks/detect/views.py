"""Presents the results of a detector."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from rich.console import Group
from rich.table import Table
from rich.text import Text

from hybridc.data import Split
from hybridc.display.canvas import Canvas, truncate_text
from hybridc.display.numbers import build_numeric_table, format_metric, format_shape
from hybridc.graph import Graph, analyze_graph
from hybridc.model import Model
from hybridc.spec import Spec
from hybridc.tasks.detect.labels import NO_BOX
from hybridc.tasks.records import JsonObject, Metrics
from hybridc.tasks.views import Chart, Views

if TYPE_CHECKING:
    from hybridc.tasks.detect.objective import BoxPrediction

MAX_PLOTTED_WINDOWS = 6


class DetectViews(Views["BoxPrediction"]):
    """Shows the per-class average precision and example windows of a split, and the detections of a stream."""

    def __init__(self, spec: Spec, names: Sequence[str]) -> None:
        super().__init__(spec, names)
        self._prediction_count = 0
        self._box_count = 0

    def format_training_notes(self, preparation: Metrics) -> list[str]:
        priors = preparation["priors"]
        summary = f"Priors ({priors['method']}) match {priors['matched']:.1%} of the boxes"
        return [summary, *_format_oversize_warning(priors)]

    def format_summary_rows(self, metrics: Metrics) -> dict[str, str]:
        rows = super().format_summary_rows(metrics)
        if "scored_windows" in metrics:
            rows["windows that the protocol scores"] = f"{metrics['scored_windows']:,}"
        return rows

    def build_tables(self, metrics: Metrics) -> list[Table]:
        table = build_numeric_table("class", "VOC AP")
        for name, ap in zip(self.names, metrics["class_ap"], strict=True):
            table.add_row(name, "no boxes" if ap is None else format_metric("map", ap))
        return [table]

    def build_charts(self, metrics: Metrics) -> list[Chart]:
        from hybridc.display import plots

        ap_by_class = {name: ap for name, ap in zip(self.names, metrics["class_ap"], strict=True) if ap is not None}
        return [Chart("Average precision", plots.plot_bars(ap_by_class, "VOC AP"))]

    @torch.no_grad()
    def build_sample_charts(self, model: Model, split: Split) -> list[Chart]:
        from hybridc.display import plots

        indices = np.unique(np.linspace(0, len(split) - 1, MAX_PLOTTED_WINDOWS).astype(int))
        x, targets = split.build_labeled_batch(indices)
        event_counts = [x.select([index]).to_dense()[0].sum(0).numpy() for index in range(len(x))]
        with plots.create_frame_grid(event_counts) as (figure, panels):
            for axes, target_rows, output in zip(panels, targets, model(x), strict=True):
                for *corners, label in target_rows[target_rows[:, 4] != NO_BOX, :5].tolist():
                    plots.draw_box(axes, corners, self.names[int(label)][:14], predicted=False)
                for *corners, score, label in model.boxes(output).tolist():
                    plots.draw_box(axes, corners, f"{self.names[int(label)][:14]} {score:.0%}", predicted=True)
            caption = "Validation windows: true boxes are dashed and labeled below, detections green and labeled above"
            return [Chart(caption, plots.render_svg(figure), wide=True)]

    def format_header(self) -> str:
        return "probability     x0     y0     x1     y1  class"

    def build_record(self, prediction: "BoxPrediction") -> JsonObject:
        boxes = [
            {
                "class": self.names[int(label)],
                "label": int(label),
                "confidence": round(score, 6),
                "box": [round(coordinate, 2) for coordinate in corners],
            }
            for *corners, score, label in prediction.boxes.tolist()
        ]
        self._prediction_count += 1
        self._box_count += len(boxes)
        return {"boxes": boxes}

    def format_record(self, record: JsonObject) -> list[str]:
        template = "{confidence:>11.1%}{:>7.1f}{:>7.1f}{:>7.1f}{:>7.1f}  {class}"
        return [template.format(*box["box"], **box) for box in record["boxes"]]

    def build_footer_record(self) -> JsonObject:
        return {"classes": self.names}

    def format_footer(self) -> list[str]:
        return [f"{self._box_count:,} boxes in {self._prediction_count:,} predictions"]

    def draw_prediction(self, canvas: Canvas, prediction: "BoxPrediction") -> None:
        for *corners, score, label in prediction.values.tolist():
            canvas.draw_box(corners, f"{truncate_text(self.names[int(label)])} ({score:.0%})")


def format_priors_report(graph: Graph, tuned_priors: Metrics, ssd_priors: Metrics) -> Group:
    """Format the output of `hybridc priors`.

    Args:
        graph: The graph of a detector.
        tuned_priors: The `Priors` that the search selected, as a dict.
        ssd_priors: SSD's default `Priors`, as a dict.
    """
    size_table = build_numeric_table("map", "size", "receptive field", "s", "S", "ratio")
    for box_map, sizes in zip(analyze_graph(graph).maps, tuned_priors["sizes"], strict=True):
        geometry = format_shape(box_map.shape[1:]), format_shape(box_map.receptive_field)
        size_table.add_row(box_map.name, *geometry, *(f"{size:g}" for size in sizes))
    title = f"{tuned_priors['boxes']:,} training boxes"
    score_table = build_numeric_table(title, "matched", "mean best IoU", "paper's objective")
    for priors in (tuned_priors, ssd_priors):
        cells = f"{priors['matched']:.1%}", f"{priors['mean_iou']:.3f}", f"{priors['paper_objective']:.3f}"
        score_table.add_row(priors["method"], *cells)
    spec_snippet = f"To fix these sizes, add to the task section:\n  prior_sizes: {tuned_priors['sizes']}"
    return Group(size_table, score_table, Text("\n".join([*_format_oversize_warning(tuned_priors), spec_snippet])))


def _format_oversize_warning(priors: Metrics) -> list[str]:
    if not priors["too_large"]:
        return []
    return [
        f"{priors['too_large']:,} of {priors['boxes']:,} boxes are larger than every receptive field. "
        "Add a block to the head's last stack, or reduce input.size with data.fit: stretch."
    ]

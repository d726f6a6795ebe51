"""Base class for the presentation of a task's results in the terminal, in JSON, in reports and in animations."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rich.table import Table

from hybridc.display.numbers import format_metric, get_metric_label
from hybridc.spec import Spec
from hybridc.tasks.records import JsonObject, Metrics

if TYPE_CHECKING:
    from hybridc.data import Split
    from hybridc.display.canvas import Canvas
    from hybridc.model import Model
    from hybridc.tasks.objective import Prediction


class Chart(NamedTuple):
    """A figure of an HTML report.

    Attributes:
        caption: Text above the figure.
        svg: SVG source from `hybridc.display.plots`.
        wide: Whether the figure spans the full width of the page.
    """

    caption: str
    svg: str
    wide: bool = False


class Views[PredictionT: "Prediction"]:
    """Presents the results of a task. The defaults work for any task, and a subclass overrides them as needed.

    For a stream, one instance receives all predictions in order, so it may accumulate totals for the footer.

    Args:
        spec: The spec of the run.
        names: Names of the run's classes or outputs.
    """

    def __init__(self, spec: Spec, names: Sequence[str]) -> None:
        self.spec = spec
        self.names = list(names)
        self.task = spec.task

    # The `train` and `eval` commands

    def format_training_notes(self, preparation: Metrics) -> list[str]:
        """Return the lines to print before the first epoch.

        Args:
            preparation: The return value of `Objective.prepare_model`.
        """
        return []

    def format_summary_rows(self, metrics: Metrics) -> dict[str, str]:
        """Return the rows of the summary table, as formatted values by label.

        Args:
            metrics: The metrics of a split.
        """
        metric_names = [*self.task.scores, *(plugin.kind for plugin in self.spec.train.metrics)]
        return {get_metric_label(name): format_metric(name, metrics[name]) for name in metric_names}

    def build_tables(self, metrics: Metrics) -> list[Table]:
        """Return the tables to print after the summary.

        Args:
            metrics: The metrics of a split.
        """
        return []

    # The `report` command

    def build_charts(self, metrics: Metrics) -> list[Chart]:
        """Return the charts that need no data.

        Args:
            metrics: The stored validation metrics.
        """
        return []

    def build_sample_charts(self, model: "Model", split: "Split") -> list[Chart]:
        """Return charts of predictions on individual samples. Called only if the data is available.

        Args:
            model: The trained model.
            split: The validation samples.
        """
        return []

    # The `run` command

    def format_header(self) -> str:
        """Return the column headers for the lines of `format_record`."""
        return "values"

    def build_record(self, prediction: PredictionT) -> JsonObject:
        """Convert a prediction to JSON. The caller adds its time.

        Args:
            prediction: The next prediction of the stream.
        """
        return {"values": prediction.values.astype(float).round(6).tolist()}

    def format_record(self, record: JsonObject) -> list[str]:
        """Return the terminal lines of one prediction.

        Args:
            record: The return value of `build_record`.
        """
        return [str(record["values"])]

    def build_footer_record(self) -> JsonObject:
        """Return the JSON entries that follow the last prediction."""
        return {}

    def format_footer(self) -> list[str]:
        """Return the terminal lines that follow the last prediction."""
        return []

    def format_stream_notes(self, step_count: int) -> list[str]:
        """Return the notes to print to standard error after a stream.

        Args:
            step_count: Number of steps that the stream ran.
        """
        return []

    def draw_prediction(self, canvas: "Canvas", prediction: PredictionT) -> None:
        """Draw a prediction onto a frame of the GIF.

        Args:
            canvas: The frame, in input coordinates.
            prediction: The latest prediction at the time of the frame.
        """
        canvas.draw_caption(" ".join(f"{value:.3g}" for value in prediction.values.flat[:4]))


def build_views(spec: Spec, names: Sequence[str]) -> Views:
    """Instantiate the views of a spec's task.

    Args:
        spec: The spec of the run.
        names: Names of the run's classes or outputs.
    """
    return spec.task.load_component("views")(spec, names)

"""Human-readable formatting of metric names, metric values and shapes."""

from collections.abc import Sequence
from typing import SupportsFloat

from rich import box
from rich.table import Table

METRIC_LABELS = {
    "map": "VOC mAP",
    "coco_map": "COCO mAP",
    "mae": "MAE",
    "rmse": "RMSE",
    "ops": "operations",
    "synops": "synaptic operations",
    "macs": "multiply-adds",
    "bandwidth": "bandwidth, MEv/s",
    "bandwidth_mev_s": "bandwidth, MEv/s",
    "bandwidth_mb_s": "bandwidth, MB/s",
    "time_ms": "time, ms",
    "latency": "latency, ms",
    "energy_uj": "energy, µJ",
}
COUNT_METRICS = {"ops", "synops", "macs", "parameters", "neurons", "state_size", "weight_bytes", "state_bytes"}


def get_metric_label(name: str) -> str:
    """Return the display label of the metric `name`, with its unit."""
    if name.startswith("test_"):
        return f"test {get_metric_label(name.removeprefix('test_'))}"
    return METRIC_LABELS.get(name, name.replace("_", " "))


def format_metric(name: str, value: object) -> str:
    """Format a value for display.

    Args:
        name: The metric, which selects the format: a percentage for accuracies, an SI prefix for counts. Any other
            name, including an empty one, gives three significant digits.
        value: A number, or any other spec value. None gives an empty string.
    """
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, SupportsFloat):
        return str(value)
    if name.endswith("accuracy"):
        return f"{100 * float(value):.2f} %"
    if name in ("map", "test_map", "coco_map"):
        return f"{float(value):.3f}"
    if name in COUNT_METRICS:
        for factor, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if float(value) >= 0.9995 * factor:
                return f"{float(value) / factor:.3g} {prefix}"
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 999.5 or abs(value) >= 1e6 else f"{value:.0f}"
    return str(value)


def format_shape(shape: Sequence[float]) -> str:
    """Format `shape` as in 2×34×34."""
    return "×".join(map(str, shape))


def build_numeric_table(label_heading: str, *numeric_headings: str) -> Table:
    """Return an empty terminal table.

    Args:
        label_heading: The heading of the first column, which is left-aligned.
        *numeric_headings: The headings of the right-aligned columns.
    """
    table = Table(label_heading, box=box.SIMPLE_HEAD)
    for heading in numeric_headings:
        table.add_column(heading, justify="right")
    return table

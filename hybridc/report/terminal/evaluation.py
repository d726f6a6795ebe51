"""Terminal output of `hybridc eval`."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from hybridc.display.numbers import build_numeric_table, format_metric, get_metric_label
from hybridc.runs import Run
from hybridc.tasks.views import Metrics, build_views

PER_SAMPLE_METRICS = ("loss", "synops", "macs", "ops", "bandwidth_mev_s", "bandwidth_mb_s")


def build_evaluation_tables(run: Run, metrics: Metrics) -> Group:
    """Return the tables of scores, costs and firing rates, followed by the evaluation's notes.

    Args:
        run: The evaluated run.
        metrics: The result of `evaluate`.
    """
    views = build_views(run.spec, run.class_names)
    rows = views.format_summary_rows(metrics)
    rows = rows | {get_metric_label(name): format_metric(name, metrics[name]) for name in PER_SAMPLE_METRICS}
    rows[f"energy at {metrics['pj_per_op']:g} pJ per operation"] = f"{format_metric('', metrics['energy_uj'])} µJ"
    rows["events outside the time window"] = f"{100 * metrics['left_out']:.1f} %"
    summary_table = build_numeric_table(f"{metrics['samples']:,} {metrics['split']} samples", "per sample")
    for row in rows.items():
        summary_table.add_row(*row)
    rate_table = build_numeric_table("layer", "spikes per neuron and step")
    for name, rate in metrics["rates"].items():
        rate_table.add_row(name, f"{rate:.4f}")
    tables = [summary_table, rate_table, *views.build_tables(metrics)]
    if len(metrics.get("over_time", ())) > 1 or "ann" in metrics:
        tables.append(_build_output_table(metrics, run.spec.task.metric))
    return Group(*tables, *map(Text, metrics["notes"]))


def _build_output_table(metrics: Metrics, score_name: str) -> Table:
    """Tabulate the score and the operation count at each output interval, also for the source ANN of a conversion."""
    outputs_by_prefix = {"": metrics["over_time"]} | ({"ANN ": metrics["ann"]["over_time"]} if "ann" in metrics else {})
    names = (score_name, "ops")
    headings = [prefix + get_metric_label(name) for prefix in outputs_by_prefix for name in names]
    table = build_numeric_table("output time, ms", *headings)
    for outputs in zip(*outputs_by_prefix.values(), strict=True):
        cells = (format_metric(name, output[name]) for output in outputs for name in names)
        table.add_row(f"{outputs[0]['time_ms']:g}", *cells)
    if (area_ratio := metrics.get("area_ratio")) is not None:
        table.caption = f"Ratio of the areas under {get_metric_label(score_name)} against time: {area_ratio:.3f}"
    return table

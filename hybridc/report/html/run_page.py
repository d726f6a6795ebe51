"""The HTML report of one run, or the comparison of several runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybridc.backends import to_dense
from hybridc.data import Data, Split
from hybridc.display import plots
from hybridc.display.numbers import format_metric, get_metric_label
from hybridc.errors import Diagnostic, HybridcError, InputError
from hybridc.graph import build_graph
from hybridc.graph.passes.delays import compute_delay_steps
from hybridc.migrations import Record
from hybridc.model import Model
from hybridc.neurons.neuron import compute_time_constant_ms
from hybridc.report.html.pages import Cell, validate_output_path, write_page
from hybridc.report.html.run_scores import ScoreTable
from hybridc.runs import Run, load, stored
from hybridc.runs.scoring import UNVERIFIED, get_validation_notes, select_evaluation_samples
from hybridc.spec import dump_spec
from hybridc.sweeping.results.directory import DEFINITION_FILE, REPORT_FILE
from hybridc.tasks.views import Chart, build_views
from hybridc.training.evaluation.run import evaluate, load_run_data
from hybridc.training.seeds import SUMMARY_FILE

DEFAULT_COMPARISON_PATH = Path("comparison.html")
SUMMARY_COLUMNS = ("loss", "ops", "synops", "macs", "bandwidth_mev_s", "parameters", "best_epoch", "seconds")
COST_METRICS = ("ops", "bandwidth_mev_s")
MAX_RASTER_NEURONS = 48


@dataclass(frozen=True)
class RunSection:
    """The part of the page that describes one run."""

    name: str
    id: str
    charts: list[Chart]
    parameter_rows: list[list[Cell]]
    spec_yaml: str
    notes: list[str]


def write_report(directories: Sequence[Path], output_path: Path | None = None, data: Path | None = None) -> Path:
    """Write the report of one or more runs, or rebuild the report of a sweep.

    Args:
        directories: Run directories and output directories of `train --seeds`, or a single sweep directory.
        output_path: The HTML file or its directory. Default: report.html in a single directory, else comparison.html.
        data: The dataset directory, if it differs from the runs' `data.path`.

    Returns:
        The path of the HTML file.
    """
    directories = list({directory.resolve(): directory for directory in directories}.values())
    output_path = output_path or (directories[0] / REPORT_FILE if len(directories) == 1 else DEFAULT_COMPARISON_PATH)
    output_path = output_path / REPORT_FILE if output_path.is_dir() else output_path
    validate_output_path(output_path)
    sweep_directories = [directory for directory in directories if (directory / DEFINITION_FILE).exists()]
    if sweep_directories and len(directories) > 1:
        remedy = "Pass it as the only directory, or pass runs from its trials/ directory."
        raise InputError(Diagnostic("expected a run directory, got a sweep directory", remedy, sweep_directories[0]))
    if sweep_directories:
        from hybridc.report.html.sweep_page import write_sweep_page
        from hybridc.sweeping import open_results

        write_sweep_page(open_results(sweep_directories[0]), output_path)
    else:
        _write_run_page(directories, output_path, data)
    return output_path


def _list_seed_directories(directory: Path) -> list[Path]:
    """Return the run directories in the output of `train --seeds`, and an empty list for any other `directory`."""
    return sorted(directory.glob("seed-*/")) if (directory / SUMMARY_FILE).exists() else []


def _get_display_names(directories: Sequence[Path]) -> list[str]:
    """Return the base names of `directories` if they are unique, and their paths otherwise."""
    names = [directory.resolve().name for directory in directories]
    return names if len(set(names)) == len(names) else [os.fspath(directory) for directory in directories]


def _write_run_page(directories: Sequence[Path], output_path: Path, data: Path | None) -> None:
    run_paths = [path for directory in directories for path in _list_seed_directories(directory) or [directory]]
    run_paths = list(dict.fromkeys(run_paths))
    runs = dict(zip(_get_display_names(run_paths), map(Run.open, run_paths), strict=True))
    metric, *other_metrics = sorted({run.spec.task.metric for run in runs.values()})
    if other_metrics:
        raise HybridcError(
            f"runs of different tasks cannot be compared: their scores are {metric} and {', '.join(other_metrics)}. "
            "Write a separate report for each task."
        )
    run_metrics = {name: run.metrics for name, run in runs.items()}
    for name, metrics in run_metrics.items():
        if not metrics["epochs"]:
            raise HybridcError(f"{name} was imported, and has no training to report. Score it with `hybridc eval`.")
    columns = (metric, *SUMMARY_COLUMNS)
    summaries: dict[str, Record] = {name: {**metrics, **metrics["validation"]} for name, metrics in run_metrics.items()}
    section_ids = {name: f"run-{index}" for index, name in enumerate(runs)}
    rows = [
        [Cell(name, link=f"#{section_ids[name]}"), *(Cell.from_value(summary[column], column) for column in columns)]
        for name, summary in summaries.items()
    ]
    points = [plots.ScatterPoint(name, f"#{section_ids[name]}", "run", summaries[name], {}) for name in runs]
    sections = [_build_run_section(name, section_ids[name], run, data) for name, run in runs.items()]
    scores = ScoreTable((metric, *COST_METRICS))
    for name, directory in zip(_get_display_names(directories), directories, strict=True):
        if seed_directories := _list_seed_directories(directory):
            scores.add_seed_means(name, directory, list(map(Run, seed_directories)))
    for name, run in runs.items():
        scores.add_test_score(name, run)
    histories = {name: metrics["history"] for name, metrics in run_metrics.items()}
    is_comparison = len(runs) > 1
    write_page(
        output_path,
        "runs.html",
        title=f"Comparison of {len(runs)} runs" if is_comparison else f"Run {next(iter(runs))}",
        headings=["run", *map(get_metric_label, columns)],
        rows=rows,
        cost_plots=[plots.plot_scatter(points, cost, metric) for cost in COST_METRICS if is_comparison],
        difference_rows=_build_difference_rows(list(runs.values())),
        curve_plots=[
            plots.plot_curves(_build_curves(histories, name), name) for name in (metric, "loss", *COST_METRICS)
        ],
        runs=sections,
        scores=scores,
    )


def _build_curves(histories: Mapping[str, Sequence[Record]], metric: str) -> list[plots.Curve]:
    """Return each run's validation curve; for a single run, its validation and training curves."""
    if len(histories) > 1:
        key = f"validation_{metric}"
        return [plots.Curve(name, [row[key] for row in history]) for name, history in histories.items()]
    (history,) = histories.values()
    return [
        plots.Curve(split, [row[f"{split}_{metric}"] for row in history], is_dashed=split == "train")
        for split in ("validation", "train")
        if f"{split}_{metric}" in history[0]
    ]


def _build_difference_rows(runs: list[Run]) -> list[list[Cell]]:
    """Return a row for each spec field in which `runs` differ, with its value in each run."""
    first_spec, *other_specs = (run.spec.model_dump(mode="json", by_alias=True) for run in runs)
    differences = [list(stored.iterate_differences(first_spec, spec)) for spec in other_specs]
    first_values = {path: value for spec_differences in differences for path, value, _ in spec_differences}
    changed_values = [{path: value for path, _, value in spec_differences} for spec_differences in differences]
    rows = []
    for path, first_value in first_values.items():
        values = [first_value, *(changes.get(path, first_value) for changes in changed_values)]
        rows.append([Cell(path), *(Cell(format_metric("", value)) for value in values)])
    return rows


def _build_run_section(name: str, section_id: str, run: Run, data: Path | None) -> RunSection:
    validation_metrics, views = run.metrics["validation"], build_views(run.spec, run.class_names)
    rate_plot = plots.plot_bars(validation_metrics["rates"], "spikes per neuron and step")
    charts = [Chart("Firing rates", rate_plot), *views.build_charts(validation_metrics)]
    notes = get_validation_notes(run.manifest)
    try:
        dataset, model = load_run_data(run, data), load(run)
        split, notes = dataset.validation, notes + _get_test_notes(run, dataset)
        if run.spec.task.label_applies_to_all_outputs and (len(model.graph.intervals) > 1 or run.spec.convert):
            charts += _build_output_charts(run, data)
        charts += [*views.build_sample_charts(model, split), _build_raster_chart(model, split)]
    except HybridcError as error:
        charts.append(Chart(f"No spike raster: {error}", "", wide=True))
    return RunSection(name, section_id, charts, _build_parameter_rows(run), dump_spec(run.spec), notes)


def _get_test_notes(run: Run, dataset: Data) -> list[str]:
    """Return the note that `eval` prints if the test score of `run` is unverified."""
    try:
        samples = select_evaluation_samples(run, dataset, "test", other_data=False)
    except InputError:  # `eval` rejects a split without unseen samples
        return []
    return samples.notes[:1] if samples.split == UNVERIFIED else []


def _build_parameter_rows(run: Run) -> list[list[Cell]]:
    """Return the minimum, mean and maximum of each neuron parameter and learned delay. Decays become time constants."""
    weights, graph, rows = run.read_weights(), build_graph(run.spec), []
    for layer in graph.backbone.layers:
        for parameter in layer.neuron.used_parameters:
            tensor = weights[f"backbone.layers.{layer.name}.{parameter.name}"]
            label, values = parameter.name, [float(value) for value in (tensor.min(), tensor.mean(), tensor.max())]
            if parameter.is_decay:
                label += ", time constant in ms"
                values = [compute_time_constant_ms(decay, graph.dt_ms) for decay in values]
            rows.append([Cell(layer.name), Cell(label), *map(Cell.from_value, values)])
        for index, edge in enumerate(layer.edges):
            if edge.learn:
                delays = compute_delay_steps(edge, weights[f"backbone.layers.{layer.name}.delays.{index}"])
                values = [float(value) for value in (delays.min(), delays.mean(), delays.max())]
                rows.append(
                    [Cell(layer.name), Cell(f"delay from {edge.source}, in steps"), *map(Cell.from_value, values)]
                )
    return rows


def _build_output_charts(run: Run, data: Path | None) -> list[Chart]:
    """Plot the validation score at each output interval against time and against the operation count."""
    metrics, metric = evaluate(run, data, split="validation"), run.spec.task.metric
    networks = {"converted": metrics["over_time"]} | ({"ANN": metrics["ann"]["over_time"]} if "ann" in metrics else {})
    ratio_text = f"; the ratio of the areas is {metrics['area_ratio']:.3f}" if metrics.get("area_ratio") else ""
    label = get_metric_label(metric)
    label = label[0].upper() + label[1:]
    return [
        Chart(f"{label} against time{ratio_text}", plots.plot_output_metrics(networks, "time_ms", metric)),
        Chart(f"{label} against operations", plots.plot_output_metrics(networks, "ops", metric)),
    ]


def _build_raster_chart(model: Model, split: Split) -> Chart:
    batch = split.batch([0])
    layer_outputs = {"input": to_dense(model.backbone.preprocess_input(batch)), **model.backbone.raster(batch)}
    rasters = {}
    for name, spikes in layer_outputs.items():
        activity = spikes[0].flatten(1).numpy()  # (steps, neurons)
        active_indices = np.flatnonzero(activity.any(axis=0))
        positions = np.linspace(0, len(active_indices) - 1, min(len(active_indices), MAX_RASTER_NEURONS))
        neuron_indices = active_indices[positions.astype(int)]
        rasters[name] = activity[:, neuron_indices] if len(neuron_indices) else activity[:, :1]
    caption = f"Spike raster of a validation sample: up to {MAX_RASTER_NEURONS} evenly spaced active neurons per layer"
    return Chart(caption, plots.plot_raster(rasters, model.graph.dt_ms), wide=True)

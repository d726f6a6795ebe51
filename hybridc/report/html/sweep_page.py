"""The HTML report of a sweep."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from hybridc.display import plots
from hybridc.display.numbers import format_metric, get_metric_label
from hybridc.report.html.pages import Cell, write_page
from hybridc.report.terminal.sweep_summary import (
    describe_measurement,
    format_estimate,
    format_tied_trials,
    format_trial_counts,
    get_stage_name,
    get_test_estimate,
    list_other_grid_points,
)
from hybridc.sweeping.config.schema import SweepSpec
from hybridc.sweeping.results.confidence import Estimate
from hybridc.sweeping.results.directory import Results
from hybridc.sweeping.results.importance import compute_importances
from hybridc.sweeping.results.pareto import Objectives, compute_pareto_front
from hybridc.sweeping.results.trials import TIME_LIMIT_PREFIX, Trial

MAX_COLORED_CURVES = 8
MAX_IMPORTANCE_BARS = 15
MAX_REJECTION_CAUSES = 30


@dataclass(frozen=True)
class TrialTable:
    """A table with one row for each trial."""

    headings: list[str]
    rows: list[list[Cell]]
    note: str


@dataclass(frozen=True)
class TrialDetails:
    """A collapsible element that shows the spec of one trial."""

    id: str
    summary: str
    tooltip: str
    run_directory: str | None
    spec_yaml: str


def write_sweep_page(results: Results, path: Path) -> None:
    """Write the report of a sweep.

    Args:
        results: The results of a running or finished sweep.
        path: The HTML file.
    """
    front, trials = results.front, results.trials
    finalists = results.finalists if results.retrained_trials else []
    rejection_counts = Counter(trial.cause for trial in results.rejected).most_common(MAX_REJECTION_CAUSES)
    write_page(
        path,
        "sweep.html",
        title=f"Sweep {results.sweep.name}",
        summary=format_trial_counts(results),
        configuration=_describe_config(results.sweep.config),
        score_label=get_metric_label(results.sweep.metric),
        finalists=_build_table(results, finalists, is_comparison=True),
        front=_build_table(results, front, is_comparison=True),
        grid=_build_table(results, list_other_grid_points(results), is_comparison=True),
        trials=_build_table(results, trials, is_comparison=False),
        front_numbers={trial.number for trial in front},
        front_plots=_plot_fronts(results) if front else [],
        importance_plots=_plot_importances(results),
        curve_plots=_plot_learning_curves(results),
        failure_rows=_build_failure_rows(results),
        rejection_rows=[[Cell.from_value(count), Cell(cause)] for cause, count in rejection_counts],
        trial_details=[_build_trial_details(results, trial) for trial in trials],
    )


def _build_table(results: Results, trials: list[Trial], *, is_comparison: bool) -> TrialTable:
    """Tabulate `trials`. With `is_comparison`, they must be complete and of one stage, and the rows list their ties."""
    tested_trials = results.tested_trials
    splits = results.list_scored_splits(trial for trial in trials if trial in tested_trials)
    rows = [_build_row(results, trial, splits, is_comparison=is_comparison) for trial in trials]
    return TrialTable(
        headings=[heading for row in rows[:1] for heading, _ in row],
        rows=[[cell for _, cell in row] for row in rows],
        note=describe_measurement(results, trials) if is_comparison and trials else "",
    )


def _build_row(results: Results, trial: Trial, splits: list[str], *, is_comparison: bool) -> list[tuple[str, Cell]]:
    """Return the heading and the cell of each column."""
    row = [("trial", _build_link_cell(trial)), ("state", Cell(trial.state))]
    for name in results.metric_names:
        row.append((get_metric_label(name), _build_estimate_cell(name, trial.get_estimate(name))))
    if is_comparison:
        row.insert(3, ("tied with", Cell(format_tied_trials(results, trial))))
    metric = results.sweep.metric
    for split in splits:
        estimate = get_test_estimate(results, trial, split)
        row.append((f"{split} {get_metric_label(metric)}", _build_estimate_cell(metric, estimate)))
    row += [(name, Cell.from_value(trial.values.get(name), name)) for name in results.parameter_names]
    counts = {"stage": trial.stage + 1} if results.sweep.full_stage and not is_comparison else {}
    counts |= {"samples": trial.sample_count, "epochs": trial.completed_epoch_count}
    row += [(name, Cell.from_value(count or None)) for name, count in counts.items()]
    return [*row, ("seconds", Cell.from_value(trial.training_seconds))]


def _build_estimate_cell(metric: str, estimate: Estimate | None) -> Cell:
    return Cell(format_estimate(metric, estimate), estimate.value if estimate else None)


def _build_link_cell(trial: Trial) -> Cell:
    return Cell(str(trial.number), trial.number, f"#trial-{trial.number}")


def _build_failure_rows(results: Results) -> list[list[Cell]]:
    return [
        [
            _build_link_cell(trial),
            Cell(f"{get_stage_name(results, trial.stage)} {trial.state}".strip()),
            Cell(trial.cause),
        ]
        for trial in results.trials + results.retrained_trials
        if trial.state in ("failed", "infeasible") or trial.cause.startswith(TIME_LIMIT_PREFIX)
    ]


def _describe_config(config: SweepSpec) -> str:
    sentences = [f"Objectives: {', '.join(f'{direction} {name}' for name, direction in config.objectives.items())}"]
    constraints = [
        f"{name} {operator} {limit:g}"
        for name, bound in config.constraints.items()
        for operator, limit in (("≥", bound.min), ("≤", bound.max))
        if limit is not None
    ]
    if constraints:
        sentences.append(f"Constraints: {', '.join(constraints)}")
    sentences.append(f"Sampler: {config.search.sampler}{', with ASHA' if config.search.asha else ''}")
    for number, stage in enumerate(config.search.stages, 1):
        settings = ", ".join(f"{path} = {value}" for path, value in stage.set.items()) or "no changes"
        sentences.append(f"Stage {number} trains with {settings}, and promotes {stage.keep:.0%} of its trials")
    return ". ".join(sentences) + "."


def _plot_fronts(results: Results) -> list[Markup]:
    """Plot the score against each cost metric and each other objective."""
    objectives, front, metric = results.sweep.config.objectives, results.front, results.sweep.metric
    front_numbers = {trial.number for trial in front}
    points = {
        trial.number: plots.ScatterPoint(
            str(trial.number),
            f"#trial-{trial.number}",
            "Pareto front" if trial.number in front_numbers else trial.state,
            trial.metrics,
            _get_intervals(trial) if trial.number in front_numbers else {},
        )
        for trial in results.stages[front[0].stage]
        if metric in trial.metrics
    }
    svgs = []
    for name in dict.fromkeys(["ops", "bandwidth", *objectives]):
        if name != metric:
            directions: Objectives = {metric: results.sweep.base.task.scores[metric], name: objectives.get(name, "min")}
            projected_front = [points[trial.number] for trial in compute_pareto_front(front, directions)]
            svgs.append(plots.plot_scatter(list(points.values()), name, metric, projected_front))
    return svgs


def _get_intervals(trial: Trial) -> dict[str, tuple[float, float]]:
    estimates = {name: trial.get_estimate(name) for name in trial.metrics}
    return {
        name: (estimate.low, estimate.high)
        for name, estimate in estimates.items()
        if estimate and estimate.low is not None and estimate.high is not None
    }


def _plot_importances(results: Results) -> list[Markup]:
    svgs = []
    for objective in results.sweep.config.objectives:
        if importances := compute_importances(results.stages[0], objective):
            axis_label = f"explained fraction of the variance in {get_metric_label(objective)}"
            svgs.append(plots.plot_bars(dict(list(importances.items())[:MAX_IMPORTANCE_BARS]), axis_label))
    return svgs


def _plot_learning_curves(results: Results) -> list[Markup]:
    colored_numbers = {trial.number for trial in results.front[:MAX_COLORED_CURVES]}
    trials = [trial for trial in results.trials if trial.curves]

    def build_curve(trial: Trial, metric: str) -> plots.Curve:
        name = f"trial {trial.number}" if trial.number in colored_numbers else None
        return plots.Curve(name, [epoch_metrics[metric] for epoch_metrics in trial.curves[0]])

    metrics = (results.sweep.metric, "ops") if trials else ()
    return [plots.plot_curves([build_curve(trial, metric) for trial in trials], metric) for metric in metrics]


def _build_trial_details(results: Results, trial: Trial) -> TrialDetails:
    scores = [
        f"{get_metric_label(name)} {format_estimate(name, trial.get_estimate(name))}"
        for name in results.sweep.config.objectives
        if name in trial.metrics
    ]
    summary = " · ".join([f"Trial {trial.number}, {trial.state}", *scores])
    tooltip = "\n".join([summary, *(f"{name}: {format_metric(name, value)}" for name, value in trial.values.items())])
    return TrialDetails(f"trial-{trial.number}", summary, tooltip, results.get_relative_run_path(trial), trial.spec)

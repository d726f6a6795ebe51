"""Terminal output of `hybridc sweep`: the live display, the final summary and the dry-run summary."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from hybridc.display.numbers import format_metric, get_metric_label
from hybridc.report.terminal.progress import ProgressDisplay
from hybridc.report.terminal.sweep_summary import (
    describe_measurement,
    format_estimate,
    format_tied_trials,
    format_trial_counts,
    get_stage_name,
    get_test_estimate,
    list_other_grid_points,
)
from hybridc.report.terminal.trial_tables import (
    VALUES_HEADING,
    TruncatedLine,
    build_table,
    build_values_table,
    format_sampled_values,
)
from hybridc.sweeping.dry_run import DryRun
from hybridc.sweeping.results.directory import BEST_SPEC_FILE, FINALISTS_FILE, REPORT_FILE, TRIALS_FILE, Results
from hybridc.sweeping.results.trials import INVALID_SPEC_PREFIX, Trial

STATE_STYLES = {"running": "cyan", "failed": "red", "infeasible": "yellow", "stopped": "dim", "queued": "dim"}
MAX_LIVE_ROWS = 10

type TrialKey = tuple[int | None, int]
"""A trial's number and stage."""


class SweepDisplay(ProgressDisplay):
    """Shows a live table of the Pareto front and the latest trials in a terminal, or else a line per finished trial."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self.results: Results | None = None
        self._live = Live(self, console=console, refresh_per_second=1, transient=True, redirect_stdout=False)
        self._reported_trials: set[TrialKey] = set()
        self._start_time = time.time()

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._live.stop()
        if exc_info[0] is KeyboardInterrupt and self.results:
            self.console.print(f"Stopped. {self.results.path} contains the finished trials; add --resume to continue.")

    def update_results(self, results: Results) -> None:
        """Display the current `results`. Pass this method as the `on_change` callback of a sweep."""
        finished_trials = {
            (trial.number, trial.stage): trial for stage in results.stages for trial in stage if not trial.is_active
        }
        if self.results is None:
            self._reported_trials = set(finished_trials)
            suffix = f", after {len(finished_trials)} finished trials" if finished_trials else ""
            self.console.print(f"Sweeping {results.sweep.name} into {results.path}{suffix}", soft_wrap=True)
        self.results = results
        for key, trial in finished_trials.items():
            if key not in self._reported_trials:
                self._reported_trials.add(key)
                if trial.state == "failed" or not self.console.is_terminal:
                    self.console.print(_format_log_line(results, trial), soft_wrap=True)

    def __rich__(self) -> RenderableType:
        active_tasks = [task for task in self.bars.tasks if task.visible and not task.finished]
        results = self.results
        if results is None or not results.trials:
            return self.bars.make_tasks_table(active_tasks) if active_tasks else Text("Starting…")
        objectives, front = list(results.sweep.config.objectives), results.front
        all_trials = results.trials + results.retrained_trials
        recent_trials = sorted(all_trials, key=lambda trial: (trial.is_active, trial.end_time))[::-1]
        running_trials = [trial for trial in recent_trials if trial.state == "running"]
        trials_by_priority = {(trial.number, trial.stage): trial for trial in [*running_trials, *front, *recent_trials]}
        table = build_table(["trial", "state", "epoch", *objectives], VALUES_HEADING)
        for trial in sorted(list(trials_by_priority.values())[:MAX_LIVE_ROWS], key=lambda trial: trial.number or 0):
            is_on_front = any(trial is member for member in front)
            table.add_row(
                str(trial.number),
                f"{get_stage_name(results, trial.stage)} {'front' if is_on_front else trial.state}".strip(),
                f"{trial.completed_epoch_count}/{trial.epochs_per_seed * results.sweep.get_seed_count(trial.stage)}",
                *_format_latest_metrics(trial, objectives),
                TruncatedLine(format_sampled_values(trial)),
                style="green" if is_on_front else STATE_STYLES.get(trial.state),
            )
        status = Text(f"{format_trial_counts(results)} {self._format_time_estimate(results)}")
        return Group(table, status, self.bars.make_tasks_table(active_tasks))

    def _format_time_estimate(self, results: Results) -> str:
        """Return the remaining time of the first stage, or the elapsed time if that cannot be estimated."""
        search, elapsed_seconds = results.sweep.config.search, time.time() - self._start_time
        timed_count = sum(trial.end_time > self._start_time for trial in results.stages[0])
        if not timed_count or (search.sampler == "grid" and not search.trials) or any(results.stages[1:]):
            return f"{timedelta(seconds=round(elapsed_seconds))} elapsed."
        remaining_count = search.trial_budget - sum(not trial.is_active for trial in results.stages[0])
        remaining_seconds = remaining_count * elapsed_seconds / timed_count
        if search.minutes:
            remaining_seconds = min(remaining_seconds, max(0, 60 * search.minutes - elapsed_seconds))
        scope = " in this stage" if results.stages[1:] else ""
        return f"About {timedelta(seconds=round(remaining_seconds))} left{scope}."


def _format_latest_metrics(trial: Trial, names: Sequence[str]) -> list[str]:
    """Format the final metrics of a finished trial, or those of the latest epoch of an active one."""
    metrics = {**(trial.curves[-1][-1] if trial.is_active and trial.curves else {}), **trial.metrics}
    return [format_metric(name, metrics.get(name)) for name in names]


def _format_log_line(results: Results, trial: Trial) -> str:
    objectives = list(results.sweep.config.objectives)
    values = _format_latest_metrics(trial, objectives)
    scores = [f"{name} {value}" for name, value in zip(objectives, values, strict=True) if value]
    cause = [f"({trial.cause})"] if trial.cause else []
    stage = [stage_name] if (stage_name := get_stage_name(results, trial.stage)) else []
    return "  ".join([f"trial {trial.number} {trial.state}", *stage, *scores, format_sampled_values(trial), *cause])


def build_sweep_summary(results: Results) -> Group:
    """Return the tables and notes that are printed after a sweep. `results` must have a best trial."""
    sections = _build_summary_section(results, "Pareto front, on validation data", results.front)
    if results.retrained_trials and results.finalists:
        sections += _build_summary_section(results, "Finalists, retrained", results.finalists)
    if grid_points := list_other_grid_points(results):
        sections += _build_summary_section(results, "Other points of the grid", grid_points, show_ties=False)
    cause_counts = Counter(trial.cause for trial in results.rejected if trial.cause.startswith(INVALID_SPEC_PREFIX))
    count_lines = [
        format_trial_counts(results),
        *(f"  {count} rejected as {cause}" for cause, count in cause_counts.most_common(3)),
    ]
    assert results.best
    file_names = [REPORT_FILE, TRIALS_FILE, *([FINALISTS_FILE] if results.retrained_trials else [])]
    path_lines = [
        f"{results.path} contains {', '.join(file_names)} and {BEST_SPEC_FILE}.",
        f"Next: hybridc eval {shlex.quote(str(results.get_run_directories(results.best)[0]))}",
    ]
    unwrapped_lines = [Text(line, no_wrap=True, overflow="ignore") for line in path_lines]
    return Group(*sections, Text("\n".join(count_lines)), *unwrapped_lines)


def _build_summary_section(
    results: Results, title: str, trials: list[Trial], *, show_ties: bool = True
) -> list[RenderableType]:
    objectives, metric = list(results.sweep.config.objectives), results.sweep.metric
    splits = results.list_scored_splits(trial for trial in trials if trial in results.tested_trials)
    table = build_table(["trial", *objectives, *(f"{split} {get_metric_label(metric)}" for split in splits)])
    for trial in trials:
        cells = [format_estimate(name, trial.get_estimate(name)) for name in objectives]
        cells += [format_estimate(metric, get_test_estimate(results, trial, split)) for split in splits]
        table.add_row(str(trial.number), *(cell.replace(" (", "\n(") for cell in cells))
    note = describe_measurement(results, trials)
    if show_ties and (ties := format_tied_trials(results, trials[0])):
        note += f" In {get_metric_label(metric)}, trial {trials[0].number} is statistically tied with {ties}."
    return [Text(title, style="bold"), table, build_values_table(trials), Text(f"{note}\n")]


def build_dry_run_summary(dry_run: DryRun) -> Group:
    """Return the table of example candidates and the time estimate of `dry_run`."""
    table = build_table(["state", "parameters"], VALUES_HEADING)
    for trial in dry_run.example_trials:
        table.add_row(
            "would train" if trial.is_active else trial.state,
            *_format_latest_metrics(trial, ["parameters"]),
            Text(format_sampled_values(trial) + (f"\n{trial.cause}" if trial.cause else "")),
            style=None if trial.is_active else "dim",
        )
    lines = [f"{dry_run.trial_count} trials; the compiler rejected {dry_run.rejected_fraction:.0%} of the candidates."]
    if dry_run.estimated_seconds is None:
        lines.append(f"No time estimate: {dry_run.note}.")
    else:
        duration = timedelta(seconds=round(dry_run.estimated_seconds))
        lines.append(
            f"Estimated time: about {duration} with {dry_run.concurrency} in parallel on this machine; {dry_run.note}."
        )
    return Group(table, Text("\n".join(lines)))

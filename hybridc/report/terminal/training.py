"""Terminal output of `hybridc train` and `hybridc convert`."""

from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console

from hybridc.data.inspection.summary import summarize_data
from hybridc.display.numbers import format_metric, get_metric_label
from hybridc.report.terminal.progress import ProgressDisplay
from hybridc.runs import Run
from hybridc.runs.scoring import get_validation_notes
from hybridc.tasks.views import build_views

if TYPE_CHECKING:
    from hybridc.training import Trainer
    from hybridc.training.records import Metrics


class TrainingDisplay(ProgressDisplay):
    """Prints a line after each epoch, and shows progress bars for the current epoch and for all epochs."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._overall_task = self.bars.add_task("all epochs", visible=False, start=False)
        self._run: Run | None = None
        self._completed_epoch_count = 0

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__(*exc_info)
        if exc_info[0] is KeyboardInterrupt and self._run:
            self.console.print(
                f"Stopped. {self._run.path} contains {self._completed_epoch_count} epochs; add --resume to continue.",
                soft_wrap=True,
            )

    def update_progress(self, activity: str, completed_count: int, total_count: int) -> None:
        super().update_progress(activity, completed_count, total_count)
        if activity == "training":
            self.bars.update(self._overall_task, completed=self._completed_epoch_count + completed_count / total_count)

    def report_epoch(self, run: Run, trainer: "Trainer") -> None:
        """Print a header on the first call for a run, and the latest epoch's metrics on each later call.

        Args:
            run: The run that is being trained.
            trainer: Provides the history. The first call precedes the first epoch.
        """
        self._completed_epoch_count, epoch_count = len(trainer.history), trainer.train_config.epochs
        if self._run != run:
            self._run = run
            self.bars.reset(self._overall_task, total=epoch_count, completed=self._completed_epoch_count, visible=True)
            self.console.print(_format_header(run, trainer), soft_wrap=True)
            return
        row, metric = trainer.history[-1], trainer.metric
        remaining_time = timedelta(seconds=round(row["seconds"] * (epoch_count - row["epoch"])))
        best_marker = "*" if trainer.best_epoch == row["epoch"] else " "
        self.console.print(
            f"epoch {row['epoch']:>{len(str(epoch_count))}}/{epoch_count}  loss {row['train_loss']:.3f}"
            f"  validation {format_metric(metric, row[f'validation_{metric}']):>8}{best_marker}"
            f" {format_metric('ops', row['validation_ops']):>7} ops  {row['seconds']:.1f} s  {remaining_time} left",
            soft_wrap=True,
        )


def _format_header(run: Run, trainer: "Trainer") -> str:
    data, model = trainer.data, trainer.model
    lines = [
        f"Training {trainer.spec.name} into {run.path}",
        *summarize_data(data),
        *_format_lineage(trainer),
        f"The time window excludes {data.train.unused_event_fraction:.1%} of the events.",
        f"Backend {model.backend}: {model.backend_reason}",
    ]
    lines += build_views(trainer.spec, data.class_names).format_training_notes(trainer.setup_info)
    if trainer.history:
        lines.append(f"Resuming after epoch {len(trainer.history)} of {trainer.train_config.epochs}")
    return "\n".join(lines)


def _format_lineage(trainer: "Trainer") -> list[str]:
    """Describe the effect of the source runs on the output layer and on the splits."""
    lines: list[str] = list(trainer.setup_info.get("transfer_notes", ()))
    seen_count = len(trainer.data.lineage.get_exposure("test").recordings)
    if seen_count and trainer.spec.data.split.exclude_inherited:
        lines.append(
            f"Source runs have seen {seen_count:,} recordings: "
            "test excludes them, and validation excludes those that were trained on."
        )
    return lines


def format_conversion_summary(source_run: Run, converted_run: Run) -> str:
    """Return the text that is printed after a conversion.

    Args:
        source_run: The ANN.
        converted_run: The spiking network that was converted from it.
    """
    comparison = f"; the ANN had {_format_score(source_run)}" if "validation" in source_run.metrics else ""
    lines = [f"Validation {_format_score(converted_run)}{comparison}.", *get_validation_notes(converted_run.manifest)]
    return "\n".join([*lines, f"Next: hybridc eval {converted_run.path}"])


def format_training_summary(run: Run) -> str:
    """Return the selected epoch, the validation score and the warnings of a finished `run`."""
    metrics = run.metrics
    lines = [f"Selected epoch {metrics['best_epoch']}: validation {_format_score(run)} per sample."]
    lines += get_validation_notes(run.manifest)
    if metrics["epochs"] < run.spec.train.epochs:
        lines.insert(0, f"Stopped early: the validation score did not improve for {run.spec.train.patience} epochs.")
    if metrics["over_budget"]:
        lines.append("Warning: this network is over its budget. Train for more epochs, or raise train.budget.")
    if metrics["at_chance"]:
        lines.append(
            f"Warning: on {metrics['validation']['samples']:,} validation samples, this is no better than chance."
            " Check the labels and the time window, train for more epochs, or change train.lr."
        )
    return "\n".join([*lines, f"Next: hybridc eval {run.path}"])


def format_seeds_summary(summary: "Metrics") -> str:
    """Return each seed's test metrics, and their means and standard errors.

    Args:
        summary: The result of `train_seeds`.
    """
    means, standard_errors = summary["mean"], summary["standard_error"]
    lines = [
        f"{run['folder']}: "
        + ", ".join(f"{get_metric_label(name)} {format_metric(name, run[name])}" for name in means)
        + " (no better than chance in validation)" * run["at_chance"]
        for run in summary["runs"]
    ]
    lines.append(f"Mean and its standard error over the seeds, on {summary['samples']:,} {summary['split']} samples:")
    for name, mean in means.items():
        error = standard_errors[name]
        lines.append(f"  {get_metric_label(name)} {format_metric(name, mean)} ± {format_metric(name, error)}")
    return "\n".join([*lines, *summary["notes"], f"The runs and seeds.json are in {summary['folder']}"])


def _format_score(run: Run) -> str:
    metrics, metric = run.metrics["validation"], run.spec.task.metric
    score, operations = format_metric(metric, metrics[metric]), format_metric("ops", metrics["ops"])
    return f"{get_metric_label(metric)} {score}, {operations} operations"

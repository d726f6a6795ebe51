"""The score table of a run report, with stored test scores and means over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hybridc.display.numbers import format_metric, get_metric_label
from hybridc.report.html.pages import Cell
from hybridc.runs import Run, stored
from hybridc.sweeping.results.confidence import aggregate_seed_metrics
from hybridc.sweeping.results.directory import TEST_SCORE_FILE
from hybridc.training.seeds import SUMMARY_FILE


@dataclass
class ScoreTable:
    """A table with one row for each split of a run or of a multi-seed directory."""

    metric_names: Sequence[str]
    rows: list[list[Cell]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def headings(self) -> list[str]:
        return ["run", "seeds", "split", "samples", *map(get_metric_label, self.metric_names)]

    def add_test_score(self, name: str, run: Run) -> None:
        """Add a row with the test score that a sweep stored, if there is one.

        Args:
            name: The row's label.
            run: The run whose directory may contain test.json.
        """
        if (run.path / TEST_SCORE_FILE).is_file():
            record = stored.read_json(run.path / TEST_SCORE_FILE)
            self._add_row(name, record.get("split", "test"), record["samples"], [record])
            self.notes += record.get("notes", ())

    def add_seed_means(self, name: str, directory: Path, runs: Sequence[Run]) -> None:
        """Add rows with the mean validation and test metrics over seeds.

        Args:
            name: The rows' label.
            directory: The output directory of `train --seeds`.
            runs: The runs in `directory`.
        """
        validation_metrics = [run.metrics["validation"] for run in runs]
        self._add_row(name, "validation", validation_metrics[0]["samples"], validation_metrics)
        summary = stored.read_json(directory / SUMMARY_FILE)
        if summary["runs"]:  # empty until all seeds are trained
            self._add_row(name, summary["split"], summary["samples"], summary["runs"])
            self.notes += summary.get("notes", ())

    def _add_row(self, name: str, split: str, sample_count: int, seed_metrics: Sequence[Mapping[str, float]]) -> None:
        means, standard_errors = aggregate_seed_metrics(
            [{metric: metrics[metric] for metric in self.metric_names} for metrics in seed_metrics]
        )
        row = [Cell(name), Cell.from_value(len(seed_metrics)), Cell(split), Cell.from_value(sample_count)]
        for metric, mean in means.items():
            error_text = f" ± {format_metric(metric, standard_errors[metric])}" if standard_errors else ""
            row.append(Cell(format_metric(metric, mean) + error_text, mean))
        self.rows.append(row)

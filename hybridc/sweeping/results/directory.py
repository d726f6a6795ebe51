"""The results in a sweep directory: its trials, its CSV tables and its best spec."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict

from hybridc.graph import load_spec
from hybridc.runs import Run, stored
from hybridc.runs.run import METRICS_FILE
from hybridc.runs.scoring import UNVERIFIED, get_validation_notes
from hybridc.spec import dump_spec
from hybridc.sweeping.config.load import Sweep
from hybridc.sweeping.config.schema import STATIC_METRICS
from hybridc.sweeping.results.confidence import Estimate, aggregate_seed_metrics, compute_estimate
from hybridc.sweeping.results.pareto import compute_costs, compute_pareto_front
from hybridc.sweeping.results.trials import Trial, TrialState

DEFINITION_FILE = "sweep.json"
JOURNAL_FILE = "study.log"
TRIALS_FILE = "trials.csv"
FINALISTS_FILE = "finalists.csv"
REJECTED_FILE = "rejected.csv"
BEST_SPEC_FILE = "best.yaml"
REPORT_FILE = "report.html"
SOURCE_RUN_DIRECTORY = "ann"
TEST_SCORE_FILE = "test.json"

DEFAULT_METRIC_COLUMNS = ("ops", "bandwidth", "parameters", "latency")


class HeldOutScore(NamedTuple):
    """A trial's score on the test split, as the mean over its seeds. `estimate` is None if it was not scored."""

    estimate: Estimate | None = None
    seed_error: float | None = None
    split: str = "test"
    """`test`, or `unverified` if the weights may have been trained on the test samples."""
    notes: tuple[str, ...] = ()


class FixedColumns(TypedDict):
    """The columns of trials.csv and finalists.csv whose names do not depend on the sweep's parameters and metrics."""

    trial: int | None
    state: TrialState
    stage: int
    """Starts at 1."""
    samples: int | None
    epochs: int
    seconds: float
    cpu_seconds: float
    run: str | None
    cause: str
    notes: str


@dataclass
class Results:
    """The trials of a sweep whose output directory is `path`."""

    sweep: Sweep
    path: Path
    stages: list[list[Trial]] = field(init=False)
    """The trials of each stage."""
    rejected: list[Trial] = field(default_factory=list)
    """The candidates that were rejected before training."""
    stop_reason: str = ""
    """Why the search ended before its trial budget was used."""

    def __post_init__(self) -> None:
        self.stages = [[] for _ in self.sweep.stages]
        self._final_spec_cache: dict[int | None, str] = {}  # by trial number

    def __repr__(self) -> str:
        return f"<{len(self.trials)} trials in {self.path}; best: {self.best}>"

    def __fspath__(self) -> str:
        return str(self.path)

    def add_trial(self, trial: Trial) -> None:
        """Append `trial` to its stage or to `rejected`. A missing `sample_count` is read from its run directory."""
        (self.rejected if trial.state == "rejected" else self.stages[trial.stage]).append(trial)
        if trial.is_trained and not trial.sample_count:
            run_directory = self.get_run_directories(trial)[0]
            if (run_directory / METRICS_FILE).is_file():
                trial.sample_count = Run(run_directory).metrics["validation"]["samples"]

    @property
    def search_stages(self) -> list[list[Trial]]:
        """The trials of each stage except the finalists' stage."""
        return self.stages[: self.sweep.full_stage + 1]

    @property
    def has_finalist_stage(self) -> bool:
        return len(self.stages) > len(self.search_stages)

    @property
    def trials(self) -> list[Trial]:
        """One trial for each candidate, from the last search stage that the candidate reached."""
        return list({trial.number: trial for stage in self.search_stages for trial in stage}.values())

    @property
    def retrained_trials(self) -> list[Trial]:
        """The trials of the finalists' stage, in any state."""
        return self.stages[-1] if self.has_finalist_stage else []

    @property
    def front(self) -> list[Trial]:
        """The Pareto front of the last search stage that has a finished trial."""
        stages = [stage for stage in self.search_stages if not all(trial.is_active for trial in stage)]
        return compute_pareto_front(stages[-1], self.sweep.config.objectives) if stages else []

    @property
    def finalists(self) -> list[Trial]:
        """The complete retrained trials, best first; or the Pareto front if the sweep has no finalists' stage."""
        if not self.has_finalist_stage:
            return self.front
        complete_trials = [trial for trial in self.retrained_trials if trial.state == "complete"]
        return sorted(complete_trials, key=lambda trial: compute_costs(trial.metrics, self.sweep.config.objectives))

    @property
    def tested_trials(self) -> list[Trial]:
        """The only trials that are scored on the test split: the finalists, or all points of a grid without them."""
        if self.sweep.config.search.sampler == "grid" and not self.has_finalist_stage:
            return [trial for trial in self.stages[-1] if trial.is_trained] or self.front
        return self.finalists

    @property
    def best(self) -> Trial | None:
        """The best trial by the first objective on validation data, excluding failed and infeasible finalists."""
        retrained_numbers = {trial.number for trial in self.retrained_trials if not trial.is_active}
        fallback_trials = [trial for trial in self.front if trial.number not in retrained_numbers]
        return next(iter(compute_pareto_front(self.finalists, self.sweep.config.objectives) or fallback_trials), None)

    @property
    def parameter_names(self) -> list[str]:
        """The dotted paths that were sampled for at least one candidate."""
        return list(dict.fromkeys(name for trial in self.stages[0] + self.rejected for name in trial.values))

    @property
    def metric_names(self) -> list[str]:
        """The metrics that tables list, starting with the objectives."""
        config = self.sweep.config
        names = [*config.objectives, self.sweep.metric, *DEFAULT_METRIC_COLUMNS, *config.constraints]
        return list(dict.fromkeys(names))

    def find_tied_trials(self, trial: Trial) -> list[Trial]:
        """Return the complete trials of the same stage whose score does not differ significantly from `trial`'s."""
        score = trial.get_estimate(self.sweep.metric)
        if trial.state != "complete" or score is None:
            return []
        peers = [peer for peer in self.stages[trial.stage] if peer.state == "complete" and peer is not trial]
        return [
            peer
            for peer in peers
            if (peer_score := peer.get_estimate(self.sweep.metric)) and not peer_score.is_distinguishable_from(score)
        ]

    def get_run_directories(self, trial: Trial, stage: int | None = None) -> list[Path]:
        """Return the run directory of each seed. The directories exist once the trial is complete or infeasible.

        Args:
            trial: Identifies the candidate.
            stage: The stage index. Default: `trial.stage`.
        """
        stage = trial.stage if stage is None else stage
        if stage > self.sweep.full_stage:
            name = f"finalists/{trial.number:03}"
        else:
            name = f"trials/{trial.number:03}" + (f"-stage{stage + 1}" if stage else "")
        seed_indices = range(self.sweep.get_seed_count(stage))
        return [self.path / (f"{name}-{seed_index}" if seed_index else name) for seed_index in seed_indices]

    def get_relative_run_path(self, trial: Trial) -> str | None:
        """Return the first run directory of `trial` relative to `path`, or None if the trial is not fully trained."""
        return self.get_run_directories(trial)[0].relative_to(self.path).as_posix() if trial.is_trained else None

    def read_test_score(self, trial: Trial) -> HeldOutScore:
        """Return the test score that the candidate of `trial` has as a finalist or as a grid point."""
        finalist = next((finalist for finalist in self.retrained_trials if finalist.number == trial.number), trial)
        paths = [directory / TEST_SCORE_FILE for directory in self.get_run_directories(finalist)]
        if not finalist.is_trained or not all(path.exists() for path in paths):
            return HeldOutScore()
        metric, records = self.sweep.metric, [stored.read_json(path) for path in paths]
        means, seed_errors = aggregate_seed_metrics([{metric: record[metric]} for record in records])
        sample_count, sampling_error = records[0]["samples"], finalist.sampling_errors.get(metric)
        if sampling_error is not None:
            sampling_error *= math.sqrt(finalist.sample_count / sample_count)
        estimate = compute_estimate(metric, means[metric], sample_count, sampling_error, seed_errors.get(metric))
        split = UNVERIFIED if any(record.get("split") == UNVERIFIED for record in records) else "test"
        notes = dict.fromkeys(note for record in records for note in record.get("notes", ()))
        return HeldOutScore(estimate, seed_errors.get(metric), split, tuple(notes))

    def read_validation_notes(self, trial: Trial) -> list[str]:
        """Return a note if the validation score of `trial` is unverified."""
        if not trial.is_trained:
            return []
        spec = trial.load_spec()
        has_source = spec.convert or spec.train.weights_from or spec.train.backbone_from or spec.train.teacher
        return get_validation_notes(Run(self.get_run_directories(trial)[0]).manifest) if has_source else []

    def list_scored_splits(self, trials: Iterable[Trial]) -> list[str]:
        """Return the distinct split names, `test` or `unverified`, of the test scores of `trials`."""
        return sorted({score.split for score in map(self.read_test_score, trials) if score.estimate})

    def _dump_final_spec(self, trial: Trial) -> str:
        """Return the YAML spec of `trial`'s candidate in the last stage, without `data.limit`. The result is cached."""
        if trial.number not in self._final_spec_cache:
            spec = self.sweep.build_stage_spec(self.sweep.build_candidate(trial.point), self.sweep.stages[-1])
            self._final_spec_cache[trial.number] = dump_spec(load_spec(spec, {"data.limit": None}))
        return self._final_spec_cache[trial.number]

    def write_tables(self) -> None:
        """Write trials.csv, finalists.csv, rejected.csv and best.yaml into the sweep directory."""
        sweep = self.sweep
        self._write_trial_table(TRIALS_FILE, self.trials, self.front, sweep.config.search.repeats)
        if finalists := self.retrained_trials:
            front = compute_pareto_front(finalists, sweep.config.objectives)
            self._write_trial_table(FINALISTS_FILE, finalists, front, sweep.get_seed_count(sweep.stages[-1]))
        if self.rejected:
            rows = [trial.values | {"cause": trial.cause} for trial in self.rejected]
            stored.write_csv(self.path / REJECTED_FILE, [*self.parameter_names, "cause"], rows)
        if best_trial := self.best:
            stored.write_text(self.path / BEST_SPEC_FILE, self._dump_final_spec(best_trial))
        else:
            # The best trial of an earlier stage may have failed or become infeasible in a later one.
            (self.path / BEST_SPEC_FILE).unlink(missing_ok=True)

    def _write_trial_table(self, file_name: str, trials: list[Trial], front: list[Trial], seed_count: int) -> None:
        splits = self.list_scored_splits(trials) or ["test"]
        metrics = [*self.metric_names, *(f"{split}_{self.sweep.metric}" for split in splits)]
        measured_metrics = [metric for metric in metrics if metric not in STATIC_METRICS]
        suffixes = ["se", "low", "high"] if seed_count > 1 else ["low", "high"]
        columns = ["trial", "state", "pareto", *self.parameter_names, *metrics]
        columns += [f"{metric}_{suffix}" for metric in measured_metrics for suffix in suffixes]
        columns += ["samples", *(f"{split}_samples" for split in splits)]
        columns += ["tied_with_best", "stage", "epochs", "seconds", "cpu_seconds", "run", "cause", "notes"]
        front_numbers = {trial.number for trial in front}
        tied_numbers = {trial.number for best in front[:1] for trial in [best, *self.find_tied_trials(best)]}
        # Queued and running trials are recorded only in the journal, so that every row is a final result.
        rows = [
            self._build_row(trial)
            | {"pareto": trial.number in front_numbers, "tied_with_best": trial.number in tied_numbers}
            for trial in trials
            if not trial.is_active
        ]
        stored.write_csv(self.path / file_name, columns, rows)

    def _build_row(self, trial: Trial) -> dict[str, object]:
        test_score = self.read_test_score(trial)
        test_column = f"{test_score.split}_{self.sweep.metric}"
        fixed_columns: FixedColumns = {
            "trial": trial.number,
            "state": trial.state,
            "stage": trial.stage + 1,
            "samples": trial.sample_count or None,
            "epochs": trial.completed_epoch_count,
            "seconds": round(trial.training_seconds, 2),
            "cpu_seconds": round(trial.cpu_seconds, 2),
            "run": self.get_relative_run_path(trial),
            "cause": trial.cause,
            "notes": " ".join(test_score.notes),
        }
        row: dict[str, object] = {
            **trial.values,
            **{f"{name}_se": error for name, error in trial.seed_errors.items()},
            f"{test_column}_se": test_score.seed_error,
            f"{test_score.split}_samples": test_score.estimate and test_score.estimate.sample_count,
            **fixed_columns,
        }
        estimates = [(name, trial.get_estimate(name)) for name in self.metric_names]
        for name, estimate in [*estimates, (test_column, test_score.estimate)]:
            if estimate:
                row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        return row

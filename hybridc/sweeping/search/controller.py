"""The search state machine, which selects the next trial and processes worker reports. It is independent of Ray."""

import itertools
import math
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from hybridc.graph import load_spec
from hybridc.runs import Run
from hybridc.runs.run import WEIGHTS_FILE
from hybridc.sweeping.config.load import Sweep
from hybridc.sweeping.config.space import Point
from hybridc.sweeping.job import (
    EpochReport,
    FailureReport,
    Job,
    Report,
    RunArtifacts,
    TimeLimitReport,
    read_source_runs,
    select_scalar_metrics,
)
from hybridc.sweeping.results.confidence import aggregate_seed_metrics
from hybridc.sweeping.results.directory import JOURNAL_FILE, Results
from hybridc.sweeping.results.pareto import find_violations
from hybridc.sweeping.results.trials import TIME_LIMIT_PREFIX, Trial, TrialState
from hybridc.sweeping.search.asha import select_best_epoch, should_stop
from hybridc.sweeping.search.prevalidation import INVALID_SPEC_VIOLATION, CandidateValidator
from hybridc.sweeping.search.stages import find_next_promotion
from hybridc.sweeping.search.study import Study

RANDOM_FALLBACK_REJECTIONS = 8  # after this many consecutive rejections, every second candidate is sampled randomly
MAX_CONSECUTIVE_REJECTIONS = 1000
MAX_ENUMERATED_POINTS = 512  # a space up to this size is enumerated, so that the search finds every valid point

# Constraint violations that are reported to the sampler.
EARLY_STOP_VIOLATION = 1e-6  # ranks below every complete trial, and above every trial that violates a constraint
TIME_LIMIT_VIOLATION = 1.0

# The time limit for `trial_minutes: auto`.
TIME_LIMIT_FRACTION = 0.25  # of search.minutes
TIME_LIMIT_MEDIAN_FACTOR = 10  # times the median CPU time of the trained trials
MIN_TIME_LIMIT_SECONDS = 60.0
MIN_TRIALS_FOR_MEDIAN = 4

type ResultsCallback = Callable[[Results], None]


class SearchController:
    """Samples, promotes and stops the trials of a sweep, and stores their results.

    Args:
        sweep: The sweep to run.
        directory: The sweep directory, whose journal is resumed if it exists. With None, as in a dry run, candidates
            can be sampled but nothing is stored.
        on_change: Called whenever a trial is added or updated.
    """

    def __init__(self, sweep: Sweep, directory: Path | None, on_change: ResultsCallback | None = None) -> None:
        self.sweep, self.config = sweep, sweep.config.search
        self.study = Study(sweep.config, directory / JOURNAL_FILE if directory else None)
        self.results = Results(sweep, directory or Path())
        self.validator = CandidateValidator(sweep)
        self.is_exhausted = False
        self._on_change = on_change or (lambda results: None)
        self._seed_artifacts: dict[int | None, list[RunArtifacts]] = {}  # the finished seeds, by trial number
        self._manifest_runs: dict[str, Run] = {}  # by split digest, the first run, whose manifest later runs share
        self._sampled_points: set[frozenset[tuple[str, object]]] = set()
        self._consecutive_rejection_count = 0
        self._start_time = time.monotonic()
        self._queue: deque[Trial] = deque()
        self._should_check_promotion = True
        for trial in self.study.recover_trials():
            self._register_trial(trial)
            if trial.stage == 0 and trial.state != "rejected":
                self.validator.register_trial(trial)
            if trial.is_active:
                self._queue.append(trial)
        self._on_change(self.results)

    @property
    def has_next_trial(self) -> bool:
        """Whether `draw_trial` can be called now. False may become True when a running trial finishes.

        Once sampling has ended, reading this property queues the next promoted trial.
        """
        if not self._queue and not self._can_sample and self._should_check_promotion:
            if trial := find_next_promotion(self.results):
                self.study.add_trial(trial)
                self._register_trial(trial)
                self._queue.append(trial)
            self._should_check_promotion = trial is not None
        return bool(self._queue) or self._can_sample

    @property
    def _can_sample(self) -> bool:
        limit_minutes = self.config.minutes
        has_time = limit_minutes is None or time.monotonic() - self._start_time < 60 * limit_minutes
        return has_time and len(self.results.stages[0]) < self.config.trial_budget and not self.is_exhausted

    def prefetch_trial(self) -> bool:
        """Queue the next trial, and return whether there is one. Without one, no workers need to be started."""
        while self.has_next_trial and not self._queue:
            if trial := self.draw_trial():
                self._queue.append(trial)
        return bool(self._queue)

    def draw_trial(self) -> Trial | None:
        """Return the next trial to train, or None if the sampled candidate is rejected or the space is exhausted."""
        if self._queue:
            return self._queue.popleft()
        fixed_point = None
        if (remaining_points := self._get_remaining_points()) is not None:
            fixed_point = next(remaining_points, None)
            if fixed_point is None:
                self._stop_sampling("every point of the space has been sampled")
                return None
        number = len(self.results.stages[0])
        # TPE's startup trials are random. After repeated rejections, the random and the configured sampler alternate.
        if self._consecutive_rejection_count >= RANDOM_FALLBACK_REJECTIONS:
            use_random_sampler = self._consecutive_rejection_count % 2 == 0
        else:
            use_random_sampler = self.config.sampler == "tpe" and number < self.config.startup
        suggest_value = self.study.start_candidate(fixed_point, use_random_sampler=use_random_sampler)
        trial, violation = self.validator.sample_candidate(suggest_value, number)
        self.study.add_trial(trial)
        self._consecutive_rejection_count = 0 if trial.is_active else self._consecutive_rejection_count + 1
        if trial.state == "rejected":
            self.study.record_result(trial, violation)
        if self._consecutive_rejection_count >= MAX_CONSECUTIVE_REJECTIONS:
            self._stop_sampling(f"{MAX_CONSECUTIVE_REJECTIONS} consecutive candidates were rejected")
        self._register_trial(trial)
        self._on_change(self.results)
        return trial if trial.is_active else None

    def build_job(self, trial: Trial) -> Job:
        """Return the job with which a worker trains `trial`."""
        previous_runs = self.results.get_run_directories(trial, trial.stage - 1) if trial.is_warm_started else []
        return Job(
            trial.spec,
            seed_count=self.sweep.get_seed_count(trial.stage),
            thread_count=self.sweep.config.resources.cpus,
            time_limit_seconds=self._compute_time_limit(trial),
            initial_weights=[(directory / WEIGHTS_FILE).read_bytes() for directory in previous_runs],
            run_directories=[directory.absolute() for directory in self.results.get_run_directories(trial)],
            source_runs=read_source_runs(trial.load_spec()),
        )

    def on_trial_start(self, trial: Trial) -> None:
        """Mark `trial` as running and reset its progress. This is also called when a trial restarts on a new worker."""
        trial.state, trial.curves, trial.training_seconds, trial.start_time = "running", [], 0.0, time.time()
        self._seed_artifacts[trial.number] = []
        self._on_change(self.results)

    def on_trial_report(self, trial: Trial, report: Report) -> None:
        """Process a worker's report.

        Args:
            trial: The running trial. If it is no longer active afterwards, its worker must stop.
            report: The next item of `run_job`.
        """
        if isinstance(report, FailureReport):
            self._finish_trial(
                trial, "failed", report.cause, INVALID_SPEC_VIOLATION if report.is_caused_by_spec else 0.0
            )
        elif isinstance(report, TimeLimitReport):
            cause = (
                f"{TIME_LIMIT_PREFIX}: the estimated {report.estimated_seconds / 60:.3g} minutes "
                f"exceed search.trial_minutes = {report.limit_seconds / 60:.3g}"
            )
            self._finish_trial(trial, "stopped", cause, TIME_LIMIT_VIOLATION)
        else:
            self._on_epoch_end(trial, report)

    def _on_epoch_end(self, trial: Trial, report: EpochReport) -> None:
        if report.seed_index == len(trial.curves):
            trial.curves.append([])
        row = report.history_row
        metrics = {name.removeprefix("validation_"): value for name, value in row.items() if "validation_" in name}
        trial.curves[-1].append(select_scalar_metrics(metrics))
        trial.training_seconds += row["seconds"]
        trial.cpu_seconds = report.cpu_seconds
        sweep, seed_artifacts = self.sweep, self._seed_artifacts[trial.number]
        seed_count = sweep.get_seed_count(trial.stage)
        if report.artifacts:
            seed_artifacts.append(report.artifacts)
        # The limit is also enforced here, because a job that started before the median was known has a higher one.
        elapsed_seconds, limit_seconds = (
            trial.cpu_seconds / sweep.config.resources.cpus,
            self._compute_time_limit(trial),
        )
        can_stop_early = trial.stage == 0 and not seed_artifacts
        if len(seed_artifacts) == seed_count:
            self._complete_trial(trial)
        elif elapsed_seconds > limit_seconds:
            estimated_seconds = elapsed_seconds * seed_count * trial.epochs_per_seed / trial.completed_epoch_count
            self.on_trial_report(trial, TimeLimitReport(estimated_seconds, limit_seconds))
        elif can_stop_early and should_stop(trial, self.results.stages[0], sweep.config, sweep.base.task):
            trial.metrics |= select_best_epoch(trial.curves[0], sweep.base.task)
            cause = f"stopped by ASHA after epoch {len(trial.curves[0])}"
            self._finish_trial(trial, "stopped", cause, EARLY_STOP_VIOLATION)
        else:
            self._on_change(self.results)

    def _compute_time_limit(self, trial: Trial) -> float:
        """Return the limit on the CPU time of `trial`, in seconds per thread."""
        trial_minutes, search_minutes = self.config.trial_minutes, self.config.minutes
        if trial.stage > 0 or trial_minutes is None:
            return math.inf
        if trial_minutes != "auto":
            return 60 * trial_minutes
        limit_seconds = 60 * TIME_LIMIT_FRACTION * search_minutes if search_minutes else math.inf
        cpu_seconds = [peer.cpu_seconds for peer in self.results.stages[0] if peer.is_trained and peer.cpu_seconds]
        # The median does not limit a grid, because every grid point is explicitly requested.
        if len(cpu_seconds) >= MIN_TRIALS_FOR_MEDIAN and self.config.sampler != "grid":
            median_limit = TIME_LIMIT_MEDIAN_FACTOR * statistics.median(cpu_seconds) / self.sweep.config.resources.cpus
            limit_seconds = min(limit_seconds, median_limit)
        return max(limit_seconds, MIN_TIME_LIMIT_SECONDS)

    def _complete_trial(self, trial: Trial) -> None:
        """Write the run directories of `trial`, aggregate its metrics over the seeds, and check its constraints."""
        spec, seed_artifacts = trial.load_spec(), self._seed_artifacts[trial.number]
        directories = self.results.get_run_directories(trial)
        for seed_index, (directory, artifacts) in enumerate(zip(directories, seed_artifacts, strict=True)):
            manifest_source = self._manifest_runs.setdefault(artifacts.origin.split_digest, Run(directory))
            seed_spec = load_spec(spec, {"train.seed": spec.train.seed + seed_index})
            Run(directory).write_definition(seed_spec, artifacts.origin, manifest_source)
            Run(directory).write_results(artifacts.metrics, artifacts.weights)
        seed_metrics = [artifacts.metrics["validation"] for artifacts in seed_artifacts]
        means, trial.seed_errors = aggregate_seed_metrics([select_scalar_metrics(metrics) for metrics in seed_metrics])
        trial.metrics |= means
        if spec.head.module:  # the compiler cannot count the parameters of a plug-in head
            trial.metrics["parameters"] = seed_artifacts[0].metrics["parameters"]
        trial.sample_count, trial.sampling_errors = seed_metrics[0]["samples"], seed_artifacts[0].sampling_errors
        violations = find_violations(trial.metrics, self.sweep.config.constraints)
        state: TrialState = "infeasible" if violations else "complete"
        self._finish_trial(trial, state, "; ".join(violations), sum(violations.values()))

    def _finish_trial(self, trial: Trial, state: TrialState, cause: str, violation: float) -> None:
        trial.state, trial.cause, trial.end_time = state, cause, time.time()
        self._seed_artifacts.pop(trial.number, None)
        self._should_check_promotion = True
        self.study.record_result(trial, violation)
        self.results.write_tables()
        self._on_change(self.results)

    def _register_trial(self, trial: Trial) -> None:
        self._sampled_points.add(frozenset(trial.point.items()))
        self.results.add_trial(trial)

    def _stop_sampling(self, reason: str) -> None:
        self.is_exhausted, self.results.stop_reason = True, reason

    def _get_remaining_points(self) -> Iterator[Point] | None:
        """Return the unsampled points from which the next candidate is taken, or None if the sampler selects it."""
        if self.config.sampler == "grid":
            return filter(self._is_new_point, self._grid_points)
        rejection_count = self._consecutive_rejection_count
        if not rejection_count or not self._shuffled_points:
            return None
        if rejection_count < RANDOM_FALLBACK_REJECTIONS and any(map(self._is_new_point, self._shuffled_points)):
            return None
        return filter(self._is_new_point, self._shuffled_points)

    def _is_new_point(self, point: Point) -> bool:
        return frozenset(point.items()) not in self._sampled_points

    @cached_property
    def _grid_points(self) -> Iterator[Point]:
        return self.validator.iterate_points()

    @cached_property
    def _shuffled_points(self) -> list[Point]:
        """All points of the space in random order; empty if there are more than `MAX_ENUMERATED_POINTS`."""
        if not self.sweep.has_finite_space:
            return []
        points = list(itertools.islice(self.validator.iterate_points(), MAX_ENUMERATED_POINTS + 1))
        random.Random(self.config.seed).shuffle(points)
        return points if len(points) <= MAX_ENUMERATED_POINTS else []

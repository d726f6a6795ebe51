"""A dry run, which samples candidates without training them and estimates the duration of a sweep."""

import math
import statistics
import time
from dataclasses import dataclass

import psutil

from hybridc.data import load_data
from hybridc.data.events import Progress
from hybridc.errors import HybridcError
from hybridc.spec import Spec
from hybridc.sweeping.config.load import Sweep
from hybridc.sweeping.execution.resources import count_usable_cores, estimate_worker_memory
from hybridc.sweeping.results.trials import Trial
from hybridc.sweeping.search.controller import SearchController
from hybridc.sweeping.search.stages import count_promotion_slots

EXAMPLE_COUNT = 12
MAX_GRID_POINTS = 200
TIMED_CANDIDATE_COUNT = 3
TIMED_STEP_COUNT = 3
STARTUP_SECONDS = 10
VALIDATION_COST_RATIO = 0.3  # the time to evaluate a sample, relative to the time to train on it


@dataclass(frozen=True)
class DryRun:
    """The result of a dry run."""

    example_trials: list[Trial]
    trial_count: int
    rejected_fraction: float
    concurrency: int
    estimated_seconds: float | None
    note: str
    """The limitations of the estimate, or the reason why there is none."""


def perform_dry_run(sweep: Sweep, progress: Progress | None = None) -> DryRun:
    """Sample candidates without storing them, and time a few training steps of some of them.

    Args:
        sweep: The sweep to estimate.
        progress: Receives the progress of data loading.
    """
    search, config, resources = SearchController(sweep, None), sweep.config.search, sweep.config.resources
    search.validator.validate_space()
    trials, rejected_trials = search.results.stages[0], search.results.rejected
    while search.has_next_trial and len(trials) < (MAX_GRID_POINTS if config.sampler == "grid" else 4 * EXAMPLE_COUNT):
        search.draw_trial()
    trial_count = len(trials)
    notes = [f"timed on {min(trial_count, TIMED_CANDIDATE_COUNT)} candidates"]
    if search.has_next_trial and config.trial_budget > trial_count:
        trial_count = config.trials or (trial_count if config.sampler == "grid" else config.trial_budget)
        notes += [] if trial_count > len(trials) else [f"the grid has more than these {trial_count} points"]
    notes += ["early stopping will reduce the time"] if config.asha else []
    examples = trials[:EXAMPLE_COUNT] + rejected_trials[: EXAMPLE_COUNT // 3]
    rejected_fraction = len(rejected_trials) / (len(trials) + len(rejected_trials))
    if not trials:
        return DryRun(examples, 0, rejected_fraction, 0, None, "all candidates were rejected")
    if sweep.base.convert:
        return DryRun(examples, trial_count, rejected_fraction, 1, None, "conversions are not timed")

    worker_bytes = (resources.memory_gb or 0) * 2**30 or estimate_worker_memory(sweep.base)
    slot_count = min(count_usable_cores() // resources.cpus, int(psutil.virtual_memory().available // worker_bytes))
    concurrency = max(1, min(slot_count, resources.parallel or slot_count, trial_count))
    # Time the candidates at evenly spaced quantiles of the parameter count.
    trials_by_size = sorted(trials, key=lambda trial: trial.metrics["parameters"])
    timed_count = min(len(trials), TIMED_CANDIDATE_COUNT)
    indices = [int((index + 0.5) * len(trials) / timed_count) for index in range(timed_count)]
    candidates = [sweep.build_candidate(trials_by_size[index].point) for index in indices]
    try:
        seconds = _estimate_sweep_seconds(sweep, candidates, trial_count, concurrency, progress)
    except HybridcError as error:
        return DryRun(
            examples, trial_count, rejected_fraction, concurrency, None, " ".join(str(error).split()).rstrip(".")
        )
    return DryRun(examples, trial_count, rejected_fraction, concurrency, seconds, "; ".join(notes))


def _estimate_sweep_seconds(
    sweep: Sweep, candidates: list[Spec], trial_count: int, concurrency: int, progress: Progress | None
) -> float:
    total_seconds = float(STARTUP_SECONDS)
    limit_minutes, thread_count = sweep.config.search.minutes, sweep.config.resources.cpus
    for stage in sweep.stages:
        specs = [sweep.build_stage_spec(candidate, stage) for candidate in candidates]
        seed_seconds = statistics.fmean(_estimate_training_seconds(spec, thread_count, progress) for spec in specs)
        trial_seconds = sweep.get_seed_count(stage) * seed_seconds
        if stage > 0:
            trial_count = min(trial_count, count_promotion_slots(sweep.config.search, stage - 1, trial_count))
        elif limit_minutes:
            trial_count = min(trial_count, concurrency * math.ceil(60 * limit_minutes / trial_seconds))
        total_seconds += trial_seconds * math.ceil(trial_count / concurrency)
    return total_seconds


class _StopTimingError(Exception):
    """Aborts an epoch once enough steps are timed."""


def _estimate_training_seconds(spec: Spec, thread_count: int, progress: Progress | None) -> float:
    import torch

    from hybridc.training import Trainer

    data = load_data(spec, None, progress)
    weighted_sample_count = len(data.train) + VALIDATION_COST_RATIO * len(data.validation)
    step_end_times = []

    def record_step(activity: str, batch_number: int, batch_count: int) -> None:
        step_end_times.append(time.perf_counter())
        if batch_number == min(batch_count, TIMED_STEP_COUNT + 1):
            raise _StopTimingError

    previous_thread_count = torch.get_num_threads()
    start_time = time.perf_counter()
    torch.set_num_threads(thread_count)
    try:
        trainer = Trainer(spec, data)
        trainer.run_epoch(record_step)
    except _StopTimingError:
        pass
    finally:
        torch.set_num_threads(previous_thread_count)
    # The first step includes compilation and calibration, so it is counted once and excluded from the mean.
    first_step_seconds = step_seconds = step_end_times[0] - start_time
    if len(step_end_times) > 1:
        step_seconds = (step_end_times[-1] - step_end_times[0]) / (len(step_end_times) - 1)
    training_seconds = step_seconds * spec.train.epochs * trainer.batch_count
    return first_step_seconds + training_seconds * weighted_sample_count / len(data.train)

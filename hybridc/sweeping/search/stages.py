"""Promotion of trials to the next stage."""

import itertools
import math
from dataclasses import replace

from hybridc.runs import stored
from hybridc.spec import Spec
from hybridc.sweeping.config.schema import STATIC_METRICS, SearchSpec
from hybridc.sweeping.results.directory import Results
from hybridc.sweeping.results.pareto import find_violations, iterate_ranked_trials, rank_by_cost_bins
from hybridc.sweeping.results.trials import Trial
from hybridc.sweeping.search.prevalidation import create_queued_trial

WARM_START_FIELDS = ("data.limit", "data.augment", "train.epochs", "train.lr", "train.batch_size", "train.schedule")
"""Fields that may differ in a warm start, because they change neither the network nor the validation split."""


def find_next_promotion(results: Results) -> Trial | None:
    """Return the next promoted trial for `results`, whose first stage has finished sampling.

    Returns:
        A new queued trial; or None if no slot is free, or the decision depends on trials that are still active.
    """
    sweep, candidate_count = results.sweep, len(results.stages[0])
    for stage in sweep.stages[:-1]:
        trials, promoted_trials = results.stages[stage], results.stages[stage + 1]
        active_count = sum(trial.is_active for trial in trials)
        # One slot is reserved for each active trial. The other slots are filled immediately, so that no worker idles.
        slot_count = max(0, count_promotion_slots(sweep.config.search, stage, len(trials)) - active_count)
        if sum(trial.candidate_count_at_promotion == candidate_count for trial in promoted_trials) < slot_count:
            promoted_numbers = {trial.number for trial in promoted_trials}
            for trial in _select_best_trials(results, stage, slot_count):
                if trial.number not in promoted_numbers:
                    return _promote_trial(results, trial)
        if active_count:
            return None
    return None


def count_promotion_slots(search: SearchSpec, stage: int, trial_count: int) -> int:
    """Return the number of trials that are promoted from a stage.

    Args:
        search: The `search` section of the sweep.
        stage: The index of any stage but the last.
        trial_count: The number of trials in `stage`.
    """
    if stage < len(search.stages):
        return math.ceil(round(search.stages[stage].keep * trial_count, 9))
    assert search.finalists
    return search.finalists.count


def _select_best_trials(results: Results, stage: int, count: int) -> list[Trial]:
    config, trials = results.sweep.config, results.stages[stage]
    if stage == results.sweep.full_stage:
        return list(itertools.islice(iterate_ranked_trials(trials, config.objectives), count))
    ranking = rank_by_cost_bins(trials, config.objectives, count_promotion_slots(config.search, stage, len(trials)))
    # Infeasible trials are ranked last, because longer training may make them feasible.
    ranking += sorted(
        (trial for trial in trials if trial.state == "infeasible"),
        key=lambda trial: sum(find_violations(trial.metrics, config.constraints).values()),
    )
    return ranking[:count]


def _promote_trial(results: Results, trial: Trial) -> Trial:
    sweep, stage = results.sweep, trial.stage + 1
    spec = sweep.build_stage_spec(sweep.build_candidate(trial.point), stage)
    static_metrics = {name: value for name, value in trial.metrics.items() if name in STATIC_METRICS}
    return replace(
        create_queued_trial(trial, spec, trial.number, static_metrics),
        stage=stage,
        candidate_count_at_promotion=len(results.stages[0]),
        # Finalists are never warm-started, so that training best.yaml reproduces their result.
        is_warm_started=stage <= sweep.full_stage and _can_warm_start(trial.load_spec(), spec),
    )


def _can_warm_start(previous_spec: Spec, spec: Spec) -> bool:
    changed_paths = [path for path, _, _ in stored.iterate_differences(previous_spec.model_dump(), spec.model_dump())]
    # With data.split.draw: shuffle, data.limit also moves samples between training and validation.
    has_same_split = spec.data.split.draw != "shuffle" or "data.limit" not in changed_paths
    return has_same_split and not spec.convert and all(path.startswith(WARM_START_FIELDS) for path in changed_paths)

"""Ranking of trials under multiple objectives and constraints."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from optuna._hypervolume import compute_hypervolume

from hybridc.sweeping.config.schema import Bound, Direction
from hybridc.sweeping.results.trials import Trial

type Metrics = Mapping[str, float]
type Objectives = Mapping[str, Direction]


def compute_costs(metrics: Metrics, objectives: Objectives) -> tuple[float, ...]:
    """Return the objective values, negated where they are maximized, so that lower is always better.

    Args:
        metrics: A trial's metrics.
        objectives: The direction of each objective, in the order of the result.
    """
    return tuple(metrics[name] if direction == "min" else -metrics[name] for name, direction in objectives.items())


def is_dominated_by(costs: Sequence[float], other_costs: Sequence[float]) -> bool:
    """Return whether `other_costs` is nowhere higher than `costs`, and lower in at least one objective."""
    return other_costs != costs and all(other <= cost for other, cost in zip(other_costs, costs, strict=True))


def compute_pareto_front(trials: Sequence[Trial], objectives: Objectives) -> list[Trial]:
    """Return the non-dominated complete trials, sorted from best to worst by the first objective.

    Args:
        trials: The trials to compare. Those in another state than complete are ignored.
        objectives: The direction of each objective.
    """
    complete_trials = [trial for trial in trials if trial.state == "complete"]
    front: list[Trial] = []
    for trial in sorted(complete_trials, key=lambda trial: compute_costs(trial.metrics, objectives)):
        costs = compute_costs(trial.metrics, objectives)
        if not any(is_dominated_by(costs, compute_costs(member.metrics, objectives)) for member in front):
            front.append(trial)
    return front


def iterate_ranked_trials(trials: Sequence[Trial], objectives: Objectives) -> Iterator[Trial]:
    """Yield the complete trials from best to worst, one Pareto front at a time.

    A front starts with its best trial by the first objective. Each subsequent trial is the one that increases the
    hypervolume most. The hypervolume is computed over ranks, which makes it independent of the objectives' scales.

    Args:
        trials: The trials to rank.
        objectives: The direction of each objective.
    """
    remaining_trials = [trial for trial in trials if trial.state == "complete"]
    if not remaining_trials:
        return
    costs = np.array([compute_costs(trial.metrics, objectives) for trial in remaining_trials])
    ranks = np.column_stack([np.searchsorted(np.sort(column), column) for column in costs.T]).astype(float)
    ranks_by_number = {trial.number: rank for trial, rank in zip(remaining_trials, ranks, strict=True)}
    reference_point = np.full(len(objectives), float(len(remaining_trials)))

    def compute_volume(members: list[Trial]) -> float:
        return compute_hypervolume(np.array([ranks_by_number[trial.number] for trial in members]), reference_point)

    while front := compute_pareto_front(remaining_trials, objectives):
        selection: list[Trial] = []
        while front:
            best_index = int(np.argmax([compute_volume([*selection, trial]) for trial in front])) if selection else 0
            selection.append(front.pop(best_index))
            yield selection[-1]
        selected_numbers = {trial.number for trial in selection}
        remaining_trials = [trial for trial in remaining_trials if trial.number not in selected_numbers]


def rank_by_cost_bins(trials: Sequence[Trial], objectives: Objectives, bin_count: int) -> list[Trial]:
    """Rank the best trial of each bin of the second objective first, and the others as `iterate_ranked_trials` does.

    A short training measures the cost accurately but the score poorly, so its Pareto front is biased to low costs.

    Args:
        trials: The trials to rank.
        objectives: The direction of each objective.
        bin_count: The number of equal-width bins, on a logarithmic scale if all values are positive.
    """
    ranking = list(iterate_ranked_trials(trials, objectives))
    if len(objectives) < 2 or not ranking:
        return ranking
    values = np.array([trial.metrics[list(objectives)[1]] for trial in ranking])
    values = np.log(values) if values.min() > 0 else values
    bin_indices = np.digitize(values, np.linspace(values.min(), values.max(), bin_count + 1)[1:-1])
    best_index_by_bin: dict[int, int] = {}
    for index in sorted(range(len(ranking)), key=lambda index: compute_costs(ranking[index].metrics, objectives)):
        best_index_by_bin.setdefault(int(bin_indices[index]), index)
    return [ranking[index] for index in dict.fromkeys([*best_index_by_bin.values(), *range(len(ranking))])]


def find_violations(metrics: Metrics, constraints: Mapping[str, Bound]) -> dict[str, float]:
    """Return the violated constraints.

    Args:
        metrics: A trial's metrics. A constraint on a missing metric is not violated.
        constraints: The bounds by metric.

    Returns:
        A mapping from the description of each violation to its relative magnitude in [0, 1].
    """
    violations = {}
    for name, bound in constraints.items():
        value = metrics.get(name)
        if value is not None and bound.max is not None and value > bound.max:
            violations[f"{name} is {value:.8g}, above {bound.max:.8g}"] = _compute_relative_distance(value, bound.max)
        if value is not None and bound.min is not None and value < bound.min:
            violations[f"{name} is {value:.8g}, below {bound.min:.8g}"] = _compute_relative_distance(value, bound.min)
    return violations


def _compute_relative_distance(value: float, limit: float) -> float:
    return 1.0 if math.isinf(value) else abs(value - limit) / (abs(value) + abs(limit))

"""Parameter importance, by a stepwise analysis of variance on the ranks of an objective.

Each step selects the parameter that explains most of the residual variance, among those that pass a permutation
test. An adaptive sampler correlates the parameters; removing each selected parameter's effect prevents that effect
from also being attributed to a correlated parameter.
"""

from collections.abc import Sequence

import numpy as np

from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.sweeping.results.trials import Trial

MIN_TRIAL_COUNT = 12  # a parameter that was sampled in fewer trials is not tested
MAX_GROUP_COUNT = 4  # numeric parameters with more distinct values are binned by quantile
PERMUTATION_COUNT = 2000
FAMILY_WISE_ERROR_RATE = 0.05


def compute_importances(trials: Sequence[Trial], objective: str) -> dict[str, float]:
    """Return the fraction of the variance that each significant parameter explains, in the order of selection.

    Args:
        trials: The trials of one stage. Only fully trained ones are used.
        objective: The name of the metric to explain.
    """
    trials = [trial for trial in trials if trial.is_trained]
    values = np.array([trial.metrics[objective] for trial in trials])
    residuals = np.searchsorted(np.sort(values), values).astype(float)
    if len(trials) < MIN_TRIAL_COUNT or not (total_sum_of_squares := residuals.var() * len(trials)):
        return {}
    parameters = {}
    for name in dict.fromkeys(name for trial in trials for name in trial.values):
        rows = [index for index, trial in enumerate(trials) if name in trial.values]
        if len(rows) >= MIN_TRIAL_COUNT:
            parameters[name] = rows, _encode_groups([trials[row].values[name] for row in rows])
    rng, importances = np.random.default_rng(0), {}
    significance_level = FAMILY_WISE_ERROR_RATE / max(1, len(parameters))
    while parameters and residuals.var() > 1e-9:
        tests = {
            name: _run_permutation_test(residuals[rows], groups, rng) for name, (rows, groups) in parameters.items()
        }
        effects = {name: effect for name, (effect, p_value) in tests.items() if p_value <= significance_level}
        if not effects:
            break
        name = max(effects, key=effects.__getitem__)
        importances[name] = float(effects[name] / total_sum_of_squares)
        rows, groups = parameters.pop(name)
        deviations = residuals[rows] - residuals[rows].mean()
        residuals[rows] -= groups @ (deviations @ groups / groups.sum(0))
    return importances


def _encode_groups(values: list[YamlValue]) -> np.ndarray:
    """Return the one-hot group membership of `values`, of shape (trials, groups)."""
    labels = np.array([str(value) for value in values])
    if len(set(labels)) > MAX_GROUP_COUNT and all(isinstance(value, int | float) for value in values):
        bin_edges = np.quantile(values, np.arange(1, MAX_GROUP_COUNT) / MAX_GROUP_COUNT)
        labels = np.searchsorted(bin_edges, values)
    return (labels[:, None] == np.unique(labels)).astype(float)


def _run_permutation_test(values: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
    """Return the between-group sum of squares of the (trials,) `values`, and its p-value."""
    permutations = np.tile(values - values.mean(), (1 + PERMUTATION_COUNT, 1))
    permutations[1:] = rng.permuted(permutations[1:], axis=1)
    sums_of_squares = ((permutations @ groups) ** 2 / groups.sum(0)).sum(1)
    return sums_of_squares[0], float(np.mean(sums_of_squares >= sums_of_squares[0] - 1e-9))

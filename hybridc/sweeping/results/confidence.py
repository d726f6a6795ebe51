"""95 % confidence intervals that combine the sampling error of a split with the variance over seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Z_SCORE = 1.96  # the two-sided 95 % quantile of the normal distribution


@dataclass(frozen=True)
class Estimate:
    """A metric's value and confidence interval. A static metric is exact, so its `low` and `high` are None."""

    value: float
    low: float | None = None
    high: float | None = None
    sample_count: int = 0

    def is_distinguishable_from(self, other: "Estimate") -> bool:
        """Return whether the confidence interval of the difference to `other` excludes 0 (Newcombe's method)."""
        lower, upper = sorted((self, other), key=lambda estimate: estimate.value)
        upper_margin = 0.0 if upper.low is None else upper.value - upper.low
        lower_margin = 0.0 if lower.high is None else lower.high - lower.value
        return upper.value - lower.value > math.hypot(upper_margin, lower_margin)


def compute_estimate(
    name: str, value: float, sample_count: int, sampling_error: float | None, seed_error: float | None
) -> Estimate:
    """Attach a confidence interval to a metric: Wilson's interval for accuracy, and a normal interval otherwise.

    Args:
        name: The name of the metric.
        value: Its mean over the seeds.
        sample_count: The size of the evaluated split.
        sampling_error: The standard error due to the split's size; None for a static metric.
        seed_error: The standard error of the mean over the seeds; None for a single seed.
    """
    if name == "accuracy" and sample_count:
        # The variance over seeds widens the interval by reducing the effective sample count.
        variance = value * (1 - value)
        effective_count = variance / (variance / sample_count + (seed_error or 0) ** 2) if variance else sample_count
        return Estimate(value, *_compute_wilson_interval(value, effective_count), sample_count)
    if sampling_error is None:
        return Estimate(value)
    margin = Z_SCORE * math.hypot(sampling_error, seed_error or 0)
    return Estimate(value, value - margin if value < 0 else max(0.0, value - margin), value + margin, sample_count)


def _compute_wilson_interval(proportion: float, sample_count: float) -> tuple[float, float]:
    weight = Z_SCORE * Z_SCORE / sample_count
    center = (proportion + weight / 2) / (1 + weight)
    variance = proportion * (1 - proportion) / sample_count + weight / (4 * sample_count)
    margin = Z_SCORE * math.sqrt(variance) / (1 + weight)
    return max(0.0, min(proportion, center - margin)), min(1.0, max(proportion, center + margin))


def aggregate_seed_metrics(seed_metrics: Sequence[Mapping[str, float]]) -> tuple[dict[str, float], dict[str, float]]:
    """Compute each metric's mean over seeds, and the standard error of that mean.

    Args:
        seed_metrics: The metrics of each seed, all with the same keys.

    Returns:
        The means and the standard errors, by metric. With a single seed there are no standard errors.
    """
    columns = {name: [metrics[name] for metrics in seed_metrics] for name in seed_metrics[0]}
    means = {name: statistics.fmean(column) for name, column in columns.items()}
    if len(seed_metrics) == 1:
        return means, {}
    return means, {name: float(np.std(column, ddof=1)) / math.sqrt(len(column)) for name, column in columns.items()}

"""Selection of the epoch whose weights a run stores."""

import math
from typing import NamedTuple

from torch import Tensor

from hybridc.spec.task import Task
from hybridc.spec.train import TrainSpec
from hybridc.training.rates.budget import find_exceeded_metrics
from hybridc.training.records import Metrics

# In standard errors of the difference. The best of dozens of epochs often leads by two through sampling noise alone.
SIGNIFICANCE_THRESHOLD = 2.5


class EpochResult(NamedTuple):
    """The weights after one epoch, and their validation metrics."""

    epoch: int
    metrics: Metrics
    weights: dict[str, Tensor] | None  # None if they are stored only in the run's weights.pt


class EpochSelector:
    """Tracks the best and the last epoch, and selects one of them according to `train.keep`.

    Args:
        task: The spec's `task` section.
        train_config: The spec's `train` section.
    """

    def __init__(self, task: Task, train_config: TrainSpec) -> None:
        self.task, self.train_config = task, train_config
        self.best = self.last = EpochResult(0, {}, None)

    def add_result(self, result: EpochResult) -> None:
        """Record a completed epoch.

        Args:
            result: The result of the epoch after `self.last`.
        """
        self.last = result
        if not self.best.epoch or self._get_sort_key(result) > self._get_sort_key(self.best):
            self.best = result

    @property
    def selected(self) -> EpochResult:
        """The result that the run stores."""
        policy = self.train_config.keep
        if policy == "last" or self.best is self.last:
            return self.last
        return self.best if policy == "best" or self._is_best_significantly_better() else self.last

    def _get_score(self, result: EpochResult) -> float:
        metric = self.task.metric
        mean_metric = f"mean_{metric}"  # present if the loss weights several outputs
        return result.metrics[mean_metric if mean_metric in result.metrics else metric]

    def _is_within_budget(self, result: EpochResult) -> bool:
        return not find_exceeded_metrics(self.train_config.budget, result.metrics)

    def _get_sort_key(self, result: EpochResult) -> tuple[bool, float, float]:
        return self._is_within_budget(result), self.task.sign * self._get_score(result), -result.metrics["loss"]

    def _is_best_significantly_better(self) -> bool:
        if self._is_within_budget(self.best) != self._is_within_budget(self.last):
            return True
        scores = self._get_score(self.best), self._get_score(self.last)
        objective_class, sample_count = self.task.load_component("objective"), self.last.metrics["samples"]
        standard_errors = (objective_class.estimate_standard_error(score, sample_count) for score in scores)
        return abs(scores[0] - scores[1]) > SIGNIFICANCE_THRESHOLD * math.hypot(*standard_errors)

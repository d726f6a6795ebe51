"""The loss term that keeps operations and bandwidth within the limits of `train.budget`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hybridc.data import Split
from hybridc.errors import Diagnostic, InputError
from hybridc.graph import count_operations
from hybridc.graph.backbone import INPUT
from hybridc.model import Model
from hybridc.spec.train import Budget
from hybridc.training.records import Metrics

METRIC_BY_FIELD = {"ops": "ops", "bandwidth": "bandwidth_mev_s"}
TARGET_UTILIZATION = 0.95  # of the spike budget; leaves a margin for samples outside the validation split
LOSS_WEIGHT = 10.0
HUBER_DELTA = 0.2  # the loss is linear beyond this log excess, which bounds its gradient
ESTIMATION_SAMPLE_COUNT = 256


def get_limits(budget: Budget) -> dict[str, float]:
    """Return the limits that are set, by metric name.

    Args:
        budget: The value of `train.budget`.
    """
    return {metric: limit for field, metric in METRIC_BY_FIELD.items() if (limit := getattr(budget, field))}


def find_exceeded_metrics(budget: Budget, metrics: Metrics) -> list[str]:
    """Return the names of the metrics that exceed their limits.

    Args:
        budget: The value of `train.budget`.
        metrics: The metrics of a split.
    """
    return [metric for metric, limit in get_limits(budget).items() if metrics[metric] > limit]


class BudgetLoss:
    """A penalty on the cost of spikes beyond the spike budget.

    Each limited metric is modeled as a fixed cost, which training cannot change, plus a cost per spike of each layer.
    The spike budget is the limit minus the fixed cost.

    Args:
        model: The model in training.
        validation_split: The split on which the limits must hold.
        device: The training device.
    """

    def __init__(self, model: Model, validation_split: Split, device: torch.device) -> None:
        self.model, self.limits = model, get_limits(model.spec.train.budget)
        graph = model.graph
        zero_maps = {name: np.zeros(shape) for name, shape in graph.backbone.shapes.items()}

        def compute_costs(maps: Mapping[str, np.ndarray], sample_count: int = 1) -> np.ndarray:
            operations = count_operations(graph, zero_maps | dict(maps), sample_count)
            return np.array([getattr(operations, metric) for metric in self.limits])

        self._idle_costs = compute_costs({})
        unit_maps = [{layer.name: np.full(layer.shape, 1 / layer.shape.size)} for layer in graph.backbone.layers]
        spike_costs = np.stack([compute_costs(maps) - self._idle_costs for maps in unit_maps])
        self.spike_costs = torch.tensor(spike_costs, dtype=torch.float32, device=device)  # (layers, limits)
        indices = np.unique(np.linspace(0, len(validation_split) - 1, ESTIMATION_SAMPLE_COUNT).astype(int))
        event_counts = np.bincount(validation_split.batch(indices).cells, minlength=zero_maps[INPUT].size)
        input_maps = {INPUT: event_counts.reshape(zero_maps[INPUT].shape)}
        self._input_costs = compute_costs(input_maps, len(indices)) - self._idle_costs
        self._training_limits = torch.ones(len(self.limits), device=device)

    def compute_utilization(self, metrics: Metrics) -> Tensor:
        """Return the cost of the spikes relative to its target, with shape (limits,).

        Args:
            metrics: The validation metrics of the current weights.

        Raises:
            InputError: If a fixed cost alone exceeds its limit.
        """
        utilization = []
        for index, (metric, limit) in enumerate(self.limits.items()):
            # Prefer the measured cost, since the graph does not contain a custom head.
            dense_cost = metrics["ops"] - metrics["synops"] if metric == "ops" else self._idle_costs[index]
            fixed_cost = dense_cost + self._input_costs[index]
            if fixed_cost >= limit:
                cause = (
                    f"train.budget cannot be met: {metric} is {fixed_cost:.4g} before any neuron fires, "
                    f"and the limit is {limit:g}"
                )
                remedy = "Raise the budget, or reduce the size of the head, the first layer or the input."
                raise InputError(Diagnostic(cause, remedy))
            utilization.append(max(metrics[metric] - fixed_cost, 0) / (TARGET_UTILIZATION * (limit - fixed_cost)))
        return self._training_limits.new_tensor(utilization)

    def compute_rate_factors(self, metrics: Metrics) -> Tensor:
        """Return the (layers,) factors, at most 1, by which the firing rates must be scaled to meet the budget.

        Args:
            metrics: The validation metrics of the current weights.
        """
        return 1 / ((self.spike_costs > 0) * self.compute_utilization(metrics)).amax(dim=1).clamp(min=1)

    @torch.no_grad()
    def update_limits(self, metrics: Metrics, train_split: Split, rng: np.random.Generator) -> None:
        """Convert the spike budget of the validation split to limits for augmented training batches.

        Args:
            metrics: The validation metrics of the current weights.
            train_split: The training split.
            rng: The generator for sampling and augmentation.
        """
        indices = rng.permutation(len(train_split))[:ESTIMATION_SAMPLE_COUNT]
        batch_count = -(-len(indices) // self.model.spec.train.batch_size)
        batches = (train_split.batch(batch_indices, rng) for batch_indices in np.array_split(indices, batch_count))
        backbone = self.model.eval().backbone  # `metrics` were also measured without dropout
        spikes = torch.cat([backbone.rollout(batch).spikes for batch in batches])
        limits = spikes.mean(dim=0) @ self.spike_costs / self.compute_utilization(metrics)
        self._training_limits = torch.where(limits > 0, limits, torch.inf)

    def compute_loss(self, spikes: Tensor) -> Tensor:
        """Return the Huber loss of the logarithm of each cost's excess over its limit.

        Args:
            spikes: Spike totals of shape (batch, layers).
        """
        log_excess = (spikes.mean(dim=0) @ self.spike_costs / self._training_limits).clamp(min=1).log()
        zeros = torch.zeros_like(log_excess)
        return 2 * LOSS_WEIGHT * functional.huber_loss(log_excess, zeros, reduction="sum", delta=HUBER_DELTA)

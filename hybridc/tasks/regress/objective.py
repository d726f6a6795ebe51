"""Smooth L1 loss on standardized targets, and error metrics in the units of the labels."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from hybridc.data import Split
from hybridc.errors import HybridcError
from hybridc.tasks.objective import Objective
from hybridc.tasks.records import JsonObject, Metrics
from hybridc.tasks.regress import Regress

SMOOTH_L1_BETA = 0.1  # in standard deviations; the loss of a larger error is linear, as in the MAE


class RegressorModule(Protocol):
    """The emitted output layer, whose buffers of shape `(outputs,)` hold statistics of the training targets."""

    mean: Tensor
    std: Tensor


class RegressObjective(Objective):
    """The objective of a regressor, whose outputs have shape `(batch, outputs)`.

    Targets have shape `(batch, 2, outputs)`. Row 0 holds the values to predict, and row 1 the factors that convert an
    error to the units of the labels. A factor differs from 1 only for a position that was rescaled to the input.
    """

    task: Regress

    @property
    def _regressor(self) -> RegressorModule | None:
        """The output layer, or None if the model has a custom head."""
        return None if self.model.has_custom_head else self.model.head.regressor

    def prepare_model(self, train_split: Split) -> JsonObject:
        if regressor := self._regressor:
            values = torch.from_numpy(train_split.targets[:, 0]).double()
            std = values.std(0, correction=0)
            regressor.mean.copy_(values.mean(0))
            regressor.std.copy_(std.where(std > 0, 1))
        return {}

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        values = targets[:, 0]
        if outputs.shape != values.shape:
            raise HybridcError(
                f"the head returns outputs of shape {tuple(outputs.shape)}; expected {tuple(values.shape)}\n"
                "  Make it return (batch, task.outputs)."
            )
        errors = (outputs - values) / (self._regressor.std if self._regressor else 1)
        return functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=SMOOTH_L1_BETA)

    @staticmethod
    def is_at_chance(metrics: Metrics) -> bool:
        return metrics["mae"] >= metrics.get("baseline_mae", math.inf)

    def get_plugin_targets(self, targets: Tensor) -> Tensor:
        return targets[:, 0]

    def metrics(self, predictions: Tensor, targets: Tensor) -> JsonObject:
        values, unit_scales = targets.double().unbind(1)
        errors = (predictions - values) * unit_scales
        metrics = {
            "mae": float(errors.abs().mean()),
            "rmse": float(errors.square().mean().sqrt()),
            "output_mae": errors.abs().mean(0).tolist(),
        }
        if pairs := self.task.position_pairs:
            metrics["distance"] = float(errors[:, torch.tensor(pairs)].norm(dim=-1).mean())
        if regressor := self._regressor:
            metrics["baseline_mae"] = float(((regressor.mean.cpu() - values) * unit_scales).abs().mean())
        return metrics

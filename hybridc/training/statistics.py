"""Recomputation of the head's batch norm statistics for the current weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hybridc.data import EventBatch
from hybridc.model import Model


@torch.no_grad()
def refresh_statistics(model: Model, batches: Iterable[EventBatch]) -> None:
    """Replace the head's running means and variances with those of `batches`, measured without dropout.

    Firing rates change faster during training than running averages can follow. Stale statistics can lower the
    validation accuracy by tens of percentage points, which misleads epoch selection and early stopping.

    With `train.floor_count_variance`, a channel of spike counts gets at least the variance of one spike per batch.
    With zero variance, its first spike would be amplified far more than in training, and dominate all other channels.

    Args:
        model: The model to update. It is left in eval mode if its head has a batch norm.
        batches: Training inputs of shape (batch, steps, channels, height, width).
    """
    norm_types = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
    momenta = {norm: norm.momentum for norm in model.head.modules() if isinstance(norm, norm_types)}
    if not momenta:
        return
    variance_floors: dict[nn.Module, float] = {}

    def record_variance_floor(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0]
        if norm not in variance_floors:
            variance_floors[norm] = 0.0 if x.frac().any() else x.shape[1] / x.numel()  # only counts are integers

    floored_norms = momenta if model.spec.train.floor_count_variance else ()
    hooks = [norm.register_forward_pre_hook(record_variance_floor) for norm in floored_norms]
    model.eval()
    try:
        for norm in momenta:
            norm.train().reset_running_stats()
            norm.momentum = None  # cumulative average
        for batch in batches:
            model(batch)
    finally:
        for hook in hooks:
            hook.remove()
        for norm, momentum in momenta.items():
            norm.eval().momentum = momentum
            if variance_floors.get(norm) and norm.running_var is not None:
                norm.running_var.clamp_(min=variance_floors[norm])

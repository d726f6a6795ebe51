"""Learning rate schedules."""

import math
from collections.abc import Sequence

import torch

from hybridc.spec.train import TORCH_SCHEDULERS, Schedule, TrainSpec
from hybridc.training.optimizer import construct_with_options, get_optimizer_class
from hybridc.training.records import HistoryRow

ONE_CYCLE_INITIAL_FACTOR = 1 / 25


def compute_lr_factor(schedule: Schedule, progress_fraction: float) -> float:
    """Return the multiplier of `train.lr` for a schedule that changes at every update.

    Args:
        schedule: A schedule of kind "constant", "steps", "cosine" or "one_cycle".
        progress_fraction: The completed fraction of the training, in [0, 1].
    """
    if schedule.kind == "constant":
        return 1.0
    if schedule.kind == "steps":
        return schedule.factor ** sum(progress_fraction >= milestone for milestone in schedule.at)
    warmup = schedule.warmup if schedule.kind == "one_cycle" else 0.0
    if progress_fraction < warmup:
        return 1 - (1 - ONE_CYCLE_INITIAL_FACTOR) * _compute_cosine_decay(progress_fraction / warmup)
    return _compute_cosine_decay((progress_fraction - warmup) / (1 - warmup))


def _compute_cosine_decay(fraction: float) -> float:
    return (1 + math.cos(math.pi * fraction)) / 2


class Scheduler:
    """The schedule of `train.schedule`. It is a function of the history, so checkpoints contain no scheduler state.

    Args:
        train_config: The spec's `train` section.
    """

    def __init__(self, train_config: TrainSpec) -> None:
        self.train_config, self._torch_scheduler, self._replayed_epoch_count = train_config, None, 0
        if class_name := TORCH_SCHEDULERS.get(train_config.schedule.kind):
            dummy_optimizer = get_optimizer_class("sgd")([torch.zeros(1)], lr=train_config.lr)  # type: ignore[call-arg]
            scheduler_class = getattr(torch.optim.lr_scheduler, class_name)
            self._torch_scheduler = construct_with_options(
                scheduler_class, dummy_optimizer, {}, train_config.schedule.options, "train.schedule.options"
            )

    def get_lr(self, history: Sequence[HistoryRow], epoch_fraction: float) -> float:
        """Return the learning rate within the current epoch.

        Args:
            history: The rows of all completed epochs.
            epoch_fraction: The completed fraction of the current epoch.
        """
        schedule = self.train_config.schedule
        if self._torch_scheduler is None:
            progress_fraction = (len(history) + epoch_fraction) / self.train_config.epochs
            return self.train_config.lr * compute_lr_factor(schedule, progress_fraction)
        for row in history[self._replayed_epoch_count :]:
            self._torch_scheduler.optimizer.step()
            self._torch_scheduler.step(*[row["validation_loss"]] if schedule.kind == "plateau" else [])
        self._replayed_epoch_count = len(history)
        return self._torch_scheduler.optimizer.param_groups[0]["lr"]

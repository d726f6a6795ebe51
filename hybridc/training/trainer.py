"""The training loop. It runs one epoch per call and writes no files."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from hybridc.backends.precision import use_deterministic_convolutions
from hybridc.data import Data, EventBatch
from hybridc.data.events import Progress
from hybridc.errors import Diagnostic, HybridcError, InputError
from hybridc.graph import build_graph
from hybridc.graph.analysis.memory import check_memory
from hybridc.model import compile
from hybridc.model.devices import find_device
from hybridc.runs.archives import load_tensors
from hybridc.runs.records import RunMetrics
from hybridc.runs.run import WEIGHTS_FILE, serialize_tensors
from hybridc.spec import Spec
from hybridc.tasks import build_objective
from hybridc.training.callbacks import CallbackList
from hybridc.training.distillation import Teacher
from hybridc.training.evaluation.metrics import bind_metric_plugins, compute_metrics, get_history_columns
from hybridc.training.optimizer import Optimizer, WeightAverage
from hybridc.training.rates import chains, identity_init
from hybridc.training.rates.budget import BudgetLoss, find_exceeded_metrics, get_limits
from hybridc.training.rates.penalties import RateBand, compute_initial_rate, compute_penalty
from hybridc.training.rates.reinitialization import DeadLayerReinitializer
from hybridc.training.records import Checkpoint, HistoryRow, Metrics
from hybridc.training.scheduler import Scheduler
from hybridc.training.selection import EpochResult, EpochSelector
from hybridc.training.statistics import refresh_statistics
from hybridc.training.transfer import transfer_weights

CALIBRATION_SAMPLE_COUNT = 32
MAX_STATISTICS_BATCHES = 32
CHECK_INTERVAL_STEPS = 8  # reading the loss synchronizes the host with the GPU


class DivergenceError(HybridcError):
    """The loss or a parameter is not finite."""


class NoSpikesError(HybridcError):
    """The backbone's output contains no spikes, so the head has no input to learn from."""


class Trainer:
    """Trains the model of a spec.

    Each epoch derives its generators from `train.seed` and the epoch number, so checkpoints contain no generator state.

    Args:
        spec: The validated spec.
        data: The dataset's splits.
        head: A module that replaces the spec's head.
        backend: The backend, or "auto" for `train.backend`.
        resume: Skip the initialization from data and pretrained weights. The caller must call `load_state_dict`.

    Attributes:
        folder: The output directory of the run or trial, if any. The caller sets it, and callbacks read it.
        history: One row for each completed epoch.
        setup_info: What the task and the weight transfer reported before training, for metrics.json.
    """

    def __init__(
        self, spec: Spec, data: Data, head: nn.Module | None = None, backend: str = "auto", *, resume: bool = False
    ) -> None:
        self.spec, self.data, self.metric = spec, data, spec.task.metric
        self.train_config = train_config = spec.train
        if spec.convert:
            raise InputError(
                Diagnostic("a converted network cannot be trained", "Remove the spec's `convert` section.")
            )
        if len(data.train) < 2:
            cause = f"training requires at least two samples, but the training split has {len(data.train)}"
            raise InputError(Diagnostic(cause, "Add recordings, or raise data.limit."))
        self.device, self.has_custom_head = find_device(train_config.device), head is not None
        check_memory(build_graph(spec), min(train_config.batch_size, len(data.train)), on_cpu=self.device.type == "cpu")
        with self._seed_generators(epoch=0):
            backend = train_config.backend if backend == "auto" else backend
            self.model = compile(spec, backend=backend, head=head).to(self.device)
        self.objective, backbone = build_objective(self.model), self.model.backbone

        self.band = RateBand(self.model.graph, train_config, self.device) if train_config.rate_band else None
        # Created before any weights are loaded, so that it saves the same initial parameters after a resume.
        self.reinitializer = None
        if self.band and not train_config.freeze_backbone:
            self.reinitializer = DeadLayerReinitializer(
                backbone, self.band, repeat_calibration=train_config.repeat_recalibration
            )
        self.setup_info = {} if resume else self._initialize_model()
        backbone.requires_grad_(not train_config.freeze_backbone)

        self._is_deep_chain = bool(train_config.rate_band) and identity_init.is_deep_chain(backbone.graph.backbone)
        is_spiking_chain = chains.is_spiking_chain(self.model.graph, train_config)
        self._centered_weights = chains.get_centered_weights(backbone) if is_spiking_chain else []
        max_spiking_lr = identity_init.MAX_SPIKING_LR if self._is_deep_chain and not is_spiking_chain else math.inf
        spiking_lr = train_config.spiking_lr or min(train_config.lr, max_spiking_lr)
        spiking_weights = [
            backbone.layers[layer.name].weight for layer in backbone.graph.backbone.layers if layer.neuron.is_spiking
        ]
        self.optimizer = Optimizer(self.model, backbone.neuron_parameters(), spiking_weights, train_config, spiking_lr)

        self.budget = BudgetLoss(self.model, data.validation, self.device) if get_limits(train_config.budget) else None
        self.teacher = Teacher(spec, data.class_names) if train_config.teacher else None
        self.scheduler, self.selector = Scheduler(train_config), EpochSelector(spec.task, train_config)
        self.average = WeightAverage(self.optimizer.parameters, train_config.averaging)
        # Batch sizes differ by at most one, so no sample is dropped and no batch is too small for batch norm.
        self.batch_count = min(math.ceil(len(data.train) / train_config.batch_size), len(data.train) // 2)
        self.history: list[HistoryRow] = []
        self._needs_calibration = train_config.initial_rate is not None and not train_config.pretrained_path
        self.folder: Path | None = None
        self.callbacks = CallbackList(train_config.callbacks, self)
        bind_metric_plugins(train_config.metrics)  # reports an unknown metric before the first epoch

    @property
    def finished(self) -> bool:
        """Whether `train.epochs` is reached or early stopping has triggered."""
        epoch_count, patience = len(self.history), self.train_config.patience
        should_stop_early = patience is not None and epoch_count - self.selector.best.epoch >= patience
        return epoch_count >= self.train_config.epochs or should_stop_early

    @property
    def best_epoch(self) -> int:
        """The epoch that `train.keep` currently selects."""
        return self.selector.selected.epoch

    def close(self) -> None:
        """Call each `on_end` hook. `run_epoch` does this after the last epoch. Further calls have no effect."""
        self.callbacks.on_end()

    def load_initial_weights(self, weights: bytes) -> None:
        """Start from existing weights instead of calibrated random ones.

        Args:
            weights: The content of a weights.pt file.
        """
        self.model.load_state_dict(load_tensors(weights, Path(WEIGHTS_FILE)))
        self._needs_calibration = False

    def run_epoch(self, progress: Progress | None = None) -> HistoryRow:
        """Train for one epoch, validate, and return the new history row.

        Args:
            progress: Called after each batch.

        Raises:
            DivergenceError: If the loss or a parameter is not finite.
            NoSpikesError: If the backbone's output has no spikes during the entire epoch.
        """
        self.callbacks.on_start()
        start_time, epoch = time.perf_counter(), len(self.history) + 1
        with self._seed_generators(epoch) as rng:
            if epoch == 1 and self._needs_calibration and self._is_deep_chain:
                identity_init.initialize_near_identity(self.model.backbone)
            if epoch == 1:
                self._calibrate_backbone(rng)
            if self.budget:
                self._update_budget(self.budget, rng)
            row = {"epoch": epoch, **self._train_epoch(epoch, rng, progress)}
            with self.average.use_averaged_weights():
                self._refresh_statistics(rng)
                metrics = self._validate_model(progress)
                weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
        _check_finite(metrics["loss"], epoch)
        self.selector.add_result(EpochResult(epoch, metrics, weights))
        self.history.append(row | get_history_columns(metrics) | {"seconds": time.perf_counter() - start_time})
        self.callbacks.on_epoch(self.history[-1])
        if self.finished:
            self.close()
        return self.history[-1]

    def serialize_selected_weights(self) -> bytes | None:
        """Return the content of weights.pt, or None if only the existing file contains the selected weights."""
        weights = self.selector.selected.weights
        return None if weights is None else serialize_tensors(weights)

    def get_metrics(self) -> RunMetrics:
        """Return the content of metrics.json."""
        validation_metrics = self.selector.selected.metrics
        metrics = {
            "epochs": len(self.history),
            "finished": self.finished,
            "best_epoch": self.best_epoch,
            "at_chance": self.objective.is_at_chance(validation_metrics),
            "over_budget": find_exceeded_metrics(self.train_config.budget, validation_metrics),
            "seconds": sum(row["seconds"] for row in self.history),
            "backend": self.model.backend,
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "training_samples": len(self.data.train),
            "left_out": self.data.train.unused_event_fraction,
            **self.setup_info,
            "validation": validation_metrics,
            "history": self.history,
        }
        return cast(RunMetrics, metrics)  # the task determines the keys of `setup_info`

    def state_dict(self) -> Checkpoint:
        """Return the state from which training can resume."""
        best, last = self.selector.best, self.selector.last
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "average": self.average.means,
            "band": (self.band.initial_rates, self.band.low) if self.band else None,
            "prepared": self.setup_info,
            "history": self.history,
            "best": (best.epoch, best.metrics, best.weights),
            "last": (last.epoch, last.metrics, last.weights),
        }

    def load_state_dict(self, state: Checkpoint) -> None:
        """Restore the state after a completed epoch.

        Args:
            state: The result of `state_dict`, or a checkpoint migrated to the current format.
        """
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.setup_info, self.history = state["prepared"], state["history"]
        self.average.load_state_dict(state["average"])
        if self.band and (band_rates := state["band"]):
            self.band.initial_rates, self.band.low = (rates.to(self.device) for rates in band_rates)
        self.selector.best, self.selector.last = EpochResult(*state["best"]), EpochResult(*state["last"])

    def _initialize_model(self) -> Metrics:
        """Adapt the model to the training split, load any pretrained weights, and return `setup_info`."""
        setup_info = self.objective.prepare_model(self.data.train)
        # The transfer runs second, so that a pretrained regressor keeps the target scale that it was trained with.
        if path := self.train_config.pretrained_path:
            include_head = bool(self.train_config.weights_from)
            if notes := transfer_weights(self.model, path, self.data.class_names, include_head=include_head):
                return setup_info | {"transfer_notes": notes}
        return setup_info

    def _validate_model(self, progress: Progress | None = None) -> Metrics:
        return compute_metrics(self.model, self.data.validation, progress, has_custom_head=self.has_custom_head)

    def _calibrate_backbone(self, rng: np.random.Generator) -> None:
        if self._needs_calibration:
            graph, band = self.model.graph, self.band
            target_rates = band.get_calibration_targets() if band else compute_initial_rate(graph, self.train_config)
            self.model.backbone.calibrate(self._draw_calibration_batch(rng), target_rates)

    def _update_budget(self, budget: BudgetLoss, rng: np.random.Generator) -> None:
        """Update the budget loss for the current weights. Before the first epoch, also calibrate to meet the budget."""
        has_current_metrics = self.history and not self.train_config.averaging
        metrics = self.selector.last.metrics if has_current_metrics else self._validate_model()
        if self.band and not self.history:
            self.band.scale_rates(budget.compute_rate_factors(metrics))
            self._calibrate_backbone(rng)
            metrics = self._validate_model()
        budget.update_limits(metrics, self.data.train, rng)

    def _draw_calibration_batch(self, rng: np.random.Generator) -> EventBatch:
        return self.data.train.batch(rng.permutation(len(self.data.train))[:CALIBRATION_SAMPLE_COUNT])

    def _refresh_statistics(self, rng: np.random.Generator) -> None:
        batch_count = min(max(2, self.batch_count // 8), MAX_STATISTICS_BATCHES)
        index_batches = np.array_split(rng.permutation(len(self.data.train)), self.batch_count)[:batch_count]
        refresh_statistics(self.model, (self.data.train.batch(indices, rng) for indices in index_batches))

    def _train_epoch(self, epoch: int, rng: np.random.Generator, progress: Progress | None) -> dict[str, float]:
        """Run one pass over the training split, and return the training columns of the history row."""
        model, train_config, split = self.model.train(), self.train_config, self.data.train
        model.backbone.train(not (train_config.freeze_backbone and train_config.freeze_statistics))
        noise = torch.Generator().manual_seed(int(rng.integers(2**63))) if train_config.random_membranes else None
        permutation = rng.permutation(len(split))
        loss_sum, output_spike_count = torch.zeros(2, device=self.device).unbind()
        predictions, labels, was_recalibrated = [], [], False
        every_output = train_config.output_weights != "last"
        first_check_step = 0 if self.batch_count == 1 and train_config.repeat_recalibration else 1
        for step, batch_indices in enumerate(np.array_split(permutation, self.batch_count)):
            batch = self.objective.build_training_batch(split, batch_indices, rng)
            # This copy synchronizes with the GPU, so it precedes the forward pass.
            targets = torch.from_numpy(batch.targets).to(self.device)
            outputs, rollout = model(batch.x, return_rollout=True, every_output=every_output, noise=noise)
            outputs, loss = self._compute_task_loss(outputs, targets)
            if self.teacher:
                loss = self.teacher.blend_loss(loss, batch.x, outputs)
            loss = loss + compute_penalty(rollout, model.graph, train_config)
            if self.band:
                loss = loss + self.band.compute_loss(rollout.spikes)
            if self.budget:
                loss = loss + self.budget.compute_loss(rollout.spikes)
            loss.backward()
            chains.center_gradients(self._centered_weights)
            lr = self.scheduler.get_lr(self.history, step / self.batch_count)
            self.optimizer.step(lr)
            model.backbone.project()
            self.average.update((epoch - 1) * self.batch_count + step + 1)

            loss_sum += loss.detach() * len(batch_indices)
            output_spike_count += rollout.spikes.detach()[:, -1].sum()
            if self.objective.reports_training_metrics:
                predictions.append(self.objective.predictions(outputs.detach()))
                labels.append(torch.from_numpy(batch.labels))
            if step % CHECK_INTERVAL_STEPS == first_check_step:
                _check_finite(float(loss_sum), epoch)
                if self.reinitializer:
                    was_recalibrated |= self.reinitializer.reinitialize_layers(
                        rollout.spikes, lambda: self._draw_calibration_batch(rng)
                    )
            if progress:
                progress("training", step + 1, self.batch_count)

        parameter_sum = sum(parameter.detach().sum() for parameter in model.parameters())
        _check_finite(float(loss_sum + parameter_sum), epoch)
        if not output_spike_count and was_recalibrated:  # in a short epoch, no batch follows the recalibration
            with torch.no_grad():
                output_spike_count = model.backbone.rollout(self._draw_calibration_batch(rng)).spikes[:, -1].sum()
        if not output_spike_count:
            is_pretrained = bool(train_config.pretrained_path)
            alternative = "start from weights that fire on this data" if is_pretrained else "raise train.initial_rate"
            raise NoSpikesError(
                f"the backbone's output was silent throughout epoch {epoch}\n"
                f"  Lower train.penalties or train.lr, or {alternative}."
            )
        row = {"lr": lr, "train_loss": float(loss_sum) / len(split)}
        if predictions:
            scores = self.objective.metrics(torch.cat(predictions).cpu(), torch.cat(labels))
            row[f"train_{self.metric}"] = scores[self.metric]
        return row

    def _compute_task_loss(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of the last interval, and the loss weighted by `train.output_weights`.

        `outputs` has shape (batch, ...) if `output_weights` is "last", and otherwise (batch, intervals, ...).
        """
        weights, smoothing = self.train_config.output_weights, self.train_config.label_smoothing
        if weights == "last":
            return outputs, self.objective.compute_criterion(outputs, targets, smoothing)
        interval_outputs = outputs.unbind(1)
        if isinstance(weights, str):
            weights = tuple(1.0 if weights == "uniform" else index + 1.0 for index in range(len(interval_outputs)))
        losses = [self.objective.compute_criterion(output, targets, smoothing) for output in interval_outputs]
        return interval_outputs[-1], torch.stack(losses) @ losses[0].new_tensor(weights) / sum(weights)

    @contextmanager
    def _seed_generators(self, epoch: int) -> Iterator[np.random.Generator]:
        """Yield the epoch's NumPy generator. Seed torch's global generator for dropout, and restore it on exit."""
        rng = np.random.default_rng([self.train_config.seed, epoch])
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(int(rng.integers(2**63)))
            with use_deterministic_convolutions():
                yield rng


def _check_finite(value: float, epoch: int) -> None:
    if not math.isfinite(value):
        raise DivergenceError(f"training diverged in epoch {epoch}\n  Lower train.lr, or set train.clip_norm.")

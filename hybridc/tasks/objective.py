"""Base class for the tensor operations of a task: its loss, its metrics and the decoding of its outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from hybridc.data import EventBatch, Split
from hybridc.data.transforms.spatial import Placement
from hybridc.errors import HybridcError
from hybridc.model import Model
from hybridc.plugins import LOSSES
from hybridc.tasks.records import JsonObject, Metrics


@dataclass(frozen=True)
class Prediction:
    """One decoded output of a stream. A task may subclass it to expose `values` under descriptive names.

    Attributes:
        step: Number of steps that the stream had run.
        time_ms: Time since the start of the recording.
        event_count: Number of events since the start of the window, or 0 if that is below the run's minimum.
        values: An element of the result of `Objective.decode_outputs`.
        placement: The transform from sensor coordinates to input coordinates.
        is_final: Whether the stream exits early at this prediction.
    """

    step: int
    time_ms: float
    event_count: int
    values: np.ndarray
    placement: Placement
    is_final: bool = False


class TrainingBatch(NamedTuple):
    """An augmented batch.

    Attributes:
        x: The input, of shape `(batch, steps, channels, height, width)`.
        targets: Targets of the loss, of shape `(batch, ...)`, which may be mixed or weighted.
        labels: Unweighted labels, of shape `(batch, ...)`, for the training metrics.
    """

    x: EventBatch
    targets: np.ndarray
    labels: np.ndarray


def estimate_binomial_error(score: float, sample_count: int) -> float:
    """Return the Agresti-Coull standard error of a proportion, which is nonzero even for a `score` of 0 or 1.

    Args:
        score: The observed proportion.
        sample_count: Number of samples on which it was measured.
    """
    adjusted_score = (score * sample_count + 2) / (sample_count + 4)
    return math.sqrt(adjusted_score * (1 - adjusted_score) / (sample_count + 4))


class Objective(ABC):
    """The loss, metrics and output decoding of a task. A subclass must implement `loss` and `metrics`.

    Args:
        model: The model to train or evaluate.

    Attributes:
        task: The `task` section of the model's spec.
        prediction_class: The type of the predictions of a stream.
        reports_training_metrics: Whether `predictions` is cheap enough to run on every training batch.
    """

    prediction_class: ClassVar[type[Prediction]] = Prediction
    reports_training_metrics: ClassVar[bool] = True

    def __init__(self, model: Model) -> None:
        self.model = model
        self.task = model.spec.task

    # Training

    def prepare_model(self, train_split: Split) -> JsonObject:
        """Initialize the data-dependent buffers of the model before training.

        Args:
            train_split: The training samples.

        Returns:
            Entries to store in metrics.json.
        """
        return {}

    def build_training_batch(self, split: Split, indices: np.ndarray, rng: np.random.Generator) -> TrainingBatch:
        """Load and augment a batch.

        Args:
            split: The training samples.
            indices: Sample indices, of shape `(batch,)`.
            rng: Generator for the augmentation.
        """
        x, labels = split.build_labeled_batch(indices, rng)
        return TrainingBatch(x, labels, labels)

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the mean loss of a batch as a scalar.

        Args:
            outputs: Model outputs, of shape `(batch, *output_shape)`.
            targets: Targets, of shape `(batch, ...)`.
            smoothing: The value of train.label_smoothing.
        """

    def compute_criterion(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the value of the plug-in loss in train.loss if one is set, and of `loss` otherwise.

        Args:
            outputs: Model outputs, of shape `(batch, *output_shape)`.
            targets: Targets, of shape `(batch, ...)`.
            smoothing: The value of train.label_smoothing, which a plug-in does not receive.
        """
        if not (plugin := self.model.spec.train.loss):
            return self.loss(outputs, targets, smoothing)
        loss = LOSSES.bind(plugin.kind, 2, plugin.options)(outputs, self.get_plugin_targets(targets))
        if not isinstance(loss, Tensor) or loss.ndim:
            raise HybridcError(
                f"loss {plugin.kind!r} does not return a scalar tensor\n  Return the mean over the batch."
            )
        return loss

    def get_plugin_targets(self, targets: Tensor) -> Tensor:
        """Return the part of the targets that a plug-in loss or metric receives.

        Args:
            targets: Targets, of shape `(batch, ...)`.
        """
        return targets

    # Evaluation

    def predictions(self, outputs: Tensor) -> Tensor:
        """Reduce the outputs of a batch to the input of `metrics`, which is held in memory for an entire split.

        Args:
            outputs: Model outputs, of shape `(batch, *output_shape)`.
        """
        return outputs

    @abstractmethod
    def metrics(self, predictions: Tensor, targets: Tensor) -> JsonObject:
        """Return the task's `scores` and any further metrics, as JSON-serializable values.

        Args:
            predictions: Concatenated results of `predictions`, of shape `(samples, ...)`.
            targets: Targets, of shape `(samples, ...)`.
        """

    def compute_split_metrics(
        self, split: Split, indices: np.ndarray, predictions: Tensor, targets: Tensor
    ) -> JsonObject:
        """Return `metrics`. A task overrides this if its metrics depend on sample metadata.

        Args:
            split: The split that was evaluated.
            indices: Indices of the evaluated samples, of shape `(samples,)`.
            predictions: Concatenated results of `predictions`, of shape `(samples, ...)`.
            targets: Targets, of shape `(samples, ...)`.
        """
        return self.metrics(predictions, targets)

    def compute_evaluation_metrics(self, split: Split) -> JsonObject:
        """Return the metrics that require an additional pass over the data, which only `eval` runs.

        Args:
            split: The split to evaluate.
        """
        return {}

    @staticmethod
    def estimate_standard_error(score: float, sample_count: int) -> float:
        """Return the standard error of the task's primary metric. The default assumes a coefficient of variation of 1.

        Args:
            score: The value of the metric.
            sample_count: Number of samples on which it was measured.
        """
        return abs(score) / math.sqrt(sample_count)

    @staticmethod
    def is_at_chance(metrics: Metrics) -> bool:
        """Return whether a network is no better than one that ignores its input.

        Args:
            metrics: The network's metrics on a split.
        """
        return False

    def compute_sample_scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Score each output interval of each sample. Required only if `Task.label_applies_to_all_outputs` is set.

        Args:
            outputs: Model outputs, of shape `(batch, intervals, *output_shape)`.
            targets: Targets, of shape `(batch, ...)`.

        Returns:
            Scores of shape `(batch, intervals)`, whose mean over the samples is the task's primary metric.
        """
        raise NotImplementedError

    def compute_timeline_metrics(self, scores: np.ndarray, times_ms: np.ndarray) -> JsonObject:
        """Return further metrics that `eval` derives from the results of `compute_sample_scores`.

        Args:
            scores: Scores, of shape `(samples, intervals)`.
            times_ms: End time of each interval, of shape `(intervals,)`.
        """
        return {}

    # Streaming

    def decode_outputs(self, outputs: Tensor) -> Sequence[np.ndarray]:
        """Return the `Prediction.values` of each output of a stream.

        Args:
            outputs: Consecutive outputs of one stream, of shape `(outputs, *output_shape)`.
        """
        return list(self.predictions(outputs).cpu().numpy())

    def should_exit_early(self, prediction: Prediction) -> bool:
        """Return whether a stream stops before the end of its recording.

        Args:
            prediction: The latest prediction of the stream.
        """
        return False

    def build_exit_record(self, prediction: Prediction, output_count: int, chunks: Iterable[EventBatch]) -> JsonObject:
        """Describe an early exit for the JSON output of `run`.

        Args:
            prediction: The prediction at which the stream stopped.
            output_count: Number of outputs up to and including `prediction`.
            chunks: The stream's input from its start, in chunks of shape `(1, steps, channels, height, width)`.
        """
        return {"time_ms": prediction.time_ms}

"""Cross-entropy loss and accuracy metrics for classification."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from hybridc.data import EventBatch, Split
from hybridc.data.batching.cutmix import apply_cutmix
from hybridc.errors import HybridcError
from hybridc.tasks.classify import Classify
from hybridc.tasks.classify.early_exit import count_stream_ops, evaluate_early_exit
from hybridc.tasks.objective import Objective, Prediction, TrainingBatch, estimate_binomial_error
from hybridc.tasks.records import JsonObject, Metrics


class ClassPrediction(Prediction):
    """A prediction whose `values` are class probabilities."""

    @property
    def probabilities(self) -> np.ndarray:
        """The probability of each class, of shape `(classes,)`."""
        return self.values

    @property
    def label(self) -> int | None:
        """The index of the most probable class, or None if the window has too few events."""
        return int(self.values.argmax()) if self.event_count else None


class ClassifyObjective(Objective):
    """The objective of a classifier, whose outputs are logits of shape `(batch, classes)`.

    Targets are class indices of shape `(batch,)`. With train.mix or train.class_weights, the training targets are soft
    labels of shape `(batch, classes)`.
    """

    task: Classify
    prediction_class = ClassPrediction
    estimate_standard_error = staticmethod(estimate_binomial_error)

    def build_training_batch(self, split: Split, indices: np.ndarray, rng: np.random.Generator) -> TrainingBatch:
        x, labels = split.build_labeled_batch(indices, rng)
        train_config, class_count = self.model.spec.train, self.task.classes
        if not (train_config.mix or train_config.class_weights):
            return TrainingBatch(x, labels, labels)
        targets = (labels[:, None] == np.arange(class_count)).astype(np.float64)
        if train_config.mix:
            x, mixed_fractions = apply_cutmix(x, train_config.mix, rng)
            targets += mixed_fractions[:, None] * (np.roll(targets, 1, axis=0) - targets)
            labels = targets.argmax(1)  # the class of the recording that contributes the most events
        if class_weights := train_config.class_weights:
            sample_counts = np.bincount(split.labels, minlength=class_count)
            weights = 1 / sample_counts.clip(1) if class_weights == "balanced" else np.array(class_weights)
            targets *= weights * len(split) / (weights @ sample_counts)  # normalize to a mean sample weight of 1
        return TrainingBatch(x, targets.astype(np.float32), labels)

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        if outputs.shape != (expected_shape := (len(targets), self.task.classes)):
            raise HybridcError(
                f"the head returns logits of shape {tuple(outputs.shape)}; expected {expected_shape}\n"
                "  Make it return (batch, task.classes)."
            )
        return torch.nn.functional.cross_entropy(outputs, targets, label_smoothing=smoothing)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def metrics(self, predictions: Tensor, targets: Tensor) -> JsonObject:
        """Return the accuracy and the confusion matrix, which has one row per true class."""
        class_count = self.task.classes
        flat_indices = targets * class_count + predictions.argmax(-1)
        confusion = torch.bincount(flat_indices, minlength=class_count**2).view(class_count, class_count)
        return {"accuracy": int(confusion.trace()) / len(targets), "confusion": confusion.tolist()}

    @staticmethod
    def is_at_chance(metrics: Metrics) -> bool:
        """Compare the accuracy with the expected accuracy of the shuffled predictions, as Cohen's kappa does."""
        confusion = np.array(metrics["confusion"])
        sample_count = confusion.sum()
        chance_accuracy = confusion.sum(0) @ confusion.sum(1) / sample_count**2
        standard_error = np.sqrt(chance_accuracy * (1 - chance_accuracy) / sample_count)
        margin = min(2 * standard_error, (1 - chance_accuracy) / 2)
        return bool(chance_accuracy < 1 and metrics["accuracy"] <= chance_accuracy + margin)

    def compute_sample_scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.argmax(-1) == targets[:, None]

    def compute_timeline_metrics(self, scores: np.ndarray, times_ms: np.ndarray) -> JsonObject:
        first_correct_indices = scores.argmax(1)[scores.any(1)]
        return {"first_right_ms": float(times_ms[first_correct_indices].mean()) if len(first_correct_indices) else None}

    def compute_evaluation_metrics(self, split: Split) -> JsonObject:
        confidence = self.task.exit_confidence
        return {"early_exit": evaluate_early_exit(self.model, split, confidence)} if confidence else {}

    def should_exit_early(self, prediction: Prediction) -> bool:
        confidence = self.task.exit_confidence
        return bool(confidence and prediction.event_count and prediction.values.max() >= confidence)

    def build_exit_record(self, prediction: Prediction, output_count: int, chunks: Iterable[EventBatch]) -> JsonObject:
        ops = count_stream_ops(self.model, chunks, prediction.step, output_count)
        return {"time_ms": prediction.time_ms, "ops": ops}

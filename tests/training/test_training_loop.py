"""Resuming with a budget, recalibration of silent layers, and the training accuracy."""

import io

import numpy as np
import pytest
import torch

from hybridc.data import load_data
from hybridc.graph import load_spec
from hybridc.runs.run import serialize_tensors
from hybridc.training import Trainer
from support.tiny_training import TINY_SPEC

SPEC = TINY_SPEC | {
    "input": {"size": 12, "dt_ms": 12, "steps": 4},
    "backbone": {"layers": {"a": {"channels": 4, "stride": 2, "delay": 0}}},
    "head": {"stacks": []},
    "train": {"epochs": 2, "batch_size": 16, "backend": "torch"},
}
ANALOG_STEM = {"stem": {"channels": 4, "delay": 0, "neuron": {"model": "relu"}}, **SPEC["backbone"]["layers"]}
SKIP_CONNECTION = {
    "a": {"channels": 4, "delay": 0},
    "b": {"channels": 4, "delay": 0},
    "c": {"channels": 4, "delay": 0, "from": ["a", "b"]},
}


def build_trainer(overrides, *, resume=False):
    spec = load_spec(SPEC, overrides)
    return Trainer(spec, load_data(spec), resume=resume)


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.budget.ops": 1.24e5},
        {"train.budget.bandwidth": 1e-4},
        {"train.budget.bandwidth": 1e-4, "backbone.norm": True, "train.mix": 0.5, "train.random_membranes": True},
        {"train.budget.bandwidth": 1e-4, "train.averaging": 0.5, "head.stacks": [{}]},
    ],
)
def test_resume_with_budget_and_dropout_gives_equal_weights(overrides):
    overrides = overrides | {"backbone.layers": ANALOG_STEM, "backbone.dropout": 0.3}
    reference_trainer, resumed_trainer = build_trainer(overrides), build_trainer(overrides, resume=True)
    reference_trainer.run_epoch()
    resumed_trainer.load_state_dict(
        torch.load(io.BytesIO(serialize_tensors(reference_trainer.state_dict())), weights_only=True)
    )
    assert resumed_trainer.run_epoch()["train_loss"] == reference_trainer.run_epoch()["train_loss"]
    torch.testing.assert_close(resumed_trainer.model.state_dict(), reference_trainer.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layer_name", ["b", "c"])
@pytest.mark.parametrize(("batch_size", "batch_count"), [(64, 1), (32, 2), (16, 4)])
def test_silent_layer_is_recalibrated_at_any_batch_size(batch_size, batch_count, layer_name):
    overrides = {"train.batch_size": batch_size, "train.lr": 1e-4}
    trainer = build_trainer(overrides | {"backbone.layers": SKIP_CONNECTION})
    assert trainer.batch_count == batch_count
    trainer.run_epoch()
    initial_rate = trainer.selector.last.metrics["rates"][layer_name]
    trainer.model.backbone.layers[layer_name].weight.data *= 1e-3
    assert not trainer.model.backbone.raster(trainer.data.validation.batch(np.arange(8)))[layer_name].any()
    trainer.run_epoch()
    assert trainer.selector.last.metrics["rates"][layer_name] > initial_rate / 2


@pytest.mark.parametrize(
    "overrides",
    [{"train.class_weights": [1, 0]}, {"train.class_weights": [0, 1], "train.label_smoothing": 0.2}, {}],
)
def test_train_accuracy_uses_true_labels(overrides):
    trainer = build_trainer(overrides | {"train.lr": 1e-9})
    trainer.model.head.classifier.bias.data = torch.tensor([1e3, 0.0])  # predicts class 0 for every sample
    assert trainer.run_epoch()["train_accuracy"] == np.mean(trainer.data.train.labels == 0)


def test_mixed_sample_label_is_majority_class_for_any_class_weights():
    batches = []
    for class_weights in (None, [1, 0]):
        trainer = build_trainer({"train.mix": 1, "train.class_weights": class_weights})
        split = trainer.data.train
        batches.append(trainer.objective.build_training_batch(split, np.arange(len(split)), np.random.default_rng(0)))
    unweighted_batch, weighted_batch = batches
    assert np.array_equal(weighted_batch.labels, unweighted_batch.targets.argmax(1))
    assert not np.array_equal(weighted_batch.labels, split.labels)

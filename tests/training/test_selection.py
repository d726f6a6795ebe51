"""Epoch selection, early stopping, weight averaging and detection of chance-level runs."""

import pytest
import torch

from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from hybridc.report.terminal.training import format_training_summary
from hybridc.tasks.classify.objective import ClassifyObjective
from hybridc.training import convert, evaluate, train
from hybridc.training import trainer as trainer_module
from hybridc.training.optimizer import WeightAverage
from hybridc.training.selection import EpochResult, EpochSelector
from support.tiny_training import DIRECTORY_SPEC, TINY_SPEC, make_samples, read_csv_rows


@pytest.mark.parametrize(
    ("overrides", "sample_count", "accuracies", "expected_epoch"),
    [
        ({}, 64, [50 / 64, 62 / 64, 57 / 64], 3),
        ({}, 6400, [50 / 64, 62 / 64, 57 / 64], 2),
        ({}, 64, [50 / 64, 62 / 64, 40 / 64], 2),
        ({"train.keep": "last"}, 6400, [0.9, 0.2], 2),
        ({"train.keep": "best"}, 64, [50 / 64, 62 / 64, 61 / 64], 2),
        ({"version": 1}, 64, [50 / 64, 62 / 64, 61 / 64], 2),
        ({"train.budget.ops": 250}, 64, [0.5, 0.6, 0.99], 2),
    ],
)
def test_last_epoch_is_selected_unless_best_is_significantly_better(
    overrides, sample_count, accuracies, expected_epoch
):
    spec = load_spec(TINY_SPEC, overrides)
    selector = EpochSelector(spec.task, spec.train)
    for epoch, accuracy in enumerate(accuracies, 1):
        selector.add_result(
            EpochResult(epoch, {"accuracy": accuracy, "loss": 1, "samples": sample_count, "ops": 100 * epoch}, {})
        )
    assert selector.selected.epoch == expected_epoch


@pytest.fixture
def scripted_accuracies(monkeypatch):
    """Make validation report a fixed sequence of accuracies, each on 100 samples."""
    compute_metrics, accuracies = trainer_module.compute_metrics, iter([0.5, 0.9, 0.89, 0.5, 0.5, 0.5])
    monkeypatch.setattr(
        trainer_module,
        "compute_metrics",
        lambda *args, **kwargs: compute_metrics(*args, **kwargs) | {"accuracy": next(accuracies), "samples": 100},
    )


def test_best_weights_are_restored_after_resume_and_collapse(scripted_accuracies, tmp_path):
    assert train(TINY_SPEC, out=tmp_path).metrics["best_epoch"] == 3
    run = train(TINY_SPEC, out=tmp_path, resume=True, overrides={"train.epochs": 4})
    losses = [row["validation_loss"] for row in run.metrics["history"]]
    assert run.metrics["best_epoch"] == 2 and len(set(losses)) == 4
    assert evaluate(run, split="validation")["loss"] == pytest.approx(losses[1])
    assert [int(row["epoch"]) for row in read_csv_rows(tmp_path / "history.csv")] == [1, 2, 3, 4]


def test_early_stopping_respects_patience(scripted_accuracies, tmp_path):
    for resume in (False, True):
        overrides = {"train.epochs": 9, "train.patience": 3}
        metrics = train(TINY_SPEC, out=tmp_path, resume=resume, overrides=overrides).metrics
        assert (metrics["epochs"], metrics["best_epoch"], metrics["finished"]) == (5, 2, True)


def test_full_window_averages_all_updates_and_restores_weights():
    weight = torch.zeros(())
    average = WeightAverage({"weight": weight}, 1.0)
    for update_count, value in enumerate([1, 2, 6], 1):
        weight.fill_(value)
        average.update(update_count)
    with average.use_averaged_weights():
        assert weight == 3
    assert weight == 6


def test_run_stores_averaged_weights(tmp_path):
    run = train(TINY_SPEC, out=tmp_path, overrides={"train.averaging": 1.0})
    checkpoint, name = run.read_checkpoint(), "backbone.layers.stem.weight"
    assert torch.equal(run.read_weights()[name], checkpoint["average"][name])
    assert not torch.equal(run.read_weights()[name], checkpoint["model"][name])
    assert evaluate(run, split="validation")["loss"] == pytest.approx(run.metrics["validation"]["loss"])


@pytest.mark.parametrize(
    ("confusion", "expected"),
    [
        ([[90, 0], [10, 0]], True),
        ([[27, 23], [22, 28]], True),
        ([[88, 2], [2, 8]], False),
        ([[35, 15], [15, 35]], False),
        ([[2, 0], [0, 2]], False),
    ],
)
def test_chance_detection_accounts_for_noise_and_class_imbalance(confusion, expected):
    accuracy = (confusion[0][0] + confusion[1][1]) / sum(map(sum, confusion))
    assert ClassifyObjective.is_at_chance({"confusion": confusion, "accuracy": accuracy}) == expected


def test_chance_level_run_is_reported_and_not_converted(tmp_path):
    spec = DIRECTORY_SPEC | {"neuron": {"model": "relu"}, "head": {"stacks": []}, "train": {"epochs": 1, "lr": 1e-9}}
    uncorrelated_samples = [(events, index % 2) for index, (events, _) in enumerate(make_samples(120, ("bar",)))]
    run = train(spec, uncorrelated_samples, tmp_path / "run")
    assert run.metrics["at_chance"] and "no better than chance" in format_training_summary(run)
    with pytest.raises(HybridcError, match="no better than chance"):
        convert(run, out=tmp_path / "snn", data=uncorrelated_samples)

"""Calibration, the rate band, reinitialization and budgets."""

import copy
import math

import pytest
import torch

import hybridc
from hybridc.data import load_data
from hybridc.errors import HybridcError
from hybridc.graph import build_graph, load_spec
from hybridc.model import calibration
from hybridc.training import NoSpikesError, Trainer
from hybridc.training.rates.penalties import RateBand
from support.tiny_training import TINY_SPEC

TWO_LAYERS = {"backbone.layers": {"first": {"channels": 4}, "last": {"op": "pool"}}}  # 576 and 144 neurons


def build_trainer(overrides):
    spec = load_spec(TINY_SPEC, overrides)
    return Trainer(spec, load_data(spec))


def run_training(overrides):
    trainer = build_trainer(overrides)
    while not trainer.finished:
        trainer.run_epoch()
    return trainer


def build_band(overrides):
    spec = load_spec(TINY_SPEC, TWO_LAYERS | overrides)
    return RateBand(build_graph(spec), spec.train, torch.device("cpu"))


@pytest.mark.parametrize("depth", [4, 24])
def test_calibration_converges_on_long_chain_in_few_passes(depth, monkeypatch):
    layers = {f"layer{index}": {"channels": 2} for index in range(depth)}
    torch.manual_seed(0)
    model = hybridc.compile(TINY_SPEC, {"backbone.layers": layers, "input.steps": depth + 4}, backend="torch")
    passes, measure_rates = [], calibration.measure_rates
    monkeypatch.setattr(calibration, "measure_rates", lambda *args: passes.append(1) or measure_rates(*args))
    x = (torch.rand(4, depth + 4, 2, 12, 12) < 0.05).float()
    model.backbone.calibrate(x, 0.02)
    assert 0.02 / 1.3 <= model.backbone(x).mean() / 4 <= 0.02 * 1.3
    assert max(layer.weight.abs().max() for layer in model.backbone.layers.values()) < 5
    assert len(passes) <= 30


def test_calibration_bounds_weights_for_unreachable_rate():
    model = hybridc.compile(TINY_SPEC, TWO_LAYERS | {"neuron.tau_mem_ms": 0, "neuron.reset": "zero"}, backend="torch")
    x = torch.zeros(1, 12, 2, 12, 12)
    x[0, 0, 0, 6, 6] = 1
    for _ in range(5):
        model.backbone.calibrate(x, 0.5)
    assert model.backbone(x).any()
    assert max(layer.weight.abs().max() for layer in model.backbone.layers.values()) < 1000


def test_rate_band_loss_matches_formula():
    band = build_band({"train.rate_band": {"low": 0.02, "high": 0.04}})
    neuron_steps = torch.tensor([[576 * 11, 144 * 10]])
    assert band.compute_loss(neuron_steps * torch.tensor([0.021, 0.039])) == 0
    expected = 0.3 * (math.log(0.012 / 0.022) ** 2 + math.log(0.082 / 0.042) ** 2)
    assert float(band.compute_loss(neuron_steps * torch.tensor([0.01, 0.08]))) == pytest.approx(expected)


def test_default_band_follows_initial_rate_and_raises_small_layers():
    band = build_band({})
    assert band.get_calibration_targets() == pytest.approx({"first": 0.25 / 10, "last": 100 / 1440})
    assert [band.low[0], band.high[0]] == pytest.approx([0.025 / 3, 0.075])
    assert load_spec(TINY_SPEC | {"version": 1}).train.rate_band is None
    with pytest.raises(HybridcError, match=r"low=0\.2 exceeds high=0\.1"):
        build_band({"train.rate_band": {"low": 0.2, "high": 0.1}})


@pytest.mark.parametrize(
    "penalties", [{"activity": 1e6}, {"bandwidth": 1e6}, {"homeostasis": 1e3, "target_spikes": 1e-3}]
)
def test_penalties_stop_at_lower_band_bound(penalties):
    trainer = run_training({"train.penalties": penalties, "train.epochs": 12, "train.batch_size": 4})
    bandwidth, low = trainer.history[-1]["validation_bandwidth_mev_s"], float(trainer.band.low[-1])
    lower_bandwidth = low * float(trainer.band.neuron_steps[-1]) / 48_000
    assert 0.4 * lower_bandwidth < bandwidth < 2 * lower_bandwidth


def test_layer_without_gradient_is_reinitialized():
    trainer = build_trainer({"neuron.surrogate": "relu"})  # its gradient is 0 below the threshold
    trainer.run_epoch()
    initial_weight = copy.deepcopy(trainer.model.backbone.layers["stem"].weight)
    trainer.model.backbone.layers["stem"].weight.data = initial_weight.data / 20
    assert trainer.run_epoch()["validation_bandwidth_mev_s"] > 0


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_collapsed_threshold_is_reset_to_spec_value(tmp_path, is_pretrained):
    overrides = {"train.lr": 1e-4}
    if is_pretrained:
        hybridc.train(TINY_SPEC, out=tmp_path, overrides={"neuron.threshold": 1.2, "train.epochs": 1} | overrides)
        overrides["train.weights_from"] = str(tmp_path)
    trainer = build_trainer(overrides)
    trainer.run_epoch()
    initial_rate = trainer.get_metrics()["validation"]["rates"]["stem"]
    stem = trainer.model.backbone.layers["stem"]
    stem.threshold.data.fill_(0.01)
    stem.beta.data.fill_(1)
    trainer.run_epoch()
    assert stem.threshold.item() == pytest.approx(1, abs=0.01)
    assert trainer.selector.last.metrics["rates"]["stem"] < 2 * initial_rate


def test_sparse_batch_does_not_trigger_reinitialization(monkeypatch):
    trainer = build_trainer({"train.lr": 1e-9})
    trainer.run_epoch()
    previous_state, build_batch = (
        copy.deepcopy(trainer.model.backbone.state_dict()),
        trainer.objective.build_training_batch,
    )

    def build_sparse_batch(*args):
        batch = build_batch(*args)
        return batch._replace(x=hybridc.EventBatch(batch.x.cells[:3], batch.x.offsets.clip(max=3), batch.x.shape))

    monkeypatch.setattr(trainer.objective, "build_training_batch", build_sparse_batch)
    with pytest.raises(NoSpikesError):
        trainer.run_epoch()
    torch.testing.assert_close(trainer.model.backbone.state_dict(), previous_state)


@pytest.mark.parametrize(("field", "metric"), [("ops", "ops"), ("bandwidth", "bandwidth_mev_s")])
def test_budget_is_met_and_mostly_used(field, metric):
    overrides = {"train.epochs": 8, "data.limit": 160, "train.initial_rate": 0.05, "data.augment.drop": 0.6}
    baseline_metrics = run_training(overrides).get_metrics()["validation"]
    fixed_cost = baseline_metrics["ops"] - baseline_metrics["synops"] if field == "ops" else 0
    limit = fixed_cost + (baseline_metrics[metric] - fixed_cost) / 2
    metrics = run_training(overrides | {f"train.budget.{field}": limit}).get_metrics()
    assert fixed_cost + (limit - fixed_cost) / 2 < metrics["validation"][metric] <= limit
    assert metrics["best_epoch"] == 8 and not metrics["over_budget"] and not metrics["at_chance"]


def test_budget_below_fixed_cost_is_rejected():
    with pytest.raises(HybridcError, match="before any neuron fires"):
        run_training({"train.budget.ops": 1000})


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone",
    [
        {"family": "ffsnn", "growth": 4},
        pytest.param({"family": "vgg", "growth": 2, "blocks": 4, "layers_per_block": 4}, marks=pytest.mark.full),
    ],
)
def test_deep_chains_learn_with_defaults(backbone, root):
    overrides = {"backbone": backbone, "task.classes": 2, "data.classes": ["bar", "pillar"], "data.augment.join": 0}
    spec = load_spec(
        root / "specs" / "shapes.yaml", overrides | {"input.size": 16, "train.batch_size": 16, "train.epochs": 14}
    )
    trainer = Trainer(spec, load_data(spec))
    while not trainer.finished:
        trainer.run_epoch()
    assert trainer.get_metrics()["validation"]["accuracy"] >= 0.75
    assert max(layer.weight.abs().max() for layer in trainer.model.backbone.layers.values()) < 20

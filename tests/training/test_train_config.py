"""The fields of `train`: optimizers, schedules, penalties, batching and batch norm statistics."""

import copy
import typing

import pytest
import torch
from torch import nn

from hybridc.backends import Rollout
from hybridc.data import load_data
from hybridc.errors import HybridcError
from hybridc.graph import build_graph, load_spec
from hybridc.spec.train import OptimizerKind, Schedule, TrainSpec
from hybridc.training import DivergenceError, NoSpikesError, Trainer
from hybridc.training.optimizer import Optimizer
from hybridc.training.rates.penalties import compute_penalty
from hybridc.training.scheduler import Scheduler, compute_lr_factor
from hybridc.training.statistics import refresh_statistics
from support.tiny_training import TINY_SPEC


def run_training(overrides=None):
    spec = load_spec(TINY_SPEC, overrides)
    trainer = Trainer(spec, load_data(spec))
    while not trainer.finished:
        trainer.run_epoch()
    return trainer


@pytest.mark.parametrize(
    ("name", "optimizer_class", "options"),
    [
        ("adamw", torch.optim.AdamW, {}),
        ("adam", torch.optim.Adam, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("rmsprop", torch.optim.RMSprop, {"momentum": 0.9}),
    ],
)
def test_updates_match_torch_optimizers_without_neuron_weight_decay(name, optimizer_class, options):
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2, bias=False))
    reference_model = copy.deepcopy(model)
    train_config = TrainSpec(optimizer=name, weight_decay=0.3, neuron_lr_scale=0.5, clip_norm=0.7, momentum=0.9)
    optimizer = Optimizer(
        model, [model[0].bias], [model[1].weight], train_config.model_copy(update={"spiking_weight_decay": 0.1})
    )
    groups = [
        {"params": [reference_model[0].weight], "weight_decay": 0.3},
        {"params": [reference_model[1].weight], "weight_decay": 0.1},
        {"params": [reference_model[0].bias], "weight_decay": 0, "lr": 0.05},
    ]
    reference_optimizer = optimizer_class(groups, lr=0.1, **options)
    for x in torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(0)):
        model(x).square().sum().backward()
        optimizer.step(0.1)
        reference_model(x).square().sum().backward()
        nn.utils.clip_grad_norm_(reference_model.parameters(), 0.7)
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


@pytest.mark.parametrize(
    ("schedule", "expected_factors"),
    [
        (Schedule(kind="steps"), {0: 1, 0.19: 1, 0.2: 0.2, 0.79: 0.2, 0.8: 0.04, 0.95: 0.008}),
        (Schedule(kind="one_cycle", warmup=0.3), {0: 0.04, 0.15: 0.52, 0.3: 1, 0.65: 0.5, 1: 0}),
        (Schedule(kind="cosine"), {0: 1, 0.5: 0.5, 1: 0}),
        (Schedule(kind="constant"), {0: 1, 0.9: 1}),
    ],
)
def test_lr_factors_match_schedule(schedule, expected_factors):
    assert {fraction: compute_lr_factor(schedule, fraction) for fraction in expected_factors} == pytest.approx(
        expected_factors
    )


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({"activity": 2}, 2 * (30 / 1728 + 6 / 432) / 2),
        ({"bandwidth": 3}, 3 * 6 / 432),
        ({"homeostasis": 0.1, "target_spikes": 30}, 0.1 * 0.5 * (6**2 + 18**2) / 2),
    ],
)
def test_penalties_match_formula(weights, expected):
    layers = {"first": {"channels": 1}, "last": {"op": "pool"}}  # 144 and 36 neurons, for 12 steps
    spec = load_spec(TINY_SPEC, {"backbone.layers": layers, "train.penalties": weights, "train.rate_band": None})
    rollout = Rollout(counts=None, spikes=torch.tensor([[20.0, 4], [40, 8]]), maps=None)
    assert float(compute_penalty(rollout, build_graph(spec), spec.train)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("weights", "metric"),
    [
        ({"activity": 30}, "synops"),
        ({"bandwidth": 30}, "bandwidth_mev_s"),
        ({"homeostasis": 1e-3, "target_spikes": 80}, "synops"),
    ],
)
@pytest.mark.slow
def test_penalties_reduce_spike_count(weights, metric):
    baseline_row, penalized_row = (
        run_training({"train.penalties": penalties, "train.rate_band": None}).history[-1] for penalties in ({}, weights)
    )
    assert penalized_row[f"validation_{metric}"] < 0.8 * baseline_row[f"validation_{metric}"]


@pytest.mark.parametrize(
    "option", [{"train.random_membranes": True}, {"train.label_smoothing": 0.3}, {"train.seed": 1}]
)
@pytest.mark.slow
def test_option_changes_result_deterministically(option):
    baseline_loss, first_loss, second_loss = (
        run_training(overrides).history[-1]["train_loss"] for overrides in ({}, option, option)
    )
    assert first_loss == second_loss != baseline_loss


def test_training_converges_and_preserves_global_rng_state():
    rng_state = torch.get_rng_state()
    trainer = run_training({"data.limit": 200, "data.classes": ["bar", "pillar"], "train.epochs": 6})
    assert trainer.get_metrics()["validation"]["accuracy"] >= 0.9
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_all_layers_of_deep_chain_fire_and_update(seed):
    layers = {f"layer{index}": {"channels": 4} for index in range(8)}
    spec = load_spec(
        TINY_SPEC, {"backbone.layers": layers, "input.steps": 24, "train.seed": seed, "train.weight_decay": 0}
    )
    trainer = Trainer(spec, load_data(spec))
    trainer.run_epoch()
    previous_state = copy.deepcopy(trainer.model.backbone.state_dict())
    trainer.run_epoch()
    assert min(trainer.get_metrics()["validation"]["rates"].values()) > 0
    for name in layers:
        assert not torch.equal(trainer.model.backbone.layers[name].weight, previous_state[f"layers.{name}.weight"])


@pytest.mark.parametrize(
    "network",
    [
        {"neuron.model": "relu"},
        {"backbone.family": "ffann"},
        {"backbone.family": "ffsnn", "train.lr": 2e-3, "train.initial_rate": 0.05},
    ],
)
@pytest.mark.slow
def test_baseline_networks_reduce_loss(network):
    history = run_training({**network, "data.classes": ["bar", "pillar"], "train.epochs": 6}).history
    assert history[-1]["train_loss"] < history[0]["train_loss"]


@pytest.mark.parametrize(("limit", "batch_size"), [(60, 2), (60, 44), (60, 1000)])
def test_batches_cover_all_samples_with_minimum_size_two(limit, batch_size, monkeypatch):
    spec = load_spec(TINY_SPEC, {"data.limit": limit, "train.batch_size": batch_size, "train.initial_rate": None})
    data, batches = load_data(spec), []
    trainer = Trainer(spec, data)
    build_batch = trainer.objective.build_training_batch
    monkeypatch.setattr(
        trainer.objective, "build_training_batch", lambda *args: batches.append(args[1]) or build_batch(*args)
    )
    trainer.run_epoch()
    assert sorted(index for batch in batches for index in batch) == list(range(len(data.train)))
    assert min(map(len, batches)) >= 2


def test_refreshed_statistics_match_batches():
    trainer = run_training()
    batch = trainer.data.train.batch(range(20))
    refresh_statistics(trainer.model, [batch])
    norm = next(module for module in trainer.model.head.modules() if isinstance(module, nn.BatchNorm2d))
    torch.testing.assert_close(norm.running_mean, trainer.model.backbone(batch).detach().mean((0, 1, 3, 4)))
    assert norm.momentum == 0.1


def test_variance_floor_limits_gain_of_silent_channel():
    trainer = run_training()
    model, batch = trainer.model, trainer.data.train.batch(range(20))
    model.backbone.layers[model.graph.backbone.output.name].weight.data[0] = 0
    refresh_statistics(model, [batch])
    norm = next(module for module in model.head.modules() if isinstance(module, nn.BatchNorm2d))
    counts = model.backbone(batch).detach()[:, 0]
    assert not counts[:, 0].any()
    counts[0, 0, 0, 0] = 1
    assert norm.eval()(counts)[0, 0, 0, 0].item() == pytest.approx(norm.train()(counts)[0, 0, 0, 0].item(), rel=0.01)


def test_divergence_silence_and_missing_device_raise_errors():
    with pytest.raises(DivergenceError, match=r"Lower train\.lr"):
        run_training({"train.lr": 1e30})
    spec = load_spec(TINY_SPEC, {"train.rate_band": None, "train.initial_rate": None, "train.lr": 1e-6})
    trainer = Trainer(spec, load_data(spec))
    trainer.model.backbone.layers["stem"].weight.data.fill_(-1)
    with pytest.raises(NoSpikesError, match="silent"):
        trainer.run_epoch()
    with pytest.raises(HybridcError, match="is not available"):
        run_training({"train.device": "cuda:99"})


@pytest.mark.parametrize(("model", "has_decay"), [("lif", False), ("relu", True)])
def test_weight_decay_skips_spiking_layers(model, has_decay):
    spec = load_spec(TINY_SPEC, {"neuron.model": model})
    trainer = Trainer(spec, load_data(spec))
    weight = trainer.model.backbone.layers["stem"].weight
    initial_weight, weight.grad = weight.detach().clone(), torch.zeros_like(weight)
    trainer.optimizer.step(1.0)
    torch.testing.assert_close(weight.detach(), initial_weight * (1 - has_decay * spec.train.weight_decay))


@pytest.mark.parametrize("kind", typing.get_args(OptimizerKind))
def test_optimizer_reduces_loss_and_resumes_from_state(kind):
    def run_updates(model, optimizer):
        for _ in range(3):
            (loss := model(torch.ones(3)).square().sum()).backward()
            optimizer.step(0.01)
        return loss.item()

    torch.manual_seed(0)
    model, train_config = nn.Linear(3, 2), TrainSpec(optimizer=kind, momentum=0.5)
    optimizer = Optimizer(model, [], [], train_config)
    initial_loss = run_updates(model, optimizer)
    resumed_optimizer = Optimizer(model_copy := copy.deepcopy(model), [], [], train_config)
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert run_updates(model, optimizer) == run_updates(model_copy, resumed_optimizer) < initial_loss


@pytest.mark.parametrize(
    ("schedule", "expected_lrs"),
    [
        ({"kind": "exponential", "options": {"gamma": 0.5}}, [1, 0.5, 0.25, 0.125]),
        ({"kind": "warm_restarts", "options": {"T_0": 2}}, [1, 0.5, 1, 0.5]),
        ({"kind": "plateau", "options": {"patience": 0}}, [1, 1, 0.1, 0.01]),
    ],
)
def test_torch_schedulers_step_per_epoch_and_resume(schedule, expected_lrs):
    train_config = load_spec(TINY_SPEC, {"train.lr": 1, "train.schedule": schedule}).train
    history, scheduler = [{"validation_loss": 1.0}] * 3, Scheduler(train_config)
    assert [scheduler.get_lr(history[:epoch], 0.5) for epoch in range(4)] == pytest.approx(expected_lrs)
    assert Scheduler(train_config).get_lr(history, 0) == pytest.approx(expected_lrs[-1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.optimizer_options": {"nesterov": True}}, "no option 'nesterov'(.|\\n)*AdamW accepts: betas"),
        ({"train.optimizer_options": {"eps": -1}}, "train.optimizer_options: Invalid epsilon"),
        ({"train.schedule.kind": "exponential"}, "train.schedule.options.*gamma"),
        ({"train.schedule.options": {"gamma": 0.5}}, "one_cycle takes no options"),
    ],
)
def test_invalid_options_are_reported(overrides, message):
    with pytest.raises(HybridcError, match=message):
        run_training(overrides)

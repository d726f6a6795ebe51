"""Training defaults for long chains of spiking layers."""

import pytest
import torch

from hybridc.data import load_data
from hybridc.graph import build_graph, load_spec
from hybridc.training import Trainer
from hybridc.training.rates.chains import is_spiking_chain
from support.tiny_training import TINY_SPEC

FFSNN_OVERRIDES = {"backbone": {"family": "ffsnn", "growth": 2}, "head": {}}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (FFSNN_OVERRIDES, True),
        ({"backbone": {"family": "vgg", "layers_per_block": 3}}, True),
        ({"backbone": {"family": "vgg", "layers_per_block": 2}}, False),
        ({"backbone": {"family": "vgg", "layers_per_block": 3}, "neuron.model": "relu"}, False),
        ({"backbone": {"family": "densenet", "layers_per_block": 3}}, False),
        ({"backbone": {"family": "ms_resnet", "layers_per_block": 3}}, False),
        (FFSNN_OVERRIDES | {"train.rate_band": None}, False),
    ],
)
def test_chain_defaults_apply_above_seven_spiking_layers(overrides, expected):
    spec = load_spec(TINY_SPEC, overrides)
    assert is_spiking_chain(build_graph(spec), spec.train) == expected


@pytest.mark.parametrize(
    ("long_chain_defaults", "rate", "lr", "is_centered"), [(True, 0.08, 0.01, True), (False, 0.25 / 12, 0.002, False)]
)
def test_chain_defaults_set_rate_lr_and_gradient_centering(long_chain_defaults, rate, lr, is_centered, monkeypatch):
    spec = load_spec(
        TINY_SPEC, FFSNN_OVERRIDES | {"train.long_chain_defaults": long_chain_defaults, "train.backend": "torch"}
    )
    trainer, mean_fractions = Trainer(spec, load_data(spec)), []
    weight, step = trainer.model.backbone.layers["b2l1"].weight, trainer.optimizer.step

    def record_and_step(step_lr):
        mean_fractions.append(weight.grad.mean((1, 2, 3)).abs().max() / weight.grad.abs().max())
        step(step_lr)

    monkeypatch.setattr(trainer.optimizer, "step", record_and_step)
    trainer.run_epoch()
    (group,) = (
        group
        for group in trainer.optimizer.torch_optimizer.param_groups
        if any(parameter is weight for parameter in group["params"])
    )
    assert trainer.band.get_calibration_targets()["b1l2"] == pytest.approx(rate)
    assert group["lr_scale"] * spec.train.lr == pytest.approx(lr)
    assert bool(torch.stack(mean_fractions).max() < 1e-5) == is_centered


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_ffsnn_learns_four_nmnist_digits_with_defaults(real_data, seed):
    spec = load_spec(
        {
            "input": {"size": 34, "dt_ms": 8, "steps": 36},
            "backbone": {"family": "ffsnn", "growth": 4},
            "task": {"classes": 4},
            "data": {"path": str(real_data / "nmnist"), "classes": list("0123"), "split": {"validation": 0.25}},
            "train": {"epochs": 12, "seed": seed},
        }
    )
    trainer = Trainer(spec, load_data(spec))
    while not trainer.finished:
        trainer.run_epoch()
    assert trainer.get_metrics()["validation"]["accuracy"] >= 0.8

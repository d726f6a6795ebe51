"""Frame-based input, the rollout DenseNet, its losses, and the Moving Rectangles dataset."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import hybridc
from hybridc.data import load_data
from hybridc.data.datasets.builtin import rectangles
from hybridc.emit import load_module
from hybridc.graph import analyze_graph, build_graph, load_spec
from hybridc.spec import dump_spec
from hybridc.spec.parsing.yaml_text import parse_yaml
from hybridc.training import Trainer
from hybridc.training.rates.penalties import compute_penalty

SMALL_OVERRIDES = {"input.size": 8, "backbone.growth": 2, "backbone.blocks": 2, "backbone.layers_per_block": 2}


@pytest.fixture
def build_small_model(root):
    def build_model(overrides=None):
        torch.manual_seed(0)
        model = hybridc.compile(root / "specs" / "rollout.yaml", SMALL_OVERRIDES | (overrides or {}))
        return model, torch.poisson(torch.ones(3, model.spec.input.steps, 2, 8, 8))

    return build_model


def test_nmnist_network_has_published_size(root):
    model = hybridc.compile(root / "specs" / "rollout.yaml")
    analysis = analyze_graph(model.graph)
    assert analysis.parameters == 319890 == sum(parameter.numel() for parameter in model.parameters())
    assert (analysis.shortest_delay, analysis.longest_delay, analysis.temporal_receptive_field) == (4, 19, 16)
    assert [analysis.layers[name].shape for name in ("pool1", "pool2", "mean")] == [
        (105, 17, 17),
        (180, 8, 8),
        (255, 1, 1),
    ]


@pytest.mark.parametrize("frames", [1, 2, 7, 16])
def test_each_frame_yields_one_output(root, frames):
    spec = load_spec(root / "specs" / "rollout.yaml", {"input.frames": frames})
    assert (spec.input.dt_ms, spec.input.steps) == (300 / frames, frames + 4)
    assert build_graph(spec).intervals == tuple((4 + k, 5 + k) for k in range(frames))
    assert load_spec(parse_yaml(dump_spec(spec))[0]) == spec == load_spec(spec)


def test_output_depends_only_on_temporal_receptive_field(build_small_model):
    model, x = build_small_model({"input.frames": 12})
    x.requires_grad_()
    outputs = model.eval().each_output(model.backbone(x))
    outputs[:, 9].sum().backward()
    input_steps = x.grad.abs().sum((0, 2, 3, 4)).nonzero().flatten().tolist()
    assert input_steps == list(range(10 - analyze_graph(model.graph).temporal_receptive_field, 10)) == [5, 6, 7, 8, 9]
    torch.testing.assert_close(outputs[:, -1], model(x))
    torch.testing.assert_close(outputs, model.step(x.detach())[0])


def test_pools_average_without_parameters(build_small_model):
    model, x = build_small_model()
    raster = model.backbone.raster(x)
    torch.testing.assert_close(raster["pool1"], functional.avg_pool3d(raster["transition1"], (1, 2, 2)))
    assert not [name for name, _ in model.named_parameters() if "pool" in name or "mean" in name]


def test_dropout_masks_channels_per_sample_only_in_training(build_small_model):
    _, x = build_small_model()
    spec = {"input": {"size": 8, "steps": x.shape[1]}, "neuron": {"model": "relu"}, "task": {"classes": 2}}
    spec |= {"backbone": {"layers": {"conv": {"channels": 200}}, "dropout": 0.25}, "outputs": {"per_frame": True}}
    model = hybridc.compile(spec | {"head": {"stacks": []}})
    eval_output = model.eval().backbone(x)
    train_output = model.train().backbone(x)
    is_dropped = (train_output.sum((1, 3, 4)) == 0) & (eval_output.sum((1, 3, 4)) > 0)
    assert 0.18 < is_dropped.float().mean() < 0.32 and not is_dropped[0].equal(is_dropped[1])
    torch.testing.assert_close(train_output, eval_output * ~is_dropped[:, None, :, None, None] / 0.75)
    torch.testing.assert_close(model.step(x)[0], model.each_output(eval_output))


def test_activation_penalty_equals_mean_square(build_small_model):
    model, x = build_small_model({"train.penalties.activation": 3})
    expected = torch.stack([layer.square().mean() for layer in model.eval().backbone.raster(x).values()]).mean()
    torch.testing.assert_close(compute_penalty(model.backbone.rollout(x), model.graph, model.spec.train), 3 * expected)


def test_standardization_matches_paper_formula(build_small_model):
    model, x = build_small_model({"input.standardize": True, "input.frames": 4})
    frames = x[:, :4].flatten(1).numpy()
    mean, std = (torch.tensor(statistic(frames, 1)).view(-1, 1, 1, 1, 1) for statistic in (np.mean, np.std))
    reference, _ = build_small_model({"input.frames": 4})
    reference.load_state_dict(model.state_dict())
    expected = reference.eval()(((x - mean) / (6 * std) + 0.5).clamp(0, 1))
    emitted_model = load_module(model.graph).Model().eval()
    emitted_model.load_state_dict(model.eval().state_dict())
    for actual in (
        model(hybridc.EventBatch.from_dense(x)),
        emitted_model(x),
        emitted_model.step(x)[0][:, -1],
        model.step(x)[0][:, -1],
    ):
        torch.testing.assert_close(actual, expected)
    assert model(x * 0).isfinite().all()
    with pytest.raises(hybridc.HybridcError, match="complete samples"):
        model.step(x[:, :2])


@pytest.fixture
def small_rectangles_dataset(monkeypatch):
    monkeypatch.setattr(rectangles, "SAMPLE_COUNTS", {"train": 40, "test": 10})


@pytest.mark.parametrize(
    ("weights", "expected_weights"), [("uniform", [1, 1]), ("rising", [1, 2]), ([3, 0], [1, 0]), ("last", [0, 1])]
)
def test_loss_applies_output_weights(root, small_rectangles_dataset, weights, expected_weights):
    overrides = {"train.output_weights": weights, "train.lr": 1e-12, "train.batch_size": 64}
    spec = load_spec(root / "specs" / "rectangles.yaml", overrides)
    trainer = Trainer(spec, load_data(spec))
    row, (x, labels) = trainer.run_epoch(), trainer.data.train.build_labeled_batch(range(36))
    outputs = trainer.model.each_output(trainer.model.backbone(x)).detach()
    losses = [float(functional.cross_entropy(output, torch.tensor(labels))) for output in outputs.unbind(1)]
    assert row["train_loss"] == pytest.approx(np.average(losses, weights=expected_weights), rel=1e-5)
    assert ("validation_mean_accuracy" in row) == (weights != "last")


def test_rectangle_direction_matches_label(root):
    split = load_data(load_spec(root / "specs" / "rectangles.yaml")).test
    x, labels = split.build_labeled_batch(range(len(split)))
    columns = x.to_dense()[:, :2, 0].sum(2)
    first_column, second_column = columns.argmax(2).T
    assert len(split) == 2000 and (columns.sum(2) == 50).all() and (columns.amax(2) == 10).all()
    assert (first_column.min(), first_column.max(), second_column.min(), second_column.max()) == (1, 54, 0, 55)
    assert ((second_column > first_column).numpy() == labels).all() and (second_column != first_column).all()
    assert ((second_column > 27).numpy() == labels).mean() == pytest.approx(0.85, abs=0.025)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"input.dt_ms": 2}, "Specify only two of them"),
        ({"input.frames": 0}, "frames"),
        ({"train.output_weights": [1, 2]}, "2 weights for 8 outputs"),
        ({"train.output_weights": "early"}, "uniform, rising"),
        ({"neuron.model": "lif", "backbone.dropout": 0.2}, "applies to ReLU layers, but the backbone has none"),
    ],
)
def test_invalid_rollout_specs_are_rejected(build_small_model, overrides, message):
    with pytest.raises(hybridc.HybridcError, match=message):
        build_small_model(overrides)


def test_initial_stem_ignores_mean_of_standardized_frames(build_small_model):
    model, x = build_small_model({"input.standardize": True})
    interior = model.backbone.raster(torch.zeros_like(x))["stem"][..., 1:-1, 1:-1]
    assert interior.abs().max() < 1e-6 < model.backbone.raster(x)["stem"][..., 1:-1, 1:-1].mean()

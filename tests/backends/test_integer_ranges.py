"""Tests that a quantized layer approximates its float layer at any scale, and saturates on overflow."""

import pytest
import torch

import hybridc
from hybridc.graph import load_spec
from support.engine_checks import assert_matches_reference
from support.linked_library import assert_library_matches_model
from support.quantized_graphs import quantize_spec
from support.small_specs import make_spec

NO_HEAD = {"stacks": []}


def create_linear_spec(neuron=None, **fields):
    layers = {"a": {"op": "linear", "channels": 8, "delay": 0, **fields}}
    return make_spec(layers, 1, 30, 400, neuron={"tau_mem_ms": 10} | (neuron or {}), head=NO_HEAD)


@torch.no_grad()
def create_model(spec, weight_range, backend="torch"):
    torch.manual_seed(0)  # fixes the order of per-channel thresholds
    model = hybridc.compile(spec, backend=backend).eval()
    model.backbone.layers["a"].weight.uniform_(*weight_range, generator=torch.Generator().manual_seed(0))
    return model


def draw_spikes(density):
    return (torch.rand(4, 30, 400, 1, 1, generator=torch.Generator().manual_seed(1)) < density).float()


@pytest.mark.parametrize(
    ("neuron", "weight_range", "density"),
    [
        ({"threshold": 0.1}, (-0.0002, 0.0006), 0.3),
        ({"threshold": 0.01}, (-0.0002, 0.0004), 0.1),
        ({"threshold": 100}, (-2, 4), 0.1),
        ({"threshold": 100, "model": "adlif"}, (-2, 4), 0.1),
        ({"threshold": 0.1, "model": "alif"}, (-0.01, 0.02), 0.1),
        ({"parameters": {"threshold": {"value": [0.01, 100]}}}, (0, 0.1), 0.3),
        ({}, (0, 0.6), 0.3),
        ({"model": "alif"}, (0, 0.6), 0.02),
        ({"tau_syn_ms": 5}, (-10, 10), 0.3),
        ({"threshold": 0.01}, (-100, 80), 0.005),
    ],
)
def test_spike_counts_match_float_layer_at_any_scale(neuron, weight_range, density):
    spec, x = create_linear_spec(neuron), draw_spikes(density)
    float_model, integer_model = create_model(spec, weight_range), create_model(quantize_spec(spec), weight_range)
    expected, actual = (model.backbone.raster(x)["a"].sum().item() for model in (float_model, integer_model))
    assert expected > 50 and actual == pytest.approx(expected, rel=0.03)
    assert min(len(weights.unique()) for weights in integer_model.backbone.layers["a"].effective_weight()) > 64


def test_bias_is_scaled_with_threshold():
    spec, x = create_linear_spec({"threshold": 100}, bias=True), draw_spikes(0.1)
    counts = []
    for model in (create_model(spec, (-1, 1)), create_model(quantize_spec(spec), (-1, 1))):
        model.backbone.layers["a"].bias.data.fill_(40)
        counts.append(model.backbone.raster(x)["a"].sum().item())
    assert counts[0] > 50 and counts[1] == pytest.approx(counts[0], rel=0.03)


@pytest.mark.parametrize("weight_range", [(-1e-4, 1e-4), (0, 0.6), (-100, 100)])
def test_leaky_integrator_output_matches_float_layer(weight_range):
    spec, x = create_linear_spec({"model": "li"}), draw_spikes(0.3)
    expected = create_model(spec, weight_range).backbone.raster(x)["a"]
    actual = create_model(quantize_spec(spec), weight_range, "event").backbone.raster(x)["a"]
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_gradients_match_float_layer_at_large_threshold():
    spec, x = create_linear_spec({"threshold": 100, "detach_reset": True}), draw_spikes(0.1)
    gradients = []
    for model in (create_model(spec, (-2, 4)), create_model(quantize_spec(spec), (-2, 4))):
        model.backbone(x).sum().backward()
        gradients.append(model.backbone.layers["a"].weight.grad)
    assert (gradients[1] - gradients[0]).norm() < 0.2 * gradients[0].norm()


def test_weights_below_voltage_resolution_match_reference():
    spec = quantize_spec(create_linear_spec({"threshold": 0.1}))
    model, reference = (create_model(spec, (-0.0002, 0.0006), backend) for backend in ("event", "torch"))
    assert (model.backbone.layers["a"].effective_weight() * 1024).frac().any()
    assert assert_matches_reference(model, reference, draw_spikes(0.3), noise_seed=0)[0].spikes.any()


@pytest.mark.parametrize("backend", ["torch", "event"])
def test_drive_saturation_is_independent_of_spike_order(backend):
    model = create_model(quantize_spec(create_linear_spec()), (0, 0), backend)
    signs = torch.tensor([1.0, -1.0]).repeat_interleave(200)
    model.backbone.layers["a"].weight.data[:, :, 0, 0] = torch.stack([signs, -signs] * 4)
    x = torch.zeros(4, 30, 400, 1, 1)
    x[0, 0], x[1, 0], x[2, 0] = 1, 1, 100  # partial sums reach 20,000 thresholds and then cancel
    x[1:3, 0, 0] += 2  # the net drive is 2 or -2 thresholds
    x[3, 0, :200] = 70_000
    spikes = model.backbone.raster(x)["a"][:, 0, :2].flatten(1)
    assert spikes.tolist() == [[0, 0], [1, 0], [1, 0], [1, 0]]


@pytest.mark.parametrize(("op", "backend"), [("identity", "torch"), ("identity", "event"), ("max_pool", "event")])
def test_event_counts_are_exact_up_to_int16_limit(op, backend, tmp_path):
    layers = {"sum": {"op": op, "neuron": {"model": "none"}, "delay": 0}, "a": {"channels": 2, "delay": 0}}
    counts = torch.tensor([31.0, 32, 40, 64, 256, 32767, 32768, 70_000])
    head = {"stacks": [{"layers": {"merge": {"op": "linear", "channels": 2, "from": ["input", "backbone.sum"]}}}]}
    model = hybridc.compile(quantize_spec(make_spec(layers, 4, len(counts), head=head)), backend=backend).eval()
    x = torch.zeros(1, len(counts), 2, 4, 4)
    x[0, :, 1, 0, 0] = counts
    for batch in (x, hybridc.EventBatch.from_dense(x)):
        assert torch.equal(model.backbone.raster(batch)["sum"].sum((0, 2, 3, 4)), counts.clamp(max=32767))
    if (op, backend) == ("identity", "torch"):
        assert_library_matches_model(model, x, tmp_path)


def test_large_average_pool_weight_does_not_underflow():
    layers = {"a": {"op": "global_avg_pool", "neuron": {"model": "li", "tau_mem_ms": 0}, "delay": 0}}
    model = hybridc.compile(quantize_spec(make_spec(layers, 60, 1, head=NO_HEAD)), backend="torch")
    assert model.backbone.raster(torch.ones(1, 1, 2, 60, 60))["a"].flatten().tolist() == pytest.approx([1, 1], 0.01)


@pytest.mark.parametrize("backend", ["torch", "event"])
def test_stored_version_2_spec_preserves_arithmetic(backend):
    spec, x = quantize_spec(create_linear_spec()) | {"version": 2}, draw_spikes(0.3)
    counts = [
        create_model(load_spec(spec, stored=stored), (0, 0.6), backend).backbone.raster(x)["a"].sum()
        for stored in (False, True)
    ]
    assert counts == [960, 461]  # the release with spec version 2 produces 461

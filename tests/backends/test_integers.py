"""Tests that a quantized backbone is bit-exact across backends and exports."""

import importlib
import re
import subprocess

import numpy as np
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

import hybridc
from hybridc.backends.event.plan import maps
from hybridc.cli import app
from hybridc.emit import load_module
from hybridc.emit.exports import build_export_files
from hybridc.errors import InputError
from hybridc.formulas import apply_op, evaluate_formulas, make_symbol
from hybridc.graph import analyze_graph
from hybridc.neurons.fixed_point_floats import lower_to_float32
from support.engine_checks import assert_matches_reference, make_random_input
from support.linked_library import assert_library_matches_model, require_toolchain
from support.quantized_graphs import (
    assert_equal_rasters,
    build_calibrated_pair,
    make_random_quantized_spec,
    quantize_spec,
    rescale_layers,
)
from support.small_specs import make_graph, make_spec

FULL = pytest.mark.full


def build_mixed_layer_pair():
    """Return a calibrated model pair with norm, bias, merge, max pool and learned delays, and its input."""
    layers = {
        "a": {"channels": 5, "norm": True, "neuron": {"model": "alif"}},
        "b": {"channels": 5, "bias": True, "dilation": 2, "neuron": {"tau_syn_ms": 3}},
        "sum": {"op": "identity", "from": ["a", "b"], "merge": "add"},
        "pool": {"op": "max_pool"},
        "c": {"op": "linear", "channels": 9, "from": [{"layer": "pool", "delay": {"learn": "synapse", "max": 13}}]},
    }
    return build_calibrated_pair(quantize_spec(make_spec(layers, (6, 7), 20, head={"stacks": []}), 4))


def create_rescaled_reference(seed):
    """Return a reference model, and an input whose last sample overflows 16 bits."""
    model, reference, x = build_calibrated_pair(make_random_quantized_spec(seed), seed, backend="torch")
    rescale_layers(model, reference, seed)
    x[2] *= 30
    return reference, x


def test_float32_emulation_of_int16_product_is_exact():
    rng = np.random.default_rng(0)
    x, factor = np.concatenate([rng.integers(-32767, 32768, (2, 200_000)), [[-32768, 32767], [-32767, 32767]]], 1)
    values = {make_symbol("x"): np.float32(x / 1024), make_symbol("factor"): np.float32(factor / 1024)}
    formulas = lower_to_float32([apply_op("scale", *values)])
    (product,) = evaluate_formulas(formulas, values, {"floor": np.floor, "detach": lambda x: x})
    assert product.dtype == np.float32
    np.testing.assert_array_equal(product * 1024, (x * factor + 16384) >> 15)


@pytest.mark.parametrize("backend", ["torch", "event"])
def test_documented_arithmetic_matches_backend(backend, root):
    manual = (root / "docs" / "integers.md").read_text(encoding="utf-8")
    namespace = {}
    exec(manual.split("## The arithmetic")[1].split("```python\n")[1].split("```")[0], namespace)
    layers = {"a": {"op": "linear", "channels": 16, "bias": True, "from": [{"layer": "input", "delay": 0}]}}
    spec = quantize_spec(make_spec(layers, 1, 300, 4, neuron={"threshold": 0.7}, head={"stacks": []}))
    torch.manual_seed(0)
    model = hybridc.compile(spec, backend=backend).eval()
    layer = model.backbone.layers["a"]
    channel_scales = torch.logspace(-1, 1, 16).view(-1, 1, 1, 1)  # the largest ones overflow int16
    layer.weight.data = torch.randn(16, 4, 1, 1) * channel_scales
    layer.bias.data.normal_(0, 0.05)
    x = torch.randint(3, (1, 300, 4, 1, 1)).float()
    weight, bias = ((values * 1024).long() for values in (layer.effective_weight().flatten(1), layer.effective_bias()))
    drives = x.view(300, 4).long() @ weight.T
    assert drives.abs().max() > 32768
    scale, _ = layer.get_scales()
    beta, threshold = round(layer.beta.item() * 32768), round((layer.threshold * scale).item() * 1024)
    rasters = model.backbone.raster(x)["a"].view(300, 16).T.tolist()
    for drive, channel_bias, spikes in zip(drives.T.tolist(), bias.tolist(), rasters, strict=True):
        voltage = 0
        for step in range(300):
            spike, voltage = namespace["lif"](voltage, drive[step], beta, threshold, channel_bias)
            assert spike == spikes[step]


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_each_channel_uses_requested_bit_width(bits):
    model = hybridc.compile(quantize_spec(make_spec({"a": {"channels": 6, "norm": True}}, channels=40), bits))
    layer = model.backbone.layers["a"]
    channel_pairs = zip(layer.effective_weight() * 1024, layer.get_unrounded_parameters()[0] * 1024, strict=True)
    for integer_weights, float_weights in channel_pairs:
        assert torch.equal(integer_weights, integer_weights.round())
        levels = integer_weights.long() // np.gcd.reduce(integer_weights.long().flatten().numpy())
        assert 2 ** (bits - 2) <= levels.abs().max() < 2 ** (bits - 1)
        assert (integer_weights - float_weights).norm() < {8: 0.02, 4: 0.2, 2: 0.55}[bits] * float_weights.norm()


@pytest.mark.parametrize("seed", [seed if seed in (9, 11) else pytest.param(seed, marks=FULL) for seed in range(12)])
@pytest.mark.slow
def test_spikes_and_gradients_match_reference(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(maps, "TILE_SKIPPING_THRESHOLD", 0)
    model, reference, x = build_calibrated_pair(make_random_quantized_spec(seed), seed)
    assert model.backbone.backends.select_backend()[0].program.layout.uses_integers
    assert_equal_rasters(model, reference, x)
    assert_equal_rasters(model, reference, x * 40.3)  # non-integer input that overflows int16
    with torch.no_grad():
        assert torch.equal(model.backbone(hybridc.EventBatch.from_dense(x)), reference.backbone(x))
    assert torch.equal(model.backbone(x), reference.backbone(x))
    _, gradients = assert_matches_reference(model, reference, x)
    assert any(gradient.any() for gradient in gradients.values())

    rescale_layers(model, reference, seed, (0.5, 0.3), (1,))  # all gradients remain nonzero
    assert_matches_reference(model, reference, torch.cat([x, x * 10]))
    rescale_layers(model, reference, seed + 1)
    assert_equal_rasters(model, reference, torch.cat([x, x * 40, x * 1000]))


@pytest.mark.parametrize("neuron_model", [pytest.param("if", marks=FULL), "alif"])
def test_tile_skipping_is_bit_exact(neuron_model):
    spec = quantize_spec(
        make_spec({"a": {"channels": 8}}, (100, 90), 25, neuron={"model": neuron_model}, head={"stacks": []})
    )
    model, reference, x = build_calibrated_pair(spec, density=0.001)
    assert model.backbone.backends.select_backend()[0].program.layout.maps["a"].skips_tiles
    assert_equal_rasters(model, reference, x[:1])
    x[1, 5:20:4] *= 100  # these steps overflow 16 bits
    assert_equal_rasters(model, reference, x[1:2])


def test_chunked_stream_is_bit_exact():
    model, reference, x = build_mixed_layer_pair()
    state, outputs = None, []
    for chunk in x.split([1, 4, x.shape[1] - 5], 1):
        spikes, state = model.backbone.step(chunk, state)
        outputs.append(spikes.to_dense())
    expected = reference.backbone.raster(x)[model.graph.backbone.output.name]
    assert expected.any() and torch.equal(torch.cat(outputs, 1), expected)


@pytest.mark.slow
def test_torch_and_onnx_exports_are_bit_exact():
    model, reference, x = build_mixed_layer_pair()
    rescale_layers(model, reference, 0)
    x[2] *= 30
    expected = model.backbone.raster(x)["c"]
    emitted_model = load_module(model.graph).Model().eval()
    emitted_model.load_state_dict(model.state_dict())
    assert expected.any() and torch.equal(emitted_model.backbone(x)[:, 0], expected.sum(1))
    session = onnxruntime.InferenceSession(build_export_files(model.graph, model.state_dict(), "onnx")["backbone.onnx"])
    input_names = [port.name for port in session.get_inputs()]
    torch_state = emitted_model.backbone.create_zero_state(x[:, 0])
    onnx_state = [torch_state[name].numpy() for name in input_names[1:]]
    for frame, spikes in zip(x.unbind(1), expected.unbind(1), strict=True):
        actual, *onnx_state = session.run(None, dict(zip(input_names, [frame.numpy(), *onnx_state], strict=True)))
        np.testing.assert_array_equal(actual, spikes)
        torch_state = emitted_model.backbone.step(frame, torch_state)[1]
    for name, values in zip(input_names[1:], onnx_state, strict=True):
        np.testing.assert_array_equal(values, torch_state[name].detach())


@pytest.mark.parametrize(
    ("cpu", "seed"),
    [pytest.param("native", 3, marks=FULL), ("x86-64", 4), ("aarch64", 7), pytest.param("aarch64", 8, marks=FULL)],
)
def test_library_is_bit_exact(cpu, seed, tmp_path):
    reference, x = create_rescaled_reference(seed)
    assert_library_matches_model(reference, x, tmp_path, cpu)


def test_library_with_pooling_and_learned_delays_is_bit_exact(tmp_path):
    _, reference, x = build_mixed_layer_pair()
    assert_library_matches_model(reference, x, tmp_path)


@pytest.mark.slow
def test_tutorial_program_matches_model(root, tmp_path, monkeypatch):
    require_toolchain("native")
    manual = (root / "docs" / "integers.md").read_text(encoding="utf-8")
    commands, link_script = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    for _, command, *arguments in map(str.split, commands.splitlines()):
        importlib.import_module(f"hybridc.cli.{command}")
        overrides = ["--set", "train.epochs=1", "--set", "data.limit=64"] * (command == "train")
        assert CliRunner().invoke(app, [command, *arguments, *overrides], catch_exceptions=False).exit_code == 0
    model = hybridc.load("runs/int8")
    x = make_random_input(model, 0, batch_size=1)
    events = np.argwhere(x[0].numpy()).repeat(x[x > 0].long(), 0)
    np.savetxt("events.txt", events[:, [0, 3, 2, 1]], "%d")
    (tmp_path / "count.c").write_text(re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1])
    subprocess.run(link_script, shell=True, check=True)
    expected = model.backbone(x).detach().flatten()
    assert expected.any() and np.loadtxt("counts.txt").tolist() == expected.tolist()
    assert (tmp_path / "device" / "network.json").exists()
    with pytest.raises(InputError, match="NIR cannot express a quantized"):
        build_export_files(model.graph, model.state_dict(), "nir")


def test_analysis_reports_quantized_byte_counts():
    spec = make_spec({"a": {"channels": 4, "bias": True}, "b": {"op": "avg_pool"}}, 4)
    float_analysis = analyze_graph(make_graph(spec))
    integer_analysis = analyze_graph(make_graph(quantize_spec(spec, 4)))
    assert (float_analysis.weight_bytes, integer_analysis.weight_bytes) == (4 * (72 + 4), 72 // 2 + 2 * (4 + 4))
    assert (float_analysis.layers["b"].state_bytes, integer_analysis.layers["b"].state_bytes) == (4 * 16, 2 * 16)
    assert integer_analysis.metrics["state_bytes"] == 2 * integer_analysis.state_size


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone.quantize.weights": 3}, "8, 4, 2"),
        ({"backbone.quantize.state": 8}, "16"),
        ({"neuron.model": "resonate"}, r"'(sin|cos)\(omega\)' is rounded differently"),
        ({"neuron.model": "relu"}, "layer 'a' outputs values that are not spikes"),
        ({"neuron.model": "alif", "neuron.parameters.gain": 300}, "'gain' exceeds 256"),
        ({"neuron.model": {"state": ["v"], "step": "v = v * v + input\nspike = fire(v - 1)"}}, "'v . v' has no"),
        ({"neuron.model": {"state": ["v"], "step": "v = 9 * v + input\nspike = fire(v - 1)"}}, "exceeds 8"),
        ({"input.standardize": True}, "cannot be combined with input.standardize"),
        ({"backbone.layers.b": {"op": "global_avg_pool"}, "input.size": 129}, "averages 16,641 values"),
    ],
)
def test_spec_without_integer_form_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        make_graph(quantize_spec(make_spec({"a": {"channels": 2}, "b": {"channels": 2}}, 12)), overrides)

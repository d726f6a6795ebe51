"""Bias, norm, dilation, max_pool, identity, learned delays and the families that use them."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

import hybridc
from hybridc.emit import load_module
from hybridc.emit.exports import build_export_files
from hybridc.errors import InputError
from hybridc.graph import analyze_graph, count_operations, load_spec
from hybridc.model.conversion import compute_activation_scales, convert_to_analog, convert_to_spiking
from hybridc.spec import dump_spec
from hybridc.spec.parsing.yaml_text import parse_yaml
from support.engine_checks import assert_matches_reference, build_model_pair, make_random_input
from support.random_graphs import make_extended_spec, make_pooling_spec
from support.seeds import split_cases
from support.small_specs import PASS_THROUGH_NEURON, make_graph, make_model, make_spec

NO_NEURON = {"neuron": {"model": "none"}, "delay": 0}
CHANNEL_DELAY, SYNAPSE_DELAY = {"learn": "channel", "max": 3}, {"learn": "synapse", "max": 2}
MIXED_LAYERS = {
    "a": {"channels": 3, "bias": True, "dilation": 2, "delay": CHANNEL_DELAY},
    "b": {"channels": 3, "norm": True, "from": ["a", {"layer": "b", "delay": SYNAPSE_DELAY}]},
    "sum": {"op": "identity", "from": ["a", "b"], "merge": "add"},
    "pool": {"op": "max_pool"},
    "out": {"op": "linear", "channels": 4, "from": ["pool", "out"]},
}


def compile_layers(layers, backend="torch", **sections):
    torch.manual_seed(0)
    return hybridc.compile(make_spec(layers, **{"head": {"stacks": []}} | sections), backend=backend)


def assert_kernels_match_reference(spec, seed):
    model, reference = build_model_pair(spec, seed)
    x = make_random_input(model, seed, density=0.15)
    with torch.no_grad():
        for layer in model.backbone.layers.values():
            if layer.bias is not None:
                layer.bias.normal_(0, 0.05)
    model.backbone.calibrate(x, 0.1)
    reference.load_state_dict(model.state_dict())
    rollout, gradients = assert_matches_reference(model.eval(), reference.eval(), x)
    assert model.backend == "event" and rollout.spikes.any() and any(tensor.any() for tensor in gradients.values())
    return model, x, gradients


@pytest.mark.parametrize("seed", split_cases(range(6), range(3)))
def test_kernels_match_reference(seed):
    model, x, _ = assert_kernels_match_reference(make_extended_spec(seed), seed)
    assert analyze_graph(model.graph).parameters == sum(parameter.numel() for parameter in model.parameters())
    torch.testing.assert_close(model.step(x[:, 5:], model.step(x[:, :5])[1])[0][:, -1], model(x))


@pytest.mark.parametrize("seed", split_cases(range(5), range(3)))
@pytest.mark.slow
def test_kernels_match_reference_with_pooling_and_multiple_outputs(seed):
    model, x, gradients = assert_kernels_match_reference(make_pooling_spec(seed), seed)
    assert all(gradient.any() for gradient in gradients.values())
    torch.testing.assert_close(model.step(x[:, 5:], model.step(x[:, :5])[1])[0][:, -1], model(x))


@pytest.mark.parametrize("op", ["conv", "linear"])
@pytest.mark.parametrize("learn", ["channel", "synapse"])
def test_long_learned_delays_use_one_kernel_edge(learn, op):
    delay = {"learn": learn, "min": 1, "max": 14}
    layers = {"a": {"channels": 5, "op": op, "stride": 2 if op == "conv" else None, "delay": delay}}
    layers["b"] = {"channels": 9, "op": op, "from": ["a", {"layer": "b", "delay": delay}]}
    model, x, _ = assert_kernels_match_reference(make_spec(layers, steps=30, head={"stacks": []}), 0)
    backend, _ = model.backbone.backends.select_backend()
    assert [len(edges) for edges in backend.program.layout.incoming.values()] == [1, 2]
    torch.testing.assert_close(model.step(x[:, 11:], model.step(x[:, :11])[1])[0][:, -1], model(x))


@pytest.mark.parametrize(
    "backbone",
    [
        {"family": "sew_resnet", "growth": 4, "blocks": 1},
        {"family": "ms_resnet", "growth": 4, "layers_per_block": 1},
        {"family": "mlp", "growth": 16, "recurrent": True, "edges": {"*->*": {"delay": CHANNEL_DELAY}}},
    ],
    ids=lambda backbone: backbone["family"],
)
@pytest.mark.slow
def test_families_run_on_kernels_with_nonzero_gradients(backbone):
    spec = make_spec("vgg", size=(4, 6)) | {"backbone": backbone}
    model, x, gradients = assert_kernels_match_reference(spec, 0)
    assert all(gradient.any() for gradient in gradients.values())
    assert model(hybridc.EventBatch.from_dense(x)).equal(model(x))
    assert load_spec(parse_yaml(dump_spec(model.spec))[0]) == model.spec


def test_ops_match_pytorch():
    layers = {
        "conv": {"channels": 2, "bias": True, "norm": True, "dilation": 2, **NO_NEURON},
        "sum": {"op": "identity", "from": ["conv", "input"], "merge": "add", **NO_NEURON},
        "pool": {"op": "max_pool", "kernel": 3, "stride": 2, "padding": 1, **NO_NEURON},
    }
    model = compile_layers(layers).eval()
    conv, x = model.backbone.layers["conv"], make_random_input(model, 0, density=0.5)
    for tensor in (conv.bias, conv.norm.weight, conv.norm.bias, conv.norm.running_mean, conv.norm.running_var):
        tensor.data.uniform_(0.5, 2)
    frames = x.flatten(0, 1)
    drive = conv.norm(functional.conv2d(frames, conv.weight, conv.bias, padding=2, dilation=2))
    expected = functional.max_pool2d(drive + frames, 3, 2, 1)
    torch.testing.assert_close(model.backbone.raster(x)["pool"].flatten(0, 1), expected)


def test_pool_has_default_neuron_only_for_analog_input():
    layers = {
        "a": {"channels": 2},
        "spikes": {"op": "max_pool"},
        "b": {"channels": 2, **NO_NEURON},
        "drives": {"op": "max_pool"},
    }
    model = compile_layers(layers, "auto")
    assert [layer.neuron.model for layer in model.graph.backbone.layers] == ["lif", "none", "none", "lif"]
    assert [layer.emits_spikes for layer in model.graph.backbone.layers] == [True, True, False, True]


def test_norm_matches_batch_norm_except_for_gradient_through_statistics():
    model = compile_layers({name: {"channels": 3, "norm": True, **NO_NEURON} for name in "ab"}, steps=4)
    first_layer, layer = model.backbone.layers.values()
    x, grad_output = make_random_input(model, 0, density=0.5), torch.randn(3, 1, 3, 5, 5)

    def apply_layer(module, frames, statistics_input):
        """Apply the convolution and a batch norm whose statistics are computed from `statistics_input`."""
        drive, sample = (functional.conv2d(tensor, module.weight, padding=1) for tensor in (frames, statistics_input))
        variance, mean = torch.var_mean(sample, (0, 2, 3), correction=0, keepdim=True)
        normalized = (drive - mean) * (variance + module.norm.eps).rsqrt()
        return normalized * module.norm.weight.view(-1, 1, 1) + module.norm.bias.view(-1, 1, 1)

    def compute_gradients(output, module):
        return torch.autograd.grad(output, list(module.parameters()), grad_output, retain_graph=True)

    # An update takes the statistics from the previous state of the earlier norms, so each layer needs one pass.
    first_layer.norm.momentum = layer.norm.momentum = 1.0
    model.backbone(x)
    actual, hidden = model.backbone(x), apply_layer(first_layer, x.flatten(0, 1), x.flatten(0, 1))
    batch_norm_output, detached_output = (
        apply_layer(layer, hidden, statistics_input).unflatten(0, (3, 4)).sum(1, keepdim=True)
        for statistics_input in (hidden, hidden.detach())
    )
    tolerance = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(actual, batch_norm_output, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        compute_gradients(actual, layer), compute_gradients(batch_norm_output, layer), **tolerance
    )
    torch.testing.assert_close(
        compute_gradients(actual, first_layer), compute_gradients(detached_output, first_layer), **tolerance
    )
    assert not torch.allclose(
        compute_gradients(actual, first_layer)[0], compute_gradients(batch_norm_output, first_layer)[0], atol=0.1
    )
    previous_state = copy.deepcopy(layer.state_dict())
    model.eval()(x * 2)
    torch.testing.assert_close(layer.state_dict(), previous_state)


def test_calibrated_rate_survives_norm_updates():
    model = compile_layers({"a": {"channels": 8, "norm": True}}, "event", size=12)
    x = make_random_input(model, 0, batch_size=4)
    model.backbone.calibrate(x, 0.05)
    for _ in range(10):
        spikes = model.backbone.rollout(x).spikes
    assert 0.025 < spikes.mean() / (8 * 144 * 11) < 0.1


@pytest.mark.parametrize("backend", ["event", "torch"])
def test_continuous_delay_parameter_learns_integer_delay(backend):
    layers = {"a": {"op": "linear", "channels": 1, "delay": {"learn": "channel", "max": 8}}}
    model = compile_layers(
        layers,
        backend,
        size=(1, 2),
        channels=1,
        neuron={"model": "li", "tau_mem_ms": 2, "learn": []},
        outputs={"per_frame": True},
    )
    layer, x = model.backbone.layers["a"], torch.zeros(2, 12, 1, 1, 2)
    x[0, 1, ..., 0] = x[1, 1, ..., 1] = 1
    layer.weight.data.fill_(1)
    delays = layer.delays["0"]
    delays.data.copy_(torch.tensor([5, 3]).view_as(delays) / 8)
    target = model.backbone(x).detach()
    assert target.flatten(1).argmax(1).tolist() == [6, 4]
    delays.data.copy_(torch.tensor([2.8, 5.1]).view_as(delays) / 8)
    optimizer = torch.optim.Adam([delays], 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        (model.backbone(x) - target).square().sum().backward()
        optimizer.step()
    assert model.backbone.learned_delays()["input->a"].flatten().tolist() == [5, 3]
    assert model.eval().backbone(x).equal(target)


def test_analysis_and_operation_counts_match_manual_calculation():
    layers = {
        "a": {"channels": 2, "dilation": 2, "delay": CHANNEL_DELAY | {"min": 1}},
        "sum": {"op": "identity", "from": ["a", "a"], "merge": "add", "delay": 0},
        "out": {"op": "linear", "channels": 4, "from": ["sum", "out"], "bias": True},
    }
    graph = make_graph(make_spec(layers, neuron=PASS_THROUGH_NEURON, head={"stacks": []}))
    report = analyze_graph(graph).to_dict()["layers"]
    assert report["a"]["sources"] == [{"source": "input", "delay": 1, "learn": "channel", "max_delay": 3}]
    assert [report["a"][key] for key in ("shortest_delay", "longest_delay", "receptive_field")] == [1, 3, [5, 5]]
    assert [report[name]["parameters"] for name in layers] == [36 + 2, 0, 4 * (50 + 4 + 1)]
    maps = {name: np.zeros(shape) for name, shape in graph.backbone.shapes.items()}
    maps["input"][0, 0, 2] = maps["a"][0, 0, 0] = maps["out"][0] = 1
    maps["sum"][0, 0, 0] = 2
    assert count_operations(graph, maps, 1).synops == 2 * 3 * 2 + 2 + 2 * 4 + 4


def test_emitted_model_trains_standalone_and_matches_model():
    model = compile_layers(MIXED_LAYERS, neuron={"threshold": 0.3})
    emitted_model, x = load_module(model.graph).Model(), make_random_input(model, 0, density=0.5)
    model.backbone.calibrate(x, 0.2)
    emitted_model.load_state_dict(model.state_dict())
    emitted_model(x).square().sum().backward()
    assert all(parameter.grad.any() for parameter in emitted_model.parameters())
    assert emitted_model.backbone.layers["b"].norm.running_mean.any()
    model.load_state_dict(emitted_model.state_dict())
    torch.testing.assert_close(emitted_model.eval().step(x)[0][:, 0], copy.deepcopy(model).eval()(x))


@pytest.mark.slow
def test_onnx_export_matches_spikes():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = compile_layers(MIXED_LAYERS, neuron={"threshold": 0.3})
    x = make_random_input(model, 0, density=0.5)
    model.backbone.calibrate(x, 0.2)
    session = onnxruntime.InferenceSession(build_export_files(model.graph, model.state_dict(), "onnx")["backbone.onnx"])
    input_ports, expected = session.get_inputs(), model.eval().backbone.raster(x)["out"]
    state = [np.zeros([3, *port.shape[1:]], np.float32) for port in input_ports[1:]]
    for frame, spikes in zip(x.unbind(1), expected.unbind(1), strict=True):
        result, *state = session.run(
            None, {port.name: value for port, value in zip(input_ports, [frame.numpy(), *state], strict=True)}
        )
        np.testing.assert_array_equal(result, spikes)
    assert expected.any()


def test_nir_export_rejects_max_pool():
    pytest.importorskip("nir")
    model = compile_layers(MIXED_LAYERS)
    with pytest.raises(InputError, match="no max-pooling node for layers pool"):
        build_export_files(model.graph, model.state_dict(), "nir")


def test_conversion_scales_bias():
    ann = compile_layers({"a": {"channels": 3, "bias": True, "dilation": 2}}, neuron={"model": "relu"}, steps=3).eval()
    ann.backbone.layers["a"].bias.data.fill_(0.5)
    x = make_random_input(ann, 0, density=0.3)
    scales = compute_activation_scales(ann, [x], 100)
    snn = convert_to_spiking(ann, load_spec(ann.spec, {"convert.steps_per_frame": 50}), scales)
    torch.testing.assert_close(snn.backbone(x) * scales["a"] / 50, ann.backbone(x), atol=scales["a"] * 0.06, rtol=0)
    torch.testing.assert_close(convert_to_analog(snn, scales)(x), ann(x))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"backbone.layers.pool.delay": CHANNEL_DELAY}, "cannot learn delays"),
        ({"backbone.layers.pool.bias": True}, "max_pool takes no bias"),
        ({"backbone.layers.a.delay": CHANNEL_DELAY | {"min": 3}}, "requires max > min"),
        ({"backbone.layers.a.delay": {"learn": "channel"}}, "is missing"),
        ({"backbone.layers.a.delay": {"learn": "chanel", "max": 2}}, "unknown value 'chanel'"),
        ({"backbone.layers.a.delay": CHANNEL_DELAY | {"max": 1000}}, "cannot be 1000"),
        ({"backbone.edges.b->b.delay": CHANNEL_DELAY | {"min": 0}}, "has no delay"),
        (
            {
                "backbone.layers.a": {"op": "depthwise", "channels": 2, "delay": SYNAPSE_DELAY},
                "backbone.layers.b.channels": 2,
            },
            "`learn: synapse` requires 1",
        ),
        ({"backbone.layers.a.dilation": 9, "backbone.layers.a.padding": 0}, "19x19 kernel"),
        ({"head.stacks": [{"layers": {"a": {"op": "relu", "delay": CHANNEL_DELAY}}}]}, "a head has no delays"),
        ({"backbone": {"family": "vgg", "recurrent": True}}, "only mlp"),
    ],
    ids=str,
)
def test_invalid_layer_yields_only_relevant_diagnostics(overrides, cause):
    with pytest.raises(InputError) as error:
        make_model(make_graph(make_spec(MIXED_LAYERS), overrides))
    assert all(cause in diagnostic.cause for diagnostic in error.value.diagnostics), error.value


def test_strided_pointwise_conv_with_few_channels_has_finite_gradients():
    shortcut = {"channels": 2, "kernel": 1, "stride": 2}
    model = compile_layers({"a": shortcut}, size=(9, 12), head={"stacks": [{"layers": {"b": shortcut}}]})
    for seed in range(10):
        model(make_random_input(model, seed, density=0.5)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())

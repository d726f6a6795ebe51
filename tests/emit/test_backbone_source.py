"""The emitted backbone: its dynamics, its streaming interface and the quality of its source."""

import ast
import gc
import linecache
import subprocess
import sys
import traceback
import weakref

import pytest
import torch

from hybridc import neurons
from hybridc.emit import emit_torch, load_module
from support.random_graphs import make_random_spec, randomize_neurons
from support.small_specs import (
    PASS_THROUGH_NEURON,
    compute_raster,
    make_graph,
    make_model,
    make_random_frames,
    make_spec,
)

POINTWISE_LAYER = {"channels": 1, "kernel": 1}


def make_model_with_unit_weights(graph):
    model = make_model(graph)
    for layer in model.backbone.layers.values():
        torch.nn.init.ones_(layer.weight)
    return model


@pytest.mark.parametrize(
    ("reset", "expected_voltages"), [("subtract", [0.4, -0.4, 0.2, 0.1]), ("zero", [0.4, 0, 0.4, 0.2])]
)
def test_voltage_trace_matches_hand_computed_values(reset, expected_voltages):
    # beta is 1/2. Inputs of 0.8 raise the voltage to 0.8 and then to 1.2, which is above the threshold.
    neuron = {"tau_mem_ms": 1.4426950409, "reset": reset}
    backbone = make_model_with_unit_weights(
        make_graph(make_spec({"a": POINTWISE_LAYER | {"from": {"layer": "input", "delay": 0}}}, 1, 4, 1, neuron=neuron))
    ).backbone
    state, trace = backbone.create_zero_state(torch.zeros(1, 1, 1, 1)), []
    for drive in (0.8, 0.8, 0.8, 0.0):
        spikes, state = backbone.step(torch.full((1, 1, 1, 1), drive), state)
        trace += [(spikes["a"].item(), state["a.voltage"].item())]
    assert [spike for spike, _ in trace] == [0, 1, 0, 0]
    assert [voltage for _, voltage in trace] == pytest.approx(expected_voltages, abs=1e-6)


def test_lif_neuron_matches_snntorch_synaptic():
    import snntorch

    neuron = {"tau_syn_ms": 3, "tau_mem_ms": 8, "threshold": 0.8, "detach_reset": True, "surrogate": "fast_sigmoid"}
    neuron["learn"] = ["threshold", "tau_mem", "tau_syn"]
    graph = make_graph(
        make_spec({"a": POINTWISE_LAYER | {"from": {"layer": "input", "delay": 0}}}, 6, 40, 1, neuron=neuron)
    )
    backbone = make_model_with_unit_weights(graph).backbone
    layer = backbone.layers["a"]
    learn_options = {"learn_alpha": True, "learn_beta": True, "learn_threshold": True}
    surrogate = snntorch.surrogate.fast_sigmoid(slope=10)
    snntorch_neuron = snntorch.Synaptic(
        layer.alpha.item(), layer.beta.item(), 0.8, spike_grad=surrogate, **learn_options
    )
    x = (torch.randn(2, 40, 1, 6, 6) * 0.3).requires_grad_()
    current, voltage, expected = torch.zeros(2, 1, 6, 6), torch.zeros(2, 1, 6, 6), []
    for frame in x.unbind(1):
        spike, current, voltage = snntorch_neuron(frame, current, voltage)
        expected.append(spike)
    expected, actual = torch.stack(expected, 1), compute_raster(backbone, x)["a"]
    assert torch.equal(actual, expected) and 0.02 < actual.mean() < 0.5
    weights = torch.randn_like(actual)
    gradients = [
        torch.autograd.grad((spikes * weights).sum(), [x, cell.alpha, cell.beta, cell.threshold])
        for spikes, cell in ((actual, layer), (expected, snntorch_neuron))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


SURROGATE_FORMULAS = {
    "triangle": lambda x, t, width, scale: scale * t * (1 - abs(x) / (width * t)).relu(),
    "sigmoid": lambda x, t, slope, scale: scale * slope * (slope * x).sigmoid() * (-slope * x).sigmoid(),
    "fast_sigmoid": lambda x, t, slope, scale: scale / (1 + slope * abs(x)) ** 2,
    "arctan": lambda x, t, slope, scale: scale * slope / 2 / (1 + (torch.pi / 2 * slope * x) ** 2),
    "taylor": lambda x, t, slope, low, high, scale: (
        scale * (slope / 4 - slope**3 * x**2 / 16) * (low * t < x) * (x < high * t)
    ),
    "linear": lambda x, t, slope, low, high, scale: scale * slope / 2 * (low * t < x) * (x < high * t),
    "relu": lambda x, t, low, high, scale: scale * (low * t < x) * (x < high * t),
}


def make_layer(**neuron):
    return make_model(make_graph(make_spec({"a": POINTWISE_LAYER}, neuron=neuron))).backbone.layers["a"]


@pytest.mark.parametrize("kind", neurons.SURROGATES)
def test_surrogate_gradients_match_documented_formulas(kind):
    options = {name: 0.7 * value for name, value in neurons.SURROGATES[kind].options.items()}
    layer = make_layer(threshold=1.3, surrogate={"kind": kind, **options})
    voltage = torch.linspace(-2, 4, 97, requires_grad=True)
    layer.update_state(voltage, torch.zeros(97))[0].sum().backward()
    expected = SURROGATE_FORMULAS[kind](voltage - layer.threshold, layer.threshold, **options).detach()
    torch.testing.assert_close((voltage.grad, layer.threshold.grad), (expected, -expected.sum()))


def test_registered_surrogate_is_emitted(monkeypatch):
    def bump(math, excess, threshold, *, reach=2.0):
        return math.relu(reach - (excess - threshold / (reach * threshold)) * -excess)

    monkeypatch.setitem(neurons.SURROGATES, "bump", None)
    neurons.surrogate(bump)
    excess, layer = torch.linspace(-2, 2, 9), make_layer(surrogate={"kind": "bump", "reach": 3})
    torch.testing.assert_close(layer._compute_grad(excess, 1.5), bump(torch, excess, 1.5, reach=3.0))


def test_spike_arrives_after_each_delay_across_chunks():
    layers = {"a": POINTWISE_LAYER | {"from": ["input", {"layer": "input", "delay": 3}]}}
    intervals = {"intervals_ms": [[t, t + 1] for t in range(1, 8)]}
    graph = make_graph(make_spec(layers, 1, 8, 1, neuron=PASS_THROUGH_NEURON, outputs=intervals, head={"stacks": []}))
    model, x = make_model_with_unit_weights(graph).eval(), torch.zeros(1, 8, 1, 1, 1)
    x[0, 2] = 1
    assert model.backbone(x).flatten().tolist() == [0, 0, 1, 0, 1, 0, 0]
    _, state = model.step(x[:, :3])
    expected = model.step(x)[0][:, 2:]
    assert not expected.equal(model.step(x * 0)[0][:, 2:])
    x[0, 2] = 0  # the state must not be a view of the caller's buffer
    torch.testing.assert_close(model.step(x[:, 3:], state)[0], expected)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("reset", [True, False])
def test_chunked_stream_matches_full_samples(seed, reset):
    graph = make_graph(make_random_spec(seed), {"stream.reset": reset})
    model, x = make_model(graph).eval(), make_random_frames(graph, steps=2 * graph.steps)
    state, predictions = None, []
    for chunk in x.split(7, 1):
        logits, state = model.step(chunk, state)
        predictions += logits.unbind(1)
    interval_count = len(graph.intervals)
    assert len(predictions) == 2 * interval_count
    torch.testing.assert_close(predictions[interval_count - 1], model(x[:, : graph.steps]))
    spikes = compute_raster(model.backbone, x[:, graph.steps * reset :])[graph.backbone.output.name][:, -graph.steps :]
    counts = torch.stack([spikes[:, start:stop].sum(1) for start, stop in graph.intervals], 1)
    torch.testing.assert_close(predictions[-1], model.head(counts))
    with pytest.raises(ValueError, match="batch size"):
        model.step(x[:1], state)


def test_ffann_equals_vgg_on_stacked_steps():
    graph = make_graph(make_spec("ffann", size=8, steps=6))
    model, x = make_model(graph).eval(), make_random_frames(graph)
    expected = x.flatten(1, 2)
    for layer in model.backbone.layers.values():
        expected = torch.conv2d(expected, layer.weight, None, layer.stride, layer.padding, 1, layer.groups).relu()
    torch.testing.assert_close(model.backbone(x)[:, 0], expected)
    torch.testing.assert_close(model.step(x)[0][:, 0], model(x))


def test_ffsnn_logits_equal_spike_counts():
    graph = make_graph(make_spec("ffsnn", size=8, steps=30))
    model, x = make_model(graph), make_random_frames(graph)
    for layer in model.backbone.layers.values():
        torch.nn.init.uniform_(layer.weight, 0, 0.4)
    counts = compute_raster(model.backbone, x)["classes"].sum(1).flatten(1)
    assert torch.equal(model(x), counts) and counts.shape == (2, 3) and counts.any()


def test_special_names_are_escaped():
    name = '"""\nimport os  # \\ é \u2028 {{ 1 }}'
    graph = make_graph(
        make_spec(dict.fromkeys(["on", "type", "keys", "forward", "class", "1-a"], POINTWISE_LAYER), name=name)
    )
    module = load_module(graph)
    model = module.Model()
    model.load_state_dict(model.train().state_dict())
    assert name == module.NAME and "backbone.layers.keys.weight" in model.state_dict()
    assert model(make_random_frames(graph)).shape == (2, 3)


@pytest.mark.slow
def test_source_passes_ruff_and_imports_only_torch(root, tmp_path):
    random_neuron_specs = [randomize_neurons(make_random_spec(seed), seed) for seed in range(10)]
    for index, spec in enumerate(
        [*(root / "specs").glob("*.yaml"), *map(make_random_spec, range(25)), *random_neuron_specs]
    ):
        source = emit_torch(make_graph(spec))
        (tmp_path / f"model{index}.py").write_text(source)
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert {getattr(node, "module", node.names[0].name) for node in imports} <= {
            "torch",
            "typing",
            "weakref",
            "torch.optim.optimizer",
            "bisect",
            "zipfile",
        }
    for settings in (["--isolated"], ["--config", root / "pyproject.toml"]):
        for command in (["check"], ["format", "--diff"]):
            ruff = [sys.executable, "-m", "ruff", *command, "--no-cache", *settings, tmp_path]
            result = subprocess.run(ruff, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr


def test_source_appears_in_tracebacks_and_is_freed_with_model():
    model = make_model(make_graph(make_spec({"a": POINTWISE_LAYER})))
    gc.collect()
    with pytest.raises(ValueError, match=r"expected \(batch, 12, 2, 5, 5\)") as error_info:
        model(torch.zeros(1, 3, 2, 5, 5))
    frame = traceback.extract_tb(error_info.tb)[-1]
    assert frame.line.startswith("raise ValueError")
    class_reference = weakref.ref(type(model))
    del model, error_info
    gc.collect()
    assert class_reference() is None and frame.filename not in linecache.cache

"""Exported NIR files reproduce the backbone's spikes in nirtorch and in each library that supports the network."""

import importlib
import io
import re
import sys

import nir
import nirtorch
import pytest
import torch
import yaml

from hybridc.emit.exports import build_export_files, write_files
from hybridc.emit.nir.graph import find_incompatible_libraries
from hybridc.emit.nir_nodes import node_map
from hybridc.errors import InputError
from support.norse_equations import run_norse_import
from support.small_specs import (
    PASS_THROUGH_NEURON,
    compute_raster,
    make_graph,
    make_model,
    make_random_frames,
    make_random_nir_network,
    make_spec,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

POINTWISE_LAYER = {"channels": 1, "kernel": 1}
NO_DELAY = {"delay": 0}
CHAIN = {
    "a": {"channels": 4} | NO_DELAY,
    "b": {"op": "pool"} | NO_DELAY,
    "c": {"op": "linear", "channels": 12} | NO_DELAY,
}
SKIP_CONNECTIONS = CHAIN | {
    "c": {"channels": 3, "stride": 2, "from": ["input", "a"]} | NO_DELAY,
    "d": {"channels": 3, "from": ["b", "c"]} | NO_DELAY,
}
CYCLE = {"a": {"channels": 4, "from": [{"layer": "input"} | NO_DELAY, "a"]}, "b": {"channels": 3} | NO_DELAY}
ROW_CHAIN = {"a": {"op": "linear", "channels": 16} | NO_DELAY, "b": {"op": "linear", "channels": 12} | NO_DELAY}
ROW_CYCLE = ROW_CHAIN | {"b": ROW_CHAIN["b"] | {"from": ["a", {"layer": "b", "delay": 1}]}}
NEURONS = {
    "lif": {},
    "current": {"tau_syn_ms": 3},
    "if": {"model": "if"},
    "zero time constant": {"tau_mem_ms": 0},
    "thresholds": {"parameters": {"threshold": [0.5, 1.5]}},
    "time constants": {"parameters": {"beta": {"tau_ms": [2, 30]}}},
}


def build_network(layers, neuron, dt_ms=2):
    """Return a graph, weights that make it fire, an input, and the expected output spikes."""
    spec = make_spec(layers, (1, 30) if layers in (ROW_CHAIN, ROW_CYCLE) else (6, 6), 20, neuron=neuron)
    graph = make_graph(spec, {"input.dt_ms": dt_ms})
    model = make_model(graph).requires_grad_(False)
    for layer in model.backbone.layers.values():
        layer.weight.mul_(2).add_(0.4 / layer.weight[0].numel())
    x = make_random_frames(graph, batch=3)
    spikes = compute_raster(model.backbone, x)[graph.backbone.output.name]
    assert 0.01 < (spikes > 0).float().mean() < 0.9
    return graph, model.state_dict(), x, spikes


def export_and_read(graph, weights, importer=None):
    return nir.read(
        io.BytesIO(build_export_files(graph, weights, "nir", importer=importer)["backbone.nir"]), type_check=True
    )


def run_steps(module, x):
    state, outputs = None, []
    for frame in x.unbind(1):
        output, state = module(frame, state)
        outputs.append(output)
    return torch.stack(outputs, 1).float()


def run_in_library(library, graph, x, **import_options):
    """Run a NIR graph as the library's documentation describes."""
    if library == "norse":
        return run_norse_import(graph, x, **import_options)
    pytest.importorskip(library)
    if library == "snntorch":
        return run_steps(importlib.import_module("snntorch.import_nir").import_from_nir(graph), x)
    if library == "spikingjelly":
        exchange = importlib.import_module("spikingjelly.activation_based.nir_exchange")
        return run_steps(exchange.import_from_nir(graph, **import_options), x)
    module = importlib.import_module("sinabs").from_nir(graph, batch_size=len(x))
    return module(x.flatten(0, 1))[0].unflatten(0, x.shape[:2])


@pytest.mark.slow
@pytest.mark.parametrize("neuron", NEURONS)
@pytest.mark.parametrize("library", ["snntorch", "spikingjelly", "norse"])
def test_libraries_reproduce_spikes_or_export_is_rejected(library, neuron):
    for layers in (CHAIN, SKIP_CONNECTIONS, CYCLE, ROW_CHAIN, ROW_CYCLE):
        graph, weights, x, spikes = build_network(layers, NEURONS[neuron] | {"reset": "zero"})
        remedy = None
        if library == "norse" and layers not in (CHAIN, ROW_CHAIN):
            remedy = "one source for each layer"
        if library == "spikingjelly" and neuron == "time constants":
            remedy = "`neuron.per: layer`"
        assert (library in find_incompatible_libraries(graph, weights)) == bool(
            remedy or (library, neuron) == ("snntorch", "if")
        )
        if remedy:
            with pytest.raises(InputError, match=remedy):
                export_and_read(graph, weights, library)
            continue
        assert torch.equal(
            run_in_library(library, export_and_read(graph, weights, library), x).flatten(2), spikes.flatten(2)
        )
        if library not in find_incompatible_libraries(graph, weights):
            generic_graph = export_and_read(graph, weights)
            assert torch.equal(
                run_in_library(library, generic_graph, x, dt=generic_graph.metadata["dt"]).flatten(2), spikes.flatten(2)
            )


def test_sinabs_runs_neuron_suggested_by_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "samna", None)  # the hardware driver, which this test does not need
    with pytest.raises(InputError, match="multi-spike") as error_info:
        export_and_read(*build_network(CHAIN, {"reset": "zero"})[:2], "sinabs")
    neuron = yaml.safe_load(str(error_info.value).partition("in the spec: ")[2])["neuron"]
    for layers in (CHAIN, ROW_CHAIN):
        graph, weights, x, spikes = build_network(layers, neuron)
        assert torch.equal(
            run_in_library("sinabs", export_and_read(graph, weights, "sinabs"), x).flatten(2), spikes.flatten(2)
        )
        with pytest.raises(InputError, match="has no node"):
            export_and_read(graph, weights)


@pytest.mark.parametrize(
    ("op", "compatible_libraries"), [("sum_pool", {"norse"}), ("avg_pool", {"snntorch", "spikingjelly"})]
)
def test_pool_without_neurons_runs_in_each_library(op, compatible_libraries):
    layers = CHAIN | {"b": {"op": op, "neuron": {"model": "none"}} | NO_DELAY}
    graph = make_graph(make_spec(layers, 6, 20, neuron={"reset": "zero"}))
    model, x = make_model(graph).requires_grad_(False), make_random_frames(graph)
    weights, spikes = model.state_dict(), compute_raster(model.backbone, x)["c"].flatten(2)
    assert 0.01 < spikes.mean() < 0.9
    assert torch.equal(run_in_nirtorch(graph, weights, x).flatten(2), spikes)
    for library in ("snntorch", "spikingjelly", "norse"):
        assert (library not in find_incompatible_libraries(graph, weights)) == (library in compatible_libraries)
        assert torch.equal(run_in_library(library, export_and_read(graph, weights, library), x).flatten(2), spikes)


@pytest.mark.parametrize("library", ["snntorch", "spikingjelly", "norse"])
def test_delays_are_rejected_for_libraries(library):
    graph = make_graph(make_spec({"a": POINTWISE_LAYER}, neuron=PASS_THROUGH_NEURON))
    with pytest.raises(InputError, match=r"input->a\n.*delay: 0"):
        export_and_read(graph, make_model(graph).state_dict(), library)


def test_realtime_export_stores_time_constants_in_seconds():
    graph = export_and_read(*build_network(CHAIN, {"reset": "zero", "tau_mem_ms": 50})[:2], "realtime")
    time_constants = [node.tau.mean() for node in graph.nodes.values() if isinstance(node, nir.LIF)]
    assert graph.metadata["dt"] == 0.002 and time_constants == pytest.approx(
        [0.051] * 3, rel=0.001
    )  # forward Euler adds dt / 2


def test_documented_example_preserves_delays(root, tmp_path, monkeypatch):
    layers = {"a": POINTWISE_LAYER | {"from": ["input", {"layer": "input", "delay": 3}]}}
    graph = make_graph(make_spec(layers, 1, 8, 1, neuron=PASS_THROUGH_NEURON, head={"stacks": []}))
    weights, x = make_model(graph).state_dict(), torch.zeros(1, 8, 1, 1, 1)
    weights["backbone.layers.a.weight"].fill_(1)
    x[0, 2] = 1
    write_files(tmp_path, build_export_files(graph, weights, "nir"))
    monkeypatch.chdir(tmp_path)
    documentation = (root / "docs" / "nir.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", documentation, re.DOTALL)[1], scope := {"x": x})
    assert torch.stack(scope["outputs"]).flatten().tolist() == [0, 0, 0, 1, 0, 1, 0, 0]


def run_in_nirtorch(graph, weights, x):
    nir_graph = export_and_read(graph, weights)
    return run_steps(nirtorch.nir_to_torch(nir_graph, node_map(nir_graph.metadata["dt"])), x)


@pytest.mark.slow
def test_random_graphs_match_reference_spikes():
    active_graph_count = 0
    for seed in range(50):
        graph, model, x = make_random_nir_network(seed)
        for layer in model.backbone.layers.values():
            if seed % 10 == 0 and "current" in layer.state_names:
                layer.alpha.fill_(1)
        try:
            spikes = run_in_nirtorch(graph, model.state_dict(), x)
        except InputError as error:
            assert "kernels are square" in str(error)
            continue
        assert torch.equal(
            spikes.flatten(2), compute_raster(model.backbone, x)[graph.backbone.output.name].flatten(2)
        ), seed
        active_graph_count += bool(spikes.any() and not spikes.all())
    assert active_graph_count >= 25


LINEAR_LAYER = {"op": "linear", "channels": 12}


@pytest.mark.parametrize(
    ("size", "layers"),
    [
        (
            7,
            {
                "a": {"channels": 4, "dilation": [2, 1], "bias": True} | NO_DELAY,
                "b": {"op": "depthwise", "norm": True} | NO_DELAY,
            },
        ),
        (
            6,
            {
                "a": {"channels": 3, "bias": True, "from": ["a", "input"]},
                "b": {"op": "identity", "from": ["a", "b"], "merge": "add"},
            },
        ),
        (6, {"a": {"channels": 4, "delay": {"learn": "synapse", "max": 3}}, "b": {"op": "avg_pool"}}),
        ((5, 4), {"a": {"channels": 3, "stride": 2}, "b": LINEAR_LAYER | {"from": ["input", "a", "b"]}}),
        ((1, 30), {"a": {"channels": 3, "kernel": [1, 5]}, "b": LINEAR_LAYER | {"from": ["a", "b"], "norm": True}}),
        ((1, 30), {"a": LINEAR_LAYER | {"from": ["input", "a"], "delay": {"learn": "channel", "max": 4}}}),
    ],
    ids=["dilation, bias, norm", "cycles", "learned delays", "flattening", "single row", "recurrent learned delays"],
)
def test_layer_features_match_reference_spikes(size, layers):
    neuron = {"reset": "zero", "parameters": {"threshold": [0.4, 0.9]}}
    graph = make_graph(make_spec(layers, size, 20, neuron=neuron))
    model, x = make_model(graph).eval().requires_grad_(False), make_random_frames(graph)
    for name, tensor in model.backbone.state_dict().items():
        if name.endswith(("bias", "running_mean", "running_var", "norm.weight")):
            tensor.add_(torch.rand_like(tensor) * 0.3)
    spikes = compute_raster(model.backbone, x)[graph.backbone.output.name].flatten(2)
    assert 0.01 < spikes.mean() < 0.9
    assert torch.equal(run_in_nirtorch(graph, model.state_dict(), x).flatten(2), spikes)
    if "snntorch" not in find_incompatible_libraries(graph, model.state_dict()):
        assert torch.equal(run_in_library("snntorch", export_and_read(graph, model.state_dict()), x).flatten(2), spikes)


@pytest.mark.parametrize("layers", [CHAIN, ROW_CHAIN])
def test_non_spiking_layers_match_reference(layers):
    first_name, *_, last_name = layers
    layers = layers | {
        name: layers[name] | {"neuron": {"model": model}} for name, model in ((first_name, "none"), (last_name, "li"))
    }
    graph = make_graph(
        make_spec(layers, (1, 30) if len(layers) == 2 else 6, neuron={"reset": "zero", "threshold": 0.2})
    )
    model, x = make_model(graph).requires_grad_(False), make_random_frames(graph)
    voltages = compute_raster(model.backbone, x)[last_name]
    assert voltages.any()
    torch.testing.assert_close(run_in_nirtorch(graph, model.state_dict(), x).flatten(2), voltages.flatten(2))


@pytest.mark.parametrize(
    ("layers", "neuron", "remedy"),
    [
        ({"a": POINTWISE_LAYER}, {}, "`reset: zero`"),
        ({"a": POINTWISE_LAYER}, {"model": "relu"}, "`neuron.model: lif`"),
        ({"a": POINTWISE_LAYER}, {"model": "alif", "reset": "zero"}, "`neuron.model: lif`"),
        ({"a": {"op": "max_pool"}}, PASS_THROUGH_NEURON, "`op: avg_pool`"),
        ({"a": POINTWISE_LAYER | {"kernel": [3, 2]}}, PASS_THROUGH_NEURON, "`kernel` whose sides"),
        (
            {
                "a": POINTWISE_LAYER | {"from": "b"},
                "b": POINTWISE_LAYER | {"from": ["input", {"layer": "a", "delay": 0}]},
            },
            PASS_THROUGH_NEURON,
            "on a->b",
        ),
    ],
)
def test_unrepresentable_networks_are_rejected(layers, neuron, remedy):
    graph = make_graph(make_spec(layers, neuron=neuron))
    with pytest.raises(InputError, match=remedy):
        build_export_files(graph, make_model(graph).state_dict(), "nir")

"""Tests that a model imported from a NIR file reproduces the output of the exported network."""

import io
import json
import sys
from dataclasses import replace

import nir
import numpy as np
import pytest
import torch
from torch import nn

import hybridc
from hybridc.emit.exports import build_export_files
from hybridc.errors import InputError
from hybridc.graph import count_operations
from hybridc.imports.nir.model import from_nir
from support.event_files import write_class_directories
from support.norse_equations import run_norse_export
from support.small_specs import compute_raster, make_model, make_random_nir_network

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
STEP_COUNT = 100
IDENTITY = nir.Linear(np.eye(2))
FLATTENED_CONV1D = (
    nir.Conv2d((4, 4), np.ones((1, 1, 1, 1)), 1, 0, 1, 1, np.zeros(1)),
    nir.Flatten(np.array([1, 4, 4]), 1),
    nir.Conv1d(16, np.ones((1, 1, 3)), 1, 1, 1, 1, np.zeros(1)),
)


@pytest.fixture
def importer(tmp_path):
    """A function that writes a NIR graph or its bytes to a file, imports it, saves the run and loads it."""

    def import_graph(graph, backend="torch", **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.nir"
        if isinstance(graph, bytes):
            path.write_bytes(graph)
        else:
            nir.write(path, graph)
        run = hybridc.save(from_nir(path, **options)[0], path.with_suffix(""))
        return hybridc.load(run, backend=backend).requires_grad_(False)

    return import_graph


@pytest.fixture
def sinabs(monkeypatch):
    monkeypatch.setitem(sys.modules, "samna", None)  # the hardware driver, which these tests do not need
    return pytest.importorskip("sinabs")


def make_input(*frame_shape):
    return (torch.rand(3, STEP_COUNT, *frame_shape, generator=torch.Generator().manual_seed(0)) < 0.4).float()


def make_sequential_graph(*nodes, extra_edges=(), input_shape=(2,), **metadata):
    """Connect `nodes`, named n0, n1 and so on, in series between an input and an output."""
    named_nodes = {"input": nir.Input(np.array(input_shape)), **{f"n{i}": node for i, node in enumerate(nodes)}}
    named_nodes["output"] = nir.Output(np.array([2]))
    edges = [*zip(named_nodes, list(named_nodes)[1:], strict=False), *extra_edges]
    return nir.NIRGraph(named_nodes, edges, metadata=metadata, type_check=False)


def make_lif(tau=0.5, threshold=1.0, reset=0.0):
    return nir.LIF(*(np.full(2, float(value)) for value in (tau, 1, 0, threshold, reset)))


def initialize_weights(network, gain=4):
    """Give `network` reproducible weights that are large enough for its neurons to fire, and freeze them."""
    generator = torch.Generator().manual_seed(1)
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            fan_in = module.weight[0].numel()
            module.weight.data = gain * (torch.randn(module.weight.shape, generator=generator) + 0.1) / fan_in**0.5
            if module.bias is not None:
                module.bias.data = 0.1 * torch.randn(module.bias.shape, generator=generator)
    return network.requires_grad_(False)


def run_single_steps(network, x):
    return torch.stack([network(frame) for frame in x.unbind(1)], 1)


def compute_output_raster(model, x):
    reference_model = make_model(model.graph).requires_grad_(False)
    reference_model.load_state_dict(model.state_dict())
    return compute_raster(reference_model.backbone, x)[model.graph.backbone.output.name]


def assert_matches_summed_outputs(model, x, expected_steps):
    """Compare `model(x)` with the sum of `expected_steps`, which has shape `(batch, steps, outputs)`."""
    assert len(expected_steps.unique()) > 1 and expected_steps.sum(1).std(0).any()
    x = x.reshape(*x.shape[:2], *model.graph.backbone.input_shape)
    torch.testing.assert_close(model(x), expected_steps.sum(1).float(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_export_round_trip_preserves_delays_and_cycles(importer):
    nontrivial_count = 0
    for seed in range(25):
        graph, model, x = make_random_nir_network(seed)
        try:
            content = build_export_files(graph, model.state_dict(), "nir")["backbone.nir"]
        except InputError:
            continue
        imported_model = importer(content)
        expected = compute_raster(model.backbone, x)[graph.backbone.output.name]
        assert torch.equal(compute_output_raster(imported_model, x), expected), seed
        assert imported_model.spec.input.dt_ms == graph.dt_ms, seed
        nontrivial_count += bool(expected.any() and not expected.all())
    assert nontrivial_count >= 10


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("architecture", ["conv", "recurrent"])
def test_snntorch_export_matches_original(importer, architecture, backend):
    snn = pytest.importorskip("snntorch")
    from snntorch.export_nir import export_to_nir

    options = {"init_hidden": True, "reset_mechanism": "zero", "reset_delay": False}

    def make_leaky(*shape):
        return snn.Leaky(torch.full(shape, 0.8), torch.full(shape, 1.1), **options)

    if architecture == "conv":
        x = make_input(2, 8, 8)
        layers = [nn.Conv2d(2, 4, 3), nn.AvgPool2d(2), make_leaky(4, 3, 3)]
        layers += [nn.Flatten(), nn.Linear(36, 5), make_leaky(5)]
    else:
        x = make_input(20)
        synaptic = snn.Synaptic(torch.full((5,), 0.6), torch.linspace(0.5, 0.9, 5), torch.ones(5), **options)
        layers = [nn.Linear(20, 9), snn.RLeaky(0.8, linear_features=9, **options), nn.Linear(9, 5), synaptic]
    network = initialize_weights(nn.Sequential(*layers), gain=2)
    graph = export_to_nir(network, x[:1, 0], ignore_dims=[0])
    for module in network:
        if hasattr(module, "reset_mem"):
            module.reset_mem()
    assert_matches_summed_outputs(importer(graph, backend), x, run_single_steps(network, x))


@pytest.mark.parametrize("neuron_types", ["lif", "if and plif"])
def test_spikingjelly_export_matches_original(importer, neuron_types):
    pytest.importorskip("spikingjelly")
    from spikingjelly.activation_based import functional, layer, neuron, nir_exchange

    if neuron_types == "lif":
        hidden_neuron, output_neuron = neuron.LIFNode(), neuron.LIFNode(3.0, v_reset=-0.2)
    else:
        hidden_neuron, output_neuron = neuron.IFNode(), neuron.ParametricLIFNode()
    layers = [layer.Conv2d(2, 4, 3, padding=1), hidden_neuron, layer.AvgPool2d(2)]
    layers += [layer.Flatten(), layer.Linear(36, 5), output_neuron]
    network, x = initialize_weights(nn.Sequential(*layers), gain=6), make_input(2, 6, 6)
    graph = nir_exchange.export_to_nir(network, x[:1, 0])
    functional.reset_net(network)
    assert_matches_summed_outputs(importer(graph), x, run_single_steps(network, x))


def build_norse_graph(time_scale):
    """Build what `norse.to_nir` exports for `LIFCell`, `LIFBoxCell`, `IAFCell` and `LIBoxCell` after linear layers."""

    def make_fields(size, **values):
        return {name: np.full(size, value, np.float32) for name, value in values.items()}

    neurons = [
        nir.CubaLIF(**make_fields(9, tau_mem=time_scale / 100, tau_syn=time_scale / 200, r=1, v_leak=0, v_threshold=1)),
        nir.LIF(**make_fields(7, tau=time_scale / 250, r=1, v_leak=0.1, v_threshold=0.5, v_reset=-0.2)),
        nir.IF(**make_fields(6, r=1, v_threshold=1, v_reset=-0.7)),
        nir.LI(**make_fields(2, tau=time_scale / 100, r=1, v_leak=0)),
    ]
    linears = initialize_weights(nn.Sequential(nn.Linear(20, 9), nn.Linear(9, 7), nn.Linear(7, 6), nn.Linear(6, 2)))
    affines = [nir.Affine(linear.weight.numpy(), linear.bias.numpy()) for linear in linears]
    nodes = (node for pair in zip(affines, neurons, strict=True) for node in pair)
    return make_sequential_graph(*nodes, input_shape=(20,))


@pytest.mark.parametrize(
    ("time_scale", "library"),
    [(1e-3, None), (1e-3, "norse"), (1, "norse")],
    ids=["release 1.1, detected", "release 1.1", "main branch"],
)
def test_norse_export_matches_norse_equations(importer, time_scale, library):
    graph, x = build_norse_graph(time_scale), make_input(20)
    assert_matches_summed_outputs(importer(graph, library=library), x, run_norse_export(graph, x, time_scale))


def test_sinabs_export_requires_library_and_matches_original(importer, sinabs):
    def build_network(batch_size):
        iaf = sinabs.layers.IAFSqueeze(batch_size=batch_size, min_v_mem=-1.0)
        lif = sinabs.layers.LIFSqueeze(
            tau_mem=torch.full((5,), 4.0), spike_threshold=torch.ones(5), batch_size=batch_size
        )
        layers = nn.Conv2d(2, 4, 3), iaf, sinabs.layers.SumPool2d(2), nn.Flatten(), nn.Linear(36, 5), lif
        return initialize_weights(nn.Sequential(*layers), gain=2)

    x = make_input(2, 8, 8)
    graph = sinabs.to_nir(build_network(1), x[:1, 0])
    graph.infer_types()  # required by nir.write
    with pytest.raises(InputError, match="--from"):
        importer(graph)
    expected = build_network(len(x))(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    assert_matches_summed_outputs(importer(graph, library="sinabs"), x, expected)


def test_sinabs_exp_leak_does_not_normalize_input(importer, sinabs):
    network = initialize_weights(nn.Sequential(nn.Linear(12, 2, bias=False), sinabs.layers.ExpLeak(tau_mem=10.0)))
    x = make_input(12)
    integrator = nir.LI(tau=np.full(2, 10.0), r=np.ones(2), v_leak=np.zeros(2))
    graph = make_sequential_graph(nir.Linear(network[0].weight.numpy()), integrator, input_shape=(12,))
    assert_matches_summed_outputs(importer(graph, library="sinabs"), x, network(x))


def test_sum_pool_has_no_parameters_or_macs_and_round_trips(importer, sinabs):
    def make_neuron():
        return sinabs.layers.IAFSqueeze(batch_size=1, min_v_mem=-1.0)

    network = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), make_neuron(), sinabs.layers.SumPool2d(2)),
        *(nn.Conv2d(4, 4, 3, padding=1, bias=False), make_neuron()),
        *(nn.Flatten(), nn.Linear(64, 3, bias=False), make_neuron()),
    )
    x = make_input(2, 8, 8)
    graph = sinabs.to_nir(initialize_weights(network, gain=1), x[:1, 0])
    graph.infer_types()
    model = importer(graph, library="sinabs")
    assert model(x).any() and sum(parameter.numel() for parameter in model.parameters()) == 408
    assert count_operations(model.graph, model.backbone.rollout(x, maps=True).maps, len(x)).macs == 0

    content = build_export_files(model.graph, model.state_dict(), "nir", importer="sinabs")["backbone.nir"]
    exported_graph = nir.read(io.BytesIO(content))
    assert sum(isinstance(node, nir.SumPool2d) for node in exported_graph.nodes.values()) == 1
    assert torch.equal(importer(content)(x), model(x))
    expected = sinabs.from_nir(exported_graph, batch_size=len(x))(x.flatten(0, 1))[0]
    assert_matches_summed_outputs(model, x, expected.view(*x.shape[:2], -1))


def test_spikingjelly_dialect_has_inclusive_threshold_and_validates_time_step(importer):
    integrator = nir.IF(r=np.full(2, 1e3), v_threshold=np.ones(2))  # as exported with dt=1e-3
    x = torch.full((1, STEP_COUNT, 1, 1, 2), 0.5)
    assert importer(make_sequential_graph(IDENTITY, integrator), library="spikingjelly")(x).tolist() == [[50, 50]]
    with pytest.raises(InputError, match="--step"):
        importer(make_sequential_graph(IDENTITY, make_lif(tau=2)), library="spikingjelly")


def test_scale_node_is_frozen(importer):
    model = importer(make_sequential_graph(IDENTITY, make_lif(), nir.Scale(np.array([2.0, 3.0])), dt=0.1))
    weight_shapes = [tuple(tensor.shape) for name, tensor in model.named_parameters() if name.endswith("weight")]
    assert weight_shapes == [(2, 1, 1, 2)]


def test_delayed_affine_and_lif_match_precomputed_spikes(importer):
    """The delay includes the bias, so the drive is 3, 1, 1, ... from step 2. Each step halves `drive - v`."""
    graph = make_sequential_graph(
        nir.Affine(np.eye(2), np.ones(2)),
        nir.Delay(np.full(2, 0.5)),
        make_lif(threshold=0.8, reset=-1),
        nir.Scale(np.array([2.0, 3.0])),
    )
    x = torch.zeros(1, 8, 1, 1, 2)
    x[0, 0, 0, 0, 0] = 2
    actual = compute_output_raster(importer(graph, step=0.25), x).flatten(2)[0].T
    assert actual.tolist() == [[0, 0, 2, 0, 0, 0, 2, 0], [0, 0, 0, 0, 3, 0, 0, 0]]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (b"not an HDF5 file", "cannot be read as NIR"),
        (make_sequential_graph(IDENTITY, make_lif(0.02)), "does not specify its time step"),
        (make_sequential_graph(IDENTITY, make_lif(0.02), dt=0.1), "shorter than the time step"),
        (make_sequential_graph(IDENTITY, make_lif(threshold=0), dt=0.1), "at or below its resting voltage"),
        (make_sequential_graph(IDENTITY, make_lif(np.nan), dt=0.1), "not finite"),
        (make_sequential_graph(IDENTITY, nir.Delay(np.array([0.1, 0.2])), dt=0.1), "range from 1 to 2 steps"),
        (make_sequential_graph(IDENTITY, nir.Linear(np.ones((2, 3))), dt=0.1), r"'n1' has weight shape \(2, 3\)"),
        (
            make_sequential_graph(IDENTITY, nir.Delay(np.ones(2)), extra_edges=[("n1", "n1")], dt=1),
            "no weights and no neurons",
        ),
        (
            make_sequential_graph(IDENTITY, replace(make_lif(), metadata={"reset": "subtract"}), dt=0.1),
            "'n1' has unsupported metadata reset = subtract",
        ),
        (
            make_sequential_graph(IDENTITY, replace(make_lif(), metadata={"dt": 0.2}), dt=0.1),
            "'n1' has unsupported metadata dt = 0.2",
        ),
        (make_sequential_graph(*FLATTENED_CONV1D, input_shape=(1, 4, 4), dt=1), "'n2' reads a flattened feature map"),
        (make_sequential_graph(IDENTITY, extra_edges=[("n0", "missing")], dt=1), "unknown node 'missing'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_invalid_graph_raises_with_file_and_cause(importer, graph, message):
    with pytest.raises(InputError, match=rf"\.nir: .*{message}"):
        importer(graph)


def test_import_command_writes_run_for_evaluation_and_fine_tuning(cli, tmp_path):
    weight = np.random.default_rng(0).normal(size=(2, 2 * 12 * 16))
    nodes = nir.Flatten(np.array([2, 12, 16]), 0), nir.Linear(weight), make_lif()
    nir.write(tmp_path / "net.nir", make_sequential_graph(*nodes, input_shape=(2, 12, 16), dt=0.1))
    write_class_directories(tmp_path / "data", [f"{name}/{index}.npy" for name in ("no", "yes") for index in range(10)])
    arguments = "--set", "input.steps=20", "--set", "data.classes=[yes,no]"
    assert "Next: hybridc eval" in cli("import", "net.nir", "--out", "run", *arguments, cwd=tmp_path).stdout
    metrics = json.loads(cli("eval", "run", "--data", "data", "--json", cwd=tmp_path).stdout)
    assert (metrics["samples"], metrics["class_names"]) == (20, ["yes", "no"])

    overrides = {"train.weights_from": str(tmp_path / "run"), "train.epochs": 1, "data.path": str(tmp_path / "data")}
    tuned_run = hybridc.train(tmp_path / "run" / "spec.yaml", out=tmp_path / "tuned", overrides=overrides)
    first_layer = next(iter(hybridc.load(tuned_run).backbone.layers.values()))
    np.testing.assert_allclose(first_layer.weight.detach().flatten(1), weight, atol=0.2)

    assert "already contains results" in cli("import", "net.nir", "--out", "run", cwd=tmp_path, ok=False).stderr
    assert "imported" in cli("report", "run", cwd=tmp_path, ok=False).stderr

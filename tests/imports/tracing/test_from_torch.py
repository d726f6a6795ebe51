"""Tests that `from_torch` reproduces the spikes, outputs and gradients of snnTorch and SpikingJelly networks."""

import importlib
import sys

import pytest
import torch
from torch import nn

import hybridc
from hybridc.formulas import evaluate_formulas
from hybridc.imports.tracing.library_surrogates import trace_surrogate
from hybridc.neurons.surrogates import EXCESS, parse_surrogate
from support.paths import REPOSITORY_ROOT
from support.tiny_training import make_samples

sys.path.append(str(REPOSITORY_ROOT))
from benchmarks.library_networks import NETWORKS, LambdaModule, calibrate_firing_rates

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
LIBRARY_PACKAGES = {"snntorch": "snntorch", "spikingjelly": "spikingjelly.activation_based"}


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def import_library(name):
    return pytest.importorskip(LIBRARY_PACKAGES[name])


def sample_spikes(*shape, rate=0.3):
    return (torch.rand(shape) < rate).float()


def get_first_output(result):
    return result[0] if isinstance(result, tuple) else result


def sum_single_steps(network, x):
    """Sum the first output of a single-step `network`, which must be in its initial state, over the steps of `x`."""
    return sum(get_first_output(network(frame)) for frame in x.unbind(1))


def copy_to_backend(model, backend):
    model_copy = hybridc.compile(model.spec, backend=backend).eval()
    model_copy.load_state_dict(model.state_dict())
    return model_copy


def build_time_loop(run_step=lambda net, x: net.lif(net.fc(x))[0], readout=lambda net, y: y, **extra_modules):
    """Build a time-first network that applies `run_step` to each frame, and `readout` to the stacked results."""

    def forward(net, x):
        net.lif.reset_mem()
        return readout(net, torch.stack([run_step(net, frame) for frame in x]))

    modules = {"fc": nn.Linear(10, 6), "lif": import_library("snntorch").Leaky(0.8, 0.5), "out": nn.Linear(6, 3)}
    return LambdaModule(forward, **modules | extra_modules)


@pytest.mark.parametrize("backend", ["torch", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("build_network", NETWORKS)
def test_tutorial_network_spikes_match_original(build_network, backend, caplog):
    import_library(build_network.__name__.split("_")[1])
    network, run_network = build_network(12, 4, 3)
    example, x = sample_spikes(3, 8, 2, 12, 12), sample_spikes(4, 8, 2, 12, 12)
    neuron_modules = calibrate_firing_rates(network, run_network, example)
    model = copy_to_backend(hybridc.from_torch(network, example), backend)
    assert "never fire" not in caplog.text
    assert model.backend == ("torch" if backend == "torch" else "event")

    outputs_by_module = {module: [] for module in neuron_modules}

    def record_output(module, inputs, result):
        outputs_by_module[module].append(get_first_output(result))

    for module in neuron_modules:
        module.register_forward_hook(record_output)
    torch.testing.assert_close(model(x), run_network(x), atol=1e-4, rtol=1e-4)
    actual_rasters = [raster.transpose(0, 1).flatten() for raster in model.backbone.raster(x).values()]
    for outputs in outputs_by_module.values():
        expected = torch.stack(outputs).flatten()
        assert expected.any() and any(torch.equal(expected, actual) for actual in actual_rasters)


def generate_neuron_cases():
    """Yield the name of a library and a function that creates a neuron from the imported library."""

    def make_snntorch_case(class_name, *args, **kwargs):
        return "snntorch", lambda library: getattr(library, class_name)(*args, init_hidden=True, **kwargs)

    def make_spikingjelly_case(class_name, **kwargs):
        def make_neuron(library):
            return getattr(importlib.import_module(f"{library.__name__}.neuron"), class_name)(**kwargs)

        return "spikingjelly", make_neuron

    for reset_mechanism in ("subtract", "zero", "none"):
        yield make_snntorch_case("Lapicque", 0.5, reset_mechanism=reset_mechanism)
        for reset_delay in (True, False):
            options = {"reset_mechanism": reset_mechanism, "reset_delay": reset_delay, "threshold": 0.7}
            yield make_snntorch_case("Leaky", 0.8, learn_beta=True, learn_threshold=True, **options)
            yield make_snntorch_case("Synaptic", 0.6, 0.8, **options)
            yield make_snntorch_case("RLeaky", 0.8, V=-0.3, all_to_all=False, **options)
    yield make_snntorch_case("RSynaptic", 0.6, 0.8, linear_features=6)
    yield make_snntorch_case("Leaky", 0.8, graded_spikes_factor=0.5)
    for v_reset in (None, 0.0, -0.4):
        yield make_spikingjelly_case("IFNode", v_reset=v_reset, detach_reset=True)
        yield make_spikingjelly_case("LIFNode", v_reset=v_reset, tau=3.0, v_threshold=0.4)
        yield make_spikingjelly_case("ParametricLIFNode", v_reset=v_reset, decay_input=False)


@pytest.mark.parametrize(("library_name", "make_neuron"), list(generate_neuron_cases()))
def test_neuron_outputs_and_gradients_match_original(library_name, make_neuron):
    library = import_library(library_name)
    x, loss_weights = 3 * sample_spikes(5, 12, 10), torch.randn(6)
    network = nn.Sequential(nn.Linear(10, 6), make_neuron(library))
    model = copy_to_backend(hybridc.from_torch(network, x), "torch")
    actual, expected = model(x), sum_single_steps(network, x)
    assert expected.any()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    ((actual + expected) * loss_weights).sum().backward()
    layer = next(iter(model.backbone.layers.values()))
    torch.testing.assert_close(layer.weight.grad.flatten(1)[:, :10], network[0].weight.grad, atol=1e-3, rtol=1e-3)
    for name, parameter in network[1].named_parameters(recurse=False):
        torch.testing.assert_close(getattr(layer, name).grad, parameter.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("backend", ["torch", "event"])
def test_threshold_is_inclusive_only_for_spikingjelly(backend):
    import_library("spikingjelly")
    from spikingjelly.activation_based.neuron import IFNode

    x = torch.full((2, 4, 2), 0.5)
    for neuron, expected_count in ((IFNode(), 2), (import_library("snntorch").Leaky(1.0), 1)):
        assert (copy_to_backend(hybridc.from_torch(neuron, x), backend)(x) == expected_count).all()


def test_traced_surrogate_formula_matches_autograd():
    snn, sj = (pytest.importorskip(f"{LIBRARY_PACKAGES[name]}.surrogate") for name in ("snntorch", "spikingjelly"))
    custom_function = snn.custom_surrogate(
        lambda excess, grad, spike: grad * torch.exp(-(excess**2)).clamp(0.1, 0.8) + spike * grad
    )
    functions = [custom_function, snn.atan(3), snn.fast_sigmoid(), snn.sigmoid(5), snn.triangular(), snn.SFS(B=-1)]
    functions += [snn.straight_through_estimator(), sj.Sigmoid(), sj.ATan(), sj.PiecewiseQuadratic()]
    functions += [sj.PiecewiseExp(), sj.SoftSign(), sj.Erf(), sj.PiecewiseLeakyReLU(), sj.LeakyKReLU()]
    x = torch.linspace(-3, 3, 40).requires_grad_()
    for function in functions:
        slope = parse_surrogate(trace_surrogate(function).formula, {})
        actual = torch.tensor([evaluate_formulas([slope], {EXCESS: value})[0] for value in x.tolist()])
        torch.testing.assert_close(actual, torch.autograd.grad(function(x).sum(), x)[0], atol=1e-5, rtol=1e-4)
    assert trace_surrogate(snn.SSO()) is None


@pytest.mark.parametrize(
    "readout",
    [
        lambda net, y: net.out(y).mean(0),
        lambda net, y: net.out(y.sum(0) / 4),
        lambda net, y: net.out(net.norm(y.mean(0)).relu()),
        lambda net, y: net.out(net.dropout(y.tanh()) * 2).sum(0).sigmoid(),
        lambda net, y: net.out(y[-1]),
        lambda net, y: torch.log_softmax(net.out(y).amax(0) * 3, 1),
    ],
)
def test_non_spiking_readout_becomes_head(readout):
    network = build_time_loop(readout=readout, norm=nn.BatchNorm1d(6, eps=0.1), dropout=nn.Dropout(0.2))
    example = sample_spikes(4, 7, 10)
    network(example.transpose(0, 1))  # updates the running statistics, and leaves a nonzero neuron state
    model, x = hybridc.from_torch(network, example), sample_spikes(5, 7, 10)
    assert network.training and model.graph.head.stacks
    expected = network.eval()(x.transpose(0, 1))
    torch.testing.assert_close(copy_to_backend(model, "torch")(x).softmax(1), expected.softmax(1))


def test_static_input_network_imports_spikes_or_voltage():
    def forward(net, image):
        voltage, step_outputs = net.lif.init_leaky(), []
        for _ in range(6):
            spikes, voltage = net.lif(net.fc(image), voltage)
            step_outputs.append((spikes, voltage))
        return tuple(map(torch.stack, zip(*step_outputs, strict=True)))

    network = LambdaModule(forward, fc=nn.Linear(18, 3), lif=import_library("snntorch").Leaky(0.9, 0.3))
    image = torch.rand(4, 2, 3, 3)
    x = image.unsqueeze(1).expand(-1, 6, -1, -1, -1)
    for output_index in (0, 1):
        model = copy_to_backend(hybridc.from_torch(network, x, output=output_index), "torch")
        torch.testing.assert_close(model(x), network(image.flatten(1))[output_index].sum(0))
    with pytest.raises(hybridc.HybridcError, match="module 'lif' runs 6 of the 9 steps"):
        hybridc.from_torch(network, torch.rand(4, 9, 18))


def test_residual_concat_and_conv_recurrence_match_original():
    snn = import_library("snntorch")

    def forward(net, x):
        current = net.norm(net.stem(x))
        spikes1 = net.lif1(current)
        spikes2 = net.lif2(current + net.conv(net.dropout(spikes1)) * 2)
        return net.out(nn.functional.avg_pool2d(torch.cat([spikes1, spikes2], 1), 2).mean((2, 3)))

    recurrent_lif = snn.RLeaky(0.8, conv2d_channels=4, kernel_size=3, threshold=0.3, init_hidden=True)
    layers = {"stem": nn.Conv2d(2, 4, 3, padding="same"), "norm": nn.BatchNorm2d(4), "dropout": nn.Dropout()}
    layers |= {"conv": nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2), "out": nn.Linear(8, 3)}
    layers |= {"lif1": recurrent_lif, "lif2": snn.Leaky(torch.rand(4, 1, 1), init_hidden=True)}
    network = LambdaModule(forward, **layers).eval()
    model, x = hybridc.from_torch(network, sample_spikes(2, 6, 2, 6, 6)), sample_spikes(3, 6, 2, 6, 6)
    torch.testing.assert_close(copy_to_backend(model, "torch")(x), sum_single_steps(network, x))


@pytest.mark.parametrize("has_bias_at_first_step", [True, False])
def test_explicit_recurrence_matches_original(has_bias_at_first_step):
    def forward(net, x):
        voltage, zeros, spikes = net.lif.init_leaky(), torch.zeros(4, 6), torch.zeros(len(x), 4, 6)
        feedback = net.recurrent(zeros) if has_bias_at_first_step else zeros
        for step, frame in enumerate(x):
            spikes[step], voltage = net.lif(net.fc(frame) + feedback, voltage)
            feedback = net.recurrent(spikes[step])
        return spikes

    snn = import_library("snntorch")
    network = LambdaModule(forward, fc=nn.Linear(10, 6), recurrent=nn.Linear(6, 6), lif=snn.Leaky(0.9, 0.3))
    model = copy_to_backend(hybridc.from_torch(network, sample_spikes(4, 7, 10)), "torch")
    x = sample_spikes(4, 7, 10)
    assert torch.equal(model(x), network(x.transpose(0, 1)).sum(0))


@pytest.mark.parametrize(
    ("run_step", "message"),
    [
        (lambda net, x: net.lif(net.layer_norm(net.fc(x)))[0], "module 'layer_norm' uses layer_norm"),
        (lambda net, x: net.lif(net.fc(x).flip(1))[0], "the network uses flip"),
        (lambda net, x: net.lif(net.fc(x) + 1)[0], "combines a constant"),
        (lambda net, x: net.lif(net.fc(x))[0][:, :3], "sliced or reordered"),
        (lambda net, x: net.alpha(net.fc(x))[0], "module 'alpha' is a neuron of unsupported class Alpha"),
        (lambda net, x: net.lif(net.square(net.square(net.fc(x))))[0], "module 'square' is used twice"),
        (lambda net, x: net.lif(net.lif(net.fc(x))[0])[0], "module 'lif' runs more than 7 steps, or twice"),
        (lambda net, x: net.lif(net.fc(x), torch.full((4, 6), 0.4))[0], "module 'lif' differs from the imported model"),
        (lambda net, x: net.fc(x), "calls no neuron"),
    ],
)
def test_unsupported_network_is_rejected(run_step, message):
    snn = import_library("snntorch")
    network = build_time_loop(run_step, layer_norm=nn.LayerNorm(6), alpha=snn.Alpha(0.9, 0.8), square=nn.Linear(6, 6))
    with pytest.raises(hybridc.HybridcError, match=message):
        hybridc.from_torch(network, sample_spikes(4, 7, 10))


def test_layer_without_spikes_logs_warning(caplog):
    hybridc.from_torch(build_time_loop(fc=nn.Linear(10, 6, bias=False)), torch.zeros(2, 4, 10))
    assert "never fire on the example, so their import is unverified: 'lif'" in caplog.text


def test_saved_import_loads_evaluates_and_initializes_training(tmp_path):
    snn, x, samples = import_library("snntorch"), sample_spikes(2, 12, 2, 12, 12), make_samples(20)
    layers = nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), snn.Leaky(0.8, 0.3, init_hidden=True), nn.Flatten(), nn.Linear(100, 2)
    model = copy_to_backend(hybridc.from_torch(nn.Sequential(*layers), x, dt_ms=4), "torch")
    imported_run = hybridc.save(model, tmp_path / "imported")
    assert torch.equal(hybridc.load(imported_run, "torch")(x), model(x))
    assert hybridc.evaluate(imported_run, samples, backend="torch")["split"] == "unverified"
    with pytest.raises(hybridc.HybridcError, match="already contains results"):
        hybridc.save(model, imported_run)

    overrides = {"train.weights_from": str(imported_run.path), "train.epochs": 1, "train.lr": 1e-12}
    overrides["neuron.threshold"] = 0.2
    spec_path = imported_run.path / "spec.yaml"
    trained_run = hybridc.train(spec_path, samples, tmp_path / "run", overrides=overrides, backend="torch")
    assert hybridc.evaluate(trained_run, samples, backend="torch")["split"] == "unverified"
    for name, actual in trained_run.read_weights().items():
        expected = torch.tensor(0.2) if name.endswith("threshold") else model.state_dict()[name]
        torch.testing.assert_close(actual, expected)
    with pytest.raises(hybridc.HybridcError, match="the run's head does not match"):
        hybridc.train(imported_run.spec, samples, tmp_path / "other", overrides=overrides | {"head.classifier": True})

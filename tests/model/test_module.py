"""The model as an `nn.Module`: initialization, autograd, copies, backends, input validation and memory."""

import copy
import gc
import pickle
import weakref

import psutil
import pytest
import torch

import hybridc
from hybridc.model.calibration import compute_effective_steps
from support.engine_checks import compute_outputs_and_gradients, make_random_input
from support.seeds import split_cases

SMALL_SPEC = {
    "input": {"size": [9, 12], "steps": 20},
    "backbone": {"family": "densenet", "growth": 3},
    "task": {"classes": 3},
}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return hybridc.compile(SMALL_SPEC)


def measure_resident_mb():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def make_chain_spec(length, **neuron):
    layers = {f"l{index}": {"channels": 8} for index in range(length)}
    return {
        "input": {"size": 12, "steps": 60},
        "neuron": neuron,
        "backbone": {"layers": layers},
        "task": {"classes": 2},
    }


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("family", split_cases([None, "densenet", "densesep", "vgg"], [None, "densesep"]))
@pytest.mark.slow
def test_all_layers_fire_and_receive_gradients(family, is_calibrated):
    spec = make_chain_spec(8) | ({"backbone": {"family": family}} if family else {})
    for seed in range(10):
        torch.manual_seed(seed)
        model = hybridc.compile(spec)
        x = make_random_input(model, seed, density=0.01)
        if is_calibrated:
            model.backbone.calibrate(x, rate=0.02)
        rollout = model.backbone.rollout(x)
        model.head(rollout.counts).square().sum().backward()
        raster, effective_steps = model.backbone.raster(x), compute_effective_steps(model.graph)
        rates = torch.stack([raster[name][:, steps].mean() for name, steps in effective_steps.items()])
        low, high = (0.015, 0.027) if is_calibrated else (1e-4, 0.8)
        assert low < rates.min() <= rates.max() < high, (seed, rates)
        assert all(layer.weight.grad.any() for layer in model.backbone.layers.values())


def test_calibration_activates_layer_with_only_negative_weights():
    model = hybridc.compile(make_chain_spec(2))
    model.backbone.layers["l1"].weight.data.abs_().neg_()
    x = make_random_input(model, 0)
    model.backbone.calibrate(x)
    assert model.backbone(x).any()


def test_calibration_on_empty_input_preserves_weights(model):
    previous_state = copy.deepcopy(model.state_dict())
    model.backbone.calibrate(make_random_input(model, 0) * 0)
    assert all(torch.equal(tensor, previous_state[name]) for name, tensor in model.state_dict().items())


def test_no_state_persists_between_batches(model):
    x = make_random_input(model, 0)
    expected_rollout, expected_gradients = compute_outputs_and_gradients(model, x)
    compute_outputs_and_gradients(model, make_random_input(model, 1, batch_size=5))
    actual_rollout, actual_gradients = compute_outputs_and_gradients(model, x)
    assert torch.equal(expected_rollout.counts, actual_rollout.counts)
    assert all(torch.equal(gradient, actual_gradients[name]) for name, gradient in expected_gradients.items())


def test_two_forward_passes_share_one_backward_pass():
    model = hybridc.compile(SMALL_SPEC, {"input.steps": 100})
    parameters, inputs = list(model.backbone.parameters()), [make_random_input(model, seed) for seed in range(2)]
    separate_gradients = [torch.autograd.grad(model.backbone(x).sum(), parameters) for x in inputs]
    joint_gradients = torch.autograd.grad(sum(model.backbone(x).sum() for x in inputs), parameters)
    torch.testing.assert_close(joint_gradients, tuple(map(torch.add, *separate_gradients)))


def test_in_place_input_change_before_backward_raises(model):
    x = make_random_input(model, 0)
    counts = model.backbone(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        counts.sum().backward()


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_has_independent_weights(model, copy_model):
    x = make_random_input(model, 0)
    model.backbone.layers["stem"].weight.requires_grad_(False)
    expected = model.eval()(x)
    model.step(x)
    clone = copy_model(model)
    model.backbone.layers["stem"].weight.zero_()
    assert not torch.equal(model(x), expected)
    assert torch.equal(clone(x), expected)
    torch.testing.assert_close(clone.step(x)[0][:, 0], expected)
    assert not clone.backbone.layers["stem"].weight.requires_grad


def test_state_dict_transfers_between_backends_and_batch_sizes(model):
    x = make_random_input(model, 0, batch_size=4)
    model(x)
    reference = hybridc.compile(SMALL_SPEC, backend="torch")
    reference.load_state_dict(model.state_dict())
    torch.testing.assert_close(reference.eval()(x[:1]), model.eval()(x)[:1])
    assert all(tensor.dtype != torch.float64 for tensor in model.state_dict().values())


def test_auto_backend_selection_reports_reason(model):
    assert model.backend == "event"
    ann = hybridc.compile(SMALL_SPEC, {"neuron.model": "relu"})
    assert (ann.backend, ann.backend_reason) == ("torch", "the backbone does not spike")
    x = make_random_input(model, 0).requires_grad_()
    model.backbone(x).sum().backward()
    assert x.grad.any()
    assert model.double().backend == "torch"
    assert model(x).dtype == torch.float64
    with pytest.raises(hybridc.HybridcError, match="does not spike"):
        hybridc.compile(SMALL_SPEC, {"neuron.model": "relu"}, backend="event")
    with pytest.raises(hybridc.HybridcError, match="auto, event, triton, torch"):
        hybridc.compile(SMALL_SPEC, backend="evnet")


def test_ffann_idle_step_skipping_preserves_output():
    model = hybridc.compile(SMALL_SPEC, {"backbone.family": "ffann"})
    x = make_random_input(model, 0)
    last_output = model.backbone.raster(x)[model.graph.backbone.output.name][:, -1:]
    assert last_output.any()
    torch.testing.assert_close(model.backbone(x), last_output)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(1, 20, 2, 12, 9), r"frames of \(2, 9, 12\)"),
        (torch.zeros(20, 2, 9, 12), "batch, steps, channels"),
        (torch.zeros(0, 20, 2, 9, 12), "at least one sample"),
        (torch.zeros(1, 21, 2, 9, 12), "21 steps but the spec has 20"),
        ([], "EventBatch.from_events"),
    ],
)
def test_invalid_input_is_rejected(model, x, message):
    with pytest.raises(hybridc.HybridcError, match=message):
        model(x)


def test_other_input_dtypes_and_strides_are_accepted(model):
    x = make_random_input(model, 0).clamp(max=1)
    expected = model.backbone(x)
    for variant in (x.bool(), x.double(), x.to(torch.uint8), x.transpose(0, 1).contiguous().transpose(0, 1)):
        assert torch.equal(model.backbone(variant), expected)


def test_training_forward_clamps_neuron_parameters():
    model = hybridc.compile(SMALL_SPEC, {"neuron.learn": ["threshold", "tau_mem", "tau_syn"]})
    stem = model.backbone.layers["stem"]
    stem.alpha.data.fill_(-0.2), stem.beta.data.fill_(1.3), stem.threshold.data.fill_(-1)
    model(make_random_input(model, 0))
    assert [stem.alpha.item(), stem.beta.item()] == [0, 1]
    assert stem.threshold.item() == pytest.approx(0.01)


@pytest.mark.slow
def test_unreferenced_models_are_freed():
    def run_model(growth):
        model = hybridc.compile(SMALL_SPEC, {"backbone.growth": growth})
        model(make_random_input(model, 0)).sum().backward()
        return weakref.ref(model), weakref.ref(model.backbone.backends.select_backend()[0].program.recording_kernel)

    for index in range(5):
        run_model(2 + index)
    baseline_mb = measure_resident_mb()
    references = [reference for index in range(50) for reference in run_model(2 + index % 5)]
    assert measure_resident_mb() < baseline_mb + 20
    assert not any(reference() for reference in references)


@pytest.mark.slow
def test_long_stream_uses_constant_memory():
    model = hybridc.compile(SMALL_SPEC, {"stream.reset": False, "outputs.count": 2})
    chunk = hybridc.EventBatch.from_dense(make_random_input(model, 0, batch_size=1, step_count=125))
    _, state = model.step(chunk)
    baseline_mb = measure_resident_mb()
    while state.steps < 100_000:
        predictions, state = model.step(chunk, state)
    assert measure_resident_mb() < baseline_mb + 10
    assert predictions.isfinite().all()

"""The triton backend against the reference backend, on a GPU if there is one and otherwise in Triton's interpreter."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hybridc
from hybridc import neurons
from hybridc.graph import load_spec
from support.engine_checks import (
    assert_matches_reference,
    build_converted_pair,
    build_model_pair,
    compute_outputs_and_gradients,
    find_matching_samples,
    make_random_input,
)
from support.paths import REPOSITORY_ROOT
from support.quantized_graphs import assert_equal_rasters, rescale_layers
from support.random_graphs import (
    GRADIENT_FREE_LAYERS,
    make_extended_spec,
    make_pooling_spec,
    make_random_spec,
    randomize_neurons,
)
from support.seeds import split_cases

pytest.importorskip("triton", reason="Triton is not installed")
from hybridc.backends.gpu import convolutions, engine, kernels, schedule

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
SPEC_DIRECTORY = REPOSITORY_ROOT / "specs"
SURROGATES = sorted(neurons.SURROGATES)


@pytest.fixture(autouse=True)
def kernel_size_overrides(monkeypatch):
    """Use blocks short enough for delays to cross, and large tiles, since the interpreter runs programs serially."""
    monkeypatch.setattr(schedule, "BLOCK_STEP_RANGE", (7, 7))
    if not HAS_GPU:
        monkeypatch.setattr(kernels, "BLOCK_SIZE", 4096)
        monkeypatch.setattr(
            convolutions, "TILES", dict.fromkeys(convolutions.TILES, [convolutions.Tile(1024, 16, 128, 1)] * 2)
        )
        monkeypatch.setattr(convolutions, "DEPTHWISE_TILE_SIZE", 1 << 14)
        monkeypatch.setattr(convolutions, "WEIGHT_GRAD_WARPS", 12)


def build_calibrated_pair(spec, seed, rate=0.08):
    """Return a triton model and a reference model with the same calibrated weights, and an input."""
    triton_model, reference = build_model_pair(spec, seed, "triton")
    x = make_random_input(reference, seed)
    reference.backbone.calibrate(x, rate)
    triton_model.load_state_dict(reference.state_dict())
    return triton_model.to(DEVICE), reference, x


def test_quantized_backbone_is_bit_exact():
    spec = load_spec(make_random_spec(2), {"backbone.quantize.weights": 8})
    triton_model, reference, x = build_calibrated_pair(spec, 2)
    assert torch.equal(triton_model.backbone.rollout(x * 30).spikes.cpu(), reference.backbone.rollout(x * 30).spikes)
    assert assert_matches_reference(triton_model, reference, x)[0].spikes.any()
    rescale_layers(triton_model, reference, 3)
    assert_equal_rasters(triton_model, reference, torch.cat([x[:1], x[:1] * 1000]))


@pytest.mark.parametrize("seed", range(40) if HAS_GPU else split_cases([0, 2, 3, 4, 9], [0, 9]))
def test_spikes_and_gradients_match_reference(seed):
    triton_model, reference, x = build_calibrated_pair(make_random_spec(seed), seed)
    rollout, _ = assert_matches_reference(
        triton_model, reference, x, seed if seed % 4 == 0 else None, GRADIENT_FREE_LAYERS.get(seed, ())
    )
    assert triton_model.backend == "triton" and rollout.spikes.sum() > 0


@pytest.mark.parametrize("seed", range(32) if HAS_GPU else split_cases([0, 2, 3, 4], [2]))
def test_random_neuron_models_match_reference(seed):
    triton_model, reference, x = build_calibrated_pair(randomize_neurons(make_random_spec(seed), seed), seed)
    rollout, _ = assert_matches_reference(triton_model, reference, x, noise_seed=seed if seed % 4 == 0 else None)
    assert triton_model.backend == "triton" and rollout.spikes.any()


@pytest.mark.parametrize("seed", range(6 if HAS_GPU else 1))
@pytest.mark.parametrize("build_spec", [make_pooling_spec, make_extended_spec])
def test_pools_norms_and_learned_delays_match_reference(build_spec, seed):
    triton_model, reference, x = build_calibrated_pair(build_spec(seed), seed)
    rollout, _ = assert_matches_reference(triton_model.eval(), reference.eval(), x)
    assert triton_model.backend == "triton" and rollout.spikes.any()


@pytest.mark.parametrize("seed", range(3) if HAS_GPU else [0])
def test_norms_in_training_mode_match_reference(seed):
    layers = {"a": {"channels": 3, "norm": True}, "b": {"channels": 4, "norm": True, "stride": 2}}
    spec = {"input": {"size": 6, "steps": 9}, "backbone": {"layers": layers}, "head": {"stacks": []}}
    triton_model, reference, _ = build_calibrated_pair(spec | {"task": {"classes": 2}}, seed)
    initial_mean = reference.backbone.layers["b"].norm.running_mean.clone()
    x, results = make_random_input(reference, seed + 1, density=0.3), []
    for model in (triton_model, reference):
        torch.manual_seed(seed)  # the norms sample the steps that they observe
        results.append(compute_outputs_and_gradients(model.train(), x))
    (rollout, gradients), (expected_rollout, expected_gradients) = results
    assert torch.equal(rollout.spikes.cpu(), expected_rollout.spikes)
    assert not torch.equal(reference.backbone.layers["b"].norm.running_mean, initial_mean)
    torch.testing.assert_close(
        triton_model.state_dict(), reference.state_dict(), check_device=False, atol=1e-5, rtol=1e-4
    )
    for name, expected in expected_gradients.items():
        assert (gradients[name] - expected).abs().max() < 1e-4 * expected.abs().max(), name


@pytest.mark.parametrize("kind", SURROGATES if HAS_GPU else split_cases(SURROGATES[:3], SURROGATES[1:2]))
def test_families_match_reference_with_each_surrogate(kind, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK_SIZE", 512)  # several programs per layer
    family = ["densenet", "densesep", "vgg"][SURROGATES.index(kind) % 3]
    size_overrides = {"input.size": [9, 12], "input.steps": 16, "backbone.growth": 3, "backbone.blocks": 1}
    spec = load_spec(SPEC_DIRECTORY / f"{family}.yaml", size_overrides | {"neuron.surrogate": {"kind": kind}})
    _, gradients = assert_matches_reference(*build_calibrated_pair(spec, 0, rate=0.05))
    assert all(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("seed", [1, 2] if HAS_GPU else split_cases([9], []))
def test_converted_network_resets_at_each_frame(seed):
    triton_model, reference, x = build_converted_pair(seed, "triton")
    rollout, _ = assert_matches_reference(triton_model.to(DEVICE), reference, x)
    assert rollout.spikes.sum() > 0
    torch.testing.assert_close(triton_model.step(x[:, 5:], triton_model.step(x[:, :5])[1])[0][:, -1], triton_model(x))


@pytest.mark.parametrize("seed", range(3) if HAS_GPU else [9])
def test_events_binned_on_device_match_dense_input(seed, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK_SIZE", 128)  # fewer than the events of one step
    triton_model, _, x = build_calibrated_pair(make_random_spec(seed), seed)
    x[0], x[1, 3] = 0, 5
    (actual, actual_gradients), (expected, expected_gradients) = (
        compute_outputs_and_gradients(triton_model, model_input)
        for model_input in (hybridc.EventBatch.from_dense(x), x)
    )
    assert torch.equal(actual.counts, expected.counts) and (actual.maps["input"] == x.sum((0, 1)).numpy()).all()
    for name, gradient in expected_gradients.items():
        torch.testing.assert_close(actual_gradients[name], gradient, rtol=1e-4, atol=1e-4 * float(gradient.abs().max()))


@pytest.mark.parametrize("seed", range(4) if HAS_GPU else split_cases([0, 9], [9]))
def test_chunked_stream_matches_reference(seed, monkeypatch):
    monkeypatch.setattr(engine, "MAX_PASS_STEPS", 10)
    spec = make_random_spec(seed) | {"stream": {"reset": seed == 0}, "head": {"stacks": []}}
    triton_model, reference, _ = build_calibrated_pair(spec, seed)
    x = make_random_input(triton_model, seed, step_count=2 * triton_model.graph.steps)
    x = x[find_matching_samples(triton_model, reference, x)]
    state, outputs = None, []
    for index, chunk in enumerate(x.tensor_split([1, 2, 5, 19, 20, 23], 1)):
        chunk = hybridc.EventBatch.from_dense(chunk) if index % 2 else chunk
        triton_model.step(chunk, state)  # must not modify the state
        predictions, state = triton_model.step(chunk, state, reuse=index > 3)
        outputs.append(predictions.cpu())
    torch.testing.assert_close(torch.cat(outputs, 1), reference.step(x)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.full  # test_chunked_stream_matches_reference covers the same kernels
def test_captured_steps_use_current_weights_and_survive_copying():
    triton_model, _, x = build_calibrated_pair(make_random_spec(9) | {"head": {"stacks": []}}, 9)

    def run_stream(model):
        state, outputs = None, []
        for chunk in x.split(4, 1):
            predictions, state = model.step(chunk, state)
            outputs.append(predictions.cpu())
        return torch.cat(outputs, 1)

    initial_predictions = run_stream(triton_model)
    assert all(
        torch.equal(run_stream(model_copy), initial_predictions)
        for model_copy in (copy.deepcopy(triton_model), pickle.loads(pickle.dumps(triton_model)))
    )
    with torch.no_grad():
        triton_model.backbone.layers["l0"].weight.mul_(2)
    assert not torch.equal(run_stream(triton_model), initial_predictions)
    torch.testing.assert_close(run_stream(triton_model), triton_model.step(x)[0].cpu())


@pytest.mark.parametrize("is_sparse", split_cases([False, True], [True]))
def test_interleaved_captured_rollouts_match_reference_after_weight_update(is_sparse):
    size_overrides = {"input.size": 8, "input.steps": 9, "backbone.blocks": 1, "backbone.layers_per_block": 1}
    triton_model, reference, _ = build_calibrated_pair(load_spec(SPEC_DIRECTORY / "densenet.yaml", size_overrides), 0)
    inputs = [make_random_input(triton_model, seed, batch_size=1) for seed in range(3)]
    for _ in range(2):
        for model in (triton_model, reference):
            model.zero_grad()
            counts = [model.backbone(hybridc.EventBatch.from_dense(x) if is_sparse else x) for x in inputs]
            sum(count.square().sum() * (1 + index) for index, count in enumerate(counts)).backward()
        actual, expected = (model.backbone.layers["stem"].weight for model in (triton_model, reference))
        assert (actual.grad.cpu() - expected.grad).abs().max() < 1e-4 * expected.grad.abs().max()
        for weight in (actual, expected):
            weight.data *= 1.25
    assert triton_model.backbone.backends.select_backend()[0]._rollout_captures._captures
    with torch.inference_mode():
        assert all(torch.equal(triton_model.backbone(x).cpu(), reference.backbone(x)) for x in inputs)
    with torch.no_grad():
        assert torch.equal(triton_model.backbone(inputs[0]).cpu(), reference.backbone(inputs[0]))


def test_tf32_precision_is_opt_in_and_approximates_float32():
    size_overrides = {"input.size": [9, 12], "input.steps": 16, "backbone.blocks": 1, "backbone.layers_per_block": 1}
    float32_model, _, x = build_calibrated_pair(load_spec(SPEC_DIRECTORY / "densenet.yaml", size_overrides), 0)
    tf32_model = hybridc.compile(float32_model.spec, {"backbone.precision": "tf32"}, "triton").to(DEVICE)
    tf32_model.load_state_dict(float32_model.state_dict())
    (actual, actual_gradients), (expected, expected_gradients) = (
        compute_outputs_and_gradients(model, x) for model in (tf32_model, float32_model)
    )
    torch.testing.assert_close(actual.spikes, expected.spikes, rtol=0.05, atol=3)
    actual_grad, expected_grad = actual_gradients["layers.stem.weight"], expected_gradients["layers.stem.weight"]
    assert (
        not torch.equal(actual_grad, expected_grad)
        and torch.cosine_similarity(actual_grad.flatten(), expected_grad.flatten(), 0) > 0.95
    )


def test_training_uses_backend_from_spec(tmp_path):
    size_overrides = {
        "input.size": 12,
        "input.steps": 8,
        "backbone.blocks": 1,
        "backbone.layers_per_block": 1,
        "data.limit": 20,
    }
    overrides = size_overrides | {"train.epochs": 1, "train.backend": "triton", "train.device": DEVICE}
    overrides["data.split.validation"] = 0.02
    run = hybridc.train(SPEC_DIRECTORY / "shapes.yaml", out=tmp_path, overrides=overrides)
    assert run.metrics["backend"] == "triton"
    device_metrics, cpu_metrics = (
        hybridc.evaluate(run, split="validation", **options)
        for options in ({"backend": "triton", "device": DEVICE}, {})
    )
    assert device_metrics["synops"] == pytest.approx(cpu_metrics["synops"], rel=0.01) and cpu_metrics["synops"] > 0


@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["densenet.yaml", "densesep.yaml", "detect/wall.yaml"])
def test_full_size_networks_on_gpu_match_event_engine(name, monkeypatch):
    monkeypatch.undo()
    cpu_model, _ = build_model_pair(load_spec(SPEC_DIRECTORY / name), 0, "auto")
    x = make_random_input(cpu_model, 0, batch_size=8, density=0.01)
    cpu_model.backbone.calibrate(x, 0.02)
    gpu_model = copy.deepcopy(cpu_model).cuda()
    assert (cpu_model.backend, gpu_model.backend) == ("event", "triton")
    assert assert_matches_reference(gpu_model, cpu_model, x)[0].spikes.all()


@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["detect/wall.yaml", "rectangles.yaml"])
def test_detector_and_classifier_train_on_gpu(name, tmp_path):
    overrides = {"train.epochs": 1, "train.device": "cuda", "data.limit": 64}
    run = hybridc.train(SPEC_DIRECTORY / name, out=tmp_path, overrides=overrides)
    gpu_metrics, cpu_metrics = (hybridc.evaluate(run, split="validation", device=device) for device in ("cuda", "cpu"))
    assert gpu_metrics["ops"] == pytest.approx(cpu_metrics["ops"], rel=0.01) and cpu_metrics["ops"] > 0


@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
def test_seeded_training_on_gpu_is_deterministic(tmp_path):
    overrides = {"train.epochs": 2, "train.device": "cuda", "data.limit": 200}
    runs = [hybridc.train(SPEC_DIRECTORY / "shapes.yaml", out=tmp_path / name, overrides=overrides) for name in "ab"]
    assert (runs[0].path / "weights.pt").read_bytes() == (runs[1].path / "weights.pt").read_bytes()


def run_without_interpreter(script, *arguments, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | environment
    return subprocess.run([sys.executable, script, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.skipif(HAS_GPU, reason="the other tests have compiled the kernels for this GPU")
@pytest.mark.parametrize("capability", split_cases(["80", "90"], ["90"]))
def test_all_kernels_compile_ahead_of_time(capability, tmp_path):
    result = run_without_interpreter(
        Path(__file__).with_name("ahead_of_time.py"), capability, TRITON_CACHE_DIR=tmp_path
    )
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    names = result.stdout.split()
    assert set(names) == {
        "bin_events",
        "split_weights",
        "convolve",
        "conv_input_grad",
        "conv_weight_grad",
        "forward_scan",
        "backward_scan",
    }
    assert names.count("backward_scan") >= len(neurons.SURROGATES)


def test_missing_gpu_raises_error():
    compile_call = f"hybridc.compile(r'{SPEC_DIRECTORY}/shapes.yaml', backend='triton')"
    script = f"import hybridc, torch; {compile_call}(torch.ones(1, 30, 2, 32, 32))"
    assert "HybridcError: The triton backend needs a GPU" in run_without_interpreter("-c", script).stderr

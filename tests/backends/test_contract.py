"""Compares every code path of the event engine with the reference backend, on seeded random graphs."""

import itertools
import platform

import pytest
import torch
from torch.nn.utils import prune

import hybridc
from hybridc import neurons
from hybridc.backends.event import autograd, program
from hybridc.backends.event.llvm import jit
from hybridc.backends.event.plan import layout, maps
from hybridc.backends.event.plan.dynamics import get_dynamics
from hybridc.graph import load_spec
from support.engine_checks import (
    assert_matches_reference,
    build_model_pair,
    compute_outputs_and_gradients,
    find_matching_samples,
    make_random_input,
)
from support.random_graphs import GRADIENT_FREE_LAYERS, make_random_spec, randomize_neurons
from support.seeds import split_cases

CODE_PATHS = ["native", "avx2", "tile_skipping", "checkpointed"]
FAMILIES = ["densenet", "densesep", "vgg"]
SURROGATES = sorted(neurons.SURROGATES)


@pytest.fixture(params=CODE_PATHS)
def code_path(request, monkeypatch):
    """Force small graphs onto the code paths for other CPUs, large maps and long samples."""
    if request.param == "avx2":
        if platform.machine() not in ("x86_64", "AMD64") or "+avx2" not in jit.get_host_target().features:
            pytest.skip("requires AVX2")
        monkeypatch.setenv("HYBRIDC_CPU", "x86-64-v3")
    if request.param == "tile_skipping":
        monkeypatch.setattr(maps, "TILE_SKIPPING_THRESHOLD", 0)
    if request.param in ("tile_skipping", "checkpointed"):
        monkeypatch.setattr(layout, "BLOCK_STEP_RANGE", (2, 3))
        monkeypatch.setattr(layout, "SEGMENT_STEP_RANGE", (3, 3))
        monkeypatch.setattr(autograd, "CHECKPOINT_COUNT", 2)
        monkeypatch.setattr(autograd, "LOG_BUDGET", 3)
    return request.param


def build_calibrated_pair(spec, seed, rate=0.08):
    model, reference = build_model_pair(spec, seed)
    x = make_random_input(model, seed)
    model.backbone.calibrate(x, rate)
    reference.load_state_dict(model.state_dict())
    return model, reference, x


@pytest.mark.parametrize("seed", split_cases(range(16), range(5)))
@pytest.mark.slow
def test_spikes_and_gradients_match_reference(seed, code_path):
    seed += 30 * CODE_PATHS.index(code_path)
    model, reference, x = build_calibrated_pair(make_random_spec(seed), seed)
    rollout, _ = assert_matches_reference(
        model, reference, x, seed if seed % 4 == 0 else None, GRADIENT_FREE_LAYERS.get(seed, ())
    )
    assert rollout.spikes.sum() > 0


@pytest.mark.parametrize("seed", split_cases(range(6), range(3)))
@pytest.mark.slow
def test_random_neuron_models_match_reference(seed, code_path):
    seed += 8 * CODE_PATHS.index(code_path)
    model, reference, x = build_calibrated_pair(randomize_neurons(make_random_spec(seed), seed), seed)
    rollout, _ = assert_matches_reference(model, reference, x, noise_seed=seed if seed % 4 == 0 else None)
    assert model.backend == "event" and rollout.spikes.any()


@pytest.mark.parametrize(
    ("family", "kind"),
    split_cases(itertools.product(FAMILIES, SURROGATES), list(zip(itertools.cycle(FAMILIES), SURROGATES))),
)
@pytest.mark.slow
def test_families_match_reference_for_each_surrogate(family, kind, root):
    overrides = {"input.size": [13, 18], "input.steps": 40, "backbone.growth": 5, "neuron.surrogate": {"kind": kind}}
    spec = load_spec(root / "specs" / f"{family}.yaml", overrides)
    _, gradients = assert_matches_reference(*build_calibrated_pair(spec, 0, rate=0.03))
    assert all(gradient.any() for gradient in gradients.values())


def test_nmnist_recordings_match_reference(root, real_data):
    model, reference = build_model_pair(root / "specs" / "densenet.yaml")
    paths = sorted((real_data / "nmnist" / "Train").glob("*/*.bin"))[::200]
    events = hybridc.EventBatch.from_events(map(hybridc.read_events, paths), model.spec)
    model.backbone.calibrate(events)
    reference.load_state_dict(model.state_dict())
    assert_matches_reference(model, reference, events.to_dense())


@pytest.mark.parametrize("seed", split_cases(range(4), range(2)))
@pytest.mark.slow
def test_dense_firing_matches_reference(seed, code_path):
    # These surrogates are nonzero far above the threshold. The second has finite support, for the sparse backward pass.
    formula = ["1 / (1 + abs(excess))", "relu(1 - abs(excess) / 1e6) / (1 + abs(excess))"][seed % 2]
    spec = make_random_spec(seed)
    for section in (spec, *spec["backbone"]["layers"].values()):
        section["neuron"] = section.get("neuron", {}) | {"surrogate": {"formula": formula}}
    model, reference = build_model_pair(spec, seed)
    with torch.no_grad():
        for layer in model.graph.backbone.layers:
            model.backbone.layers[layer.name].weight.abs_().add_(3)
    reference.load_state_dict(model.state_dict())
    rollout, _ = assert_matches_reference(model, reference, make_random_input(model, seed) + 1)
    neuron_count = sum(layer.shape.size for layer in model.graph.backbone.layers)
    assert rollout.spikes.sum(1).min() > 0.3 * model.graph.steps * neuron_count


@pytest.mark.parametrize("seed", range(4))
def test_analog_and_zero_input_match_reference(seed):
    model, reference, x = build_calibrated_pair(make_random_spec(seed), seed)
    x = x * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
    x[0] = 0
    assert_matches_reference(model, reference, x)


@pytest.mark.parametrize("seed", range(6))
def test_results_are_independent_of_input_format_and_thread_count(seed):
    model, _, _ = build_calibrated_pair(make_random_spec(seed), seed)
    x = make_random_input(model, seed, batch_size=37)
    original_thread_count, results = torch.get_num_threads(), []
    try:
        for thread_count, batch in [(1, x), (3, x), (2, hybridc.EventBatch.from_dense(x))]:
            torch.set_num_threads(thread_count)
            results.append(compute_outputs_and_gradients(model, batch))
    finally:
        torch.set_num_threads(original_thread_count)
    for rollout, gradients in results[1:]:
        assert torch.equal(rollout.counts, results[0][0].counts)
        assert all(torch.equal(gradient, results[0][1][name]) for name, gradient in gradients.items())


@pytest.mark.parametrize("seed", range(4))
def test_gradients_are_independent_of_log_budget(seed, monkeypatch):
    monkeypatch.setattr(layout, "SEGMENT_STEP_RANGE", (5, 5))
    model, _, x = build_calibrated_pair(make_random_spec(seed), seed)
    results = []
    for log_budget in (1 << 22, 1 << 12, 0):
        monkeypatch.setattr(autograd, "LOG_BUDGET", log_budget)
        results.append(compute_outputs_and_gradients(model, x)[1])
    assert all(torch.equal(result[name], gradient) for name, gradient in results[0].items() for result in results[1:])


@pytest.mark.parametrize("seed", range(6))
def test_pipelined_forward_matches_single_thread(seed, monkeypatch):
    monkeypatch.setattr(maps, "TILE_SKIPPING_THRESHOLD", seed % 2 << 20)
    monkeypatch.setattr(layout, "BLOCK_STEP_RANGE", (seed + 3, seed + 3))
    model, _, _ = build_calibrated_pair(
        make_random_spec(seed) | {"stream": {"reset": False}, "head": {"stacks": []}}, seed
    )
    x = make_random_input(model, seed, batch_size=1, step_count=5 * model.graph.steps)
    original_thread_count = torch.get_num_threads()

    @torch.no_grad()
    def compute_outputs():
        return model.step(x)[0], *model.backbone.rollout(x[:, : model.graph.steps])[:2]

    expected = compute_outputs()
    monkeypatch.setattr(program, "MIN_PIPELINED_UPDATES", 0)
    try:
        torch.set_num_threads(2 + seed % 2)
        assert all(map(torch.equal, compute_outputs(), expected)) and expected[2].any()
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_skipped_tiles_match_reference(seed, monkeypatch):
    monkeypatch.setattr(maps, "TILE_SKIPPING_THRESHOLD", 0)
    spec = make_random_spec(seed)
    if seed % 2:
        spec = spec | {"neuron": {"model": ["alif", "adlif", "resonate"][seed % 3], "per": "channel"}}
    model, reference, _ = build_calibrated_pair(spec, seed)
    # Short bursts, initially only in the top rows, so that tiles are skipped while their voltages are nonzero.
    x = make_random_input(model, seed, density=0.3, step_count=250) * (torch.arange(250) % 97 < 6)[:, None, None, None]
    x[:, :150, :, 3:] = 0
    matching_samples = find_matching_samples(model, reference, x)
    assert any(spikes[matching_samples, 190:].any() for spikes in model.backbone.raster(x).values())


@pytest.mark.parametrize(
    ("family", "kind"),
    split_cases(
        itertools.product(["densenet", "densesep"], ["triangle", "linear", "fast_sigmoid"]),
        [("densenet", "triangle"), ("densesep", "linear"), ("densesep", "fast_sigmoid")],
    ),
)
@pytest.mark.slow
def test_tile_skipping_preserves_gradients(family, kind, root, monkeypatch):
    monkeypatch.setattr(maps, "TILE_SKIPPING_THRESHOLD", 0)
    overrides = {"input.size": [24, 50], "input.steps": 24, "neuron.surrogate": {"kind": kind}}
    model, reference = build_model_pair(load_spec(root / "specs" / f"{family}.yaml", overrides))
    x = torch.zeros(3, 24, 2, 24, 50)
    # Each sample is active in a different corner. The active region of sample 0 moves at step 12.
    x[0, :12, :, :4, :6], x[0, 12:, :, 6:9, 8:14], x[1, :, :, -4:, -6:], x[2, :, :, :3, -5:] = 1, 1, 1, 1
    x *= make_random_input(model, 0, density=0.5)
    _, gradients = assert_matches_reference(model, reference, x)
    assert all(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(
    ("neuron", "can_skip_tiles", "is_sparse"),
    [
        ({}, True, True),
        ({"model": "adlif"}, True, True),
        ({"surrogate": "arctan"}, True, False),
        ({"surrogate": {"formula": "relu(1 - 2 * abs(excess))"}}, True, True),
        ({"model": "li"}, False, False),
        ({"model": {"state": "v", "step": "v = v + input + 0.1\nspike = fire(v - 1)\nv -= spike"}}, False, True),
        ({"model": {"state": "v", "step": "v = v * v + input\nspike = fire(v - 1)\nv *= 1 - spike"}}, False, False),
    ],
)
def test_optimizations_depend_on_neuron_formulas(neuron, can_skip_tiles, is_sparse):
    spec = {"input": {"size": 4, "steps": 8}, "neuron": neuron, "backbone": {"family": "vgg"}, "task": {"classes": 2}}
    dynamics = get_dynamics(hybridc.compile(spec).graph.backbone.output.neuron)
    assert (dynamics.quiescence_bounds is not None, dynamics.has_sparse_backward) == (can_skip_tiles, is_sparse)


def test_pruned_layer_matches_reference():
    model, reference, x = build_calibrated_pair(make_random_spec(2), 2)
    for network in (model, reference):
        prune.l1_unstructured(network.backbone.layers["l0"], "weight", 0.5)
    for _ in range(2):
        rollout, _ = assert_matches_reference(model, reference, x)
    assert model.backend == "event" and rollout.spikes[:, 0].any()
    key = "backbone.layers.l0.weight_mask"
    model.load_state_dict(model.state_dict() | {key: torch.zeros_like(model.state_dict()[key])})
    with torch.no_grad():
        assert not model.backbone.rollout(x).spikes[:, 0].any()

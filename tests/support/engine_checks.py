"""Helpers that build the same network on two backends and compare the results."""

import numpy as np
import torch
from torch.nn import functional

import hybridc
from hybridc.formulas import evaluate_formulas, make_symbol
from hybridc.formulas.expression import FUNCTIONS
from hybridc.graph import load_spec
from hybridc.graph.passes.lowering import lower_backbone
from hybridc.model.conversion import compute_activation_scales, convert_to_spiking
from hybridc.neurons import INPUT
from support.random_graphs import make_convertible_spec

ROUNDING_TOLERANCE = 1e-5
MIN_GRADIENT = 1e-6  # a comparison of smaller weight gradients would be vacuous
MIN_GRADIENT_SCALE = 1e-30  # the kernels round differently near float32 underflow


def build_model_pair(spec, seed=0, backend="event"):
    """Return a model on `backend` and a reference model with the same weights and perturbed neuron parameters."""
    torch.manual_seed(seed)
    model, reference = (hybridc.compile(spec, backend=name) for name in (backend, "torch"))
    with torch.no_grad():
        for parameter in model.backbone.neuron_parameters():
            parameter.mul_(1 - 0.1 * torch.rand(())).add_(0.05 * torch.rand(()))
    model.backbone.project()
    reference.load_state_dict(model.state_dict())
    return model, reference


def build_random_ann(seed):
    """Return a ReLU network in which every filter has a positive sum, so that no layer is dead."""
    torch.manual_seed(seed)
    ann = hybridc.compile(make_convertible_spec(seed)).eval()
    for layer in ann.backbone.layers.values():
        layer.weight.data *= layer.weight.data.sum((1, 2, 3), keepdim=True).sign()
    return ann


def build_converted_pair(seed, backend):
    """Convert a random ReLU network, and return the result on `backend`, its reference model and an input."""
    ann = build_random_ann(seed)
    x, spec = make_random_input(ann, seed, density=0.3), load_spec(ann.spec, {"convert.steps_per_frame": 3})
    scales = compute_activation_scales(ann, [x], 97)
    return *(convert_to_spiking(ann, spec, scales, name) for name in (backend, "torch")), x


def make_random_input(model, seed, batch_size=3, density=0.08, step_count=None):
    """Return `(batch, steps, channels, height, width)` event counts between 0 and 2, with mean `density`."""
    shape = (batch_size, step_count or model.graph.steps, *model.graph.backbone.input_shape)
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(2, *shape, generator=generator) < density / 2).sum(0).float()


def compute_threshold_distances(model, x, raster, layer):
    """Return each neuron's distance from its threshold in float64, as `(batch, steps, channels, height, width)`.

    The input and the resets of `layer` are computed from the spikes in `raster`.
    """
    x, backbone = model.backbone.preprocess_input(x), lower_backbone(model.graph.backbone)
    spikes = {"input": x.reshape(*x.shape[:2], *backbone.input_shape)} | raster
    module, neuron, layer = model.backbone.layers[layer.name], layer.neuron, backbone.layers_by_name[layer.name]
    weight, bias = module.effective_weight().double(), module.effective_bias()
    step_count = x.shape[1]
    delayed_inputs = [
        functional.pad(spikes[edge.source], (0,) * 6 + (edge.delay, 0))[:, :step_count].double() for edge in layer.edges
    ]
    merged_input = torch.cat(delayed_inputs, 2) if layer.merge == "concat" else sum(delayed_inputs)
    drives = functional.conv2d(
        merged_input.flatten(0, 1),
        weight,
        None if bias is None else bias.double(),
        stride=layer.stride,
        padding=layer.padding,
        groups=layer.groups,
    ).unflatten(0, merged_input.shape[:2])
    functions = {name: getattr(torch, name, None) for name in FUNCTIONS} | {"fire": lambda x: (x > 0).double()}
    parameters = {make_symbol(p.name): getattr(module, p.name).double().view(-1, 1, 1) for p in neuron.parameters}
    state, distances = [torch.zeros_like(drives[:, 0])] * len(neuron.state), []
    for step in range(step_count):
        values = parameters | dict(zip(map(make_symbol, neuron.state), state, strict=True)) | {INPUT: drives[:, step]}
        values |= {neuron.output: raster[layer.name][:, step].double()} if neuron.is_binary else {}
        excesses = evaluate_formulas([gate.operands[0] for gate in neuron.fire_nodes], values, functions)
        distances.append(torch.stack([*excesses, torch.ones_like(drives[:, 0])]).abs().amin(0))
        state = evaluate_formulas(neuron.updates, values, functions)
    return torch.stack(distances, 1).detach()


def find_matching_samples(model, reference, x):
    """Return the indices of the samples for which both models produce the same spikes.

    Asserts that at most one sample in four diverges, and that each divergence starts at a voltage within rounding
    error of the threshold.
    """
    actual, expected = (
        {name: spikes.cpu() for name, spikes in network.backbone.raster(x).items()} for network in (model, reference)
    )
    layers, matching_samples = model.graph.backbone.step_order, []
    mismatches = {
        name: (actual[name] - spikes).abs() > ROUNDING_TOLERANCE * spikes.abs().max()
        for name, spikes in expected.items()
    }
    for sample in range(len(x)):
        has_mismatch = torch.stack([mismatches[layer.name][sample].flatten(1).any(1) for layer in layers], 1)
        if not has_mismatch.any():
            matching_samples.append(sample)
            continue
        step, layer_index = has_mismatch.nonzero()[0].tolist()
        layer = layers[layer_index]
        distances = compute_threshold_distances(reference, x, expected, layer)[sample, step]
        distance = distances[mismatches[layer.name][sample, step]].max()
        assert distance < ROUNDING_TOLERANCE * 0.4, (
            f"layer {layer.name!r} diverges at step {step}, at a distance of {distance:.2g} from the threshold"
        )
    diverged_count = len(x) - len(matching_samples)
    assert diverged_count <= (len(x) + 1) // 4, f"{diverged_count} of {len(x)} samples diverge; expected at most 1 in 4"
    return matching_samples


def compute_outputs_and_gradients(model, x, noise_seed=None):
    """Return the backbone's rollout, and each parameter's gradient of a fixed random projection of that rollout."""
    model.zero_grad()
    noise = None if noise_seed is None else torch.Generator().manual_seed(noise_seed)
    rollout = model.backbone.rollout(x, maps=True, noise=noise)
    generator = torch.Generator().manual_seed(1)
    terms = [(rollout.counts, 1), (rollout.spikes, 0.1), (rollout.squares, 0.01)]
    loss = sum(
        (y.cpu() * torch.randn(y.shape, generator=generator)).sum() * weight for y, weight in terms if y is not None
    )
    loss.backward()
    parameters = model.backbone.named_parameters()
    return rollout, {name: torch.zeros(p.shape) if p.grad is None else p.grad.cpu().clone() for name, p in parameters}


def assert_matches_reference(model, reference, x, noise_seed=None, gradient_free_layers=()):
    """Assert equal spikes, counts and activity, and gradients within a relative error of 1e-4.

    The weights of each layer outside `gradient_free_layers` must have a gradient of at least MIN_GRADIENT.
    Returns the rollout and the gradients of the reference model.
    """
    x = x[find_matching_samples(model, reference, x)]
    actual_rollout, actual_grads = compute_outputs_and_gradients(model, x, noise_seed)
    expected_rollout, expected_grads = compute_outputs_and_gradients(reference, x, noise_seed)
    # Sums of binary spikes are exact. Sums of other outputs depend on the order of summation.
    tolerance = 0 if all(layer.neuron.is_binary for layer in model.graph.backbone.layers) else ROUNDING_TOLERANCE
    for field in ("counts", "spikes", "squares"):
        actual, expected = getattr(actual_rollout, field), getattr(expected_rollout, field)
        assert actual is expected is None or (actual.cpu() - expected).abs().max() <= tolerance * expected.abs().max()
    assert actual_rollout.maps.keys() == expected_rollout.maps.keys()
    for name, expected in expected_rollout.maps.items():
        np.testing.assert_allclose(
            actual_rollout.maps[name], expected, rtol=1e-5, atol=1e-5 + tolerance * abs(expected).max(), err_msg=name
        )
    for name, expected in expected_grads.items():
        # The gradient of a threshold or leak is a sum whose terms may cancel. The weight gradients estimate their size.
        term_size = expected_grads.get(name.rpartition(".")[0] + ".weight", expected).abs().mean()
        error = (actual_grads[name] - expected).abs().max()
        scale = max(expected.abs().max(), term_size, MIN_GRADIENT_SCALE)
        assert error <= 1e-4 * scale, f"gradient of {name} has error {error} at scale {scale}"
        if name.endswith((".weight", ".weight_orig")) and name.split(".")[1] not in gradient_free_layers:
            assert expected.abs().max() >= MIN_GRADIENT, f"gradient of {name} is below {MIN_GRADIENT}"
    return expected_rollout, expected_grads

"""Helpers that generate quantized specs and compare their models across backends."""

import random

import torch

from support.engine_checks import build_model_pair, make_random_input
from support.random_graphs import make_random_spec

CUSTOM_NEURON = {
    "state": ["v", "a"],
    "parameters": {"threshold": {"value": [0.6, 1.0]}, "beta": {"tau_ms": [4, 30]}, "g": {"value": -1.7}},
    "step": """
        v = beta * v + (1 - 0.5 * beta) * input + g * relu(a) / 3
        spike = fire(v - threshold)
        v = -0.1 if spike > 0 else max(v, -2 * threshold)
        a = 0.9 * abs(a) * (1 - spike) - (-spike) + 0.01 * (v < 0)
    """,
}


def quantize_spec(spec, weight_bits=8):
    """Return a copy of the spec dict with a quantized backbone."""
    return spec | {"backbone": spec["backbone"] | {"quantize": {"weights": weight_bits, "state": 16}}}


def make_random_quantized_spec(seed):
    """Return a random spec with 8-, 4- or 2-bit weights, various neuron models, biases and norms."""
    rng, spec = random.Random(seed), make_random_spec(seed)
    layers = spec["backbone"]["layers"]
    for layer in layers.values():
        if model := rng.choice([None, None, None, "alif", "adlif", CUSTOM_NEURON]):
            layer["neuron"] = {"model": model, "learn": ["beta", "g"]} if model is CUSTOM_NEURON else {"model": model}
        if layer["op"] in ("conv", "depthwise", "linear"):
            layer |= rng.choice([{}, {}, {"bias": True}, {"norm": True}])
    if seed % 4 == 3:
        layers["readout"] = {"op": "linear", "channels": 3, "neuron": {"model": "li"}}
    return quantize_spec(spec | {"outputs": {}}, (8, 4, 2)[seed % 3])


def build_calibrated_pair(spec, seed=0, density=0.1, backend="event"):
    """Return a model, its reference model and the input on which they are calibrated. Both are in eval mode."""
    model, reference = (network.eval() for network in build_model_pair(spec, seed, backend))
    x = make_random_input(model, seed, density=density)
    source, destination = (model, reference) if backend == "event" else (reference, model)
    source.backbone.calibrate(x, 0.1)
    destination.load_state_dict(source.state_dict())
    return model, reference, x


@torch.no_grad()
def rescale_layers(model, reference, seed, threshold_factors=(1, 0.03, 70), weight_factors=(1, 1, 0.02, 40)):
    """Multiply the thresholds of both models, and the weights relative to the thresholds, by random factors."""
    rng = random.Random(seed)
    for layer in model.graph.backbone.layers:
        module = model.backbone.layers[layer.name]
        if layer.has_fixed_weights:
            continue
        threshold_factor, weight_factor = rng.choice(threshold_factors), rng.choice(weight_factors)
        if layer.neuron.fire_nodes:
            module.threshold *= threshold_factor
        (module.norm if layer.norm else module).weight *= threshold_factor * weight_factor
    reference.load_state_dict(model.state_dict())


def assert_equal_rasters(model, reference, x):
    """Assert that `model` runs on compiled kernels, and that every layer's output is bitwise equal to the reference."""
    actual, expected = model.backbone.raster(x), reference.backbone.raster(x)
    assert model.backend != "torch" and any(spikes.any() for spikes in expected.values())
    for name, spikes in expected.items():
        assert torch.equal(actual[name].cpu(), spikes), name

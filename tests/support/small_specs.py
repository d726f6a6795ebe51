"""Factories of small specs, and of their graphs, emitted models and inputs."""

from hybridc.emit import load_module
from hybridc.graph import build_graph, load_spec
from support.random_graphs import make_random_spec

PASS_THROUGH_NEURON = {"tau_mem_ms": 0, "threshold": 0.5, "reset": "zero", "learn": []}
"""With a weight of 1, this neuron outputs its input spikes and retains no voltage."""


def make_spec(layers, size=(5, 5), steps=12, channels=2, **sections):
    """Return the fields of a spec that classifies into 3 classes.

    Args:
        layers: The name of a family, or the backbone's layers by name.
        size: The (height, width) of the input, or one number for both.
        steps: The number of steps per sample.
        channels: The number of input channels.
        **sections: Top-level sections to add or replace.
    """
    backbone = {"family": layers} if isinstance(layers, str) else {"layers": layers}
    input_fields = {"size": size, "steps": steps, "channels": channels}
    return {"input": input_fields, "backbone": backbone, "task": {"classes": 3}, **sections}


def make_graph(spec, overrides=None):
    """Load a spec and build its graph.

    Args:
        spec: A path, a mapping or a `Spec`.
        overrides: Values by dotted path.
    """
    return build_graph(load_spec(spec, overrides))


def make_model(graph, seed=0):
    """Instantiate the emitted model of a graph.

    Args:
        graph: The network.
        seed: The value to which torch's global generator is seeded before initialization.
    """
    import torch

    torch.manual_seed(seed)
    return load_module(graph).Model()


def make_random_frames(graph, batch=2, steps=None, density=0.3):
    """Return random binary input of shape (batch, steps, channels, height, width).

    Args:
        graph: The network that defines the frame shape.
        batch: The batch size.
        steps: The number of steps. Default: `graph.steps`.
        density: The probability that an element is 1.
    """
    import torch

    return (torch.rand(batch, steps or graph.steps, *graph.backbone.input_shape) < density).float()


def compute_raster(backbone, x):
    """Return each layer's spikes by name, with shape (batch, steps, channels, height, width).

    Args:
        backbone: The backbone of an emitted model.
        x: The input, with shape (batch, steps, channels, height, width).
    """
    import torch

    state, history = backbone.create_zero_state(x[:, 0]), []
    for frame in x.unbind(1):
        spikes, state = backbone.step(frame, state)
        history.append(spikes)
    return {name: torch.stack([spikes[name] for spikes in history], 1) for name in history[0]}


def make_random_nir_network(seed):
    """Return a random graph whose neurons reset to zero as in NIR, a model of it that fires, and an input batch.

    Args:
        seed: The random seed of the graph, the weights and the input.
    """
    spec = make_random_spec(seed)
    for section in [spec, *spec["backbone"]["layers"].values()]:
        section["neuron"] = section.get("neuron", {}) | {"reset": "zero"}
    graph = make_graph(spec)
    model, x = make_model(graph, seed).requires_grad_(False), make_random_frames(graph)
    for layer in model.backbone.layers.values():
        layer.weight.mul_(2).add_(0.1)
    return graph, model, x

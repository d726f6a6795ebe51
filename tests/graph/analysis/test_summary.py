"""Tests of the static analysis against published values and emitted models."""

import random

import pytest
import torch

from hybridc.graph import analyze_graph
from support.random_graphs import make_random_spec
from support.seeds import split_cases
from support.small_specs import compute_raster, make_graph, make_model, make_spec

PUBLISHED_PARAMETER_COUNTS = {  # (ReLU, LIF) for each of NETWORK_SIZES
    "densenet": [(64854, 64875), (127014, 127041), (256414, 256435), (503998, 504025)],
    "densesep": [(60454, 60487), (117774, 117819), (237374, 237407), (464014, 464059)],
    "vgg": [(50174, 50195), (125582, 125609), (198254, 198275), (498830, 498857)],
}
NETWORK_SIZES = [(8, 2), (8, 3), (16, 2), (16, 3)]  # (growth, layers_per_block)


@pytest.mark.parametrize("family", PUBLISHED_PARAMETER_COUNTS)
@pytest.mark.parametrize("size_index", range(4))
@pytest.mark.parametrize("model", ["relu", "lif"])
def test_parameter_counts_match_published_values(root, family, size_index, model):
    growth, layers_per_block = NETWORK_SIZES[size_index]
    overrides = {"backbone.growth": growth, "backbone.layers_per_block": layers_per_block, "neuron.model": model}
    graph = make_graph(root / "specs" / f"{family}.yaml", overrides)
    published_count = PUBLISHED_PARAMETER_COUNTS[family][size_index][model == "lif"]
    expected = published_count - (graph.backbone.output.shape.channels + 4)
    assert analyze_graph(graph).parameters == expected == sum(p.numel() for p in make_model(graph).parameters())


def test_smallest_densenet_metrics(root):
    analysis = analyze_graph(make_graph(root / "specs" / "densenet.yaml", {"outputs.count": 8, "input.dt_ms": 2}))
    assert (analysis.depth, analysis.shortest_delay, analysis.longest_delay) == (7, 3, 7)
    assert analysis.to_dict()["timescales_ms"] == {"membrane": [20, 20], "paths": [6, 14], "intervals": [36, 38]}
    expected_metrics = {"neurons": 41864, "fan_in": 288, "receptive_field": 18, "latency": 36}
    assert expected_metrics.items() <= analysis.metrics.items()


@pytest.mark.parametrize(("layers_per_block", "expected"), [(2, [34, 38, 62, 110]), (3, [40, 44, 68, 116])])
def test_detection_map_receptive_fields_match_published_values(root, layers_per_block, expected):
    graph = make_graph(root / "specs" / "ffsnn.yaml", {"backbone.layers_per_block": layers_per_block})
    layers = analyze_graph(graph).layers
    assert [layers[name].receptive_field[0] for name in ("s2_conv1", "s2_pool1", "s2_pool2", "s2_pool3")] == expected


@pytest.mark.parametrize(
    ("kernel", "expected_field", "expected_field_within_steps"),
    [(1, (3, 3), (3, 3)), (3, None, (9, 9)), ([1, 3], None, (3, 9))],
)
def test_cycle_makes_only_increasing_quantities_unbounded(kernel, expected_field, expected_field_within_steps):
    sources = ["a", {"layer": "b", "delay": 3}]
    analysis = analyze_graph(
        make_graph(make_spec({"a": {"channels": 1}, "b": {"from": sources, "channels": 1, "kernel": kernel}}, steps=10))
    )
    assert analysis.receptive_field == expected_field
    assert analysis.receptive_field_within_steps == expected_field_within_steps
    assert (analysis.longest_delay, analysis.longest_delay_within_steps) == (None, 8)
    assert (analysis.depth, analysis.depth_within_steps) == (None, 4)
    assert (analysis.layers["a"].longest_delay, analysis.layers["b"].ring_length) == (1, 3)


@pytest.mark.parametrize("seed", range(10))
def test_sizes_match_emitted_model(seed):
    graph = make_graph(make_random_spec(seed))
    analysis, model = analyze_graph(graph), make_model(graph)
    frame = torch.zeros(1, *graph.backbone.input_shape)
    spikes, state = model.backbone.step(frame, model.backbone.create_zero_state(frame))
    assert analysis.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert analysis.state_size == sum(tensor.numel() for tensor in state.values())
    expected_shapes = {name: output.shape[1:] for name, output in spikes.items()}
    assert {name: layer.shape for name, layer in analysis.layers.items()} == expected_shapes


def make_probe_network(seed):
    """Return a random stateless graph and its backbone, whose unit weights map any input to a positive output."""
    spec = make_random_spec(seed) | {"neuron": {"model": "relu"}}
    for layer in spec["backbone"]["layers"].values():
        layer.pop("neuron", None)
    graph = make_graph(spec)
    backbone = make_model(graph).backbone.double().requires_grad_(False)
    for layer in backbone.layers.values():
        layer.weight.fill_(1)
    return graph, backbone


@pytest.mark.parametrize("seed", split_cases(range(40), range(20)))
def test_delays_match_impulse_response(seed):
    graph, backbone = make_probe_network(seed)
    x = torch.zeros(1, graph.steps, *graph.backbone.input_shape, dtype=torch.float64)
    x[0, 0] = 1
    layers = analyze_graph(graph).layers
    constant_responses = compute_raster(backbone, torch.ones_like(x))
    for name, response in compute_raster(backbone, x).items():
        if not constant_responses[name].any():  # With its kernel and stride, the layer reads only padding.
            continue
        active_steps = response[0].flatten(1).any(1).nonzero().flatten().tolist()
        assert active_steps[0] == layers[name].shortest_delay
        assert active_steps[-1] == layers[name].longest_delay_within_steps


def trace_input_pixels(graph, name, position, axis):
    """Return the input positions along `axis` that one neuron depends on, including those outside the sensor."""
    visited_nodes, frontier = set(), {(name, position, graph.steps - 1)}
    while frontier:
        visited_nodes |= frontier
        frontier = {
            (edge.source, index * layer.stride[axis] - layer.padding[axis] + kernel_offset, step - edge.delay)
            for name, index, step in frontier
            if (layer := graph.backbone.layers_by_name.get(name))
            for edge in layer.edges
            for kernel_offset in range(layer.kernel[axis])
            if edge.delay <= step
        } - visited_nodes
    return {index for name, index, _ in visited_nodes if name == "input"}


@pytest.mark.parametrize("seed", split_cases(range(40), range(20)))
def test_receptive_fields_match_traced_dependencies(seed):
    # The small sensor clips the impulse responses, so they validate the trace, and the trace validates the analysis.
    graph, backbone = make_probe_network(seed)
    _, height, width = graph.backbone.input_shape
    impulses = torch.eye(height * width, dtype=torch.float64).view(-1, 1, 1, height, width)
    responses = compute_raster(backbone, impulses.expand(-1, graph.steps, graph.backbone.input_shape.channels, -1, -1))
    for name, layer in analyze_graph(graph).layers.items():
        is_reached = responses[name][:, -1, 0].view(height, width, *layer.shape[1:]) > 0
        for axis, dependency_mask in enumerate([is_reached.any(3).any(1), is_reached.any(2).any(0)]):
            field_sizes = []
            for position in range(layer.shape[1 + axis]):
                pixels = trace_input_pixels(graph, name, position, axis)
                assert set(dependency_mask[:, position].nonzero().flatten().tolist()) <= pixels
                field_sizes.append(max(pixels) - min(pixels) + 1)
            assert max(field_sizes) == layer.receptive_field_within_steps[axis]


@pytest.mark.parametrize("seed", range(12))
def test_receptive_fields_match_impulse_responses_on_large_sensor(seed):
    rng = random.Random(seed)
    layers = {}
    for index in range(rng.randint(1, 2)):
        geometry = {"kernel": [rng.randint(1, 4), rng.randint(1, 4)], "stride": [rng.randint(1, 2), rng.randint(1, 2)]}
        layers[f"down{index}"] = {"channels": 1, **geometry}
        layers[f"side{index}"] = {"op": "depthwise", "kernel": [rng.choice([1, 3]), rng.choice([1, 3])]}
        layers[f"join{index}"] = {"channels": 1, "kernel": rng.choice([1, 3]), "from": [f"down{index}", f"side{index}"]}
    graph = make_graph(make_spec(layers, size=(64, 60), steps=7, channels=1, neuron={"model": "relu"}))
    backbone = make_model(graph).backbone.requires_grad_(False)
    for layer in backbone.layers.values():
        layer.weight.fill_(1)
    line_stimuli = torch.zeros(64 + 60, 1, 1, 64, 60)  # One sample per row, then one per column.
    line_stimuli[range(64), 0, 0, range(64), :] = line_stimuli[range(64, 124), 0, 0, :, range(60)] = 1
    responses = compute_raster(backbone, line_stimuli.expand(-1, 7, -1, -1, -1))
    for name, layer in analyze_graph(graph).layers.items():
        center_responses = responses[name][:, -1, 0, layer.shape.height // 2, layer.shape.width // 2]
        pixel_indices = [response.nonzero().flatten() for response in center_responses.split([64, 60])]
        assert tuple(int(pixels[-1] - pixels[0] + 1) for pixels in pixel_indices) == layer.receptive_field

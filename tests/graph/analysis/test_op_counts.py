"""Tests of operation counts and bandwidth."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hybridc.graph import analyze_graph, count_operations
from hybridc.graph.analysis.op_counts import compute_head_cost
from support.random_graphs import make_random_spec
from support.small_specs import make_graph, make_spec


def make_zero_maps(graph):
    return {name: np.zeros(shape) for name, shape in graph.backbone.shapes.items()}


@pytest.mark.parametrize(("y", "x", "target_count"), [(0, 0, 1), (2, 2, 1), (1, 2, 2), (3, 3, 4), (4, 4, 1)])
def test_strided_convolution_synops_match_manual_count(y, x, target_count):
    # The output rows read input rows -1..1, 1..3 and 3..5, so odd rows are read twice and even rows once.
    graph = make_graph(make_spec({"a": {"channels": 4, "stride": 2}}))
    maps = make_zero_maps(graph)
    maps["input"][1, y, x] = 1
    assert count_operations(graph, maps, 1).synops == 4 * target_count


def test_borders_reduce_spike_fan_out():
    graph = make_graph(make_spec({"a": {"channels": 4}}))
    maps = make_zero_maps(graph)
    maps["input"][0, 0, 0] = maps["input"][0, 2, 2] = 1
    assert count_operations(graph, maps, 2).synops == 4 * (4 + 9) / 2


@pytest.mark.parametrize("seed", range(20))
def test_synops_match_convolution_with_unit_weights(seed):
    graph, rng = make_graph(make_random_spec(seed)), np.random.default_rng(seed)
    maps = {name: rng.integers(0, 5, shape).astype(np.float32) for name, shape in graph.backbone.shapes.items()}
    expected = 0
    for layer in graph.backbone.layers:
        sources = [torch.from_numpy(maps[edge.source]) for edge in layer.edges]
        merged_input = sum(sources) if layer.merge == "add" else torch.cat(sources)
        conv_arguments = (layer.stride, layer.padding, 1, layer.groups)
        expected += torch.conv2d(merged_input, torch.ones(layer.weight_shape), None, *conv_arguments).sum().item()
    assert count_operations(graph, maps, 1).synops == expected


def test_head_cost_bandwidth_and_rates_match_manual_count():
    head = {"stacks": [{"blocks": 1, "pool": False}, {"blocks": 1}]}
    graph = make_graph(make_spec({"a": {"channels": 2}}, size=(2, 2), steps=10, outputs={"count": 2}, head=head))
    maps = make_zero_maps(graph)
    maps["a"][:] = 10  # 80 spikes in 4 samples of 10 ms
    counts = count_operations(graph, maps, 4)
    # A conv (8 outputs, fan-in 18) runs 3 times; the pool (2 outputs, fan-in 4) and classifier (3, fan-in 2) once.
    assert counts.macs == 3 * 8 * 18 + 2 * 4 + 3 * 2
    assert counts.ops == 3 * 8 * 36 + 2 * 7 + 3 * 4
    assert (counts.bandwidth_mev_s, counts.bandwidth_mb_s) == pytest.approx((0.002, 0.01225))
    assert counts.rates == {"a": 0.25}


@pytest.mark.parametrize(
    ("family", "growth", "layers_per_block", "expected_mops", "expected_mb_s"),
    [("densenet", 8, 2, 14690, 864), ("densesep", 8, 3, 7841, 1210), ("vgg", 16, 2, 83064, 1380)],
)
def test_relu_detector_costs_match_published_values(family, growth, layers_per_block, expected_mops, expected_mb_s):
    overrides = {"backbone.growth": growth, "backbone.layers_per_block": layers_per_block}
    graph = make_graph(make_spec(family, size=240, steps=45, neuron={"model": "relu"}), overrides)
    counts = count_operations(graph, make_zero_maps(graph), 1)
    channels = graph.backbone.output.shape.channels
    box_convolution_ops = (60**2 + 30**2 + 15**2 + 7**2) * (44 + 16) * 2 * 9 * channels
    classifier_ops = 3 * 2 * 7**2 * channels
    assert (counts.ops - classifier_ops + box_convolution_ops) / 1e6 == pytest.approx(expected_mops, abs=1)
    assert counts.bandwidth_mb_s == pytest.approx(expected_mb_s, rel=0.002)
    assert counts.synops == 0 and counts.ops == analyze_graph(graph).dense_ops


def test_ffann_runs_once_per_sample():
    graph = make_graph(make_spec("ffann", size=4, steps=10), {"backbone.blocks": 1, "backbone.layers_per_block": 1})
    backbone_macs = 16 * 8 * (20 * 9) + 16 * 8 * (8 * 9) + 4 * 8 * 4
    assert count_operations(graph, make_zero_maps(graph), 1).macs == backbone_macs + compute_head_cost(graph.head).macs


def test_analog_input_to_spiking_neurons_counts_as_dense():
    layers = {"a": {"channels": 3, "neuron": {"model": "relu"}}, "b": {"from": ["input", "a"], "channels": 1}}
    graph = make_graph(make_spec(layers))
    maps = make_zero_maps(graph)
    maps["a"][:], maps["input"][0, 2, 2] = 0.5, 1
    counts = count_operations(graph, maps, 1)
    assert counts.synops == 9
    assert counts.macs - compute_head_cost(graph.head).macs == 11 * 75 * 18 + 11 * 25 * 27


def test_standardized_input_counts_as_macs():
    graph = replace(make_graph(make_spec({"a": {"channels": 4, "delay": 0}})), standardized_frames=1)
    counts = count_operations(graph, make_zero_maps(graph) | {"input": np.full(graph.backbone.input_shape, 0.3)}, 1)
    assert counts.synops == 0
    assert counts.macs - compute_head_cost(graph.head).macs == graph.steps * graph.backbone.input_shape.size * 4 * 9

"""Tests of detector specs: the published architectures, validation, prior geometry and the emitted source."""

import subprocess
import sys

import pytest
import torch

import hybridc
from hybridc.emit.source import emit_torch
from hybridc.errors import InputError
from hybridc.graph import analyze_graph, build_graph, load_spec
from hybridc.spec import dump_spec
from hybridc.spec.parsing.yaml_text import parse_yaml
from support.labelled_windows import DETECTOR_SPEC


def analyze_shipped_spec(root, name, overrides=None):
    return analyze_graph(build_graph(load_spec(root / "specs" / "detect" / f"{name}.yaml", overrides)))


@pytest.mark.parametrize(
    ("name", "parameter_count", "receptive_fields"),
    [
        ("densenet", 744939, [40, 44, 68, 116]),
        ("densesep", 409553, [34, 38, 62, 110]),
        ("vgg", 336037, [34, 38, 62, 110]),
    ],
)
def test_shipped_detectors_match_published_architectures(root, name, parameter_count, receptive_fields):
    analysis = analyze_shipped_spec(root, name)
    model = hybridc.compile(root / "specs" / "detect" / f"{name}.yaml")
    assert analysis.parameters == parameter_count == sum(parameter.numel() for parameter in model.parameters())
    assert [box_map.shape.height for box_map in analysis.maps] == [60, 30, 15, 7]
    assert [box_map.receptive_field for box_map in analysis.maps] == [(side, side) for side in receptive_fields]


@pytest.mark.parametrize(
    ("name", "growth", "layers_per_block", "parameter_count", "million_ops"),
    [("densenet", 8, 2, 151040, 14690), ("densesep", 8, 3, 238344, 7841), ("vgg", 16, 2, 336016, 83064)],
)
def test_relu_baselines_match_published_counts(root, name, growth, layers_per_block, parameter_count, million_ops):
    overrides = {"neuron.model": "relu", "backbone.growth": growth, "backbone.layers_per_block": layers_per_block}
    analysis = analyze_shipped_spec(root, name, overrides)
    assert (analysis.parameters, round(analysis.dense_ops / 1e6)) == (parameter_count, million_ops)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.maps": ["rleu1", "pool1_relu"]}, "relu1"),
        ({"task.maps": ["relu1"]}, "does not include 'pool1_relu', the last layer"),
        ({"task.prior_sizes": [[4, 8, 2]]}, "1 entries for 2 maps"),
        ({"head.stacks": []}, "requires at least one stack"),
        ({"head.stacks": [{}], "outputs.count": 2}, "second stack"),
        ({"data.augment.join": 0.5}, "end at the times of their labels"),
        ({"data.dataset": "nmnist"}, "no labels for a detector"),
        ({"task.kind": "classify", "task.nms_iou": 0.3}, "a classifier has no nms_iou"),
        ({"task.kind": "classify", "data.dataset": "wall"}, "Set task.kind to detect"),
    ],
)
def test_invalid_spec_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        load_spec(DETECTOR_SPEC, overrides)


@pytest.mark.parametrize("overrides", [{}, {"task.prior_sizes": [[4, 8, 2], [8, 12, 1]], "task.classes": 1}])
def test_spec_round_trips_through_yaml(overrides):
    spec = load_spec(DETECTOR_SPEC, overrides)
    assert load_spec(parse_yaml(dump_spec(spec))[0]) == spec


def test_priors_have_four_shapes_centered_on_each_cell():
    model = hybridc.compile(DETECTOR_SPEC, {"task.prior_sizes": [[4, 9, 2], [8, 18, 1]]})
    priors = model.head.detector.compute_priors()
    assert priors[:5].tolist() == [[1, 1, 4, 4], [1, 1, 6, 6], [1, 1, 8, 2], [1, 1, 2, 8], [3, 1, 4, 4]]
    assert priors[-1].tolist() == [30, 22, 8, 8]
    assert (len(priors), 7) == model.graph.head.output.shape == (4 * (12 * 16 + 6 * 8), 7)


def test_emitted_detector_passes_ruff_and_streaming_matches_forward(tmp_path):
    model = hybridc.compile(DETECTOR_SPEC, {"outputs.count": 2, "task.maps": ["input", "pool1_relu"]}).eval()
    (tmp_path / "model.py").write_text(emit_torch(model.graph))
    for arguments in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *arguments, "--isolated", tmp_path / "model.py"], check=True)
    x = (torch.rand(3, 4, 2, 24, 32, generator=torch.Generator().manual_seed(0)) < 0.2).float()
    first_chunk_outputs, state = model.step(x[:, :1])
    second_chunk_outputs, _ = model.step(x[:, 1:], state)
    assert first_chunk_outputs.shape == (3, 0, *model.graph.head.output.shape)
    torch.testing.assert_close(second_chunk_outputs[:, -1], model(x))

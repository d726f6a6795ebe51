"""Heads with temporal ops, upsampling, or skip connections from the backbone's hidden layers."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import hybridc
from hybridc.emit.exports import build_export_files
from hybridc.errors import InputError
from hybridc.graph import analyze_graph, count_operations
from support.small_specs import compute_raster, make_graph, make_model, make_random_frames, make_spec

BACKBONE = {"fine": {"channels": 2, "delay": 0}, "coarse": {"channels": 3, "stride": 2, "delay": 0}}
GRU, CONV_GRU = {"op": "gru", "channels": 4}, {"op": "conv_gru"}
TEMPORAL_CONV = {"op": "temporal_conv", "kernel": 2, "dilation": 2}
PYRAMID = {"up": {"op": "upsample", "like": "backbone.fine"}, "mix": {"from": ["up", "backbone.fine"], "channels": 2}}
HEADS = {
    "gru": [{"layers": {"time": GRU}}],
    "conv_gru": [{}, {"layers": {"time": CONV_GRU}}, {}],
    "temporal_conv": [{"layers": {"time": TEMPORAL_CONV}}, {}],
    "gru after window": [{}, {"layers": {"time": GRU}, "window": 2}],
    "pyramid": [{"layers": PYRAMID}],
    "pyramid after sum": [{"pool": False}, {"layers": PYRAMID}],
    "recurrent pyramid": [{"layers": PYRAMID | {"time": CONV_GRU}}],
}


def make_head_spec(stacks, **sections):
    stacks = [stack if "layers" in stack else {"pool": False, "channels": 8} for stack in stacks]
    sections = {"outputs": {"count": 4}, "neuron": {"threshold": 0.3}, "head": {"stacks": stacks}} | sections
    return make_spec(BACKBONE, (5, 7), 8, **sections)


def build_module_and_input(layer):
    model = make_model(make_graph(make_head_spec([{"layers": {"time": layer}}])))
    return model.head.stacks[0].layers["time"], torch.rand(2, 4, 3, 3, 4)


def test_conv_gru_equals_per_pixel_gru():
    module, x = build_module_and_input(CONV_GRU | {"kernel": 1, "channels": 5})
    reference_gru = torch.nn.GRU(3, 5, batch_first=True)
    weights = {"weight_ih_l0": module.input.weight.flatten(1), "weight_hh_l0": module.hidden.weight.flatten(1)}
    reference_gru.load_state_dict(weights | {"bias_ih_l0": module.input.bias, "bias_hh_l0": module.hidden.bias})
    output = module(x.flatten(0, 1), 2, None)[0].unflatten(0, (2, 4))
    torch.testing.assert_close(output[..., 1, 2], reference_gru(x[..., 1, 2])[0])


def test_temporal_conv_equals_per_pixel_causal_conv1d():
    module, x = build_module_and_input(TEMPORAL_CONV)
    output = module(x.flatten(0, 1), 2, None)[0].unflatten(0, (2, 4))
    expected = functional.conv1d(
        functional.pad(x[..., 1, 2].mT, (2, 0)), module.weight[..., 0], module.bias, dilation=2
    )
    torch.testing.assert_close(output[..., 1, 2], expected.mT)


def test_skip_connection_is_summed_over_stack_window():
    graph = make_graph(make_head_spec([{}, {"layers": PYRAMID, "window": 3}]))
    model, x, layer_inputs = make_model(graph), make_random_frames(graph), []
    model.head.stacks[1].layers["mix"].register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0]))
    model(x)
    spikes = compute_raster(model.backbone, x)["fine"][:, 2:].sum(1)
    assert spikes.any() and torch.equal(layer_inputs[0][:, -2:], spikes)


@pytest.mark.parametrize("name", HEADS)
def test_all_intervals_get_gradients_and_stream_matches_samples(name):
    torch.manual_seed(0)
    model = hybridc.compile(make_head_spec(HEADS[name])).eval()
    x = make_random_frames(model.graph, steps=16)
    counts = model.backbone(x[:, 8:]).detach().requires_grad_()
    logits = model.head(counts)
    logits.square().sum().backward()
    assert counts.grad.transpose(0, 1).flatten(1).any(1).all()
    assert analyze_graph(model.graph).head_parameters == sum(parameter.numel() for parameter in model.head.parameters())

    first_predictions, state = model.step(x[:, :5])
    stream = torch.cat([first_predictions, model.step(x[:, 5:], state)[0]], 1)
    torch.testing.assert_close(stream[:, [3, 7]], torch.stack([model(x[:, :8]), logits], 1))
    torch.testing.assert_close(model.readout(model.backbone.step(x)[0])[0], stream)


def test_head_state_persists_without_stream_reset():
    graphs = [make_graph(make_head_spec(HEADS["gru"], stream={"reset": reset})) for reset in (True, False)]
    count, predictions = torch.rand(2, 3, 3, 4), []
    for head in (make_model(graph).head for graph in graphs):
        state = None
        for _ in range(5):
            prediction, state = head.step(count, state)
            predictions.append(prediction)
    assert predictions[4].equal(predictions[0]) and predictions[5].equal(predictions[0])
    assert not predictions[9].allclose(predictions[0])


def test_operation_counts_match_hand_computed_values():
    graph = make_graph(make_head_spec(HEADS["recurrent pyramid"]))
    macs = {layer.name: layer.macs for layer in analyze_graph(graph).head}
    assert macs == {"up": 0, "mix": 4 * 70 * 45, "time": 4 * 3 * 70 * 36, "classifier": 70 * 3}
    ones = {name: np.ones(shape) for name, shape in graph.backbone.shapes.items()}
    assert count_operations(graph, ones, 1).bandwidth_mev_s == pytest.approx((70 + 36) / 8 / 1000)


def test_pyramid_maps_report_strides():
    task = {"kind": "detect", "classes": 2, "maps": ["mix", "input", "time"]}
    graph = make_graph(make_head_spec(HEADS["recurrent pyramid"], task=task))
    assert [map_.stride for map_ in analyze_graph(graph).maps] == [(1, 1), (2, 2), (1, 1)]
    model, x = make_model(graph).eval(), make_random_frames(graph)
    torch.testing.assert_close(model.step(x)[0][:, -1], model(x))


@pytest.mark.slow
def test_onnx_steps_match_stream():
    onnxruntime = pytest.importorskip("onnxruntime")
    layers = PYRAMID | {"a": CONV_GRU, "b": TEMPORAL_CONV, "c": GRU}
    graph = make_graph(make_head_spec([{}, {"layers": layers, "window": 2}]))
    model, x = make_model(graph).eval(), make_random_frames(graph, batch=3, steps=16)
    files = build_export_files(graph, model.state_dict(), "onnx")

    def run_session(filename, values):
        session = onnxruntime.InferenceSession(files[filename])
        input_infos = session.get_inputs()
        state = [np.zeros([3, *info.shape[1:]], np.float32) for info in input_infos[1:]]
        for value in values:
            result, *state = session.run(
                None, {info.name: array for info, array in zip(input_infos, [value, *state], strict=True)}
            )
            yield result

    spikes = np.stack(
        [step for sample in x.split(8, 1) for step in run_session("backbone.onnx", sample.numpy().swapaxes(0, 1))]
    )
    predictions = np.stack(list(run_session("head.onnx", spikes[::2] + spikes[1::2])), 1)
    np.testing.assert_allclose(predictions, model.step(x)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "cause", "remedy"),
    [
        ({"a": {"op": "relu"}, "b": {"op": "relu", "from": ["a", "backbone.fin"]}}, "unknown layer", "'backbone.fine'"),
        ({"a": {"op": "upsample", "like": "fine"}}, "unknown layer 'fine'", "'backbone.fine'"),
        ({"a": {"op": "relu", "from": "backbone.fine"}}, "no layer reads `input`", "Make `input`"),
        ({"a": {"op": "upsample", "like": "b"}, "b": {"op": "relu"}}, "depends on 'a' itself", "`scale`"),
        ({"a": {"op": "max_pool"}, "b": {"op": "upsample", "from": "input", "like": "a"}}, "cannot upsample", "larger"),
        ({"a": {"op": "upsample", "like": "input", "scale": 2}}, "both scale and like", "only one"),
        ({"a": {"op": "gru"}}, "requires the field `channels`", "Add"),
        ({"a": CONV_GRU | {"kernel": 2}}, "is even", "odd kernel size"),
        ({"a": TEMPORAL_CONV | {"kernel": [2, 3]}}, "is a number of intervals", "one number"),
    ],
)
def test_invalid_head_layers_are_reported(layers, cause, remedy):
    with pytest.raises(InputError) as error_info:
        make_graph(make_head_spec([{"layers": layers}]))
    assert any(cause in diagnostic.cause and remedy in diagnostic.remedy for diagnostic in error_info.value.diagnostics)

"""Streaming inference with `step` and `readout`."""

import pytest
import torch

import hybridc
from hybridc.backends import slice_steps
from hybridc.backends.event.plan import maps
from support.engine_checks import build_model_pair, make_random_input
from support.random_graphs import make_random_spec
from support.seeds import split_cases

BACKENDS = ["event", "torch"]


def build_calibrated_model(seed, backend, **stream):
    model, reference = build_model_pair(make_random_spec(seed) | {"stream": stream}, seed)
    model.backbone.calibrate(make_random_input(model, seed), 0.1)
    reference.load_state_dict(model.state_dict())
    return (model if backend == "event" else reference).eval()


def run_in_chunks(step, x, chunk_sizes):
    outputs, state, start = [], None, 0
    while start < x.shape[1]:
        size = min(chunk_sizes[len(outputs) % len(chunk_sizes)], x.shape[1] - start)
        output, state = step(slice_steps(x, start, start + size), state)
        outputs.append(output)
        start += size
    assert state.steps == x.shape[1]
    return outputs


@pytest.mark.parametrize("backend", [*BACKENDS, "tile_skipping"])
@pytest.mark.parametrize("seed", split_cases(range(8), range(3)))
@pytest.mark.slow
def test_chunked_stream_matches_single_pass(seed, backend, monkeypatch):
    if backend == "tile_skipping":
        monkeypatch.setattr(maps, "TILE_SKIPPING_THRESHOLD", 0)
    model = build_calibrated_model(seed, backend.replace("tile_skipping", "event"), reset=bool(seed % 2))
    step_count, interval_count = model.graph.steps, len(model.graph.intervals)
    x = make_random_input(model, seed, step_count=3 * step_count)
    expected, _ = model.step(x)
    assert expected.shape == (3, 3 * interval_count, model.spec.task.classes)
    torch.testing.assert_close(expected[:, interval_count - 1], model(x[:, :step_count]))
    for stream_input, chunk_sizes in [(x, [1]), (hybridc.EventBatch.from_dense(x), [3, 0, 1, step_count + 2])]:
        torch.testing.assert_close(torch.cat(run_in_chunks(model.step, stream_input, chunk_sizes), 1), expected)
    outputs_with_reuse = run_in_chunks(lambda chunk, state: model.step(chunk, state, reuse=True), x, [2])
    torch.testing.assert_close(torch.cat(outputs_with_reuse, 1), expected)

    spikes = hybridc.EventBatch.join(run_in_chunks(model.backbone.step, x, [5, 1]))
    raster = model.backbone.raster(x)[model.graph.backbone.output.name]
    if model.spec.stream.reset:
        raster = torch.cat(
            [model.backbone.raster(sample)[model.graph.backbone.output.name] for sample in x.split(step_count, 1)], 1
        )
    assert raster.any()
    assert torch.equal(spikes.to_dense(), raster)
    torch.testing.assert_close(torch.cat(run_in_chunks(model.readout, spikes, [4]), 1), expected)


def build_two_delay_model(backend):
    """Return a model in which each input spike makes `out` fire twice, after delays of 1 and 3 steps."""
    sources = [{"layer": "input", "delay": 1}, {"layer": "input", "delay": 3}]
    spec = {
        "input": {"size": [1, 1], "channels": 1, "steps": 10},
        "neuron": {"tau_mem_ms": 0, "reset": "zero"},
        "backbone": {"layers": {"out": {"from": sources, "channels": 1, "kernel": 1}}},
        "outputs": {"intervals_ms": [[step, step + 1] for step in range(1, 10)]},
        "task": {"classes": 2},
    }
    model = hybridc.compile(spec, backend=backend)
    torch.nn.init.constant_(model.backbone.layers["out"].weight, 1.5)
    return model


@pytest.mark.parametrize("backend", BACKENDS)
def test_spike_arrives_after_exact_edge_delays(backend):
    model, x = build_two_delay_model(backend), torch.zeros(1, 10, 1, 1, 1)
    x[0, 2] = 1
    assert (model.backbone(x).flatten().nonzero().flatten() + 1).tolist() == [3, 5]
    spikes = hybridc.EventBatch.join(run_in_chunks(model.backbone.step, x, [3, 1]))
    assert spikes.to_dense().flatten().nonzero().flatten().tolist() == [3, 5]


@pytest.mark.parametrize("backend", BACKENDS)
def test_previous_state_remains_valid(backend):
    model = build_calibrated_model(1, backend, reset=False)
    x = make_random_input(model, 0, step_count=3 * model.graph.steps)
    _, state = model.step(x[:, :5])
    expected, _ = model.step(x[:, 5:], state)
    assert torch.equal(model.step(x[:, 5:], state)[0], expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_incompatible_state_is_rejected(backend):
    model = build_calibrated_model(1, backend)
    x = make_random_input(model, 0, batch_size=4)
    _, state = model.step(x[:, :2])
    with pytest.raises(hybridc.HybridcError, match="batch size 4, but the chunk has batch size 3"):
        model.step(x[:3], state)
    with pytest.raises(hybridc.HybridcError, match="another network, backend or method"):
        model.backbone.step(x, state)
    with pytest.raises(hybridc.HybridcError, match="another network"):
        build_two_delay_model(backend).step(torch.zeros(4, 1, 1, 1, 1), state)


def test_stream_detects_all_weight_modifications():
    model, x = build_two_delay_model("event"), torch.ones(1, 4, 1, 1, 1)
    layer = model.backbone.layers["out"]

    def count_spikes():
        return len(model.backbone.step(x)[0].cells)

    assert count_spikes() == 3
    layer.weight.data.mul_(0.1)
    assert count_spikes() == 0
    layer.weight = torch.nn.Parameter(torch.full_like(layer.weight, 1.5))
    assert count_spikes() == 3
    layer.threshold.detach().numpy()[...] = 2
    assert count_spikes() == 1


def test_streaming_in_training_mode_preserves_state():
    model = build_calibrated_model(2, "event").train()
    x, previous_state = (
        make_random_input(model, 0),
        {name: tensor.clone() for name, tensor in model.state_dict().items()},
    )
    predictions, _ = model.step(x)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(tensor, previous_state[name]) for name, tensor in model.state_dict().items())
    torch.testing.assert_close(predictions[:, -1], model.eval()(x))


class DoublingHead(torch.nn.Module):
    def forward(self, counts):
        return counts.flatten(2).sum(2).repeat(1, 2)[:, -2:] * 2


@pytest.mark.parametrize("output_count", [1, 3])
def test_custom_head_supports_streaming(output_count):
    spec = {"input": {"size": 8, "steps": 30}, "backbone": {"family": "vgg"}, "task": {"classes": 2}}
    model = hybridc.compile(spec, {"outputs.count": output_count}, head=DoublingHead())
    x = make_random_input(model, 0, step_count=60)
    predictions, _ = model.step(x)
    assert predictions.any()
    assert torch.equal(predictions[:, -1], model(x[:, 30:]))

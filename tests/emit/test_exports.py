"""Exports to PyTorch and ONNX, run with the examples in docs/export.md."""

import importlib.util
import json
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from hybridc.emit.exports import build_export_files, write_files
from hybridc.errors import HybridcError
from support.random_graphs import make_random_spec
from support.small_specs import PASS_THROUGH_NEURON, make_graph, make_model, make_random_frames, make_spec

POINTWISE_LAYER = {"channels": 1, "kernel": 1}


def read_documented_example(root, heading):
    """Return the first Python example under `heading` in docs/export.md."""
    documentation = (root / "docs" / "export.md").read_text(encoding="utf-8")
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", documentation, re.DOTALL)[1]


def test_torch_export_runs_without_hybridc(root, tmp_path):
    graph = make_graph(make_random_spec(1))
    model, x = make_model(graph).eval(), make_random_frames(graph)
    write_files(tmp_path, build_export_files(graph, model.state_dict(), "torch", ["a", "b", "c"]))
    torch.save(x, tmp_path / "x.pt")
    preamble = "import sys, torch; sys.modules['hybridc'] = None; x = torch.load('x.pt')\n"
    script = preamble + read_documented_example(root, "PyTorch") + "torch.save(logits, 'logits.pt')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), model(x))
    assert json.loads((tmp_path / "network.json").read_text())["class_names"] == ["a", "b", "c"]


@pytest.mark.slow
def test_onnx_stream_matches_model(root, tmp_path, monkeypatch):
    layers = {
        "type": {"channels": 3, "kernel": [3, 2], "from": ["input", {"layer": "input", "delay": 3}]},
        "keys": {"op": "depthwise", "from": ["type", {"layer": "keys", "delay": 2}], "merge": "add"},
        "out": {"op": "pool", "from": ["keys", {"layer": "type", "delay": 0}], "neuron": {"reset": "zero"}},
    }
    head = {"stacks": [{"pool": False}, {"window": 2}, {"layers": {"mean": {"op": "global_avg_pool"}}}]}
    sections = {"neuron": {"tau_syn_ms": 2, "threshold": 0.5}, "outputs": {"count": 3}, "head": head}
    graph = make_graph(make_spec(layers, (7, 6), 18, **sections))
    model, x = make_model(graph).eval(), make_random_frames(graph, batch=3, steps=40)
    assert model.backbone(x[:, :18]).any()
    write_files(tmp_path, build_export_files(graph, model.state_dict(), "onnx"))
    monkeypatch.chdir(tmp_path)
    for batch in (x, x[:1]):
        scope = {"x": batch.numpy()}
        exec(read_documented_example(root, "ONNX"), scope)
        torch.testing.assert_close(torch.tensor(np.stack(scope["predictions"], 1)), model.step(batch)[0])


def build_two_delay_network():
    """Return a graph that reads its input with delays 1 and 3, its weights, and an input with one event."""
    layers = {"a": POINTWISE_LAYER | {"from": ["input", {"layer": "input", "delay": 3}]}}
    graph = make_graph(make_spec(layers, 1, 8, 1, neuron=PASS_THROUGH_NEURON, head={"stacks": []}))
    weights = make_model(graph).state_dict()
    weights["backbone.layers.a.weight"].fill_(1)
    x = torch.zeros(1, 8, 1, 1, 1)
    x[0, 2] = 1
    return graph, weights, x


def test_onnx_preserves_delays():
    graph, weights, x = build_two_delay_network()
    session = onnxruntime.InferenceSession(build_export_files(graph, weights, "onnx")["backbone.onnx"])
    names = [input_info.name for input_info in session.get_inputs()]
    assert names == ["frame", "input.past1", "input.past2", "input.past3", "a.voltage"]
    state, spikes = [np.zeros((1, 1, 1, 1), np.float32)] * 4, []
    for frame in x.unbind(1):
        spike, *state = session.run(None, dict(zip(names, [frame.numpy(), *state], strict=True)))
        spikes.append(spike.item())
    assert spikes == [0, 0, 0, 1, 0, 1, 0, 0]


@pytest.mark.parametrize("export_format", ["onnx", "nir"])
def test_missing_extra_error_contains_install_command(monkeypatch, export_format):
    graph, weights, _ = build_two_delay_network()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(HybridcError, match=rf'pip install ".\[{export_format}\]"'):
        build_export_files(graph, weights, export_format)


def test_export_command_writes_trained_model(cli, tmp_path):
    import hybridc

    spec = make_spec({"a": {"channels": 4, "stride": 2}}, 12, 10, data={"dataset": "shapes", "limit": 24})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec | {"train": {"epochs": 1, "batch_size": 4}}))
    cli("train", "spec.yaml", "--out", "run", cwd=tmp_path)
    cli("export", "run", "--to", "torch", cwd=tmp_path)
    exec((tmp_path / "run" / "torch" / "model.py").read_text(), scope := {})
    trained_model = hybridc.load(tmp_path / "run", backend="torch")
    x = make_random_frames(trained_model.graph)
    torch.testing.assert_close(scope["load"](tmp_path / "run" / "torch" / "weights.pt")(x), trained_model(x))
    assert "reset: zero" in cli("export", "run", "--to", "nir", cwd=tmp_path, ok=False).stderr
    assert not (tmp_path / "run" / "nir").exists()

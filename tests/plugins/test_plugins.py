"""Plug-ins from a file outside the package: a task, a dataset, a head, a loss, a metric and a callback."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import hybridc
from hybridc import plugins
from hybridc.emit import exports
from hybridc.graph import load_spec
from support.simulated_sweeps import use_in_process_workers
from support.tiny_training import COUNT_TASK_SPEC, TINY_SPEC, read_csv_rows, write_sweep, write_yaml

PLUGIN_PATH = Path(__file__).with_name("toy_plugin.py")


@pytest.fixture(autouse=True)
def empty_registries(monkeypatch):
    monkeypatch.setattr(plugins, "_loaded_sources", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    for registry in plugins.REGISTRIES.values():
        monkeypatch.setattr(registry, "registered", {})


def test_plugin_task_trains_evaluates_and_runs(cli, tmp_path):
    spec_path, run_directory = write_yaml(tmp_path / "counter.yaml", COUNT_TASK_SPEC), tmp_path / "run"
    cli("--plugin", PLUGIN_PATH, "train", spec_path, "--out", run_directory)
    # Always predicting the median, 4.5, would give a miscount of 1.5.
    assert json.loads(cli("--plugin", PLUGIN_PATH, "eval", run_directory, "--json").stdout)["miscount"] < 0.5
    plugin_namespace = runpy.run_path(str(PLUGIN_PATH))
    np.save(tmp_path / "six.npy", plugin_namespace["generate_dot_events"](6, np.random.default_rng(1)))
    result = cli("--plugin", PLUGIN_PATH, "run", run_directory, tmp_path / "six.npy", "--json")
    (prediction,) = json.loads(result.stdout)["predictions"]
    assert prediction["values"] == pytest.approx([6], abs=1.5)
    # Passing `env` starts a new process, in which the plug-in is not registered.
    assert "--plugin FILE.py" in cli("eval", run_directory, ok=False, env=os.environ).stderr


def test_plugin_loss_metric_and_callback_are_called(tmp_path):
    plugins.load_plugin_file(PLUGIN_PATH)
    plugin_fields = {"loss": {"kind": "constant", "value": 7}, "metrics": {"kind": "mean_target", "scale": 2}}
    train_config = {"epochs": 2, "batch_size": 16, "rate_band": None, "callbacks": "CallRecorder", **plugin_fields}
    run = hybridc.train(TINY_SPEC | {"train": train_config}, out=tmp_path)
    assert [float(row["train_loss"]) for row in read_csv_rows(tmp_path / "history.csv")] == [7, 7]
    assert json.loads((tmp_path / "calls.json").read_text()) == ["start", 1, 2, "end"]
    metrics = hybridc.evaluate(run)
    assert metrics["mean_target"] == pytest.approx(2 * sum(metrics["confusion"][1]) / metrics["samples"])
    assert metrics["loss"] == pytest.approx(7)

    for registry in plugins.REGISTRIES.values():
        registry.registered.clear()
    assert hybridc.load(tmp_path).spec.train.loss.options == {"value": 7}, "loading must not require the plug-ins"
    with pytest.raises(hybridc.HybridcError, match="unknown loss 'constant'"):
        hybridc.evaluate(tmp_path)


def test_plugin_head_is_built_counted_and_reloaded(tmp_path):
    plugins.load_plugin_file(PLUGIN_PATH)
    overrides = {"head.module": {"kind": "mlp", "hidden": 5}, "train.epochs": 1}
    run = hybridc.train(TINY_SPEC, out=tmp_path, overrides=overrides)
    model = hybridc.load(run)
    assert torch.equal(model.head[1].weight, run.read_weights()["head.1.weight"])
    assert hybridc.evaluate(run)["macs"] == 5 * model.graph.head.input_shape.size + 5 * 2
    with pytest.raises(hybridc.HybridcError, match="plug-in"):
        exports.build_export_files(model.graph, model.state_dict(), "torch")


def test_documented_examples_train(root, tmp_path):
    page = (root / "docs" / "plugins.md").read_text()
    (tmp_path / "plugin.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    plugins.load_plugin_file(tmp_path / "plugin.py")
    fields = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    run = hybridc.train(TINY_SPEC | fields, out=tmp_path / "run", overrides={"train.epochs": 1, "train.callbacks": []})
    assert run.metrics["validation"]["top2"] == 1 and load_spec(COUNT_TASK_SPEC | {"data": {}}).task.tolerance == 0.5


@pytest.mark.parametrize(
    ("spec_line", "message"),
    [
        ("train: {loss: constnat}", "train.loss: unknown loss 'constnat'\n  Did you mean 'constant'?"),
        ("train: {loss: constant}", "train.loss: the loss 'constant' cannot be called: missing a required"),
        ("train: {metrics: [{kind: mean_target, scal: 2}]}", "Its options are: scale."),
        ("train: {callbacks: ['os:system']}", "hybridc --plugin FILE.py"),
        ("train: {loss: {kind: constant, value: 1}, label_smoothing: 0.1}", "does not apply to a plug-in loss"),
        ("head: {module: mlp, dropout: 0}", "has both dropout and `module`"),
        ("head: {module: gru}", "unknown head 'gru'"),
        ("data: {dataset: nmist}", "Did you mean 'nmnist'?"),
        ("data: {options: {samples: 3}}", "only a plug-in takes options"),
    ],
)
def test_plugin_errors_include_line_number(tmp_path, spec_line, message):
    plugins.load_plugin_file(PLUGIN_PATH)
    text = f"input: {{size: 8, steps: 9}}\nbackbone: {{family: vgg}}\ntask: {{classes: 2}}\n{spec_line}"
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(hybridc.HybridcError, match=r"a\.yaml:4: ") as exception_info:
        load_spec(tmp_path / "a.yaml")
    assert message in str(exception_info.value)


@pytest.mark.parametrize("name", ["sibling", "sibling:run", "sibling.py"])
def test_spec_never_imports_plugin(tmp_path, monkeypatch, name):
    (tmp_path / "sibling.py").write_text("raise SystemExit('loaded')")
    monkeypatch.syspath_prepend(tmp_path)
    for field in ("task.kind", "data.dataset", "train.loss"):
        with pytest.raises(hybridc.HybridcError, match="If it is a plug-in, load it"):
            load_spec(write_yaml(tmp_path / "a.yaml", TINY_SPEC), {field: name})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n1 / 0", r"plugin\.py:2: .*ZeroDivisionError"),
        ("\n\ndef (", r"plugin\.py:3: .*SyntaxError"),
        ("import hybridc\nhybridc.dataset('shapes')(print)", "is a built-in dataset"),
        ("import hybridc\n@hybridc.loss\ndef constant(): ...", "two plug-ins define the loss 'constant'"),
        (None, "cannot be read"),
    ],
)
def test_invalid_plugin_file_is_rejected(tmp_path, source, message):
    plugins.load_plugin_file(PLUGIN_PATH)
    if source:
        (tmp_path / "plugin.py").write_text(source)
    with pytest.raises(hybridc.HybridcError, match=message):
        plugins.load_plugin_file(tmp_path / "plugin.py")


def test_entry_point_loads_without_plugin_option(cli, root, tmp_path):
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info" / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (tmp_path / "toy-1.dist-info" / "entry_points.txt").write_text("[hybridc.plugins]\ntoy = toy_plugin\n")
    python_path = os.pathsep.join(map(str, [root, tmp_path, PLUGIN_PATH.parent]))
    spec_path = write_yaml(tmp_path / "a.yaml", COUNT_TASK_SPEC)
    result = cli("compile", spec_path, "--json", env=os.environ | {"PYTHONPATH": python_path})
    assert json.loads(result.stdout)["head"][-1]["shape"] == [1, 1, 1]


@pytest.mark.parametrize("spec_path", ["specs/shapes.yaml", "specs/detect/wall.yaml", "specs/eyes.yaml"])
def test_compile_does_not_import_torch(cli, root, spec_path):
    import_log = cli("compile", root / spec_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "hybridc.graph" in import_log and " torch\n" not in import_log


def test_sweep_ranks_trials_by_plugin_task_score(tmp_path):
    spec = COUNT_TASK_SPEC | {"train": {"epochs": 2, "callbacks": ["CallRecorder"], "metrics": ["mean_target"]}}
    search = {"sampler": "grid", "finalists": False}
    space = {"data.options.max_count": [2, 8]}
    sweep_path = write_sweep(tmp_path, space, spec, search=search, resources={"parallel": 1})
    plugins.load_plugin_file(PLUGIN_PATH)
    with use_in_process_workers():
        hybridc.sweep(sweep_path, out=tmp_path / "out")
    rows = {row["data.options.max_count"]: row for row in read_csv_rows(tmp_path / "out" / "trials.csv")}
    assert float(rows["2"]["miscount"]) < float(rows["8"]["miscount"])
    assert (rows["2"]["pareto"], rows["8"]["pareto"]) == ("True", "False"), "a lower miscount is better"
    assert json.loads((tmp_path / "out/trials/000/calls.json").read_text()) == ["start", 1, 2, "end"]

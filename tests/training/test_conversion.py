"""Conversion of ReLU networks to integrate-and-fire networks."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

import hybridc
from hybridc.backends.event.plan import maps
from hybridc.data import load_data
from hybridc.graph import load_spec
from hybridc.model.conversion import compute_activation_scales, convert_to_analog, convert_to_spiking
from hybridc.report.html.run_page import write_report
from hybridc.spec import dump_spec
from hybridc.sweeping.config.load import load_sweep
from hybridc.sweeping.job import Job, read_source_runs, run_job
from support.engine_checks import assert_matches_reference, build_converted_pair, build_random_ann, make_random_input
from support.seeds import split_cases
from support.tiny_training import TINY_SPEC


@pytest.mark.parametrize("seed", split_cases(range(12), range(4)))
def test_firing_rates_approximate_activations(seed):
    ann = build_random_ann(seed)
    x = make_random_input(ann, seed, batch_size=2, density=0.3)
    scales = compute_activation_scales(ann, [x], 100)
    snn = convert_to_spiking(ann, load_spec(ann.spec, {"convert.steps_per_frame": 100}), scales)
    assert snn.backend == "event"
    for analog_layer, spiking_layer in zip(ann.graph.backbone.layers, snn.graph.backbone.layers, strict=True):
        assert [100 * edge.delay for edge in analog_layer.edges] == [edge.delay for edge in spiking_layer.edges]
        module = snn.backbone.layers[spiking_layer.name]
        assert (spiking_layer.neuron.model, module.beta, module.threshold) == ("if", 1, 1)
    spikes = snn.backbone.raster(hybridc.EventBatch.from_dense(x))
    for name, activations in ann.backbone.raster(x).items():
        rates = spikes[name].unflatten(1, (-1, 100)).mean(2)
        assert scales[name] == activations.max()
        assert (rates - activations / scales[name]).abs().mean() < 0.01 and rates.max() > 0.8
    torch.testing.assert_close(convert_to_analog(snn, scales)(x), ann(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", split_cases(range(8), range(4)))
@pytest.mark.slow
def test_event_backend_frame_reset_matches_reference(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(maps, "TILE_SKIPPING_THRESHOLD", 0)
    model, reference, x = build_converted_pair(seed, "event")
    rollout, _ = assert_matches_reference(model, reference, x)
    first_predictions, state = model.step(x[:, :5])
    assert rollout.spikes.sum() > 0
    torch.testing.assert_close(torch.cat([first_predictions, model.step(x[:, 5:], state)[0]], 1)[:, -1], model(x))


def test_scales_are_percentiles_of_positive_activations():
    ann = build_random_ann(0)
    x = make_random_input(ann, 0, batch_size=6)
    for name, scale in compute_activation_scales(ann, x.split(4), 90).items():
        values = ann.backbone.raster(x)[name]
        assert scale == pytest.approx(np.percentile(values[values > 0], 90), rel=0.02)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory, cli, root):
    directory = tmp_path_factory.mktemp("rectangles")
    hybridc.train(root / "specs" / "rectangles.yaml", out=directory / "ann")
    cli("convert", directory / "ann", "--steps-per-frame", 64, "--out", directory / "snn")
    return directory


def test_rectangles_task_requires_two_delays(runs_directory, root):
    single_frame_overrides = {"backbone.edges": {"stem->out": {"delay": 2}}, "train.epochs": 1}
    single_frame_run = hybridc.train(
        root / "specs" / "rectangles.yaml", out=runs_directory / "single_frame", overrides=single_frame_overrides
    )
    assert 0.8 < hybridc.evaluate(single_frame_run)["accuracy"] < 0.88
    assert hybridc.evaluate(runs_directory / "ann")["accuracy"] >= 0.99


def test_converted_run_matches_ann_accuracy_and_reports_timelines(runs_directory, cli):
    ann = hybridc.evaluate(runs_directory / "ann")
    snn = json.loads(cli("eval", runs_directory / "snn", "--json").stdout)
    assert snn["accuracy"] > ann["accuracy"] - 0.01 and snn["synops"] > 0
    assert snn["ann"]["over_time"] == ann["over_time"]
    assert [output["time_ms"] for output in snn["over_time"]] == [3, 4]
    snn_accuracies, ann_accuracies = ([output["accuracy"] for output in metrics["over_time"]] for metrics in (snn, ann))
    assert snn["area_ratio"] == pytest.approx(sum(snn_accuracies) / sum(ann_accuracies))
    assert snn_accuracies[-1] == snn["accuracy"]
    assert snn["over_time"][0]["ops"] < snn["over_time"][1]["ops"] == pytest.approx(snn["ops"])
    # At the first output the stem has run twice and `late` once; each of 2400 values sums 9 or 36 products.
    assert ann["over_time"][0]["ops"] == pytest.approx(2400 * (2 * 17 + 71) + 2 * (2 * 960 - 1))
    assert "Accuracy against operations" in write_report([runs_directory / "snn"]).read_text()
    result = cli("convert", runs_directory / "ann", "--steps-per-frame", 4, "--out", runs_directory / "snn", ok=False)
    assert "Specify another directory" in result.stderr


def test_converted_run_streams_and_exports(runs_directory, cli, tmp_path):
    model = hybridc.load(runs_directory / "snn")
    split = load_data(model.spec).test
    np.save(tmp_path / "jump.npy", split.get_events(1))
    result = json.loads(
        cli("run", runs_directory / "snn", tmp_path / "jump.npy", "--json", "--gif", tmp_path / "a.gif").stdout
    )
    assert [prediction["time_ms"] for prediction in result["predictions"]] == [3, 4] and result["backend"] == "event"
    x = split.batch([1, 2])
    assert result["predictions"][-1]["probabilities"] == pytest.approx(model(x)[0].softmax(0).tolist(), abs=1e-5)

    for kind in ("torch", "onnx"):
        cli("export", runs_directory / "snn", "--to", kind)
    source_path = runs_directory / "snn/torch/model.py"
    for ruff_arguments in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *ruff_arguments, "--isolated", source_path], check=True)
    exported_model = runpy.run_path(source_path)["load"](source_path.with_name("weights.pt"))
    torch.testing.assert_close(exported_model(x.to_dense()).softmax(1), model(x).softmax(1), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "layer 'stem' is already spiking"),
        ({"neuron.model": "relu"}, "layer 'norm1' has no spiking form"),
        (
            {
                "neuron.model": "relu",
                "head.stacks": [],
                "backbone.layers": {"a": {"channels": 2}, "b": {"channels": 2, "from": ["input", "a"], "merge": "add"}},
            },
            "layer 'b' adds",
        ),
    ],
)
def test_unconvertible_networks_are_rejected(tmp_path, overrides, message):
    run = hybridc.train(TINY_SPEC, out=tmp_path / "run", overrides=overrides | {"train.epochs": 1})
    with pytest.raises(hybridc.HybridcError, match=message):
        hybridc.convert(run, 8, tmp_path / "snn")
    assert not (tmp_path / "snn").exists()


def test_sweep_trial_converts_without_training(runs_directory, root, monkeypatch):
    monkeypatch.setattr(hybridc.training.Trainer, "run_epoch", None)
    sweep = load_sweep(root / "sweeps" / "rollout_steps.yaml", {"convert.run": str(runs_directory / "ann")})
    spec = load_spec(sweep.base, {"convert.steps_per_frame": 64})
    (epoch,) = run_job(Job(dump_spec(spec), thread_count=torch.get_num_threads(), source_runs=read_source_runs(spec)))
    assert epoch.artifacts.metrics["validation"] == hybridc.runs.Run(runs_directory / "snn").metrics["validation"]
    with pytest.raises(hybridc.HybridcError, match="trains no trial"):
        load_sweep(root / "sweeps" / "rollout_steps.yaml", {"space.train.lr": [0.1, 0.2]})

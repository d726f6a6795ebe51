"""End-to-end tests of a small detector with each command, and of backbone transfer from a classifier."""

import json
import runpy

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import hybridc
from hybridc.report.html.run_page import write_report
from hybridc.report.html.sweep_page import write_sweep_page
from hybridc.runs import Run
from hybridc.tasks.detect.boxes import compute_iou
from support.labelled_windows import DETECTOR_SPEC, WINDOW_US, write_box_recording
from support.simulated_sweeps import open_search, simulate_trials
from support.tiny_training import TINY_SPEC, read_csv_rows, write_yaml

BOX_COLOR = (46, 160, 67)


@pytest.fixture(scope="module")
def project(tmp_path_factory, cli):
    """A directory with detector.yaml, a dataset in data/ and a trained run in run/."""
    directory = tmp_path_factory.mktemp("detector")
    write_box_recording(directory / "data", 400)
    spec_path = write_yaml(directory / "detector.yaml", DETECTOR_SPEC)
    cli("train", spec_path, "--data", directory / "data", "--set", "train.epochs=8", "--out", directory / "run")
    return directory


@pytest.fixture(scope="module")
def classifier_path(tmp_path_factory):
    """The run directory of a classifier with the same backbone as the detector."""
    spec = TINY_SPEC | {"backbone": DETECTOR_SPEC["backbone"]}
    return hybridc.train(spec, out=tmp_path_factory.mktemp("classifier")).path


def test_detector_trains_with_sizes_from_priors_command(project, cli):
    metrics = json.loads(cli("eval", project / "run", "--json").stdout)
    assert metrics["map"] > 0.9 and 0.4 < metrics["coco_map"] < metrics["map"] and metrics["samples"] == 80
    assert "COCO mAP" in cli("eval", project / "run").stdout
    priors = json.loads(cli("priors", project / "detector.yaml", "--data", project / "data", "--json").stdout)
    assert priors["mean_iou"] > priors["ssd"]["mean_iou"]
    np.testing.assert_allclose(hybridc.load(project / "run").head.detector.sizes, priors["sizes"], rtol=1e-6)
    html = write_report([project / "run"]).read_text()
    assert "true boxes are dashed" in html and "VOC mAP" in html


def test_run_command_reports_boxes_in_sensor_pixels(project, cli, tmp_path):
    rows = write_box_recording(tmp_path, 12, seed=5)
    events = np.load(tmp_path / "drive.npy")
    events["x"], events["y"] = 3 * events["x"], 2 * events["y"]
    np.save(tmp_path / "large.npy", events)
    arguments = ["run", project / "run", tmp_path / "large.npy", "--set", "data.fit=stretch"]
    arguments += ["--set", "data.sensor=[48,96]"]
    predictions = json.loads(cli(*arguments, "--json", "--gif", tmp_path / "boxes.gif").stdout)["predictions"]
    assert [prediction["time_ms"] for prediction in predictions] == [i * WINDOW_US / 1000 for i in range(1, 13)]
    for prediction, (_, x, y, width, height, label) in zip(predictions, rows, strict=True):
        expected_box = torch.tensor([[3.0 * x, 2 * y, 3 * (x + width), 2 * (y + height)]])
        top_detection = prediction["boxes"][0]
        assert top_detection["label"] == label
        assert compute_iou(torch.tensor([top_detection["box"]]), expected_box) > 0.5
    with Image.open(tmp_path / "boxes.gif") as gif:
        assert gif.n_frames == 12 and (np.array(gif.convert("RGB")) == BOX_COLOR).all(-1).sum() > 200
    assert "in 12 predictions" in cli(*arguments).stdout


def test_torch_and_onnx_exports_match_model(project, cli):
    model = hybridc.load(project / "run")
    x = hybridc.EventBatch.from_events([hybridc.read_events(project / "data" / "drive.npy")], model.spec).to_dense()
    for export_format in ("torch", "onnx"):
        cli("export", project / "run", "--to", export_format)
    exported_model = runpy.run_path(project / "run/torch/model.py")["load"](project / "run/torch/weights.pt")
    with torch.no_grad():
        expected_boxes = model.boxes(model(x)[0])
        assert len(expected_boxes)
        torch.testing.assert_close(exported_model.head.detector.boxes(exported_model(x)[0]), expected_boxes)
        session = onnxruntime.InferenceSession(project / "run/onnx/head.onnx", providers=["CPUExecutionProvider"])
        (onnx_output,) = session.run(["boxes"], {"count": model.backbone(x)[:, 0].numpy()})
        np.testing.assert_allclose(onnx_output, model(x), atol=1e-3)


def test_resumed_run_matches_uninterrupted_priors_and_metrics(project, tmp_path):
    def interrupt_training(_, trainer):
        if trainer.history:
            raise KeyboardInterrupt

    reference_run = hybridc.train(DETECTOR_SPEC, project / "data", tmp_path / "reference")
    with pytest.raises(KeyboardInterrupt):
        hybridc.train(DETECTOR_SPEC, project / "data", tmp_path / "interrupted", on_epoch=interrupt_training)
    resumed_run = hybridc.train(DETECTOR_SPEC, project / "data", tmp_path / "interrupted", resume=True)
    assert all(resumed_run.metrics[key] == reference_run.metrics[key] for key in ("validation", "priors"))


def test_sweep_ranks_detectors_by_map(tmp_path):
    search = open_search(tmp_path, {"head.stacks.0.channels": [4, 8]}, spec=DETECTOR_SPEC)
    results = simulate_trials(search, lambda spec, *_: {"map": 1 / spec.head.stacks[0].channels})
    write_sweep_page(results, tmp_path / "report.html")
    rows = read_csv_rows(results.path / "trials.csv")
    assert [row["map"] for row in rows if row["pareto"] == "True"] == ["0.25"] and "test_map" in rows[0]
    with pytest.raises(hybridc.HybridcError, match="Choose from: map"):
        open_search(tmp_path, {"train.seed": [1]}, spec=DETECTOR_SPEC, objectives={"accuracy": "max"})


@pytest.mark.parametrize("is_frozen", [False, True])
def test_backbone_transfers_across_task_input_size_and_time_step(project, classifier_path, tmp_path, is_frozen):
    overrides = {"train.backbone_from": str(classifier_path), "train.freeze_backbone": is_frozen, "train.lr": 1e-3}
    weights = hybridc.train(DETECTOR_SPEC, project / "data", tmp_path / "run", overrides=overrides).read_weights()
    source_weights = Run(classifier_path).read_weights()
    weight_key, beta_key = "backbone.layers.stem.weight", "backbone.layers.stem.beta"
    assert torch.equal(weights[weight_key], source_weights[weight_key]) == is_frozen
    torch.testing.assert_close(weights[weight_key], source_weights[weight_key], atol=0.1, rtol=0)
    if is_frozen:
        assert weights[beta_key] ** 2 == pytest.approx(source_weights[beta_key])  # dt_ms changes from 4 to 2


def test_backbone_mismatch_names_layers_and_keeps_output_directory_reusable(project, classifier_path, tmp_path):
    layers = {"stem": {"channels": 6, "delay": 0}, "extra": {"channels": 4, "delay": 0}}
    overrides = {"train.backbone_from": str(classifier_path), "backbone.layers": layers}
    message = r"(?s)'stem' has weight shape \(8, 2, 3, 3\).*'extra' is not in"
    with pytest.raises(hybridc.HybridcError, match=message):
        hybridc.train(DETECTOR_SPEC, project / "data", tmp_path / "run", overrides=overrides)
    assert hybridc.train(DETECTOR_SPEC, project / "data", tmp_path / "run").metrics["epochs"] == 2

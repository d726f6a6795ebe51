"""Tests of early exit against a reference that steps through one sample at a time."""

import numpy as np
import pytest
import torch

import hybridc
from hybridc.data import load_data, open_recording
from hybridc.graph import count_operations
from hybridc.graph.analysis.op_counts import compute_head_cost
from hybridc.streaming import Playback
from support.event_files import encode_dat
from support.tiny_training import TINY_SPEC

SPEC = TINY_SPEC | {
    "outputs": {"count": 3},
    "head": {"stacks": []},
    "train": {"epochs": 3, "batch_size": 16, "output_weights": "uniform"},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return hybridc.train(SPEC, out=tmp_path_factory.mktemp("run"))


def compute_reference_exit(model, x, confidence):
    """Return the predicted class, the number of outputs and the number of operations for the single sample `x`."""
    state = None
    for output_count in (1, 2, 3):
        logits, state = model.step(x.window(4 * output_count - 4, 4 * output_count), state)
        if logits.softmax(-1).max() >= confidence:
            break
    prefix = x.window(0, 4 * output_count)
    rasters = model.backbone.raster(prefix) | {"input": prefix.to_dense()}
    spike_counts = {name: raster.sum((0, 1)).numpy() for name, raster in rasters.items()}
    head_ops = output_count * compute_head_cost(model.graph.head).ops
    return int(logits.argmax()), output_count, count_operations(model.graph, spike_counts, 1).synops + head_ops


def test_early_exit_metrics_match_reference(run):
    model, split = hybridc.load(run), load_data(run.spec).validation
    with torch.no_grad():
        probabilities = model.each_output(model.backbone(split.batch(range(len(split))))).softmax(-1)
    confidence = float(probabilities[:, 1].amax(1).mean())
    exits = [compute_reference_exit(model, split.batch([index]), confidence) for index in range(len(split))]
    predicted_classes, output_counts, ops = np.array(exits).T
    assert 1 < output_counts.mean() < 3
    metrics = hybridc.evaluate(run, split="validation", overrides={"task.exit_confidence": confidence})
    expected = {
        "confidence": confidence,
        "accuracy": (predicted_classes == split.labels).mean(),
        "latency_ms": 16 * output_counts.mean(),
        "ops": ops.mean(),
        "exited_early": (output_counts < 3).mean(),
    }
    assert metrics["early_exit"] == pytest.approx(expected)


def test_stream_stops_at_first_confident_output(run, tmp_path):
    split = load_data(run.spec).validation
    (tmp_path / "a.dat").write_bytes(encode_dat(split.get_events(0)))

    def run_stream(exit_confidence):
        model = hybridc.load(run, overrides={"task.exit_confidence": exit_confidence})
        playback = Playback(model, open_recording(tmp_path / "a.dat"))
        return playback, [prediction for _, chunk_predictions in playback for prediction in chunk_predictions]

    playback, predictions = run_stream(None)
    first_confidence, second_confidence, _ = (float(prediction.probabilities.max()) for prediction in predictions)
    assert playback.early_exit is None and first_confidence < second_confidence

    confidence = (first_confidence + second_confidence) / 2
    playback, predictions = run_stream(confidence)
    label, output_count, ops = compute_reference_exit(playback.model, split.batch([0]), confidence)
    assert [prediction.is_final for prediction in predictions] == [False, True] and predictions[-1].label == label
    assert playback.early_exit == pytest.approx({"time_ms": 16 * output_count, "ops": ops})

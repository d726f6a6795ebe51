"""Stored runs of spec version 2 keep their cleaning rule, while new runs from such specs use the current rule."""

import zlib

import numpy as np
import pytest

import hybridc
from hybridc.data import EventBatch, load_data
from hybridc.data.events import make_events
from hybridc.data.manifest import compute_digest
from hybridc.data.parsing.timestamps import sort_by_time
from support.event_files import make_data_spec, make_random_events
from support.paths import STORED_DIRECTORY

STORED_RUN_DIRECTORY = STORED_DIRECTORY / "2" / "run"
SENSOR_SIZE = (34, 34)
# The event count, the CRC-32 of the cells and the logits, as computed by the release that wrote version 2.
EXPECTED_RESULT = (2771, 1647530098, [0.009988442063331604, 0.015417151153087616])


def generate_dense_recording(seed=0):
    """Return events with two signal onsets that the rate rule misclassifies as a burst and as a hot pixel."""
    pixel_onset = make_events(np.arange(130_000, 140_000, 50), 7, 7, 1)
    patch_onset = make_random_events(20_000, (20, 20), 20_000, seed)
    background = make_random_events(3000, SENSOR_SIZE, 250_000, seed + 1)
    return sort_by_time(np.concatenate([patch_onset, background, pixel_onset]))


def compute_stored_result():
    model = hybridc.load(STORED_RUN_DIRECTORY, "torch", overrides={"data.fit": "stretch"})
    stream = EventBatch.from_events([generate_dense_recording()], model.spec, steps=100)
    logits = model(stream.window(0, model.spec.input.steps))[0].tolist()
    return len(stream.cells), zlib.crc32(stream.cells.tobytes()), logits


def test_stored_run_predictions_match_release():
    event_count, checksum, logits = compute_stored_result()
    assert (event_count, checksum) == EXPECTED_RESULT[:2] and logits == pytest.approx(EXPECTED_RESULT[2], abs=1e-5)


def test_new_run_from_version_2_spec_keeps_signal_and_resumes(tmp_path):
    sections = make_data_spec(SENSOR_SIZE, 5, 50).model_dump(include={"input", "backbone", "task"}, by_alias=True)
    spec = sections | {"version": 2, "head": {"stacks": []}, "data": {"clean": True}}
    samples = [(generate_dense_recording(3 * index), index % 2) for index in range(8)]
    for epochs in 1, 2:
        options = {"overrides": {"train.epochs": epochs}, "resume": epochs > 1, "backend": "torch"}
        run = hybridc.train(spec, samples, tmp_path / "run", **options)
        assert set(load_data(run.spec, samples).train.window_event_counts) == {len(samples[0][0])}


def test_sample_hashes_and_splits_do_not_depend_on_cleaning():
    samples = [(generate_dense_recording(3 * index), index % 2) for index in range(10)]
    data_sections = [{"clean": False}, {"clean_rule": "rate"}, {}]
    datasets = [load_data(make_data_spec(SENSOR_SIZE, 5, 50, **fields), samples) for fields in data_sections]
    assert datasets[1].train.window_event_counts.max() < datasets[0].train.window_event_counts.min()
    assert len({(compute_digest(data), *data.train.names, *data.train.samples.hashes) for data in datasets}) == 1

"""Streaming inference: binning in chunks, `Playback`, and the `hybridc run` command."""

import io
import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from hybridc import runs
from hybridc.data import EventBatch, load_data, open_recording
from hybridc.data.batching.binning import BinnedRecording
from hybridc.data.datasets.builtin.shapes import simulate_moving_shape
from hybridc.errors import InputError
from hybridc.model import compile
from hybridc.report.figures.animation import Animation
from hybridc.report.terminal.playback import JsonWriter
from hybridc.streaming import Playback, stream_accuracy
from hybridc.tasks.views import build_views
from support.event_files import convert_rows_to_events, encode_dat, make_data_spec, make_random_events


@pytest.fixture
def write_recording(tmp_path):
    def write_and_open(events):
        (tmp_path / "a.dat").write_bytes(encode_dat(events))
        return open_recording(tmp_path / "a.dat")

    return write_and_open


@pytest.mark.parametrize("data", [{}, {"fit": "stretch"}, {"fit": "crop", "start_ms": 3.5}])
def test_chunked_binning_matches_single_pass(write_recording, data):
    events = make_random_events(700_000, (30, 20) if data else (9, 9), duration_us=6_000_000)[::-1].copy()
    events["t"] = events["t"][::-1] + 99_000_000  # The event with the maximum coordinates is last.
    spec = make_data_spec(dt_ms=0.7, **data)
    binned_recording = BinnedRecording(write_recording(events), spec)
    chunks = list(binned_recording)
    actual = EventBatch.join(chunks)
    expected = EventBatch.from_events([events], spec, steps=actual.shape[1])
    assert len(chunks) > 2
    assert np.array_equal(actual.cells, expected.cells)
    assert np.array_equal(actual.offsets, expected.offsets)
    assert binned_recording.event_count == len(events)
    assert (binned_recording.binned_event_count == len(events)) == (data.get("fit") != "crop")


@pytest.mark.parametrize(("end_us", "step_count"), [(0, 20), (19_999, 20), (20_000, 21), (28_000, 29), (37_000, 40)])
def test_last_window_padding(write_recording, end_us, step_count):
    chunks = BinnedRecording(write_recording(convert_rows_to_events((end_us, 0, 0, 0))), make_data_spec())
    counts_per_step = EventBatch.join(list(chunks)).to_dense().sum((0, 2, 3, 4))
    assert counts_per_step.tolist() == np.eye(step_count)[end_us // 1000].tolist()


@pytest.mark.parametrize(
    ("events", "message"),
    [(convert_rows_to_events(), "no events"), (convert_rows_to_events((0, 16, 0, 0)), "data.fit")],
)
def test_unusable_recording_is_rejected(write_recording, events, message):
    with pytest.raises(InputError, match=message):
        list(BinnedRecording(write_recording(events), make_data_spec()))


def test_memory_is_independent_of_recording_length(write_recording):
    model = compile(make_data_spec(steps=500))

    def measure_peak_memory(seconds):
        events = make_random_events(seconds * 40_000, duration_us=seconds * 1_000_000)
        playback = Playback(model, write_recording(events))
        tracemalloc.start()
        prediction_count = sum(len(predictions) for _, predictions in playback)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert prediction_count == 2 * seconds
        return peak_bytes

    assert measure_peak_memory(100) < 1.2 * measure_peak_memory(35)


def test_prediction_times_follow_intervals(write_recording):
    model = compile(make_data_spec(dt_ms=2), {"outputs": {"intervals_ms": [[4, 16], [10, 30]]}}).eval()
    events = make_random_events(3000, duration_us=80_000)
    playback = Playback(model, write_recording(events))
    predictions = [prediction for _, chunk_predictions in playback for prediction in chunk_predictions]
    assert [prediction.time_ms for prediction in predictions] == [16, 30, 56, 70]
    expected = model(EventBatch.from_events([events], model.spec)).softmax(-1)[0]
    assert predictions[1].probabilities == pytest.approx(expected.detach().numpy(), abs=1e-6)


def test_empty_windows_are_unlabeled_and_excluded_from_summary(write_recording):
    model = compile(make_data_spec()).eval()
    events = make_random_events(3000)
    expected_probabilities = model(EventBatch.from_events([events], model.spec)).softmax(-1)[0].detach()
    events["t"] += 60_000
    playback = Playback(model, write_recording(np.concatenate([convert_rows_to_events((21_000, 0, 0, 0)), events])))
    playback.min_events = 5
    writer = JsonWriter(output := io.StringIO(), build_views(model.spec, ["a", "b"]))
    for _, predictions in playback:
        writer.write_predictions(predictions)
    writer.write_summary(playback)
    result = json.loads(output.getvalue())
    assert [row["label"] for row in result["predictions"]] == [None, None, None, int(expected_probabilities.argmax())]
    assert result["overall"]["confidence"] == pytest.approx(float(expected_probabilities.max()), abs=1e-5)


class AnySpikeHead(torch.nn.Module):
    """Predicts class 1 if the backbone emits any spike."""

    def forward(self, counts):
        spike_count = counts.flatten(1).sum(1)
        return torch.stack([torch.full_like(spike_count, 0.5), spike_count], 1)


@pytest.mark.parametrize("whole", [True, False])
def test_stream_accuracy_depends_on_reset(whole):
    overrides = {
        "neuron": {"model": "if", "threshold": 1.0},
        "backbone.layers.only.from": {"layer": "input", "delay": 0},
    }
    model = compile(make_data_spec(), overrides, head=AnySpikeHead())
    torch.nn.init.constant_(model.backbone.layers["only"].weight, 0.04)
    # A window of class 1 charges a neuron to 0.8: it fires only if its voltage carries over, in four windows of five.
    constant_rate_events = convert_rows_to_events(*((n * 1000 + 999, 5, 5, 1) for n in range(20)))
    samples = [(convert_rows_to_events(), 0)] * 10 + [(constant_rate_events, 1)] * 30
    split = load_data(model.spec, {"test": samples}).test
    assert stream_accuracy(model, split, reset=True, whole=whole) == 0.25
    assert stream_accuracy(model, split, reset=False, whole=whole) == pytest.approx(0.25 + 0.75 * 0.8, abs=0.08)


def test_animation_frames_contain_their_events(write_recording):
    model = compile(make_data_spec())
    buffer = io.BytesIO()
    animation = Animation(buffer, build_views(model.spec, ["a\nb", "µ" * 99]))
    recording = write_recording(convert_rows_to_events((2500, 15, 0, 1), (19_000, 0, 11, 0)))
    for chunk, predictions in Playback(model, recording):
        animation.add_chunk(chunk, predictions)
    animation.write_final_frame()
    gif, frames = Image.open(buffer), []
    for index in range(gif.n_frames):
        gif.seek(index)
        frames.append(np.asarray(gif.convert("RGB")).astype(int))
    assert [np.sign(frame[5, -5, 0] - frame[5, -5, 2]) for frame in frames] == [0, 1] + [0] * 8
    assert [np.sign(frame[235, 5, 0] - frame[235, 5, 2]) for frame in frames] == [0] * 9 + [-1]
    has_caption = [bool((frame[250:, :100] < 99).any()) for frame in frames]
    assert has_caption == [False] * 9 + [True]


@pytest.fixture(scope="module")
def run_directory(cli, root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run") / "shapes"
    cli("train", root / "specs" / "shapes.yaml", "--out", directory)
    return directory


def test_run_classifies_shape_stream(cli, run_directory, write_recording, tmp_path):
    rng, shape_names = np.random.default_rng(0), ["cross"] * 10 + ["disc"] * 10
    segments = [simulate_moving_shape(name, (32, 32), 60_000, rng) for name in shape_names]
    for index, segment in enumerate(segments):
        segment["t"] += index * 60_000
    path = write_recording(np.concatenate(segments)).name
    result = json.loads(cli("run", run_directory, path, "--json", "--gif", tmp_path / "a.gif").stdout)
    assert [row["time_ms"] for row in result["predictions"]] == list(range(60, 1201, 60))
    assert sum(row["class"] == name for row, name in zip(result["predictions"], shape_names, strict=True)) >= 16
    assert result["real_time_factor"] == pytest.approx(1.2 / result["seconds"])
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 200
    lines = cli("run", run_directory, path).stdout.splitlines()
    assert [line.split()[-1] for line in lines[1:21]] == [row["class"] for row in result["predictions"]]
    assert lines[-1].endswith("x real time")


def test_stream_accuracy_after_join_training(run_directory):
    model = runs.load(run_directory)
    assert stream_accuracy(model, load_data(model.spec).test) > 0.85


def test_larger_sensor_requires_fit(cli, run_directory, write_recording, tmp_path):
    path = write_recording(make_random_events(size=(100, 120))).name
    result = cli("run", run_directory, path, "--json", "--gif", tmp_path / "a.gif", ok=False)
    assert ("data.fit" in result.stderr, result.stdout, list(tmp_path.glob("*.gif"))) == (True, "", [])
    result = cli("run", run_directory, path, "--json", "--set", "data.fit=stretch")
    assert json.loads(result.stdout)["events_used"] == 200

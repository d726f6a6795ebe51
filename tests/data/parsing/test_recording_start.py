"""Every entry point starts a recording at the same time, and rejects a window that contains no events."""

import json

import numpy as np
import pytest

import hybridc
from hybridc.data import EventBatch, load_data, open_recording
from hybridc.data.batching.binning import BinnedRecording
from hybridc.errors import InputError
from hybridc.streaming import Playback
from support.event_files import convert_rows_to_events, make_data_spec, make_random_events
from support.tiny_training import DIRECTORY_SPEC, make_samples, write_dataset


def delay_events(events, delay_us):
    delayed_events = events.copy()
    delayed_events["t"] += delay_us
    return delayed_events


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("start")
    data_directory = write_dataset(directory / "data", sample_count=12)
    overrides = {"train.epochs": 1}
    return hybridc.train(DIRECTORY_SPEC, data_directory, directory / "run", overrides=overrides, backend="torch")


@pytest.mark.parametrize("delay_us", [30_000, 500_000, 2_000_000])
def test_loaded_and_saved_models_use_time_origin_of_run(cli, run, tmp_path, delay_us):
    ((events, _),) = make_samples(1)
    delayed_events, path = delay_events(events, delay_us), tmp_path / "delayed.npy"
    np.save(path, delayed_events)
    result = cli("run", run.path, path, "--json", "--backend", "torch")
    (expected,) = json.loads(result.stdout)["predictions"]
    loaded_model = hybridc.load(run, "torch")
    for model in loaded_model, hybridc.load(hybridc.save(loaded_model, tmp_path / "saved"), "torch"):
        batch = EventBatch.from_events([delayed_events], model.spec)
        assert len(batch.cells) == len(events)
        assert model(batch).softmax(-1)[0].tolist() == pytest.approx(expected["probabilities"], abs=1e-4)
        playback = Playback(model, open_recording(path))
        (prediction,) = [prediction for _, predictions in playback for prediction in predictions]
        assert (prediction.time_ms, prediction.label) == (expected["time_ms"], expected["label"])
        assert playback.min_events == run.manifest.min_events > 1


def test_stream_packet_keeps_timestamps(run):
    spec = hybridc.load(run, "torch").spec
    batch = EventBatch.from_events([convert_rows_to_events((41_000, 1, 1, 1))], spec, steps=11)
    assert np.diff(batch.offsets).tolist() == [0] * 10 + [1]


@pytest.mark.parametrize(
    ("events", "data", "message"),
    [
        (
            convert_rows_to_events((20_000, 1, 1, 1)),
            {},
            "from 0 to 20 ms contains none of its 1 events, at 20 to 20 ms",
        ),
        (convert_rows_to_events((5_000_000, 1, 1, 1)), {"time_origin": "zero"}, "data.time_origin=first_event"),
        (convert_rows_to_events((0, 1, 1, 1)), {"start_ms": 5}, "from 5 to 25 ms"),
        (convert_rows_to_events((0, 1, 1, 1)), {"fit": "crop", "sensor": [40, 40]}, "central 16x12 of 40x40"),
    ],
)
def test_from_events_rejects_empty_window(events, data, message):
    with pytest.raises(InputError, match=f"(?s)recording 1: .*{message}"):
        EventBatch.from_events([convert_rows_to_events(), events], make_data_spec(**data))
    assert not len(EventBatch.from_events([events], make_data_spec(**data, allow_empty_windows=True)).cells)


@pytest.mark.parametrize(
    ("data", "message"), [({"start_ms": 5}, "from 5 ms on"), ({"fit": "crop", "sensor": [40, 40]}, "central 16x12")]
)
def test_stream_without_usable_events_is_rejected(tmp_path, data, message):
    np.save(tmp_path / "early.npy", convert_rows_to_events((0, 1, 1, 1), (2000, 2, 1, 1)))
    with pytest.raises(InputError, match=f"early.npy: .*{message}"):
        list(BinnedRecording(open_recording(tmp_path / "early.npy"), make_data_spec(**data)))


def test_dataset_with_empty_window_is_rejected():
    source = {"test": [(delay_events(make_random_events(seed=i), 500_000 * (i == 3)), i % 2) for i in range(6)]}
    with pytest.raises(InputError, match=r"test sample 3: the window from 0 to 20 ms contains none of its 200 events"):
        _ = load_data(make_data_spec(), source).test
    assert load_data(make_data_spec(time_origin="first_event"), source).test.window_event_counts.min() == 200
    assert load_data(make_data_spec(allow_empty_windows=True), source).test.window_event_counts.min() == 0


def test_raster_starts_at_first_row(tmp_path):
    rasters = np.random.default_rng(0).poisson(0.3, (12, 20, 16))
    for index, raster in enumerate(rasters):
        (tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "data" / "ab"[index % 2] / f"{index}.npy", raster)
    spec = make_data_spec((1, 16), channels=1, path=tmp_path / "data", raster={"axes": "tx", "dt_ms": 1})
    overrides = {"train.epochs": 1, "head.stacks": []}
    model = hybridc.load(hybridc.train(spec, out=tmp_path / "run", overrides=overrides, backend="torch"), "torch")
    rasters[0, :12] = 0
    assert np.array_equal(EventBatch.from_events([rasters[0]], model.spec).to_dense()[0, :, 0, 0], rasters[0])

"""Hot pixels, bursts, outliers and sensor sizes are handled identically in training, `run` and `from_events`."""

import numpy as np
import pytest

from hybridc.data import EventBatch, load_data, open_recording, read_events
from hybridc.data.batching.binning import BinnedRecording
from hybridc.data.events import make_events
from hybridc.data.inspection.summary import iterate_split_notes
from hybridc.data.parsing.timestamps import sort_by_time
from hybridc.data.transforms.cleaning import Cleaner
from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from support.event_files import convert_rows_to_events, encode_dat, make_data_spec, make_random_events

SENSOR_SIZE = (34, 34)
SCENE = make_random_events(3000, SENSOR_SIZE, 300_000)
SCENE["t"][0] = 0


def merge_events(*parts):
    return sort_by_time(np.concatenate(parts))


def make_periodic_events(x, y, rate_hz, duration_us=300_000):
    t = np.arange(0, duration_us, 1e6 / rate_hz)
    return make_events(t, x, y, 1)


def get_dense_window(batch, steps):
    return batch.window(0, steps).to_dense()


def bin_with_all_entry_points(tmp_path, events, spec, header="% Version 2\n"):
    """Assert that a dataset, a stream and `from_events` produce the same first window.

    Returns:
        The dense window, the dataset's notes and the stream's notes.
    """
    path = tmp_path / "test" / "a" / "1.dat"
    path.parent.mkdir(parents=True)
    path.write_bytes(encode_dat(events, header))
    split = load_data(load_spec(spec, {"data.path": str(tmp_path)}), require_all_classes=False).test
    stream = BinnedRecording(open_recording(path), spec)
    batches = split.batch([0]), EventBatch.join(list(stream)), EventBatch.from_events([read_events(path)], spec)
    dataset_window, stream_window, direct_window = (get_dense_window(batch, spec.input.steps) for batch in batches)
    assert dataset_window.equal(stream_window) and dataset_window.equal(direct_window)
    return dataset_window, " ".join(iterate_split_notes(split)), " ".join(stream.list_notes())


def test_only_hot_pixels_are_removed(tmp_path):
    spec, hot_pixels = make_data_spec(SENSOR_SIZE, 30, 10), [(0, 0), (5, 9), (6, 9), (20, 33), (33, 7)]
    expected = get_dense_window(EventBatch.from_events([SCENE], spec), 30)
    assert expected.sum() == len(SCENE)
    for x, y in hot_pixels:
        expected[..., y, x] = 0
    noisy_events = merge_events(SCENE, *(make_periodic_events(x, y, 10_000) for x, y in hot_pixels))
    actual, dataset_notes, stream_notes = bin_with_all_entry_points(tmp_path, noisy_events, spec)
    assert actual.equal(expected)
    assert "up to 5 in each of 1 recording" in dataset_notes
    assert "5 hot pixels" in stream_notes
    version_1_spec = load_spec({"version": 1, **spec.model_dump(include={"input", "backbone", "task"}, by_alias=True)})
    assert len(EventBatch.from_events([noisy_events], version_1_spec).cells) == len(noisy_events)


def test_only_burst_is_removed(tmp_path):
    spec, burst = make_data_spec(SENSOR_SIZE, 30, 10), make_random_events(200_000, SENSOR_SIZE, 20_000, seed=1)
    burst["t"] += 90_000
    expected = get_dense_window(EventBatch.from_events([SCENE], spec), 30)
    actual, dataset_notes, stream_notes = bin_with_all_entry_points(tmp_path, merge_events(SCENE, burst), spec)
    assert actual[:, :9].equal(expected[:, :9]) and actual[:, 11:].equal(expected[:, 11:]) and not actual[:, 9:11].any()
    assert "Bursts: removed 200," in dataset_notes
    assert "in bursts" in stream_notes


@pytest.mark.parametrize(
    "events",
    [
        merge_events(
            make_random_events(3000, (1, 700), 300_000),
            *(make_periodic_events(x, 0, 20_000) for x in range(0, 700, 50)),
        ),
        merge_events(make_random_events(500, (8, 8), 300_000), make_periodic_events(3, 3, 5000)),
        merge_events(*(make_periodic_events(x, x, 2000) for x in range(0, 32, 4))),
        merge_events(SCENE, *(make_periodic_events(x, y, 1000) for x in range(9, 12) for y in range(9, 12))),
        make_events(np.arange(9).repeat(34 * 34) * 33_000, *np.indices((9, *SENSOR_SIZE))[1:].reshape(2, -1), 1),
    ],
    ids=["audio", "touch", "high-rate taxels", "blinking light", "video frames"],
)
def test_high_rate_signals_are_preserved(events):
    assert np.array_equal(np.concatenate(list(Cleaner().clean([events]))), events)


def test_cleaning_is_independent_of_chunking():
    events = merge_events(SCENE, make_periodic_events(4, 4, 2000), make_random_events(9000, SENSOR_SIZE, 2000, seed=2))
    expected, actual = (np.concatenate(list(Cleaner().clean(np.array_split(events, count)))) for count in (1, 37))
    assert np.array_equal(expected, actual) and 2900 < len(expected) < 3000


@pytest.mark.parametrize("data", [{}, {"fit": "stretch", "sensor": (34, 34)}, {"fit": "crop", "sensor": (34, 34)}])
def test_outlier_is_dropped_and_counted(tmp_path, data):
    spec = make_data_spec(SENSOR_SIZE, 30, 10, **data)
    events = merge_events(SCENE, convert_rows_to_events((500, 1308, 2, 1)))
    actual, dataset_notes, stream_notes = bin_with_all_entry_points(tmp_path, events, spec)
    assert actual.equal(get_dense_window(EventBatch.from_events([SCENE], spec), 30))
    assert "Dropped 1 stray event " in dataset_notes
    assert "Dropped 1 stray" in stream_notes
    with pytest.raises(HybridcError, match="outside 34x34"):
        EventBatch.from_events([merge_events(SCENE, make_periodic_events(34, 0, 100))], spec)


def test_stretch_uses_file_sensor_size(tmp_path):
    spec = make_data_spec((36, 64), fit="stretch", sensor=[1000, 2000])
    events = convert_rows_to_events((10, 330, 190, 1))
    header = "% Version 2\n% Width 1280\n% Height 720\n"
    actual, dataset_notes, stream_notes = bin_with_all_entry_points(tmp_path, events, spec, header)
    assert actual.nonzero()[:, 3:].tolist() == [[9, 16]]
    assert dataset_notes == stream_notes == ""
    first_event = read_events(tmp_path / "test/a/1.dat")[:1]
    assert EventBatch.from_events([first_event], make_data_spec((36, 64), fit="stretch")).to_dense().equal(actual)


def test_smaller_undeclared_sensor_is_reported(tmp_path):
    spec = make_data_spec(SENSOR_SIZE, fit="stretch", sensor=[260, 346])
    _, dataset_notes, stream_notes = bin_with_all_entry_points(tmp_path, SCENE, spec)
    assert "(34x34)" in dataset_notes
    assert "data.sensor=[34,34]" in stream_notes


def test_recording_within_one_step_is_rejected(tmp_path):
    events = make_random_events(3000, SENSOR_SIZE, 300)
    with pytest.raises(HybridcError, match=r"1.dat: all its 3,000 events fall within 299 µs.*\n.*data.time_unit"):
        bin_with_all_entry_points(tmp_path, events, make_data_spec(SENSOR_SIZE))
    with pytest.raises(HybridcError, match="one step of 1 ms"):
        list(BinnedRecording(open_recording(tmp_path / "test/a/1.dat"), make_data_spec(SENSOR_SIZE)))

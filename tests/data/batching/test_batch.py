"""`EventBatch`: binning, fitting, slicing and validation."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridc.data import EventBatch
from hybridc.errors import HybridcError
from support.event_files import convert_rows_to_events, make_data_spec, make_random_events


def get_event_indices(events, spec, **options):
    """Return the (step, channel, y, x) of each event."""
    dense = EventBatch.from_events([events], spec, **options).to_dense()[0].numpy()
    return [tuple(index) for index in np.argwhere(dense).tolist() for _ in range(int(dense[tuple(index)]))]


def test_bins_start_at_sample_origin():
    events = convert_rows_to_events((100_000, 0, 0, 1), (900_000, 1, 0, 0))
    assert get_event_indices(events, make_data_spec(steps=5, dt_ms=200)) == [(0, 1, 0, 0), (4, 0, 0, 1)]
    assert get_event_indices(events[1:], make_data_spec(steps=5, dt_ms=200)) == [(4, 0, 0, 1)]


@pytest.mark.parametrize(
    ("times_us", "expected_steps"),
    [([], []), ([0], [0]), ([999, 1000], [0, 1]), ([5, 5], [0, 0]), ([19_999, 20_000], [19])],
)
def test_events_at_step_boundaries(times_us, expected_steps):
    events = convert_rows_to_events(*((t, 1, 1, 1) for t in times_us))
    assert [index[0] for index in get_event_indices(events, make_data_spec())] == expected_steps


def test_step_boundaries_with_inexact_float_duration():
    events = convert_rows_to_events(*((t, 0, 0, 0) for k in range(1, 20) for t in (k * 70 - 1, k * 70)))
    assert [index[0] for index in get_event_indices(events, make_data_spec(dt_ms=0.07))] == (events["t"] // 70).tolist()


@pytest.mark.parametrize(("off_value", "on_value", "dtype"), [(0, 1, "u1"), (-1, 1, "i1"), (False, True, "?")])
def test_axes_and_polarity_encodings(off_value, on_value, dtype):
    rows = [(4, 0, 0, on_value), (0, 2, 1000, off_value)]
    events = np.array(rows, [("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", dtype)])
    assert get_event_indices(events, make_data_spec(size=(3, 5))) == [(0, 1, 0, 4), (1, 0, 2, 0)]


def test_stretch_preserves_polarity_and_counts():
    events = convert_rows_to_events((0, 30, 0, 1), (0, 31, 1, 0), (0, 31, 1, 1), (0, 0, 23, 0))
    spec = make_data_spec(fit="stretch", sensor=[24, 32])
    assert get_event_indices(events, spec) == [(0, 0, 0, 15), (0, 0, 11, 0), (0, 1, 0, 15), (0, 1, 0, 15)]


def test_crop_keeps_center():
    events = convert_rows_to_events((0, 1, 5, 1), (0, 2, 1, 1), (0, 17, 12, 1), (0, 18, 5, 1))
    assert get_event_indices(events, make_data_spec(fit="crop", sensor=[14, 20])) == [(0, 1, 0, 0), (0, 1, 11, 15)]


@pytest.mark.parametrize("data", [{}, {"fit": "stretch", "sensor": [12, 16]}, {"sensor": [8, 8]}])
def test_events_outside_sensor_are_rejected(data):
    recordings = [convert_rows_to_events(), convert_rows_to_events((0, 16, 0, 1))]
    with pytest.raises(HybridcError, match=r"recording 1: events reach x = 16"):
        EventBatch.from_events(recordings, make_data_spec(**data))


def test_single_channel_merges_polarities():
    events = convert_rows_to_events((0, 1, 2, 0), (0, 1, 2, 1))
    assert get_event_indices(events, make_data_spec(channels=1)) == [(0, 0, 2, 1)] * 2


def test_clock_offset_and_order_do_not_change_bins():
    events = make_random_events()
    events["t"] -= events["t"][0]
    shifted_events = events[::-1].copy()
    shifted_events["t"] += 1_700_000_000_000_000
    assert get_event_indices(shifted_events, make_data_spec()) == get_event_indices(events, make_data_spec())
    assert shifted_events["t"][0] > shifted_events["t"][-1], "the input array must not be modified"
    assert get_event_indices(shifted_events, make_data_spec(time_origin="zero", allow_empty_windows=True)) == []


def test_start_ms_shifts_window():
    events = convert_rows_to_events((4999, 0, 0, 0), (6000, 1, 0, 0))
    assert get_event_indices(events, make_data_spec(start_ms=5), steps=3) == [(1, 0, 0, 1)]


@given(st.integers(0, 99), st.integers(0, 7), st.integers(0, 9))
def test_slicing_matches_dense_tensor(seed, start, stop):
    dense = np.random.default_rng(seed).poisson(0.3, (3, 7, 2, 3, 5))
    batch = EventBatch.from_dense(dense)
    assert np.array_equal(batch.to_dense(), dense)
    assert np.array_equal(batch.window(start, stop).to_dense(), dense[:, start:stop])
    assert np.array_equal(batch.select([2, 0, 2]).to_dense(), dense[[2, 0, 2]])
    assert np.array_equal(EventBatch.join([batch.window(0, start), batch.window(start, 7)]).to_dense(), dense)


@pytest.mark.parametrize(
    ("cells", "offsets"),
    [
        ([8], [0, 1, 1]),
        ([-1], [0, 1, 1]),
        ([1 << 32], [0, 1, 1]),
        ([0.5], [0, 1, 1]),
        ([0], [0, 1]),
        ([0], [0, 2, 1]),
        ([0], [0, 1, 2]),
        ([0], [1, 1, 1]),
    ],
)
def test_out_of_bounds_batch_is_rejected(cells, offsets):
    with pytest.raises(HybridcError):
        EventBatch(np.array(cells), np.array(offsets), (1, 2, 2, 2, 2))


def test_batch_is_immutable():
    cells = np.array([3], np.int32)
    batch = EventBatch(cells, np.array([0, 1]), (1, 1, 1, 2, 2))
    cells[0] = 99
    assert batch.cells[0] == 3
    for instance in batch, pickle.loads(pickle.dumps(batch)):
        with pytest.raises(ValueError, match="read-only"):
            instance.cells[0] = 99


@pytest.mark.parametrize("value", [0.5, -1, np.nan, np.inf])
def test_from_dense_rejects_analog_values(value):
    with pytest.raises(HybridcError, match="non-negative integers"):
        EventBatch.from_dense(np.full((1, 1, 1, 1, 1), value))


def test_from_events_requires_list_of_recordings():
    with pytest.raises(HybridcError, match=r"from_events\(\[events\]"):
        EventBatch.from_events(make_random_events(), make_data_spec())


def test_data_does_not_import_torch():
    code = "import sys, hybridc.data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

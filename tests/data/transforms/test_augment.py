"""The augmentations of `data.augment`."""

import numpy as np
import pytest

from hybridc.data import load_data
from support.event_files import convert_rows_to_events, make_data_spec, make_random_events

ALL_AUGMENTATIONS = {
    **dict.fromkeys(["flip", "flip_vertical", "invert", "random_window"], True),
    **dict.fromkeys(["zoom", "cutout", "drop", "speed", "join"], 0.6),
    "shift": 5,
    "time_shift_ms": 9,
}


def make_split(recordings, **data):
    """Return a split with each recording in class 0, followed by each in class 1."""
    samples = [(events, label) for label in (0, 1) for events in recordings]
    return load_data(make_data_spec(sensor=[12, 16], **data), {"test": samples}).test


def generate_augmented_samples(events, sample_count=300, **augment):
    split = make_split([events], augment=augment)
    return split.batch([0] * sample_count, np.random.default_rng(0)).to_dense().numpy()


def test_augmentation_is_disabled_by_default_and_without_generator():
    expected = make_split([make_random_events()]).batch([0]).to_dense()
    assert (generate_augmented_samples(make_random_events()) == expected.numpy()).all()
    assert make_split([make_random_events()], augment=ALL_AUGMENTATIONS).batch([0]).to_dense().equal(expected)


@pytest.mark.parametrize(
    ("augment", "expected"),
    [
        ({"flip": True}, {(5, 1, 2, 3), (5, 1, 2, 12)}),
        ({"flip_vertical": True}, {(5, 1, 2, 3), (5, 1, 9, 3)}),
        ({"invert": True}, {(5, 1, 2, 3), (5, 0, 2, 3)}),
        ({"shift": 1}, {(5, 1, y, x) for y in (1, 2, 3) for x in (2, 3, 4)}),
        ({"zoom": 0.2}, {(5, 1, y, x) for y in (1, 2, 3) for x in (2, 3, 4)}),
        ({"time_shift_ms": 2}, {(step, 1, 2, 3) for step in range(3, 8)}),
        ({"speed": 0.2}, {(step, 1, 2, 3) for step in range(4, 7)}),
    ],
)
def test_augmented_event_positions(augment, expected):
    dense = generate_augmented_samples(convert_rows_to_events((5500, 3, 2, 1)), **augment)
    assert dense.sum() == len(dense)
    assert set(map(tuple, np.argwhere(dense.sum(0)).tolist())) == expected


def test_events_shifted_outside_sensor_are_dropped():
    counts = generate_augmented_samples(convert_rows_to_events((0, 15, 0, 0)), shift=1).sum((0, 1))
    assert np.argwhere(counts).tolist() == [[0, y, x] for y in (0, 1) for x in (14, 15)]
    assert counts.sum() == pytest.approx(300 * 4 / 9, rel=0.2)


def test_cutout_removes_one_rectangle():
    events = convert_rows_to_events(*((0, x, y, 1) for x in range(16) for y in range(12)))
    is_removed = generate_augmented_samples(events, cutout=0.5)[:, 0, 1] == 0
    assert (is_removed == is_removed.any(2)[:, :, None] & is_removed.any(1)[:, None, :]).all()
    assert (is_removed.any(2).sum(1).max(), is_removed.any(1).sum(1).max()) == (6, 8)


def test_drop_fraction_varies_by_sample():
    events = make_random_events(5000)
    dense = generate_augmented_samples(events, drop=0.5)
    assert (dense <= generate_augmented_samples(events, 1)).all()
    assert np.quantile(dense.sum((1, 2, 3, 4)) / 5000, [0, 0.5, 1]) == pytest.approx([0.5, 0.75, 1], abs=0.04)


def make_periodic_events(duration_ms, y):
    """Return one event at the end of each millisecond, with x = millisecond // 10."""
    return convert_rows_to_events(*((n * 1000 + 999, n // 10, y, 0) for n in range(duration_ms)))


def test_random_windows_stay_within_recording():
    dense = generate_augmented_samples(make_periodic_events(60, 0), random_window=True)
    assert (dense.sum((2, 3, 4)) == 1).all()
    assert (dense.sum((0, 1, 2, 3))[:6] > 0).all()


def test_joined_windows_continue_in_same_class():
    samples = [(make_periodic_events(30, y), y // 2) for y in range(4)]
    split = load_data(make_data_spec(augment={"join": 1}), {"test": samples}).test
    dense = split.batch([2] * 200, np.random.default_rng(0)).to_dense().numpy()
    assert (dense.sum((2, 3, 4)) == 1).all(), "joined recordings must have no gap or overlap"
    rows, columns = dense.sum((2, 4)).argmax(-1), dense.sum((2, 3)).argmax(-1)
    assert (set(rows[:, 0]), set(rows[:, -1]), set(columns[:, 0])) == ({2}, {2, 3}, {0, 1, 2})
    assert set(np.diff(columns).flat) == {0, 1, -2}


def test_planned_stream_concatenates_recordings():
    split = make_split([make_periodic_events(30, 0), make_periodic_events(45, 1), make_periodic_events(25, 2)])
    dense = split.render_windows(split.plan_stream([0, 1, 2], offset=0.5)).to_dense().flatten(0, 1)
    expected = [[y, n // 10] for y, length in enumerate((30, 45, 25)) for n in range(length)][15:95]
    assert dense.nonzero()[:, 2:].tolist() == expected


@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
def test_combined_augmentations_are_seeded(fit):
    recordings = [make_random_events(duration_us=50_000), convert_rows_to_events(), make_random_events(3)]
    split = make_split(recordings, fit=fit, augment=ALL_AUGMENTATIONS)
    first_batch, same_seed_batch, other_seed_batch = (
        split.batch([0, 1, 2] * 30, np.random.default_rng(seed)).to_dense() for seed in (1, 1, 2)
    )
    assert first_batch.equal(same_seed_batch)
    assert not first_batch.equal(other_seed_batch)
    assert len(split.batch([], np.random.default_rng(0))) == 0

"""Cleaning keeps signal that resembles noise, and removes injected noise, also after resampling."""

import numpy as np
import pytest

from benchmarks.cleaning import clean_events, crop_events, downsample_events, rescale_events, round_to_frames
from hybridc.data import EventBatch, load_data, read_events
from hybridc.data.events import make_events
from hybridc.data.parsing.timestamps import sort_by_time
from hybridc.data.transforms.cleaning import Cleaner, structure_rule
from support.event_files import make_data_spec, make_random_events

SIZE = (40, 40)
DURATION_US = 300_000


def merge_events(*parts):
    return sort_by_time(np.concatenate(parts))


def generate_uniform_events(count, start_us, duration_us, size=SIZE, seed=1):
    events = make_random_events(count, size, duration_us, seed)
    events["t"] += start_us
    return events


def generate_pixel_events(times, polarities=1, x=30, y=5):
    return make_events(np.asarray(times), x, y, polarities)


def generate_scene(duration_us=DURATION_US):
    """Return the events of a bar that crosses the lower half of the sensor every 300 ms, over background noise."""
    bar = generate_uniform_events(duration_us // 50, 0, duration_us, (20, 3), seed=2)
    bar["x"] += bar["t"] % DURATION_US * 37 // DURATION_US
    bar["y"] += 20
    return merge_events(bar, generate_uniform_events(duration_us // 500, 0, duration_us, seed=3))


def generate_led_events(frequency_hz, events_per_edge):
    edge_times = np.arange(0, DURATION_US - 100, 500_000 // frequency_hz)
    times = (edge_times[:, None] + 20 * np.arange(events_per_edge)).ravel()
    return generate_pixel_events(times, np.arange(len(times)) // events_per_edge % 2)


def generate_tonic_array():
    """Return the events of independent channels with log-normal rates, as in a tactile array."""
    rng = np.random.default_rng(0)
    y, x = np.divmod(np.arange(1600).repeat(rng.poisson(rng.lognormal(2, 1.5, 1600))), 40)
    return sort_by_time(make_events(rng.integers(DURATION_US, size=len(x)), x, y, 1))


def generate_burst(**field_transforms):
    """Return a uniform burst in which each named field is replaced by the result of its function."""
    events = generate_uniform_events(50_000, 100_000, 20_000)
    for name, transform in field_transforms.items():
        events[name] = transform(events)
    return events


def generate_flash(side=40, events_per_pixel=30):
    y, x = np.divmod(np.arange(side * side).repeat(events_per_pixel), side)
    rng = np.random.default_rng(0)
    return make_events(rng.integers(100_000, 110_000, len(x)), x, y, rng.integers(2, size=len(x)))


SIGNALS = {
    "unipolar pulses": lambda: generate_pixel_events(generate_led_events(25, 20)["t"]),
    "pixel onset": lambda: generate_pixel_events(np.arange(150_000, DURATION_US, 100)),
    "tonic pixel with transient": lambda: generate_pixel_events([*range(0, DURATION_US, 1500), *range(9000, 9900)]),
    "small stationary object": lambda: generate_uniform_events(5000, 0, DURATION_US, (2, 2)),
    "object at sensor border": lambda: generate_pixel_events(np.arange(0, DURATION_US, 3000), x=0),
    "two-pixel object": lambda: generate_pixel_events(np.arange(0, DURATION_US, 1500), x=np.arange(200) % 2 + 30),
    "sustained onset": lambda: generate_uniform_events(100_000, 180_000, 120_000),
    "patch onset": lambda: generate_uniform_events(50_000, 100_000, 20_000, (30, 30)),
    "grating onset": lambda: generate_burst(x=lambda events: events["x"] // 2 * 2),
    "contrast reversal": lambda: generate_burst(p=lambda events: events["x"] // 5 % 2),
    "fast edge": lambda: generate_burst(x=lambda events: (events["t"] - 100_000) // 500),
    "illumination change": lambda: generate_burst(p=lambda events: events["t"] < 110_000)[::3],
    "silhouette": lambda: generate_burst(x=lambda events: events["x"] + 5 * (events["x"] + events["y"] < 5)),
    "flash": generate_flash,
    "rescaled flash": lambda: rescale_events(generate_flash(300, 1), 40),
    "tonic array": generate_tonic_array,
}
VARIANTS = {
    "original": lambda events: events,
    "downsampled": lambda events: downsample_events(events, 2),
    "cropped": lambda events: crop_events(events, 16, 2, 24, 30),
    "frames": lambda events: round_to_frames(events, 33_000),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_noise_like_signal_is_preserved(name):
    events = merge_events(generate_scene(), SIGNALS[name]())
    assert np.array_equal(clean_events(events)[0], events)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("frequency_hz", "events_per_edge"), [(10, 30), (50, 5), (170, 3), (1000, 1)])
def test_blinking_pixel_is_preserved(variant, frequency_hz, events_per_edge):
    events = VARIANTS[variant](merge_events(generate_scene(), generate_led_events(frequency_hz, events_per_edge)))
    assert np.array_equal(clean_events(events)[0], events)


@pytest.mark.parametrize("size", [(1, 700), (4, 4)])
def test_broadband_transient_on_small_sensor_is_preserved(size):
    background = generate_uniform_events(3000, 0, DURATION_US, size)
    events = merge_events(background, generate_uniform_events(50_000, 90_000, 5000, size))
    assert np.array_equal(clean_events(events)[0], events)


@pytest.mark.parametrize("frame_us", [1, 33_000, DURATION_US])
def test_constant_high_rate_is_preserved(frame_us):
    events = round_to_frames(generate_uniform_events(300_000, 0, DURATION_US), frame_us)
    assert np.array_equal(clean_events(events)[0], events)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("polarity_count", [1, 2])
def test_injected_noise_is_removed(variant, polarity_count):
    transform, rng = VARIANTS[variant], np.random.default_rng(0)
    hot_events = generate_pixel_events(rng.integers(DURATION_US, size=600), rng.integers(polarity_count, size=600))
    burst = generate_uniform_events(200_000, 100_400, 20_000)
    burst["p"] %= polarity_count
    scene, hot_events, burst = map(transform, (generate_scene(), hot_events, burst))
    actual, cleaner = clean_events(merge_events(scene, hot_events, burst))
    is_hot = (scene["x"] == hot_events["x"][0]) & (scene["y"] == hot_events["y"][0])
    expected = scene[~is_hot & ((scene["t"] < burst["t"][0] - 1000) | (scene["t"] > burst["t"][-1] + 1000))]
    assert np.isin(expected, actual).all() and np.isin(actual, scene).all()
    assert len(cleaner.hot_pixels) == 1 and cleaner.burst_event_count >= len(burst)


@pytest.mark.parametrize("max_segment_events", [structure_rule.MAX_SEGMENT_EVENTS, 5000])
def test_chunked_cleaning_matches_single_pass_across_segments(monkeypatch, max_segment_events):
    monkeypatch.setattr(structure_rule, "MAX_SEGMENT_EVENTS", max_segment_events)
    scene = generate_scene(3_200_000)
    # The burst and the plateau each span a segment boundary.
    burst = generate_uniform_events(50_000, 990_000, 20_000)
    plateau = generate_uniform_events(100_000, 1_950_000, 300_000)
    events = merge_events(scene, burst, plateau, generate_pixel_events(np.arange(0, 3_200_000, 200)))
    expected, cleaner = clean_events(events)
    assert len(burst) <= cleaner.burst_event_count < len(burst) + 1000 and len(cleaner.hot_pixels) == 1
    for chunk_count in 2, 7, 400:
        assert np.array_equal(np.concatenate(list(Cleaner().clean(np.array_split(events, chunk_count)))), expected)


def test_single_step_count_rasters_are_preserved(tmp_path):
    rasters = np.random.default_rng(0).poisson(4, (20, 1, 2, 34, 34))
    for index, raster in enumerate(rasters):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        np.save(tmp_path / "ab"[index % 2] / f"{index}.npy", raster)
    data = load_data(make_data_spec((34, 34), 2, 300, path=tmp_path, raster={"axes": "tpyx", "dt_ms": 300}))
    assert sum(split.window_event_counts.sum() for split in (data.train, data.validation, data.test)) == rasters.sum()


@pytest.mark.parametrize(
    ("name", "transform", "min_retained_fraction"),
    [
        ("formats/evt2.raw", lambda events: downsample_events(events, 10), 0.997),  # The removed events are hot pixels.
        ("formats/evt3.raw", lambda events: downsample_events(events, 10), 1),
        ("formats/dvs.es", lambda events: rescale_events(events, 32), 1),
        ("formats/evt2.raw", lambda events: crop_events(events, 512, 448, 32, 32), 1),
        ("nmnist/Test/0/00004.bin", lambda events: round_to_frames(events, 1_000_000), 1),
        ("formats/sample.aedat4", lambda events: round_to_frames(rescale_events(events, 32), 33_000), 0.96),
        ("ncars/n-cars_test/background/obj_002101_td.dat", lambda events: downsample_events(events, 10), 1),
    ],
)
def test_resampled_real_recordings_keep_signal(real_data, name, transform, min_retained_fraction):
    events = transform(read_events(real_data / name))
    spec = make_data_spec((128, 128), 10, 110, time_origin="first_event")
    assert len(EventBatch.from_events([events], spec).cells) >= min_retained_fraction * len(events)

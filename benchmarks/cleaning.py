"""Surveys what cleaning removes from real recordings and their variants, and how much injected noise it removes.

python -m benchmarks.cleaning DATASET_OR_FILE ... [--limit N] [--pictures DIRECTORY]
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from hybridc.data import read_events
from hybridc.data.events import compute_extent, join_events, make_events
from hybridc.data.formats import READERS
from hybridc.data.parsing.timestamps import sort_by_time
from hybridc.data.transforms.cleaning import Cleaner
from hybridc.data.transforms.cleaning.common import compute_pixel_ids

FRAME_US = 33_000
HOT_PIXEL_COUNT, HOT_RATE_HZ = 5, 10_000
BURST_EVENTS, BURST_US = 200_000, 20_000
PICTURE_ROWS = 2  # for each source and variant: the recordings that lose the largest fraction
Variant = Callable[[np.ndarray], np.ndarray]


def downsample_events(events: np.ndarray, factor: int) -> np.ndarray:
    return make_events(events["t"], events["x"] // factor, events["y"] // factor, events["p"])


def rescale_events(events: np.ndarray, side: int) -> np.ndarray:
    """Shrink each axis that is longer than `side` to that length, in general by a fractional factor."""
    y, x = (
        events[axis].astype(np.int32) * side // max(length, side)
        for axis, length in zip("yx", compute_extent(events), strict=True)
    )
    return make_events(events["t"], x, y, events["p"])


def round_to_frames(events: np.ndarray, frame_us: int) -> np.ndarray:
    return make_events(events["t"] // frame_us * frame_us, events["x"], events["y"], events["p"])


def crop_events(events: np.ndarray, left: int, top: int, width: int, height: int) -> np.ndarray:
    x, y = events["x"] - left, events["y"] - top
    return make_events(events["t"], x, y, events["p"])[(x >= 0) & (x < width) & (y >= 0) & (y < height)]


def crop_half(events: np.ndarray, offset: float) -> np.ndarray:
    """Keep half of each side, from `offset` times that side."""
    height, width = compute_extent(events)
    return crop_events(events, int(offset * width), int(offset * height), (width + 1) // 2, (height + 1) // 2)


def crop_densest(events: np.ndarray, side: int) -> np.ndarray:
    """Keep the tile of `side` x `side` pixels with the most events."""
    columns, rows = events["x"] // side, events["y"] // side
    column_count = int(columns.max()) + 1
    row, column = divmod(int(np.bincount(rows.astype(np.int64) * column_count + columns).argmax()), column_count)
    return crop_events(events, column * side, row * side, side, side)


VARIANTS: dict[str, Variant] = {
    "original": np.asarray,
    "2x": partial(downsample_events, factor=2),
    "10x": partial(downsample_events, factor=10),
    "32x32": partial(rescale_events, side=32),
    "center": partial(crop_half, offset=0.25),
    "corner": partial(crop_half, offset=0.5),
    "densest": partial(crop_densest, side=32),
    "frames": partial(round_to_frames, frame_us=FRAME_US),
    "32x32 frames": lambda events: round_to_frames(rescale_events(events, 32), FRAME_US),
}


def clean_events(events: np.ndarray) -> tuple[np.ndarray, Cleaner]:
    cleaner = Cleaner()
    return join_events(list(cleaner.clean([events]))), cleaner


def count_composite_pixels(original_events: np.ndarray, variant_events: np.ndarray, hot_pixels: set[int]) -> int:
    """Count the `hot_pixels` of `variant_events` in which no pixel of `original_events` has half of the events.

    A defect is one pixel of the sensor, so these are probably signal.
    """
    if not hot_pixels or len(variant_events) != len(original_events):
        return 0
    original_ids, variant_ids = compute_pixel_ids(original_events), compute_pixel_ids(variant_events)
    sources = (np.unique_counts(original_ids[variant_ids == pixel_id]).counts for pixel_id in hot_pixels)
    return sum(2 * int(counts.max()) < int(counts.sum()) for counts in sources)


def generate_noise(events: np.ndarray, span_us: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return hot pixels and a burst, each with random times and polarities, for the sensor that `events` span."""
    height, width = compute_extent(events)
    count = HOT_PIXEL_COUNT * HOT_RATE_HZ * span_us // 1_000_000
    y, x = np.divmod(rng.choice(rng.integers(height * width, size=HOT_PIXEL_COUNT), count), width)
    hot_events = make_events(rng.integers(span_us, size=count), x, y, rng.integers(2, size=count))
    t, x, y, p = (rng.integers(limit, size=BURST_EVENTS) for limit in (BURST_US, width, height, 2))
    return {"hot": hot_events, "burst": make_events(span_us * 2 // 5 + t, x, y, p)}


def measure_injections(events: np.ndarray, has_frames: bool, rng: np.random.Generator) -> Counter[str]:
    """Count the injected events of each kind, and the resulting increase in the cleaned recording's length."""
    totals: Counter[str] = Counter()
    cleaned_count = len(clean_events(events)[0])
    span_us = int(events["t"][-1]) + (FRAME_US if has_frames else 1)
    for kind, noise in generate_noise(events, span_us, rng).items():
        noisy_events = sort_by_time(join_events([events, round_to_frames(noise, FRAME_US) if has_frames else noise]))
        totals[f"{kind} injected"] = len(noise)
        totals[f"{kind} remaining"] = max(0, len(clean_events(noisy_events)[0]) - cleaned_count)
    return totals


def list_recordings(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    return sorted(path for path in source.rglob("*") if path.suffix in READERS.keys() - {".txt", ".csv"})


def select_evenly(paths: list[Path], limit: int) -> set[Path]:
    return {paths[index] for index in np.linspace(0, len(paths) - 1, min(limit, len(paths))).astype(int)}


def read_variants(path: Path, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    events = np.asarray(read_events(path))
    events["t"] -= events["t"][:1]
    for name in names if len(events) else ():
        if len(variant_events := VARIANTS[name](events)):
            yield name, variant_events


def draw_removals(rows: list[tuple[str, Path]], output_path: Path) -> None:
    """Draw for each (variant, recording) all events, the kept events, and the times of each removed pixel's events."""
    figure = Figure(figsize=(16, 2.2 * ((len(rows) + 1) // 2)), layout="constrained")
    axes = figure.subplots((len(rows) + 1) // 2, 6, squeeze=False).reshape(-1, 3)
    for (all_axes, cleaned_axes, raster_axes), (name, path) in zip(axes, rows, strict=False):
        ((_, events),) = read_variants(path, [name])
        cleaned_events, cleaner = clean_events(events)
        size, norm = compute_extent(events), LogNorm()
        for image_axes, subset in (all_axes, events), (cleaned_axes, cleaned_events):
            image_axes.imshow(
                np.histogram2d(subset["y"], subset["x"], size, [(0, side) for side in size])[0], norm=norm
            )
        hot_pixels, pixel_ids = sorted(cleaner.hot_pixels), compute_pixel_ids(events)
        is_hot = np.isin(pixel_ids, hot_pixels)
        hot_events, raster_rows = events[is_hot], np.searchsorted(hot_pixels, pixel_ids[is_hot])
        markers = hot_events[np.unique(raster_rows, return_index=True)[1]]
        all_axes.scatter(markers["x"], markers["y"], 40, "none", edgecolors="red", linewidths=0.5)
        raster_axes.scatter(
            hot_events["t"] / 1000,
            raster_rows + 0.3 * hot_events["p"],
            6,
            hot_events["p"],
            marker="|",
            cmap="coolwarm",
            vmin=0,
            vmax=1,
        )
        raster_axes.set_xlim(0, events["t"][-1] / 1000 + 1)
        all_axes.set_title(f"{path.name}, {name}", fontsize=8)
        cleaned_axes.set_title(f"kept {len(cleaned_events):,} of {len(events):,}", fontsize=8)
        raster_axes.set_title(f"hot pixels by ms; {cleaner.burst_event_count:,} in bursts", fontsize=8)
    figure.savefig(output_path, dpi=100)


def format_row(source: Path, name: str, totals: Counter[str]) -> str:
    cells = [
        source.name,
        name,
        *(f"{totals[key]:,}" for key in ("recordings", "events", "changed", "hot", "composite", "burst")),
    ]
    for kind in "hot", "burst":
        injected_count = totals[f"{kind} injected"]
        cells.append(f"{max(0, 1 - totals[f'{kind} remaining'] / injected_count):.1%}" if injected_count else "")
    return f"| {' | '.join(cells)} |"


def main(
    sources: Annotated[list[Path], typer.Argument(exists=True, help="Recordings, or directories of recordings.")],
    limit: Annotated[int, typer.Option(help="The number of recordings of a source to make variants of.")] = 1000,
    inject: Annotated[int, typer.Option(help="The number of recordings of a source to inject noise into.")] = 10,
    pictures: Annotated[Path | None, typer.Option(help="A directory for pictures of the largest removals.")] = None,
) -> None:
    """Print a Markdown table with a row for each source and variant. The variant `original` covers all recordings."""
    columns = (
        "source, variant, recordings, events, changed recordings, removed as hot, composite pixels, removed as bursts"
    )
    print(f"| {columns.replace(',', ' |')} | injected hot pixels removed | injected burst removed |\n{'|---' * 10}|")
    for source in sources:
        paths, rng = list_recordings(source), np.random.default_rng(0)
        variant_paths, injection_paths = select_evenly(paths, limit), select_evenly(paths, inject)
        totals: dict[str, Counter[str]] = {name: Counter() for name in VARIANTS}
        removed_fractions = defaultdict(list)
        for path in paths:
            for name, events in read_variants(
                path, list(VARIANTS) if path in variant_paths or path in injection_paths else ["original"]
            ):
                if name == "original":
                    original_events = events
                cleaned_events, cleaner = clean_events(events)
                totals[name]["composite"] += count_composite_pixels(original_events, events, cleaner.hot_pixels)
                totals[name].update(
                    recordings=1, events=len(events), hot=cleaner.hot_event_count, burst=cleaner.burst_event_count
                )
                if len(cleaned_events) < len(events):
                    totals[name]["changed"] += 1
                    removed_fractions[name].append((1 - len(cleaned_events) / len(events), path))
                if path in injection_paths:
                    totals[name].update(measure_injections(events, "frames" in name, rng))
        print(*(format_row(source, name, row) for name, row in totals.items()), sep="\n", flush=True)
        rows = [
            (name, path)
            for name, fractions in removed_fractions.items()
            for _, path in sorted(fractions)[-PICTURE_ROWS:]
        ]
        if pictures and rows:
            pictures.mkdir(parents=True, exist_ok=True)
            draw_removals(rows, pictures / f"{source.name}.png")


if __name__ == "__main__":
    typer.run(main)

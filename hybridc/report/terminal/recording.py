"""Output of `hybridc inspect`: statistics tables, and event images as terminal text or as an image file."""

import math
from pathlib import Path

import numpy as np
from rich.columns import Columns
from rich.console import Group
from rich.table import Table
from rich.text import Text

from hybridc.data.inspection.statistics import DatasetStatistics, RecordingStatistics, Snapshot
from hybridc.display.images import OFF_COLOR, ON_COLOR, build_palette, compute_shade_levels
from hybridc.errors import escape_control_characters
from hybridc.files import write_atomically

SHADE_CHARACTERS = " .:+*#"
MAX_SNAPSHOT_COUNT = 24
MAX_IMAGE_SIZE = 320  # in pixels
MARK_COLOR = "#1a7f37"


def build_recording_view(statistics: RecordingStatistics) -> Group:
    """Return a table of a recording's `statistics`, followed by one snapshot as text."""
    summary = statistics.summary
    rows = {
        "format": summary["format"],
        "sensor": _format_sensor_size(statistics),
        "events": f"{summary['events']:,} ({summary['on']:,} ON)",
        "first event": f"{summary['first_us'] / 1e6:.6f} s",
        "duration": f"{summary['duration_ms']:,.1f} ms",
        "rate": f"{summary['events_per_second'] or 0:,.0f} events/s",
    }
    images = [_render_text_image(snapshot, 72) for snapshot in statistics.snapshots[-3:][:1]]
    return Group(_build_key_value_table(rows), "", *images)


def build_dataset_view(statistics: DatasetStatistics) -> Group:
    """Return tables of a dataset's label counts and other `statistics`, followed by its snapshots as text."""
    summary, label_counts = statistics.summary, statistics.label_counts
    label_table = Table("class" if statistics.has_class_labels else statistics.count_unit, box=None, pad_edge=False)
    for split in label_counts:
        label_table.add_column(split, justify="right")
    for label in next(iter(label_counts.values())):
        label_table.add_row(Text(label), *(f"{counts[label]:,}" for counts in label_counts.values()))
    rows = {
        "recordings": f"{summary['recordings']:,}, of which {summary['recordings_read']:,} were read",
        "sensor": _format_sensor_size(statistics),
        "ON events": f"{summary['on_share']:.0%}",
    }
    distributions = {
        "events": summary["events"],
        "duration, ms": summary["duration_ms"],
        "width": summary["width"],
        "height": summary["height"],
    }
    for title, distribution in distributions.items():
        rows[title] = "{min:,.0f} to {max:,.0f}, median {median:,.0f}".format(**distribution)
    images = [_render_text_image(snapshot, 24) for snapshot in statistics.snapshots[:MAX_SNAPSHOT_COUNT]]
    return Group(label_table, "", _build_key_value_table(rows), "", Columns(images))


def save_survey_figure(statistics: RecordingStatistics | DatasetStatistics, path: Path) -> None:
    """Save a figure of snapshots, above a recording's event rates or a dataset's histograms of size and duration.

    Args:
        statistics: The statistics of a recording or a dataset.
        path: The image file. Its suffix selects the format.
    """
    from matplotlib.figure import Figure

    snapshots = statistics.snapshots[:MAX_SNAPSHOT_COUNT]
    snapshot_count = len(snapshots)
    column_count = 4 if snapshot_count in (4, 7, 8) else 3 if snapshot_count <= 6 else 5 if snapshot_count <= 10 else 6
    row_count = max(1, math.ceil(snapshot_count / column_count))
    grid_height = 8.4 / column_count * row_count
    figure = Figure(figsize=(10, grid_height + 2.4), layout="constrained")
    top_panel, bottom_panel = np.ravel(figure.subfigures(2, 1, squeeze=False, height_ratios=[grid_height, 2.4]))
    for number, snapshot in enumerate(snapshots, 1):
        height, width = snapshot.size
        downsampling = math.ceil(max(height, width) / MAX_IMAGE_SIZE)
        counts = _count_events(snapshot, math.ceil(height / downsampling), math.ceil(width / downsampling))
        image = build_palette(16)[compute_shade_levels(counts, 16) + 16]
        axes = top_panel.add_subplot(row_count, min(column_count, snapshot_count), number, xticks=[], yticks=[])
        axes.imshow(image, interpolation="nearest", extent=(0, width, height, 0))
        axes.autoscale(False)
        for x0, y0, x1, y1, text in snapshot.markers:
            symbol = "+" if (x0, y0) == (x1, y1) else ""
            axes.plot([x0, x1, x1, x0, x0], [y0, y0, y1, y1, y0], color=MARK_COLOR, marker=symbol, markersize=12)
            axes.text(x0, y0, text, color=MARK_COLOR, fontsize=8, va="bottom", clip_on=True, parse_math=False)
        axes.set_title(snapshot.title, fontsize=10, parse_math=False)
    if isinstance(statistics, RecordingStatistics):
        axes = bottom_panel.add_subplot(xlabel="ms since the first event", ylabel="events/s", xmargin=0)
        bin_edges = np.linspace(0, max(statistics.summary["duration_ms"], 1e-3), statistics.event_rates.shape[1] + 1)
        for rates, polarity, color in zip(statistics.event_rates, ("OFF", "ON"), (OFF_COLOR, ON_COLOR), strict=True):
            axes.stairs(rates, bin_edges, color=color, label=polarity)
        axes.legend(frameon=False)
    else:
        histograms = {"events": statistics.event_counts, "ms": statistics.durations_us / 1000}
        for number, (unit, values) in enumerate(histograms.items(), 1):
            bottom_panel.add_subplot(1, 2, number, xlabel=unit, ylabel="recordings").hist(values, 40, color=OFF_COLOR)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def _count_events(snapshot: Snapshot, height: int, width: int) -> np.ndarray:
    """Return the OFF and ON event counts of `snapshot`, resampled to the shape (2, height, width)."""
    events, (sensor_height, sensor_width) = snapshot.events, snapshot.size
    y = events["y"].astype(np.int64) * height // sensor_height
    x = events["x"].astype(np.int64) * width // sensor_width
    flat_indices = (events["p"].astype(np.int64) * height + y) * width + x
    return np.bincount(flat_indices, minlength=2 * height * width).reshape(2, height, width)


def _format_sensor_size(statistics: RecordingStatistics | DatasetStatistics) -> str:
    height, width = statistics.summary["size"]
    suffix = "" if statistics.summary["size_stated"] else "; the extent of the events"
    return f"{width}x{height} (width x height{suffix})"


def _build_key_value_table(rows: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    for row in rows.items():
        table.add_row(*row)
    return table


def _render_text_image(snapshot: Snapshot, max_width: int) -> Text:
    """Render `snapshot` as colored characters. The height is halved, because characters are twice as tall as wide."""
    height, width = snapshot.size
    scale = min(1, max_width / max(height, width))
    counts = _count_events(snapshot, math.ceil(height * scale / 2), math.ceil(width * scale))
    levels = compute_shade_levels(counts, len(SHADE_CHARACTERS) - 1).tolist()
    cells = [[(SHADE_CHARACTERS[abs(level)], OFF_COLOR if level < 0 else ON_COLOR) for level in row] for row in levels]
    grid_size = np.array([len(cells[0]), len(cells)] * 2)
    for marker in snapshot.markers:
        corners = np.array(marker[:4]) * grid_size / ([width, height] * 2)
        x0, y0, x1, y1 = corners.clip(0, grid_size - 1).astype(int).tolist()
        for y in range(y0, y1 + 1):
            for x in range(x0, x1 + 1) if y in (y0, y1) else (x0, x1):
                cells[y][x] = "-" if x0 < x < x1 else "|" if y0 < y < y1 else "o", MARK_COLOR
    text = Text(escape_control_characters(snapshot.title)[:max_width], no_wrap=True)
    for row in cells:
        text.append("\n")
        text.append_tokens(row)
    return text

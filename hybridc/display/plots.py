"""Matplotlib plots, rendered as SVG for embedding in HTML reports."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from hybridc.display.images import build_palette, compute_shade_levels
from hybridc.display.numbers import format_metric, get_metric_label

type MatplotlibOptions = dict[Any, Any]
"""rcParams, or the keyword arguments of an artist."""

ACCENT_COLOR, MUTED_COLOR, WARNING_COLOR, PREDICTION_COLOR = "#1f6feb", "#9aa4b1", "#d9822b", "#14803c"
RC_PARAMS: MatplotlibOptions = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hybridc",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED_COLOR,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
MARKER_STYLES: dict[str, MatplotlibOptions] = {
    "Pareto front": {"color": ACCENT_COLOR, "marker": "o", "markersize": 7, "zorder": 4},
    "run": {"color": ACCENT_COLOR, "marker": "o", "markersize": 7},
    "complete": {"color": MUTED_COLOR, "marker": "o", "markersize": 5, "zorder": 3},
    "infeasible": {"color": WARNING_COLOR, "marker": "s", "markersize": 5, "markerfacecolor": "white"},
    "stopped": {"color": MUTED_COLOR, "marker": "x", "markersize": 5},
}
LOG_SCALE_RATIO = 20  # an axis is logarithmic if its maximum exceeds its minimum by more than this factor
MAX_LABEL_LENGTH = 40


@dataclass(frozen=True)
class ScatterPoint:
    """A run or a trial in a scatter plot."""

    name: str
    link: str
    category: str
    """A key of `MARKER_STYLES`, which is also the legend entry."""
    metrics: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    """The lower and upper bound of each metric's confidence interval."""


@dataclass(frozen=True)
class Curve:
    """The values of a metric after each epoch."""

    name: str | None
    """The legend entry. An unnamed curve is drawn in gray, behind the named ones."""
    values: Sequence[float]
    is_dashed: bool = False


@contextmanager
def create_axes(height: float = 3.4, width: float = 5.2) -> Iterator[Axes]:
    """Yield the axes of a new figure. `RC_PARAMS` apply within the context, so render the figure inside it.

    Args:
        height: The figure's height in inches.
        width: The figure's width in inches.
    """
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # missing glyphs are irrelevant: the browser renders the text
        yield Figure(figsize=(width, height), layout="constrained").add_subplot()


def render_svg(axes: Axes) -> Markup:
    """Return the figure that contains `axes` as an inline `<svg>` element."""
    buffer = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = buffer.getvalue()
    return Markup(svg[svg.index("<svg") :].replace(' target="_blank"', ""))


def _format_axis(axis: Axis, metric: str) -> None:
    def format_tick(value: float, position: int) -> str:
        return f"{100 * value:.4g} %" if metric.endswith("accuracy") else format_metric(metric, float(value))

    axis.set_label_text(get_metric_label(metric))
    axis.set_major_formatter(FuncFormatter(format_tick))


def _truncate_label(label: str) -> str:
    return label if len(label) <= MAX_LABEL_LENGTH else f"…{label[1 - MAX_LABEL_LENGTH :]}"


def plot_scatter(
    points: Sequence[ScatterPoint], x_metric: str, y_metric: str, front: Sequence[ScatterPoint] = ()
) -> Markup:
    """Plot one metric against another, with error bars.

    Args:
        points: The markers, each of which is a hyperlink to its `link`.
        x_metric: The metric on the horizontal axis.
        y_metric: The metric on the vertical axis.
        front: The points to connect with a line, in order.
    """
    with create_axes() as axes:
        front_x, front_y = ([point.metrics[metric] for point in front] for metric in (x_metric, y_metric))
        axes.plot(front_x, front_y, color=ACCENT_COLOR, linewidth=1, alpha=0.5)
        legend_entries: set[str] = set()
        for point in points:
            x, y, style = point.metrics[x_metric], point.metrics[y_metric], MARKER_STYLES[point.category]
            if x_metric in point.intervals:
                axes.hlines(y, *point.intervals[x_metric], color=style["color"], linewidth=0.8)
            if y_metric in point.intervals:
                axes.vlines(x, *point.intervals[y_metric], color=style["color"], linewidth=0.8)
            label = None if point.category in legend_entries else point.category
            legend_entries.add(point.category)
            axes.plot(x, y, linestyle="", url=point.link, label=label, **style)
            if style["color"] == ACCENT_COLOR:
                text = _truncate_label(point.name)
                axes.annotate(text, (x, y), xytext=(5, 5), textcoords="offset points", color=ACCENT_COLOR)
        x_values = [point.metrics[x_metric] for point in points]
        if min(x_values) > 0 and max(x_values) > LOG_SCALE_RATIO * min(x_values):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.margins(0.08)
        if y_metric.endswith("accuracy"):  # if all values are equal, the default ticks can exceed 100 %
            ticks, (y_min, y_max) = axes.get_yticks(), axes.get_ylim()
            axes.set_yticks([tick for tick in ticks if y_min <= tick <= min(y_max, 1 + 1e-9)])
        _format_axis(axes.xaxis, x_metric)
        _format_axis(axes.yaxis, y_metric)
        axes.grid()
        if len(legend_entries) > 1:
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)
        return render_svg(axes)


def plot_curves(curves: Sequence[Curve], metric: str) -> Markup:
    """Plot learning curves.

    Args:
        curves: The curves, which may differ in length.
        metric: The name of the plotted metric.
    """
    with create_axes() as axes:
        legend_entries = []
        for curve in curves:
            style: MatplotlibOptions = {"color": MUTED_COLOR, "linewidth": 0.7, "alpha": 0.6, "zorder": 1}
            if curve.name is not None:
                style = {"linewidth": 1.6, "linestyle": "--" if curve.is_dashed else "-"}
            (line,) = axes.plot(range(1, len(curve.values) + 1), curve.values, marker=".", markersize=3, **style)
            if curve.name is not None:
                legend_entries.append((line, _truncate_label(curve.name)))
        if metric == "ops":  # operation counts may be nearly constant, so the axis starts at 0
            axes.set_ylim(0, 1.08 * max(value for curve in curves for value in curve.values))
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _format_axis(axes.yaxis, metric)
        axes.grid()
        if legend_entries:
            axes.legend(*zip(*legend_entries, strict=True), ncols=1 + len(legend_entries) // 6)
        return render_svg(axes)


def plot_output_metrics(networks: Mapping[str, Sequence[Mapping[str, float]]], x_metric: str, y_metric: str) -> Markup:
    """Plot one line for each network, with a point for each output interval.

    Args:
        networks: By network name, the metrics at each output interval.
        x_metric: The metric on the horizontal axis.
        y_metric: The metric on the vertical axis.
    """
    with create_axes() as axes:
        for name, outputs in networks.items():
            x, y = ([output[metric] for output in outputs] for metric in (x_metric, y_metric))
            axes.plot(x, y, ".-", label=name)
        _format_axis(axes.xaxis, x_metric)
        _format_axis(axes.yaxis, y_metric)
        axes.grid()
        if len(networks) > 1:
            axes.legend()
        return render_svg(axes)


def plot_bars(values: Mapping[str, float], axis_label: str) -> Markup:
    """Plot a horizontal bar chart.

    Args:
        values: The length of each bar, by label, from top to bottom.
        axis_label: The label of the horizontal axis.
    """
    with create_axes(height=0.7 + 0.26 * len(values)) as axes:
        bars = axes.barh(range(len(values)), list(values.values()), color=ACCENT_COLOR, height=0.65)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_yticks(range(len(values)), map(_truncate_label, values))
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xlabel(axis_label)
        return render_svg(axes)


@contextmanager
def create_frame_grid(frames: Sequence[np.ndarray]) -> Iterator[tuple[Axes, list[Axes]]]:
    """Draw event images in a grid of three columns.

    Args:
        frames: Event counts, each of shape (channels, height, width).

    Yields:
        The axes that contain the grid, for `render_svg`, and the axes of each frame.
    """
    row_count, (_, height, width) = -(-len(frames) // 3), frames[0].shape
    with create_axes(height=row_count * 3.5 * min(1.5, height / width) + 0.2, width=10.6) as grid_axes:
        grid_axes.set_axis_off()
        frame_axes = []
        for index, counts in enumerate(frames):
            axes = grid_axes.inset_axes((index % 3 / 3, 1 - (index // 3 + 1) / row_count, 0.325, 0.97 / row_count))
            image = build_palette(4)[compute_shade_levels(counts, 4) + 4]
            axes.imshow(image, extent=(0, width, height, 0), interpolation="none")
            axes.set(xticks=[], yticks=[], xlim=(0, width), ylim=(height, 0))
            axes.spines[:].set_visible(True)
            frame_axes.append(axes)
        yield grid_axes, frame_axes


def draw_box(axes: Axes, corners: Sequence[float], text: str, *, predicted: bool) -> None:
    """Draw a labeled bounding box.

    Args:
        axes: The axes of a frame from `create_frame_grid`.
        corners: (x0, y0, x1, y1) in pixels.
        text: The label.
        predicted: Whether the box is a prediction (solid, green) or ground truth (dashed, black).
    """
    x0, y0, x1, y1 = corners
    color, style, text_y, alignment = (PREDICTION_COLOR, "-", y0, "bottom") if predicted else ("black", "--", y1, "top")
    axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color=color, linestyle=style))
    axes.text(x0, text_y, text, color=color, fontsize=7, va=alignment, clip_on=True)


def plot_raster(spikes: Mapping[str, np.ndarray], dt_ms: float) -> Markup:
    """Plot a spike raster with one row for each layer.

    Args:
        spikes: By layer name, the activity of shape (steps, neurons).
        dt_ms: The duration of one step.
    """
    with create_axes(height=0.8 + 0.5 * min(len(spikes), 24), width=10.6) as axes:
        for row, activity in enumerate(spikes.values()):
            extent = (0, len(activity) * dt_ms, row + 0.94, row + 0.06)
            mask = activity.T > 0
            axes.imshow(mask, cmap="Blues", vmin=-0.04, vmax=1, extent=extent, aspect="auto", interpolation="none")
        axes.set_ylim(len(spikes), 0)
        axes.set_yticks(np.arange(len(spikes)) + 0.5, map(_truncate_label, spikes))
        axes.set_xlabel("time, ms")
        return render_svg(axes)

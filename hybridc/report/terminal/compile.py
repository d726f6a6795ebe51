"""Terminal output of `hybridc compile`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Protocol, cast

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from hybridc.display.numbers import format_metric, format_shape
from hybridc.graph import Analysis

_MAX_LISTED_INTERVALS = 4


class _DetectionMap(Protocol):
    """A `FeatureMap` of a detector, which also has a number of priors."""

    name: str
    shape: Sequence[int]
    stride: Sequence[float]
    receptive_field: Sequence[int]
    prior_count: int


def build_compile_report(analysis: Analysis) -> Group:
    """Return the tables of the layers, the memory, the head and the totals of `analysis`."""
    sections: list[Text | Table] = [
        Text(f"{analysis.name}: {analysis.steps} steps of {analysis.dt_ms:g} ms", style="bold"),
        _build_layer_table(analysis),
        _build_memory_table(analysis),
        _build_head_table(analysis),
    ]
    if analysis.maps:
        sections.append(_build_detection_map_table(analysis))
    sections.append(_build_summary_table(analysis))
    if analysis.longest_delay is None:
        footnote = f"* unbounded, because of a cycle; this is the value within {analysis.steps} steps"
        sections.append(Text(footnote, "dim"))
    return Group(*sections)


def _format_bounded_value(value: object, value_within_steps: int | Sequence[int] | None) -> str:
    """Format `value_within_steps`, with an asterisk if `value` is None, which means unbounded."""
    if value_within_steps is None:
        text = ""
    elif isinstance(value_within_steps, int):
        text = str(value_within_steps)
    else:
        text = format_shape(value_within_steps)
    return text + "*" * (value is None)


def _format_range_ms(min_ms: float | None, max_ms: float | None) -> str:
    bounds = dict.fromkeys("unbounded" if bound is None else f"{bound:g} ms" for bound in (min_ms, max_ms))
    return " to ".join(bounds)


def _create_table(text_headings: Sequence[str], numeric_headings: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for heading in (*text_headings, *numeric_headings):
        table.add_column(heading, justify="left" if heading in text_headings else "right", overflow="fold")
    return table


def _build_layer_table(analysis: Analysis) -> Table:
    table = _create_table(("layer", "op"), ("shape", "params", "neurons", "receptive\nfield", "delay\nmin-max", "ring"))
    input_shape = format_shape(analysis.input_shape)
    table.add_row("input", "", input_shape, "", "", "", "", str(analysis.input_ring_length), style="dim")
    for name, layer in analysis.layers.items():
        table.add_row(
            name,
            layer.op,
            format_shape(layer.shape),
            f"{layer.parameters:,}",
            f"{layer.neurons:,}",
            _format_bounded_value(layer.receptive_field, layer.receptive_field_within_steps),
            f"{layer.shortest_delay}-{_format_bounded_value(layer.longest_delay, layer.longest_delay_within_steps)}",
            str(layer.ring_length),
        )
    return table


def _build_memory_table(analysis: Analysis) -> Table:
    table = _create_table(("memory, bytes",), ("weights", "state"))
    for name, layer in analysis.layers.items():
        table.add_row(name, f"{layer.weight_bytes:,}", f"{layer.state_bytes:,}")
    table.add_row("backbone total", f"{analysis.weight_bytes:,}", f"{analysis.state_bytes:,}")
    return table


def _build_head_table(analysis: Analysis) -> Table | Text:
    table = _create_table(("head", "layers"), ("shape", "params", "runs", "operations"))
    for title, group in groupby(analysis.head, lambda layer: f"stack {layer.stack}" if layer.stack else layer.name):
        layers = list(group)
        table.add_row(
            title,
            " ".join(layer.op for layer in layers),
            format_shape(layers[-1].shape),
            f"{sum(layer.parameters for layer in layers):,}",
            str(layers[-1].runs),
            format_metric("ops", sum(layer.ops for layer in layers)),
        )
    return table if analysis.head else Text("The spec defines no head layers.\n")


def _build_detection_map_table(analysis: Analysis) -> Table:
    table = _create_table(("detection map",), ("size", "stride", "receptive field", "priors"))
    for box_map in cast(Sequence[_DetectionMap], analysis.maps):
        table.add_row(
            box_map.name,
            format_shape(box_map.shape[1:]),
            format_shape(box_map.stride),
            format_shape(box_map.receptive_field),
            f"{box_map.prior_count:,}",
        )
    return table


def _build_summary_table(analysis: Analysis) -> Table:
    intervals = [f"[{start * analysis.dt_ms:g}, {stop * analysis.dt_ms:g})" for start, stop in analysis.intervals]
    if len(intervals) > _MAX_LISTED_INTERVALS:
        intervals = [*intervals[:2], "...", intervals[-1]]
    parameter_breakdown = f"backbone {analysis.backbone_parameters:,}, head {analysis.head_parameters:,}"
    dense_ops, dense_macs = format_metric("ops", analysis.dense_ops), format_metric("macs", analysis.dense_macs)
    longest_delay = _format_bounded_value(analysis.longest_delay, analysis.longest_delay_within_steps)
    timescales = analysis.timescales_ms
    rows = {
        "parameters": f"{analysis.parameters:,} ({parameter_breakdown})",
        "neurons": f"{analysis.neurons:,}, with a fan-in of at most {analysis.fan_in:,}",
        "depth": f"{_format_bounded_value(analysis.depth, analysis.depth_within_steps)} layers",
        "paths": (
            f"{analysis.shortest_delay} to {longest_delay} steps, "
            f"a temporal receptive field of {analysis.temporal_receptive_field} input steps"
        ),
        "timescale of membranes": _format_range_ms(*timescales.membrane),
        "timescale of paths": _format_range_ms(*timescales.paths),
        "timescale of outputs": f"{_format_range_ms(*timescales.intervals)}: {', '.join(intervals)}",
        "latency": f"{analysis.latency_ms:g} ms to the first prediction",
        "dense operations": f"{dense_ops} per sample ({dense_macs} multiply-adds)",
        "state": f"{analysis.state_size:,} values per stream",
    }
    learned_delays = [
        f"{source['source']}->{name} {source['delay']} to {source['max_delay']} steps, for each {source['learn']}"
        for name, layer in analysis.layers.items()
        for source in layer.sources
        if "learn" in source
    ]
    if learned_delays:
        rows["learned delays"] = "\n".join(learned_delays)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    for row in rows.items():
        table.add_row(*row)
    return table

"""An SVG diagram of a network, with one row for each layer and the delay on each edge."""

from collections import defaultdict
from typing import NamedTuple

from hybridc.display.numbers import format_shape
from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT
from hybridc.report.figures.diagram import (
    ANALOG_COLOR,
    CHARACTER_WIDTH,
    DELAY_COLOR,
    MUTED_COLOR,
    SPIKING_COLOR,
    TEXT_COLOR,
    Drawing,
    get_fill_color,
)

# In pixels.
HEADER_HEIGHT = 66
ROW_HEIGHT = 66
BOX_HEIGHT = 40
MIN_LANE_WIDTH = 26
MARGIN = 20

LEGEND = "Numbers are delays in steps. Skip connections are on the right, recurrent edges on the left."


class Box(NamedTuple):
    """A node of the diagram."""

    title: str
    subtitle: str
    color: str


class Arrow(NamedTuple):
    """All edges between two nodes."""

    source_row: int
    target_row: int
    delays: list[int]

    @property
    def label(self) -> str:
        delays = sorted(set(self.delays))
        return ",".join(map(str, delays)) if len(delays) <= 3 else f"{delays[0]}…{delays[-1]}"

    @property
    def color(self) -> str:
        return DELAY_COLOR if any(delay > 1 for delay in self.delays) else TEXT_COLOR


def draw_graph(graph: Graph) -> str:
    """Return the SVG diagram of `graph`, from the input at the top to the output at the bottom."""
    boxes, arrows = _build_boxes(graph), _build_backbone_arrows(graph)
    arrows += [Arrow(row - 1, row, []) for row in range(len(graph.backbone.shapes), len(boxes))]
    skip_arrows = [arrow for arrow in arrows if arrow.target_row > arrow.source_row + 1]
    recurrent_arrows = [arrow for arrow in arrows if arrow.target_row <= arrow.source_row]
    skip_lanes, recurrent_lanes = _assign_lanes(skip_arrows), _assign_lanes(recurrent_arrows)
    label_widths = [CHARACTER_WIDTH * len(arrow.label) + 12 for arrow in skip_arrows + recurrent_arrows]
    lane_width = max([MIN_LANE_WIDTH, *label_widths])
    left = MARGIN + lane_width * (max(recurrent_lanes, default=0) + bool(recurrent_arrows))
    right = left + 20 + CHARACTER_WIDTH * max(len(text) for box in boxes for text in (box.title, box.subtitle))
    center = (left + right) / 2

    drawing = Drawing()
    drawing.add_text(MARGIN, 22, graph.name, font_size=15, font_weight="bold")
    drawing.add_text(MARGIN, 42, LEGEND, fill=MUTED_COLOR)
    for row, box in enumerate(boxes):
        top = _get_row_top(row)
        style = {"fill": get_fill_color(box.color), "stroke": box.color}
        drawing.add_element("rect", x=left, y=top, width=right - left, height=BOX_HEIGHT, rx=6, **style)
        drawing.add_text(center, top + 12, box.title, "middle", font_weight="bold")
        drawing.add_text(center, top + 28, box.subtitle, "middle", MUTED_COLOR)
    for arrow in arrows:
        if arrow.target_row == arrow.source_row + 1:
            start_y, end_y = _get_row_top(arrow.source_row) + BOX_HEIGHT, _get_row_top(arrow.target_row)
            drawing.add_element("path", d=f"M{center:.1f},{start_y} V{end_y - 5}", stroke=arrow.color)
            drawing.add_arrowhead(center, end_y, 0, 1, arrow.color)
            drawing.add_text(center + 9, (start_y + end_y) / 2, arrow.label, fill=arrow.color)
    _draw_side_arrows(drawing, skip_arrows, skip_lanes, right, lane_width)
    _draw_side_arrows(drawing, recurrent_arrows, recurrent_lanes, left, -lane_width)
    width = max(right + lane_width * (max(skip_lanes, default=0) + 1), 6.2 * len(LEGEND), 9 * len(graph.name))
    return drawing.to_svg(width + 2 * MARGIN, _get_row_top(len(boxes)))


def _get_row_top(row: int) -> int:
    return HEADER_HEIGHT + row * ROW_HEIGHT


def _build_boxes(graph: Graph) -> list[Box]:
    subtitle = f"{format_shape(graph.backbone.input_shape)}, {graph.steps} steps of {graph.dt_ms:g} ms"
    boxes = [Box(INPUT, subtitle, MUTED_COLOR)]
    for layer in graph.backbone.layers:
        op = layer.op if layer.op == "linear" else f"{layer.op} {format_shape(layer.kernel)}"
        merge = f"{layer.merge}, " if len(layer.edges) > 1 else ""
        subtitle = f"{merge}{op}, {layer.neuron.model} → {format_shape(layer.shape)}"
        boxes.append(Box(layer.name, subtitle, SPIKING_COLOR if layer.neuron.is_spiking else ANALOG_COLOR))
    interval_count = len(graph.intervals)
    boxes.append(Box("accumulator", f"sums over {interval_count} interval{'s' * (interval_count > 1)}", MUTED_COLOR))
    for number, stack in enumerate(graph.head.stacks, 1):
        window = f"sum of {stack.window}, " if stack.window > 1 else ""
        subtitle = f"{window}{len(stack.layers)} layers → {format_shape(stack.shape)}"
        boxes.append(Box(f"stack {number}", subtitle, ANALOG_COLOR))
    return [*boxes, Box(graph.head.output.name, graph.head.output.description, ANALOG_COLOR)]


def _build_backbone_arrows(graph: Graph) -> list[Arrow]:
    row_by_name = {name: row for row, name in enumerate(graph.backbone.shapes)}
    delays_by_rows = defaultdict(list)
    for source, target, delay in graph.backbone.digraph.edges(data="delay"):
        delays_by_rows[row_by_name[source], row_by_name[target]].append(delay)
    return [Arrow(*rows, delays) for rows, delays in delays_by_rows.items()]


def _assign_lanes(arrows: list[Arrow]) -> list[int]:
    """Return a lane for each arrow, such that overlapping arrows differ. Lane 1 is innermost; short arrows go first."""
    lanes_by_row: dict[int, set[int]] = defaultdict(set)
    lanes = [0] * len(arrows)
    for index, arrow in sorted(enumerate(arrows), key=lambda item: abs(item[1].target_row - item[1].source_row)):
        rows = range(min(arrow.source_row, arrow.target_row), max(arrow.source_row, arrow.target_row) + 1)
        occupied_lanes = set().union(*(lanes_by_row[row] for row in rows))
        lanes[index] = min(set(range(1, len(occupied_lanes) + 2)) - occupied_lanes)
        for row in rows:
            lanes_by_row[row].add(lanes[index])
    return lanes


def _draw_side_arrows(drawing: Drawing, arrows: list[Arrow], lanes: list[int], box_x: float, lane_width: float) -> None:
    """Draw `arrows` beside the box edge at `box_x`, on the left if `lane_width` is negative.

    An arrow starts near the bottom of its source and ends near the top of its target, so that the two do not overlap.
    """
    direction = 1 if lane_width > 0 else -1
    for arrow, lane in zip(arrows, lanes, strict=True):
        lane_x = box_x + lane * lane_width
        start_y, end_y = _get_row_top(arrow.source_row) + BOX_HEIGHT - 9, _get_row_top(arrow.target_row) + 9
        corner_dx, corner_dy = 6 * direction, 6 if end_y > start_y else -6
        path = (
            f"M{box_x:.1f},{start_y} H{lane_x - corner_dx:.1f} q{corner_dx},0 {corner_dx},{corner_dy} "
            f"V{end_y - corner_dy} q0,{corner_dy} {-corner_dx},{corner_dy} H{box_x:.1f}"
        )
        drawing.add_element("path", d=path, stroke=arrow.color, fill="none")
        drawing.add_arrowhead(box_x, end_y, -direction, 0, arrow.color)
        anchor = "start" if direction > 0 else "end"
        drawing.add_text(lane_x + 4 * direction, end_y - 2 * corner_dy, arrow.label, anchor, arrow.color)

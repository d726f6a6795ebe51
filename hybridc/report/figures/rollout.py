"""An SVG diagram of the backbone unrolled over its first steps, above a timeline of the output intervals."""

from hybridc.graph import Graph
from hybridc.graph.analysis import paths
from hybridc.graph.backbone import INPUT, BackboneGraph
from hybridc.report.figures.diagram import (
    ANALOG_COLOR,
    CHARACTER_WIDTH,
    DELAY_COLOR,
    INACTIVE_COLOR,
    MUTED_COLOR,
    SPIKING_COLOR,
    Drawing,
    get_fill_color,
)

# In pixels.
HEADER_HEIGHT = 100
ROW_HEIGHT = 40
COLUMN_WIDTH = 52
MARGIN = 20

MIN_COLUMN_COUNT = 10
MAX_COLUMN_COUNT = 24
MAX_INTERVAL_COUNT = 32
MAX_EDGE_COUNT = 6000  # further inactive edges would only obscure the diagram

LEGEND = "Colored edges lead to the last output shown. Hollow nodes have not yet received input."

type Node = tuple[str, int]
"""A layer name and a time step."""


def draw_rollout(graph: Graph) -> str:
    """Return the SVG diagram of the unrolled `graph`, with a row for each layer and a column for each step."""
    backbone, output_name = graph.backbone, graph.backbone.output.name
    shortest_delays = paths.compute_shortest_delays(backbone)
    longest_delay = paths.compute_longest_delays(backbone, graph.steps)[output_name].value
    longest_delay = longest_delay or shortest_delays[output_name] + MIN_COLUMN_COUNT // 2
    column_count = min(graph.steps, MAX_COLUMN_COUNT, max(MIN_COLUMN_COUNT, longest_delay + 3))
    row_by_name = {name: row for row, name in enumerate(backbone.shapes)}
    left = MARGIN + CHARACTER_WIDTH * max(len(name) for name in (*row_by_name, "intervals")) + 24
    ancestors = _find_ancestors(backbone, (output_name, column_count - 1))

    def get_position(node: Node) -> tuple[float, float]:
        name, step = node
        return left + step * COLUMN_WIDTH, HEADER_HEIGHT + row_by_name[name] * ROW_HEIGHT

    drawing = Drawing()
    title = f"{graph.name}: the first {column_count} of {graph.steps} steps"
    drawing.add_text(MARGIN, 22, title, font_size=15, font_weight="bold")
    drawing.add_text(MARGIN, 42, LEGEND, fill=MUTED_COLOR)
    drawing.add_text(left - 24, HEADER_HEIGHT - 26, "step", "end", MUTED_COLOR)
    for step in range(column_count):
        drawing.add_text(left + step * COLUMN_WIDTH, HEADER_HEIGHT - 26, str(step), "middle", MUTED_COLOR)
    unrolled_edges = [
        ((edge.source, step - edge.delay), (layer.name, step))
        for layer in backbone.layers
        for edge in dict.fromkeys(layer.edges)
        for step in range(edge.delay + shortest_delays[edge.source], column_count)
    ]
    for source, target in sorted(unrolled_edges, key=lambda edge: edge[1] in ancestors)[-MAX_EDGE_COUNT:]:
        delay = target[1] - source[1]
        color = INACTIVE_COLOR if target not in ancestors else DELAY_COLOR if delay > 1 else SPIKING_COLOR
        path = _format_edge_path(get_position(source), get_position(target))
        drawing.add_element("path", d=path, stroke=color, fill="none")
    for name, row in row_by_name.items():
        drawing.add_text(left - 24, HEADER_HEIGHT + row * ROW_HEIGHT, name, "end")
        color = _get_layer_color(backbone, name)
        for step in range(column_count):
            x, y = get_position((name, step))
            if step < shortest_delays[name]:
                fill, stroke = "white", INACTIVE_COLOR
            else:
                fill, stroke = color if (name, step) in ancestors else get_fill_color(color), color
            drawing.add_element("circle", cx=x, cy=y, r=7, fill=fill, stroke=stroke)
    width = max(MIN_COLUMN_COUNT - 1, column_count - 1) * COLUMN_WIDTH
    bottom = _draw_timeline(drawing, graph, left, HEADER_HEIGHT + len(row_by_name) * ROW_HEIGHT, width)
    return drawing.to_svg(max(left + width + 2 * MARGIN, 9 * len(graph.name) + 280), bottom + MARGIN)


def _get_layer_color(backbone: BackboneGraph, name: str) -> str:
    if name == INPUT:
        return MUTED_COLOR
    return SPIKING_COLOR if backbone.layers_by_name[name].neuron.is_spiking else ANALOG_COLOR


def _find_ancestors(backbone: BackboneGraph, target: Node) -> set[Node]:
    """Return `target` and all nodes that have a path to it."""
    ancestors, frontier = {target}, [target]
    while frontier:
        name, step = frontier.pop()
        edges = backbone.layers_by_name[name].edges if name != INPUT else ()
        new_nodes = {(edge.source, step - edge.delay) for edge in edges if edge.delay <= step} - ancestors
        ancestors |= new_nodes
        frontier += new_nodes
    return ancestors


def _format_edge_path(start: tuple[float, float], end: tuple[float, float]) -> str:
    """Return SVG path data for an edge, which is curved if it would cross other nodes of its row or column."""
    (x1, y1), (x2, y2) = start, end
    offset_x = 26 if x1 == x2 and abs(y2 - y1) > ROW_HEIGHT else 0
    offset_y = -26 if y1 == y2 and x2 - x1 > COLUMN_WIDTH else 0
    return f"M{x1:.1f},{y1:.1f} Q{(x1 + x2) / 2 + offset_x:.1f},{(y1 + y2) / 2 + offset_y:.1f} {x2:.1f},{y2:.1f}"


def _draw_timeline(drawing: Drawing, graph: Graph, left: float, top: float, width: float) -> float:
    """Draw a bar for each output interval, with a dot at the time of its prediction. Return the bottom coordinate."""
    intervals = graph.intervals[:MAX_INTERVAL_COUNT]
    drawing.add_text(left - 24, top + 5, "intervals", "end")
    for index, (start, stop) in enumerate(intervals):
        x, length, y = left + width * start / graph.steps, width * (stop - start) / graph.steps, top + 14 * index
        fill = get_fill_color(ANALOG_COLOR)
        drawing.add_element("rect", x=x, y=y, width=length, height=10, fill=fill, stroke=ANALOG_COLOR)
        drawing.add_element("circle", cx=x + length, cy=y + 5, r=4, fill=ANALOG_COLOR)
    axis_y = top + 14 * len(intervals) + 6
    drawing.add_element("path", d=f"M{left:.1f},{axis_y} h{width}", stroke=MUTED_COLOR)
    for step in dict.fromkeys(graph.steps * tick_index // 5 for tick_index in range(6)):
        x = left + width * step / graph.steps
        drawing.add_element("path", d=f"M{x:.1f},{axis_y} v4", stroke=MUTED_COLOR)
        drawing.add_text(x, axis_y + 14, f"{step * graph.dt_ms:g} ms", "middle", MUTED_COLOR)
    caption = "One complete sample. In a stream, a prediction follows each interval."
    if omitted_count := len(graph.intervals) - len(intervals):
        caption += f" ({omitted_count} not drawn)"
    drawing.add_text(left, axis_y + 36, caption, fill=MUTED_COLOR)
    return axis_y + 40

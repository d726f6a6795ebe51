"""Reads a NIR file and converts it to a flat, discrete-time graph whose edges have integer delays."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import nir
import numpy as np

from hybridc.errors import Diagnostic, InputError
from hybridc.spec.fields import MAX_LAYERS

MAX_NODES = 8 * MAX_LAYERS
MAX_CONNECTIONS = 16 * MAX_NODES
NEURON_TYPES = (nir.LIF, nir.CubaLIF, nir.IF, nir.LI, nir.CubaLI, nir.I, nir.Threshold)
SYNAPSE_TYPES = (nir.Affine, nir.Linear, nir.Conv1d, nir.Conv2d, nir.AvgPool2d, nir.SumPool2d, nir.Scale)
PASSTHROUGH_TYPES = (nir.Input, nir.Output, nir.Flatten, nir.Delay)
REEXPORT_REMEDY = "Export the network again."


class NirImportError(Exception):
    """An invalid or unsupported NIR graph. `from_nir` converts it to an `InputError` that names the file.

    Args:
        cause: What is wrong with the graph.
        remedy: How to fix the error.
    """

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy


class Connection(NamedTuple):
    """The output of the node `node_name`, delayed by `delay` steps."""

    node_name: str
    delay: int


@dataclass(frozen=True)
class DiscreteGraph:
    """A NIR graph without subgraphs, `Flatten` nodes and `Delay` nodes.

    Attributes:
        nodes: The input, synapse, neuron and output nodes by name. Each follows at least one of its sources.
        sources: The connections whose sum is the input of each node.
        input_name: Name of the input node.
        output_name: Name of the output node.
    """

    nodes: dict[str, nir.NIRNode]
    sources: dict[str, list[Connection]]
    input_name: str
    output_name: str


def read_nir(path: Path) -> nir.NIRGraph:
    """Read the graph of a NIR file.

    Args:
        path: The file to read.

    Raises:
        InputError: If the file is missing, is corrupt or contains no graph.
    """
    if not path.is_file():
        raise InputError(Diagnostic("no such file", "Pass the path of a .nir file.", path))
    try:
        graph = nir.read(path, type_check=False)  # several libraries write files that fail the type check
    except Exception as error:  # a corrupt file can raise almost any exception type
        cause = f"cannot be read as NIR: {type(error).__name__}: {error}"
        raise InputError(Diagnostic(cause, "Export the network again with nir.write.", path)) from None
    if not isinstance(graph, nir.NIRGraph):
        cause = f"contains a single {type(graph).__name__} node; expected a NIRGraph"
        raise InputError(Diagnostic(cause, "Export a graph with an input and an output.", path))
    return graph


def flatten_graph(graph: nir.NIRGraph, prefix: str = "") -> nx.DiGraph:
    """Inline all subgraphs. Edges of a subgraph are redirected to its `Input` and from its `Output` node.

    Args:
        graph: The graph to flatten.
        prefix: Dotted path of `graph`, with a trailing dot.

    Returns:
        A graph of dotted node names, each with its NIR node as the attribute "node".
    """
    flat_graph = nx.DiGraph()
    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            flat_graph.update(flatten_graph(node, f"{prefix}{name}."))
        else:
            flat_graph.add_node(prefix + name, node=node)

    def resolve_endpoint(name: str, port_type: type) -> str:
        if isinstance(subgraph := graph.nodes.get(name), nir.NIRGraph):
            return f"{prefix}{name}.{_find_unique_node(subgraph, port_type)}"
        if prefix + name not in flat_graph:
            raise NirImportError(f"an edge refers to unknown node {name!r}", REEXPORT_REMEDY)
        return prefix + name

    flat_graph.add_edges_from(
        [(resolve_endpoint(source, nir.Output), resolve_endpoint(target, nir.Input)) for source, target in graph.edges]
    )
    if len(flat_graph) > MAX_NODES:
        cause = f"the graph has {len(flat_graph)} nodes; expected at most {MAX_NODES}"
        raise NirImportError(cause, "Import a part of the network.")
    return flat_graph


def discretize_graph(graph: nir.NIRGraph, dt: float) -> DiscreteGraph:
    """Flatten a graph, prune the nodes that do not affect its output, and compute the delay of each connection.

    Args:
        graph: The top-level graph of a file.
        dt: Duration of one step, in the file's unit of time.
    """
    flat_graph = flatten_graph(graph)
    input_name, output_name = _find_unique_node(graph, nir.Input), _find_unique_node(graph, nir.Output)
    _prune_dead_nodes(flat_graph, input_name, output_name)
    nodes = {name: flat_graph.nodes[name]["node"] for name in _compute_execution_order(flat_graph, input_name)}
    for name, node in nodes.items():
        if not isinstance(node, NEURON_TYPES + SYNAPSE_TYPES + PASSTHROUGH_TYPES):
            raise NirImportError(f"node {name!r} has unsupported type {type(node).__name__}", "Replace the node.")
    delayed_edges = _find_delayed_edges(flat_graph, nodes)
    retained_nodes = {
        name: node
        for name, node in nodes.items()
        if name in (input_name, output_name) or not isinstance(node, PASSTHROUGH_TYPES)
    }

    def iterate_sources(name: str) -> Iterator[Connection]:
        """Yield the retained nodes that `name` reads, accumulating delays along pass-through nodes."""
        worklist = [Connection(name, 0)]
        for visit_count, (target, delay) in enumerate(worklist):
            if visit_count > MAX_CONNECTIONS:
                cause = f"a cycle upstream of node {name!r} has no weights and no neurons"
                raise NirImportError(cause, "Remove the cycle.")
            for source in flat_graph.predecessors(target):
                total_delay = delay + ((source, target) in delayed_edges) + _get_delay_steps(source, nodes[source], dt)
                if source in retained_nodes:
                    yield Connection(source, total_delay)
                else:
                    worklist.append(Connection(source, total_delay))

    sources = {name: list(iterate_sources(name)) for name in retained_nodes}
    return DiscreteGraph(retained_nodes, sources, input_name, output_name)


def _find_unique_node(graph: nir.NIRGraph, node_type: type) -> str:
    names = [name for name, node in graph.nodes.items() if isinstance(node, node_type)]
    if len(names) != 1:
        cause = f"a graph has {len(names)} {node_type.__name__} nodes; expected 1"
        raise NirImportError(cause, f"Export the network with exactly one {node_type.__name__} node per graph.")
    return names[0]


def _prune_dead_nodes(flat_graph: nx.DiGraph, input_name: str, output_name: str) -> None:
    """Remove, in place, the nodes that lie on no path from the input to the output."""
    output_ancestors = nx.ancestors(flat_graph, output_name)
    live_names = (nx.descendants(flat_graph, input_name) | {input_name}) & (output_ancestors | {output_name})
    if not live_names:
        raise NirImportError("the graph has no path from its input to its output", REEXPORT_REMEDY)
    if unreachable_names := sorted(output_ancestors - live_names):
        cause = f"nodes are unreachable from the input: {', '.join(unreachable_names[:5])}"
        raise NirImportError(cause, "Connect or remove these nodes.")
    flat_graph.remove_nodes_from(set(flat_graph) - live_names)


def _compute_execution_order(flat_graph: nx.DiGraph, input_name: str) -> list[str]:
    """Order the nodes as nirtorch does: a node runs after at least one source, and after all outside its cycle."""
    components = nx.strongly_connected_components(flat_graph)
    component_indices = {name: index for index, names in enumerate(components) for name in names}
    schedule = {input_name: None}  # an ordered set
    pending_names = [name for name in flat_graph if name != input_name]

    def is_ready(name: str) -> bool:
        pending_sources = [source for source in flat_graph.predecessors(name) if source not in schedule]
        return len(pending_sources) < flat_graph.in_degree(name) and all(
            component_indices[source] == component_indices[name] for source in pending_sources
        )

    while pending_names:
        pending_names.remove(name := next(filter(is_ready, pending_names)))
        schedule[name] = None
    return list(schedule)


def _find_delayed_edges(flat_graph: nx.DiGraph, nodes: dict[str, nir.NIRNode]) -> set[tuple[str, str]]:
    """Return the edges that read the previous step, given `nodes` in execution order."""
    positions = {name: index for index, name in enumerate(nodes)}
    delayed_edges = {(source, target) for source, target in flat_graph.edges if positions[source] >= positions[target]}
    for source, target in sorted(delayed_edges):
        # Libraries add the bias of recurrent weights at the first step too, so delay their input, not their output.
        if isinstance(nodes[source], SYNAPSE_TYPES) and flat_graph.out_degree(source) == 1:
            delayed_edges = delayed_edges - {(source, target)} | set(flat_graph.in_edges(source))
    return delayed_edges


def _get_delay_steps(name: str, node: nir.NIRNode, dt: float) -> int:
    if not isinstance(node, nir.Delay):
        return 0
    delays = np.asarray(node.delay, float) / dt
    rounded_delay = np.rint(delays.max())
    if not np.allclose(delays, rounded_delay, rtol=1e-4, atol=1e-4) or rounded_delay < 0:
        cause = f"the delays of node {name!r} range from {delays.min():g} to {delays.max():g} steps of {dt:g} s"
        raise NirImportError(cause, "A Delay node must have a single, integer number of steps. Check --step.")
    return int(rounded_delay)

"""The intermediate representation (IR) of a network, and its passes and analyses. It does not import torch."""

from hybridc.graph.analysis.op_counts import OperationCounts, count_operations
from hybridc.graph.analysis.summary import Analysis, analyze_graph
from hybridc.graph.build import build_graph, get_edge_names
from hybridc.graph.load import load_spec
from hybridc.graph.network import Graph

__all__ = [
    "Analysis",
    "Graph",
    "OperationCounts",
    "analyze_graph",
    "build_graph",
    "count_operations",
    "get_edge_names",
    "load_spec",
]

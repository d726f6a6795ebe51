"""The intermediate representation that all importers produce: a graph with one operation per node."""

import itertools
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from hybridc.errors import Diagnostic, HybridcError
from hybridc.graph.layers import Shape
from hybridc.spec.fields import INPUT
from hybridc.spec.parsing.yaml_text import YamlValue

ACTIVATION_OPS = ("relu", "tanh", "sigmoid")
SYNAPSE_OPS = ("conv", "linear", "avg_pool", "max_pool", "sum_pool", "global_avg_pool", "channel_avg_pool")
LINEAR_OPS = ("conv", "linear", "avg_pool", "global_avg_pool", "channel_avg_pool", "dropout", "multiply")
HEAD_OPS = (*LINEAR_OPS, *ACTIVATION_OPS, "gelu", "silu", "max_pool", "norm")
TIME_REDUCTION_OPS = ("sum", "last")
DEFAULT_REMEDY = "See docs/import.md for the supported modules and operations."

SpecFields = dict[str, YamlValue]
"""A section of a spec before validation, in the form that YAML parses to."""
NamedTensors = dict[str, Tensor]


class Source(NamedTuple):
    """An incoming edge: the output of `node`, delayed by `delay` steps."""

    node: "Node"
    delay: int = 0


@dataclass(eq=False)
class Node:
    """One operation of a time step. Nodes compare and hash by identity.

    Attributes:
        op: An entry of one of the `*_OPS` tuples, or "input", "add", "concat" or "neuron".
        module_path: Dotted path of the original module; empty for the root module.
        shape: Output shape for one sample and one step.
        sources: Incoming edges. Only "add" and "concat" have more than one.
        fields: Spec fields of the layer, or its `neuron` section. The key "cause" marks an unsupported operation.
        tensors: Parameters and buffers, by their names within a layer.
    """

    op: str
    module_path: str
    shape: Shape
    sources: list[Source] = field(default_factory=list, repr=False)
    fields: SpecFields = field(default_factory=dict)
    tensors: NamedTensors = field(default_factory=dict, repr=False)


def make_module_error(module_path: str, cause: str, remedy: str = DEFAULT_REMEDY) -> HybridcError:
    """Return the error for a module that cannot be imported.

    Args:
        module_path: Dotted path of the module; empty for the root module.
        cause: A predicate whose subject is the module, such as "uses flip, which is unsupported".
        remedy: How to fix the error.
    """
    subject = f"module {module_path!r}" if module_path else "the network"
    return HybridcError(str(Diagnostic(f"{subject} {cause}", remedy)))


def list_ancestors(*nodes: Node, stop_op: str = "") -> list[Node]:
    """Return `nodes` and their transitive sources in breadth-first order.

    Args:
        *nodes: The nodes to start from.
        stop_op: Nodes with this op are included, but their sources are not visited.
    """
    ancestors, visited = list(nodes), set(nodes)
    for node in ancestors:
        for source, _ in node.sources if node.op != stop_op else ():
            if source not in visited:
                visited.add(source)
                ancestors.append(source)
    return ancestors


def check_supported(output: Node) -> None:
    """Raise `HybridcError` if the graph has an unsupported operation that affects its output.

    Args:
        output: The output node of the graph.
    """
    for node in list_ancestors(output):
        if "cause" in node.fields:
            raise make_module_error(node.module_path, node.fields["cause"])


def get_op_fields(node: Node) -> SpecFields:
    """Return the spec fields of a layer that computes the operation of a node.

    Args:
        node: A node whose op is also an op of the spec.
    """
    bias_field = {"bias": "bias" in node.tensors} if node.op in ("conv", "linear") else {}
    return {"op": node.op, **node.fields} | bias_field


def make_layer_name(node: Node, existing_names: Container[str]) -> str:
    """Derive a valid and unique layer name from the module path of a node.

    Args:
        node: The node that becomes a layer.
        existing_names: Names that are already in use.
    """
    stem = re.sub(r"[^A-Za-z0-9]+", "_", node.module_path)[-24:].strip("_")
    if not stem[:1].isalpha() or stem in dir(nn.ModuleDict) or stem in (INPUT, "training"):
        stem = f"{node.op[:10]}_{stem}".rstrip("_")
    candidates = itertools.chain([stem], (f"{stem}_{suffix}" for suffix in itertools.count(2)))
    return next(name for name in candidates if name not in existing_names)

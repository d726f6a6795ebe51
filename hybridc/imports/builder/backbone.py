"""Groups nodes into backbone layers: a neuron is fused with the weights and the norm that compute its drive."""

import networkx as nx
import torch

from hybridc.imports.builder.nodes import (
    ACTIVATION_OPS,
    SYNAPSE_OPS,
    NamedTensors,
    Node,
    Source,
    SpecFields,
    get_op_fields,
    list_ancestors,
    make_layer_name,
    make_module_error,
)
from hybridc.spec.fields import INPUT


class BackboneBuilder:
    """Builds the `backbone.layers` section and the weights for a node and its ancestors.

    Args:
        output: The last node of the backbone.

    Attributes:
        input_shape: Shape of one input frame.
        layers: Spec fields of each layer by name, in execution order.
        layer_names: Layer name of each node whose value is the output of a layer.
        weights: Tensors by their keys in the model's `state_dict`.
    """

    def __init__(self, output: Node) -> None:
        self._output = output
        self._dependencies = _build_dependency_graph(output)
        execution_order = list(nx.dfs_postorder_nodes(self._dependencies, output))
        self.input_shape = next(node.shape for node in execution_order if node.op == "input")
        self.layer_names: dict[Node, str] = {}
        self.weights: NamedTensors = {}
        self._worklist: list[Node] = []
        self._assign_layer_name(output)
        # Building a layer appends its sources to the worklist.
        node_layers = {node: self._build_layer(node) for node in self._worklist}
        self.layers = {self.layer_names[node]: node_layers[node] for node in execution_order if node in node_layers}
        for node, name in self.layer_names.items():
            if node.op == "dropout":
                self.layers[name] |= {"dropout" if key == "rate" else key: value for key, value in node.fields.items()}

    def extract_shared_neuron(self) -> SpecFields:
        """Remove the most common neuron from `layers` and return it, for the spec's top-level `neuron` section."""
        neurons = [self.layers[name]["neuron"] for node, name in self.layer_names.items() if node.op == "neuron"]
        shared_neuron = max(neurons, key=lambda neuron: ("surrogate" in neuron, neurons.count(neuron)))
        for layer in self.layers.values():
            if layer["neuron"] == shared_neuron:
                del layer["neuron"]
                if layer["op"] in ("identity", "max_pool"):  # these ops have no neuron by default
                    layer["neuron"] = {}
        return shared_neuron

    def _assign_layer_name(self, node: Node) -> str:
        """Return the name of the layer whose output is `node`, and enqueue that layer if it is new."""
        if node.op == "input":
            return INPUT
        if node.op == "dropout" and self._can_fuse_dropout(node.sources[0]):
            self.layer_names[node] = self._assign_layer_name(node.sources[0].node)
        if node not in self.layer_names:
            self.layer_names[node] = make_layer_name(node, self.layer_names.values())
            self._worklist.append(node)
        return self.layer_names[node]

    def _build_layer(self, node: Node) -> SpecFields:
        """Return the fields of the layer whose output is `node`, and add its tensors to `weights`."""
        neuron: SpecFields = {"model": "none"}
        if node.op in ("neuron", "multiply", *ACTIVATION_OPS):
            neuron, drive = _get_neuron_fields(node), node.sources[0]
            if drive.node.op == "multiply" and self._can_fuse(drive):
                equations = f"input = {drive.node.fields['factor']!r} * input\n{neuron['model']['step']}"
                neuron, drive = neuron | {"model": neuron["model"] | {"step": equations}}, drive.node.sources[0]
            if drive.node.op in (*SYNAPSE_OPS, "norm", "add") and self._can_fuse(drive):
                layer, tensors = self._build_synapses(drive.node)
            else:
                layer, tensors = {"op": "identity", **self._build_input_fields(drive)}, {}
            tensors = tensors | node.tensors
        else:
            layer, tensors = self._build_synapses(node)
        self.weights |= {f"backbone.layers.{self.layer_names[node]}.{key}": tensor for key, tensor in tensors.items()}
        return layer | {"neuron": neuron}

    def _build_synapses(self, node: Node) -> tuple[SpecFields, NamedTensors]:
        """Return the fields and tensors of a layer without a neuron that computes `node`."""
        if node.op in SYNAPSE_OPS:
            return get_op_fields(node) | self._build_input_fields(node.sources[0]), node.tensors
        if node.op == "norm":
            return self._build_norm(node)
        if node.op == "add" and all(map(self._can_fuse, node.sources)):
            terms = [source.node for source in node.sources]
            if _can_concatenate_weights(terms):
                tensors = {"weight": torch.cat([term.tensors["weight"] for term in terms], 1)}
                if biases := [term.tensors["bias"] for term in terms if "bias" in term.tensors]:
                    tensors["bias"] = torch.stack(biases).sum(0)
                edges = [self._build_edge(term.sources[0]) for term in terms]
                return get_op_fields(terms[0]) | {"bias": bool(biases), "from": edges}, tensors
        if node.op in ("add", "concat", "dropout"):
            source = node.sources[0] if node.op == "dropout" else Source(node)
            return {"op": "identity", **self._build_input_fields(source)}, {}
        cause = f"computes {node.op}, which is supported only at the end of the network and without branches"
        raise make_module_error(node.module_path, cause)

    def _build_norm(self, node: Node) -> tuple[SpecFields, NamedTensors]:
        """Attach a batch norm to the weights that precede it, or else to a frozen identity convolution."""
        source = node.sources[0]
        if source.node.op in ("conv", "linear") and self._can_fuse(source):
            layer, tensors = self._build_synapses(source.node)
        else:
            layer = {"op": "depthwise", "kernel": 1, "frozen": ["weight"], **self._build_input_fields(source)}
            tensors = {"weight": torch.ones(node.shape.channels)}
        frozen_names = [*layer.get("frozen", ()), *(f"norm.{name}" for name in node.fields.get("frozen", ()))]
        layer |= node.fields | ({"frozen": frozen_names} if frozen_names else {})
        return layer | {"norm": True}, tensors | {f"norm.{key}": tensor for key, tensor in node.tensors.items()}

    def _can_fuse(self, source: Source) -> bool:
        """Return whether `source` has one consumer and no delay, and so can be a part of that consumer's layer."""
        return self._dependencies.in_degree(source.node) == 1 and not source.delay

    def _can_fuse_dropout(self, source: Source) -> bool:
        """Return whether a dropout of `source` can be applied to the output of the layer of `source`."""
        node = source.node
        return self._can_fuse(source) and node.op not in ("input", "dropout") and node is not self._output

    def _build_input_fields(self, source: Source) -> SpecFields:
        """Return the `from` and `merge` fields of a layer that reads `source`."""
        if source.node.op not in ("add", "concat"):
            return {"from": [self._build_edge(source)]}
        operands = [Source(operand.node, operand.delay + source.delay) for operand in source.node.sources]
        return {"from": list(map(self._build_edge, operands)), "merge": source.node.op}

    def _build_edge(self, source: Source) -> SpecFields:
        return {"layer": self._assign_layer_name(source.node), "delay": source.delay}


def _get_neuron_fields(node: Node) -> SpecFields:
    """Return the `neuron` section for `node`. An element-wise function becomes a stateless neuron."""
    if node.op == "neuron":
        return node.fields
    expression = f"{node.fields['factor']!r} * input" if node.op == "multiply" else f"{node.op}(input)"
    return {"model": {"step": f"spike = {expression}"}}


def _can_concatenate_weights(terms: list[Node]) -> bool:
    """Return whether the sum of `terms`, as in a recurrent layer, equals one op on their concatenated sources."""
    op, fields = terms[0].op, terms[0].fields
    if op not in ("conv", "linear") or fields.get("groups", 1) > 1 or any(term.fields != fields for term in terms):
        return False
    sources = [term.sources[0].node for term in terms]
    is_flat = op == "linear" and all(node.op == "input" or node.shape[1:] == (1, 1) for node in sources)
    return is_flat or len({node.shape[1:] for node in sources}) == 1


def _build_dependency_graph(output: Node) -> nx.MultiDiGraph:
    """Return a graph with an edge from each ancestor of `output` to each of its sources."""
    graph = nx.MultiDiGraph()
    graph.add_edges_from((node, source.node) for node in list_ancestors(output) for source in node.sources)
    if not {"input", "neuron"} <= {node.op for node in graph}:
        raise make_module_error("", "has no path from its input through a neuron to its output")
    return graph

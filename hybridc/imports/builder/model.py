"""Builds the spec and the model for a node graph. The nodes after the last neuron become the head."""

import itertools
from typing import NamedTuple

import torch

from hybridc.imports.builder.backbone import BackboneBuilder
from hybridc.imports.builder.nodes import (
    HEAD_OPS,
    LINEAR_OPS,
    TIME_REDUCTION_OPS,
    NamedTensors,
    Node,
    SpecFields,
    get_op_fields,
    make_layer_name,
)
from hybridc.model import Model, compile


class ImportResult(NamedTuple):
    """An imported model and its correspondence to the node graph.

    Attributes:
        model: The model, in eval mode.
        layer_names: Backbone layer name of each node whose value is the output of a layer.
        source_tensors: The tensor that was copied to each key of the model's `state_dict`.
    """

    model: Model
    layer_names: dict[Node, str]
    source_tensors: NamedTensors


def build_model(output: Node, step_count: int, name: str, dt_ms: float) -> ImportResult:
    """Build the model that computes a node graph, and copy the graph's tensors into it.

    Args:
        output: The output node. The path to it must contain exactly one of `TIME_REDUCTION_OPS`.
        step_count: Number of time steps of a sample.
        name: The spec's `name`.
        dt_ms: Duration of one step.
    """
    backbone_output, head_nodes = _split_head(output)
    backbone = BackboneBuilder(backbone_output)
    outputs_section, node_stacks = _partition_head(head_nodes, step_count, dt_ms)
    weights, stacks = backbone.weights, []
    for stack_index, nodes in enumerate(node_stacks):
        layers: SpecFields = {}
        for node in nodes:
            layer_name = make_layer_name(node, layers)
            layers[layer_name] = get_op_fields(node)
            prefix = f"head.stacks.{stack_index}.layers.{layer_name}"
            weights |= {f"{prefix}.{key}": tensor for key, tensor in node.tensors.items()}
        stacks.append({"layers": layers})
    input_shape, output_size = backbone.input_shape, output.shape.size
    spec: SpecFields = {
        "name": name,
        "input": {"size": list(input_shape[1:]), "channels": input_shape.channels, "dt_ms": dt_ms, "steps": step_count},
        "neuron": backbone.extract_shared_neuron(),
        "backbone": {"layers": backbone.layers, "variance_floor": 0},
        "outputs": outputs_section,
        "head": {"stacks": stacks, "classifier": False, "variance_floor": 0},
        "task": {"kind": "classify", "classes": output_size} if output_size > 1 else {"kind": "regress", "outputs": 1},
        "train": {"rate_band": None},  # preserve the firing rates of the original network
    }
    with torch.random.fork_rng(devices=[]):
        model = compile(spec)
    state_dict = model.state_dict()
    for key, tensor in weights.items():
        state_dict[key].copy_(tensor.detach().reshape(state_dict[key].shape if tensor.numel() > 1 else ()))
    return ImportResult(model.eval(), backbone.layer_names, weights)


def _split_head(output: Node) -> tuple[Node, list[Node]]:
    """Return the last node of the backbone, and the nodes of the head in execution order."""
    head_nodes, node = list[Node](), output
    while node.op in (*HEAD_OPS, *TIME_REDUCTION_OPS) and (node.op, node.sources[0].node.op) != ("max_pool", "neuron"):
        head_nodes.insert(0, node)
        node = node.sources[0].node
    if moved_count := _count_nodes_to_move_to_backbone(head_nodes):
        return head_nodes[moved_count - 1], head_nodes[moved_count:]
    return node, head_nodes


def _count_nodes_to_move_to_backbone(head_nodes: list[Node]) -> int:
    """Return the length of the prefix of a linear head that ends with its last per-step dropout.

    A linear head runs once, on the sum over the steps, so it cannot apply a different dropout mask at each step.
    """
    per_step_nodes = list(itertools.takewhile(lambda node: node.op not in TIME_REDUCTION_OPS, head_nodes))
    if head_nodes[len(per_step_nodes)].op == "last" or any(node.op not in LINEAR_OPS for node in per_step_nodes):
        return 0
    return max((count for count, node in enumerate(per_step_nodes, 1) if node.fields.get("resample")), default=0)


def _partition_head(head_nodes: list[Node], step_count: int, dt_ms: float) -> tuple[SpecFields, list[list[Node]]]:
    """Return the spec's `outputs` section and the nodes of each stack of the head."""
    reduction_index = next(index for index, node in enumerate(head_nodes) if node.op in TIME_REDUCTION_OPS)
    reduction = head_nodes[reduction_index]
    per_step_nodes, final_nodes = head_nodes[:reduction_index], head_nodes[reduction_index + 1 :]
    outputs_section: SpecFields = {}
    if reduction.op == "last":
        outputs_section = {"intervals_ms": [[(step_count - 1) * dt_ms, step_count * dt_ms]]}
    elif any(node.op not in LINEAR_OPS for node in per_step_nodes):
        return {"count": step_count}, [nodes for nodes in (per_step_nodes, final_nodes) if nodes]
    elif any("bias" in node.tensors for node in per_step_nodes):
        # For an affine f, sum(f(x)) == step_count * f(mean(x)), so f runs only once and its biases are unchanged.
        sum_to_mean = Node("multiply", "", reduction.shape, fields={"factor": 1 / step_count})
        mean_to_sum = Node("multiply", "", reduction.shape, fields={"factor": step_count})
        per_step_nodes = [sum_to_mean, *per_step_nodes, mean_to_sum]
        if final_nodes and final_nodes[0].fields.get("factor") == 1 / step_count:
            per_step_nodes, final_nodes = per_step_nodes[:-1], final_nodes[1:]
    return outputs_section, [per_step_nodes + final_nodes] if per_step_nodes or final_nodes else []

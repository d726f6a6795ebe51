"""Converts a NIR file to a model that sums the output of the file's graph over the steps."""

import re
from pathlib import Path

import nir
import numpy as np
import torch
from numpy.typing import ArrayLike

from hybridc.errors import Diagnostic, InputError
from hybridc.graph.layers import Shape
from hybridc.imports.builder.model import build_model
from hybridc.imports.builder.nodes import Node, Source, SpecFields
from hybridc.imports.nir.dialect import Dialect, check_metadata, infer_dialect
from hybridc.imports.nir.file import (
    NEURON_TYPES,
    REEXPORT_REMEDY,
    SYNAPSE_TYPES,
    DiscreteGraph,
    NirImportError,
    discretize_graph,
    flatten_graph,
    read_nir,
)
from hybridc.imports.nir.neurons import convert_neuron, reduce_to_channels
from hybridc.model import Model

DEFAULT_STEP_COUNT = 100


def from_nir(path: Path, library: str | None = None, step: float | None = None) -> tuple[Model, Dialect]:
    """Import a NIR file.

    Args:
        path: The file to import.
        library: The library that exported the file. If None, it is inferred where possible.
        step: Duration of one step, in the unit of the file's time constants. If None, it is inferred.

    Returns:
        The model, with `DEFAULT_STEP_COUNT` steps per sample, and the dialect that was used to read the file.

    Raises:
        InputError: If the file is invalid or has unsupported nodes.
    """
    graph = read_nir(path)
    try:
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            nir_nodes = [node for _, node in flatten_graph(graph).nodes(data="node")]
            dialect = infer_dialect(nir_nodes, graph.metadata, library, step)
            check_metadata(graph, dialect.step)
            output = _convert_graph(discretize_graph(graph, dialect.step), dialect)
        name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")[:40] or "imported"
        return build_model(output, DEFAULT_STEP_COUNT, name, float(graph.metadata.get("input_dt_ms", 1))).model, dialect
    except NirImportError as error:
        raise InputError(Diagnostic(error.cause, error.remedy, path)) from None
    except InputError as error:
        diagnostics = [Diagnostic(diagnostic.cause, diagnostic.remedy, path) for diagnostic in error.diagnostics]
        raise InputError(*diagnostics) from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise InputError(Diagnostic(f"a node is malformed: {error}", REEXPORT_REMEDY, path)) from None


def _convert_graph(graph: DiscreteGraph, dialect: Dialect) -> Node:
    """Convert `graph` to builder nodes, and return the node that sums its output over the steps."""
    nodes = {graph.input_name: Node("input", graph.input_name, _infer_input_shape(graph))}
    input_shapes = {}
    for name, nir_node in graph.nodes.items():
        if name == graph.input_name:
            continue
        source_names = (source.node_name for source in graph.sources[name])
        shape = input_shapes[name] = next(nodes[source].shape for source in source_names if source in nodes)
        if isinstance(nir_node, NEURON_TYPES):
            fields, parameters = convert_neuron(name, nir_node, shape, dialect)
            nodes[name] = _make_node("neuron", name, shape, fields, **parameters)
        elif isinstance(nir_node, SYNAPSE_TYPES):
            nodes[name] = _convert_synapses(name, nir_node, shape)
        else:
            # An identity neuron at the output keeps all nodes in the backbone, which is valid for any sample length.
            nodes[name] = Node("neuron", name, shape, fields={"model": "none"})
    for name, shape in input_shapes.items():
        sources = [Source(nodes[source.node_name], source.delay) for source in graph.sources[name]]
        nodes[name].sources = sources if len(sources) == 1 else [Source(Node("add", name, shape, sources))]
    output = nodes[graph.output_name]
    if output.sources[0].node.op == "neuron" and not output.sources[0].delay:
        output = output.sources[0].node
    return Node("sum", "", output.shape, [Source(output)])


def _make_node(op: str, name: str, shape: Shape, fields: SpecFields, **arrays: np.ndarray) -> Node:
    tensors = {key: torch.as_tensor(array, dtype=torch.float32) for key, array in arrays.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise NirImportError(f"the weights or parameters of node {name!r} are not finite", REEXPORT_REMEDY)
    return Node(op, name, shape, fields=fields, tensors=tensors)


def _infer_input_shape(graph: DiscreteGraph) -> Shape:
    """Return the shape of one frame. Some exporters include a batch axis, so the first consumer determines the rank."""
    sizes = [int(size) for size in np.ravel(graph.nodes[graph.input_name].input_type["input"])]
    consumer = next(
        graph.nodes[name]
        for name, sources in graph.sources.items()
        if any(source.node_name == graph.input_name for source in sources)
    )
    if isinstance(consumer, nir.Conv1d):
        return Shape(sizes[-2], 1, sizes[-1])
    if isinstance(consumer, nir.Affine | nir.Linear):
        while len(sizes) > 1 and np.prod(sizes) > consumer.weight.shape[1]:
            sizes = sizes[1:]
    return Shape(*[1, 1, *sizes][-3:])


def _convert_synapses(name: str, node: nir.NIRNode, input_shape: Shape) -> Node:
    channels = input_shape.channels
    if isinstance(node, nir.Scale):
        if (np.asarray(node.scale) == 1).all():
            return Node("neuron", name, input_shape, fields={"model": "none"})
        scale = np.broadcast_to(reduce_to_channels(f"{name}.scale", node.scale, input_shape), channels).copy()
        depthwise_fields = {"channels": channels, "kernel": 1, "groups": channels, "frozen": ["weight"]}
        return _make_node("conv", name, input_shape, depthwise_fields, weight=scale)
    if isinstance(node, nir.AvgPool2d | nir.SumPool2d):
        geometry = {"kernel": node.kernel_size, "stride": node.stride, "padding": node.padding}
        fields: SpecFields = {key: np.broadcast_to(size, 2).astype(int).tolist() for key, size in geometry.items()}
        shape = Shape(channels, *_compute_output_size(input_shape, fields))
        return Node("avg_pool" if isinstance(node, nir.AvgPool2d) else "sum_pool", name, shape, fields=fields)

    weight, bias = np.asarray(node.weight), getattr(node, "bias", 0)
    arrays = {"weight": weight} | ({"bias": np.ravel(bias)} if np.any(bias) else {})
    is_linear = isinstance(node, nir.Affine | nir.Linear)
    if weight.shape[1] != (input_shape.size if is_linear else channels / int(node.groups)):
        cause = f"node {name!r} has weight shape {weight.shape}, which does not match input shape {tuple(input_shape)}"
        raise NirImportError(cause, "Export the network again, with an example of one sample and one step.")
    if is_linear:
        return _make_node("linear", name, Shape(len(weight), 1, 1), {"channels": len(weight)}, **arrays)
    if isinstance(node, nir.Conv1d) and input_shape.height > 1:
        cause = f"Conv1d node {name!r} reads a flattened feature map of shape {tuple(input_shape)}"
        raise NirImportError(cause, "Replace the Flatten and the Conv1d with a Conv2d.")
    fields = _get_convolution_fields(name, node)
    return _make_node("conv", name, Shape(len(weight), *_compute_output_size(input_shape, fields)), fields, **arrays)


def _get_convolution_fields(name: str, node: nir.NIRNode) -> SpecFields:
    def to_pair(value: ArrayLike, conv1d_height: int) -> list[int]:
        """Return `value` as [height, width]. A Conv1d is a Conv2d on a single row."""
        if isinstance(node, nir.Conv1d):
            return [conv1d_height, int(np.ravel(value)[0])]
        return np.broadcast_to(value, 2).astype(int).tolist()

    kernel, dilation, padding = to_pair(node.weight.shape[2:], 1), to_pair(node.dilation, 1), node.padding
    if isinstance(padding, str):
        total_padding = [
            (size - 1) * spacing * (padding == "same") for size, spacing in zip(kernel, dilation, strict=True)
        ]
        if any(total % 2 for total in total_padding):
            cause = f"node {name!r} has padding 'same' with kernel {kernel}, which requires asymmetric padding"
            raise NirImportError(cause, "Use an odd kernel size or numeric padding.")
        padding = [total // 2 for total in total_padding]
    else:
        padding = to_pair(padding, 0)
    geometry = {"kernel": kernel, "stride": to_pair(node.stride, 1), "padding": padding, "dilation": dilation}
    return {"channels": len(node.weight), "groups": int(node.groups), **geometry}


def _compute_output_size(input_shape: Shape, fields: SpecFields) -> list[int]:
    """Return the output [height, width] of the convolution or pool with these `fields`."""
    dilations = fields.get("dilation", (1, 1))
    axes = zip(input_shape[1:], fields["kernel"], fields["stride"], fields["padding"], dilations, strict=True)
    return [
        (size + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1
        for size, kernel, stride, padding, dilation in axes
    ]

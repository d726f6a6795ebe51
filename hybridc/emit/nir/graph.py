"""Export of a backbone as a NIR graph. Each edge becomes a Delay and a Conv2d, and a neuron node sums its inputs."""

import io
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import networkx as nx
import nir
import numpy as np
from torch import Tensor

from hybridc.emit.module import load_inference_model
from hybridc.emit.nir.importers import GENERIC_IMPORTER, IMPORTERS, Importer, check_importer, needs_neuron_node
from hybridc.emit.nir.neurons import build_neuron_node, compute_input_gain, get_parameter_values
from hybridc.emit.nir.synapses import split_synapses
from hybridc.errors import Diagnostic, InputError
from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT, BackboneGraph, Layer


def emit_nir(graph: Graph, weights: Mapping[str, Tensor], library: str | None = None) -> bytes:
    """Return the content of backbone.nir.

    Args:
        graph: Network whose backbone is exported.
        weights: The model's `state_dict`.
        library: Key of `IMPORTERS`, or None for a generic file.

    Raises:
        InputError: If NIR or that library cannot represent the backbone.
    """
    importer = IMPORTERS[library] if library else GENERIC_IMPORTER
    nir.write(buffer := io.BytesIO(), _NirExporter(graph, weights).build_graph(importer))
    return buffer.getvalue()


def find_incompatible_libraries(graph: Graph, weights: Mapping[str, Tensor]) -> list[str]:
    """Return the keys of the libraries that would reject or misinterpret the generic file.

    Args:
        graph: Network whose backbone is exported.
        weights: The model's `state_dict`.
    """
    exporter = _NirExporter(graph, weights)
    node_types = {type(node).__name__ for node in exporter.build_graph(GENERIC_IMPORTER).nodes.values()}
    return [
        key
        for key, importer in IMPORTERS.items()
        if importer.is_library
        and (
            any(exporter.iterate_diagnostics(importer))
            or ("IF" in node_types and not importer.supports_if)
            or node_types & set(GENERIC_IMPORTER.pool_types) - set(importer.pool_types)
        )
    ]


class _NirExporter:
    def __init__(self, graph: Graph, weights: Mapping[str, Tensor]) -> None:
        if max_pool_names := [layer.name for layer in graph.backbone.layers if layer.op == "max_pool"]:
            cause = f"NIR has no max-pooling node for layers {', '.join(max_pool_names)}"
            raise InputError(Diagnostic(cause, "Retrain with `op: pool` or `op: avg_pool`."))
        model = load_inference_model(graph, weights)
        self.dt_ms, self.parameter_values, self.synapses, self.biases = graph.dt_ms, {}, {}, {}
        for layer in graph.backbone.layers:
            module = model.backbone.layers[layer.name]
            self.parameter_values[layer.name] = get_parameter_values(layer, weights)
            gain, bias_tensor = compute_input_gain(self.parameter_values[layer.name]), module.effective_bias()
            self.synapses[layer.name] = split_synapses(layer, module, graph.backbone, gain)
            bias = np.zeros(layer.shape.channels) if bias_tensor is None else bias_tensor.numpy()
            self.biases[layer.name] = (bias * gain).astype(np.float32)
        layers = tuple(
            replace(layer, edges=tuple(synapses.edge for synapses in self.synapses[layer.name]))
            for layer in graph.backbone.layers
        )
        self.backbone = replace(graph.backbone, layers=layers)
        self.vector_names = _find_vector_layers(self.backbone)

    def iterate_diagnostics(self, importer: Importer) -> Iterator[Diagnostic]:
        """Yield each reason why `importer` cannot run the backbone."""
        visited_names, delayed_edges = {INPUT}, []
        for layer in _sort_in_execution_order(self.backbone):
            # An edge that closes a cycle has an implicit delay of one step.
            sources = [edge.source for edge in layer.edges if edge.delay > (edge.source not in visited_names)]
            delayed_edges += [f"{source}->{layer.name}" for source in sources]
            visited_names.add(layer.name)
        yield from check_importer(importer, self.backbone, self.parameter_values, list(dict.fromkeys(delayed_edges)))
        if self.backbone.weight_bits:
            yield Diagnostic("NIR cannot express a quantized backbone", "Export to library, onnx or torch.")
        if extra_outputs := self.backbone.outputs[1:]:
            cause = f"NIR importers support only one output, but the head also reads {', '.join(extra_outputs)}"
            yield Diagnostic(cause, "Export to onnx or torch.")
        for name, edge_synapses in self.synapses.items():
            if name not in self.vector_names and any(
                None in synapses.find_square_windows() for synapses in edge_synapses
            ):
                kernel = list(edge_synapses[0].layer.kernel)
                cause = f"NIR kernels are square, and kernel {kernel} of layer {name} cannot be padded to a square"
                yield Diagnostic(cause, f"Give {name} a `kernel` whose sides are both odd or both even, and retrain.")

    def build_graph(self, importer: Importer) -> nir.NIRGraph:
        """Return the NIR graph that `importer` runs correctly, or raise InputError if there is none."""
        if diagnostics := list(self.iterate_diagnostics(importer)):
            raise InputError(*diagnostics)
        backbone, dt = self.backbone, importer.dt_s or self.dt_ms / 1000
        shapes = {name: shape[:1] if name in self.vector_names else shape for name, shape in backbone.shapes.items()}
        nodes = {INPUT: nir.Input(np.array(backbone.input_shape))}
        feedback_nodes: dict[str, nir.NIRNode] = {}
        edges: list[tuple[str, str]] = []
        # Layer names cannot contain a slash, so the keys are unique.
        for layer in _sort_in_execution_order(backbone):
            name, remaining_bias = layer.name, self.biases[layer.name]
            has_neuron_node, is_vector = needs_neuron_node(layer, backbone), name in self.vector_names
            for index, synapses in enumerate(self.synapses[name]):
                source, shape = synapses.edge.source, shapes[synapses.edge.source]
                closes_cycle = source not in nodes  # importers delay such an edge by one step
                edge_nodes = {}
                if delay_steps := synapses.edge.delay - closes_cycle:
                    edge_nodes[f"{name}/delay{index}"] = nir.Delay(np.full(shape, delay_steps * dt))
                # Flattening a vector is a no-op, but it prevents snnTorch from rewiring a self-recurrent layer.
                if is_vector and (source == name or source not in self.vector_names):
                    edge_nodes[f"{name}/flatten{index}"] = nir.Flatten(np.array(shape), -len(shape), -1)
                # The bias goes on the first edge that does not close a cycle, since that is active in the first step.
                zero_bias = 0 * remaining_bias
                bias, remaining_bias = (zero_bias, remaining_bias) if closes_cycle else (remaining_bias, zero_bias)
                node = synapses.build_pool_node()
                is_spiking_average = layer.op != "sum_pool" and layer.neuron.model != "none"
                if type(node).__name__ not in importer.pool_types or is_spiking_average or is_vector:
                    node = synapses.build_weight_node(bias, is_vector=is_vector)
                edge_nodes[f"{name}/conv{index}" if has_neuron_node else name] = node
                edges += itertools.pairwise([source, *edge_nodes, *([name] if has_neuron_node else [])])
                (feedback_nodes if closes_cycle else nodes).update(edge_nodes)
            if has_neuron_node:
                values = self.parameter_values[name]
                nodes[name] = build_neuron_node(
                    layer.neuron, values, shapes[name], dt, supports_if=importer.supports_if
                )
        nodes |= feedback_nodes | {"/output": nir.Output(np.array(shapes[backbone.output.name]))}
        edges.append((backbone.output.name, "/output"))

        # A file stores its nodes in alphabetical order, which determines where nirtorch closes each cycle.
        digit_count = len(str(len(nodes)))
        node_names = {
            key: f"n{index:0{digit_count}}_{key.strip('/').replace('/', '_').replace('-', '_')}"
            for index, key in enumerate(nodes)
        }
        metadata: dict[str, float | str] = {"dt": dt, "input_dt_ms": self.dt_ms}
        if importer is IMPORTERS["sinabs"]:
            metadata["neurons"] = "sinabs"  # its IF nodes differ from NIR's definition
        return nir.NIRGraph(
            {node_names[key]: node for key, node in nodes.items()},
            [(node_names[source], node_names[target]) for source, target in edges],
            metadata=metadata,
        )


def _find_vector_layers(backbone: BackboneGraph) -> set[str]:
    """Return the linear layers of a network whose input is one row, where square kernels would be mostly zeros."""
    linear_names = {x.name for x in backbone.layers if x.extent == x.merged_shape[1:] and x.padding == (0, 0)}
    successor_names = {successor for name in linear_names for successor in backbone.digraph.successors(name)}
    is_single_row = backbone.input_shape.height == 1 < backbone.input_shape.width
    return linear_names if is_single_row and successor_names <= linear_names else set()


def _sort_in_execution_order(backbone: BackboneGraph) -> list[Layer]:
    """Order the layers so that each follows at least one source, and all sources whose edge cannot close a cycle."""
    components = {name: members for members in nx.strongly_connected_components(backbone.digraph) for name in members}
    sorted_layers: dict[str, Layer] = {}
    pending_layers = list(backbone.step_order)

    def is_ready(layer: Layer) -> bool:
        back_edges = [edge for edge in layer.edges if edge.source != INPUT and edge.source not in sorted_layers]
        can_close_cycles = all(edge.delay and edge.source in components[layer.name] for edge in back_edges)
        return len(back_edges) < len(layer.edges) and can_close_cycles

    while pending_layers:
        layer = next(filter(is_ready, pending_layers), None)
        if layer is None:
            edges = [(edge.source, layer.name) for layer in pending_layers for edge in layer.edges if not edge.delay]
            edge_names = ", ".join(f"{source}->{target}" for source, target in edges if source in components[target])
            cause = "NIR importers delay the edge that closes a cycle by one step, but that edge has delay 0"
            raise InputError(Diagnostic(cause, f"Set `delay: 1` on {edge_names} in backbone.edges, and retrain."))
        pending_layers.remove(layer)
        sorted_layers[layer.name] = layer
    return list(sorted_layers.values())

"""Holds the graph of one step and maps each traced tensor to the nodes that produced its elements.

A tensor is traced if it depends on the input. It then has a provenance tensor of the same shape, whose integers encode
for each element its node, its step and its offset in the node's feature map:
`(node_index * MAX_STEPS + step + 1) * MAX_MAP_SIZE + offset`.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hybridc.graph.layers import Shape
from hybridc.imports.builder.nodes import NamedTensors, Node, Source, SpecFields
from hybridc.imports.tracing.errors import TaintedValueError, UnsupportedError
from hybridc.imports.tracing.parameters import find_leaves, is_masked_parameter, make_computed_tensor_error

MAX_MAP_SIZE = 2**24
MAX_STEPS = 2**20
NODE_STRIDE = MAX_STEPS * MAX_MAP_SIZE
STATIC_STEP = -1  # the step index of an input that is constant over time


class Signal(NamedTuple):
    """The contents of a tensor that consists of complete feature maps of one node.

    Attributes:
        node: The node that produced the maps.
        steps: The step index of each map, of shape `(maps,)`.
    """

    node: Node
    steps: Tensor

    def to_source(self, consumer_steps: Tensor) -> Source:
        """Return the edge through which a consumer reads this signal.

        Args:
            consumer_steps: The step at which each map is read, of shape `(maps,)`.

        Raises:
            UnsupportedError: If the maps are read with different delays.
        """
        delays = (consumer_steps - self.steps).unique()
        if self.steps[0] == STATIC_STEP:
            return Source(self.node)
        if len(delays) > 1:
            raise UnsupportedError("combines time steps with inconsistent delays")
        return Source(self.node, int(delays))


class TensorNodeMap:
    """Base class of the tracer, which creates nodes and tracks the provenance of tensors.

    Args:
        network: The root module.
        frame_shape: Shape of one input frame.
        step_count: Number of steps of the example input.
    """

    def __init__(self, network: nn.Module, frame_shape: Shape, step_count: int) -> None:
        self.step_count = step_count
        self.module_paths = {module: path for path, module in network.named_modules()}
        self._module_stack = [network]
        self._provenance = WeakIdKeyDictionary()
        self._nodes: list[Node] = []
        self._node_indices: dict[Node, int] = {}
        self._node_cache: dict[Hashable, Node] = {}
        self._interned_tensors = defaultdict[Hashable, list[Tensor]](list)
        self._parameter_dependent = WeakIdKeyDictionary()  # tensors that depend on detached parameter values
        self.input_node = self._get_or_create_node("input", frame_shape, [])

    @property
    def _current_module_path(self) -> str:
        return self.module_paths[self._module_stack[-1]]

    def bind(self, tensor: Tensor, signal: Signal) -> Tensor:
        """Record the provenance of a tensor, and return the tensor.

        Args:
            tensor: A tensor of any shape whose elements, in row-major order, are the maps of `signal`.
            signal: The node and the steps of these maps.
        """
        map_bases = (self._node_indices[signal.node] * MAX_STEPS + signal.steps + 1) * MAX_MAP_SIZE
        if signal.node.op == "unsupported":
            self._provenance[tensor] = map_bases.new_full(tensor.shape, int(map_bases[0]))
        elif tensor.numel() != len(map_bases) * signal.node.shape.size:
            raise UnsupportedError("broadcasts a feature map")
        else:
            self._provenance[tensor] = (map_bases[:, None] + torch.arange(signal.node.shape.size)).view(tensor.shape)
        return tensor

    def _is_traced(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._provenance

    def _merge_signals(self, op: str, signals: list[Signal]) -> Signal:
        """Combine `signals` with `op`, "add" or "concat". An addition of all steps becomes a "sum" node."""
        shapes = [signal.node.shape for signal in signals]
        if len({len(signal.steps) for signal in signals}) > 1 or (op == "add" and len(set(shapes)) > 1):
            raise UnsupportedError("merges feature maps of different shapes")
        if len(signals) == 1:
            return signals[0]
        steps = torch.stack([signal.steps for signal in signals]).amax(0)
        sources, shape = [], shapes[0]
        for node, delay in (signal.to_source(steps) for signal in signals):
            if node.op == op:  # flatten nested merges
                sources += [Source(operand.node, delay + operand.delay) for operand in node.sources]
            else:
                sources.append(Source(node, delay))
        if op == "concat":
            size = shape[1:] if len({operand_shape[1:] for operand_shape in shapes}) == 1 else (1, 1)
            shape = Shape(sum(operand_shape.size for operand_shape in shapes) // (size[0] * size[1]), *size)
        undelayed_sources = [source for source in sources if not source.delay]
        sources_of_time_sum = (Source(node, delay) for node, _ in undelayed_sources for delay in range(self.step_count))
        if (
            op == "add"
            and len(sources) == len(undelayed_sources) * self.step_count
            and Counter(sources) == Counter(sources_of_time_sum)
        ):
            op, sources = "sum", undelayed_sources
            if len(sources) > 1:
                sources = [Source(self._get_or_create_node("add", shape, sources))]
        return Signal(self._get_or_create_node(op, shape, sources), steps)

    def _record_unary_op(
        self, op: str, x: Tensor, shape: Shape | None = None, fields: SpecFields | None = None, *weights: Tensor | None
    ) -> Signal:
        """Return the signal of `op` applied to `x`. `weights` are its weight and bias; `shape` defaults to `x`'s."""
        named_weights = zip(("weight", "bias"), weights, strict=False)
        tensors = {name: tensor for name, tensor in named_weights if tensor is not None}
        source_node, steps = self._get_signal(x)
        if any(map(self._is_traced, tensors.values())):
            raise UnsupportedError("has weights that depend on the input")
        node = self._get_or_create_node(op, shape or source_node.shape, [Source(source_node)], fields, tensors)
        return Signal(node, steps)

    def _get_or_create_node(
        self,
        op: str,
        shape: Shape,
        sources: list[Source],
        fields: SpecFields | None = None,
        tensors: NamedTensors | None = None,
    ) -> Node:
        """Return the node of an operation. Identical operations of one module share a node across all steps."""
        tensors = {name: self._intern_tensor(tensor) for name, tensor in (tensors or {}).items()}
        node = Node(op, self._current_module_path, shape, list(sources), fields or {}, tensors)
        key = (op, node.module_path, *sources, repr(fields), *map(id, node.tensors.values()))
        if key not in self._node_cache:
            for name, tensor in tensors.items() if torch.is_grad_enabled() else ():
                if tensor in self._parameter_dependent and tensor.requires_grad:
                    raise make_computed_tensor_error(name)
                if is_masked_parameter(name, tensor):
                    if op == "norm":
                        raise UnsupportedError(f"has a mask on its {name}")
                    node.fields["keep_zeros"] = True
            self._node_cache[key] = node
            self._node_indices[node] = len(self._nodes)
            self._nodes.append(node)
        return self._node_cache[key]

    def _intern_tensor(self, tensor: Tensor) -> Tensor:
        """Return a canonical object for a tensor that the current module recomputes with equal values at each step."""
        if isinstance(tensor, nn.Parameter):
            return tensor
        candidates = self._interned_tensors[self._module_stack[-1], *map(id, find_leaves(tensor))]
        for candidate in candidates:
            if candidate is tensor or candidate.equal(tensor):
                return candidate
        candidates.append(tensor)
        return tensor

    def _make_unsupported_signal(self, error: Exception) -> Signal:
        """Return a signal that defers `error` until the network's output is found to depend on it."""
        if isinstance(error, TaintedValueError):
            node = error.node
        else:
            node = self._get_or_create_node("unsupported", Shape(1, 1, 1), [], {"cause": str(error)})
        return Signal(node, torch.zeros(1, dtype=torch.long))

    def _get_provenance(self, x: Tensor) -> Tensor:
        """Return the provenance of `x`: -1 for a floating-point constant, and `x` itself for an index tensor."""
        if x in self._provenance:
            return self._provenance[x]
        return torch.full(x.shape, -1) if x.is_floating_point() else x.cpu()

    def _get_signal(self, x: object) -> Signal:
        return self._decode_provenance(self._provenance.get(x) if isinstance(x, Tensor) else None)

    def _decode_provenance(self, provenance: Tensor | None) -> Signal:
        """Return the signal that `provenance` encodes, which must consist of complete, ordered maps of one node."""
        if provenance is None or provenance.min() < 0:
            raise UnsupportedError("combines a constant with a tensor that depends on the input")
        node_indices = {int(bound) // NODE_STRIDE for bound in provenance.aminmax()}
        nodes = [self._nodes[index] for index in node_indices]
        for node in nodes:
            if node.op == "unsupported":
                raise TaintedValueError(node)
        map_size = nodes[0].shape.size
        if len(nodes) == 1 and not provenance.numel() % map_size:
            maps = provenance.reshape(-1, map_size)
            if not (maps[:, 0] % MAX_MAP_SIZE).any() and (maps - maps[:, :1] == torch.arange(map_size)).all():
                return Signal(nodes[0], maps[:, 0] // MAX_MAP_SIZE % MAX_STEPS - 1)
        module_paths = sorted({repr(node.module_path) for node in nodes})
        if len({node.op for node in nodes}) == 1 and len(module_paths) > 1:
            raise UnsupportedError(
                f"stacks the results of different modules ({', '.join(module_paths)}); all steps must use one module"
            )
        raise UnsupportedError("reads a sliced or reordered feature map")

    def _check_spatial_layout(self, x: Tensor) -> None:
        """Check that the last three axes of `x` are the channels, height and width of its node."""
        if (shape := self._get_signal(x).node.shape) != x.shape[-3:]:
            raise UnsupportedError(f"reads a feature map of shape {tuple(shape)} as {tuple(x.shape[-3:])}")

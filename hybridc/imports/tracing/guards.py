"""Detects behavior that the traced graph does not capture, even if it does not affect the output on the example."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hybridc.graph.layers import Shape
from hybridc.imports.builder.nodes import Node, list_ancestors, make_module_error
from hybridc.imports.tracing.errors import TaintedValueError, UnsupportedError
from hybridc.imports.tracing.operations import OperationHandlers, to_map_shape
from hybridc.imports.tracing.tensor_nodes import Signal

# Functions that expose a tensor's values to Python, directly or through the shape of their result.
VALUE_READ_FUNCTIONS = {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__contains__", "__array__"}
VALUE_READ_FUNCTIONS |= {"item", "tolist", "numpy", "__dlpack__", "equal", "allclose", "is_nonzero"}
VALUE_READ_FUNCTIONS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}
IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}


class ValueRead(NamedTuple):
    """A call that exposes the values of a traced tensor to Python."""

    module_path: str
    function_name: str


class TraceGuards(OperationHandlers):
    """Mixin of the tracer that checks for data-dependent control flow and for writes to parameters and states."""

    def __init__(self, network: nn.Module, frame_shape: Shape, step_count: int) -> None:
        super().__init__(network, frame_shape, step_count)
        self._value_reads: list[ValueRead] = []
        self._parameter_names_by_storage = {
            parameter.untyped_storage().data_ptr(): name
            for name, parameter in network.named_parameters()
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
        }
        self._drive_nodes = defaultdict[nn.Module, set[Node]](set)  # the inputs of each neuron module, over all steps

    def check_value_reads(self) -> None:
        """Raise `HybridcError` if the values of a traced tensor were exposed to Python."""
        if self._value_reads:
            module_path, function_name = self._value_reads[0]
            cause = (
                f"reads a tensor that depends on the input with {function_name}, "
                "so its control flow may depend on the data"
            )
            remedy = "Remove that call. Tracing records only the branches that the example executes."
            raise make_module_error(module_path, cause, remedy)

    def _try_record_value_read(self, name: str, args: Sequence[object]) -> bool:
        """Record a call of function `name` if it exposes the values of traced `args`, and return whether it does."""
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
        if any(map(self._is_traced, indices)):
            function_name = "indexing"
        elif name in VALUE_READ_FUNCTIONS or (name == "where" and len(args) == 1):
            function_name = f"{name.strip('_')}()"
        else:
            return False
        self._value_reads.append(ValueRead(self._current_module_path, function_name))
        return True

    def _check_parameter_write(self, function: Callable[..., object], target: object) -> None:
        """Reject a call of `function` that modifies its first argument `target`, if that is a trainable parameter."""
        name = getattr(function, "__name__", "")
        is_in_place = name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith(("__", "grad_")))
        sets_data = name == "__set__" and getattr(function, "__self__", None) is torch._C.TensorBase.data
        if not ((is_in_place or sets_data) and isinstance(target, Tensor)) or nn.parameter.is_lazy(target):
            return
        if parameter_name := self._parameter_names_by_storage.get(target.untyped_storage().data_ptr()):
            cause = f"overwrites the trainable parameter {parameter_name!r} in its forward pass, which is unsupported"
            remedy = "Remove that write, or call requires_grad_(False) on the network to import it for inference."
            raise make_module_error(self._current_module_path, cause, remedy)

    def _track_parameter_dependence(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Mark the `results` that depend on a parameter without a gradient path, such as a magnitude pruning mask."""
        for result in results:
            if any(x in self._parameter_dependent or (x.requires_grad and not result.requires_grad) for x in inputs):
                self._parameter_dependent[result] = True

    def _bind_state(self, module: nn.Module, outputs: Sequence[object], shape: tuple[int, ...], step: int) -> None:
        """Bind the state tensors of a neuron `module` to an unsupported node. `shape` is `(batch, *frame_shape)`."""
        cause = "has a state that external code reads; only its spikes and its returned voltage can be imported"
        node = self._get_or_create_node("state", to_map_shape(shape[1:]), [], {"cause": cause})
        for tensor in _iterate_state_tensors(module, outputs):
            if tensor.shape[-len(shape) :] == shape and not self._is_traced(tensor):
                self.bind(tensor, Signal(node, torch.full((tensor.numel() // node.shape.size,), step)))

    def _check_state_unchanged(self, module: nn.Module, arguments: Sequence[object]) -> None:
        """Reject a neuron `module` whose traced state tensors are not those that its previous call produced."""
        module_path = self.module_paths[module]
        for tensor in filter(self._is_traced, _iterate_state_tensors(module, arguments)):
            with suppress(UnsupportedError, TaintedValueError):
                node = self._get_signal(tensor).node
                if node.module_path == module_path and node.op in ("neuron", "state"):
                    continue
            raise make_module_error(module_path, "has a state that external code modifies between steps")

    def _record_drive(self, module: nn.Module, x: Tensor, step_count: int) -> None:
        for provenance in self._provenance[x].reshape(step_count, -1) if self._is_traced(x) else ():
            with suppress(UnsupportedError, TaintedValueError):  # the first step of a recurrence reads constants
                self._drive_nodes[module].add(self._decode_provenance(provenance).node)

    def _check_steps_share_weights(self, module: nn.Module, last_drive: Node) -> None:
        """Reject a neuron `module` whose drive at any step uses weights that `last_drive` does not."""
        last_weights = _collect_weights(last_drive)
        all_weights = _collect_weights(*self._drive_nodes[module])
        if module_paths := {path for key, path in all_weights.items() if key not in last_weights}:
            examples = ", ".join(map(repr, sorted(module_paths)[:3]))
            raise UnsupportedError(
                f"reads a different module or different weights at each step ({examples}); all steps must share them"
            )


def _collect_weights(*drives: Node) -> dict[tuple[object, ...], str]:
    """Map a key for each set of weights between `drives` and the preceding neurons to the path of its module."""
    return {
        (node.module_path, *map(id, node.tensors.values())): node.module_path
        for node in list_ancestors(*drives, stop_op="neuron")
        if node.tensors and node.op != "neuron"
    }


def _iterate_state_tensors(module: nn.Module, call_values: Sequence[object]) -> Iterator[Tensor]:
    """Iterate over the tensors among `call_values` and the attributes, buffers and memories of `module`."""
    attributes = (*vars(module).values(), *module._buffers.values(), *getattr(module, "_memories", {}).values())
    return (value for value in (*call_values, *attributes) if isinstance(value, Tensor))

"""Packing of a backbone's parameters into the flat array that the kernels read, and unpacking of its gradient."""

from collections.abc import Iterator, Mapping
from operator import getitem

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor, nn

from hybridc.backends.event.kernels.saturation import pack_scales
from hybridc.backends.event.llvm.function import Function, Signature
from hybridc.backends.event.llvm.jit import Kernel
from hybridc.backends.event.llvm.values import I64, U8, U32, Value, Variable
from hybridc.backends.event.plan.delays import collapse_weight
from hybridc.backends.event.plan.dynamics import Dynamics
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.tensors import get_layer_tensors
from hybridc.emit.protocols import EmittedLayers
from hybridc.formulas import Expr, evaluate_formulas, make_symbol
from hybridc.formulas.expression import UNIT, FunctionTable
from hybridc.graph.backbone import BackboneGraph

# `regions` has one row (address, address of a copy, byte count) per memory region.
COUNT_CHANGES_SIGNATURE: Signature = {"regions": I64, "region_count": None}
MAX_ROUNDING_UNITS = 16  # an upper bound on how far a fixed-point excess exceeds its exact value, in multiples of UNIT
_NUMPY_FUNCTIONS: FunctionTable = {
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "floor", "where")},
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "relu": lambda x: np.maximum(x, 0),
    "detach": lambda x: x,
}

type BackboneTensors = Mapping[str, Mapping[str, Tensor]]
"""For each layer, the results of `get_layer_tensors` and, if it has learned delays, of `collapse_weight`."""


def collect_tensors(backbone: BackboneGraph, layers: EmittedLayers, *, training: bool) -> BackboneTensors:
    """Return the tensors that the kernels of the collapsed backbone read.

    Args:
        backbone: The lowered backbone, before its delays are collapsed.
        layers: Its emitted layers.
        training: The value that was passed to `collapse_delays`.
    """
    tensors = {layer.name: get_layer_tensors(layer, layers[layer.name]) for layer in backbone.layers}
    for layer in backbone.layers:
        if any(edge.tap for edge in layer.edges):
            weight = tensors[layer.name]["weight"]
            tensors[layer.name] |= collapse_weight(backbone, layer, layers[layer.name], weight, training=training)
    return tensors


def get_differentiable_tensors(layout: Layout, tensors: BackboneTensors) -> list[Tensor]:
    """Return the tensors whose gradients the backward kernel computes, in packing order.

    Args:
        layout: The backbone's layout.
        tensors: The result of `collect_tensors`.
    """
    return [
        tensors[name][key]
        for name, dynamics in layout.dynamics.items()
        for key in ("weight", *dynamics.neuron.learned_names, *["delays.probes"] * (layout.delay_counts[name] > 1))
    ]


def pack_weights(layout: Layout, tensors: BackboneTensors) -> np.ndarray:
    """Return the kernels' `weights` argument: a flat array, int16 if `layout.uses_integers` and otherwise float32.

    Args:
        layout: The backbone's layout. Its `_plan_weights` describes the order of the values.
        tensors: The result of `collect_tensors`.
    """
    scale_tables = {}
    for name in layout.scale_table_offsets:
        weight, scale_tables[name] = pack_scales(layout.dynamics[name].neuron, tensors[name])
        tensors = {**tensors, name: {**tensors[name], "weight": weight}}
    arrays = [tensor.numpy(force=True).ravel() for tensor in get_differentiable_tensors(layout, tensors)]
    with np.errstate(all="ignore"):
        for name, dynamics in layout.dynamics.items():
            parameter_values = {
                make_symbol(parameter.name): tensors[name][parameter.name].numpy(force=True)
                for parameter in dynamics.neuron.used_parameters
            }
            arrays += map(np.ravel, evaluate_formulas(dynamics.float_constants, parameter_values, _NUMPY_FUNCTIONS))
            if layout.maps[name].skips_tiles:
                arrays.append(_compute_quiescence_table(dynamics, parameter_values, UNIT * layout.uses_integers))
            if layout.uses_saturation:
                arrays.append(scale_tables[name])
            if layout.delay_counts[name] > 1:
                delays = tensors[name]["delays.values"].numpy(force=True).ravel()
                delay_offsets = delays * layout.maps[name].size_with_margins
                arrays.append(delay_offsets.astype(np.int32).view(np.float32))
        source = np.concatenate([*arrays, np.zeros(1, np.float32)], dtype=np.float32)
        source = np.rint(source / UNIT).clip(-32768, 32767).astype(np.int16) if layout.uses_integers else source
    # Unlike NumPy's allocator, PyTorch's aligns to a cache line.
    packed_weights = torch.empty(len(layout.packing_indices), dtype=torch.from_numpy(source).dtype, device="cpu")
    return source.take(layout.packing_indices, out=packed_weights.numpy(), mode="clip")


@torch.no_grad()
def pack_inference_weights(layout: Layout, backbone: BackboneGraph, layers: EmittedLayers) -> np.ndarray:
    """Collect and pack the weights for inference.

    Args:
        layout: The layout of `collapse_delays(backbone)`.
        backbone: The lowered backbone.
        layers: Its emitted layers.
    """
    return pack_weights(layout, collect_tensors(backbone, layers, training=False))


def unpack_gradients(layout: Layout, packed_grads: np.ndarray, tensors: list[Tensor]) -> list[Tensor]:
    """Return the gradient of each tensor, summed over all of its copies in the packed weights.

    Args:
        layout: The backbone's layout.
        packed_grads: The `(weight_grad_size,)` gradient of the packed weights.
        tensors: The result of `get_differentiable_tensors`.
    """
    sizes = [tensor.numel() for tensor in tensors]
    flat_grads = np.bincount(layout.packing_indices[: layout.weight_grad_size], packed_grads, sum(sizes))[: sum(sizes)]
    grads = torch.from_numpy(flat_grads.astype(np.float32)).split(sizes)
    return [grad.view(tensor.shape) for grad, tensor in zip(grads, tensors, strict=True)]


def _compute_quiescence_table(
    dynamics: Dynamics, parameter_values: dict[Expr, np.ndarray], rounding_unit: float
) -> np.ndarray:
    """Return the quiescence gains, followed by the distances from the resting excess to a spike and to a site."""
    bounds = dynamics.quiescence_bounds
    assert bounds is not None
    formulas = [bounds.resting_excess, *bounds.coefficients]
    resting_excess, *coefficients = evaluate_formulas(formulas, parameter_values, _NUMPY_FUNCTIONS)
    window_start = (
        evaluate_formulas([dynamics.window_start], parameter_values, _NUMPY_FUNCTIONS)[0]
        if dynamics.has_sparse_backward and dynamics.window_start is not None
        else -np.inf
    )
    spike_headroom = np.min(-resting_excess) - MAX_ROUNDING_UNITS * rounding_unit
    site_headroom = np.min(window_start - resting_excess)
    return np.append(bounds.compute_gains(coefficients) + rounding_unit, [spike_headroom, site_headroom])


def build_count_changes(module: ir.Module) -> None:
    """Add the `count_changes` kernel to `module`. It returns the number of regions that differ from their copies."""
    fn = Function(module, "count_changes", COUNT_CHANGES_SIGNATURE)
    change_count = Variable(fn, 0)
    for row_start in fn.for_range(0, fn.args.region_count * 3, 3):
        original, copy = (fn.to_array(fn.args.regions[row_start + column], U8).raw for column in range(2))
        comparison = fn.call_external("memcmp", U32, original, copy, fn.args.regions[row_start + 2].raw)
        change_count.value += Value(fn, comparison).ne(0).to_bitmask()
    fn.emit_return(change_count.value)


class PackedWeightCache:
    """Packed weights for inference, where packing in every call would dominate the run time.

    Version counters miss writes through `.data` or NumPy, so `is_valid` compares the parameters with a copy bytewise.

    Args:
        weights: The packed weights.
        layers: The modules from whose parameters and buffers they were packed.
        count_changes: The kernel of `build_count_changes`.
    """

    def __init__(self, weights: np.ndarray, layers: nn.Module, count_changes: Kernel) -> None:
        self.weights, self.address, self._count_changes = weights, weights.ctypes.data, count_changes
        self._containers, self._names = zip(*_iterate_tensor_slots(layers), strict=True)
        self._tensor_addresses = self._get_tensor_addresses()
        # These references keep the addresses in `_regions` valid, even if the parameters are replaced.
        storages = [container[name].untyped_storage() for container, name in _iterate_tensor_slots(layers)]
        unique_storages = {storage.data_ptr(): storage for storage in storages}.values()
        self._storage_pairs = [(storage, storage.clone()) for storage in unique_storages]
        self._regions = np.array(
            [(storage.data_ptr(), copy.data_ptr(), len(storage)) for storage, copy in self._storage_pairs]
        )
        self._kernel_arguments = (self._regions.ctypes.data, len(self._regions))

    def is_valid(self) -> bool:
        """Return whether all parameters and buffers have the same addresses and contents as when they were packed."""
        has_same_addresses = self._get_tensor_addresses() == self._tensor_addresses
        return has_same_addresses and not self._count_changes(*self._kernel_arguments)

    def _get_tensor_addresses(self) -> list[int] | None:
        try:
            return list(map(Tensor.data_ptr, map(getitem, self._containers, self._names)))  # type: ignore[arg-type]
        except KeyError:  # pruning and parametrizations rename a weight
            return None


def _iterate_tensor_slots(layers: nn.Module) -> Iterator[tuple[dict[str, Tensor], str]]:
    """Yield the dict and the key under which each parameter and buffer is stored."""
    for module in layers.modules():
        for container in (module._parameters, module._buffers):
            yield from ((container, name) for name, tensor in container.items() if tensor is not None)  # type: ignore[misc]

"""Handlers that convert calls of PyTorch functions to nodes."""

from collections.abc import Sequence
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from hybridc.graph.layers import Shape
from hybridc.imports.builder.nodes import ACTIVATION_OPS, Source, SpecFields
from hybridc.imports.tracing.errors import UnsupportedError
from hybridc.imports.tracing.tensor_nodes import NODE_STRIDE, Signal, TensorNodeMap

NORM_DEFAULTS = {"norm_eps": 1e-5, "norm_momentum": 0.1}
# This neuron outputs the increments of a running maximum, whose sum over the steps is the maximum.
RUNNING_MAX_EQUATIONS = (
    "spike = where(started > 0, relu(input - peak), input)\n"
    "peak = where(started > 0, where(input > peak, input, peak), input)\n"
    "started = 1\n"
)

TorchArgument = Any
"""An argument of an intercepted PyTorch function, whose type depends on the function and its overload."""
IntOrPair = int | Sequence[int]


class OperationHandlers(TensorNodeMap):
    """Mixin of the tracer with a method `on_NAME` for each supported PyTorch function NAME.

    A handler receives the function's result followed by the function's own arguments, so its parameters have PyTorch's
    names and order. It returns the signal of the result, or raises `UnsupportedError`.
    """

    def on_linear(self, result: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Signal:
        if input.shape[-1] != self._get_signal(input).node.shape.size:
            raise UnsupportedError("applies a linear layer to a part of a feature map")
        return self._record_unary_op("linear", input, Shape(len(weight), 1, 1), {"channels": len(weight)}, weight, bias)

    def on_conv2d(
        self,
        result: Tensor,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *args: TorchArgument,
        **kwargs: TorchArgument,
    ) -> Signal:
        options = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1} | kwargs
        options |= dict(zip(("stride", "padding", "dilation", "groups"), args, strict=False))
        if isinstance(options["padding"], str):
            is_same_padding = options["padding"] == "same"
            axes = zip(weight.shape[2:], _pair(options["dilation"]), strict=True)
            total_padding = [(kernel_size - 1) * dilation for kernel_size, dilation in axes]
            if is_same_padding and any(total % 2 for total in total_padding):
                raise UnsupportedError("has padding='same' with a kernel that requires asymmetric padding")
            options["padding"] = [total // 2 * is_same_padding for total in total_padding]
        geometry = {name: value if name == "groups" else _to_pair(value) for name, value in options.items()}
        fields = {"channels": len(weight), "kernel": _to_pair(weight.shape[2:]), **geometry}
        self._check_spatial_layout(input)
        return self._record_unary_op("conv", input, to_map_shape(result.shape[-3:]), fields, weight, bias)

    def _record_pool(
        self,
        op: str,
        result: Tensor,
        input: Tensor,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        *_: object,
    ) -> Signal:
        geometry = {"kernel": kernel_size, "stride": stride or kernel_size, "padding": padding}
        fields = {name: _to_pair(value) for name, value in geometry.items()}
        self._check_spatial_layout(input)
        return self._record_unary_op(op, input, to_map_shape(result.shape[-3:]), fields)

    def on_max_pool2d(
        self, *args: TorchArgument, dilation: IntOrPair = 1, ceil_mode: bool = False, **kwargs: TorchArgument
    ) -> Signal:
        if ceil_mode or _to_pair(dilation) != [1, 1] or kwargs.pop("return_indices", False) or args[5:]:
            raise UnsupportedError("uses max_pool2d with dilation, ceil_mode or return_indices")
        return self._record_pool("max_pool", *args, **kwargs)

    def on_avg_pool2d(self, *args: TorchArgument, **kwargs: TorchArgument) -> Signal:
        if args[5:] != (False, True, None)[: len(args[5:])]:
            raise UnsupportedError("uses avg_pool2d with ceil_mode, divisor_override or count_include_pad=False")
        return self._record_pool("avg_pool", *args, **kwargs)

    def _record_adaptive_pool(self, op: str, result: Tensor, input: Tensor, *_: object, **__: object) -> Signal:
        kernel_height, height_remainder = divmod(input.shape[-2], result.shape[-2])
        kernel_width, width_remainder = divmod(input.shape[-1], result.shape[-1])
        if height_remainder or width_remainder:
            raise UnsupportedError("uses adaptive pooling with windows of unequal size")
        return self._record_pool(op, result, input, (kernel_height, kernel_width))

    on_adaptive_avg_pool2d = partialmethod(_record_adaptive_pool, "avg_pool")
    on_adaptive_max_pool2d = partialmethod(_record_adaptive_pool, "max_pool")

    def on_avg_pool1d(
        self, result: Tensor, input: Tensor, kernel_size: IntOrPair, stride: IntOrPair | None = None, *_: object
    ) -> Signal:
        """Handle SpikingJelly's `VotingLayer`, which averages a disjoint group of neurons for each class."""
        class_count, group_size = result.shape[-1], _pair(kernel_size)[0]
        has_other_stride = stride and _pair(stride)[0] != group_size
        if self._get_signal(input).node.shape != (class_count * group_size, 1, 1) or has_other_stride:
            raise UnsupportedError("uses avg_pool1d, which is supported only as a VotingLayer")
        return self._record_unary_op("channel_avg_pool", input, Shape(class_count, 1, 1), {"channels": class_count})

    def on_batch_norm(
        self, result: Tensor, input: Tensor, mean: Tensor, variance: Tensor, **kwargs: TorchArgument
    ) -> Signal:
        signal, module = self._get_signal(input), self._module_stack[-1]
        if kwargs["training"] or len(mean) != signal.node.shape.channels or len(input) != len(signal.steps):
            raise UnsupportedError("is a batch norm without running statistics, or not over a layer's channels")
        tensors = {name: kwargs[name] for name in ("weight", "bias") if kwargs[name] is not None}
        momentum = getattr(module, "momentum", kwargs["momentum"])
        options = {"norm_eps": kwargs["eps"], "norm_momentum": "cumulative" if momentum is None else momentum}
        fields = {name: value for name, value in options.items() if value and value != NORM_DEFAULTS[name]}
        tensors |= {"running_mean": mean, "running_var": variance}
        node = self._get_or_create_node("norm", signal.node.shape, [Source(signal.node)], fields, tensors)
        node.tensors["num_batches_tracked"] = getattr(module, "num_batches_tracked", torch.zeros(()))
        return Signal(node, signal.steps)

    def on_mul(self, result: Tensor, input: Tensor, other: Tensor | float, *, divide: bool = False) -> Signal:
        if not divide and isinstance(other, Tensor) and self._is_traced(other):
            input, other = other, input
        if isinstance(other, Tensor) and (self._is_traced(other) or other.numel() > 1 or other.requires_grad):
            raise UnsupportedError("multiplies or divides by a tensor that is not a constant scalar")
        return self._scale_signal(self._get_signal(input), 1 / float(other) if divide else float(other))

    on_div = partialmethod(on_mul, divide=True)

    def on_add(self, result: Tensor, *terms: Tensor | float) -> Signal:
        nonzero_terms = [term for term in terms if self._is_traced(term) or torch.as_tensor(term).any()]
        return self._merge_signals("add", list(map(self._get_signal, nonzero_terms)))

    def on_sum(self, result: Tensor, input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Signal:
        axis, *extra_axes = [dim] if isinstance(dim, int) else dim
        if extra_axes:
            raise UnsupportedError("sums over several axes")
        return self._merge_signals("add", list(map(self._decode_provenance, self._get_provenance(input).unbind(axis))))

    def on_mean(self, result: Tensor, input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Signal:
        if not isinstance(dim, int) and {axis % input.dim() - input.dim() for axis in dim} == {-2, -1}:
            self._check_spatial_layout(input)
            return self._record_unary_op("global_avg_pool", input, Shape(input.shape[-3], 1, 1))
        return self._scale_signal(self.on_sum(result, input, dim), result.numel() / input.numel())

    def on_max(self, result: Tensor, input: Tensor, dim: int, keepdim: bool = False) -> Signal:
        sum_node, steps = self._sum_over_steps(input, dim)
        fields: SpecFields = {"model": {"state": ["peak", "started"], "step": RUNNING_MAX_EQUATIONS}}
        increment_node = self._get_or_create_node("neuron", sum_node.shape, sum_node.sources, fields)
        return Signal(self._get_or_create_node("sum", sum_node.shape, [Source(increment_node)]), steps)

    def _record_elementwise_op(self, op: str, result: Tensor, input: Tensor, *_: object, **kwargs: object) -> Signal:
        if kwargs.get("approximate", "none") != "none":
            raise UnsupportedError(f"uses gelu with approximate={kwargs['approximate']!r}; expected 'none'")
        return self._record_unary_op(op, input)

    def _try_record_channel_concat(self, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> bool:
        """Bind `result` to a "concat" node if `dim` is the channel axis, and return whether it is."""
        first_traced = next(filter(self._is_traced, tensors))
        shape = self._nodes[max(0, int(self._provenance[first_traced].max()) // NODE_STRIDE)].shape
        if first_traced.shape[dim:] not in (shape, (shape.size,)):
            return False
        self.bind(result, self._merge_signals("concat", list(map(self._get_signal, tensors))))
        return True

    def _sum_over_steps(self, x: Tensor, time_axis: int) -> Signal:
        signal = self.on_sum(x, x, time_axis)
        if signal.node.op != "sum":
            raise UnsupportedError("reduces over an axis other than the steps")
        return signal

    def _scale_signal(self, signal: Signal, factor: float) -> Signal:
        node = self._get_or_create_node("multiply", signal.node.shape, [Source(signal.node)], {"factor": factor})
        return signal if factor == 1 else Signal(node, signal.steps)


for _op in (*ACTIVATION_OPS, "gelu", "silu", "log_softmax"):
    setattr(OperationHandlers, f"on_{_op}", partialmethod(OperationHandlers._record_elementwise_op, _op))


def to_map_shape(frame_shape: Sequence[int]) -> Shape:
    """Convert the shape of one sample to a feature map shape.

    Args:
        frame_shape: `(channels, height, width)`, or any other shape, whose elements then all become channels.
    """
    return Shape(*frame_shape) if len(frame_shape) == 3 else Shape(torch.Size(frame_shape).numel(), 1, 1)


def _to_pair(value: IntOrPair) -> list[int]:
    return [int(size) for size in _pair(value)]

"""Ops with trainable spatial weights: convolutions, linear layers and learned pools."""

from dataclasses import replace

from hybridc.graph.layers import Layer, Pair
from hybridc.graph.ops.base import (
    NORM_FIELDS,
    Cost,
    LayerDiagnostic,
    ModuleCall,
    Op,
    OpFields,
    collapse_pair,
    compute_analog_cost,
    get_norm_options,
)

WEIGHT_FIELDS = ("bias", "norm", *NORM_FIELDS, "frozen", "keep_zeros")


class Conv(Op):
    """A 2D convolution."""

    fields: tuple[str, ...] = ("channels", "kernel", "stride", "padding", "dilation", "groups", *WEIGHT_FIELDS)
    needs_channels = True
    supports_backbone = True

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        layer = replace(layer, kernel=fields.get("kernel", (3, 3)), dilation=fields.get("dilation", (1, 1)))
        height, width = layer.extent
        return replace(
            layer,
            stride=fields.get("stride", (1, 1)),
            padding=fields.get("padding", (height // 2, width // 2)),
            groups=fields.get("groups", 1),
            bias=fields.get("bias", True),
            norm=fields.get("norm", False),
        )

    def infer_groups(self, layer: Layer, in_channels: int) -> int:
        return layer.groups

    def check_layer(self, layer: Layer, in_channels: int, out_channels: int) -> LayerDiagnostic | None:
        if in_channels % layer.groups or out_channels % layer.groups:
            channel_counts = _format_channel_counts(layer, in_channels, out_channels)
            cause = f"{channel_counts}, which {layer.groups} groups do not divide"
            return LayerDiagnostic(cause, "Set `groups` to a divisor of both.")
        return None

    def list_tensors(self, layer: Layer) -> tuple[str, ...]:
        return ("weight", *["bias"] * layer.bias, *["norm.weight", "norm.bias"] * layer.norm)

    def count_parameters(self, layer: Layer) -> int:
        trainable_names = (name for name in self.list_tensors(layer) if name not in layer.frozen)
        return layer.shape.channels * sum(layer.fan_in if name == "weight" else 1 for name in trainable_names)

    def compute_cost(self, layer: Layer, run_count: int) -> Cost:
        return compute_analog_cost(run_count * layer.shape.size, layer.fan_in, bias=layer.bias)

    def build_module_call(self, layer: Layer) -> ModuleCall:
        call = build_conv2d_call(layer)
        if is_narrow_shortcut(layer):
            call = replace(call, name="NarrowShortcut")
        if layer.keep_zeros:
            call = replace(call, name="MaskedConv2d")
        return call if layer.bias else replace(call, keywords={**call.keywords, "bias": False})


class Linear(Conv):
    """A fully connected layer, represented as a convolution whose kernel covers the entire input."""

    fields: tuple[str, ...] = ("channels", *WEIGHT_FIELDS)
    flattens_input = True

    def bind_input_size(self, layer: Layer, input_size: Pair) -> Layer:
        return replace(layer, kernel=input_size, stride=input_size, padding=(0, 0))


class Depthwise(Conv):
    """A convolution with one group per input channel."""

    fields: tuple[str, ...] = ("channels", "kernel", "stride", "padding", "dilation", *WEIGHT_FIELDS)
    needs_channels = False

    def infer_groups(self, layer: Layer, in_channels: int) -> int:
        return in_channels

    def check_layer(self, layer: Layer, in_channels: int, out_channels: int) -> LayerDiagnostic | None:
        return _make_channel_diagnostic(layer, in_channels, out_channels) if out_channels % in_channels else None


class LearnedPool(Depthwise):
    """A depthwise convolution whose stride equals its kernel size."""

    fields = ("channels", "kernel", "bias", "norm")
    inherits_defaults = False

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        kernel, bias, norm = fields.get("kernel", (2, 2)), fields.get("bias", False), fields.get("norm", False)
        return replace(layer, kernel=kernel, stride=kernel, bias=bias, norm=norm)

    def check_layer(self, layer: Layer, in_channels: int, out_channels: int) -> LayerDiagnostic | None:
        return _make_channel_diagnostic(layer, in_channels, out_channels) if out_channels != in_channels else None

    def build_module_call(self, layer: Layer) -> ModuleCall:
        return ModuleCall("LearnedPool", (layer.shape.channels, collapse_pair(layer.kernel)), {"bias": layer.bias})


def build_conv2d_call(layer: Layer) -> ModuleCall:
    """Return the `nn.Conv2d` call for a layer's geometry, omitting `bias` and the arguments that have their default.

    Args:
        layer: A layer with inferred shapes.
    """
    stride = (1, 1) if layer.op == "linear" else layer.stride
    keywords = {
        "stride": collapse_pair(stride),
        "padding": collapse_pair(layer.padding),
        "dilation": collapse_pair(layer.dilation),
        "groups": layer.groups,
    }
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    arguments = (layer.merged_shape.channels, layer.shape.channels, collapse_pair(layer.kernel))
    keywords = {name: value for name, value in keywords.items() if value != defaults[name]}
    return ModuleCall("nn.Conv2d", arguments, keywords, layer.frozen, get_norm_options(layer))


def is_narrow_shortcut(layer: Layer) -> bool:
    """Return whether a layer is a strided 1x1 convolution with fewer than 16 input channels per group.

    On a channels-last input, PyTorch's CPU backward pass of such a convolution writes out of bounds.

    Args:
        layer: A layer with inferred shapes.
    """
    is_narrow = layer.merged_shape.channels // layer.groups < 16
    return layer.op != "linear" and layer.kernel == (1, 1) and layer.stride != (1, 1) and is_narrow


def _format_channel_counts(layer: Layer, in_channels: int, out_channels: int) -> str:
    return f"{layer.name!r} has {in_channels} input and {out_channels} output channels"


def _make_channel_diagnostic(layer: Layer, in_channels: int, out_channels: int) -> LayerDiagnostic:
    cause = f"{_format_channel_counts(layer, in_channels, out_channels)}, which op {layer.op} does not support"
    return LayerDiagnostic(cause, "Remove `channels`, or use `op: conv`.")

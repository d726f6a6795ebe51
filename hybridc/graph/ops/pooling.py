"""Resampling ops without parameters: spatial pools, channel pools and upsampling."""

from dataclasses import replace

from hybridc.graph.layers import Layer, Pair
from hybridc.graph.ops.base import LayerDiagnostic, ModuleCall, Op, OpFields, collapse_pair


class Pool(Op):
    """A max or average pool over spatial windows."""

    fields = ("kernel", "stride", "padding")
    supports_backbone = True

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        kernel = fields.get("kernel", (2, 2))
        return replace(layer, kernel=kernel, stride=fields.get("stride", kernel), padding=fields.get("padding", (0, 0)))

    def check_layer(self, layer: Layer, in_channels: int, out_channels: int) -> LayerDiagnostic | None:
        if any(2 * padding > kernel for padding, kernel in zip(layer.padding, layer.kernel, strict=True)):
            cause = f"the padding {layer.padding} of {layer.name!r} is more than half its kernel {layer.kernel}"
            return LayerDiagnostic(cause, "Reduce `padding`.")
        return None

    def build_module_call(self, layer: Layer) -> ModuleCall:
        keywords = {"stride": collapse_pair(layer.stride), "padding": collapse_pair(layer.padding)}
        return ModuleCall(self._module_call.name, (collapse_pair(layer.kernel),), keywords)


class SumPool(Pool):
    """An average pool with a divisor of 1."""

    def build_module_call(self, layer: Layer) -> ModuleCall:
        call = super().build_module_call(layer)
        return replace(call, keywords={**call.keywords, "divisor_override": 1})


class ChannelAvgPool(Op):
    """A pool in which each output channel is the mean of a group of consecutive input channels."""

    fields = ("channels",)
    needs_channels = True
    supports_backbone = True

    def infer_groups(self, layer: Layer, in_channels: int) -> int:
        return layer.shape.channels

    def check_layer(self, layer: Layer, in_channels: int, out_channels: int) -> LayerDiagnostic | None:
        if in_channels % out_channels:
            cause = f"{layer.name!r} cannot split {in_channels} channels into {out_channels} equal groups"
            return LayerDiagnostic(cause, f"Set `channels` to a divisor of {in_channels}.")
        return None

    def build_module_call(self, layer: Layer) -> ModuleCall:
        return ModuleCall("ChannelAvgPool", (layer.shape.channels,))


class GlobalPool(Op):
    """A pool that reduces each channel to a single value.

    Args:
        module_name: The class name of an adaptive pool.
        supports_backbone: Whether the op is available in the backbone.
    """

    def __init__(self, module_name: str, *, supports_backbone: bool = False) -> None:
        super().__init__(module_name, 1)
        self.supports_backbone = supports_backbone

    def bind_input_size(self, layer: Layer, input_size: Pair) -> Layer:
        return replace(layer, kernel=input_size, stride=input_size)


class Upsample(Op):
    """Nearest-neighbor upsampling, by the factor `scale` or to the size of the layer `like`."""

    fields = ("scale", "like")

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        return replace(layer, scale=fields.get("scale", (2, 2)), like=fields.get("like", ""))

    def infer_output_size(self, layer: Layer, input_size: Pair) -> Pair:
        return input_size[0] * layer.scale[0], input_size[1] * layer.scale[1]

    def build_module_call(self, layer: Layer) -> ModuleCall:
        return ModuleCall("nn.Upsample", (layer.shape[1:],))

"""Ops of the head that carry state from one output interval to the next."""

from dataclasses import replace

from hybridc.graph.layers import Layer, Pair
from hybridc.graph.ops.base import Cost, LayerDiagnostic, ModuleCall, OpFields, collapse_pair, compute_analog_cost
from hybridc.graph.ops.convolution import Conv, Linear
from hybridc.spec.parsing.yaml_text import YamlValue

_GATE_COUNT = 3  # A GRU has a reset gate, an update gate and a candidate state.


class GRU(Linear):
    """A gated recurrent unit over the flattened input."""

    fields: tuple[str, ...] = ("channels",)
    supports_backbone = False
    is_temporal = True
    is_recurrent = True

    def _get_hidden_fan_in(self, layer: Layer) -> int:
        return layer.shape.channels

    def count_parameters(self, layer: Layer) -> int:
        return _GATE_COUNT * layer.shape.channels * (layer.fan_in + self._get_hidden_fan_in(layer) + 2)

    def compute_cost(self, layer: Layer, run_count: int) -> Cost:
        fan_in = layer.fan_in + self._get_hidden_fan_in(layer)
        return compute_analog_cost(_GATE_COUNT * run_count * layer.shape.size, fan_in, bias=True)

    def get_state_size(self, layer: Layer) -> int:
        return layer.shape.size

    def build_module_call(self, layer: Layer) -> ModuleCall:
        return ModuleCall("GRU", (layer.merged_shape.size, layer.shape.channels))


class ConvGRU(GRU):
    """A gated recurrent unit whose gates are convolutions."""

    fields = ("channels", "kernel")
    needs_channels = False
    flattens_input = False

    def bind_input_size(self, layer: Layer, input_size: Pair) -> Layer:
        return layer

    def check_layer(self, layer: Layer, in_channels: int, out_channels: int) -> LayerDiagnostic | None:
        if any(side % 2 == 0 for side in layer.kernel):
            cause = f"the kernel {layer.kernel} of {layer.name!r} is even, so its state would change size"
            return LayerDiagnostic(cause, "Use an odd kernel size.")
        return None

    def _get_hidden_fan_in(self, layer: Layer) -> int:
        return layer.shape.channels * layer.kernel[0] * layer.kernel[1]

    def build_module_call(self, layer: Layer) -> ModuleCall:
        arguments = (layer.merged_shape.channels, layer.shape.channels, collapse_pair(layer.kernel))
        return ModuleCall("ConvGRU", arguments, {"padding": collapse_pair(layer.padding)})


class TemporalConv(Conv):
    """A causal convolution over intervals, with a 1x1 spatial kernel."""

    fields = ("channels", "kernel", "dilation", "groups", "bias")
    needs_channels = False
    supports_backbone = False
    is_temporal = True

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        layer = super().configure_layer(layer, {**fields, "kernel": (1, 1)})
        return replace(layer, temporal_kernel=fields.get("kernel", (3, 3))[0])

    def check_field(self, name: str, value: YamlValue) -> LayerDiagnostic | None:
        if name in ("kernel", "dilation") and value[0] != value[1]:
            cause = f"the {name} of a temporal_conv is a number of intervals, but got {value}"
            return LayerDiagnostic(cause, "Write one number.")
        return None

    def get_state_size(self, layer: Layer) -> int:
        return (layer.temporal_kernel - 1) * layer.dilation[0] * layer.merged_shape.size

    def build_module_call(self, layer: Layer) -> ModuleCall:
        arguments = (layer.merged_shape.channels, layer.shape.channels, (layer.temporal_kernel, 1))
        keywords = {"dilation": layer.dilation[0], "groups": layer.groups, "bias": layer.bias}
        return ModuleCall("TemporalConv", arguments, keywords)

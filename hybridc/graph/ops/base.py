"""The base class of ops, and the types with which an op describes its cost and its PyTorch module."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridc.graph.layers import Layer, Pair
from hybridc.spec.parsing.yaml_text import YamlValue

NORM_FIELDS = ("norm_eps", "norm_momentum")

type OpFields = Mapping[str, YamlValue]
"""The op-specific fields of a layer's spec, by name."""


class LayerDiagnostic(NamedTuple):
    """An error in a layer. The pass that reports it adds the layer's location in the spec."""

    cause: str
    remedy: str


class Cost(NamedTuple):
    """The number of multiply-accumulates, and the number of individual arithmetic operations."""

    macs: int
    ops: int


def compute_analog_cost(output_count: int, fan_in: int, *, bias: bool = False) -> Cost:
    """Return the cost of dense dot products. Each takes `fan_in` MACs, which are `2 * fan_in - 1` operations.

    Args:
        output_count: The number of output elements.
        fan_in: The number of inputs per output element.
        bias: Whether each output element takes one more operation to add a bias.
    """
    return Cost(output_count * fan_in, output_count * (2 * fan_in - 1 + bias) if fan_in else 0)


@dataclass(frozen=True)
class ModuleCall:
    """The constructor call of a layer's PyTorch module.

    Attributes:
        name: The class name. A class that is not in `torch.nn` is defined in emit/templates/modules.
        arguments: The positional arguments.
        keywords: The keyword arguments.
        frozen: The names of the parameters to convert to buffers.
        norm_options: The attributes to set on the module's batch norm.
    """

    name: str
    arguments: tuple[object, ...] = ()
    keywords: Mapping[str, object] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    norm_options: Mapping[str, float | None] = field(default_factory=dict)


class Op:
    """The compiler's description of an op: its fields, output shape, cost and PyTorch module.

    The defaults describe an elementwise op of the head without fields, parameters or cost.

    Args:
        module_name: The class name of the op's module.
        *arguments: The positional arguments of its constructor.
    """

    fields: tuple[str, ...] = ()
    """The optional fields of a layer's spec that the op accepts."""
    needs_channels = False
    """Whether the `channels` field is required."""
    supports_backbone = False
    """Whether the op is available in the backbone as well as in the head."""
    inherits_defaults = True
    """Whether section-wide defaults, such as `backbone.bias`, apply."""
    flattens_input = False
    """Whether the op flattens its input, so that its sources may differ in size."""
    takes_batch_size = False
    """Whether the module also takes the batch size, to separate the batch and interval dimensions."""
    is_temporal = False
    """Whether the op runs across intervals. Its module then takes the batch size and a state, and returns a state."""
    is_recurrent = False
    """Whether the output of a temporal op depends on all previous intervals."""

    def __init__(self, module_name: str = "", *arguments: object) -> None:
        self._module_call = ModuleCall(module_name, arguments)

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        """Return `layer` with the op's attributes set.

        Args:
            layer: A layer with this op.
            fields: The fields that the spec sets. The others take the op's defaults.
        """
        return layer

    def check_field(self, name: str, value: YamlValue) -> LayerDiagnostic | None:
        """Return the error in a value that the schema accepts but this op does not, if any.

        Args:
            name: One of `fields`.
            value: The validated value of that field.
        """
        return None

    def bind_input_size(self, layer: Layer, input_size: Pair) -> Layer:
        """Return `layer` with the attributes that depend on the input size, such as the kernel of a global pool.

        Args:
            layer: A configured layer.
            input_size: The (height, width) of its merged input.
        """
        return layer

    def infer_output_size(self, layer: Layer, input_size: Pair) -> Pair:
        """Return the (height, width) of the output. A side is below 1 if the kernel does not fit.

        Args:
            layer: The result of `bind_input_size`.
            input_size: The (height, width) of its merged input.
        """
        axes = zip(input_size, layer.extent, layer.stride, layer.padding, strict=True)
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side, kernel, stride, padding in axes)
        return height, width

    def infer_groups(self, layer: Layer, in_channels: int) -> int:
        """Return the number of groups of the equivalent convolution.

        Args:
            layer: A configured layer.
            in_channels: The number of channels of its merged input.
        """
        return in_channels

    def check_layer(self, layer: Layer, in_channels: int, out_channels: int) -> LayerDiagnostic | None:
        """Return the error in a layer's geometry or channel counts, if any.

        Args:
            layer: A configured layer.
            in_channels: The number of channels of its merged input.
            out_channels: The number of channels of its output.
        """
        return None

    def list_tensors(self, layer: Layer) -> tuple[str, ...]:
        """Return the names of the tensors that the `frozen` field may list.

        Args:
            layer: A configured layer.
        """
        return ()

    def count_parameters(self, layer: Layer) -> int:
        """Return the number of trainable scalars, excluding those of the layer's neuron.

        Args:
            layer: A layer with inferred shapes.
        """
        return 0

    def compute_cost(self, layer: Layer, run_count: int) -> Cost:
        """Return the cost of a dense evaluation, which also processes the inputs that are 0.

        Args:
            layer: A layer with inferred shapes.
            run_count: The number of times that the layer runs.
        """
        return Cost(0, 0)

    def get_state_size(self, layer: Layer) -> int:
        """Return the number of elements per sample that persist from one interval to the next.

        Args:
            layer: A layer with inferred shapes.
        """
        return 0

    def build_module_call(self, layer: Layer) -> ModuleCall:
        """Return the constructor call of the layer's PyTorch module.

        Args:
            layer: A layer with inferred shapes.
        """
        return self._module_call


def get_norm_options(layer: Layer) -> dict[str, float | None]:
    """Return the batch norm attributes that differ from PyTorch's defaults.

    Args:
        layer: A `norm` layer of the head, or a backbone layer.
    """
    # A backbone norm clamps its momentum to at least 1 / batch_count, so a momentum of 0 gives a cumulative average.
    cumulative_momentum = None if layer.op == "norm" else 0.0
    options = {"eps": layer.norm_eps, "momentum": layer.norm_momentum}
    return {name: cumulative_momentum if isinstance(value, str) else value for name, value in options.items() if value}


def collapse_pair(pair: Pair) -> int | Pair:
    """Return a single integer if both elements are equal, and otherwise the pair.

    Args:
        pair: A (height, width) argument of a PyTorch module.
    """
    return pair[0] if pair[0] == pair[1] else pair

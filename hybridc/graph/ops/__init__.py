"""The table of ops, from which the passes, analyses and exports take all op-specific behavior."""

from dataclasses import replace

from hybridc.graph.layers import Edge, Layer, Shape
from hybridc.graph.ops.base import Cost, LayerDiagnostic, ModuleCall, Op
from hybridc.graph.ops.convolution import Conv, Depthwise, LearnedPool, Linear, build_conv2d_call, is_narrow_shortcut
from hybridc.graph.ops.elementwise import Dropout, Identity, Multiply, Norm
from hybridc.graph.ops.pooling import ChannelAvgPool, GlobalPool, Pool, SumPool, Upsample
from hybridc.graph.ops.temporal import GRU, ConvGRU, TemporalConv

__all__ = [
    "OPS",
    "Cost",
    "LayerDiagnostic",
    "ModuleCall",
    "Op",
    "build_conv2d_call",
    "build_standalone_layer",
    "compute_dense_cost",
    "count_parameters",
    "get_op_names",
    "is_narrow_shortcut",
]

OPS: dict[str, Op] = {
    "conv": Conv(),
    "depthwise": Depthwise(),
    "pool": LearnedPool(),
    "linear": Linear(),
    "identity": Identity("nn.Identity"),
    "relu": Op("nn.ReLU"),
    "leaky_relu": Op("nn.LeakyReLU"),
    "gelu": Op("nn.GELU"),
    "silu": Op("nn.SiLU"),
    "tanh": Op("nn.Tanh"),
    "sigmoid": Op("nn.Sigmoid"),
    "max_pool": Pool("nn.MaxPool2d"),
    "avg_pool": Pool("nn.AvgPool2d"),
    "sum_pool": SumPool("nn.AvgPool2d"),
    "channel_avg_pool": ChannelAvgPool(),
    "global_max_pool": GlobalPool("nn.AdaptiveMaxPool2d"),
    "global_avg_pool": GlobalPool("nn.AdaptiveAvgPool2d", supports_backbone=True),
    "norm": Norm(),
    "dropout": Dropout(),
    "multiply": Multiply(),
    "upsample": Upsample(),
    "gru": GRU(),
    "conv_gru": ConvGRU(),
    "temporal_conv": TemporalConv(),
}


def get_op_names(*, in_backbone: bool) -> list[str]:
    """Return the names of the available ops.

    Args:
        in_backbone: Whether to list only the ops of the backbone. The head supports all ops.
    """
    return [name for name, op in OPS.items() if op.supports_backbone or not in_backbone]


def count_parameters(layer: Layer) -> int:
    """Return the number of trainable scalars of a layer's op, excluding those of its neuron.

    Args:
        layer: A layer with inferred shapes.
    """
    return OPS[layer.op].count_parameters(layer)


def compute_dense_cost(layer: Layer, run_count: int = 1) -> Cost:
    """Return the cost of evaluating a layer densely, regardless of the sparsity of its input.

    Args:
        layer: A layer with inferred shapes.
        run_count: The number of times that the layer runs.
    """
    return OPS[layer.op].compute_cost(layer, run_count)


def build_standalone_layer(
    name: str, op_name: str, source: str, input_shape: Shape, channels: int, **fields: object
) -> Layer:
    """Build a single-source layer that is not listed in the spec, such as a task's output layer, and infer its shape.

    Args:
        name: The name of the layer.
        op_name: A key of `OPS`.
        source: The name of the layer's source.
        input_shape: The shape of that source.
        channels: The number of output channels.
        **fields: The op-specific fields, such as `bias`.
    """
    op, input_size = OPS[op_name], input_shape[1:]
    layer = op.bind_input_size(op.configure_layer(Layer(name, op_name, (Edge(source),)), fields), input_size)
    shape = Shape(channels, *op.infer_output_size(layer, input_size))
    return replace(layer, merged_shape=input_shape, shape=shape, groups=op.infer_groups(layer, input_shape.channels))

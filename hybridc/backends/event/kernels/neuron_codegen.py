"""Code generation for a layer's neuron formulas on float32 vectors."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import I16, Array, Value
from hybridc.backends.event.plan.layout import Layout
from hybridc.formulas import Expr, evaluate_formulas
from hybridc.graph.layers import Layer


class NeuronCodegen:
    """Emits the formulas of one layer. The constructor emits the loads of the constants that all channels share.

    Args:
        fn: A function with the arguments of the forward or backward kernel.
        layout: The backbone's layout.
        layer: The layer.
    """

    def __init__(self, fn: Function, layout: Layout, layer: Layer) -> None:
        self.fn, self.target = fn, layout.target
        self.feature_map, self.dynamics = layout.maps[layer.name], layout.dynamics[layer.name]
        self.neuron_mask: Array = fn.args.temp + (layout.neuron_mask_offset + self.feature_map.origin // 32)
        weights = fn.args.weights.view(layout.element_type)
        self._shared_constants: dict[Expr, Value] = {}
        self._channel_tables: dict[Expr, Array] = {}
        for constant, offset in zip(self.dynamics.constants, layout.constant_offsets[layer.name], strict=True):
            if constant.symbols & self.dynamics.per_channel_names:
                self._channel_tables[constant] = weights + offset
            else:
                value = weights[offset]
                self._shared_constants[constant] = value.to_width(I16) if layout.uses_integers else value
        self.functions: dict[str, Callable[..., Value]] = {
            **{name: partial(fn.call_intrinsic, name) for name in ("log", "sqrt", "sin", "cos", "floor")},
            "exp": fn.exp,
            "relu": fn.relu,
            "where": fn.where,
            "sigmoid": lambda x: 1 / (1 + fn.exp(-x)),
            "tanh": lambda x: 2 / (1 + fn.exp(-2 * x)) - 1,
        }

    def compute_channel(self, index: Value) -> Value:
        """Return the channel of the element at `index`, which is negative in the front margin."""
        channel_count = self.feature_map.padded_channels
        return (index + self.feature_map.front_margin * channel_count) % channel_count

    def emit_formulas(
        self, formulas: Iterable[Expr], values: Mapping[Expr, Value], channel: Value, lane_count: int
    ) -> list[Value]:
        """Evaluate formulas for consecutive elements of the map, and return a vector for each formula.

        Args:
            formulas: The expressions to evaluate.
            values: The values of their symbols, other than the neuron's parameters.
            channel: The channel of the first lane. It may exceed the channel count by less than WORD_SIZE.
            lane_count: The number of elements.
        """
        results = evaluate_formulas(formulas, self._load_constants(channel, lane_count) | dict(values), self.functions)
        return [Value(self.fn, self.fn.broadcast(result, lane_count=lane_count)[0]) for result in results]

    def dequantize(self, value: Value) -> Value:
        """Convert `value`, a state variable or the result of a formula, to float32."""
        return value

    def _load_constants(self, channel: Value, lane_count: int) -> dict[Expr, Value]:
        channel_constants = {constant: table[channel, lane_count] for constant, table in self._channel_tables.items()}
        return channel_constants | self._shared_constants

"""Conversion of a neuron to 16-bit fixed point, where every value is an integer multiple of 1/1024 in [-32, 32).

The formulas are rewritten with the functions of `expression.FIXED_POINT`, which the integer kernels execute directly.
To fit the range, each value is stored multiplied by a power of two that its layer derives from its weights and
parameters: `INPUT_SCALE` if the input drives the value, and `TRACE_SCALE` if only the neuron's spikes do. The layer's
weights and bias already include `INPUT_SCALE`.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import reduce

from hybridc.formulas import (
    ONE,
    ZERO,
    Expr,
    FormulaError,
    SourceWriter,
    apply_op,
    collect_nodes,
    evaluate_formulas,
    make_symbol,
    substitute_nodes,
)
from hybridc.formulas.expression import CONDITIONS, MAX_VALUE, UNIT
from hybridc.neurons.fixed_point_floats import round_to_units
from hybridc.neurons.neuron import BIAS, INPUT, INPUT_SCALE, TRACE_SCALE, Neuron, Parameter, Scaling
from hybridc.neurons.surrogates import THRESHOLD

MAX_FACTOR = 8
MAX_THRESHOLD_RATIO = 256  # maximum ratio of a constant to the threshold; the threshold then has at least 10 units
CONSTANT_RANGE = 4  # the largest scaled constant, as a multiple of the largest scaled threshold
MIN_INTEGRATION, MAX_INTEGRATION = 16, 256  # steps of constant drive that a neuron without a reset must accumulate
# Operations whose floating-point results are identical on every CPU.
_EXACT_OPS = {"+", "-", "*", "negative", "abs", "relu", "where", "detach", "floor", "constant", "symbol", *CONDITIONS}
_REMEDY = "Use lif, if, alif or adlif, or equations of sums, comparisons and products with a parameter or a spike."


def convert_to_fixed_point(
    neuron: Neuron, *, wraps_on_overflow: bool = False, has_bias: bool = False, outputs_counts: bool = False
) -> Neuron:
    """Return the fixed-point form of a neuron.

    Args:
        neuron: Floating-point neuron.
        wraps_on_overflow: Use wrapping arithmetic: both scales are 1, and the input includes the bias and wraps around.
        has_bias: Whether the layer has a bias, which the neuron then adds to its input.
        outputs_counts: Whether the input is an integer count, so that one unit represents 1.

    Raises:
        FormulaError: If the equations have no fixed-point form.
    """
    converter = _FixedPointConverter(neuron, wraps_on_overflow=wraps_on_overflow, has_bias=has_bias)
    updates = tuple(map(converter.convert_update, converter.states, neuron.updates))
    output_scale = ONE if converter.get_scale(neuron.output) is ONE else converter.input_scale
    output = converter.convert_node(neuron.output, output_scale)
    labels = {result: neuron.labels[node] for (node, _), result in converter.results.items() if node in neuron.labels}
    fixed_point_neuron = replace(neuron, updates=updates, output=output, labels=labels)
    if wraps_on_overflow:
        return fixed_point_neuron

    magnitude = converter.get_reference_magnitude()
    response = [] if neuron.fire_nodes else neuron.compute_impulse_response(MAX_INTEGRATION)[1]
    integration = min(MAX_INTEGRATION, max(MIN_INTEGRATION, sum(map(abs, response))))
    scales_output = output_scale is not ONE
    scaling = Scaling(magnitude, scales_output=scales_output, outputs_counts=outputs_counts, integration=integration)
    per_channel = not scales_output and any(p.per_channel and p.name in magnitude.symbols for p in neuron.parameters)
    scales = [Parameter(scale.value, (1, 1), per_channel=per_channel) for scale in (INPUT_SCALE, TRACE_SCALE)]
    return replace(fixed_point_neuron, parameters=(*neuron.parameters, *scales, *[BIAS] * has_bias), scaling=scaling)


class _FixedPointConverter:
    def __init__(self, neuron: Neuron, *, wraps_on_overflow: bool, has_bias: bool) -> None:
        self.neuron, self.wraps_on_overflow, self.has_bias = neuron, wraps_on_overflow, has_bias
        self.states = list(map(make_symbol, neuron.state))
        self.input_scale, self.trace_scale = (ONE, ONE) if wraps_on_overflow else (INPUT_SCALE, TRACE_SCALE)
        self.results: dict[tuple[Expr, Expr], Expr] = {}  # by node and scale
        self.scaled_constants: list[Expr] = []
        self.driven_symbols = {INPUT}  # the input, and the states that depend on it other than through a spike
        for _ in self.states:
            self.driven_symbols |= {
                state
                for state, update in zip(self.states, neuron.updates, strict=True)
                if self._find_sources(update) & self.driven_symbols
            }
        self.accumulations = self._find_accumulations()

    def get_scale(self, *formulas: Expr) -> Expr:
        """Return the scale of the states that `formulas` read, or 1 if they read only spikes and parameters."""
        sources = self._find_sources(*formulas)
        return self.input_scale if sources & self.driven_symbols else self.trace_scale if sources else ONE

    def get_reference_magnitude(self) -> Expr:
        """Return the formula of parameters that `INPUT_SCALE` may scale to at most about 1: usually the threshold."""
        zero_state = dict.fromkeys([INPUT, *self.states], ZERO)
        excesses = self.neuron.assume_no_spikes(node.operands[0] for node in self.neuron.fire_nodes)
        thresholds = [-excess for excess in substitute_nodes(excesses, zero_state)]
        constants = [abs(x) * (1 / CONSTANT_RANGE) for x in self.scaled_constants if x not in thresholds]
        magnitudes = dict.fromkeys([*map(abs, thresholds), *constants] or [ZERO])
        return reduce(lambda a, b: apply_op("where", a > b, a, b), magnitudes)

    def convert_update(self, state: Expr, update: Expr) -> Expr:
        """Return the fixed-point form of `update`, the next value of `state`."""
        result = self.convert_node(update, self.get_scale(state))
        is_accumulator = any(state in node.operands for node in self.accumulations)
        return apply_op("limit", result) if is_accumulator or self.wraps_on_overflow else result

    def convert_node(self, node: Expr, scale: Expr) -> Expr:
        """Return the fixed-point form of `node * scale`."""
        if (node, scale) not in self.results:
            self.results[node, scale] = self._rewrite_node(node, scale)
        return self.results[node, scale]

    def _rewrite_node(self, node: Expr, scale: Expr) -> Expr:
        operands = node.operands
        if self._is_constant(node) and node.op not in CONDITIONS:
            return self._convert_constant(node, scale)
        if node in self.accumulations:
            if self.wraps_on_overflow:
                return apply_op("wrap", node)
            total = apply_op("accumulate", node)
            return apply_op("saturate", total + make_symbol(BIAS.name)) if self.has_bias else total
        if scale is not ONE and _is_binary(node):
            return self._convert_constant(ONE, scale) * self.convert_node(node, ONE)
        match node.op:
            case "symbol":
                return node if self.get_scale(node) is scale else self._convert_product(node, ONE, scale)
            case "+" | "-" | "negative" | "abs":
                return apply_op("saturate", apply_op(node.op, *(self.convert_node(x, scale) for x in operands)))
            case "fire" if operands[0].op == "-":  # compiled to a comparison, so the difference cannot overflow
                terms = (self.convert_node(x, self.input_scale) for x in operands[0].operands)
                return apply_op("fire", apply_op("-", *terms))
            case "fire":
                return apply_op("fire", self.convert_node(operands[0], self.input_scale))
            case "<" | "<=" | "&" | "|":
                return apply_op(node.op, *(self.convert_node(x, self.get_scale(*operands)) for x in operands))
            case "where":
                condition = self.convert_node(operands[0], ONE)
                return apply_op("where", condition, *(self.convert_node(x, scale) for x in operands[1:]))
            case "detach" | "relu":
                return apply_op(node.op, self.convert_node(operands[0], scale))
            case "*" if any(map(_is_binary, operands)):
                value, spike = sorted(operands, key=_is_binary)
                return self.convert_node(value, scale) * self.convert_node(spike, ONE)
            case "*" if any(map(self._is_constant, operands)):
                value, factor = sorted(operands, key=self._is_constant)
                return self._convert_product(value, factor, scale)
            case "/" if not operands[1].symbols:
                return self._convert_product(operands[0], 1 / operands[1], scale)
        raise _make_error(node, "has no integer form", _REMEDY)

    def _convert_constant(self, node: Expr, scale: Expr) -> Expr:
        self._check_constant(node, MAX_VALUE, is_scaled=scale is INPUT_SCALE)
        scaled_node = node * scale
        if scale is INPUT_SCALE and node is THRESHOLD:  # at least one unit, or the reset would never end a burst
            is_below_unit = (node > 0) & (scaled_node < UNIT)
            scaled_node += apply_op("detach", apply_op("where", is_below_unit, UNIT - scaled_node, 0))
        return round_to_units(scaled_node)

    def _convert_product(self, value: Expr, factor: Expr, scale: Expr) -> Expr:
        """Convert `value * factor`. A factor that can exceed 1 is halved n times, and the product doubled n times."""
        value_scale = self.get_scale(value) if value.op == "symbol" else scale
        self._check_constant(factor, MAX_FACTOR, is_scaled=value_scale is not scale)
        factor = factor if value_scale is scale else factor * (scale / value_scale)
        max_magnitude = max(map(abs, _compute_bounds(factor, self.neuron)))
        doubling_count = math.ceil(math.log2(min(max(max_magnitude, 1), MAX_FACTOR)))
        multiplier = round_to_units(factor * (32 / 2**doubling_count))
        product = apply_op("scale", self.convert_node(value, value_scale), multiplier)
        for _ in range(doubling_count):
            product = apply_op("saturate", product + product)
        return product

    def _check_constant(self, node: Expr, limit: float, *, is_scaled: bool) -> None:
        """Require a formula of parameters that is identical on every CPU, and whose initial value is representable."""
        for subexpression in collect_nodes([node]):
            if subexpression.op not in _EXACT_OPS:
                raise _make_error(subexpression, "is rounded differently by each CPU", _REMEDY)
        remedy = f"Rescale the equations so that its magnitude is at most {limit:.0f}."
        if is_scaled:
            self.scaled_constants.append(node)
            threshold = self.neuron.compute_impulse_response(1)[0] if self.neuron.fire_nodes else math.inf
            limit = MAX_THRESHOLD_RATIO * threshold
            remedy = f"Keep its magnitude at most {MAX_THRESHOLD_RATIO} times the threshold."
        for fraction in (0, 1):
            if abs(evaluate_formulas([node], self.neuron.get_initial_values(fraction))[0]) > limit:
                raise _make_error(node, f"exceeds {limit:.3g}", remedy)

    def _is_constant(self, node: Expr) -> bool:
        return not node.symbols & {INPUT.value, *self.neuron.state}

    def _find_sources(self, *formulas: Expr) -> set[Expr]:
        """Return the states and the input that `formulas` read other than through a spike or a condition."""
        binary_nodes = [node for node in collect_nodes(formulas) if node.op in ("fire", *CONDITIONS)]
        return {INPUT, *self.states}.intersection(collect_nodes(formulas, boundary=binary_nodes))

    def _find_accumulations(self) -> set[Expr]:
        """Return the input, and its sums with a state. The kernels add each weight directly to such a state."""
        nodes = collect_nodes(self.neuron.formulas)
        sums = [x for x in nodes if x.op == "+" and INPUT in x.operands and set(self.states).intersection(x.operands)]
        if not self.wraps_on_overflow:  # the state and the input must have no other use
            use_counts = Counter([*self.neuron.formulas, *(x for node in nodes for x in node.operands)])
            sums = [
                node for node in sums if all(use_counts[x] == 1 and x in self.driven_symbols for x in node.operands)
            ]
        return {INPUT, *sums}


def _is_binary(node: Expr) -> bool:
    """Return whether `node` can only be 0 or 1."""
    if node.op == "where":
        return all(x.op == "constant" and x.value in (0, 1) for x in node.operands[1:])
    if node.op == "-":
        return node.operands[0] is ONE and _is_binary(node.operands[1])
    return node.op == "fire" or (node.op in ("detach", "*") and all(map(_is_binary, node.operands)))


def _compute_bounds(node: Expr, neuron: Neuron) -> tuple[float, float]:
    """Return lower and upper bounds on a formula of parameters, by interval arithmetic."""
    if node.op == "constant":
        return node.value, node.value
    if node.op == "symbol":
        parameter = next(p for p in neuron.parameters if p.name == node.value)
        if parameter.is_learned or parameter.is_decay:
            return parameter.minimum, parameter.maximum
        return parameter.initial_range
    is_supported = node.op in ("+", "-", "*") and node.depth < 8
    bounds = [_compute_bounds(x, neuron) for x in node.operands] if is_supported else []
    if not bounds or not all(map(math.isfinite, bounds[0] + bounds[1])):
        return -math.inf, math.inf
    extrema = [apply_op(node.op, a, b).value for a in bounds[0] for b in bounds[1]]
    return min(extrema), max(extrema)


def _make_error(node: Expr, cause: str, remedy: str) -> FormulaError:
    text = SourceWriter({}).format_expression(node)[:60] if node.depth < 8 else node.op
    return FormulaError(f"{text!r} {cause}", remedy)

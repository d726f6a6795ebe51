"""Bit-exact float32 emulation of fixed-point formulas, with straight-through gradients."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from hybridc.formulas import ONE, Expr, apply_op, collect_nodes, substitute_nodes
from hybridc.formulas.expression import FIXED_POINT, MAX_VALUE, STATE_LIMIT, UNIT
from hybridc.neurons.neuron import INPUT_SCALE, Neuron


def lower_to_float32(formulas: Iterable[Expr]) -> list[Expr]:
    """Replace each fixed-point function by exact arithmetic that fits the 24-bit significand of a float32.

    Args:
        formulas: Expressions that may call the functions of `FIXED_POINT`.
    """

    def emulate_op(op: str, *operands: Expr) -> Expr:
        return _build_straight_through(_EMULATIONS[op](*operands), _build_unrounded(*operands))

    return _replace_fixed_point_ops(formulas, emulate_op)


def remove_rounding(formulas: Iterable[Expr]) -> list[Expr]:
    """Replace each fixed-point function by real arithmetic, without rounding or saturation.

    Args:
        formulas: Expressions that may call the functions of `FIXED_POINT`.
    """
    return _replace_fixed_point_ops(formulas, lambda _, *operands: _build_unrounded(*operands))


def build_float32_neuron(neuron: Neuron) -> Neuron:
    """Return the float32 emulation of a fixed-point neuron.

    The arguments of `fire` and the output are divided by their scale, because the surrogate gradient and the next layer
    expect unscaled values.

    Args:
        neuron: Result of `convert_to_fixed_point`.
    """
    inverse_scale, replacements = 1 / INPUT_SCALE if neuron.scaling else ONE, dict[Expr, Expr]()
    for fire_node in neuron.fire_nodes:
        (excess,) = substitute_nodes(fire_node.operands, replacements)
        left, right = excess.operands if excess.op == "-" else (excess, 0)
        replacements[fire_node] = apply_op("fire", left * inverse_scale - right * inverse_scale)
    *updates, output = lower_to_float32(substitute_nodes(neuron.formulas, replacements))
    labeled_nodes = lower_to_float32(substitute_nodes(neuron.labels, replacements))
    labels = dict(zip(labeled_nodes, neuron.labels.values(), strict=True))
    if neuron.scaling and neuron.scaling.scales_output:
        output = output * inverse_scale
    return replace(neuron, updates=tuple(updates), output=output, labels=labels)


def round_to_units(x: Expr) -> Expr:
    """Return `x` rounded to the nearest fixed-point value, with a straight-through gradient."""
    return _build_straight_through(_build_clamp(_build_round(x), -MAX_VALUE, MAX_VALUE), x)


def _build_straight_through(exact_value: Expr, unrounded_value: Expr) -> Expr:
    """Return an expression with the value of `exact_value` and the gradient of `unrounded_value`."""
    return apply_op("detach", exact_value) + (unrounded_value - apply_op("detach", unrounded_value))


def _build_clamp(x: Expr, low: float, high: float) -> Expr:
    x = apply_op("where", x < low, low, x)
    return apply_op("where", x > high, high, x)


def _build_round(x: Expr) -> Expr:
    return apply_op("floor", x * (1 / UNIT) + 0.5) * UNIT


def _replace_fixed_point_ops(formulas: Iterable[Expr], build_replacement: Callable[..., Expr]) -> list[Expr]:
    formulas, replacements = list(formulas), dict[Expr, Expr]()
    for node in collect_nodes(formulas):
        if node.op in FIXED_POINT:
            replacements[node] = build_replacement(node.op, *substitute_nodes(node.operands, replacements))
    return substitute_nodes(formulas, replacements)


def _build_unrounded(x: Expr, factor: Expr | None = None) -> Expr:
    return x if factor is None else x * (factor * (1 / 32))


def _emulate_scale(x: Expr, factor: Expr) -> Expr:
    """Multiply by the high and low bits of `factor` separately, because a 32-bit product is inexact in float32."""
    high_bits = apply_op("floor", factor * 8)
    low_bits = factor * 1024 - high_bits * 128
    return apply_op("floor", x * (high_bits * 4) + apply_op("floor", x * (low_bits * 8)) * (1 / 256) + 0.5) * UNIT


_EMULATIONS: dict[str, Callable[..., Expr]] = {
    "wrap": lambda x: x - 64 * apply_op("floor", x * (1 / 64) + 0.5),
    "accumulate": lambda x: _build_clamp(_build_round(x), -32, MAX_VALUE),
    "saturate": lambda x: _build_clamp(x, -32, MAX_VALUE),
    "limit": lambda x: _build_clamp(x, -STATE_LIMIT, STATE_LIMIT),
    "scale": _emulate_scale,
}

"""Surrogate gradients, which replace the derivative of `fire` by a formula of `excess` and `threshold`."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple

from hybridc import formulas
from hybridc.errors import HybridcError
from hybridc.formulas import Expr, SourceWriter, apply_op, make_constant, make_symbol
from hybridc.formulas.parse import FUNCTION_BUILDERS

EXCESS, THRESHOLD = make_symbol("excess"), make_symbol("threshold")


class Surrogate(NamedTuple):
    formula: str
    options: dict[str, float]  # the formula's other names, with their default values


def _build_windowed_surrogate(formula: str, **options: float) -> Surrogate:
    return Surrogate(f"where(low * threshold < excess < high * threshold, {formula}, 0)", {**options, "scale": 1.0})


BUILTIN_SURROGATES = {
    # Only constants are divided, so the kernels need no division.
    "triangle": Surrogate("scale / width * relu(width * threshold - abs(excess))", {"width": 1.0, "scale": 1.0}),
    # The derivative is an even function, and the exponential of a non-positive argument cannot overflow.
    "sigmoid": Surrogate(
        "scale * slope * exp(-slope * abs(excess)) / (1 + exp(-slope * abs(excess))) ** 2",
        {"slope": 10.0, "scale": 1.0},
    ),
    "fast_sigmoid": Surrogate("scale / (1 + slope * abs(excess)) ** 2", {"slope": 10.0, "scale": 1.0}),
    "arctan": Surrogate("scale * slope / 2 / (1 + (1.5707963 * slope * excess) ** 2)", {"slope": 2.0, "scale": 1.0}),
    "taylor": _build_windowed_surrogate(
        "scale * slope / 4 - scale * slope**3 / 16 * excess * excess", slope=2.0, low=-1.0, high=1.0
    ),
    "linear": _build_windowed_surrogate("scale * slope / 2", slope=1.0, low=-1.0, high=1.0),
    "relu": _build_windowed_surrogate("scale", low=0.0, high=1.0),
}
SURROGATES = dict(BUILTIN_SURROGATES)


def surrogate[Function: Callable[..., Expr | float]](function: Function) -> Function:
    """Register a surrogate gradient under the function's name. Use it as a decorator.

    The function is traced once into a formula. A spec that uses it stores the formula instead of the function.

    Args:
        function: Has the signature `(math, excess, threshold, *, option=default)`.

    Raises:
        HybridcError: If the function uses an operation that formulas do not support.
    """
    parameters = inspect.signature(function).parameters.values()
    options = {option.name: option.default for option in parameters if option.kind is option.KEYWORD_ONLY}
    math = SimpleNamespace(**{name: builder for name, (_, builder) in FUNCTION_BUILDERS.items()})
    try:
        formula = function(math, EXCESS, THRESHOLD, **{name: make_symbol(name) for name in options})
        text = SourceWriter({}).format_expression(apply_op("+", formula, 0))
        SURROGATES[function.__name__] = Surrogate(text, options)
    except (TypeError, AttributeError) as error:
        remedy = f"Use + - * /, abs, comparisons, & and |, and the functions of `math`: {', '.join(FUNCTION_BUILDERS)}."
        raise HybridcError(f"surrogate {function.__name__!r} cannot be traced: {error}\n  {remedy}") from None
    return function


def parse_surrogate(formula: str, options: Mapping[str, float]) -> Expr:
    """Parse a surrogate gradient into an expression of `EXCESS` and `THRESHOLD`.

    Args:
        formula: Source text.
        options: Values of the formula's other names.
    """
    constants = {name: make_constant(value) for name, value in options.items()}
    return formulas.parse_expression(formula, constants | {"excess": EXCESS, "threshold": THRESHOLD})


def find_window_start(gradient: Expr) -> Expr | None:
    """Return a non-positive excess up to which a surrogate gradient is provably zero, or None if none is found.

    Args:
        gradient: Result of `parse_surrogate`.
    """
    start = _find_zero_bound(formulas.substitute_nodes([gradient], {abs(EXCESS): -EXCESS})[0])  # assumes excess <= 0
    return None if start is None else apply_op("where", start < 0, start, 0)


def _find_zero_bound(node: Expr) -> Expr | None:
    """Return an excess up to which `node` is zero or false, or None if none is found."""
    match node.op, node.operands:
        case "*" | "&", _:
            return next((bound for bound in map(_find_zero_bound, node.operands) if bound is not None), None)
        case "/" | "negative" | "detach", (numerator, *_):
            return _find_zero_bound(numerator)
        case "where", (condition, _, formulas.ZERO):
            return _find_zero_bound(condition)
        case "where", (condition, formulas.ZERO, _) if condition.op in ("<", "<="):
            return _find_linear_root(condition.operands[0] - condition.operands[1], exclude_root=condition.op == "<")
        case "relu", (x,):
            return _find_linear_root(x, exclude_root=False)
        case "<" | "<=", (left, right):
            return _find_linear_root(right - left, exclude_root=node.op == "<=")
    return None


def _find_linear_root(formula: Expr, *, exclude_root: bool) -> Expr | None:
    """Return the root of an increasing linear function of the excess, or None if `formula` is not one.

    With `exclude_root`, the result is slightly below the root, so that `formula` is negative there.
    """
    slope = formulas.compute_partial(formula, EXCESS)
    nodes = formulas.collect_nodes([formula])
    is_arithmetic = all(node.op in ("+", "-", "*", "/", "negative") or not node.operands for node in nodes)
    if not is_arithmetic or "excess" in slope.symbols or (not slope.symbols and slope.value <= 0):
        return None
    root = -formulas.substitute_nodes([formula], {EXCESS: formulas.ZERO})[0] / slope
    return apply_op("where", slope > 0, root - 1e-5 * abs(root) - 1e-6 if exclude_root else root, -3e38)

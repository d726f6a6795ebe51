"""Symbolic reverse-mode and forward-mode differentiation. Both use the same rules, which match PyTorch's."""

from collections.abc import Callable, Iterable, Mapping

from hybridc.formulas.expression import ONE, ZERO, Expr, apply_op, collect_nodes

type SurrogateGradient = Callable[[Expr], Expr]
"""Maps the argument of `fire` to the derivative that is used for it."""


def _get_zero_gradient(excess: Expr) -> Expr:
    return ZERO


def _apply_chain_rule(node: Expr, index: int, factor: Expr, surrogate_gradient: SurrogateGradient) -> Expr:
    """Return `factor` times the derivative of `node` with respect to its operand at `index`."""
    x, other_operand = node.operands[index], node.operands[-1 - index]
    match node.op, index:
        case ("+", _) | ("-", 0):
            return factor
        case ("-", 1) | ("negative", 0):
            return -factor
        case "*", _:
            return factor * other_operand
        case "/", _:
            return -(factor * (node / x)) if index else factor / other_operand
        case "abs", _:
            return apply_op("where", x > 0, factor, apply_op("where", x < 0, -factor, 0))
        case "relu", _:
            return apply_op("where", x > 0, factor, 0)
        case "where", 1 | 2:
            return apply_op("where", node.operands[0], *((factor, 0) if index == 1 else (0, factor)))
        case "exp", _:
            return factor * node
        case "log", _:
            return factor / x
        case "sqrt", _:
            return factor / (2 * node)
        case "sin", _:
            return factor * apply_op("cos", x)
        case "cos", _:
            return -(factor * apply_op("sin", x))
        case "tanh", _:
            return factor * (1 - node * node)
        case "sigmoid", _:
            return factor * (node * (1 - node))
        case "fire", _:
            return factor * surrogate_gradient(x)
    return ZERO  # detach, floor and conditions


def compute_gradients(
    seeds: Iterable[tuple[Expr, Expr]], surrogate_gradient: SurrogateGradient = _get_zero_gradient
) -> dict[Expr, Expr]:
    """Differentiate in reverse mode.

    Args:
        seeds: Pairs of an output and its gradient.
        surrogate_gradient: Derivative of `fire`; zero by default.

    Returns:
        The gradient of each subexpression. Those that no gradient reaches are omitted.
    """
    gradients: dict[Expr, Expr] = {}
    for root, gradient in seeds:
        gradients[root] = gradients.get(root, ZERO) + gradient
    for node in reversed(collect_nodes(gradients)):
        for index, operand in enumerate(node.operands):
            if operand.symbols and gradients.get(node, ZERO) is not ZERO:
                contribution = _apply_chain_rule(node, index, gradients[node], surrogate_gradient)
                gradients[operand] = gradients.get(operand, ZERO) + contribution
    return gradients


def compute_tangents(roots: Iterable[Expr], input_tangents: Mapping[Expr, Expr]) -> list[Expr]:
    """Differentiate in forward mode, treating spikes as constants.

    Args:
        roots: Expressions whose tangents are returned.
        input_tangents: Tangent of each symbol; zero for those that are omitted.
    """
    roots, tangents = list(roots), dict(input_tangents)
    for node in collect_nodes(roots, tangents):
        tangents[node] = ZERO
        for index, operand in enumerate(node.operands):
            if tangents[operand] is not ZERO:
                tangents[node] += _apply_chain_rule(node, index, tangents[operand], _get_zero_gradient)
    return [tangents[root] for root in roots]


def compute_partial(formula: Expr, variable: Expr) -> Expr:
    """Return a partial derivative, treating spikes as constants.

    Args:
        formula: Expression to differentiate.
        variable: Symbol with respect to which it is differentiated.
    """
    return compute_tangents([formula], {variable: ONE})[0]

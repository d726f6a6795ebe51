"""The expression graph. Nodes are interned, so `is` tests equality and common subexpressions are shared."""

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any
from weakref import WeakValueDictionary

type Operand = Any
"""A value in the caller's numeric type: a Python number, an array, a tensor or an LLVM vector."""

type FunctionTable = Mapping[str, Callable[..., Operand]]

# Python's operators, which every operand type implements.
OPERATORS: FunctionTable = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    "&": operator.and_,
    "|": operator.or_,
    "negative": operator.neg,
    "abs": abs,
}
CONDITIONS = ("<", "<=", "&", "|")
# Implementations for Python numbers. Each backend supplies a table with the same keys.
FUNCTIONS: FunctionTable = {
    **{name: getattr(math, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "floor")},
    "sigmoid": lambda x: 0.5 + 0.5 * math.tanh(x / 2),
    "relu": lambda x: max(x, 0.0),
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
    "fire": lambda excess: float(excess > 0),
    "detach": lambda x: x,
}
# 16-bit fixed-point arithmetic, which neurons/fixed_point.py generates. Users' formulas cannot call these functions.
UNIT = 2.0**-10
MAX_VALUE = 32 - UNIT
STATE_LIMIT = 16.0  # bound on a state after a step; the other half of the range is headroom for the next input
FIXED_POINT: FunctionTable = {
    "wrap": lambda x: (x + 32) % 64 - 32,
    "accumulate": lambda x: min(max(math.floor(x / UNIT + 0.5) * UNIT, -32), MAX_VALUE),  # x is an exact sum
    "saturate": lambda x: min(max(x, -32), MAX_VALUE),
    "limit": lambda x: min(max(x, -STATE_LIMIT), STATE_LIMIT),
    "scale": lambda x, factor: math.floor(x * factor / 32 / UNIT + 0.5) * UNIT,  # a factor of 32 represents 1
}


def _make_operator(op: str, *, reflected: bool = False) -> Callable[["Expr", "Expr | float"], "Expr"]:
    return lambda self, other: apply_op(op, other, self) if reflected else apply_op(op, self, other)


class Expr:
    """A constant, a symbol, or an operation with its operands. Python's operators are overloaded to build nodes."""

    op: str
    operands: tuple["Expr", ...]
    value: Any  # a constant's float, a symbol's name, or None for an operation
    symbols: frozenset[str]  # names of all symbols in this subgraph
    depth: int
    digest: str

    __add__, __radd__ = _make_operator("+"), _make_operator("+", reflected=True)
    __sub__, __rsub__ = _make_operator("-"), _make_operator("-", reflected=True)
    __mul__, __rmul__ = _make_operator("*"), _make_operator("*", reflected=True)
    __truediv__, __rtruediv__ = _make_operator("/"), _make_operator("/", reflected=True)
    __lt__, __gt__ = _make_operator("<"), _make_operator("<", reflected=True)
    __le__, __ge__ = _make_operator("<="), _make_operator("<=", reflected=True)
    __and__, __or__ = _make_operator("&"), _make_operator("|")

    def __neg__(self) -> "Expr":
        return apply_op("negative", self)

    def __abs__(self) -> "Expr":
        return apply_op("abs", self)

    def __pow__(self, exponent: int) -> "Expr":
        product = reduce(operator.mul, [self] * abs(exponent), ONE)
        return product if exponent >= 0 else 1 / product

    def __bool__(self) -> bool:
        raise TypeError("a traced formula cannot be converted to bool; use where() instead of `if`")

    def __repr__(self) -> str:
        return f"Expr({self.digest})"

    def __reduce__(self) -> tuple[object, ...]:
        return _intern_node, (self.op, self.operands, self.value)


_NODES_BY_DIGEST: WeakValueDictionary[str, Expr] = WeakValueDictionary()


def _intern_node(op: str, operands: tuple[Expr, ...] = (), value: float | str | None = None) -> Expr:
    node = Expr()
    node.op, node.operands, node.value = op, operands, value
    node.symbols = frozenset([node.value] if op == "symbol" else []).union(*(x.symbols for x in operands))
    node.depth = 1 + max((x.depth for x in operands), default=0)
    node.digest = hashlib.sha256(repr((op, operands, value)).encode()).hexdigest()[:24]
    return _NODES_BY_DIGEST.setdefault(node.digest, node)


def make_symbol(name: str) -> Expr:
    """Return the node of the variable `name`."""
    return _intern_node("symbol", value=name)


def make_constant(value: float) -> Expr:
    """Return the node of the number `value`."""
    return _intern_node("constant", value=float(value) + 0.0)  # adding 0.0 normalizes -0.0


ZERO, ONE = make_constant(0), make_constant(1)


def apply_op(op: str, *arguments: Expr | float) -> Expr:
    """Return the node of an operation, after constant folding and simplification.

    Args:
        op: Key of `OPERATORS`, `FUNCTIONS` or `FIXED_POINT`.
        *arguments: Operands. A condition that is used as a number becomes 0 or 1.
    """
    condition_count = {"&": 2, "|": 2, "where": 1}.get(op, 0)
    nodes = [x if isinstance(x, Expr) else make_constant(x) for x in arguments]
    operands = (*map(to_condition, nodes[:condition_count]), *map(to_number, nodes[condition_count:]))
    if not any(x.symbols for x in operands):
        values = [bool(x.value) if index < condition_count else x.value for index, x in enumerate(operands)]
        try:
            return make_constant((OPERATORS.get(op) or FUNCTIONS.get(op) or FIXED_POINT[op])(*values))
        except (ArithmeticError, ValueError):
            return make_constant(math.nan)
    simplified_node = _simplify_op(op, *operands)
    return _intern_node(op, operands) if simplified_node is None else simplified_node


def to_number(x: Expr) -> Expr:
    """Return `x`, converted to 0 or 1 if it is a condition."""
    return apply_op("where", x, ONE, ZERO) if x.op in CONDITIONS else x


def to_condition(x: Expr) -> Expr:
    """Return `x` if it is a condition or a constant, and otherwise the test that it is nonzero."""
    return x if x.op in CONDITIONS or not x.symbols else abs(x) > 0


def _simplify_op(op: str, a: Expr, b: Expr = ZERO, c: Expr = ZERO) -> Expr | None:
    """Return a simpler equivalent, or None. No rule changes a finite result, so all backends round identically."""
    match op:
        case "+" if a is ZERO or b is ZERO:
            return b if a is ZERO else a
        case "+" if b.op == "negative":
            return a - b.operands[0]
        case "-" if a is ZERO or b is ZERO:
            return -b if a is ZERO else a
        case "-" if a is b:
            return ZERO
        case "*" if a is ZERO or b is ZERO:
            return ZERO
        case "*" if a is ONE or b is ONE:
            return b if a is ONE else a
        case "*" if b.op == "where" and b.operands[1:] == (ONE, ZERO):
            return apply_op("where", b.operands[0], a, ZERO)
        case "/" if a is ZERO or b is ONE:
            return a
        case "negative" if a.op == "negative":
            return a.operands[0]
        case "where" if b is c or not a.symbols:
            return b if b is c or a.value else c
        case "&" | "|" if not (a.symbols and b.symbols):
            constant, condition = (b, a) if a.symbols else (a, b)
            return condition if bool(constant.value) == (op == "&") else make_constant(bool(constant.value))
    return None


def collect_nodes(roots: Iterable[Expr], boundary: Iterable[Expr] = ()) -> list[Expr]:
    """Return each subexpression once, in topological order (operands first).

    Args:
        roots: Expressions to traverse.
        boundary: Nodes that are neither returned nor traversed.
    """
    sorted_nodes, visited_nodes = [], set(boundary)
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            sorted_nodes.append(node)
        elif node not in visited_nodes:
            visited_nodes.add(node)
            stack += [(node, True), *((x, False) for x in reversed(node.operands))]
    return sorted_nodes


def evaluate_formulas(
    roots: Iterable[Expr], values: dict[Expr, Operand], functions: FunctionTable = FUNCTIONS
) -> list[Operand]:
    """Return the value of each root.

    Args:
        roots: Expressions to evaluate.
        values: Values of the symbols, or of larger subexpressions. Every intermediate result is added in place.
        functions: Implementations of the functions for the type of `values`.
    """
    roots = list(roots)
    for node in collect_nodes(roots, values):
        if node.op == "constant":
            values[node] = node.value
        else:
            values[node] = (OPERATORS.get(node.op) or functions[node.op])(*(values[x] for x in node.operands))
    return [values[root] for root in roots]


def substitute_nodes(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Return the roots with subexpressions replaced, and simplified.

    Args:
        roots: Expressions to rewrite.
        replacements: New node for each node to replace. The new nodes are not rewritten.
    """
    roots, new_nodes = list(roots), dict(replacements)
    for node in collect_nodes(roots, new_nodes):
        new_nodes[node] = apply_op(node.op, *(new_nodes[x] for x in node.operands)) if node.operands else node
    return [new_nodes[root] for root in roots]

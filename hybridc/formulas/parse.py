"""Parsing of formula text into expressions, with Python's `ast` module and an allowlist of syntax nodes."""

import ast
import difflib
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce

from hybridc.formulas.expression import FUNCTIONS, Expr, apply_op, collect_nodes, make_constant, to_number

MAX_CHARACTERS = 8000
MAX_OPERATIONS = 300
MAX_DEPTH = 60
MAX_EXPONENT = 8
MAX_NUMBER = 3e38  # kernels compute in float32
NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.BitAnd: "&", ast.BitOr: "|"}
_COMPARISONS = {ast.Lt: Expr.__lt__, ast.LtE: Expr.__le__, ast.Gt: Expr.__gt__, ast.GtE: Expr.__ge__}
_SYNTAX_REMEDY = "Use numbers, names, + - * / **, < <= > >=, `and`, `or`, `a if condition else b`, and functions."


def _build_minimum(a: Expr, b: Expr) -> Expr:
    return apply_op("where", b < a, b, a)


def _build_maximum(a: Expr, b: Expr) -> Expr:
    return apply_op("where", a < b, b, a)


# For each function that a formula can call: its argument count, and the builder of its node.
FUNCTION_BUILDERS: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{name: (3 if name == "where" else 1, partial(apply_op, name)) for name in (*FUNCTIONS, "abs")},
    "min": (2, _build_minimum),
    "max": (2, _build_maximum),
    "clamp": (3, lambda x, low, high: _build_minimum(_build_maximum(x, low), high)),
}


class FormulaError(ValueError):
    """A formula is invalid.

    Args:
        cause: What is wrong. It is printed after the path of the formula's field.
        remedy: How to correct it.
        line: 1-based line number within the formula, or None if the error concerns the entire formula.
    """

    def __init__(self, cause: str, remedy: str, line: int | None = None) -> None:
        super().__init__(f"{cause}\n{remedy}")
        self.cause, self.remedy, self.line = cause, remedy, line


def parse_expression(text: str, names: Mapping[str, Expr]) -> Expr:
    """Parse a single expression.

    Args:
        text: Source text, which may span several lines.
        names: Node of each name that `text` may use.

    Raises:
        FormulaError: If `text` is not a valid expression.
    """
    match _parse_statements(" ".join(text.split())):
        case [ast.Expr(syntax_node)]:
            formula = _ExpressionBuilder(names).build_number(syntax_node)
            _check_operation_count([formula])
            return formula
    raise FormulaError("is not a single expression", "Write it without `=`, as in 1 / (1 + abs(excess)).")


def parse_step(text: str, names: Mapping[str, Expr], read_only: set[str]) -> tuple[dict[str, Expr], dict[Expr, str]]:
    """Parse a sequence of assignments.

    Args:
        text: Source text, with one assignment per line.
        names: Node of each name that is defined before the first line.
        read_only: Names that must not be assigned to.

    Returns:
        The final value of each name, and the first name to which each value was assigned.

    Raises:
        FormulaError: If a line is not a valid assignment.
    """
    values, labels = dict(names), dict[Expr, str]()
    for statement in _parse_statements(text):
        match statement:
            case ast.Assign([ast.Name(name)], value):
                pass
            case ast.AugAssign(ast.Name(name) as target, op, operand):
                value = ast.copy_location(ast.BinOp(target, op, operand), statement)
            case _:
                raise FormulaError("the statement is not an assignment", "Write name = expression.", statement.lineno)
        if name in read_only or name in FUNCTION_BUILDERS or not NAME_PATTERN.fullmatch(name):
            remedy = "Choose another name: up to 40 characters from A-Z, a-z, 0-9 and _, starting with a letter."
            raise FormulaError(f"{name[:50]!r} cannot be assigned to", remedy, statement.lineno)
        values[name] = _ExpressionBuilder(values).build_number(value)
        labels.setdefault(values[name], name)
    _check_operation_count(values.values())
    return values, labels


def _parse_statements(text: str) -> list[ast.stmt]:
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(f"is longer than {MAX_CHARACTERS:,} characters", "Shorten the formula.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(textwrap.dedent(text)).body
    except SyntaxError as error:
        remedy = "Write one assignment per line, with * for products and ** for powers."
        raise FormulaError(f"cannot be parsed: {error.msg}", remedy, error.lineno) from None
    except (ValueError, RecursionError, MemoryError):
        raise FormulaError("cannot be parsed", "Remove special characters, and reduce the nesting depth.") from None


def _check_operation_count(formulas: Iterable[Expr]) -> None:
    if sum(bool(node.operands) for node in collect_nodes(formulas)) > MAX_OPERATIONS:
        raise FormulaError(f"has more than {MAX_OPERATIONS} operations", "Simplify the formula.")


class _ExpressionBuilder:
    """Converts Python syntax trees to expressions, resolving variables in `names`."""

    def __init__(self, names: Mapping[str, Expr]) -> None:
        self.names = names

    def build_number(self, node: ast.expr) -> Expr:
        """Return the expression of `node`, with a condition converted to 0 or 1."""
        return to_number(self._visit_node(node, 0))

    def _visit_node(self, node: ast.expr, depth: int) -> Expr:
        result = self._convert_node(node, partial(self._visit_node, depth=depth + 1)) if depth <= MAX_DEPTH else None
        if result is None or result.depth > MAX_DEPTH:
            raise FormulaError(f"chains more than {MAX_DEPTH} operations", "Simplify the formula.", node.lineno)
        if result.op == "constant" and not abs(result.value) <= MAX_NUMBER:
            raise _make_error(node, "is not a finite number", "Check it for a division by zero or an overflow.")
        return result

    def _convert_node(self, node: ast.expr, visit_child: Callable[[ast.expr], Expr]) -> Expr:
        match node:
            case ast.Constant(int() | float() as number) if not isinstance(number, bool):
                return make_constant(min(number, 2 * MAX_NUMBER))
            case ast.Name(name):
                return _resolve_name(node, name, self.names, "is not defined")
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return -visit_child(operand) if isinstance(sign, ast.USub) else visit_child(operand)
            case ast.BinOp(left, ast.Pow(), right):
                exponent = visit_child(right)
                if exponent.symbols or exponent.value % 1 or abs(exponent.value) > MAX_EXPONENT:
                    remedy = f"Use an integer exponent up to {MAX_EXPONENT}, sqrt(x), or exp(b * log(a))."
                    raise _make_error(node, "has an unsupported exponent", remedy)
                return visit_child(left) ** int(exponent.value)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                left_operand, right_operand = visit_child(left), visit_child(right)
                if isinstance(op, ast.Div) and right_operand is make_constant(0):
                    raise _make_error(node, "divides by zero", "Correct the divisor.")
                return apply_op(_OPERATORS[type(op)], left_operand, right_operand)
            case ast.BoolOp(op, operands):
                return reduce(partial(apply_op, "&" if isinstance(op, ast.And) else "|"), map(visit_child, operands))
            case ast.Compare(left, ops, comparators) if all(type(op) in _COMPARISONS for op in ops):
                terms = [visit_child(term) for term in (left, *comparators)]
                conditions = [_COMPARISONS[type(op)](*terms[index : index + 2]) for index, op in enumerate(ops)]
                return reduce(partial(apply_op, "&"), conditions)
            case ast.IfExp(condition, if_true, if_false):
                return apply_op("where", visit_child(condition), visit_child(if_true), visit_child(if_false))
            case ast.Call(ast.Name(name) as function, arguments, []):
                argument_count, builder = _resolve_name(function, name, FUNCTION_BUILDERS, "is not a known function")
                if len(arguments) != argument_count:
                    remedy = f"{name} takes {argument_count}, but got {len(arguments)}."
                    raise _make_error(node, "has the wrong number of arguments", remedy)
                return builder(*map(visit_child, arguments))
        raise _make_error(node, "is not allowed in a formula", _SYNTAX_REMEDY)


def _resolve_name[T](node: ast.expr, name: str, scope: Mapping[str, T], cause: str) -> T:
    if name in scope:
        return scope[name]
    matches = difflib.get_close_matches(name[:50], scope, 1)
    raise _make_error(node, cause, f"Did you mean {matches[0]!r}?" if matches else f"Use one of: {', '.join(scope)}.")


def _make_error(node: ast.expr, cause: str, remedy: str) -> FormulaError:
    try:
        text = ast.unparse(node)
    except (RecursionError, ValueError):
        text = "this expression"
    return FormulaError(f"{text[:60]!r} {cause}", remedy, node.lineno)

"""Conversion of expressions to Python source, for specs, the emitted PyTorch module and Triton kernels."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hybridc.formulas.expression import Expr, collect_nodes

_PRECEDENCE = {"<": 0, "<=": 0, "|": 1, "&": 2, "+": 3, "-": 3, "*": 4, "/": 4, "negative": 5}
_ATOM_PRECEDENCE = 6
MAX_EXPRESSION_LENGTH = 60  # in characters; the operands of a longer expression are assigned to variables


class SourceWriter:
    """Emits straight-line code in static single-assignment form, with a variable for each common subexpression.

    Args:
        call_formats: Format string of each function whose target syntax differs from a formula's, such as
            "torch.exp({})".
        names: Source text of symbols or larger subexpressions. Other symbols keep their names.
    """

    def __init__(self, call_formats: Mapping[str, str], names: Mapping[Expr, str] | None = None) -> None:
        self.call_formats, self.names = call_formats, dict(names or {})

    def format_expression(self, node: Expr, outer_precedence: int = -1) -> str:
        """Return the source of an expression, using the variables that have been assigned so far.

        Args:
            node: Expression to format.
            outer_precedence: The result is parenthesized unless its precedence is higher than this.
        """
        if node in self.names or node.op == "symbol":
            return self.names.get(node, node.value)
        precedence = _PRECEDENCE.get(node.op, _ATOM_PRECEDENCE)
        if node.op == "constant":
            text = repr(node.value) if node.value - node.value == 0 else f'float("{node.value}")'
        elif precedence == _ATOM_PRECEDENCE:
            arguments = [self.format_expression(x) for x in node.operands]
            if node.op in self.call_formats:
                text = self.call_formats[node.op].format(*arguments)
            else:
                text = f"{node.op}({', '.join(arguments)})"
        elif node.op == "negative":
            text = f"-{self.format_expression(node.operands[0], precedence)}"
        else:
            (left, right), op = node.operands, node.op
            if op in ("<", "<=") and left.op == "constant":
                left, right, op = right, left, op.replace("<", ">")
            text = f"{self.format_expression(left, precedence - 1)} {op} {self.format_expression(right, precedence)}"
        return text if precedence > outer_precedence else f"({text})"

    def emit_assignments(self, roots: Sequence[Expr], labels: Mapping[Expr, str] | None = None) -> list[str]:
        """Return assignments of the shared, labeled and long subexpressions, and record their variable names.

        Args:
            roots: Expressions that will be passed to `format_expression` afterward.
            labels: Preferred variable names of subexpressions.
        """
        nodes, labels = collect_nodes(roots, self.names), labels or {}
        use_counts = Counter([*roots, *(x for node in nodes for x in node.operands)])
        used_names = {*self.names.values(), *(node.value for node in nodes if node.op == "symbol")}
        lines = []

        def assign_variable(node: Expr) -> None:
            name = next(name for name in _iterate_names(labels.get(node, "term")) if name not in used_names)
            lines.append(f"{name} = {self.format_expression(node)}")
            self.names[node] = name
            used_names.add(name)

        for node in nodes:
            for x in node.operands:
                if x.operands and x not in self.names and len(self.format_expression(node)) > MAX_EXPRESSION_LENGTH:
                    assign_variable(x)
            if node.operands and (use_counts[node] > 1 or node in labels):
                assign_variable(node)
        return lines


def _iterate_names(stem: str) -> Iterator[str]:
    return itertools.chain([stem], (f"{stem}_{suffix}" for suffix in itertools.count(1)))

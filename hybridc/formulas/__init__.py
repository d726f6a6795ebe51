"""The expression language of neuron equations and surrogate gradients. Formulas are parsed, never executed."""

from hybridc.formulas.derivatives import compute_gradients, compute_partial, compute_tangents
from hybridc.formulas.expression import (
    ONE,
    ZERO,
    Expr,
    apply_op,
    collect_nodes,
    evaluate_formulas,
    make_constant,
    make_symbol,
    substitute_nodes,
)
from hybridc.formulas.parse import FormulaError, parse_expression, parse_step
from hybridc.formulas.source import SourceWriter

__all__ = [
    "ONE",
    "ZERO",
    "Expr",
    "FormulaError",
    "SourceWriter",
    "apply_op",
    "collect_nodes",
    "compute_gradients",
    "compute_partial",
    "compute_tangents",
    "evaluate_formulas",
    "make_constant",
    "make_symbol",
    "parse_expression",
    "parse_step",
    "substitute_nodes",
]

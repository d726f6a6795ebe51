"""Code generation for a quantized layer's formulas on int16 vectors. neurons/fixed_point.py defines the operations."""

from collections.abc import Iterable, Mapping

from llvmlite import ir

from hybridc.backends.event.kernels.neuron_codegen import NeuronCodegen
from hybridc.backends.event.llvm.values import I16, U32, Value
from hybridc.formulas import Expr, collect_nodes
from hybridc.formulas.expression import OPERATORS, STATE_LIMIT, UNIT


class IntegerNeuronCodegen(NeuronCodegen):
    """Emits the formulas of one layer in fixed-point arithmetic."""

    def emit_formulas(
        self, formulas: Iterable[Expr], values: Mapping[Expr, Value], channel: Value, lane_count: int
    ) -> list[Value]:
        formulas, vector_type = list(formulas), ir.VectorType(I16, lane_count)
        inputs = self._load_constants(channel, lane_count) | dict(values)
        results = {node: Value(self.fn, self.fn.splat(value.raw, lane_count)) for node, value in inputs.items()}
        pending_nodes = collect_nodes(formulas, results)
        wrapping_nodes = set(collect_nodes((node for node in pending_nodes if node.op == "wrap"), results))
        for node in pending_nodes:
            if node.op == "constant":
                results[node] = Value(self.fn, vector_type([round(node.value / UNIT)] * lane_count))
            else:
                operands = [results[operand] for operand in node.operands]
                results[node] = self._emit_operation(node.op, operands, wraps=node in wrapping_nodes)
        return [results[formula] for formula in formulas]

    def dequantize(self, value: Value) -> Value:
        return value.to_float() * UNIT

    def _emit_operation(self, op: str, operands: list[Value], *, wraps: bool) -> Value:
        fn, x, y = self.fn, operands[0], operands[-1]
        match op:
            case "wrap" | "accumulate" | "saturate":  # the additions in the operand already implement these
                return x
            case "+" | "-" if not wraps:
                return fn.call_intrinsic("sadd.sat" if op == "+" else "ssub.sat", x, y)
            case "negative":
                return fn.call_intrinsic("ssub.sat", 0, x)
            case "abs":
                return fn.maximum(x, fn.call_intrinsic("ssub.sat", 0, x))
            case "limit":
                return fn.clamp(x, -round(STATE_LIMIT / UNIT), round(STATE_LIMIT / UNIT))
            case "*":  # `y` is a spike
                return fn.where(y.ne(0), x, 0)
            case "scale":
                return self._emit_q15_multiply(x, y)
        return (OPERATORS.get(op) or self.functions[op])(*operands)

    def _emit_q15_multiply(self, x: Value, factor: Value) -> Value:
        """Return `x * factor / 2**15`, rounded to the nearest integer."""
        if self.target.has_avx2:
            return Value(self.fn, self.fn.call_external("llvm.x86.avx2.pmul.hr.sw", x.raw.type, x.raw, factor.raw))
        x, factor = x.sign_extend(U32), factor.sign_extend(U32)
        return ((x * factor + 16384) >> 15).to_width(I16)

"""A builder for LLVM functions, with structured control flow and elementwise math.

Python code runs at build time: `for i in fn.for_range(n)` emits a loop, whereas `for i in range(n)` unrolls its body.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Self

from llvmlite import ir

from hybridc.backends.event.llvm.values import (
    F32,
    I64,
    POINTER,
    U32,
    VOID,
    Array,
    Index,
    Operand,
    Value,
    Variable,
    get_element_type,
)

MXCSR_FLUSH_DENORMALS = 0x8040  # the flush-to-zero and denormals-are-zero bits

type Signature = Mapping[str, ir.Type | None]
"""Maps each parameter's name to its element type if it is an array, or to None if it is an integer."""

type Branch = AbstractContextManager[None]


class Function:
    """An LLVM function that returns a 64-bit integer.

    Args:
        module: The module to which the function is added.
        name: Its symbol name.
        signature: Its parameters, which become the attributes of `args`.
    """

    def __init__(self, module: ir.Module, name: str, signature: Signature) -> None:
        self.module, self.signature = module, signature
        parameter_types = [I64 if element_type is None else POINTER for element_type in signature.values()]
        self.raw = ir.Function(module, ir.FunctionType(I64, parameter_types), name)
        self.raw.attributes.add("noinline")
        self.raw.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.raw.append_basic_block())
        self.args = SimpleNamespace()
        for (parameter, element_type), raw in zip(signature.items(), self.raw.args, strict=True):
            setattr(self.args, parameter, Value(self, raw) if element_type is None else Array(self, raw, element_type))

    def emit_return(self, result: Index = 0) -> Self:
        """End the function with an instruction that returns `result`."""
        self.builder.ret(self.to_value(result).raw)
        return self

    def call_function(self, callee: "Function", **arguments: Value | Array | int) -> Value:
        """Call another function of the module and return its result.

        Args:
            callee: The function to call.
            **arguments: Its arguments. An omitted one defaults to this function's argument of the same name.
        """
        available_arguments = vars(self.args) | arguments
        operands = [available_arguments[name] for name in callee.signature]
        raw_operands = [(x if isinstance(x, Array) else self.to_value(x)).raw for x in operands]
        return Value(self, self.builder.call(callee.raw, raw_operands))

    def call_external(self, name: str, return_type: ir.Type, *raw_operands: ir.Value) -> ir.Value:
        """Call an external function or intrinsic, declaring it on first use, and return its raw result.

        Args:
            name: The full symbol name.
            return_type: The type of its result.
            *raw_operands: Its arguments, which also determine the declared parameter types.
        """
        function_type = ir.FunctionType(return_type, [operand.type for operand in raw_operands])
        callee = self.module.globals.get(name) or ir.Function(self.module, function_type, name)
        return self.builder.call(callee, raw_operands)

    def call_intrinsic(self, name: str, *operands: Operand) -> Value:
        """Call an elementwise intrinsic and return its result.

        Args:
            name: The name without the `llvm.` prefix and the type suffix, such as "fabs".
            *operands: Its arguments, which are broadcast to a common type.
        """
        raw_operands = self.broadcast(*operands)
        result_type = raw_operands[0].type
        suffix = f"v{result_type.count}" if isinstance(result_type, ir.VectorType) else ""
        suffix += get_element_type(result_type).intrinsic_name
        return Value(self, self.call_external(f"llvm.{name}.{suffix}", result_type, *raw_operands))

    def allocate_on_stack(self, llvm_type: ir.Type) -> ir.Value:
        """Return a pointer to a stack slot of `llvm_type`, allocated in the entry block."""
        with self.builder.goto_entry_block():
            return self.builder.alloca(llvm_type)

    def to_value(self, operand: Operand) -> Value:
        """Wrap `operand` in a float32 or int64 constant if it is a Python number."""
        if isinstance(operand, Value):
            return operand
        return Value(self, F32(operand) if isinstance(operand, float) else I64(operand))

    def to_array(self, address: Value, element_type: ir.Type) -> Array:
        """Convert the integer `address` to an array of `element_type`."""
        return Array(self, self.builder.inttoptr(address.raw, POINTER), element_type)

    def zeros(self, lane_count: int) -> Value:
        """Return a vector of `lane_count` float zeros."""
        return Value(self, ir.VectorType(F32, lane_count)(None))

    def splat(self, raw: ir.Value, lane_count: int) -> ir.Value:
        """Repeat the scalar `raw` in `lane_count` lanes. A vector is returned unchanged."""
        if lane_count == 1 or isinstance(raw.type, ir.VectorType):
            return raw
        single_lane = self.builder.insert_element(ir.VectorType(raw.type, 1)(None), raw, U32(0))
        return Value(self, single_lane).select_lanes([0] * lane_count).raw

    def broadcast(self, *operands: Operand, lane_count: int = 1) -> list[ir.Value]:
        """Return the operands as raw values of a common type.

        Args:
            *operands: Python numbers take the element type of the first `Value`, or float32 if there is none.
            lane_count: The minimum number of lanes.
        """
        values = [operand for operand in operands if isinstance(operand, Value)]
        element_type = get_element_type(values[0].raw.type) if values else F32
        lane_count = max([lane_count, *(value.lane_count for value in values)])
        return [self.splat(x.raw if isinstance(x, Value) else element_type(x), lane_count) for x in operands]

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Return `a * b + c`, fused if the target has such an instruction."""
        return self.call_intrinsic("fmuladd", a, b, c)

    def where(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """Return `if_true` in the lanes where `condition` is true, and `if_false` in the others."""
        operands = self.broadcast(if_true, if_false, lane_count=condition.lane_count)
        return Value(self, self.builder.select(condition.raw, *operands))

    def minimum(self, a: Value, b: Operand) -> Value:
        """Return the elementwise minimum of `a` and `b`."""
        return self.where(a < b, a, b)

    def maximum(self, a: Value, b: Operand) -> Value:
        """Return the elementwise maximum of `a` and `b`."""
        return self.where(a > b, a, b)

    def clamp(self, x: Value, lower_bound: Operand, upper_bound: Operand) -> Value:
        """Clamp `x` to the range from `lower_bound` to `upper_bound`."""
        return self.minimum(self.maximum(x, lower_bound), upper_bound)

    def relu(self, x: Value) -> Value:
        """Return `max(x, 0)`."""
        return self.maximum(x, 0)

    def exp(self, x: Value) -> Value:
        """Return e^x as 2^n * e^r, with a Taylor series for the small remainder r.

        LLVM's `exp` intrinsic would make a library call for each lane.
        """
        x = self.clamp(x, -87, 88)
        rounding_constant = 1.5 * 2**23 + 127  # adding it leaves n, rounded and biased, in the low mantissa bits
        biased_exponent = self.multiply_add(x, 1 / math.log(2), rounding_constant)
        remainder = self.multiply_add(biased_exponent - rounding_constant, -math.log(2), x)
        series: Operand = 1 / math.factorial(6)
        for order in range(5, -1, -1):
            series = self.multiply_add(remainder, series, 1 / math.factorial(order))
        integer_type = ir.VectorType(U32, x.lane_count) if x.lane_count > 1 else U32
        bits = Value(self, self.builder.bitcast(biased_exponent.raw, integer_type))
        return series * Value(self, self.builder.bitcast((bits << 23).raw, x.raw.type))

    def if_then(self, condition: Value) -> Branch:
        """Return a context manager whose body runs only if `condition` is true."""
        return self.builder.if_then(condition.raw)

    def if_else(self, condition: Value) -> AbstractContextManager[tuple[Branch, Branch]]:
        """Return a context manager that yields one context manager for each branch of `condition`, true first."""
        return self.builder.if_else(condition.raw)

    @contextmanager
    def while_loop(self, emit_condition: Callable[[], Value]) -> Iterator[None]:
        """Emit a while loop around the body of the `with` statement.

        Args:
            emit_condition: Emits the condition, which is tested before each iteration.
        """
        header_block, body_block, exit_block = (self.raw.append_basic_block() for _ in range(3))
        self.builder.branch(header_block)
        self.builder.position_at_end(header_block)
        self.builder.cbranch(emit_condition().raw, body_block, exit_block)
        self.builder.position_at_end(body_block)
        yield
        self.builder.branch(header_block)
        self.builder.position_at_end(exit_block)

    def for_range(self, start: Index, stop: Index | None = None, stride: int = 1) -> Iterator[Value]:
        """Emit a counted loop around the body of the `for` statement.

        Args:
            start: The first index or, as in `range`, the end of the range if `stop` is None.
            stop: The exclusive end of the range.
            stride: The positive increment.

        Yields:
            The loop index, once.
        """
        first_index, end_index = (0, start) if stop is None else (start, stop)
        counter = Variable(self, first_index)
        with self.while_loop(lambda: counter.value < end_index):
            index = counter.value
            yield index
            counter.value = index + stride

    def unroll_range(self, iteration_count: int, max_unroll: int) -> Iterator[Index]:
        """Iterate over `range(iteration_count)`, unrolled up to `max_unroll` iterations and as a loop otherwise."""
        if iteration_count <= max(max_unroll, 1):
            return iter(range(iteration_count))
        return self.for_range(iteration_count)

    @contextmanager
    def flush_denormals(self) -> Iterator[None]:
        """Flush denormals to zero within the body of the `with` statement, on x86-64 only.

        Decaying voltages pass through the denormal range, where x86 arithmetic is many times slower.
        """
        if not self.module.triple.startswith("x86_64"):
            yield
            return
        mxcsr = Array(self, self.builder.bitcast(self.allocate_on_stack(U32), POINTER), U32)
        self.call_external("llvm.x86.sse.stmxcsr", VOID, mxcsr.raw)
        previous_mode = mxcsr[0]
        mxcsr[0] = previous_mode | MXCSR_FLUSH_DENORMALS
        self.call_external("llvm.x86.sse.ldmxcsr", VOID, mxcsr.raw)
        yield
        mxcsr[0] = previous_mode
        self.call_external("llvm.x86.sse.ldmxcsr", VOID, mxcsr.raw)

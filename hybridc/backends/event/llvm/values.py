"""Typed wrappers for LLVM registers, pointers and stack variables, whose operators emit instructions.

Scalar integers are 64 bits wide, and `//`, `%` and `>>` treat them as unsigned. Floats are 32 bits wide. They are never
fused or reassociated unless a kernel requests it, so two kernels with the same formula round identically.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from llvmlite import ir

F32, F64, U8, U32, I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
BIT, I16, POINTER, VOID = ir.IntType(1), ir.IntType(16), ir.PointerType(), ir.VoidType()

type Index = Value | int
"""An integer that is known at run time (`Value`) or at build time (`int`)."""

type Operand = Value | float
"""A number that is known at run time (`Value`) or at build time (`int` or `float`)."""

type BinaryOperator = Callable[[Value, Operand], Value]


class InstructionEmitter(Protocol):
    """The part of `Function` through which values emit their instructions."""

    module: ir.Module
    builder: ir.IRBuilder

    def call_external(self, name: str, return_type: ir.Type, *raw_operands: ir.Value) -> ir.Value: ...
    def call_intrinsic(self, name: str, *operands: Operand) -> "Value": ...
    def allocate_on_stack(self, llvm_type: ir.Type) -> ir.Value: ...
    def to_value(self, operand: Operand) -> "Value": ...
    def splat(self, raw: ir.Value, lane_count: int) -> ir.Value: ...
    def broadcast(self, *operands: Operand, lane_count: int = 1) -> list[ir.Value]: ...
    def while_loop(self, emit_condition: Callable[[], "Value"]) -> AbstractContextManager[None]: ...


def get_element_type(llvm_type: ir.Type) -> ir.Type:
    """Return the element type of `llvm_type` if it is a vector type, otherwise `llvm_type`."""
    return llvm_type.element if isinstance(llvm_type, ir.VectorType) else llvm_type


def _make_operator(integer_opcode: str, float_opcode: str = "", *, reflected: bool = False) -> BinaryOperator:
    def emit_operation(self: "Value", other: Operand) -> "Value":
        lhs, rhs = self.fn.broadcast(other, self) if reflected else self.fn.broadcast(self, other)
        return Value(self.fn, getattr(self.fn.builder, float_opcode if self.is_float else integer_opcode)(lhs, rhs))

    return emit_operation


def _make_comparison(predicate: str) -> BinaryOperator:
    def emit_comparison(self: "Value", other: Operand) -> "Value":
        builder = self.fn.builder
        compare_floats = builder.fcmp_unordered if predicate == "!=" else builder.fcmp_ordered
        compare = compare_floats if self.is_float else builder.icmp_signed
        return Value(self.fn, compare(predicate, *self.fn.broadcast(self, other)))

    return emit_comparison


class Value:
    """A scalar or vector in a register. Scalars and Python numbers broadcast to vectors.

    Args:
        fn: The function that is being built.
        raw: The wrapped llvmlite value.
    """

    def __init__(self, fn: InstructionEmitter, raw: ir.Value) -> None:
        self.fn, self.raw = fn, raw
        self.is_float = get_element_type(raw.type) == F32
        self.lane_count: int = getattr(raw.type, "count", 1)

    __add__ = _make_operator("add", "fadd")
    __radd__ = _make_operator("add", "fadd")
    __sub__ = _make_operator("sub", "fsub")
    __rsub__ = _make_operator("sub", "fsub", reflected=True)
    __mul__ = _make_operator("mul", "fmul")
    __rmul__ = _make_operator("mul", "fmul")
    __truediv__ = _make_operator("", "fdiv")
    __rtruediv__ = _make_operator("", "fdiv", reflected=True)
    __floordiv__ = _make_operator("udiv")
    __mod__ = _make_operator("urem")
    __and__ = _make_operator("and_")
    __or__ = _make_operator("or_")
    __lshift__ = _make_operator("shl")
    __rlshift__ = _make_operator("shl", reflected=True)
    __rshift__ = _make_operator("lshr")
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    # `==` and `!=` keep their default meaning, so that values stay hashable.
    eq = _make_comparison("==")
    ne = _make_comparison("!=")

    def __neg__(self) -> "Value":
        return Value(self.fn, self.fn.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.fn.call_intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value at build time; use Function.where() or Function.if_then()")

    def to_bitmask(self) -> "Value":
        """Convert booleans to an integer with one bit per lane. A scalar boolean becomes 0 or 1."""
        bits = self.fn.builder.bitcast(self.raw, ir.IntType(self.lane_count))
        return Value(self.fn, self.fn.builder.zext(bits, I64))

    def to_lane_mask(self, lane_count: int) -> "Value":
        """Convert the lowest `lane_count` bits of an integer to a vector of booleans."""
        bits = self.fn.builder.trunc(self.raw, ir.IntType(lane_count))
        return Value(self.fn, self.fn.builder.bitcast(bits, ir.VectorType(BIT, lane_count)))

    def reduce_any(self) -> "Value":
        """Return whether any lane of a boolean vector is true."""
        return self.to_bitmask().ne(0)

    def find_lowest_bit(self) -> "Value":
        """Return the position of an integer's lowest set bit."""
        return Value(self.fn, self.fn.builder.cttz(self.raw, BIT(0)))

    def find_highest_bit(self) -> "Value":
        """Return the position of an integer's highest set bit."""
        return 63 - Value(self.fn, self.fn.builder.ctlz(self.raw, BIT(0)))

    def count_set_bits(self) -> "Value":
        """Return the population count of an integer."""
        return Value(self.fn, self.fn.builder.ctpop(self.raw))

    def find_set_bits(self) -> "Value":
        """Return a vector of 64 bytes whose first lanes are the positions of an integer's set bits."""
        vector_type = ir.VectorType(U8, 64)
        operands = vector_type(list(range(64))), self.to_lane_mask(64).raw, vector_type(ir.Undefined)
        return Value(self.fn, self.fn.call_external("llvm.experimental.vector.compress.v64i8", vector_type, *operands))

    def to_width(self, element_type: ir.IntType) -> "Value":
        """Zero-extend or truncate integers to `element_type`."""
        builder = self.fn.builder
        resize = builder.zext if element_type.width > get_element_type(self.raw.type).width else builder.trunc
        return Value(self.fn, resize(self.raw, self._get_type(element_type)))

    def sign_extend(self, element_type: ir.IntType) -> "Value":
        """Sign-extend integers to `element_type`."""
        return Value(self.fn, self.fn.builder.sext(self.raw, self._get_type(element_type)))

    def truncate_to_integer(self, element_type: ir.IntType) -> "Value":
        """Round floats toward zero. They must lie within the range of `element_type`."""
        return Value(self.fn, self.fn.builder.fptosi(self.raw, self._get_type(element_type)))

    def to_float(self) -> "Value":
        """Convert signed integers to float32."""
        return Value(self.fn, self.fn.builder.sitofp(self.raw, self._get_type(F32)))

    def select_lanes(self, lane_indices: Sequence[int]) -> "Value":
        """Return a vector of the lanes at `lane_indices`."""
        mask = ir.VectorType(U32, len(lane_indices))(list(lane_indices) if any(lane_indices) else None)
        return Value(self.fn, self.fn.builder.shuffle_vector(self.raw, self.raw, mask))

    def sum_adjacent_lanes(self, lane_count: int) -> "Value":
        """Add adjacent lanes pairwise until `lane_count` lanes remain."""
        if self.lane_count == lane_count:
            return self
        even_lanes, odd_lanes = (self.select_lanes(range(parity, self.lane_count, 2)) for parity in (0, 1))
        return (even_lanes + odd_lanes).sum_adjacent_lanes(lane_count)

    def reduce_sum(self) -> "Value":
        """Return the sum of all lanes as a scalar."""
        return Value(self.fn, self.fn.builder.extract_element(self.sum_adjacent_lanes(1).raw, U32(0)))

    def _get_type(self, element_type: ir.Type) -> ir.Type:
        return ir.VectorType(element_type, self.lane_count) if self.lane_count > 1 else element_type


class Array:
    """A typed pointer: `array[i]` is an element, `array[i, lane_count]` a vector, and `array + i` an offset pointer.

    Scalar integers are zero-extended to 64 bits when loaded and truncated when stored.

    Args:
        fn: The function that is being built.
        raw: The wrapped llvmlite pointer.
        element_type: The type of the elements that it points to.
    """

    def __init__(self, fn: InstructionEmitter, raw: ir.Value, element_type: ir.Type) -> None:
        self.fn, self.raw, self.element_type = fn, raw, element_type

    def __add__(self, offset: Index) -> "Array":
        raw = self.fn.builder.gep(self.raw, [self.fn.to_value(offset).raw], source_etype=self.element_type)
        return Array(self.fn, raw, self.element_type)

    def view(self, element_type: ir.Type) -> "Array":
        """Reinterpret the memory as an array of `element_type`."""
        return Array(self.fn, self.raw, element_type)

    @property
    def address(self) -> Value:
        """The pointer as an integer."""
        return Value(self.fn, self.fn.builder.ptrtoint(self.raw, I64))

    def is_not_null(self) -> Value:
        """Return whether the pointer is not null."""
        return self.address.ne(0)

    def __getitem__(self, key: Index | tuple[Index, int]) -> Value:
        index, lane_count = key if isinstance(key, tuple) else (key, 1)
        load_type = ir.VectorType(self.element_type, lane_count) if lane_count > 1 else self.element_type
        raw = self.fn.builder.load((self + index).raw, typ=load_type, align=1)
        return Value(self.fn, self.fn.builder.zext(raw, I64) if isinstance(load_type, ir.IntType) else raw)

    def __setitem__(self, key: Index | tuple[Index, int], value: Operand) -> None:
        index, lane_count = key if isinstance(key, tuple) else (key, 1)
        raw = value.raw if isinstance(value, Value) else self.element_type(value)
        if isinstance(raw.type, ir.IntType):
            raw = self.fn.builder.trunc(raw, self.element_type)
        self.fn.builder.store(self.fn.splat(raw, lane_count), (self + index).raw, align=1)

    def broadcast_pair(self, index: Index, lane_count: int) -> Value:
        """Fill `lane_count` lanes with copies of the two floats at `index`, in a single broadcast load."""
        copies = self.fn.splat(self.fn.builder.load((self + index).raw, typ=F64, align=4), lane_count // 2)
        return Value(self.fn, self.fn.builder.bitcast(copies, ir.VectorType(F32, lane_count)))

    def accumulate_double(self, index: Index, value: Value) -> None:
        """Add `value`, a float or an integer, to the element at `index` of a float64 array."""
        builder, pointer = self.fn.builder, (self + index).raw
        term = (builder.fpext if value.is_float else builder.sitofp)(value.raw, F64)
        builder.store(builder.fadd(builder.load(pointer, typ=F64), term), pointer)

    def increment_atomically(self) -> Value:
        """Increment the first element with acquire-release ordering, and return its previous value."""
        return Value(self.fn, self.fn.builder.atomic_rmw("add", self.raw, I64(1), "acq_rel"))

    def wait_until_at_least(self, minimum: Value) -> None:
        """Spin until other threads have incremented the first element to `minimum`."""
        fn = self.fn
        with fn.while_loop(lambda: Value(fn, fn.builder.load_atomic(self.raw, "acquire", 8, typ=I64)) < minimum):
            if fn.module.triple.startswith("x86_64"):
                fn.call_external("llvm.x86.sse2.pause", VOID)

    def prefetch(self) -> None:
        """Prefetch the cache line at this address into the L2 cache."""
        self.fn.call_external("llvm.prefetch.p0", VOID, self.raw, U32(0), U32(2), U32(1))

    def copy_from(self, source: "Array", element_count: Index) -> None:
        """Overwrite the first `element_count` elements with those of `source`, which must not overlap them."""
        self._call_memory_intrinsic("llvm.memcpy", [POINTER, POINTER, I64], source.raw, element_count)

    def fill_zeros(self, element_count: Index) -> None:
        """Set the first `element_count` elements to zero."""
        self._call_memory_intrinsic("llvm.memset", [POINTER, I64], U8(0), element_count)

    def _call_memory_intrinsic(self, name: str, types: list[ir.Type], source: ir.Value, element_count: Index) -> None:
        element_bytes = 4 if self.element_type == F32 else self.element_type.width // 8
        byte_count = self.fn.to_value(element_count * element_bytes)
        self.fn.builder.call(self.fn.module.declare_intrinsic(name, types), [self.raw, source, byte_count.raw, BIT(0)])


class Variable:
    """A mutable stack variable, for values that are carried across loop iterations or branches.

    Args:
        fn: The function that is being built.
        initial_value: The first value, which also determines the variable's type.
    """

    def __init__(self, fn: InstructionEmitter, initial_value: Operand) -> None:
        self._fn, self._type = fn, fn.to_value(initial_value).raw.type
        self._pointer = fn.allocate_on_stack(self._type)
        self.value = initial_value

    @property
    def value(self) -> Value:
        """The current value. Each read emits a load, and each assignment a store."""
        return Value(self._fn, self._fn.builder.load(self._pointer, typ=self._type))

    @value.setter
    def value(self, value: Operand) -> None:
        self._fn.builder.store(self._fn.to_value(value).raw, self._pointer)

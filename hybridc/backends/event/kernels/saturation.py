"""The input of an integer layer: the exact sum of state and weights, saturated once, for any order of the spikes.

The narrow pass adds int16 weights directly to the state, and checks that no partial sum comes close to overflow. If one
does, or if the weights have a finer unit than the state, the wide pass adds them in float32, as the reference does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from llvmlite import ir
from torch import Tensor

from hybridc.backends.event.kernels.spike_lists import SpikeList
from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import BIT, F32, I16, I64, U32, Array, Value, Variable
from hybridc.backends.event.plan.layout import Layout
from hybridc.formulas.expression import UNIT
from hybridc.neurons import Neuron
from hybridc.neurons.neuron import INPUT_SCALE

# A sum within MAX_SUM that changes by at most MAX_CHANGE cannot wrap around and end within MAX_SUM again.
MAX_SUM = 24576
MAX_CHANGE = (1 << 16) - 2 * MAX_SUM - 1
MAX_SUBUNIT_BITS = 8


def pack_scales(neuron: Neuron, tensors: Mapping[str, Tensor]) -> tuple[Tensor, np.ndarray]:
    """Scale a layer's weight to integer multiples of UNIT.

    Args:
        neuron: The layer's fixed-point neuron.
        tensors: The layer's weight and neuron parameters, by name.

    Returns:
        The scaled weight, and the `(SCALE_TABLE_SIZE,)` table that `SaturatingInput` reads.
    """
    assert neuron.scaling is not None
    for subunit_bits in range(MAX_SUBUNIT_BITS + 1):
        integer_weight = tensors["weight"] * (2**subunit_bits / UNIT)
        if integer_weight.equal(integer_weight.round()):
            break
    output_factor = 1 / float(tensors[INPUT_SCALE.value]) if neuron.scaling.scales_output else 1
    table = np.array([float(integer_weight.abs().max()), 2.0**-subunit_bits, output_factor], np.float32)
    return integer_weight * UNIT, table.view(np.int16) * UNIT


class RangeCheck:
    """Detects int16 sums whose magnitude exceeds MAX_SUM.

    Args:
        fn: The function that is being built.
        overflow_flag: Set by `report_overflow` if an observed sum was out of range.
        max_term_count: The number of terms after which a sum must be observed.
        lane_count: The width of the sums.
    """

    def __init__(self, fn: Function, overflow_flag: Variable, max_term_count: Value, lane_count: int) -> None:
        self.fn, self.overflow_flag, self.max_term_count = fn, overflow_flag, max_term_count
        zero = Value(fn, (ir.VectorType(I16, lane_count) if lane_count > 1 else I16)(None))
        self._maxima = [Variable(fn, zero) for _ in range(2)]  # two dependency chains, used alternately

    def observe_sum(self, total: Value) -> None:
        """Include the magnitude of `total` in the running maximum."""
        fn, maximum = self.fn, self._maxima.pop(0)
        total = total if total.lane_count > 1 else total.to_width(I16)
        abs_name = f"llvm.abs.v{total.lane_count}i16" if total.lane_count > 1 else "llvm.abs.i16"
        previous_maximum = maximum.value
        magnitude = Value(fn, fn.call_external(abs_name, total.raw.type, total.raw, BIT(0)))
        maximum.value = fn.call_intrinsic("umax", previous_maximum, magnitude)
        self._maxima.append(maximum)

    def report_overflow(self) -> None:
        """Set `overflow_flag` if the running maximum exceeds MAX_SUM."""
        maximum = self.fn.call_intrinsic("umax", *(variable.value for variable in self._maxima))
        self.overflow_flag.value |= self.fn.call_intrinsic("usub.sat", maximum, MAX_SUM).ne(0).reduce_any()


class Scatter(Protocol):
    def __call__(self, drive: Array, create_check: Callable[[int], RangeCheck] | None = None) -> None:
        """Add the weights of all incoming spikes to `drive`. `create_check` takes the lane count of an edge."""


class SaturatingInput:
    """Emits the narrow and wide passes of one layer.

    Args:
        fn: A function with the arguments of the forward kernel.
        layout: The backbone's layout.
        name: The layer's name.
    """

    def __init__(self, fn: Function, layout: Layout, name: str) -> None:
        self.fn, self.feature_map, self.lane_count = fn, layout.maps[name], layout.lane_count
        table = (fn.args.weights.view(I16) + layout.scale_table_offsets[name]).view(F32)
        self.max_weight, self.weight_unit, self.output_factor = (table[index] for index in range(3))
        self.wide_drive = fn.args.temp + (layout.wide_drive_offset + self.feature_map.front_margin)
        self.needs_wide_pass = Variable(fn, Value(fn, BIT(1)))

    def accumulate_spikes(self, scatter: Scatter, spike_lists: Sequence[SpikeList], drive: Array) -> None:
        """Sum the layer's input. A map that skips tiles must then call `add_drive` to apply the sum to its state.

        Args:
            scatter: Emits the scatter of all incoming edges.
            spike_lists: The spikes of those edges.
            drive: The first state variable or, if the map skips tiles, its temporary drive buffer.
        """
        fn, max_value = self.fn, Variable(self.fn, 1.0)
        for spikes in spike_lists:
            for _, value in spikes.iterate_entries(fn) if spikes.values is not None else ():
                max_value.value = fn.maximum(abs(value), max_value.value)
        max_term = fn.maximum(self.max_weight, 1) * max_value.value
        runs_narrow_pass = self.weight_unit.eq(1) & (max_term <= MAX_CHANGE)
        with fn.if_then(runs_narrow_pass):
            self.needs_wide_pass.value = Value(fn, BIT(0))
            max_term_count = fn.to_value(MAX_CHANGE) // max_term.truncate_to_integer(I64)
            scatter(drive, lambda lane_count: RangeCheck(fn, self.needs_wide_pass, max_term_count, lane_count))
            if not self.feature_map.skips_tiles:
                self._clear_margins(drive)  # the neuron update does not visit them, so they would overflow
        with fn.if_then(self.needs_wide_pass.value):
            scatter(self.wide_drive)
            if not self.feature_map.skips_tiles:
                self._clear_margins(self.wide_drive)
                for index in fn.for_range(0, self.feature_map.size, self.lane_count):
                    total = self._take_wide_drive(index)
                    # The subtraction wraps around, and so undoes the narrow pass exactly.
                    state = drive[index, self.lane_count] - fn.where(runs_narrow_pass, total.to_width(I16), 0)
                    drive[index, self.lane_count] = self._add_saturating(state, total)

    def add_drive(self, state: Array, drive: Array, indices: Sequence[Value]) -> None:
        """Add the result of `accumulate_spikes` to the state of a map that skips tiles.

        Args:
            state: The first state variable.
            drive: The buffer that was passed to `accumulate_spikes`.
            indices: The start index of each vector to update.
        """
        fn, lane_count = self.fn, self.lane_count
        with fn.if_else(self.needs_wide_pass.value) as (if_wide, if_narrow):
            with if_wide:
                for index in indices:
                    total = self._add_saturating(state[index, lane_count], self._take_wide_drive(index))
                    state[index, lane_count] = total
            with if_narrow:
                for index in indices:
                    total = fn.call_intrinsic("sadd.sat", state[index, lane_count], drive[index, lane_count])
                    state[index, lane_count] = total

    def _take_wide_drive(self, index: Value) -> Value:
        """Return a vector of the wide sums as int32 in the state's unit, and clear it."""
        total = self.fn.call_intrinsic("floor", self.wide_drive[index, self.lane_count] * self.weight_unit + 0.5)
        self.wide_drive[index, self.lane_count] = 0
        return self.fn.clamp(total, -(2.0**30), 2.0**30).truncate_to_integer(U32)

    def _add_saturating(self, state: Value, total: Value) -> Value:
        return self.fn.clamp(state.sign_extend(U32) + total, -32768, 32767).to_width(I16)

    def _clear_margins(self, buffer: Array) -> None:
        feature_map = self.feature_map
        (buffer + -feature_map.front_margin).fill_zeros(feature_map.front_margin)
        (buffer + feature_map.size).fill_zeros(feature_map.end_index - feature_map.size)

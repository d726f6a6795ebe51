"""Code generation for spike lists: building them from bit masks, iterating over them, and saving them in the state."""

from collections.abc import Iterator
from dataclasses import dataclass

from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import F32, U32, Array, Index, Value, Variable
from hybridc.backends.event.plan.layout import Layout


@dataclass(frozen=True)
class SpikeList:
    """The nonzero elements of a map in one step."""

    header: Array  # the length, followed by the indices
    values: Array | None  # None if every value is 1

    @property
    def length(self) -> Value:
        return self.header[0]

    @property
    def indices(self) -> Array:
        return self.header + 1

    def iterate_entries(self, fn: Function) -> Iterator[tuple[Value, Value]]:
        """Emit a loop in `fn` that yields the index and value of each entry."""
        for entry in fn.for_range(self.length):
            yield self.indices[entry], fn.to_value(1.0) if self.values is None else self.values[entry]

    def compute_packed_size(self) -> Value:
        """Return the number of elements that the list occupies when it is stored without gaps."""
        return self.length * (1 if self.values is None else 2) + 1

    def view_packed(self, buffer: Array, length: Value) -> "SpikeList":
        """Return a list of the same kind whose values directly follow its indices.

        Args:
            buffer: The memory of the new list.
            length: Its number of entries.
        """
        return SpikeList(buffer, None if self.values is None else (buffer + (length + 1)).view(F32))

    def copy_to(self, destination: "SpikeList") -> None:
        """Copy the length, indices and values to `destination`."""
        length = self.length
        destination.header.copy_from(self.header, length + 1)
        if self.values is not None and destination.values is not None:
            destination.values.copy_from(self.values, length)


def get_spike_list(fn: Function, layout: Layout, name: str, step: Index) -> SpikeList:
    """Return a spike list from a ring buffer.

    Args:
        fn: A function with the arguments of the forward kernel.
        layout: The backbone's layout.
        name: A layer's name, or INPUT.
        step: The step relative to the start of the call. It may be negative, down to minus the ring's `max_delay`.
    """
    ring = layout.rings[name]
    header = fn.args.rings.view(U32) + ((step + ring.max_delay) % ring.slot_count * ring.stride + ring.offset)
    return SpikeList(header, (header + (ring.capacity + 1)).view(F32) if ring.has_values else None)


def _iterate_set_bits(fn: Function, mask: Value) -> Iterator[Value]:
    remaining_bits = Variable(fn, mask)
    with fn.while_loop(lambda: remaining_bits.value.ne(0)):
        position = remaining_bits.value.find_lowest_bit()
        remaining_bits.value &= remaining_bits.value - 1
        yield position


def iterate_nonzero(fn: Function, array: Array, element_count: int) -> Iterator[Value]:
    """Emit a loop that yields the index of each nonzero element.

    Args:
        fn: The function that is being built.
        array: The elements. Up to 63 elements past the end are read.
        element_count: Their number.
    """
    for start in fn.for_range(0, element_count, 64):
        for position in _iterate_set_bits(fn, array[start, 64].ne(0).to_bitmask()):
            with fn.if_then(start + position < element_count):
                yield start + position


def append_set_bits(fn: Function, layout: Layout, destination: Array, mask: Value, base_index: Value) -> Value:
    """Store an index for each set bit of a mask, and return the number of set bits.

    Indices are stored in fixed-size groups, since a loop over the bits would mispredict one branch per mask.

    Args:
        fn: The function that is being built.
        layout: The backbone's layout.
        destination: Receives the indices. The elements after them are overwritten with unspecified values.
        mask: A 64-bit mask.
        base_index: The index that corresponds to bit 0.
    """
    bit_count = mask.count_set_bits()
    if layout.target.has_byte_compress:
        positions, base_index = mask.find_set_bits(), base_index.to_width(U32)
        destination[0, 16] = positions.select_lanes(range(16)).to_width(U32) + base_index
        with fn.if_then(bit_count > 16):
            destination[0, 64] = positions.to_width(U32) + base_index
    else:
        remaining_bits = Variable(fn, mask)
        for start in fn.for_range(0, bit_count | 1, 4):
            for offset in range(4):
                destination[start + offset] = base_index + remaining_bits.value.find_lowest_bit()
                remaining_bits.value &= remaining_bits.value - 1
    return bit_count


def copy_pending_spikes(fn: Function, layout: Layout, *, to_state: bool) -> Value:
    """Copy the spike lists that delayed edges have yet to read, and return the used size of the state.

    Args:
        fn: A function with the arguments of the forward kernel.
        layout: The backbone's layout.
        to_state: Copy from the rings to the state at the end of a call, instead of the reverse at its start.
    """
    state, used_size = fn.args.state.view(U32), Variable(fn, layout.pending_spikes_offset)
    for name, ring in layout.rings.items():
        for age in fn.for_range(1, ring.max_delay + 1):
            ring_list = get_spike_list(fn, layout, name, (fn.args.step_count if to_state else 0) - age)
            buffer = state + used_size.value
            state_list = ring_list.view_packed(buffer, ring_list.length if to_state else state[used_size.value])
            source, destination = (ring_list, state_list) if to_state else (state_list, ring_list)
            source.copy_to(destination)
            used_size.value += source.compute_packed_size()
    return used_size.value

"""Code generation for sparse convolution: each spike adds weights to a patch of the target layer's drive.

With source and destination exchanged, the same loops accumulate the gradient of the weights.
"""

from collections.abc import Callable, Iterator

from hybridc.backends.event.kernels.saturation import RangeCheck
from hybridc.backends.event.kernels.spike_lists import SpikeList
from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import I16, I64, U32, Array, Index, Value, Variable
from hybridc.backends.event.plan.buffers import CACHE_LINE
from hybridc.backends.event.plan.layout import SCATTER_CHUNK_SIZE, Layout
from hybridc.backends.event.plan.projections import Projection

GROUPING_THRESHOLD = 0.75  # spikes per target pixel above which most spikes have the same patch as another
ACCUMULATOR_REGISTERS = 12


class OffsetBuffer:
    """The patch offset and the weight table offset of each entry in one chunk of an index list.

    Computing an offset takes divisions that cost more than processing the entry, so offsets are computed in vectors.

    Args:
        fn: A function with the arguments of the forward or backward kernel.
        layout: The backbone's layout.
        front_margin: That of the target map. It is added to the stored patch offsets to make them nonnegative.
    """

    def __init__(self, fn: Function, layout: Layout, front_margin: int) -> None:
        self.fn, self.lane_count, self.front_margin = fn, layout.lane_count, front_margin
        self._patch_offsets: Array = fn.args.temp.view(U32) + layout.scatter_chunk_offset
        self.table_offsets = self._patch_offsets + (SCATTER_CHUNK_SIZE + CACHE_LINE)
        self.group_starts = self.table_offsets + (SCATTER_CHUNK_SIZE + CACHE_LINE)

    def iterate_chunks(
        self, indices: Array, index_count: Value, compute_offsets: Callable[[Value], tuple[Value, Value]]
    ) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over the chunks of a list, which fills the buffer for each chunk.

        Args:
            indices: Indices into the source map.
            index_count: Their number.
            compute_offsets: Maps a vector of indices to their patch offsets and table offsets.

        Yields:
            The start and length of a chunk. Entries of the buffer are numbered from that start.
        """
        for chunk_start in self.fn.for_range(0, index_count, SCATTER_CHUNK_SIZE):
            chunk_length = self.fn.minimum(index_count - chunk_start, SCATTER_CHUNK_SIZE)
            for entry in self.fn.for_range(0, chunk_length, self.lane_count):
                patch_offsets, table_offsets = compute_offsets(indices[chunk_start + entry, self.lane_count])
                self.table_offsets[entry, self.lane_count] = table_offsets
                self._patch_offsets[entry, self.lane_count] = patch_offsets + self.front_margin
            yield chunk_start, chunk_length

    def get_patch_offset(self, entry: Value) -> Value:
        """Return the index in the target map at which the patch of `entry` starts."""
        return self._patch_offsets[entry] - self.front_margin

    def group_by_patch(self, chunk_length: Value, max_group_size: Value | None) -> Value:
        """Split the chunk into groups of consecutive entries with the same patch, and return the number of groups.

        Group i spans the entries from `group_starts[i]` to `group_starts[i + 1]`.

        Args:
            chunk_length: The number of entries.
            max_group_size: An upper bound on the size of a group, if any.
        """
        fn, group_count = self.fn, Variable(self.fn, 1)
        self.group_starts[0] = 0
        size_mask = None if max_group_size is None else (1 << max_group_size.find_highest_bit()) - 1
        for entry in fn.for_range(1, chunk_length):
            self.group_starts[group_count.value] = entry
            is_new_patch = self._patch_offsets[entry].ne(self._patch_offsets[entry - 1])
            previous_count = group_count.value
            starts_group = is_new_patch if size_mask is None else is_new_patch | (entry & size_mask).eq(0)
            group_count.value = previous_count + starts_group.to_bitmask()
        self.group_starts[group_count.value] = chunk_length
        return group_count.value


def scatter_spikes(
    fn: Function,
    layout: Layout,
    projection: Projection,
    spikes: SpikeList,
    target: Array,
    table: Array,
    *,
    accumulate_into_table: bool = False,
    on_patch: Callable[[Value], None] | None = None,
    range_check: RangeCheck | None = None,
) -> None:
    """Emit loops that add each spike's entries of a weight table to its patch of the target map.

    Args:
        fn: A function with the arguments of the forward or backward kernel.
        layout: The backbone's layout.
        projection: The edge.
        spikes: The spikes of the edge's source.
        target: An array with the layout of the target map.
        table: An array with the layout of the edge's scatter table.
        accumulate_into_table: Add the patches of `target` to `table` instead, which gives the weight gradient.
        on_patch: Called with the offset of each updated patch.
        range_check: Observes each sum that is stored in `target`.
    """
    offsets = OffsetBuffer(fn, layout, projection.target.front_margin)
    is_widening = target.element_type != table.element_type
    max_fragment_size = ACCUMULATOR_REGISTERS * layout.target.lane_count // (16 if is_widening else 8)

    def store_sum(array: Array, index: Index, total: Value) -> None:
        array[index, total.lane_count] = total
        if range_check:
            range_check.observe_sum(total)

    def scatter_individually(chunk_start: Value, chunk_length: Value) -> None:
        half_length = (chunk_length + 1) >> 1
        for iteration in fn.for_range(chunk_length):
            # Adjacent entries update the same addresses and would stall, so the chunk's two halves are interleaved.
            entry = (iteration >> 1) + (iteration & 1) * half_length
            patch_offset, weights = offsets.get_patch_offset(entry), table + offsets.table_offsets[entry]
            patch = target + patch_offset
            value = None if spikes.values is None else spikes.values[chunk_start + entry]
            for target_offset, table_offset, lane_count in projection.iterate_patch_vectors(fn):
                if accumulate_into_table:
                    destination, source = weights + table_offset, patch + target_offset
                else:
                    destination, source = patch + target_offset, weights + table_offset
                store_sum(destination, 0, _add_scaled(fn, destination[0, lane_count], source[0, lane_count], value))
            if on_patch:
                on_patch(patch_offset)

    def scatter_grouped(chunk_start: Value, chunk_length: Value) -> None:
        """Keep a fragment of a patch in registers for a whole group, and its weights in cache for all groups."""
        group_count = offsets.group_by_patch(chunk_length, range_check.max_term_count if range_check else None)
        fragments = projection.iterate_patch_fragments(fn, max_fragment_size)
        for target_offset, table_offset, vector_offsets, lane_count in fragments:
            for group in fn.for_range(group_count):
                group_start, group_end = offsets.group_starts[group], offsets.group_starts[group + 1]
                fragment = target + (offsets.get_patch_offset(group_start) + target_offset)
                registers = [Variable(fn, fragment[offset, lane_count]) for offset, _ in vector_offsets]
                for entry in fn.for_range(group_start, group_end):
                    weights = table + (offsets.table_offsets[entry] + table_offset)
                    value = None if spikes.values is None else spikes.values[chunk_start + entry]
                    for register, (_, offset) in zip(registers, vector_offsets, strict=True):
                        if accumulate_into_table:
                            total = _add_scaled(fn, weights[offset, lane_count], register.value, value)
                            weights[offset, lane_count] = total
                        else:
                            register.value = _add_scaled(fn, register.value, weights[offset, lane_count], value)
                if not accumulate_into_table:
                    for register, (offset, _) in zip(registers, vector_offsets, strict=True):
                        store_sum(fragment, offset, register.value)
        if on_patch:
            for group in fn.for_range(group_count):
                on_patch(offsets.get_patch_offset(offsets.group_starts[group]))

    chunks = offsets.iterate_chunks(spikes.indices, spikes.length, projection.compute_scatter_offsets)
    for chunk_start, chunk_length in chunks:
        if not projection.can_group_by_patch:
            scatter_individually(chunk_start, chunk_length)
            continue
        pixel_count = projection.target.shape.height * projection.target.shape.width
        with fn.if_else(spikes.length > int(GROUPING_THRESHOLD * pixel_count)) as (if_dense, if_sparse):
            with if_dense:
                scatter_grouped(chunk_start, chunk_length)
            with if_sparse:
                scatter_individually(chunk_start, chunk_length)
    if range_check:
        range_check.report_overflow()


def scatter_delayed_spikes(
    fn: Function,
    layout: Layout,
    projection: Projection,
    spikes: SpikeList,
    ring: Array,
    table: Array,
    current_offset: Value,
    ring_size: int,
) -> None:
    """Emit loops that add each spike's weights to the future steps that the edge's learned delays select.

    Args:
        fn: A function with the arguments of the forward kernel.
        layout: The backbone's layout.
        projection: An edge with a collapsed learned delay.
        spikes: The spikes of the edge's source.
        ring: The target's ring buffer of delayed drives, with one map per step.
        table: The edge's scatter table.
        current_offset: The offset in `ring` of the map for the current step.
        ring_size: The number of elements in `ring`.
    """
    offsets = OffsetBuffer(fn, layout, projection.target.front_margin)
    delay_offsets = (fn.args.weights + layout.delay_table_offsets[projection]).view(U32)
    slot_offsets = fn.args.temp.view(U32) + layout.synapse_slots_offset
    is_per_channel = projection.has_per_channel_delays

    def compute_slot_offset(delay_offset: Value) -> Value:
        offset = delay_offset + (current_offset.to_width(U32) if delay_offset.lane_count > 1 else current_offset)
        return fn.where(offset < ring_size, offset, offset - ring_size)

    chunks = offsets.iterate_chunks(spikes.indices, spikes.length, projection.compute_scatter_offsets)
    for chunk_start, chunk_length in chunks:
        for entry in fn.for_range(chunk_length):
            patch, table_start = ring + offsets.get_patch_offset(entry), offsets.table_offsets[entry]
            value = None if spikes.values is None else spikes.values[chunk_start + entry]
            if is_per_channel:
                delay_index = projection.compute_delay_index(spikes.indices[chunk_start + entry])
                patch += compute_slot_offset(delay_offsets[delay_index])
            for target_offset, table_offset, lane_count in projection.iterate_patch_vectors(fn, unroll=is_per_channel):
                if is_per_channel:
                    drive, weights = patch[target_offset, lane_count], table[table_start + table_offset, lane_count]
                    patch[target_offset, lane_count] = _add_scaled(fn, drive, weights, value)
                    continue
                slot_offsets[0, lane_count] = compute_slot_offset(delay_offsets[table_start + table_offset, lane_count])
                for lane in range(lane_count):
                    destination = patch + (slot_offsets[lane] + (target_offset + lane))
                    destination[0] = _add_scaled(fn, destination[0], table[table_start + (table_offset + lane)], value)


def _add_scaled(fn: Function, total: Value, term: Value, factor: Value | None) -> Value:
    """Return `total + term * factor`, where a `factor` of None means 1."""
    if total.is_float and not term.is_float:  # a scalar int16 weight was zero-extended when it was loaded
        term = (term if term.lane_count > 1 else term.to_width(I16)).to_float()
    if factor is None:
        return total + term
    if term.is_float:
        return fn.multiply_add(term, factor, total)
    integer_factor = factor.truncate_to_integer(I64)
    return total + term * (integer_factor.to_width(I16) if term.lane_count > 1 else integer_factor)

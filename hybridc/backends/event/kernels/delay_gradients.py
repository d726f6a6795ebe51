"""Code generation for the backward pass of an edge with per-channel learned delays.

Each source channel reads the target's drive gradient at the step that its own delay selects.
"""

from hybridc.backends.event.kernels.gather import Sites
from hybridc.backends.event.kernels.scatter import OffsetBuffer
from hybridc.backends.event.kernels.spike_lists import SpikeList
from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import U32, Array, Value, Variable
from hybridc.backends.event.plan.delays import GRADIENT_WINDOW
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.plan.maps import CHANNEL_BLOCK
from hybridc.backends.event.plan.projections import Projection


class _DelayedGrads:
    """The target's drive gradients at later steps.

    A delay offset is the number of steps beyond the edge's minimum delay, multiplied by `stride`.
    """

    def __init__(self, fn: Function, layout: Layout, projection: Projection) -> None:
        ring_offset, self.stride, slot_count = layout.drive_grad_rings[projection.layer.name]
        self.fn, self.ring, self.ring_size = fn, fn.args.state_grads + ring_offset, slot_count * self.stride
        self.base_offset = (fn.args.first_step + fn.args.step + projection.edge.delay) % slot_count * self.stride
        self.delay_offsets = (fn.args.weights + layout.delay_table_offsets[projection]).view(U32)

    def get_slot(self, delay_offset: Value) -> Array:
        """Return the gradient map at `delay_offset`."""
        offset = self.base_offset + delay_offset
        return self.ring + self.fn.where(offset < self.ring_size, offset, offset - self.ring_size)


def accumulate_delayed_weight_grads(fn: Function, layout: Layout, projection: Projection, spikes: SpikeList) -> None:
    """Add each spike's contribution to the gradients of its weights and of its channel's delay probes.

    Args:
        fn: A step function of the backward kernel.
        layout: The backbone's layout.
        projection: An edge with per-channel learned delays.
        spikes: The spikes of the edge's source in the current step.
    """
    grads, offsets = _DelayedGrads(fn, layout, projection), OffsetBuffer(fn, layout, projection.target.front_margin)
    weights = fn.args.weights + layout.scatter_table_offsets[projection]
    weight_grads = fn.args.weight_grads + layout.scatter_table_offsets[projection]
    window_size = projection.gradient_window
    half_window = GRADIENT_WINDOW // 2 * grads.stride
    max_window_start = (projection.delay_count - window_size) * grads.stride
    chunks = offsets.iterate_chunks(spikes.indices, spikes.length, projection.compute_scatter_offsets)
    for chunk_start, chunk_length in chunks:
        for entry in fn.for_range(chunk_length):
            patch_offset, table_start = offsets.get_patch_offset(entry), offsets.table_offsets[entry]
            delay_index = projection.compute_delay_index(spikes.indices[chunk_start + entry])
            value = 1.0 if spikes.values is None else spikes.values[chunk_start + entry]
            delay_offset = grads.delay_offsets[delay_index]
            window_start = fn.minimum(fn.maximum(delay_offset, half_window) - half_window, max_window_start)
            arrival_grads = grads.get_slot(delay_offset)
            window_grads = [grads.get_slot(window_start + i * grads.stride) for i in range(window_size)]
            dot_products = [Variable(fn, fn.zeros(projection.patch_lane_count)) for _ in window_grads]
            for target_offset, table_offset, lane_count in projection.iterate_patch_vectors(fn, unroll=False):
                index, weight = patch_offset + target_offset, weights[table_start + table_offset, lane_count]
                total = weight_grads + (table_start + table_offset)
                total[0, lane_count] = fn.multiply_add(arrival_grads[index, lane_count], value, total[0, lane_count])
                for step_grads, product in zip(window_grads, dot_products, strict=True):
                    product.value = fn.multiply_add(step_grads[index, lane_count], weight, product.value)
            probe_offset = delay_index * (window_size * CHANNEL_BLOCK) + layout.probe_grad_offsets[projection]
            probe_grads = fn.args.weight_grads + probe_offset
            for i, product in enumerate(dot_products):
                probe_grads[i * CHANNEL_BLOCK, CHANNEL_BLOCK] = fn.multiply_add(
                    product.value.sum_adjacent_lanes(CHANNEL_BLOCK),
                    value,
                    probe_grads[i * CHANNEL_BLOCK, CHANNEL_BLOCK],
                )


def gather_delayed_output_grads(
    fn: Function, layout: Layout, projection: Projection, sites: Sites, *, accumulate: bool
) -> None:
    """Compute the gradient of the source's output at each site, one neuron at a time.

    Args:
        fn: A step function of the backward kernel.
        layout: The backbone's layout.
        projection: An edge with per-channel learned delays.
        sites: The sites of the edge's source in the current step.
        accumulate: Add to the sites' results instead of overwriting them.
    """
    grads, weights = _DelayedGrads(fn, layout, projection), fn.args.weights + layout.scatter_table_offsets[projection]
    source = projection.source
    for position in fn.for_range(sites.count):
        site, result = sites.indices[position] & -CHANNEL_BLOCK, sites.get_result(position)
        if not accumulate:
            result[0, CHANNEL_BLOCK] = 0
        for lane in fn.for_range(fn.minimum(source.shape.channels - source.unravel_index(site)[0], CHANNEL_BLOCK)):
            patch_offset, table_start = projection.compute_scatter_offsets(site + lane)
            patch = grads.get_slot(grads.delay_offsets[projection.compute_delay_index(site + lane)]) + patch_offset
            total = Variable(fn, fn.zeros(projection.patch_lane_count))
            for target_offset, table_offset, lane_count in projection.iterate_patch_vectors(fn):
                gradient, weight = patch[target_offset, lane_count], weights[table_start + table_offset, lane_count]
                total.value = fn.multiply_add(gradient, weight, total.value)
            result[lane] += total.value.reduce_sum()

"""Code generation for the gradient of a layer's output, gathered from the drive gradients of its target layers.

The gradient is computed only at the sites. A site is one block of CHANNEL_BLOCK channels in one pixel.
"""

from dataclasses import dataclass

from hybridc.backends.event.kernels.neuron_update import NEEDS_GATHER
from hybridc.backends.event.kernels.scatter import OffsetBuffer
from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import U32, Array, Index, Value, Variable
from hybridc.backends.event.plan.buffers import CACHE_LINE
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.plan.maps import CHANNEL_BLOCK, compute_patch_size
from hybridc.backends.event.plan.projections import Projection

PAIR_LANE_COUNT = 2 * CHANNEL_BLOCK  # a block of source channels for each of two adjacent target elements
# Independent accumulators hide the latency of multiply-add. Those of different sites reuse each vector of weights.
ACCUMULATOR_REGISTERS = 8


@dataclass(frozen=True)
class Sites:
    """The sites of one layer in one step, with their tapes and a temporary result for each."""

    count: Value
    indices: Array
    tape: Array
    tape_stride: int  # elements per site
    results: Array
    result_stride: int  # elements per site

    def get_result(self, position: Value) -> Array:
        """Return the result of the site at `position` in `indices`."""
        return self.results + position * self.result_stride


def get_drive_grads(fn: Function, layout: Layout, name: str, step_offset: int) -> Array:
    """Return the gradient of a layer's drive.

    Args:
        fn: A step function of the backward kernel.
        layout: The backbone's layout.
        name: The layer's name.
        step_offset: The number of steps after the current one.
    """
    offset, stride, slot_count = layout.drive_grad_rings[name]
    return fn.args.state_grads + ((fn.args.first_step + fn.args.step + step_offset) % slot_count * stride + offset)


def gather_output_grads(fn: Function, layout: Layout, name: str, sites: Sites) -> bool:
    """Store in each site's result the gradient that arrives through the outgoing edges with a fixed delay.

    Args:
        fn: A step function of the backward kernel.
        layout: The backbone's layout.
        name: The layer's name.
        sites: The layer's sites in the current step.

    Returns:
        Whether the layer has such an edge. If not, the results are not written.
    """
    projections = [projection for projection in layout.outgoing[name] if projection.delay_count == 1]
    depthwise_projections = [projection for projection in projections if projection.is_depthwise]
    dense_projections = [projection for projection in projections if not projection.is_depthwise]
    for index, projection in enumerate(depthwise_projections):
        _gather_depthwise(fn, layout, projection, sites, accumulate=index > 0)
    if dense_projections:
        _gather_dense(fn, layout, name, dense_projections, sites, accumulate=bool(depthwise_projections))
    return bool(projections)


def _gather_depthwise(fn: Function, layout: Layout, projection: Projection, sites: Sites, *, accumulate: bool) -> None:
    height, width = compute_patch_size(projection.layer)
    channel_count = layout.maps[projection.edge.source].padded_channels
    drive_grads = get_drive_grads(fn, layout, projection.layer.name, projection.edge.delay) + projection.first_channel

    def compute_offsets(indices: Value) -> tuple[Value, Value]:
        (patch_offset, phase), channel = projection.locate_patch(indices), indices % channel_count & -CHANNEL_BLOCK
        return patch_offset + channel, fn.to_value(_compute_table_offset(projection, channel // CHANNEL_BLOCK, phase))

    table = fn.args.weights + layout.gather_table_offsets[projection]
    offsets = OffsetBuffer(fn, layout, projection.target.front_margin)
    for chunk_start, chunk_length in offsets.iterate_chunks(sites.indices, sites.count, compute_offsets):
        for entry in fn.for_range(chunk_length):
            patch, weights = drive_grads + offsets.get_patch_offset(entry), table + offsets.table_offsets[entry]
            result = sites.get_result(chunk_start + entry)
            total = Variable(fn, result[0, CHANNEL_BLOCK] if accumulate else fn.zeros(CHANNEL_BLOCK))
            for tap in fn.unroll_range(height * width, 9):
                gradient = patch[projection.target.get_pixel_offset(tap // width, tap % width), CHANNEL_BLOCK]
                total.value = fn.multiply_add(gradient, weights[tap * CHANNEL_BLOCK, CHANNEL_BLOCK], total.value)
            result[0, CHANNEL_BLOCK] = total.value


def _gather_dense(
    fn: Function, layout: Layout, name: str, projections: list[Projection], sites: Sites, *, accumulate: bool
) -> None:
    """Gather through edges that are not depthwise, for groups of sites with the same channels and hence weights."""
    feature_map, dynamics = layout.maps[name], layout.dynamics[name]
    block_count = feature_map.padded_channels // CHANNEL_BLOCK
    pixel_count = feature_map.shape.height * feature_map.shape.width
    accumulator_count = ACCUMULATOR_REGISTERS * layout.lane_count // PAIR_LANE_COUNT
    group_size = next(size for size in (accumulator_count, 4, 2, 1) if size <= pixel_count)
    bucket_sizes = fn.args.temp.view(U32) + layout.site_buckets_offset
    buckets, bucket_stride = bucket_sizes + block_count, pixel_count + 1
    filters_sites = not dynamics.has_sparse_backward and dynamics.window_start is not None
    uses_buckets = block_count > 1 or filters_sites
    if uses_buckets:  # one bucket per channel block
        bucket_sizes.fill_zeros(block_count)
        for position in fn.for_range(sites.count):
            bucket = sites.indices[position] // CHANNEL_BLOCK % block_count
            buckets[bucket * bucket_stride + bucket_sizes[bucket]] = position
            bucket_sizes[bucket] += sites.indices[position] & NEEDS_GATHER if filters_sites else 1
            if filters_sites and not accumulate:
                sites.get_result(position)[0, CHANNEL_BLOCK] = 0
    for block in fn.unroll_range(block_count, 1):
        site_count = bucket_sizes[block] if uses_buckets else sites.count
        for group_start in fn.for_range(0, site_count, group_size):
            # The last group is padded by repeating its last site, which then stores the same result several times.
            positions = [fn.minimum(group_start + offset, site_count - 1) for offset in range(group_size)]
            if uses_buckets:
                positions = [buckets[block * bucket_stride + entry] for entry in positions]
            for position in positions[:: max(1, CACHE_LINE // max(1, sites.tape_stride))]:
                (sites.tape + position * sites.tape_stride).prefetch()  # the gather itself is compute-bound
            accumulators = [
                [Variable(fn, fn.zeros(PAIR_LANE_COUNT)) for _ in range(accumulator_count // group_size)]
                for _ in positions
            ]
            for projection in projections:
                site_indices = [sites.indices[position] for position in positions]
                _accumulate_projection(fn, layout, projection, block, site_indices, accumulators)
            totals = [
                sum((partial_sum.value for partial_sum in tail), head.value).sum_adjacent_lanes(CHANNEL_BLOCK)
                for head, *tail in accumulators
            ]
            if accumulate:
                pairs = zip(totals, positions, strict=True)
                totals = [total + sites.get_result(position)[0, CHANNEL_BLOCK] for total, position in pairs]
            for total, position in zip(totals, positions, strict=True):
                sites.get_result(position)[0, CHANNEL_BLOCK] = total


def _compute_table_offset(projection: Projection, block: Index, phase: Index) -> Index:
    """Return the offset in the gather table of the weights for a source channel block and a phase."""
    height, width = compute_patch_size(projection.layer)
    block_size = height * width * CHANNEL_BLOCK * (1 if projection.is_depthwise else projection.target.padded_channels)
    return (block + phase * -(-projection.source.shape.channels // CHANNEL_BLOCK)) * block_size


def _accumulate_projection(
    fn: Function,
    layout: Layout,
    projection: Projection,
    block: Index,
    site_indices: list[Value],
    accumulators: list[list[Variable]],
) -> None:
    """Add one edge's products to each site's accumulators. One load broadcasts two adjacent target gradients."""
    height, width = compute_patch_size(projection.layer)
    blocks_per_row = width * projection.target.padded_channels // CHANNEL_BLOCK
    table = fn.args.weights + layout.gather_table_offsets[projection]
    drive_grads = get_drive_grads(fn, layout, projection.layer.name, projection.edge.delay)
    patch_offsets, phases = zip(*map(projection.locate_patch, site_indices), strict=True)
    patches = [drive_grads + offset for offset in patch_offsets]
    # With stride 1, every phase is the constant 0, so all sites use the same weight loads.
    phase_tables = {phase: table + _compute_table_offset(projection, block, phase) for phase in phases}
    for row in fn.unroll_range(height, 1):
        for target_block in fn.unroll_range(blocks_per_row, 3):
            target_offset = projection.target.get_pixel_offset(row, 0) + target_block * CHANNEL_BLOCK
            table_offset = (row * blocks_per_row + target_block) * CHANNEL_BLOCK * CHANNEL_BLOCK
            block_grads = [patch + target_offset for patch in patches]
            for offset in range(0, CHANNEL_BLOCK, 2):
                weights = {
                    phase: (phase_table + table_offset)[offset * CHANNEL_BLOCK, PAIR_LANE_COUNT]
                    for phase, phase_table in phase_tables.items()
                }
                for grads, phase, site_accumulators in zip(block_grads, phases, accumulators, strict=True):
                    total = site_accumulators[offset // 2 % len(site_accumulators)]
                    grad_pair = grads.broadcast_pair(offset, PAIR_LANE_COUNT)
                    total.value = fn.multiply_add(grad_pair, weights[phase], total.value)

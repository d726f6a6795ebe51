"""The forward kernels. In each step, spikes scatter weights to a layer, and a neuron update lists its new spikes.

The recording variant also writes a log for the backward kernel. The log starts with a table that contains the address
of one record per step and map. A record consists of the site count, the spike list and the site indices. The sites'
tape directly precedes the record, and the argmax of a max pool precedes the tape.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from hybridc.backends.event.kernels.neuron_update import NeuronUpdate
from hybridc.backends.event.kernels.pooling import emit_max_pool
from hybridc.backends.event.kernels.saturation import RangeCheck
from hybridc.backends.event.kernels.scatter import scatter_delayed_spikes, scatter_spikes
from hybridc.backends.event.kernels.spike_lists import (
    SpikeList,
    append_set_bits,
    copy_pending_spikes,
    get_spike_list,
    iterate_nonzero,
)
from hybridc.backends.event.kernels.tile_skipping import TiledUpdate
from hybridc.backends.event.llvm.function import Function, Signature
from hybridc.backends.event.llvm.values import F32, F64, I64, U32, Array, Index, Value, Variable
from hybridc.backends.event.plan.buffers import CACHE_LINE
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.plan.maps import CHANNEL_BLOCK, WORD_SIZE
from hybridc.graph.backbone import INPUT
from hybridc.graph.layers import Layer

# The kernel runs one sample for `step_count` steps and returns the used size of `state`. Optional arrays may be null.
FORWARD_SIGNATURE: Signature = {
    "weights": F32,
    "rings": F32,
    "temp": F32,
    "previous_state": F32,  # `state` itself, another state, or null to start from rest
    "state": F32,
    "step_count": None,
    "input": F32,  # dense frames, or the flat indices of an event batch if `event_offsets` is not null
    "event_offsets": I64,
    "counts": F32,  # optional; accumulates the output spikes
    "count_rows": I64,  # optional; the row of `counts` for each step, by default row 0
    "layer_totals": F64,  # optional; each layer's sum of outputs, then its sum of squares if it is not binary
    "neuron_totals": F32,  # optional; each neuron's sum of outputs, then the sum of the input
    "traces": F32,  # recording only; the caller clears them at the start of a sample
    "log": I64,  # recording only
    "progress": I64,  # `pipeline` only
}
_STEP_SIGNATURE: Signature = {**FORWARD_SIGNATURE, "step": None}


def build_forward(module: ir.Module, layout: Layout, *, recording: bool) -> list[list[Function]]:
    """Add the `forward` kernel and the functions that it calls, including `begin` and `end`.

    Args:
        module: The module to add them to.
        layout: The backbone's layout.
        recording: Also write a log for the backward kernel.

    Returns:
        For each stage, the functions that run one step of its layers. The first stage reads the input.
    """
    stages = [[_build_input_step(module, layout, recording=recording)]]
    for layers in layout.graph.stages:
        stages.append([_build_layer_step(module, layout, layer, recording=recording) for layer in layers])
    begin_function, end_function = _build_begin(module, layout), _build_end(module, layout)
    fn = Function(module, "forward", FORWARD_SIGNATURE)
    fn.call_function(begin_function)
    if recording:
        table_end = fn.args.log + fn.args.step_count * len(layout.rings)
        fn.args.temp.view(I64)[layout.log_end_offset // 2] = table_end.address
    with fn.flush_denormals():
        for first_step in fn.for_range(0, fn.args.step_count, layout.block_steps):
            for stage in stages:
                emit_stage_loop(fn, stage, first_step, layout.block_steps)
    fn.emit_return(fn.call_function(end_function))
    return stages


def emit_stage_loop(fn: Function, step_functions: list[Function], first_step: Value, block_steps: int) -> None:
    """Emit a loop that runs one stage for one block of steps.

    Args:
        fn: A function with FORWARD_SIGNATURE.
        step_functions: The stage, as returned by `build_forward`.
        first_step: The block's first step, relative to the start of the call.
        block_steps: The block's length. The loop ends earlier at the end of the call.
    """
    for step in fn.for_range(first_step, fn.minimum(first_step + block_steps, fn.args.step_count)):
        for step_function in step_functions:
            fn.call_function(step_function, step=step)


def _build_begin(module: ir.Module, layout: Layout) -> Function:
    """Build the function that initializes `state` and loads its pending spikes into the rings."""
    fn = Function(module, "begin", FORWARD_SIGNATURE)
    state, previous_state = fn.args.state, fn.args.previous_state
    with fn.if_else(previous_state.is_not_null()) as (if_resuming, if_starting):
        with if_resuming, fn.if_then(previous_state.address.ne(state.address)):
            state.copy_from(previous_state, previous_state.view(U32)[layout.used_size_offset])
        with if_starting:
            state.fill_zeros(layout.min_state_size)
    copy_pending_spikes(fn, layout, to_state=False)
    return fn.emit_return()


def _build_end(module: ir.Module, layout: Layout) -> Function:
    """Build the function that advances the clock, saves the pending spikes, and returns the used size of `state`."""
    fn = Function(module, "end", FORWARD_SIGNATURE)
    state = fn.args.state.view(U32)
    state[layout.clock_offset] += fn.args.step_count
    state[layout.used_size_offset] = used_size = copy_pending_spikes(fn, layout, to_state=True)
    return fn.emit_return(used_size)


def _build_input_step(module: ir.Module, layout: Layout, *, recording: bool) -> Function:
    """Build the function that lists the nonzero input elements.

    Events and dense frames produce the same list in the same order, so all later sums are bitwise identical.
    """
    fn = Function(module, "input", _STEP_SIGNATURE)
    frame_size, step, event_offsets = layout.input_map.shape.size, fn.args.step, fn.args.event_offsets
    spikes, nonzero_masks = get_spike_list(fn, layout, INPUT, step), (fn.args.temp + layout.input_mask_offset).view(I64)
    assert spikes.values is not None
    histogram, tail_start = fn.args.temp + layout.frame_offset, frame_size - frame_size % WORD_SIZE
    frame_address = fn.where(
        event_offsets.is_not_null(), histogram.address, (fn.args.input + step * frame_size).address
    )
    frame = fn.to_array(frame_address, F32)
    with fn.if_else(event_offsets.is_not_null()) as (if_events, if_frames):
        with if_events:
            for event in fn.for_range(event_offsets[step], event_offsets[step + 1]):
                index = fn.args.input.view(U32)[event]
                histogram[index] += 1
                nonzero_masks[index // WORD_SIZE] |= 1 << index % WORD_SIZE
        with if_frames:
            for start in fn.for_range(0, tail_start, WORD_SIZE):
                nonzero_masks[start // WORD_SIZE] = frame[start, WORD_SIZE].ne(0).to_bitmask()
            if frame_size > tail_start:
                nonzero_masks[tail_start // WORD_SIZE] = frame[tail_start, frame_size - tail_start].ne(0).to_bitmask()
    spike_count = Variable(fn, 0)
    for word in iterate_nonzero(fn, nonzero_masks, -(-frame_size // WORD_SIZE)):
        spike_count.value += append_set_bits(
            fn, layout, spikes.indices + spike_count.value, nonzero_masks[word], word * WORD_SIZE
        )
        nonzero_masks[word] = 0
    spikes.header[0] = spike_count.value
    for entry in fn.for_range(spike_count.value):
        index = spikes.indices[entry]
        spikes.values[entry], histogram[index] = frame[index], 0
    _accumulate_spikes(fn, spikes, fn.args.neuron_totals, layout.maps_size)
    if recording:
        _write_record(fn, layout, INPUT, _get_aligned_log_end(fn, layout), spikes, None)
    return fn.emit_return()


def _build_layer_step(module: ir.Module, layout: Layout, layer: Layer, *, recording: bool) -> Function:
    """Build the function that runs one step of one layer."""
    name, feature_map = layer.name, layout.maps[layer.name]
    layer_index, is_max_pool = list(layout.maps).index(name), name in layout.pool_input_maps
    fn = Function(module, f"layer{layer_index}", _STEP_SIGNATURE)
    spikes = get_spike_list(fn, layout, name, fn.args.step)
    log_end = _get_aligned_log_end(fn, layout) if recording else None
    tape = None if log_end is None else log_end + feature_map.size * is_max_pool
    neuron_update = NeuronUpdate(fn, layout, layer, spikes, tape)
    tiled_update = TiledUpdate(neuron_update, layout, name) if feature_map.skips_tiles else None
    first_state = fn.args.state.view(layout.element_type) + feature_map.origin
    drive = tiled_update.drive if tiled_update else first_state
    scatter = partial(_scatter_incoming_spikes, fn, layout, layer, tiled_update)
    if is_max_pool:
        pool_inputs = fn.args.temp + layout.drive_offset
        scatter(pool_inputs)
        emit_max_pool(fn, layout, layer, pool_inputs, drive, argmax=log_end)
    elif neuron_update.saturating_input:
        spike_lists = [get_spike_list(fn, layout, edge.source, fn.args.step - edge.delay) for edge in layer.edges]
        neuron_update.saturating_input.accumulate_spikes(scatter, spike_lists, drive)
    else:
        scatter(drive)
    if tiled_update:
        tiled_update.update_active_tiles()
    else:
        for word_index in fn.for_range(feature_map.size // WORD_SIZE):
            neuron_update.update_word(word_index)
    neuron_update.finalize_spike_list()

    with fn.if_then(fn.args.layer_totals.is_not_null()):
        _accumulate_layer_totals(fn, spikes, fn.args.layer_totals + layer_index, len(layout.maps))
    _accumulate_spikes(fn, spikes, fn.args.neuron_totals, feature_map.origin)
    if name in layout.count_offsets:
        row = Variable(fn, 0)
        with fn.if_then(fn.args.count_rows.is_not_null()):
            row.value = fn.args.count_rows[fn.args.step]
        _accumulate_spikes(fn, spikes, fn.args.counts, row.value * layout.count_row_size + layout.count_offsets[name])
    if tape is not None:
        _write_record(fn, layout, name, tape, spikes, neuron_update)
    return fn.emit_return()


def _scatter_incoming_spikes(
    fn: Function,
    layout: Layout,
    layer: Layer,
    tiled_update: TiledUpdate | None,
    drive: Array,
    create_check: Callable[[int], RangeCheck] | None = None,
) -> None:
    """Add the input of all of a layer's edges for the current step to `drive`."""
    feature_map, slot_count = layout.maps[layer.name], layout.delay_counts[layer.name]
    delayed_drives = fn.args.state + layout.delayed_drive_offsets.get(layer.name, 0)
    slot_size, lane_count = feature_map.size_with_margins, layout.lane_count
    current_offset = (fn.args.state.view(U32)[layout.clock_offset] + fn.args.step) % slot_count * slot_size
    for projection in layout.incoming[layer.name]:
        table = fn.args.weights.view(layout.element_type) + layout.scatter_table_offsets[projection]
        spikes = get_spike_list(fn, layout, projection.edge.source, fn.args.step - projection.edge.delay)
        if projection.delay_count > 1:
            ring_size = slot_count * slot_size
            scatter_delayed_spikes(fn, layout, projection, spikes, delayed_drives, table, current_offset, ring_size)
        else:
            range_check = create_check(projection.patch_lane_count) if create_check else None
            on_patch = partial(tiled_update.activate_patch, projection) if tiled_update else None
            scatter_spikes(fn, layout, projection, spikes, drive, table, on_patch=on_patch, range_check=range_check)
    if slot_count > 1:
        for index in fn.for_range(0, feature_map.size, lane_count):
            drive[index, lane_count] += delayed_drives[current_offset + index, lane_count]
            delayed_drives[current_offset + index, lane_count] = 0


def _accumulate_spikes(fn: Function, spikes: SpikeList, totals: Array, offset: Index) -> None:
    """Add each spike's value to `totals[offset + index]`, unless `totals` is null."""
    with fn.if_then(totals.is_not_null()):
        map_totals = totals + offset
        for index, value in spikes.iterate_entries(fn):
            map_totals[index] += value


def _accumulate_layer_totals(fn: Function, spikes: SpikeList, totals: Array, layer_count: int) -> None:
    """Add the sum of the outputs to `totals[0]` and, unless they are binary, their squares to `totals[layer_count]`."""
    if spikes.values is None:
        totals.accumulate_double(0, spikes.length)
        return
    for _, value in spikes.iterate_entries(fn):
        totals.accumulate_double(0, value)
        totals.accumulate_double(layer_count, value * value)


def _get_aligned_log_end(fn: Function, layout: Layout) -> Array:
    """Return the end of the log, rounded up to a cache line."""
    address = fn.args.temp.view(I64)[layout.log_end_offset // 2]
    return fn.to_array((address + (4 * CACHE_LINE - 1)) & -4 * CACHE_LINE, F32)


def _write_record(
    fn: Function, layout: Layout, name: str, tape: Array, spikes: SpikeList, neuron_update: NeuronUpdate | None
) -> None:
    """Append a map's record after its tape, and advance the end of the log. The input has no `neuron_update`."""
    site_count = neuron_update.site_count.value if neuron_update else fn.to_value(0)
    tape_stride = len(layout.dynamics[name].backward_step.tape) * CHANNEL_BLOCK if neuron_update else 0
    record = (tape + site_count * tape_stride).view(U32)
    fn.args.log[fn.args.step * len(layout.rings) + list(layout.rings).index(name)] = record.address
    record[0] = site_count
    spikes.copy_to(spikes.view_packed(record + 1, spikes.length))
    site_indices = record + (spikes.compute_packed_size() + 1)
    if neuron_update:
        site_indices.copy_from(neuron_update.site_indices, site_count)
    fn.args.temp.view(I64)[layout.log_end_offset // 2] = (site_indices + site_count).address

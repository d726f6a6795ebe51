"""The backward kernel, which processes the steps of one log in reverse order.

It evaluates the neuron's full backward step at the sites. Elsewhere the state gradients only decay, and only in live
words: those that contained a site in a later step. If a neuron's formulas do not permit this, every block is a site.
"""

from llvmlite import ir

from hybridc.backends.event.kernels.delay_gradients import accumulate_delayed_weight_grads, gather_delayed_output_grads
from hybridc.backends.event.kernels.gather import Sites, gather_output_grads, get_drive_grads
from hybridc.backends.event.kernels.neuron_codegen import NeuronCodegen
from hybridc.backends.event.kernels.pooling import emit_max_pool_backward
from hybridc.backends.event.kernels.scatter import scatter_spikes
from hybridc.backends.event.kernels.spike_lists import SpikeList, iterate_nonzero
from hybridc.backends.event.llvm.function import Function, Signature
from hybridc.backends.event.llvm.values import F32, I64, U8, U32, Array, Value, Variable
from hybridc.backends.event.plan.buffers import CACHE_LINE
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.plan.maps import CHANNEL_BLOCK, WORD_SIZE
from hybridc.backends.steps import GRAD_OUTPUT, GRAD_SQUARES, make_next_grad_symbol, make_tape_symbol
from hybridc.formulas import Expr
from hybridc.graph.backbone import INPUT

BACKWARD_SIGNATURE: Signature = {
    "weights": F32,
    "temp": F32,
    "log": I64,
    "state_grads": F32,  # carried over from the following segment; zero at the end of a sample
    "first_step": None,  # the position of the log's first step in the sample
    "step_count": None,
    "count_grads": F32,  # the gradient of the forward kernel's `counts`
    "count_rows": I64,
    "total_grads": F32,  # the gradient of the forward kernel's `layer_totals`
    "weight_grads": F32,  # accumulates the result
}


def build_backward(module: ir.Module, layout: Layout) -> None:
    """Add the `backward` kernel and the functions that it calls.

    Args:
        module: The module to add them to.
        layout: The backbone's layout.
    """
    step_functions = [_build_map_step(module, layout, name) for name in layout.backward_order]
    fn = Function(module, "backward", BACKWARD_SIGNATURE)
    with fn.flush_denormals():
        for iteration in fn.for_range(fn.args.step_count):
            for step_function in step_functions:
                fn.call_function(step_function, step=fn.args.step_count - 1 - iteration)
    fn.emit_return()


def _build_map_step(module: ir.Module, layout: Layout, name: str) -> Function:
    """Build the function that runs one backward step of a layer, or of the input, and of its outgoing edges."""
    map_index = list(layout.rings).index(name)
    fn = Function(module, f"map{map_index}", {**BACKWARD_SIGNATURE, "step": None})
    record = fn.to_array(fn.args.log[fn.args.step * len(layout.rings) + map_index], U32)
    values = (record + (record[1] + 2)).view(F32) if layout.rings[name].has_values else None
    spikes = SpikeList(record + 1, values)
    for projection in layout.outgoing[name]:
        if projection.delay_count > 1:
            accumulate_delayed_weight_grads(fn, layout, projection, spikes)
            continue
        drive_grads = get_drive_grads(fn, layout, projection.layer.name, projection.edge.delay)
        weight_grads = fn.args.weight_grads + layout.scatter_table_offsets[projection]
        scatter_spikes(fn, layout, projection, spikes, drive_grads, weight_grads, accumulate_into_table=True)
    if name != INPUT:
        site_indices = record + (spikes.compute_packed_size() + 1)
        _NeuronBackward(fn, layout, name, record, site_indices).emit_step()
    return fn.emit_return()


class _NeuronBackward:
    """Emits the backward step of one layer's neurons from the layer's record in the log."""

    def __init__(self, fn: Function, layout: Layout, name: str, record: Array, site_indices: Array) -> None:
        self.fn, self.layout, self.name = fn, layout, name
        self.codegen = NeuronCodegen(fn, layout, layout.graph.layers_by_name[name])
        self.feature_map, self.dynamics = layout.maps[name], layout.dynamics[name]
        self.state_names = self.dynamics.neuron.state
        site_count, tape_stride = record[0], len(self.dynamics.backward_step.tape) * CHANNEL_BLOCK
        tape, results = record.view(F32) + site_count * -tape_stride, fn.args.temp + layout.site_results_offset
        self.sites = Sites(site_count, site_indices, tape, tape_stride, results, len(self.state_names) * CHANNEL_BLOCK)
        state_grads = [fn.args.state_grads + offset for offset in layout.state_grad_offsets[name]]
        self.is_max_pool = name in layout.pool_input_maps
        # The gradient of each state variable at the start of this step and of the next. Some arrays are the same.
        self.current_grads, self.next_grads = (
            state_grads if self.is_max_pool else [get_drive_grads(fn, layout, name, step_offset), *state_grads]
            for step_offset in (0, 1)
        )
        self.live_words = (fn.args.state_grads + layout.live_word_offsets[name]).view(U8)

    def emit_step(self) -> None:
        fn, layout, sites = self.fn, self.layout, self.sites
        has_output_grads = gather_output_grads(fn, layout, self.name, sites)
        for projection in layout.outgoing[self.name]:
            if projection.delay_count > 1:
                gather_delayed_output_grads(fn, layout, projection, sites, accumulate=has_output_grads)
                has_output_grads = True
        self._emit_site_gradients(has_output_grads=has_output_grads)
        if self.dynamics.has_sparse_backward:
            # The sites' results are copied only after the decay, which reads the gradients that they overwrite.
            self._decay_live_words()
            for position in fn.for_range(sites.count):
                site = sites.indices[position]
                for index, grads in enumerate(self.current_grads):
                    grads[site, CHANNEL_BLOCK] = sites.get_result(position)[index * CHANNEL_BLOCK, CHANNEL_BLOCK]
                self.live_words[site // WORD_SIZE] = 1
        if self.is_max_pool:
            layer, input_grads = layout.graph.layers_by_name[self.name], get_drive_grads(fn, layout, self.name, 0)
            argmax = sites.tape + -self.feature_map.size
            emit_max_pool_backward(fn, layout, layer, input_grads, self.current_grads[0], argmax)

    def _emit_site_gradients(self, *, has_output_grads: bool) -> None:
        """Evaluate the backward step at each site. With `has_output_grads`, the results contain gathered gradients."""
        fn, layout, codegen, sites, step = self.fn, self.layout, self.codegen, self.sites, self.dynamics.backward_step
        layer_count, layer_index = len(layout.maps), list(layout.maps).index(self.name)
        grad_total, grad_squares = (fn.args.total_grads[layer_index + offset] for offset in (0, layer_count))
        count_offset = fn.args.count_rows[fn.args.step] * layout.count_row_size + layout.count_offsets.get(self.name, 0)
        parameter_grads = {
            name: fn.args.weight_grads + offset for name, offset in layout.parameter_grad_offsets[self.name].items()
        }
        shared_names = [name for name in parameter_grads if name not in self.dynamics.per_channel_names]
        shared_grads = {name: Variable(fn, fn.zeros(CHANNEL_BLOCK)) for name in shared_names}
        names = [*self.state_names, *parameter_grads]
        formulas = [step.gradients[name] for name in names]
        for position in fn.for_range(sites.count):
            site, tape = sites.indices[position] & -CHANNEL_BLOCK, sites.tape + position * sites.tape_stride
            (tape + 16 * CACHE_LINE).prefetch()
            values = {make_tape_symbol(i): tape[i * CHANNEL_BLOCK, CHANNEL_BLOCK] for i in range(len(step.tape))}
            values |= self._load_next_grads(site, CHANNEL_BLOCK)
            values[GRAD_SQUARES], values[GRAD_OUTPUT] = grad_squares, grad_total
            if has_output_grads:
                values[GRAD_OUTPUT] += sites.get_result(position)[0, CHANNEL_BLOCK]
            if self.name in layout.count_offsets:
                values[GRAD_OUTPUT] += fn.args.count_grads[count_offset + site, CHANNEL_BLOCK]
            results = codegen.emit_formulas(formulas, values, codegen.compute_channel(site), CHANNEL_BLOCK)
            if self.feature_map.shape.channels % CHANNEL_BLOCK:
                is_neuron = codegen.neuron_mask.view(U8)[site // CHANNEL_BLOCK].to_lane_mask(CHANNEL_BLOCK)
                results = [fn.where(is_neuron, result, 0.0) for result in results]
            for index, (name, result) in enumerate(zip(names, results, strict=True)):
                if name in shared_grads:
                    shared_grads[name].value += result
                elif name in parameter_grads:
                    parameter_grads[name][codegen.compute_channel(site), CHANNEL_BLOCK] += result
                elif self.dynamics.has_sparse_backward:
                    sites.get_result(position)[index * CHANNEL_BLOCK, CHANNEL_BLOCK] = result
                else:
                    self.current_grads[index][site, CHANNEL_BLOCK] = result
        for name, total in shared_grads.items():
            parameter_grads[name][0, CHANNEL_BLOCK] += total.value

    def _decay_live_words(self) -> None:
        """Apply the backward step of a quiescent neuron to every live word."""
        codegen, lane_count = self.codegen, self.layout.lane_count
        for word_index in iterate_nonzero(self.fn, self.live_words, self.feature_map.size // WORD_SIZE):
            channel = codegen.compute_channel(word_index * WORD_SIZE)
            for offset in range(0, WORD_SIZE, lane_count):
                index = word_index * WORD_SIZE + offset
                values = self._load_next_grads(index, lane_count)
                results = codegen.emit_formulas(self.dynamics.quiescent_gradients, values, channel + offset, lane_count)
                for grads, result in zip(self.current_grads, results, strict=True):
                    grads[index, lane_count] = result

    def _load_next_grads(self, index: Value, lane_count: int) -> dict[Expr, Value]:
        pairs = zip(self.state_names, self.next_grads, strict=True)
        return {make_next_grad_symbol(name): grads[index, lane_count] for name, grads in pairs}

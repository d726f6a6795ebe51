"""Code generation for one step of a layer's neurons, after their input has been added to the first state variable."""

from collections.abc import Mapping
from functools import reduce
from operator import or_

from hybridc.backends.event.kernels.integer_codegen import IntegerNeuronCodegen
from hybridc.backends.event.kernels.neuron_codegen import NeuronCodegen
from hybridc.backends.event.kernels.saturation import SaturatingInput
from hybridc.backends.event.kernels.spike_lists import SpikeList, append_set_bits
from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import I64, U32, Array, Value, Variable
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.plan.maps import CHANNEL_BLOCK, WORD_SIZE
from hybridc.formulas import Expr
from hybridc.formulas.expression import to_condition
from hybridc.graph.layers import Layer

NEEDS_GATHER = 1  # a flag in the lowest bit of a site's index, which is a multiple of CHANNEL_BLOCK


class NeuronUpdate:
    """Updates a layer's neurons one word of WORD_SIZE elements at a time, and lists those with a nonzero output.

    Args:
        fn: A function with the arguments of the forward kernel.
        layout: The backbone's layout.
        layer: The layer.
        spikes: Receives the layer's output.
        tape: Receives the tape of each site in the recording kernel. None in the inference kernel.
    """

    def __init__(self, fn: Function, layout: Layout, layer: Layer, spikes: SpikeList, tape: Array | None) -> None:
        self.fn, self.layout, self.spikes, self.tape = fn, layout, spikes, tape
        self.codegen = (IntegerNeuronCodegen if layout.uses_integers else NeuronCodegen)(fn, layout, layer)
        self.saturating_input = SaturatingInput(fn, layout, layer.name) if layout.uses_saturation else None
        self.is_recording, dynamics = tape is not None, self.codegen.dynamics
        state = fn.args.state.view(layout.element_type)
        state_offsets = zip(dynamics.state_symbols, layout.state_offsets[layer.name], strict=True)
        self.state_arrays: dict[Expr, Array] = {x: state + offset for x, offset in state_offsets}
        if self.is_recording:
            trace_offsets = zip(dynamics.trace_symbols, layout.trace_offsets[layer.name], strict=True)
            self.state_arrays |= {trace: fn.args.traces + offset for trace, offset in trace_offsets}
        self.updates = dynamics.derive_updates(recording=self.is_recording)
        self.quiescent_updates = dynamics.derive_updates(recording=self.is_recording, quiescent=True)
        self.activity_tests = dynamics.derive_activity_tests(recording=self.is_recording)
        self.has_fast_path = dynamics.has_sparse_backward if self.is_recording else dynamics.neuron.is_spiking
        self.analog_outputs = fn.args.temp + layout.analog_output_offset
        self.site_indices = fn.args.temp.view(U32) + layout.site_indices_offset
        self.spike_count, self.site_count = Variable(fn, 0), Variable(fn, 0)

    def load_state(self, index: Value, lane_count: int) -> dict[Expr, Value]:
        """Load `lane_count` elements of every state variable and trace, starting at `index`."""
        return {x: array[index, lane_count] for x, array in self.state_arrays.items()}

    def update_word(self, word_index: Value) -> None:
        """Update the WORD_SIZE elements that start at `word_index * WORD_SIZE`."""
        start, channel = word_index * WORD_SIZE, self.codegen.compute_channel(word_index * WORD_SIZE)
        if not self.has_fast_path:
            self._update_active_word(word_index, start, channel)
            return
        # Most words contain neither a spike nor a site, and only decay.
        with self.fn.if_else(self._is_word_active(start, channel)) as (if_active, if_quiescent):
            with if_active:
                self._update_active_word(word_index, start, channel)
            with if_quiescent:
                for offset in range(0, WORD_SIZE, self.layout.lane_count):
                    self._update_vector(self.quiescent_updates, [], start + offset, channel + offset)

    def finalize_spike_list(self) -> None:
        """Store the length and any values of the spike list, after all words have been updated."""
        spike_count = self.spike_count.value
        self.spikes.header[0] = spike_count
        if self.spikes.values is not None:
            for entry in self.fn.for_range(spike_count):
                value = self.analog_outputs[self.spikes.indices[entry]]
                if self.saturating_input:
                    value *= self.saturating_input.output_factor
                self.spikes.values[entry] = value

    def _is_word_active(self, start: Value, channel: Value) -> Value:
        """Return whether any element of a word exceeds the bound of an activity test."""
        codegen, lane_count, masks = self.codegen, self.layout.lane_count, []
        for test in self.activity_tests:
            operand_pairs = [
                codegen.emit_formulas(test, self.load_state(start + offset, lane_count), channel + offset, lane_count)
                for offset in range(0, WORD_SIZE, lane_count)
            ]
            if test[1].symbols & codegen.dynamics.per_channel_names:
                masks += [value > bound for value, bound in operand_pairs]
            else:
                maxima, shared_bound = [value for value, _ in operand_pairs], operand_pairs[0][1]
                while len(maxima) > 1:  # a tree reduction has the lowest latency
                    maxima = [self.fn.maximum(a, b) for a, b in zip(maxima[::2], maxima[1::2], strict=True)]
                masks.append(maxima[0] > shared_bound)
        return reduce(or_, masks).reduce_any()

    def _update_vector(
        self, updates: Mapping[Expr, Expr], extra_formulas: list[Expr], index: Value, channel: Value
    ) -> list[Value]:
        """Update one vector of neurons, and return the values of `extra_formulas` for the same step."""
        lane_count, formulas = self.layout.lane_count, [*updates.values(), *extra_formulas]
        results = self.codegen.emit_formulas(formulas, self.load_state(index, lane_count), channel, lane_count)
        for x, result in zip(updates, results, strict=False):
            self.state_arrays[x][index, lane_count] = result
        return results[len(updates) :]

    def _update_active_word(self, word_index: Value, start: Value, channel: Value) -> None:
        dynamics, lane_count = self.codegen.dynamics, self.layout.lane_count
        neuron_mask, output = self.codegen.neuron_mask.view(I64)[word_index], dynamics.output
        extra_formulas = [output, output.operands[0] if dynamics.neuron.is_binary else to_condition(output)]
        if self.is_recording:
            extra_formulas += dynamics.backward_step.tape
            if dynamics.window_start is not None and self.activity_tests:
                extra_formulas.append(reduce(or_, [value > bound for value, bound in self.activity_tests]))
        spike_mask = self.fn.to_value(0)
        for offset in range(0, WORD_SIZE, lane_count):
            results = self._update_vector(self.updates, extra_formulas, start + offset, channel + offset)
            output_value, is_nonzero, *recorded_values = results
            spike_mask = is_nonzero.to_bitmask() << offset | spike_mask
            if self.spikes.values is not None:
                self.analog_outputs[start + offset, lane_count] = self.codegen.dequantize(output_value)
            if self.is_recording:
                self._record_sites(start + offset, neuron_mask >> offset, recorded_values)
        list_end = self.spikes.indices + self.spike_count.value
        self.spike_count.value += append_set_bits(self.fn, self.layout, list_end, spike_mask & neuron_mask, start)

    def _record_sites(self, index: Value, neuron_mask: Value, recorded_values: list[Value]) -> None:
        """Append the sites of one vector to the tape.

        Every channel block is stored, but `site_count` advances only for a site: a branch would be unpredictable.
        `recorded_values` contains the tape, optionally followed by a mask of the lanes in the surrogate's window.
        """
        assert self.tape is not None
        dynamics = self.codegen.dynamics
        tape_length = len(dynamics.backward_step.tape)
        window_mask = neuron_mask
        if len(recorded_values) > tape_length:
            window_mask = recorded_values[tape_length].to_bitmask() & neuron_mask
        for first_lane in range(0, self.layout.lane_count, CHANNEL_BLOCK):
            site_count = self.site_count.value
            for tape_index, vector in enumerate(recorded_values[:tape_length]):
                block_values = vector.select_lanes(range(first_lane, first_lane + CHANNEL_BLOCK))
                self.tape[(site_count * tape_length + tape_index) * CHANNEL_BLOCK, CHANNEL_BLOCK] = block_values
            is_in_window, has_neuron = (
                (mask >> first_lane & 0xFF).ne(0).to_bitmask() for mask in (window_mask, neuron_mask)
            )
            is_sparse = dynamics.has_sparse_backward
            self.site_indices[site_count] = index + first_lane + (0 if is_sparse else is_in_window * NEEDS_GATHER)
            self.site_count.value = site_count + (is_in_window if is_sparse else has_neuron)

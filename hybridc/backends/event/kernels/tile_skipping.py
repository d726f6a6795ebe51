"""Code generation for the update of a large map, at a cost proportional to its activity instead of its size.

A tile is skipped while it receives no input and provably cannot fire without input. When it becomes active again, it
first replays the skipped steps in registers with the same arithmetic, so skipping does not change its state.
"""

from hybridc.backends.event.kernels.neuron_update import NeuronUpdate
from hybridc.backends.event.kernels.spike_lists import iterate_nonzero
from hybridc.backends.event.llvm.values import I16, U8, U32, Array, Value, Variable
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.plan.maps import TILE_SIZE, WORD_SIZE
from hybridc.backends.event.plan.projections import Projection

CONVERGENCE_CHECK_INTERVAL = 64  # in replayed steps


class TiledUpdate:
    """Updates only the active tiles of a layer.

    Tiles are numbered from the start of the front margin. The margins are updated too, which resets `drive` to zero.

    Args:
        neuron_update: Updates the words of a tile.
        layout: The backbone's layout.
        name: The layer's name.
    """

    def __init__(self, neuron_update: NeuronUpdate, layout: Layout, name: str) -> None:
        self.fn = fn = neuron_update.fn
        self.neuron_update, self.codegen = neuron_update, neuron_update.codegen
        self.feature_map, self.lane_count = layout.maps[name], layout.lane_count
        self.state_symbols = self.codegen.dynamics.state_symbols
        front_margin = self.feature_map.front_margin
        first_tile = (self.feature_map.origin - front_margin) // TILE_SIZE
        self.tile_count = self.feature_map.size_with_margins // TILE_SIZE
        self.drive: Array = (fn.args.temp + layout.drive_offset).view(layout.element_type) + front_margin
        self.active_flags = (fn.args.state + layout.tile_flags_offset).view(U8) + first_tile
        self.tile_clocks = (fn.args.state + layout.tile_clocks_offset).view(U32) + first_tile
        self.clock = fn.args.state.view(U32)[layout.clock_offset] + fn.args.step
        table = fn.args.weights.view(layout.element_type) + layout.quiescence_table_offsets[name]
        state_count = len(self.state_symbols)
        entries = [table[index] for index in range(2 * state_count + 2)]
        *gains, spike_headroom, site_headroom = (
            entry if entry.is_float else self.codegen.dequantize(entry.to_width(I16)) for entry in entries
        )
        self.positive_gains, self.negative_gains = gains[:state_count], gains[state_count:]
        # The amount by which the excess can exceed its resting value in a tile that is skipped.
        self.headroom = site_headroom if neuron_update.is_recording else spike_headroom

    def activate_patch(self, projection: Projection, patch_offset: Value) -> None:
        """Mark the tiles that overlap a patch as active.

        Args:
            projection: The edge, which determines the patch's shape.
            patch_offset: The index at which the patch starts.
        """
        feature_map = self.feature_map
        row_count, run_count, run_length = projection.patch_shape
        last_offset = feature_map.get_pixel_offset(0, run_count - 1) + run_length - 1
        for row in self.fn.unroll_range(row_count, 8):
            row_start = patch_offset + (feature_map.get_pixel_offset(row, 0) + feature_map.front_margin)
            for offset in [*range(0, last_offset, TILE_SIZE), last_offset]:
                self.active_flags[(row_start + offset) // TILE_SIZE] = 1

    def update_active_tiles(self) -> None:
        """Update the active tiles for the current step. With a negative headroom, all tiles are active."""
        fn = self.fn
        with fn.if_then(self.headroom < 0):
            for tile in fn.for_range(self.tile_count):
                self.active_flags[tile] = 1
        for tile in iterate_nonzero(fn, self.active_flags, self.tile_count):
            self._update_tile(tile)

    def _update_tile(self, tile: Value) -> None:
        fn, update, lane_count = self.fn, self.neuron_update, self.lane_count
        front_margin, first_state = self.feature_map.front_margin, update.state_arrays[self.state_symbols[0]]
        tile_start = tile * TILE_SIZE - front_margin
        skipped_step_count = (self.clock - self.tile_clocks[tile]) & 0xFFFFFFFF
        with fn.if_then(skipped_step_count.ne(0)):
            fits_in_registers = len(update.state_arrays) * TILE_SIZE <= 16 * lane_count
            stride = TILE_SIZE if fits_in_registers else WORD_SIZE // 2
            for start in fn.for_range(0, TILE_SIZE, stride):
                indices = [tile_start + start + offset for offset in range(0, stride, lane_count)]
                self._replay_skipped_steps(indices, skipped_step_count)
        max_increase = Variable(fn, fn.zeros(lane_count))
        for word_start in fn.for_range(tile_start, tile_start + TILE_SIZE, WORD_SIZE):
            indices = [word_start + offset for offset in range(0, WORD_SIZE, lane_count)]
            if update.saturating_input:
                update.saturating_input.add_drive(first_state, self.drive, indices)
            for index in indices:
                if not update.saturating_input:
                    first_state[index, lane_count] += self.drive[index, lane_count]
                self.drive[index, lane_count] = 0
            # `//` is unsigned, and `word_start` is negative in the front margin.
            update.update_word((word_start + front_margin) // WORD_SIZE - front_margin // WORD_SIZE)
            for index in indices:
                max_increase.value = fn.maximum(max_increase.value, self._bound_excess_increase(index))
        self.tile_clocks[tile] = self.clock + 1
        self.active_flags[tile] = (max_increase.value > self.headroom).reduce_any().to_bitmask()

    def _bound_excess_increase(self, index: Value) -> Value:
        """Return an upper bound on how far the excess can exceed its resting value without further input."""
        total: Value | None = None
        gains = zip(self.state_symbols, self.positive_gains, self.negative_gains, strict=True)
        for x, positive_gain, negative_gain in gains:
            value = self.codegen.dequantize(self.neuron_update.state_arrays[x][index, self.lane_count])
            increase = self.fn.maximum(value * positive_gain, value * -negative_gain)
            total = increase if total is None else total + increase
        assert total is not None
        return total

    def _replay_skipped_steps(self, indices: list[Value], step_count: Value) -> None:
        """Apply `step_count` quiescent steps to the vectors at `indices`, stopping early at a fixed point."""
        fn, codegen, update, lane_count = self.fn, self.codegen, self.neuron_update, self.lane_count
        registers = [
            {x: Variable(fn, value) for x, value in update.load_state(index, lane_count).items()} for index in indices
        ]

        def emit_step() -> Value:
            """Return whether the step changed any value."""
            change_mask: Value | None = None
            for index, state in zip(indices, registers, strict=True):
                old_values = {x: variable.value for x, variable in state.items()}
                channel = codegen.compute_channel(index)
                new_values = codegen.emit_formulas(update.quiescent_updates.values(), old_values, channel, lane_count)
                for x, new_value in zip(update.quiescent_updates, new_values, strict=True):
                    state[x].value = new_value
                    has_changed = old_values[x].ne(new_value)
                    change_mask = has_changed if change_mask is None else change_mask | has_changed
            assert change_mask is not None
            return change_mask.reduce_any()

        remaining_steps = Variable(fn, step_count)
        with fn.while_loop(lambda: remaining_steps.value > 0):
            remaining_steps.value = fn.where(emit_step(), remaining_steps.value - 1, 0)
            unchecked_steps = fn.minimum(remaining_steps.value, CONVERGENCE_CHECK_INTERVAL)
            remaining_steps.value -= unchecked_steps
            for _ in fn.for_range(unchecked_steps):
                emit_step()
        for index, state in zip(indices, registers, strict=True):
            for x, variable in state.items():
                update.state_arrays[x][index, lane_count] = variable.value

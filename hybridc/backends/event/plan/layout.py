"""The schedule of a backbone on the event engine, and the offset of every buffer within a few flat arrays.

Offsets and sizes count 4-byte elements, except those of integer neurons and weights, which count 2-byte elements.
"""

import math
from dataclasses import replace

import networkx as nx
import numpy as np

from hybridc.backends.event.llvm.jit import Target
from hybridc.backends.event.llvm.values import F32, I16
from hybridc.backends.event.plan.buffers import CACHE_LINE, Arena, GradientRing, SpikeRing
from hybridc.backends.event.plan.delays import count_delays
from hybridc.backends.event.plan.dynamics import get_dynamics
from hybridc.backends.event.plan.maps import CHANNEL_BLOCK, TILE_SIZE, WORD_SIZE, FeatureMap, InputMap, round_up
from hybridc.backends.event.plan.projections import NO_WEIGHT, Projection
from hybridc.graph.backbone import INPUT, BackboneGraph, Edge
from hybridc.graph.layers import Layer
from hybridc.graph.passes.quantize import emulate_fixed_point

# A block is the steps that one stage runs before the next stage starts.
MAX_BLOCK_ELEMENTS = 3 << 19  # steps times map elements, so that the spike lists of all layers stay in cache
BLOCK_STEP_RANGE = (8, 32)
PIPELINE_DEPTH = 4  # the pipelined kernel splits a block into this many sub-blocks
# A segment is the steps that one log records.
MAX_SEGMENT_ELEMENTS = 16 << 20  # worst-case tape size; a layer with a dense backward pass counts eightfold
SEGMENT_STEP_RANGE = (4, 256)
SCATTER_CHUNK_SIZE = 512  # spikes whose offsets are computed together
INTEGER_LANE_COUNT = 16
SCALE_TABLE_SIZE = 6  # three float32 values among the int16 weights; see kernels/saturation.py


class Layout:
    """The memory layout of a backbone's weights, spike rings, temporaries, state, logs and gradients.

    Args:
        graph: A lowered backbone whose learned delays are collapsed.
        target: The CPU, which determines the vector width.
        inference: Run a quantized backbone in integer arithmetic if all of its layers support that.
        single_step: Plan for an exported library, whose calls run one step and never train.
    """

    def __init__(
        self, graph: BackboneGraph, target: Target, *, inference: bool = False, single_step: bool = False
    ) -> None:
        self.delay_counts = {layer.name: max(map(count_delays, layer.edges)) for layer in graph.layers}
        requires_floats = any(layer.op == "max_pool" or self.delay_counts[layer.name] > 1 for layer in graph.layers)
        self.uses_integers = inference and graph.weight_bits > 0 and not requires_floats
        self.uses_saturation = self.uses_integers and graph.is_scaled
        self.graph = graph = graph if self.uses_integers else emulate_fixed_point(graph)
        self.target = target
        self.element_type = I16 if self.uses_integers else F32
        self.lane_count = INTEGER_LANE_COUNT if self.uses_integers else target.lane_count
        self.supports_training = not (self.uses_integers or single_step)
        self.dynamics = {layer.name: get_dynamics(layer.neuron.strip_values()) for layer in graph.layers}

        self._plan_maps()
        self.block_steps = 1 if single_step else _clamp(MAX_BLOCK_ELEMENTS // self.maps_size, BLOCK_STEP_RANGE)
        self._plan_projections()
        self._plan_weights()
        self._plan_rings()
        self._plan_temporaries()
        self._plan_state()
        self._plan_log()
        self._plan_gradients()

    @property
    def cache_key(self) -> str:
        """Everything that affects the generated kernels. Layer names and parameter values do not."""
        canonical_names = {name: str(index) for index, name in enumerate(self.graph.shapes)}
        layers = [
            replace(
                layer,
                name=canonical_names[layer.name],
                edges=tuple(
                    Edge(canonical_names[edge.source], edge.delay, learn=edge.tap.learn if edge.tap else "")
                    for edge in layer.edges
                ),
                neuron=self.dynamics[layer.name].neuron,
            )
            for layer in self.graph.layers
        ]
        code_paths = [
            (feature_map.skips_tiles, self.dynamics[name].has_sparse_backward, self.count_offsets.get(name))
            for name, feature_map in self.maps.items()
        ]
        delay_counts = [projection.delay_count for projections in self.incoming.values() for projection in projections]
        return repr((self.graph.input_shape, layers, self.block_steps, code_paths, delay_counts, self.uses_integers))

    def compute_neuron_mask(self) -> np.ndarray:
        """Return a `(maps_size // 8,)` uint8 bit mask that is set for neurons and clear for margins and padding."""
        is_neuron = np.zeros(self.maps_size, bool)
        for feature_map in self.maps.values():
            feature_map.view_layer(is_neuron)[:] = True
        return np.packbits(is_neuron, bitorder="little")

    def _plan_maps(self) -> None:
        """Lay out all layers consecutively, and the output layers in a row of spike counts."""
        self.input_map = InputMap(self.graph.input_shape)
        self.maps: dict[str, FeatureMap] = {}
        self.maps_size = 0
        for layer in self.graph.layers:
            is_scatter_target = layer.op != "max_pool" and self.delay_counts[layer.name] == 1
            can_skip_tiles = is_scatter_target and self.dynamics[layer.name].quiescence_bounds is not None
            feature_map = FeatureMap.from_layer(layer, self.maps_size, self.lane_count, can_skip_tiles=can_skip_tiles)
            self.maps[layer.name], self.maps_size = feature_map, feature_map.origin + feature_map.end_index
        skips_tiles = any(feature_map.skips_tiles for feature_map in self.maps.values())
        self.tile_count = self.maps_size // TILE_SIZE + WORD_SIZE if skips_tiles else 0
        arena = Arena()
        self.count_offsets = {name: arena.allocate(self.maps[name].size) for name in self.graph.outputs}
        self.count_row_size = arena.size

    def _plan_projections(self) -> None:
        self.incoming: dict[str, list[Projection]] = {layer.name: [] for layer in self.graph.layers}
        self.outgoing: dict[str, list[Projection]] = {name: [] for name in self.graph.shapes}
        self.pool_input_maps: dict[str, FeatureMap] = {}
        for layer in self.graph.layers:
            target_map = self.maps[layer.name]
            if layer.op == "max_pool":  # its edges only merge the sources into one map, which is then pooled
                layer = replace(layer, shape=layer.merged_shape, kernel=(1, 1), stride=(1, 1), padding=(0, 0))
                target_map = FeatureMap.from_layer(layer, 0, self.lane_count, can_skip_tiles=False)
                self.pool_input_maps[layer.name] = target_map
            for edge, first_channel in zip(layer.edges, self.graph.get_channel_offsets(layer), strict=True):
                source_map = self.maps.get(edge.source, self.input_map)
                projection = Projection(layer, edge, first_channel, source_map, target_map, self.lane_count)
                self.incoming[layer.name].append(projection)
                self.outgoing[edge.source].append(projection)

    def _plan_weights(self) -> None:
        """Compute `packing_indices`, which gathers the packed weights from one flat source array.

        The source array contains, in order:

        1. For each layer: its weight, its learned neuron parameters and its delay probes.
        2. For each layer: its constants and, where applicable, its quiescence bounds, its scale table and the offset
           of each synapse in its ring of delayed drives.
        3. A single zero.
        """
        arena, tables = Arena(), []
        source_size = 0

        def reserve_source(element_count: int) -> int:
            nonlocal source_size
            source_size += element_count
            return source_size - element_count

        def add_table(indices: np.ndarray, source_offset: int) -> int:
            tables.append(np.where(indices == NO_WEIGHT, NO_WEIGHT, indices + source_offset).ravel())
            tables.append(np.full(-indices.size % CACHE_LINE, NO_WEIGHT))
            return arena.allocate(indices.size)

        def add_neuron_table(layer: Layer, element_count: int, padding_index: int, *, per_channel: bool) -> int:
            """Add a table with the value of a neuron parameter for `element_count` consecutive map elements."""
            channel_count = layer.shape.channels
            channels = np.arange(element_count) % self.maps[layer.name].padded_channels
            if per_channel:
                indices = np.where(channels < channel_count, channels, padding_index)
                return add_table(indices, reserve_source(channel_count))
            return add_table(np.zeros(CHANNEL_BLOCK, int), reserve_source(1))

        self.scatter_table_offsets: dict[Projection, int] = {}
        self.parameter_grad_offsets: dict[str, dict[str, int]] = {}
        self.probe_grad_offsets: dict[Projection, int] = {}
        weight_offsets = {}
        for layer in self.graph.layers:
            weight_offsets[layer.name] = offset = reserve_source(math.prod(layer.weight_shape))
            for projection in self.incoming[layer.name]:
                self.scatter_table_offsets[projection] = add_table(projection.build_scatter_table(), offset)
            dynamics, padded_channels = self.dynamics[layer.name], self.maps[layer.name].padded_channels
            self.parameter_grad_offsets[layer.name] = {
                name: add_neuron_table(
                    layer, padded_channels, NO_WEIGHT, per_channel=name in dynamics.per_channel_names
                )
                for name in dynamics.neuron.learned_names
            }
            for projection in self.incoming[layer.name]:
                if projection.has_per_channel_delays:
                    probe_count = len(projection.build_delay_table()) * projection.gradient_window
                    indices = np.arange(probe_count * self.supports_training).repeat(CHANNEL_BLOCK)
                    self.probe_grad_offsets[projection] = add_table(indices, reserve_source(probe_count))
        self.weight_grad_size = arena.size  # the weight gradients have the layout of this prefix of the weights

        self.constant_offsets: dict[str, list[int]] = {}
        self.quiescence_table_offsets: dict[str, int] = {}
        self.scale_table_offsets: dict[str, int] = {}
        self.delay_table_offsets: dict[Projection, int] = {}
        self.gather_table_offsets: dict[Projection, int] = {}
        for layer in self.graph.layers:
            name = layer.name
            dynamics, table_size = self.dynamics[name], self.maps[name].padded_channels + WORD_SIZE
            self.constant_offsets[name] = [
                add_neuron_table(layer, table_size, 0, per_channel=bool(constant.symbols & dynamics.per_channel_names))
                for constant in dynamics.constants
            ]
            if self.maps[name].skips_tiles:
                bound_count = 2 * len(dynamics.state_symbols) + 2
                self.quiescence_table_offsets[name] = add_table(np.arange(bound_count), reserve_source(bound_count))
            if self.uses_saturation:
                offset = reserve_source(SCALE_TABLE_SIZE)
                self.scale_table_offsets[name] = add_table(np.arange(SCALE_TABLE_SIZE), offset)
            offset = reserve_source(math.prod(layer.weight_shape)) if self.delay_counts[name] > 1 else 0
            for projection in self.incoming[name]:
                if projection.delay_count > 1:
                    self.delay_table_offsets[projection] = add_table(projection.build_delay_table(), offset)
                elif projection.edge.source != INPUT and self.supports_training:
                    indices = projection.build_gather_table()
                    self.gather_table_offsets[projection] = add_table(indices, weight_offsets[name])
        indices = np.concatenate(tables)
        self.packing_indices = np.where(indices == NO_WEIGHT, source_size, indices)

    def _plan_rings(self) -> None:
        arena = Arena()
        self.rings: dict[str, SpikeRing] = {}
        for name, shape in self.graph.shapes.items():
            has_values = name == INPUT or not self.dynamics[name].neuron.is_binary
            capacity = shape.size + 1 + WORD_SIZE  # `append_set_bits` writes past the end of a list
            # An odd number of cache lines distributes the starts of the lists over the cache sets.
            stride = round_up(capacity * (1 + has_values), 2 * CACHE_LINE) + CACHE_LINE
            max_delay = self.graph.ring_lengths[name]
            slot_count = self.block_steps + max_delay
            offset = arena.allocate(stride * slot_count)
            self.rings[name] = SpikeRing(offset, capacity, stride, max_delay, slot_count, has_values)
        self.rings_size = arena.size

    def _plan_temporaries(self) -> None:
        """Lay out the per-thread buffers that are used within one step of one layer."""
        arena, maps, input_size = Arena(), self.maps.values(), self.input_map.shape.size
        max_map_size = max(feature_map.size_with_margins for feature_map in maps)
        self.neuron_mask_offset = arena.allocate(self.maps_size // 32)
        self.log_end_offset = arena.allocate(2)
        self.scatter_chunk_offset = arena.allocate(3 * (SCATTER_CHUNK_SIZE + CACHE_LINE))
        # The next four buffers are zero between steps.
        self.frame_offset = arena.allocate(input_size)
        self.input_mask_offset = arena.allocate(2 * (input_size // WORD_SIZE + WORD_SIZE))
        pool_input_sizes = [feature_map.end_index for feature_map in self.pool_input_maps.values()]
        self.drive_offset = arena.allocate(max([max_map_size * bool(self.tile_count), *pool_input_sizes]))
        self.wide_drive_offset = arena.allocate(max_map_size * self.uses_saturation)
        self.synapse_slots_offset = arena.allocate(CACHE_LINE)
        has_analog_output = not all(dynamics.neuron.is_binary for dynamics in self.dynamics.values())
        self.analog_output_offset = arena.allocate(2 * max_map_size * has_analog_output) + max_map_size
        self.site_indices_offset = arena.allocate(max_map_size // CHANNEL_BLOCK + 1)
        max_channel_count = max(feature_map.padded_channels for feature_map in maps)
        self.site_buckets_offset = arena.allocate(max_map_size // CHANNEL_BLOCK + max_channel_count)
        max_state_size = max(self.maps[name].size * len(self.dynamics[name].state_symbols) for name in self.maps)
        self.site_results_offset = arena.allocate(max_state_size * self.supports_training)
        self.temp_size = arena.size

    def _plan_state(self) -> None:
        """Lay out the state and the traces of one sample.

        The state starts with the first state variable of every layer. It ends with the pending spikes: the spike lists
        that delayed edges have yet to read, stored without gaps, so the size of a state varies.
        """
        state_arena, trace_arena = Arena(), Arena()
        state_arena.allocate(self.maps_size)
        self.state_offsets: dict[str, list[int]] = {}
        self.trace_offsets: dict[str, list[int]] = {}
        self.delayed_drive_offsets: dict[str, int] = {}
        for name, feature_map in self.maps.items():
            dynamics = self.dynamics[name]
            other_offsets = [state_arena.allocate_map(feature_map) for _ in dynamics.state_symbols[1:]]
            self.state_offsets[name] = [feature_map.origin, *other_offsets]
            self.trace_offsets[name] = [trace_arena.allocate_map(feature_map) for _ in dynamics.trace_symbols]
            if self.delay_counts[name] > 1:
                ring_size = self.delay_counts[name] * feature_map.size_with_margins
                self.delayed_drive_offsets[name] = state_arena.allocate(ring_size) + feature_map.front_margin
        self.traces_size = trace_arena.size
        if self.uses_integers:
            state_arena.size = round_up(state_arena.size // 2, CACHE_LINE)
        self.tile_flags_offset = state_arena.allocate(self.tile_count // 4 + 1)  # one byte per tile, set if active
        self.tile_clocks_offset = state_arena.allocate(self.tile_count)  # the clock at each tile's last update
        self.running_counts_offset = state_arena.allocate(self.count_row_size)
        self.clock_offset = state_arena.allocate(2)
        self.used_size_offset = self.clock_offset + 1
        self.pending_spikes_offset = state_arena.size
        rings = self.rings.values()
        self.min_state_size = state_arena.size + sum(ring.max_delay for ring in rings)  # with empty spike lists
        max_pending_size = sum(ring.max_delay * ring.stride for ring in rings)
        self.max_state_size = round_up(state_arena.size + max_pending_size, CACHE_LINE)

    def _plan_log(self) -> None:
        """Choose the segment length and bound the size of a segment's log. A typical log is far smaller."""
        tape_lengths = {name: len(dynamics.backward_step.tape) for name, dynamics in self.dynamics.items()}
        tape_sizes = {name: self.maps[name].size * length for name, length in tape_lengths.items()}
        step_cost = sum(
            max(tape_size, self.maps[name].size) * (1 if self.dynamics[name].has_sparse_backward else 8)
            for name, tape_size in tape_sizes.items()
        )
        self.segment_steps = _clamp(MAX_SEGMENT_ELEMENTS // step_cost, SEGMENT_STEP_RANGE)
        lists_size = sum(ring.stride + 2 * CACHE_LINE for ring in self.rings.values()) + self.maps_size // CHANNEL_BLOCK
        argmax_size = sum(self.maps[name].size for name in self.pool_input_maps)
        overrun_size = CHANNEL_BLOCK * max(tape_lengths.values()) + WORD_SIZE  # branchless writes past the log's end
        self.max_log_size = self.segment_steps * (sum(tape_sizes.values()) + lists_size + argmax_size) + overrun_size

    def _plan_gradients(self) -> None:
        """Order the layers for the backward pass, and lay out the gradients that it carries between steps."""
        forward_positions = {name: index for index, name in enumerate(self.graph.shapes)}
        dependencies = nx.DiGraph()
        dependencies.add_nodes_from(forward_positions)
        edges = self.graph.digraph.edges(data="delay")
        dependencies.add_edges_from((target, source) for source, target, delay in edges if delay == 0)
        # Sources run first where possible, so they read a target's gradient just before its slot is overwritten.
        self.backward_order = list(nx.lexicographical_topological_sort(dependencies, key=forward_positions.get))
        positions = {name: index for index, name in enumerate(self.backward_order)}

        arena = Arena()
        self.drive_grad_rings: dict[str, GradientRing] = {}
        self.state_grad_offsets: dict[str, list[int]] = {}
        self.live_word_offsets: dict[str, int] = {}
        for layer in self.graph.layers:
            name, feature_map = layer.name, self.maps[layer.name]
            lifetimes = [
                edge.delay + count_delays(edge) - (positions[edge.source] <= positions[name]) for edge in layer.edges
            ]
            drive_map, slot_count = self.pool_input_maps.get(name, feature_map), max(1, *lifetimes)
            offset = arena.allocate(slot_count * drive_map.size_with_margins) + drive_map.front_margin
            self.drive_grad_rings[name] = GradientRing(offset, drive_map.size_with_margins, slot_count)
            # Except in a max pool, the gradient of the first state variable is the gradient of the drive.
            map_count = len(self.state_offsets[name]) - (drive_map is feature_map)
            self.state_grad_offsets[name] = [arena.allocate(feature_map.size) for _ in range(map_count)]
            self.live_word_offsets[name] = arena.allocate(feature_map.size // WORD_SIZE // 4 + CACHE_LINE + 1)
        self.state_grad_size = arena.size


def _clamp(value: int, bounds: tuple[int, int]) -> int:
    return min(max(value, bounds[0]), bounds[1])

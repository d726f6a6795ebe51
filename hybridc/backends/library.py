"""Export of the event engine's forward kernels as an object file and a C header, with the weights as constant data."""

from functools import partial

import numpy as np
from llvmlite import ir

from hybridc.backends.event.kernels.forward import FORWARD_SIGNATURE, build_forward
from hybridc.backends.event.kernels.spike_lists import get_spike_list
from hybridc.backends.event.llvm.function import Function, Signature
from hybridc.backends.event.llvm.jit import Target, compile_object_file, get_host_target
from hybridc.backends.event.llvm.values import F32, I16, I64, POINTER, U8, U32, Array, Variable
from hybridc.backends.event.plan.buffers import CACHE_LINE, Arena
from hybridc.backends.event.plan.delays import collapse_delays
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.event.plan.maps import WORD_SIZE
from hybridc.backends.event.weights import pack_inference_weights
from hybridc.emit.protocols import EmittedLayers
from hybridc.emit.rendering import render_template
from hybridc.errors import HybridcError
from hybridc.graph import Graph
from hybridc.graph.backbone import Shape
from hybridc.graph.passes.lowering import get_unsupported_reason, lower_backbone
from hybridc.graph.passes.quantize import lower_to_fixed_point

ALIGNMENT_BYTES = 4 * CACHE_LINE
CPU_TARGETS = {
    "x86-64": Target("x86_64-unknown-linux-gnu", "x86-64-v2", ""),
    "x86-64-v3": Target("x86_64-unknown-linux-gnu", "x86-64-v3", ""),
    "aarch64": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "apple-m1": Target("arm64-apple-macosx11.0.0", "apple-m1", ""),
}
# The memory starts with three int64 values: the current step, and two zeros that form an empty `event_offsets` range.
_HEADER_LENGTH = 3


def build_library_files(graph: Graph, layers: EmittedLayers, cpu: str = "native") -> dict[str, bytes]:
    """Compile a backbone to a library, and return the contents of backbone.o and backbone.h by file name.

    Args:
        graph: The network.
        layers: The emitted backbone's layers, which contain the weights.
        cpu: "native" for the host CPU, or a key of CPU_TARGETS.

    Raises:
        HybridcError: If the kernels do not support the backbone, or if its input is standardized.
    """
    if reason := get_unsupported_reason(graph.backbone):
        raise HybridcError(f"Cannot export the backbone as a library because {reason}. Export it with --to onnx.")
    if graph.standardized_frames:
        raise HybridcError(
            "Cannot export the backbone as a library: input.standardize needs complete samples, but a library "
            "processes one step at a time. Train without input.standardize."
        )
    backbone = lower_backbone(lower_to_fixed_point(graph.backbone))
    target = get_host_target() if cpu == "native" else CPU_TARGETS[cpu]
    layout = Layout(collapse_delays(backbone), target, inference=True, single_step=True)
    weights = pack_inference_weights(layout, backbone, layers)
    builder = _LibraryBuilder(layout, graph.backbone.input_shape)
    object_code = compile_object_file(target, partial(builder.build_module, weights=weights))
    header = render_template(
        "backbone.h.jinja",
        graph=graph,
        integers=layout.uses_integers,
        cpu=target.cpu if cpu == "native" else cpu,
        memory_bytes=builder.memory_bytes,
    )
    return {"backbone.o": object_code, "backbone.h": f"{header}\n".encode()}


class _LibraryBuilder:
    """Builds the functions that backbone.h declares.

    They number the steps from the last reset, so pending spikes stay in the rings and are never copied to the state.
    """

    def __init__(self, layout: Layout, input_shape: Shape) -> None:
        self.layout, self.input_shape = layout, input_shape
        arena = Arena()
        arena.allocate(2 * _HEADER_LENGTH)
        buffer_sizes = {"state": layout.min_state_size, "rings": layout.rings_size, "temp": layout.temp_size}
        self.buffer_offsets = {name: arena.allocate(size) for name, size in buffer_sizes.items()}
        self.memory_bytes = 4 * arena.size + ALIGNMENT_BYTES

    def build_module(self, module: ir.Module, weights: np.ndarray) -> None:
        """Add the exported functions and the packed `weights` to `module`."""
        self.module = module
        stages = build_forward(module, self.layout, recording=False)
        del module.globals["forward"], module.globals["end"]
        for function in module.functions:
            function.linkage = "" if function.is_declaration else "internal"
        self._build_create(self._build_reset())
        self._build_push()
        step_functions = [step_function for stage in stages for step_function in stage]
        self._build_advance(step_functions, self._add_constant("weights", weights))
        self._build_spikes()
        self._build_counts()

    def _add_constant(self, name: str, array: np.ndarray) -> ir.Value:
        initializer = ir.ArrayType(U8, array.nbytes)(bytearray(array.tobytes()))
        variable = ir.GlobalVariable(self.module, initializer.type, name)
        variable.initializer, variable.global_constant, variable.linkage = initializer, True, "internal"
        variable.align, variable.type = ALIGNMENT_BYTES, POINTER
        return variable

    def _add_state_function(self, name: str, signature: Signature) -> Function:
        """Start a function whose first parameter is the library's memory.

        Its `args` also contain the forward kernel's arguments, which point into that memory or are null.
        """
        fn = Function(self.module, f"backbone_{name}", {"memory": I64, **signature})
        for parameter, element_type in FORWARD_SIGNATURE.items():
            null_value = fn.to_value(0) if element_type is None else Array(fn, POINTER(None), element_type)
            setattr(fn.args, parameter, null_value)
        for parameter, offset in self.buffer_offsets.items():
            setattr(fn.args, parameter, fn.args.memory.view(F32) + offset)
        fn.args.counts = fn.args.state + self.layout.running_counts_offset
        return fn

    def _build_reset(self) -> Function:
        fn, layout = self._add_state_function("reset", {}), self.layout
        fn.args.memory.fill_zeros(_HEADER_LENGTH)
        fn.args.temp.fill_zeros(layout.temp_size)
        neuron_mask = layout.compute_neuron_mask()
        mask_constant = Array(fn, self._add_constant("neuron_mask", neuron_mask), U8)
        (fn.args.temp + layout.neuron_mask_offset).view(U8).copy_from(mask_constant, len(neuron_mask))
        fn.builder.call(self.module.globals["begin"], [getattr(fn.args, name).raw for name in FORWARD_SIGNATURE])
        return fn.emit_return()

    def _build_create(self, reset_function: Function) -> None:
        fn = Function(self.module, "backbone_create", {"memory": U8, "size": None})
        aligned_address = Variable(fn, 0)
        with fn.if_then(fn.args.memory.is_not_null() & (fn.args.size >= self.memory_bytes)):
            aligned_address.value = (fn.args.memory.address + (ALIGNMENT_BYTES - 1)) & -ALIGNMENT_BYTES
            fn.call_function(reset_function, memory=fn.to_array(aligned_address.value, I64))
        fn.emit_return(aligned_address.value)

    def _build_push(self) -> None:
        """Build `backbone_push`, which adds events to the histogram that the input step uses for event batches."""
        fn, layout = self._add_state_function("push", {"events": I16, "event_count": None}), self.layout
        histogram = fn.args.temp + layout.frame_offset
        nonzero_masks = (fn.args.temp + layout.input_mask_offset).view(I64)
        (channel_count, height, width), accepted_count = self.input_shape, Variable(fn, 0)
        for event in fn.for_range(fn.args.event_count):
            x, y, channel = (fn.args.events[3 * event + field] for field in range(3))
            with fn.if_then((x < width) & (y < height) & (channel < max(channel_count, 2))):
                index = (channel % channel_count * height + y) * width + x
                histogram[index] += 1
                nonzero_masks[index // WORD_SIZE] |= 1 << index % WORD_SIZE
                accepted_count.value += 1
        fn.emit_return(accepted_count.value)

    def _build_advance(self, step_functions: list[Function], weights: ir.Value) -> None:
        fn = self._add_state_function("advance", {})
        step = fn.args.memory[0]
        with fn.flush_denormals():
            for step_function in step_functions:
                event_offsets = fn.args.memory + (1 - step)  # its entries `step` and `step + 1` are the header's zeros
                fn.call_function(step_function, weights=Array(fn, weights, F32), event_offsets=event_offsets, step=step)
        fn.args.memory[0] = step + 1
        fn.emit_return()

    def _build_spikes(self) -> None:
        fn, layer_offset = self._add_state_function("spikes", {"neurons": U32, "values": F32}), 0
        step, spike_count = fn.args.memory[0], Variable(fn, 0)
        with fn.if_then(step > 0):
            for name in self.layout.count_offsets:
                feature_map = self.layout.maps[name]
                _, height, width = feature_map.shape
                for index, value in get_spike_list(fn, self.layout, name, step - 1).iterate_entries(fn):
                    channel, row, column = feature_map.unravel_index(index)
                    fn.args.neurons[spike_count.value] = (channel * height + row) * width + column + layer_offset
                    with fn.if_then(fn.args.values.is_not_null()):
                        fn.args.values[spike_count.value] = value
                    spike_count.value += 1
                layer_offset += feature_map.shape.size
        fn.emit_return(spike_count.value)

    def _build_counts(self) -> None:
        fn, layer_offset = self._add_state_function("counts", {"results": F32}), 0
        for name, count_offset in self.layout.count_offsets.items():
            feature_map = self.layout.maps[name]
            _, height, width = feature_map.shape
            for neuron in fn.for_range(feature_map.shape.size):
                pixel_offset = feature_map.get_pixel_offset(neuron // width % height, neuron % width)
                index = pixel_offset + neuron // (height * width)
                fn.args.results[layer_offset + neuron] = fn.args.counts[count_offset + index]
            layer_offset += feature_map.shape.size
        fn.args.counts.fill_zeros(self.layout.count_row_size)
        fn.emit_return()

"""Triton kernels for event binning and for the neuron scans, which are generated from a neuron's formulas."""

import linecache
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import jinja2
import triton
import triton.language as tl

from hybridc.backends import steps
from hybridc.formulas import Expr, SourceWriter, apply_op, make_symbol, substitute_nodes
from hybridc.neurons import INPUT, Neuron

BLOCK_SIZE = 512
SPIKE_BYTE = 0x3C  # 1.0 as a float8_e5m2. That is the high byte of a float16, so the conversion is only a shift.

_BUILTIN_FUNCTIONS = ("abs", "exp", "log", "sqrt", "sin", "cos", "floor", "sigmoid")
_CALL_FORMATS = {name: f"tl.{name}({{}})" for name in _BUILTIN_FUNCTIONS} | {
    "relu": "tl.maximum({}, 0.0)",
    "tanh": "(2.0 * tl.sigmoid(2.0 * ({})) - 1.0)",
    "where": "tl.where({}, {}, {})",
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("hybridc.backends.gpu", ""), trim_blocks=True, undefined=jinja2.StrictUndefined
)


class NeuronKernels(NamedTuple):
    """The scans of one neuron model. Parameter values are arguments, so layers with the same formulas share them.

    The kernels' `parameters` argument holds the values of `shared_names`, followed by those of `per_channel_names`.
    """

    forward_scan: triton.JITFunction
    backward_scan: triton.JITFunction
    tape_count: int
    shared_names: list[str]
    per_channel_names: list[str]


class _LoopBody(NamedTuple):
    """The source of one step of a scan."""

    assignments: list[str]  # of the common subexpressions
    results: list[str]  # an expression for each result
    state_updates: list[str]  # the assignment of the loop-carried variables, if there are any


def build_neuron_kernels(neuron: Neuron) -> NeuronKernels:
    """Generate the forward and backward scans of `neuron`. Triton compiles them at their first launch."""
    backward_step = steps.derive_backward_step(neuron, spike_is_known=True)
    parameters = [p for p in neuron.parameters if p.is_learned or p in neuron.used_parameters]
    shared_names = [p.name for p in parameters if not p.per_channel]
    per_channel_names = [p.name for p in parameters if p.per_channel]
    # The prefixes prevent collisions between users' names and the template's variables.
    names = {make_symbol(p.name): f"parameter_{p.name}" for p in parameters}
    names |= {make_symbol(name): f"state_{name}" for name in neuron.state}
    names |= {steps.make_next_grad_symbol(name): f"grad_state_{name}" for name in neuron.state}
    names |= {steps.make_tape_symbol(index): f"tape_value_{index}" for index in range(len(backward_step.tape))}
    names |= {INPUT: "drive", steps.GRAD_OUTPUT: "grad_spike", steps.GRAD_SQUARES: "grad_squares"}
    names[steps.SPIKE > 0] = "(spike_byte != 0)"

    output, *updates = steps.lower_fire([neuron.output, *neuron.updates])
    stored_spike = {neuron.output: apply_op("where", steps.SPIKE > 0, 1, 0)} if neuron.is_binary else {}
    replay_updates = steps.lower_fire(substitute_nodes(neuron.updates, stored_spike))
    gradients = [backward_step.gradients[name] for name in (INPUT.value, *neuron.learned_names)]
    state_gradients = [backward_step.gradients[name] for name in neuron.state]
    state_variables = [f"state_{name}" for name in neuron.state]
    source = _TEMPLATES.get_template("kernels.py.jinja").render(
        SPIKE_BYTE=SPIKE_BYTE,
        state_names=neuron.state,
        learned_names=neuron.learned_names,
        is_binary=neuron.is_binary,
        shared_names=shared_names,
        per_channel_names=per_channel_names,
        # A binary output is followed by its condition.
        forward=_emit_loop_body(names, [output, *output.operands[: neuron.is_binary]], state_variables, updates),
        replay=_emit_loop_body(names, backward_step.tape, state_variables, replay_updates),
        backward=_emit_loop_body(names, gradients, [f"grad_{name}" for name in state_variables], state_gradients),
    )
    module, tape_count = _load_kernel_module(source), max(1, len(backward_step.tape))
    return NeuronKernels(module.forward_scan, module.backward_scan, tape_count, shared_names, per_channel_names)


def _emit_loop_body(
    names: Mapping[Expr, str], results: Sequence[Expr], loop_variables: list[str], updates: list[Expr]
) -> _LoopBody:
    writer = SourceWriter(_CALL_FORMATS, names)
    assignments = writer.emit_assignments([*results, *updates])

    def format_vector(formula: Expr) -> str:
        text = writer.format_expression(formula)
        is_vector = any(not names.get(make_symbol(name), "").startswith("parameter_") for name in formula.symbols)
        return text if is_vector else f"tl.zeros([BLOCK_SIZE], tl.float32) + ({text})"

    state_updates = (
        [f"{', '.join(loop_variables)} = {', '.join(map(format_vector, updates))}"] if loop_variables else []
    )
    return _LoopBody(assignments or ["pass"], list(map(format_vector, results)), state_updates)


@lru_cache(256)
def _load_kernel_module(source: str) -> ModuleType:
    # Triton reads a kernel's source with `inspect`, which finds it in `linecache`.
    filename, module = f"<hybridc kernels {zlib.crc32(source.encode()):08x}>", ModuleType("hybridc_kernels")
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), vars(module))
    return module


@triton.jit(do_not_specialize=["first_step", "step_count"])
def bin_events(
    cells: tl.tensor,
    offsets: tl.tensor,
    frames: tl.tensor,
    first_step: tl.tensor,
    step_count: tl.tensor,
    channels: tl.tensor,
    pixel_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Count events into frames. The grid is (steps, batch).

    Args:
        cells: Each event's flat index in a (channels, height, width) frame.
        offsets: The start in `cells` of each sample's steps, of shape (batch * step_count + 1,).
        frames: Zero-initialized output, of shape (steps, batch, height, width, channels).
        first_step: Step of `frames[0]`.
        step_count: Number of steps in a sample.
        channels: Number of input channels.
        pixel_count: Height times width.
        BLOCK_SIZE: Number of events per iteration.
    """
    step, sample = tl.program_id(0).to(tl.int64), tl.program_id(1)
    bounds = offsets + sample.to(tl.int64) * step_count + first_step + step
    start, stop = tl.load(bounds), tl.load(bounds + 1)
    frame = frames + (step * tl.num_programs(1) + sample) * pixel_count * channels
    while start < stop:
        indices = start + tl.arange(0, BLOCK_SIZE)
        cell = tl.load(cells + indices, indices < stop, 0)
        tl.atomic_add(frame + cell % pixel_count * channels + cell // pixel_count, 1.0, indices < stop)
        start += BLOCK_SIZE

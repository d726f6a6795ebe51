"""A neuron's formulas in the form that the event kernels evaluate, and the optimizations that they permit."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, lru_cache

from hybridc.backends.event.plan.quiescence import QuiescenceBounds, is_linear
from hybridc.backends.steps import (
    BackwardStep,
    derive_backward_step,
    lower_fire,
    make_next_grad_symbol,
    split_comparison,
)
from hybridc.formulas import (
    ONE,
    ZERO,
    Expr,
    collect_nodes,
    compute_gradients,
    compute_partial,
    compute_tangents,
    make_symbol,
    substitute_nodes,
)
from hybridc.formulas.expression import CONDITIONS
from hybridc.neurons import INPUT, Neuron
from hybridc.neurons.fixed_point_floats import lower_to_float32, remove_rounding

MAX_TRACES = 10  # propagating more traces than this is slower than a dense tape


@lru_cache(256)
def get_dynamics(neuron: Neuron) -> "Dynamics":
    """Return the cached `Dynamics` of `neuron`."""
    return Dynamics(neuron)


class Dynamics:
    """The forward and backward formulas of a neuron.

    The kernels scatter weights directly into the first state variable. The formulas therefore have no `input` term,
    and the gradient of that variable is also the gradient of the drive.

    A trace is the derivative of a state variable with respect to a learned parameter, propagated in forward mode.

    Args:
        neuron: The neuron of a lowered layer.
    """

    def __init__(self, neuron: Neuron) -> None:
        self.neuron = neuron = _fold_input_into_state(neuron)
        self.state_symbols = tuple(map(make_symbol, neuron.state))
        self.parameter_names = frozenset(parameter.name for parameter in neuron.parameters)
        self.per_channel_names = frozenset(parameter.name for parameter in neuron.parameters if parameter.per_channel)
        self.excesses = lower_fire(neuron.assume_no_spikes(gate.operands[0] for gate in neuron.fire_nodes))
        self.window_start = neuron.window_start if neuron.is_spiking else None
        self.quiescence_bounds = self._derive_quiescence_bounds()

    def _derive_quiescence_bounds(self) -> QuiescenceBounds | None:
        """Return None unless the neuron spikes, is linear between spikes, and has a fixed point at zero."""
        neuron = self.neuron
        updates, excesses = lower_fire(neuron.assume_no_spikes(neuron.updates)), self.excesses
        # Rounding errors can accumulate in a fixed-point state, so they are ignored only if every variable just decays.
        pairs = zip(remove_rounding(updates), self.state_symbols, strict=True)
        if all(update is ZERO or (update.op == "*" and update.operands[0] is x) for update, x in pairs):
            updates, excesses = remove_rounding(updates), remove_rounding(excesses)
        if not (neuron.is_spiking and len(excesses) == 1 and is_linear([*updates, *excesses], set(neuron.state))):
            return None
        stays_at_zero = all(x is ZERO for x in substitute_nodes(updates, dict.fromkeys(self.state_symbols, ZERO)))
        return QuiescenceBounds(self.state_symbols, updates, excesses[0]) if stays_at_zero else None

    @cached_property
    def quiescent_gradients(self) -> list[Expr]:
        """The gradient of each state variable in a step with neither a spike nor a surrogate gradient."""
        neuron = self.neuron
        adjoints = compute_gradients(
            zip(neuron.assume_no_spikes(neuron.updates), map(make_next_grad_symbol, neuron.state), strict=True)
        )
        return lower_fire(adjoints.get(x, ZERO) for x in self.state_symbols)

    @cached_property
    def has_sparse_backward(self) -> bool:
        """Whether the backward pass needs only the sites: channel blocks with an excess past `window_start`."""
        state_names = set(self.neuron.state)
        is_linear_between_spikes = not any(gradient.symbols & state_names for gradient in self.quiescent_gradients)
        return (
            self.window_start is not None
            and is_linear_between_spikes
            and sum(map(len, self._parameter_traces.values())) <= MAX_TRACES
        )

    @cached_property
    def _parameter_traces(self) -> dict[str, dict[Expr, Expr]]:
        """For each learned parameter that acts between spikes, the trace symbol of each state variable it affects."""
        neuron, parameter_traces = self.neuron, {}
        for name in neuron.learned_names:
            if all(
                compute_partial(update, make_symbol(name)) is ZERO for update in neuron.assume_no_spikes(neuron.updates)
            ):
                continue
            traces: dict[Expr, Expr] = {}
            for _ in self.state_symbols:  # each iteration propagates the dependency by one step
                derivatives = compute_tangents(neuron.updates, {make_symbol(name): ONE, **traces})
                pairs = zip(self.state_symbols, derivatives, strict=True)
                traces = {
                    x: make_symbol(f"trace.{name}.{x.value}") for x, derivative in pairs if derivative is not ZERO
                }
            parameter_traces[name] = traces
        return parameter_traces

    @cached_property
    def backward_step(self) -> BackwardStep:
        return derive_backward_step(self.neuron, self._parameter_traces if self.has_sparse_backward else None)

    @cached_property
    def trace_symbols(self) -> tuple[Expr, ...]:
        """The traces that the recording kernel propagates."""
        if not self.has_sparse_backward:
            return ()
        return tuple(trace for traces in self._parameter_traces.values() for trace in traces.values())

    def derive_updates(self, *, recording: bool, quiescent: bool = False) -> dict[Expr, Expr]:
        """Return the formula for the next value of each state variable.

        Args:
            recording: Also include the traces.
            quiescent: Specialize the formulas to a step without a spike.
        """
        updates = dict(zip(self.state_symbols, self.neuron.updates, strict=True))
        for name, traces in self._parameter_traces.items() if recording and self.has_sparse_backward else ():
            derivatives = compute_tangents([updates[x] for x in traces], {make_symbol(name): ONE, **traces})
            updates |= zip(traces.values(), derivatives, strict=True)
        formulas = self.neuron.assume_no_spikes(updates.values()) if quiescent else updates.values()
        return dict(zip(updates, lower_fire(formulas), strict=True))

    @cached_property
    def output(self) -> Expr:
        return lower_fire([self.neuron.output])[0]

    def derive_activity_tests(self, *, recording: bool) -> list[tuple[Expr, Expr]]:
        """Return `(value, bound)` pairs. A neuron with `value <= bound` for all pairs does not fire.

        Args:
            recording: Shift the bounds to the start of the surrogate's window, so that such a neuron is no site either.
        """
        margin = self.window_start if recording and self.window_start is not None else ZERO
        tests = []
        for excess in self.excesses:
            value, bound = split_comparison(excess)
            if not bound.symbols <= self.parameter_names:
                value, bound = excess, ZERO
            tests.append((value, bound + margin))
        return tests

    @cached_property
    def constants(self) -> tuple[Expr, ...]:
        """The maximal subexpressions that depend only on parameters. They are precomputed and packed with weights."""
        step = self.backward_step
        formulas = [self.output, *step.tape, *step.gradients.values(), *self.quiescent_gradients]
        for recording in (False, True):
            formulas += self.derive_updates(recording=recording).values()
            formulas += self.derive_updates(recording=recording, quiescent=True).values()
            formulas += [operand for test in self.derive_activity_tests(recording=recording) for operand in test]
        return tuple(dict.fromkeys(self._find_constants(formulas)))

    @cached_property
    def float_constants(self) -> list[Expr]:
        """`constants` with their fixed-point operations expressed in float32."""
        return lower_to_float32(self.constants)

    def _find_constants(self, formulas: list[Expr]) -> Iterable[Expr]:
        def is_constant(node: Expr) -> bool:
            return node.symbols <= self.parameter_names and node.op not in CONDITIONS

        variable_nodes = collect_nodes(formulas, boundary=filter(is_constant, collect_nodes(formulas)))
        candidates = [*formulas, *(operand for node in variable_nodes for operand in node.operands)]
        return (node for node in candidates if node.symbols and is_constant(node))


def _fold_input_into_state(neuron: Neuron) -> Neuron:
    """Return an equivalent neuron whose first state variable includes the input.

    That is an existing variable if it and the input are used only as terms of the same sum, and a new one otherwise.
    """
    all_nodes = collect_nodes(neuron.formulas)
    use_counts = Counter([*neuron.formulas, *(operand for node in all_nodes for operand in node.operands)])
    parents = {operand: node for node in all_nodes for operand in node.operands}

    def find_enclosing_sums(node: Expr) -> set[Expr]:
        """Return the chain of sums through which `node` is used exclusively, and with a positive sign."""
        sums = set()
        while use_counts[node] == 1 and node in parents:
            parent = parents[node]
            if not (parent.op == "+" or (parent.op == "-" and parent.operands[0] is node)):
                break
            sums.add(parent)
            node = parent
        return sums

    updates = dict(zip(neuron.state, neuron.updates, strict=True))
    input_sums = find_enclosing_sums(INPUT)
    accumulator_name = next(
        (name for name in neuron.state if find_enclosing_sums(make_symbol(name)) & input_sums), None
    )
    if accumulator_name is None:
        return replace(neuron, state=(INPUT.value, *updates), updates=(ZERO, *updates.values()))
    updates = {accumulator_name: updates[accumulator_name]} | updates
    *formulas, output = substitute_nodes([*updates.values(), neuron.output], {INPUT: ZERO})
    return replace(neuron, state=tuple(updates), updates=tuple(formulas), output=output)

"""The symbolic representation of a layer's neuron, and the properties derived from its formulas."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from hybridc.formulas import (
    ONE,
    ZERO,
    Expr,
    collect_nodes,
    compute_partial,
    evaluate_formulas,
    make_constant,
    make_symbol,
    substitute_nodes,
)
from hybridc.neurons.surrogates import EXCESS, THRESHOLD, find_window_start

INPUT = make_symbol("input")
# Parameters of a fixed-point neuron (see fixed_point.py). User-defined names start with a letter and cannot collide.
INPUT_SCALE, TRACE_SCALE = make_symbol("_input_scale"), make_symbol("_trace_scale")


@dataclass(frozen=True)
class Parameter:
    """A neuron parameter.

    Its channels are initialized evenly over `initial_range`; for a decay, evenly over the corresponding time constants.
    """

    name: str
    initial_range: tuple[float, float]
    minimum: float = -math.inf
    maximum: float = math.inf
    is_decay: bool = False  # exp(-dt / tau)
    is_learned: bool = False
    per_channel: bool = False


BIAS = Parameter("bias", (0.0, 0.0), per_channel=True, is_learned=True)  # a layer's bias, when its neuron adds it


@dataclass(frozen=True)
class Scaling:
    """The values from which the layer of a fixed-point neuron derives `INPUT_SCALE` and `TRACE_SCALE`."""

    reference_magnitude: Expr  # a formula of parameters, usually the threshold
    scales_output: bool  # whether the output is stored multiplied by `INPUT_SCALE`
    outputs_counts: bool  # whether `INPUT_SCALE` makes one unit represent a count of 1
    integration: float  # the ratio of the voltage to a constant drive, if the neuron never fires


def compute_time_constant_ms(decay: float, dt_ms: float) -> float:
    """Return the time constant of a decay factor, which is infinite for a factor of 1.

    Args:
        decay: Factor per step, such as a learned beta.
        dt_ms: Duration of a step.
    """
    if decay >= 1:
        return math.inf
    return -dt_ms / math.log(decay) if decay > 0 else 0.0


@dataclass(frozen=True)
class Neuron:
    """One step of a neuron: `output` and each state's update, as formulas of `input`, the states and the parameters."""

    model: str
    state: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    updates: tuple[Expr, ...]
    output: Expr
    surrogate: Expr = ZERO  # a formula of `excess` and `threshold`
    reset: str = ""  # a built-in model's reset mechanism, for exports that support only built-in models
    labels: Mapping[Expr, str] = field(default_factory=dict, compare=False, repr=False)  # the equations' variable names
    scaling: Scaling | None = None

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return (*self.updates, self.output)

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The names on which the step or its gradient depends."""
        formulas = (*self.formulas, *map(self.build_surrogate_gradient, self.fire_nodes))
        return frozenset().union(*(formula.symbols for formula in formulas))

    @cached_property
    def used_parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.name in self.symbols)

    @cached_property
    def learned_names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters if parameter.is_learned)

    def count_learned_values(self, channel_count: int) -> int:
        """Return the number of learned scalars in a layer with `channel_count` channels."""
        return sum(channel_count if p.per_channel else 1 for p in self.parameters if p.is_learned)

    @cached_property
    def fire_nodes(self) -> tuple[Expr, ...]:
        """The calls of `fire`, in topological order."""
        return tuple(node for node in collect_nodes(self.formulas) if node.op == "fire")

    @cached_property
    def is_spiking(self) -> bool:
        """Whether the output is zero unless the neuron fires."""
        return bool(self.fire_nodes) and self.assume_no_spikes([self.output])[0] is ZERO

    @property
    def is_stateless(self) -> bool:
        """Whether the neuron is an ordinary activation function, without states or spikes."""
        return not self.state and not self.fire_nodes

    @property
    def is_binary(self) -> bool:
        """Whether the output is always 0 or 1."""
        return self.output.op == "fire"

    @cached_property
    def threshold(self) -> Expr:
        return THRESHOLD if any(parameter.name == "threshold" for parameter in self.parameters) else ONE

    def build_surrogate_gradient(self, excess: Expr) -> Expr:
        """Return the surrogate derivative of `fire` at the argument `excess`."""
        return substitute_nodes([self.surrogate], {EXCESS: excess, THRESHOLD: self.threshold})[0]

    @cached_property
    def window_start(self) -> Expr | None:
        """The excess up to which the neuron neither fires nor has a surrogate gradient, or None if there is none."""
        start = find_window_start(self.surrogate)
        return None if start is None else substitute_nodes([start], {THRESHOLD: self.threshold})[0]

    def assume_no_spikes(self, formulas: Iterable[Expr]) -> list[Expr]:
        """Return `formulas` with each call of `fire` replaced by zero."""
        return substitute_nodes(formulas, dict.fromkeys(self.fire_nodes, ZERO))

    def strip_values(self) -> "Neuron":
        """Return the neuron without the fields that do not affect its kernels, so that layers can share them."""
        parameters = (
            Parameter(p.name, (0, 0), is_learned=p.is_learned, per_channel=p.per_channel) for p in self.parameters
        )
        return replace(self, model="", reset="", parameters=tuple(parameters))

    def get_initial_values(self, fraction: float = 0.5) -> dict[Expr, float]:
        """Return each parameter's initial value, by its symbol.

        Args:
            fraction: Position in the parameter's initial range, from 0 (lower bound) to 1 (upper bound).
        """
        ranges = {make_symbol(parameter.name): parameter.initial_range for parameter in self.parameters}
        return {symbol: low + fraction * (high - low) for symbol, (low, high) in ranges.items()}

    def compute_impulse_response(self, step_count: int) -> tuple[float, list[float]]:
        """Simulate a small input to a neuron at rest, without spikes.

        Args:
            step_count: Number of steps to simulate.

        Returns:
            The distance from rest to the threshold, and the change of the excess at each step per unit of input. For a
            neuron that never fires, 1 and the change of its output.
        """
        observed_node = self.fire_nodes[0].operands[0] if self.fire_nodes else self.output
        constants = {symbol: make_constant(value) for symbol, value in self.get_initial_values().items()}
        formulas = substitute_nodes(self.assume_no_spikes([observed_node, *self.updates]), constants)
        state_symbols = list(map(make_symbol, self.state))

        def simulate_impulse(amplitude: float) -> list[float]:
            trace, state_values = [], [0.0] * len(state_symbols)
            try:
                for step in range(step_count):
                    values = dict(zip(state_symbols, state_values, strict=True))
                    values[INPUT] = amplitude if step == 0 else 0.0
                    observed_value, *state_values = evaluate_formulas(formulas, values)
                    trace.append(observed_value)
            except (ArithmeticError, ValueError):
                pass  # without its reset, a neuron can diverge
            return trace

        baseline, amplitude = simulate_impulse(0.0), 2.0**-10
        distance = -baseline[0] if self.fire_nodes and baseline and baseline[0] < 0 else 1.0
        value_pairs = zip(baseline, simulate_impulse(amplitude), strict=False)
        return distance, [(value - baseline_value) / amplitude for baseline_value, value in value_pairs]

    def compute_membrane_decays(self) -> list[float]:
        """Return the initial decay factors of the first state, which is the membrane voltage by convention."""
        if not self.state:
            return [0.0]
        factor = compute_partial(self.assume_no_spikes(self.updates)[0], make_symbol(self.state[0]))
        if decays := [x for p in self.parameters if p.is_decay and p.name in factor.symbols for x in p.initial_range]:
            return decays
        resting_values = dict.fromkeys([INPUT, *map(make_symbol, self.state)], 0.0) | self.get_initial_values()
        constants = {symbol: make_constant(value) for symbol, value in resting_values.items()}
        return [abs(substitute_nodes([factor], constants)[0].value)]

"""Bounds which prove that a neuron cannot fire without input, for neurons that are linear between spikes."""

from collections.abc import Iterable, Sequence

import numpy as np

from hybridc.formulas import ONE, ZERO, Expr, collect_nodes, substitute_nodes

MAX_DOUBLINGS = 12  # of the number of steps that `QuiescenceBounds.compute_gains` looks ahead
SAFETY_FACTOR = 1.01  # covers rounding errors
UNBOUNDED_GAIN = 1e30


def is_linear(formulas: Iterable[Expr], variables: set[str]) -> bool:
    """Return whether every formula is a weighted sum of the variables plus a constant.

    Args:
        formulas: The expressions to check.
        variables: The names of the symbols that are not constant.
    """

    def is_linear_node(node: Expr) -> bool:
        is_variable = [bool(operand.symbols & variables) for operand in node.operands]
        is_scaling = (node.op == "*" and not all(is_variable)) or (node.op == "/" and not is_variable[1])
        return is_scaling or not any(is_variable) or node.op in ("+", "-", "negative")

    return all(map(is_linear_node, collect_nodes(formulas)))


class QuiescenceBounds:
    """An upper bound on a neuron's excess (the argument of `fire`) in all future steps without input.

    The bound is `resting_excess` plus `positive_gain * relu(x) + negative_gain * relu(-x)` for each state variable x.

    Args:
        state_symbols: The state variables.
        updates: The next value of each state variable in a step without input or spike. They must be linear.
        excess: The excess as a linear function of the state variables.
    """

    def __init__(self, state_symbols: Sequence[Expr], updates: Sequence[Expr], excess: Expr) -> None:
        resting_state = dict.fromkeys(state_symbols, ZERO)
        self.resting_excess = substitute_nodes([excess], resting_state)[0]
        # Row j is the contribution of one unit of state variable j to each next state variable, then to the excess.
        rows = [
            substitute_nodes([*updates, excess - self.resting_excess], resting_state | {x: ONE}) for x in state_symbols
        ]
        self.coefficients = [coefficient for row in rows for coefficient in row]
        self.state_count = len(state_symbols)

    def compute_gains(self, coefficient_values: Sequence[np.ndarray]) -> np.ndarray:
        """Compute gains that are valid for all channels.

        Args:
            coefficient_values: The value of each of `coefficients`, as a scalar or a `(channels,)` array.

        Returns:
            A `(2 * state_count,)` array: all positive gains, then all negative gains. They are UNBOUNDED_GAIN if no
            bound is found within MAX_DOUBLINGS.
        """
        count = self.state_count
        table = np.stack(np.broadcast_arrays(*coefficient_values), -1).reshape(-1, count, count + 1).astype(float)
        transition, responses = table[..., :-1], table[..., -1:]  # responses: (channels, state_count, steps)
        for _ in range(MAX_DOUBLINGS):
            positive_gain, negative_gain = (np.maximum(sign * responses, 0).max(-1, keepdims=True) for sign in (1, -1))
            positive_part, negative_part = np.maximum(transition, 0), np.maximum(-transition, 0)
            next_positive_gain = positive_part @ positive_gain + negative_part @ negative_gain
            next_negative_gain = positive_part @ negative_gain + negative_part @ positive_gain
            # By induction, gains that also bound twice as many steps bound all later steps.
            if (next_positive_gain <= positive_gain).all() and (next_negative_gain <= negative_gain).all():
                return SAFETY_FACTOR * np.concatenate([positive_gain, negative_gain], 1).max(0).ravel()
            responses, transition = np.concatenate([responses, transition @ responses], -1), transition @ transition
        return np.full(2 * count, UNBOUNDED_GAIN)

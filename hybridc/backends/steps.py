"""Symbolic derivation of a neuron's backward step and its tape, shared by the CPU and GPU kernels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from hybridc.formulas import (
    ONE,
    ZERO,
    Expr,
    apply_op,
    collect_nodes,
    compute_gradients,
    compute_tangents,
    make_symbol,
    substitute_nodes,
)
from hybridc.formulas.expression import CONDITIONS
from hybridc.neurons import INPUT, Neuron

# User-defined names cannot contain a dot, so they cannot collide with these symbols.
GRAD_OUTPUT = make_symbol("grad.spike")
GRAD_SQUARES = make_symbol("grad.squares")  # of the sum of a layer's squared outputs; unused if the output is binary
SPIKE = make_symbol("known.spike")


def make_next_grad_symbol(state_name: str) -> Expr:
    """Return the symbol for the gradient of the state variable `state_name` after the step."""
    return make_symbol(f"grad.next.{state_name}")


def make_tape_symbol(index: int) -> Expr:
    """Return the symbol by which the gradient formulas refer to `BackwardStep.tape[index]`."""
    return make_symbol(f"saved.{index}")


@dataclass(frozen=True)
class BackwardStep:
    """The formulas of one step of backpropagation through time."""

    tape: tuple[Expr, ...]  # the values that the forward step must save
    gradients: dict[str, Expr]  # of the input, of each state variable and of each learned parameter


def derive_backward_step(
    neuron: Neuron, traces: Mapping[str, Mapping[Expr, Expr]] | None = None, *, spike_is_known: bool = False
) -> BackwardStep:
    """Differentiate a neuron's step, and choose the smallest tape from which its gradients can be computed.

    Args:
        neuron: The neuron.
        traces: For some parameters, the derivative of each state variable with respect to the parameter, with the
            spikes treated as constant. The gradient of such a parameter is nonzero only in steps where a gradient
            enters through `fire` or the output, so the other steps need no tape.
        spike_is_known: Read a binary output from the symbol SPIKE instead of the tape.
    """
    grad_output = GRAD_OUTPUT if neuron.is_binary else GRAD_OUTPUT + 2 * neuron.output * GRAD_SQUARES
    seeds = [(neuron.output, grad_output), *zip(neuron.updates, map(make_next_grad_symbol, neuron.state), strict=True)]
    adjoints = compute_gradients(seeds, neuron.build_surrogate_gradient)
    grads = {name: adjoints.get(make_symbol(name), ZERO) for name in ("input", *neuron.state, *neuron.learned_names)}
    for name, state_derivatives in (traces or {}).items():
        excesses = [gate.operands[0] for gate in neuron.fire_nodes]
        excess_grads = [
            adjoints.get(gate, ZERO) * neuron.build_surrogate_gradient(gate.operands[0]) for gate in neuron.fire_nodes
        ]
        derivatives = compute_tangents([neuron.output, *excesses], {make_symbol(name): ONE, **state_derivatives})
        pairs = zip([grad_output, *excess_grads], derivatives, strict=True)
        grads[name] = sum((grad * derivative for grad, derivative in pairs), ZERO)

    replacements = {neuron.output: apply_op("where", SPIKE > 0, 1, 0)} if spike_is_known and neuron.is_binary else {}
    formulas = lower_fire(substitute_nodes(grads.values(), replacements))
    trace_names = (trace.value for state_derivatives in (traces or {}).values() for trace in state_derivatives.values())
    tape = _find_minimal_tape(formulas, {INPUT.value, *neuron.state, *trace_names})
    formulas = substitute_nodes(formulas, {node: make_tape_symbol(index) for index, node in enumerate(tape)})
    return BackwardStep(tape, dict(zip(grads, formulas, strict=True)))


def split_comparison(excess: Expr) -> tuple[Expr, Expr]:
    """Return `(lhs, rhs)` such that `lhs > rhs` is equivalent to `excess > 0`, avoiding a subtraction if possible."""
    return (excess.operands[0], excess.operands[1]) if excess.op == "-" else (excess, ZERO)


def lower_fire(formulas: Iterable[Expr]) -> list[Expr]:
    """Return `formulas` with each `fire` replaced by a comparison and each `detach` removed. Values are unchanged."""
    formulas, replacements = list(formulas), dict[Expr, Expr]()
    for node in collect_nodes(formulas):
        if node.op == "fire":
            value, bound = split_comparison(substitute_nodes(node.operands, replacements)[0])
            replacements[node] = apply_op("where", value > bound, 1, 0)
        elif node.op == "detach":
            replacements[node] = substitute_nodes(node.operands, replacements)[0]
    return substitute_nodes(formulas, replacements)


def _find_minimal_tape(formulas: Sequence[Expr], variable_names: set[str]) -> tuple[Expr, ...]:
    """Return a minimum vertex cut between the forward step's variables and the nodes that depend on a gradient."""
    variable_nodes = [node for node in collect_nodes(formulas) if node.symbols & variable_names]
    network = nx.DiGraph()
    network.add_nodes_from(["forward", "backward"])
    for node in variable_nodes:
        if any(name.startswith(("grad.", "known.")) for name in node.symbols):
            network.add_edge((node, "in"), "backward")
        elif node.op in CONDITIONS:
            network.add_edge((node, "in"), (node, "out"))
        else:  # among cuts of equal size, the shallowest is the cheapest for the forward step
            network.add_edge((node, "in"), (node, "out"), capacity=100_000 + node.depth)
        network.add_edges_from(((x, "out"), (node, "in")) for x in node.operands if x.symbols & variable_names)
        if node.op == "symbol":
            network.add_edge("forward", (node, "in"))
    _, (forward_side, backward_side) = nx.minimum_cut(network, "forward", "backward")
    return tuple(node for node in variable_nodes if (node, "in") in forward_side and (node, "out") in backward_side)

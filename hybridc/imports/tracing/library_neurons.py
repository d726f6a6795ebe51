"""Translates the neuron modules of snnTorch and SpikingJelly to equations, without importing either library."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybridc.formulas.parse import NAME_PATTERN
from hybridc.graph.layers import Shape
from hybridc.imports.builder.nodes import NamedTensors, SpecFields
from hybridc.imports.tracing.errors import UnsupportedError
from hybridc.imports.tracing.library_surrogates import to_shortest_float, trace_surrogate

# A difference of two float32 values is either zero or far larger than this offset, so it turns `fire`'s > into >=.
INCLUSIVE_THRESHOLD_OFFSET = " + 1e-30"
DECAY_NAMES = ("alpha", "beta")  # snnTorch clamps these parameters to [0, 1]

LibraryNeuron = Any
"""A neuron module of snnTorch or SpikingJelly, whose attributes are untyped."""
ParameterValue = Tensor | float | None


@dataclass(frozen=True)
class NeuronDynamics:
    """The equations and parameters of a library's neuron module.

    Attributes:
        state_names: The state variables of `equations`.
        equations: The assignments of one step.
        parameters: Values by name. Those that `equations` does not use are ignored.
        spike_function: The library's step function with its surrogate gradient.
        is_multi_step: Whether one call of the module processes all steps.
        compute_drive: Maps the module's input and its output of the previous step to the input of the neurons.
            It differs from the identity for a module with recurrent weights.
        voltage_variant: The same neuron with the voltage as its output, if the module's last result is the voltage.
    """

    state_names: list[str]
    equations: list[str]
    parameters: dict[str, ParameterValue]
    spike_function: Callable[[Tensor], Tensor] | None = None
    is_multi_step: bool = False
    compute_drive: Callable[[Tensor, Tensor], Tensor] = lambda x, _: x
    voltage_variant: "NeuronDynamics | None" = None

    def build_section(self, frame_shape: torch.Size, map_shape: Shape) -> tuple[SpecFields, NamedTensors]:
        """Build the spec's `neuron` section.

        Args:
            frame_shape: Shape of the module's output for one sample and one step, over which parameters broadcast.
            map_shape: Shape of the same elements as a feature map of the imported layer.

        Returns:
            The section, and the tensors of the parameters that are learned or vary by channel.
        """
        equations, surrogate_field = self.equations, {}
        if self.spike_function:
            if (surrogate := trace_surrogate(self.spike_function)) is None:
                raise UnsupportedError(
                    "has a spike function that is not a step function, or whose gradient is random or unsupported"
                )
            surrogate_field["surrogate"] = {"formula": surrogate.formula}
            if surrogate.fires_at_zero:
                equations = [
                    f"{line[:-1]}{INCLUSIVE_THRESHOLD_OFFSET})" if "fire(" in line else line for line in equations
                ]
        source = "".join(f"{line}\n" for line in equations)
        parameters = {name: value for name, value in self.parameters.items() if name in NAME_PATTERN.findall(source)}
        for name, value in parameters.items():
            if getattr(value, "grad_fn", None):
                raise UnsupportedError(
                    f"has a {name} that is computed from trainable parameters, and the imported model would freeze it"
                )
        learned_names = [name for name, value in parameters.items() if _is_learned(value)]
        per_channel_names = [name for name in learned_names if torch.as_tensor(parameters[name]).numel() > 1]
        granularity = "channel" if learned_names and per_channel_names == learned_names else "layer"
        parameter_fields: dict[str, SpecFields] = {}
        tensors = {}
        for name, value in parameters.items():
            values = torch.as_tensor(value).float()
            values = values.clamp(0, 1) if name in DECAY_NAMES else values
            low, high = to_shortest_float(values.min()), to_shortest_float(values.max())
            if low != high or name in per_channel_names:
                tensors[name] = _select_channels(name, values, frame_shape, map_shape, is_learned=name in learned_names)
            elif name in learned_names:
                tensors[name] = values
            if low == high and name in per_channel_names and granularity == "layer":
                # With `per: layer`, only a range of nonzero width declares a per-channel parameter.
                low, high = (low * (1 - 1e-6), high) if low > 0 else (low, high + 1e-6)
            parameter_fields[name] = {"value": low if low == high else [low, high]}
            parameter_fields[name] |= {"min": 0, "max": 1} if name in DECAY_NAMES else {}
        model = {"state": self.state_names, "parameters": parameter_fields, "step": source}
        return {"model": model, "learn": learned_names, "per": granularity, **surrogate_field}, tensors


def _select_channels(
    name: str, values: Tensor, frame_shape: torch.Size, map_shape: Shape, *, is_learned: bool
) -> Tensor:
    """Reduce `values`, which broadcast over `frame_shape`, to shape `(map_shape.channels,)`."""
    channel_count = map_shape.channels
    channel_values = values.expand(1, *frame_shape).reshape(channel_count, -1)
    if (channel_values != channel_values[:, :1]).any():
        raise UnsupportedError(f"has a {name} that varies within a channel")
    indices = torch.arange(values.numel()).view(values.shape).expand(1, *frame_shape).reshape(channel_count, -1)
    if is_learned and (indices != torch.arange(channel_count)[:, None]).any():
        raise UnsupportedError(
            f"learns {values.numel()} values of {name}; expected 1, or {channel_count} with one per channel"
        )
    return channel_values[:, 0]


def _is_learned(value: ParameterValue) -> bool:
    return isinstance(value, nn.Parameter) and value.requires_grad


def _is_constant(value: ParameterValue, constant: float) -> bool:
    return not _is_learned(value) and bool((torch.as_tensor(value) == constant).all())


def _translate_snntorch_neuron(module: LibraryNeuron, class_name: str) -> NeuronDynamics:
    if module.inhibition or module.state_quant:
        raise UnsupportedError("uses inhibition or state_quant, which are unsupported")
    parameters = {name: getattr(module, name, None) for name in ("alpha", "beta", "threshold", "graded_spikes_factor")}
    reset_mechanism, has_reset_delay = module.reset_mechanism, getattr(module, "reset_delay", True)
    state_names, current = ["mem"], "input"
    prologue: list[str] = []
    epilogue: list[str] = []
    if class_name == "Lapicque":
        parameters |= {"beta": 1 - module.time_step / (module.R * module.C), "gain": module.time_step / module.C}
        current = "gain * input"
    is_recurrent = class_name.startswith("R")
    has_recurrent_weights = is_recurrent and module.all_to_all
    if is_recurrent and not has_recurrent_weights:
        parameters["V"] = module.V
        state_names, current, epilogue = [*state_names, "last"], "input + V * last", ["last = spike"]
    if class_name.endswith("Synaptic"):
        state_names, prologue, current = [*state_names, "syn"], [f"syn = alpha * syn + {current}"], "syn"
    if not _is_constant(module.graded_spikes_factor, 1):
        epilogue = [*epilogue, "spike = graded_spikes_factor * spike"]

    # snnTorch resets at the start of the next step. Except in Leaky, its zero reset also discards that step's input.
    zero_reset_charge = (
        "beta * (1 - reset) * mem + input" if class_name == "Leaky" else f"(1 - reset) * (beta * mem + {current})"
    )
    charge = {
        "subtract": f"beta * mem + {current} - reset * threshold",
        "zero": zero_reset_charge,
        "none": f"beta * mem + {current}",
    }[reset_mechanism]
    fire = "spike = fire(mem - threshold)"
    update = ["reset = mem > threshold"] * (reset_mechanism != "none") + [f"mem = {charge}", fire]
    if not has_reset_delay and reset_mechanism != "none":
        update.append(f"mem = mem - (spike - reset) * {'threshold' if reset_mechanism == 'subtract' else 'mem'}")

    def compute_drive(x: Tensor, previous_spikes: Tensor) -> Tensor:
        return x + module.recurrent(previous_spikes) if has_recurrent_weights else x

    voltage_equations = [*prologue, *update, *epilogue, "spike = mem"]
    voltage_variant = NeuronDynamics(
        state_names, voltage_equations, parameters, module.spike_grad, compute_drive=compute_drive
    )
    if has_reset_delay and reset_mechanism == "subtract":  # the same spikes, in the form that the kernels run fastest
        update = [f"mem = mem + {current}", fire, "mem = beta * mem - threshold * detach(spike)"]
    return replace(voltage_variant, equations=[*prologue, *update, *epilogue], voltage_variant=voltage_variant)


def _translate_spikingjelly_neuron(module: LibraryNeuron, class_name: str) -> NeuronDynamics:
    is_multi_step = module.step_mode == "m"
    parameters = {name: getattr(module, name, None) for name in ("tau", "w", "v_reset")}
    tau_scaling = "/ tau" if parameters["w"] is None else "* sigmoid(w)"
    if class_name == "SynapseFilter":
        equations = [f"i = i - (1 - input) * i {tau_scaling} + input", "spike = i"]
        return NeuronDynamics(["i"], equations, parameters, is_multi_step=is_multi_step)
    leak = "v_reset - v" if module.v_reset else "-v"
    if class_name in ("IFNode", "SimpleIFNode"):
        charge = "v = v + input"
    elif module.decay_input:
        charge = f"v = v + ({leak} + input) {tau_scaling}"
    else:
        charge = f"v = v + ({leak}) {tau_scaling} + input"
    reset = _format_reset_equation("detach(spike)" if module.detach_reset else "spike", module.v_reset)
    equations = [charge, "spike = fire(v - threshold)", reset]
    if module.v_reset:  # states are initialized to zero, so between steps `v` is stored relative to `v_reset`
        equations = ["v = v + v_reset", *equations, "v = v - v_reset"]
    parameters["threshold"] = module.v_threshold
    return NeuronDynamics(["v"], equations, parameters, module.surrogate_function, is_multi_step=is_multi_step)


def _format_reset_equation(spike: str, v_reset: ParameterValue) -> str:
    if v_reset is None:
        return f"v = v - threshold * {spike}"
    return f"v = (1 - {spike}) * v" + ("" if _is_constant(v_reset, 0) else f" + {spike} * v_reset")


class _Library(NamedTuple):
    translate: Callable[[LibraryNeuron, str], NeuronDynamics]
    supported_classes: tuple[str, ...]
    base_classes: tuple[str, ...]
    """The classes from which all other neurons of the library derive."""


_LIBRARIES = {
    "snntorch": _Library(
        _translate_snntorch_neuron,
        ("Leaky", "Synaptic", "Lapicque", "RLeaky", "RSynaptic"),
        ("SpikingNeuron", "LeakyParallel"),
    ),
    "spikingjelly": _Library(
        _translate_spikingjelly_neuron,
        ("IFNode", "LIFNode", "ParametricLIFNode", "SimpleIFNode", "SimpleLIFNode", "SynapseFilter"),
        ("BaseNode", "SimpleBaseNode", "NonSpikingBaseNode"),
    ),
}


def extract_dynamics(module: nn.Module) -> NeuronDynamics | None:
    """Return the dynamics of a neuron module, or None for any other module.

    Args:
        module: A submodule of the traced network.

    Raises:
        UnsupportedError: If `module` is a neuron of an unsupported class, or of a subclass that adds or overrides
            methods.
    """
    has_custom_methods = False
    for base in type(module).__mro__:
        if library := _LIBRARIES.get(base.__module__.partition(".")[0]):
            if base.__name__ in library.supported_classes and not has_custom_methods:
                return library.translate(module, base.__name__)
            if base.__name__ in (*library.supported_classes, *library.base_classes):
                raise UnsupportedError(f"is a neuron of unsupported class {type(module).__name__}")
        has_custom_methods |= any(
            inspect.isfunction(member) and name not in ("__init__", "extra_repr") for name, member in vars(base).items()
        )
    return None

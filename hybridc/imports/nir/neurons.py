"""Discretizes NIR's continuous-time neurons with the forward Euler method, as `neuron` sections of a spec."""

import nir
import numpy as np
from numpy.typing import ArrayLike

from hybridc.emit.nir.neurons import SINABS_IF
from hybridc.graph.layers import Shape
from hybridc.imports.builder.nodes import SpecFields
from hybridc.imports.nir.dialect import Dialect
from hybridc.imports.nir.file import REEXPORT_REMEDY, NirImportError

DECAY_RANGE = {"min": 0, "max": 1}
_CHARGE_EQUATIONS = "current = alpha * current + input\nv = v + current\n"

ParameterValues = dict[str, np.ndarray]
"""Neuron parameters by name, each of shape `(1,)` or `(channels,)`."""
ConvertedNeuron = tuple[SpecFields, ParameterValues]


def convert_neuron(name: str, node: nir.NIRNode, shape: Shape, dialect: Dialect) -> ConvertedNeuron:
    """Convert a NIR neuron. Its input gain is folded into its parameters, so that the weights are unchanged.

    Args:
        name: Name of the node, for error messages.
        node: An instance of one of `NEURON_TYPES`.
        shape: Shape of the node's input for one sample and one step.
        dialect: The time step and the conventions of the exporter.

    Returns:
        The layer's `neuron` section and the values of its parameters.
    """

    def read_field(field: str, default: float = 0.0) -> np.ndarray:
        value = getattr(node, field, None)
        return reduce_to_channels(f"{name}.{field}", default if value is None else value, shape)

    if isinstance(node, nir.Threshold):
        return _build_custom_neuron([], "spike = fire(input - level)", {"level": read_field("threshold")})
    dt, has_current = dialect.step, hasattr(node, "tau_syn")
    is_sinabs = dialect.library == "sinabs"
    if is_sinabs and (has_current or read_field("v_leak").any() or read_field("v_reset").any()):
        cause = f"node {name!r} has tau_syn, or a nonzero v_leak or v_reset, which Sinabs does not export"
        raise NirImportError(cause, "Check --from.")
    parameters = {"beta": np.ones(1), "alpha": np.zeros(1)}
    if isinstance(node, nir.IF | nir.I):
        # Norse ignores r, and the time step of Sinabs is 1.
        gain = np.ones(1) if dialect.library == "norse" else read_field("r") * (1 if is_sinabs else dt)
    else:
        leak_fraction = dt / read_field("tau_mem" if has_current else "tau")
        leak_fraction = -np.expm1(-leak_fraction) if is_sinabs else leak_fraction
        parameters["beta"] = 1 - leak_fraction
        # In Sinabs, norm_input defaults to False for ExpLeak and to True for LIF.
        gain = read_field("r") * (1 if is_sinabs and isinstance(node, nir.LI) else leak_fraction)
    if has_current:
        leak_fraction = dt / read_field("tau_syn")
        parameters["alpha"] = 1 - leak_fraction
        gain = gain * (1 if dialect.library == "norse" else read_field("w_in", 1) * leak_fraction)
    if (
        min(decay.min() for decay in parameters.values()) < -1e-6
        or max(map(np.max, parameters.values())) > 1
        or (gain <= 0).any()
    ):
        cause = f"node {name!r} has a time constant shorter than the time step of {dt:g} s, or a nonpositive gain"
        raise NirImportError(cause, "Check --from or --step.")
    parameters = {key: decay.clip(0) for key, decay in parameters.items()}

    # States are initialized to zero, so voltages are stored relative to the initial, resting voltage.
    starts_at_reset = isinstance(node, nir.IF) and dialect.library in ("norse", "spikingjelly")
    resting_voltage = read_field("v_reset" if starts_at_reset else "v_leak")
    if not hasattr(node, "v_threshold"):
        return _build_integrator(parameters, gain, resting_voltage)
    parameters["threshold"] = (read_field("v_threshold") - resting_voltage) / gain
    if (parameters["threshold"] <= 0).any():
        cause = f"node {name!r} has a v_threshold at or below its resting voltage"
        raise NirImportError(cause, "Raise v_threshold above v_leak.")
    if dialect.library == "spikingjelly":  # it tests v >= threshold, which equals v > the next lower float32
        parameters["threshold"] = np.nextafter(parameters["threshold"].astype(np.float32), np.float32(0))
    if is_sinabs:
        return _build_sinabs_neuron(parameters, is_leaky=not isinstance(node, nir.IF))
    if (reset_voltage := (read_field("v_reset") - resting_voltage) / gain).any():
        equations = f"{_CHARGE_EQUATIONS}spike = fire(v - threshold)\nv = beta * (v + spike * (v_reset - v))\n"
        return _build_custom_neuron(["v", "current"], equations, parameters | {"v_reset": reset_voltage})
    if isinstance(node, nir.IF):
        return _build_builtin_neuron("if", {"threshold": parameters["threshold"]})
    return _build_builtin_neuron("lif", parameters)


def reduce_to_channels(name: str, values: ArrayLike, shape: Shape) -> np.ndarray:
    """Reduce a node's parameter to one value per channel.

    Args:
        name: Name of the parameter, for error messages.
        values: A constant array, or one with a value per channel or per neuron.
        shape: Shape of the feature map that the parameter applies to.

    Returns:
        A float64 array of shape `(1,)` if all values are equal, and `(channels,)` otherwise.

    Raises:
        NirImportError: If the values are not finite, do not match `shape`, or vary within a channel.
    """
    array = np.asarray(values, np.float64)
    if not array.size or not np.isfinite(array).all():
        raise NirImportError(f"{name} is not finite", "Export the network again with finite values.")
    if array.size in (shape.channels, shape.size):
        array = array.reshape(shape.channels, -1)
    elif np.ptp(array):
        cause = f"{name} has shape {array.shape}, which does not match the neuron shape {tuple(shape)}"
        raise NirImportError(cause, REEXPORT_REMEDY)
    if not np.ptp(array):
        return array.ravel()[:1]
    if np.ptp(array, axis=1).any():
        raise NirImportError(f"{name} varies within a channel", "Use one value per channel.")
    return array[:, 0]


def _build_integrator(decays: ParameterValues, gain: np.ndarray, resting_voltage: np.ndarray) -> ConvertedNeuron:
    """Build a non-spiking neuron whose output is its voltage."""
    if np.allclose(gain, 1, rtol=1e-6) and not resting_voltage.any() and not decays["alpha"].any():
        parameters = {"beta": decays["beta"]}
        return {"model": "li", "parameters": _build_parameters_section(parameters)}, parameters
    equations = f"{_CHARGE_EQUATIONS}spike = gain * v + rest\nv = beta * v\n"
    return _build_custom_neuron(["v", "current"], equations, decays | {"gain": gain, "rest": resting_voltage})


def _build_sinabs_neuron(parameters: ParameterValues, *, is_leaky: bool) -> ConvertedNeuron:
    equations = str(SINABS_IF["step"])
    if not is_leaky:
        return _build_custom_neuron(["v"], equations, {"threshold": parameters["threshold"]})
    charge_and_fire = "".join(equations.splitlines(keepends=True)[:2])
    equations = f"{charge_and_fire}v = beta * (v - threshold * spike)\n"
    return _build_custom_neuron(["v"], equations, {key: parameters[key] for key in ("beta", "threshold")})


def _build_builtin_neuron(model: str, parameters: ParameterValues) -> ConvertedNeuron:
    return {"model": model, "reset": "zero", "parameters": _build_parameters_section(parameters)}, parameters


def _build_custom_neuron(state_names: list[str], equations: str, parameters: ParameterValues) -> ConvertedNeuron:
    model = {"state": state_names, "parameters": _build_parameters_section(parameters), "step": equations}
    return {"model": model}, parameters


def _build_parameters_section(parameters: ParameterValues) -> SpecFields:
    """Build the `parameters` field. A range declares a per-channel parameter, whose values go in the `state_dict`."""
    section = {}
    for key, array in parameters.items():
        low, high = float(array.min()), float(array.max())
        limits = DECAY_RANGE if key in ("beta", "alpha") else {"min": low / 100} if key == "threshold" else {}
        section[key] = {"value": low if low == high else [low, high], **limits}
    return section

"""Conversion of a layer's neurons to a NIR node whose forward Euler step equals hybridc's step exactly.

Of the equivalent parameterizations, this module uses one that snnTorch, SpikingJelly and Norse all import correctly.
"""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

import nir
import numpy as np

from hybridc.graph.backbone import Layer
from hybridc.graph.neuron import lower_neuron
from hybridc.neurons import Neuron
from hybridc.spec.neuron import NeuronSpec

if TYPE_CHECKING:
    from torch import Tensor

MIN_LEAK = 2.0**-40  # replaces a leak of 0, to keep time constants finite; 1 - MIN_LEAK is 1 in float32
SINABS_IF = {
    "state": ["v"],
    "parameters": {"threshold": {"value": 1.0, "min": 0.01}},
    "step": "v = v + input\n"
    "spike = fire(v - threshold) * detach(floor(v / threshold))\n"
    "v = relu(v - threshold * spike + threshold) - threshold\n",
}
"""Sinabs's interpretation of an IF node: several spikes per step, a subtractive reset, and a floor at -threshold."""

type ParameterValues = Mapping[str, np.ndarray]
"""A neuron's parameters by name, each of shape (1,) or (channels,)."""


@cache
def _build_sinabs_neuron() -> Neuron:
    return lower_neuron(NeuronSpec.model_validate({"model": SINABS_IF}), None, 1.0)


def is_sinabs_if(neuron: Neuron) -> bool:
    """Return whether `neuron` has the equations of `SINABS_IF`."""
    return neuron.formulas == _build_sinabs_neuron().formulas


def get_parameter_values(layer: Layer, weights: Mapping[str, "Tensor"]) -> ParameterValues:
    """Return a layer's neuron parameters in float64.

    Args:
        layer: Layer of the backbone.
        weights: The model's `state_dict`.
    """
    tensors = {p.name: weights[f"backbone.layers.{layer.name}.{p.name}"] for p in layer.neuron.parameters}
    return {name: tensor.detach().cpu().double().numpy().ravel() for name, tensor in tensors.items()}


def compute_input_gain(values: ParameterValues) -> np.ndarray:
    """Return the (1,) or (channels,) factors that fold per-channel thresholds into the weights.

    Importers require a single threshold per layer.

    Args:
        values: The layer's neuron parameters.
    """
    threshold = values.get("threshold", np.ones(1))
    return 1 / threshold if np.ptp(threshold) else np.ones(1)


def build_neuron_node(
    neuron: Neuron, values: ParameterValues, shape: tuple[int, ...], dt: float, *, supports_if: bool
) -> nir.NIRNode:
    """Return the node of a layer's neurons.

    Args:
        neuron: The layer's neuron.
        values: Its parameters.
        shape: The node's shape: (channels,) or (channels, height, width).
        dt: Duration of a step, in seconds.
        supports_if: If False, a neuron without a leak is exported as a leaky one with a leak of `MIN_LEAK`.
    """

    def broadcast_fields(**fields: np.ndarray | float) -> dict[str, np.ndarray]:
        channel_shape = (-1, *[1] * (len(shape) - 1))
        return {name: np.full(shape, np.reshape(value, channel_shape), np.float64) for name, value in fields.items()}

    if neuron.model == "none":
        return nir.Scale(**broadcast_fields(scale=1))
    if is_sinabs_if(neuron):
        return nir.IF(**broadcast_fields(r=1, v_threshold=values["threshold"] * compute_input_gain(values), v_reset=0))
    leak = np.maximum(1 - values["beta"], MIN_LEAK)
    if neuron.model == "li":
        return nir.LI(**broadcast_fields(tau=dt / leak, r=1 / leak, v_leak=0))
    threshold = values["threshold"][:1] if not np.ptp(values["threshold"]) else np.ones(1)
    if not values["alpha"].any():
        if supports_if and (values["beta"] == 1).all():
            return nir.IF(**broadcast_fields(r=1 / dt, v_threshold=threshold, v_reset=0))
        if not np.ptp(leak) and MIN_LEAK < leak[0] < 1:
            # Norse ignores a LIF's r, so r is 1 and the threshold is rescaled to compensate.
            fields = broadcast_fields(tau=dt / leak[0], r=1, v_leak=0, v_threshold=threshold * leak[0], v_reset=0)
            return nir.LIF(**fields)
    current_leak = np.maximum(1 - values["alpha"], MIN_LEAK)
    synapse_fields = broadcast_fields(tau_syn=dt / current_leak, w_in=1 / current_leak)
    membrane_fields = broadcast_fields(tau_mem=dt / leak, r=1 / leak, v_leak=0, v_threshold=threshold, v_reset=0)
    return nir.CubaLIF(**synapse_fields, **membrane_fields)

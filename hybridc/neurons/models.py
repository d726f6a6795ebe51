"""The built-in neuron models and their reset mechanisms."""

from importlib import resources
from typing import Any

import yaml

type RawModel = dict[str, Any]
"""An entry of models.yaml: the fields of a spec's `neuron.model`, with `learn` and `fixed`."""

MODELS: dict[str, RawModel] = yaml.safe_load(resources.files(__package__).joinpath("models.yaml").read_bytes())
RESETS = {
    "subtract": "voltage = beta * voltage - threshold * {spike}",
    "zero": "voltage = beta * voltage * (1 - {spike})",
}
_DEFAULT_RESET = RESETS["subtract"].format(spike="spike")


def has_reset(name: str) -> bool:
    """Return whether the built-in model `name` resets its voltage after a spike."""
    return _DEFAULT_RESET in MODELS[name]["step"]


def replace_reset(step: str, reset: str, *, detach: bool) -> str:
    """Return a built-in model's equations with another reset mechanism.

    Args:
        step: Equations from models.yaml.
        reset: Key of `RESETS`.
        detach: Whether to block the gradient through the spike in the reset.
    """
    return step.replace(_DEFAULT_RESET, RESETS[reset].format(spike="detach(spike)" if detach else "spike"))


def build_rate_coding_step(steps_per_frame: int) -> str:
    """Return the equations of the neuron that replaces a ReLU in a converted network.

    Its states are `voltage` and `clock`. It starts each frame half a threshold from firing, so that its spike count
    rounds to the nearest integer instead of down.

    Args:
        steps_per_frame: Number of steps after which both states are reset.
    """
    return f"""
        voltage = voltage + input
        spike = fire(voltage - 0.5 * threshold)
        clock = clock + 1
        voltage = where(clock < {steps_per_frame}, voltage - threshold * spike, 0)
        clock = where(clock < {steps_per_frame}, clock, 0)
    """

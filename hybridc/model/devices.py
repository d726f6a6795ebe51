"""Validation of device names."""

import re

import torch

from hybridc.errors import Diagnostic, InputError
from hybridc.spec.train import DEVICE_PATTERN


def find_device(name: str) -> torch.device:
    """Return the device called `name`.

    Args:
        name: "cpu", "cuda", "cuda:N" or "mps".

    Raises:
        InputError: If `name` is invalid or the device is unavailable.
    """
    if not re.fullmatch(DEVICE_PATTERN, name):
        raise InputError(Diagnostic(f"invalid device {name!r}", "Use cpu, cuda, cuda:N or mps."))
    device = torch.device(name)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise InputError(Diagnostic(f"device {name!r} is not available to torch", "Set the device to cpu."))
    return device

"""Context managers for the precision and determinism of cuDNN convolutions."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_convolution_precision(precision: str) -> Iterator[None]:
    """Set cuDNN's precision for float32 convolutions. Its default, TF32, rounds the operands and so changes spikes.

    Args:
        precision: "float32" selects IEEE arithmetic, and any other value TF32.
    """
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = settings.fp32_precision
    settings.fp32_precision = "ieee" if precision == "float32" else "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = previous_precision


@contextmanager
def use_deterministic_convolutions() -> Iterator[None]:
    """Disable the cuDNN algorithms that sum gradients in a nondeterministic order."""
    was_deterministic = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = was_deterministic

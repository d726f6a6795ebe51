"""Validation of input shapes. The kernels do no bounds checks, so their memory safety depends on it."""

from torch import Tensor

from hybridc.backends import Input
from hybridc.data import EventBatch
from hybridc.errors import HybridcError
from hybridc.graph.backbone import Shape


def validate_input(x: Input, frame_shape: Shape) -> tuple[int, int]:
    """Validate the type and shape of `x`, and return its batch size and step count.

    Args:
        x: Input of shape (batch, steps, channels, height, width).
        frame_shape: The expected (channels, height, width).

    Raises:
        HybridcError: If `x` has another type or frame shape, or no samples.
    """
    if not isinstance(x, Tensor | EventBatch):
        raise HybridcError(
            f"Expected an EventBatch or a tensor, but got {type(x).__name__}. "
            "Convert events with EventBatch.from_events([events], model.spec)."
        )
    shape = tuple(x.shape)
    if shape[2:] != frame_shape or not shape[0]:
        raise HybridcError(
            "Expected (batch, steps, channels, height, width) with at least one sample and frames of "
            f"{tuple(frame_shape)}, but got {shape}."
        )
    return shape[0], shape[1]

"""Launching of Triton kernels with common compiler options."""

from collections.abc import Callable
from functools import partial

from triton import JITFunction


def bind_grid(kernel: JITFunction, *grid: int) -> Callable[..., object]:
    """Return a launcher of `kernel` on `grid` that enables fused multiply-adds, regardless of Triton's default."""
    return partial(kernel[grid], enable_fp_fusion=True)

"""Runs Triton kernels in the interpreter if there is no GPU."""

import os

import numpy as np
import pytest
import torch

# Triton reads this on import, which happens later, because pytest loads conftest.py before the test modules.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def bfloat16_dot_patch(monkeypatch):
    """Convert the operands of `tl.dot` to float32, since the interpreter multiplies bfloat16 bits as integers."""
    if torch.cuda.is_available():
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def convert_to_float32(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    original_create_dot = InterpreterBuilder.create_dot

    def create_dot(builder, a, b, *args):
        return original_create_dot(builder, convert_to_float32(a), convert_to_float32(b), *args)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)

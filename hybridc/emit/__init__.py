"""Code generation from a graph: PyTorch source, ONNX and NIR."""

from hybridc.emit.module import load_module
from hybridc.emit.source import emit_torch

__all__ = ["emit_torch", "load_module"]

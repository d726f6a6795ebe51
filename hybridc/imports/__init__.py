"""Import of networks from other libraries as hybridc models."""

from hybridc.imports.saving import save
from hybridc.imports.torch_module import from_torch

__all__ = ["from_torch", "save"]

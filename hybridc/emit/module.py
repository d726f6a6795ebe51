"""Execution of the emitted source as an in-memory module."""

import itertools
import linecache
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from hybridc.emit.source import emit_torch
from hybridc.graph import Graph

if TYPE_CHECKING:
    from torch import Tensor

    from hybridc.emit.protocols import EmittedModel

_module_counter = itertools.count(1)


def load_module(graph: Graph) -> ModuleType:
    """Execute the model.py of `graph`, and return it as a module whose source lines appear in tracebacks.

    The module is not added to `sys.modules`, so it is garbage-collected with the last instance of its classes.
    """
    source = emit_torch(graph)
    filename = f"<hybridc model {next(_module_counter)}>"
    module = ModuleType("hybridc.emitted")
    exec(compile(source, filename, "exec"), vars(module))
    del module.__name__  # torch.compile would try to import a module of that name
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    # Instances can outlive the module object, but they keep its namespace, including this class, alive.
    weakref.finalize(module.Model, linecache.cache.pop, filename, None)
    return module


def load_inference_model(graph: Graph, weights: Mapping[str, "Tensor"]) -> "EmittedModel":
    """Return the emitted model in evaluation mode and without gradients. The global random state is unchanged.

    Args:
        graph: Network to emit.
        weights: The `state_dict` to load.
    """
    import torch

    with torch.random.fork_rng(devices=[]):
        model = load_module(graph).Model().eval().requires_grad_(False)
    model.load_state_dict(weights)
    return model

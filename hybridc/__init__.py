"""A compiler for hybrid spiking/artificial neural networks on event-camera data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hybridc.errors import HybridcError
from hybridc.plugins import callback, dataset, head, loss, metric, task

if TYPE_CHECKING:
    from hybridc.data import EventBatch, read_events
    from hybridc.imports import from_torch, save
    from hybridc.model import Model, compile
    from hybridc.neurons import surrogate
    from hybridc.report.sweeping import sweep
    from hybridc.runs import load
    from hybridc.training import convert, evaluate, train, train_seeds

__all__ = [
    "EventBatch",
    "HybridcError",
    "Model",
    "callback",
    "compile",
    "convert",
    "dataset",
    "evaluate",
    "from_torch",
    "head",
    "load",
    "loss",
    "metric",
    "read_events",
    "save",
    "surrogate",
    "sweep",
    "task",
    "train",
    "train_seeds",
]

# Imported on first access, so that `hybridc compile` imports neither PyTorch nor Ray.
_LAZY_MODULES = {
    "EventBatch": "data",
    "Model": "model",
    "compile": "model",
    "convert": "training",
    "evaluate": "training",
    "from_torch": "imports",
    "load": "runs",
    "read_events": "data",
    "save": "imports",
    "surrogate": "neurons",
    "sweep": "report.sweeping",
    "train": "training",
    "train_seeds": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'hybridc' has no attribute {name!r}")
    return getattr(import_module(f"hybridc.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

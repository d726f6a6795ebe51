"""The "event" backend: CPU kernels that are specialized to one graph, with a cost proportional to the spike count."""

from hybridc.backends.event.engine import EventEngine

__all__ = ["EventEngine"]

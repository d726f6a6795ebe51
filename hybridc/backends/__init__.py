"""Backends that execute a backbone, and the protocol that they implement."""

from hybridc.backends.base import Accumulator, AnyBackend, Backend, Input, Rollout, slice_steps, to_dense
from hybridc.backends.selection import BackendSelector

__all__ = ["Accumulator", "AnyBackend", "Backend", "BackendSelector", "Input", "Rollout", "slice_steps", "to_dense"]

"""Allocation of regions within the engine's flat arrays, and descriptors of its ring buffers."""

from dataclasses import dataclass
from typing import NamedTuple

from hybridc.backends.event.plan.maps import FeatureMap, round_up

CACHE_LINE = 16  # in 4-byte elements


class Arena:
    """A bump allocator that assigns cache-line-aligned offsets within one array."""

    def __init__(self) -> None:
        self.size = 0

    def allocate(self, element_count: int) -> int:
        """Reserve `element_count` elements and return the offset of the first."""
        offset = self.size
        self.size += round_up(element_count, CACHE_LINE)
        return offset

    def allocate_map(self, feature_map: FeatureMap) -> int:
        """Reserve `feature_map` with its margins and return the offset of its index 0."""
        return self.allocate(feature_map.size_with_margins) + feature_map.front_margin


@dataclass(frozen=True)
class SpikeRing:
    """A ring buffer with one spike list per recent step.

    A list consists of its length followed by the indices. Values, if any, start `capacity` elements after the indices.
    `capacity` covers all neurons, so a list cannot overflow; pages that are never written use no physical memory.
    """

    offset: int
    capacity: int
    stride: int  # elements from one list to the next
    max_delay: int  # of the edges that read the ring
    slot_count: int
    has_values: bool


class GradientRing(NamedTuple):
    """A ring buffer with the gradient of a layer's drive for the current step and later steps."""

    offset: int  # of index 0 in the first slot
    stride: int
    slot_count: int

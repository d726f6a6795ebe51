"""Removal of sensor noise. The result depends neither on how a recording is chunked nor on the network's input."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from hybridc.data.transforms.cleaning.rate_rule import clean_by_rate
from hybridc.data.transforms.cleaning.structure_rule import clean_by_structure
from hybridc.spec.data import DataSpec

CleanRule = Literal["structure", "rate"] | None
"""A value of `data.clean_rule`, or None to keep all events."""
_RULES = {"structure": clean_by_structure, "rate": clean_by_rate}


def get_clean_rule(data: DataSpec) -> CleanRule:
    """Return the cleaning rule of the spec's `data` section, or None if cleaning is disabled."""
    return data.clean_rule if data.clean else None


class Cleaner:
    """Cleans one recording with `rule`, and counts the removed events."""

    def __init__(self, rule: CleanRule = "structure") -> None:
        self._rule = rule
        self.hot_pixels: set[int] = set()
        self.hot_event_count = self.burst_event_count = 0

    def clean(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the cleaned events of `chunks`, which are in time order. A yielded chunk may be empty."""
        if not self._rule:
            yield from chunks
            return
        for segment in _RULES[self._rule](filter(len, chunks)):
            self.hot_pixels.update(segment.hot_pixels)
            self.hot_event_count += segment.hot_event_count
            self.burst_event_count += segment.burst_event_count
            yield segment.events

    def describe_removals(self) -> list[str]:
        """Return one sentence for each kind of noise that was removed."""
        sentences = []
        if self.hot_event_count:
            sentences.append(f"Removed {self.hot_event_count:,} events of {len(self.hot_pixels):,} hot pixels.")
        if self.burst_event_count:
            sentences.append(f"Removed {self.burst_event_count:,} events in bursts. data.clean=false keeps them.")
        return sentences

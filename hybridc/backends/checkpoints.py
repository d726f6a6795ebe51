"""Binomial checkpointing: reverse iteration over the segments of a sequence with a bounded number of stored states."""

import math
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter


def iterate_checkpoints_reversed[State](
    segment_count: int,
    saved_states: Mapping[int, State],
    slot_count: int,
    advance_state: Callable[[State, int, int], State],
) -> Iterator[tuple[int, State]]:
    """Iterate over the segments from last to first, recomputing their initial states as needed.

    No segment is run more than r times if the saved states are at most comb(slot_count + r, r) segments apart.

    Args:
        segment_count: The number of segments.
        saved_states: The initial state of segment 0, and optionally of other segments.
        slot_count: The maximum number of recomputed states stored at a time, excluding the one being yielded.
        advance_state: `advance_state(state, start, stop)` runs segments `start` to `stop - 1` and returns a new state.

    Yields:
        The index of each segment and the state at its start.
    """
    stack: list[tuple[int, State]] = []
    for segment in reversed(range(segment_count)):
        if not stack:
            candidates = ((start, state) for start, state in saved_states.items() if start <= segment)
            stack.append(max(candidates, key=itemgetter(0)))
        while stack[-1][0] < segment:
            start, state = stack[-1]
            stop = start + _compute_checkpoint_distance(segment + 1 - start, slot_count + 1 - len(stack))
            stack.append((stop, advance_state(state, start, stop)))
        yield stack.pop()


def _compute_checkpoint_distance(segment_count: int, free_slot_count: int) -> int:
    """Return the distance to the next checkpoint, such that the remaining slots suffice for the segments after it."""
    if free_slot_count <= 0:
        return segment_count - 1
    replay_count = 1
    while math.comb(free_slot_count + replay_count, replay_count) < segment_count:
        replay_count += 1
    min_distance = math.comb(free_slot_count + replay_count - 2, free_slot_count) if replay_count > 1 else 1
    max_remaining = math.comb(free_slot_count - 1 + replay_count, replay_count)
    return min(segment_count - 1, max(min_distance, segment_count - max_remaining))

"""Tests for binomial checkpointing and for parallel execution."""

import math
import threading
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridc.backends.checkpoints import iterate_checkpoints_reversed
from hybridc.backends.event import threads


@given(st.integers(1, 400), st.integers(1, 10), st.sets(st.integers(0, 400), max_size=4))
def test_checkpointing_reverses_segments_with_bounded_states_and_replays(segment_count, slot_count, saved_segments):
    replay_counts, live_states = Counter(), set()

    def advance_state(state, start, stop):
        assert state == start
        replay_counts.update(range(start, stop))
        live_states.add(stop)
        assert len(live_states) <= slot_count + 1
        return stop

    saved_states, order = {segment: segment for segment in {0} | saved_segments}, []
    for segment, state in iterate_checkpoints_reversed(segment_count, saved_states, slot_count, advance_state):
        assert state == segment
        live_states.discard(segment)
        order.append(segment)
    assert order == list(reversed(range(segment_count)))
    max_replay_count = next(r for r in range(400) if math.comb(slot_count + r, r) >= segment_count)
    assert max(replay_counts.values(), default=0) <= max_replay_count


@pytest.mark.parametrize("use_openmp", [True, False])
def test_workers_run_concurrently_and_propagate_exceptions(use_openmp, monkeypatch):
    if not use_openmp:
        monkeypatch.setattr(threads, "_gomp_parallel", None)
    barrier, main_thread_id = threading.Barrier(3, timeout=30), threading.get_ident()

    def run_worker():
        barrier.wait()
        if threading.get_ident() != main_thread_id:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.run_on_threads(3, run_worker)

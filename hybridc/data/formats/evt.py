"""Decoders for Prophesee's EVT 2.0, 2.1 and 3.0 word streams.

Each decoder takes consecutive blocks of words and keeps the stream's state between them. As in Prophesee's decoders,
words before the first TIME_HIGH are skipped: their time is unknown.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from hybridc.data.events import make_events

TIME_HIGH = 8
# The word types of EVT 3.0. The events of a row that starts with OTHER_Y are discarded.
ADDR_Y, OTHER_Y, ADDR_X, VECT_BASE_X, VECT_12, VECT_8, TIME_LOW = range(7)
NO_ROW = OTHER_Y << 12
UNKNOWN = -1


def _skip_to_first_timestamp(blocks: Iterable[np.ndarray], type_shift: int) -> Iterator[np.ndarray]:
    """Yield the blocks from the first TIME_HIGH word on."""
    has_started = False
    for words in blocks:
        if has_started:
            yield words
        elif (is_high := words >> type_shift == TIME_HIGH).any():
            has_started = True
            yield words[is_high.argmax() :]


def _find_set_bits(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask index and the bit index of each set bit."""
    bit_positions = np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool))
    width = 8 * masks.itemsize
    return bit_positions // width, bit_positions & width - 1


def _forward_fill(values: np.ndarray, update_indices: np.ndarray, event_indices: np.ndarray) -> np.ndarray:
    """Return for each event the value of the last update before it. `values` starts with the initial value."""
    return values.repeat(np.diff(event_indices.searchsorted(update_indices), prepend=0, append=len(event_indices)))


def _decode_evt2_times(words: np.ndarray, time_high: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the indices of the event words, their high time bits, and the last TIME_HIGH value."""
    word_types = words >> 28
    event_indices, update_indices = np.flatnonzero(word_types < 2), np.flatnonzero(word_types == TIME_HIGH)
    time_highs = np.append(np.int64(time_high), words[update_indices] & 0xFFFFFFF)
    return event_indices, _forward_fill(time_highs << 6, update_indices, event_indices), int(time_highs[-1])


def decode_evt2(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield an `EVENTS` array for each of `blocks`, which are uint32 arrays of EVT 2.0 words."""
    time_high = 0
    for words in _skip_to_first_timestamp(blocks, 28):
        event_indices, t, time_high = _decode_evt2_times(words, time_high)
        words = words.take(event_indices)
        yield make_events(t + (words >> 22 & 0x3F), words >> 11 & 0x7FF, words & 0x7FF, words >> 28)


def decode_evt21(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield an `EVENTS` array for each of `blocks`, which are uint64 arrays of EVT 2.1 words.

    A word's upper half is as in EVT 2.0, and its lower half is a mask of the events among 32 pixels of a row.
    """
    time_high = 0
    for words in _skip_to_first_timestamp(blocks, 60):
        upper_words = (words >> 32).astype(np.uint32)
        event_indices, t, time_high = _decode_evt2_times(upper_words, time_high)
        word_indices, bit_indices = _find_set_bits(words.take(event_indices).astype("<u4"))
        upper_words = upper_words.take(event_indices.take(word_indices))
        yield make_events(
            t.take(word_indices) + (upper_words >> 22 & 0x3F),
            (upper_words >> 11 & 0x7FF) + bit_indices,
            upper_words & 0x7FF,
            upper_words >> 28,
        )


def decode_evt3(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield an `EVENTS` array for each of `blocks`, which are uint16 arrays of EVT 3.0 words.

    Each word either updates the state (time, row, or a vector's base column) or emits events with that state.
    """
    time, row, base = UNKNOWN, np.uint16(NO_ROW), UNKNOWN
    for words in filter(len, _skip_to_first_timestamp(blocks, 12)):
        word_types = (words >> 12).astype(np.uint8)
        is_single_event, is_row_word = word_types == ADDR_X, word_types <= OTHER_Y
        time_words = np.flatnonzero((word_types == TIME_LOW) | (word_types == TIME_HIGH))
        vector_words = np.flatnonzero((word_types >= VECT_BASE_X) & (word_types <= VECT_8))
        times = _decode_evt3_times(words.take(time_words).astype(np.int64), time)
        rows = np.append(row, words.compress(is_row_word))
        starts, masks, base = _decode_evt3_vectors(words.take(vector_words), base)
        time, row = times[-1], rows[-1]

        # Find the index of the word that emits each event. A stable sort merges the two sorted lists in one pass.
        vector_indices, bit_indices = _find_set_bits(masks)
        event_words = np.concatenate([np.flatnonzero(is_single_event), vector_words.take(vector_indices)])
        event_words.sort(kind="stable")
        columns = words.take(event_words)  # Bit 11 is the polarity.
        columns[np.flatnonzero(columns >> 12 != ADDR_X)] = starts.take(vector_indices) + bit_indices
        y = rows.take(is_row_word.astype(np.intp).cumsum().take(event_words))
        t = _forward_fill(times, time_words, event_words)
        events = make_events(t, columns & 0x7FF, y & 0x7FF, columns >> 11 & 1)
        yield events[y < NO_ROW] if y.max(initial=0) >= NO_ROW else events


def _decode_evt3_times(words: np.ndarray, time: int) -> np.ndarray:
    """Return the initial `time`, followed by the time after each of the time `words`."""
    values, is_high = words & 0xFFF, words >> 12 == TIME_HIGH
    time = int(values[0]) << 12 if time == UNKNOWN else time
    high_deltas = np.zeros_like(values)
    high_deltas[is_high] = np.diff(values[is_high], prepend=time >> 12 & 0xFFF)
    # A decrease by at least half of the counter's range is a wraparound, even if words were lost near it.
    high_deltas[high_deltas <= -0x800] += 0x1000
    # A new TIME_HIGH value resets the low bits. In between, take the running maximum: TIME_LOW may be out of order.
    tagged_lows = (high_deltas != 0).cumsum() << 12 | values * ~is_high
    time_lows = np.maximum.accumulate(np.append(np.int64(time & 0xFFF), tagged_lows)) & 0xFFF
    return np.append(np.int64(time >> 12), high_deltas).cumsum() << 12 | time_lows


def _decode_evt3_vectors(words: np.ndarray, base: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each word's first column and its mask (empty for a base word), and the next vector's base column."""
    word_types, values = words >> 12, words & 0xFFF
    is_base = word_types == VECT_BASE_X
    widths = np.where(word_types == VECT_12, 12, 8) * ~is_base
    cumulative_widths, base_counts = widths.cumsum(), is_base.cumsum()
    base_offsets = np.append(np.int64(base), (values - cumulative_widths).compress(is_base))
    ends = base_offsets.take(base_counts) + cumulative_widths
    has_base = (base_counts > 0) | (base != UNKNOWN)
    masks = (values & (1 << widths) - 1) * has_base
    next_base = int(ends[-1]) if has_base.any() else base
    return (ends - widths) & 0xFFF, masks.astype("<u2"), next_base

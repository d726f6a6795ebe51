"""A corrupt event cache is rebuilt or rejected; its contents are never returned."""

import numpy as np
import pytest

from hybridc.data.store import DecodedRecording, open_cached_store
from hybridc.errors import InputError
from support.event_files import make_random_events


@pytest.fixture
def recordings(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDC_CACHE", str(tmp_path))
    event_arrays = [make_random_events(count, seed=seed) for seed, count in enumerate([3, 5, 2])]
    return [DecodedRecording(str(index), events, None) for index, events in enumerate(event_arrays)]


def open_store(recordings):
    return open_cached_store("dataset", "selection", "state", lambda: recordings, "structure")


def read_contents(store):
    return [store.index.tobytes(), *(plane.tolist() for index in range(3) for plane in store.get_planes(index))]


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x40
    path.unlink()
    path.write_bytes(content)


def test_bit_flip_at_any_offset_rebuilds_cache(recordings, tmp_path, caplog):
    expected = read_contents(open_store(recordings))
    (path,) = tmp_path.glob("events/*.v*")
    original_content = path.read_bytes()
    for offset in [*range(0, len(original_content), 3), -1]:
        flip_bit(path, offset)
        caplog.clear()
        assert read_contents(open_store(recordings)) == expected
        assert path.read_bytes() == original_content and str(path) in caplog.text


def test_concurrent_readers_rebuild_cache_once(recordings, tmp_path, caplog):
    expected = read_contents(open_store(recordings))
    flip_bit(next(tmp_path.glob("events/*.v*")), 30)
    stores = [open_store(recordings), open_store(recordings)]
    assert not caplog.records, "opening a store must not read any recording"
    assert [read_contents(store) for store in stores] == [expected] * 2 and len(caplog.records) == 1


def test_corrupt_cache_with_changed_source_is_rejected(recordings, tmp_path):
    open_store(recordings)
    (path,) = tmp_path.glob("events/*.v*")
    flip_bit(path, 0)
    store = open_store(recordings)
    recordings[0] = DecodedRecording("0", np.delete(recordings[0].source, 1), None)
    with pytest.raises(InputError, match=f"{path.name}.*corrupt"):
        store.get_planes(0)

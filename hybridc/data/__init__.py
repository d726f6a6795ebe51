"""The sparse event pipeline: file readers, datasets, splits, caching, augmentation and batching."""

from hybridc.data.batching.batch import EventBatch
from hybridc.data.events import EVENTS
from hybridc.data.formats import open_recording, read_events
from hybridc.data.loading import Data, load_data
from hybridc.data.splits.split import Split

__all__ = ["EVENTS", "Data", "EventBatch", "Split", "load_data", "open_recording", "read_events"]

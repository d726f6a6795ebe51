"""Reader for ROS 1 and ROS 2 bags. rosbags reads the container; the messages are decoded here, vectorized."""

import itertools
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hybridc.data.events import CHUNK_EVENTS, EventFormatError, make_events
from hybridc.data.formats.base import Decoder, select_camera_path, translate_library_errors
from hybridc.data.formats.evt import decode_evt3
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import require_packages

EVENT_ARRAY_TYPES = re.compile(r"(dvs_msgs|dv_ros2?_msgs|prophesee_event_msgs)/msg/EventArray")
EVENT_PACKET_TYPES = re.compile(r"event_camera_msgs/msg/EventPacket|event_array_msgs/msg/EventArray")
ROS1_EVENT = np.dtype([("x", "<u2"), ("y", "<u2"), ("s", "<u4"), ("ns", "<u4"), ("p", "u1")])
# CDR aligns each field separately, so from the second event on, x directly follows the previous polarity.
CDR_EVENT = np.dtype(
    {
        "names": ["x", "y", "s", "ns", "p"],
        "formats": ["<u2", "<u2", "<u4", "<u4", "u1"],
        "offsets": [0, 2, 6, 10, 14],
        "itemsize": 16,
    }
)


class MessageReader:
    """Reads a message's fields in order, starting after those that all event messages share."""

    def __init__(self, content: bytes, *, is_cdr: bool) -> None:
        if is_cdr and content[1] != 1:
            raise EventFormatError("its messages are not in little-endian CDR", "Record or convert the bag on a PC.")
        self.is_cdr, self.content, self.position = is_cdr, memoryview(content)[4 * is_cdr :], 0
        # Skip the header: a sequence number (ROS 1 only), a two-word timestamp and a frame ID.
        for _ in range(2 if is_cdr else 3):
            self.read_integer("I")
        self.read_bytes()
        self.size = self.read_integer("I"), self.read_integer("I")

    def read_integer(self, code: str) -> int:
        """Read one integer with the `struct` format `code`."""
        width = struct.calcsize(code)
        self.position += (-self.position % width if self.is_cdr else 0) + width
        return struct.unpack_from(f"<{code}", self.content, self.position - width)[0]

    def read_bytes(self) -> bytes:
        """Read a length-prefixed byte sequence."""
        length = self.read_integer("I")
        self.position += length
        return struct.unpack_from(f"{length}s", self.content, self.position - length)[0]


def is_bag_directory(path: Path) -> bool:
    """Return whether `path` is the directory of a ROS 2 bag."""
    return (path / "metadata.yaml").is_file() and any(any(path.glob(f"*.{suffix}*")) for suffix in ("db3", "mcap"))


def open_bag(path: Path, options: ReaderOptions) -> Decoder:
    """Open the bag `path`. Of the reader `options`, `camera` selects the topic."""
    require_packages("reading ROS bags", "formats", "rosbags")
    from rosbags import rosbag1, rosbag2

    is_cdr = path.is_dir() or path.suffix.lower() != ".bag"
    format_name = "ROS 2 bag" if is_cdr else "ROS 1 bag"

    @contextmanager
    def open_reader() -> Iterator[Any]:
        with translate_library_errors(f"a {format_name}"), (rosbag2.Reader if is_cdr else rosbag1.Reader)(path) as bag:
            yield bag

    with open_reader() as bag:
        message_types = {connection.topic: connection.msgtype for connection in bag.connections}
    topics = [
        topic
        for topic, message_type in message_types.items()
        if EVENT_ARRAY_TYPES.fullmatch(message_type) or EVENT_PACKET_TYPES.fullmatch(message_type)
    ]
    topics = [topic for topic in topics if not topic.endswith("trigger")]
    if not topics:
        type_names = ", ".join(sorted(set(message_types.values())))[:300]
        cause = f"no topic contains events; the message types are {type_names or 'none'}"
        remedy = "Use EventPacket, or EventArray of dvs_msgs, dv_ros_msgs or prophesee_event_msgs."
        raise EventFormatError(cause, remedy)
    topic = select_camera_path(topics, options.camera)

    def iterate_messages() -> Iterator[MessageReader]:
        with open_reader() as bag:
            connections = [connection for connection in bag.connections if connection.topic == topic]
            for _, _, content in bag.messages(connections):
                yield MessageReader(content, is_cdr=is_cdr)

    def iterate_chunks() -> Iterator[np.ndarray]:
        with translate_library_errors(f"a {format_name}"):
            if EVENT_PACKET_TYPES.fullmatch(message_types[topic]):
                yield from decode_evt3(_concatenate_chunks(map(_read_evt3_words, iterate_messages())))
            else:
                for rows in _concatenate_chunks(map(_read_event_array, iterate_messages())):
                    t = rows["s"].astype(np.int64) * 1_000_000 + (rows["ns"] + 500) // 1000
                    yield make_events(t, rows["x"], rows["y"], rows["p"] != 0)

    sizes = [message.size for message in itertools.islice(iterate_messages(), 1) if all(message.size)]
    return Decoder(format_name, sizes[0] if sizes else None, iterate_chunks)


def _concatenate_chunks(arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Concatenate short message arrays, to amortize the per-call overhead of decoding."""
    content = bytearray()
    for array in arrays:
        content += array.view(np.uint8).data
        if len(content) >= CHUNK_EVENTS:
            yield np.frombuffer(content, array.dtype)
            content = bytearray()
    if content:
        yield np.frombuffer(content, array.dtype)


def _read_event_array(message: MessageReader) -> np.ndarray:
    event_count = message.read_integer("I")
    body = bytes(message.content[message.position :])
    if message.is_cdr:
        body = body[:4] + bytes(2) + body[4:] + bytes(1)  # Add the padding that the first and last events lack.
    dtype = CDR_EVENT if message.is_cdr else ROS1_EVENT
    if not 0 <= len(body) - event_count * dtype.itemsize < (8 if message.is_cdr else 1):
        raise EventFormatError(
            "a message is not an array of x, y, ts and polarity", "The bag is corrupt. Copy it again."
        )
    return np.frombuffer(body, dtype, event_count)


def _read_evt3_words(message: MessageReader) -> np.ndarray:
    message.read_integer("Q")  # Skip the sequence number.
    message.read_integer("Q")  # Skip the time base, which EVT 3 does not use.
    if (encoding := message.read_bytes().rstrip(b"\0")) != b"evt3" or message.read_integer("B"):
        cause = f"its packets are in the encoding {encoding[:40]!r}"
        raise EventFormatError(cause, "Only little-endian evt3 is supported. Convert the bag with event_camera_tools.")
    return np.frombuffer(message.read_bytes(), "<u2")

"""ROS 2 bag directories in a dataset. A bag is one recording, regardless of its number of storage files."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

BAG_METADATA_FILE = "metadata.yaml"
BAG_FILE_PATTERN = re.compile(r"metadata\.yaml|.+\.(db3|mcap)(\.zstd|-shm|-wal)?")


def merge_bag_files(root: Path, names: Iterable[str]) -> list[str]:
    """Return `names` with the files of each bag replaced by a single entry for the bag directory.

    Args:
        root: The dataset directory.
        names: POSIX file paths relative to `root`.
    """

    @cache
    def is_bag(directory: str) -> bool:
        path = root / directory / BAG_METADATA_FILE
        return path.is_file() and b"rosbag2_bagfile_information" in path.read_bytes()

    def get_recording_name(name: str) -> str:
        directory, _, file_name = name.rpartition("/")
        return directory if directory and BAG_FILE_PATTERN.fullmatch(file_name) and is_bag(directory) else name

    return list(dict.fromkeys(map(get_recording_name, names)))

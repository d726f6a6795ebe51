"""Grouping for N-CARS (Sironi et al. 2018), which uses class directories but whose samples are correlated."""

import re

from hybridc.data.datasets.catalog import Entry

FILE_NAME_PATTERN = re.compile(r"/obj_(\d+)_td\.dat$")
MAX_GROUP_SIZE = 100
MIN_GROUP_COUNT = 10
NCARS_GROUP_PREFIX = "run "


def group_ncars_files(entries: list[Entry]) -> list[Entry]:
    """Return `entries` with consecutively numbered N-CARS files of one class assigned to the same group.

    The files do not identify their source sequence, but consecutive files are as similar as crops of one scene. The
    autocorrelation of the cars' event density is 0.8 at a lag of 1 file, 0.5 at a lag of 20, and 0.2 at a lag of 100.

    Args:
        entries: The entries of one split. They are returned unchanged unless all have N-CARS file names.
    """
    numbers_by_class: dict[str, list[int]] = {}
    for entry in entries:
        if not (match := FILE_NAME_PATTERN.search(entry.name)):
            return entries
        numbers_by_class.setdefault(entry.label, []).append(int(match[1]))
    group_indices = {label: iter(_compute_group_indices(numbers)) for label, numbers in numbers_by_class.items()}
    return [
        entry._replace(group=f"{NCARS_GROUP_PREFIX}{next(group_indices[entry.label])} of {entry.label}")
        for entry in entries
    ]


def _compute_group_indices(file_numbers: list[int]) -> list[int]:
    min_number = min(file_numbers)
    group_size = min(MAX_GROUP_SIZE, (max(file_numbers) - min_number) // MIN_GROUP_COUNT + 1)
    return [(number - min_number) // group_size for number in file_numbers]

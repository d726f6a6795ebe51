"""Grouping of correlated recordings, which must be assigned to the same split.

Group names are hashed to select a split and are stored in manifests, so their format must not change.
"""

import re

from hybridc.data.datasets.catalog import Entry
from hybridc.data.datasets.ncars_groups import NCARS_GROUP_PREFIX
from hybridc.spec.data import BASIC_SUBJECT_PATTERN, SUBJECT_PATTERN, DataSpec

SUBJECT_PREFIX = "subject "
MIN_FRAME_GROUP_COUNT = 20
_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)(\d{1,18})(?: \(\d+\))?\D*")


def assign_groups(entries: list[Entry], data: DataSpec) -> list[Entry]:
    """Return `entries` with missing groups set to the subject in the path or, for frames, to a range of file numbers.

    Args:
        entries: The entries of one split.
        data: The `data` section of the spec.
    """
    split = data.split
    is_shuffled = split.draw == "shuffle"
    if split.by == "random":
        return entries
    if split.subject:
        pattern, grouped_entries = re.compile(split.subject), []
        for entry in entries:
            # Remove the class directory, so that a class such as person1 is not parsed as a subject.
            if data.extended_layouts:
                path = f"/{entry.name}".replace(f"/{entry.label}/", "/", 1)[1:]
            else:  # also matches the end of a directory name: the class 1 truncates user1/
                path = entry.name.replace(f"{entry.label}/", "", 1) if entry.label or is_shuffled else entry.name
            # A subject overrides a group inferred from N-CARS file numbers, except with data.split.draw: shuffle.
            has_inferred_group = not is_shuffled and (entry.group or "").startswith(NCARS_GROUP_PREFIX)
            if (entry.group is None or has_inferred_group) and (subject := match_subject(pattern, path)):
                entry = entry._replace(group=subject)
            grouped_entries.append(entry)
        entries = grouped_entries
    return entries if is_shuffled else _group_consecutive_frames(entries)


def match_subject(pattern: str | re.Pattern[str], text: str) -> str | None:
    """Return the group name of the subject in `text`, or None if there is no match.

    Args:
        pattern: Regular expression whose last matched capturing group, or else entire match, is the subject ID.
        text: A path or name to search.
    """
    match = re.search(pattern, text) if isinstance(pattern, str) else pattern.search(text)
    return SUBJECT_PREFIX + ((match[match.lastindex or 0] or "").lstrip("0") or "0") if match else None


def get_directory_subject(name: str, data: DataSpec) -> str:
    """Return the group name for a subject directory. Sessions such as user01_led and user01_lab map to one group.

    Args:
        name: The directory name.
        data: The `data` section of the spec.
    """
    if data.extended_layouts:
        pattern = data.split.subject or SUBJECT_PATTERN
        return match_subject(pattern, name) or match_subject(SUBJECT_PATTERN, name) or SUBJECT_PREFIX + name
    match = re.fullmatch(BASIC_SUBJECT_PATTERN, name)
    return SUBJECT_PREFIX + (str(int(match[1])) if match else name)


def _group_consecutive_frames(entries: list[Entry]) -> list[Entry]:
    """Group numbered single-window files by number range, since they are usually consecutive frames of few scenes."""
    matches = {
        entry.name: match
        for entry in entries
        if entry.is_frame and entry.group is None and (match := _NUMBERED_NAME_PATTERN.fullmatch(entry.name))
    }
    if not matches:
        return entries
    numbers_by_prefix: dict[str, list[int]] = {}
    for match in matches.values():
        numbers_by_prefix.setdefault(match[1], []).append(int(match[2]))
    # The group size is a power of two, so that adding files rarely changes it.
    total_range = sum(max(numbers) - min(numbers) + 1 for numbers in numbers_by_prefix.values())
    group_size = 1 << max(0, (total_range // MIN_FRAME_GROUP_COUNT).bit_length() - 1)
    if group_size == 1:
        return entries
    groups = {
        name: f"the run from {match[1]}{int(match[2]) // group_size * group_size}" for name, match in matches.items()
    }
    return [entry._replace(group=groups[entry.name]) if entry.name in groups else entry for entry in entries]

"""The layout with one directory per subject or session, in which the file names are the classes."""

import re
from collections import Counter
from pathlib import Path

from hybridc.data.datasets.catalog import Entry
from hybridc.data.datasets.files import strip_recording_suffixes
from hybridc.data.datasets.groups import get_directory_subject, match_subject
from hybridc.errors import Diagnostic, InputError, escape_control_characters
from hybridc.spec.data import SUBJECT_PATTERN, DataSpec

_DVS_GESTURE_SESSION_PATTERN = re.compile(r"user\d+_(fluorescent|fluorescent_led|lab|led|natural)")
_TRAILING_NUMBER_PATTERN = re.compile(r"(?<=[^\W\d_])\d+$|(?<=.)[ _-]\d+$")
_SEPARATORS = " _-"


def infer_file_name_classes(
    root: Path, entries_by_split: dict[str, list[Entry]], data: DataSpec
) -> dict[str, list[Entry]] | None:
    """Reinterpret the layout CLASS/RECORDING as SUBJECT/CLASS.ext if the directory names denote subjects.

    Args:
        root: The dataset directory, for error messages.
        entries_by_split: Entries whose labels are their directory names.
        data: The `data` section of the spec.

    Returns:
        The entries with their new labels and groups, or None if the directories are classes.

    Raises:
        InputError: If the directories are ambiguous, or are subjects whose file names define no classes.
    """
    entries = [entry for split_entries in entries_by_split.values() for entry in split_entries]
    directories = {entry.label for entry in entries}
    is_explicit = data.layout == "subjects"
    if not is_explicit and not all(re.search(SUBJECT_PATTERN, directory) for directory in directories):
        return None
    subjects = {directory: get_directory_subject(directory, data) for directory in directories}
    # In person1/user3_0.npy the subject is user3, so person1 is a class.
    inner_subjects = {(entry.label, match_subject(SUBJECT_PATTERN, _get_inner_path(entry))) for entry in entries}
    if not is_explicit and any(subject not in (None, subjects[directory]) for directory, subject in inner_subjects):
        return None
    classes = _find_shared_classes(entries)
    has_sessions = len(set(subjects.values())) < len(subjects)
    if classes is None and not (is_explicit or has_sessions):
        return None
    examples = ", ".join(sorted(directories)[:3])
    if classes is None:
        cause = f"directories {examples} are subjects, but have no class directories or file names in common"
        remedy = "Add a table with the columns file and label. If they are classes, set data.layout: classes."
        raise InputError(Diagnostic(cause, remedy, root))
    # Numbered files are usually repetitions, and then the directories are the classes, as in person identification.
    is_numbered = all(name[-1:].isdecimal() for name in classes.values())
    train_directories = {entry.label for entry in entries_by_split.get("train", entries)}
    has_held_out_subjects = not has_sessions and bool(directories - train_directories)
    is_dvs_gesture = all(map(_DVS_GESTURE_SESSION_PATTERN.fullmatch, directories))
    if is_numbered and not (is_explicit or has_held_out_subjects or is_dvs_gesture):
        cause = f"ambiguous layout: directories {examples} are named like subjects, and their files are numbered"
        remedy = "Set data.layout: subjects if the file names are the classes, or classes if the directories are."
        raise InputError(Diagnostic(cause, remedy, root))
    return {
        split: [
            Entry(entry.name, escape_control_characters(classes[entry.name]), subjects[entry.label])
            for entry in split_entries
        ]
        for split, split_entries in entries_by_split.items()
    }


def _get_inner_path(entry: Entry) -> str:
    """Return the path of `entry` relative to the directory named `entry.label`."""
    return f"/{entry.name}".partition(f"/{entry.label}/")[2]


def _find_shared_classes(entries: list[Entry]) -> dict[str, str] | None:
    """Return the class for each entry name: the file stem without the subject and, if possible, the repetition number.

    The result is None unless there are several classes, and the class of most entries occurs in several directories.
    """
    stems = {}
    for entry in entries:
        stem = strip_recording_suffixes(entry.name.rpartition("/")[2])
        stem = stem.removeprefix(entry.label) if stem.startswith(f"{entry.label}_") else stem
        stems[entry.name] = re.sub(SUBJECT_PATTERN, "", stem).strip(_SEPARATORS)
    min_directory_count = min(2, len({entry.label for entry in entries}))
    for classes in {name: _TRAILING_NUMBER_PATTERN.sub("", stem) for name, stem in stems.items()}, stems:
        directory_counts = Counter(name for name, _ in {(classes[entry.name], entry.label) for entry in entries})
        shared_count = sum(directory_counts[name] >= min_directory_count for name in classes.values())
        if len(directory_counts) > 1 and all(directory_counts) and 2 * shared_count > len(entries):
            return classes
    return None

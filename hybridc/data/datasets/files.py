"""The base class of directory-based catalogs, and the file naming conventions that all layouts have in common."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from hybridc.data.datasets.bags import BAG_FILE_PATTERN
from hybridc.data.datasets.catalog import SPLIT_ALIASES, Catalog, Entry
from hybridc.data.formats import READERS, Recording
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.store import DecodedRecording
from hybridc.errors import Diagnostic, InputError
from hybridc.spec.data import DataSpec

MAX_DIRECTORY_DEPTH = 8
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir", "~$")
AUXILIARY_FILE_PATTERN = re.compile(
    r"^(readme|licen[cs]e|notes?)\b[^.\d]*(\.(txt|rst|rtf|docx?|html?))?$"
    r"|\.(md|pdf|png|jpe?g|gif|mp4|avi|json|xml|ya?ml|db|ini|log|py|m|bias|tmp_index)$",
    re.IGNORECASE,
)
"""Matches files that are not recordings. Every other file must be readable, so that no sample is dropped silently."""
ROLE_SUFFIX_PATTERN = re.compile(r"(^|[_.-])(b?box(es)?|labels?|targets?|spans|td|cd|events)$", re.IGNORECASE)
"""Matches a stem suffix that describes the file's content. The remaining stem pairs a recording with its labels."""
_RECORDING_SUFFIX_PATTERN = re.compile(f"(?<=[^/])({'|'.join(map(re.escape, READERS))})+$", re.IGNORECASE)
_SPLIT_WORD_PATTERN = rf"(?<![a-z])({'|'.join(SPLIT_ALIASES)})(?: ?(?:set|data|split))?(?![a-z])"


class FileCatalog(Catalog):
    """A catalog whose entry names are POSIX paths relative to `root`.

    Args:
        root: The dataset directory.
        reader_options: Options for decoding the recordings.
        data: The `data` section of the spec, or None for its defaults. Its `layout`, `extended_layouts` and `split`
            determine how directories and columns are interpreted.
    """

    def __init__(self, root: Path, reader_options: ReaderOptions, data: DataSpec | None = None) -> None:
        check_dataset_directory(root)
        self.root = root.resolve()
        self.reader_options = reader_options
        self.data_spec = data or DataSpec()
        self.identity = f"{self.root} {reader_options}"
        self.class_names = []
        self.notes: list[str] = []
        self.label_files: set[str] = set()
        """Relative paths of the files that are used but are not recordings."""

    def read_recording(self, entry: Entry) -> DecodedRecording:
        recording = Recording.open(self.get_location(entry), self.reader_options)
        return DecodedRecording(recording.name, recording, recording.size)

    def get_fingerprint(self, entry: Entry) -> object:
        return get_file_fingerprint(self.get_location(entry))

    def get_location(self, entry: Entry) -> str:
        return f"{self.root}{os.sep}{entry.name}"

    def find_unused_files(self) -> dict[str, list[str]]:
        used_paths = {entry.name for entry in self.entries} | self.label_files
        paths_by_reason = defaultdict(list)
        for directory, subdirectories, file_names in os.walk(self.root, followlinks=True):
            components = Path(directory).relative_to(self.root).parts
            if "/".join(components) in used_paths:  # a bag directory
                file_names = [name for name in file_names if not BAG_FILE_PATTERN.fullmatch(name)]
            hidden_directories = [name for name in subdirectories if name.startswith(HIDDEN_PREFIXES)]
            is_too_deep = len(components) > MAX_DIRECTORY_DEPTH
            subdirectories[:] = [] if is_too_deep else sorted({*subdirectories} - {*hidden_directories})
            for name in sorted(file_names + hidden_directories):
                if (path := "/".join([*components, name])) not in used_paths:
                    paths_by_reason[_get_unused_reason(name)].append(path)
        return paths_by_reason


def _get_unused_reason(name: str) -> str:
    if name.startswith(HIDDEN_PREFIXES):
        return "hidden"
    return "not a recording" if AUXILIARY_FILE_PATTERN.search(name) else "not in any selected class or label file"


def check_dataset_directory(path: Path) -> None:
    """Raise InputError unless `path` is a directory.

    Args:
        path: The value of `data.path`.
    """
    if not path.is_dir():
        remedy = "Specify the dataset directory with --data or data.path."
        raise InputError(Diagnostic("no such directory", remedy, path))


def get_file_fingerprint(path: str | Path) -> tuple[object, ...]:
    """Return the size, mtime and ctime of a file. The ctime is included because copying tools preserve the mtime.

    Args:
        path: A file, or a bag directory, for which the fingerprints of its files are returned.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of 60,000 files doubles the time to open a dataset
    except OSError as error:
        raise InputError(Diagnostic(f"cannot open file: {error.strerror}", "Restore or remove it.", path)) from None
    if stat.S_ISDIR(status.st_mode):  # modifying the files of a bag does not update the directory's timestamps
        files = sorted(file for file in Path(path).iterdir() if file.suffix in (".db3", ".mcap", ".zstd", ".yaml"))
        return tuple(map(get_file_fingerprint, files))
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def iterate_files(directory: Path | str, prefix: str, max_depth: int = MAX_DIRECTORY_DEPTH) -> Iterator[str]:
    """Yield the POSIX paths of all files below `directory`, except hidden ones, in arbitrary order.

    Args:
        directory: The directory to scan recursively.
        prefix: Replaces `directory` at the start of each path.
        max_depth: Number of directory levels to scan.

    Raises:
        InputError: If directories are nested deeper than `max_depth`.
    """
    if not max_depth:
        cause = f"directories are nested more than {MAX_DIRECTORY_DEPTH} levels deep"
        raise InputError(Diagnostic(cause, "Flatten them, and check for symbolic link cycles.", directory))
    with os.scandir(directory) as scanner:
        items = [item for item in scanner if not item.name.startswith(HIDDEN_PREFIXES)]
    for item in items:
        if item.is_dir():
            yield from iterate_files(item.path, f"{prefix}/{item.name}", max_depth - 1)
        else:
            yield f"{prefix}/{item.name}"


def strip_recording_suffixes(name: str) -> str:
    """Return `name` without the extensions of recording formats.

    Args:
        name: A file name or POSIX path. A converted file may have two extensions, as in .dat.h5.
    """
    return _RECORDING_SUFFIX_PATTERN.sub("", name)


def parse_split_name(name: str, *, at_end: bool = False) -> str | None:
    """Return "train", "validation" or "test" if `name` contains exactly one of them or an alias, and None otherwise.

    Args:
        name: A directory name, file stem or table cell, such as `Train`, `test_set`, `val2017` or `gesturesTest`.
        at_end: Accept only digits or a single letter after the split word, which excludes names such as `test_day`.
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-_]", " ", name).lower()
    splits = {SPLIT_ALIASES[word] for word in re.findall(_SPLIT_WORD_PATTERN, words)}
    if len(splits) != 1 or (at_end and not re.search(rf"{_SPLIT_WORD_PATTERN} ?(\d*|[a-z])$", words)):
        return None
    return splits.pop()

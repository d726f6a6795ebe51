"""N-MNIST (Orchard et al. 2015), which is downloaded once and read from its two zip archives without extraction."""

import os
import re
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from hybridc.data.datasets.builtin.download import DownloadError, download_file
from hybridc.data.datasets.catalog import Catalog, Entry
from hybridc.data.datasets.class_directories import ClassDirectoryCatalog
from hybridc.data.datasets.files import get_file_fingerprint
from hybridc.data.events import Progress, attach_file_context
from hybridc.data.formats import Recording
from hybridc.data.formats.nmnist import open_bytes
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.store import DecodedRecording
from hybridc.errors import Diagnostic, HybridcError, InputError
from hybridc.files import get_cache_directory


class _RemoteArchive(NamedTuple):
    file_id: str
    md5: str


URL_TEMPLATE = "https://data.mendeley.com/public-files/datasets/468j46mzdv/files/{}/file_downloaded"
ARCHIVES = {
    "train": _RemoteArchive("39c25547-014b-4137-a934-9d29fa53c7a0", "20959b8e626244a1b502305a9e6e2031"),
    "test": _RemoteArchive("05a4d654-7e03-4c15-bdfa-9bb2bcbea494", "69ca8762b2fe404d9b9bad1103e97832"),
}
MEMBER_PATTERN = re.compile(r"(?:^|/)(\d)/[^./][^/]*\.bin$")
MAX_MEMBER_BYTES = 1 << 26


def open_cached_nmnist(progress: Progress | None) -> Catalog:
    """Return the catalog of N-MNIST in the cache directory, after downloading any missing archive.

    Args:
        progress: Callback for download progress.
    """
    directory = get_cache_directory("nmnist")
    if _is_extracted(directory):
        return ClassDirectoryCatalog(directory, ReaderOptions())
    if not has_nmnist_archives(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "download.lock"):
            for split in ARCHIVES:
                if _find_archive(directory, split) is None:
                    _download_archive(directory, split, progress)
    return NmnistArchiveCatalog(directory)


def has_nmnist_archives(directory: Path) -> bool:
    """Return whether a directory contains train.zip and test.zip, but not their extracted contents.

    Args:
        directory: The directory to check. File names are matched case-insensitively.
    """
    return all(_find_archive(directory, split) for split in ARCHIVES) and not _is_extracted(directory)


def _is_extracted(directory: Path) -> bool:
    return set(ARCHIVES) <= {path.name.lower() for path in directory.glob("*") if path.is_dir()}


def _find_archive(directory: Path, split: str) -> Path | None:
    return next((path for path in directory.glob("*") if path.name.lower() == f"{split}.zip"), None)


def _get_archive_url(split: str) -> str:
    mirror = os.environ.get("HYBRIDC_NMNIST_MIRROR")
    return f"{mirror.rstrip('/')}/{split}.zip" if mirror else URL_TEMPLATE.format(ARCHIVES[split].file_id)


def _download_archive(directory: Path, split: str, progress: Progress | None) -> None:
    md5 = os.environ.get(f"HYBRIDC_NMNIST_{split.upper()}_MD5", ARCHIVES[split].md5)
    try:
        download_file(_get_archive_url(split), md5, directory / f"{split}.zip", progress)
    except DownloadError as error:
        instructions = "".join(f"\n    {_get_archive_url(name)} as {directory / f'{name}.zip'}" for name in ARCHIVES)
        raise HybridcError(
            f"could not download N-MNIST's {split}.zip: {error}\n  Retry, or download manually:{instructions}\n"
            "  Alternatively, set --data to a directory with both archives, or with the extracted Train and Test."
        ) from None


class NmnistArchiveCatalog(Catalog):
    """A catalog with one entry per archive member, named "ARCHIVE/MEMBER".

    Args:
        directory: The directory that contains train.zip and test.zip.
    """

    def __init__(self, directory: Path) -> None:
        self.identity, self.class_names = str(directory.resolve()), list("0123456789")
        self.entries_by_split = {}
        self._directory = directory
        self._archives: dict[str, zipfile.ZipFile] = {}
        self._fingerprints = {}
        for split in ARCHIVES:
            path = _find_archive(directory, split)
            assert path is not None
            try:
                archive = self._archives[path.name] = zipfile.ZipFile(path)
            except zipfile.BadZipFile:
                raise _make_archive_error(path, "the file is empty, truncated, or not a zip file") from None
            self._fingerprints[path.name] = get_file_fingerprint(path)
            matches = filter(None, map(MEMBER_PATTERN.search, sorted(archive.namelist())))
            self.entries_by_split[split] = [Entry(f"{path.name}/{match.string}", match[1]) for match in matches]
            if not self.entries_by_split[split]:
                raise _make_archive_error(path, "found no recordings such as 0/00002.bin")

    def read_recording(self, entry: Entry) -> DecodedRecording:
        archive_name, _, member = entry.name.partition("/")
        archive = self._archives[archive_name]
        if archive.getinfo(member).file_size > MAX_MEMBER_BYTES:
            reason = f"{member} is larger than {MAX_MEMBER_BYTES >> 20} MiB"
            raise _make_archive_error(self._directory / archive_name, reason)
        try:
            content = archive.read(member)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise _make_archive_error(self._directory / archive_name, str(error)) from None
        location = self.get_location(entry)
        with attach_file_context(location):
            return DecodedRecording(location, Recording(location, open_bytes(content)), None)

    def get_fingerprint(self, entry: Entry) -> object:
        return self._fingerprints[entry.name.partition("/")[0]]

    def get_location(self, entry: Entry) -> str:
        return f"{self.identity}{os.sep}{entry.name}"


def _make_archive_error(path: Path, reason: str) -> InputError:
    remedy = "Download it again. Archives of other datasets must be extracted."
    return InputError(Diagnostic(f"invalid N-MNIST archive: {reason}", remedy, path))

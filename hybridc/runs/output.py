"""Selection and locking of the output directory of a training or sweep, so that no result is overwritten."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hybridc.errors import Diagnostic, InputError

DEFAULT_PARENT_DIRECTORY = Path("runs")


def get_default_output_directory(name: str, *, resume: bool) -> Path:
    """Return the next unused directory of runs/NAME, runs/NAME-2, ...

    Args:
        name: The name of the spec or sweep. Characters other than letters, digits and `-` become `_`.
        resume: Return the last non-empty directory of that sequence instead, or runs/NAME if there is none.
    """
    stem = re.sub(r"[^\w-]+", "_", name).strip("_")[:60] or "run"
    directories = {
        int(match[1] or 1): directory
        for directory in DEFAULT_PARENT_DIRECTORY.glob(f"{stem}*")
        if (match := re.fullmatch(rf"{stem}(?:-([0-9]+))?", directory.name))
    }
    if resume and (used_indices := [index for index, directory in directories.items() if _has_files(directory)]):
        return directories[max(used_indices)]
    index = 1 if resume else max(directories, default=0) + 1
    return DEFAULT_PARENT_DIRECTORY / (stem if index == 1 else f"{stem}-{index}")


def _has_files(directory: Path) -> bool:
    """Return whether `directory` contains an entry that is not hidden."""
    return directory.is_dir() and any(not path.name.startswith(".") for path in directory.iterdir())


@contextmanager
def lock_output_directory(directory: Path, marker_name: str, *, resume: bool | None) -> Iterator[bool]:
    """Create `directory` and lock it against other processes.

    Args:
        directory: The output directory.
        marker_name: The name of the file whose presence indicates existing results.
        resume: Whether existing results are resumed; None for an operation that cannot be resumed.

    Yields:
        Whether the directory contains results to resume.

    Raises:
        InputError: If the directory is locked, or contains files that would be overwritten.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        cause = "another process is writing to this directory"
        raise InputError(Diagnostic(cause, "Wait until it exits, or change --out.", directory)) from None
    try:
        has_results = (directory / marker_name).exists()
        if has_results and not resume:
            remedy = (
                "Specify another directory with --out."
                if resume is None
                else "Add --resume to continue, or specify another directory with --out."
            )
            raise InputError(Diagnostic("the output directory already contains results", remedy, directory))
        if not has_results and _has_files(directory):
            remedy = "Specify a new or empty directory with --out."
            raise InputError(Diagnostic("the output directory contains other files", remedy, directory))
        yield has_results
    finally:
        lock.release()

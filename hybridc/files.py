"""The cache location and atomic file writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def get_cache_directory(name: str) -> Path:
    """Return a subdirectory of `HYBRIDC_CACHE` or, if that is unset, of the user's cache. It may not exist yet.

    Args:
        name: The subdirectory's name.
    """
    return Path(os.environ.get("HYBRIDC_CACHE") or platformdirs.user_cache_dir("hybridc")) / name


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds.

    Args:
        path: The destination file. Its parent directories are created.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)

"""Verification and loading of the zip archives that `torch.save` writes."""

import io
import zipfile
from pathlib import Path

from hybridc.migrations import Record
from hybridc.runs import stored

_DIRECTORY_ATTRIBUTE = 0x10
_CORRUPT_ARCHIVE_REASON = "the archive is corrupt, or contains objects other than tensors"


def verify_archive(content: bytes, path: Path) -> None:
    """Check the CRC of each member of a `torch.save` archive, which `torch.load` ignores.

    Args:
        content: The archive.
        path: The file, for the error message.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # torch.load returns uninitialized memory for a member that is flagged as a directory.
            directory_members = (
                item.filename for item in archive.infolist() if item.external_attr & _DIRECTORY_ATTRIBUTE
            )
            corrupt_member = archive.testzip() or next(directory_members, None)
    except Exception:  # zipfile raises many exception types for a corrupt header.
        raise stored.make_corrupt_file_error(path, _CORRUPT_ARCHIVE_REASON) from None
    if corrupt_member is not None:
        reason = f"the archive is corrupt: the zip member {corrupt_member} fails its integrity check"
        raise stored.make_corrupt_file_error(path, reason)


def load_tensors(content: bytes, path: Path) -> Record:
    """Verify and deserialize the `content` of the file `path`, without executing code from it."""
    import torch

    verify_archive(content, path)
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # The unpickler raises many exception types.
        raise stored.make_corrupt_file_error(path, _CORRUPT_ARCHIVE_REASON) from None

"""File download with checksum verification and progress reporting."""

from contextlib import ExitStack
from pathlib import Path

from hybridc.data.events import Progress

TIMEOUT_S = 30
CHUNK_BYTES = 1 << 20
MAX_DOWNLOAD_BYTES = 1 << 32


class DownloadError(Exception):
    """A download failed, or the downloaded file has an incorrect checksum."""


class _ProgressAdapter:
    """Implements the tqdm methods that pooch calls, on top of a `Progress` callback, and enforces the size limit."""

    def __init__(self, file_name: str, progress: Progress | None) -> None:
        self.total = 0
        """The Content-Length in bytes, or 0 if it is unknown. pooch sets it."""
        self._activity = f"Downloading {file_name}"
        self._progress = progress
        self._byte_count = 0

    def update(self, byte_count: int) -> None:
        self._byte_count += byte_count
        if self._byte_count > MAX_DOWNLOAD_BYTES:
            raise DownloadError(f"the response exceeds the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
        if self._progress and self._byte_count:
            # pooch reports a full chunk even if the last one is shorter.
            total = self.total or self._byte_count
            self._progress(self._activity, min(self._byte_count, total), total)

    def reset(self) -> None:
        self._byte_count = 0

    def close(self) -> None:
        pass


def download_file(url: str, md5: str, path: Path, progress: Progress | None) -> None:
    """Download a file. It is created only if its checksum matches.

    Args:
        url: An HTTP or HTTPS URL.
        md5: The expected MD5 checksum, in hexadecimal.
        path: The output file.
        progress: Callback for the number of bytes received.

    Raises:
        DownloadError: If the transfer fails or the checksum differs.
    """
    import pooch
    from requests.exceptions import ChunkedEncodingError

    cleanup = ExitStack()
    downloader = pooch.HTTPDownloader(
        progressbar=_ProgressAdapter(path.name, progress),
        chunk_size=CHUNK_BYTES,
        timeout=TIMEOUT_S,
        headers={"User-Agent": "hybridc", "Accept-Encoding": "identity"},
        hooks={"response": lambda response, **_: cleanup.enter_context(response)},  # pooch does not close responses
    )
    with cleanup:
        logger = pooch.get_logger()
        cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel("WARNING")  # INFO messages on stderr would interleave with the progress bar
        try:
            pooch.retrieve(url, f"md5:{md5}", path.name, path.parent, downloader=downloader)
        except ChunkedEncodingError:
            raise DownloadError("the connection ended before the transfer was complete") from None
        except OSError as error:  # includes all other exceptions of requests
            raise DownloadError(str(error)) from None
        except ValueError as error:
            raise DownloadError(f"checksum verification failed: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # pooch uses mode 0600, but a cache may have several users

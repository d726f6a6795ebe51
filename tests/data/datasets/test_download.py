"""Tests of the N-MNIST download, against a loopback server."""

import io
import zipfile

import pytest

from hybridc.data import load_data
from hybridc.data.datasets.builtin import download
from hybridc.errors import HybridcError
from support.event_files import make_data_spec
from support.nmnist_server import serve_nmnist

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "html": lambda content: b"<html>Please sign in</html>",
    "zeroed": lambda content: content[:200] + bytes(50) + content[250:],
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serve_nmnist(tmp_path, per_class=3) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def download_directory(tmp_path):
    (tmp_path / "cache" / "nmnist").mkdir(parents=True)
    return tmp_path / "cache" / "nmnist"


def get_split_sizes(progress=None, **data_fields):
    data = load_data(make_data_spec((34, 34), classes=10, dataset="nmnist", **data_fields), progress=progress)
    return len(data.train), len(data.validation), len(data.test)


def test_download_runs_once_and_reports_progress(server):
    progress_reports = []
    assert get_split_sizes(lambda *report: progress_reports.append(report)) == get_split_sizes() == (20, 10, 10)
    assert server.requests == ["/train.zip", "/test.zip"]
    assert ("Downloading train.zip", *[len(server.files["/train.zip"])] * 2) in progress_reports


@pytest.mark.parametrize("failure", [*CORRUPTIONS, "missing", "disconnected"])
def test_failed_download_reports_target_path_and_can_be_retried(server, download_directory, failure):
    valid_content = server.files.pop("/train.zip")
    if failure != "missing":
        server.files["/train.zip"] = CORRUPTIONS.get(failure, CORRUPTIONS["truncated"])(valid_content)
    server.missing_byte_count = 9 * (failure == "disconnected")
    message = {"missing": "404", "disconnected": "connection ended"}.get(failure, "checksum")
    with pytest.raises(HybridcError, match=message) as error:
        get_split_sizes()
    assert str(download_directory / "train.zip") in str(error.value)
    assert not list(download_directory.glob("*.zip"))
    server.files["/train.zip"], server.missing_byte_count = valid_content, 0
    assert get_split_sizes() == (20, 10, 10)


def test_oversized_download_is_rejected(server, download_directory, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 100)
    with pytest.raises(HybridcError, match="exceeds the limit of 100 bytes"):
        get_split_sizes()
    assert {path.name for path in download_directory.iterdir()} <= {"download.lock"}


@pytest.mark.parametrize("is_extracted", [False, True])
@pytest.mark.parametrize("has_data_path", [False, True])
def test_manually_provided_files_need_no_network(server, download_directory, tmp_path, is_extracted, has_data_path):
    directory = tmp_path / "custom" if has_data_path else download_directory
    directory.mkdir(exist_ok=True)
    for name, content in server.files.items():
        if is_extracted:
            zipfile.ZipFile(io.BytesIO(content)).extractall(directory)
        else:
            (directory / name[1:].capitalize()).write_bytes(content)
    assert get_split_sizes(path=directory if has_data_path else None) == (20, 10, 10)
    assert not server.requests


@pytest.mark.parametrize("failure", CORRUPTIONS)
def test_corrupt_manually_provided_archive_is_rejected(server, download_directory, failure):
    (download_directory / "train.zip").write_bytes(CORRUPTIONS[failure](server.files["/train.zip"]))
    with pytest.raises(HybridcError, match=r"train\.zip: invalid N-MNIST archive"):
        get_split_sizes()

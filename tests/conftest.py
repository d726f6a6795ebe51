"""Test ordering, markers and the fixtures that all tests share."""

import os
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from hybridc.cli import main
from support.paths import REPOSITORY_ROOT

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # As in the CLI. It must be set before torch is imported.
if "PYTEST_XDIST_WORKER" in os.environ:  # Each xdist worker gets one core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# A background job ignores SIGINT, and its child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# These fixtures start the CLI or Chromium, read real recordings, or run kernels under Triton's interpreter.
SLOW_FIXTURES = {"cli", "ask", "real_data", "interpreted_bfloat16"}
SLOWEST_FILES = {"test_on_ray.py", "test_triton.py", "test_contract.py", "test_tutorials.py"}


@pytest.hookimpl(tryfirst=True)  # Markers must be added before -m filters the items.
def pytest_collection_modifyitems(items):
    # Schedule the slowest files first, to balance the xdist workers.
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HYBRIDC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def root():
    return REPOSITORY_ROOT


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("HYBRIDC_TEST_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("real recordings are not available; set HYBRIDC_TEST_DATA to their directory")
    return directory


def run_in_process(arguments, working_directory):
    """Call the CLI entry point in this process, which avoids importing torch again (about three seconds)."""
    with (
        CliRunner().isolation() as streams,
        chdir(working_directory),
        patch.object(sys, "argv", ["hybridc", *arguments]),
    ):
        with pytest.raises(SystemExit) as exit_info:
            main()
        sys.stdout.flush()
        sys.stderr.flush()
        stdout, stderr = (stream.getvalue().decode() for stream in streams[:2])
    return subprocess.CompletedProcess(arguments, exit_info.value.code or 0, stdout, stderr)


@pytest.fixture(scope="session")
def cli():
    """A function that runs the CLI. It starts a subprocess only for `options`, plug-in files and sweeps."""

    def run_command(*arguments, ok=True, cwd=".", **options):
        arguments = list(map(str, arguments))
        if options or arguments[0] in ("--plugin", "sweep"):
            command = [sys.executable, "-m", "hybridc", *arguments]
            result = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=cwd, **options)
        else:
            result = run_in_process(arguments, cwd)
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode == 0) == ok, result.stdout + result.stderr
        return result

    return run_command

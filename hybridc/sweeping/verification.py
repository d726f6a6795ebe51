"""Verification of the stored files that a sweep depends on, before it writes anything."""

from pathlib import Path

from hybridc.runs import Run, stored
from hybridc.runs.run import ORIGIN_FILE
from hybridc.runs.source import get_source_paths
from hybridc.spec import Spec
from hybridc.sweeping.results.directory import JOURNAL_FILE, TEST_SCORE_FILE
from hybridc.sweeping.search.study import Study


def verify_sweep_files(base: Spec, output_directory: Path) -> None:
    """Raise an InputError if a stored file is corrupt.

    Args:
        base: The sweep's base spec, whose source runs are verified.
        output_directory: The sweep directory, whose journal, runs and test scores are verified.
    """
    journal = output_directory / JOURNAL_FILE
    if journal.is_file() and b"\n" in journal.read_bytes():
        Study.read_trials(journal)
    run_directories = [path.parent for path in output_directory.rglob(ORIGIN_FILE)]
    for directory in [*get_source_paths(base), *sorted(run_directories)]:
        Run(directory).verify_files()
    for path in output_directory.rglob(TEST_SCORE_FILE):
        stored.read_json(path)

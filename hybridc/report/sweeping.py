"""The public `hybridc.sweep` function, which runs a sweep and writes its HTML report."""

from collections.abc import Mapping
from os import PathLike

from hybridc.data.events import Progress
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.sweeping import run_sweep
from hybridc.sweeping.config.load import SweepSource
from hybridc.sweeping.results.directory import REPORT_FILE, Results
from hybridc.sweeping.search.controller import ResultsCallback


def sweep(
    file: SweepSource,
    data: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    *,
    overrides: Mapping[str, YamlValue] | None = None,
    resume: bool = False,
    address: str | None = None,
    progress: Progress | None = None,
    on_change: ResultsCallback | None = None,
) -> Results:
    """Search the space of a sweep file, and write trials.csv, best.yaml and report.html.

    Args:
        file: The path of a sweep file, or its parsed content.
        data: The dataset directory, which replaces `data.path`.
        out: The output directory. Default: a directory under runs/.
        overrides: Values of sweep or spec fields, by dotted path.
        resume: Whether to continue the sweep in `out`.
        address: The address of a Ray cluster. Default: start a local Ray instance.
        progress: Receives the progress of data loading and of scoring.
        on_change: Called whenever a trial is added or updated.

    Returns:
        The results, with the output directory's `path`, all `trials`, the Pareto `front`, and the `finalists`.
    """
    return run_sweep(
        file,
        data,
        out,
        overrides=overrides,
        resume=resume,
        address=address,
        progress=progress,
        on_change=on_change,
        on_end=_write_report,
    )


def _write_report(results: Results) -> None:
    from hybridc.report.html.sweep_page import write_sweep_page

    write_sweep_page(results, results.path / REPORT_FILE)

"""The entry points that run or resume a sweep, and that read its results."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

from hybridc.data import load_data
from hybridc.data.events import Progress
from hybridc.errors import Diagnostic, HybridcError, InputError
from hybridc.graph import load_spec
from hybridc.migrations import migrate_sweep_definition
from hybridc.runs import get_default_output_directory, lock_output_directory, stored
from hybridc.runs.resume import restore_uncorrected_values
from hybridc.runs.source import compute_split_digest
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.sweeping.config.load import Sweep, SweepDefinition, SweepSource, load_sweep
from hybridc.sweeping.execution.cluster import open_ray_session
from hybridc.sweeping.results.directory import (
    DEFINITION_FILE,
    JOURNAL_FILE,
    SOURCE_RUN_DIRECTORY,
    TEST_SCORE_FILE,
    Results,
)
from hybridc.sweeping.search.controller import ResultsCallback, SearchController
from hybridc.sweeping.search.prevalidation import CandidateValidator
from hybridc.sweeping.search.study import Study
from hybridc.sweeping.verification import verify_sweep_files

MUTABLE_FIELDS = (
    "name",
    "base.data.path",
    "sweep.resources",
    "sweep.search.trials",
    "sweep.search.minutes",
    "sweep.search.trial_minutes",
    "sweep.search.test_finalists",
)
"""The paths in a `SweepDefinition` that may change when a sweep is resumed."""


def run_sweep(
    file: SweepSource,
    data: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    *,
    overrides: Mapping[str, YamlValue] | None = None,
    resume: bool = False,
    address: str | None = None,
    progress: Progress | None = None,
    on_change: ResultsCallback | None = None,
    on_end: ResultsCallback | None = None,
) -> Results:
    """Run the search, retrain the finalists, and score them on the test split.

    Args:
        file: The path of a sweep file, or its parsed content.
        data: The dataset directory, which replaces `data.path`.
        out: The output directory. Default: a directory under runs/.
        overrides: Values of sweep or spec fields, by dotted path.
        resume: Whether to continue the sweep in `out`.
        address: The address of a Ray cluster. Default: start a local Ray instance.
        progress: Receives the progress of data loading and of scoring.
        on_change: Called whenever a trial is added or updated.
        on_end: Called after the final tables are written, also after an interruption.

    Raises:
        InputError: If the sweep is invalid, differs from the resumed one, or has no complete trial.
    """
    if resume:
        if out is None:
            name = load_sweep_with_data(file, data, overrides).name if isinstance(file, Mapping) else Path(file).stem
            out = get_default_output_directory(f"sweep-{name}", resume=True)
        directory = Path(out)
        sweep = _load_resumed_sweep(file, data, overrides, directory)
    else:
        sweep = load_sweep_with_data(file, data, overrides)
        directory = get_default_output_directory(f"sweep-{sweep.name}", resume=False) if out is None else Path(out)
    CandidateValidator(sweep).validate_space()
    with lock_output_directory(directory, DEFINITION_FILE, resume=resume) as is_resumed:
        verify_sweep_files(sweep.base, directory)
        definition = sweep.to_dict()
        # This downloads and decodes the data once, so that the trials read it from the cache.
        definition["split_digest"] = compute_split_digest(load_data(sweep.base, None, progress))
        if is_resumed:
            _validate_definition_unchanged(directory, definition)
        stored.write_json(directory / DEFINITION_FILE, definition)
        search = SearchController(_ensure_source_run(sweep, directory, progress), directory, on_change)
        try:
            if search.prefetch_trial():
                with open_ray_session(address, sweep.base.train.device) as temporary_directory:
                    from hybridc.sweeping.execution.ray_tune import run_on_ray_tune

                    run_on_ray_tune(search, temporary_directory)
            if sweep.config.search.test_finalists:
                _score_finalists(search.results, progress)
        finally:
            search.results.write_tables()
            if on_end:
                on_end(search.results)
    if not search.results.best:
        raise _make_no_complete_trial_error(search.results)
    return search.results


def load_sweep_with_data(
    file: SweepSource, data: object, overrides: Mapping[str, YamlValue] | None, *, prune: bool = True
) -> Sweep:
    """Load a sweep as `load_sweep` does, with an optional dataset path.

    Args:
        file: The path of a sweep file, or its parsed content.
        data: The dataset directory, or None to keep `data.path`. In-memory samples are rejected.
        overrides: Values of sweep or spec fields, by dotted path.
        prune: Whether to remove the cases that `overrides` leave empty from the space.
    """
    if not isinstance(data, str | PathLike | None):
        raise HybridcError(
            f"data must be a path, got {type(data).__name__}: a sweep's workers read their data from files. "
            "Save the samples, and pass their directory."
        )
    return load_sweep(file, {**(overrides or {}), **({} if data is None else {"data.path": str(data)})}, prune=prune)


def open_results(directory: Path) -> Results:
    """Read the results in a sweep `directory`. Nothing is written, so the sweep may still be running."""
    results = Results(_read_stored_sweep(directory), directory)
    for trial in Study.read_trials(directory / JOURNAL_FILE):
        results.add_trial(trial)
    return results


def _load_resumed_sweep(
    file: SweepSource, data: object, overrides: Mapping[str, YamlValue] | None, directory: Path
) -> Sweep:
    """Load `file` with the defaults that the sweep in `directory` was started with."""
    if not (directory / DEFINITION_FILE).is_file():
        return load_sweep_with_data(file, data, overrides)
    stored_sweep = _read_stored_sweep(directory)
    versions = {"version": stored_sweep.config.version, "set.version": stored_sweep.base.version}
    sweep = load_sweep_with_data(file, data, {**versions, **(overrides or {})}, prune=stored_sweep.pruned)
    return replace(sweep, base=restore_uncorrected_values(sweep.base, stored_sweep.base))


def _read_stored_sweep(directory: Path) -> Sweep:
    path = directory / DEFINITION_FILE
    try:
        return Sweep.from_dict(migrate_sweep_definition(stored.read_versioned_json(path)))
    except (KeyError, TypeError, ValueError):
        raise stored.make_corrupt_file_error(path, "fields are missing or invalid") from None


def _ensure_source_run(sweep: Sweep, directory: Path, progress: Progress | None) -> Sweep:
    """Train the source network of a conversion sweep that has no `convert.run`, and return a sweep that uses it."""
    if not sweep.base.convert or sweep.base.convert.run:
        return sweep
    from hybridc.training import train

    source_spec = sweep.base.model_copy(update={"convert": None})
    run = train(source_spec, out=directory / SOURCE_RUN_DIRECTORY, resume=True, progress=progress)
    return replace(sweep, base=load_spec(sweep.base, {"convert.run": str(run.path)}))


def _validate_definition_unchanged(directory: Path, definition: SweepDefinition) -> None:
    """Raise an InputError if `definition` differs from the stored one outside `MUTABLE_FIELDS`."""
    # Loading the stored sweep fills in the fields that were added to the format after it was written.
    stored_definition = stored.read_json(directory / DEFINITION_FILE)
    stored_definition.update(_read_stored_sweep(directory).to_dict())
    diagnostics = []
    for path, stored_value, new_value in stored.iterate_differences(stored_definition, definition):
        if path == "sweep.search.finalists" and stored_value is None:
            continue
        if not path.startswith(MUTABLE_FIELDS):
            field = path.removeprefix("sweep.").removeprefix("base.")
            difference = "different data" if path == "split_digest" else f"{field} = {stored_value}, not {new_value}"
            remedy = "Restore the original setting, or start a new sweep in another directory with --out."
            diagnostics.append(Diagnostic(f"this sweep was started with {difference}", remedy, directory))
    stored_objectives, objectives = stored_definition["sweep"]["objectives"], definition["sweep"]["objectives"]
    if list(stored_objectives) != list(objectives):
        cause = f"this sweep was started with objectives {list(stored_objectives)}, not {list(objectives)}"
        diagnostics.append(Diagnostic(cause, "Restore the original objectives and their order.", directory))
    if diagnostics:
        raise InputError(*diagnostics)


def _score_finalists(results: Results, progress: Progress | None) -> None:
    """Evaluate each run of `results.tested_trials` on the test split, unless it already has a score."""
    sweep = results.sweep
    runs = [(trial, directory) for trial in results.tested_trials for directory in results.get_run_directories(trial)]
    for index, (trial, directory) in enumerate(runs):
        if not (directory / TEST_SCORE_FILE).exists():
            from hybridc.training import evaluate

            if progress:
                progress("scoring on the test split", index, len(runs))
            # data.path may be sampled for each trial, and may have changed when the sweep was resumed.
            data_path = sweep.build_stage_spec(sweep.build_candidate(trial.point), trial.stage).data.path
            is_moved = data_path != trial.load_spec().data.path
            stored.write_json(directory / TEST_SCORE_FILE, evaluate(directory, data_path if is_moved else None))


def _make_no_complete_trial_error(results: Results) -> InputError:
    trials = results.retrained_trials + (results.trials or results.rejected)
    causes = list(dict.fromkeys(trial.cause for trial in trials if trial.cause))
    message = "no trial is complete and within the constraints" + "".join(f"\n  - {cause}" for cause in causes[:3])
    return InputError(Diagnostic(message, "The CSV files in that directory list each cause.", results.path))

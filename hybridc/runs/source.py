"""A run's dataset: loading, change detection, and the lineage of samples that its weights have seen."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from hybridc.data import Data, load_data
from hybridc.data.events import Progress
from hybridc.data.manifest import Manifest, build_manifest, compute_digest
from hybridc.data.splits.exposure import Lineage
from hybridc.errors import HybridcError
from hybridc.runs.records import Origin
from hybridc.runs.run import ORIGIN_FILE, Run
from hybridc.spec import Spec

DataFactory = Callable[[], Data]


def parse_data_argument(data: Any) -> tuple[dict[str, str], Any]:
    """Interpret the `data` argument of the public functions.

    Args:
        data: A dataset path, a sequence of samples, a dict of such sequences by split, or None.

    Returns:
        The spec overrides for a path, and the in-memory samples or None.
    """
    return ({"data.path": str(data)}, None) if isinstance(data, str | PathLike) else ({}, data)


def compute_split_digest(data: Data) -> str:
    """Return a digest of the training and validation splits of `data`.

    With `data.split.draw: shuffle`, it covers their labels and the events of six samples.
    """
    if data.spec.data.split.draw != "shuffle":
        return compute_digest(data)
    digest = hashlib.sha256()
    for split in (data.train, data.validation):
        digest.update(split.labels.tobytes())
        digest.update(split.batch([0, len(split) // 2, len(split) - 1]).cells.tobytes())
    return digest.hexdigest()[:16]


def load_training_data(
    spec: Spec, samples: Any = None, progress: Progress | None = None, *, require_all_classes: bool = True
) -> Data:
    """Load the data for a new run. Validation and test exclude the samples that its source runs have seen.

    Args:
        spec: The new run's spec.
        samples: In-memory samples, or None to load the spec's dataset.
        progress: A progress callback.
        require_all_classes: Reject a dataset that lacks one of the task's classes.
    """
    load = partial(load_data, spec, samples, progress, require_all_classes=require_all_classes)
    return load(lineage=collect_lineage(spec, load))


def build_origin(data: Data, *, has_custom_data: bool = False, has_custom_head: bool = False) -> Origin:
    """Build the origin, with its manifest, of a new run.

    Args:
        data: The run's dataset.
        has_custom_data: Whether the samples were passed from Python.
        has_custom_head: Whether the head was passed from Python.
    """
    return Origin(
        class_names=tuple(data.class_names),
        split_digest=compute_split_digest(data),
        has_custom_data=has_custom_data,
        has_custom_head=has_custom_head,
        manifest=build_manifest(data),
    )


def get_source_paths(spec: Spec) -> list[Path]:
    """Return the directories of the runs that `spec` takes weights from or is distilled from."""
    paths = [spec.convert.run] if spec.convert else [spec.train.pretrained_path, spec.train.teacher]
    return [path for path in paths if path]


def collect_lineage(
    spec: Spec, load_fallback: DataFactory | None = None, visited_runs: tuple[Run, ...] = ()
) -> Lineage:
    """Return the samples that the source runs of a spec have seen, transitively.

    Args:
        spec: The spec that names the source runs.
        load_fallback: As in `get_manifest`.
        visited_runs: The runs on the current recursion path, to terminate cycles.
    """
    lineage = Lineage()
    for source in map(Run, get_source_paths(spec)):
        is_available = source not in visited_runs and (source.path / ORIGIN_FILE).is_file()
        if is_available and (manifest := get_manifest(source, load_fallback, visited_runs)):
            inherited_lineage = read_inherited_lineage(source, visited_runs) if source.manifest else manifest.lineage
            lineage = lineage.merge(manifest.get_run_lineage()).merge(inherited_lineage)
        else:
            lineage.complete = False
    return lineage


def read_inherited_lineage(run: Run, visited_runs: tuple[Run, ...] = ()) -> Lineage:
    """Return the samples that a run's source runs had seen when it started.

    Args:
        run: The run.
        visited_runs: As in `collect_lineage`.
    """
    if (manifest := run.manifest) is None:
        return collect_lineage(run.spec, None, (*visited_runs, run))
    lineage = manifest.lineage
    if not manifest.lineage_has_splits:
        with suppress(HybridcError):
            rebuilt_lineage = collect_lineage(run.spec, None, (*visited_runs, run))
            if rebuilt_lineage.get_exposure("test").recordings.keys() == lineage.train.recordings.keys():
                return rebuilt_lineage.model_copy(update={"complete": lineage.complete})
    return lineage


def get_manifest(
    run: Run, load_fallback: DataFactory | None = None, visited_runs: tuple[Run, ...] = ()
) -> Manifest | None:
    """Return a run's stored manifest, or rebuild it from a dataset that has the run's digest.

    Args:
        run: The run.
        load_fallback: Loads a dataset to try if the run's own is unavailable or has changed.
        visited_runs: As in `collect_lineage`.

    Returns:
        The manifest, or None if no matching dataset is available.
    """
    if run.manifest or not run.origin.split_digest:  # A saved model has no digest.
        return run.manifest
    lineage = collect_lineage(run.spec, load_fallback, (*visited_runs, run))
    for candidate in _iterate_candidate_datasets(run, lineage, load_fallback):
        if has_same_splits(run, candidate):
            return build_manifest(candidate).model_copy(update={"lineage": lineage})
    return None


def has_same_splits(run: Run, data: Data) -> bool:
    """Return whether `data` has the training and validation splits of `run`."""
    try:
        return compute_split_digest(data) == run.origin.split_digest
    except HybridcError:
        return False


def _iterate_candidate_datasets(run: Run, lineage: Lineage, load_fallback: DataFactory | None) -> Iterator[Data]:
    if not run.origin.has_custom_data:
        with suppress(HybridcError):
            yield load_data(run.spec, require_all_classes=False, lineage=lineage)
    if load_fallback:
        yield load_fallback()

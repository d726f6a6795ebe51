"""Selection of a run's evaluation samples. The test split excludes the run's training and validation samples."""

from dataclasses import dataclass

import numpy as np

from hybridc.data import Data, Split
from hybridc.data.inspection.summary import iterate_split_notes
from hybridc.data.manifest import Manifest
from hybridc.data.splits.exposure import find_seen_samples
from hybridc.data.splits.screening import screen_samples
from hybridc.errors import Diagnostic, InputError, escape_control_characters
from hybridc.runs.run import Run
from hybridc.runs.source import get_manifest, has_same_splits

UNVERIFIED = "unverified"


@dataclass(frozen=True)
class EvaluationSamples:
    """The samples to score, with the split name and notes to report."""

    samples: Split
    split: str
    """The requested split, or `UNVERIFIED` if the run may have seen some of the samples."""
    excluded_count: int | None
    """The number of samples excluded because the run has seen them; None if the split is unverified."""
    notes: list[str]


def select_evaluation_samples(run: Run, data: Data, split: str, *, other_data: bool) -> EvaluationSamples:
    """Select the samples of a split that the run and its source runs have not seen.

    Args:
        run: The run to evaluate.
        data: The loaded dataset.
        split: "train", "validation" or "test".
        other_data: Whether the caller specified the dataset. All of it is then the test split, unless it defines a
            test split or is the run's training dataset.

    Raises:
        InputError: If the run has seen every test sample.
    """
    data.sampler.latest_start_us = run.manifest.latest_start_us if run.manifest else None
    use_all_samples = other_data and split == "test" and "test" not in data.catalog.entries_by_split
    selection = data.build_split(data.catalog.entries, split) if use_all_samples else getattr(data, split)
    seen_count, unverified_reason = 0, None
    notes: list[str] = []
    if split != "train" and (manifest := get_manifest(run, lambda: data)):
        run_lineage = manifest.get_run_lineage()
        inherited_lineage = manifest.lineage if manifest.lineage_has_splits else data.lineage
        if use_all_samples and _is_training_dataset(run, manifest, data, selection):
            if run.manifest:
                masks = find_seen_samples(selection.samples, run_lineage.get_exposure(split), data.sampler, split)
                seen_count = int(masks.samples.sum())
            selection = data.test
        excluded_mask, unverified_reason, notes = screen_samples(
            selection.samples, data.sampler, split, run_lineage, inherited_lineage
        )
        if excluded_mask.all() and split == "test":
            cause = f"this run has trained or validated on all {len(excluded_mask):,} of these samples"
            remedy = "Specify other recordings, or use --split train or validation."
            raise InputError(Diagnostic(cause, remedy, run.path))
        if excluded_mask.all():
            unverified_reason = "The weights have trained on all of these samples."
        elif excluded_mask.any():
            selection = data.build_split(selection.samples.select(~excluded_mask), "evaluation")
            seen_count += int(excluded_mask.sum())
        if seen_count:
            notes.insert(0, f"Excluded {seen_count:,} samples whose events or subjects the run has seen.")
        if split == "test" and not unverified_reason:
            notes += get_validation_notes(manifest)
    elif split != "train":
        unverified_reason = (
            "This run has no manifest, and may have trained on these samples: it was imported or saved, or its "
            "data is missing or has changed. Restore that data, or train from scratch."
        )
    if unverified_reason:
        notes.insert(0, f"This is not a {split} score, but {UNVERIFIED}. {unverified_reason}")
    notes += map(escape_control_characters, iterate_split_notes(selection))
    samples = selection.remap_labels(map_labels_to_run(run, data))
    if unverified_reason:
        return EvaluationSamples(samples, UNVERIFIED, None, notes)
    return EvaluationSamples(samples, split, seen_count, notes)


def get_validation_notes(manifest: Manifest | None) -> list[str]:
    """Return a note if the run's `manifest` marks its stored validation score as unverified."""
    if manifest is None:
        return []
    unverified_reason = manifest.unverified_validation
    return [f"The validation score is {UNVERIFIED}. {unverified_reason}"] if unverified_reason else []


def map_labels_to_run(run: Run, dataset: Data) -> np.ndarray:
    """Map a dataset's labels to a run's labels by name. The dataset may have fewer classes, in another order.

    Args:
        run: The run to evaluate.
        dataset: The loaded dataset.

    Returns:
        The run's label for each label of the dataset, of shape (dataset classes,).
    """
    names, has_classes = run.class_names, hasattr(run.spec.task, "classes")
    if unknown_names := [name for name in dataset.class_names if name not in names]:
        if not has_classes and run.has_default_names and len(names) == len(dataset.class_names):
            return np.arange(len(names))
        output_kind = "classes" if has_classes else "outputs"
        cause = f"the data has {output_kind} that this run was not trained on: {', '.join(unknown_names)}"
        raise InputError(Diagnostic(cause, f"The run's {output_kind} are {', '.join(names)}.", run.path))
    return np.array([names.index(name) for name in dataset.class_names], np.int64)


def _is_training_dataset(run: Run, manifest: Manifest, data: Data, all_samples: Split) -> bool:
    """Return whether `data` has the run's training and validation samples."""
    # Compare the hashes first, since drawing the splits of unrelated data may decode it a second time.
    hashes = set(all_samples.samples.hashes)
    has_all_recordings = all(record.hash in hashes for record in manifest.recordings if record.split != "test")
    return has_all_recordings and has_same_splits(run, data)

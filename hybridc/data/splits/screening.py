"""Leakage checks that determine which samples of a split may be evaluated, and whether their score is verified."""

from typing import NamedTuple

import numpy as np

from hybridc.data.samples import Sampler, Samples
from hybridc.data.splits.exposure import Lineage, find_seen_samples, get_subjects
from hybridc.errors import escape_control_characters


class Screening(NamedTuple):
    """The result of `screen_samples`."""

    excluded: np.ndarray
    """Boolean mask of shape (samples,), which is True if the weights have seen the sample or its subject."""
    unverified_reason: str | None
    """The reason why the remaining samples may not be independent of the weights."""
    notes: list[str]
    """Messages to report with the score."""


def screen_samples(
    samples: Samples, sampler: Sampler, split: str, run_lineage: Lineage, inherited_lineage: Lineage
) -> Screening:
    """Check the samples of a split for leakage into the weights.

    Args:
        samples: The samples to evaluate on.
        sampler: The sampler that built `samples`.
        split: "validation" or "test".
        run_lineage: The data that the run has seen.
        inherited_lineage: The data that its source runs have seen.
    """
    run_exposure, inherited_exposure = run_lineage.get_exposure(split), inherited_lineage.get_exposure(split)
    masks = find_seen_samples(samples, run_exposure.merge(inherited_exposure), sampler, split)
    is_excluded = masks.select_excluded()
    subjects = get_subjects(entry.group for entry in samples.select(~is_excluded).entries)
    # The dataset or data.split assigns these subjects to several splits, so the protocol is subject-dependent.
    shared_subjects = subjects.intersection(run_exposure.subjects)
    inherited_subjects = subjects.intersection(inherited_exposure.subjects) - shared_subjects
    reason, notes = None, []
    if not inherited_lineage.complete:
        reason = (
            "The weights come from a run without a manifest, which may have trained on these samples: it was imported "
            "or saved, or else its data is missing or has changed. Restore that data, or train from scratch."
        )
    elif inherited_subjects:
        reason = (
            f"A source run or teacher has seen {_format_subjects(inherited_subjects, subjects, split)}. "
            "Use other subjects or, if these are different people with the same names, rename them."
        )
    elif (masks.subjects & ~is_excluded).any():
        reason = "The run has seen other recordings of all these subjects. Use recordings of other subjects."
    if shared_subjects:
        seen_splits = "training" if split == "validation" else "training or validation"
        notes.append(
            f"Also in {seen_splits}: {_format_subjects(shared_subjects, subjects, split)}. "
            "This score does not measure generalization to new subjects."
        )
    return Screening(is_excluded, reason, notes)


def _format_subjects(matches: set[str], subjects: set[str], split: str) -> str:
    return escape_control_characters(
        f"{len(matches):,} of the {len(subjects):,} {split} subjects, such as {min(matches)}"
    )

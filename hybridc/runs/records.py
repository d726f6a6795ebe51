"""The types of the records in a run directory's JSON files."""

from typing import TypedDict

from pydantic import Field

from hybridc.data.manifest import Manifest
from hybridc.migrations import Record
from hybridc.spec.base import Section


class Origin(Section):
    """The content of run.json: the inputs of a run that its spec does not describe."""

    class_names: tuple[str, ...]
    split_digest: str
    """The digest of the training and validation samples; empty for a saved or imported model."""
    has_custom_data: bool = False
    """Whether the samples were passed from Python."""
    has_custom_head: bool = False
    """Whether the head was passed from Python."""
    manifest: Manifest | None = Field(None, exclude=True, repr=False)
    """Set only for writing. It is stored in a separate file, which `Run.manifest` reads."""


class RunMetrics(TypedDict, total=False):
    """The content of metrics.json. A saved or imported model has only `epochs` and `finished`.

    A task may add keys, such as a detector's `priors`.
    """

    epochs: int
    finished: bool
    best_epoch: int  # The epoch whose weights are stored.
    at_chance: bool
    over_budget: list[str]  # The limits of train.budget that those weights exceed.
    seconds: float
    backend: str
    parameters: int
    training_samples: int
    left_out: float  # The fraction of training events outside the input window.
    transfer_notes: list[str]
    scales: dict[str, float]  # A converted run's activation scale for each layer.
    validation: Record  # The task's metrics for the stored weights.
    history: list[Record]  # One row per epoch.

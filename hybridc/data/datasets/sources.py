"""Resolution of `data.dataset` and `data.path` to a source of samples."""

from pathlib import Path
from typing import TYPE_CHECKING

from hybridc.data.datasets.sequences import SampleSource
from hybridc.data.events import Progress
from hybridc.errors import HybridcError
from hybridc.plugins import DATASETS
from hybridc.spec.data import DataSpec

if TYPE_CHECKING:
    from hybridc.spec import Spec


def open_dataset(spec: "Spec", progress: Progress | None = None) -> SampleSource:
    """Open the dataset that `data.dataset` selects.

    Args:
        spec: The spec, which is passed on to the loader of a built-in dataset.
        progress: Callback for download progress.

    Returns:
        A `Catalog` for a built-in dataset, the samples of a plug-in dataset, or None for `dataset: folder`, which the
        task's `Labeller` reads.
    """
    data = spec.data
    if data.dataset == "folder":
        return None
    if data.dataset in DATASETS.built_in:
        return DATASETS[data.dataset](spec, progress)
    samples = DATASETS.bind(data.dataset, 1, data.options)(data.path)
    if samples is None:
        raise HybridcError(f"dataset {data.dataset!r} returned None\n  Return a sequence of (events, label).")
    return samples


def get_data_path(data: DataSpec, description: str) -> Path:
    """Return `data.path`.

    Args:
        data: The `data` section of the spec.
        description: Noun phrase for the expected directory, used in the error message.

    Raises:
        HybridcError: If `data.path` is not set.
    """
    if not data.path:
        raise HybridcError(f"data.path is not set. With --data or data.path, specify {description}.")
    return data.path


def check_no_path(data: DataSpec) -> None:
    """Raise HybridcError if `data.path` is set, since a simulated dataset would ignore it.

    Args:
        data: The `data` section of the spec.
    """
    if data.path:
        cause = f"dataset {data.dataset!r} is simulated, so data.path {data.path} would not be read"
        raise HybridcError(f"{cause}. Set data.dataset to folder.")

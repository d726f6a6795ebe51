"""Loaders of the built-in classification datasets, as registered in `plugins.DATASETS`."""

from typing import TYPE_CHECKING

from hybridc.data.datasets.builtin.gesture import GestureCatalog
from hybridc.data.datasets.builtin.nmnist import open_cached_nmnist
from hybridc.data.datasets.builtin.rectangles import RectanglesCatalog
from hybridc.data.datasets.builtin.shapes import ShapesCatalog
from hybridc.data.datasets.catalog import Catalog
from hybridc.data.datasets.layouts import open_classification_dataset
from hybridc.data.datasets.sources import check_no_path, get_data_path
from hybridc.data.events import Progress

if TYPE_CHECKING:
    from hybridc.spec import Spec


def load_nmnist(spec: "Spec", progress: Progress | None) -> Catalog:
    """Return the N-MNIST catalog.

    Args:
        spec: The spec. Without `data.path`, the dataset is downloaded into the cache.
        progress: Callback for download progress.
    """
    if spec.data.path:
        return open_classification_dataset(spec.data, "the N-MNIST directory")
    return open_cached_nmnist(progress)


def load_ncars(spec: "Spec", progress: Progress | None) -> Catalog:
    """Return the N-CARS catalog.

    Args:
        spec: The spec, whose `data.path` is the dataset directory.
        progress: Unused.
    """
    description = "the directory that contains n-cars_train; Prophesee provides N-CARS under its own terms"
    return open_classification_dataset(spec.data, description)


def load_gesture(spec: "Spec", progress: Progress | None) -> Catalog:
    """Return the DVS128 Gesture catalog.

    Args:
        spec: The spec, whose `data.path` is the dataset directory.
        progress: Unused.
    """
    description = "the directory that contains trials_to_train.txt; IBM Research provides DVS128 Gesture"
    return GestureCatalog(get_data_path(spec.data, description))


def load_shapes(spec: "Spec", progress: Progress | None) -> Catalog:
    """Return the catalog of the simulated shapes dataset.

    Args:
        spec: The spec, which determines the sensor size, the duration and the class count.
        progress: Unused.
    """
    check_no_path(spec.data)
    return ShapesCatalog(spec.input, spec.data, spec.task.output_size)


def load_rectangles(spec: "Spec", progress: Progress | None) -> Catalog:
    """Return the catalog of the simulated Moving Rectangles dataset.

    Args:
        spec: The spec, whose `data.path` must not be set.
        progress: Unused.
    """
    check_no_path(spec.data)
    return RectanglesCatalog()

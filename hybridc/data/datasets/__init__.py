"""Dataset catalogs: directory layouts, built-in datasets, and user-provided sequences."""

from hybridc.data.datasets.layouts import open_classification_dataset
from hybridc.data.datasets.sources import check_no_path, get_data_path, open_dataset

__all__ = ["check_no_path", "get_data_path", "open_classification_dataset", "open_dataset"]

"""Statistics of recordings and datasets."""

"""Stratified random sampling."""

import numpy as np


def draw_stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random permutation of shape (samples,), in which every prefix has the classes in proportion.

    Args:
        labels: Class indices, of shape (samples,).
        rng: The generator for the permutation.
    """
    permutation = rng.permutation(len(labels))
    class_order = permutation[np.argsort(labels[permutation], kind="stable")]
    class_sizes, sorted_labels = np.bincount(labels), labels[class_order]
    rank_in_class = np.arange(len(labels)) - (class_sizes.cumsum() - class_sizes)[sorted_labels]
    return class_order[np.argsort(rank_in_class / class_sizes[sorted_labels], kind="stable")]


def draw_stratified_mask(labels: np.ndarray, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a boolean mask of shape (samples,) that selects a stratified random subset.

    Every class gets one sample before any gets two. For a given state of `rng`, larger subsets include smaller ones.

    Args:
        labels: Class indices, of shape (samples,).
        sample_count: The size of the subset.
        rng: The generator for the selection.
    """
    mask = np.zeros(len(labels), bool)
    mask[draw_stratified_order(labels, rng)[:sample_count]] = True
    return mask

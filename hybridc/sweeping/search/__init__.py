"""Trial selection, early stopping and promotion between stages."""

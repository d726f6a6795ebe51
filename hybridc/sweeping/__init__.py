"""Hyperparameter search over specs, with Optuna and Ray Tune. Importing this package imports neither Ray nor torch."""

from hybridc.sweeping.results.directory import Results
from hybridc.sweeping.run import open_results, run_sweep

__all__ = ["Results", "open_results", "run_sweep"]

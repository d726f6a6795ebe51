"""Compares a sweep's search with random search at equal CPU time, by the hypervolume of their Pareto fronts.

python -m benchmarks.search SWEEP [--data PATH] [--seeds 3] [--set search.trials=24]
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from optuna._hypervolume import compute_hypervolume

from hybridc.backends.event.llvm import jit
from hybridc.data import load_data
from hybridc.spec import parse_overrides
from hybridc.spec.parsing.yaml_text import YamlMapping
from hybridc.sweeping.config.load import Sweep
from hybridc.sweeping.job import run_job
from hybridc.sweeping.run import load_sweep_with_data
from hybridc.sweeping.search.controller import SearchController

RANDOM_SEARCH_OVERRIDES = {"search.sampler": "random", "search.stages": [], "search.trials": 100_000}
REFERENCE_POINT = np.array([1.1, 1.1])


def run_search(sweep: Sweep, timeout_s: float = math.inf) -> tuple[np.ndarray, int, float]:
    """Return the front as (points, 2) rows of error and operations, the trial count, and the CPU seconds.

    No trial starts after `timeout_s` of CPU time, but a running trial is completed.
    """
    start_time = time.process_time()
    # Use an empty kernel cache, so that neither search reuses the other's kernels.
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(jit, "get_cache_directory", lambda name: Path(directory)),
    ):
        search = SearchController(sweep, Path(directory))
        while search.has_next_trial and time.process_time() - start_time < timeout_s:
            if trial := search.draw_trial():
                search.on_trial_start(trial)
                for report in run_job(search.build_job(trial)):
                    search.on_trial_report(trial, report)
                    if not trial.is_active:
                        break
    points = [(1 - trial.metrics["accuracy"], trial.metrics["ops"]) for trial in search.results.front]
    return np.array(points), len(search.results.trials), time.process_time() - start_time


def compute_hypervolumes(fronts: list[np.ndarray]) -> list[float]:
    """Return each front's hypervolume over log error and log operations, both scaled to [0, 1] across all fronts."""
    log_fronts = [np.log(points.clip(1e-4)) for points in fronts]
    low, high = np.concatenate(log_fronts).min(0), np.concatenate(log_fronts).max(0)
    return [
        compute_hypervolume((points - low) / (high - low), REFERENCE_POINT) / REFERENCE_POINT.prod()
        for points in log_fronts
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep")
    parser.add_argument("--data")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    arguments = parser.parse_args()

    def load_benchmark_sweep(overrides: YamlMapping) -> Sweep:
        all_overrides = parse_overrides(arguments.set) | {"search.finalists": False} | overrides
        return load_sweep_with_data(arguments.sweep, arguments.data, all_overrides)

    load_data(load_benchmark_sweep({}).base).train  # noqa: B018  fills the event cache before either search is timed
    fronts = []
    for seed in range(arguments.seeds):
        seconds = math.inf
        for name, overrides in (
            ("search", {"search.seed": seed}),
            ("random", RANDOM_SEARCH_OVERRIDES | {"search.seed": 1000 + seed}),
        ):
            points, trial_count, seconds = run_search(load_benchmark_sweep(overrides), seconds)
            fronts.append(points)
            front_text = ", ".join(f"{1 - error:.2%} at {ops / 1e6:.2f} M" for error, ops in points)
            print(f"seed {seed} {name}: {trial_count} candidates in {seconds:.0f} s: {front_text}", flush=True)
    for name, volumes in zip(("search", "random"), np.reshape(compute_hypervolumes(fronts), (-1, 2)).T, strict=True):
        print(f"{name}: hypervolume {volumes.mean():.3f}, by seed {', '.join(f'{volume:.3f}' for volume in volumes)}")


if __name__ == "__main__":
    main()

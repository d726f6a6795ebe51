"""Sweeps without Ray: worker reports are either simulated, or produced by training in the test process."""

import sys
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from hybridc.runs import Origin
from hybridc.sweeping.config.load import load_sweep
from hybridc.sweeping.job import EpochReport, RunArtifacts, run_job
from hybridc.sweeping.search.controller import SearchController
from support.tiny_training import TINY_SPEC, write_sweep

ORIGIN = Origin(class_names=("a", "b"), split_digest="")
HEADLESS_SPEC = TINY_SPEC | {"head": {"stacks": []}}  # compiles faster; each trial's spec is compiled several times
DEFAULT_METRICS = {"accuracy": 0.5, "loss": 1.0, "ops": 100.0, "bandwidth_mev_s": 0.1, "samples": 100}


def open_search(directory, space, overrides=None, spec=HEADLESS_SPEC, **sections):
    """Write a sweep file into `directory`, and return a controller that starts or resumes it in `directory`/out."""
    (directory / "out").mkdir(parents=True, exist_ok=True)
    return SearchController(load_sweep(write_sweep(directory, space, spec, **sections), overrides), directory / "out")


def simulate_trial(search, trial, get_metrics):
    """Send simulated reports for `trial` to `search` until the trial finishes.

    `get_metrics(spec, seed_index, epoch)` returns validation metrics by name, or a report that ends the trial.
    """
    spec = trial.load_spec()
    search.on_trial_start(trial)
    for seed_index in range(search.sweep.get_seed_count(trial.stage)):
        for epoch in range(1, spec.train.epochs + 1):
            report = get_metrics(spec, seed_index, epoch)
            if isinstance(report, dict):
                metrics = DEFAULT_METRICS | report
                seconds = metrics.pop("seconds", 1)
                row = {"epoch": epoch, "seconds": seconds} | {f"validation_{name}": metrics[name] for name in metrics}
                weights = f"weights of trial {trial.number} at stage {trial.stage}".encode()
                artifacts = RunArtifacts(ORIGIN, {"history": [row], "validation": metrics}, weights)
                report = EpochReport(
                    seed_index, row, artifacts if epoch == spec.train.epochs else None, seconds * epoch
                )
            search.on_trial_report(trial, report)
            if not trial.is_active:
                return


def simulate_trials(search, get_metrics=lambda spec, seed_index, epoch: {}, max_trial_count=None):
    """Simulate trials until the search ends, or until its stages contain `max_trial_count` trials in total."""
    while search.has_next_trial and sum(map(len, search.results.stages)) != max_trial_count:
        if trial := search.draw_trial():
            simulate_trial(search, trial, get_metrics)
    return search.results


def train_in_process(search, storage_directory):
    """Train the trials of `search` sequentially, as a replacement for `run_on_ray_tune`."""
    while search.has_next_trial:
        if trial := search.draw_trial():
            search.on_trial_start(trial)
            with closing(run_job(search.build_job(trial))) as reports:
                while trial.is_active:
                    search.on_trial_report(trial, next(reports))


@contextmanager
def use_in_process_workers():
    """Make `hybridc.sweep` and the `sweep` command train their trials in this process."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("hybridc.sweeping.run.open_ray_session", lambda address, device: nullcontext())
        monkeypatch.setitem(
            sys.modules, "hybridc.sweeping.execution.ray_tune", SimpleNamespace(run_on_ray_tune=train_in_process)
        )
        monkeypatch.setattr("torch.set_num_threads", lambda thread_count: None)
        yield

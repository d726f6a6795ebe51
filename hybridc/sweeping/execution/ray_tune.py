"""Adapters that run a `SearchController` on Ray Tune.

Import this module only inside `open_ray_session`, because Ray reads its environment variables on import.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.tune.experiment import Trial as TuneTrial

from hybridc.errors import InputError
from hybridc.plugins import PluginBundle
from hybridc.sweeping.execution.cluster import override_environment
from hybridc.sweeping.execution.interrupts import record_interrupts
from hybridc.sweeping.execution.resources import build_resource_request, count_trial_slots
from hybridc.sweeping.job import FailureReport, run_job
from hybridc.sweeping.results.trials import Trial
from hybridc.sweeping.search.controller import SearchController

SUGGEST_TIMEOUT_SECONDS = 0.05  # workers that finish an epoch are blocked while `suggest` validates candidates
MAX_RETRIES = 1  # for a trial whose worker or node is lost
REPORT_KEY = "report"

TuneDict = dict[str, Any]
"""A trial's config or result, which Tune does not type."""


class Worker(tune.Trainable):
    """A reusable actor that runs one job at a time. Each Tune step is one epoch."""

    @classmethod
    def default_resource_request(cls, config: TuneDict) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["resources"]])

    def setup(self, config: TuneDict) -> None:
        config["plugins"].restore()
        self.reports = run_job(config["job"])

    def reset_config(self, new_config: TuneDict) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        self.reports.close()

    def step(self) -> TuneDict:
        return {REPORT_KEY: next(self.reports)}


class Searcher(tune.search.Searcher):
    """Submits one trial more than there are slots, so that a worker that finishes is reused without idling.

    Args:
        search: The controller that provides the trials.
    """

    def __init__(self, search: SearchController) -> None:
        super().__init__()
        self.search = search
        self.trials: dict[str, Trial] = {}
        """The submitted trials by Tune trial ID."""
        self.plugins = PluginBundle.capture(cloudpickle.dumps)
        self._update_capacity()

    def _update_capacity(self) -> None:
        """Recompute `max_active_trials` from the live nodes, which may change during a sweep."""
        self.nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        resources = self.search.sweep.config.resources
        request = build_resource_request(self.search.sweep.base, resources, self.nodes)
        slot_count = count_trial_slots(request, self.nodes)
        self.max_active_trials = min(slot_count + 1, resources.parallel or slot_count + 1)

    def suggest(self, trial_id: str) -> Any:
        """Return the config of the next trial, None if Tune should retry later, or `FINISHED`."""
        active_count = sum(trial.is_active for trial in self.trials.values())
        deadline = time.monotonic() + SUGGEST_TIMEOUT_SECONDS
        while active_count < self.max_active_trials and self.search.has_next_trial:
            if active_count and time.monotonic() > deadline:
                return None
            if trial := self.search.draw_trial():
                self.trials[trial_id] = trial
                request = build_resource_request(trial.load_spec(), self.search.sweep.config.resources, self.nodes)
                return {"job": self.search.build_job(trial), "plugins": self.plugins, "resources": request}
        return None if active_count else self.FINISHED

    def on_trial_complete(self, trial_id: str, result: TuneDict | None = None, error: bool = False) -> None:
        with suppress(InputError):  # if no eligible node remains, wait for one to join
            self._update_capacity()

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "") -> None:
        """Save nothing: the study's journal contains the complete search state."""


class Scheduler(tune.schedulers.FIFOScheduler):
    """Forwards each report to the controller, and stops the trials that the controller has finished."""

    def __init__(self, searcher: Searcher) -> None:
        super().__init__()
        self.searcher = searcher

    def on_trial_result(self, tune_controller: object, trial: TuneTrial, result: TuneDict) -> str:
        sweep_trial = self.searcher.trials[trial.trial_id]
        self.searcher.search.on_trial_report(sweep_trial, result[REPORT_KEY])
        return self.CONTINUE if sweep_trial.is_active else self.STOP


class Callback(tune.Callback):
    """Forwards trial starts and worker failures to the controller, and checks for SIGINT after each Tune step."""

    def __init__(self, searcher: Searcher, raise_if_interrupted: Callable[[], None]) -> None:
        self.searcher, self.raise_if_interrupted = searcher, raise_if_interrupted

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: object) -> None:
        self.raise_if_interrupted()

    def on_trial_start(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: object) -> None:
        self.searcher.search.on_trial_start(self.searcher.trials[trial.trial_id])

    def on_trial_result(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, result: TuneDict, **info: object
    ) -> None:
        del result[REPORT_KEY]  # otherwise Tune retains the weights of every trial

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: object) -> None:
        if (sweep_trial := self.searcher.trials[trial.trial_id]).is_active:
            report = FailureReport(f"worker was lost twice: {_summarize_error(trial)}", is_caused_by_spec=False)
            self.searcher.search.on_trial_report(sweep_trial, report)


def _summarize_error(trial: TuneTrial) -> str:
    lines = str(trial.get_error() or "no message").strip().splitlines()
    return " ".join(" ".join(lines[-2:]).split())[:400]


def run_on_ray_tune(search: SearchController, storage_directory: Path) -> None:
    """Run a search to completion on the connected Ray instance.

    Args:
        search: The controller that provides the trials and records their results.
        storage_directory: A temporary directory for Tune's files.
    """
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # failures are recorded in `Trial.cause`
    searcher = Searcher(search)
    with (
        override_environment({"TUNE_MAX_PENDING_TRIALS_PG": str(searcher.max_active_trials)}),
        record_interrupts() as raise_if_interrupted,
    ):
        tune.run(
            Worker,
            name="sweep",
            storage_path=str(storage_directory),
            num_samples=-1,
            search_alg=searcher,
            scheduler=Scheduler(searcher),
            callbacks=[Callback(searcher, raise_if_interrupted)],
            reuse_actors=True,
            max_failures=MAX_RETRIES,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )

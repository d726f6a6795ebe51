"""The Optuna study, which samples the candidates. Its journal is the only state from which a sweep resumes.

Only first-stage trials are Optuna trials. Promoted trials are stored as user attributes of the study, so that the
sampler never compares scores from different training budgets.
"""

import math
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import optuna
from optuna.samplers import BaseSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from hybridc.runs import stored
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.sweeping.config.candidate import SuggestFunction
from hybridc.sweeping.config.schema import SweepSpec
from hybridc.sweeping.config.space import Choice, Point, Range
from hybridc.sweeping.results.trials import Trial
from hybridc.sweeping.search.journal import ChecksummedJournal, verify_journal

# These names are part of the journal format.
STUDY_NAME = "hybridc"
RECORD_KEY = "record"
PROMOTED_KEY_PREFIX = "promoted "
CONSTRAINT_KEY = "faults"

_CORRUPT_JOURNAL_ERRORS = (ValueError, KeyError, IndexError, TypeError, AssertionError)


class _NoOpLock(JournalFileOpenLock):
    """Replaces Optuna's lock file, which a killed process would leave behind. The sweep directory is already locked."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _AsynchronousNsga2Sampler(NSGAIISampler):
    """NSGA-II with parents from all generations: rejected candidates can fill a generation while its trials run."""

    def select_parent(self, study: optuna.Study, generation: int) -> list[FrozenTrial]:
        complete_trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return self._elite_population_selection_strategy(study, complete_trials)


class Study:
    """Wraps an Optuna study, and stores each `Trial` in it.

    Args:
        config: Provides the objectives and the sampler settings.
        journal_path: The journal file, which is loaded if it exists. With None, the study is kept in memory.
    """

    def __init__(self, config: SweepSpec, journal_path: Path | None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.config = config
        self._optuna_trials: dict[int | None, optuna.Trial] = {}  # the active first-stage trials, by number
        directions: list[Literal["minimize", "maximize"]] = [
            "minimize" if direction == "min" else "maximize" for direction in config.objectives.values()
        ]
        if journal_path and journal_path.exists():
            verify_journal(journal_path)
        try:
            if journal_path and journal_path.exists() and not (content := journal_path.read_bytes()).endswith(b"\n"):
                stored.write_bytes(journal_path, content[: content.rfind(b"\n") + 1])  # drop a partially written line
            storage = _open_storage(journal_path) if journal_path else None
            self.optuna_study = optuna.create_study(
                storage=storage, study_name=STUDY_NAME, directions=directions, load_if_exists=True
            )
        except _CORRUPT_JOURNAL_ERRORS as error:
            raise stored.make_corrupt_file_error(journal_path or Path(), error) from None
        self._candidate_count = len(self.optuna_study.get_trials(deepcopy=False))
        if not self._candidate_count:
            self.optuna_study.set_user_attr("objectives", list(config.objectives))

    @staticmethod
    def read_trials(journal_path: Path) -> list[Trial]:
        """Return the trials in the journal at `journal_path`, without modifying it."""
        if not journal_path.is_file():
            return []
        verify_journal(journal_path)
        try:
            return _deserialize_trials(optuna.load_study(study_name=STUDY_NAME, storage=_open_storage(journal_path)))
        except _CORRUPT_JOURNAL_ERRORS as error:
            raise stored.make_corrupt_file_error(journal_path, error) from None

    def recover_trials(self) -> list[Trial]:
        """Complete the journal updates that a killed process left unfinished, and return the stored trials."""
        for frozen_trial in self.optuna_study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            optuna_trial = optuna.Trial(self.optuna_study, frozen_trial._trial_id)
            if RECORD_KEY not in frozen_trial.user_attrs:  # killed during sampling
                self.optuna_study.tell(optuna_trial, state=TrialState.FAIL)
            elif (trial := Trial.from_json(frozen_trial.user_attrs[RECORD_KEY])).is_active:
                self._optuna_trials[trial.number] = optuna_trial
            else:  # killed during `record_result`
                self._finish_optuna_trial(optuna_trial, trial)
        return _deserialize_trials(self.optuna_study)

    def start_candidate(self, fixed_point: Point | None = None, *, use_random_sampler: bool) -> SuggestFunction:
        """Start an Optuna trial, and return the function that samples its values. Call `add_trial` afterwards.

        Args:
            fixed_point: Values to use instead of sampling.
            use_random_sampler: Whether to sample uniformly instead of with the configured sampler.
        """
        # Each candidate has its own seed. With one seed per study, a resumed sweep would repeat its first candidates.
        seed = int(np.random.default_rng([self.config.search.seed, self._candidate_count]).integers(2**32))
        self._candidate_count += 1
        self.optuna_study.sampler = RandomSampler(seed) if use_random_sampler else self._create_sampler(seed)
        if fixed_point is not None:
            self.optuna_study.enqueue_trial(fixed_point)
        self._latest_optuna_trial = self.optuna_study.ask()
        return partial(_suggest_value, self._latest_optuna_trial)

    def add_trial(self, trial: Trial) -> None:
        """Store `trial`, which is either the candidate of the last `start_candidate` call or a promoted trial."""
        if trial.stage == 0:
            self._optuna_trials[trial.number] = self._latest_optuna_trial
        if trial.is_active:
            self._save_trial(trial)

    def record_result(self, trial: Trial, violation: float) -> None:
        """Store a finished trial, and report a first-stage trial to the sampler.

        Args:
            trial: A trial that is no longer active.
            violation: The constraint violation. The sampler avoids regions with positive values, larger ones more.
        """
        if trial.stage > 0:
            self._save_trial(trial)
            return
        optuna_trial = self._optuna_trials[trial.number]
        if CONSTRAINT_KEY not in optuna_trial.constraints:
            optuna_trial.set_constraint(CONSTRAINT_KEY, violation)
        self._save_trial(trial)
        self._finish_optuna_trial(self._optuna_trials.pop(trial.number), trial)

    def _save_trial(self, trial: Trial) -> None:
        if trial.stage == 0:
            self._optuna_trials[trial.number].set_user_attr(RECORD_KEY, trial.to_json())
        else:
            key = f"{PROMOTED_KEY_PREFIX}{trial.number} to stage {trial.stage}"
            self.optuna_study.set_user_attr(key, trial.to_json())

    def _finish_optuna_trial(self, optuna_trial: optuna.Trial, trial: Trial) -> None:
        objectives, has_violation = self.config.objectives, optuna_trial.constraints[CONSTRAINT_KEY] > 0
        if trial.is_trained:
            self.optuna_study.tell(optuna_trial, [trial.metrics[name] for name in objectives])
        elif trial.state == "failed" and not has_violation:
            self.optuna_study.tell(optuna_trial, state=TrialState.FAIL)
        elif self.config.search.sampler == "nsga2":  # NSGA-II ignores pruned trials
            worst_values = [math.inf if direction == "min" else -math.inf for direction in objectives.values()]
            self.optuna_study.tell(optuna_trial, worst_values)
        else:
            self.optuna_study.tell(optuna_trial, state=TrialState.PRUNED)

    def _create_sampler(self, seed: int) -> BaseSampler:
        search = self.config.search
        if search.sampler == "tpe":
            return TPESampler(seed=seed, n_startup_trials=search.startup)
        if search.sampler == "nsga2":
            return _AsynchronousNsga2Sampler(seed=seed, population_size=search.startup)
        return RandomSampler(seed)


def _suggest_value(optuna_trial: optuna.Trial, name: str, dimension: Range | Choice) -> YamlValue:
    if isinstance(dimension, Choice):
        return optuna_trial.suggest_categorical(name, list(dimension.options))
    if dimension.is_integer:
        step = int(dimension.step or 1)
        return optuna_trial.suggest_int(name, int(dimension.low), int(dimension.high), step=step, log=dimension.log)
    return optuna_trial.suggest_float(name, dimension.low, dimension.high, step=dimension.step, log=dimension.log)


def _deserialize_trials(study: optuna.Study) -> list[Trial]:
    attributes = [frozen_trial.user_attrs for frozen_trial in study.get_trials(deepcopy=False)]
    records = [user_attrs[RECORD_KEY] for user_attrs in attributes if RECORD_KEY in user_attrs]
    records += [record for key, record in study.user_attrs.items() if key.startswith(PROMOTED_KEY_PREFIX)]
    return [Trial.from_json(record) for record in records]


def _open_storage(journal_path: Path) -> JournalStorage:
    return JournalStorage(ChecksummedJournal(str(journal_path), _NoOpLock(str(journal_path))))

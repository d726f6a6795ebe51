"""Pydantic models of the sections of a sweep file."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hybridc.migrations import FORMAT_VERSION, migrate_sweep_file
from hybridc.spec import Spec
from hybridc.spec.base import Section
from hybridc.spec.parsing.yaml_text import YamlValue

STATIC_METRICS = (
    "parameters", "neurons", "fan_in", "depth", "longest_delay", "receptive_field", "state_size", "latency",
    "weight_bytes", "state_bytes",
)  # fmt: skip
COST_METRICS = ("loss", "ops", "synops", "macs", "bandwidth", "bandwidth_mev_s", "bandwidth_mb_s")
Direction = Literal["min", "max"]

DEFAULT_TRIAL_COUNT = 24
MAX_TRIAL_COUNT = 100_000


class Bound(Section):
    """A constraint on one metric."""

    min: float | None = None
    """The minimum allowed value of the metric."""
    max: float | None = None
    """The maximum allowed value of the metric."""

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("requires min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min={self.min:g} is greater than max={self.max:g}")
        return self


class Asha(Section):
    """The settings of asynchronous successive halving."""

    grace_epochs: int = Field(2, ge=1)
    """The number of epochs that a trial trains before ASHA may stop it."""
    reduction: int = Field(3, ge=2)
    """ASHA's reduction factor: at each rung, 1/reduction of the trials continue to reduction times the epochs."""


class Stage(Section):
    """A low-cost training stage that precedes full training."""

    set: dict[str, Any]
    """Spec fields that reduce the cost of training in this stage, such as data.limit and train.epochs."""
    keep: float = Field(0.25, gt=0, le=1)
    """The fraction of this stage's trials that is promoted to the next."""


class Finalists(Section):
    """The settings for retraining the best trials."""

    count: int = Field(3, ge=1, le=100)
    """The number of best trials that are retrained as finalists."""
    seeds: int = Field(3, ge=1, le=100)
    """The number of seeds that each finalist is trained with. They differ from the search's seeds."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Spec fields to override for the finalists, such as train.epochs. They use all the data unless data.limit is
    set here."""


class SearchSpec(Section):
    """The sampler, the budget and the stages of a search."""

    trials: int | None = Field(None, ge=1, le=MAX_TRIAL_COUNT)
    """The number of candidates to train. Default: all points of a grid, else 24."""
    minutes: float | None = Field(None, gt=0)
    """The time limit for sampling new candidates, in minutes. Later stages and the finalists run after it."""
    trial_minutes: float | Literal["auto"] | None = "auto"
    """The time limit of a first-stage trial, in minutes of CPU time. `auto` is the minimum of a quarter of
    `minutes` and ten times the median trial duration."""
    sampler: Literal["tpe", "nsga2", "random", "grid"] = "tpe"
    """The Optuna sampler that proposes the candidates."""
    seed: int = Field(0, ge=0)
    """The sampler's seed. TPE and NSGA-II are reproducible only with resources.parallel: 1."""
    startup: int = Field(8, ge=2)
    """The number of random trials before TPE starts; for NSGA-II, the population size."""
    repeats: int = Field(1, ge=1, le=100)
    """The number of seeds that each trial is trained with, from train.seed upwards. Its metrics are their means."""
    asha: Asha | None = None
    """Stop underperforming trials early by asynchronous successive halving (ASHA). `true` uses the default settings."""
    stages: tuple[Stage, ...] = Field((), max_length=8)
    """Low-cost training stages that a candidate must pass, in order, before its full training."""
    finalists: Finalists | None = Finalists()
    """Retrain the best trials on all the data. With `false`, the Pareto front, or every point of a grid, is tested
    without retraining."""
    test_finalists: bool = True
    """Score the finalists on the test split at the end."""

    @field_validator("asha", "finalists", mode="before")
    @classmethod
    def _expand_boolean(cls, value: YamlValue) -> YamlValue:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("trial_minutes", mode="before")
    @classmethod
    def _validate_trial_minutes(cls, value: YamlValue) -> YamlValue:
        if value not in (None, "auto") and not (type(value) in (int, float) and 0 < value < float("inf")):
            raise ValueError(f"invalid value {value!r}\nWrite a positive number, auto, or null for no limit.")
        return value

    @field_validator("sampler", mode="before")
    @classmethod
    def _normalize_sampler_name(cls, value: YamlValue) -> YamlValue:
        return value.lower().replace("-", "").replace("nsgaii", "nsga2") if isinstance(value, str) else value

    @property
    def trial_budget(self) -> int:
        """The maximum number of first-stage trials."""
        return self.trials or (MAX_TRIAL_COUNT if self.sampler == "grid" else DEFAULT_TRIAL_COUNT)


class Resources(Section):
    """The resources that one trial requires."""

    cpus: int = Field(1, ge=1)
    """The number of CPU cores and threads for each trial."""
    gpus: float | None = Field(None, ge=0, le=1)
    """The GPUs for each trial; with a fraction, trials share a GPU. Default: 1 if train.device is cuda, else 0."""
    memory_gb: float | None = Field(None, gt=0)
    """The memory that each trial requires, in GB. Default: estimated from the network."""
    parallel: int | None = Field(None, ge=1)
    """The maximum number of trials that run concurrently. Default: as many as the resources allow."""


class SweepSpec(Section):
    """A sweep file."""

    version: int = Field(FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    """The version of the sweep format. In version 1, the defaults are no finalists and no trial time limit."""
    spec: Path
    """The path of the spec to vary. Paths are relative to the sweep's file."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Fields of the spec to fix, by dotted path."""
    space: dict[str, Any] = Field(min_length=1)
    """The search space: a choice or a range for each field of the spec to vary, by dotted path."""
    objectives: dict[str, Direction] = Field({"accuracy": "max", "ops": "min"}, min_length=1)
    """The metrics to optimize, each with min or max. Default: the task's score, and ops: min."""
    constraints: dict[str, Bound] = Field(default_factory=dict)
    """Bounds that a trial's metrics must satisfy, such as {parameters: {max: 200000}}."""
    search: SearchSpec = SearchSpec()
    resources: Resources = Resources()

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, raw_fields: YamlValue) -> YamlValue:
        return migrate_sweep_file(raw_fields)


FILE_KINDS: dict[str, type[Section]] = {"spec": Spec, "sweep": SweepSpec}

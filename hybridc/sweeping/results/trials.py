"""The state and the results of a trial, and their serialization in the journal."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self, TypedDict

from hybridc.graph import load_spec
from hybridc.migrations import FORMAT_VERSION, migrate_stored_spec, migrate_trial
from hybridc.spec import Spec, dump_spec
from hybridc.spec.load import read_spec
from hybridc.spec.parsing.yaml_text import YamlMapping, parse_yaml
from hybridc.sweeping.config.space import Point
from hybridc.sweeping.results.confidence import Estimate, compute_estimate

type TrialState = Literal["queued", "running", "complete", "infeasible", "stopped", "failed", "rejected"]

# Reports classify trials by these prefixes of the stored `cause`.
INVALID_SPEC_PREFIX = "invalid"
TIME_LIMIT_PREFIX = "too slow"


class TrialRecord(TypedDict):
    """A trial as JSON in the journal, without `version`. `Trial.to_json` maps the attributes to these keys."""

    values: YamlMapping
    point: Point
    state: TrialState
    number: int | None
    stage: int
    promoted_among: int
    continued: bool
    cause: str
    spec: str
    epochs: int
    metrics: dict[str, float]
    samples: int
    sampling_errors: dict[str, float]
    seed_errors: dict[str, float]
    curves: list[list[dict[str, float]]]
    training_seconds: float
    cpu_seconds: float
    started: float
    ended: float


_ATTRIBUTE_BY_KEY = {key: key for key in TrialRecord.__annotations__} | {
    "promoted_among": "candidate_count_at_promotion",
    "continued": "is_warm_started",
    "epochs": "epochs_per_seed",
    "samples": "sample_count",
    "started": "start_time",
    "ended": "end_time",
}


@dataclass
class Trial:
    """One candidate in one stage of a sweep."""

    values: YamlMapping
    """The sampled values, by dotted path."""
    point: Point = field(default_factory=dict)
    """The sampled values, by the sampler's parameter names, which include the branch suffix."""
    state: TrialState = "queued"
    number: int | None = None
    """Identifies the candidate in all stages. None for a rejected candidate, which is never trained."""
    stage: int = 0
    candidate_count_at_promotion: int = 0
    """The number of first-stage trials at the time when this trial was promoted."""
    is_warm_started: bool = False
    """Whether training starts from the candidate's weights of the previous stage."""
    cause: str = ""
    """Why the trial is rejected, failed, stopped or infeasible."""
    spec: str = ""
    """The resolved spec as YAML."""
    epochs_per_seed: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The static metrics, and the validation metrics of the selected weights as means over the seeds."""
    sample_count: int = 0
    """The size of the validation split; 0 if it was not recorded."""
    sampling_errors: dict[str, float] = field(default_factory=dict)
    """The standard errors due to `sample_count`."""
    seed_errors: dict[str, float] = field(default_factory=dict)
    """The standard errors of the means over the seeds."""
    curves: list[list[dict[str, float]]] = field(default_factory=list)
    """For each seed, the validation metrics after each epoch."""
    training_seconds: float = 0.0
    cpu_seconds: float = 0.0
    start_time: float = 0.0
    """A Unix timestamp, as is `end_time`."""
    end_time: float = 0.0

    def __repr__(self) -> str:
        return f"<trial {self.number}, {self.state}: {self.values} -> {self.metrics}>"

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def is_trained(self) -> bool:
        """Whether training ran to completion, in which case the trial has run directories."""
        return self.state in ("complete", "infeasible")

    @property
    def completed_epoch_count(self) -> int:
        """The number of completed epochs, summed over the seeds."""
        return sum(map(len, self.curves))

    def get_estimate(self, name: str) -> Estimate | None:
        """Return the metric `name` with its confidence interval, or None if the trial has no such metric."""
        if name not in self.metrics:
            return None
        sampling_error, seed_error = self.sampling_errors.get(name), self.seed_errors.get(name)
        return compute_estimate(name, self.metrics[name], self.sample_count, sampling_error, seed_error)

    def load_spec(self) -> Spec:
        """Return `spec` parsed and validated. The result is cached."""
        return self._loaded_spec

    @cached_property
    def _loaded_spec(self) -> Spec:
        return load_spec(parse_yaml(self.spec)[0])

    def to_json(self) -> str:
        """Serialize the trial as a `TrialRecord` with the format version."""
        record = {key: getattr(self, attribute) for key, attribute in _ATTRIBUTE_BY_KEY.items()}
        return json.dumps({"version": FORMAT_VERSION, **record})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Deserialize `text`, which is a trial record of any format version."""
        record = migrate_trial(json.loads(text))
        raw_spec = parse_yaml(record["spec"])[0] if record["spec"] else {}
        if migrate_stored_spec(raw_spec) != raw_spec:
            record["spec"] = dump_spec(read_spec(raw_spec, stored=True)[0])
        return cls(**{_ATTRIBUTE_BY_KEY[key]: value for key, value in record.items()})

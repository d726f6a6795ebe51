"""The worker side of a trial: it receives a `Job` and yields a report after each epoch.

Inputs and results are passed by value, so workers need no directory in common with the driver.
"""

import math
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hybridc.data import Data
from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from hybridc.migrations import Record
from hybridc.runs import Origin
from hybridc.runs.archives import load_tensors
from hybridc.runs.records import RunMetrics
from hybridc.runs.run import CHECKPOINT_FILE, WEIGHTS_FILE
from hybridc.runs.source import build_origin, load_training_data
from hybridc.spec import Spec
from hybridc.spec.load import PATH_FIELDS
from hybridc.spec.parsing.yaml_text import parse_yaml

SAMPLE_GROUP_COUNT = 20  # the sampling error is estimated from the variance between this many groups of samples
SAMPLE_GROUP_SIZE = 8
WARMUP_STEP_COUNT = 3  # excluded from timing, because these steps include compilation and calibration


@dataclass(frozen=True)
class Job:
    """The input of a worker for one trial."""

    spec: str
    """The spec as YAML: a worker can validate a spec with a plug-in task only after it has loaded the plug-in."""
    seed_count: int = 1
    thread_count: int = 1
    time_limit_seconds: float = math.inf
    """The limit on CPU time per thread. Unlike wall-clock time, CPU time does not depend on the machine's load."""
    initial_weights: list[bytes] = field(default_factory=list)
    """The serialized weights from which each seed continues; empty to train from a new initialization."""
    run_directories: list[Path] = field(default_factory=list)
    """The run directory of each seed. On a worker, only callbacks write to it."""
    source_runs: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """The result of `read_source_runs`."""


@dataclass(frozen=True)
class RunArtifacts:
    """The content of one seed's run directory."""

    origin: Origin
    metrics: RunMetrics
    weights: bytes
    sampling_errors: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class EpochReport:
    """The result of one epoch."""

    seed_index: int
    history_row: Record
    artifacts: RunArtifacts | None = None
    """Present in the last epoch of each seed."""
    cpu_seconds: float = 0.0
    """The CPU time since the start of the job."""


@dataclass(frozen=True)
class FailureReport:
    """The error that terminated a job."""

    cause: str
    is_caused_by_spec: bool = field(kw_only=True)
    """Whether similar specs are likely to fail too."""


@dataclass(frozen=True)
class TimeLimitReport:
    """The termination of a job whose estimated total duration exceeds its time limit."""

    estimated_seconds: float
    limit_seconds: float


class _TimeLimitError(Exception):
    """Aborts training. Its argument is the estimated total duration in seconds."""


type Report = EpochReport | FailureReport | TimeLimitReport


def read_source_runs(spec: Spec) -> dict[str, dict[str, bytes]]:
    """Read the run directories that `spec` refers to. A missing directory is skipped; the worker reports it.

    Returns:
        For each spec field that names a run, the content of the run's files by file name.
    """
    runs = {}
    for field_name in PATH_FIELDS:
        value: object = spec
        for attribute in field_name.split("."):
            value = getattr(value, attribute, None)
        if field_name != "data.path" and isinstance(value, Path) and value.is_dir():
            files = [file for file in value.iterdir() if file.is_file() and file.name not in (CHECKPOINT_FILE, ".lock")]
            runs[field_name] = {file.name: file.read_bytes() for file in files}
    return runs


def select_scalar_metrics(metrics: Mapping[str, object]) -> dict[str, float]:
    """Return the float entries of `metrics`, and the alias `bandwidth` that sweep files use."""
    scalars = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return scalars | {"bandwidth": scalars["bandwidth_mev_s"]}


def run_job(job: Job) -> Generator[Report, None, None]:
    """Train or convert each seed of `job`.

    Yields:
        An `EpochReport` after each epoch. An exception ends the job with a `FailureReport` or a `TimeLimitReport`.
    """
    import torch

    from hybridc.training import DivergenceError, NoSpikesError

    torch.set_num_threads(job.thread_count)
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield from _train_seeds(job, _load_worker_spec(job, Path(temporary_directory)))
    except _TimeLimitError as error:
        yield TimeLimitReport(error.args[0], job.time_limit_seconds)
    except (DivergenceError, NoSpikesError) as error:
        yield FailureReport(str(error).splitlines()[0], is_caused_by_spec=True)
    except HybridcError as error:
        # The copy of a source run is named after its spec field, so removing the prefix leaves the field name.
        cause = str(error).replace(f"{temporary_directory}{os.sep}", "")
        yield FailureReport(" ".join(cause.split()), is_caused_by_spec=False)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        yield FailureReport(f"crashed in {frame.name}: {type(error).__name__}: {error}", is_caused_by_spec=False)


def _load_worker_spec(job: Job, temporary_directory: Path) -> Spec:
    """Write local copies of the source runs, and return a spec that uses them and the GPU assigned by Ray."""
    for field_name, files in job.source_runs.items():
        (temporary_directory / field_name).mkdir()
        for file_name, content in files.items():
            (temporary_directory / field_name / file_name).write_bytes(content)
    raw_spec = parse_yaml(job.spec)[0]
    overrides = {"train.device": raw_spec["train"]["device"].partition(":")[0]}
    overrides |= {field_name: str(temporary_directory / field_name) for field_name in job.source_runs}
    return load_spec(raw_spec, overrides)


def _train_seeds(job: Job, spec: Spec) -> Iterator[EpochReport]:
    from hybridc.training import NoSpikesError, Trainer
    from hybridc.training.conversion import run_conversion

    start_time = time.process_time()
    data = load_training_data(spec)
    origin = build_origin(data)
    monitor = _TimeLimitMonitor(job, spec.train.epochs)
    for seed_index in range(job.seed_count):
        seed_spec = load_spec(spec, {"train.seed": spec.train.seed + seed_index})
        if spec.convert:
            metrics, weights = run_conversion(seed_spec, data)
        else:
            trainer, weights = Trainer(seed_spec, data), b""
            if job.initial_weights:
                trainer.load_initial_weights(job.initial_weights[seed_index])
            if job.run_directories:
                trainer.folder = job.run_directories[seed_index]
            with closing(trainer):
                while not trainer.finished:
                    history_row = trainer.run_epoch(monitor.on_progress)
                    weights = trainer.serialize_selected_weights() or weights
                    if not trainer.finished:
                        yield EpochReport(seed_index, history_row, cpu_seconds=time.process_time() - start_time)
            metrics = trainer.get_metrics()
            if not metrics["validation"]["bandwidth_mev_s"]:
                raise NoSpikesError("the backbone's output was silent on the validation split")
        sampling_errors = {} if seed_index else estimate_sampling_errors(seed_spec, weights, data)
        artifacts = RunArtifacts(origin, metrics, weights, sampling_errors)
        yield EpochReport(seed_index, metrics["history"][-1], artifacts, time.process_time() - start_time)


class _TimeLimitMonitor:
    """Aborts a job as soon as its mean step time extrapolates to more than the time limit."""

    def __init__(self, job: Job, epochs_per_seed: int) -> None:
        self._job = job
        self._epoch_count = job.seed_count * epochs_per_seed
        self._step_count = 0
        self._warmup_end_time = 0.0

    def on_progress(self, activity: str, batch_number: int, batch_count: int) -> None:
        """Time a step of the training `activity`, which is `batch_number` of the epoch's `batch_count`."""
        if activity != "training":
            return
        self._step_count += 1
        current_time = time.process_time() / self._job.thread_count
        elapsed_seconds = current_time - self._warmup_end_time
        if self._step_count <= WARMUP_STEP_COUNT:
            self._warmup_end_time = current_time
        elif elapsed_seconds > self._job.time_limit_seconds / 10:
            step_seconds = elapsed_seconds / (self._step_count - WARMUP_STEP_COUNT)
            estimated_seconds = step_seconds * batch_count * self._epoch_count
            if estimated_seconds > self._job.time_limit_seconds:
                raise _TimeLimitError(estimated_seconds)


def estimate_sampling_errors(spec: Spec, weights: bytes, data: Data) -> dict[str, float]:
    """Estimate the standard error of each validation metric from its variance between random groups of samples.

    Args:
        spec: The spec of the trained model.
        weights: The serialized `state_dict` of the model.
        data: The dataset whose validation split is evaluated.
    """
    from hybridc.model import compile
    from hybridc.training.evaluation.metrics import compute_metrics

    model = compile(spec, backend=spec.train.backend)
    model.load_state_dict(load_tensors(weights, Path(WEIGHTS_FILE)))
    model.to(spec.train.device)
    split = data.validation
    group_count = min(SAMPLE_GROUP_COUNT, len(split))
    group_size = min(SAMPLE_GROUP_SIZE, len(split) // group_count)
    indices = np.random.default_rng(0).permutation(len(split))
    groups = indices[: group_count * group_size].reshape(group_count, group_size)
    rows = [select_scalar_metrics(compute_metrics(model, split, indices=group)) for group in groups]
    columns = {name: [row[name] for row in rows if math.isfinite(row[name])] for name in rows[0]}
    scale = math.sqrt(group_size / len(split))
    return {name: statistics.stdev(column) * scale for name, column in columns.items() if len(column) > 1}

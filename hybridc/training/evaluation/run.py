"""Evaluation of a stored run on one split of a dataset."""

from collections.abc import Mapping
from os import PathLike

from torch import nn

from hybridc.data import Data, load_data
from hybridc.data.datasets.sequences import SampleSource
from hybridc.data.events import Progress
from hybridc.errors import Diagnostic, InputError
from hybridc.model.conversion import convert_to_analog
from hybridc.runs import Run, load
from hybridc.runs.overrides import apply_run_overrides, get_evaluation_fields
from hybridc.runs.scoring import select_evaluation_samples
from hybridc.runs.source import parse_data_argument, read_inherited_lineage
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.spec.train import DEFAULT_PJ_PER_OP
from hybridc.tasks import build_objective
from hybridc.training.evaluation.metrics import compute_metrics
from hybridc.training.evaluation.timeline import compute_area_ratio
from hybridc.training.records import Metrics

SPLIT_NAMES = ("train", "validation", "test")


def evaluate(
    run: str | PathLike[str],
    data: str | PathLike[str] | SampleSource = None,
    *,
    split: str = "test",
    overrides: Mapping[str, YamlValue] | None = None,
    pj_per_op: float = DEFAULT_PJ_PER_OP,
    head: nn.Module | None = None,
    backend: str = "auto",
    device: str = "cpu",
    progress: Progress | None = None,
) -> Metrics:
    """Evaluate a run, and return the object that `hybridc eval --json` prints.

    Args:
        run: The run's directory.
        data: The dataset, as in `train`. Defaults to the one that the run was trained on.
        split: "train", "validation" or "test".
        overrides: Values that replace those of the run's spec, by dotted field path.
        pj_per_op: The energy of one operation in picojoules.
        head: An instance of the custom head, if the run was trained with one.
        backend: "auto", "event", "triton" or "torch".
        device: "cpu", "cuda", "cuda:N" or "mps".
        progress: Called while data is loaded and after each batch.
    """
    if split not in SPLIT_NAMES:
        raise InputError(Diagnostic(f"unknown split {split!r}", f"Choose one of {', '.join(SPLIT_NAMES)}."))
    if not 0 < pj_per_op < float("inf"):
        raise InputError(Diagnostic(f"invalid pj_per_op {pj_per_op}", "Use a finite positive number."))
    run = Run.open(run)
    dataset = load_run_data(run, data, overrides, progress)
    has_other_data = data is not None or "data.path" in (overrides or {})
    selection = select_evaluation_samples(run, dataset, split, other_data=has_other_data)
    task_overrides = {f"task.{name}": getattr(dataset.spec.task, name) for name in run.spec.task.evaluation_fields}
    samples, model = selection.samples, load(run, backend, head, task_overrides, device)
    metrics = compute_metrics(model, samples, progress, "evaluating", has_custom_head=head is not None, over_time=True)
    metrics |= build_objective(model).compute_evaluation_metrics(samples)
    if run.spec.convert:
        ann = convert_to_analog(model, run.metrics["scales"])
        metrics["ann"] = ann_metrics = compute_metrics(ann, samples, progress, "evaluating the ANN", over_time=True)
        metrics["area_ratio"] = compute_area_ratio(metrics["over_time"], ann_metrics["over_time"], run.spec.task.metric)
    epoch_count, planned_count = run.metrics["epochs"], run.spec.train.epochs
    is_finished = bool(run.spec.convert) or run.metrics.get("finished", epoch_count >= planned_count)
    notes = list(selection.notes)
    if not is_finished:
        notes.append(f"This run is unfinished: it has trained for {epoch_count} of {planned_count} epochs.")
    return {
        "split": selection.split,
        **metrics,
        "seen": selection.excluded_count,
        "finished": is_finished,
        "notes": notes,
        "class_names": list(run.class_names),
        "left_out": samples.unused_event_fraction,
        "pj_per_op": pj_per_op,
        "energy_uj": metrics["ops"] * pj_per_op * 1e-6,
    }


def load_run_data(
    run: Run,
    data: str | PathLike[str] | SampleSource = None,
    overrides: Mapping[str, YamlValue] | None = None,
    progress: Progress | None = None,
) -> Data:
    """Load a dataset with the preprocessing and the splits of `run`.

    Args:
        run: A stored run.
        data: The dataset, as in `evaluate`.
        overrides: Values for the spec fields that may change in evaluation, by dotted field path.
        progress: Called while the data is loaded.
    """
    require_data(run, data)
    data_overrides, samples = parse_data_argument(data)
    spec = apply_run_overrides(run.spec, {**(overrides or {}), **data_overrides}, get_evaluation_fields(run.spec))
    return load_data(spec, samples, progress, require_all_classes=False, lineage=read_inherited_lineage(run))


def require_data(run: Run, data: object) -> None:
    """Raise an InputError if no dataset is available for `run`.

    Args:
        run: A stored run.
        data: The caller's `data` argument. It may be None only if the run's spec specifies a dataset.
    """
    if run.origin.has_custom_data and data is None:
        remedy = "Pass a dataset directory with --data or, in Python, the samples as `data`."
        raise InputError(Diagnostic("this run was trained on samples given in Python", remedy, run.path))

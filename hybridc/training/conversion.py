"""Conversion of a trained ReLU run to a run of integrate-and-fire neurons, without further training."""

import time
from os import PathLike
from pathlib import Path

import numpy as np

from hybridc.data import Data
from hybridc.data.datasets.sequences import SampleSource
from hybridc.data.events import Progress
from hybridc.errors import Diagnostic, InputError
from hybridc.graph import load_spec
from hybridc.model.conversion import compute_activation_scales, convert_to_spiking
from hybridc.runs import Run, get_default_output_directory, load, lock_output_directory
from hybridc.runs.records import RunMetrics
from hybridc.runs.run import ORIGIN_FILE, serialize_tensors
from hybridc.runs.scoring import map_labels_to_run
from hybridc.runs.source import build_origin, load_training_data, parse_data_argument
from hybridc.spec import Spec
from hybridc.spec.conversion import DEFAULT_PERCENTILE, DEFAULT_STEPS_PER_FRAME
from hybridc.training.evaluation.metrics import compute_metrics, get_history_columns
from hybridc.training.evaluation.run import require_data

SCALING_SAMPLE_COUNT = 256
SCALING_BATCH_SIZE = 8  # all activations of a batch are in memory at once


def convert(
    run: str | PathLike[str],
    steps_per_frame: int = DEFAULT_STEPS_PER_FRAME,
    out: str | PathLike[str] | None = None,
    *,
    percentile: float = DEFAULT_PERCENTILE,
    data: str | PathLike[str] | SampleSource = None,
    backend: str = "auto",
    progress: Progress | None = None,
) -> Run:
    """Convert a ReLU run to a spiking network, and store the result as a new run.

    Args:
        run: The directory of the source run.
        steps_per_frame: The number of simulation steps for each input frame.
        out: The output directory. Defaults to runs/NAME-snn.
        percentile: The percentile of each layer's positive activations that maps to the maximum firing rate.
        data: The dataset, as in `evaluate`. The activations are measured on its training split.
        backend: The backend that validates the converted network.
        progress: Called while data is loaded and after each validation batch.
    """
    source_run = Run.open(run)
    if source_run.spec.convert:
        raise InputError(Diagnostic("this run is already converted", "Pass its source run instead.", source_run.path))
    convert_section = {"run": str(source_run.path), "steps_per_frame": steps_per_frame, "percentile": percentile}
    require_data(source_run, data)
    data_overrides, samples = parse_data_argument(data)
    spec = load_spec(source_run.spec, {"convert": convert_section, **data_overrides})
    output_run = Run(get_default_output_directory(f"{spec.name}-snn", resume=False) if out is None else Path(out))
    with lock_output_directory(output_run.path, ORIGIN_FILE, resume=None):
        dataset = load_training_data(spec, samples, progress, require_all_classes=False)
        metrics, weights = run_conversion(spec, dataset, backend, progress)
        source_origin = source_run.origin
        origin = build_origin(
            dataset, has_custom_data=source_origin.has_custom_data, has_custom_head=source_origin.has_custom_head
        )
        output_run.write_definition(spec, origin.model_copy(update={"class_names": source_run.class_names}))
        output_run.write_results(metrics, weights)
    return output_run


def run_conversion(
    spec: Spec, data: Data, backend: str = "auto", progress: Progress | None = None
) -> tuple[RunMetrics, bytes]:
    """Convert the run `spec.convert.run`, and return the contents of the new run's metrics.json and weights.pt.

    Args:
        spec: The source run's spec, with a `convert` section added.
        data: The dataset's splits.
        backend: The backend that validates the converted network.
        progress: Called after each validation batch.

    Raises:
        InputError: If the source run's validation score is at chance level.
    """
    assert spec.convert and spec.convert.run
    start_time, source_run = time.perf_counter(), Run.open(spec.convert.run)
    source_metrics = source_run.metrics.get("validation")  # absent for a saved model
    if source_metrics and source_run.spec.task.load_component("objective").is_at_chance(source_metrics):
        cause = "cannot convert a run that is no better than chance on its validation split"
        raise InputError(Diagnostic(cause, "Train it for more epochs, or at a higher train.lr.", source_run.path))
    ann = load(source_run)
    indices = np.random.default_rng(spec.train.seed).permutation(len(data.train))[:SCALING_SAMPLE_COUNT]
    batches = map(data.train.batch, np.array_split(indices, -(-len(indices) // SCALING_BATCH_SIZE)))
    scales = compute_activation_scales(ann, batches, spec.convert.percentile)
    snn = convert_to_spiking(ann, spec, scales, backend)
    validation_split = data.validation.remap_labels(map_labels_to_run(source_run, data))
    validation_metrics = compute_metrics(snn, validation_split, progress)
    row = {"epoch": 1, **get_history_columns(validation_metrics), "seconds": time.perf_counter() - start_time}
    metrics: RunMetrics = {
        **source_run.metrics,
        "backend": snn.backend,
        "scales": scales,
        "validation": validation_metrics,
        "history": [row],
        "epochs": 1,
        "best_epoch": 1,
        "seconds": row["seconds"],
    }
    return metrics, serialize_tensors(snn.state_dict())

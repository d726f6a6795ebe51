"""Training of one spec with several seeds, and aggregation of the test metrics."""

import math
import statistics
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path

from hybridc.data.datasets.sequences import SampleSource
from hybridc.data.events import Progress
from hybridc.errors import Diagnostic, InputError
from hybridc.graph import load_spec
from hybridc.runs import Run, get_default_output_directory, lock_output_directory, stored
from hybridc.spec import Spec
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.training.evaluation.run import evaluate
from hybridc.training.records import Metrics, SeedSummary
from hybridc.training.run import train
from hybridc.training.trainer import Trainer

SUMMARY_FILE = "seeds.json"
MAX_SEED_COUNT = 100


def train_seeds(
    spec: str | Path | Mapping[str, YamlValue] | Spec,
    seeds: int,
    data: str | PathLike[str] | SampleSource = None,
    out: str | PathLike[str] | None = None,
    *,
    overrides: Mapping[str, YamlValue] | None = None,
    resume: bool = False,
    backend: str = "auto",
    progress: Progress | None = None,
    on_epoch: Callable[[Run, Trainer], None] | None = None,
) -> Metrics:
    """Train a spec with consecutive seeds, and evaluate each run on the test split.

    Args:
        spec: The path of a YAML spec, its content as a mapping, or a validated spec.
        seeds: The number of seeds, counted from `train.seed`.
        data: The dataset, as in `train`.
        out: The output directory, which receives seed-N/ and seeds.json. Defaults to runs/NAME-seeds.
        overrides: Values that replace the spec's, by dotted field path.
        resume: Continue the runs in `out`.
        backend: The backend, as in `train`.
        progress: Called while data is loaded and after each batch.
        on_epoch: Called for each run, as in `train`.

    Returns:
        The `SeedSummary` that seeds.json contains, with the output directory added as `folder`.
    """
    if not 2 <= seeds <= MAX_SEED_COUNT:
        raise InputError(Diagnostic(f"invalid seed count {seeds}", f"Use from 2 to {MAX_SEED_COUNT} seeds."))
    spec = load_spec(spec, overrides)
    output_directory = get_default_output_directory(f"{spec.name}-seeds", resume=resume) if out is None else Path(out)
    metric_names = [*spec.task.scores, "ops", "bandwidth_mev_s"]
    rows: list[Metrics] = []
    with lock_output_directory(output_directory, SUMMARY_FILE, resume=resume) as is_resumed:
        if not is_resumed:
            stored.write_json(output_directory / SUMMARY_FILE, {"runs": []})
        for seed in range(spec.train.seed, spec.train.seed + seeds):
            seed_spec, run_directory = load_spec(spec, {"train.seed": seed}), output_directory / f"seed-{seed}"
            run = train(
                seed_spec, data, run_directory, resume=resume, backend=backend, progress=progress, on_epoch=on_epoch
            )
            custom_data = data if run.origin.has_custom_data else None
            test_metrics = evaluate(run, custom_data, backend=backend, device=spec.train.device, progress=progress)
            row: Metrics = {"seed": seed, "folder": run.path.name, "at_chance": run.metrics["at_chance"]}
            rows.append(row | {name: test_metrics[name] for name in metric_names})
        columns = {name: [row[name] for row in rows] for name in metric_names}
        summary: SeedSummary = {
            "split": test_metrics["split"],
            "samples": test_metrics["samples"],
            "notes": test_metrics["notes"],
            "runs": rows,
            "mean": {name: statistics.fmean(values) for name, values in columns.items()},
            "standard_error": {name: statistics.stdev(values) / math.sqrt(seeds) for name, values in columns.items()},
        }
        stored.write_json(output_directory / SUMMARY_FILE, summary)
    return {**summary, "folder": str(output_directory)}

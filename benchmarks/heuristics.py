"""Disables each training heuristic in turn, and reports the change in validation accuracy and operations.

python -m benchmarks.heuristics DATA... [--seeds 5] [--setting NAME] [--log FILE]

Each DATA is a dataset directory named nmnist, ncars or braille. Settings whose dataset is missing are skipped.
The validation split is divided in two: the trainer selects its epoch on one subset, and the selected weights are
scored on the other, so that epoch selection cannot inflate the score. The test split is never read.
"""

import json
import math
import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import typer

from hybridc.data import Data, load_data
from hybridc.graph import load_spec
from hybridc.spec import Spec
from hybridc.spec.train import DEFAULT_FIRING_RATE
from hybridc.training import DivergenceError, NoSpikesError, Trainer
from hybridc.training.evaluation.metrics import compute_metrics
from hybridc.training.rates import penalties
from hybridc.training.rates.reinitialization import DeadLayerReinitializer

SPEC_DIRECTORY = Path(__file__).parent.parent / "specs"
SELECTION_SAMPLE_COUNT, MAX_SCORED_SAMPLE_COUNT = 100, 1000
RATES_PACKAGE = "hybridc.training.rates"


@dataclass(frozen=True)
class Ablation:
    """The spec overrides, and the replacements by import path, that disable one heuristic."""

    overrides: Mapping[str, object] = field(default_factory=dict)
    patches: Mapping[str, object] = field(default_factory=dict)


class Setting(NamedTuple):
    """A baseline configuration, and the ablations that are compared with it."""

    dataset_name: str
    spec_name: str
    overrides: Mapping[str, object]
    ablation_names: tuple[str, ...]


class Result(NamedTuple):
    """The outcome of one training."""

    accuracy: float  # chance level if the training failed
    ops: float  # per sample; NaN if the training failed
    checksum: float  # of the selected weights
    no_op_ablations: frozenset[str] = frozenset()  # those that would reproduce this training exactly


def draw_default_weight(layer, graph):
    """Draw weights as `nn.Conv2d` does."""
    return torch.nn.init.kaiming_uniform_(torch.empty(layer.weight_shape), a=math.sqrt(5))


def compute_uncapped_penalty(rollout, graph, train_config):
    return penalties.compute_penalty(rollout, graph, train_config.model_copy(update={"rate_band": None}))


def return_zero(*_):
    return 0


ABLATIONS = {
    "weight_init": Ablation(patches={"hybridc.model.initialization.draw_weight": draw_default_weight}),
    "calibration": Ablation(patches={"hybridc.model.calibration.calibrate_weights": return_zero}),
    "auto_rate": Ablation({"train.initial_rate": DEFAULT_FIRING_RATE}),
    "band_loss": Ablation(patches={f"{RATES_PACKAGE}.penalties.RateBand.compute_loss": return_zero}),
    "min_spikes": Ablation(patches={f"{RATES_PACKAGE}.penalties.MIN_LAYER_SPIKES": 0}),
    "penalty_cap": Ablation(patches={"hybridc.training.trainer.compute_penalty": compute_uncapped_penalty}),
    "reinitialization": Ablation(
        patches={f"{RATES_PACKAGE}.reinitialization.DeadLayerReinitializer.reinitialize_layers": return_zero}
    ),
    "identity_init": Ablation(patches={f"{RATES_PACKAGE}.identity_init.initialize_near_identity": return_zero}),
    "lr_cap": Ablation(patches={f"{RATES_PACKAGE}.identity_init.MAX_SPIKING_LR": math.inf}),
    "centering": Ablation(patches={f"{RATES_PACKAGE}.chains.center_gradients": return_zero}),
    "norm_refresh": Ablation(patches={"hybridc.training.trainer.refresh_statistics": return_zero}),
    "count_floor": Ablation({"train.floor_count_variance": False}),
    "variance_floor": Ablation({"head.variance_floor": 0}),
    "keep_best": Ablation({"train.keep": "best"}),
    "keep_last": Ablation({"train.keep": "last"}),
}
INITIALIZATION = ("weight_init", "calibration", "auto_rate", "min_spikes")
BAND = ("band_loss", "reinitialization")
STATISTICS = ("norm_refresh", "count_floor")
SELECTION = ("keep_best", "keep_last")
HYBRID = (*INITIALIZATION, *BAND, *STATISTICS, "variance_floor", *SELECTION)

SHORT_TRAINING = {"data.limit": 2000, "train.epochs": 4}
NMNIST = SHORT_TRAINING | {
    "input.dt_ms": 10,
    "input.steps": 12,
    "backbone.growth": 4,
    "data.augment.join": 0,
    "data.split.validation": 0.02,
}
NCARS = SHORT_TRAINING | {"train.initial_rate": "auto", "data.split.validation": 0.1}
BRAILLE = {
    "backbone.growth": 64,
    "backbone.blocks": 2,
    "data.split.validation": 0.4,
    "train.epochs": 15,
    "train.initial_rate": "auto",
    "train.keep": "auto",
}
FFSNN = NMNIST | {"input.dt_ms": 8}
RESNET = NMNIST | {"backbone.family": "ms_resnet", "backbone.layers_per_block": 3, "input.dt_ms": 25, "input.steps": 4}
RELU_SURROGATE = {"neuron.surrogate": "relu"}  # no gradient below the threshold, so layers can become silent
CONSTANT_LR = RELU_SURROGATE | {"train.schedule.kind": "constant"}

SETTINGS = {
    "nmnist": Setting("nmnist", "densenet", NMNIST, HYBRID),
    "ncars": Setting("ncars", "ncars_quick", NCARS, HYBRID),
    "braille": Setting("braille", "braille", BRAILLE, HYBRID),
    "ffsnn": Setting("nmnist", "ffsnn", FFSNN, (*INITIALIZATION, *BAND, "identity_init", "centering", *SELECTION)),
    "resnet": Setting("nmnist", "vgg", RESNET, ("identity_init", "lr_cap", "reinitialization")),
    # The following settings destabilize training, to trigger the heuristics that are inactive above.
    "high_lr": Setting("braille", "braille", BRAILLE | CONSTANT_LR | {"train.lr": 0.1}, BAND + STATISTICS + SELECTION),
    "constant_lr": Setting(
        "nmnist",
        "densenet",
        NMNIST | CONSTANT_LR | {"train.lr": 0.05, "train.epochs": 3},
        BAND + STATISTICS + SELECTION,
    ),
    "ffsnn_relu": Setting("nmnist", "ffsnn", FFSNN | RELU_SURROGATE | {"train.lr": 0.03}, BAND),
    "penalty": Setting("braille", "braille", BRAILLE | {"train.penalties.activity": 1000}, (*BAND, "penalty_cap")),
    "dead_layers": Setting(
        "nmnist", "densenet", NMNIST | {"train.lr": 0.2, "train.keep": "last"}, ("reinitialization",)
    ),
    "unfloored_norm": Setting("braille", "braille", BRAILLE | {"head.variance_floor": 0}, STATISTICS),
}


def find_no_op_ablations(trainer: Trainer, *, was_reinitialized: bool) -> frozenset[str]:
    """Return the ablations whose heuristic had no effect on the completed training of `trainer`."""
    band, selector = trainer.band, trainer.selector
    initial_rate = penalties.compute_initial_rate(trainer.model.graph, trainer.train_config)
    is_no_op = {
        "auto_rate": initial_rate == DEFAULT_FIRING_RATE,
        "min_spikes": bool((band.initial_rates[band.mask] == initial_rate).all()),
        "reinitialization": not was_reinitialized,
        "keep_best": selector.selected is selector.best,
        "keep_last": selector.selected is selector.last,
    }
    return frozenset(name for name, value in is_no_op.items() if value)


def run_training(spec: Spec, data: Data, ablation: Ablation) -> Result:
    """Train `spec` with `ablation` applied, and score the selected weights on held-out validation samples."""
    spec = load_spec(spec, ablation.overrides)
    indices = np.random.default_rng(0).permutation(len(data.validation))
    selection_indices, scored_indices = np.split(indices, [SELECTION_SAMPLE_COUNT])
    reinitialize_layers, reinitializations = DeadLayerReinitializer.reinitialize_layers, []

    def record_reinitialization(*arguments):
        reinitializations.append(reinitialize_layers(*arguments))
        return reinitializations[-1]

    with ExitStack() as stack:
        stack.enter_context(patch.object(DeadLayerReinitializer, "reinitialize_layers", record_reinitialization))
        validate_subset = partial(compute_metrics, indices=selection_indices)
        for target, replacement in {
            "hybridc.training.trainer.compute_metrics": validate_subset,
            **ablation.patches,
        }.items():
            stack.enter_context(patch(target, replacement))
        trainer = Trainer(spec, data)
        try:
            while not trainer.finished:
                trainer.run_epoch()
        except (DivergenceError, NoSpikesError):
            return Result(1 / spec.task.classes, math.nan, math.nan)
    weights = trainer.selector.selected.weights
    trainer.model.load_state_dict(weights)
    metrics = compute_metrics(trainer.model, data.validation, indices=scored_indices[:MAX_SCORED_SAMPLE_COUNT])
    checksum = sum(float(tensor.double().abs().sum()) for tensor in weights.values())
    no_op_ablations = find_no_op_ablations(trainer, was_reinitialized=any(reinitializations))
    return Result(metrics["accuracy"], metrics["ops"], checksum, no_op_ablations)


def run_setting(setting: Setting, data_directory: Path, seed_count: int) -> Iterator[tuple[str, list[Result]]]:
    """Yield the name and the results by seed of the baseline, and then of each ablation."""
    spec_path = SPEC_DIRECTORY / f"{setting.spec_name}.yaml"
    overrides = {**setting.overrides, "data.path": str(data_directory)}
    specs = [load_spec(spec_path, overrides | {"train.seed": seed}) for seed in range(seed_count)]
    data = load_data(specs[0])
    baselines = [run_training(spec, data, Ablation()) for spec in specs]
    yield "baseline", baselines
    for name in setting.ablation_names:
        results = [
            baseline if name in baseline.no_op_ablations else run_training(spec, data, ABLATIONS[name])
            for spec, baseline in zip(specs, baselines, strict=True)
        ]
        yield name, results


def format_percentage(values: list[float], sign: str = "") -> str:
    """Format the mean and standard error of fractions as percentages."""
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{100 * statistics.fmean(values):{sign}.1f} ± {100 * standard_error:.1f}"


def format_row(setting_name: str, ablation_name: str, results: list[Result], baselines: list[Result]) -> str:
    pairs = list(zip(results, baselines, strict=True))
    cells = [
        setting_name,
        ablation_name,
        str(sum(result is not baseline and result.checksum != baseline.checksum for result, baseline in pairs)),
        format_percentage([result.accuracy for result in results]),
        format_percentage([result.accuracy - baseline.accuracy for result, baseline in pairs], sign="+"),
        f"{statistics.fmean(result.ops for result in results) / 1e6:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main(
    data_directories: Annotated[list[Path], typer.Argument(exists=True, metavar="DATA...", help="The datasets.")],
    seeds: Annotated[int, typer.Option(min=2, help="The number of seeds.")] = 5,
    setting: Annotated[list[str] | None, typer.Option(help=f"Repeatable. Default: {', '.join(SETTINGS)}.")] = None,
    log: Annotated[Path | None, typer.Option(help="Append each seed's results to this file, as JSON lines.")] = None,
) -> None:
    """Print a Markdown table with one row for each setting and ablation. Changes are paired by seed."""
    if unknown_names := set(setting or ()) - SETTINGS.keys():
        raise typer.BadParameter(f"unknown setting {', '.join(unknown_names)}; expected one of {', '.join(SETTINGS)}")
    directories = {directory.name: directory for directory in data_directories}
    dataset_names = sorted({value.dataset_name for value in SETTINGS.values()})
    if unknown_names := directories.keys() - set(dataset_names):
        raise typer.BadParameter(f"unknown dataset {', '.join(unknown_names)}; expected one of {dataset_names}")
    torch.set_num_threads(1)
    print(f"| setting | ablation | seeds affected | accuracy, % | change | M operations |\n{'|---' * 6}|")
    for setting_name in setting or SETTINGS:
        if not (directory := directories.get(SETTINGS[setting_name].dataset_name)):
            continue
        results_by_name = {}
        for ablation_name, results in run_setting(SETTINGS[setting_name], directory, seeds):
            results_by_name[ablation_name] = results
            print(format_row(setting_name, ablation_name, results, results_by_name["baseline"]), flush=True)
            if log:
                record = {"setting": setting_name, "ablation": ablation_name}
                record |= {
                    "accuracy": [result.accuracy for result in results],
                    "ops": [result.ops for result in results],
                }
                with log.open("a") as file:
                    print(json.dumps(record), file=file)


if __name__ == "__main__":
    typer.run(main)

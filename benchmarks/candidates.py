"""Trains random networks on a small simulated task, and counts those that become silent or fail to learn.

python -m benchmarks.candidates [--count 200] [--first 0] [--set train.rate_band=null]
"""

import argparse
import functools
import math
import time

import numpy as np
import torch

from hybridc.data import load_data
from hybridc.data.datasets.builtin.shapes import simulate_moving_shape
from hybridc.graph import load_spec
from hybridc.neurons import SURROGATES
from hybridc.spec import parse_overrides
from hybridc.spec.parsing.yaml_text import YamlMapping
from hybridc.training import DivergenceError, NoSpikesError, Trainer

FAMILIES = ("densenet", "densesep", "vgg", "ffsnn", "ffann", "rollout")
CLASSES = ["bar", "pillar"]
MIN_ACCURACY = 0.7  # 3.6 standard errors above chance, on 80 validation samples
EPOCH_COUNTS = (3, 12)  # a candidate below MIN_ACCURACY is retrained from scratch with the next count
SIZE, DURATION_MS, STEP_COUNT = 16, 48, 6
SAMPLE_COUNTS = {"train": 320, "validation": 80, "test": 2}


def draw_candidate(seed: int) -> YamlMapping:
    """Return a random spec. Its input window is extended by its shortest delay, so all events reach its output."""
    rng = np.random.default_rng(seed)
    family, block_count, layers_per_block = str(rng.choice(FAMILIES)), int(rng.integers(1, 5)), int(rng.integers(1, 7))
    spec: YamlMapping = {
        "name": f"{family} {block_count}x{layers_per_block}",
        "backbone": {
            "family": family,
            "growth": int(rng.integers(2, 5)),
            "blocks": block_count,
            "layers_per_block": layers_per_block,
        },
        "neuron": {"surrogate": str(rng.choice(sorted(SURROGATES)))},
        "task": {"classes": len(CLASSES)},
        "data": {"dataset": "folder"},
        "train": {"batch_size": 8, "lr": math.exp(rng.uniform(math.log(1e-3), math.log(3e-2)))},
    }
    spec["train"]["seed"] = seed
    if family == "rollout":
        return spec | {
            "input": {"size": SIZE, "duration_ms": DURATION_MS, "frames": 1},
            "neuron": {"model": "relu"},
            "outputs": {"per_frame": True},
            "head": {"stacks": []},
        }
    delay = {
        "vgg": 1 + block_count * (layers_per_block + 1),
        "densenet": 1 + block_count,
        "densesep": 1 + block_count,
    }.get(family, 0)
    return spec | {"input": {"size": SIZE, "dt_ms": DURATION_MS / STEP_COUNT, "steps": STEP_COUNT + delay}}


@functools.cache
def simulate_recordings() -> dict[str, list[tuple[np.ndarray, int]]]:
    rng = np.random.default_rng(0)
    return {
        split: [
            (simulate_moving_shape(CLASSES[i % 2], (SIZE, SIZE), DURATION_MS * 1000, rng), i % 2) for i in range(count)
        ]
        for split, count in SAMPLE_COUNTS.items()
    }


def train_candidate(candidate: YamlMapping, overrides: YamlMapping) -> tuple[float, bool]:
    """Return the validation accuracy, and whether any layer is silent after training."""
    spec = load_spec(candidate, overrides)
    trainer = Trainer(spec, load_data(spec, simulate_recordings()))
    try:
        while not trainer.finished:
            trainer.run_epoch()
    except (NoSpikesError, DivergenceError) as error:
        return 0.0, isinstance(error, NoSpikesError)
    metrics = trainer.get_metrics()["validation"]
    return metrics["accuracy"], min(metrics["rates"].values()) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    silent_count = learned_count = 0
    for seed in range(arguments.first, arguments.first + arguments.count):
        candidate, start_time = draw_candidate(seed), time.process_time()
        is_silent = False
        for epoch_count in EPOCH_COUNTS:
            accuracy, has_silent_layer = train_candidate(
                candidate, {"train.epochs": epoch_count} | parse_overrides(arguments.set)
            )
            is_silent |= has_silent_layer
            if accuracy >= MIN_ACCURACY:
                break
        silent_count, learned_count = silent_count + is_silent, learned_count + (accuracy >= MIN_ACCURACY)
        print(
            f"{seed:3} {candidate['name']:13} growth {candidate['backbone']['growth']}"
            f" {candidate['neuron'].get('surrogate', ''):12} lr {candidate['train']['lr']:.4f} {accuracy:6.1%}"
            f" after {epoch_count:2} epochs {time.process_time() - start_time:5.1f} s{' silent' * is_silent}",
            flush=True,
        )
    print(f"Of {arguments.count}, {silent_count} have a silent layer and {learned_count} reach {MIN_ACCURACY:.0%}.")


if __name__ == "__main__":
    main()

"""Measures the CPU time of the backbone's inference in floats and with 8-bit weights, on one thread.

python -m benchmarks.integers NMNIST
"""

import statistics
import sys
import time
import timeit
from pathlib import Path

import torch

import hybridc

SPEC_DIRECTORY = Path(__file__).parent.parent / "specs"
CASES = (("densenet", 8), ("vgg", 16), ("densenet", 32))
BATCH_SIZE, REPEAT_COUNT, FIRING_RATE = 8, 9, 0.01


@torch.no_grad()
def measure_ms_per_sample(model: hybridc.Model, x: hybridc.EventBatch) -> float:
    model.eval().backbone(x)
    seconds = timeit.repeat(lambda: model.backbone(x), timer=time.process_time, number=1, repeat=REPEAT_COUNT)
    return 1000 * statistics.median(seconds) / BATCH_SIZE


def main(nmnist_directory: Path) -> None:
    torch.set_num_threads(1)
    recordings = [hybridc.read_events(path) for path in sorted(nmnist_directory.glob("Train/0/*.bin"))[:BATCH_SIZE]]
    for name, growth in CASES:
        times_ms = []
        for overrides in ({}, {"backbone.quantize.weights": 8}):
            torch.manual_seed(0)
            model = hybridc.compile(SPEC_DIRECTORY / f"{name}.yaml", {"backbone.growth": growth} | overrides)
            x = hybridc.EventBatch.from_events(recordings, model.spec)
            model.backbone.calibrate(x, FIRING_RATE)
            times_ms.append(measure_ms_per_sample(model, x))
        float_ms, int8_ms = times_ms
        print(f"{name}, growth {growth}: float {float_ms:.2f} ms, 8 bits {int8_ms:.2f} ms, {float_ms / int8_ms:.2f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

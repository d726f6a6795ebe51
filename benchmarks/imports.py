"""Times a training step of networks from snnTorch and SpikingJelly, before and after `hybridc.from_torch`.

python -m benchmarks.imports [--only cnn]
"""

import argparse
import logging

import torch

import hybridc
from benchmarks.library_networks import NETWORKS, calibrate_firing_rates
from benchmarks.timing import measure_seconds

SENSOR_SIDE, STEP_COUNT, BATCH_SIZE, WIDTH, CLASS_COUNT = 34, 50, 16, 16, 10  # sensor and classes as in N-MNIST
INPUT_RATE, FIRING_RATE = 0.02, 0.03
REPEAT_COUNT = 3


def measure_step_seconds(network, run_network, x):
    """Time forward, loss, backward and Adam. The learning rate is zero, so every repeat has the same spikes."""
    optimizer, labels = torch.optim.Adam(network.train().parameters(), lr=0), torch.arange(BATCH_SIZE) % CLASS_COUNT

    def run_step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(run_network(x), labels).backward()
        optimizer.step()

    return min(measure_seconds(run_step) for _ in range(REPEAT_COUNT))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only networks whose name contains this string")
    arguments = parser.parse_args()
    logging.getLogger("hybridc").setLevel(logging.ERROR)
    for build_network in (build_network for build_network in NETWORKS if arguments.only in build_network.__name__):
        torch.manual_seed(0)
        (network, run_network), x = (
            build_network(SENSOR_SIDE, WIDTH, CLASS_COUNT),
            (torch.rand(BATCH_SIZE, STEP_COUNT, 2, SENSOR_SIDE, SENSOR_SIDE) < INPUT_RATE).float(),
        )
        calibrate_firing_rates(network, run_network, x[:2], FIRING_RATE)
        model, events = hybridc.from_torch(network, x[:2]), hybridc.EventBatch.from_dense(x)
        original_seconds = measure_step_seconds(network, run_network, x)
        imported_seconds = measure_step_seconds(model, model, events)
        name = build_network.__name__.removeprefix("build_")
        speedup = original_seconds / imported_seconds
        row = f"{name:24}{1e3 * original_seconds:7.0f} ms{1e3 * imported_seconds:7.0f} ms{speedup:6.1f}x"
        print(row, model.backend, flush=True)


if __name__ == "__main__":
    main()

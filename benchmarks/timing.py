"""Time and memory measurements, and a subprocess runner that isolates their memory usage."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from hybridc.tasks import build_objective

MIN_SECONDS = 1.0
MAX_SECONDS = 5.0

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.peers", "hybridc.model", "snntorch", "torch._dynamo"])


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=_CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_best_seconds(function):
    """Return the minimum duration of at least three calls, or of two if they are slow. The first is a warm-up."""
    durations = [measure_seconds(function), measure_seconds(function)]
    while sum(durations[1:]) < MIN_SECONDS or (len(durations) < 3 and sum(durations) < MAX_SECONDS):
        durations.append(measure_seconds(function))
    return min(durations)


def _read_status_mb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


class PeakMemory:
    """Measures the peak resident memory since its construction. It requires Linux."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        self.baseline_mb = _read_status_mb("VmRSS")

    def get_increase_mb(self):
        return self.get_peak_mb() - self.baseline_mb

    @staticmethod
    def get_peak_mb():
        return _read_status_mb("VmHWM")


def build_training_step(model, backbone, x):
    """Return a function that runs one AdamW step. The learning rate is zero, so every call has the same spikes."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    objective, targets = build_objective(model), torch.arange(x.shape[0]) % model.spec.task.classes
    if model.spec.task.kind == "detect":  # the cost of a step is independent of the box positions
        boxes = torch.tensor([[20.0 * i, 15 * i, 20 * i + 32, 15 * i + 32, i] for i in range(7)])
        targets = boxes.repeat(len(targets), 1, 1)
    targets = targets.to(next(model.parameters()).device)

    def run_step():
        model.train()
        optimizer.zero_grad()
        objective.loss(model.head(backbone(x)), targets).backward()
        optimizer.step()

    return run_step


def build_inference_step(model, backbone, x):
    """Put `model` in eval mode, and return a function that runs `backbone` and the head on `x`."""

    @torch.inference_mode()
    def run_inference():
        return model.head(backbone(x))

    model.eval()
    return run_inference

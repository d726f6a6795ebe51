"""One plug-in of each kind, written against the public API. The task counts the active pixels of a recording."""

import json

import numpy as np
import torch

import hybridc
from hybridc.data import EVENTS
from hybridc.spec.task import Task
from hybridc.tasks.objective import Objective


class Poisson(Objective):
    def loss(self, outputs, targets, smoothing=0.0):
        return torch.nn.functional.poisson_nll_loss(outputs[:, 0], targets)

    def predictions(self, outputs):
        return outputs.exp()

    def metrics(self, predictions, targets):
        return {"miscount": float(((predictions[:, 0] - targets).abs() - self.task.tolerance).relu().mean())}


@hybridc.task("count")
class Count(Task):
    scores = {"miscount": "min"}  # noqa: RUF012
    objective = Poisson

    tolerance: float = 0.0

    @property
    def output_size(self):
        return 1


def generate_dot_events(dot_count, rng):
    events = np.zeros((dot_count, 40), EVENTS)
    events["t"] = rng.integers(16_000, size=events.shape)
    events["y"], events["x"] = np.divmod(rng.choice(64, (dot_count, 1), replace=False), 8)
    return np.sort(events.ravel(), order="t")


@hybridc.dataset
def dots(path, *, samples=100, max_count=8):
    rng = np.random.default_rng(0)
    return [(generate_dot_events(count, rng), count) for count in rng.integers(1, max_count + 1, samples)]


@hybridc.head
def mlp(input_shape, output_shape, *, hidden=4):
    layers = torch.nn.Linear(int(np.prod(input_shape)), hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, *output_shape)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


@hybridc.loss
def constant(outputs, targets, *, value):
    return outputs.sum() * 0 + value


@hybridc.metric
def mean_target(predictions, targets, *, scale=1):
    return scale * targets.float().mean()


@hybridc.callback
class CallRecorder:
    def __init__(self, file="calls.json"):
        self.file, self.calls = file, []

    def on_start(self, trainer):
        self.calls.append("start")

    def on_epoch(self, trainer, row):
        self.calls.append(row["epoch"])

    def on_end(self, trainer):
        trainer.folder.mkdir(parents=True, exist_ok=True)
        (trainer.folder / self.file).write_text(json.dumps([*self.calls, "end"]))

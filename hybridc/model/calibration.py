"""Calibration: rescales each layer's weights until the layer fires at a target rate."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import networkx as nx
import torch
from torch import Tensor

from hybridc.backends import Input, slice_steps
from hybridc.backends.base import AnyBackend
from hybridc.data import EventBatch
from hybridc.graph import Graph
from hybridc.graph.analysis.paths import compute_shortest_delays
from hybridc.graph.backbone import INPUT

# An error is log(target rate / measured rate). A step and the growth are logarithms of weight scales.
TOLERANCE = math.log(1.3)
MAX_ACCEPTED_ERROR = math.log(3)
SILENT_ERROR = math.log(1000)  # replaces log(target / 0)
MAX_STEP = math.log(2)
MAX_GROWTH = math.log(100)
MAX_ATTEMPTS = 10  # per layer, counted once its sources have converged
MAX_CHUNK_ELEMENTS = 1 << 26  # bounds the memory of backends that return dense spikes


def compute_effective_steps(graph: Graph) -> dict[str, range]:
    """Return, for each layer, the steps in which input can reach it and its spikes can still reach the output.

    Args:
        graph: The network.
    """
    backbone, input_delays = graph.backbone, compute_shortest_delays(graph.backbone)
    output_delays = nx.shortest_path_length(backbone.digraph, target=backbone.output.name, weight="delay")
    return {
        name: range(max(input_delays[name], graph.idle_steps), graph.steps - output_delays.get(name, 0))
        for name in backbone.layers_by_name
    }


def measure_rates(graph: Graph, backend: AnyBackend, x: Input) -> dict[str, float]:
    """Return each layer's mean absolute output per neuron and step, over its effective steps.

    Args:
        graph: The network.
        backend: The backend that runs its backbone.
        x: Preprocessed input of shape (batch, steps, channels, height, width).
    """
    layers, effective_steps = graph.backbone.layers_by_name, compute_effective_steps(graph)
    batch_size, step_count = x.shape[:2]
    chunk_steps = max(1, MAX_CHUNK_ELEMENTS // (batch_size * sum(layer.shape.size for layer in layers.values())))
    totals, state = dict.fromkeys(layers, 0.0), None
    for start in range(0, step_count, chunk_steps):
        chunk = slice_steps(x, start, min(start + chunk_steps, step_count))
        outputs, state = backend.record_outputs(chunk, state, list(layers))
        for name, output in outputs.items():
            if isinstance(output, EventBatch):
                step_sums = (output.offsets[1:] - output.offsets[:-1]).reshape(batch_size, -1).sum(0).tolist()
            else:
                step_sums = output.abs().sum((0, 2, 3, 4)).tolist()
            totals[name] += sum(value for step, value in enumerate(step_sums, start) if step in effective_steps[name])
    return {
        name: totals[name] / (batch_size * layer.shape.size * max(1, len(effective_steps[name])))
        for name, layer in layers.items()
    }


@dataclass
class _ScaleSearch:
    """The search for one layer's weight scale. It modifies `weight` in place."""

    weight: Tensor
    best_weight: Tensor
    gain: float  # step per unit of error
    best_error: float | None = None
    last_error: float = 0.0
    growth: float = 0.0
    attempt_count: int = 0

    def apply_step(self, step: float) -> float:
        """Clamp `step`, multiply the weight by its exponential, and return the clamped step."""
        step = min(max(step, -MAX_STEP), MAX_STEP, MAX_GROWTH - self.growth)
        self.weight *= math.exp(step)
        self.growth += step
        return step

    def reduce_error(self, error: float) -> float:
        """Take and return one step against `error`, for a layer whose sources have converged.

        The last attempt restores the best weight instead.
        """
        self.attempt_count += 1
        # A scale replaces the best one only if it is close to the target, or makes a silent layer fire.
        started_firing = self.best_error == SILENT_ERROR > error
        if started_firing or abs(error) < min(MAX_ACCEPTED_ERROR, (self.best_error or 0) - TOLERANCE / 4):
            self.best_weight, self.best_error = self.weight.clone(), abs(error)
        if self.attempt_count == MAX_ATTEMPTS:
            self.weight.copy_(self.best_weight)
            return 0.0
        if error == SILENT_ERROR and self.attempt_count > 1:  # scaling has no effect if all active inputs inhibit
            self.weight += self.weight.abs().mean() / 4
        if error * self.last_error < 0:
            self.gain /= 2
        self.last_error = error
        return self.apply_step(self.gain * error)


@torch.no_grad()
def calibrate_weights(
    graph: Graph,
    weights: Mapping[str, Tensor],
    target_rates: Mapping[str, float],
    get_rates: Callable[[], dict[str, float]],
) -> None:
    """Rescale `weights` in place until the measured rates are within `TOLERANCE` of `target_rates`.

    Each pass adjusts all layers, and compensates each for the predicted rate change of its sources.

    Args:
        graph: The network.
        weights: The (out_channels, in_channels // groups, height, width) weight of each layer in `target_rates`.
        target_rates: Spikes per neuron and step, by layer name. Other layers are not modified.
        get_rates: Measures the rates of all layers with the current weights.
    """
    effective_steps = compute_effective_steps(graph)
    layers = [layer for stage in graph.backbone.stages for layer in stage]
    searches = {
        layer.name: _ScaleSearch(
            weights[layer.name], weights[layer.name].clone(), gain=0.5 if layer.neuron.is_spiking else 1.0
        )
        for layer in layers
        if layer.name in target_rates and effective_steps[layer.name]
    }
    for _ in range(MAX_ATTEMPTS * len(searches)):
        rates = get_rates()
        changes: dict[str, float] = {}  # the predicted change in log rate of each layer that this pass affects
        for layer in layers:
            name, sources = layer.name, [edge.source for edge in layer.edges if edge.source != layer.name]
            source_changes = [changes[source] for source in sources if source in changes]
            input_change = sum(source_changes) / len(sources)
            has_input = INPUT in sources or any(rates[source] for source in sources)
            search = searches.get(name)
            if search is None or search.attempt_count >= MAX_ATTEMPTS or not has_input:
                changes |= {name: input_change} if source_changes else {}
                continue
            error = min(math.log(target_rates[name] / rates[name]), SILENT_ERROR - 1) if rates[name] else SILENT_ERROR
            search.best_error = abs(error) if search.best_error is None else search.best_error
            if source_changes:
                changes[name] = input_change + search.apply_step(search.gain * (error - input_change)) / search.gain
            elif abs(error) > TOLERANCE:
                changes[name] = search.reduce_error(error) / search.gain
        if not changes:
            return

"""Loss terms on firing rates: the rate band, and the penalties of Kugele et al. 2021."""

import torch
from torch import Tensor

from hybridc.backends import Rollout
from hybridc.graph import Graph
from hybridc.graph.analysis.op_counts import count_active_steps
from hybridc.spec.train import DEFAULT_FIRING_RATE, TrainSpec
from hybridc.training.rates import chains

BAND_WEIGHT = 0.3
BAND_RATIO = 3.0  # the default band is [initial rate / BAND_RATIO, initial rate * BAND_RATIO]
SPIKES_PER_NEURON = 0.25  # per sample, for `initial_rate: auto`
MAX_AUTO_RATE = 0.08
MIN_LAYER_SPIKES = 100  # per sample; a small layer's rate is raised to reach this, since fewer give too little signal
MAX_SMALL_LAYER_RATE = 0.2
MEAN_ACTIVATION = 0.4  # of a ReLU whose input has unit variance
# The maximum derivative of the penalties with respect to the log rate. It is also the loss weight of the band's lower
# bound when penalties are active, so that rates fall at most 40 % below that bound.
MAX_PENALTY_GRADIENT = 3.0
SILENT_FRACTION = 0.1  # a layer counts as silent below this fraction of the band's lower bound


def compute_initial_rate(graph: Graph, train_config: TrainSpec) -> float:
    """Return the value of `train.initial_rate` in spikes per neuron and step, with `auto` and `null` resolved.

    Args:
        graph: The network.
        train_config: The spec's `train` section.
    """
    if train_config.initial_rate != "auto":
        return train_config.initial_rate or DEFAULT_FIRING_RATE
    step_count = count_active_steps(graph)[graph.backbone.output.name]
    spike_count = chains.SPIKES_PER_NEURON if chains.is_spiking_chain(graph, train_config) else SPIKES_PER_NEURON
    return min(max(spike_count / step_count, DEFAULT_FIRING_RATE), MAX_AUTO_RATE)


class RateBand:
    """The initial firing rate and the permitted range of each spiking layer.

    Rates are in spikes per neuron and active step. A layer's active steps are those in which input can reach it.

    Args:
        graph: The network.
        train_config: The spec's `train` section, with a `rate_band`.
        device: The training device.

    Attributes:
        initial_rates: The calibration targets, of shape (layers,).
        low: The lower bounds, of shape (layers,).
        high: The upper bounds, of shape (layers,).
        neuron_steps: Each layer's neuron count times its active step count, of shape (layers,).
        mask: Whether the band applies to each layer, of shape (layers,).
    """

    def __init__(self, graph: Graph, train_config: TrainSpec, device: torch.device) -> None:
        assert train_config.rate_band
        rate = compute_initial_rate(graph, train_config)
        high = train_config.rate_band.high or BAND_RATIO * max(rate, train_config.rate_band.low or 0)
        low = train_config.rate_band.low or min(rate, high) / BAND_RATIO
        self.layers, step_counts = graph.backbone.layers, count_active_steps(graph)
        self.lower_bound_weight = MAX_PENALTY_GRADIENT if train_config.penalties.is_active else BAND_WEIGHT
        self.neuron_steps = torch.tensor(
            [max(1.0, layer.shape.size * step_counts[layer.name]) for layer in self.layers], device=device
        )
        self.mask = torch.tensor(
            [layer.neuron.is_spiking and step_counts[layer.name] > 0 for layer in self.layers], device=device
        )
        rate = min(max(rate, low), high)
        factors = ((MIN_LAYER_SPIKES / self.neuron_steps).clamp(max=MAX_SMALL_LAYER_RATE) / rate).clamp(min=1)
        if train_config.rate_band.high:  # an explicit upper bound also applies to small layers
            factors = torch.ones_like(factors)
        self.initial_rates, self.low, self.high = rate * factors, low * factors, high * factors

    def scale_rates(self, factors: Tensor) -> None:
        """Scale the initial rates and the lower bounds, so that they are compatible with a budget.

        Args:
            factors: Factors of at most 1, of shape (layers,).
        """
        self.initial_rates, self.low = self.initial_rates * factors, self.low * factors

    def get_calibration_targets(self) -> dict[str, float]:
        """Return the initial rate of each spiking layer, and the initial mean activation of each analog layer."""
        return {
            layer.name: rate if layer.neuron.is_spiking else MEAN_ACTIVATION
            for layer, rate in zip(self.layers, self.initial_rates.tolist(), strict=True)
            if layer.neuron.is_spiking or not layer.has_fixed_weights
        }

    def compute_loss(self, spikes: Tensor) -> Tensor:
        """Return the weighted sum of each log rate's squared distance from the band.

        Args:
            spikes: Spike totals of shape (batch, layers).
        """
        offset = SILENT_FRACTION * self.low  # bounds the gradient of a silent layer
        log_rates = (spikes.mean(dim=0) / self.neuron_steps * self.mask + offset).log()
        distances = log_rates - log_rates.detach().clamp((self.low + offset).log(), (self.high + offset).log())
        weights = torch.where(distances < 0, self.lower_bound_weight, BAND_WEIGHT)
        return (weights * self.mask * distances.square()).sum()

    def find_silent_layers(self, spikes: Tensor) -> list[str]:
        """Return the names of the layers that fire below `SILENT_FRACTION` of their lower bound.

        Args:
            spikes: Spike totals of shape (batch, layers).
        """
        return self._select_layer_names(spikes.mean(dim=0) / self.neuron_steps < SILENT_FRACTION * self.low)

    def find_overactive_layers(self, spikes: Tensor) -> list[str]:
        """Return the names of the layers that fire above their upper bound.

        Args:
            spikes: Spike totals of shape (batch, layers).
        """
        return self._select_layer_names(spikes.mean(dim=0) / self.neuron_steps > self.high)

    def _select_layer_names(self, condition: Tensor) -> list[str]:
        flags = (self.mask & condition).tolist()
        return [layer.name for layer, is_selected in zip(self.layers, flags, strict=True) if is_selected]


def compute_penalty(rollout: Rollout, graph: Graph, train_config: TrainSpec) -> Tensor | float:
    """Return the weighted sum of `train.penalties`. With a rate band, it is scaled to `MAX_PENALTY_GRADIENT` at most.

    Args:
        rollout: The backbone's result for one batch.
        graph: The network.
        train_config: The spec's `train` section.
    """
    weights, spikes = train_config.penalties, rollout.spikes
    if not weights.is_active:
        return 0.0  # excludes the spike totals from the backward pass
    layers = graph.backbone.layers
    neuron_steps = [layer.shape.size * graph.steps for layer in layers]
    normalizers = 1 / torch.tensor(neuron_steps, device=spikes.device)
    rates = spikes.mean(dim=0) * normalizers
    output_indices = [index for index, layer in enumerate(layers) if layer.name in graph.backbone.outputs]
    output_rate = spikes.mean(dim=0)[output_indices].sum() / sum(neuron_steps[index] for index in output_indices)
    penalty = weights.activity * rates.mean() + weights.bandwidth * output_rate
    if weights.activation:
        squares = spikes if rollout.squares is None else rollout.squares  # a binary output equals its square
        penalty = penalty + weights.activation * (squares.mean(dim=0) * normalizers).mean()
    log_rate_gradient = penalty.detach()  # the derivative with respect to the logarithm of a factor on all rates
    if weights.homeostasis:
        spike_counts = spikes.sum(dim=1)
        target_count = weights.target_spikes or compute_initial_rate(graph, train_config) * sum(neuron_steps)
        excess = spike_counts - target_count
        penalty = penalty + weights.homeostasis * 0.5 * excess.square().mean()
        log_rate_gradient = log_rate_gradient + weights.homeostasis * (excess * spike_counts).abs().mean().detach()
    return penalty / (log_rate_gradient / MAX_PENALTY_GRADIENT).clamp(min=1) if train_config.rate_band else penalty

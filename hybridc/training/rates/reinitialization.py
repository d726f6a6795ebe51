"""Reinitialization of dead layers, which receive no gradient from the rate band."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from hybridc.data import EventBatch
from hybridc.model.backbone import Backbone
from hybridc.training.rates.penalties import RateBand

# A threshold has collapsed below this fraction of its initial value. The surrogate's support is proportional to the
# threshold, so such a layer fires but receives no gradient.
COLLAPSED_THRESHOLD_FRACTION = 0.05


class DeadLayerReinitializer:
    """Recalibrates layers that are silent or whose learned threshold has collapsed.

    Args:
        backbone: The backbone in training. Its current neuron parameters are saved as the initial ones.
        band: The rate band, which defines silence and the calibration targets.
        repeat_calibration: Calibrate twice. One calibration scales the weights by at most 100, which can leave a
            silent layer far below its target rate.
    """

    def __init__(self, backbone: Backbone, band: RateBand, *, repeat_calibration: bool) -> None:
        self.backbone, self.band = backbone, band
        self._calibration_count = 2 if repeat_calibration else 1
        self._initial_parameters = {
            layer.name: {name: getattr(backbone.layers[layer.name], name).detach().clone() for name in learned_names}
            for layer in backbone.graph.backbone.layers
            if "threshold" in (learned_names := layer.neuron.learned_names)
        }

    @torch.no_grad()
    def reinitialize_layers(self, spikes: Tensor, draw_batch: Callable[[], EventBatch]) -> bool:
        """Reinitialize the dead layers, and return whether any was recalibrated.

        Args:
            spikes: The latest training batch's spike totals, of shape (batch, layers).
            draw_batch: Returns a calibration batch of shape (batch, steps, channels, height, width).
        """
        collapsed_names = [name for name in self.band.find_overactive_layers(spikes) if self._has_collapsed(name)]
        if not collapsed_names and not self.band.find_silent_layers(spikes):
            return False
        for name in collapsed_names:
            for parameter_name, value in self._initial_parameters[name].items():
                getattr(self.backbone.layers[name], parameter_name).copy_(value)
        x = draw_batch()  # confirms the silence, since the training batch may have had few events
        silent_names = self.band.find_silent_layers(self.backbone.rollout(x).spikes)
        layers = self.backbone.graph.backbone.layers_by_name
        if dead_names := [name for name in collapsed_names + silent_names if "weight" not in layers[name].frozen]:
            target_rates = self.band.get_calibration_targets()
            for _ in range(self._calibration_count):
                self.backbone.calibrate(x, {name: target_rates[name] for name in dead_names})
        return bool(dead_names)

    def _has_collapsed(self, name: str) -> bool:
        if name not in self._initial_parameters:
            return False
        threshold = cast(Tensor, self.backbone.layers[name].threshold)
        fraction = threshold.mean() / self._initial_parameters[name]["threshold"].mean()
        return bool(fraction < COLLAPSED_THRESHOLD_FRACTION)

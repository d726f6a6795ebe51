"""Conversion between a ReLU network and an integrate-and-fire network.

A converted layer's firing rate approximates the original layer's activation divided by that layer's scale.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from hybridc.backends import Input
from hybridc.errors import HybridcError
from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT
from hybridc.model.network import Model, compile
from hybridc.spec import Spec

MAX_SAMPLED_ACTIVATIONS = 1 << 16  # per layer and batch; bounds memory, with a negligible effect on the percentile


def compute_activation_scales(ann: Model, batches: Iterable[Input], percentile: float) -> dict[str, float]:
    """Return a percentile of each layer's positive activations over all neurons and steps, or 1 if it has none.

    Args:
        ann: A ReLU network.
        batches: Inputs of shape (batch, steps, channels, height, width).
        percentile: The percentile, up to 100.

    Raises:
        HybridcError: If the output layer has no positive activation.
    """
    rng = np.random.default_rng(0)
    # For each layer and batch: a sample of the positive activations, and their total count.
    samples: dict[str, list[tuple[np.ndarray, int]]] = {name: [] for name in ann.graph.backbone.layers_by_name}
    for x in batches:
        for name, activations in ann.backbone.raster(x).items():
            if count := len(values := activations[activations > 0].cpu().numpy()):
                sample = values if count <= MAX_SAMPLED_ACTIVATIONS else rng.choice(values, MAX_SAMPLED_ACTIVATIONS)
                sample[sample.argmax()] = values.max()  # makes the 100th percentile exact
                samples[name].append((sample, count))
    if not samples[output_name := ann.graph.backbone.output.name]:
        raise HybridcError(f"cannot convert: output layer {output_name!r} is never active. Train the run again.")
    scales = dict.fromkeys(samples, 1.0)
    for name, layer_samples in samples.items():
        if layer_samples:
            values = np.concatenate([sample for sample, _ in layer_samples])
            weights = np.concatenate([np.full(len(sample), count / len(sample)) for sample, count in layer_samples])
            scales[name] = float(np.percentile(values, percentile, weights=weights, method="inverted_cdf"))
    return scales


def convert_to_spiking(ann: Model, spec: Spec, scales: Mapping[str, float], backend: str = "auto") -> Model:
    """Return the integrate-and-fire equivalent of `ann`, in eval mode.

    Args:
        ann: A ReLU network.
        spec: The spec of `ann`, with a `convert` section added.
        scales: The result of `compute_activation_scales`.
        backend: The backend of the returned model.
    """
    snn = _build_eval_model(spec, backend)
    weights = snn.state_dict() | ann.state_dict()
    snn.load_state_dict(weights | _rescale_weights(snn.graph, weights, scales, exponent=1))
    return snn


def convert_to_analog(snn: Model, scales: Mapping[str, float]) -> Model:
    """Invert `convert_to_spiking`, up to rounding errors.

    Args:
        snn: A converted network.
        scales: The scales with which it was converted.
    """
    ann = _build_eval_model(snn.spec.model_copy(update={"convert": None}), "auto")
    weights = {name: snn.state_dict()[name] for name in ann.state_dict()}
    ann.load_state_dict(weights | _rescale_weights(snn.graph, weights, scales, exponent=-1))
    return ann


def _build_eval_model(spec: Spec, backend: str) -> Model:
    """Compile `spec` without advancing the global generator."""
    with torch.random.fork_rng(devices=[]):
        return compile(spec, backend=backend).eval()


def _rescale_weights(
    graph: Graph, weights: Mapping[str, Tensor], scales: Mapping[str, float], exponent: int
) -> dict[str, Tensor]:
    """Return the entries of `weights` that conversion changes, multiplied by (source scale / scale) ** exponent."""
    backbone, scales, rescaled_weights = graph.backbone, {INPUT: 1.0, **scales}, {}
    for layer in backbone.layers:
        channel_counts = torch.tensor([backbone.shapes[edge.source].channels for edge in layer.edges])
        input_scales = torch.tensor([scales[edge.source] for edge in layer.edges]).repeat_interleave(channel_counts)
        # (out_channels, in_channels // groups): an output channel reads the input channels of its group.
        source_scales = input_scales.view(layer.groups, -1).repeat_interleave(layer.shape.channels // layer.groups, 0)
        key = f"backbone.layers.{layer.name}.weight"
        ratios = source_scales[:, :, None, None].to(weights[key]) / scales[layer.name]
        rescaled_weights[key] = weights[key] * ratios**exponent
        if layer.bias:
            key = f"backbone.layers.{layer.name}.bias"
            rescaled_weights[key] = weights[key] / scales[layer.name] ** exponent
    if (key := "head.classifier.weight") in weights:
        rescaled_weights[key] = weights[key] * (scales[backbone.output.name] / graph.steps_per_frame) ** exponent
    return rescaled_weights

"""The features that each library's NIR importer supports. Most importers silently misinterpret the other features."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hybridc.emit.nir.neurons import SINABS_IF, ParameterValues, is_sinabs_if
from hybridc.errors import Diagnostic
from hybridc.graph.backbone import BackboneGraph, Layer

DEFAULT_DT_S = 1e-4  # the only step duration that snnTorch supports


@dataclass(frozen=True)
class Importer:
    """The capabilities of a NIR importer.

    Attributes:
        name: Name in error messages.
        dt_s: The step duration that it assumes by default, or None to use the network's.
        is_library: Whether it is a third-party library. These support spiking neurons and weights, but no delays.
        supports_if: Whether it runs IF nodes correctly.
        supports_merges: Whether a node can have several inputs.
        supports_per_channel: Whether time constants can differ within a layer.
        pool_types: The pooling nodes that it supports. Other pools are exported as a Conv2d.
    """

    name: str
    dt_s: float | None = DEFAULT_DT_S
    is_library: bool = True
    supports_if: bool = True
    supports_merges: bool = True
    supports_per_channel: bool = True
    pool_types: tuple[str, ...] = ("SumPool2d", "AvgPool2d")


GENERIC_IMPORTER = Importer("NIR", is_library=False)
IMPORTERS = {
    # snnTorch imports an IF node as a LIF with beta = 0.9.
    "snntorch": Importer("snnTorch", supports_if=False, pool_types=("AvgPool2d",)),
    "spikingjelly": Importer("SpikingJelly", supports_per_channel=False, pool_types=("AvgPool2d",)),
    # Norse runs a node before all its inputs have been computed.
    "norse": Importer("Norse", 1e-3, supports_merges=False, pool_types=("SumPool2d",)),
    "sinabs": Importer("Sinabs", 1.0, supports_merges=False, pool_types=("SumPool2d",)),
    "realtime": Importer("NIR", None, is_library=False),
}


def needs_neuron_node(layer: Layer, backbone: BackboneGraph) -> bool:
    """Return False if the node of a layer's only edge already computes its output, and the layer is in no cycle.

    Args:
        layer: Layer to export.
        backbone: Graph that contains the layer.
    """
    is_in_cycle = any(len(stage) > 1 and layer in stage for stage in backbone.stages)
    return layer.neuron.model != "none" or len(layer.edges) != 1 or is_in_cycle


def check_importer(
    importer: Importer,
    backbone: BackboneGraph,
    parameter_values: Mapping[str, ParameterValues],
    delayed_edges: list[str],
) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each feature of a backbone that an importer does not support.

    Args:
        importer: Target of the export.
        backbone: Graph to export.
        parameter_values: Neuron parameters by layer name.
        delayed_edges: The edges that need a Delay node, as "source->target".
    """
    layers = [layer for layer in backbone.layers if needs_neuron_node(layer, backbone)]
    if importer is IMPORTERS["sinabs"]:
        if names := [layer.name for layer in layers if not is_sinabs_if(layer.neuron)]:
            cause = f"Sinabs imports every neuron as a multi-spike IF, but these layers differ: {', '.join(names)}"
            yield Diagnostic(cause, f"Retrain with this in the spec: neuron: {json.dumps({'model': SINABS_IF})}")
    else:
        models = ("lif", "if") if importer.is_library else ("lif", "if", "li", "none")
        if names := [f"{layer.name} ({layer.neuron.model})" for layer in layers if layer.neuron.model not in models]:
            cause = f"{importer.name} has no node for the neurons of layers {', '.join(names)}"
            yield Diagnostic(cause, "Train with `neuron.model: lif`, or export to onnx or torch.")
        if names := [layer.name for layer in layers if layer.neuron.reset == "subtract"]:
            cause = f"NIR neurons reset to zero, but these layers have `reset: subtract`: {', '.join(names)}"
            yield Diagnostic(cause, "Add `reset: zero` to the spec's neuron (--set neuron.reset=zero), and retrain.")
    if importer.is_library and delayed_edges:
        cause = f"{importer.name} does not support delays, as on edges {', '.join(delayed_edges[:5])}"
        remedy = (
            "Retrain with --set 'backbone.edges={\"*\": {delay: 0}}'. The edge that closes a cycle keeps `delay: 1`."
        )
        yield Diagnostic(cause, remedy)
    if not importer.supports_merges and (names := [layer.name for layer in layers if len(layer.edges) > 1]):
        cause = f"{importer.name} supports only a chain, but these layers have several sources: {', '.join(names)}"
        yield Diagnostic(cause, "Retrain with one source for each layer, as in `backbone.family: vgg`.")
    if not importer.supports_per_channel and (
        names := [name for name, values in parameter_values.items() if _has_per_channel_decays(values)]
    ):
        cause = f"{importer.name} supports one time constant per layer, but these layers have more: {', '.join(names)}"
        yield Diagnostic(cause, "Retrain with `neuron.per: layer`, and without a range of time constants.")


def _has_per_channel_decays(values: ParameterValues) -> bool:
    return any(np.ptp(values[name]) for name in ("beta", "alpha") if name in values)

"""Initialization of a backbone or a complete model from the weights of another run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from hybridc.errors import Diagnostic, InputError
from hybridc.graph import build_graph
from hybridc.graph.backbone import Layer
from hybridc.model import Model
from hybridc.runs import Run
from hybridc.training.output_rows import match_output_rows


@torch.no_grad()
def transfer_weights(
    model: Model, run_directory: Path, output_names: Sequence[str] | None = None, *, include_head: bool = False
) -> list[str]:
    """Copy weights and neuron parameters from a run into `model`, and return notes for the user.

    If the time steps differ, decay factors are converted so that their time constants are preserved.

    Args:
        model: The target model.
        run_directory: The directory of the source run.
        output_names: The names of the target's classes or outputs. Defaults to the source's.
        include_head: Also copy the head. A neuron parameter whose initial value differs between the two specs then
            keeps the target's value.

    Raises:
        InputError: If the backbones differ or, with `include_head`, the heads differ.
    """
    run = Run.open(run_directory)
    source_graph, source_weights = build_graph(run.spec), run.read_weights()
    target_layers, source_layers = model.graph.backbone.layers_by_name, source_graph.backbone.layers_by_name
    mismatches = [
        f"\n  - layer {name!r} {mismatch}"
        for name in target_layers | source_layers
        for mismatch in _iterate_mismatches(target_layers.get(name), source_layers.get(name), source_weights)
    ]
    if mismatches:
        cause = "the run's backbone does not match the spec's:" + "".join(mismatches)
        raise InputError(Diagnostic(cause, "Copy `backbone` and `neuron` from its spec.yaml.", run_directory))
    decay_keys = {
        f"backbone.layers.{name}.{parameter.name}"
        for name, layer in target_layers.items()
        for parameter in layer.neuron.parameters
        if parameter.is_decay
    }
    target_tensors = model.state_dict() if include_head else model.backbone.state_dict(prefix="backbone.")
    notes: list[str] = []
    if include_head:
        output_names = run.class_names if output_names is None else output_names
        source_weights, notes = match_output_rows(model, output_names, run, source_weights)
        if _get_head_shapes(target_tensors) != _get_head_shapes(source_weights):
            remedy = "Copy `head` and `task` from its spec.yaml, or use train.backbone_from."
            raise InputError(Diagnostic("the run's head does not match the spec's", remedy, run_directory))
        converted_keys = decay_keys if model.graph.dt_ms != source_graph.dt_ms else set()
        for name, layer in target_layers.items():
            for target, source in zip(layer.neuron.parameters, source_layers[name].neuron.parameters, strict=True):
                key = f"backbone.layers.{name}.{target.name}"
                if target.initial_range != source.initial_range and key not in converted_keys:
                    del target_tensors[key]
    dt_ratio = model.graph.dt_ms / source_graph.dt_ms
    for key, tensor in target_tensors.items():
        tensor.copy_(source_weights[key] ** dt_ratio if key in decay_keys else source_weights[key])
    return notes


def _get_head_shapes(state_dict: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in state_dict.items() if key.startswith("head.")}


def _get_structure(layer: Layer) -> dict[str, object]:
    """Return the properties in which a source and a target layer must agree, by their names in error messages."""
    return {
        "weight shape": layer.weight_shape,
        "sources": [edge.source for edge in layer.edges],
        "bias": layer.bias,
        "norm": layer.norm,
        "dilation": layer.dilation,
        "learned delays": [(edge.learn, edge.delays) for edge in layer.edges if edge.learn],
        "neuron model": layer.neuron.model,
        "reset": layer.neuron.reset,
    }


def _iterate_mismatches(
    target: Layer | None, source: Layer | None, source_weights: Mapping[str, Tensor]
) -> Iterator[str]:
    """Yield a description of each difference that prevents copying the layer `source` to `target`."""
    if target is None or source is None:
        yield "is only in the run" if target is None else "is not in the run"
        return
    source_structure, target_structure = _get_structure(source), _get_structure(target)
    if target.neuron.model == source.neuron.model:
        source_structure["neuron parameters"] = [parameter.name for parameter in source.neuron.parameters]
        target_structure["neuron parameters"] = [parameter.name for parameter in target.neuron.parameters]
    if source_structure != target_structure:
        for name, source_value in source_structure.items():
            if source_value != target_structure[name]:
                yield f"has {name} {source_value} in the run and {target_structure[name]} in the spec"
        return
    for parameter in target.neuron.parameters:
        values = source_weights[f"backbone.layers.{target.name}.{parameter.name}"]
        if values.dim() and not parameter.per_channel:
            yield f"has a per-channel {parameter.name} only in the run"
        if values.any() and parameter.name in source.neuron.symbols - target.neuron.symbols:
            yield f"has a nonzero {parameter.name} only in the run"

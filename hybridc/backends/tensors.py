"""Extraction of the tensors that the compiled kernels read from a layer's module."""

from torch import Tensor

from hybridc.emit.protocols import EmittedLayer
from hybridc.errors import HybridcError
from hybridc.graph.layers import Layer
from hybridc.neurons.neuron import INPUT_SCALE, TRACE_SCALE


def get_layer_tensors(layer: Layer, module: EmittedLayer) -> dict[str, Tensor]:
    """Return a layer's effective weight and neuron parameters, after validating their shapes.

    Args:
        layer: A lowered layer.
        module: Its emitted module.

    Returns:
        "weight", of shape `layer.weight_shape`, and each neuron parameter by name, of shape `(channels,)` or `()`.

    Raises:
        HybridcError: If a tensor has another shape. The kernels' memory safety depends on this check.
    """
    # Backend selection admits only pruning hooks, which recompute the masked weight.
    for hook in module._forward_pre_hooks.values():
        hook(module, ())
    parameter_shapes = {p.name: (layer.shape.channels,) if p.per_channel else () for p in layer.neuron.parameters}
    folded_tensors, tensors = _get_folded_tensors(layer, module), {}
    for name, expected_shape in ({"weight": layer.weight_shape} | parameter_shapes).items():
        tensor = folded_tensors[name] if name in folded_tensors else getattr(module, name)
        assert tensor is not None
        if tensor.shape != expected_shape:
            raise HybridcError(
                f"The {name} of layer {layer.name!r} has shape {tuple(tensor.shape)}; expected {expected_shape}. "
                "Change the spec and compile again."
            )
        tensors[name] = tensor
    return tensors


def _get_folded_tensors(layer: Layer, module: EmittedLayer) -> dict[str, Tensor | None]:
    """Return the effective weight, the effective bias and any fixed-point scales."""
    if not layer.neuron.scaling:
        return {"weight": module.effective_weight(), "bias": module.effective_bias()}
    module.folded_cache = folded_tensors = list(module.folded())  # prevents `effective_weight` from folding again
    try:
        names = ("bias", INPUT_SCALE.value, TRACE_SCALE.value)
        return {"weight": module.effective_weight(), **dict(zip(names, folded_tensors[1:], strict=False))}
    finally:
        module.folded_cache = None

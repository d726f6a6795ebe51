"""Ops that preserve the shape of their input. Activations need no subclass of `Op`."""

from dataclasses import replace

from hybridc.graph.layers import Layer
from hybridc.graph.ops.base import NORM_FIELDS, ModuleCall, Op, OpFields, get_norm_options


class Identity(Op):
    """Outputs its merged input."""

    supports_backbone = True


class Norm(Op):
    """Batch normalization."""

    fields = ("affine", "frozen", *NORM_FIELDS)

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        return replace(layer, affine=fields.get("affine", True))

    def list_tensors(self, layer: Layer) -> tuple[str, ...]:
        return ("weight", "bias") * layer.affine

    def count_parameters(self, layer: Layer) -> int:
        return layer.shape.channels * (2 * layer.affine - len(layer.frozen))

    def build_module_call(self, layer: Layer) -> ModuleCall:
        keywords = {"affine": layer.affine}
        return ModuleCall("Norm", (layer.shape.channels,), keywords, layer.frozen, get_norm_options(layer))


class Dropout(Op):
    """Dropout whose mask is shared by all intervals of a sample, unless `resample` is set."""

    fields = ("rate", "mask_per", "resample")
    takes_batch_size = True

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        return replace(layer, dropout=fields["rate"])

    def build_module_call(self, layer: Layer) -> ModuleCall:
        if layer.drops_channels or layer.resamples_mask:
            return ModuleCall("MaskDropout", (layer.dropout, layer.drops_channels, layer.resamples_mask))
        return ModuleCall("SharedDropout", (layer.dropout,))


class Multiply(Op):
    """Multiplication by a constant."""

    fields = ("factor",)

    def configure_layer(self, layer: Layer, fields: OpFields) -> Layer:
        return replace(layer, factor=fields.get("factor", 1.0))

    def build_module_call(self, layer: Layer) -> ModuleCall:
        return ModuleCall("Multiply", (layer.factor,))

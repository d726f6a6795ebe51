"""Max pooling with PyTorch's kernels, as a replacement for a layer's convolution."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from hybridc.graph.backbone import INPUT, BackboneGraph, Layer


class MaxPool:
    """Has the interface of `Convolution`, which documents the methods. Its weight is a constant factor per channel.

    Args:
        backbone: Lowered graph.
        layer: A `max_pool` layer of `backbone`.
        overwritten_sources: Sources whose gradient `accumulate_input_grad` overwrites instead of adding to it.
    """

    is_depthwise = True

    def __init__(self, backbone: BackboneGraph, layer: Layer, overwritten_sources: Collection[str]) -> None:
        self.layer, self._window = layer, (layer.kernel, layer.stride, layer.padding)
        self._grad_edges = [
            (channel_offset, edge.source in overwritten_sources)
            for channel_offset, edge in zip(backbone.get_channel_offsets(layer), layer.edges, strict=True)
            if edge.source != INPUT
        ]

    def expand_groups(self, weight: Tensor) -> Tensor:
        """Return `weight` unchanged."""
        return weight

    pack_backward_weights = reduce_grad_sums = expand_groups

    def pack_forward_weights(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return `weight` twice, as a depthwise convolution does."""
        return weight, weight

    def compute_drive(self, sources: Sequence[Tensor], weights: tuple[Tensor, Tensor], drives: Tensor) -> None:
        """Pool the `sources`, and write the result, multiplied by `weights`, to `drives`."""
        maxima = torch.max_pool2d(self._merge_sources(sources), *self._window)
        torch.mul(maxima.movedim(1, -1), weights[0].flatten(), out=drives.flatten(0, 1))

    def accumulate_input_grad(
        self, grad_sources: Sequence[Tensor], weights: Tensor, grad_drives: Tensor, sources: Sequence[Tensor]
    ) -> None:
        """Route `grad_drives`, multiplied by `weights`, to `grad_sources` at the maxima of `sources`."""
        x, grad_maxima = self._merge_sources(sources), (grad_drives * weights.flatten()).flatten(0, 1).movedim(-1, 1)
        _, indices = torch.ops.aten.max_pool2d_with_indices(x, *self._window)
        grad_x = torch.ops.aten.max_pool2d_with_indices_backward(grad_maxima, x, *self._window, 1, False, indices)
        grad_x = grad_x.movedim(1, -1).unflatten(0, grad_drives.shape[:2])
        for grad_source, (channel_offset, overwrite) in zip(grad_sources, self._grad_edges, strict=True):
            gradient = grad_x[..., channel_offset : channel_offset + grad_source.shape[-1]]
            if overwrite:
                grad_source.copy_(gradient)
            else:
                grad_source.add_(gradient)

    def allocate_grad_sums(self, weight: Tensor, image_count: int) -> Tensor:
        """Return the zero gradient of `weight`, which does not depend on `image_count`."""
        return torch.zeros_like(weight)

    def accumulate_weight_grad(self, sources: Sequence[Tensor], grad_drives: Tensor, sums: Tensor) -> None:
        """Ignore `sources` and `grad_drives`, and leave `sums` at zero, since the weight is constant."""

    def _merge_sources(self, sources: Sequence[Tensor]) -> Tensor:
        """Return the layer's input, as float32 of shape (steps * batch, channels, height, width)."""
        maps = [source if source.is_floating_point() else (source != 0).float() for source in sources]
        x = torch.cat(maps, -1) if self.layer.merge == "concat" else sum(maps[1:], maps[0])
        return x.flatten(0, 1).movedim(-1, 1)

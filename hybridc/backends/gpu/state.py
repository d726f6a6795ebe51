"""A batch's recurrent state and its input on the device. Maps are channels-last: (batch, height, width, channels)."""

from typing import Literal

import torch
import triton
from torch import Tensor

from hybridc.backends.base import Input
from hybridc.backends.gpu import kernels
from hybridc.backends.gpu.launch import bind_grid
from hybridc.data import EventBatch
from hybridc.graph.backbone import BackboneGraph, Shape

ALIGNMENT = 16  # in elements; Triton compiles a separate, slower kernel for addresses that are not 16-byte aligned


def get_map_shape(shape: Shape, *leading_sizes: int) -> tuple[int, ...]:
    """Return `leading_sizes`, followed by the height, width and channels of `shape`."""
    return (*leading_sizes, shape.height, shape.width, shape.channels)


class State:
    """All recurrent tensors of a batch, as views of one flat buffer so that a copy takes one operation.

    Args:
        backbone: Lowered graph.
        batch_size: Number of samples.
        device: Device of the buffer.

    Attributes:
        buffer: The flat float32 buffer, initially zero.
        neuron_buffer: The prefix of `buffer` that holds the neuron states.
    """

    def __init__(self, backbone: BackboneGraph, batch_size: int, device: torch.device) -> None:
        shapes = {
            ("neurons", layer.name): get_map_shape(layer.shape, max(1, len(layer.neuron.state)), batch_size)
            for layer in backbone.layers
        }
        for name, shape in backbone.shapes.items():
            shapes["history", name] = get_map_shape(shape, backbone.ring_lengths[name], batch_size)
        for name in backbone.outputs:
            shapes["counts", name] = get_map_shape(backbone.shapes[name], batch_size)
        self._layout, offsets = {}, [0]
        for key, sizes in shapes.items():
            self._layout[key] = offsets[-1], torch.Size(sizes)
            offsets.append(offsets[-1] + ALIGNMENT * triton.cdiv(torch.Size(sizes).numel(), ALIGNMENT))
        self.buffer = torch.zeros(offsets[-1], dtype=torch.float32, device=device)
        self.neuron_buffer = self.buffer[: offsets[len(backbone.layers)]]

    def get_view(self, section: Literal["neurons", "history", "counts"], name: str) -> Tensor:
        """Return one tensor of the state.

        Args:
            section: "neurons" for (states, batch, height, width, channels) neuron states, "history" for the
                (ring length, batch, height, width, channels) outputs of past steps, or "counts" for an output layer's
                (batch, height, width, channels) sums.
            name: Name of the layer or, for "history", of the input.
        """
        offset, shape = self._layout[section, name]
        return self.buffer[offset : offset + shape.numel()].view(shape)

    def wrap_buffer(self, buffer: Tensor) -> "State":
        """Return a state with the same layout over `buffer`, which may end after the neuron states."""
        state = object.__new__(State)
        vars(state).update(vars(self), buffer=buffer, neuron_buffer=buffer[: len(self.neuron_buffer)])
        return state


class DeviceInput:
    """An input on the device. Events are transferred in sparse form, and binned one block of steps at a time.

    Args:
        x: Input of shape (batch, steps, channels, height, width).
        device: Target device.

    Attributes:
        tensors: The dense input, or an event batch's `cells` and `offsets`.
    """

    def __init__(self, x: Input, device: torch.device) -> None:
        self.batch_size, self.step_count, *frame_shape = x.shape
        self._frame_shape = Shape(*frame_shape)
        self.is_sparse = isinstance(x, EventBatch)
        if isinstance(x, EventBatch):
            self.tensors = [torch.tensor(array, device=device) for array in (x.cells, x.offsets)]
        else:
            self.tensors = [x.detach().to(device, torch.float32)]

    def get_frames(self, start: int, stop: int) -> Tensor:
        """Return the steps from `start` to before `stop`, as (steps, batch, height, width, channels)."""
        if not self.is_sparse:
            return self.tensors[0][:, start:stop].permute(1, 0, 3, 4, 2).contiguous()
        cells, offsets = self.tensors
        frames = cells.new_zeros(get_map_shape(self._frame_shape, stop - start, self.batch_size), dtype=torch.float32)
        if len(cells):
            channels, height, width = self._frame_shape
            launch = bind_grid(kernels.bin_events, stop - start, self.batch_size)
            launch(cells, offsets, frames, start, self.step_count, channels, height * width, kernels.BLOCK_SIZE)
        return frames

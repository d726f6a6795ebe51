"""The buffers that the kernels use at run time, and their raw addresses."""

from functools import cached_property

import numpy as np
import torch

from hybridc.backends.base import Input
from hybridc.backends.event.plan.buffers import CACHE_LINE
from hybridc.backends.event.plan.layout import Layout
from hybridc.data import EventBatch

type SpikeArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The `(steps,)` list lengths, `(spikes,)` indices and `(spikes,)` values. A binary layer's values are empty."""


def get_address(array: np.ndarray | None) -> int:
    """Return the address of the data of `array`, or 0 for None."""
    return 0 if array is None else array.ctypes.data


def allocate_aligned_zeros(element_count: int) -> np.ndarray:
    """Return `element_count` float32 zeros aligned to a cache line. Pages are committed on first access."""
    buffer = np.zeros(element_count + CACHE_LINE, np.float32)
    start = -get_address(buffer) // 4 % CACHE_LINE
    return buffer[start : start + element_count]


class KernelInput:
    """The addresses of an input, together with a reference that keeps its memory alive.

    Args:
        x: A `(batch, steps, channels, height, width)` input. A tensor is converted to contiguous float32 on the CPU.
    """

    __slots__ = ("batch_size", "data", "data_address", "frame_bytes", "offsets_address", "step_count")

    def __init__(self, x: Input) -> None:
        self.batch_size, self.step_count, channels, height, width = x.shape
        self.frame_bytes = 4 * channels * height * width
        if isinstance(x, EventBatch):
            self.data_address, self.offsets_address = x.cells.ctypes.data, x.offsets.ctypes.data
        else:
            if not (x.dtype is torch.float32 and x.is_cpu and x.is_contiguous()):
                x = x.to("cpu", torch.float32).contiguous()
            self.data_address, self.offsets_address = x.data_ptr(), 0
        self.data: Input = x

    def get_addresses(self, sample: int, step: int) -> tuple[int, int]:
        """Return the forward kernel's `input` and `event_offsets` for a call that starts at `step` of `sample`."""
        frame_index = sample * self.step_count + step
        if self.offsets_address:
            return self.data_address, self.offsets_address + 8 * frame_index
        return self.data_address + self.frame_bytes * frame_index, 0


class Workspace:
    """The buffers of one thread. Those that a stream does not need are allocated on first use.

    Args:
        layout: The backbone's layout.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.rings, self.temp = allocate_aligned_zeros(layout.rings_size), allocate_aligned_zeros(layout.temp_size)
        neuron_mask = layout.compute_neuron_mask()
        self.temp[layout.neuron_mask_offset :].view(np.uint8)[: len(neuron_mask)] = neuron_mask
        self.rings_address, self.temp_address = get_address(self.rings), get_address(self.temp)

    @cached_property
    def state(self) -> np.ndarray:
        """The traces of the recording kernel, followed by the state of one sample."""
        return allocate_aligned_zeros(self.layout.traces_size + self.layout.max_state_size)

    @cached_property
    def state_grads(self) -> np.ndarray:
        return allocate_aligned_zeros(self.layout.state_grad_size)

    @cached_property
    def weight_grads(self) -> np.ndarray:
        return allocate_aligned_zeros(self.layout.weight_grad_size)

    @property
    def log_end_address(self) -> int:
        """The end of the log that the recording kernel wrote last."""
        return int(self.temp.view(np.int64)[self.layout.log_end_offset // 2])

    def read_spikes(self, name: str, step_count: int) -> SpikeArrays:
        """Copy a layer's output in the last kernel call from its spike ring.

        Args:
            name: The layer's name.
            step_count: The number of steps in that call, at most `layout.block_steps`.
        """
        ring = self.layout.rings[name]
        start = ring.offset + ring.max_delay * ring.stride
        lists = self.rings[start : start + step_count * ring.stride].reshape(step_count, ring.stride)
        lengths = lists.view(np.int32)[:, 0].copy()
        max_length = lengths.max()
        is_entry = np.arange(max_length) < lengths[:, None]
        values = lists[:, ring.capacity + 1 :][:, :max_length][is_entry] if ring.has_values else np.empty(0, np.float32)
        return lengths, lists.view(np.int32)[:, 1 : 1 + max_length][is_entry], values

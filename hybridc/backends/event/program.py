"""The compiled kernels of one backbone, with pools of the buffers that they use."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir

from hybridc.backends.event.kernels.backward import BACKWARD_SIGNATURE, build_backward
from hybridc.backends.event.kernels.forward import FORWARD_SIGNATURE, build_forward
from hybridc.backends.event.kernels.pipeline import COUNTER_STRIDE, build_pipeline
from hybridc.backends.event.llvm.jit import JitLibrary, Kernel, get_host_target
from hybridc.backends.event.memory import Workspace, allocate_aligned_zeros, get_address
from hybridc.backends.event.plan.layout import PIPELINE_DEPTH, Layout
from hybridc.backends.event.threads import run_on_threads
from hybridc.backends.event.weights import COUNT_CHANGES_SIGNATURE, build_count_changes
from hybridc.graph.backbone import BackboneGraph

MIN_PIPELINED_UPDATES = 1 << 21  # a call with fewer neuron updates finishes before a second thread would help


class InferenceKernels(NamedTuple):
    """The kernels that are compiled together for inference."""

    forward: Kernel
    begin: Kernel
    pipeline: Kernel
    end: Kernel
    count_changes: Kernel


class Program:
    """Compiles each kernel of a backbone on first use, and runs tasks in parallel.

    Args:
        graph: A lowered backbone whose learned delays are collapsed.
        inference: Run a quantized backbone in integer arithmetic where possible, which rules out training.
    """

    def __init__(self, graph: BackboneGraph, *, inference: bool = False) -> None:
        self.target = get_host_target()
        self.layout = Layout(graph, self.target, inference=inference)
        self._free_workspaces: list[Workspace] = []
        self._free_buffers: dict[int, list[np.ndarray]] = {}  # by element count

    @cached_property
    def inference_kernels(self) -> InferenceKernels:
        def build_module(module: ir.Module) -> None:
            build_pipeline(module, self.layout, build_forward(module, self.layout, recording=False))
            build_count_changes(module)

        library = JitLibrary(self.target, "forward" + self.layout.cache_key, build_module)
        kernels = {
            name: library.get_kernel(name, FORWARD_SIGNATURE) for name in ("forward", "begin", "pipeline", "end")
        }
        return InferenceKernels(**kernels, count_changes=library.get_kernel("count_changes", COUNT_CHANGES_SIGNATURE))

    @cached_property
    def recording_kernel(self) -> Kernel:
        build_module = partial(build_forward, layout=self.layout, recording=True)
        library = JitLibrary(self.target, "record" + self.layout.cache_key, build_module)
        return library.get_kernel("forward", FORWARD_SIGNATURE)

    @cached_property
    def backward_kernel(self) -> Kernel:
        build_module = partial(build_backward, layout=self.layout)
        library = JitLibrary(self.target, "backward" + self.layout.cache_key, build_module)
        return library.get_kernel("backward", BACKWARD_SIGNATURE)

    def select_single_sample_kernel(self, step_count: int) -> Kernel:
        """Return the forward kernel for a batch of one sample, pipelined if `step_count` is large enough."""
        is_long = step_count > 1 and step_count * self.layout.maps_size >= MIN_PIPELINED_UPDATES
        return self._run_pipelined if is_long and torch.get_num_threads() > 1 else self.inference_kernels.forward

    def _run_pipelined(self, **arguments: int) -> int:
        kernels = self.inference_kernels
        progress = np.zeros((len(self.layout.graph.stages) + 2) * COUNTER_STRIDE, np.int64)
        arguments["progress"] = get_address(progress)
        kernels.begin(**arguments)
        self.run_parallel(
            PIPELINE_DEPTH, lambda _, workspace: kernels.pipeline(**arguments | {"temp": workspace.temp_address})
        )
        return kernels.end(**arguments)

    def acquire_workspace(self) -> Workspace:
        """Take a workspace from the pool, or allocate one if the pool is empty."""
        try:
            return self._free_workspaces.pop()
        except IndexError:
            return Workspace(self.layout)

    def release_workspace(self, workspace: Workspace) -> None:
        """Return `workspace` to the pool."""
        self._free_workspaces.append(workspace)

    def acquire_buffer(self, element_count: int, owner: object) -> tuple[np.ndarray, Callable[[], object]]:
        """Take a float32 buffer from a pool. The page faults of a new buffer would cost as much time as a log saves.

        Args:
            element_count: The buffer's size.
            owner: The buffer returns to the pool when this object is garbage collected.

        Returns:
            The buffer, with unspecified contents, and a function that returns it to the pool earlier.
        """
        free_buffers = self._free_buffers.setdefault(element_count, [])
        try:
            buffer = free_buffers.pop()
        except IndexError:
            buffer = allocate_aligned_zeros(element_count)
        return buffer, weakref.finalize(owner, free_buffers.append, buffer)

    def run_parallel(self, task_count: int, run_task: Callable[[int, Workspace], object]) -> None:
        """Run tasks on up to `torch.get_num_threads()` threads.

        Args:
            task_count: The number of tasks.
            run_task: Called with the index of each task and the workspace of the calling thread.
        """
        task_indices = iter(range(task_count))

        def run_worker() -> None:
            workspace = self.acquire_workspace()
            try:
                for task_index in task_indices:
                    run_task(task_index, workspace)
            finally:
                deque(task_indices, maxlen=0)  # after an exception, this stops the other threads too
                self.release_workspace(workspace)

        run_on_threads(min(task_count, torch.get_num_threads()), run_worker)

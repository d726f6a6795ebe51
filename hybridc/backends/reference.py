"""The "torch" backend, which executes the emitted PyTorch module. It defines the results of all other backends."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from hybridc.backends.base import Backend, EventIntervals, Input, Rollout, merge_squares, slice_steps, to_dense
from hybridc.backends.precision import use_convolution_precision
from hybridc.emit.protocols import BackboneState, EmittedBackbone, StepCallback
from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT

MAX_DENSE_ELEMENTS = 1 << 24  # the input is converted to a dense tensor in chunks of this size


class ReferenceBackend(Backend[BackboneState]):
    """Runs a backbone step by step in PyTorch.

    Args:
        graph: The network.
        module: Its emitted backbone.
        step_callback: Called after each step. Without one, `advance_state` runs without gradients.
    """

    name = "torch"

    def __init__(self, graph: Graph, module: EmittedBackbone, step_callback: StepCallback | None = None) -> None:
        self.graph, self.module, self._step_callback = graph, module, step_callback
        self._first_layer = next(iter(module.layers.values()))

    def rollout(self, x: Input, *, maps: bool, initial_voltages: Mapping[str, Tensor] | None) -> Rollout:
        graph, layers = self.graph, self.graph.backbone.layers_by_name
        sums_squares = torch.is_grad_enabled() and not all(layer.neuron.is_binary for layer in layers.values())
        totals: dict[str, Tensor] = {}
        step_squares = []

        def accumulate_outputs(outputs: Mapping[str, Tensor]) -> None:
            for name, output in outputs.items():
                if maps or name != INPUT:
                    totals[name] = totals.get(name, 0) + output
            if sums_squares and len(outputs) > 1:  # an idle step has only the input
                step_squares.append(torch.stack([outputs[name].square().sum((1, 2, 3)) for name in layers], 1))

        frame = self._convert_input(slice_steps(x, 0, 1))[:, 0]
        state = self.module.create_initial_state(frame)
        for name, voltage in (initial_voltages or {}).items():
            state.tensors[f"{name}.{layers[name].neuron.state[0]}"] = voltage.to(frame)
        intervals = EventIntervals(graph.intervals, graph.steps, reset=False)
        counts = intervals.count_sample(ReferenceBackend(graph, self.module, accumulate_outputs), x, state)
        spikes = torch.stack([totals[name].sum((1, 2, 3)) for name in layers], 1)
        return Rollout(
            counts,
            spikes,
            {name: totals[name].detach().sum(0).cpu().numpy() for name in (INPUT, *layers)} if maps else None,
            merge_squares(graph, spikes, torch.stack(step_squares).sum(0)) if sums_squares else None,
        )

    def advance_state(self, x: Input, state: BackboneState | None, *, reuse: bool) -> BackboneState:
        batch_size, step_count = x.shape[:2]
        chunk_steps = max(1, MAX_DENSE_ELEMENTS // (batch_size * self.graph.backbone.input_shape.size))
        for start in range(0, step_count, chunk_steps):
            frames = self._convert_input(slice_steps(x, start, min(start + chunk_steps, step_count)))
            precision = use_convolution_precision(self.graph.precision) if frames.is_cuda else nullcontext()
            with precision, nullcontext() if self._step_callback else torch.no_grad():
                state = self.module.advance_state(frames, state, reuse=reuse, step_callback=self._step_callback)
        assert state is not None  # callers never pass an empty chunk
        return state

    @torch.no_grad()
    def record_outputs(
        self, x: Input, state: BackboneState | None, names: Sequence[str]
    ) -> tuple[dict[str, Input], BackboneState]:
        steps: list[list[Tensor]] = []

        def record_step(outputs: Mapping[str, Tensor]) -> None:
            steps.append([outputs[name] for name in names])

        state = ReferenceBackend(self.graph, self.module, record_step).advance_state(x, state, reuse=False)
        return {name: torch.stack([step[index] for step in steps], 1) for index, name in enumerate(names)}, state

    def drain_counts(self, state: BackboneState) -> Tensor:
        return self.module.drain_counts(state)

    def _convert_input(self, x: Input) -> Tensor:
        """Return `x` as a dense tensor with the dtype and device of the weights."""
        return to_dense(x).to(self._first_layer.weight)

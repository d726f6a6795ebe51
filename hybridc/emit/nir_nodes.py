"""A nirtorch node map that integrates with the forward Euler method and supports Delay nodes.

Example:
    network = nirtorch.nir_to_torch(graph, node_map(graph.metadata["dt"]))
    spikes, state = network(frame, state)
"""

from collections.abc import Callable

import nir
import numpy as np
import torch
from torch import Tensor, nn

type NodeValue = np.ndarray | float
"""A parameter of a NIR node: a scalar, or an array with one value per neuron."""


class Delay(nn.Module):
    """A delay line, whose state is the queue of its last inputs."""

    def __init__(self, node: nir.Delay, dt: float) -> None:
        super().__init__()
        self.step_count = round(float(node.delay.max()) / dt)
        if not np.allclose(node.delay / dt, self.step_count):
            raise ValueError(f"a Delay node's delays must all be the same integer multiple of dt={dt} s")

    def forward(self, x: Tensor, state: tuple[Tensor, ...] | None = None) -> tuple[Tensor, tuple[Tensor, ...]]:
        queue = (*(state or [torch.zeros_like(x)] * self.step_count), x.clone())
        return queue[0], queue[1:]


class Integrator(nn.Module):
    """Integrates `tau dv/dt = leak - v + r x` or, without `tau`, `dv/dt = r x`.

    Args:
        dt: Duration of a step, in seconds.
        r: Input resistance.
        tau: Time constant, in seconds.
        leak: Resting voltage.
        spiking_node: Provides the threshold and reset voltage. If given, the output is spikes instead of `v`.
    """

    decay: Tensor
    gain: Tensor
    drift: Tensor
    threshold: Tensor
    reset: Tensor

    def __init__(
        self,
        dt: float,
        r: NodeValue,
        tau: NodeValue | None = None,
        leak: NodeValue = 0.0,
        spiking_node: nir.IF | nir.LIF | nir.CubaLIF | None = None,
    ) -> None:
        super().__init__()
        rate = 0.0 if tau is None else dt / tau
        buffers = {"decay": 1 - rate, "gain": r * (dt if tau is None else rate), "drift": leak * rate}
        self.is_spiking = spiking_node is not None
        if spiking_node is not None:
            buffers |= {"threshold": spiking_node.v_threshold, "reset": spiking_node.v_reset}
        for name, value in buffers.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        voltage = (0 if state is None else self.decay * state) + (self.gain * x + self.drift)
        if not self.is_spiking:
            return voltage, voltage
        spike = voltage > self.threshold
        return spike.to(voltage.dtype), torch.where(spike, self.reset, voltage)


class CubaLIF(nn.Module):
    """A current-based LIF neuron, whose state is its synaptic current and its voltage."""

    def __init__(self, node: nir.CubaLIF, dt: float) -> None:
        super().__init__()
        self.synapse = Integrator(dt, node.w_in, node.tau_syn)
        self.membrane = Integrator(dt, node.r, node.tau_mem, node.v_leak, spiking_node=node)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        current, voltage = state or (None, None)
        current, _ = self.synapse(x, current)
        spike, voltage = self.membrane(current, voltage)
        return spike, (current, voltage)


class Scale(nn.Module):
    """Multiplies its input element-wise by a constant."""

    scale: Tensor

    def __init__(self, node: nir.Scale) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(node.scale, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * x


def _build_convolution(node: nir.Conv2d) -> nn.Conv2d:
    out_channels, group_channels, *kernel_size = node.weight.shape
    pairs = (kernel_size, node.stride, node.padding, node.dilation)
    kernel, stride, padding, dilation = ((int(pair[0]), int(pair[1])) for pair in pairs)
    groups = int(node.groups)
    module = nn.Conv2d(group_channels * groups, out_channels, kernel, stride, padding, dilation, groups)
    module.load_state_dict({"weight": torch.tensor(node.weight), "bias": torch.tensor(node.bias)})
    return module


def _build_linear(node: nir.Affine) -> nn.Linear:
    module = nn.Linear(node.weight.shape[1], len(node.weight))
    module.load_state_dict({"weight": torch.tensor(node.weight), "bias": torch.tensor(node.bias)})
    return module


def _build_pool(node: nir.AvgPool2d | nir.SumPool2d) -> nn.AvgPool2d:
    kernel, stride, padding = ((int(pair[0]), int(pair[1])) for pair in (node.kernel_size, node.stride, node.padding))
    return nn.AvgPool2d(kernel, stride, padding, divisor_override=1 if isinstance(node, nir.SumPool2d) else None)


def node_map(dt: float) -> dict[type, Callable[..., nn.Module]]:
    """Return the module builder for each type of node, to pass to `nirtorch.nir_to_torch`.

    Args:
        dt: Duration of a step, in seconds.
    """
    return {
        nir.Conv2d: _build_convolution,
        nir.Affine: _build_linear,
        nir.Flatten: lambda node: nn.Flatten(-len(node.input_type["input"])),
        nir.AvgPool2d: _build_pool,
        nir.SumPool2d: _build_pool,
        nir.Scale: Scale,
        nir.Delay: lambda node: Delay(node, dt),
        nir.I: lambda node: Integrator(dt, node.r),
        nir.LI: lambda node: Integrator(dt, node.r, node.tau, node.v_leak),
        nir.IF: lambda node: Integrator(dt, node.r, spiking_node=node),
        nir.LIF: lambda node: Integrator(dt, node.r, node.tau, node.v_leak, spiking_node=node),
        nir.CubaLIF: lambda node: CubaLIF(node, dt),
    }

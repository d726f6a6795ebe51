"""Norse's difference equations for NIR chains, since Norse cannot be imported with the supported PyTorch."""

import networkx as nx
import nir
import torch
from torch.nn import functional


def run_norse_import(graph, x, dt=1e-3):
    """Return the output of `norse.from_nir(graph, dt=dt)` at each step of x, as (batch, steps, ...)."""
    return _run_chain(graph, x, dt, is_export=False)


def run_norse_export(graph, x, time_scale):
    """Return the output of the cells that `norse.to_nir` exported with time constants multiplied by `time_scale`."""
    return _run_chain(graph, x, 1e-3 * time_scale, is_export=True)


def _run_chain(graph, x, dt, *, is_export):
    digraph = nx.DiGraph(graph.edges)
    assert all(degree <= 1 for _, degree in digraph.in_degree), "Norse runs only chains"
    frames = x.unbind(1)
    for name in nx.topological_sort(digraph):
        node = graph.nodes[name]
        if hasattr(node, "r"):
            frames = list(_run_cell(node, frames, dt, is_export=is_export))
        else:
            frames = [_apply_stateless_node(node, frame) for frame in frames]
    return torch.stack(frames, 1)


def _get_field(node, name):
    return torch.as_tensor(getattr(node, name), dtype=torch.float32)


def _apply_stateless_node(node, x):
    match node:
        case nir.Input() | nir.Output():
            return x
        case nir.Flatten():
            return x.flatten(node.start_dim, node.end_dim)
        case nir.Affine():
            return functional.linear(x, _get_field(node, "weight"), _get_field(node, "bias"))
        case nir.Conv2d():
            geometry = (tuple(map(int, pair)) for pair in (node.stride, node.padding, node.dilation))
            return torch.conv2d(x, _get_field(node, "weight"), _get_field(node, "bias"), *geometry, int(node.groups))
        case nir.SumPool2d():
            return functional.lp_pool2d(x, 1, tuple(map(int, node.kernel_size)), tuple(map(int, node.stride)))
    raise AssertionError(f"Norse has no module for {type(node).__name__}")


def _run_cell(node, frames, dt, *, is_export):
    """Yield a cell's output at each step. Only an imported `CubaLIF` uses `r`, and the importer ignores `v_reset`."""
    reset = _get_field(node, "v_reset") if is_export and hasattr(node, "v_reset") else 0.0
    leak = 0.0 if isinstance(node, nir.IF) else _get_field(node, "v_leak")
    voltage, current = reset if isinstance(node, nir.IF) else leak, 0.0
    for x in frames:
        if isinstance(node, nir.IF):
            voltage = voltage + x
        elif not isinstance(node, nir.CubaLIF):
            voltage = voltage + dt / _get_field(node, "tau") * (leak - voltage + x)
        elif is_export:  # a LIFCell: the input is added to the current, which decays after the voltage's update
            voltage = voltage + dt / _get_field(node, "tau_mem") * (leak - voltage + current + x)
            current = (current + x) * (1 - dt / _get_field(node, "tau_syn"))
        else:  # a LIBoxCell, then a LIFBoxCell
            current = current + dt / _get_field(node, "tau_syn") * (leak - current + _get_field(node, "w_in") * x)
            voltage = voltage + dt / _get_field(node, "tau_mem") * (leak - voltage + _get_field(node, "r") * current)
        if isinstance(node, nir.LI):
            yield voltage
        else:
            spikes = voltage > _get_field(node, "v_threshold")
            voltage = torch.where(spikes, reset, voltage)
            yield spikes.float()

"""Compiles every kernel that a test network launches for the compute capability in argv[1]. Needs no GPU."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import hybridc
from hybridc import neurons
from hybridc.backends.gpu.engine import TritonEngine


def install_compile_only_driver(capability, on_compiled):
    """Make each launch only compile its kernel, and pass the result to `on_compiled`."""
    driver_values = {
        "get_current_target": GPUTarget("cuda", capability, 32),
        "get_current_device": 0,
        "get_current_stream": 0,
    }
    triton.runtime.driver.set_active(
        SimpleNamespace(**{name: lambda *_, value=value: value for name, value in driver_values.items()})
    )
    original_run = triton.JITFunction.run
    triton.JITFunction.run = lambda *arguments, **options: on_compiled(
        original_run(*arguments, **options | {"warmup": True})
    )
    TritonEngine._use_weight_device = lambda _: nullcontext(torch.device("cpu"))


def iterate_layer_specs():
    """Yield the name and spec of a layer for each surrogate and each neuron model."""
    for index, kind in enumerate(neurons.SURROGATES):
        neuron = {
            "surrogate": {"kind": kind},
            "learn": [[], ["threshold", "tau_mem"], ["threshold", "tau_mem", "tau_syn"]][index % 3],
            "reset": ["subtract", "zero"][index % 2],
            "tau_syn_ms": 2 * (index > 2),
            "detach_reset": index == 1,
        }
        yield f"l{index}", {"op": "conv", "channels": 8, "neuron": neuron}
    custom_model = {
        "state": "v",
        "parameters": {"g": [1, 2]},
        "step": "v = tanh(v) + g * input\nspike = fire(v - 1) * exp(-v)",
    }
    for index, model in enumerate(["alif", "adlif", "resonate", "li", "relu", custom_model]):
        yield f"model{index}", {"op": "conv", "channels": 8, "neuron": {"model": model, "per": "channel"}}


if __name__ == "__main__":
    kernels = set()
    install_compile_only_driver(int(sys.argv[1]), kernels.add)
    layers = dict(iterate_layer_specs()) | {"pool": {"op": "pool", "from": ["l0", "model5"]}}
    spec = {"input": {"size": 8, "steps": 16}, "backbone": {"layers": layers}, "task": {"classes": 2}}
    events = hybridc.EventBatch.from_dense(torch.ones(2, 16, 2, 8, 8))
    hybridc.compile(spec, backend="triton").backbone(events).sum().backward()
    for kernel in kernels:
        assert kernel.asm["cubin"] and f".target sm_{sys.argv[1]}" in kernel.asm["ptx"]
        print(kernel.name)

"""Selection of the backend for each call of a backbone."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod

from hybridc.backends.base import AnyBackend
from hybridc.backends.event import EventEngine
from hybridc.backends.flat_input import FlatInputAdapter
from hybridc.backends.reference import ReferenceBackend
from hybridc.emit.protocols import EmittedBackbone, EmittedLayers
from hybridc.errors import HybridcError, require_packages
from hybridc.graph import Graph
from hybridc.graph.passes.lowering import get_unsupported_reason, lower_backbone
from hybridc.graph.passes.quantize import emulate_fixed_point, lower_to_fixed_point

BACKEND_NAMES = ("auto", "event", "triton", "torch")
MIN_COMPUTE_CAPABILITY = (8, 0)  # the Triton kernels multiply bfloat16 on tensor cores
_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class BackendSelector:
    """Owns the backends of one backbone. It selects one for each call, because `.to()` may have moved the weights.

    Args:
        graph: The network.
        module: Its emitted backbone.
        requested_name: One of BACKEND_NAMES.

    Raises:
        HybridcError: If the requested backend is unknown or does not support the backbone.
    """

    def __init__(self, graph: Graph, module: EmittedBackbone, requested_name: str) -> None:
        if requested_name not in BACKEND_NAMES:
            raise HybridcError(f"Unknown backend {requested_name!r}; expected one of {', '.join(BACKEND_NAMES)}.")
        self.requested_name = requested_name
        self._reference_backend = ReferenceBackend(graph, module)
        self._event_backend = self._create_engine(EventEngine)
        self._layers = module.layers
        self._output_layer = module.layers[graph.backbone.output.name]
        self._hook_dicts = [getattr(layer, name) for layer in module.layers.values() for name in _HOOK_ATTRIBUTES]
        self._unsupported_graph_reason = get_unsupported_reason(graph.backbone)
        self.latest_choice: tuple[AnyBackend, str] | None = None
        # The initial check ignores dropout: a new module is in training mode, but may only be used for inference.
        self._dropout_layer_names: list[str] = []
        self._resolve_backend(input_requires_grad=False)
        self._dropout_layer_names = [layer.name for layer in graph.backbone.layers if layer.dropout]

    def select_backend(self, *, input_requires_grad: bool = False) -> tuple[AnyBackend, str]:
        """Return the backend for a call and the reason for selecting it, and store both in `latest_choice`.

        Args:
            input_requires_grad: Whether the call must compute a gradient for its input.

        Raises:
            HybridcError: If a specific backend was requested and does not support the call.
        """
        self.latest_choice = choice = self._resolve_backend(input_requires_grad=input_requires_grad)
        return choice

    def get_latest_choice(self) -> tuple[AnyBackend, str]:
        """Return `latest_choice` or, if there is none, the choice for a call without an input gradient."""
        return self.latest_choice or self._resolve_backend(input_requires_grad=False)

    def _resolve_backend(self, *, input_requires_grad: bool) -> tuple[AnyBackend, str]:
        if self.requested_name == "torch":
            return self._reference_backend, "it was requested"
        # This lookup is ten times faster than `.weight`, and streaming does it at every step.
        weight: Tensor | None = self._output_layer._parameters.get("weight")
        weight = self._output_layer.weight if weight is None else weight
        reason = self._get_fallback_reason(weight, input_requires_grad=input_requires_grad)
        if reason is None:
            uses_event_backend = weight.is_cpu and self.requested_name != "triton"
            return self._event_backend if uses_event_backend else self._triton_backend, "the backbone spikes"
        if self.requested_name != "auto":
            raise HybridcError(
                f'Backend "{self.requested_name}" cannot be used because {reason}. Use backend "auto" or "torch".'
            )
        return self._reference_backend, reason

    @cached_property
    def _triton_backend(self) -> AnyBackend:
        require_packages("the triton backend", "gpu", "triton")
        from hybridc.backends.gpu.engine import TritonEngine

        return self._create_engine(TritonEngine)

    def _create_engine(self, engine_class: Callable[[Graph, EmittedLayers], AnyBackend]) -> AnyBackend:
        """Create a backend for the lowered graph. Only the event engine supports fixed-point neurons directly."""
        graph = self._reference_backend.graph
        backbone = lower_backbone(lower_to_fixed_point(graph.backbone))
        if engine_class is not EventEngine:
            backbone = emulate_fixed_point(backbone)
        engine = engine_class(replace(graph, backbone=backbone), self._reference_backend.module.layers)
        return engine if backbone.input_shape == graph.backbone.input_shape else FlatInputAdapter(engine)

    def _get_fallback_reason(self, weight: Tensor, *, input_requires_grad: bool) -> str | None:
        """Return why the compiled kernels cannot run a call, or None if they can."""
        if self._unsupported_graph_reason is not None:
            return self._unsupported_graph_reason
        is_device_supported = weight.is_cpu or (weight.is_cuda and self.requested_name != "event")
        if weight.dtype is not torch.float32 or not is_device_supported:
            return f"the weights are {weight.dtype} on {weight.device}"
        if is_tracing():
            return "PyTorch is tracing the model, and the kernels are not traceable"
        if (layer_name := self._find_layer_with_hook()) is not None:
            return f"layer {layer_name!r} has a hook, which the kernels would not call"
        for name in self._dropout_layer_names:
            if self._layers[name].training:
                return f"layer {name!r} has dropout and is in training mode"
        if input_requires_grad:
            return "the input needs a gradient"
        if weight.is_cuda:
            if torch.version.hip or torch.cuda.get_device_capability(weight.device) < MIN_COMPUTE_CAPABILITY:
                return f"{weight.device} is not an NVIDIA GPU of the Ampere generation or later"
            if self.requested_name == "auto" and not importlib.util.find_spec("triton"):
                return 'Triton is not installed; run pip install ".[gpu]" in the checkout'
        return None

    def _find_layer_with_hook(self) -> str | None:
        for name, layer in self._layers.items() if any(self._hook_dicts) else ():
            if layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks:
                return name
            # Pruning hooks are supported: they only compute a weight, which the kernels then read.
            for hook in layer._forward_pre_hooks.values():
                if not isinstance(hook, BasePruningMethod):
                    return name
        return None


def is_tracing() -> bool:
    """Return whether make_fx, torch.export or torch.onnx.export(dynamo=False) is recording operations."""
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxy_mode is not None or torch.compiler.is_exporting() or torch._C._is_tracing()

"""Export of the backbone's and the head's step functions as ONNX models, with all state as inputs and outputs."""

import logging
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from hybridc.emit.module import load_inference_model
from hybridc.graph import Graph

type StepFunction = Callable[[Tensor, dict[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]

_EXAMPLE_BATCH_SIZE = 2  # the exporter treats a dimension of size 1 as static


def emit_onnx(graph: Graph, weights: Mapping[str, Tensor]) -> dict[str, bytes]:
    """Return the content of backbone.onnx and head.onnx, by file name.

    Args:
        graph: Network to export.
        weights: The model's `state_dict`.
    """
    model = load_inference_model(graph, weights)
    if graph.backbone.weight_bits:  # store quantized weights as constants, since a runtime might round differently
        for layer in model.backbone.layers.values():
            layer.folded_cache = list(layer.folded())
    frame = torch.zeros(_EXAMPLE_BATCH_SIZE, *graph.backbone.input_shape)
    count = torch.zeros(_EXAMPLE_BATCH_SIZE, *graph.backbone.output_shape)

    def step_backbone(frame: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        spikes, state = model.backbone.step(frame, state)
        return model.backbone.select_output(spikes), state

    return {
        "backbone.onnx": _export_step(step_backbone, "frame", "spikes", frame, model.backbone.create_zero_state(frame)),
        "head.onnx": _export_step(model.head.step, "count", graph.head.output.name, count, model.head.step(count)[1]),
    }


class _StepModule(nn.Module):
    """Adapts a step function to flat lists of tensors: the input or output, followed by the state.

    The network is not a submodule, so the exporter treats its weights as constants and never parses the layers' names.
    """

    def __init__(self, step_function: StepFunction, state_names: list[str]) -> None:
        super().__init__()
        self.step_function, self.state_names = step_function, state_names

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        output, state = self.step_function(tensors[0], dict(zip(self.state_names, tensors[1:], strict=True)))
        # An output that aliases an input or another output would not get its own name.
        return [output.clone(), *(state[name].clone() for name in self.state_names)]


def _export_step(
    step_function: StepFunction,
    input_name: str,
    output_name: str,
    example_input: Tensor,
    example_state: dict[str, Tensor],
) -> bytes:
    tensors = [example_input, *(torch.zeros(tensor.shape) for tensor in example_state.values())]
    logger = logging.getLogger("torch.onnx")
    original_level = logger.level
    try:  # suppress warnings about the exporter's internals and about optional packages
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _StepModule(step_function, list(example_state)).eval(),
                (tensors,),
                input_names=[input_name, *example_state],
                output_names=[output_name, *(f"next.{name}" for name in example_state)],
                dynamic_shapes=([{0: "batch"} for _ in tensors],),
                verbose=False,
            )
    finally:
        logger.setLevel(original_level)
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, which contain local file paths
    return proto.SerializeToString()

"""The default output layer of a head: a linear layer from the flattened last feature map to `Task.output_size`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from hybridc.graph.backbone import INPUT, BackboneGraph, Layer, Shape
from hybridc.graph.head import Output, OutputSource, Stack
from hybridc.graph.ops import build_standalone_layer
from hybridc.spec import Spec
from hybridc.spec.parsing.document import Document
from hybridc.spec.task import Task


@dataclass(frozen=True)
class LinearOutput(Output):
    """An output vector of shape `(out_features,)`.

    Attributes:
        in_features: Number of elements of the last feature map.
        out_features: Number of output values.
        has_linear_layer: If false, the flattened feature map itself is the output.
        has_bias: Whether the linear layer has a bias.
    """

    in_features: int
    out_features: int
    has_linear_layer: bool
    has_bias: bool = True

    name: ClassVar[str] = "outputs"

    @classmethod
    def check_spec(
        cls,
        spec: Spec,
        document: Document,
        head_input: Shape | None,
        stacks: list[tuple[Layer, ...]],
        interval_count: int,
    ) -> None:
        if _has_linear_layer(spec) or not head_input or not all(stacks) or document.has_error("head"):
            return
        actual_size, expected_size = (stacks[-1][-1].shape if stacks else head_input).size, spec.task.output_size
        if actual_size != expected_size:
            cause = f"the last feature map has {actual_size} values; expected {expected_size} {cls.name}"
            remedy = f"End with a linear layer of {expected_size} channels, or keep the classifier."
            document.report_error(("head", "classifier"), cause, remedy)

    @classmethod
    def from_spec(cls, spec: Spec, backbone: BackboneGraph, stacks: tuple[Stack, ...]) -> Self:
        in_features = (stacks[-1] if stacks else backbone.output).shape.size
        return cls(
            in_features, spec.task.output_size, has_linear_layer=_has_linear_layer(spec), has_bias=spec.head.bias
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.out_features,)

    @property
    def layers(self) -> tuple[Layer, ...]:
        input_shape = Shape(self.in_features, 1, 1)
        layer = build_standalone_layer(
            "classifier", "linear", INPUT, input_shape, self.out_features, bias=self.has_bias
        )
        return (layer,) if self.has_linear_layer else ()

    @property
    def description(self) -> str:
        return f"{'linear → ' * self.has_linear_layer}{self.out_features} values"

    def get_row_keys(self, names: Sequence[str]) -> list[tuple[str | int, ...]] | None:
        """Return a key for each row of the linear layer, by which train.weights_from matches rows between runs.

        Args:
            names: Names of the classes or outputs.
        """
        return [(name,) for name in names] if self.has_linear_layer and names else None

    def emit_source(self, task: Task) -> OutputSource:
        linear = f"nn.Linear({self.in_features}, {self.out_features}{'' if self.has_bias else ', bias=False'})"
        return OutputSource("classifier", linear if self.has_linear_layer else "nn.Identity()", self.name)


def _has_linear_layer(spec: Spec) -> bool:
    return spec.head.classifier and spec.backbone.family != "ffsnn"

"""The IR of the head: stacks of feedforward layers without delays, followed by the task's output layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from hybridc.graph.backbone import BackboneGraph, Layer, Shape
from hybridc.graph.ops import OPS
from hybridc.spec import Spec
from hybridc.spec.parsing.document import Document
from hybridc.spec.plugin import PluginSpec
from hybridc.spec.task import Task


@dataclass(frozen=True)
class Stack:
    """A group of head layers whose input is a sliding-window sum over the outputs of the previous stage.

    Attributes:
        layers: The layers in topological order. The last one is the output.
        window: The number of outputs of the previous stage that are summed into one input.
        run_count: The number of this stack's outputs that a sample's final prediction depends on.
        span: The number of intervals over which its `backbone.<layer>` sources are summed.
    """

    layers: tuple[Layer, ...]
    window: int
    run_count: int
    span: int = 1

    @property
    def shape(self) -> Shape:
        """The shape of the stack's output."""
        return self.layers[-1].shape


@dataclass(frozen=True)
class FeatureMap:
    """The output of a head layer that a task's output layers read.

    Attributes:
        name: The name of the layer.
        shape: The shape of its output.
        stride: The vertical and horizontal distance between adjacent cells, in input pixels.
        receptive_field: The (height, width) of one cell's receptive field, in input pixels.
    """

    name: str
    shape: Shape
    stride: tuple[float, float]
    receptive_field: tuple[int, int]


@dataclass(frozen=True)
class OutputSource:
    """The PyTorch source code of a task's output layers.

    Attributes:
        attribute: The module's attribute name in the head, and thus its prefix in the `state_dict`.
        module: The expression that constructs the module.
        result: The variable name of a prediction.
        definitions: The constants, functions and classes that `module` requires.
        usage: An additional line for the docstring of model.py.
    """

    attribute: str
    module: str
    result: str
    definitions: str = ""
    usage: str = ""


class Output(ABC):
    """The task-specific final layers of the head. Subclasses are frozen dataclasses, like the rest of the IR."""

    name: ClassVar[str]
    """The name of a prediction in diagrams, model.py and ONNX graphs."""

    @classmethod
    @abstractmethod
    def check_spec(
        cls,
        spec: Spec,
        document: Document,
        head_input: Shape | None,
        stacks: list[tuple[Layer, ...]],
        interval_count: int,
    ) -> None:
        """Report the parts of a spec that are incompatible with these output layers.

        Args:
            spec: The spec to check.
            document: The source of the spec, which receives the diagnostics.
            head_input: The shape of the backbone's last layer, or None if other errors prevented its inference.
            stacks: The layers of each stack. A stack is empty if other errors prevented its shape inference.
            interval_count: The number of output intervals.
        """

    @classmethod
    @abstractmethod
    def from_spec(cls, spec: Spec, backbone: BackboneGraph, stacks: tuple[Stack, ...]) -> Self:
        """Build the output layers.

        Args:
            spec: A spec that has passed all checks.
            backbone: The backbone of the network.
            stacks: The stacks of the head, which precede the output layers.
        """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one prediction, without the batch dimension."""

    @property
    @abstractmethod
    def layers(self) -> tuple[Layer, ...]:
        """The layers from which the parameter count, operation count and memory estimate are computed."""

    @property
    @abstractmethod
    def description(self) -> str:
        """A short label for the network diagram."""

    @abstractmethod
    def emit_source(self, task: Task) -> OutputSource:
        """Return the PyTorch source code of the output layers.

        Args:
            task: The `task` section of the spec.
        """

    @property
    def maps(self) -> tuple[FeatureMap, ...]:
        """The maps of the last stack that the module receives as a list.

        If there are none, the module receives the flattened output of the last stage.
        """
        return ()

    @property
    def map_names(self) -> tuple[str, ...]:
        return tuple(feature_map.name for feature_map in self.maps)


@dataclass(frozen=True)
class HeadGraph:
    """The layers that map the backbone's interval sums to predictions.

    Attributes:
        input_shape: The shape of the backbone's output in one interval.
        stacks: The stacks in execution order.
        output: The task's output layers.
        window: The number of outputs of the last stage that are summed into the input of `output`.
        module: A plug-in that replaces `stacks` and `output`, if any.
        variance_floor: The value of `head.variance_floor`.
    """

    input_shape: Shape
    stacks: tuple[Stack, ...]
    output: Output
    window: int
    module: PluginSpec | None = None
    variance_floor: float = 0.0

    @property
    def is_temporal(self) -> bool:
        """Whether any op carries state across intervals."""
        return any(OPS[layer.op].is_temporal for stack in self.stacks for layer in stack.layers)

    @property
    def layer_run_counts(self) -> list[tuple[Layer, int]]:
        """Each layer, including the output layers, with the number of times that it runs per prediction."""
        if self.module:
            return []
        stack_run_counts = [(layer, stack.run_count) for stack in self.stacks for layer in stack.layers]
        return stack_run_counts + [(layer, 1) for layer in self.output.layers]

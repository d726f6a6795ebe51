"""The output layers of SSD: the feature maps that they read, the geometry of these maps, and their PyTorch source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import ClassVar, Self, cast

import networkx as nx

from hybridc.graph.analysis.paths import compute_receptive_fields
from hybridc.graph.backbone import INPUT, BackboneGraph, Edge, Layer, Shape
from hybridc.graph.head import FeatureMap, Output, OutputSource, Stack
from hybridc.graph.layers import BACKBONE_PREFIX
from hybridc.graph.ops import build_standalone_layer
from hybridc.graph.passes.stacks import is_temporal
from hybridc.spec import Spec
from hybridc.spec.layers import StackSpec
from hybridc.spec.parsing.document import Document, format_suggestion
from hybridc.spec.task import Task
from hybridc.tasks.detect import Detect

PRIORS_PER_CELL = 4
SSD_SCALE_RANGE = (0.2, 0.9)  # prior sides of the first and last feature map, as fractions of the input side
# As in SSD, an offset of 1 shifts a prior by CENTER_VARIANCE times its size, or scales it by exp(SIZE_VARIANCE).
CENTER_VARIANCE = 0.1
SIZE_VARIANCE = 0.2


@dataclass(frozen=True)
class BoxMap(FeatureMap):
    """A feature map that predicts boxes. `prior_sizes` is its (s, S, ratio) before tuning."""

    prior_sizes: tuple[float, float, float]

    @property
    def prior_count(self) -> int:
        return PRIORS_PER_CELL * self.shape.height * self.shape.width


@dataclass(frozen=True)
class Detector(Output):
    """A 3x3 convolution per feature map, which outputs four offsets and `1 + class_count` logits for each prior."""

    box_maps: tuple[BoxMap, ...]
    class_count: int

    name: ClassVar[str] = "boxes"

    @classmethod
    def check_spec(
        cls,
        spec: Spec,
        document: Document,
        head_input: Shape | None,
        stacks: list[tuple[Layer, ...]],
        interval_count: int,
    ) -> None:
        if not stacks:
            document.report_error(("head", "stacks"), "a detector requires at least one stack", "Add a stack.")
            return
        if len(stacks) == 1 and interval_count > 1 and stacks[0] and not is_temporal(stacks[0]):
            cause = f"a detector requires a second stack to sum its {interval_count} output intervals"
            document.report_error(("head", "stacks"), cause, "Add a stack, or a conv_gru layer.")
        if not spec.head.classifier:
            document.report_error(("head", "classifier"), "does not apply to a detector", "Remove it.")
        if stacks[-1]:
            layer_names = [layer.name for layer in stacks[-1]]
            _check_maps(cast(Detect, spec.task), spec.head.stacks[-1], layer_names, document)

    @classmethod
    def from_spec(cls, spec: Spec, backbone: BackboneGraph, stacks: tuple[Stack, ...]) -> Self:
        task = cast(Detect, spec.task)
        map_names = task.maps or _get_default_maps(spec.head.stacks[-1], [layer.name for layer in stacks[-1].layers])
        network, qualified_names = _append_stacks(backbone, stacks)
        receptive_fields = compute_receptive_fields(network, spec.input.steps)
        paths = nx.shortest_path(network.digraph, INPUT)
        prior_sizes = task.prior_sizes or _compute_ssd_sizes(len(map_names), min(backbone.input_shape[1:]))
        box_maps = []
        for name, sizes in zip(map_names, prior_sizes, strict=True):
            qualified_name = qualified_names[name]
            path = [network.layers_by_name[layer_name] for layer_name in paths[qualified_name][1:]]
            stride = _compute_stride(path, axis=0), _compute_stride(path, axis=1)
            receptive_field = receptive_fields[qualified_name].within_steps
            assert receptive_field is not None  # validation rejects a spec whose input does not reach its output
            box_maps.append(BoxMap(name, network.shapes[qualified_name], stride, receptive_field, sizes))
        return cls(tuple(box_maps), task.classes)

    @property
    def maps(self) -> tuple[BoxMap, ...]:
        return self.box_maps

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(box_map.prior_count for box_map in self.maps), 5 + self.class_count

    @property
    def layers(self) -> tuple[Layer, ...]:
        channels = PRIORS_PER_CELL * (5 + self.class_count)
        return tuple(
            build_standalone_layer(f"boxes of {box_map.name}", "conv", box_map.name, box_map.shape, channels)
            for box_map in self.maps
        )

    @property
    def description(self) -> str:
        return f"{len(self.maps)} maps → {self.shape[0]:,} priors"

    def get_row_keys(self, names: Sequence[str]) -> list[tuple[str | int, ...]]:
        """Return a key for each output channel, by which train.weights_from matches channels between runs.

        Args:
            names: The class names, whose channels follow the four offsets and the background of each prior.
        """
        channel_keys: list[str | int] = [*range(5), *names]
        return [(prior_index, key) for prior_index in range(PRIORS_PER_CELL) for key in channel_keys]

    def emit_source(self, task: Task) -> OutputSource:
        import jinja2

        from hybridc.emit.formatting import METHOD_INDENT, add_prefix, build_list, format_code

        package_files = resources.files(__package__)
        geometries = build_list(str((*box_map.shape, *box_map.stride)) for box_map in self.maps)
        prior_sizes = build_list(str(tuple(map(float, box_map.prior_sizes))) for box_map in self.maps)
        definitions = jinja2.Template((package_files / "detector.py.jinja").read_text("utf-8")).render(
            task=task,
            feature_maps=format_code(add_prefix("FEATURE_MAPS = ", geometries)),
            prior_sizes=format_code(add_prefix("sizes = ", prior_sizes), METHOD_INDENT),
            box_functions=(package_files / "boxes.py").read_text("utf-8").partition("import torch")[2].strip(),
            center_variance=CENTER_VARIANCE,
            size_variance=SIZE_VARIANCE,
        )
        usage = "detections = model.head.detector.boxes(boxes[0])"
        return OutputSource("detector", "Detector()", self.name, definitions, usage)


def _check_maps(task: Detect, last_stack: StackSpec, layer_names: list[str], document: Document) -> None:
    """Check task.maps and task.prior_sizes against the `layer_names` of the last stack."""
    map_names, valid_names = task.maps or _get_default_maps(last_stack, layer_names), [INPUT, *layer_names]
    for name in map_names:
        if name not in valid_names:
            cause = f"the last stack has no layer {name!r}"
            document.report_error(("task", "maps"), cause, format_suggestion(name, valid_names))
    if len(set(map_names)) < len(map_names):
        document.report_error(("task", "maps"), f"duplicate layer in {list(map_names)}", "List each layer once.")
    if layer_names[-1] not in map_names and set(map_names) <= set(valid_names):
        cause = f"does not include {layer_names[-1]!r}, the last layer of the last stack"
        document.report_error(("task", "maps"), cause, "Add it, or shorten the stack.")
    if task.prior_sizes and len(task.prior_sizes) != len(map_names):
        cause = f"has {len(task.prior_sizes)} entries for {len(map_names)} maps"
        document.report_error(("task", "prior_sizes"), cause, "Specify one [s, S, ratio] per feature map.")


def _get_default_maps(last_stack: StackSpec, layer_names: list[str]) -> tuple[str, ...]:
    """Return the outputs of the first convolution and of each block, or the last layer of a stack with `layers`."""
    if last_stack.layers:
        return (layer_names[-1],)
    block_outputs = (
        f"pool{block}_relu" if f"pool{block}" in layer_names else f"relu{block}"
        for block in range(1, last_stack.blocks + 1)
    )
    return tuple(dict.fromkeys(["relu1", *block_outputs]))


def _compute_stride(path: list[Layer], axis: int) -> float:
    """Return the distance in input pixels between adjacent cells after the layers of `path`."""
    stride = math.prod(layer.stride[axis] for layer in path) / math.prod(layer.scale[axis] for layer in path)
    return int(stride) if stride.is_integer() else stride


def _append_stacks(backbone: BackboneGraph, stacks: tuple[Stack, ...]) -> tuple[BackboneGraph, dict[str, str]]:
    """Append the layers of `stacks` to `backbone`, so that the backbone's analyses apply to the whole network.

    Returns:
        The combined graph, and the name in it of each layer that the last stack can refer to.
    """
    layers, qualified_names = list(backbone.layers), {}
    for stack_index, stack in enumerate(stacks):
        qualified_names = {INPUT: layers[-1].name}
        qualified_names |= {layer.name: f"{stack_index}:{layer.name}" for layer in stack.layers}
        qualified_names |= {BACKBONE_PREFIX + name: name for name in backbone.layers_by_name}
        for layer in stack.layers:
            edges = tuple(Edge(qualified_names[edge.source]) for edge in layer.edges)
            layers.append(replace(layer, name=qualified_names[layer.name], edges=edges))
    return replace(backbone, layers=tuple(layers)), qualified_names


def _compute_ssd_sizes(map_count: int, input_side: int) -> list[tuple[float, float, float]]:
    """Return SSD's default (s, S, ratio) for each feature map."""
    min_scale, max_scale = SSD_SCALE_RANGE
    sides = [
        round(input_side * (min_scale + (max_scale - min_scale) * index / max(1, map_count - 1)), 2)
        for index in range(map_count + 1)
    ]
    return [(sides[index], sides[index + 1], round(math.sqrt(2), 3)) for index in range(map_count)]

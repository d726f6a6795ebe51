"""Builds the stacks of the head, and computes the window, span and run count of each."""

from collections.abc import Iterable
from dataclasses import replace

from hybridc.graph.head import Stack
from hybridc.graph.layers import BACKBONE_PREFIX, Layer, Shape, sort_in_step_order
from hybridc.graph.ops import OPS
from hybridc.graph.passes import families, wiring
from hybridc.graph.passes.shapes import infer_shapes
from hybridc.spec.fields import INPUT
from hybridc.spec.layers import HeadSpec, StackSpec
from hybridc.spec.parsing.document import Document


def build_stack_layers(
    head: HeadSpec, backbone_layers: tuple[Layer, ...], document: Document, *, is_spiking_head: bool
) -> list[tuple[Layer, ...]]:
    """Wire the layers of each stack and infer their shapes.

    Args:
        head: The `head` section.
        backbone_layers: The backbone's layers, or an empty tuple if their shapes are undefined.
        document: The source of the spec, which receives the diagnostics.
        is_spiking_head: Whether the stacks have been expanded into the backbone, as in the `ffsnn` family.

    Returns:
        The layers of each stack. A stack is empty if an error in it or in a previous stage leaves a shape undefined.
    """
    stacks, previous_layers = [], backbone_layers
    for index, stack in enumerate(head.stacks):
        if not is_spiking_head:
            input_shape = previous_layers[-1].shape if previous_layers else None
            previous_layers = _build_stack(stack, index, input_shape, backbone_layers, head.dropout, document)
            stacks.append(previous_layers)
        elif stack.layers:
            cause = "family ffsnn supports only standard blocks, not `layers`"
            document.report_error(("head", "stacks", index), cause, "Use `blocks` in this stack.")
    return stacks


def _build_stack(
    stack: StackSpec,
    index: int,
    input_shape: Shape | None,
    backbone_layers: tuple[Layer, ...],
    dropout: float,
    document: Document,
) -> tuple[Layer, ...]:
    field_path, defaults = ("head", "stacks", index), {"delay": 0, "rate": dropout}
    skip_shapes = {BACKBONE_PREFIX + layer.name: layer.shape for layer in backbone_layers}
    if stack.layers:
        draft = wiring.wire_layers(stack.layers, (*field_path, "layers"), defaults, document, (INPUT, *skip_shapes))
    elif input_shape and not document.has_error(*field_path):
        layer_specs, _ = families.expand_standard_blocks(stack, input_shape)
        draft = wiring.wire_layers(layer_specs, field_path, defaults, document)
    else:
        return ()
    if index == 0 and backbone_layers:
        _redirect_to_input(draft, BACKBONE_PREFIX + backbone_layers[-1].name)
    wiring.check_paths(draft, "A head has no cycles: remove one of these edges, or use `op: gru` or `conv_gru`.")
    edges = [edge for layer in draft.layers.values() for edge in layer.edges]
    for edge in edges:
        if edge.delay or edge.learn:
            remedy = "Remove the delay, or use `op: temporal_conv`."
            document.report_error(edge.field_path, "a head has no delays", remedy)
    if all(edge.source != INPUT for edge in edges) and not document.has_error(*field_path):
        previous_stage = "the backbone's last layer" if index == 0 else "the previous stack"
        cause = f"no layer reads `input`, so {previous_stage} is unused"
        document.report_error(field_path, cause, "Make `input` a source of a layer.")
    return infer_shapes(draft, {INPUT: input_shape} | skip_shapes) if input_shape else ()


def _redirect_to_input(draft: wiring.DraftGraph, source: str) -> None:
    """Replace `source` with `INPUT` in all edges."""
    for name, layer in draft.layers.items():
        edges = tuple(replace(edge, source=INPUT) if edge.source == source else edge for edge in layer.edges)
        draft.layers[name] = replace(layer, edges=edges)


def get_backbone_sources(layers: Iterable[Layer]) -> tuple[str, ...]:
    """Return the distinct names of the backbone layers that are read as `backbone.<layer>`, without the prefix.

    Args:
        layers: Layers of the head.
    """
    sources = dict.fromkeys(edge.source for layer in layers for edge in layer.edges)
    return tuple(source.removeprefix(BACKBONE_PREFIX) for source in sources if source.startswith(BACKBONE_PREFIX))


def is_temporal(layers: Iterable[Layer]) -> bool:
    """Return whether any layer carries state across intervals.

    Args:
        layers: Layers of the head.
    """
    return any(OPS[layer.op].is_temporal for layer in layers)


def assign_windows(
    head: HeadSpec, stack_layers: list[tuple[Layer, ...]], interval_count: int, *, per_frame: bool
) -> tuple[tuple[Stack, ...], int]:
    """Build the stacks with their windows, spans and run counts.

    Args:
        head: The `head` section.
        stack_layers: The result of `build_stack_layers`, without errors.
        interval_count: The number of output intervals per sample.
        per_frame: The value of `outputs.per_frame`.

    Returns:
        The stacks, and the number of outputs of the last stage that the task's output layers sum.
    """
    # The number of full-window outputs of the previous stage that together cover a sample.
    covering_count = 1 if per_frame else interval_count
    stacks: list[Stack] = []
    span = 1
    for layers, stack_spec in zip(stack_layers, head.stacks, strict=False):
        window = stack_spec.window or (covering_count if stacks and not is_temporal(layers) else 1)
        span += window - 1
        skip_span = span if get_backbone_sources(layers) else 1
        stacks.append(Stack(sort_in_step_order(layers), window, interval_count, skip_span))
        is_recurrent = any(OPS[layer.op].is_recurrent for layer in layers)
        covering_count = 1 if is_recurrent else max(1, covering_count - window + 1)
    output_window = covering_count if len(stack_layers) < 2 or is_temporal(stack_layers[-1]) else 1

    # A stack runs only on the intervals that the prediction depends on. With a temporal op, these are all intervals.
    run_count = output_window
    for index, stack in reversed(list(enumerate(stacks))):
        run_count = interval_count if is_temporal(stack.layers) else run_count
        stacks[index] = replace(stack, run_count=run_count)
        run_count = min(interval_count, run_count + stack.window - 1)
    return tuple(stacks), output_window

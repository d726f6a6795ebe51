"""Source generation for the head's stacks."""

from dataclasses import dataclass, replace

from hybridc.emit.formatting import (
    METHOD_INDENT,
    Code,
    add_prefix,
    build_call,
    build_constructor_call,
    build_dict,
    build_flatten,
    build_list,
    build_sum,
    format_code,
    format_layer_assignments,
    quote_string,
)
from hybridc.emit.rendering import render_template
from hybridc.graph import Graph
from hybridc.graph.head import HeadGraph, Stack
from hybridc.graph.layers import BACKBONE_PREFIX, Layer
from hybridc.graph.ops import OPS, ModuleCall
from hybridc.spec.fields import INPUT


@dataclass(frozen=True)
class StackSource:
    stack: Stack
    layer_assignments: str
    forward_body: str


@dataclass(frozen=True)
class HeadSource:
    definitions: list[str]  # classes of the ops that torch does not provide, and `floor_variance`
    stacks: list[StackSource]
    stack_list: str  # the statement that constructs the stacks
    output_shapes: str  # the statement that defines the backbone's output shapes; empty if there is only one output
    main_output_key: str  # the quoted key of the backbone's output layer in those shapes


def emit_head(graph: Graph) -> HeadSource:
    """Return the source fragments that head.py.jinja needs for `graph`."""
    head, backbone = graph.head, graph.backbone
    module_calls = _build_module_calls(head)
    class_names = {module_call.name for stack_calls in module_calls for module_call in stack_calls.values()}
    has_floored_norm = "FlooredNorm" in class_names
    if has_floored_norm:
        class_names = class_names - {"FlooredNorm"} | {"Norm"}
    templates = [f"modules/{name}" for name in sorted(class_names) if not name.startswith("nn.")]
    if has_floored_norm:
        templates.append("modules/FlooredNorm")  # after its base class, Norm
    if has_floored_norm or graph.variance_floor:
        templates.append("floor_variance")

    stacks = [
        _emit_stack(
            stack, number, module_calls[number - 1], head.output.map_names if number == len(head.stacks) else ()
        )
        for number, stack in enumerate(head.stacks, 1)
    ]
    stack_list = build_list(f"Stack{number}()" for number in range(1, len(stacks) + 1))
    shapes = build_dict((BACKBONE_PREFIX + name, str(tuple(backbone.shapes[name]))) for name in backbone.outputs)
    return HeadSource(
        definitions=[render_template(f"{template}.py.jinja") for template in templates],
        stacks=stacks,
        stack_list=format_code(add_prefix("stacks = ", stack_list), METHOD_INDENT),
        output_shapes=format_code(add_prefix("shapes = ", shapes), 4) if backbone.outputs[1:] else "",
        main_output_key=quote_string(BACKBONE_PREFIX + backbone.output.name),
    )


def _build_module_calls(head: HeadGraph) -> list[dict[str, ModuleCall]]:
    """Return each stack's module calls by layer name.

    A backbone channel without spikes stays constant until an ungrouped convolution or a linear layer mixes it with
    other channels. The norms before that layer get the variance floor.
    """
    module_calls, input_is_unmixed = [], True
    for stack in head.stacks:
        stack_calls, is_unmixed = {}, {INPUT: input_is_unmixed}
        for layer in stack.layers:
            reads_unmixed = any(e.source.startswith(BACKBONE_PREFIX) or is_unmixed[e.source] for e in layer.edges)
            mixes_channels = layer.groups == 1 and layer.merged_shape.channels > 1
            is_unmixed[layer.name] = reads_unmixed and not mixes_channels
            module_call = OPS[layer.op].build_module_call(layer)
            if layer.op == "norm" and reads_unmixed and head.variance_floor:
                keywords = {**module_call.keywords, "variance_floor": head.variance_floor}
                module_call = replace(module_call, name="FlooredNorm", keywords=keywords)
            stack_calls[layer.name] = module_call
        module_calls.append(stack_calls)
        input_is_unmixed = is_unmixed[stack.layers[-1].name]
    return module_calls


def _emit_stack(
    stack: Stack, stack_number: int, module_calls: dict[str, ModuleCall], output_names: tuple[str, ...]
) -> StackSource:
    """Return a stack's source. Its `forward` returns the maps of `output_names` or, if there are none, its last map.

    In `forward`, `x` is the output of the previous layer, and `maps` holds the outputs that are read again later.
    """
    names = [INPUT, *(layer.name for layer in stack.layers)]
    layer_pairs = list(zip(names, stack.layers, strict=False))
    saved_names = {e.source for previous_name, layer in layer_pairs for e in layer.edges if e.source != previous_name}
    saved_names.update(output_names)

    statements: list[Code] = []
    if saved_names.intersection(names):
        statements.append(add_prefix("maps = ", build_dict([(INPUT, "x")] if INPUT in saved_names else [])))
    for previous_name, layer in layer_pairs:
        op, layer_input = OPS[layer.op], _emit_layer_input(layer, previous_name, names)
        module = f"self.layers[{quote_string(layer.name)}]"
        if op.is_temporal:
            key = quote_string(f"stack{stack_number}.{layer.name}")
            statements.append(build_call(f"x, layer_state = {module}", layer_input, "batch_size", f"state.get({key})"))
            statements.append(f"state[{key}] = layer_state")
        else:
            statements.append(build_call(f"x = {module}", layer_input, *["batch_size"] * op.takes_batch_size))
        if layer.name in saved_names:
            statements.append(f"maps[{quote_string(layer.name)}] = x")

    result: Code = "x.unflatten(0, (batch_size, -1))"
    if output_names:
        last_interval = ".unflatten(0, (batch_size, -1))[:, -1]" if stack.run_count > 1 else ""
        result = build_list(f"maps[{quote_string(name)}]{last_interval}" for name in output_names)
    statements.append(add_prefix("return ", result))
    constructors = ((name, build_constructor_call(module_call)) for name, module_call in module_calls.items())
    forward_body = "\n".join(format_code(statement, METHOD_INDENT) for statement in statements)
    return StackSource(stack, format_layer_assignments(constructors), forward_body)


def _emit_layer_input(layer: Layer, previous_name: str, stack_names: list[str]) -> Code:
    """Return the expression that merges a layer's sources. Those outside the stack are backbone layers, in `skips`."""
    sources = []
    for edge in layer.edges:
        container = "maps" if edge.source in stack_names else "skips"
        source = "x" if edge.source == previous_name else f"{container}[{quote_string(edge.source)}]"
        sources.append(build_flatten(source) if layer.flattens_sources else source)
    if layer.merge == "concat" and sources[1:]:
        return build_call("torch.cat", build_list(sources), "1")
    return build_sum(sources)

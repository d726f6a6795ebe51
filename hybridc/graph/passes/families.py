"""Expands backbone families and the head's standard blocks to explicit layer specs."""

from collections.abc import Iterable

from hybridc.spec.fields import INPUT
from hybridc.spec.layers import BackboneSpec, HeadLayerSpec, LayerSpec, SourceSpec, StackSpec
from hybridc.spec.model import Spec
from hybridc.spec.neuron import NeuronOverride
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue

type LayerSpecs = dict[str, LayerSpec]


def _make_layer(op: str, sources: Iterable[str], **fields: YamlValue) -> LayerSpec:
    return LayerSpec.model_construct(op=op, sources=tuple(SourceSpec(layer=name) for name in sources), **fields)


def _get_last_name(layers: LayerSpecs) -> str:
    return next(reversed(layers))


def _expand_densenet(backbone: BackboneSpec, *, is_separable: bool) -> LayerSpecs:
    layers = {"stem": _make_layer("conv", [INPUT], channels=backbone.growth)}
    for block in range(1, backbone.blocks + 1):
        sources = [_get_last_name(layers)]
        for index in range(1, backbone.layers_per_block + 1):
            name = f"b{block}l{index}"
            if is_separable:
                layers[f"{name}_dw"] = _make_layer("depthwise", sources)
                layers[name] = _make_layer("conv", [f"{name}_dw"], channels=backbone.growth, kernel=(1, 1))
            else:
                layers[name] = _make_layer("conv", sources, channels=backbone.growth)
            sources.append(name)
        layers[f"pool{block}"] = _make_layer("pool", sources)
    return layers


def _expand_vgg(backbone: BackboneSpec) -> LayerSpecs:
    layers = {"stem": _make_layer("conv", [INPUT], channels=backbone.growth)}
    for block in range(1, backbone.blocks + 1):
        for index in range(1, backbone.layers_per_block + 1):
            channels = backbone.growth * ((block - 1) * backbone.layers_per_block + index)
            layers[f"b{block}l{index}"] = _make_layer("conv", [_get_last_name(layers)], channels=channels)
        layers[f"pool{block}"] = _make_layer("pool", [_get_last_name(layers)])
    return layers


def _expand_rollout(backbone: BackboneSpec) -> LayerSpecs:
    """Expand the DenseNet of Kugele et al. 2020, whose transitions run a 1x1 conv and an average pool in one step."""
    channels = 2 * backbone.growth
    layers = {"stem": _make_layer("conv", [INPUT], channels=channels)}
    for block in range(1, backbone.blocks + 1):
        sources = [_get_last_name(layers)]
        for index in range(1, backbone.layers_per_block + 1):
            layers[f"b{block}l{index}"] = _make_layer("conv", sources, channels=backbone.growth)
            sources.append(f"b{block}l{index}")
            channels += backbone.growth
        if block < backbone.blocks:
            layers[f"transition{block}"] = _make_layer("conv", sources, channels=channels, kernel=(1, 1))
            layers[f"pool{block}"] = _make_layer("avg_pool", [f"transition{block}"], delay=0)
    return layers | {"mean": _make_layer("global_avg_pool", sources)}


def _expand_ffann(backbone: BackboneSpec, steps: int) -> LayerSpecs:
    """Expand a VGG of ReLUs whose stem concatenates all `steps` input frames, oldest first."""
    relu = NeuronOverride(model="relu")
    layers = {name: layer.model_copy(update={"neuron": relu}) for name, layer in _expand_vgg(backbone).items()}
    sources = tuple(SourceSpec.model_construct(layer=INPUT, delay=delay) for delay in reversed(range(steps)))
    return layers | {"stem": layers["stem"].model_copy(update={"sources": sources})}


def _expand_ffsnn(spec: Spec) -> LayerSpecs:
    """Expand a VGG, followed by spiking versions of the head's convolutions and pools, and one neuron per output."""
    layers = _expand_vgg(spec.backbone)
    channels = spec.backbone.growth * spec.backbone.blocks * spec.backbone.layers_per_block
    height, width = (side >> spec.backbone.blocks for side in spec.input.size)
    for stack_number, stack in enumerate(spec.head.stacks, 1):
        head_layers, (channels, height, width) = expand_standard_blocks(stack, (channels, height, width))
        for name, layer in head_layers.items():
            if layer.op in ("conv", "pool"):
                geometry = {"channels": layer.channels, "kernel": layer.kernel}
                layers[f"s{stack_number}_{name}"] = _make_layer(layer.op, [_get_last_name(layers)], **geometry)
    return layers | {"classes": _make_layer("linear", [_get_last_name(layers)], channels=spec.task.output_size)}


def _expand_resnet(backbone: BackboneSpec, *, has_membrane_shortcuts: bool) -> LayerSpecs:
    """Expand a SEW-ResNet (Fang et al. 2021), or with `has_membrane_shortcuts` an MS-ResNet (Hu et al. 2021).

    The shortcuts of a SEW-ResNet add spikes, and those of an MS-ResNet add membrane inputs. Each stage halves the
    feature map in its first block, and has twice the channels of the previous stage.
    """
    residual_fields = {"neuron": NeuronOverride(model="none")} if has_membrane_shortcuts else {}
    layers = {"stem": _make_layer("conv", [INPUT], channels=backbone.growth, **residual_fields)}
    for stage in range(1, backbone.blocks + 1):
        channels = backbone.growth * 2 ** (stage - 1)
        for index in range(1, backbone.layers_per_block + 1):
            name, stride = f"b{stage}l{index}", (2, 2) if index == 1 else (1, 1)
            source = shortcut = _get_last_name(layers)
            if has_membrane_shortcuts:
                layers[f"{name}_in"] = _make_layer("identity", [source])
                source = f"{name}_in"
            layers[f"{name}_a"] = _make_layer("conv", [source], channels=channels, stride=stride)
            layers[f"{name}_b"] = _make_layer("conv", [f"{name}_a"], channels=channels, **residual_fields)
            if index == 1:
                layers[f"{name}_skip"] = _make_layer(
                    "conv", [shortcut], channels=channels, kernel=(1, 1), stride=stride, **residual_fields
                )
                shortcut = f"{name}_skip"
            layers[name] = _make_layer("identity", [f"{name}_b", shortcut], merge="add", **residual_fields)
    if has_membrane_shortcuts:
        layers["out"] = _make_layer("identity", [_get_last_name(layers)])
    return layers


def _expand_mlp(backbone: BackboneSpec) -> LayerSpecs:
    layers, previous_name = {}, INPUT
    for block in range(1, backbone.blocks + 1):
        for index in range(1, backbone.layers_per_block + 1):
            name = f"b{block}l{index}"
            layers[name] = _make_layer("linear", [previous_name], channels=backbone.growth)
            if backbone.recurrent:
                sources = (SourceSpec(layer=previous_name), SourceSpec(layer=name, delay=1))
                layers[name] = layers[name].model_copy(update={"sources": sources})
            previous_name = name
    return layers


def expand_backbone(spec: Spec) -> LayerSpecs:
    """Return the backbone's layer specs by name: the expansion of its family, or its explicit `layers`.

    Args:
        spec: The entire spec, because `ffann` and `ffsnn` also depend on the `input`, `head` and `task` sections.
    """
    backbone = spec.backbone
    match backbone.family:
        case "densenet" | "densesep":
            return _expand_densenet(backbone, is_separable=backbone.family == "densesep")
        case "vgg":
            return _expand_vgg(backbone)
        case "rollout":
            return _expand_rollout(backbone)
        case "sew_resnet" | "ms_resnet":
            return _expand_resnet(backbone, has_membrane_shortcuts=backbone.family == "ms_resnet")
        case "mlp":
            return _expand_mlp(backbone)
        case "ffann":
            return _expand_ffann(backbone, spec.input.steps)
        case "ffsnn":
            return _expand_ffsnn(spec)
    return dict(backbone.layers or {})


def get_layer_defaults(backbone: BackboneSpec) -> YamlMapping:
    """Return the `delay`, `bias` and `norm` of the backbone layers that omit these fields.

    Args:
        backbone: The `backbone` section.
    """
    is_resnet = backbone.family in ("sew_resnet", "ms_resnet")
    return {
        "delay": 0 if is_resnet or backbone.family in ("ffann", "ffsnn", "mlp") else 1,
        "bias": bool(backbone.bias),
        "norm": is_resnet if backbone.norm is None else backbone.norm,
    }


def expand_standard_blocks(
    stack: StackSpec, input_shape: tuple[int, int, int]
) -> tuple[dict[str, HeadLayerSpec], tuple[int, int, int]]:
    """Expand a stack of standard blocks, whose kernels and pools adapt to the size of the feature map.

    Args:
        stack: A stack without explicit `layers`.
        input_shape: The (channels, height, width) of its input.

    Returns:
        The layer specs by name, and the (channels, height, width) of the output.
    """
    channels, height, width = stack.channels or input_shape[0], input_shape[1], input_shape[2]
    make_layer = HeadLayerSpec.model_construct
    layers = {}
    for block in range(1, stack.blocks + 1):
        # Along an axis of size 1, every element of a larger kernel except the center would read only padding.
        kernel = stack.kernel or (3 if height > 1 else 1, 3 if width > 1 else 1)
        height, width = height + 1 - kernel[0] % 2, width + 1 - kernel[1] % 2
        layers[f"norm{block}"] = make_layer(op="norm", affine=False)
        layers[f"conv{block}"] = make_layer(op="conv", channels=channels, kernel=kernel)
        layers[f"dropout{block}"] = make_layer(op="dropout")
        layers[f"relu{block}"] = make_layer(op="relu")
        if stack.pool and min(height, width) >= 2:
            height, width = height // 2, width // 2
            layers[f"pool{block}"] = make_layer(op="pool")
            layers[f"pool{block}_relu"] = make_layer(op="relu")
    return layers, (channels, height, width)

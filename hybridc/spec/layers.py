"""The `backbone` and `head` sections."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from hybridc.spec.fields import (
    MAX_LAYERS,
    MAX_SOURCES,
    MAX_STEPS,
    Channels,
    CompactSection,
    Delay,
    Integer,
    LayerName,
    MarginPair,
    Number,
    SizePair,
    Text,
    ensure_list,
)
from hybridc.spec.neuron import NeuronOverride
from hybridc.spec.parsing.document import normalize_key
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue
from hybridc.spec.plugin import Plugin


def _normalize_op_name(name: YamlValue) -> YamlValue:
    return normalize_key(name) if isinstance(name, str) else name


def _parse_bit_width(bits: YamlValue) -> YamlValue:
    return int(bits) if isinstance(bits, str) and bits.isascii() and bits.isdigit() and len(bits) < 4 else bits


OpName = Annotated[str, BeforeValidator(_normalize_op_name)]  # The wiring pass checks it against `OPS`.
MAX_LEARNED_DELAY = 256

DropoutRate = Annotated[Number, Field(ge=0, lt=1)]
TensorName = Literal["weight", "bias", "norm.weight", "norm.bias"]


class LearnedDelay(CompactSection):
    learn: Literal["channel", "synapse"]
    """Whether to learn one delay for each channel of the source, or one for each weight (synapse)."""
    max: Integer = Field(ge=1, le=MAX_LEARNED_DELAY)
    """The longest delay that can be learned, in steps."""
    min: Delay | None = None
    """The shortest delay that can be learned. Default: 0, or 1 if the source is the layer itself or a later one."""


EdgeDelay = Annotated[
    Annotated[Delay, Tag("fixed")] | Annotated[LearnedDelay, Tag("learned")],
    Discriminator(lambda delay: "learned" if isinstance(delay, dict | LearnedDelay) else "fixed"),
]


class SourceSpec(CompactSection):
    layer: Text
    """The source layer: its name, `input` or, in a head, `backbone.<layer>`. A source may be written as this name
    only."""
    delay: EdgeDelay | None = None
    """The delay of this edge in steps, or a learned one such as {learn: channel, max: 16}. 0 reads the same step. The
    delays around a cycle must add up to at least 1."""

    @model_validator(mode="before")
    @classmethod
    def _expand_name_shorthand(cls, raw_fields: YamlValue) -> YamlValue:
        return {"layer": raw_fields} if isinstance(raw_fields, str | int) else raw_fields


class BaseLayerSpec(CompactSection):
    """The fields that backbone and head layers share. An omitted field takes the op's default."""

    op: str
    sources: Annotated[tuple[SourceSpec, ...] | None, BeforeValidator(ensure_list)] = Field(None, alias="from")
    """The source that the layer reads, or a list of them. Default: the previous layer."""
    delay: EdgeDelay | None = None
    """The delay in steps of each source that specifies none. Default: 1. A head has no delays."""
    merge: Literal["concat", "add"] = "concat"
    """How several sources are combined: concatenated along the channels, in order, or added."""
    channels: Channels | None = None
    """The number of output channels. Required for conv, linear and gru; otherwise the default is the number of input
    channels."""
    kernel: SizePair | None = None
    """The kernel size: one number, or [height, width]. Default: 3, or 2 for pools."""
    stride: SizePair | None = None
    """The stride: one number, or [height, width]. Default: 1, or the kernel size for pools."""
    padding: MarginPair | None = None
    """The padding on each side: one number, or [height, width]. Default: half the dilated kernel, or 0 for pools."""
    dilation: SizePair | None = None
    """The spacing between the kernel's elements. Default: 1."""
    groups: Channels | None = None
    """The number of groups of a grouped convolution. Default: 1."""
    bias: bool | None = None
    """Whether the layer has a bias. Default: backbone.bias in the backbone and true in a head, but false for pool."""
    norm_eps: Annotated[Number, Field(gt=0)] | None = None
    """For batch norm: the constant that is added to the variance. Default: 1e-5."""
    norm_momentum: Annotated[Number, Field(gt=0, le=1)] | Literal["cumulative"] | None = None
    """For batch norm: the weight of a new batch in the running statistics, or cumulative for a cumulative average.
    Default: 0.1."""
    frozen: Annotated[tuple[TensorName, ...] | None, BeforeValidator(ensure_list)] = None
    """The layer's tensors that receive no gradient: weight, bias, norm.weight or norm.bias."""
    keep_zeros: bool | None = None
    """For conv, depthwise and linear: whether weights that are exactly 0 stay 0 in training, as after pruning."""
    mask_per: Literal["value", "channel"] | None = None
    """For dropout: whether it drops individual values or entire channels. Default: value."""
    resample: bool | None = None
    """For dropout: whether each step, or in a head each interval, draws a new mask. By default there is one mask per
    sample."""

    @field_validator("sources")
    @classmethod
    def _validate_source_count(cls, sources: tuple[SourceSpec, ...] | None) -> tuple[SourceSpec, ...] | None:
        if sources is not None and not 1 <= len(sources) <= MAX_SOURCES:
            raise ValueError(f"has {len(sources)} sources\nList 1 to {MAX_SOURCES} sources.")
        return sources

    def get_op_fields(self) -> YamlMapping:
        """Return the op-specific fields that are set."""
        common_fields = ("op", "sources", "delay", "merge", "neuron")
        return {name: value for name, value in self if value is not None and name not in common_fields}


class LayerSpec(BaseLayerSpec):
    op: OpName = "conv"
    """The layer's operation, whose result is the input of its neurons."""
    norm: bool | None = None
    """Whether batch norm is applied between the op and the neurons. Default: backbone.norm, but false for pool."""
    neuron: NeuronOverride | None = None
    """Neuron fields for this layer only. They override those of the spec's `neuron`."""
    dropout: DropoutRate | None = None
    """The dropout probability on this layer's output. Training then runs on the torch backend."""

    @model_validator(mode="after")
    def _validate_dropout_options(self) -> Self:
        if self.dropout is None and (self.mask_per or self.resample):
            raise ValueError("has mask_per or resample, but no dropout\nAdd `dropout: 0.2`, or remove them.")
        return self

    def get_op_fields(self) -> YamlMapping:
        dropout_fields = ("dropout", "mask_per", "resample")  # These apply to every op of the backbone.
        return {name: value for name, value in super().get_op_fields().items() if name not in dropout_fields}


class HeadLayerSpec(BaseLayerSpec):
    op: OpName = "conv"
    """The layer's operation. It includes no activation: add that as a separate layer."""
    affine: bool | None = None
    """For op norm: whether batch norm learns a scale and a shift. Default: true."""
    rate: DropoutRate | None = None
    """For op dropout: the dropout probability. Default: head.dropout."""
    factor: Number | None = None
    """For op multiply: the constant factor. Default: 1."""
    scale: SizePair | None = None
    """For op upsample: the scale factor. Default: 2."""
    like: Text | None = None
    """For op upsample: the layer whose height and width to match, instead of `scale`."""

    @model_validator(mode="after")
    def _validate_upsampling_target(self) -> Self:
        if self.scale and self.like:
            raise ValueError("has both scale and like\nSpecify only one of them.")
        return self


class EdgeSpec(CompactSection):
    delay: EdgeDelay | None = None
    """The edge's delay in steps, or a learned one such as {learn: channel, max: 16}."""
    enabled: bool | None = None
    """False removes the edge. True adds it if it does not exist."""


FAMILY_FIELDS = ("family", "growth", "blocks", "layers_per_block", "recurrent")


class QuantizeSpec(CompactSection):
    weights: Annotated[Literal[8, 4, 2], BeforeValidator(_parse_bit_width)] = 8
    """The number of bits of each weight."""
    state: Annotated[Literal[16], BeforeValidator(_parse_bit_width)] = 16
    """The number of bits of the membrane voltage and of any other neuron state."""
    arithmetic: Literal["scaled", "wrapping"] = "scaled"
    """`wrapping` is for runs stored by spec version 2: every unit is 1/1024, and a drive can overflow."""


class BackboneSpec(CompactSection):
    family: (
        Literal["densenet", "densesep", "vgg", "ffann", "ffsnn", "rollout", "sew_resnet", "ms_resnet", "mlp"] | None
    ) = None
    """A predefined architecture, instead of `layers`."""
    growth: Channels = 8
    """The width of a family: the channels that each layer adds, a ResNet's first width, or an mlp's width (default
    128)."""
    blocks: Integer = Field(2, ge=1, le=12)
    """The number of blocks of a family; in a ResNet, the number of stages."""
    layers_per_block: Integer = Field(2, ge=1, le=20)
    """The number of layers per block of a family (default for mlp: 1). In a ResNet, the residual blocks per stage."""
    recurrent: bool | None = None
    """For family mlp: whether each layer also reads its own spikes of the previous step."""
    bias: bool | None = None
    """Whether conv, depthwise and linear layers have a bias, unless a layer overrides it. Default: false."""
    norm: bool | None = None
    """Whether conv, depthwise and linear layers have batch norm, unless a layer overrides it. Default: only in a
    ResNet."""
    variance_floor: Annotated[Number, Field(ge=0, le=1)] = 0.1
    """In training, the minimum variance of a channel in a layer's norm, as a fraction of the mean variance of the
    layer's channels. 0 disables it."""
    layers: Annotated[dict[LayerName, LayerSpec], Field(min_length=1, max_length=MAX_LAYERS)] | None = None
    """The backbone's layers by name, instead of a family. They may form any graph; the last one is the output."""
    dropout: DropoutRate = 0.0
    """The probability of channel dropout in convolutions with ReLU neurons. All steps of a sample share one mask."""
    precision: Literal["float32", "tf32"] = "float32"
    """The precision of the convolutions' operands on a GPU. Voltages, and everything on a CPU, stay float32."""
    quantize: QuantizeSpec | None = None
    """Train and run the backbone with integer weights and state."""
    count_pooled_spikes: bool = True
    """Count the operations of a layer after a pool of spikes as synaptic operations, and not as dense ones."""
    if_synaptic_current: bool = False
    """Enable the synaptic current of `if` neurons, which tau_syn_ms sets. The default in specs of version 1 is true."""
    edges: dict[str, EdgeSpec] = Field(default_factory=dict)
    """Overrides of individual edges, by `source->target`; `*` matches any part of a name."""

    @model_validator(mode="before")
    @classmethod
    def _apply_mlp_defaults(cls, raw_fields: YamlValue) -> YamlValue:
        is_mlp = isinstance(raw_fields, dict) and raw_fields.get("family") == "mlp"
        return {"growth": 128, "layers_per_block": 1} | raw_fields if is_mlp else raw_fields

    @model_validator(mode="after")
    def _validate_family_fields(self) -> Self:
        if self.recurrent and self.family not in (None, "mlp"):
            cause = f"family {self.family} cannot be recurrent; only mlp can"
            raise ValueError(f'{cause}\nAdd recurrent edges under `edges`, as in "b1l1->b1l1": {{enabled: true}}.')
        if self.layers is None and self.family is None:
            raise ValueError("has neither a family nor layers\nAdd `family: densenet`, or list `layers`.")
        if self.layers is not None and (conflicts := [name for name in FAMILY_FIELDS if name in self.model_fields_set]):
            raise ValueError(f"has both layers and {', '.join(conflicts)}\nSpecify either the family or the layers.")
        return self

    def _is_serialized(self, key: str) -> bool:
        return self.layers is None or key not in FAMILY_FIELDS


BLOCK_FIELDS = ("blocks", "pool", "channels", "kernel")


class StackSpec(CompactSection):
    """Standard blocks (norm, conv, dropout, ReLU, learned pool, ReLU), or explicit `layers`."""

    blocks: Integer = Field(1, ge=1, le=32)
    """The number of standard blocks. Each is batch norm without scale or shift, conv, dropout and ReLU, then a learned
    pool and ReLU."""
    pool: bool = True
    """Whether each block halves the feature map, provided that its height and width are at least 2."""
    channels: Channels | None = None
    """The output channels of the blocks' convolutions. Default: the number of input channels."""
    kernel: SizePair | None = None
    """The kernel size of the blocks' convolutions. Default: 3, or 1 along a side of length 1."""
    layers: Annotated[dict[LayerName, HeadLayerSpec], Field(min_length=1, max_length=MAX_LAYERS)] | None = None
    """The stack's layers by name, instead of standard blocks. `input` is the stack's input."""
    window: Integer | None = Field(None, ge=1, le=MAX_STEPS)
    """For a stack after the first: the number of most recent inputs that it sums. Default: all inputs of a sample."""

    @model_validator(mode="after")
    def _validate_block_fields(self) -> Self:
        if self.layers is not None and (conflicts := [name for name in BLOCK_FIELDS if name in self.model_fields_set]):
            raise ValueError(f"has both layers and {', '.join(conflicts)}\nSpecify either the blocks or the layers.")
        return self

    def _is_serialized(self, key: str) -> bool:
        return self.layers is None or key not in BLOCK_FIELDS


class HeadSpec(CompactSection):
    stacks: tuple[StackSpec, ...] = Field((StackSpec(blocks=1, pool=False), StackSpec(blocks=3)), max_length=16)
    """The head's groups of layers, if any. The first processes each output interval separately, and later ones process
    sums over intervals. Default: [{blocks: 1, pool: false}, {blocks: 3}]."""
    dropout: DropoutRate = 0.1
    """The dropout probability in the head. All intervals of a sample share one mask."""
    variance_floor: Annotated[Number, Field(ge=0, le=1)] = 0.1
    """In training, the minimum variance of a channel in a norm on the backbone's output, as a fraction of the mean
    variance of the norm's channels. With 0 it is standard batch norm."""
    classifier: bool = True
    """Whether a final linear layer computes the outputs. Without it, the last map must have one value per output."""
    bias: bool = True
    """Whether the final linear layer has a bias."""
    module: Plugin | None = None
    """A PyTorch plug-in that replaces the entire head: its name, or {kind: NAME, OPTION: VALUE}."""

    @model_validator(mode="after")
    def _validate_module_exclusivity(self) -> Self:
        # A migration sets variance_floor to 0.
        allowed_fields = {"module"} if self.variance_floor else {"module", "variance_floor"}
        if self.module and (conflicts := sorted(self.model_fields_set - allowed_fields)):
            cause = f"has both {', '.join(conflicts)} and `module`, which replaces the entire head"
            raise ValueError(f"{cause}\nSpecify only one of them.")
        if self.module:
            self.__dict__["stacks"] = ()  # Bypass __setattr__, because the model is frozen.
        return self

    def _is_serialized(self, key: str) -> bool:
        return key == "module" or not self.module

"""The `train` section: the optimizer, learning rate schedule, regularization and initialization."""

import reprlib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from hybridc.spec.base import Section
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.spec.plugin import Plugin, Plugins

DEFAULT_FIRING_RATE = 0.01
DEFAULT_PJ_PER_OP = 10.0
DEVICE_PATTERN = r"^(cpu|mps|cuda(:\d{1,3})?)$"

TORCH_SCHEDULERS = {
    "step": "StepLR",
    "multi_step": "MultiStepLR",
    "linear": "LinearLR",
    "exponential": "ExponentialLR",
    "polynomial": "PolynomialLR",
    "warm_restarts": "CosineAnnealingWarmRestarts",
    "cyclic": "CyclicLR",
    "plateau": "ReduceLROnPlateau",
}

# The accepted values of the fields that take either a keyword or numbers.
_UNION_FIELD_DESCRIPTIONS = {
    "initial_rate": "a number between 0 and 1, auto or null",
    "output_weights": "last, uniform, rising, or a list of non-negative weights",
    "class_weights": "balanced, or a list of non-negative weights",
}

OptimizerKind = Literal[
    "adamw", "adam", "sgd", "rmsprop", "nadam", "radam", "adamax", "adagrad", "adadelta", "adafactor", "asgd", "rprop"
]
Options = dict[str, JsonValue]
OpenUnitInterval = Annotated[float, Field(gt=0, lt=1)]


class Schedule(Section):
    """The learning rate schedule."""

    kind: Literal["one_cycle", "cosine", "steps", "constant", *TORCH_SCHEDULERS] = "one_cycle"  # type: ignore[valid-type]
    """The learning rate schedule. The default, one_cycle, warms up from lr / 25 and then decays to 0 along a cosine.
    The kinds one_cycle, cosine, steps and constant are updated after every batch; the others are torch's schedulers and
    step once per epoch."""
    warmup: float = Field(0.3, ge=0, lt=1)
    """For one_cycle: the fraction of training during which the learning rate rises to train.lr."""
    at: tuple[OpenUnitInterval, ...] = (0.2, 0.8, 0.9)
    """For steps: the fractions of training at which the learning rate drops."""
    factor: float = Field(0.2, gt=0, le=1)
    """For steps: the factor by which each drop multiplies the learning rate."""
    options: Options = Field(default_factory=dict)
    """The keyword arguments of one of torch's schedulers, which steps once per epoch."""

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if self.options and self.kind not in TORCH_SCHEDULERS:
            raise ValueError(
                f"{self.kind} takes no options\nRemove them, or use one of: {', '.join(TORCH_SCHEDULERS)}."
            )
        return self


class RateBand(Section):
    """The target range of each spiking layer's firing rate, in spikes per neuron and step."""

    low: OpenUnitInterval | None = None
    """The lowest firing rate without a penalty, in spikes per neuron and step. Default: a third of train.initial_rate,
    or of `high` if that is smaller."""
    high: OpenUnitInterval | None = None
    """The highest firing rate without a penalty, in spikes per neuron and step. Default: three times
    train.initial_rate, or three times `low` if that is larger."""

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.low and self.high and self.low > self.high:
            raise ValueError(f"low={self.low:g} exceeds high={self.high:g}\nSwap them.")
        return self


class Budget(Section):
    """Constraints on the model's cost, measured on the validation split."""

    ops: float | None = Field(None, gt=0)
    """The maximum number of operations per sample, including the head's."""
    bandwidth: float | None = Field(None, gt=0)
    """The maximum bandwidth from the backbone to the head, in millions of events per second."""


class Penalties(Section):
    """Regularization terms of the loss. A weight of 0 disables a term."""

    activity: float = Field(0.0, ge=0)
    """The loss weight of the mean firing rate of the backbone's layers."""
    bandwidth: float = Field(0.0, ge=0)
    """The loss weight of the firing rate of the backbone's output."""
    homeostasis: float = Field(0.0, ge=0)
    """The loss weight of half the squared difference between a sample's spike count and `target_spikes`."""
    activation: float = Field(0.0, ge=0)
    """The loss weight of the mean square of the backbone's activations (activation decay)."""
    target_spikes: float | None = Field(None, gt=0)
    """The target of `homeostasis`, in spikes per sample in the entire backbone. Default: derived from
    train.initial_rate."""

    @property
    def is_active(self) -> bool:
        """Whether any term has a nonzero weight."""
        return any((self.activity, self.bandwidth, self.homeostasis, self.activation))


class TrainSpec(Section):
    epochs: int = Field(20, ge=1, le=100_000)
    """The number of passes over the training split."""
    batch_size: int = Field(32, ge=2, le=65_536)
    """The number of samples in a batch. Batch norm in the head needs at least 2."""
    lr: float = Field(1e-2, gt=0)
    """The learning rate at the schedule's peak."""
    spiking_lr: float | None = Field(None, gt=0)
    """The peak learning rate of spiking layers. Default: `lr`, but at most 0.002 if every path has over seven layers,
    of which at most seven have weights and spike."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The random seed of the weights, sample order, augmentation and dropout. The splits use data.split.seed."""
    optimizer: OptimizerKind = "adamw"
    """The optimizer, a class of torch.optim."""
    optimizer_options: Options = Field(default_factory=dict)
    """Additional keyword arguments of the optimizer, such as {nesterov: true}."""
    weight_decay: float = Field(0.01, ge=0)
    """The weight decay of layers that do not spike: decoupled for adamw, and an L2 penalty for adam and sgd."""
    spiking_weight_decay: float = Field(0.0, ge=0)
    """The weight decay of spiking layers' weights. Over many epochs it can shrink them until no neuron fires."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """Adam's first beta, or the momentum of SGD and RMSprop."""
    neuron_lr_scale: float = Field(1.0, ge=0)
    """The learning rate of neuron parameters, such as thresholds and leaks, as a multiple of `spiking_lr`."""
    schedule: Schedule = Schedule()
    rate_band: RateBand | None = RateBand()
    """The range in which a loss term keeps each spiking layer's firing rate. `null` disables it."""
    budget: Budget = Budget()
    penalties: Penalties = Penalties()
    output_weights: Literal["last", "uniform", "rising"] | tuple[Annotated[float, Field(ge=0)], ...] = "last"
    """The loss weights of a sample's outputs: the last only, uniform, rising, or a list. They are normalized to sum to
    1."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """Label smoothing: the fraction of each label that is spread over all classes."""
    mix: float = Field(0.0, ge=0, le=1)
    """The probability of CutMix: the events in a spatiotemporal box are replaced with another sample's, and the labels
    are mixed."""
    class_weights: Literal["balanced"] | tuple[Annotated[float, Field(ge=0)], ...] | None = None
    """The weight of each class in the training loss; `balanced` is inversely proportional to its number of samples."""
    teacher: Path | None = None
    """A run with the same input and classes, whose outputs this network also learns to match (distillation)."""
    teacher_weight: float = Field(0.5, gt=0, le=1)
    """The weight of the distillation loss. The weight of the task's loss is 1 minus this."""
    teacher_temperature: float = Field(2.0, gt=0, le=1000)
    """The distillation temperature, which divides the logits of both teacher and student."""
    clip_norm: float | None = Field(None, gt=0)
    """Gradient clipping: the maximum norm of the total gradient."""
    keep: Literal["auto", "last", "best"] = "auto"
    """The epoch whose weights are kept. auto: the last, unless an earlier one was significantly better on
    validation."""
    averaging: float = Field(0.0, ge=0, le=1)
    """Validate and keep a moving average of the weights, over about this fraction of the updates so far."""
    patience: int | None = Field(None, ge=1)
    """Early stopping: stop training after this many epochs without a better validation score."""
    random_membranes: bool = False
    """In training, draw each sample's initial voltages with mean threshold / 2 and standard deviation threshold /
    10."""
    initial_rate: OpenUnitInterval | Literal["auto"] | None = "auto"
    """The firing rate, in spikes per neuron and step, to which the initial weights are calibrated. auto: 0.25 / steps,
    or 3 / steps in a chain of over seven spiking layers; from 0.01 to 0.08."""
    long_chain_defaults: bool = True
    """In a chain of over seven spiking layers, raise the automatic initial rate and center the weight gradients."""
    repeat_recalibration: bool = True
    """Calibrate a silent layer twice instead of once, and also check for silent layers in epochs of a single batch."""
    floor_count_variance: bool = True
    """In the head's batch norms, clamp the running variance of each spike count channel to at least that of one spike
    per batch."""
    backbone_from: Path | None = None
    """A run whose backbone weights training starts from. Its input size and length may differ."""
    weights_from: Path | None = None
    """A run or saved model whose weights, including the head's, training starts from."""
    freeze_backbone: bool = False
    """Keep the backbone fixed and train only the head."""
    freeze_statistics: bool = True
    """With freeze_backbone, the backbone runs in eval mode: its norms keep their statistics, and it has no dropout."""
    device: str = Field("cpu", pattern=DEVICE_PATTERN)
    """The device to train on: cpu, cuda, cuda:N or mps."""
    backend: Literal["auto", "event", "triton", "torch"] = "auto"
    """The backend that runs the backbone in training. `--backend` overrides it."""
    loss: Plugin | None = None
    """A plug-in that replaces the task's loss: its name, or {kind: NAME, OPTION: VALUE}."""
    metrics: Plugins = ()
    """Plug-ins that add metrics to validation and `eval`."""
    callbacks: Plugins = ()
    """Plug-ins that are called at the start of training, after each epoch and at the end."""

    @property
    def pretrained_path(self) -> Path | None:
        """The run or saved model that provides the initial weights, if any."""
        return self.weights_from or self.backbone_from

    @model_validator(mode="after")
    def _validate_weight_source(self) -> Self:
        if self.backbone_from and self.weights_from:
            raise ValueError("has both backbone_from and weights_from\nSpecify only one of them.")
        return self

    @model_validator(mode="after")
    def _validate_loss_options(self) -> Self:
        for name in ("label_smoothing", "mix", "class_weights"):
            if self.loss and getattr(self, name):
                raise ValueError(f"{name} does not apply to a plug-in loss\nRemove it, or implement it in the loss.")
        return self

    @field_validator(*_UNION_FIELD_DESCRIPTIONS, mode="wrap")
    @classmethod
    def _validate_union_field(
        cls, value: YamlValue, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        """Report one error for the field, instead of one for each member of its union."""
        try:
            return handler(value.lower() if isinstance(value, str) else value)
        except ValidationError:
            expected = _UNION_FIELD_DESCRIPTIONS[str(info.field_name)]
            raise ValueError(f"invalid value {reprlib.repr(value)}\nWrite {expected}.") from None

"""Parameter updates with `torch.optim`: the optimizer and the moving average of the weights."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hybridc.errors import Diagnostic, InputError
from hybridc.spec.train import TrainSpec
from hybridc.training.records import OptimizerState

ADAM_BETA2 = 0.999
RESERVED_ARGUMENTS = {"params", "lr", "weight_decay", "optimizer", "last_epoch"}  # not settable as options
DEFAULT_GROUP, SPIKING_GROUP, NEURON_GROUP = range(3)


class _ParameterGroup(TypedDict):
    params: list[tuple[str, Tensor]]
    weight_decay: float
    lr_scale: float  # relative to the scheduled learning rate


@cache
def get_optimizer_class(kind: str) -> type[torch.optim.Optimizer]:
    """Return a subclass of a `torch.optim` optimizer without the wrappers that exclude it from `torch.compile`.

    Those wrappers import `torch._dynamo` on first use, which adds over a second to every run and sweep worker.

    Args:
        kind: The class name in lowercase, such as "adamw".
    """
    base = next(getattr(torch.optim, name) for name in torch.optim.__all__ if name.lower() == kind)
    method_names = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")
    methods = {name: inspect.unwrap(getattr(base, name)) for name in method_names}
    return type(base.__name__, (base,), methods | {"step": torch.no_grad()(inspect.unwrap(base.step))})


def construct_with_options[T](
    cls: type[T], target: object, defaults: Mapping[str, object], options: Mapping[str, object], field_path: str
) -> T:
    """Return `cls(target, **defaults | options)`.

    Args:
        cls: An optimizer or scheduler class of `torch.optim`.
        target: The parameter groups for an optimizer, or the optimizer for a scheduler.
        defaults: Default keyword arguments. Those that `cls` does not accept are ignored.
        options: Keyword arguments from the spec.
        field_path: The spec field that contains `options`, for error messages.

    Raises:
        InputError: If an option is unknown or has an invalid value.
    """
    parameters = inspect.signature(cls.__init__).parameters
    option_names = [name for name in list(parameters)[1:] if name not in RESERVED_ARGUMENTS]
    remedy = f"{cls.__name__} accepts: {', '.join(option_names)}."
    if unknown_names := [name for name in options if name not in option_names]:
        raise InputError(Diagnostic(f"{field_path} has no option {unknown_names[0]!r}", remedy))
    keywords = {name: value for name, value in defaults.items() if name in parameters} | dict(options)
    try:
        return cls(target, **keywords)  # type: ignore[call-arg]
    except (TypeError, ValueError, RuntimeError, LookupError, ArithmeticError) as error:
        raise InputError(Diagnostic(f"{field_path}: {error}", remedy)) from None


class Optimizer:
    """The optimizer of `train.optimizer`, with separate groups for spiking weights and for neuron parameters.

    Args:
        model: The model. Only parameters that require a gradient are optimized.
        neuron_parameters: Thresholds, leaks and similar parameters, which have no weight decay.
        spiking_weights: The weights of spiking layers.
        train_config: The spec's `train` section.
        spiking_lr: The peak learning rate of spiking layers. Defaults to `train_config.lr`.
    """

    def __init__(
        self,
        model: nn.Module,
        neuron_parameters: Iterable[Tensor],
        spiking_weights: Iterable[Tensor],
        train_config: TrainSpec,
        spiking_lr: float | None = None,
    ) -> None:
        self.clip_norm = train_config.clip_norm
        spiking_scale = (spiking_lr or train_config.lr) / train_config.lr
        groups: list[_ParameterGroup] = [
            {"params": [], "weight_decay": train_config.weight_decay, "lr_scale": 1.0},
            {"params": [], "weight_decay": train_config.spiking_weight_decay, "lr_scale": spiking_scale},
            {"params": [], "weight_decay": 0.0, "lr_scale": spiking_scale * train_config.neuron_lr_scale},
        ]
        group_indices = dict.fromkeys(map(id, spiking_weights), SPIKING_GROUP)
        group_indices |= dict.fromkeys(map(id, neuron_parameters), NEURON_GROUP)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                groups[group_indices.get(id(parameter), DEFAULT_GROUP)]["params"].append((name, parameter))
        groups = [group for group in groups if group["params"]]
        self.parameters = {name: tensor for group in groups for name, tensor in group["params"]}
        if not groups:
            cause = "the network has no trainable parameters"
            raise InputError(Diagnostic(cause, "Add a head, or unset train.freeze_backbone."))
        momentum = train_config.momentum
        defaults = {"lr": train_config.lr, "momentum": momentum, "betas": (momentum, ADAM_BETA2)}
        defaults |= {"fused": True} if train_config.optimizer in ("adam", "adamw", "sgd") else {}
        optimizer_class = get_optimizer_class(train_config.optimizer)
        self.torch_optimizer = construct_with_options(
            optimizer_class, groups, defaults, train_config.optimizer_options, "train.optimizer_options"
        )

    def step(self, lr: float) -> None:
        """Clip the gradients, update the parameters, and set the gradients to None.

        Args:
            lr: The scheduled learning rate, which each group scales by its `lr_scale`.
        """
        if self.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.clip_norm, foreach=True)
        for group in self.torch_optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.torch_optimizer.step()
        for parameter in self.parameters.values():
            parameter.grad = None

    def state_dict(self) -> OptimizerState:
        """Return the state of each parameter, by name."""
        return {name: self.torch_optimizer.state.get(parameter, {}) for name, parameter in self.parameters.items()}

    def load_state_dict(self, state: OptimizerState) -> None:
        """Restore the state of each parameter.

        Args:
            state: The result of `state_dict`.
        """
        state_by_index = {index: state[name] for index, name in enumerate(self.parameters) if state[name]}
        self.torch_optimizer.load_state_dict(self.torch_optimizer.state_dict() | {"state": state_by_index})


class WeightAverage:
    """An exponential moving average whose window grows with the update count, so that it needs no warm-up.

    The averages are swapped into the model. The copy that `swa_utils.AveragedModel` makes would have its own batch norm
    statistics, and `refresh_statistics` must update those with which training continues.

    Args:
        parameters: The parameters to average, by name.
        window_fraction: The approximate window length, as a fraction of the updates so far. 0 disables averaging.
    """

    def __init__(self, parameters: Mapping[str, Tensor], window_fraction: float) -> None:
        self.parameters, self.window_fraction = parameters, window_fraction
        self.means = {name: tensor.detach().clone() for name, tensor in parameters.items()} if window_fraction else {}

    def update(self, update_count: int) -> None:
        """Add the current parameters to the average.

        Args:
            update_count: The number of optimizer steps so far, including the current one.
        """
        if self.means:
            update_means = get_ema_multi_avg_fn(decay=max(0.0, 1 - 1 / (self.window_fraction * update_count)))
            update_means(list(self.means.values()), list(self.parameters.values()), update_count)

    def load_state_dict(self, means: Mapping[str, Tensor]) -> None:
        """Restore the averages.

        Args:
            means: The value of `self.means` in a checkpoint.
        """
        for name, mean in self.means.items():
            mean.copy_(means[name])

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Replace the parameters' values with their averages for the duration of the context."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    @torch.no_grad()
    def _swap_weights(self) -> None:
        for name, mean in self.means.items():
            self.means[name] = self.parameters[name].clone()
            self.parameters[name].copy_(mean)

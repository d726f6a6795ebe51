"""Converts a library's surrogate gradient to a formula by recording the ATen operations of its backward pass."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from hybridc.formulas import ONE, ZERO, Expr, SourceWriter, apply_op, make_constant
from hybridc.formulas.parse import FUNCTION_BUILDERS
from hybridc.neurons.surrogates import EXCESS

AtenArgument = Any
"""An argument of an ATen operator: a tensor, a scalar, None or a list of these."""


class TracedSurrogate(NamedTuple):
    """The surrogate derivative of a step function as a spec formula, and whether the step is 1 at exactly 0."""

    formula: str
    fires_at_zero: bool


def _expand_power(base: Expr, exponent: Expr) -> Expr:
    """Return `base ** exponent`. Raises `KeyError` unless `exponent` is a multiple of 0.5."""
    integer_part, fractional_part = divmod(exponent.value, 1)
    return base ** int(integer_part) * {0: ONE, 0.5: apply_op("sqrt", base)}[fractional_part]


_ATEN_TRANSLATIONS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "gt", "ge", "lt", "le")},
    **{
        name: partial(apply_op, name)
        for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "relu", "where")
    },
    **dict.fromkeys(("clone", "_to_copy", "detach", "alias", "index"), lambda x, *_: x),
    **dict.fromkeys(("logical_and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or"), operator.or_),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: 1 - x),
    "div": operator.truediv,
    "rsub": lambda a, b: b - a,
    "reciprocal": lambda x: 1 / x,
    "pow": _expand_power,
    "sign": lambda x: (x > 0) - (x < 0),
    "clamp": lambda x, low, high=None: FUNCTION_BUILDERS["clamp"][1](
        x, x if low is None else low, x if high is None else high
    ),
    "clamp_min": FUNCTION_BUILDERS["max"][1],
    "zeros_like": lambda _: ZERO,
    "ones_like": lambda _: ONE,
    "masked_fill": lambda x, mask, value: apply_op("where", mask, value, x),
    "index_put": lambda x, masks, value: apply_op("where", *masks, value, x),
}


def to_shortest_float(value: Tensor) -> float:
    """Return the shortest decimal that rounds to the same float32, such as 0.9 for 0.8999999761581421.

    Args:
        value: A tensor with one element.
    """
    return float(str(value.detach().float().cpu().numpy().reshape(())))


class _FormulaRecorder(TorchDispatchMode):
    """Propagates a symbolic expression through each ATen operation on the tensors that have one."""

    def __init__(self) -> None:
        super().__init__()
        # Keyed by `data_ptr`. The reference to the tensor prevents the reuse of its address.
        self._formulas: dict[int, tuple[Tensor, Expr | None]] = {}

    def set_formula(self, tensor: Tensor, formula: Expr | None) -> None:
        """Record that `tensor` equals `formula`, or with None that it has no formula."""
        self._formulas[tensor.data_ptr()] = tensor, formula

    def get_formula(self, value: Tensor | float) -> Expr:
        """Return the formula of `value`, or raise `LookupError` if it has none."""
        if not isinstance(value, Tensor):
            return make_constant(value)
        if value.data_ptr() not in self._formulas and value.numel() == 1:
            return make_constant(to_shortest_float(value))
        if (formula := self._formulas[value.data_ptr()][1]) is None:
            raise LookupError
        return formula

    def _convert_argument(self, argument: AtenArgument) -> object:
        if isinstance(argument, list):
            return list(map(self._convert_argument, argument))
        return None if argument is None else self.get_formula(argument)

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[AtenArgument, ...] = (),
        kwargs: dict[str, AtenArgument] | None = None,
    ) -> object:
        result, formula = func(*args, **kwargs or {}), None
        if any(isinstance(x, Tensor) and x.data_ptr() in self._formulas for x in args) and isinstance(result, Tensor):
            with suppress(LookupError, TypeError):
                if not {"alpha", "rounding_mode"} & set(kwargs or ()):
                    translate = _ATEN_TRANSLATIONS[func.overloadpacket.__name__.rstrip("_")]
                    formula = translate(*map(self._convert_argument, args))
            self.set_formula(result, formula)
        return result


def trace_surrogate(spike_function: Callable[[Tensor], Tensor]) -> TracedSurrogate | None:
    """Derive the formula of a spike function's surrogate gradient.

    Args:
        spike_function: Maps the excess of the voltage over the threshold to spikes, element-wise.

    Returns:
        None if `spike_function` is not a Heaviside step, or if its backward pass has no formula.
    """
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        excess, grad_output = (torch.arange(-32.0, 33) / 16).requires_grad_(), torch.ones(65)
        recorder = _FormulaRecorder()
        recorder.set_formula(excess, EXCESS)
        recorder.set_formula(grad_output, ONE)
        with recorder:
            spikes = spike_function(excess)
            slope = torch.autograd.grad(spikes, excess, grad_output)[0] if spikes.requires_grad else 0.0
    fires_at_zero = bool(spikes[32])
    with suppress(LookupError):
        if torch.equal(spikes, (excess >= 0 if fires_at_zero else excess > 0).float()):
            return TracedSurrogate(SourceWriter({}).format_expression(recorder.get_formula(slope) + 0), fires_at_zero)
    return None

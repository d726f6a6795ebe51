"""The `neuron` section: a built-in model or custom equations, their parameters, and the surrogate gradient."""

import keyword
import math
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from hybridc import plugins
from hybridc.formulas import Expr, FormulaError, make_constant, make_symbol, parse_step
from hybridc.formulas.parse import FUNCTION_BUILDERS, NAME_PATTERN
from hybridc.neurons import MODELS, SURROGATES
from hybridc.neurons.surrogates import BUILTIN_SURROGATES, parse_surrogate
from hybridc.spec.base import Section
from hybridc.spec.fields import CompactSection, Milliseconds, Number, ensure_list
from hybridc.spec.parsing.document import format_suggestion, normalize_key
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue

MAX_STATES = 8
MAX_NEURON_PARAMETERS = 16
DEFAULT_SURROGATE = "triangle"
SHORTHANDS = {"threshold": "threshold", "tau_mem_ms": "beta", "tau_syn_ms": "alpha"}
"""The parameter that each shorthand field of `NeuronSpec` sets."""
LEARN_ALIASES = {"threshold": "threshold", "tau_mem": "beta", "tau_syn": "alpha"}
"""The parameter that each name in `NeuronSpec.learn` may refer to."""
_RESERVED_SYMBOLS = {"input", "spike", "dt", "excess", "mask", *FUNCTION_BUILDERS}
# A neuron parameter becomes an attribute of its layer, so it must not shadow those of nn.Conv2d or the emitted layer.
LAYER_ATTRIBUTES = set(
    """T_destination add_module apply bfloat16 bias buffers call_super_init children compile cpu cuda dilation double
    dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule groups half
    in_channels ipu kernel_size load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters out_channels output_padding padding padding_mode parameters requires_grad_ reset_parameters
    set_extra_state set_submodule share_memory state_dict stride to to_empty train training transposed type weight xpu
    zero_grad state_names parameter_bounds update_state project norm delays effective_weight
    effective_bias apply_convolution compute_delayed_weight edges folded folded_cache keep_zeros mask_weight max_pool
    statistics_grads update_norm""".split()  # noqa: SIM905
)
_SIGNED_OPTIONS = ("low", "high")
_OPTION_RANGE = (1e-6, 1e6)
_ANONYMOUS_KIND = "own"  # The stored kind of a surrogate that is specified only by its formula.


class SurrogateSpec(Section):
    """A surrogate's `kind` and all of its options. A surrogate that is not built in also has a `formula`."""

    model_config = ConfigDict(extra="allow")
    kind: str = DEFAULT_SURROGATE

    @property
    def options(self) -> dict[str, float]:
        """The numeric options, by name."""
        return {name: value for name, value in (self.model_extra or {}).items() if name != "formula"}

    @property
    def slope(self) -> Expr:
        """The surrogate derivative, with the values of the options substituted."""
        formula = (self.model_extra or {}).get("formula") or BUILTIN_SURROGATES[self.kind].formula
        return parse_surrogate(formula, self.options)

    @model_validator(mode="before")
    @classmethod
    def _resolve_surrogate(cls, raw_fields: YamlValue) -> YamlValue:
        """Look up the kind, validate the options and fill in their defaults."""
        if isinstance(raw_fields, str):
            raw_fields = {"kind": raw_fields}
        if not isinstance(raw_fields, dict):
            return raw_fields
        if "formula" in map(normalize_key, raw_fields):
            # The names of the options are case-sensitive, because the formula refers to them.
            keys = [normalize_key(key) if normalize_key(key) in ("kind", "formula") else key for key in raw_fields]
            return _validate_custom_surrogate(dict(zip(keys, raw_fields.values(), strict=True)))
        fields = {normalize_key(key): value for key, value in raw_fields.items()}
        raw_kind = str(fields.pop("kind", DEFAULT_SURROGATE))
        if raw_kind not in SURROGATES:
            plugins.load_entry_points()
        kind = raw_kind if raw_kind in SURROGATES else normalize_key(raw_kind)
        if kind not in SURROGATES:
            raise ValueError(f"unknown surrogate {kind!r}\n{format_suggestion(kind, SURROGATES)}")
        formula, defaults = SURROGATES[kind]
        option_names = {normalize_key(name): name for name in defaults}
        for name in fields.keys() - option_names.keys():
            raise ValueError(f"surrogate {kind} has no option {name!r}\n{format_suggestion(name, defaults)}")
        options = defaults | {option_names[key]: value for key, value in fields.items()}
        if SURROGATES[kind] is not BUILTIN_SURROGATES.get(kind):
            return _validate_custom_surrogate({"kind": kind, "formula": formula, **options})
        options = {
            name: _validate_option(name, value, is_signed=name in _SIGNED_OPTIONS) for name, value in options.items()
        }
        if options.get("low", -math.inf) >= options.get("high", math.inf):
            cause = f"the window is empty: low is {options['low']:g} and high is {options['high']:g}"
            raise ValueError(f"{cause}\nMake `low` smaller than `high`.")
        return {"kind": kind, **options}


def _validate_custom_surrogate(fields: YamlMapping) -> YamlMapping:
    kind, formula = str(fields.pop("kind", _ANONYMOUS_KIND)), str(fields.pop("formula"))
    options = {name: _validate_option(name, value, is_signed=True) for name, value in fields.items()}
    parse_surrogate(formula, options)
    if kind == _ANONYMOUS_KIND:
        for name in options.keys() - set(NAME_PATTERN.findall(formula)):
            raise ValueError(f"the formula does not use the option {name!r}\nRemove the option, or use it.")
    return {"kind": kind, "formula": formula, **options}


def _validate_option(name: str, value: object, *, is_signed: bool) -> float:
    minimum, maximum = _OPTION_RANGE
    if is_signed:
        minimum = -maximum
    if isinstance(value, bool) or not isinstance(value, int | float) or not minimum <= value <= maximum:
        raise ValueError(f"{name} cannot be {value!r}\nWrite a number from {minimum:g} to {maximum:g}.")
    return float(value)


def _validate_symbol_name(name: str) -> str:
    if not NAME_PATTERN.fullmatch(name) or keyword.iskeyword(name):
        remedy = "Use up to 40 characters from A-Z, a-z, 0-9 and _, start with a letter, and avoid Python keywords."
        raise ValueError(f"{name[:50]!r} is not a valid name\n{remedy}")
    if name in _RESERVED_SYMBOLS or name.startswith(("past", "register_")):
        raise ValueError(f"the name {name!r} is reserved\nChoose another name.")
    return name


def _validate_parameter_name(name: str) -> str:
    if name in LAYER_ATTRIBUTES:
        raise ValueError(f"parameter {name!r} shadows a layer attribute\nRename it, for example to {name}_v.")
    return name


Symbol = Annotated[str, AfterValidator(_validate_symbol_name)]
_ParameterName = Annotated[Symbol, AfterValidator(_validate_parameter_name)]
_ParameterValue = Annotated[Number, Field(ge=-1e30, le=1e30)]


class ParameterSpec(CompactSection):
    value: _ParameterValue | tuple[_ParameterValue, _ParameterValue] | None = None
    """The initial value, or [low, high] to spread the channels over that range. A parameter may be written as this
    value only."""
    tau_ms: Milliseconds | tuple[Milliseconds, Milliseconds] | None = None
    """A time constant or a range of them, instead of `value`. The parameter is the decay exp(-dt / tau), in [0, 1]."""
    min: _ParameterValue | None = None
    """The lower bound to which training clamps the parameter."""
    max: _ParameterValue | None = None
    """The upper bound to which training clamps the parameter."""

    @property
    def has_initial_value(self) -> bool:
        return self.value is not None or self.tau_ms is not None

    @model_validator(mode="before")
    @classmethod
    def _expand_value_shorthand(cls, raw_fields: YamlValue) -> YamlValue:
        return {"value": raw_fields} if isinstance(raw_fields, int | float | list | tuple) else raw_fields

    @model_validator(mode="after")
    def _validate_initial_value(self) -> Self:
        if self.value is not None and self.tau_ms is not None:
            raise ValueError("has both value and tau_ms\nSpecify only one of them.")
        if any(isinstance(bounds, tuple) and bounds[0] > bounds[1] for bounds in (self.value, self.tau_ms)):
            raise ValueError("the range is empty, because low exceeds high\nWrite [low, high] with low <= high.")
        return self


Parameters = Annotated[dict[_ParameterName, ParameterSpec], Field(max_length=MAX_NEURON_PARAMETERS)]


class Equations(CompactSection):
    state: Annotated[tuple[Symbol, ...], BeforeValidator(ensure_list)] = Field((), max_length=MAX_STATES)
    """The state variables that persist from step to step, with the membrane voltage first. Each is zero at rest."""
    parameters: Parameters = Field(default_factory=dict)
    """The neuron's parameters, by name."""
    step: str
    """One assignment per line. `input` is the layer's drive, `spike` its output, and `fire(x)` is 1 where x > 0."""

    def parse_assignments(self, dt_ms: float) -> tuple[dict[str, Expr], dict[Expr, str]]:
        """Parse `step` into expressions.

        Args:
            dt_ms: The time step, which is substituted for `dt`.

        Returns:
            The final value of each variable, and the variable name of each assigned expression.
        """
        return _parse_assignments(self.step, self.state, self.parameters, make_constant(dt_ms))

    @field_validator("parameters")
    @classmethod
    def _validate_parameters(
        cls, parameters: dict[str, ParameterSpec], info: ValidationInfo
    ) -> dict[str, ParameterSpec]:
        for name, parameter in parameters.items():
            if name in info.data.get("state", ()):
                raise ValueError(f"{name!r} is both a parameter and a state variable\nRename one of them.")
            if not parameter.has_initial_value:
                raise ValueError(f"{name!r} has no initial value\nSet its `value` or `tau_ms`.")
        return parameters

    @field_validator("state")
    @classmethod
    def _validate_state(cls, state: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(state)) < len(state):
            raise ValueError("contains a duplicate variable\nList each variable once.")
        return state

    @field_validator("step")
    @classmethod
    def _validate_step(cls, step: str, info: ValidationInfo) -> str:
        if not {"state", "parameters"} <= info.data.keys():  # One of these fields is invalid and reports its error.
            return step
        state, parameters = info.data["state"], info.data["parameters"]
        values, _ = _parse_assignments(step, state, parameters, make_symbol("dt"))
        if "spike" not in values:
            remedy = "Add an assignment such as spike = fire(v - threshold)."
            raise FormulaError("does not assign `spike`, the neuron's output", remedy)
        for name in state:
            if values[name] is make_symbol(name):
                raise FormulaError(f"never changes the state {name!r}", "Assign its next value, or remove it.")
        dependencies = set(values["spike"].symbols)
        for _ in state:  # The transitive closure needs at most one iteration per state variable.
            dependencies = dependencies.union(*(values[name].symbols for name in dependencies & set(state)))
        if "input" not in dependencies:
            raise FormulaError("`spike` does not depend on `input`", "Add the input to a state, as in v = v + input.")
        for name in parameters.keys() - set(NAME_PATTERN.findall(step)) - {"threshold"}:
            raise FormulaError(f"does not use the parameter {name!r}", "Use it, or remove it.")
        return step


def _parse_assignments(
    step: str, state: Collection[str], parameters: Collection[str], dt: Expr
) -> tuple[dict[str, Expr], dict[Expr, str]]:
    symbols = {name: make_symbol(name) for name in ("input", *state, *parameters)} | {"dt": dt}
    return parse_step(step, symbols, read_only={"dt", *parameters})


BuiltinModelName: Any = Literal[tuple(MODELS)]  # Type checkers cannot evaluate a computed Literal.
NeuronModel = Annotated[
    Annotated[BuiltinModelName, Tag("built-in model")] | Annotated[Equations, Tag("custom model")],
    Discriminator(lambda model: "custom model" if isinstance(model, dict | Equations) else "built-in model"),
]


class NeuronSpec(CompactSection):
    model: NeuronModel = "lif"
    """The name of a built-in model, or custom equations."""
    threshold: Number = Field(1.0, ge=0.01, le=1e6)
    """The initial value of the parameter `threshold`. A neuron fires when its voltage exceeds it."""
    tau_mem_ms: Milliseconds = 20.0
    """The membrane time constant. It sets the parameter `beta` to exp(-dt / tau), or to 0 if it is 0."""
    tau_syn_ms: Milliseconds = 0.0
    """The synaptic time constant of `lif`. It sets the parameter `alpha` to exp(-dt / tau), or to 0 if it is 0."""
    parameters: Parameters | None = None
    """Overrides of the initial values or bounds of the model's parameters, by name."""
    learn: Annotated[tuple[str, ...] | None, BeforeValidator(ensure_list)] = None
    """The trainable parameters; tau_mem and tau_syn are aliases of beta and alpha. The default depends on the model."""
    per: Literal["layer", "channel"] = "layer"
    """Whether a learned parameter has one value per layer or one per channel."""
    surrogate: SurrogateSpec = SurrogateSpec()
    """The surrogate gradient of a spike: a kind, {kind: ..., option: ...}, or {formula: ...}."""
    reset: Literal["subtract", "zero"] = "subtract"
    """After a spike, a built-in model subtracts the threshold from its voltage, or sets it to zero as NIR does."""
    detach_reset: bool = False
    """Stop the gradient through a built-in model's reset, as snnTorch does."""

    @property
    def shorthands(self) -> dict[str, float]:
        """The shorthand fields in effect. With custom equations, these are only the explicitly set ones."""
        return {name: getattr(self, name) for name in SHORTHANDS if self._is_serialized(name)}

    def _is_serialized(self, key: str) -> bool:
        has_builtin_default = key in (*SHORTHANDS, "reset", "detach_reset")
        return isinstance(self.model, str) or not has_builtin_default or key in self.model_fields_set


class NeuronOverride(NeuronSpec):
    """The neuron section of one layer. Its explicitly set fields override those of the spec's `neuron`."""

    def merge_into(self, base: NeuronSpec) -> NeuronSpec:
        """Return a copy of `base` with this section's explicitly set fields.

        Args:
            base: The top-level `neuron` section.
        """
        override_fields = {name: getattr(self, name) for name in self.model_fields_set}
        base_fields = {name: getattr(base, name) for name in base.model_fields_set}
        model = override_fields.get("model", base.model)
        if model != base.model and not (isinstance(model, str) and isinstance(base.model, str)):
            base_fields = filter_fields_for_model(base_fields, model, base.model)
        shorthand_targets = {SHORTHANDS[name] for name in override_fields.keys() & SHORTHANDS.keys()}
        base_parameters = base_fields.get("parameters") or {}
        parameters = {name: value for name, value in base_parameters.items() if name not in shorthand_targets}
        fields: YamlMapping = base_fields | override_fields | {"parameters": parameters | (self.parameters or {})}
        return NeuronSpec.model_construct(**fields)

    def _is_serialized(self, key: str) -> bool:
        return key in self.model_fields_set


def filter_fields_for_model(fields: YamlMapping, new_model: object, old_model: object) -> YamlMapping:
    """Return the fields of a neuron section that keep their meaning when its model is replaced.

    Args:
        fields: The fields of the section, validated or not.
        new_model: The replacement: the name of a built-in model, or equations.
        old_model: The model that `fields` configure.
    """
    result = {key: value for key, value in fields.items() if normalize_key(key) in ("surrogate", "per")}
    if not all(isinstance(model, str) and normalize_key(model) in MODELS for model in (new_model, old_model)):
        return result
    definition = MODELS[normalize_key(new_model)]
    free_names = definition.get("parameters", {}).keys() - definition.get("fixed", ())
    for key, value in fields.items():
        field_name = normalize_key(key)
        if field_name == "learn" and value is not None:
            result[key] = [name for name in ensure_list(value) if resolve_learn_alias(name) in free_names]
        elif field_name == "parameters" and isinstance(value, dict):
            result[key] = {name: parameter for name, parameter in value.items() if name in free_names}
        elif field_name not in SHORTHANDS or SHORTHANDS[field_name] in free_names:
            result[key] = value
    return result


def resolve_learn_alias(name: object) -> str:
    """Return the normalized parameter name of an entry of `NeuronSpec.learn`.

    Args:
        name: The name of a parameter, or a key of `LEARN_ALIASES`.
    """
    return LEARN_ALIASES.get(normalize_key(name), normalize_key(name))

"""Parsing of a sweep's `space`: dotted spec paths whose values contain choices and ranges at any depth."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hybridc.spec.model import Spec
from hybridc.spec.neuron import ParameterSpec, SurrogateSpec
from hybridc.spec.parsing.document import Document, format_suggestion, normalize_key
from hybridc.spec.parsing.validation import get_field_types
from hybridc.spec.parsing.yaml_text import FieldPath, YamlMapping, YamlValue

RANGE_KEYS = ("low", "high", "step", "log")
MAX_RANGE_BOUND = 1e15
MAX_LABEL_LENGTH = 60

type Template = YamlValue
"""A YAML value that may contain `Range` and `Choice` objects at any depth."""
type Point = dict[str, YamlValue]
"""A point of a space: a range value or an option label for each sampled dimension, keyed by parameter name."""


@dataclass(frozen=True)
class Range:
    """A numeric dimension from `low` to `high` inclusive, which is continuous if `step` is None."""

    low: float
    high: float
    step: float | None
    log: bool
    is_integer: bool

    @property
    def size(self) -> float:
        """The number of values; infinite for a continuous range."""
        if self.low == self.high:
            return 1
        return round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    def get_value(self, index: int) -> float:
        """Return the value that is `index` steps above `low`."""
        return self.round_value(self.low + index * (self.step or 0))

    def round_value(self, value: float) -> float:
        """Remove the floating-point error of a stepped `value`, so that equal samples compare equal."""
        if self.is_integer:
            return int(value)
        return round(value, 9 - math.floor(math.log10(self.step))) if self.step else value


@dataclass(frozen=True)
class Choice:
    """A categorical dimension."""

    options: dict[YamlValue, Template]
    """The options by label. A scalar option is its own label."""
    is_cases: bool = False
    """Whether each option is a nested space whose paths start at the root of the spec."""

    @property
    def size(self) -> int:
        return len(self.options)

    def get_value(self, index: int) -> YamlValue:
        """Return the label of the option at `index`."""
        return list(self.options)[index]


def iterate_dimensions(template: Template) -> Iterator[Range | Choice]:
    """Yield every range and choice in `template`, including those nested in options."""
    if isinstance(template, Range | Choice):
        yield template
    container = template.options if isinstance(template, Choice) else template
    for child in (
        container.values() if isinstance(container, dict) else container if isinstance(container, list) else ()
    ):
        yield from iterate_dimensions(child)


def join_path(path: str, key: object) -> str:
    """Append `key` to the dotted `path`, and strip the quotes around edge names.

    Args:
        path: A dotted path; may be empty.
        key: A list index or a mapping key, which may itself be dotted.
    """
    return ".".join(part.strip("\"' ") for part in f"{path}.{key}".split(".") if part)


def parse_space(document: Document, *, grid: bool) -> dict[str, Template]:
    """Return a sweep's `space` with its ranges and choices replaced by `Range` and `Choice` objects.

    Args:
        document: The sweep file. Errors are appended to its diagnostics.
        grid: Whether the sampler is a grid, for which continuous ranges are errors.
    """
    space, parser = {}, _SpaceParser(document, is_grid=grid)
    for path, entry in document.get_value("space").items():
        field_path, diagnostic_count = ("space", path), len(document.diagnostics)
        space[path] = parser.parse_entry(entry, field_path, join_path("", path))
        if diagnostic_count == len(document.diagnostics) and not any(iterate_dimensions(space[path])):
            if isinstance(entry, list):
                space[path] = parser.parse_choice(entry, field_path, join_path("", path))
            else:
                remedy = "Write {choice: [a, b]} or {low: 1, high: 4}; a fixed value belongs under `set`."
                document.report_error(field_path, "contains no choice or range", remedy)
    return space


@dataclass
class _SpaceParser:
    """Parses the entries of a space. `field_path` locates an entry in the sweep file, and `spec_path` in the spec."""

    document: Document
    is_grid: bool

    def parse_entry(self, entry: YamlValue, field_path: FieldPath, spec_path: str) -> Template:
        """Return `entry` as a template that sets `spec_path`, and report its errors at `field_path`."""
        if isinstance(entry, list):
            return [
                self.parse_entry(item, (*field_path, index), join_path(spec_path, index))
                for index, item in enumerate(entry)
            ]
        if not isinstance(entry, dict):
            return entry
        fields = {normalize_key(key): value for key, value in entry.items()}
        for keyword, parse in (("choice", self.parse_choice), ("cases", self._parse_cases)):
            if keyword in fields:
                if len(fields) > 1:
                    cause = f"has other keys in addition to `{keyword}`"
                    self.document.report_error(field_path, cause, "Move them into its options.")
                return parse(fields[keyword], (*field_path, keyword), spec_path)
        # A surrogate may have options named low and high, which do not form a range.
        bounds = [fields[key] for key in ("low", "high") if key in fields]
        if bounds and "kind" not in fields and not any(isinstance(bound, dict) for bound in bounds):
            return self._parse_range(fields, field_path, spec_path)
        return {
            key: self.parse_entry(value, (*field_path, key), join_path(spec_path, key)) for key, value in entry.items()
        }

    def parse_choice(self, options: YamlValue, field_path: FieldPath, spec_path: str) -> Choice | None:
        """Return `options` as a choice for `spec_path`, or None after reporting an error at `field_path`."""
        if not isinstance(options, list) or not options:
            self.document.report_error(field_path, "must be a non-empty list of options", "Write choice: [a, b].")
            return None
        labels = get_option_labels(options)
        if len(set(labels)) < len(labels):
            self.document.report_error(field_path, "has a duplicate option", "Remove the duplicate.")
            return None
        templates = [self.parse_entry(option, (*field_path, index), spec_path) for index, option in enumerate(options)]
        return Choice(dict(zip(labels, templates, strict=True)))

    def _parse_cases(self, cases: YamlValue, field_path: FieldPath, spec_path: str) -> Choice | None:
        if (
            not isinstance(cases, dict)
            or not cases
            or not all(isinstance(case, dict | None) for case in cases.values())
        ):
            remedy = "Write cases: {hybrid: {}, ann: {neuron.model: relu}}."
            self.document.report_error(field_path, "must be a mapping from case names to settings", remedy)
            return None
        templates = {name: self.parse_entry(case or {}, (*field_path, name), "") for name, case in cases.items()}
        return Choice(templates, is_cases=True)

    def _parse_range(self, fields: YamlMapping, field_path: FieldPath, spec_path: str) -> Range | None:
        if error := _find_range_error(fields):
            self.document.report_error(field_path, *error)
            return None
        low, high, step = fields["low"], fields["high"], fields.get("step")
        is_integer = all(number == int(number) for number in (low, high, step or 1)) and not _accepts_floats(spec_path)
        if is_integer and not step:
            step = 1
        if step:
            high = low + step * math.floor((high - low) / step + 1e-9)
        elif self.is_grid and low != high:
            remedy = "The grid sampler requires a `step` or a `choice`."
            self.document.report_error(field_path, "has infinitely many values", remedy)
            return None
        dimension = Range(low, high, step, log=bool(fields.get("log")), is_integer=is_integer)
        return replace(dimension, high=dimension.round_value(high))


def _find_range_error(fields: YamlMapping) -> tuple[str, str] | None:
    """Return the cause and the remedy of the first error in the `fields` of a range."""
    for key, value in fields.items():
        if key not in RANGE_KEYS:
            return f"unknown range key {key!r}", format_suggestion(key, RANGE_KEYS)
        if key == "log" and not isinstance(value, bool):
            return f"log must be a boolean, got {value!r}", "Write true or false."
        if key != "log" and not (type(value) in (int, float) and abs(value) <= MAX_RANGE_BOUND):
            remedy = f"Write a number up to {MAX_RANGE_BOUND:g}, with a decimal point and no unit."
            return f"invalid value {value!r} for {key}", remedy
    if not {"low", "high"} <= fields.keys():
        return "a range requires both low and high", "Write {low: 1, high: 4}."
    if fields["low"] > fields["high"]:
        return f"low={fields['low']} is greater than high={fields['high']}", "Swap them."
    if fields.get("step", 1) < 1 / MAX_RANGE_BOUND:
        return f"step must be at least {1 / MAX_RANGE_BOUND:g}, got {fields['step']}", "Write a positive step."
    if fields.get("log") and fields["low"] <= 0:
        remedy = "Raise low, or write choice: [0, {low: 1e-3, high: 1, log: true}]."
        return f"a logarithmic range requires low > 0, got low={fields['low']}", remedy
    if fields.get("log") and "step" in fields:
        return "log and step are mutually exclusive", "Remove one of them."
    return None


def _accepts_floats(spec_path: str) -> bool:
    """Return whether a field accepts floats: 1 to 2 is continuous for a threshold, but two values for a delay."""
    field_path = tuple(int(part) if part.isdecimal() else normalize_key(part) for part in spec_path.split("."))
    field_types = get_field_types(Spec, field_path)
    return any(float_type in field_types for float_type in (float, SurrogateSpec, ParameterSpec))


def get_option_labels(options: list[YamlValue]) -> list[YamlValue]:
    """Return a label for each of `options`.

    A scalar is its own label. A mapping is labeled by its `kind` or `family` if that is unique, else by its content.
    """
    names = [option.get("kind", option.get("family")) if isinstance(option, dict) else option for option in options]
    labels = []
    for number, (option, name) in enumerate(zip(options, names, strict=True), 1):
        if not isinstance(option, dict | list) or (isinstance(name, str) and names.count(name) == 1):
            labels.append(name)
        else:
            text = json.dumps(option, ensure_ascii=False).replace('"', "")
            labels.append(text if len(text) <= MAX_LABEL_LENGTH else f"option {number}")
    return labels

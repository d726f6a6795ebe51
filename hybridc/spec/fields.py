"""Field types, validators and size limits that the sections of a spec share."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer

from hybridc.spec.base import Section
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue

MAX_LAYERS = 512
MAX_SOURCES = 4096
MAX_SIDE = 8192
MAX_CHANNELS = 65_536
MAX_DELAY = 10_000
MAX_STEPS = 1_000_000
MAX_INTERVALS = 4096
MAX_PARAMETERS = 1_000_000_000
MAX_STATE = 2_000_000_000  # The number of values in the feature maps and ring buffers of one sample.

INPUT = "input"
"""The source name that refers to the input of a backbone or stack."""


class CompactSection(Section):
    """A section whose serialized form omits the fields that are None."""

    @model_serializer(mode="wrap")
    def _serialize_fields(self, handler: SerializerFunctionWrapHandler) -> YamlMapping:
        return {key: value for key, value in handler(self).items() if value is not None and self._is_serialized(key)}

    def _is_serialized(self, key: str) -> bool:
        """Return whether to serialize the field `key`. Subclasses omit derived and inapplicable fields."""
        return True


def _reject_boolean(value: YamlValue) -> YamlValue:
    if isinstance(value, bool):
        raise ValueError(f"cannot be {str(value).lower()}\nWrite a number.")
    return value


def _convert_integer_to_string(value: YamlValue) -> YamlValue:
    return str(value) if type(value) is int else value


def _validate_layer_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
        remedy = "Use up to 40 characters from A-Z, a-z, 0-9, _ and -, starting with a letter or digit."
        raise ValueError(f"invalid layer name {name[:50]!r}\n{remedy}")
    return name


def _parse_pair(value: YamlValue) -> YamlValue:
    """Expand the shorthands `3` and `3x3` to `(3, 3)`."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+) *[xX×] *(\1)", value)):
        value = match[1]
    if not isinstance(value, list | tuple):
        value = (value, value)
    if len(value) != 2 or any(isinstance(side, str) and not side.isdecimal() for side in value):
        raise ValueError("expected one integer or a pair of integers\nWrite one integer, or [height, width].")
    return value


def ensure_list(value: YamlValue) -> YamlValue:
    """Wrap a single item in a list.

    Args:
        value: An unvalidated field value. None, lists and tuples are returned unchanged.
    """
    return value if value is None or isinstance(value, list | tuple) else [value]


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Text = Annotated[str, BeforeValidator(_convert_integer_to_string)]
LayerName = Annotated[Text, AfterValidator(_validate_layer_name)]
Channels = Annotated[int, Field(ge=1, le=MAX_CHANNELS), BeforeValidator(_reject_boolean)]
Delay = Annotated[int, Field(ge=0, le=MAX_DELAY), BeforeValidator(_reject_boolean)]
Milliseconds = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_reject_boolean)]
_Side = Annotated[int, Field(ge=1, le=MAX_SIDE), BeforeValidator(_reject_boolean)]
_Margin = Annotated[int, Field(ge=0, le=MAX_SIDE), BeforeValidator(_reject_boolean)]
SizePair = Annotated[tuple[_Side, _Side], BeforeValidator(_parse_pair)]
MarginPair = Annotated[tuple[_Margin, _Margin], BeforeValidator(_parse_pair)]
